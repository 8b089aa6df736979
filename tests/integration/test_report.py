"""Test the report of real runs, as files and in a browser."""

import json
import re
import shlex
import shutil
import statistics

import pytest
from support import HOSTILE, LOSS_STUDY, SHARED, fabrepro, opened, rows, verdicts

from fabrepro.report import blocks
from fabrepro.report.blocks import Paragraph

FIGURES = """
figures:
  - {name: goodput, kind: line, x: loss, y: goodput, facet: cc}
  - {kind: heat map, x: loss, y: cc, hue: retransmits}
  - {name: spread, kind: CDF, x: goodput, hue: cc, where: loss > 0%}
"""


def reproduce_with(record, text, *arguments, **options):
    """Replace the study's text, and reproduce it into the same record."""
    (record.parent / "study.yaml").write_text(text)
    return fabrepro("reproduce", "study.yaml", "--out", "record", *arguments, cwd=record.parent, **options)


def test_the_first_screen_has_the_verdict_the_origin_and_the_claims(browser, finished_record, tmp_path):
    # The page must work without its folder, as when it is sent by email.
    shutil.copy(finished_record / "report.html", tmp_path)
    page = opened(browser, tmp_path)
    assert page.locator(".headline .badge").inner_text() == "not substantially reproduced"
    assert re.search("12 valid runs .* in the lab", page.get_by_text("12 valid runs").inner_text())
    claims = page.locator("table").first
    assert claims.locator(".badge").all_inner_texts() == ["supported", "not supported"]
    assert claims.bounding_box()["y"] + claims.bounding_box()["height"] < 720
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6

    page.get_by_role("link", name="CUBIC fills the link").click()
    assert abs(page.locator("#claim-cubic-shrugs").bounding_box()["y"]) < 2
    assert page.get_by_role("row", name="loss 2% contradicts").first.is_visible()
    assert page.locator("h2").all_inner_texts()[-4:] == [
        "Deviations",
        "Invalid runs",
        "Provenance",
        "To repeat it",
    ]


def test_the_page_fits_a_phone(browser, finished_record):
    assert opened(browser, finished_record, 390).evaluate("document.documentElement.scrollWidth") <= 390


def test_the_verdicts_follow_from_runs_csv(finished_record):
    runs = rows(finished_record / "runs.csv")
    lossy = {
        cc: [float(r["goodput_bps"]) for r in runs if (r["cc"], r["loss_fraction"]) == (cc, "0.02")]
        for cc in ("bbr1", "cubic")
    }
    ratios = [of / to for of, to in zip(*lossy.values(), strict=True)]
    claim = verdicts(finished_record)["claims"][0]
    assert claim["estimate"] == pytest.approx(statistics.median(ratios))
    assert claim["interval"][0] <= min(ratios) and max(ratios) <= claim["interval"][1]
    assert (claim["tested"], [cell["values"]["loss_fraction"] for cell in claim["cells"]]) == (True, [0.02])
    assert list(runs[0])[:7] == [
        "cc",
        "loss_fraction",
        "repeat",
        "status",
        "reason",
        "goodput_bps",
        "retransmits",
    ]
    assert {(run["backend"], run["origin"], run["site"]) for run in runs} == {("lab", "measured", "")}


def test_report_makes_everything_again_from_the_raw_files(record):
    derived = [
        path
        for path in record.rglob("*.*")
        if "runs" not in path.parts and path.stem not in ("record", ".lock", ".reported")
    ]
    before = {path: path.read_bytes() for path in derived}
    for path in [*derived, record.parent / "study.yaml"]:
        path.unlink()
    lines = fabrepro("report", record).stdout.splitlines()
    assert [path for path in before if path.read_bytes() != before[path]] == []
    assert lines[-1] == f"Report: {record / 'report.html'}"
    assert lines[-2].startswith("Overall: not substantially")


def test_the_command_in_a_reason_adds_repeats_to_the_failing_cells(record):
    command = verdicts(record)["claims"][1]["reason"].partition("fabrepro ")[2]
    fabrepro(*shlex.split(command), cwd=record.parent)
    added = {(r["cc"], r["loss_fraction"]) for r in rows(record / "runs.csv") if int(r["repeat"]) > 3}
    assert added == {("cubic", "0.02")}
    assert verdicts(record)["complete"]


def test_edited_added_and_removed_claims_are_marked_and_rerun_nothing(record):
    runs = (record / "runs.csv").read_text()
    done = reproduce_with(
        record, LOSS_STUDY.replace("15Mbit", "1Mbit").replace("id: bbr-wins", "id: renamed"), "--strict"
    )
    report = (record / "report.md").read_text()
    assert (record / "runs.csv").read_text() == runs
    assert [claim["edited"] for claim in verdicts(record)["claims"]] == [True, True]
    assert "supported (edited after the record began)" in done.stdout
    assert "It tested that goodput is ≥ 15 Mbit/s" in report and "was added after" in report
    assert "Claims removed after the record began: bbr-wins" in report

    reproduce_with(record, LOSS_STUDY, "--strict", status=3)
    assert "after the record began" not in (record / "report.md").read_text()


