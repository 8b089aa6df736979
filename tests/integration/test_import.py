"""The import command, on a lab record's own runs.csv and on synthetic tables."""

import resource

from packages import shares
from support import LOSS_STUDY, fabrepro, rows, verdicts


def test_a_records_own_table_gives_its_verdicts_and_is_marked(record):
    study, out = record.parent / "study.yaml", record.parent / "imported"
    said = fabrepro("import", study, record / "runs.csv", "--out", out, "--credit", "<b>us</b>").stdout
    assert "not a reproduction" in said
    ours, theirs = verdicts(record), verdicts(out)
    for own, imported in zip(ours["claims"], theirs["claims"], strict=True):
        # Imported cells are not paired by repeat, so a ratio's estimate can move within its interval.
        assert imported["verdict"] == own["verdict"]
        assert own["interval"][0] <= imported["estimate"] <= own["interval"][1]
    tables = [out / "runs.csv", out / "cells.csv", *out.glob("figures/*.csv")]
    assert {theirs["origin"], *(row["origin"] for file in tables for row in rows(file))} == {"imported"}
    page = (out / "report.html").read_text()
    assert "<b>us</b>" not in page and "Measured" not in page and "fabrepro reproduce" not in page
    assert (out / "imported/table.csv").read_bytes() == (record / "runs.csv").read_bytes()

    (out / "verdicts.json").unlink()
    fabrepro("report", out, "--strict", status=3)
    assert verdicts(out) == theirs
    shares(out)
    compared = fabrepro("compare", record, out, "--out", record.parent / "both")
    assert "hold the same runs in 4 of 4 shared cells" in compared.stderr
    assert "imported: runs.csv" in compared.stdout

    assert "of an imported table" in fabrepro("reproduce", study, "--out", out, status=2).stderr
    assert "of measured runs" in fabrepro("import", study, out / "runs.csv", "--out", record, status=2).stderr


def test_a_refused_table_leaves_no_folder(tmp_path):
    (tmp_path / "study.yaml").write_text(LOSS_STUDY)
    (tmp_path / "t.csv").write_bytes(b"PK\3\4\0\0")
    said = fabrepro("import", "study.yaml", "t.csv", "--out", "out", cwd=tmp_path, status=2).stderr
    assert "Save the sheet as CSV" in said and not (tmp_path / "out").exists()


def test_an_import_that_cannot_write_its_report_changes_nothing(tmp_path):
    def files():
        return {file: file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()}

    def allow_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    (tmp_path / "study.yaml").write_text(LOSS_STUDY.partition("claims")[0])
    for name, goodput in (("first", 19), ("second", 7)):
        (tmp_path / f"{name}.csv").write_text(f"cc,loss_pct,goodput_mbps\ncubic,0,{goodput}\n")
    command = ["import", "study.yaml", "--out", "out"]
    fabrepro(*command, "first.csv", cwd=tmp_path)
    before = files()
    said = fabrepro(*command, "second.csv", "--force", cwd=tmp_path, preexec_fn=allow_small_files, status=1)
    assert "Make room" in said.stderr and files() == before

    fabrepro(*command, "second.csv", "--force", cwd=tmp_path)
    assert rows(tmp_path / "out/runs.csv")[0]["goodput_bps"] == "7000000"
    assert (tmp_path / "out/imported/table.csv").read_text() == (tmp_path / "second.csv").read_text()
