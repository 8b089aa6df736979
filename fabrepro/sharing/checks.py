"""What a verification has found."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice


@dataclass
class Checks:
    passed: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    # These were asked for and could not be checked, so the verification fails.
    unchecked: list[str] = field(default_factory=list)
    # These cannot be made again with this code or these libraries, which is no fault of the record.
    not_comparable: list[str] = field(default_factory=list)
    # These say what the rules have changed since the record was judged.
    changed: list[str] = field(default_factory=list)
    # Under changed rules, each row has a claim, its stored verdict and today's.
    verdicts: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lacks_consent: bool = False

    def add(self, found: list[str], otherwise: str) -> None:
        if found:
            self.differences += found
        else:
            self.passed.append(otherwise)


def first(found: Iterable[str], most: int = 5) -> Iterator[str]:
    """Yield the first few findings, and then the number of the others."""
    rest = iter(found)
    yield from islice(rest, most)
    if more := sum(1 for _ in rest):
        yield f"and {more:,} more"


def in_file(name: str, found: Iterable[str]) -> list[str]:
    return [f"{name}: {each}" for each in first(found)]
