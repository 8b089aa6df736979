"""Run small pipelines through the real Snakemake: resumed, edited, failing, and on a cluster or a host."""

import gzip
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from hosts import hosts_for
from packages import shares
from support import COMMAND, fabrepro, needs_snakemake, rows, verdicts, wait_until

from fabrepro.core import environment
from fabrepro.plan.builders import builder

pytestmark = needs_snakemake

STUDY = """\
pipeline:
  stages:
    draw:
      seeded: true
      each: [python, work.py, draw, "{seed}"]
      run: [sh, -c, "cat parts/*/draw.txt > draw.txt"]
      files: work.py
      outputs: draw.txt
    scale:
      run: [python, work.py, scale, "{by}"]
      files: work.py
      params: {by: 2}
      inputs: {in.txt: draw/draw.txt}
      outputs: scale.txt
    total:
      run: [python, work.py, total, 1]
      files: work.py
      inputs: {in.txt: scale/scale.txt}
      results: {size: {}}
    aside:
      run: [python, work.py, aside, 1]
      files: work.py
      inputs: {in.txt: draw/draw.txt}
repeats: 3
claims:
  - {id: large, says: They are large., measure: {value: size}, expect: "> 15"}
"""
WORK = """\
import os, random, sys, time
from pathlib import Path

stage, number = sys.argv[1], int(sys.argv[2])
with open(HOME / "trace", "a") as trace:
    print(stage, file=trace)
print("SECRET" in os.environ)
values = [10 + random.Random(number).random()] if stage == "draw" else Path("in.txt").read_text().split()
with open(f"{stage}.txt", "w") as out:
    for value in values:
        print(float(value) * (1 if stage == "draw" else number), file=out, flush=True)
        if (HOME / f"hold-{stage}").exists():
            (HOME / "held").write_text(str(os.getpid()))
            time.sleep(300)
if (HOME / f"end-{stage}").exists():
    print("there are 3 samples, and it takes 30", file=sys.stderr)
    sys.exit(int((HOME / f"end-{stage}").read_text()))
lines = [f"size,{repeat},{value}\\n" for repeat, value in enumerate(values, 1)]
Path("results.csv").write_text("result,repeat,value\\n" + "".join(lines))
"""
RUN = ["reproduce", "study.yaml", "--out=record", "--yes"]


@pytest.fixture
def study(tmp_path):
    # The name has characters that are special to a shell or in a Snakefile.
    folder = tmp_path / "it's {a} $study"
    folder.mkdir()
    (folder / "study.yaml").write_text(STUDY)
    (folder / "work.py").write_text(WORK.replace("HOME", f"Path({str(folder)!r})"))
    return folder


def traced(study):
    """Return the stages that have run since the last call."""
    (study / "trace").touch()
    stages = sorted((study / "trace").read_text().split())
    (study / "trace").unlink()
    return stages


def edit(study, old, new):
    text = (study / "study.yaml").read_text()
    assert old in text
    (study / "study.yaml").write_text(text.replace(old, new))


def sizes(study):
    return [float(row["value"]) for row in rows(study / "record/results.csv")]


def killed_in(stage, study, *more):
    """Kill fabrepro once a stage has written part of its output, and return that stage's process."""
    (study / f"hold-{stage}").touch()
    with subprocess.Popen([*COMMAND, *RUN, *more], cwd=study, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: (study / "held").exists() and (study / "held").read_text())
        held = psutil.Process(int((study / "held").read_text()))
        process.send_signal(signal.SIGKILL)
    (study / f"hold-{stage}").unlink()
    return held


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_kill_or_an_edit_reruns_only_what_it_must(study):
    held = killed_in("scale", study, "--jobs=1", "--where=stage == total")
    wait_until(lambda: has_ended(held))
    assert traced(study) == ["draw"] * 3 + ["scale"]

    fabrepro(*RUN, cwd=study, env={**os.environ, "SECRET": "x"})
    assert traced(study) == ["aside", "scale", "total"]
    first, before = sizes(study), rows(study / "record/runs.csv")
    assert len(set(first)) == 3 and all(20 < size < 22 for size in first)
    assert [(row["stage"], row["status"]) for row in before] == [
        (stage, "valid") for stage in ("draw", "scale", "total", "aside")
    ]
    assert verdicts(study / "record")["claims"][0]["verdict"] == "supported"
    assert (study / "record/runs" / before[1]["key"] / "logs/stage_scale.out").read_text() == "False\n"

    edit(study, "{by: 2}", "{by: 1}")
    edit(study, "    aside:\n", "    aside:\n      says: New words.\n      threads: 2\n")
    fabrepro(*RUN, cwd=study)
    assert traced(study) == ["scale", "total"]
    assert sizes(study) == pytest.approx([size / 2 for size in first])
    (claim,) = verdicts(study / "record")["claims"]
    assert (claim["verdict"], claim["edited"]) == ("not supported", True)

    # A seed whose file was damaged, as by a power cut, is drawn again together with the new seed.
    (damaged,) = study.glob("record/work/parts/draw-*/2/draw.txt")
    damaged.write_text("1")
    fabrepro(*RUN, "--repeats=4", cwd=study)
    assert traced(study) == ["aside", "draw", "draw", "scale", "total"]
    assert sizes(study)[:3] == pytest.approx([size / 2 for size in first])
    assert "keeps them all" in fabrepro(*RUN, cwd=study).stderr and len(sizes(study)) == 4
    # work.py contains its folder's path, which an anonymous export must not reveal.
    assert study.name.encode() not in gzip.decompress(shares(study / "record", "--anonymous").read_bytes())


