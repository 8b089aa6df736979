"""Paper C's study against the authors' own data."""

import shutil
import statistics

import pytest
from support import SHARED, UPSTREAM, fabrepro, rows, verdicts

pytestmark = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the authors' data is not beside the checkout")
# Both corners of the grid, and with them a cell of the known miss.
CORNERS = "rate == 20Mbit and rtt == 10ms or rate == 500Mbit and rtt == 200ms"


@pytest.fixture(scope="module")
def corners(tmp_path_factory):
    record = tmp_path_factory.mktemp("paper-c")
    fabrepro("reproduce", "bbr-paper-c", "--where", CORNERS, "--repeats", "1", "--out", record)
    return record


def test_the_published_data_supports_every_claim_and_decides_none(corners):
    claims = verdicts(corners)["claims"]
    assert [claim["published_verdict"] for claim in claims] == ["supported"] * 6
    assert [(c["verdict"], c["tested"]) for c in claims] == [("undecided", True)] * 4 + [
        ("undecided", False)
    ] * 2


def test_the_lab_is_close_to_fabric_outside_its_known_miss(corners):
    goodputs = [row for row in rows(corners / "comparison.csv") if row["metric"] == "goodput_bps"]
    [apart] = [row for row in goodputs if row["apart"] == "1"]
    assert (apart["cc"], apart["rate_bps"], apart["buffer_bytes"]) == ("cubic", "500000000", "102400")
    assert [abs(float(row["difference_fraction"])) < 0.05 for row in goodputs if row != apart] == [True] * 7
    assert "**Set apart: cc == cubic" in (corners / "report.md").read_text()


def test_published_means_match_an_independent_table(corners):
    table = rows(SHARED / "data/paper-c/fabric_5.15.0-75-generic_cubic_bbr.csv")
    ours = next(row for row in rows(corners / "comparison.csv") if row["apart"] == "1")
    theirs = [
        1000 * float(row["goodput_kbps"])
        for row in table
        if (row["buffer_kb"], row["bandwidth_mbps"], row["rtt_ms"], row["cc"])
        == ("100", "500", "200", "cubic")
    ]
    assert float(ours["published_mean"]) == pytest.approx(statistics.fmean(theirs), rel=1e-3)


def test_the_labs_known_miss_excuses_no_other_back_end(corners, tmp_path):
    record = shutil.copytree(corners, tmp_path / "record")
    manifest = record / "record.json"
    manifest.write_text(manifest.read_text().replace('"backend": "lab"', '"backend": "ssh"'))
    fabrepro("report", record)
    assert "known miss" not in (record / "report.md").read_text()


def test_the_record_keeps_the_published_rows_for_use_offline(corners, monkeypatch):
    before = (corners / "comparison.csv").read_text()
    monkeypatch.delenv("FABREPRO_DATA")
    fabrepro("report", corners)
    assert (corners / "comparison.csv").read_text() == before
