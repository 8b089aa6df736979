"""Intervals and decisions: their properties, and their error rates on synthetic data."""

import importlib.util
import math
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fabrepro.claims.decide import decide, required
from fabrepro.claims.intervals import Interval, Sample, interval, sample_interval
from fabrepro.study.claim import Bound
from fabrepro.study.units import Quantity

_spec = importlib.util.spec_from_file_location(
    "simulate_verdicts", Path(__file__).parents[2] / "scripts" / "simulate_verdicts.py"
)
simulation = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(simulation)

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

    assert ends(interval(values, signed=True, alpha=alpha)) == pytest.approx(t_interval(values))
    on_logs = interval(values, alpha=alpha)
    logs = [math.log(value) for value in values]
    assert ends(on_logs) == pytest.approx([math.exp(end) for end in t_interval(logs)])
    assert on_logs.estimate == pytest.approx(stats.gmean(values))


def test_a_stray_repeat_widens_the_interval():
    assert interval([100.0] * 19 + [60.0]).low == 60


def test_too_few_values_give_no_interval():
    assert ends(interval([])) == ends(interval([4.0])) == (-math.inf, math.inf)


def test_huge_values_do_not_overflow():
    assert interval([-1e200, 0.0, 1e200]).high > 1e200


@seeded
@given(repeats_of(numbers | positives, 2), st.booleans())
def test_the_interval_covers_every_repeat(values, signed):
    found = interval(values, signed)
    assert found.low <= min(values) <= found.estimate <= max(values) <= found.high


@seeded
@given(repeats_of(positives))
def test_a_stricter_level_never_narrows_the_interval(values):
    usual, strict = interval(values), interval(values, alpha=0.001)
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
    # With no divisor at all, a repeat of 0 ÷ 0 lies on neither side.
    assert as_ratio == as_margin or (as_ratio == "open" and not any(to))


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
def test_a_decided_claim_holds_or_fails_in_every_pass(values, share, operator):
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


@pytest.mark.parametrize(
    ("tight", "finding"),
    [
        ([around(96, 0.1)], "open"),
        ([around(96, 0.1)] * 6, "contradicts"),
        ([around(96, 0.1, repeats=12)], "contradicts"),
        ([around(70, 0.1)], "contradicts"),
    ],
    ids=["one", "too many", "too many repeats", "too far"],
)
def test_among_cells_on_the_line_only_what_luck_cannot_explain_refutes(tight, finding):
    decision = decide(tight + [around(100, 5)] * 22, expect(">=", 100), 1.0)
    assert decision.finding == finding


def test_one_lucky_cell_does_not_complete_a_share():
    decision = decide([around(103, 0.1)] + [around(100, 5)] * 2 + [around(150)] * 25, expect(">=", 100), 0.9)
    assert decision.finding == "open"
    assert [cell.doubted for cell in decision.cells] == [True] + [False] * 27
    assert decision.cells[0].interval.low < 100


def test_two_noisy_cells_do_not_hold_back_26_clear_ones():
    assert decide([around(120)] * 26 + [around(100, 50)] * 2, expect(">=", 100), 0.9).finding == "meets"


def scenario(scenarios, claim, name):
    (found,) = (each for each in scenarios if (each.claim, each.name) == (claim, name))
    return found


def test_the_scenarios_are_as_true_or_false_as_they_say():
    assert all(each.is_true for each in simulation.TRUE_CLAIMS + simulation.CLEARLY_TRUE)
    assert not any(each.is_true for each in simulation.FALSE_CLAIMS + simulation.CLEARLY_FALSE)


@pytest.mark.parametrize("noise", simulation.NOISES)
def test_the_noise_has_a_median_of_0_and_a_deviation_of_1(noise):
    source = simulation.random.Random(1)
    draws = [simulation.NOISES[noise](source) for _ in range(40_000)]
    assert sum(draw > 0 for draw in draws) / len(draws) == pytest.approx(0.5, abs=0.01)
    assert stats.tstd(draws) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("noise", simulation.NOISES)
def test_error_rates_over_one_cell(noise):
    def rate(scenarios, name, finding):
        return simulation.rate(scenario(scenarios, "one cell", name), noise, 5, finding, 1500)

    assert rate(simulation.FALSE_CLAIMS, "barely false", "meets") <= 0.05
    assert rate(simulation.TRUE_CLAIMS, "barely true", "contradicts") <= 0.05
    assert rate(simulation.CLEARLY_TRUE, "clearly true", "meets") >= 0.95


@pytest.mark.parametrize("noise", ["normal", "skew high", "skew low", "two humps"])
@pytest.mark.parametrize(
    ("claim", "name", "is_true"),
    [
        ("all of 28", "each barely true", True),
        ("all of 28", "1 barely false, 27 clearly true", False),
        ("90% of 28", "3 barely false, 25 clearly true", False),
        ("median of 28", "15 barely false, 13 clearly true", False),
    ],
)
def test_error_rates_over_28_cells(claim, name, is_true, noise):
    chosen = scenario(simulation.TRUE_CLAIMS if is_true else simulation.FALSE_CLAIMS, claim, name)
    assert simulation.rate(chosen, noise, 5, "contradicts" if is_true else "meets", 300) <= 0.05


@pytest.mark.parametrize("noise", ["normal", "skew high", "two humps"])
def test_clear_effects_over_28_cells_are_supported(noise):
    chosen = scenario(simulation.CLEARLY_TRUE, "all of 28", "each clearly true")
    assert simulation.rate(chosen, noise, 5, "meets", 100) >= 0.95


def test_a_long_tail_towards_the_line_costs_support_but_never_refutes():
    chosen = scenario(simulation.CLEARLY_TRUE, "all of 28", "each clearly true")
    assert simulation.rate(chosen, "skew low", 5, "meets", 100) < 0.95
    assert simulation.rate(chosen, "skew low", 5, "contradicts", 100) == 0


def test_the_script_prints_the_same_tables_each_time(capsys):
    outputs = []
    for _ in range(2):
        simulation.main(["--trials", "1", "--repeats", "3"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert outputs[0].count("| claim | truth |") == len(simulation.QUESTIONS)
