"""A loopback stand-in for FABRIC's REST services, written from the source of FABlib and of those services.

It is a process of its own, since FABRIC's graph library keeps one store per process. Tests read and change
its state through /control. Inside a network namespace it also serves HTTPS on port 443, as FABRIC does, and
then nothing in FABlib's way needs replacing.
"""

import itertools
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

PROJECT = "11111111-2222-3333-4444-555555555555"
TIME = "%Y-%m-%d %H:%M:%S %z"
AUTHORIZED = "home/.ssh/authorized_keys"
_NETWORKS = itertools.count(1)


def in_hours(hours):
    return (datetime.now(timezone.utc) + timedelta(hours=hours)).strftime(TIME)


def hours_until(text):
    return (datetime.strptime(text, TIME) - datetime.now(timezone.utc)).total_seconds() / 3600


def fresh_state():
    return {
        # These are free cores. FABRIC's summary is cached, so a site with room can still fail a sliver.
        "sites": {"A": 64, "B": 32},
        "closed_sites": [],
        # The next three are by site. By default a site has one host, no location and no dedicated NIC.
        "hosts": {},
        "locations": {},
        "cards": {},
        "failing_sites": [],
        "tags": [],
        "quotas": [],
        "token_hours": 4,
        "id_tokens": {},
        "refresh_token": "",
        "secrets": [],
        # For each site and node, this has {"address": ..., "macs": {port: ...}}.
        "machines": {},
        "slices": {},
        # A new or renewed slice is Configuring for this many queries.
        "slow_looks": 2,
        # {"METHOD /path": [[status, whether the work is done all the same], ...]}, each used once.
        "mishaps": {},
        "calls": [],
    }


class Refused(Exception):
    pass


