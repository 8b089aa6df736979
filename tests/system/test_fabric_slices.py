"""Slices and credentials, through the real FABlib in this process against the stand-in."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import yaml
from fabric_stand_in import hours_until, in_hours, make_key, resolve_locally, stand_in
from support import LOSS_STUDY, plan_of

from fabrepro.backends.fabric import access, reservation
from fabrepro.backends.fabric.account import Account, read_settings
from fabrepro.backends.fabric.backend import holding
from fabrepro.backends.fabric.placement import lease_hours, shape_of
from fabrepro.core.errors import Failure
from fabrepro.plan.builders import builder
from fabrepro.plan.plan import make_plan
from fabrepro.study.load import load
from fabrepro.study.model import OnFabric
from fabrepro.testbed.job import Cost

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="FABlib needs Python 3.11")

PLAN = plan_of(LOSS_STUDY)
LINE = shape_of(PLAN.topologies(), PLAN.costs(), OnFabric())
LARGE = shape_of(PLAN.topologies(), [Cost(60, memory_bytes=10**10)], OnFabric())


def shape_for(topology, fabric="", copies=1):
    workload = "workload: {kind: iperf3, duration: 5s, flows: [{cc: cubic}]}"
    plan = plan_of(f"topology: {{{topology}}}\n{workload}\nfabric: {{{fabric}}}")
    return shape_of(plan.topologies(), plan.costs(), plan.source.study.fabric, copies)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    # FABlib fixes its paths from HOME when it is imported.
    assert "fabrictestbed_extensions" not in sys.modules
    with stand_in(tmp_path_factory.mktemp("home")) as fabric:
        yield fabric


@pytest.fixture
def fabric(services, monkeypatch):
    services.reset()
    monkeypatch.setattr(socket, "getaddrinfo", resolve_locally)
    monkeypatch.setattr(reservation, "MAX_POLL_S", 0.05)
    with mock.patch.dict(os.environ, services.environment(), clear=True):
        yield services


def account():
    return Account(read_settings())


def obtain(folder, site="A", shape=LINE, hours=25):
    return reservation.obtain(account(), folder, shape, site, hours)


def failure_of(action, *arguments, **options):
    with pytest.raises(Failure) as raised:
        action(*arguments, **options)
    return str(raised.value)


def nothing_was_asked(fabric, folder):
    return "POST /slices/creates" not in fabric.state()["calls"] and not any(folder.iterdir())


def test_the_slice_is_the_topology_and_is_given_back(fabric, tmp_path):
    note = obtain(tmp_path)
    (made,) = fabric.live()
    assert (made["name"], made["site"]) == (note.name, "A")
    assert made["nodes"] == {node: ["default_ubuntu_22", 2, 8] for node in ("sender", "router", "receiver")}
    assert made["networks"] == [
        ["receiver-data0-p1", "router-data1-p1"],
        ["router-data0-p1", "sender-data0-p1"],
    ]
    assert made["ssh_keys"] == [(fabric.config / "slice_key.pub").read_text().strip()]
    assert round(hours_until(made["lease_end_time"])) == 25

    access.write(read_settings(), tmp_path, reservation.with_machines(account(), tmp_path, note))
    router = yaml.safe_load(access.inventory(tmp_path, 0).read_text())["all"]["hosts"]["router"]
    assert (router["fabrepro_data0"], router["fabrepro_data1"]) == ("02:ab:00:00:02:00", "02:ab:00:00:02:01")
    # Check the file as ssh itself reads it. This makes no connection.
    asked = ["ssh", "-G", *router["ansible_ssh_common_args"].split(), router["ansible_host"]]
    options = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.splitlines()
    wanted = {"hostname 127.0.9.2", "user ubuntu", "proxyjump bastion", "stricthostkeychecking accept-new"}
    assert wanted <= set(options)

    (tmp_path / ".held-ssh.json").write_text("{}")
    reservation.give_back(account(), tmp_path, note)
    assert not fabric.live()
    assert not any(tmp_path.iterdir())


def test_a_site_is_picked_among_those_that_are_open_roomy_and_not_avoided(fabric, tmp_path):
    fabric.reset(avoid="C,D")
    fabric.state(sites={"A": 6, "B": 32, "C": 99, "E": 99, "EDUKY": 9999}, closed_sites=["E"])
    assert obtain(tmp_path, site=None).site == "B"


@pytest.mark.parametrize(
    ("state", "site", "message"),
    [
        ({"sites": {"A": 5, "B": 32}}, "a", "A is full: it has 5 cores free, and the slice needs 6"),
        ({"sites": {"A": 5, "B": 32}}, "A", "a site with room: B"),
        ({"sites": {"A": 5, "B": 0}}, None, "no FABRIC site has room"),
        ({"closed_sites": ["A"]}, "A", "A is not open"),
        ({"sites": {"UTAH": 64}}, "UTHA", "Did you mean UTAH?"),
    ],
)
def test_a_site_that_cannot_serve_is_refused_before_submitting(fabric, tmp_path, state, site, message):
    fabric.state(**state)
    assert message in failure_of(obtain, tmp_path, site)
    assert nothing_was_asked(fabric, tmp_path)


def test_a_missing_permission_is_named_before_submitting(fabric, tmp_path):
    fabric.state(tags=["VM.NoLimitCPU"])
    assert "needs VM.NoLimitRAM (for over 10 GB of memory), which project Trial lacks" in failure_of(
        obtain, tmp_path, shape=LARGE
    )
    assert nothing_was_asked(fabric, tmp_path)
    fabric.state(tags=["VM.NoLimit"])
    obtain(tmp_path, shape=LARGE)
    assert fabric.live()[0]["nodes"]["router"][1:] == [4, 16]


def test_a_spent_quota_refuses_and_a_hidden_one_does_not(fabric, tmp_path):
    quota = {"resource_type": {"name": "CORE"}, "resource_unit": "HOURS", "quota_limit": 500}
    fabric.state(quotas=[quota | {"quota_used": 400}])
    assert "take 150 of the project's quota of core hours, and 100 are left" in failure_of(obtain, tmp_path)
    assert nothing_was_asked(fabric, tmp_path)
    fabric.state(mishaps={"GET /not-https/quotas": [[403, False]]})
    assert obtain(tmp_path).lease_end


def test_an_expired_token_is_refreshed_if_it_can_be_and_never_shown(fabric, capfd):
    fabric.issue_token(-1)
    assert account().project.name == "Trial"
    assert round(hours_until(json.loads(fabric.token_file.read_text())["expires_at"])) == 4

    fabric.issue_token(-1)
    fabric.state(refresh_token="lapsed")
    message = failure_of(account)
    assert "has expired" in message
    assert f"tokens create --location {fabric.token_file}" in message
    shown = message + "".join(capfd.readouterr())
    assert not [secret for secret in fabric.state()["secrets"] if secret in shown]


def test_a_long_lived_token_needs_no_refresh_token(fabric):
    token = json.loads(fabric.token_file.read_text())
    fabric.token_file.write_text(json.dumps(token | {"refresh_token": None}))
    assert [site.name for site in account().sites()] == ["A", "B"]


def test_two_controllers_share_one_token_file(fabric):
    fabric.state(token_hours=0.5)
    first, _ = account(), account()
    # The second has used up the refresh token that the first was given.
    fabric.state(id_tokens={}, token_hours=4)
    assert len(first.sites()) == 2


def test_a_create_that_answers_5xx_but_made_the_slice(fabric, tmp_path):
    fabric.state(mishaps={"POST /slices/creates": [[504, True]]})
    note = obtain(tmp_path)
    assert [made["name"] for made in fabric.live()] == [note.name]
    assert fabric.state()["calls"].count("POST /slices/creates") > 1


def test_a_create_with_no_clear_answer_is_remembered_and_sent_again_by_its_name(fabric, tmp_path):
    fabric.state(mishaps={"POST /slices/creates": [[504, False]] * 4})
    assert "upstream trouble" in failure_of(obtain, tmp_path)
    name = reservation.load_note(tmp_path).name
    assert obtain(tmp_path).name == name == fabric.live()[0]["name"]


def test_a_refused_create_holds_nothing(fabric, tmp_path):
    fabric.state(mishaps={"POST /slices/creates": [[400, False]]})
    assert "Nothing is held" in failure_of(obtain, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_failed_sliver_is_explained_and_its_slice_deleted(fabric, tmp_path):
    fabric.state(failing_sites=["A"])
    message = failure_of(obtain, tmp_path)
    assert "did not start: sender: Insufficient resources\n" in message
    assert not fabric.live()
    assert not any(tmp_path.iterdir())
    assert obtain(tmp_path, site=None).site == "B"
    assert [made["site"] for made in fabric.live()] == ["B"]


def test_a_slice_that_is_slow_to_start_is_found_again_or_released(fabric, tmp_path, monkeypatch):
    fabric.state(slow_looks=10**6)
    with monkeypatch.context() as patch:
        patch.setattr(reservation, "TIMEOUT_S", 0)
        assert "waits again" in failure_of(obtain, tmp_path)
    note = reservation.load_note(tmp_path)
    fabric.change_slice(note.name, looks_left=3)
    assert obtain(tmp_path, site=None).name == note.name
    fabric.change_slice(note.name, looks_left=3)
    fabric.state(mishaps={"GET /slices": [[408, False]]})
    reservation.give_back(account(), tmp_path, note)
    assert [made["state"] for made in fabric.state()["slices"].values()] == ["Dead"]


def test_a_lease_near_its_end_is_renewed_on_resume_and_during_the_sweep(fabric, tmp_path, monkeypatch):
    note = obtain(tmp_path)
    fabric.change_slice(note.name, lease_end_time=in_hours(0.1))
    assert obtain(tmp_path, hours=40).name == note.name
    assert round(hours_until(fabric.live()[0]["lease_end_time"])) == 40

    fabric.change_slice(note.name, lease_end_time=in_hours(0.1))
    fabric.state(token_hours=0.5)
    signed_in = account()
    fabric.state(token_hours=4, id_tokens={})
    monkeypatch.setattr(reservation, "KEEP_ALIVE_EVERY_S", 0.01)
    with reservation.kept_alive(signed_in, tmp_path, note):
        for _ in reservation.poll_turns(60):
            if hours_until(fabric.live()[0]["lease_end_time"]) > 1:
                break
    assert round(hours_until(fabric.live()[0]["lease_end_time"])) == 24
    assert (
        f"{reservation.load_note(tmp_path).lease_end:%Y-%m-%d %H:%M:%S %z}"
        == fabric.live()[0]["lease_end_time"]
    )


def test_a_refused_renewal_warns_and_continues(fabric, tmp_path, capsys):
    note = obtain(tmp_path)
    fabric.state(mishaps={"POST /slices/renew": [[400, False]]})
    assert obtain(tmp_path, hours=100) == note
    assert "Warning: FABRIC did not renew the lease" in capsys.readouterr().err


def test_a_slice_whose_lease_has_ended_is_replaced(fabric, tmp_path):
    old = obtain(tmp_path)
    (tmp_path / ".held-ssh.json").write_text("{}")
    fabric.change_slice(old.name, state="Dead")
    assert obtain(tmp_path).name == fabric.live()[0]["name"] != old.name
    assert not (tmp_path / ".held-ssh.json").exists()


def test_other_slices_are_left_alone(fabric, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    theirs, ours = obtain(tmp_path / "theirs"), obtain(tmp_path / "ours")
    fabric.change_slice(theirs.name, name=f"{ours.name}-copy")
    reservation.give_back(account(), tmp_path / "ours", ours)
    reservation.give_back(account(), tmp_path / "ours", ours)  # Now only the other slice can be found.
    assert [made["name"] for made in fabric.live()] == [f"{ours.name}-copy"]

    (tmp_path / "ours/.held-fabric.json").write_text(ours.model_dump_json().replace(ours.name, "thesis"))
    assert "damaged" in failure_of(reservation.load_note, tmp_path / "ours")


def test_a_live_slice_is_never_forgotten_for_a_new_one(fabric, tmp_path):
    note = obtain(tmp_path)
    assert "holds a slice at A, not B" in failure_of(obtain, tmp_path, "B")
    assert "lacks nodes, links or memory" in failure_of(obtain, tmp_path, shape=LARGE)
    reservation.save(tmp_path, note.model_copy(update={"project": "another"}))
    assert "belongs to project another" in failure_of(obtain, tmp_path)
    reservation.save(tmp_path, note)
    fabric.state(slices={})
    assert "lists no slice" in failure_of(obtain, tmp_path)
    assert "--force" in failure_of(holding(tmp_path).release, force=False)
    assert reservation.load_note(tmp_path) == note
    holding(tmp_path).release(force=True)
    assert holding(tmp_path) is None


def test_the_nodes_of_an_ended_slice_are_not_asked(fabric, tmp_path):
    """Leave the nodes alone, because their addresses may be somebody else's by now."""
    fabric.change_slice(obtain(tmp_path).name, state="Dead")
    (tmp_path / ".held-ssh.json").write_text("reading this would fail")
    assert "is gone" in holding(tmp_path).status()
    holding(tmp_path).release(force=False)
    assert not any(tmp_path.iterdir())


