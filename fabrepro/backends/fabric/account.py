"""Make every call to FABlib, and turn whatever it raises into a Failure that holds no secret."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from filelock import FileLock

from fabrepro.backends.fabric.placement import RESOURCES, Machine, Project, Shape, Site
from fabrepro.core import environment
from fabrepro.core.errors import Failure
from fabrepro.core.text import one_line

_TIME = "%Y-%m-%d %H:%M:%S %z"
_CHANGING = ("Nascent", "Configuring", "Modifying", "AllocatedOK")
_SETTLED = ("StableOK", "StableError", "ModifyOK", "ModifyError", "AllocatedError")
_GONE = ("Closing", "Dead")
_TOKEN_MARGIN = timedelta(minutes=45)
# The credential manager can put a new token, which we have never seen, into an error.
_TOKEN_LIKE = re.compile(r"eyJ[\w.-]+|(?<=_token)\W+[^\s,]{16,}|[\w=]{60,}")
# FABlib keeps every slice's graph in one store per process.
_ONE_AT_A_TIME = threading.RLock()


class Refusal(Failure):
    """FABRIC refused a request with this HTTP status, or gave no answer."""

    status: int | None = None


@dataclass(frozen=True)
class Settings:
    """These are FABlib's own settings, from fabric_rc and the FABRIC_* variables."""

    file: Path
    project: str
    token_file: Path
    bastion: str
    bastion_user: str
    bastion_key: Path
    slice_key: Path
    slice_public_key: Path
    avoid: frozenset[str]


@dataclass(frozen=True)
class Slice:
    id: str
    state: str
    lease_end: datetime | None

    @property
    def is_gone(self) -> bool:
        """Return whether the slice has ended or is being deleted."""
        return self.state in _GONE

    @property
    def is_changing(self) -> bool:
        """Return whether FABRIC is still making or modifying the slice."""
        return self.state in _CHANGING


