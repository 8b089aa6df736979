"""Make a record's slice or find it again, keep it alive, and give it back."""

from __future__ import annotations

import secrets
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from fabrepro.backends.fabric import placement
from fabrepro.backends.fabric.account import Account, Refusal, Slice, now
from fabrepro.backends.fabric.placement import SPARE_HOURS, Machine, Shape, Word
from fabrepro.backends.ssh.reservation import HELD
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.files import write_atomically

_NOTE = ".held-fabric.json"
MAX_POLL_S = 15.0
TIMEOUT_S = 1800.0
KEEP_ALIVE_EVERY_S = 600.0
_NOTHING_HELD = "Nothing is held. Try again later, or at another site."
_MAX_SITES = 3
_MAX_MISSED_ANSWERS = 8
_T = TypeVar("_T")


class SliceNote(BaseModel):
    """This note in a record names its slice. No other slice is ever touched."""

    name: str = Field(pattern=r"^fabrepro-[0-9a-f]{12}$")
    project: str
    site: str
    shape: Shape
    # These are the physical hosts that were asked for, by node.
    hosts: dict[str, str] = {}
    # These are known once the slice has come up.
    machines: dict[Word, Machine] = {}
    lease_end: datetime | None = None


class _DidNotStart(Failure):
    """Nothing is held, and another site may do better."""


class NotListed(Failure):
    """FABRIC does not list a slice that should be alive, as happens for another user or in an outage."""


def access_folder(folder: Path) -> Path:
    """Return the record's folder for the files with which ssh and Ansible reach the slice."""
    return folder.absolute() / ".held-fabric"


