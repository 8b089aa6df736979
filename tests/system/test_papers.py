"""Papers A, B and D in the lab, and the claims of A and C on their authors' own data."""

import pandas as pd
import pytest
from support import SHARED, UPSTREAM, fabrepro, rows, run_cells, verdicts

from fabrepro.claims.measures import Measurer
from fabrepro.claims.verdicts import judge_claims
from fabrepro.plan.cell import metrics_of
from fabrepro.plan.plan import make_plan
from fabrepro.plan.scope import groups
from fabrepro.record.evidence import CellEvidence, evidence_of
from fabrepro.record.importing.reading import read_table
from fabrepro.record.manifest import Imported
from fabrepro.study import analysis
from fabrepro.study.load import load
from fabrepro.testbed.congestion import KNOWN, MAINLINE

with_data = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the authors' data is not beside the checkout")


def plan(paper, profile=None, available=MAINLINE, where=None):
    return make_plan(load(f"bbr-paper-{paper}"), available, profile, where=where)


def judged(made, evidence):
    return judge_claims(made, Measurer(evidence, metrics_of(made.cells), analysis.run(made.source)))


@pytest.mark.parametrize(("paper", "untested"), [("a", []), ("b", [2, 4]), ("d", [2, 3, 4, 6])])
def test_quick(paper, untested, tmp_path):
    fabrepro("reproduce", f"bbr-paper-{paper}", "--profile", "quick", "--repeats", 1, "--out", tmp_path)
    assert {row["status"] for row in rows(tmp_path / "runs.csv")} == {"valid"}
    found = verdicts(tmp_path)
    assert found["overall"] == "inconclusive"
    assert [number for number, claim in enumerate(found["claims"], 1) if not claim["tested"]] == untested
    assert found["claims"][0]["estimate"] > 0
    assert "## Over time" in (tmp_path / "report.md").read_text()
    if paper == "d":
        assert {row["origin"] for row in rows(tmp_path / "figures/model-1.csv")} == {"measured", "modelled"}


@pytest.mark.parametrize(
    ("paper", "cells"), [("a", 3 * 20 + 84 * 51), ("b", 48 + 4 * 28 + 4 * 5), ("d", 3 * 126 + 11 * 11)]
)
def test_the_profile_paper_is_the_whole_matrix_and_the_default_has_cells_for_every_claim(paper, cells):
    whole, default = plan(paper, "paper", KNOWN), plan(paper, None, KNOWN)
    assert len(whole.cells) == len(whole.full) == cells and not whole.scope
    assert {cell.id for cell in default.cells} <= {cell.id for cell in whole.cells}
    tests = [test for claim in default.source.study.claims for test in claim.tests]
    assert all(groups(test, default.cells, default.known_names) for test in tests)


def test_a_scaled_rate_caps_paper_bs_verdict():
    assert '"profile": "scaled"' in fabrepro("plan", "bbr-paper-b", "--json").stdout
    for profile, ratio, verdict in [
        ("paper", 9, "supported"),
        ("paper", 1, "not supported"),
        ("scaled", 9, "partially supported"),
        ("scaled", 1, "undecided"),
    ]:
        made = plan("b", profile)
        synthetic = {
            cell.id: CellEvidence(
                {n: {"goodput_bps": n * ratio ** (cell.values["cc"] == "bbr1")} for n in (1, 2, 3)}
            )
            for cell in made.chosen
        }
        assert judged(made, synthetic)[0].verdict == verdict


def test_a_lone_bbr_flow_among_nine_cubic_flows(tmp_path):
    """Published: 36 to 39 Mbit/s, and about 7."""
    [[run]] = run_cells(plan("a", where="experiment == ten and k == 1 and rtt == 40ms"), tmp_path).values()
    bbr, *cubic = (flow["goodput_bps"] for flow in run.flows)
    assert 30e6 <= bbr <= 45e6
    assert len(cubic) == 9 and 5e6 <= sum(cubic) / 9 <= 8e6


@pytest.mark.parametrize(
    ("mbps", "ms", "x", "n", "share"),
    [(10, 40, 4, 1, 0.6288), (10, 40, 32, 8, 0.46269), (50, 30, 16, 4, 0.50096)],
)
def test_wares_model(mbps, ms, x, n, share):
    ware = analysis.run(load("bbr-paper-d"))["ware_share"]
    assert ware({"rate_bps": mbps * 1e6, "rtt_s": ms / 1000, "x": x, "n": n}) == pytest.approx(
        share, abs=5e-6
    )


def imported(made, file, **options):
    raw = (SHARED / "data" / file).read_bytes()
    return read_table(raw, file, Imported(file=file, **options), made).runs


@with_data
def test_paper_as_own_data_leans_its_way_and_gives_its_equilibria():
    made = plan("a", "paper")
    columns = {"rate": "capacity_mbps:Mbit", "rtt": "rtt_ms:ms", "k": "n_bbr", "repeat": "trial"}
    totals = {f"{cc}_goodput_bps": f"{cc}_total_bps" for cc in ("bbr", "cubic")}
    runs = imported(made, "paper-a/nash_50flows.csv", columns=columns | totals)
    assert all(run.is_valid for run in runs) and sum(bool(run.judgement.reason) for run in runs) == 164
    results = judged(made, evidence_of(runs))
    assert [(each.verdict, each.lean) for each in results] == [
        *[("undecided", None)] * 5,
        *[("partially supported", "for")] * 3,
    ]

    equilibria = analysis.run(made.source)["has_mixed_equilibrium"].__globals__["equilibria"]
    frame = pd.DataFrame({**run.cell.columns, **run.judgement.metrics} for run in runs)
    found = {
        (rate / 1e6, round(rtt * 1000), depth, 50 - k)
        for (rate, rtt, depth), own in frame.groupby(["rate_bps", "rtt_s", "buffer_bdp"])
        for k in equilibria(own)
    }
    listed = rows(SHARED / "data/paper-a/derived_nash_equilibria.csv")
    assert found == {tuple(map(float, row.values())) for row in listed}


@with_data
@pytest.mark.parametrize(
    ("kernel", "invalid", "supported"),
    [
        ("4.15.0-191-generic_cubic_bbr", 41, [1, 2, 3, 4]),
        ("5.15.0-75-generic_cubic_bbr", 0, [1, 2, 3, 4]),
        ("5.13.12_cubic_bbr2", 0, [6]),
    ],
)
def test_paper_cs_own_data_gives_its_verdicts(kernel, invalid, supported):
    made = plan("c", available=KNOWN)
    columns = {
        "rate": "bandwidth_mbps:Mbit",
        "rtt": "rtt_ms:ms",
        "buffer": "buffer_kb:KiB",
        "repeat": "trial",
    }
    columns["goodput"] = "goodput_kbps:kbit"
    # Both grids have CUBIC, and nothing but its neighbours says which one a table is of.
    constants = {"experiment": "grid_v2"} if "bbr2" in kernel else {}
    runs = imported(
        made, f"paper-c/fabric_{kernel}.csv", columns=columns, words={"bbr": "bbr1"}, constants=constants
    )
    assert (len(runs), sum(not run.is_valid for run in runs)) == (1280, invalid)
    found = [result.verdict for result in judged(made, evidence_of(runs))]
    assert found == ["supported" if number in supported else "undecided" for number in range(1, 7)]