def test_doctor_leads_from_no_settings_to_a_token(fabric, monkeypatch):
    monkeypatch.setattr(access, "require_bastion", lambda settings: None)

    def lacking():
        return {line.subject: f"{line.detail} {line.hint}" for line in access.findings(None) if not line.ok}

    assert not lacking()
    fabric.reset(project_id="")
    assert "FABRIC_PROJECT_ID" in lacking()["settings"]
    fabric.reset(project_id="another")
    assert "is not for project another" in lacking()["token"]
    fabric.reset()
    fabric.token_file.write_text("{")
    assert "is not valid" in lacking()["token"]
    fabric.token_file.unlink()
    assert "tokens create" in lacking()["token"]


def test_a_slice_key_that_would_not_work_is_explained(fabric, tmp_path):
    def error_for(name, public=None):
        keys = {"slice_key": tmp_path / name, "slice_public_key": tmp_path / f"{public or name}.pub"}
        return failure_of(access.require_slice_key, replace(read_settings(), **keys))

    make_key(tmp_path / "good")
    make_key(tmp_path / "edwards", "ed25519")
    make_key(tmp_path / "locked", passphrase="a passphrase")
    assert "configure setup" in error_for("absent")
    assert "RSA or ECDSA" in error_for("edwards")
    assert "ssh-add" in error_for("locked")
    assert "another key" in error_for("good", public="locked")
    (tmp_path / "good").chmod(0o644)
    assert "chmod 600" in error_for("good")


