"""What the record keeps of each stage that ended: a folder with its name, in one archive."""

from __future__ import annotations

import io
import json
import tarfile
from pathlib import Path
from typing import Any

# A larger output stays in the working folder. stage.json has its fingerprint.
MOST_KEPT = 20_000_000
_MOST_LOGGED = 200_000


def pack(archive: tarfile.TarFile, tasks: dict[str, Any]) -> None:
    for name, task in tasks.items():
        if not task["is_wanted"]:
            continue
        ended = {each: folder for each in (*task["own"], name) if (folder := _folder(each, tasks))}
        if name not in ended and all(folder.parent.name != "failed" for folder in ended.values()):
            continue
        accounts = {}
        for each, folder in ended.items():
            accounts[tasks[each]["label"]] = account = json.loads((folder / "stage.json").read_text())
            account["said"] = (
                _end_of(folder / "logs/err.txt").decode(errors="replace").strip().rpartition("\n")[2]
            )
            if (note := folder / "shortfall.txt").is_file():
                account["shortfall"] = (
                    _end_of(note).decode(errors="replace").strip() or "it left some data out"
                )
            for stream in ("out", "err"):
                if logged := _end_of(folder / f"logs/{stream}.txt"):
                    _add(archive, f"{task['label']}/logs/{each}.{stream}", logged)
        _add(archive, f"{task['label']}/stage.json", json.dumps(accounts, indent=1).encode())
        for output in task["kept"] if name in ended else ():
            file = ended[name] / output
            if file.is_file() and file.stat().st_size <= MOST_KEPT and _was_made_here(file):
                _add(archive, f"{task['label']}/{output}", file.read_bytes())


def _was_made_here(file: Path) -> bool:
    """A link may lead to the pipeline's input data, or to any file of the user's."""
    target, work = file.resolve(), Path.cwd().resolve()
    return target.is_relative_to(work) and not target.is_relative_to(work / "store")


def _folder(name: str, tasks: dict[str, Any]) -> Path | None:
    places = Path(tasks[name]["folder"]), Path("failed", name)
    return next((folder for folder in places if (folder / "stage.json").exists()), None)


def _end_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - _MOST_LOGGED))
        return stream.read()


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
