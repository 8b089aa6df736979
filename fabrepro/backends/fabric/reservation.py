"""A slice's life: made or found again, kept alive, given back."""

from __future__ import annotations

import os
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

# MERGED: The note in a record that names its slice. No other slice is ever touched.
_NOTE = ".held-fabric.json"


class SliceNote(BaseModel):
    name: str = Field(pattern=r"^fabrepro-[0-9a-f]{12}$")
    project: str
    site: str
    shape: Shape
    # The physical hosts that were asked for, by node.
    hosts: dict[str, str] = {}
    # These are known once the slice has come up.
    machines: dict[Word, Machine] = {}
    lease_end: datetime | None = None


def new_name() -> str:
    return f"fabrepro-{secrets.token_hex(6)}"


def access_folder(folder: Path) -> Path:
    return folder.absolute() / ".held-fabric"


def load_note(folder: Path) -> SliceNote | None:
    try:
        return SliceNote.model_validate_json((folder / _NOTE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:
        hint = "Delete the record's slice (fabrepro-...) in FABRIC's portal, and then this file."
        raise BadInput("this note of a slice is damaged", hint, str(folder / _NOTE)) from None


def save(folder: Path, held: SliceNote) -> None:
    staged = folder / f"{_NOTE}.new"
    with staged.open("w", encoding="utf-8") as stream:
        stream.write(held.model_dump_json(indent=1) + "\n")
        stream.flush()
        os.fsync(stream.fileno())
    staged.replace(folder / _NOTE)


def forget(folder: Path) -> None:
    for note in folder.glob(HELD):
        note.unlink()
    shutil.rmtree(access_folder(folder), ignore_errors=True)
    (folder / _NOTE).unlink(missing_ok=True)


def release_command(folder: Path) -> str:
    return shlex.join(["fabrepro", "release", str(folder)])


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"


def reminder(folder: Path, held: SliceNote) -> str:
    state = f"is still held, until {when(held.lease_end)}" if held.lease_end else "may still be held"
    return f"The slice {held.name} at {held.site} {state}. `{release_command(folder)}` gives it back."


LONGEST_POLL_S = 15.0
PATIENCE_S = 1800.0
KEEP_ALIVE_EVERY_S = 600.0
_MAX_SITES = 3
_MAX_MISSED_ANSWERS = 8

T = TypeVar("T")


class DidNotStart(Failure):
    """Nothing is held, and another site may do better."""


class NotListed(Failure):
    """A slice that should be alive. FABRIC's list is also empty for another user, and when it is ill."""


def pauses(limit_s: float) -> Iterator[None]:
    """One turn at once, then more at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + limit_s, LONGEST_POLL_S / 30
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_POLL_S)
        yield


def obtain(account: Account, folder: Path, shape: Shape, site: str | None, hours: int) -> SliceNote:
    """The record's slice, up and with a lease of about so many hours."""
    note = load_note(folder)
    if note and look_up(account, folder, note):
        _require_fit(folder, note, shape, site)
        copies = f", whose copies of the topology stay at {note.shape.copies}" * (
            note.shape.copies != shape.copies
        )
        say(f"Going on with the slice {note.name} at {note.site}{copies}.")
        return extend(account, folder, _started(account, folder, note), hours)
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
        if note.site in (each.site for each in (*first, last)) and note.shape == shape:
            return _make(account, folder, note, hours)
        forget(folder)

    def make(at: placement.Placement) -> SliceNote:
        new = SliceNote(
            name=new_name(), project=account.project.id, site=at.site, hosts=at.hosts, shape=shape
        )
        return _make(account, folder, new, hours)

    for each in first:
        try:
            return make(each)
        except DidNotStart as failure:
            say(f"Trying another site, since {failure.cause}")
    return make(last)


def with_machines(account: Account, folder: Path, note: SliceNote) -> SliceNote:
    if not (found := look_up(account, folder, note)):
        raise Failure(f"the slice {note.name} has just ended", "The same command makes a new one.")
    note = note.model_copy(update={"machines": _insisting(lambda: account.machines(found, note.shape))})
    save(folder, note)
    return note


def look_up(account: Account, folder: Path, note: SliceNote) -> Slice | None:
    """The slice while it lives. None only where it is safe to forget it."""
    if note.lease_end and note.lease_end < now() and note.project != account.project.id:
        return None
    if note.project != account.project.id:
        cause = f"the slice {note.name} belongs to project {note.project}, not {account.project.id}"
        raise Failure(cause, f"Set FABRIC_PROJECT_ID to that in {account.settings.file}.")
    found = _insisting(lambda: account.find(note.name))
    if not found and note.lease_end and note.lease_end > now():
        hint = f"Use the account that made it. If it is gone, run: {release_command(folder)} --force"
        raise NotListed(f"FABRIC lists no slice {note.name} for this account", hint)
    return found if found and not found.is_gone else None


def extend(account: Account, folder: Path, note: SliceNote, hours: int) -> SliceNote:
    """Renew a lease that is half a day short of `hours`. A refusal ends no sweep: the old lease holds."""
    try:
        found = account.find(note.name)
        if not found or found.is_gone or found.is_changing or not found.lease_end:
            return note
        wanted = now() + timedelta(hours=hours)
        if found.lease_end < wanted - timedelta(hours=SPARE_HOURS / 2):
            account.renew(found, wanted)
            found = _settled(account, note) or found
        if found.lease_end and found.lease_end != note.lease_end:
            note = note.model_copy(update={"lease_end": found.lease_end})
            save(folder, note)
            say(f"The lease of {note.name} now ends {when(found.lease_end)}.")
    except Failure as failure:
        until = f" The lease ends {when(note.lease_end)}." if note.lease_end else ""
        say(f"Warning: {failure}{until}")
    return note


@contextmanager
def kept_alive(account: Account, folder: Path, note: SliceNote) -> Iterator[None]:
    """Renews the lease, and with it the token, which FABRIC lets lapse after a day with no refresh."""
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
    # FABRIC refuses to delete a slice that is changing.
    if look_up(account, folder, note) and (found := _settled(account, note)) and not found.is_gone:
        _insisting(lambda: account.delete(found))
        say(f"Gave back the slice {note.name} at {note.site}.")
    forget(folder)


def _make(account: Account, folder: Path, note: SliceNote, hours: int) -> SliceNote:
    # First the note, so that no kill can leave a slice that nothing names.
    save(folder, note)
    say(f"Asking for the slice {note.name} at {note.site}, for {hours} h. This takes some minutes.")
    try:
        account.submit(note.name, note.site, note.hosts, note.shape, hours)
    except Refusal as refusal:
        # FABlib sends a request again after an error, and is then refused for the slice that it has made.
        found = _insisting(lambda: account.find(note.name))
        if not found or found.is_gone:
            if refusal.status in (None, 502, 503, 504):
                raise
            forget(folder)
            raise DidNotStart(
                refusal.cause, "Nothing is held. Try again later, or at another site."
            ) from None
    return _started(account, folder, note)


def _started(account: Account, folder: Path, note: SliceNote) -> SliceNote:
    if not (found := _settled(account, note)):
        raise NotListed(f"FABRIC does not list the slice {note.name}", "The same command tries again.")
    if found.state in ("StableOK", "ModifyOK"):
        note = note.model_copy(update={"lease_end": found.lease_end})
        save(folder, note)
        return note
    reason = account.faults(found) or f"its state is {found.state}"
    if note.lease_end and not found.is_gone:
        # It has been up, so it may hold finished runs, and its machines may well answer.
        say(f"Warning: FABRIC reports a fault in the slice {note.name}: {reason}")
        return note
    give_back(account, folder, note)
    hint = "Nothing is held. Try again later, or at another site."
    raise DidNotStart(f"the slice at {note.site} did not start: {reason}", hint)


def _settled(account: Account, note: SliceNote) -> Slice | None:
    for _ in pauses(PATIENCE_S):
        found = _insisting(lambda: account.find(note.name))
        if not found or not found.is_changing:
            return found
    cause = f"FABRIC has been setting up the slice {note.name} for {PATIENCE_S / 60:.0f} minutes"
    raise Failure(cause, "The same command goes on waiting.")


def _insisting(ask: Callable[[], T]) -> T:
    for missed, _ in enumerate(pauses(PATIENCE_S), 1):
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
        cause = (
            "this record's slice lacks nodes, links or memory that the study now needs, or has other machines"
        )
        raise BadInput(cause, hint, str(folder))