def test_a_stage_that_changes_its_input_spoils_no_other(study):
    edit(study, "[python, work.py, aside, 1]", "[sh, -c, 'echo 99 > in.txt']")
    fabrepro(*RUN, "--where=stage == aside", cwd=study, status=1)
    assert [row["status"] for row in rows(study / "record/runs.csv")] == ["invalid", "failed"]
    fabrepro(*RUN, "--where=stage == total", cwd=study)
    assert all(20 < size < 22 for size in sizes(study))
    shutil.copytree(study / "record", study / "copy")
    compared = fabrepro("compare", "record", "copy", "--out", "both", cwd=study).stdout
    assert "agree" in compared and "share no cell" not in compared


def test_the_record_has_only_what_a_stage_declares_and_nothing_behind_a_link(tmp_path):
    diary = tmp_path / "diary.txt"
    diary.write_text("private words")
    script = f"cp {diary} scratch.txt; ln -s {diary} link.txt; echo public > out.txt"
    stage = f"{{run: [sh, -c, '{script}'], outputs: [out.txt, link.txt]}}"
    (tmp_path / "study.yaml").write_text(f"pipeline: {{stages: {{only: {stage}}}}}")
    fabrepro(*RUN, cwd=tmp_path)
    [run] = (tmp_path / "record/runs").iterdir()
    assert sorted(file.name for file in run.iterdir()) == ["out.txt", "run.json", "stage.json"]


def test_a_failure_is_tried_again_and_a_refusal_is_not_reported(study):
    (study / "end-scale").write_text("3")
    (study / "end-aside").write_text("9")
    done = fabrepro(*RUN, cwd=study, status=1)
    assert "scale (refused), total (not run), aside (failed)" in done.stderr
    assert [(row["stage"], row["status"], row["reason"]) for row in rows(study / "record/runs.csv")][1:] == [
        ("scale", "invalid", "refused: there are 3 samples, and it takes 30"),
        ("aside", "failed", "it ended with status 9: there are 3 samples, and it takes 30"),
    ]
    (claim,) = verdicts(study / "record")["claims"]
    assert claim["verdict"] == "undecided" and "it takes 30" in claim["reason"]

    traced(study)
    (study / "end-aside").unlink()
    (study / "record/work/failed/stage_aside/debugging.txt").write_text("mine")
    fabrepro(*RUN, cwd=study, status=1)
    assert [file.read_text() for file in study.glob("record/work/set-aside/*/*/debugging.txt")] == ["mine"]
    assert traced(study) == ["aside"]


def test_a_cluster_executor_gets_every_task(study, tmp_path):
    # The executor passes paths through a shell, so the profile and the record are in a plain folder.
    profile = tmp_path / "cluster"
    profile.mkdir()
    (profile / "submit").write_text(f'#!/bin/sh\necho >>{profile}/queue\nsh "$1" >/dev/null 2>&1\necho $$\n')
    (profile / "submit").chmod(0o755)
    (profile / "config.yaml").write_text(
        f"executor: cluster-generic\ncluster-generic-submit-cmd: {profile}/submit\njobs: 4\n"
        "seconds-between-status-checks: 1\n"
    )
    options = [f"--snakemake-profile={profile}", "--repeats=1", "--where=stage == draw"]
    fabrepro(*RUN, *options, f"--out={tmp_path}/record", cwd=study)
    assert (profile / "queue").read_text() == "\n" * 2
    assert [row["status"] for row in rows(tmp_path / "record/runs.csv")] == ["valid"]


def test_on_a_host_the_job_keeps_running_without_its_controller(study, tmp_path):
    node = builder("single_node")
    with hosts_for(node.build(node.Settings()), tmp_path / "hosts") as hosts:
        # The host has no network, so it borrows this machine's Snakemake.
        lent = f"/proc/{os.getpid()}/root{environment.cache()}/environments"
        hosts.on("node", f"mkdir /var/lib/fabrepro-software; ln -s {lent} /var/lib/fabrepro-software")
        remote = ["--backend=ssh", f"--inventory={hosts.inventory}"]
        (study / "work.py").write_text(
            (study / "work.py").read_text().replace("time.sleep(300)", "time.sleep(0.5)")
        )
        killed_in("scale", study, *remote)
        done = fabrepro(*RUN, *remote, cwd=study)
        assert traced(study) == ["aside", "draw", "draw", "draw", "scale", "total"]
        assert hosts.on("node", "ls /var/lib").split() == ["fabrepro-software"]
    assert "supported" in done.stdout and not (study / "record/work").exists()
    assert {(row["status"], row["backend"]) for row in rows(study / "record/runs.csv")} == {("valid", "ssh")}
