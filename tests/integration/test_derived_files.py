"""Test how `verify` and `export` treat derived files, under this code and under a later release's."""

import gzip
import json
import re
import shutil

import pytest
from packages import run
from stored import edit, stored

from fabrepro.core.downloads import sha256_of
from fabrepro.report import build
from fabrepro.report.sections import summary
from fabrepro.sharing import archive, derived_files, older_rules


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    record = stored("import", tmp_path_factory.mktemp("reported"))
    run("report", record)
    return record


@pytest.fixture
def record(reported, tmp_path):
    return shutil.copytree(reported, tmp_path / "record")


def restamp(record, **changes):
    """Rewrite the stamp's checksums, as a forger would."""
    data = json.loads((record / build.STAMP).read_text())
    data["files"] = {name: sha256_of(record / name) for name in data["files"]}
    (record / build.STAMP).write_text(json.dumps(data | changes))


def swap_figures(record, kind):
    shutil.copyfile(record / f"figures/claim-wins.{kind}", record / f"figures/goodput.{kind}")


def edit_measurements(record):
    before, heading, after = (record / "report.md").read_text().partition("## Measurements")
    (record / "report.md").write_text(before + heading + re.sub(r"\| 10\.", "| 40.", after, count=1))


def edit_verdict(record):
    data = json.loads((record / "verdicts.json").read_text())
    data["claims"][0]["verdict"] = "not supported"
    (record / "verdicts.json").write_text(json.dumps(data, indent=1))


def test_a_swapped_figure_and_an_edited_table_are_named_whatever_the_stamp_says(record):
    swap_figures(record, "png")
    swap_figures(record, "pdf")
    edit_measurements(record)
    output = run("verify", record, status=1)
    assert "figures/goodput.pdf: it has changed" in output and "report.md: it has changed" in output
    restamp(record)
    output = run("verify", record, status=1)
    assert "under 'Measurements', is '" in output
    assert all(f"figures/goodput.{kind}: it is not the figure" in output for kind in ("png", "pdf"))


def test_under_reworded_code_the_wording_is_unchecked_and_all_else_is_checked(record, monkeypatch):
    monkeypatch.setattr(derived_files, "code_digest", lambda: "later")
    monkeypatch.setattr(summary, "describe_runs", lambda findings: "Other words.")
    output = run("verify", record)
    assert re.search("NOT CHECKED +The report's wording", output) and "DIFFERS" not in output
    assert "Verified: the numbers and verdicts." in output
    edit_measurements(record)
    assert "report.md: it has changed" in run("verify", record, status=1)
    edit_verdict(record)
    restamp(record)
    assert "the claim wins, verdict is 'not supported'" in run("verify", record, status=1)


def test_a_report_cannot_show_other_verdicts_by_naming_other_code(record):
    edit(record / "report.md", "**supported.**", "**not supported.**")
    restamp(record, code="other")
    assert "report.md: the claim wins is 'not supported'" in run("verify", record, status=1)


def test_under_later_rules_a_stamped_record_verifies_with_both_verdicts(record, monkeypatch):
    later = derived_files.RULES_VERSION + 1
    monkeypatch.setattr(derived_files, "code_digest", lambda: "later")
    for module in (derived_files, older_rules):
        monkeypatch.setattr(module, "RULES_VERSION", later)
    monkeypatch.setitem(older_rules.CHANGED_METRICS, later, "jain")
    assert "Under today's rules" in run("verify", record)
    edit_verdict(record)
    assert "verdicts.json: it has changed" in run("verify", record, status=1)


def test_every_version_of_the_rules_says_which_metrics_it_changed():
    assert list(older_rules.CHANGED_METRICS) == list(range(2, older_rules.RULES_VERSION + 1))


