"""Intervals and decisions: their properties, and their error rates on synthetic data."""

import math
import random

import pytest
import simulate_verdicts as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fabrepro.claims.decide import decide, required
from fabrepro.claims.intervals import Interval, Level, Sample, interval, propagate, sample_interval
from fabrepro.study.claim import Bound
from fabrepro.study.units import Quantity

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
numbers = st.floats(-1e12, 1e12)
positives = st.floats(1e-3, 1e12)
counts = st.integers(0, 20).map(float)
shares = st.sampled_from([1.0, 0.9, 0.5, "median"])


def repeats_of(values, least=3):
    return st.lists(values, min_size=least, max_size=7)


# Whole numbers, so that ties with the threshold are common.
cells = st.lists(
    st.builds(
        lambda centre, offsets: [float(centre + offset) for offset in offsets],
        st.integers(-12, 12),
        repeats_of(st.integers(-4, 4)),
    ),
    min_size=1,
    max_size=8,
)


def expect(operator, threshold):
    return (Bound(operator, Quantity(threshold, "number")),)


def around(centre, spread=1.0, repeats=5):
    return Sample([centre + spread * (2 * n / (repeats - 1) - 1) for n in range(repeats)])


def ends(found):
    return found.low, found.high


@pytest.mark.parametrize("alpha", [0.05, 0.05 / 28])
@pytest.mark.parametrize("values", [[9.1, 9.4, 10.3], [2.0, 2.1, 3.0, 3.9, 4.0]])
def test_the_interval_is_scipys_t_interval(values, alpha):
    def t_interval(data):
        return stats.t.interval(1 - alpha, len(data) - 1, loc=stats.tmean(data), scale=stats.sem(data))

    assert ends(interval(values, signed=True, level=Level(alpha))) == pytest.approx(t_interval(values))
    on_logs = interval(values, level=Level(alpha))
    logs = [math.log(value) for value in values]
    assert ends(on_logs) == pytest.approx([math.exp(end) for end in t_interval(logs)])
    assert on_logs.estimate == pytest.approx(stats.scoreatpercentile(values, 50))


@pytest.mark.parametrize(("count", "inwards"), [(5, 0), (8, 0), (9, 1), (10, 1), (30, 9), (100, 40)])
def test_the_order_statistics_move_inwards_as_the_sign_test_allows(count, inwards):
    assert stats.binom.cdf(inwards, count, 0.5) <= 1 / 32 + 1e-12 < stats.binom.cdf(inwards + 1, count, 0.5)
    assert ends(interval(range(count), level=Level(None))) == (inwards, count - 1 - inwards)


def test_ten_repeats_or_more_take_the_trimmed_t_interval():
    values = [random.Random(seed).gauss(0, 1) for seed in range(20)]
    strict = stats.mstats.trimmed_mean_ci(values, (0.1, 0.1), alpha=1e-6)
    assert ends(interval(values, level=Level(1e-6))) == pytest.approx(strict, rel=0.02)


@pytest.mark.parametrize("stray", [89.0, 0.001, 0.0])
def test_a_stray_repeat_holds_five_open_and_not_a_hundred(stray):
    usual = [95 + step / 100 for step in range(99)]
    assert decide([Sample([*usual[:4], stray])], expect(">=", 90), 1.0).finding == "open"
    assert decide([Sample([*usual, stray])], expect(">=", 90), 1.0).finding == "meets"


@seeded
@given(repeats_of(positives), repeats_of(positives))
def test_unpaired_sides_give_the_ratio_of_medians_in_any_order(of, to):
    found = sample_interval(Sample(of, to, is_paired=False), 2)
    assert found == sample_interval(Sample(of[::-1], sorted(to), is_paired=False), 2)
    assert found.estimate == pytest.approx(stats.scoreatpercentile(of, 50) / stats.scoreatpercentile(to, 50))
    assert found.low <= found.estimate <= found.high


def test_the_labs_error_is_added_in_quadrature():
    alone = sample_interval(around(100, 3), 0)
    both = sample_interval(Sample(around(100, 3).values, lab_errors=[Interval(100, 96, 110)]), 0)
    assert 100 - both.low == pytest.approx(math.hypot(100 - alone.low, 4))
    assert both.high - 100 == pytest.approx(math.hypot(alone.high - 100, 10))