def test_dropping_the_failing_cells_afterwards_is_an_edit(tmp_path):
    record, study = tmp_path / "record", LOSS_STUDY.replace("cc == cubic and loss > 0%", "cc == cubic")
    reproduce_with(record, study, "--where", "cc == cubic")
    text = study + "exclude: ['cc == cubic and loss > 0%']\n"
    (tmp_path / "study.yaml").write_text(text)
    assert "uses the record's copy" in fabrepro("report", "record", cwd=record.parent).stderr
    head, _, claims = text.partition("  - id: bbr-wins")
    reproduce_with(record, head + claims[claims.index("  - id: cubic-shrugs") :])
    document = verdicts(record)
    assert [(claim["verdict"], claim["edited"]) for claim in document["claims"]] == [("supported", True)]
    assert document["counts"].endswith("1 edited or added and 1 removed after the record began")
    assert "it covered 2, and now covers 1" in (record / "report.md").read_text()


def test_the_interval_shown_for_a_range_is_that_of_the_cell_that_decides(record):
    reproduce_with(record, LOSS_STUDY.replace('">= 15Mbit"', "15Mbit to 20Mbit"))
    claim = verdicts(record)["claims"][1]
    [failing] = [cell for cell in claim["cells"] if cell["finding"] == "contradicts"]
    assert (claim["verdict"], claim["interval"]) == ("not supported", failing["interval"])


def test_a_studys_text_stays_text(browser, record):
    quoted = json.dumps(HOSTILE)
    text = LOSS_STUDY.replace("Two algorithms on a lossy link", quoted)
    text = text.replace("BBR beats CUBIC under loss.", quoted)
    where = "    where: loss > 0%"
    text = text.replace(where, f"    because: {quoted}\n    cites: '=1+1'\n{where}")
    reproduce_with(
        record,
        f"{text}paper: {quoted}\ndeviations: [{quoted}]\nfigures: [{{x: cc, y: goodput, title: {quoted}}}]",
    )
    page = opened(browser, record)
    assert page.title() == page.locator("h1").inner_text() == HOSTILE
    assert page.locator("script, img[src=x], a:not([href^='#'])").count() == 0
    assert not re.search(
        r"<|(?<!\\)(\[a\]|`x|\*\*b|\$)", (record / "report.md").read_text().split("## To repeat")[0]
    )
    fields = [field for file in record.rglob("*.csv") for row in rows(file) for field in row.values()]
    assert not [field for field in fields if re.match(r"[=+@]|-\D", field)]


@pytest.mark.parametrize(
    "text", ["- a", "1. a", "# a", "> a", "a\n\n# b", "_a_", "http://a.b", "![a](b)", "&lt;"]
)
def test_markdown_shows_text_as_it_was_typed(text):
    from html import unescape

    from markdown_it import MarkdownIt

    page = MarkdownIt().render(blocks.to_markdown([Paragraph(text)]))
    assert page.count("<") == 2 and unescape(page) == f"<p>{' '.join(text.split())}</p>\n"


def test_without_claims_there_are_plots_with_their_data(record):
    output = reproduce_with(record, LOSS_STUDY.partition("claims:")[0] + FIGURES).stdout
    assert "the study makes no claims" in output
    names = ["goodput", "figure-2", "spread", "goodput_", "retransmits", "series", "topology"]
    assert {path.name for path in (record / "figures").iterdir()} == {
        f"{name}.{kind}" for name in names for kind in ("pdf", "png", "csv")
    }
    lossy = [run["goodput_bps"] for run in rows(record / "runs.csv") if run["loss_fraction"] != "0"]
    assert [row["goodput_bps"] for row in rows(record / "figures/spread.csv")] == lossy


@pytest.mark.parametrize(
    "sweep",
    [
        "topology: {builder: line, rate: 5Mbit, rtt: 9ms, buffer: 10MB}",
        "topology: {builder: line, rate: $rate, rtt: $rtt, buffer: $buffer}\n"
        "sweep: {path: {dsl: {rate: 2Mbit, rtt: 30ms}, sat: {rate: 2Mbit, rtt: 90ms}}, buffer: [2bdp, 9KB]}",
    ],
    ids=["no sweep", "bundles and mixed units"],
)
def test_odd_sweeps_get_a_report(sweep, tmp_path):
    claim = "{id: c, says: Few losses, measure: {value: retransmits}, expect: '< 1000'}"
    text = f"{sweep}\nworkload: {{kind: iperf3, duration: 2s, flows: [{{cc: reno}}]}}\nclaims: [{claim}]"
    done = reproduce_with(tmp_path / "record", text, "--repeats", "1")
    assert "Warning" not in done.stderr
    [result] = verdicts(tmp_path / "record")["claims"]
    assert (result["verdict"], result["interval"]) == ("undecided", None)
    assert (tmp_path / "record/figures/goodput.png").stat().st_size > 5000


def test_the_random_loss_example_runs_as_written(tmp_path):
    if not (example := SHARED / "examples/random-loss.yaml").is_file():
        pytest.skip("the example is kept outside the repository")
    fabrepro("reproduce", example, "--strict", cwd=tmp_path)
    claims = verdicts(tmp_path / "reports/random-loss/lab")["claims"]
    assert [claim["verdict"] for claim in claims] == ["supported", "supported"]