@pytest.mark.parametrize("changes", [None, {"rules": 1, "code": "", "fabrepro": "0.1.0"}, {"rules": 99}])
def test_an_edited_verdict_does_not_escape_under_another_label(changes, record):
    edit_verdict(record)
    restamp(record, **changes or {})
    if not changes:
        (record / build.STAMP).unlink()
    assert "the claim wins, verdict is 'not supported'" in run("verify", record, status=1)


def test_a_package_has_only_what_follows_from_the_raw_data(record, reported, tmp_path):
    swap_figures(record, "png")
    edit_measurements(record)
    strays = ["figures/draft.png", "imported/original.xlsx", "runs/todo.txt", "audit.md"]
    for name in strays:
        (record / name).parent.mkdir(exist_ok=True)
        (record / name).write_text("private")
    package = tmp_path / "p.tgz"
    output = run("export", record, "--out", package)
    assert "nor derived from it: audit.md, figures/draft.png, imported/original.xlsx" in output
    (tmp_path / "unpacked").mkdir()
    packed = archive.unpack(package, tmp_path / "unpacked") / "record"
    assert not any((packed / name).exists() for name in strays)
    for name in ("figures/goodput.png", "report.md"):
        assert (packed / name).read_bytes() == (reported / name).read_bytes()

    before = package.read_bytes()
    assert "--force" in run("export", record, "--out", package, status=2)
    assert package.read_bytes() == before


def test_report_keeps_the_users_files_in_a_record_of_any_release(record, tmp_path):
    for folder in (record, stored("import", tmp_path)):
        user_files = [
            "figures/mine.png",
            "figures/talk/slide.pdf",
            "figures/goodput.svg",
            "series.csv",
            "notes.md",
        ]
        for name in (*user_files, "figures/goodput.png"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("mine")
        (folder / "report.md").write_text((folder / "report.md").read_text() + "My own remark.")
        # The claim's figure is then no longer made.
        edit(folder / "record.json", "id: wins", "id: beats")
        run("report", folder)
        assert all(
            (folder / name).read_text() == "mine" for name in (*user_files, "set-aside/figures/goodput.png")
        )
        assert any("My own remark." in file.read_text() for file in folder.glob("set-aside/report*.md"))
        assert (folder / "figures/claim-beats.png").exists() and not list(folder.glob("figures/claim-wins.*"))
    assert "Not made by fabrepro, and not checked: series.csv, figures/goodput.svg" in run("verify", record)


def test_a_package_can_have_a_throwaway_key_and_no_unused_column_or_home_folder(record, tmp_path):
    study = json.loads((record / "record.json").read_text())["study"]["text"]
    (tmp_path / "mine.yaml").write_text(study + "files: key.pem\n")
    (tmp_path / "key.pem").write_text(
        "-----BEGIN PRIVATE KEY-----\nbm90IGEga2V5\n-----END PRIVATE KEY-----\n"
    )
    lines = ["Runs by Wren Halloway", "", "who;cc;goodput (Mbit/s);status;reason;log"]
    for number in range(3):
        lines += [
            rf"Ibarra;cubic;10,5;valid;;C:\Users\Wren Tolliver\{number}",
            f"Ibarra;bbr1;8{number},5;valid;;",
        ]
    lines += ["# Ask Okonkwo", r"Ibarra;cubic;;failed;no file D:\Users\mhabib\a.json;"]
    (tmp_path / "rows.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    run("import", tmp_path / "mine.yaml", tmp_path / "rows.csv", "--out", tmp_path / "theirs")
    package = tmp_path / "p.tgz"
    export = ["export", tmp_path / "theirs", "--out", package, "--anonymous"]
    assert "add --throwaway key.pem" in run(*export, status=2) and not package.exists()
    run(*export, "--throwaway", "key.pem")
    content = gzip.decompress(package.read_bytes())
    assert not re.search(rb"Halloway|Ibarra|Tolliver|Okonkwo|mhabib|[CD]:\\+Users", content)
    assert "1 verdict follow from 7 imported rows" in run("verify", package)