def test_the_labs_errors_of_both_sides_reach_a_ratio_and_a_difference():
    errors = [Interval(20, 10, 20), Interval(10, 10, 20)]
    ratio = sample_interval(Sample([20] * 5, [10] * 5, lab_errors=errors), 1)
    assert ends(ratio) == pytest.approx((2 / 2 ** math.sqrt(2), 2))
    gap = sample_interval(Sample([20] * 5, subtracted=[10] * 5, signed=True, lab_errors=errors), 0)
    assert ends(gap) == pytest.approx((10 - math.hypot(10, 10), 10))


def test_errors_are_carried_through_a_function():
    rows = [{"x": Interval(10, 9, 12)}] * 16
    assert propagate(lambda runs: 2 * runs[0]["x"], rows[:1]) == Interval(20, 18, 24)
    # The cells may all err alike, and then a mean is no more certain than one of them.
    assert propagate(lambda runs: sum(run["x"] for run in runs) / 16, rows) == Interval(10, 9, 12)
    assert propagate(lambda runs: math.nan, rows) is None


def test_too_few_values_give_no_interval():
    assert ends(interval([])) == ends(interval([4.0])) == (-math.inf, math.inf)


def test_huge_values_do_not_overflow():
    assert interval([-1e200, 0.0, 1e200]).high > 1e200


@seeded
@given(repeats_of(numbers | positives, 2), st.booleans())
def test_the_interval_of_a_few_repeats_covers_them_all(values, signed):
    found = interval(values, signed)
    assert found.low <= min(values) <= found.estimate <= max(values) <= found.high


@seeded
@given(repeats_of(positives))
def test_a_stricter_level_never_narrows_the_interval(values):
    usual, strict = interval(values), interval(values, level=Level(0.001))
    assert strict.low <= usual.low and usual.high <= strict.high


@seeded
@given(repeats_of(positives))
def test_the_unit_does_not_matter(values):
    in_thousands = interval([value / 1000 for value in values])
    assert [1000 * end for end in ends(in_thousands)] == pytest.approx(ends(interval(values)))


@seeded
@given(repeats_of(st.tuples(positives, positives)))
def test_a_ratio_turned_over_has_the_reciprocal_interval(pairs):
    of, to = zip(*pairs, strict=True)
    forward, back = sample_interval(Sample(of, to), 2), sample_interval(Sample(to, of), 0.5)
    assert ends(forward) == pytest.approx((1 / back.high, 1 / back.low))


@seeded
@given(repeats_of(st.tuples(counts, counts)), st.sampled_from([0.5, 1.0, 3.0]), st.sampled_from("<>"))
def test_a_ratio_with_a_zero_is_judged_as_a_margin(pairs, threshold, operator):
    of, to = zip(*pairs, (7.0, 0.0), strict=True)
    margin = Sample([a - threshold * b for a, b in zip(of, to, strict=True)], signed=True)
    as_ratio = decide([Sample(of, to)], expect(operator, threshold), 1.0).finding
    as_margin = decide([margin], expect(operator, 0), 1.0).finding
    # A repeat of 0 ÷ 0 lies on neither side.
    assert as_ratio == as_margin or (as_ratio == "open" and 0 in of)


def test_the_interval_stays_within_what_the_measure_can_be():
    assert sample_interval(Sample([0, 0, 1, 0, 2]), 5).low == 0
    assert sample_interval(Sample([0, 0, 1, 0, 2], [9, 9, 9, 9, 9]), 0).low == 0
    assert sample_interval(Sample([0, 0, 1, 0, 2], signed=True), 5).low < 0
    assert sample_interval(Sample([1, 1, 0.8], signed=True, limit=1), 0).high == 1


def test_rounding_error_does_not_cross_the_threshold():
    thrice = [Sample([0.3] * 5, [0.1] * 5)]
    assert decide(thrice, expect(">=", 3), 1.0).finding == "meets"
    assert decide(thrice, expect("<", 3), 1.0).finding == "contradicts"


@pytest.mark.parametrize("odd", [math.nan, math.inf])
@pytest.mark.parametrize("operator", ["<=", ">="])
def test_a_value_that_is_not_finite_decides_nothing(odd, operator):
    decision = decide([Sample([odd, 1.0, 1.0, 1.0])], expect(operator, 5), 1.0)
    assert (decision.finding, decision.cells[0].obstacle) == ("open", "a repeat gave no finite number")


