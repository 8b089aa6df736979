"""Runs that were not the ones asked for, made in real guests."""

import json
import re
from dataclasses import replace

import pytest
from support import fabrepro, plan_of, rows, run_cells, verdicts, with_step

from fabrepro.backends.lab import guest
from fabrepro.cli.main import fabrepro as command

STUDY = """
topology: {builder: line, rate: 50Mbit, rtt: 40ms, buffer: 2bdp}
workload: {kind: iperf3, duration: 5s, flows: [{cc: cubic}]}
"""


def shaping(pattern, instead):
    def change(step):
        is_shaping = getattr(step, "name", "") in ("router-shape", "router-bursts")
        return replace(step, stdin=re.sub(pattern, instead, step.stdin)) if is_shaping else step

    return lambda job: replace(job, steps=tuple(map(change, job.steps)))


def client(flag, value):
    def change(step):
        place = step.argv.index(flag) + 1
        return replace(step, argv=(*step.argv[:place], value, *step.argv[place + 1 :]))

    return lambda job: with_step(job, "client1", change)


def killed(name):
    return lambda job: with_step(job, name, lambda s: replace(s, argv=("timeout", "3", *s.argv)))


def no_shaper(job):
    # With nothing to hold it back, a flow would never let the virtual clock move on.
    job = with_step(job, "client1", lambda step: replace(step, argv=(*step.argv, "-w", "1M")))
    return shaping(r".*(htb|bfifo).*\n", "")(job)


SABOTAGE = {
    "wrong algorithm": (client("-C", "reno"), "invalid", "used the congestion control reno, not cubic"),
    "absent algorithm": (client("-C", "nothing"), "failed", "unable to set TCP_CONGESTION"),
    "no shaper": (no_shaper, "invalid", "no shaper on router:data1.*above the link's 50 Mbit/s"),
    "wrong rate": (shaping("50000000bit", "40000000bit"), "invalid", "is 40 Mbit/s, not 50 Mbit/s"),
    "wrong buffer": (shaping(r"bfifo limit \d+", "bfifo limit 9000"), "invalid", "is 9000 bytes, not 500000"),
    "wrong delay": (shaping("40000us", "20000us"), "invalid", "delay .* is 20 ms, not 40 ms.*measured RTT"),
    "small netem limit": (shaping(r"netem limit \d+", "netem limit 5"), "invalid", "limit .* is 5 .*dropped"),
    "loss not asked for": (shaping("40000us", "40000us loss 1%"), "invalid", "loss .* is 1%, not 0%"),
    "no ACK bursts": (
        shaping(r" slot .*", ""),
        "invalid",
        "ACK bursts .* are 0 ms, not ",
    ),
    "shorter test": (client("-t", "2"), "invalid", "lasted 2.00 s, not 5 s"),
    "more streams": (client("-P", "2"), "invalid", "had 2 streams, not 1"),
    "no queue samples": (killed("backlog"), "invalid", "the queue was not sampled"),
    "client cut short": (killed("client1"), "failed", "interrupt"),
    "server cut short": (killed("server1"), "failed", "flow 1"),
    "time limit": (lambda job: replace(job, time_limit_s=3), "failed", "time limit"),
    "small sockets": (lambda job: replace(job, sysctls={}), "invalid", "tcp_rmem on sender is"),
    "offload off": (
        lambda job: replace(job, topology=replace(job.topology, offload=False)),
        "invalid",
        "offload on sender:data0 is not on",
    ),
}


@pytest.mark.parametrize(("change", "status", "reason"), SABOTAGE.values(), ids=SABOTAGE)
def test_a_sabotaged_run_is_caught_with_its_reason(change, status, reason, tmp_path):
    [[judgement]] = run_cells(plan_of(STUDY), tmp_path, change=change).values()
    assert judgement.status == status
    assert re.search(reason, judgement.reason), judgement.reason
    assert not judgement.metrics and not judgement.flows