class Services(BaseHTTPRequestHandler):
    state = fresh_state()
    lock = threading.Lock()

    def answer(self):
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        call = f"{self.command} {url.path}"
        mishaps = next((m for start, m in self.state["mishaps"].items() if call.startswith(start)), [])
        try:
            status, works = mishaps.pop(0) if mishaps else (200, True)
            with self.lock:
                reply = self.route(call) if works else None
            if status != 200:
                raise Refused(status, "upstream trouble")
        except Refused as refused:
            status, reply = refused.args[0], {"errors": [{"message": "Error", "details": refused.args[1]}]}
        text = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass

    def route(self, call):
        if call == "POST /control":
            self.state.update(self.body)
            return self.state
        if call == "POST /control/token":
            return self.new_token(self.body["hours"])
        self.state["calls"].append(call)
        if call == "POST /credmgr/tokens/refresh":
            if self.body["refresh_token"] != self.state["refresh_token"]:
                raise Refused(500, f"invalid_grant for {self.body['refresh_token']}")
            return {"data": [self.new_token(self.state["token_hours"])]}
        if call == "POST /credmgr/tokens/validate":
            self.require_token(self.body["token"])
            project = {"uuid": PROJECT, "name": "Trial", "tags": self.state["tags"]}
            return {"token": {"uuid": "me", "email": "me@example.org", "projects": [project]}}
        self.require_token(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if call in ("GET /quotas", "GET /not-https/quotas"):
            return {"results": self.state["quotas"]}
        return {"data": self.orchestrate(call)}

    def orchestrate(self, call):
        if call == "GET /resources/summary":
            return [self.summary()]
        if call == "POST /slices/creates":
            return self.create()
        if call == "GET /slices":
            # The name matches loosely, so that a client has to check it.
            wanted = self.query.get("name", "")
            return [self.look(made) for made in self.state["slices"].values() if wanted in made["name"]]
        if call == "GET /slivers":
            return self.state["slices"][self.query["slice_id"]]["slivers"]
        action, _, slice_id = call.rpartition("/")
        if not (found := self.state["slices"].get(slice_id)):
            raise Refused(404, f"nothing at {call}")
        if action == "GET /slices":
            return [self.look(found) | {"model": found["model"]}]
        if found["looks_left"]:
            raise Refused(500, "the slice is not yet stable, try again later")
        if action == "DELETE /slices/delete":
            found["state"] = "Dead"
        elif action == "POST /slices/renew" and self.query["lease_end_time"] > found["lease_end_time"]:
            found.update(lease_end_time=self.query["lease_end_time"], looks_left=self.state["slow_looks"])
        else:
            raise Refused(400, f"cannot {call}")
        return []

    def new_token(self, hours):
        token = {"id_token": secrets.token_hex(12), "refresh_token": secrets.token_hex(12)}
        self.state["secrets"] += token.values()
        self.state["refresh_token"] = token["refresh_token"]
        self.state["id_tokens"][token["id_token"]] = in_hours(hours)
        return token | {"expires_at": in_hours(hours)}

    def require_token(self, token):
        if hours_until(self.state["id_tokens"].get(token, in_hours(-1))) <= 0:
            raise Refused(401, f"the token {token} has expired")

    def summary(self):
        sites, hosts = [], []
        for name, cores in self.state["sites"].items():
            state = "Maint" if name in self.state["closed_sites"] else "Active"
            count = self.state["hosts"].get(name, 1)
            location = self.state["locations"].get(name)
            sites.append({"name": name, "state": state, "hosts_count": count, "location": location})
            for number in range(1, count + 1):
                host = {"name": f"{name.lower()}-w{number}", "site": name, "state": state}
                for what, free in {"cores": cores // count, "ram": 400, "disk": 2000}.items():
                    host |= {f"{what}_capacity": free + 8, f"{what}_allocated": 8, f"{what}_available": free}
                cards = {"capacity": self.state["cards"].get(name, 0), "allocated": 0}
                shared = {"capacity": 127, "allocated": 3}
                hosts.append(
                    host | {"components": {"SharedNIC-ConnectX-6": shared, "SmartNIC-ConnectX-5": cards}}
                )
        return {"sites": sites, "hosts": hosts}

    def look(self, found):
        state = "Configuring" if found["looks_left"] else found["state"]
        found["looks_left"] = max(0, found["looks_left"] - 1)
        return {key: found[key] for key in ("slice_id", "name", "lease_end_time")} | {"state": state}

    def create(self):
        from fim.slivers.capacities_labels import Labels, ReservationInfo
        from fim.user.topology import ExperimentTopology

        name, slice_id = self.query["name"], str(uuid.uuid4())
        if any(made["name"] == name and made["state"] != "Dead" for made in self.state["slices"].values()):
            raise Refused(500, f"Slice {name} already exists")
        topology = ExperimentTopology(graph_string=self.body["graph_model"])
        topology.validate()
        nodes = list(topology.nodes.values())
        sites = sorted({node.site for node in nodes})
        if (len(sites) > 1 or any(node.capacities.core > 2 for node in nodes)) and not self.state["tags"]:
            raise Refused(500, "PDP Authorization check failed")
        fails = any(site in self.state["failing_sites"] for site in sites)
        bridges = [service for service in topology.network_services.values() if str(service.type)[:2] == "L2"]
        slivers = []
        for number, element in enumerate([*nodes, *bridges]):
            notice = "Closing reservation due to failure in slice" if number else "Insufficient resources"
            sliver = {"sliver_id": str(uuid.uuid4()), "state": "Closed" if fails else "Active"}
            slivers.append(sliver | {"slice_id": slice_id, "sliver": {"Name": element.name}})
            info = ReservationInfo(reservation_id=sliver["sliver_id"], reservation_state=sliver["state"])
            info.error_message = notice if fails else ""
            element.set_properties(reservation_info=info)
        for number, node in enumerate(nodes, 1):
            invented = {"address": f"127.0.9.{number}", "macs": {}}
            machine = self.state["machines"].get(node.site, {}).get(node.name, invented)
            host = (node.labels and node.labels.instance_parent) or f"{node.site.lower()}-w1"
            node.set_properties(
                management_ip=machine["address"],
                capacity_allocations=node.capacities,
                label_allocations=Labels(instance_parent=host),
            )
            for interface in node.interface_list:
                card, socket = interface.name.split("-")[-2:]
                mac = machine["macs"].get(card, f"02:ab:00:00:{number:02}:{int(socket[1:]) - 1}{card[-1]}")
                interface.set_properties(label_allocations=Labels(mac=mac.upper()))
        self.state["slices"][slice_id] = {
            "slice_id": slice_id,
            "name": name,
            "state": "StableError" if fails else "StableOK",
            "looks_left": self.state["slow_looks"],
            "lease_end_time": self.query["lease_end_time"],
            "model": topology.serialize(),
            "slivers": slivers,
            # The rest is only for tests to read.
            "site": "+".join(sites),
            "hosts": {n.name: [n.site, n.get_property("label_allocations").instance_parent] for n in nodes},
            "kinds": sorted(str(bridge.type) for bridge in bridges),
            "ssh_keys": self.body["ssh_keys"],
            "nodes": {n.name: [n.image_ref, n.capacities.core, n.capacities.ram] for n in nodes},
            "networks": sorted(
                sorted(end.get_peers()[0].name for end in bridge.interface_list) for bridge in bridges
            ),
        }
        return slivers


def resolve_locally(host, port, *more, real=socket.getaddrinfo, **options):
    """Resolve only local names. FABlib first dials each service's whole setting as if it were a host name."""
    if str(host).startswith("http://127.0.0.1:"):
        host, port = "127.0.0.1", int(host.split(":")[2].split("/")[0])
    if host and host != "localhost" and host.strip("0123456789.") and ":" not in host:
        raise socket.gaierror(f"a test looked up {host}")
    return real(host, port, *more, **options)


@dataclass
class StandIn:
    port: int
    home: Path
    # This command enters its network namespace, if it has one.
    inside: tuple = ()
    bastion: object = None

    @property
    def config(self):
        return self.home / "work/fabric_config"

    @property
    def token_file(self):
        return self.home / ".tokens.json"

    def post(self, path, body):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("POST", path, json.dumps(body))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def state(self, **changes):
        return self.post("/control", changes)

    def live(self):
        return [made for made in self.state()["slices"].values() if made["state"] != "Dead"]

    def change_slice(self, name, /, **changes):
        slices = self.state()["slices"]
        next(made for made in slices.values() if made["name"] == name).update(changes)
        self.state(slices=slices)

    def issue_token(self, hours):
        self.token_file.write_text(json.dumps(self.post("/control/token", {"hours": hours})))

    def reset(self, image_user="ubuntu", **settings):
        """Start again with a new FABRIC, and a home folder that is laid out as in its JupyterHub."""
        self.state(**fresh_state())
        self.issue_token(4)
        (self.home / ".fabric/cache").mkdir(parents=True, exist_ok=True)
        images = {
            "default_ubuntu_22": {"default_user": image_user},
            "default_debian_12": {"default_user": image_user},
            "default_rocky_8": {"default_user": "rocky"},
            "default_rocky_9": {"default_user": "rocky"},
        }
        (self.home / ".fabric/cache/os_images.json").write_text(json.dumps(images))
        settings = {"project_id": PROJECT, "bastion_username": "me_0001"} | settings
        lines = [f"export FABRIC_{name.upper()}={value}\n" for name, value in settings.items() if value]
        (self.config / "fabric_rc").write_text("".join(lines))

    def environment(self):
        """Return a complete environment in which every service of FABRIC points to this stand-in."""
        url = "127.0.0.1" if self.inside else f"http://127.0.0.1:{self.port}"
        foreign = ("FABRIC_", "CILOGON_", "XDG_", "SSH_", "FABREPRO_CACHE")
        kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and "PROXY" not in k.upper()}
        return kept | {
            "HOME": str(self.home),
            "FABREPRO_OFFLINE": "1",
            "REQUESTS_CA_BUNDLE": str(self.home / "tls.crt"),
            **{f"FABRIC_{service}_HOST": url for service in ("CREDMGR", "ORCHESTRATOR", "AM", "CEPH_MGR")},
            # FABlib puts https:// before this one, unless it finds "https" somewhere in it.
            "FABRIC_CORE_API_HOST": url if self.inside else f"{url}/not-https",
            "FABRIC_BASTION_HOST": url.removeprefix("http://"),
        }


def make_key(file, kind="ecdsa", passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", file], check=True)


@contextmanager
def stand_in(home, inside=()):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fabric = StandIn(listener.getsockname()[1], home, inside)
        fabric.config.mkdir(parents=True)
        make_key(fabric.config / "slice_key")
        make_key(fabric.config / "fabric_bastion_key")
        argv = [*inside, sys.executable, __file__, str(listener.fileno()), *(["https"] if inside else [])]
        process = subprocess.Popen(argv, env=fabric.environment(), pass_fds=[listener.fileno()])
    try:
        yield fabric
    finally:
        process.kill()
        process.wait()


@contextmanager
def behind(hosts, folder):
    """Yield a stand-in inside the namespace of these hosts' jump host, which acts as its bastion."""
    with stand_in(folder / "home", ("nsenter", "-t", str(hosts.pids["jump"]), "-n")) as fabric:
        fabric.bastion = hosts
        shutil.copy(fabric.config / "fabric_bastion_key.pub", hosts.folder / "jump" / AUTHORIZED)
        yield fabric


def slivers(fabric, hosts):
    """Make sshd hosts the nodes of a slice. Those of another jump host reach the bastion over IPv6."""
    addresses, bastion, net = hosts.management, fabric.bastion, next(_NETWORKS)
    if hosts is not bastion:
        bastion.on("jump", f"ip link add lan{net} up type bridge")
        bastion.on("jump", f"ip address add 2001:db8:{net}::1/64 dev lan{net} nodad")
        addresses = {node: f"2001:db8:{net}::1{number}" for number, node in enumerate(addresses)}
        for node, address in addresses.items():
            moved = f"netns {bastion.pids['jump']} name {net}-{node}"
            hosts.on("jump", f"ip link set {node} down; ip link set {node} {moved}")
            bastion.on("jump", f"ip link set {net}-{node} master lan{net} up")
            hosts.on(node, f"ip address add {address}/64 dev eth0 nodad")
    for node in addresses:
        shutil.copy(fabric.config / "slice_key.pub", hosts.folder / node / AUTHORIZED)
    macs = {node: {port: mac for port, (_, mac) in ports.items()} for node, ports in hosts.ports.items()}
    return {node: {"address": address, "macs": macs[node]} for node, address in addresses.items()}


def serve_https():
    key, certificate = Path.home() / "tls.key", Path.home() / "tls.crt"
    request = (
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=stand-in -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = HTTPServer(("127.0.0.1", 443), Services)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()


if __name__ == "__main__":
    if "https" in sys.argv:
        serve_https()
    plain = HTTPServer(("127.0.0.1", 0), Services, bind_and_activate=False)
    plain.socket = socket.socket(fileno=int(sys.argv[1]))
    plain.serve_forever()
