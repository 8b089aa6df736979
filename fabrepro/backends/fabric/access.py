"""Check the user's keys and account, and write the files with which ssh and Ansible reach a slice."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

import yaml

from fabrepro.backends.base import Diagnostic
from fabrepro.backends.fabric import placement, reservation
from fabrepro.backends.fabric.account import Account, Settings, fabric_cli, read_settings, require_settings
from fabrepro.backends.fabric.placement import SHARED_NIC, Machine, Shape, Vm
from fabrepro.backends.fabric.reservation import SliceNote, poll_turns
from fabrepro.backends.ssh.inventory import Host
from fabrepro.core.errors import Failure
from fabrepro.core.files import write_atomically

_BOOT_TIMEOUT_S = 900.0
# sshd answers while cloud-init is still at work on users and packages.
_WAIT_FOR_CLOUD_INIT = "if command -v cloud-init; then timeout 300 cloud-init status --wait; fi; true"
# `doctor` looks for sites with room for this slice, which is about what a line topology takes.
_SMALL = Shape(tuple(Vm(node, 0, 2, 8, 10, ("data0", "data1")) for node in "abc"), (), "", SHARED_NIC)


def inventory(folder: Path, copy: int) -> Path:
    """Return the path of the record's Ansible inventory for one copy of the topology."""
    return reservation.access_folder(folder) / (f"inventory-{copy + 1}.yaml" if copy else "inventory.yaml")


def ssh_config(folder: Path) -> Path:
    """Return the path of the record's ssh configuration."""
    return reservation.access_folder(folder) / "ssh_config"


def require_slice_key(settings: Settings) -> None:
    """Raise Failure unless the slice key is a pair that both ssh and FABlib can use."""
    public = settings.slice_public_key
    _require_usable(settings.slice_key)
    if not public.is_file():
        command = f"ssh-keygen -y -f {shlex.quote(str(settings.slice_key))} > {shlex.quote(str(public))}"
        raise Failure(f"there is no public key in {public}", f"Run: {command}")
    given = public.read_text(errors="replace").split()[:2]
    hint = f"Move it and {settings.slice_key} away, then run: {fabric_cli('configure', 'setup')}"
    if not given or not given[0].startswith(("ssh-rsa", "ecdsa-")):
        raise Failure(f"{public} is not an RSA or ECDSA public key, and FABlib takes no other", hint)
    derived = _run(["ssh-keygen", "-y", "-P", "", "-f", str(settings.slice_key)]).stdout.split()[:2]
    if derived and derived != given:
        raise Failure(f"{public} is the public half of another key", hint)


def require_bastion(settings: Settings) -> None:
    """Log in to the bastion once, or raise Failure. Its keys expire, and a slice is no use without one."""
    _require_usable(settings.bastion_key)
    with tempfile.TemporaryDirectory() as temporary:
        config = Path(temporary, "ssh_config")
        config.write_text(_config_text(settings, Path(temporary), {}), encoding="utf-8")
        # The bastion gives no shell, so only ssh's log shows whether the login worked.
        log = _run(["ssh", "-F", str(config), "-o", "LogLevel=VERBOSE", "bastion", "true"], 45).stderr
    if "Authenticated to" in log:
        return
    if "Permission denied" in log:
        cause = f"{settings.bastion} refuses the key {settings.bastion_key} for {settings.bastion_user}"
        hint = f"Bastion keys expire. This makes a new one: {fabric_cli('configure', 'setup')}"
        raise Failure(cause, hint)
    cause = f"the bastion {settings.bastion} cannot be reached: {_last_line(log)}"
    raise Failure(cause, "Check that this network allows SSH to the outside.")


