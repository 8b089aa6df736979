"""Test comparisons of real lab records, and the error rates of the method on synthetic data."""

import json
import math
import random
import re
import shutil
import statistics

import pytest
from click.testing import CliRunner
from scipy.stats import ttest_ind
from support import HOSTILE, LOSS_STUDY, fabrepro, opened, rows

from fabrepro.cli.records import compare, show_comparison
from fabrepro.compare.cells import _show_difference
from fabrepro.compare.command import write_comparison
from fabrepro.compare.differences import Samples, difference_interval, differences
from fabrepro.core.errors import BadInput
from fabrepro.record.store import writing

# This study has the same cells under other names, in another order, and with the buffer of 2bdp in bytes.
RESPELLED = (
    LOSS_STUDY.replace("2bdp", "200KB")
    .replace("[cubic, bbr1]", "[bbr1, cubic]")
    .replace("[0%, 2%]", "[2%, 0%]")
    .replace("$loss", "$low")
    .replace("  loss: [", "  low: [")
    .replace("where: loss > 0%", "where: low > 0%")
)
NOISE = {
    "normal": lambda rng: rng.gauss(0, 1),
    "skew": lambda rng: rng.expovariate(1) - math.log(2),
    "two humps": lambda rng: rng.choice((-1, 1)) + rng.gauss(0, 0.02),
}


@pytest.fixture(scope="module")
def respelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("respelled")
    (folder / "study.yaml").write_text(RESPELLED)
    options = ["--out", folder / "record", "--jobs", "2", "--seed", "2", "--repeats", "4"]
    fabrepro("reproduce", folder / "study.yaml", *options)
    return folder / "record"


def copied(record, to, study=None, analysis=None, **changes):
    shutil.copytree(record, to)
    manifest = json.loads((to / "record.json").read_text()) | changes
    manifest["study"] |= {"text": study or manifest["study"]["text"], "analysis": analysis}
    (to / "record.json").write_text(json.dumps(manifest))
    return to


def runs_of(record, **values):
    runs = rows(record / "runs.csv")
    return [record / "runs" / run["key"] for run in runs if values.items() <= run.items()]


def compared(out, *folders):
    show_comparison(write_comparison(folders, out, False), out)
    return (out / "report.md").read_text()


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


def test_cells_are_matched_by_their_set_up_and_the_records_left_alone(record, respelled, tmp_path):
    (record / "verdicts.json").write_text("stale")
    with writing(record):
        before = snapshot(record)
        result = CliRunner().invoke(compare, [str(respelled), str(record), "--out", str(tmp_path / "out")])
        assert snapshot(record) == before
    assert result.stdout.splitlines()[-1] == f"Report: {tmp_path / 'out/report.html'}"
    assert re.search("cubic-shrugs +not supported +not supported +agree\n", result.stdout)

    results = [row for row in rows(tmp_path / "out/comparison.csv") if row["metric"] == "goodput_bps"]
    assert len(results) == 4 and not {row["finding"] for row in results} & {"different", "same runs"}
    for row in results:
        goodputs = [
            float(run["goodput_bps"])
            for run in rows(record / "runs.csv")
            if (run["cc"], run["loss_fraction"]) == (row["cc"], row["swept_low_fraction"])
        ]
        assert float(row["estimate"]) == pytest.approx(statistics.geometric_mean(goodputs))
        assert (row["record"], row["reference"]) == ("B: seed 1", "A: seed 2")
        assert (row["repeats"], row["reference_repeats"]) == ("3", "4")
        assert row["origin"].startswith("measured: lab, Linux")
    for file in ("report.md", "report.html", "comparison.csv", "figures/difference-goodput.csv"):
        assert str(tmp_path.parent) not in (tmp_path / "out" / file).read_text()


def test_a_contradiction_is_on_the_first_screen_and_text_stays_text(browser, finished_record, tmp_path):
    hosts = {"base RTT": "1 ms", "kernel source": "/home/someone/linux"}
    other = copied(finished_record, tmp_path / "other", site=HOSTILE, hosts=hosts)
    # Make it look as if the loss had not slowed CUBIC in the other record.
    lossy, clean = (runs_of(other, cc="cubic", loss_fraction=loss) for loss in ("0.02", "0"))
    for to, source in zip(lossy, clean, strict=True):
        for file in source.glob("*.out"):
            if b"bits_per_second" in file.read_bytes():
                shutil.copy(file, to)
    text = compared(tmp_path / "out", finished_record, other)

    page = opened(browser, tmp_path / "out")
    assert "contradict each other on 2 of 2 shared claims" in page.locator(".headline").inner_text()
    claims = page.locator("table").nth(2)
    assert claims.locator(".badge").all_inner_texts() == ["supported", *["not supported"] * 2, "supported"]
    assert claims.bounding_box()["y"] < 720
    assert f"B: {HOSTILE}" in claims.locator("th").all_inner_texts()
    assert page.locator("script, img[src=x], a:not([href^='#'])").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
    assert page.get_by_role("row", name="B 1 ms").is_visible()
    assert "<" not in text and "someone" not in text and "…/linux" in text
    [row] = [r for r in rows(tmp_path / "out/comparison.csv") if r["finding"] != "same runs"][:1]
    assert (row["cc"], row["loss_fraction"]) == ("cubic", "0.02") and float(row["adjusted_low"]) > 0


