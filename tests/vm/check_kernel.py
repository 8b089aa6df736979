"""playbooks/kernel.yml on a real guest. The tests share it, and each starts from whatever kernel it runs."""

import json
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import guests
import image
import pytest
import stand_in_kernel

from fabrepro.core import environment

pytestmark = pytest.mark.timeout(1800)

SCRIPTS = environment.bundled("playbooks") / "kernel"

# Stands in for a kernel tree. What it "builds" is a package whose kernel is a line of text.
STUB_CONFIG = '#!/bin/sh\nif [ "$1" = --enable ]; then echo "CONFIG_$2=y" >> .config; fi\n'
STUB_MAKEFILE = """\
olddefconfig localmodconfig:
bindeb-pkg:
	grep -x CONFIG_TCP_CONG_BBR2=y .config
	echo built >> /var/tmp/builds
	mkdir -p package/DEBIAN package/boot
	echo nothing > package/boot/vmlinuz-9.1.0$(LOCALVERSION)
	printf 'Package: stub\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\nDescription: none\\n' \\
		> package/DEBIAN/control
	dpkg-deb --build package ../linux-image-9.1.0$(LOCALVERSION)_1_amd64.deb
"""


@dataclass(frozen=True)
class Guest:
    inventory: Path

    def run(self, *argv):
        return guests.ssh(self.inventory, "guest", *argv).strip()

    def copy(self, source, destination):
        image.run("scp", "-F", self.inventory.with_name("ssh_config"), source, destination)

    def release(self):
        return self.run("uname", "-r")

    def boot(self):
        """The release, and an id that every reboot changes."""
        return tuple(self.run("cat", "/proc/sys/kernel/osrelease", "/proc/sys/kernel/random/boot_id").split())

    def drivers(self):
        return self.run("sh", "-c", (SCRIPTS / "drivers.sh").read_text())

    def console(self):
        return guests.console(self.inventory, "guest")

    def assert_settled_on(self, release):
        assert self.release() == release
        state = self.run("sudo", "grub-editenv", "-", "list").split()
        assert len(state) == 1 and state[0].startswith(f"saved_entry=gnulinux-{release}-advanced-"), state
        assert "fabrepro" not in self.run("ls", "-R", "/etc/systemd/system")

    def as_root(self, script):
        return image.run("ssh", "-F", self.inventory.with_name("ssh_config"), "root@guest", script).strip()

    def reboot(self):
        reboot = ["guest", "--become", "-m", "reboot", "-a", "reboot_command='/bin/systemctl reboot'"]
        assert guests.ansible(self.inventory, "ansible", *reboot).returncode == 0

    def play(self, kernel, **more):
        return guests.play(self.inventory, "kernel.yml", fabrepro_kernel=kernel, **more)


@pytest.fixture(scope="module")
def guest():
    with guests.alone() as inventory:
        yield Guest(inventory)


@pytest.fixture
def other(guest):
    """A release on the mirror that the guest is not running: the same version, of the other flavour."""
    version, flavour = re.fullmatch(r"(.*?)(-cloud)?-amd64", guest.release()).groups()
    return f"{version}-amd64" if flavour else f"{version}-cloud-amd64"