def write(settings: Settings, folder: Path, note: SliceNote) -> None:
    """Write the ssh and Ansible files anew.

    Call this before each use. A record may come from anybody, and ssh and Ansible would run what it says.
    """
    place = reservation.access_folder(folder)
    place.mkdir(exist_ok=True)
    by_names = {f"{name} {_alias(name, note)}": machine for name, machine in note.machines.items()}
    texts = {ssh_config(folder): _config_text(settings, place, by_names)}
    for copy in range(note.shape.copies):
        variables = {
            host.name: {
                "ansible_host": host.address,
                "ansible_ssh_common_args": shlex.join(host.ssh_options),
                **{f"fabrepro_{port}": mac for port, mac in host.devices.items()},
            }
            for host in hosts(folder, note, copy)
        }
        texts[inventory(folder, copy)] = yaml.safe_dump({"all": {"hosts": variables}}, width=10_000)
    # `status` may run beside a sweep, so files are replaced whole, and another writer's partial file stays.
    for other in set(place.iterdir()) - {*texts, place / "known_hosts"}:
        if other.is_dir() and not other.is_symlink():
            shutil.rmtree(other)
        elif other.suffix != ".partial":
            other.unlink()
    for file, text in texts.items():
        write_atomically(file, text, mode=0o600)
    (place / "known_hosts").touch()


def hosts(folder: Path, note: SliceNote, copy: int) -> tuple[Host, ...]:
    """Return the nodes of one copy of the topology as hosts for the ssh back end."""
    options = ("-F", str(ssh_config(folder)))
    names = {vm.node: vm.name(copy) for vm in note.shape.vms}
    macs = {node: note.machines[name].macs for node, name in names.items()}
    return tuple(
        Host(node, node, options, _alias(name, note), {port: mac.lower() for port, mac in macs[node].items()})
        for node, name in names.items()
    )


def login(folder: Path, node: str) -> list[str]:
    """Return the command that opens a shell on a node, through the bastion."""
    return ["ssh", "-F", str(ssh_config(folder)), node]


def wait_for_sshd(folder: Path, nodes: Iterable[str]) -> None:
    """Wait until every node accepts a login and has finished booting."""
    waiting = list(nodes)
    for _ in poll_turns(_BOOT_TIMEOUT_S):
        while waiting:
            done = _run([*login(folder, waiting[0]), _WAIT_FOR_CLOUD_INIT], 400)
            if done.returncode:
                break
            waiting.pop(0)
        if not waiting:
            return
        if "Host key verification failed" in done.stderr:
            known = reservation.access_folder(folder) / "known_hosts"
            cause = f"the host key of {waiting[0]} or of the bastion has changed"
            raise Failure(cause, f"If FABRIC has announced that, delete {known}.")
    cause = f"{waiting[0]} does not answer over SSH: {_last_line(done.stderr)}"
    raise Failure(cause, "The same command tries again. For a new slice, release this one first.")


def require_tools() -> str:
    """Return FABlib's version, or raise Failure if Python is too old or FABlib or OpenSSH is missing."""
    if sys.version_info < (3, 11):
        hint = "Remove .venv, and give make a newer one, as in: PYTHON=python3.11"
        raise Failure("FABlib needs Python 3.11 or later", hint)
    if not shutil.which("ssh") or not shutil.which("ssh-keygen"):
        raise Failure("ssh is not installed", "Install OpenSSH's client (openssh-client on Debian).")
    try:
        return metadata.version("fabrictestbed-extensions")
    except metadata.PackageNotFoundError:
        hint = "In a clone, run: make setup BACKEND=fabric. With pip, install 'fabrepro[fabric]'."
        raise Failure("FABlib is not installed", hint) from None


def findings(site: str | None) -> Iterator[Diagnostic]:
    """Yield the checks of `doctor` in the order of a new user's steps. Only the token is changed."""
    tools = _finding("FABlib", lambda: f"{require_tools()}, with OpenSSH")
    yield tools
    if not tools.ok:
        return
    settings = read_settings()
    source = settings.file if settings.file.is_file() else "the environment"
    given = _finding("settings", lambda: require_settings(settings), f"from {source}")
    yield given
    if not given.ok:
        return
    yield _finding("slice key", lambda: require_slice_key(settings), str(settings.slice_key))
    login = f"logged in as {settings.bastion_user}@{settings.bastion}"
    yield _finding("bastion", lambda: require_bastion(settings), login)
    try:
        account = Account(settings)
    except Failure as failure:
        yield Diagnostic("token", False, failure.cause, failure.hint)
        return
    yield Diagnostic("token", True, f"valid until {reservation.local_time(account.token_expiry)}")
    tags = ", ".join(sorted(account.project.tags)) or "none, which is enough for most studies"
    yield Diagnostic("project", True, f"{account.project.name}; permissions: {tags}")
    left = account.quota_left()
    limits = ", ".join(f"{hours:,.0f} {name} hours left" for name, hours in (left or {}).items())
    yield Diagnostic("quota", True, "not shown to this account" if left is None else limits or "none is set")

    def room() -> str:
        placements = placement.candidates(account.sites(), site, _SMALL, settings.avoid)
        return "room at " + ", ".join(choice.site for choice in placements[:8])

    yield _finding("sites", room)


