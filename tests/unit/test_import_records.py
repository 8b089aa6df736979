"""What may replace an imported record, what a failure leaves, and how two compare. The data is synthetic."""

import errno
import json
from contextlib import suppress

import pytest
from click.testing import CliRunner

from fabrepro.cli.records import import_table
from fabrepro.compare import build, comparison, matching
from fabrepro.core.errors import BadInput
from fabrepro.plan.plan import make_plan
from fabrepro.record import contents
from fabrepro.record.contents import read_contents
from fabrepro.record.manifest import RULES, TABLE, Imported, imported_manifest
from fabrepro.record.store import Record, writing
from fabrepro.run.kinds import stored_plan
from fabrepro.study.load import from_text

STUDY = """\
title: Reno on two paths
topology: {builder: line, rate: 50Mbit, rtt: $rtt, buffer: 1bdp}
workload: {kind: iperf3, duration: 20s, flows: [{cc: reno}]}
sweep: {rtt: [10ms, 90ms]}
"""
CLAIM = "claims: [{id: moves, says: Data moves., measure: {value: goodput}, expect: '> 100kbit'}]\n"
OLD, NEW = (f"rtt_ms,goodput_mbps\n10,{goodput}\n" for goodput in (40, 20))


def commit(folder, table, credit="", study=STUDY):
    """Import a table as the command does, but draw no report."""
    plan, raw = make_plan(from_text("study", study, None, "study.yaml"), {"reno"}), table.encode()
    options = Imported(file="t.csv", credit=credit, rules=RULES, staged=contents.staged_name(raw))
    with writing(folder) as record:
        contents.commit(record, imported_manifest(plan, "study.yaml", options, {"reno"}, None), raw)
    return folder


def held(folder):
    record = Record(folder)
    manifest = record.require_runs()
    [run] = read_contents(record, manifest, stored_plan(manifest, folder)).runs
    return manifest.imported.credit, run.judgement.metrics["goodput_bps"]


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("writes", [0, 1, 2, 3])
def test_rows_and_credit_change_together(tmp_path, monkeypatch, writes, is_killed):
    commit(tmp_path, OLD, "first")
    write, left = Record.write, iter(range(writes))

    def until_full(record, name, content):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(record, name, content)

    with monkeypatch.context() as patch, suppress(OSError):
        patch.setattr(Record, "write", until_full)
        if is_killed:
            patch.setattr(contents, "finish_import", lambda record: None)
        commit(tmp_path, NEW, "second")
    expected = ("first", 40e6) if writes < 2 else ("second", 20e6)
    assert held(tmp_path) == expected
    with writing(tmp_path) as record:
        contents.finish_import(record)
    assert held(tmp_path) == expected and not list(tmp_path.glob(".table*"))


def test_record_json_cannot_name_a_file_elsewhere_as_its_table(tmp_path):
    (tmp_path / "private.csv").write_text(NEW)
    manifest = json.loads((file := commit(tmp_path / "out", OLD) / "record.json").read_text())
    manifest["imported"]["staged"] = "../private.csv"
    file.write_text(json.dumps(manifest))
    assert held(tmp_path / "out") == ("", 40e6)


@pytest.mark.parametrize(
    ("name", "study", "table", "cause"),
    [
        ("study", STUDY, NEW, "holds another table, t.csv, by first"),
        ("other", STUDY, OLD, "is of another study"),
        ("study", STUDY.replace("Reno on two", "Two other"), OLD, "is of another study"),
    ],
)
def test_another_study_or_table_does_not_replace_a_record(tmp_path, name, study, table, cause):
    out = commit(tmp_path / "out", OLD, "first")
    (tmp_path / name).mkdir()
    (tmp_path / name / "study.yaml").write_text(study)
    (tmp_path / "t.csv").write_text(table)
    done = CliRunner().invoke(
        import_table, [str(tmp_path / name), str(tmp_path / "t.csv"), "--out", str(out)]
    )
    assert isinstance(done.exception, BadInput) and cause in str(done.exception)
    assert "--force" in str(done.exception)
    assert held(out) == ("first", 40e6) and (out / TABLE).read_text() == OLD


def compared(tmp_path, study, *tables):
    folders = [commit(tmp_path / str(n), table, study=study) for n, table in enumerate(tables)]
    return comparison.compare(
        matching.judge_records(folders, matching.read_manifests(folders), lambda *_: {})
    )


@pytest.mark.parametrize(("study", "repeats"), [(STUDY + CLAIM, 5), (STUDY + CLAIM, 1), (STUDY, 1)])
def test_a_comparison_leads_with_the_largest_difference(tmp_path, study, repeats):
    def table(near, far):
        rows = (
            f"{ms},{mbps * (1 + n / 1000)}\n" for ms, mbps in ((10, near), (90, far)) for n in range(repeats)
        )
        return "rtt_ms,goodput_mbps\n" + "".join(rows)

    found = compared(tmp_path, study, table(20, 45), table(44, 1.5))
    assert build.headline(found).startswith(
        "The records differ by a factor of 1.5 or more in 2 shared cells. The largest differences:"
        " B has 30 times lower goodput than A at rtt 90 ms (1.5 Mbit/s against 45"
    )
    assert "none of" not in build.headline(found)
    sizes = [row[2] for row in comparison.gaps_table(found.gaps).rows]
    assert sizes == ["B is 30 times lower than A", "B is 2.2 times higher than A"]


def test_a_wide_gap_in_any_metric_is_named_and_a_stray_count_is_not(tmp_path):
    heading = "rtt_ms,goodput_mbps,retransmits,mean_rtt_ms\n"
    found = compared(tmp_path, STUDY, heading + "10,40,0,11", heading + "10,41,1,220")
    assert "differences: B has 20 times higher RTT under load than A" in build.headline(found)
    assert "retransmissions" not in build.headline(found)


def test_close_records_get_the_size_of_their_largest_difference(tmp_path):
    found = compared(tmp_path, STUDY, OLD, OLD.replace("40", "41"))
    assert build.headline(found).startswith("The largest difference: B has 2.5% higher goodput")


def test_a_cell_is_shared_whatever_else_its_study_sweeps(tmp_path):
    alone = STUDY.replace("10ms, 90ms", "90ms")
    table = OLD.replace("10,", "90,")
    # The small buffer at 10 ms turns offload off for the whole of the wider sweep.
    folders = [commit(tmp_path / str(n), table, study=study) for n, study in enumerate((STUDY, alone))]
    entries = matching.judge_records(folders, matching.read_manifests(folders), lambda *_: {})
    assert [entry.findings.runs[0].cell.topology.offload for entry in entries] == [False, True]
    assert comparison.compare(entries).share_cells