def test_a_wan_takes_a_permission_and_the_nearest_second_site(fabric, tmp_path):
    wan = shape_for("builder: wan")
    fabric.state(sites={"A": 64, "B": 32, "C": 8, "D": 2}, tags=["VM.NoLimit"])
    fabric.state(locations={"A": [30.4, -97.7], "B": [40.7, -74.0], "C": [32.8, -96.8], "D": [30.5, -97.6]})
    assert "needs Slice.Multisite (for two sites)" in failure_of(obtain, tmp_path, shape=wan)
    fabric.state(tags=["Slice.Multisite"])
    assert "D is full" in failure_of(obtain, tmp_path, "A+D", wan)
    assert "two different ones" in failure_of(obtain, tmp_path, "A+A", wan)
    assert "lies at one site, not A+B" in failure_of(obtain, tmp_path, "A+B")
    assert nothing_was_asked(fabric, tmp_path)

    assert obtain(tmp_path, None, wan).site == obtain(tmp_path, "a", wan).site == "A+C"
    (made,) = fabric.live()
    sites = {node: site for node, (site, _) in made["hosts"].items()}
    assert sites == {"sender": "A", "left": "A", "right": "C", "receiver": "C"}
    assert made["kinds"] == ["L2Bridge", "L2Bridge", "L2STS"]
    assert "holds a slice at A+C, not A+B" in failure_of(obtain, tmp_path, "A+B", wan)


