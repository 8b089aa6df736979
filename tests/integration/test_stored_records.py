"""Records that a release stored open whole. The archives hold real lab runs, and are never made again."""

import json
import shutil

import pytest
from support import ROOT, fabrepro, rows, verdicts

ARCHIVES = sorted((ROOT / "tests/fixtures/records").glob("*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_old_record_gives_the_results_that_it_gave(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    record = tmp_path / "record"
    tables = {name: rows(record / name) for name in ("runs.csv", "flows.csv")}
    before = verdicts(record)
    fabrepro("report", record)
    for name, old_rows in tables.items():
        for old, new in zip(old_rows, rows(record / name), strict=True):
            assert old.items() <= new.items()
    for old, new in zip(before["claims"], verdicts(record)["claims"], strict=True):
        assert (new["verdict"], new["edited"]) == (old["verdict"], False)
        assert new["interval"] == pytest.approx(old["interval"])


def test_a_record_from_a_later_release_is_refused_and_left_alone(record):
    text = json.dumps(json.loads((record / "record.json").read_text()) | {"format_version": 999})
    (record / "record.json").write_text(text)
    for arguments in (["report", "record"], ["reproduce", "study.yaml", "--out", "record"]):
        assert "Upgrade fabrepro" in fabrepro(*arguments, cwd=record.parent, status=2).stderr
    assert (record / "record.json").read_text() == text


def test_a_study_from_before_queues_and_probes_runs_as_it_did(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/records/format-1-flows.tar.xz", tmp_path)
    stored = json.loads((tmp_path / "record/record.json").read_text())
    (tmp_path / "study.yaml").write_text(stored["study"]["text"])
    fabrepro("reproduce", "study.yaml", "--out", "again", cwd=tmp_path)
    for old, new in zip(rows(tmp_path / "record/runs.csv"), rows(tmp_path / "again/runs.csv"), strict=True):
        assert (old["key"], old["seed"], old["status"]) == (new["key"], new["seed"], new["status"])
        # Another build of the lab draws other losses, and that run has only a few dozen.
        close = 0.5 if old["experiment"] == "one" else 0.02
        assert float(new["goodput_bps"]) == pytest.approx(float(old["goodput_bps"]), rel=close)
