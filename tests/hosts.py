"""Start real sshd hosts in network namespaces, as a line of three or any other network, behind a jump host.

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

NODES = ("sender", "router", "receiver")
LINE = ((("sender", "data0"), ("router", "data0")), (("router", "data1"), ("receiver", "data0")))
JUMP = "192.0.2.1"
BOOT = """
set -e
mount --bind "$1/home" /root
mount -t tmpfs none /var/lib
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
# The one that was inherited shows this machine's devices.
mount -t sysfs none /sys
ip link set lo up
exec /usr/sbin/sshd -D -e -f "$1/sshd_config"
"""


@dataclass
class Hosts:
    folder: Path
    pids: dict
    links: tuple

    @property
    def management(self):
        """Return each node's address on the management network."""
        nodes = [node for node in self.pids if node != "jump"]
        return {node: f"192.0.2.{number}" for number, node in enumerate(nodes, 11)}

    @property
    def ports(self):
        """Return the device and its MAC address, by node and port."""
        ports = {node: {} for node in self.management}
        for number, link in enumerate(self.links, 1):
            for end, (node, port) in enumerate(link, 1):
                ports[node][port] = f"ens{len(ports[node]) + 1}", f"02:00:00:00:{number:02}:{end:02}"
        return ports

    @property
    def inventory(self):
        return self.folder / "hosts.ini"

    @property
    def key(self):
        return self.folder / "key"

    def on(self, node, script, check=True):
        """Run a shell script in a host's namespaces, without going through sshd, and return its output."""
        argv = ["nsenter", "-t", str(self.pids[node]), "-n", "-m", "sh", "-ec", script]
        return subprocess.run(argv, capture_output=True, text=True, check=check).stdout

    @property
    def way_in(self):
        """Return a ProxyCommand that reaches the jump host's sshd."""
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


def line_of_hosts(folder):
    return _hosts(folder, NODES, LINE)


def hosts_for(topology, folder):
    links = tuple(tuple((port.node, port.name) for port in link) for link in topology.links)
    return _hosts(folder, [node.name for node in topology.nodes], links)


@contextlib.contextmanager
def _hosts(folder, nodes, links):
    if os.geteuid() or not Path("/usr/sbin/sshd").exists():
        # This import is not at the top, because tests/vm runs this file in a guest that has no pytest.
        import pytest

        pytest.skip("hosts in network namespaces need root and sshd")
    folder.mkdir(parents=True, exist_ok=True)
    keygen(folder / "key")
    (folder / "relay.py").write_text(RELAY)
    servers = {}
    try:
        for node in ("jump", *nodes):
            servers[node] = start(folder, node)
        line = Hosts(folder, {node: server.pid for node, server in servers.items()}, links)
        for node in servers:
            wait_for_sshd(line, node)
        wire(line)
        write_ssh_files(line)
        yield line
    finally:
        for server in servers.values():
            end_namespace(server)


def keygen(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", path], check=True)


def start(folder, node):
    host_folder = folder / node
    (host_folder / "home/.ssh").mkdir(parents=True)
    (host_folder / "home/.ssh/authorized_keys").write_text((folder / "key.pub").read_text())
    keygen(host_folder / "host_key")
    settings = ["UsePAM no", "StrictModes no", "PasswordAuthentication no", "Subsystem sftp internal-sftp"]
    (host_folder / "sshd_config").write_text(
        "\n".join([f"HostKey {host_folder / 'host_key'}", *settings, ""])
    )
    with (host_folder / "sshd.log").open("w") as log:
        argv = ["unshare", "--net", "--mount", "sh", "-c", BOOT, "sh", host_folder]
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def wait_for_sshd(line, node):
    deadline, log = time.monotonic() + 60, line.folder / node / "sshd.log"
    while "Server listening" not in log.read_text():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


def wire(line):
    """Join every host to the jump host's management network, and make the experiment's links."""
    line.on("jump", f"ip link add lan type bridge; ip address add {JUMP}/24 dev lan; ip link set lan up")
    for node, address in line.management.items():
        pair = f"ip link add {node} type veth peer eth0 netns {line.pids[node]}"
        line.on("jump", f"{pair}; ip link set {node} master lan up")
        line.on(node, f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        line.on(node, f"ip route add default via {JUMP}")
    for number, link in enumerate(line.links):
        ends = ["name {} address {} netns {}".format(*line.ports[n][port], line.pids[n]) for n, port in link]
        if len(ends) == 2:
            line.on("jump", f"ip link add {ends[0]} type veth peer {ends[1]}")
            continue
        line.on("jump", f"ip link add switch{number} up type bridge")
        for index, end in enumerate(ends):
            line.on("jump", f"ip link add s{number}p{index} up master switch{number} type veth peer {end}")


def write_ssh_files(line):
    """Write the known_hosts, ssh configuration and inventory with which the hosts are reached."""
    folder, addresses = line.folder, {"jump": JUMP, **line.management}
    known = [
        f"{address} {(folder / node / 'host_key.pub').read_text()}" for node, address in addresses.items()
    ]
    (folder / "known_hosts").write_text("".join(known))
    (folder / "ssh_config").write_text(
        f"Host jump\n  HostName {JUMP}\n  ProxyCommand {line.way_in}\n"
        "Host * !jump\n  ProxyJump jump\n"
        f"Host *\n  User root\n  IdentityFile {line.key}\n  IdentitiesOnly yes\n"
        f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
    )
    rows = []
    for node, ports in line.ports.items():
        # The inventory uses every way to name a node or a device. The router is named by a variable.
        # A node's first port is named by its device, and the others by their MAC addresses.
        devices = [
            f"fabrepro_{port}={name if index == 0 else mac.upper()}"
            for index, (port, (name, mac)) in enumerate(ports.items())
        ]
        row = ["middle" if node == "router" else node, f"ansible_host={addresses[node]}"]
        if node == "router":
            row.append("fabrepro_node=router")
        if len(ports) > 1:
            row += devices
        rows.append(" ".join(row))
    line.inventory.write_text(
        "\n".join([*rows, f"[all:vars]\nansible_ssh_common_args=-F {folder}/ssh_config\n"])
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