def _alias(name: str, note: SliceNote) -> str:
    """Return a name that no other slice's node has, because Ansible shares connections by host name."""
    return f"{name}.{note.name}"


def _config_text(settings: Settings, place: Path, machines: Mapping[str, Machine]) -> str:
    """Return an ssh configuration for the bastion and the machines behind it, to be stored in `place`."""
    host, _, port = settings.bastion.partition(":")
    config = str(place / "ssh_config")
    jump = {"ProxyJump": "bastion"}
    if shlex.quote(config) != config or "%" in config:
        # For ProxyJump, ssh hands this file's path to a shell unquoted.
        jump = {"ProxyCommand": f"ssh -F {shlex.quote(config).replace('%', '%%')} -W '[%h]:%p' bastion"}
    bastion = {"HostName": host, "Port": port or "22", "User": settings.bastion_user}
    blocks = {"bastion": {**bastion, "IdentityFile": _quoted(settings.bastion_key)}}
    key = _quoted(settings.slice_key)
    for names, machine in machines.items():
        blocks[names] = {"HostName": machine.address, "User": machine.user, "IdentityFile": key, **jump}
    blocks["*"] = {
        "IdentitiesOnly": "yes",
        "BatchMode": "yes",
        "ConnectTimeout": "30",
        "ServerAliveInterval": "30",
        # FABRIC gives an address to one slice after another, so each slice has its own file.
        "UserKnownHostsFile": _quoted(place / "known_hosts"),
        "StrictHostKeyChecking": "accept-new",
    }
    return "\n".join(
        f"Host {names}\n" + "".join(f"    {option} {value}\n" for option, value in options.items())
        for names, options in blocks.items()
    )


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("%", "%%") + '"'


def _require_usable(key: Path) -> None:
    if not key.is_file():
        raise Failure(f"there is no key in {key}", f"Run: {fabric_cli('configure', 'setup')}")
    tried = _run(["ssh-keygen", "-y", "-P", "", "-f", str(key)])
    if not tried.returncode:
        return
    if "bad permissions" in tried.stderr:
        raise Failure(f"others can read {key}, so ssh ignores it", f"Run: chmod 600 {shlex.quote(str(key))}")
    if "passphrase" not in tried.stderr:
        hint = f"Move it away, then run: {fabric_cli('configure', 'setup')}"
        raise Failure(f"{key} is not a private key", hint)
    fingerprint = _run(["ssh-keygen", "-l", "-f", str(key)]).stdout.split()[1:2]
    if not fingerprint or fingerprint[0] not in _run(["ssh-add", "-l"]).stdout:
        cause = f"{key} has a passphrase, and no ssh-agent holds it"
        raise Failure(cause, f"Run: ssh-add {shlex.quote(str(key))}")


def _run(command: list[str], limit_s: float = 30) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=limit_s
        )
    except subprocess.TimeoutExpired as timeout:
        log = (timeout.stderr or b"").decode(errors="replace")
        return subprocess.CompletedProcess(command, 255, "", f"{log}\nno answer in {limit_s:.0f} s")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _finding(subject: str, check: Callable[[], str | None], detail: str = "") -> Diagnostic:
    try:
        return Diagnostic(subject, True, check() or detail)
    except Failure as failure:
        return Diagnostic(subject, False, failure.cause, failure.hint)
