"""The templates give the results that the textbooks do, and the tutorial's commands work as printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import COMMAND, ROOT, rows, verdicts

from fabrepro.cli.main import fabrepro


def reproduce(template, folder):
    """One repeat of its quick profile. The rows are by their swept values."""
    study, record = folder / "mine", folder / "record"
    for command in (
        f"new {study} --from {template}",
        f"reproduce {study} --profile quick --repeats 1 --out {record}",
    ):
        done = CliRunner().invoke(fabrepro, command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    text = (study / "study.yaml").read_text()
    assert len(text.splitlines()) <= 40
    assert {claim["lean"] for claim in verdicts(record)["claims"]} == {"for"}
    for name in re.findall(r"- {name: ([\w-]+),", text):
        assert (record / f"figures/{name}.pdf").stat().st_size and len(
            rows(record / f"figures/{name}.csv")
        ) > 3
    found = rows(record / "runs.csv")
    assert {row["status"] for row in found} == {"valid"}
    swept = list(found[0])[: list(found[0]).index("repeat")]
    return {" ".join(row[name] for name in swept): Row(row) for row in found}, rows(record / "series.csv")


class Row(dict):
    def __getattr__(self, column):
        return float(self[column])


def points(series, run, name):
    own = (row for row in series if (row["key"], row["series"]) == (run["key"], name))
    return [(float(row["time_s"]), float(row["value"])) for row in own]


def test_with_ecn_marks_replace_drops(tmp_path):
    runs, _ = reproduce("aqm-ecn", tmp_path)
    without, with_ecn = runs["fq_codel off"], runs["fq_codel on"]
    assert (without.marks, with_ecn.drops, with_ecn.retransmits) == (0, 0, 0)
    assert with_ecn.marks == pytest.approx(without.drops, rel=0.3) and without.drops > 30
    # The senders count the same losses on their own.
    assert without.retransmits == pytest.approx(without.drops, abs=8)
    assert runs["fifo on"].marks == 0


def test_renos_window_halves(tmp_path):
    runs, series = reproduce("congestion-window", tmp_path)
    assert (runs["reno"].backoff, runs["cubic"].backoff) == pytest.approx((0.5, 0.7), abs=0.02)
    # The path holds 41 packets, and its buffer as many.
    windows = [value for time_s, value in points(series, runs["reno"], "cwnd_packets") if time_s > 3]
    assert (min(windows), max(windows)) == pytest.approx((41, 83), abs=3)
    assert runs["reno"].ssthresh_packets == pytest.approx(41, abs=2)


def test_a_deep_fifo_adds_its_drain_time_and_fq_codel_nothing(tmp_path):
    runs, _ = reproduce("bufferbloat", tmp_path)
    assert runs["fifo"].idle_latency_p99_s == pytest.approx(0.020, abs=0.001)
    assert runs["fifo"].loaded_latency_max_s == pytest.approx(0.020 + 8 * 500e3 / 20e6, rel=0.03)
    assert runs["fifo"].loaded_latency_mean_s - 0.020 == pytest.approx(
        runs["fifo"].loaded_queue_delay_s, rel=0.03
    )
    assert runs["fq_codel"].loaded_latency_max_s < 0.020 + 0.010
    assert runs["fifo"].idle_goodput_bps == 0


def test_goodput_follows_the_rate_within_seconds(tmp_path):
    runs, series = reproduce("changing-link", tmp_path)
    for run in runs.values():
        for time_s, goodput in points(series, run, "goodput_bps"):
            if time_s % 10 > 3:
                assert (1e6 < goodput < 6e6) if 10 < time_s < 20 else (13e6 < goodput < 22e6)
        # Five a second, and none is quicker than a handshake and two rounds of slow start.
        assert run.transfers == pytest.approx(150, abs=45) and run.unfinished == 0
        assert min(value for _, value in points(series, run, "fct_s")) >= 3 * 0.030


def test_streams_and_jumbo_frames_add_up_as_mathis_has_it(tmp_path):
    runs, _ = reproduce("parallel-streams", tmp_path)
    mathis_bps = 1.22 * 8 * 1448 / (0.1 * 0.001**0.5)
    assert runs["8 1500"].goodput_bps == pytest.approx(8 * mathis_bps, rel=0.3)
    # More than ordinary frames could carry.
    assert runs["8 9000"].goodput_bps > 3 * runs["8 1500"].goodput_bps


def test_the_tutorial(tmp_path):
    """Each of its blocks is a file to write, commands to run, or what they print."""
    text = (ROOT / "docs/tutorial.md").read_text()
    printed, path = "", f"{Path(sys.executable).parent}:/usr/bin:/bin"
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if kind == "yaml":
            [study] = tmp_path.glob("*/study.yaml")
            study.write_text(block)
        elif kind == "sh":
            script = f"PATH={shlex.quote(path)}\n{block}"
            done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed = done.stdout
        elif kind == "text":
            assert block.strip() in printed
    assert "Overall: " in printed and (tmp_path / printed.split("Report: ")[1].strip()).is_file()


def test_the_readmes_study_gives_the_verdict_that_it_shows(tmp_path):
    blocks = dict(re.findall(r"(?ms)^```(yaml|text)\n(.*?)^```", (ROOT / "README.md").read_text()))
    (tmp_path / "lossy.yaml").write_text(blocks["yaml"])
    argv = [*COMMAND, "reproduce", "lossy.yaml"]
    assert blocks["text"] in subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
