"""Measure how often verdicts are wrong, on synthetic data whose truth is known.

    python scripts/simulate_verdicts.py [--trials N] [--seed N] [--repeats N ...] [--no-confirming]

A cell's truth is the median of the distribution that its runs come from. A claim is true when those medians
meet it. Every trial goes through `fabrepro.claims.decide.decide`, and adds the confirming repeats that
`fabrepro reproduce` would make.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from fabrepro.claims.decide import Finding, Share, decide, required
from fabrepro.claims.intervals import Sample
from fabrepro.core.console import print_result
from fabrepro.study.claim import Bound
from fabrepro.study.units import Quantity

THRESHOLD = 100.0
DEVIATION = 5.0

# These are distances from the threshold, in standard deviations of one run.
BARELY = 1e-6
NEAR = 0.5
CLEAR = 5.0
# This is the noise of a cell that is near the threshold and yet clearly on one side of it.
QUIET = 0.02

MAX_WRONG = 0.05
# A rate of wrong verdicts that reaches this is measured again, in fresh trials and twenty times as many.
WORTH_MORE_TRIALS = 0.03

# With two runs in five stalled, the median of all runs is this quantile of the others.
_SIXTH_QUANTILE = statistics.NormalDist().inv_cdf(1 / 6)

Noise = Callable[[random.Random], float]


def _exponential(source: random.Random) -> float:
    return source.expovariate(1) - math.log(2)


def _lognormal(source: random.Random) -> float:
    return (source.lognormvariate(0, 1) - 1) / math.sqrt(math.e * (math.e - 1))


def _two_humps(source: random.Random) -> float:
    return (source.choice((-1, 1)) + source.gauss(0, 0.1)) / math.hypot(1, 0.1)


def _hump_and_stalls(source: random.Random) -> float:
    """Return noise in which two runs in five stall, far below the rest."""
    stall = -2.0 if source.random() < 0.4 else 0.0
    return stall + 0.1 * (source.gauss(0, 1) - _SIXTH_QUANTILE)


# Each has a median of 0 and a standard deviation of 1. The claim is "at least", so a low tail points at
# failure.
NOISES: dict[str, Noise] = {
    "normal": lambda source: source.gauss(0, 1),
    "skew high": _exponential,
    "skew low": lambda source: -_exponential(source),
    "heavy high": _lognormal,
    "heavy low": lambda source: -_lognormal(source),
    "two humps": _two_humps,
    "stalls": _hump_and_stalls,
}


@dataclass(frozen=True)
class Scenario:
    name: str
    share: Share
    # This has each cell's true distance from the threshold.
    effects: Sequence[float]
    # These are the first cells' standard deviations, where they are not 1.
    spreads: Sequence[float] = ()
    # A ratio or a difference sets each cell against another, which has the same kind of noise.
    measure: Literal["value", "paired ratio", "unpaired ratio", "unpaired difference"] = "value"
    other_spread: float = 1.0
    # An unpaired other cell has this many runs, and by default as many as the first.
    other_repeats: int = 0
    # The claim is a range, whose upper end lies this far above the threshold.
    upper: float = math.inf
    # The claim has so many tests like this one, each with its own cells.
    tests: int = 1
    # All the cells of a pass share their noise.
    drifts: bool = False

    @property
    def is_true(self) -> bool:
        """Return whether the cells' true values meet the claim."""
        if self.share == "median":
            return 0 <= statistics.median(self.effects) <= self.upper
        meeting = sum(0 <= effect <= self.upper for effect in self.effects)
        return meeting >= required(self.share, len(self.effects))

    @property
    def bounds(self) -> list[Bound]:
        """Return the claim's lower bound, and its upper bound if it is a range."""
        ends = [(">=", THRESHOLD), ("<=", THRESHOLD + DEVIATION * self.upper)]
        return [Bound(operator, Quantity(end, "number")) for operator, end in ends if math.isfinite(end)]

    @property
    def claim(self) -> str:
        """Describe the shape of the claim for the table, as in "90% of 28"."""
        if self.share == "median":
            share = "median"
        elif self.share == 1:
            share = "all"
        else:
            share = f"{self.share:.0%}"
        parts = ["one cell" if len(self.effects) == 1 else f"{share} of {len(self.effects)}"]
        if self.measure != "value":
            parts.append(self.measure)
        if math.isfinite(self.upper):
            parts.append("a range")
        if self.tests > 1:
            parts.append(f"{self.tests} tests")
        return ", ".join(parts)


