"""The bundled genomics study: its quick profile from FASTQ on, its methods' checks, and what it may claim."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, SHARED, UPSTREAM, fabrepro, needs_snakemake, rows, verdicts

from fabrepro.core.environment import cache
from fabrepro.pipelines.kind import _take_inventory
from fabrepro.pipelines.verdicts import Results, judge_claim
from fabrepro.plan.plan import Selection
from fabrepro.study.load import load

NAME = "genomics-proteostasis"
STUDY = ROOT / "studies" / NAME
TEN = ["tnseq", "combat", "fitness", "knockoffs", "emd", "gaphdp", "rnaseq", "deseq2", "quadrants", "network"]
needs_data = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the authors' data is not beside the checkout")


def planned(profile=None):
    return _take_inventory(load(NAME), Selection(profile), fetch=False)


@needs_snakemake
def test_quick_recovers_what_was_planted_and_supports_nothing(tmp_path, browser):
    environment = {name: value for name, value in os.environ.items() if name != "FABREPRO_DATA"}
    fabrepro("reproduce", NAME, "--profile=quick", "--out", tmp_path, env=environment)
    runs = {row["stage"]: row for row in rows(tmp_path / "runs.csv")}
    assert list(runs) == ["simulate", *TEN, "planted"]
    assert {(run["status"], run["origin"]) for run in runs.values()} == {("valid", "simulated")}

    scores = rows(tmp_path / "runs" / runs["planted"]["key"] / "results.csv")
    found = {row["result"]: float(row["value"]) for row in scores}
    assert (found["recall_tnseq"], found["false_tnseq"]) == (1, 0)
    assert min(found[f"recall_{stage}"] for stage in ("fitness", "deseq2", "network")) >= 0.8
    assert found["false_knockoffs"] <= 0.1 < found["recall_knockoffs"]
    assert "bwa" in (tmp_path / "runs" / runs["tnseq"]["key"] / "stage.json").read_text()

    assert {(claim["verdict"], claim["tested"]) for claim in verdicts(tmp_path)["claims"]} == {
        ("undecided", False)
    }
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    assert "The data is simulated" in page.inner_text(
        "main"
    ) and "Against the published" not in page.inner_text("main")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 8 and min(widths) > 300


@needs_snakemake
def test_the_methods_checks():
    lock = load(NAME).files["statistics.lock"]
    (python,) = cache().glob(f"environments/{lock[:16]}-python3.{sys.version_info.minor}/bin/python")
    argv = [python, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider", *STUDY.glob("checks/check_*.py")]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(argv, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_data_it_stops_at_once_and_says_what_to_get(tmp_path):
    environment = {**os.environ, "FABREPRO_DATA": "", "FABREPRO_CACHE": str(tmp_path / "cache")}
    said = fabrepro("reproduce", NAME, status=1, cwd=tmp_path, env=environment).stderr
    assert "FOLDER/flahertylab/tnseq-homeostasis/" in said and "FOLDER/baldikacti/" in said
    assert "NC_011916" not in said and not list(tmp_path.iterdir())


def test_full_asks_fabric_for_one_large_node():
    request = json.loads(fabrepro("plan", NAME, "--profile=full", "--backend=fabric", "--json").stdout)
    assert request["request"]["Nodes"] == "node: 24 cores, 64 GB of memory, 500 GB of disk"
    assert [cell["stage"] for cell in request["cells"]] == TEN


@needs_data
def test_the_count_table_leaves_most_claims_untested():
    plan = planned()
    assert [cell.name for cell in plan.chosen] == [
        "combat",
        "fitness",
        "knockoffs",
        "emd",
        "gaphdp",
        "network",
    ]
    judged = [judge_claim(claim, Results(plan, [])) for claim in plan.source.study.claims]
    untested = {result.claim.id: reason.text for result, reason in judged if not result.tested}
    assert list(untested) == [
        "unlike-stresses",
        "masked-link",
        "compensatory-response",
        "clpb-pola",
        "reca-aggregates",
    ]
    assert "GSE312471" in untested["masked-link"] and "needs ΔclpB" in untested["clpb-pola"]


@needs_data
def test_the_published_figures_are_quoted_rightly():
    short = {"wild-type": "wt", "DLON": "lon", "DCLPA": "clpa", "DCLPB": "clpb", "dnak-dnaJ": "dnakj", "": ""}
    names = {
        "knockoff_genes": "predictors",
        "knockoff_genes_union": "predictors_union",
        "mean_N_24h": "library_size",
    }
    expected, plans = {}, {"Median_UC": planned(), "Median_TC": planned("full")}
    for row in rows(SHARED / "data/genomics/expected/notebook_values.csv"):
        words = [
            names.get(row["quantity"], row["quantity"]),
            short[row["strain"]],
            row["condition"],
            row["level"],
        ]
        expected["Median_UC", "_".join(filter(None, words)).lower()] = row["value"]
    for row in rows(SHARED / "data/genomics/expected/emd.csv"):
        level = row["condition_b"].partition(":")[2].lower()
        expected[row["metric"], f"emd_{short[row['strain']]}_{level}"] = row["emd"]
    assert len(expected) == 41
    for (metric, name), value in expected.items():
        assert plans[metric].stage_of(name).settings.results[name].paper == pytest.approx(
            float(value), rel=1e-3
        )
