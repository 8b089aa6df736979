"""A command's times decide no claim where the machine, and not the command, made them."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
from support import fabrepro, plan_of, run_cells, verdicts

from fabrepro.pipelines import stages
from fabrepro.record.evidence import Run, evidence_of
from fabrepro.record.store import Record
from fabrepro.study.pipeline import Stage
from fabrepro.testbed import watching
from fabrepro.testbed.cores import Usage
from fabrepro.testbed.job import Cost, Job, Outcome
from fabrepro.workloads.base import Judgement, Obstacle
from fabrepro.workloads.common.timing import with_obstacles

# Nothing in the study says that `n` counts processes.
STUDY = """
topology: {builder: single_node}
workload:
  kind: command
  duration: 1s
  commands:
    work:
      run: [sh, -c, 'for i in `seq $n`; do seq 1500000 | cksum & done; wait; echo total 7']
      metrics: {total: {pattern: 'total (\\d+)'}}
sweep: {n: [4]}
repeats: 3
claims:
  - {id: quick, says: It is quick., measure: {value: work_time}, expect: < 0.01ms}
  - {id: right, says: It counts rightly., measure: {value: total}, expect: '> 6'}
  - {id: of-the-count, says: So is its double., measure: {function: doubled}, expect: '> 12'}
  - {id: of-the-time, says: It counts quickly., measure: {function: pace}, expect: '> 1000000'}
"""
ANALYSIS = """
def doubled(runs):
    return 2 * runs.total.mean()

def pace(runs):
    return (runs.total / runs.work_time_s).mean()
"""


def test_more_processes_than_cores_refute_nothing_and_a_count_still_decides(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    (tmp_path / "analysis.py").write_text(ANALYSIS)
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-m", "fabrepro"]
    message = fabrepro("reproduce", ".", "--yes", "--out=record", cwd=tmp_path, command=one_core).stderr
    assert "1 core, and other work keeps" in message
    quick, *others = verdicts(tmp_path / "record")["claims"]
    assert [claim["verdict"] for claim in (quick, *others)] == [
        "undecided",
        "supported",
        "supported",
        "undecided",
    ]
    assert "node has 1 core, and other work kept" in quick["reason"] and "lean" not in quick["reason"]
    assert "node has 1 core" in (tmp_path / "record/report.md").read_text()


def test_a_secret_that_a_local_command_prints_stays_out_of_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "made-up-for-this-test")
    workload = "{kind: command, duration: 1s, commands: {show: {run: [printenv, MY_API_TOKEN]}}}"
    (tmp_path / "study.yaml").write_text(f"topology: {{builder: single_node}}\nworkload: {workload}")
    message = fabrepro("reproduce", ".", "--yes", "--repeats=1", "--out=record", cwd=tmp_path).stderr
    assert "printed the value of MY_API_TOKEN" in message
    files = (file for file in tmp_path.glob("record/**/*") if file.is_file())
    assert not any(b"made-up-for" in file.read_bytes() for file in files)


def test_other_work_on_a_commands_core_is_measured(tmp_path):
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    spin = "import time\nwhile time.process_time() < {}: pass"
    step = watching.with_meter(
        watching.on_node("it", "", "supervise", 60, 0, sys.executable, "-c", spin.format(0.2))
    )
    with subprocess.Popen([*pin, sys.executable, "-c", spin.format(30)]) as other:
        done = subprocess.run(
            [*pin, sys.executable, *step.argv[1:]], input=step.stdin, capture_output=True, text=True
        )
        other.kill()
    found = json.loads(done.stderr.split("fabrepro-usage")[1].splitlines()[0])
    assert found["cores"] == 1 and found["cpu_s"] >= 0.2
    assert found["waited_s"] > 0.05 and found["others_s"] > 0.05


def usage(threads, cores=4, load=0.0, **more):
    """Return the usage of one synthetic second with this many runnable threads, on evenly shared cores."""
    cpu_s = threads * min(1, cores / ((threads + load) or 1))
    return replace(
        Usage(cores, cores, 1.0, cpu_s, threads - cpu_s, min(load, cores - cpu_s), 0, {threads: 1.0}), **more
    )


def obstacles(folder, commands, usages, sweep="{}"):
    workload = f"{{kind: command, duration: 1s, commands: {{{commands}}}}}"
    [cell] = plan_of(f"topology: {{builder: single_node}}\nworkload: {workload}\nsweep: {sweep}").cells
    for name, used in usages.items():
        line = f"\nfabrepro-usage {json.dumps(asdict(used))}" if used else ""
        (folder / f"command-{name}.err").write_text(f"{line}\nfabrepro: took 1.0 s\n")
    job = Job("job", 1, cell.topology, {}, (), 60, Cost(1))
    return with_obstacles(Judgement("valid"), cell.settings, job, Outcome(), folder).obstacles


@pytest.mark.parametrize(
    ("keys", "threads", "used", "message"),
    [
        ("run: [x]", None, usage(1), ""),
        ("run: [x]", None, usage(2, load=1.5), ""),
        ("run: [x]", None, usage(0, load=4), ""),
        ("run: [x, $threads]", 4, usage(4), ""),
        ("run: [x, $threads]", 64, usage(0), ""),
        ("run: [x], cores: 4", None, usage(16), ""),
        ("run: [x]", None, None, ""),
        ("run: [x, $threads]", 16, usage(2), "has threads 16, but node has 4 cores"),
        ("run: [x], cores: 8", None, usage(1), "has cores 8"),
        ("run: [x]", None, usage(16), "with 16 threads"),
        ("run: [x]", None, usage(4), "filled every core"),
        ("run: [x]", None, usage(1, load=7), "other work kept 3.5 busy"),
        ("run: [x], cores: 4", None, usage(8, load=8), "idle machine"),
        ("run: [x]", None, usage(2, load=7, waited_s=0), "idle machine"),
        ("run: [x]", None, usage(1, cpu_s=0.7, stolen_s=0.3), "a hypervisor took"),
        ("run: [x]", None, usage(8, cores=2, machine_cores=64), "2 cores by its CPU quota"),
    ],
)
def test_what_a_command_asked_of_the_cores_decides(keys, threads, used, message, tmp_path):
    sweep = f"{{threads: [{threads}]}}" if threads else "{}"
    found = obstacles(tmp_path, f"it: {{{keys}}}", {"it": used}, sweep)
    assert message in found["it_time_s"].cause if message else not found


def test_a_starved_server_spoils_its_clients_time(tmp_path):
    commands = "web: {run: [x], listens_on: 80}, get: {run: [y]}"
    assert (
        "web waited" in obstacles(tmp_path, commands, {"web": usage(9), "get": usage(0)})["get_time_s"].cause
    )


@pytest.mark.parametrize(("disturbed", "blocked"), [(1, set()), (2, {"time_s", "score", "met_deadline"})])
def test_one_disturbed_run_in_five_blocks_nothing_and_nor_does_a_constant(
    disturbed, blocked, finished_record
):
    stored, cell = (
        next(iter(Record(finished_record).stored_runs())),
        plan_of(STUDY.partition("claims:")[0]).cells[0],
    )
    found = {
        "time_s": Obstacle("busy", True),
        "score": Obstacle("busy", False),
        "count": Obstacle("busy", False),
        "met_deadline": Obstacle("busy", False),
    }
    runs = [
        Run(
            cell,
            stored.model_copy(update={"repeat": n}),
            Judgement(
                "valid",
                "",
                {"time_s": 1, "score": n, "count": 7, "met_deadline": 0},
                obstacles=found if n < disturbed else {},
            ),
        )
        for n in range(5)
    ]
    assert evidence_of(runs)[cell.id].obstacles.keys() == blocked


def test_a_command_that_only_computes_has_no_time_in_the_lab(tmp_path):
    text = """