@pytest.mark.parametrize(
    ("share", "count", "needed"), [(1.0, 28, 28), (0.9, 28, 26), (0.9, 10, 9), (0.07, 100, 7), (0.01, 3, 1)]
)
def test_a_share_is_rounded_up(share, count, needed):
    assert required(share, count) == needed


@seeded
@given(cells, shares, st.sampled_from([">", ">=", "<", "<="]))
def test_a_claim_decided_by_a_few_repeats_holds_or_fails_in_every_pass(values, share, operator):
    (bound,) = bounds = expect(operator, 0)
    finding = decide([Sample(cell, signed=True) for cell in values], bounds, share).finding

    def holds(run):
        if share == "median":
            return bound.met_by(float(stats.scoreatpercentile(run, 50)))
        return sum(map(bound.met_by, run)) >= required(share, len(run))

    outcomes = {holds([pick(cell) for cell in values]) for pick in (min, max)}
    assert finding == "open" or outcomes == {finding == "meets"}


@seeded
@given(cells, shares)
def test_mirrored_data_gets_the_same_finding(values, share):
    upright = [Sample(cell, signed=True) for cell in values]
    mirrored = [Sample([-value for value in cell], signed=True) for cell in values]
    assert decide(upright, expect(">", 0), share).finding == decide(mirrored, expect("<", 0), share).finding


@seeded
@given(cells, shares)
def test_the_order_of_cells_and_repeats_does_not_matter(values, share):
    forward, back = [Sample(cell) for cell in values], [Sample(cell[::-1]) for cell in values[::-1]]
    assert decide(forward, expect(">", 1), share).finding == decide(back, expect(">", 1), share).finding


@seeded
@given(cells, shares)
def test_cells_with_an_obstacle_decide_nothing(values, share):
    samples = [Sample(cell, obstacle="flagged") for cell in values]
    assert decide(samples, expect(">", 0), share).finding == "open"


def test_refutation_allows_for_the_number_of_cells_and_tests():
    marginal, at_least = around(98.5), expect(">=", 100)
    assert decide([marginal], at_least, 1.0).finding == "contradicts"
    assert decide([marginal] + [around(150)] * 27, at_least, 1.0).finding == "open"
    assert decide([marginal], at_least, 1.0, tests=20).finding == "open"
    assert decide([around(90)] + [around(150)] * 27, at_least, 1.0).finding == "contradicts"


def test_the_median_takes_the_medians_of_the_ends():
    samples = [around(10, 0.1), around(20, 15), around(30, 0.1)]
    low, middle, high = (interval(sample.values) for sample in samples)
    assert middle.low < low.low and middle.high > high.high
    assert decide(samples, expect(">", 5), "median").interval == Interval(middle.estimate, low.low, high.high)


def test_a_refutation_by_one_of_many_cells_asks_for_repeats_until_chance_is_ruled_out():
    clear, at_least = [around(150)] * 27, expect(">=", 100)
    first = decide([around(70), *clear], at_least, 1.0)
    assert (first.finding, first.unconfirmed, first.repeats_to_confirm) == ("contradicts", [0], 11)
    assert 28 * 0.5**11 <= 0.025 < 28 * 0.5**10
    confirmed = decide([around(70, repeats=11), *clear], at_least, 1.0)
    assert (confirmed.finding, confirmed.unconfirmed) == ("contradicts", ())
    assert decide([Sample([70.0] * 10 + [130.0]), *clear], at_least, 1.0).finding == "open"


def test_a_refutation_by_many_cells_needs_no_confirming():
    decision = decide([around(70)] * 6 + [around(150)] * 22, expect(">=", 100), 1.0)
    assert (decision.finding, decision.unconfirmed) == ("contradicts", ())


@pytest.mark.parametrize(("centre", "finding"), [(96, "open"), (70, "contradicts")])
def test_an_unconfirmed_miss_must_be_larger_than_the_noise_of_the_open_cells(centre, finding):
    decision = decide([around(centre, 0.1)] + [around(100, 5)] * 22, expect(">=", 100), 1.0)
    assert (decision.finding, decision.unconfirmed) == (finding, [0])


@pytest.mark.parametrize(("passing", "unconfirmed"), [(26, 26), (27, 0), (28, 0)])
def test_support_with_no_cell_to_spare_asks_for_repeats(passing, unconfirmed):
    decision = decide([around(150)] * passing + [around(50)] * (28 - passing), expect(">=", 100), 0.9)
    assert (decision.finding, len(decision.unconfirmed)) == ("meets", unconfirmed)


