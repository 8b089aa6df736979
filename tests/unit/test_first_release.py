"""Test that the records of fabrepro 0.1.0 verify under today's rules, and that edited ones do not."""

import json
import re

import pytest
from packages import run
from stored import edit, stored
from support import rows


def differing(folder):
    """Return the DIFFERS lines of a verification that must fail."""
    output = run("verify", folder, status=1)
    assert "Verified" not in output
    return "\n".join(line for line in output.splitlines() if line.startswith("DIFFERS"))


@pytest.mark.parametrize("name", ["sweep", "queue", "import", "lammps", "pipeline", "package"])
def test_it_verifies_and_says_that_the_rules_changed(name, tmp_path):
    output = run("verify", stored(name, tmp_path))
    assert "The rules changed from version 1, in fabrepro 0.1.0" in output
    assert re.search("NOT CHECKED +The stored verdicts", output)
    assert re.search("NOT CHECKED +The report's wording", output)
    assert "DIFFERS" not in output and "edited" not in output and "not checked:" not in output


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "named"),
    [
        ("queue", "verdicts.json", '"not supported"', '"supported"', "does not follow from its own cells"),
        ("import", "verdicts.json", '"undecided"', '"supported"', "does not follow from its own cells"),
        ("import", "verdicts.json", '"inconclusive"', '"substantially reproduced"', "overall is"),
        ("queue", "report.md", "**not supported.**", "**supported.**", "the claim empty is 'supported'"),
        ("import", "report.html", ">inconclusive<", ">substantially reproduced<", "its overall verdict"),
        ("import", "report.md", "| 10.33 Mbit", "| 40.33 Mbit", "a row that report.html does not have"),
        ("import", "imported/table.csv", "88.1", "98.1", "has goodput_bps '88100000'"),
        ("import", "cells.csv", "89200000", "99200000", "has mean '99200000'"),
        ("queue", "runs.csv", ",24,", ",2,", "has retransmits '2'"),
        ("lammps", "runs.csv", "0.712563", "0.512563", "has loop_time_s"),
        ("pipeline", "results.csv", "20.25", "30.25", "has value"),
        ("package", "README.md", "**Undecided", "**Supported", "the claim wins is 'supported'"),
    ],
)
def test_an_edit_is_named(name, file, old, new, named, tmp_path):
    folder = stored(name, tmp_path)
    edit(folder / file, old, new)
    assert named in differing(folder)


@pytest.mark.parametrize(
    ("name", "row"),
    [("sweep", "Overall +substantially reproduced +inconclusive"), ("package", "wins +undecided +supported")],
)
def test_a_verdict_that_the_rules_changed_stands_beside_todays(name, row, tmp_path):
    assert re.search(f"(?m)^{row}$", run("verify", stored(name, tmp_path)))


def test_an_estimate_beyond_its_cells_runs_is_named(tmp_path):
    record = stored("import", tmp_path)
    edit(record / "cells.csv", f",{rows(record / 'cells.csv')[0]['estimate']},", ",1e12,")
    assert "lies beyond all its runs" in differing(record)


def test_a_metric_that_the_rules_changed_is_named_and_is_no_edit(tmp_path):
    record = stored("queue", tmp_path)
    edit(record / "runs.csv", rows(record / "runs.csv")[0]["queue_delay_s"], "0.5")
    assert "Today's rules give other values for: queue_delay_s." in run("verify", record)


def test_a_verdict_that_was_reversed_in_every_file_is_named(tmp_path):
    record = stored("queue", tmp_path)
    for old, new in (("not supported", "supported"), ("not substantially", "substantially")):
        edit(record / "verdicts.json", old, new, -1)
        edit(record / "report.md", old, new, -1)
    edit(record / "verdicts.json", '"against"', '"for"')
    edit(record / "verdicts.json", '"contradicts"', '"meets"')
    assert "the same measurements are 'not supported' under any rules" in differing(record)


def test_a_forged_verdict_that_no_check_can_catch_is_not_confirmed(tmp_path):
    record = stored("sweep", tmp_path)
    for name in ("verdicts.json", "report.md"):
        edit(record / name, "partially supported", "supported", -1)
    output = run("verify", record)
    assert re.search(r"Stored, not confirmed.*\nfills +supported +partially supported\n", output)


def test_a_swapped_figure_a_lost_run_and_emptied_output_are_named(tmp_path):
    figures = stored("import", tmp_path) / "figures"
    (figures / "goodput.png").write_bytes((figures / "claim-wins.png").read_bytes())
    assert "figures/goodput.png: it is not the picture" in differing(figures.parent)
    record = stored("sweep", tmp_path)
    first, second, _ = (record / "runs" / row["key"] for row in rows(record / "runs.csv"))
    (first / "client1.out").write_text("")
    second.rename(tmp_path / "elsewhere")
    differences = differing(record)
    assert "has status 'valid'" in differences and "line 3 is not from the raw files" in differences


def test_a_record_that_later_code_has_touched_cannot_pose_as_the_first_releases(tmp_path):
    record = stored("sweep", tmp_path)
    manifest = json.loads((record / "record.json").read_text())
    manifest["versions"]["fabrepro"] = "0.2.0"
    (record / "record.json").write_text(json.dumps(manifest))
    assert "derived.json: it is missing" in differing(record)