def test_a_flow_that_starts_late_is_caught(tmp_path):
    def late(job):
        delayed = ("sh", "-c", 'sleep 1; exec "$@"', "sh")
        return with_step(job, "client2", lambda step: replace(step, argv=(*delayed, *step.argv)))

    plan = plan_of(STUDY.replace("{cc: cubic}", "{cc: cubic}, {cc: cubic}"))
    [[judgement]] = run_cells(plan, tmp_path, change=late).values()
    assert judgement.status == "invalid" and "flow 2 did not start with the others" in judgement.reason


def test_the_same_run_left_alone_is_valid(tmp_path):
    [[judgement]] = run_cells(plan_of(STUDY), tmp_path).values()
    assert (judgement.status, judgement.reason) == ("valid", "")


def reproduce_with(monkeypatch, record, change, *arguments):
    """The command, with `change` between the planner and the guests."""
    run = guest.run
    monkeypatch.setattr(
        guest,
        "run",
        lambda job, *rest, **more: run(job if job.key == "probe" else change(job), *rest, **more),
    )
    monkeypatch.chdir(record.parent)
    try:
        return (
            command.main(["reproduce", "study.yaml", "--out", "record", *arguments], standalone_mode=False)
            or 0
        )
    except SystemExit as ended:
        return ended.code


def test_runs_that_stay_invalid_touch_no_verdict(record, monkeypatch):
    """CUBIC under loss is swapped for BBR, which would turn both verdicts if it counted."""
    before = verdicts(record)["claims"]
    arguments = ["--repeats", "4", "--where", "cc == cubic and loss > 0%"]
    assert reproduce_with(monkeypatch, record, client("-C", "bbr"), *arguments) == 1

    bad = [row for row in rows(record / "runs.csv") if row["status"] != "valid"]
    assert [(row["attempt"], row["goodput_bps"]) for row in bad] == [("1", ""), ("2", ""), ("3", "")]
    assert "used the congestion control bbr1, not cubic" in (record / "report.md").read_text()
    after = verdicts(record)["claims"]
    assert after[0]["estimate"] == before[0]["estimate"]
    # Half of that cell's attempts have failed, so it may no longer decide.
    assert [claim["verdict"] for claim in before] == ["supported", "not supported"]
    assert [claim["verdict"] for claim in after] == ["undecided", "undecided"]
    assert "over a fifth of the attempts failed" in after[0]["reason"]
    fabrepro("report", record, status=1)


def test_a_streak_of_bad_runs_stops_the_sweep_with_a_diagnosis(record, monkeypatch, capsys):
    study = record.parent / "study.yaml"
    study.write_text(study.read_text().replace("[0%, 2%]", "[0%, 2%, 3%, 4%, 5%, 6%, 7%, 8%, 9%]"))
    assert reproduce_with(monkeypatch, record, client("-t", "1")) == 1
    assert "12 of them were like this: flow 1 lasted 1.00 s, not 8 s" in capsys.readouterr().err
    assert len(rows(record / "runs.csv")) == 12 + 12


def test_a_run_that_fails_once_is_retried_and_kept(record, monkeypatch):
    changes = iter([client("-t", "2"), lambda job: job])
    arguments = ["--repeats", "4", "--where", "cc == cubic and loss == 0%"]
    assert reproduce_with(monkeypatch, record, lambda job: next(changes)(job), *arguments) == 0
    fourth = [row for row in rows(record / "runs.csv") if row["repeat"] == "4"]
    assert [row["status"] for row in fourth] == ["invalid", "valid"]
    assert [claim["verdict"] for claim in verdicts(record)["claims"]] == ["supported", "not supported"]


def test_report_judges_the_raw_files_anew(record):
    key = rows(record / "runs.csv")[0]["key"]
    file = record / "runs" / key / "client1.out"
    document = json.loads(file.read_text())
    document["end"]["sender_tcp_congestion"] = "reno"
    file.write_text(json.dumps(document))
    fabrepro("report", record, status=1)
    assert [row["key"] for row in rows(record / "runs.csv") if row["status"] == "invalid"] == [key]
