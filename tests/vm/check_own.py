"""A study's own kernel and modules, and the templates, on a Debian guest."""

import os
import re
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import guests
import image
import pytest
import yaml
from support import ROOT, fabrepro, rows, verdicts

KERNELS = """
topology:
  builder: single_node
  setup: {node: {kernel: $k, module: {name: tcp_htcp, parameters: {use_rtt_scaling: $scaling}}}}
workload:
  kind: command
  duration: 1s
  commands:
    look:
      run: [sh, -c, 'echo cloud $$(uname -r | grep -c cloud); grep -r . /sys/module/tcp_htcp/parameters']
      metrics: {cloud: {pattern: 'cloud (\\d)'}, found: {pattern: 'use_rtt_scaling:(\\d)'}}
files: [kernel.deb]
sweep: {k: [own, kernel.deb], scaling: [0, 1]}
repeats: 1
"""
MODULE = """
topology:
  builder: single_node
  setup: {node: {module: {name: tcp_bic, file: mine.ko, parameters: {beta: $beta, low_window: 20}}}}
workload:
  kind: command
  duration: 1s
  commands:
    look:
      cc: bic
      run: [sh, -c, 'grep -r . /sys/module/tcp_bic/parameters; grep -c E /sys/module/tcp_bic/taint || true']
      metrics: {found: {pattern: 'beta:(\\d+)'}, unsigned: {pattern: '^(\\d)$$'}}
files: [mine.ko]
sweep: {beta: [700, 900]}
repeats: 1
"""
FROM_SOURCE = """
topology:
  builder: single_node
  setup: {node: {module: {name: tcp_capped, source: tcp_capped.c, parameters: {packets: $packets}}}}
workload:
  kind: command
  duration: 1s
  commands:
    look:
      cc: capped
      run: [cat, /sys/module/tcp_capped/parameters/packets]
      metrics: {found: {pattern: '(\\d+)'}}
files: [tcp_capped.c]
sweep: {packets: [20, 40]}
repeats: 1
"""
TEMPLATES = ("aqm-ecn", "changing-link", "congestion-window", "bufferbloat", "parallel-streams")


@pytest.fixture(scope="module")
def guest():
    """FABREPRO_TEST_GUEST may name the inventory that `guests.py --alone` printed."""
    booted = os.environ.get("FABREPRO_TEST_GUEST")
    with nullcontext(Path(booted)) if booted else guests.alone() as inventory:
        node = inventory.with_name("node.yml")
        node.write_text(inventory.read_text().replace("  vars:\n", "  vars:\n    fabrepro_node: node\n"))
        yield node


@pytest.fixture(scope="module")
def line():
    """FABREPRO_TEST_STEADY_GUEST may name the inventory that `guests.py --steady` printed."""
    booted = os.environ.get("FABREPRO_TEST_STEADY_GUEST")
    with (
        nullcontext(Path(booted)) if booted else guests.steady() as guest,
        guests.line_within(guest) as inventory,
    ):
        yield inventory


def reproduce(folder, inventory, *more, status=0):
    on_hosts = ["--backend=ssh", "-i", inventory, "--yes", "--out", "ssh"]
    said = fabrepro("reproduce", "study.yaml", *on_hosts, *more, cwd=folder, status=status).stderr
    print(said)
    return said


def valid_runs(record):
    return [run for run in rows(record / "runs.csv") if run["status"] == "valid"]


def download(release, folder):
    image.run("apt-get", "download", f"linux-image-{release}", cwd=folder)
    next(folder.glob("linux-image-*.deb")).rename(folder / "kernel.deb")


@pytest.mark.timeout(3000)
def test_a_kernel_is_swept_beside_the_hosts_own_and_so_is_a_parameter(guest, tmp_path):
    own = guests.ssh(guest, "guest", "uname", "-r").strip()
    download(cloud := own.replace("-amd64", "-cloud-amd64"), tmp_path)
    (tmp_path / "study.yaml").write_text(KERNELS)
    assert "guest will be REBOOTED into kernel.deb, and back at the end" in reproduce(tmp_path, guest)
    runs = valid_runs(tmp_path / "ssh")
    assert len(runs) == 4 and all(float(run["found"]) == float(run["scaling"]) for run in runs)
    found = {(run["k"], run["kernel"], float(run["cloud"])) for run in runs}
    assert found == {("own", own, 0), ("kernel.deb", cloud, 1)}
    assert guests.ssh(guest, "guest", "uname", "-r").strip() == own
    assert not list(tmp_path.glob("ssh/.held*"))