def package_of(folder, release, kernel):
    (folder / "package/DEBIAN").mkdir(parents=True, mode=0o755)
    (folder / "package/DEBIAN/control").write_text(
        f"Package: linux-{release}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    )
    (folder / "package/boot").mkdir()
    (folder / f"package/boot/vmlinuz-{release}").write_bytes(kernel)
    image.run(
        "dpkg-deb", "-Znone", "--root-owner-group", "--build", folder / "package", folder / "kernel.deb"
    )
    return str(folder / "kernel.deb")


@pytest.mark.parametrize(
    "kernel",
    [
        "bbr4",
        {"git": "/tmp/tree", "commit": "v3"},
        {"package": "a", "files": ["b"]},
        {"package": "a", "bbr": "bbr"},
        {"files": "a.deb"},
        {"release": "../6.1"},
    ],
    ids=str,
)
def test_a_bad_request_is_refused(guest, kernel):
    play = guest.play(kernel)
    assert (play.succeeded, play.changes) == (False, 0)
    assert "Set fabrepro_kernel to" in play.output


@pytest.mark.parametrize("kernels", [{"v2": {"package": "a"}}, {"bbr2": "a.deb"}, ["a.deb"]], ids=str)
def test_bad_kernels_in_the_inventory_are_refused(guest, kernels):
    play = guest.play("bbr2", fabrepro_kernels=kernels)
    assert (play.succeeded, play.changes) == (False, 0)
    assert "fabrepro_kernels must map" in play.output


def test_a_release_that_is_not_installed_is_refused(guest):
    play = guest.play({"release": "9.9.9"})
    assert (play.succeeded, play.changes) == (False, 0)
    assert "9.9.9 is not installed." in play.output


def test_a_stock_kernel_serves_as_bbr1_and_as_its_own_release(guest):
    before = guest.boot()
    for kernel in ("bbr1", {"release": guest.release()}):
        play = guest.play(kernel)
        assert (play.succeeded, play.changes, guest.boot()) == (True, 0, before)


@pytest.mark.timeout(3600)
def test_the_inventorys_bbr2_is_booted_and_root_without_sudo_goes_back_to_the_old_release(guest):
    old, drivers = guest.release(), guest.drivers()
    kernels = {"bbr2": {"files": [os.path.relpath(stand_in_kernel.package())]}}
    variables = guest.inventory.with_name("group_vars") / "all.json"
    variables.parent.mkdir()
    variables.write_text(json.dumps({"fabrepro_kernels": kernels}))
    try:
        assert guest.play("bbr2").succeeded
        before = guest.boot()
        again = guest.play("bbr2")
    finally:
        variables.unlink()
    assert (again.succeeded, again.changes, guest.boot()) == (True, 0, before)
    assert before[0].endswith("-fabrepro-standin")
    guest.assert_settled_on(before[0])
    # Otherwise a second run would take its own build for another host's.
    assert guest.drivers() == drivers == "drivers ext4 virtio-pci virtio_blk virtio_net"
    assert guest.as_root("find /lib/modules/$(uname -r) -name 'xfs.ko*'") == ""
    guest.as_root(
        "set -e; modprobe -a tcp_htcp tcp_vegas tcp_diag sch_cake; ip netns add test;"
        "ip link add name near type veth peer name far netns test;"
        "tc qdisc add dev near root handle 1: htb; tc -n test qdisc add dev far root netem delay 1ms"
    )

    guest.as_root("mv /usr/bin/sudo /usr/bin/sudo.away")
    try:
        assert guest.play({"release": old}, ansible_user="root").succeeded
    finally:
        guest.as_root("mv /usr/bin/sudo.away /usr/bin/sudo")
    guest.assert_settled_on(old)


def test_the_name_in_the_inventory_is_the_version_that_a_kernel_must_have(guest):
    play = guest.play("bbr2", fabrepro_kernels={"bbr2": {"release": guest.release(), "bbr": "bbr1"}})
    assert not play.succeeded
    assert "has bbr1, not bbr2." in play.output


def test_another_kernel_is_installed_booted_and_kept_and_a_second_run_changes_nothing(guest, other):
    assert guest.play({"package": f"linux-image-{other}"}).succeeded
    guest.assert_settled_on(other)

    guest.reboot()
    before = guest.boot()
    assert before[0] == other
    again = guest.play({"package": f"linux-image-{other}"})
    assert (again.succeeded, again.changes, guest.boot()) == (True, 0, before)


def test_a_kernel_that_panics_falls_back(guest, tmp_path):
    old, seen = guest.release(), len(guest.console())
    # A real kernel without an initramfs, which therefore finds no disk.
    guest.copy(f"guest:/boot/vmlinuz-{old}", tmp_path)
    package = package_of(tmp_path, "9.0.0-panics", (tmp_path / f"vmlinuz-{old}").read_bytes())
    play = guest.play({"files": [package]})
    assert not play.succeeded
    assert f"9.0.0-panics did not boot. The host is back on {old}." in play.output
    assert "Kernel panic" in guest.console()[seen:]
    guest.assert_settled_on(old)


def test_a_kernel_with_the_wrong_bbr_is_given_up(guest, other):
    old = guest.release()
    play = guest.play({"package": f"linux-image-{other}", "bbr": "bbr3"})
    assert not play.succeeded
    assert f"{other} has bbr1, not bbr3. The host is back on {old}." in play.output
    guest.assert_settled_on(old)


def test_a_kernel_without_a_network_falls_back(guest, other):
    old, seen = guest.release(), len(guest.console())
    guest.run("sudo", "apt-get", "install", "-y", "--no-install-recommends", f"linux-image-{other}")
    driver = f"/lib/modules/{other}/kernel/drivers/net/virtio_net.ko"
    guest.run("sudo", "mv", driver, f"{driver}.away")
    try:
        play = guest.play({"package": f"linux-image-{other}"}, kernel_trial_seconds=20)
    finally:
        guest.run("sudo", "mv", f"{driver}.away", driver)
    assert not play.succeeded
    assert f"{other} did not boot. The host is back on {old}." in play.output
    assert "Kernel panic" not in guest.console()[seen:]
    guest.assert_settled_on(old)


def test_a_trial_that_was_interrupted_is_left(guest, other):
    old = guest.release()
    guest.run("sudo", "apt-get", "install", "-y", "--no-install-recommends", f"linux-image-{other}")
    for script, *arguments in (
        ("grub.sh", "keep", old),
        ("grub.sh", "try", other, old),
        ("timer.sh", "set", "600", other),
    ):
        guest.run("sudo", "sh", "-c", (SCRIPTS / script).read_text(), "sh", *arguments)
    guest.reboot()
    assert guest.release() == other
    assert guest.play({"release": old}).succeeded
    guest.assert_settled_on(old)


def test_a_build_is_refused_on_a_small_disk(guest):
    guest.run("sudo", "fallocate", "--length", "2G", "/var/tmp/filler")
    try:
        play = guest.play({"git": "/var/tmp/none", "commit": "a" * 40}, kernel_tools=["kmod"])
    finally:
        guest.run("sudo", "rm", "/var/tmp/filler")
    assert not play.succeeded
    assert "A kernel build needs 4 GB in /var/lib/fabrepro-kernel" in play.output


def test_a_git_source_is_built_once_and_a_kernel_that_grub_cannot_load_falls_back(guest, tmp_path):
    tree = tmp_path / "tree"
    (tree / "scripts").mkdir(parents=True)
    (tree / "scripts/config").write_text(STUB_CONFIG)
    (tree / "scripts/config").chmod(0o755)
    (tree / "Makefile").write_text(STUB_MAKEFILE)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Stub"], ["bundle", "create", "../b", "HEAD"]):
        image.run(*git, *arguments, cwd=tree)
    guest.copy(tmp_path / "b", "guest:/var/tmp/tree.bundle")
    commit = image.run("git", "rev-parse", "HEAD", cwd=tree).strip()
    source = {"git": "/var/tmp/tree.bundle", "commit": commit, "config": ["TCP_CONG_BBR2"], "bbr": "bbr2"}

    old = guest.release()
    plays = [guest.play(source, kernel_tools=["git", "make"]) for _ in range(2)]
    for play in plays:
        assert not play.succeeded
        assert re.search(rf"9\.1\.0-fabrepro-\w+ did not boot\. The host is back on {old}", play.output)
    assert guest.run("cat", "/var/tmp/builds") == "built"
    assert len(list(guest.inventory.parent.glob("cache/host-kernels/*.deb"))) == 1
    guest.assert_settled_on(old)


@contextmanager
def saying_v3(guest):
    """No v3 kernel is at hand, so the running one is made to say what one would."""
    script = "modprobe tcp_bbr; mount -t tmpfs none /sys/module/tcp_bbr; echo 3 > /sys/module/tcp_bbr/version"
    guest.run("sudo", "sh", "-ec", script)
    try:
        yield
    finally:
        guest.run("sudo", "sh", "-c", "! mountpoint -q /sys/module/tcp_bbr || umount /sys/module/tcp_bbr")


@pytest.mark.parametrize("bbr", ["bbr1", "bbr2", "bbr3"])
def test_a_kernel_that_says_v3_passes_only_as_bbr3(guest, bbr):
    with saying_v3(guest):
        play = guest.play({"package": f"linux-image-{guest.release()}", "bbr": bbr})
    assert play.succeeded == (bbr == "bbr3")
    assert (f"has bbr3, not {bbr}." in play.output) == (bbr != "bbr3")


def test_bbr1_goes_back_from_v3_to_the_earlier_kernel(guest, other):
    earlier = guest.release()
    assert guest.play({"package": f"linux-image-{other}"}).succeeded
    with saying_v3(guest):
        assert guest.play("bbr1").succeeded
    guest.assert_settled_on(earlier)