def test_twelve_records_of_one_seed_are_the_same_runs(finished_record, tmp_path):
    copies = [copied(finished_record, tmp_path / f"day{day}" / "lab") for day in range(12)]
    text = compared(tmp_path / "out", *copies)
    assert "A and L hold the same runs in 4 of 4 shared cells. Both are lab records with the seed 1" in text
    assert "L: day11/lab" in text and "| bbr-wins | A, B, C, D, E, F, G, H, I, J, K, L |" in text
    assert {(row["finding"], row["low"]) for row in rows(tmp_path / "out/comparison.csv")} == {
        ("same runs", "")
    }


def test_another_test_under_one_id_is_another_claim(finished_record, tmp_path):
    study = LOSS_STUDY.replace("15Mbit", "1Mbit").replace("BBR beats", "BBR outdoes")
    text = compared(tmp_path / "out", finished_record, copied(finished_record, tmp_path / "edited", study))
    assert "cubic-shrugs is not the same claim in A as in B" in text
    assert "| cubic-shrugs (as in B) | – | supported (edited after the record began) | only in B |" in text
    assert "The verdicts differ on none of 1 shared claim." in text


def test_unfinished_and_flagged_cells_are_not_judged_and_contradict_nothing(record, respelled, tmp_path):
    shutil.rmtree(runs_of(record, cc="bbr1", loss_fraction="0.02")[0])
    for file in runs_of(record, cc="cubic", loss_fraction="0.02")[0].glob("*.out"):
        file.write_text("")
    text = compared(tmp_path / "out", record, respelled)
    assert (
        "A: The record is incomplete: it has 10 of the 12 runs" in text
        and "A: In 1 cell, over a fifth" in text
    )
    assert "| cubic-shrugs | undecided (leans against) | not supported | no contradiction |" in text
    lossy = {
        r["cc"]: r["finding"] for r in rows(tmp_path / "out/comparison.csv") if r["loss_fraction"] != "0"
    }
    assert lossy == {"bbr1": "too few repeats", "cubic": "flagged"}


def test_opposite_verdicts_on_other_cells_are_no_contradiction(finished_record, tmp_path):
    study = LOSS_STUDY.replace("loss > 0%", "loss >= 0%")
    clean, lossy = (
        copied(finished_record, tmp_path / name, study.replace("[0%, 2%]", loss))
        for name, loss in (("clean", "[0%]"), ("lossy", "[2%]"))
    )
    text = compared(tmp_path / "out", clean, lossy)
    assert re.search(r"cubic-shrugs \| supported.* \| not supported.* \| opposite, on other cells", text)
    assert "They share no cell." in text and rows(tmp_path / "out/comparison.csv") == []

    study += "profiles: {short: {sweep: {loss: [2%]}}}"
    short = copied(finished_record, tmp_path / "short", study, profile="short")
    text = compared(tmp_path / "out", clean, short, finished_record)
    assert "B shares no cell with A" in text and "The profiles differ (A: none; B: short; C: none)" in text
    assert "A and C share 2 cells. Not compared: 2 cells only in C." in text


def test_stored_code_runs_only_with_consent(finished_record, tmp_path):
    study = LOSS_STUDY.replace("{value: goodput}", "{function: share}").replace("15Mbit", "0.75")
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef share(t): return t.goodput_bps.mean() / 20e6\n"
    folders = [finished_record, copied(finished_record, tmp_path / "coded", study, code)]
    arguments = [*map(str, folders), "--out", str(tmp_path / "out")]
    refused = CliRunner().invoke(compare, arguments)
    assert "no consent" in str(refused.exception) and "def share" in refused.stderr
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()
    assert CliRunner().invoke(compare, [*arguments, "--yes"]).exit_code == 0
    assert (tmp_path / "ran").exists()


def test_bad_folders_are_refused_and_nothing_is_lost(record, finished_record, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "link").symlink_to(record)
    bare = copied(record, tmp_path / "bare")
    shutil.rmtree(bare / "runs")
    for folders, to, cause in [
        ([record], out, "takes 2 to 26 records"),
        ([record, tmp_path / "link"], out, "named twice"),
        ([record, tmp_path / "absent"], out, "not a record"),
        ([record, bare], out, "no raw runs"),
        ([record, finished_record], bare, "is a record"),
        ([record, finished_record], tmp_path / "link/new", "lies in one"),
        ([record, finished_record], tmp_path, "neither an earlier comparison"),
        ([record, finished_record], tmp_path / "study.yaml", "neither an earlier comparison"),
    ]:
        with pytest.raises(BadInput, match=cause):
            write_comparison(folders, to, False)
    assert not out.exists()

    compared(out, record, finished_record)
    for mine in (out / "notes.txt", out / "figures/mine.png", out / "comparison.csv"):
        mine.write_text("mine")
    compared(out, record, finished_record)
    for name in ("notes.txt", "figures/mine.png", "set-aside/comparison.csv"):
        assert (out / name).read_text() == "mine"