@pytest.mark.parametrize(
    ("share", "absent", "finding"),
    [
        (1.0, 9, "contradicts"),
        (0.5, 2, "contradicts"),
        (0.5, 3, "open"),
        ("median", 2, "contradicts"),
        ("median", 3, "open"),
    ],
)
def test_cells_that_were_not_run_prevent_a_refutation_only_if_they_could_change_it(share, absent, finding):
    decision = decide([around(10)] * 3, expect(">=", 100), share, absent=absent)
    assert (decision.finding, decision.contradicts_in_part) == (finding, finding == "open")


@pytest.mark.parametrize(
    ("runs", "share", "finding"),
    [
        ([150] * 6, 1.0, "meets"),
        ([150] * 5, 1.0, "open"),
        ([150] * 19 + [50], 1.0, "open"),
        ([150] * 19 + [50], 0.9, "meets"),
        ([150] * 12 + [50] * 8, "median", "open"),
        ([50] * 20, 1.0, "open"),
        ([150] * 2 + [50] * 18, 0.1, "open"),
    ],
)
def test_single_runs_are_judged_across_cells_and_never_refute(runs, share, finding):
    decision = decide([Sample([run]) for run in runs], expect(">=", 100), share)
    assert decision.finding == finding
    assert decision.sign_test.meeting == runs.count(150)


def test_two_noisy_cells_do_not_hold_back_26_clear_ones():
    assert decide([around(120)] * 26 + [around(100, 50)] * 2, expect(">=", 100), 0.9).finding == "meets"


def scenario(claim, name):
    every = simulation.FALSE_CLAIMS + simulation.TRUE_CLAIMS + simulation.LATER + simulation.CLEAR_CLAIMS
    (found,) = (case for case in every if (case.claim, case.name) == (claim, name))
    return found


def test_the_scenarios_are_as_true_or_false_as_they_say():
    assert all(case.is_true for case in simulation.TRUE_CLAIMS)
    assert not any(case.is_true for case in simulation.FALSE_CLAIMS)


@pytest.mark.parametrize("noise", simulation.NOISES)
def test_the_noise_has_a_median_of_0_and_a_deviation_of_1(noise):
    source = random.Random(1)
    draws = [simulation.NOISES[noise](source) for _ in range(40_000)]
    assert sum(draw > 0 for draw in draws) / len(draws) == pytest.approx(0.5, abs=0.01)
    assert stats.tstd(draws) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("claim", "name", "trials"),
    [
        ("one cell", "barely false", 1000),
        ("one cell", "barely true", 1000),
        ("one cell, a range", "true, in the middle of 0.2 SD", 500),
        ("one cell, unpaired ratio", "barely false", 500),
        ("all of 28", "each barely true, unequal noise", 100),
        ("90% of 28", "3 barely false, 25 quiet and near", 100),
    ],
)
def test_two_humped_noise_gives_few_wrong_verdicts(claim, name, trials):
    _, wrong = simulation.rates(scenario(claim, name), "two humps", 5, trials)
    assert wrong <= 0.05


def test_it_is_the_confirming_repeats_that_keep_many_cells_right():
    chosen = scenario("median of 27", "14 barely false, 13 clearly true")
    assert simulation.rates(chosen, "two humps", 5, 60, confirms=False)[1] > 0.15
    assert simulation.rates(chosen, "two humps", 5, 60)[1] <= 0.05


@pytest.mark.parametrize("noise", ["normal", "heavy low"])
def test_more_repeats_decide_more(noise):
    chosen = scenario("one cell", "true by 2 SD")
    at_5, at_10, at_30 = (simulation.rates(chosen, noise, repeats, 400)[0] for repeats in (5, 10, 30))
    assert at_5 < at_10 < at_30
    assert at_30 >= 0.99


def test_the_script_prints_a_row_for_each_scenario(capsys, monkeypatch):
    monkeypatch.setattr(simulation, "NOISES", {"normal": simulation.NOISES["normal"]})
    simulation.main(["--trials", "1", "--repeats", "3"])
    lines = capsys.readouterr().out.splitlines()
    assert "| one cell | clearly true | 100.0 |" in lines
    assert sum(line.startswith("### ") for line in lines) == 4