# A mixture leaves as many cells as possible at the threshold while one false positive can tip the claim.
# An even count needs two for the median, so 27 cells are simulated as well.
FALSE_CLAIMS = [
    Scenario("barely false", 1.0, [-BARELY]),
    Scenario("false by 0.5 SD", 1.0, [-NEAR]),
    Scenario("each barely false", 1.0, [-BARELY] * 28),
    Scenario("1 barely false, 27 clearly true", 1.0, [-BARELY] + [CLEAR] * 27),
    Scenario("1 false by 0.5 SD, 27 clearly true", 1.0, [-NEAR] + [CLEAR] * 27),
    Scenario("each barely false", 0.9, [-BARELY] * 28),
    Scenario("3 barely false, 25 clearly true", 0.9, [-BARELY] * 3 + [CLEAR] * 25),
    Scenario("3 barely false, 25 quiet and near", 0.9, [NEAR] * 25 + [-BARELY] * 3, [QUIET] * 25),
    Scenario("each barely false", "median", [-BARELY] * 28),
    Scenario("15 barely false, 13 clearly true", "median", [-BARELY] * 15 + [CLEAR] * 13),
    Scenario("14 barely false, 13 clearly true", "median", [-BARELY] * 14 + [CLEAR] * 13),
    Scenario("14 barely false, 13 quiet and near", "median", [NEAR] * 13 + [-BARELY] * 14, [QUIET] * 13),
]
TRUE_CLAIMS = [
    Scenario("barely true", 1.0, [BARELY]),
    Scenario("true by 0.5 SD", 1.0, [NEAR]),
    Scenario("each barely true", 1.0, [BARELY] * 28),
    Scenario("each barely true, unequal noise", 1.0, [BARELY] * 28, [0.3 * 1.09**n for n in range(28)]),
    Scenario("each true by 0.5 SD", 1.0, [NEAR] * 28),
    Scenario("3 barely true, 25 clearly true", 1.0, [BARELY] * 3 + [CLEAR] * 25),
    Scenario("each barely true", 0.9, [BARELY] * 28),
    Scenario("26 barely true, 2 clearly false", 0.9, [BARELY] * 26 + [-CLEAR] * 2),
    Scenario("26 barely true, 2 quiet and near", 0.9, [-NEAR] * 2 + [BARELY] * 26, [QUIET] * 2),
    Scenario("each barely true", "median", [BARELY] * 28),
    Scenario("15 barely true, 13 clearly false", "median", [BARELY] * 15 + [-CLEAR] * 13),
    Scenario("14 barely true, 13 clearly false", "median", [BARELY] * 14 + [-CLEAR] * 13),
    Scenario("14 barely true, 13 quiet and near", "median", [-NEAR] * 13 + [BARELY] * 14, [QUIET] * 13),
]
# These were written after the rules, to try other measures and shapes of claim.
LATER = [
    Scenario("each barely true", 1.0, [BARELY] * 2),
    Scenario("each barely true", 1.0, [BARELY] * 5),
    Scenario("each barely true", 1.0, [BARELY] * 100),
    Scenario("each barely true, noise shared by a pass", 1.0, [BARELY] * 10, drifts=True),
    Scenario("each barely false", 0.5, [-BARELY] * 2),
    Scenario("each barely false", 0.1, [-BARELY] * 20),
    Scenario("each barely false, noise shared by a pass", 0.5, [-BARELY] * 10, drifts=True),
    Scenario("3 barely false, 5 clearly true", 0.75, [-BARELY] * 3 + [CLEAR] * 5),
    Scenario("2 barely false, 1 clearly true", "median", [-BARELY] * 2 + [CLEAR]),
    Scenario("2 barely false, 2 quiet and barely true", "median", [BARELY / 2] * 2 + [-BARELY] * 2, [0, 0]),
    Scenario("each barely true", 1.0, [BARELY], tests=6),
    Scenario("each barely true", 1.0, [BARELY] * 4, tests=3),
    Scenario("true, in the middle of 0.2 SD", 1.0, [0.1], upper=0.2),
    Scenario("each true, in the middle of 0.2 SD", 1.0, [0.1] * 6, upper=0.2),
    Scenario("barely true", 1.0, [BARELY], measure="paired ratio"),
    Scenario("barely false", 1.0, [-BARELY], measure="paired ratio"),
    Scenario("barely true", 1.0, [BARELY], measure="unpaired ratio"),
    Scenario("barely false", 1.0, [-BARELY], measure="unpaired ratio"),
    Scenario("barely false, a quiet divisor", 1.0, [-BARELY], measure="unpaired ratio", other_spread=QUIET),
    Scenario("barely true, 5 runs of the divisor", 1.0, [BARELY], measure="unpaired ratio", other_repeats=5),
    Scenario("barely false, unequal noise", 1.0, [-BARELY], measure="unpaired difference", other_spread=0.3),
    Scenario("each barely true", 1.0, [BARELY] * 8, measure="unpaired ratio"),
]
CLEAR_CLAIMS = [
    Scenario("true by 2 SD", 1.0, [2.0]),
    Scenario("clearly true", 1.0, [CLEAR]),
    Scenario("each clearly true", 1.0, [CLEAR] * 28),
    Scenario("each clearly true", 0.9, [CLEAR] * 28),
    Scenario("26 clearly true, 2 barely false", 0.9, [CLEAR] * 26 + [-BARELY] * 2),
    Scenario("each clearly true", "median", [CLEAR] * 28),
    Scenario("clearly true", 1.0, [CLEAR], measure="unpaired ratio"),
    Scenario("clearly false", 1.0, [-CLEAR]),
    Scenario("1 clearly false, 27 clearly true", 1.0, [-CLEAR] + [CLEAR] * 27),
    Scenario("1 clearly false, 27 barely true", 1.0, [-CLEAR] + [BARELY] * 27),
]