def test_the_interval_is_on_logs_holds_welchs_and_covers_every_pair():
    old, new = [10, 11, 12.5, 9], [20, 26, 23]
    logs = ([math.log(value) for value in side] for side in (new, old))
    low, high = map(math.expm1, ttest_ind(*logs, equal_var=False).confidence_interval())
    [[difference]] = differences([[Samples(old, new)]])
    assert difference.fraction.estimate == pytest.approx(math.expm1((math.log1p(low) + math.log1p(high)) / 2))
    assert 0 < difference.fraction.low < low and high < difference.fraction.high
    # With a constant on one side, it is the other's t interval: 4.303 standard errors at 3 repeats.
    assert difference_interval(Samples([0] * 5, [9, 10, 11])).high == pytest.approx(10 + 4.303 / 3**0.5, 1e-4)
    assert difference_interval(Samples([0] * 20, [0] * 19 + [50])).high == 50


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ([0, 0, 0], [0, 0, 0, 0], "identical"),
        ([0.1] * 3, [0.1] * 7, "identical"),
        ([0] * 5, [7] * 5, "different"),
        ([0] * 3, [7] * 3, "possibly different"),
        ([0] * 5, [0, 0, 0, 0, 90], "no clear difference"),
        ([0, 1, 0, 2, 0], [50, 52, 49, 51, 50, 48], "different"),
        ([0, 1, 0, 2, 0], [50, 52, 49, 51], "possibly different"),
        ([1, 1], [9, 9, 9], "too few repeats"),
        ([1], [9], "too few repeats"),
    ],
)
def test_zeros_identical_and_few_repeats(old, new, finding):
    [[difference]] = differences([[Samples(old, new)]])
    assert difference.finding == finding
    assert difference.interval.low <= difference.interval.estimate <= difference.interval.high


def test_a_difference_of_percentages_is_in_points_and_a_relative_one_is_not():
    with_zeros, without = Samples([0] * 3, [0.02] * 3), Samples([0.01] * 3, [0.02] * 3)
    [results] = differences([[with_zeros, without]])
    assert [_show_difference(result, "fraction") for result in results] == ["+2 points", "+100%"]


def rate(noise, cells, repeats, trials, shifted=0, spreads=(1, 1), findings=("different",)):
    """Return the share of synthetic comparisons in which a cell differs: a shifted one, if there are any."""
    rng, hits = random.Random(1), 0

    def side(which, shift=0):
        return [100 + shift + spreads[which] * NOISE[noise](rng) for _ in range(repeats[which])]

    for _ in range(trials):
        shifts = [10 if cell < shifted else 0 for cell in range(cells)]
        [results] = differences([[Samples(side(0), side(1, shift)) for shift in shifts]])
        watched = results[:1] if shifted else results
        if any(result.finding in findings for result in watched):
            hits += 1
    return hits / trials


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize(("cells", "repeats"), [(1, (5, 5)), (20, (3, 3)), (20, (5, 5)), (20, (3, 10))])
def test_records_that_do_not_differ_are_seldom_said_to(noise, cells, repeats):
    assert rate(noise, cells, repeats, 200) <= 0.05


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize(("cells", "repeats"), [(1, (3, 10)), (20, (3, 10)), (20, (5, 30))])
def test_that_holds_when_the_noisier_record_has_fewer_repeats(noise, cells, repeats):
    assert rate(noise, cells, repeats, 200, spreads=(3, 1)) <= 0.05


def test_a_clear_difference_is_found():
    assert rate("normal", 20, (5, 5), 100, shifted=5) >= 0.95
    assert rate("normal", 20, (5, 5), 100, shifted=1, findings=("different", "possibly different")) >= 0.95


if __name__ == "__main__":
    # Print the rates that docs/guides/compare.md gives.
    print("cells, repeats, spreads:", *NOISE, sep="\t")
    for cells, repeats in [
        (1, (5, 5)),
        (20, (3, 3)),
        (20, (5, 5)),
        (20, (3, 10)),
        (20, (5, 30)),
        (256, (5, 5)),
    ]:
        for spreads in ((1, 1), (3, 1)):
            print(cells, repeats, spreads, *(rate(n, cells, repeats, 1000, 0, spreads) for n in NOISE))
    print("cells, repeats, shifted: different, or at least possibly")
    for cells, repeats, shifted in [(20, 3, 5), (20, 5, 5), (20, 5, 1), (20, 12, 1)]:
        calls = (["different"], ["different", "possibly different"])
        print(
            cells,
            repeats,
            shifted,
            *(rate("normal", cells, (repeats,) * 2, 1000, shifted, findings=c) for c in calls),
        )
