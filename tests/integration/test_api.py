"""What notebooks get from `import fabrepro`. test_sharing.py runs it in a real one."""

import json
import subprocess
import sys

import pytest
from support import ROOT, rows

import fabrepro


def test_importing_it_loads_nothing_more():
    code = "import sys, fabrepro; print(*(name for name in sys.modules if 'fabrepro' in name))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["fabrepro"]


def test_a_record_opens_as_data_frames(finished_record):
    record, written = fabrepro.open_record(finished_record), rows(finished_record / "runs.csv")
    assert list(record.runs.goodput_bps) == pytest.approx([float(each["goodput_bps"]) for each in written])
    assert set(record.flows.key) == set(record.series.key) == {each["key"] for each in written}
    assert set(record.cells.repeats) == {3} and record.results.empty
    claims = record.verdicts.claims.set_index("id")
    assert dict(claims.verdict) == {"bbr-wins": "supported", "cubic-shrugs": "not supported"}
    assert 1.5 < claims.low["bbr-wins"] < claims.estimate["bbr-wins"] < claims.high["bbr-wins"]
    assert record.verdicts.overall in repr(record.verdicts)


def test_a_pipelines_record_opens_without_its_raw_runs():
    record = fabrepro.open_record(ROOT / "reports/genomics-proteostasis/example")
    assert len(record.results) and record.cells.empty and record.verdicts.claims.low.isna().any()
    assert list(record.verdicts.claims.id) == list(fabrepro.load_study("genomics-proteostasis").claims)


def test_a_second_hand_claim_is_marked_in_a_notebook(record):
    given = json.loads((record / "verdicts.json").read_text())
    given["claims"][0]["second_hand"] = "a survey"
    (record / "verdicts.json").write_text(json.dumps(given))
    assert fabrepro.open_record(record)._repr_html_().count("supported (second-hand)") == 1


def test_a_records_text_stays_text_in_a_notebook(record):
    given = json.loads((record / "verdicts.json").read_text())
    given["claims"][0] |= dict.fromkeys(("id", "says", "verdict", "reason"), '"><script>')
    given |= dict.fromkeys(("overall", "counts"), "<script>")
    (record / "verdicts.json").write_text(json.dumps(given))
    shown = fabrepro.open_record(record)._repr_html_()
    assert "<script>" not in shown and shown.count("&lt;script&gt;") == 6


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"profil": "quick"}, "Did you mean 'profile'"),
        ({"repeats": 0}, "--repeats"),
        ({"site": ["TACC", "UTAH"]}, "one site"),
        ({}, "no consent"),
    ],
)
def test_a_mistake_is_one_kind_of_error_and_starts_nothing(options, said, tmp_path):
    workload = "workload: {kind: command, duration: 1s, commands: {a: {run: [id]}}}"
    (tmp_path / "study.yaml").write_text(f"topology: {{builder: single_node}}\n{workload}")
    with pytest.raises(fabrepro.Failure, match=said):
        fabrepro.reproduce(fabrepro.load_study(tmp_path), tmp_path / "record", **options)
    with pytest.raises(fabrepro.Failure, match="no such folder"):
        fabrepro.open_record(tmp_path / "record")
    with pytest.raises(fabrepro.Failure, match=r"no verdicts\.json"):
        fabrepro.open_record(tmp_path)


@pytest.mark.parametrize(
    "option",
    [{"repeats": True}, {"repeats": 0}, {"yes": 1}, {"hang_limit": float("nan")}, {"program": "lmp"}],
)
def test_a_bad_option_is_refused_before_anything_is_written(option, tmp_path):
    with pytest.raises(fabrepro.Failure, match=next(iter(option)).replace("_", ".")):
        fabrepro.reproduce("bbr-paper-c", tmp_path / "record", **option)
    assert not (tmp_path / "record").exists()