@pytest.mark.timeout(1500)
def test_a_package_of_the_hosts_own_kernel_is_refused_before_it_is_installed(guest, tmp_path):
    own = guests.ssh(guest, "guest", "uname", "-r").strip()
    download(own, tmp_path)
    (tmp_path / "study.yaml").write_text(KERNELS.replace("[own, kernel.deb]", "[kernel.deb]"))
    before = guests.ssh(guest, "guest", "stat", "-c%i %Z", f"/boot/vmlinuz-{own}")
    assert "is also the host's own release" in reproduce(tmp_path, guest, status=1)
    assert guests.ssh(guest, "guest", "stat", "-c%i %Z", f"/boot/vmlinuz-{own}") == before
    fabrepro("release", tmp_path / "ssh")


@pytest.mark.timeout(1500)
def test_a_module_from_a_file_takes_the_place_of_the_hosts_own_for_a_while(guest, tmp_path):
    path = guests.ssh(guest, "guest", "/sbin/modinfo", "-n", "tcp_bic").strip()
    signed = subprocess.check_output(["ssh", "-F", guest.with_name("ssh_config"), "guest", "cat", path])
    # Without its signature's mark, the copy can be told from the host's own.
    (tmp_path / "mine.ko").write_bytes(signed.removesuffix(b"~Module signature appended~\n"))
    guests.ssh(guest, "guest", "sudo", "modprobe", "tcp_bic")
    look = ("guest", "grep", "-r", "", "/sys/module/tcp_bic/parameters", "/sys/module/tcp_bic/taint")
    before = guests.ssh(guest, *look)
    (tmp_path / "study.yaml").write_text(MODULE)
    reproduce(tmp_path, guest)
    found = sorted((float(run["found"]), float(run["unsigned"])) for run in valid_runs(tmp_path / "ssh"))
    assert found == [(700, 1), (900, 1)]
    assert guests.ssh(guest, *look) == before


@pytest.mark.timeout(5000)
def test_a_module_is_compiled_on_the_host_and_its_errors_have_their_line(guest, tmp_path):
    source = (ROOT / "tests/fixtures/tcp_capped.c").read_text().replace("0444", "0644")
    (tmp_path / "study.yaml").write_text(FROM_SOURCE)
    (tmp_path / "tcp_capped.c").write_text(source.replace("* packets", "* pakets"))
    assert re.search(r"tcp_capped.c:13: .pakets. undeclared", reproduce(tmp_path, guest, status=2))
    (tmp_path / "tcp_capped.c").write_text(source)
    reproduce(tmp_path, guest)
    assert sorted(float(run["found"]) for run in valid_runs(tmp_path / "ssh")) == [20, 40]
    assert "tcp_capped" not in guests.ssh(guest, "guest", "cat", "/proc/modules")


def template(name):
    return ROOT / f"fabrepro/cli/templates/{name}.yaml"


def all_templates():
    """The cells of their quick profiles as one study, since an emulated host takes minutes to provision."""
    experiments = {}
    for name in TEMPLATES:
        study = yaml.load(template(name).read_text(), yaml.BaseLoader)
        quick = study["profiles"]["quick"]
        times = {key: quick[key] for key in ("duration", "warmup") if key in quick}
        experiments[name] = {
            "topology": study["topology"],
            "workload": study["workload"] | times,
            "sweep": study["sweep"] | quick.get("sweep", {}),
        }
    return yaml.safe_dump({"experiments": experiments, "repeats": 1}, sort_keys=False).replace("'", "")


@pytest.fixture(scope="module")
def swept(line, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    (folder / "study.yaml").write_text(all_templates())
    reproduce(folder, line)
    return folder / "ssh"


@pytest.mark.timeout(20000)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_runs_are_valid_on_hosts_and_bear_its_claims_out(name, line, swept, tmp_path):
    record = shutil.copytree(swept, tmp_path / "ssh")
    # Without --yes it can change no host, so it passes only if the record has the very runs that it asks for.
    chosen = ["--profile=quick", "--repeats=1", "--backend=ssh", "-i", line]
    fabrepro("reproduce", template(name), *chosen, "--out", record)
    for claim in verdicts(record)["claims"]:
        print(claim["id"], claim["estimate"])
        assert claim["lean"] == "for", claim["reason"]
