"""playbooks/kernel.yml on a real guest. The tests share it, and each starts from whatever kernel it runs."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import guests
import image
import pytest

from fabrepro import places

pytestmark = pytest.mark.timeout(1800)

# Stands in for a kernel tree. What it "builds" is a package whose kernel is a line of text.
STUB_CONFIG = '#!/bin/sh\nif [ "$1" = --enable ]; then echo "CONFIG_$2=y" >> .config; fi\n'
STUB_MAKEFILE = """\
olddefconfig:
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
class Play:
    output: str
    succeeded: bool
    changes: int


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

    def console(self):
        return guests.console(self.inventory, "guest")

    def assert_settled_on(self, release):
        assert self.release() == release
        state = self.run("sudo", "grub-editenv", "-", "list").split()
        assert len(state) == 1 and state[0].startswith(f"saved_entry=gnulinux-{release}-advanced-"), state
        assert "fabrepro" not in self.run("ls", "-R", "/etc/systemd/system")

    def ansible(self, program, *arguments):
        own = self.inventory.parent
        return subprocess.run(
            [Path(sys.executable).with_name(program), "-i", self.inventory, *arguments],
            env={**os.environ, "FABREPRO_CACHE": str(own / "cache"), "ANSIBLE_HOME": str(own / "ansible")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def play(self, kernel, **more):
        variables = json.dumps({"fabrepro_kernel": kernel, **more})
        done = self.ansible("ansible-playbook", places.bundled("playbooks") / "kernel.yml", "-e", variables)
        print(done.stdout)
        changes = re.search(r"^guest +: ok=\d+ +changed=(\d+) +unreachable=0", done.stdout, re.MULTILINE)
        assert changes, done.stdout
        return Play(done.stdout, done.returncode == 0, int(changes[1]))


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
    ],
    ids=str,
)
def test_a_bad_request_is_refused(guest, kernel):
    play = guest.play(kernel)
    assert (play.succeeded, play.changes) == (False, 0)
    assert "Set fabrepro_kernel to" in play.output


def test_a_stock_kernel_serves_as_bbr1(guest):
    before = guest.boot()
    play = guest.play("bbr1")
    assert (play.succeeded, play.changes, guest.boot()) == (True, 0, before)


def test_another_kernel_is_installed_booted_and_kept_and_a_second_run_changes_nothing(guest, other):
    assert guest.play({"package": f"linux-image-{other}"}).succeeded
    guest.assert_settled_on(other)

    reboot = ["guest", "--become", "-m", "reboot", "-a", "reboot_command='/bin/systemctl reboot'"]
    assert guest.ansible("ansible", *reboot).returncode == 0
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