def test_a_study_chooses_the_image_the_nic_and_distinct_hosts(fabric, tmp_path):
    shape = shape_for("builder: line", "image: Rocky_9, nic: ConnectX-5, distinct_hosts: true")
    assert "needs Component.SmartNIC_ConnectX_5" in failure_of(obtain, tmp_path, shape=shape)
    fabric.state(tags=["Component.SmartNIC_ConnectX_5"])
    assert "it has 0 ConnectX-5 cards free, and the slice needs 3" in failure_of(
        obtain, tmp_path, shape=shape
    )
    fabric.state(cards={"A": 2, "B": 1}, hosts={"A": 2, "B": 3})
    assert "A lacks 3 distinct hosts" in failure_of(obtain, tmp_path, shape=shape)
    absent = replace(shape, image="default_rocky_7")
    assert "Did you mean 'default_rocky_9'?" in failure_of(obtain, tmp_path, shape=absent)
    assert nothing_was_asked(fabric, tmp_path)

    note = reservation.with_machines(account(), tmp_path, obtain(tmp_path, None, shape))
    (made,) = fabric.live()
    assert sorted(host for _, host in made["hosts"].values()) == ["b-w1", "b-w2", "b-w3"]
    assert {image for image, *_ in made["nodes"].values()} == {"default_rocky_9"}
    # The router's two ports are on one card.
    assert made["networks"] == [
        ["receiver-card0-p1", "router-card0-p2"],
        ["router-card0-p1", "sender-card0-p1"],
    ]
    router = note.machines["router"]
    assert (router.user, [mac[-2:] for mac in router.macs.values()]) == ("rocky", ["00", "10"])
    assert "other machines" in failure_of(obtain, tmp_path, None, LINE)


