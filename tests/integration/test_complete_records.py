"""Only a complete record is reproduced, and a verdict that rests on few cells is confirmed first."""

import shlex
import shutil
from collections import Counter

from support import fabrepro, rows, verdicts

# Each run prints the next number of its cell, and 50 after those. A number that varies could be a
# timing, which decides nothing on a busy machine, so the cells that are to decide print one number.
NEXT_NUMBER = (
    'echo run >> "$$0/$cell.count"; sed -n "$$(wc -l < "$$0/$cell.count")p" "$$0/$cell" | grep . || echo 50'
)
STUDY = """\
topology: {builder: single_node}
workload:
  kind: command
  duration: 1s
  commands:
    say:
      run: [sh, -c, 'SCRIPT', FOLDER]
      metrics: {score: {pattern: '(\\d+)'}}
sweep: {cell: [a, b]}
claims:
  - {id: high, says: Every cell scores 40., measure: {value: score}, expect: ">= 40"}
profiles:
  half: {sweep: {cell: [a]}}
"""


def reproduce(folder, *options, b=(), study=STUDY, **expected):
    (folder / "a").write_text("")
    (folder / "b").write_text("".join(f"{score}\n" for score in b))
    (folder / "study.yaml").write_text(study.replace("SCRIPT", NEXT_NUMBER).replace("FOLDER", str(folder)))
    return fabrepro("reproduce", "study.yaml", "--yes", "--out", "record", *options, cwd=folder, **expected)


def repeats(folder):
    return Counter(row["cell"] for row in rows(folder / "record/runs.csv") if row["status"] == "valid")


def test_a_part_is_inconclusive_until_the_command_that_it_gives_completes_it(tmp_path):
    said = reproduce(tmp_path, "--where", "cell == a", "--strict", status=3)
    found = verdicts(tmp_path / "record")
    assert (found["overall"], found["claims"][0]["verdict"]) == ("inconclusive", "partially supported")
    assert found["lacks"] == "it has 5 of the 10 runs that the study asks for"
    assert found["to_complete"] in said.stderr
    fabrepro(*shlex.split(found["to_complete"])[1:], "--yes", "--strict", cwd=tmp_path)
    assert verdicts(tmp_path / "record")["complete"]

    shutil.rmtree(next((tmp_path / "record/runs").iterdir()))
    fabrepro("report", "record", "--strict", cwd=tmp_path, status=3)
    assert verdicts(tmp_path / "record")["overall"] == "inconclusive"


def test_a_profile_that_cuts_is_inconclusive_unless_it_is_the_back_ends_default(tmp_path):
    reproduce(tmp_path, "--profile", "half", "--strict", status=3)
    found = verdicts(tmp_path / "record")
    assert "the profile 'half' leaves out" in found["lacks"] and "--profile" not in found["to_complete"]
    reproduce(tmp_path, "--strict", study=STUDY.replace("half: {", "half: {default_on: local, "))
    assert "rests on partial verdicts" in verdicts(tmp_path / "record")["counts"]


def test_a_refutation_by_one_cell_is_confirmed_with_fresh_repeats(tmp_path):
    reproduce(tmp_path, b=[10] * 9)
    (claim,) = verdicts(tmp_path / "record")["claims"]
    assert (claim["verdict"], claim["unconfirmed"], repeats(tmp_path)) == (
        "not supported",
        [],
        {"a": 5, "b": 7},
    )


def test_five_unlucky_runs_do_not_refute(tmp_path):
    reproduce(tmp_path, b=[10] * 5)
    assert verdicts(tmp_path / "record")["claims"][0]["verdict"] == "undecided"
    assert repeats(tmp_path) == {"a": 5, "b": 7}


def test_a_deterministic_result_whose_repeats_differ_is_an_error_at_its_line(tmp_path):
    study = STUDY.replace('expect: ">= 40"', "expect: 50, deterministic: true")
    reproduce(tmp_path, "--repeats", "1", b=[50, 51], study=study)
    assert verdicts(tmp_path / "record")["claims"][0]["verdict"] == "supported"
    said = reproduce(tmp_path, "--repeats", "2", b=[50, 51], study=study, status=2)
    assert "study.yaml:11" in said.stderr and "its repeats differ (cell b)" in said.stderr
    assert verdicts(tmp_path / "record")["claims"][0]["verdict"] == "undecided"
