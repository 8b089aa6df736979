"""The commands, end to end: the real FABlib, the stand-in, and sshd hosts in namespaces as its slivers.

fabrepro and the stand-in run in the bastion's network namespace, from which nothing else can be reached.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from fabric_stand_in import StandIn, make_key, stand_in
from hosts import MANAGEMENT, NODES, PORTS, line_of_hosts
from support import COMMAND, LOSS_STUDY, fabrepro, rows

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="FABlib needs Python 3.11")

STUDY = """\
title: A short transfer
topology: {builder: line, rate: 20Mbit, buffer: 200KB}
workload: {kind: iperf3, duration: 2s, flows: [{cc: cubic}]}
repeats: 3
claims:
  - {id: flows, says: Data flows., measure: {value: goodput}, expect: "> 1Mbit"}
"""
SECRETS = {
    "CILOGON_REFRESH_TOKEN": "a-secret-from-jupyterhub",
    "FABRIC_SLICE_PRIVATE_KEY_PASSPHRASE": "a-secret-passphrase",
}


@dataclass
class Trial:
    fabric: StandIn
    folder: Path

    def options(self):
        return {"cwd": self.folder, "env": self.fabric.environment() | SECRETS}

    def run(self, *arguments, status=0):
        done = fabrepro(*arguments, status=status, command=[*self.fabric.inside, *COMMAND], **self.options())
        assert not self.secrets_in(done.stdout + done.stderr)
        return done

    def start(self, *arguments, **options):
        return subprocess.Popen([*self.fabric.inside, *COMMAND, *arguments], **self.options(), **options)

    def secrets_in(self, text):
        keys = [self.fabric.config / name for name in ("slice_key", "fabric_bastion_key")]
        # The first lines of a private key are the same in all, or public.
        lines = [key.read_text().splitlines()[-3] for key in keys]
        return [each for each in (*self.fabric.state()["secrets"], *SECRETS.values(), *lines) if each in text]

    def secrets_under(self, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        assert files
        return self.secrets_in("".join(file.read_text("latin-1") for file in files))


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    """Two sites behind one bastion. B is managed over IPv6, like most of FABRIC."""
    folder = tmp_path_factory.mktemp("testbed")
    with line_of_hosts(folder / "A") as a, line_of_hosts(folder / "B") as b:
        a.on("jump", "ip link add lan6 type bridge; ip link set lan6 up")
        a.on("jump", "ip address add 2001:db8::1/64 dev lan6 nodad")
        addresses = {"A": MANAGEMENT, "B": {node: f"2001:db8::1{n}" for n, node in enumerate(NODES)}}
        for node in NODES:
            b.on("jump", f"ip link set {node} down; ip link set {node} netns {a.pids['jump']} name b-{node}")
            a.on("jump", f"ip link set b-{node} master lan6 up")
            b.on(node, f"ip address add {addresses['B'][node]}/64 dev eth0 nodad")
        macs = {node: {port: mac for port, (_, mac) in PORTS[node].items()} for node in NODES}
        machines = {
            site: {node: {"address": addresses[site][node], "macs": macs[node]} for node in NODES}
            for site in addresses
        }
        with stand_in(folder / "home", ("nsenter", "-t", str(a.pids["jump"]), "-n")) as fabric:
            authorized = "home/.ssh/authorized_keys"
            shutil.copy(fabric.config / "fabric_bastion_key.pub", a.folder / "jump" / authorized)
            for host in (line.folder / node for line in (a, b) for node in NODES):
                shutil.copy(fabric.config / "slice_key.pub", host / authorized)
            yield fabric, machines


@pytest.fixture
def trial(testbed, tmp_path):
    fabric, machines = testbed
    fabric.reset(image_user="root", bastion_username="root")
    fabric.state(machines=machines, slow_looks=1)
    (tmp_path / "study.yaml").write_text(STUDY)
    return Trial(fabric, tmp_path)


def wait_until(condition, controller):
    while not condition():
        assert controller.poll() is None
        time.sleep(0.05)


def transfers_in(text):
    """iperf3 gives each transfer a random cookie."""
    return set(re.findall(r"cookie\W+(?:t\W+)?(\w{36})", text))


def test_plan_needs_no_account_and_no_fablib(tmp_path):
    (tmp_path / "study.yaml").write_text(LOSS_STUDY.replace("20Mbit", "25Gbit"))
    command = [sys.executable, "-X", "importtime", "-m", "fabrepro"]
    arguments = ("plan", "study.yaml", "--backend", "fabric", "--site", "TACC")
    done = fabrepro(*arguments, command=command, cwd=tmp_path, env={"HOME": str(tmp_path)})
    for told in ("one slice at TACC", "default_ubuntu_24 with 4 cores", "VM.NoLimitCPU", "25 h"):
        assert told in done.stdout
    assert "fabrictestbed" not in done.stderr


def test_doctor_logs_in_to_the_bastion_and_a_refused_key_costs_no_slice(trial):
    assert "logged in as root@127.0.0.1" in trial.run("doctor", "--backend", "fabric").stdout
    make_key(trial.folder / "expired")
    trial.fabric.reset(bastion_username="root", bastion_key_location=trial.folder / "expired")
    assert "Bastion keys expire" in trial.run("reproduce", "study.yaml", "--backend=fabric", status=1).stderr
    assert not trial.fabric.state()["slices"]


def test_ctrl_c_says_what_is_held_and_release_gives_it_back(trial):
    trial.fabric.state(slow_looks=10**6)
    arguments = ("reproduce", "study.yaml", "--backend=fabric", "--out=out")
    with trial.start(*arguments, stderr=subprocess.PIPE, text=True) as controller:
        wait_until(trial.fabric.live, controller)
        controller.send_signal(signal.SIGTERM)  # taken as Ctrl-C, which a job in the background ignores
        told = controller.communicate()[1]
    (made,) = trial.fabric.live()
    assert f"The slice {made['name']} at A may still be held. `fabrepro release out` gives it back." in told
    trial.fabric.change_slice(made["name"], looks_left=3)
    trial.run("release", "out")
    assert not trial.fabric.live()


def test_two_sites_to_the_comparison(trial):
    trial.run("reproduce", "study.yaml", "--backend=fabric", "--site=A", "--site=B", "--out=out")
    out = trial.folder / "out"
    for site in "AB":
        valid = [row for row in rows(out / site / "runs.csv") if row["status"] == "valid"]
        assert [(row["backend"], row["site"]) for row in valid] == [("fabric", site)] * 3
        hosts = json.loads((out / site / "record.json").read_text())["hosts"]
        assert f"router on {site.lower()}-w1" in hosts["placement"]
    assert (out / "comparison/report.html").is_file()
    made = trial.fabric.state()["slices"].values()
    assert sorted((each["site"], each["state"]) for each in made) == [("A", "Dead"), ("B", "Dead")]
    assert not list(out.glob("*/.held*"))
    assert not trial.secrets_under(out)

    told = trial.run("reproduce", "study.yaml", "--backend=fabric", "--site=B", "--out=out/A", status=2)
    assert "site is A, not B" in told.stderr
    assert len(trial.fabric.state()["slices"]) == 2


def test_a_killed_controller_loses_no_run_and_leaks_no_slice(trial):
    record = trial.folder / "my record"
    arguments = ["reproduce", "study.yaml", "--backend=fabric", "--out", str(record)]
    with trial.start(*arguments) as controller:
        wait_until(lambda: list(record.glob("runs/*")), controller)
        controller.kill()
    while "Nothing is left to run" not in (told := trial.run("status", record).stdout):
        assert "Running" in told
    assert "at A is StableOK" in told
    assert re.search("[12] runs are finished on the hosts", told)
    assert "finished runs that the record lacks" in trial.run("release", record, status=1).stderr
    assert not trial.secrets_under(record)

    waiting = transfers_in(trial.run("ssh", record, "sender", "cat /var/lib/fabrepro/sweep/done/*").stdout)
    assert waiting

    # The site has filled up in the meantime, which must not matter to a slice that is there.
    trial.fabric.state(sites={"A": 0, "B": 32})
    told = trial.run(*arguments, "--keep").stderr
    assert "Going on with the slice" in told
    assert f"`fabrepro release '{record}'` gives it back" in told
    runs = rows(record / "runs.csv")
    assert [row["site"] for row in runs if row["status"] == "valid"] == ["A"] * 3
    assert waiting <= transfers_in("".join(file.read_text() for file in record.glob("runs/*/client1.out")))
    assert len(trial.fabric.state()["slices"]) == len(trial.fabric.live()) == 1

    trial.run("release", record)
    assert not trial.fabric.live()
    assert not list(record.glob(".held*"))