@dataclass
class Trial:
    """One synthetic experiment for one test of a claim."""

    scenario: Scenario
    noise: Noise
    source: random.Random

    def __post_init__(self) -> None:
        self.cells = list(zip_longest(self.scenario.effects, self.scenario.spreads, fillvalue=1.0))
        self.runs: list[list[float]] = [[] for _ in self.cells]
        self.others: list[list[float]] = [[] for _ in self.cells]
        self.passes: list[float] = []

    def finding(self, repeats: int, confirms: bool) -> Finding:
        """Run every cell so often, add any confirming repeats, and return the finding."""
        scenario = self.scenario
        for index in range(len(self.cells)):
            self._run(index, repeats, scenario.other_repeats or repeats)
        while True:
            samples = [self._sample(index) for index in range(len(self.cells))]
            decision = decide(samples, scenario.bounds, scenario.share, scenario.tests)
            if not (confirms and decision.unconfirmed):
                return decision.finding
            for index in decision.unconfirmed:
                self._run(index, decision.repeats_to_confirm, decision.repeats_to_confirm)

    def _run(self, index: int, repeats: int, other_repeats: int) -> None:
        effect, spread = self.cells[index]
        runs, others = self.runs[index], self.others[index]
        while len(runs) < repeats:
            runs.append(THRESHOLD + DEVIATION * (effect + spread * self._draw(len(runs))))
        while self.scenario.measure != "value" and len(others) < other_repeats:
            others.append(THRESHOLD + DEVIATION * self.scenario.other_spread * self._draw(len(others)))

    def _draw(self, repeat: int) -> float:
        if not self.scenario.drifts:
            return self.noise(self.source)
        while len(self.passes) <= repeat:
            self.passes.append(self.noise(self.source))
        return self.passes[repeat]

    def _sample(self, index: int) -> Sample:
        """Return a cell's runs. The other side is scaled or shifted, so that the threshold stays the same."""
        runs, others, measure = self.runs[index], self.others[index], self.scenario.measure
        if measure == "value":
            return Sample(runs)
        if measure == "unpaired difference":
            shifted = [value - THRESHOLD for value in others]
            return Sample(runs, subtracted=shifted, is_paired=False, signed=True)
        return Sample(runs, [value / THRESHOLD for value in others], is_paired=measure == "paired ratio")


