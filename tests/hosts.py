"""Real sshd hosts in network namespaces: a line of three, behind a jump host.

Each has its own /root, /run and /var/lib. Only the jump host can be reached from outside, through a relay
that enters its namespace, so nothing is added to this machine's own network.
"""

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

NODES = ("sender", "router", "receiver")
MANAGEMENT = {"jump": "192.0.2.1", "sender": "192.0.2.11", "router": "192.0.2.12", "receiver": "192.0.2.13"}
PORTS = {
    "sender": {"data0": ("ens1", "02:00:00:00:01:01")},
    "router": {"data0": ("ens1", "02:00:00:00:01:02"), "data1": ("ens2", "02:00:00:00:02:01")},
    "receiver": {"data0": ("ens1", "02:00:00:00:02:02")},
}
BOOT = """
set -e
mount --bind "$1/home" /root
mount -t tmpfs none /var/lib
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
ip link set lo up
exec /usr/sbin/sshd -D -e -f "$1/sshd_config"
"""


@dataclass
class Line:
    folder: Path
    pids: dict

    @property
    def inventory(self):
        return self.folder / "hosts.ini"

    @property
    def key(self):
        return self.folder / "key"

    def on(self, node, script, check=True):
        """A shell command in a host's namespaces, behind sshd's back."""
        argv = ["nsenter", "-t", str(self.pids[node]), "-n", "-m", "sh", "-ec", script]
        return subprocess.run(argv, capture_output=True, text=True, check=check).stdout

    @property
    def way_in(self):
        """A ProxyCommand that reaches the jump host's sshd."""
        return f"nsenter -t {self.pids['jump']} -n /usr/bin/python3 {self.folder}/relay.py"


RELAY = """
import os, select, socket
jump = socket.create_connection(("127.0.0.1", 22))
while True:
    for source in select.select([0, jump], [], [])[0]:
        data = os.read(0, 65536) if source == 0 else jump.recv(65536)
        if not data:
            raise SystemExit
        if source == 0:
            jump.sendall(data)
        while source != 0 and data:
            data = data[os.write(1, data):]
"""


@contextlib.contextmanager
def line_of_hosts(folder):
    if os.geteuid() or not Path("/usr/sbin/sshd").exists():
        pytest.skip("hosts in network namespaces need root and sshd")
    folder.mkdir(parents=True, exist_ok=True)
    keygen(folder / "key")
    (folder / "relay.py").write_text(RELAY)
    servers = {}
    try:
        for node in MANAGEMENT:
            servers[node] = start(folder, node)
        line = Line(folder, {node: server.pid for node, server in servers.items()})
        for node in servers:
            wait_for_sshd(line, node)
        wire(line)
        describe(line)
        yield line
    finally:
        for server in servers.values():
            end_namespace(server)


def keygen(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", path], check=True)


def start(folder, node):
    own = folder / node
    (own / "home/.ssh").mkdir(parents=True)
    (own / "home/.ssh/authorized_keys").write_text((folder / "key.pub").read_text())
    keygen(own / "host_key")
    settings = ["UsePAM no", "StrictModes no", "PasswordAuthentication no", "Subsystem sftp internal-sftp"]
    (own / "sshd_config").write_text("\n".join([f"HostKey {own / 'host_key'}", *settings, ""]))
    with (own / "sshd.log").open("w") as log:
        argv = ["unshare", "--net", "--mount", "sh", "-c", BOOT, "sh", own]
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def wait_for_sshd(line, node):
    deadline, log = time.monotonic() + 60, line.folder / node / "sshd.log"
    while "Server listening" not in log.read_text():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


def wire(line):
    line.on(
        "jump",
        f"ip link add lan type bridge; ip address add {MANAGEMENT['jump']}/24 dev lan; ip link set lan up",
    )
    for node in NODES:
        pair = f"ip link add {node} type veth peer eth0 netns {line.pids[node]}"
        line.on("jump", f"{pair}; ip link set {node} master lan up")
        line.on(node, f"ip address add {MANAGEMENT[node]}/24 dev eth0; ip link set eth0 up")
        line.on(node, f"ip route add default via {MANAGEMENT['jump']}")
    for port, node in (("data0", "sender"), ("data1", "receiver")):
        (near, near_mac), (far, far_mac) = PORTS["router"][port], PORTS[node]["data0"]
        peer = f"peer name {far} address {far_mac} netns {line.pids[node]}"
        line.on("router", f"ip link add {near} address {near_mac} type veth {peer}")


def describe(line):
    folder = line.folder
    known = [
        f"{address} {(folder / node / 'host_key.pub').read_text()}" for node, address in MANAGEMENT.items()
    ]
    (folder / "known_hosts").write_text("".join(known))
    (folder / "ssh_config").write_text(
        f"Host jump\n  HostName {MANAGEMENT['jump']}\n  ProxyCommand {line.way_in}\n"
        "Host * !jump\n  ProxyJump jump\n"
        f"Host *\n  User root\n  IdentityFile {line.key}\n  IdentitiesOnly yes\n"
        f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
    )
    line.inventory.write_text(
        f"sender ansible_host={MANAGEMENT['sender']}\n"
        f"middle ansible_host={MANAGEMENT['router']} fabrepro_node=router"
        f" fabrepro_data0=ens1 fabrepro_data1={PORTS['router']['data1'][1].upper()}\n"
        f"receiver ansible_host={MANAGEMENT['receiver']}\n"
        f"[all:vars]\nansible_ssh_common_args=-F {folder}/ssh_config\n"
    )


def end_namespace(server):
    """End sshd and all that it started, which are the processes in the network namespace made for it."""
    with contextlib.suppress(OSError):
        namespace = Path(f"/proc/{server.pid}/ns/net").readlink()
        if namespace != Path("/proc/self/ns/net").readlink():
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if (process / "ns/net").readlink() == namespace:
                        os.kill(int(process.name), signal.SIGKILL)
    server.kill()
    server.wait()