def test_the_cluster_of_the_lammps_paper_and_a_single_node(fabric, tmp_path):
    fabric.state(tags=["VM.NoLimit"], sites={"A": 100})
    plan = make_plan(source := load("lammps-scaling"), ())
    cluster = shape_of(plan.topologies(), plan.costs(), source.study.fabric)
    assert (cluster.totals()["cores"], cluster.totals()["ram"]) == (96, 384)
    alone = builder("single_node").build(builder("single_node").Settings(cores=3))
    for name, shape in {"cluster": cluster, "alone": shape_of([alone], [], OnFabric())}.items():
        (tmp_path / name).mkdir()
        obtain(tmp_path / name, shape=shape)
    five, one = fabric.live()
    image = "default_rocky_8"
    assert list(five["nodes"].values()) == [[image, 32, 128], *[[image, 16, 64]] * 4]
    assert [len(network) for network in five["networks"]] == [5]
    assert (one["nodes"], one["networks"]) == ({"node": ["default_ubuntu_22", 4, 8]}, [])


def test_copies_are_separate_networks_and_stay_when_fewer_are_asked_for(fabric, tmp_path):
    fabric.state(sites={"A": 17})
    assert "the slice needs 18" in failure_of(obtain, tmp_path, shape=replace(LINE, copies=3))
    obtain(tmp_path, shape=replace(LINE, copies=2))
    networks = fabric.live()[0]["networks"]
    assert sorted(sum("copy2" in end for end in network) for network in networks) == [0, 0, 2, 2]
    assert obtain(tmp_path).shape.copies == 2


def test_what_a_record_says_of_its_logins_is_not_used(fabric, tmp_path):
    note = reservation.with_machines(account(), tmp_path, obtain(tmp_path))
    (tmp_path / ".held-fabric/host_vars").mkdir(parents=True)
    access.ssh_config(tmp_path).write_text("ProxyCommand planted\n")
    holding(tmp_path).login("router")
    assert "planted" not in access.ssh_config(tmp_path).read_text()
    assert not (tmp_path / ".held-fabric/host_vars").exists()
    text = note.model_dump_json().replace("127.0.9.2", "x\\nProxyCommand planted")
    (tmp_path / ".held-fabric.json").write_text(text)
    assert "damaged" in failure_of(holding, tmp_path)


def test_sizes_and_leases():
    assert (list(LINE.permissions()), list(LARGE.permissions())) == ([], ["VM.NoLimitCPU", "VM.NoLimitRAM"])
    assert [lease_hours(hours * 3600) for hours in (0.1, 24, 1000)] == [25, 54, 335]
    large = shape_for("builder: line", "cores: 5, memory: 10GB, disk: 50GB")
    assert large.vms[0].size() == "6 cores, 16 GB of memory, 100 GB of disk"