def rates(
    scenario: Scenario, noise: str, repeats: int, trials: int, seed: int = 1, confirms: bool = True
) -> tuple[float, float]:
    """Return the shares of trials that end in the right and in the wrong verdict."""
    source = random.Random(f"{seed} {scenario.claim} {scenario.name} {noise} {repeats}")
    supported = refuted = 0
    for _ in range(trials):
        tests = [Trial(scenario, NOISES[noise], source) for _ in range(scenario.tests)]
        findings = {test.finding(repeats, confirms) for test in tests}
        supported += findings == {"meets"}
        refuted += "contradicts" in findings
    right, wrong = (supported, refuted) if scenario.is_true else (refuted, supported)
    return right / trials, wrong / trials


def worst(scenario: Scenario, repeats: int, options: argparse.Namespace, is_clear: bool) -> str:
    """Return the rate under the worst noise: of right verdicts on a clear claim, or else of wrong ones."""
    # One cell is cheap, and its rates lie closest to the targets.
    trials = options.trials * (10 if len(scenario.effects) * scenario.tests == 1 else 1)
    by_noise = {}
    for noise in NOISES:
        right, wrong = rates(scenario, noise, repeats, trials, options.seed, options.confirming)
        if not is_clear and trials == options.trials and wrong >= WORTH_MORE_TRIALS:
            right, wrong = rates(scenario, noise, repeats, 20 * trials, -options.seed, options.confirming)
        by_noise[noise] = right if is_clear else wrong
    rate = min(by_noise.values()) if is_clear else max(by_noise.values())
    return f"**{100 * rate:.1f}**" if not is_clear and rate > MAX_WRONG else f"{100 * rate:.1f}"


def tables(options: argparse.Namespace) -> Iterator[str]:
    """Yield the lines of a Markdown table for each list of scenarios."""
    for title, scenarios in (
        ("Right verdicts on clear claims", CLEAR_CLAIMS),
        ("Wrong verdicts, scenarios written after the rules", LATER),
        ("False claims that are supported", FALSE_CLAIMS),
        ("True claims that are not supported", TRUE_CLAIMS),
    ):
        yield f"### {title} (%)\n"
        yield f"| claim | truth | {' | '.join(f'{count} repeats' for count in options.repeats)} |"
        yield "|---|---|" + "--:|" * len(options.repeats)
        for scenario in scenarios:
            shown = [worst(scenario, count, options, scenarios is CLEAR_CLAIMS) for count in options.repeats]
            yield f"| {scenario.claim} | {scenario.name} | {' | '.join(shown)} |"
        yield ""


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the error rates for the options on the command line."""
    parser = argparse.ArgumentParser(description="Print the error rates of verdicts on synthetic data.")
    parser.add_argument("--trials", type=_positive, default=100, help="per rate; ten times that for one cell")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=_positive, nargs="+", default=[5, 10, 30, 100])
    parser.add_argument(
        "--no-confirming", dest="confirming", action="store_false", help="add no repeats, as in an import"
    )
    for line in tables(parser.parse_args(arguments)):
        print_result(line)


if __name__ == "__main__":
    main()