topology: {builder: line, rate: 10Mbit, rtt: 20ms, buffer: 2bdp}
workload:
  kind: command
  duration: 1s
  commands:
    sum: {run: [sh, -c, 'seq 1000 | cksum']}
    echo:
      run: [sh, -c, 'ping -c1 $receiver; echo hashed in 0.001 ms']
      metrics: {round_trip: {pattern: 'time=(.*) ms', unit: ms}, hash: {pattern: 'in (.*) ms', unit: ms}}
"""
    [[judgement]] = run_cells(plan_of(text), tmp_path).values()
    assert "computing takes no time in the lab" in judgement.obstacles["sum_time_s"].cause
    assert set(judgement.obstacles) == {"sum_time_s", "hash_s"}


@pytest.mark.parametrize(
    ("result", "value", "threads", "used", "message"),
    [
        ("took", 0.5, 1, usage(1), ""),
        ("took", 0.5, 1, usage(1, load=7), "waited for a core"),
        ("took", 1800, 1, usage(1, load=7), ""),
        ("runtime", 1800, 1, usage(1, load=7), "waited for a core"),
        ("doubling_time", 1800, 1, usage(1, load=7), ""),
        ("speedup", 2, 16, usage(4), "asks for 16 threads and got 4"),
        ("latency_ms", 2, 1, usage(1, load=7), "waited for a core"),
        ("cost", 2, 1, usage(1, load=7), "waited for a core"),
        ("genes", 2, 16, usage(4), ""),
    ],
)
def test_a_stages_timing_needs_its_cores(result, value, threads, used, message, tmp_path):
    results = {"took": {"unit": "time"}, "speedup": {}, "genes": {}, "latency_ms": {}}
    results |= {"runtime": {"unit": "time"}, "doubling_time": {"unit": "time"}}
    results["cost"] = {"label": "seconds per loop"}
    stage = Stage.model_validate({"run": ["x"], "threads": threads, "results": results})
    task = {"status": 0, "fault": "", "said": "", "wall_s": 1, "cpu_s": 1, "peak_memory_bytes": 1}
    task |= {"versions": {}, "read": {}, "wrote": {}, "usage": asdict(used), "threads": min(threads, 4)}
    (tmp_path / "stage.json").write_text(json.dumps({"bench": task}))
    found = stages.timing_obstacle(stage, result, [value], [(stage, tmp_path)])
    assert message in found and bool(message) == bool(found)
