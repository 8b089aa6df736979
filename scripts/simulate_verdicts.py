"""Measure how often verdicts are wrong, on synthetic data whose truth is known.

    python scripts/simulate_verdicts.py [--trials N] [--seed N] [--repeats N ...]

A cell's truth is the median of the distribution that its runs come from. A claim is true when those medians
meet it. Every trial goes through `fabrepro.claims.decide.decide`.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fabrepro.claims.decide import Finding, Share, decide, required
from fabrepro.claims.intervals import Sample
from fabrepro.study.claim import Bound
from fabrepro.study.units import Quantity

THRESHOLD = 100.0
DEVIATION = 5.0
AT_LEAST = (Bound(">=", Quantity(THRESHOLD, "number")),)

# Distances from the threshold, in standard deviations of one run.
BARELY = 1e-6
NEAR = 0.5
CLEAR = 5.0
# The noise of a cell that is near the threshold and yet clearly on one side of it.
QUIET = 0.02

MOST_WRONG = 0.05
LEAST_POWER = 0.95

Noise = Callable[[random.Random], float]


def _exponential(source: random.Random) -> float:
    return source.expovariate(1) - math.log(2)


def _lognormal(source: random.Random) -> float:
    return (source.lognormvariate(0, 1) - 1) / math.sqrt(math.e * (math.e - 1))


def _two_humps(source: random.Random) -> float:
    return (source.choice((-1, 1)) + source.gauss(0, 0.1)) / math.hypot(1, 0.1)


# Each has a median of 0 and a standard deviation of 1. The claim is "at least", so a low tail points at
# failure.
NOISES: dict[str, Noise] = {
    "normal": lambda source: source.gauss(0, 1),
    "skew high": _exponential,
    "skew low": lambda source: -_exponential(source),
    "heavy high": _lognormal,
    "heavy low": lambda source: -_lognormal(source),
    "two humps": _two_humps,
}


@dataclass(frozen=True)
class Scenario:
    name: str
    share: Share
    # Each cell's true distance from the threshold.
    effects: Sequence[float]
    # The first cells' standard deviations, where they are not 1.
    spreads: Sequence[float] = ()

    @property
    def is_true(self) -> bool:
        if self.share == "median":
            return statistics.median(self.effects) >= 0
        return sum(effect >= 0 for effect in self.effects) >= required(self.share, len(self.effects))

    @property
    def claim(self) -> str:
        if len(self.effects) == 1:
            return "one cell"
        share = "median" if self.share == "median" else "all" if self.share == 1 else f"{self.share:.0%}"
        return f"{share} of {len(self.effects)}"


# A mixture leaves as many cells as possible at the threshold while one lucky cell can still tip the claim.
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
CLEARLY_TRUE = [
    Scenario("clearly true", 1.0, [CLEAR]),
    Scenario("each clearly true", 1.0, [CLEAR] * 28),
    Scenario("each clearly true", 0.9, [CLEAR] * 28),
    Scenario("26 clearly true, 2 barely false", 0.9, [CLEAR] * 26 + [-BARELY] * 2),
    Scenario("each clearly true", "median", [CLEAR] * 28),
]
CLEARLY_FALSE = [
    Scenario("clearly false", 1.0, [-CLEAR]),
    Scenario("1 clearly false, 27 clearly true", 1.0, [-CLEAR] + [CLEAR] * 27),
    Scenario("1 clearly false, 27 barely true", 1.0, [-CLEAR] + [BARELY] * 27),
]


@dataclass(frozen=True)
class Question:
    title: str
    scenarios: Sequence[Scenario]
    finding: Finding
    on_target: Callable[[float], bool]


QUESTIONS = [
    Question("False claims that are supported", FALSE_CLAIMS, "meets", lambda rate: rate <= MOST_WRONG),
    Question(
        "True claims that are not supported", TRUE_CLAIMS, "contradicts", lambda rate: rate <= MOST_WRONG
    ),
    Question(
        "Clearly true claims that are supported", CLEARLY_TRUE, "meets", lambda rate: rate >= LEAST_POWER
    ),
    Question("Clearly false claims that are not supported", CLEARLY_FALSE, "contradicts", lambda rate: True),
]


def rate(scenario: Scenario, noise: str, repeats: int, finding: Finding, trials: int, seed: int = 1) -> float:
    """The share of trials that end in `finding`. Each scenario has its own random stream."""
    source = random.Random(f"{seed} {scenario.claim} {scenario.name} {noise} {repeats}")
    draw = NOISES[noise]
    cells = list(zip_longest(scenario.effects, scenario.spreads, fillvalue=1.0))
    found = 0
    for _ in range(trials):
        samples = [
            Sample([THRESHOLD + DEVIATION * (effect + spread * draw(source)) for _ in range(repeats)])
            for effect, spread in cells
        ]
        found += decide(samples, AT_LEAST, scenario.share).finding == finding
    return found / trials


def table(question: Question, repeats: int, trials: int, seed: int) -> Iterator[str]:
    yield f"### {question.title}, {repeats} repeats (%)\n"
    yield f"| claim | truth | {' | '.join(NOISES)} |"
    yield "|---|---|" + "--:|" * len(NOISES)
    for scenario in question.scenarios:
        # One cell is cheap, and its rates lie closest to the targets.
        count = trials * 10 if len(scenario.effects) == 1 else trials
        rates = [rate(scenario, noise, repeats, question.finding, count, seed) for noise in NOISES]
        shown = [f"{100 * r:.1f}" if question.on_target(r) else f"**{100 * r:.1f}**" for r in rates]
        yield f"| {scenario.claim} | {scenario.name} | {' | '.join(shown)} |"
    yield ""


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the error rates of verdicts on synthetic data.")
    parser.add_argument(
        "--trials", type=_positive, default=1000, help="per rate; ten times that for one cell"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=_positive, nargs="+", default=[5, 3])
    options = parser.parse_args(arguments)
    for repeats in options.repeats:
        for question in QUESTIONS:
            for line in table(question, repeats, options.trials, options.seed):
                print(line, flush=True)


if __name__ == "__main__":
    main()