def load_note(folder: Path) -> SliceNote | None:
    """Return the note of the record's slice, or None if it holds none."""
    try:
        return SliceNote.model_validate_json((folder / _NOTE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:
        hint = "Delete the record's slice (fabrepro-...) in FABRIC's portal, and then this file."
        raise BadInput("this note of a slice is damaged", hint, str(folder / _NOTE)) from None


def save(folder: Path, note: SliceNote) -> None:
    """Write the note into the record, so that it survives a kill or a power cut."""
    write_atomically(folder / _NOTE, note.model_dump_json(indent=1) + "\n")


def forget(folder: Path) -> None:
    """Delete all that the record knows about its slice and hosts. The slice itself is not touched."""
    for note in folder.glob(HELD):
        note.unlink()
    shutil.rmtree(access_folder(folder), ignore_errors=True)
    (folder / _NOTE).unlink(missing_ok=True)


def release_command(folder: Path) -> str:
    """Return the command with which the user gives the record's slice back."""
    return shlex.join(["fabrepro", "release", str(folder)])


def local_time(moment: datetime) -> str:
    """Format a moment in the user's time zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"


def reminder(folder: Path, note: SliceNote) -> str:
    """Say that the slice is still held, and how to give it back."""
    state = f"is still held, until {local_time(note.lease_end)}" if note.lease_end else "may still be held"
    return f"The slice {note.name} at {note.site} {state}. `{release_command(folder)}` gives it back."


def poll_turns(limit_s: float) -> Iterator[None]:
    """Yield once immediately, and then at growing intervals until the time is up."""
    deadline = time.monotonic() + limit_s
    pause = MAX_POLL_S / 30
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, MAX_POLL_S)
        yield


def obtain(account: Account, folder: Path, shape: Shape, site: str | None, hours: int) -> SliceNote:
    """Return the note of a running slice with a lease of about `hours`. Make one if the record has none."""
    note = load_note(folder)
    if note and look_up(account, folder, note):
        _require_fit(folder, note, shape, site)
        say(f"Resuming with the slice {note.name} at {note.site}.")
        if note.shape.copies != shape.copies:
            say(f"Its number of copies of the topology stays at {note.shape.copies}.")
        return extend(account, folder, _wait_until_started(account, folder, note), hours)
    if note and note.lease_end:
        say(f"The slice {note.name} is gone. Any runs that were only there will be made again.")
        forget(folder)
        note = None
    placement.require_permissions(account.project, shape)
    placement.require_quota(account.quota_left() or {}, shape, hours)
    placement.require_image(account.images(), shape)
    *first, last = placement.candidates(account.sites(), site, shape, account.settings.avoid)[:_MAX_SITES]
    # A request that got no answer may still arrive. Under the same name, FABRIC takes only one of the two.
    if note:
        if note.site in (choice.site for choice in (*first, last)) and note.shape == shape:
            return _make(account, folder, note, hours)
        forget(folder)

    def make(at: placement.Placement) -> SliceNote:
        name = f"fabrepro-{secrets.token_hex(6)}"
        new = SliceNote(name=name, project=account.project.id, site=at.site, hosts=at.hosts, shape=shape)
        return _make(account, folder, new, hours)

    for choice in first:
        try:
            return make(choice)
        except _DidNotStart as failure:
            say(f"Trying another site, since {failure.cause}")
    return make(last)


def with_machines(account: Account, folder: Path, note: SliceNote) -> SliceNote:
    """Add the addresses of the slice's machines to the note, save it and return it."""
    slice_ = look_up(account, folder, note)
    if not slice_:
        raise Failure(f"the slice {note.name} has just ended", "The same command makes a new one.")
    note = note.model_copy(update={"machines": _with_retries(lambda: account.machines(slice_, note.shape))})
    save(folder, note)
    return note


def look_up(account: Account, folder: Path, note: SliceNote) -> Slice | None:
    """Return the slice while it lives. Return None only if it is safe to forget the slice."""
    if note.lease_end and note.lease_end < now() and note.project != account.project.id:
        return None
    if note.project != account.project.id:
        cause = f"the slice {note.name} belongs to project {note.project}, not {account.project.id}"
        raise Failure(cause, f"Set FABRIC_PROJECT_ID to that in {account.settings.file}.")
    slice_ = _with_retries(lambda: account.find(note.name))
    if not slice_ and note.lease_end and note.lease_end > now():
        hint = f"Use the account that made it. If it is gone, run: {release_command(folder)} --force"
        raise NotListed(f"FABRIC lists no slice {note.name} for this account", hint)
    return slice_ if slice_ and not slice_.is_gone else None


def extend(account: Account, folder: Path, note: SliceNote, hours: int) -> SliceNote:
    """Renew a lease that is half a day short of `hours`. A refusal only warns, since the old lease holds."""
    try:
        slice_ = account.find(note.name)
        if not slice_ or slice_.is_gone or slice_.is_changing or not slice_.lease_end:
            return note
        wanted = now() + timedelta(hours=hours)
        if slice_.lease_end < wanted - timedelta(hours=SPARE_HOURS / 2):
            account.renew(slice_, wanted)
            slice_ = _wait_until_settled(account, note) or slice_
        if slice_.lease_end and slice_.lease_end != note.lease_end:
            note = note.model_copy(update={"lease_end": slice_.lease_end})
            save(folder, note)
            say(f"The lease of {note.name} now ends {local_time(slice_.lease_end)}.")
    except Failure as failure:
        until = f" The lease ends {local_time(note.lease_end)}." if note.lease_end else ""
        say(f"Warning: {failure}{until}")
    return note


@contextmanager
def kept_alive(account: Account, folder: Path, note: SliceNote) -> Iterator[None]:
    """Renew the lease in the background, and with it the token, which lapses after a day with no refresh."""
    stop = threading.Event()

    def keep(current: SliceNote) -> None:
        while not stop.wait(KEEP_ALIVE_EVERY_S):
            current = extend(account, folder, current, SPARE_HOURS)

    keeper = threading.Thread(target=keep, args=(note,), daemon=True)
    keeper.start()
    try:
        yield
    finally:
        stop.set()
    # A renewal that is under way must not write the note after the slice is given back.
    keeper.join()


def give_back(account: Account, folder: Path, note: SliceNote) -> None:
    """Delete the slice if it still lives, and then forget it."""
    # FABRIC refuses to delete a slice that is changing.
    slice_ = _wait_until_settled(account, note) if look_up(account, folder, note) else None
    if slice_ and not slice_.is_gone:
        _with_retries(lambda: account.delete(slice_))
        say(f"Gave back the slice {note.name} at {note.site}.")
    forget(folder)


def _make(account: Account, folder: Path, note: SliceNote, hours: int) -> SliceNote:
    # The note is saved first, so that a kill cannot leave a slice that no record names.
    save(folder, note)
    say(f"Asking for the slice {note.name} at {note.site}, for {hours} h. This takes some minutes.")
    try:
        account.submit(note.name, note.site, note.hosts, note.shape, hours)
    except Refusal as refusal:
        # FABlib sends a request again after an error, and is then refused for the slice that it has made.
        slice_ = _with_retries(lambda: account.find(note.name))
        if not slice_ or slice_.is_gone:
            if refusal.status in (None, 502, 503, 504):
                raise
            forget(folder)
            raise _DidNotStart(refusal.cause, _NOTHING_HELD) from None
    return _wait_until_started(account, folder, note)


def _wait_until_started(account: Account, folder: Path, note: SliceNote) -> SliceNote:
    slice_ = _wait_until_settled(account, note)
    if not slice_:
        raise NotListed(f"FABRIC does not list the slice {note.name}", "The same command tries again.")
    if slice_.state in ("StableOK", "ModifyOK"):
        note = note.model_copy(update={"lease_end": slice_.lease_end})
        save(folder, note)
        return note
    reason = account.faults(slice_) or f"its state is {slice_.state}"
    if note.lease_end and not slice_.is_gone:
        # It has been up, so it may hold finished runs, and its machines may well answer.
        say(f"Warning: FABRIC reports a fault in the slice {note.name}: {reason}")
        return note
    give_back(account, folder, note)
    raise _DidNotStart(f"the slice at {note.site} did not start: {reason}", _NOTHING_HELD)


def _wait_until_settled(account: Account, note: SliceNote) -> Slice | None:
    for _ in poll_turns(TIMEOUT_S):
        slice_ = _with_retries(lambda: account.find(note.name))
        if not slice_ or not slice_.is_changing:
            return slice_
    cause = f"FABRIC has been setting up the slice {note.name} for {TIMEOUT_S / 60:.0f} minutes"
    raise Failure(cause, "The same command waits again.")


def _with_retries(ask: Callable[[], _T]) -> _T:
    """Call FABRIC, and try again a few times unless it refuses the user's credentials."""
    for missed, _ in enumerate(poll_turns(TIMEOUT_S), 1):
        try:
            return ask()
        except Refusal as refusal:
            if missed == _MAX_MISSED_ANSWERS or refusal.status in (401, 403):
                raise
    return ask()


def _require_fit(folder: Path, note: SliceNote, shape: Shape, site: str | None) -> None:
    hint = f"Choose another folder with --out, or first run: {release_command(folder)}"
    if not placement.is_at(note.site, site):
        raise BadInput(f"this record holds a slice at {note.site}, not {site}", hint, str(folder))
    if not note.shape.holds(shape):
        cause = "this record's slice lacks nodes, links or memory that are now needed, or has other machines"
        raise BadInput(cause, hint, str(folder))
