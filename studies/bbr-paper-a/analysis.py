"""Nash equilibria between BBR and CUBIC, and the authors' results for paper A."""

from __future__ import annotations

import csv
import itertools
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

FLOWS = 50


def first_cubic_lead(runs: DataFrame) -> float | None:
    """The least k at which a CUBIC flow gets more than a BBR flow, or 10 if it never does."""
    if len(runs.dropna(subset=["bbr_per_flow_bps", "cubic_per_flow_bps"])) < 9:
        return None
    return float(min(runs.k[runs.cubic_per_flow_bps > runs.bbr_per_flow_bps], default=10))


def gain_from_staying_with_bbr(runs: DataFrame) -> float:
    """A flow's goodput when all use BBR, over what it gets as the only CUBIC flow."""
    by_k = runs.set_index("k")
    # A CUBIC flow that was starved counts as 1 bit/s.
    return float(by_k.bbr_per_flow_bps[FLOWS] / max(by_k.cubic_per_flow_bps[FLOWS - 1], 1))


def equilibria(runs: DataFrame) -> list[int]:
    """Each number of BBR flows at which no flow gains by changing sides. Empty unless every mix was run."""
    by_k = runs.set_index("k")
    bbr, cubic = by_k.bbr_per_flow_bps.dropna(), by_k.cubic_per_flow_bps.dropna()
    if min(len(bbr), len(cubic)) < FLOWS:
        return []
    return [
        k
        for k in range(FLOWS + 1)
        if (k == 0 or bbr[k] >= cubic[k - 1]) and (k == FLOWS or cubic[k] >= bbr[k + 1])
    ]


def has_mixed_equilibrium(runs: DataFrame) -> float | None:
    found = equilibria(runs)
    return float(any(0 < k < FLOWS for k in found)) if found else None


def cubic_flows_at_equilibrium(runs: DataFrame) -> float | None:
    """The median, where there are several."""
    found = equilibria(runs)
    return FLOWS - statistics.median(found) if found else None


def rise_of_cubic_with_buffer(runs: DataFrame) -> float | None:
    from scipy.stats import spearmanr

    found = {depth: cubic_flows_at_equilibrium(own) for depth, own in runs.groupby("buffer_bdp")}
    known = {depth: flows for depth, flows in found.items() if flows is not None}
    if len(known) < 3:
        return None
    if len(set(known.values())) == 1:
        return 0.0
    return round(float(spearmanr(list(known), list(known.values())).statistic), 12)


def read_results(files: Mapping[str, Path]) -> Iterator[dict[str, float]]:
    """Each slice had one rate and RTT. Its two files have the groups' totals, by the number of BBR flows."""
    settings = itertools.product((50e6, 100e6, 500e6), (0.005, 0.02, 0.04, 0.08))
    for number, (rate, rtt) in enumerate(settings, 1):
        bbr, cubic = (_totals(files[f"slice_{number}_results/{cc}_results.csv"]) for cc in ("bbr", "cubic"))
        for depth, k in bbr:
            yield {
                "rate_bps": rate,
                "rtt_s": rtt,
                "buffer_bdp": depth,
                "buffer_bytes": round(depth * rate * rtt / 8),
                "k": k,
                "bbr_goodput_bps": bbr[depth, k],
                "cubic_goodput_bps": cubic[depth, k],
            }


def _totals(file: Path) -> dict[tuple[float, int], float]:
    rows = csv.DictReader(file.read_text().splitlines())
    return {(float(row["N_bdp"]), int(row["flow"])): float(row["bits_per_second"]) for row in rows}
