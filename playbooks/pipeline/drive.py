"""Run a pipeline on this machine. node.json, beside this file, says where everything lies.

`prepare` makes the environments, and prints what the machine has as JSON.
`run` reads tasks as JSON, has Snakemake do those that are wanted, and writes a tar of the stages that ended.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import environments
import package
from task import fingerprint

KIT = Path(__file__).absolute().parent
NODE = json.loads((KIT / "node.json").read_text())
CACHE = Path(NODE["cache"])
_MOST_DOWNLOADS = 4


def prepare() -> dict[str, Any]:
    asked = NODE["environments"]
    programs = {
        name: {p["name"]: environments.version_of(p) for p in e["programs"]} for name, e in asked.items()
    }
    _refuse_small_disk()
    locks = {name: each["lock"] and KIT / "store" / each["lock"] for name, each in asked.items()}
    locks |= {"": None} if NODE["snakemake"] else {"": None, "Snakemake": KIT / "snakemake.lock"}
    with ThreadPoolExecutor(2) as pool:
        made = pool.map(lambda name: environments.ensure(name, locks[name], CACHE / "environments"), locks)
        found: dict[str, Any] = {
            name: {"python": python, "versions": {**versions, **programs.get(name, {})}}
            for name, (python, versions) in zip(locks, made)
        }
    if NODE["snakemake"]:
        version = environments.version_of({"name": NODE["snakemake"], "package": "", "asks": ["--version"]})
    else:
        version = found["Snakemake"]["versions"]["snakemake"]
    return {"environments": found, "snakemake": version, "cores": len(os.sched_getaffinity(0))}


def _refuse_small_disk() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("FABREPRO_DATA")
    # Sizes are enough to tell which files are there. Their checksums come later.
    own = {file.stat().st_size for file in Path(mirror).glob("geo/*/*")} if mirror else set()
    have = {md5: sum(f.stat().st_size for f in (CACHE / "reads").glob(f"{md5}*")) for md5 in NODE["reads"]}
    needed = sum(size - have[md5] for md5, size in NODE["reads"].items() if size not in own)
    if needed > (free := shutil.disk_usage(CACHE).free):
        raise environments.Unfit(
            f"the reads take {needed / 1e9:,.1f} GB more, and {CACHE} has {free / 1e9:,.1f} GB free."
            " Make room, or on this machine name a larger disk with FABREPRO_CACHE."
        )


def run(tasks: dict[str, Any]) -> str:
    """Returns any trouble that is no stage's own."""
    machine, trouble = prepare(), ""
    Path(NODE["work"]).mkdir(parents=True, exist_ok=True)
    os.chdir(NODE["work"])
    with Path("lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _lay_out(tasks, machine)
        status = _snakemake(tasks, machine)
        if status and not any(Path("failed").iterdir()):
            said = "\n  ".join(Path("snakemake.log").read_text(errors="replace").splitlines()[-12:])
            trouble = f"Snakemake ended with status {status}:\n  {said}"
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|gz") as archive:
            package.pack(archive, tasks)
    return trouble


def _lay_out(tasks: dict[str, Any], machine: dict[str, Any]) -> None:
    """In the working folder, which a cluster's nodes must share."""
    for folder in sorted(Path().glob("failed/*")):
        if _was_edited(folder):
            _set_aside(folder)
    for name in ("partial", "failed", "workflow"):
        shutil.rmtree(name, ignore_errors=True)
        Path(name).mkdir()
    for name in ("Snakefile", "task.py", "fetch.py", "meter.py"):
        shutil.copyfile(KIT / name, Path("workflow", name))
    shutil.copytree(KIT / "store", "store", dirs_exist_ok=True, copy_function=shutil.copyfile)
    for task in tasks.values():
        task.update(machine["environments"][task["environment"]])
        if "downloads" in task["resources"]:
            task["argv"] = [
                "python",
                str(Path("workflow/fetch.py").absolute()),
                *task["argv"],
                str(CACHE / "reads"),
            ]
        if (folder := Path(task["folder"])).exists() and not _is_intact(folder):
            _set_aside(folder)
    Path("workflow/tasks.json").write_text(json.dumps(tasks))


def _was_edited(folder: Path) -> bool:
    """Return whether a failed stage's folder has changed since it ended, as when somebody debugs it."""
    if not (account := folder / "stage.json").is_file():
        return True
    return any(path.lstat().st_mtime_ns > account.stat().st_mtime_ns for path in folder.rglob("*"))


def _set_aside(path: Path) -> None:
    Path("set-aside").mkdir(exist_ok=True)
    target = Path(tempfile.mkdtemp(prefix="", dir="set-aside"), path.name)
    path.rename(target)
    _say(f"Note: {path.absolute()} changed after its stage ended, and was moved to {target.absolute()}.")


def _is_intact(folder: Path) -> bool:
    """A power cut, or a later stage that wrote to its input, may have spoilt what was once whole."""
    try:
        wrote = json.loads((folder / "stage.json").read_text())["wrote"]
        return all(fingerprint(folder / name) == then for name, then in wrote.items())
    except (OSError, ValueError):
        return False


def _snakemake(tasks: dict[str, Any], machine: dict[str, Any]) -> int:
    pinned = machine["environments"].get("Snakemake")
    argv = [pinned["python"], "-I", "-m", "snakemake"] if pinned else [NODE["snakemake"]]
    argv += ["--snakefile=workflow/Snakefile", "--keep-going", "--nolock", "--nocolor", "--scheduler=greedy"]
    argv += ["--ignore-incomplete", "--drop-metadata", "--rerun-triggers", "mtime"]
    limits = [f"downloads={_MOST_DOWNLOADS}"]
    if NODE["profile"]:
        argv += ["--profile", NODE["profile"]]
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        argv += ["--cores", str(NODE["cores"] or machine["cores"]), "--max-jobs-per-timespan=1000/1s"]
        limits += [f"mem_mb={memory // 10**6}"]
    variables = {name: value for name, value in os.environ.items() if name != "SNAKEMAKE_PROFILE"}
    waiting = [name for name, task in tasks.items() if not Path(task["folder"]).exists()]
    # However this process ends, the guard then ends the rest of its group.
    guard = subprocess.Popen(["sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE)
    with Path("snakemake.log").open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        snakemake = subprocess.Popen([*argv, "--resources", *limits], env=variables, **streams)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            snakemake.wait(1)
        has_ended = snakemake.returncode is not None
        waiting = [name for name in waiting if not _tell_if_done(tasks[name])]
        if has_ended:
            guard.kill()
            return snakemake.returncode


def _tell_if_done(task: dict[str, Any]) -> bool:
    if is_done := (account := Path(task["folder"], "stage.json")).exists():
        _say(f"  {task['label']}: done in {json.loads(account.read_text())['wall_s']:,.1f} s")
    return is_done


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> str | None:
    is_run = sys.argv[1] == "run"
    try:
        if is_run:
            return run(json.load(sys.stdin)) or None
        print(json.dumps(prepare()))
    except (environments.Unfit, OSError) as error:
        if is_run:
            return str(error)
        print(json.dumps({"unfit": str(error)}))
    return None


if __name__ == "__main__":
    sys.exit(main())
