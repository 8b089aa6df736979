"""Another package can add a back end and a workload through entry points, with no edit to fabrepro."""

import os
import tarfile

import pytest
from support import ROOT, fabrepro, rows, verdicts

from fabrepro import workloads
from fabrepro.backends.base import Request
from fabrepro.core.errors import BadInput

ENTRY_POINTS = """\
[fabrepro.backends]
toy = toy_backend:INFO
[fabrepro.workloads]
word_count = toy_workload:WORKLOAD
"""
STUDY = """\
topology: {builder: single_node}
experiments:
  short: {workload: {kind: word_count, script: echo one two}}
  long: {workload: {kind: word_count, script: echo one two three four}}
repeats: 3
claims:
  - {id: some, says: Every script prints words., measure: {value: words}, expect: ">= 2"}
"""


@pytest.fixture
def installed(tmp_path):
    """Return the options of a command that sees the two plug-ins as an installed package."""
    metadata = tmp_path / "site/toys-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toys\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "study.yaml").write_text(STUDY)
    path = [str(metadata.parent), str(ROOT / "tests/fixtures/plugins"), os.environ.get("PYTHONPATH", "")]
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}}


def test_a_toy_back_end_and_workload_run_report_and_export(installed, tmp_path):
    reproduce = ["reproduce", "study.yaml", "--backend=toy", "--out=record"]
    asked = fabrepro(*reproduce, status=2, **installed).stderr
    assert "echo one two three four" in asked and "no consent to run" in asked
    assert not (tmp_path / "record").exists()

    fabrepro(*reproduce, "--yes", **installed)
    runs = rows(tmp_path / "record/runs.csv")
    assert [(run["backend"], run["words"]) for run in runs] == [("toy", "2")] * 3 + [("toy", "4")] * 3
    assert verdicts(tmp_path / "record")["overall"] == "substantially reproduced"
    assert "in the toy box at playroom" in (tmp_path / "record/report.md").read_text()

    fabrepro("export", "record", "--anonymous", "--out=package.tar.gz", **installed)
    assert "Verified" in fabrepro("verify", "package.tar.gz", **installed).stdout
    with tarfile.open(tmp_path / "package.tar.gz") as package:
        assert not any(b"playroom" in package.extractfile(file).read() for file in package if file.isfile())


def test_the_toy_workload_runs_on_its_default_back_end(installed, tmp_path):
    fabrepro("reproduce", "study.yaml", "--yes", "--repeats=1", "--out=record", **installed)
    assert [(run["backend"], run["words"]) for run in rows(tmp_path / "record/runs.csv")] == [
        ("local", "2"),
        ("local", "4"),
    ]


def test_a_workload_that_shapes_no_network_is_refused_on_one(installed, tmp_path):
    line = "builder: line, rate: 10Mbit, rtt: 40ms, buffer: 1bdp"
    (tmp_path / "study.yaml").write_text(STUDY.replace("builder: single_node", line))
    said = fabrepro("plan", "study.yaml", "--backend=lab", status=2, **installed).stderr
    assert "word_count cannot give a network its rate" in said


def test_an_unknown_name_is_an_error_and_nothing_agrees_by_default(installed):
    said = fabrepro("plan", "study.yaml", "--backend=toys", status=2, **installed).stderr
    assert "unknown back end 'toys'" in said and "Did you mean 'toy'?" in said
    with pytest.raises(BadInput, match="unknown workload 'iperf'"):
        workloads.workload("iperf")
    with pytest.raises(BadInput, match="left as they are"):
        Request({}).confirm("A host will be rebooted.")