class Account:
    """This is a user who has signed in to FABRIC. The token is refreshed as needed."""

    def __init__(self, settings: Settings) -> None:
        require_settings(settings)
        self.settings = settings
        self._secrets = {os.environ.get("CILOGON_REFRESH_TOKEN")}
        with self._as_refusal("check the token"):
            self._sign_in()

    def sites(self) -> list[Site]:
        """Return FABRIC's sites with their free resources and active hosts."""
        with self._request("list its sites") as fablib:
            options = {"output": "list", "quiet": True, "pretty_names": False}
            rows = fablib.list_sites(update=True, **options)
            hosts = fablib.list_hosts(update=False, **options)
            active = {host["name"]: _free(host) for host in hosts if host["state"] == "Active"}
            sites = []
            for row in rows:
                names = fablib.get_resources(update=False).get_hosts_by_site(row["name"])
                active_hosts = {name: active[name] for name in names if name in active}
                sites.append(
                    Site(row["name"], row["state"], _free(row), active_hosts, _location(row["location"]))
                )
            return sites

    def images(self) -> list[str]:
        """Return the names of the operating system images that FABRIC offers."""
        with self._request("list its images") as fablib:
            return list(fablib.get_os_images())

    def quota_left(self) -> dict[str, float] | None:
        """Return the unit-hours left of each limited resource, or None if FABRIC does not show them."""
        from fabrictestbed.external_api import core_api  # type: ignore[import, unused-ignore]

        with suppress(Refusal), self._request("list quotas") as fablib:
            api = core_api.CoreApi(fablib.get_core_api_host(), fablib.get_manager().get_id_token())
            left = {}
            for quota in api.list_quotas(project_uuid=self.project.id):
                kind = quota["resource_type"]
                if quota["resource_unit"].lower() == "hours" and quota["quota_limit"] > 0:
                    name = kind["name"] if isinstance(kind, dict) else kind
                    left[name.lower()] = quota["quota_limit"] - quota["quota_used"]
            return left
        return None

    def submit(self, name: str, site: str, hosts: Mapping[str, str], shape: Shape, hours: int) -> None:
        """Ask FABRIC for a slice, and return without waiting for it to start."""
        with self._request(f"make a slice at {site}") as fablib:
            request = fablib.new_slice(name)
            for copy in range(shape.copies):
                ends = {}
                for vm in shape.vms:
                    size = {"cores": vm.cores, "ram": vm.ram_gb, "disk": vm.disk_gb}
                    place = {"site": site.split("+")[vm.site], "host": hosts.get(vm.name(copy))}
                    node = request.add_node(vm.name(copy), image=shape.image, **place, **size)
                    for port, (card, index) in shape.sockets(vm).items():
                        if index == 0:
                            added = node.add_component(model=shape.nic, name=card)
                        ends[vm.node, port] = _interfaces(added)[index]
                for number, link in enumerate(shape.links, copy * len(shape.links)):
                    request.add_l2network(name=f"link{number}", interfaces=[ends[end] for end in link])
            request.submit(wait=False, lease_in_hours=hours)

    def find(self, name: str) -> Slice | None:
        """Return the user's slice of exactly this name, preferring a live one, or None."""
        with self._request("list slices") as fablib:
            # FABlib's Slice.update is not used, because it would hide a failed query.
            states = [*_CHANGING, *_SETTLED, *_GONE]
            listed = fablib.get_manager().list_slices(name=name, states=states, return_fmt="dto")
            matches = [
                Slice(item.slice_id, item.state, _time(item.lease_end_time))
                for item in listed
                if item.name == name
            ]
            return min(matches, key=lambda match: match.is_gone, default=None)

    def machines(self, slice_: Slice, shape: Shape) -> dict[str, Machine]:
        """Return the addresses, user and physical host of each node, by its name in the slice."""
        with self._request("describe the slice") as fablib:
            made = fablib.get_slice(slice_id=slice_.id)
            machines = {}
            for name, vm in shape.named().items():
                node = made.get_node(name)
                macs = {
                    port: _interfaces(node.get_component(card))[index].get_mac()
                    for port, (card, index) in shape.sockets(vm).items()
                }
                address = node.get_management_ip()
                if not (address and node.get_username() and all(macs.values())):
                    raise ValueError(f"it gives no address for {name} or one of its ports")
                machines[name] = Machine(str(address), node.get_username(), macs, node.get_host() or "")
            return machines

    def faults(self, slice_: Slice) -> str:
        """Return why slivers failed, without those that failed only as a consequence, or "" if unknown."""
        with suppress(Refusal), self._request("describe the slice") as fablib:
            errors = fablib.get_slice(slice_id=slice_.id).get_error_messages()
            notices = [
                f"{e['sliver'].get_name()}: {e['notice']}" for e in errors if e["notice"] and e["sliver"]
            ]
            return self._without_secrets("; ".join(notices))
        return ""

    def renew(self, slice_: Slice, until: datetime) -> None:
        """Ask FABRIC to extend the slice's lease to this time."""
        with self._request("renew the lease") as fablib:
            # FABlib's Slice.renew is not used, because it rounds down to whole days.
            fablib.get_manager().renew_slice(slice_id=slice_.id, lease_end_time=until.strftime(_TIME))

    def delete(self, slice_: Slice) -> None:
        """Delete this one slice."""
        with self._request("delete the slice") as fablib:
            if not slice_.id:
                raise ValueError("it has no id, and with none FABlib deletes all of the user's slices")
            fablib.get_manager().delete_slice(slice_id=slice_.id)

    def _sign_in(self) -> None:
        from fabrictestbed_extensions.fablib.fablib import FablibManager

        file = self.settings.token_file
        hint = f"Get a new one with: {fabric_cli('tokens', 'create', '--location', str(file))}"
        if not file.is_file():
            raise Failure(f"there is no FABRIC token in {file}", hint)
        # A refresh token works once, and FABlib does not lock its file. So each refresh starts from the
        # file, where another fabrepro or a notebook may have left a newer one.
        environment.cache().mkdir(parents=True, exist_ok=True)
        with FileLock(environment.cache() / "fabric-token.lock"):
            fablib = FablibManager(no_ssh=True, auto_token_refresh=False, log_file="", log_level="CRITICAL")
            manager = fablib.get_manager()
            problem = "there is no refresh token"
            self._secrets |= {manager.get_id_token(), manager.get_refresh_token()}
            if refresh_token := manager.get_refresh_token() or os.environ.get("CILOGON_REFRESH_TOKEN"):
                try:
                    self._secrets.update(manager.refresh_tokens(refresh_token=refresh_token))
                except Exception as error:
                    problem = self._reason(error)
        expiry = manager.id_token_expires_at()
        if not expiry or expiry <= now():
            raise Failure(f"the FABRIC token in {file} has expired or is not valid ({problem})", hint)
        try:
            claims = manager.tokens_validate(id_token=manager.get_id_token())["token"]
        except Exception as error:
            if getattr(error, "status_code", None) not in (400, 401, 403, 500):
                raise
            raise Failure(f"FABRIC refuses the token in {file}: {self._reason(error)}", hint) from None
        projects = {project.get("uuid"): project for project in claims.get("projects") or ()}
        ours = projects.get(self.settings.project)
        if not ours:
            raise Failure(f"the FABRIC token in {file} is not for project {self.settings.project}", hint)
        self.project = Project(ours["uuid"], ours.get("name") or "", frozenset(ours.get("tags") or ()))
        self.token_expiry: datetime = expiry
        self._fablib = fablib

    @contextmanager
    def _request(self, what: str) -> Iterator[Any]:
        """Yield FABlib with a fresh token. `what` completes the error message "FABRIC did not ..."."""
        with self._as_refusal(what):
            if self.token_expiry - now() < _TOKEN_MARGIN:
                self._sign_in()
            yield self._fablib

    @contextmanager
    def _as_refusal(self, what: str) -> Iterator[None]:
        try:
            with _ONE_AT_A_TIME:
                yield
        except Failure:
            raise
        except Exception as error:
            hint = "Check the network and https://portal.fabric-testbed.net, then give the same command."
            refusal = Refusal(f"FABRIC did not {what}: {self._reason(error)}", hint)
            refusal.status = getattr(error, "status_code", None)
            raise refusal from None

    def _reason(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        with suppress(ValueError, LookupError, TypeError):
            text = "; ".join(item["details"] for item in json.loads(text[text.index("{") :])["errors"])
        return self._without_secrets(text)

    def _without_secrets(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "[secret]")
        return one_line(_TOKEN_LIKE.sub(" [secret]", text))[:600]


def now() -> datetime:
    """Return the present time in UTC."""
    return datetime.now(timezone.utc)


def fabric_cli(*arguments: str) -> str:
    """Return a command of FABlib's own tool, with its path, since .venv may not be on the user's PATH."""
    beside = Path(sys.executable).with_name("fabric-cli")
    return shlex.join([str(beside) if beside.exists() else beside.name, *arguments])


def read_settings() -> Settings:
    """Read FABlib's settings without contacting FABRIC."""
    # FABlib logs settings and whole answers, and with no handler they would reach the terminal.
    if not logging.getLogger().handlers:
        logging.getLogger().addHandler(logging.NullHandler())
    from fabrictestbed_extensions.fablib.config.config import Config

    try:
        config: Any = Config(offline=True)
    except (ValueError, AttributeError, TypeError):
        raise Failure("FABlib cannot read fabric_rc", f"Run: {fabric_cli('configure', 'setup')}") from None
    return Settings(
        file=Path(config.config_file_path),
        project=config.get_project_id() or "",
        token_file=Path(config.get_token_location()),
        bastion=config.get_bastion_host(),
        bastion_user=config.get_bastion_username() or "",
        bastion_key=Path(config.get_bastion_key_location()).absolute(),
        slice_key=Path(config.get_default_slice_private_key_file()).absolute(),
        slice_public_key=Path(config.get_default_slice_public_key_file()).absolute(),
        avoid=frozenset(re.findall(r"[\w-]+", str(config.get_avoid()).upper())),
    )


def require_settings(settings: Settings) -> None:
    """Raise Failure unless the project and the bastion's user name are set."""
    given = {"FABRIC_PROJECT_ID": settings.project, "FABRIC_BASTION_USERNAME": settings.bastion_user}
    if lacking := [name for name, value in given.items() if not value]:
        cause = f"neither {settings.file} nor the environment sets {' or '.join(lacking)}"
        steps = "Get an account and join a project at https://portal.fabric-testbed.net. Then run: "
        raise Failure(cause, steps + fabric_cli("configure", "setup"))


def _time(text: str | None) -> datetime | None:
    return datetime.strptime(text, _TIME) if text else None


def _free(row: Mapping[str, Any]) -> dict[str, int]:
    return {name: row[f"{name}_available"] for name in RESOURCES}


def _location(given: Any) -> tuple[float, float] | None:
    with suppress(TypeError, ValueError):
        north, east = map(float, given)
        return (north, east) if north or east else None
    return None


def _interfaces(card: Any) -> list[Any]:
    return sorted(card.get_interfaces(), key=lambda interface: interface.get_name())
