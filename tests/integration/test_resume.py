"""A sweep that is stopped in any way is finished by the same command, with the same results."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import COMMAND, LOSS_STUDY, fabrepro, plan_of, rows, run_cells, wait_until, with_step

from fabrepro.backends.lab.backend import Lab

REPRODUCE = ["reproduce", "study.yaml", "--out", "record"]


def stored(record):
    """Each run's file, with what shows whether it was written again."""
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in record.glob("runs/*/run.json")}


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status", "name"])
    return [
        p for p in found if (p.info["cwd"] or "").startswith(str(folder)) and p.info["status"] != "zombie"
    ]


def has_guest(folder):
    return any(process.info["name"] == "linux" for process in processes_in(folder))


@contextlib.contextmanager
def sweeping(folder):
    (folder / "study.yaml").write_text(LOSS_STUDY)
    (folder / "tmp").mkdir()
    with subprocess.Popen(
        [*COMMAND, *REPRODUCE],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp")},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts its background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: len(stored(folder / "record")) >= 5 and has_guest(folder))
            yield process
        finally:
            process.kill()


def assert_finished_alike(record, kept, reference):
    assert 0 < len(kept) < 12
    assert kept.items() <= stored(record).items()
    for name in ("runs.csv", "flows.csv", "verdicts.json"):
        assert (record / name).read_text() == (reference / name).read_text()
    assert {path.name for path in record.glob(".*")} <= {".lock", ".reported", ".record.json"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_after_a_signal(number, tmp_path, finished_record):
    with sweeping(tmp_path) as process:
        # A terminal sends Ctrl-C to the whole group; a kill reaches fabrepro alone.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        said = process.communicate(timeout=60)[1]
    if number != signal.SIGKILL:
        assert (process.returncode, "Traceback" in said, "same command" in said) == (130, False, True)
        assert not (tmp_path / "record/.partial").exists()
    wait_until(lambda: not processes_in(tmp_path))
    assert not list((tmp_path / "tmp").iterdir())
    assert not list(Path("/dev/shm").glob("vm_file*"))  # where User-Mode Linux would keep a guest's memory
    assert "incomplete: it has 4 of the 12 runs" in (tmp_path / "record/report.md").read_text()

    kept = stored(tmp_path / "record")
    fabrepro(*REPRODUCE, cwd=tmp_path)
    assert_finished_alike(tmp_path / "record", kept, finished_record)


def test_a_second_writer_is_refused(tmp_path, finished_record):
    with sweeping(tmp_path) as first:
        first.send_signal(signal.SIGSTOP)
        kept = stored(tmp_path / "record")
        for arguments in (REPRODUCE, ["report", "record"]):
            assert "another fabrepro is writing" in fabrepro(*arguments, cwd=tmp_path, status=1).stderr
        first.send_signal(signal.SIGCONT)
        assert first.wait() == 0
    assert_finished_alike(tmp_path / "record", kept, finished_record)


# The disk is a tmpfs in a mount namespace of the test's own.
FULL_DISK = """
set -e
mount -t tmpfs -o size=$1 none record
shift
if "$@" 2>first.txt; then exit 9; else echo $? >status.txt; fi
cp -a record kept
mount -o remount,size=20m record
"$@"
cp -a record finished
"""


@pytest.mark.parametrize("size", ["340k", "560k", "900k"])
def test_after_a_full_disk(size, tmp_path, finished_record):
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a mount namespace")
    (tmp_path / "study.yaml").write_text(LOSS_STUDY)
    (tmp_path / "record").mkdir()
    fabrepro(*REPRODUCE, command=[*unshare, "sh", "-c", FULL_DISK, "sh", size, *COMMAND], cwd=tmp_path)

    said = (tmp_path / "first.txt").read_text()
    assert (tmp_path / "status.txt").read_text() == "1\n"
    assert "No space left" in said and "Make room" in said and "Traceback" not in said
    assert not (tmp_path / "kept/.partial").exists() and not processes_in(tmp_path)
    finished = tmp_path / "finished"
    kept = {finished / f.relative_to(tmp_path / "kept"): v for f, v in stored(tmp_path / "kept").items()}
    assert_finished_alike(finished, kept, finished_record)


def test_a_guest_that_spins_is_ended(tmp_path):
    def spin(job):
        return with_step(job, "ping", lambda step: replace(step, argv=("sh", "-c", "while :; do :; done")))

    plan = plan_of(LOSS_STUDY, where="cc == cubic and loss == 0%")
    [[judgement]] = run_cells(plan, tmp_path, Lab(hang_limit_s=3), spin).values()
    assert (judgement.status, judgement.reason) == (
        "failed",
        "the guest hung, and was ended after 3 s of real time",
    )
    wait_until(lambda: not processes_in(tmp_path))


def test_hung_guests_are_counted_and_tried_again(record):
    more = [*REPRODUCE, "--repeats", "4", "--where", "cc == bbr1 and loss == 0%"]
    assert "still not valid" in fabrepro(*more, "--hang-limit", "0.01", cwd=record.parent, status=1).stderr
    assert "3 of 15 attempts did not pass" in (record / "report.md").read_text()
    fabrepro(*more, cwd=record.parent)
    fourth = [row["status"] for row in rows(record / "runs.csv") if row["repeat"] == "4"]
    assert fourth == ["failed", "failed", "failed", "valid"]


def test_a_changed_value_reruns_only_its_cells(record):
    before = stored(record)
    (record.parent / "study.yaml").write_text(LOSS_STUDY.replace("[0%, 2%]", "[0%, 3%]"))
    said = fabrepro(*REPRODUCE, cwd=record.parent).stderr
    assert before.items() <= stored(record).items() and len(stored(record)) == 18
    assert {row["loss_fraction"] for row in rows(record / "runs.csv")} == {"0", "0.03"}
    assert "Left out: 6 runs" in said


def test_runs_are_never_reused_once_an_edit_has_changed_their_offload(record):
    before = stored(record)
    (record.parent / "study.yaml").write_text(
        LOSS_STUDY.replace("[0%, 2%]", "[0%]").replace("loss > ", "loss == ")
    )
    assert "with offload off, and now it is on" in fabrepro(*REPRODUCE, cwd=record.parent, status=2).stderr
    assert stored(record) == before


def test_a_record_names_every_build_of_the_lab_that_made_its_runs(record):
    def builds():
        return json.loads((record / "record.json").read_text())["hosts"]["lab build"]

    this = builds()
    (record / "record.json").write_text((record / "record.json").read_text().replace(this, "earlier"))
    fabrepro(*REPRODUCE, cwd=record.parent)
    assert builds() == "earlier"
    fabrepro(*REPRODUCE, "--repeats", "4", "--where", "cc == bbr1 and loss == 0%", cwd=record.parent)
    assert builds() == f"earlier; {this}"


def test_other_seeds_kernels_and_studies_are_never_pooled(record):
    def refusal(*arguments):
        return fabrepro(*REPRODUCE, *arguments, cwd=record.parent, status=2).stderr

    before = stored(record)
    assert "seed is 1, not 2" in refusal("--seed", "2")
    (record.parent / "study.yaml").write_text(LOSS_STUDY.replace("20Mbit", "30Mbit"))
    assert "Choose another folder" in refusal()
    (record.parent / "study.yaml").write_text(LOSS_STUDY)
    assert stored(record) == before
    run = next(record.glob("runs/*/run.json"))
    run.write_text(json.dumps(json.loads(run.read_text()) | {"kernel": "5.15.0"}))
    before = stored(record)
    assert "kernel is 5.15.0" in refusal()
    assert stored(record) == before


def test_a_copied_run_cannot_count_twice(record):
    run = next((record / "runs").iterdir())
    shutil.copytree(run, run.with_name(run.name + " copy"))
    assert "damaged or renamed" in fabrepro("report", record, status=2).stderr


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "study.yaml").write_text(LOSS_STUDY)
    said = fabrepro("reproduce", "study.yaml", "--out", ".", cwd=tmp_path, status=2).stderr
    assert "neither a record nor an empty folder" in said
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]
