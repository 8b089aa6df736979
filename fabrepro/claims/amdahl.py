"""Amdahl's law fitted to a strong-scaling curve: time = serial + parallel ÷ ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

# Two more than the law has unknowns, so that a bad fit can show.
LEAST_POINTS = 4


@dataclass(frozen=True)
class Fit:
    serial_s: float
    parallel_s: float

    @property
    def serial_fraction(self) -> float:
        return self.serial_s / (self.serial_s + self.parallel_s)

    def time_s(self, ranks: float) -> float:
        return self.serial_s + self.parallel_s / ranks


def fit(times_s: Mapping[int, float]) -> Fit | None:
    """By least squares of the relative errors, or the longest runs alone would decide it."""
    from scipy.optimize import nnls

    if len(times_s) < LEAST_POINTS:
        return None
    rows = [[1 / time_s, 1 / ranks / time_s] for ranks, time_s in times_s.items()]
    return Fit(*map(float, nnls(rows, [1.0] * len(rows))[0]))
