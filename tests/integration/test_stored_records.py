"""Records that a release stored open whole. The archives hold real lab runs, and are never made again."""

import json
import shutil

import pytest
from packages import run
from stored import stored
from support import ROOT, fabrepro, rows, verdicts

from fabrepro.study.claim import RULES_VERSION


@pytest.mark.parametrize("name", ["format-1", "format-1-flows"])
def test_an_old_record_keeps_its_runs(name, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/fixtures/records/{name}.tar.xz", tmp_path)
    record = tmp_path / "record"
    tables = {name: rows(record / name) for name in ("runs.csv", "flows.csv")}
    before = verdicts(record)
    assert "The rules changed" in run("verify", record)
    run("report", record)
    for name, old_rows in tables.items():
        for old, new in zip(old_rows, rows(record / name), strict=True):
            kept = [column for column in ("key", "status", "goodput_bps", "retransmits") if column in old]
            assert [new[column] for column in kept] == [old[column] for column in kept]
    for old, new in zip(before["claims"], verdicts(record)["claims"], strict=True):
        assert (new["id"], new["edited"]) == (old["id"], False)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("sweep", "goodput_bps"),
        ("queue", "retransmits"),
        ("lammps", "loop_time_s"),
        ("pipeline", "wall_s"),
    ],
)
def test_a_record_of_the_first_release_is_reported_whole(name, column, tmp_path):
    def runs():
        return [(each["key"], each["status"], each[column]) for each in rows(record / "runs.csv")]

    record = stored(name, tmp_path)
    before, report = runs(), (record / "report.md").read_bytes()
    run("report", record, "--yes")
    assert runs() == before and (record / "set-aside/report.md").read_bytes() == report
    assert not any(claim["edited"] for claim in verdicts(record)["claims"])
    assert verdicts(record)["rules"] == RULES_VERSION


def test_a_record_from_a_later_release_is_refused_and_left_alone(record):
    text = json.dumps(json.loads((record / "record.json").read_text()) | {"format_version": 999})
    (record / "record.json").write_text(text)
    for arguments in (["report", "record"], ["reproduce", "study.yaml", "--out", "record"]):
        assert "Upgrade fabrepro" in fabrepro(*arguments, cwd=record.parent, status=2).stderr
    assert (record / "record.json").read_text() == text


def test_a_study_from_before_queues_and_probes_runs_as_it_did(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/records/format-1-flows.tar.xz", tmp_path)
    manifest = json.loads((tmp_path / "record/record.json").read_text())
    (tmp_path / "study.yaml").write_text(manifest["study"]["text"])
    fabrepro("reproduce", "study.yaml", "--out", "again", cwd=tmp_path)
    for old, new in zip(rows(tmp_path / "record/runs.csv"), rows(tmp_path / "again/runs.csv"), strict=True):
        assert (old["key"], old["seed"], old["status"]) == (new["key"], new["seed"], new["status"])
        # Another build of the lab draws other losses, and that run has only a few dozen.
        close = 0.5 if old["experiment"] == "one" else 0.02
        assert float(new["goodput_bps"]) == pytest.approx(float(old["goodput_bps"]), rel=close)
