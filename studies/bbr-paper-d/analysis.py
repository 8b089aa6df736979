"""The two models that paper D tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

# Jain's index at 1, 2 and 64 BDP. Simulated by Sarpkaya et al., and quoted from their artifact.
_FLUID = {
    "bbr1-cubic": {1: 0.59, 2: 0.57, 64: 0.91},
    "bbr2-cubic": {1: 1.00, 2: 0.98, 64: 1.00},
    "bbr1-bbr1": {1: 0.98, 2: 0.96, 64: 0.70},
    "bbr2-bbr2": {1: 0.99, 2: 0.99, 64: 0.98},
}


def ware_share(cell: Mapping[str, Any]) -> float:
    """The share of the link that n BBR flows take, with a buffer of x BDP."""
    rtt_s, depth = cell["rtt_s"], cell["x"]
    packets_per_s = cell["rate_bps"] / (8 * 1500)
    queue = depth * packets_per_s * rtt_s
    rivals = max(0, 1 / 2 - 1 / (2 * depth) - 4 * cell["n"] / queue)
    # Every 10 s BBR all but stops, for the queue to drain, 200 ms and a round trip.
    probing = (queue / packets_per_s + 0.2 + rtt_s) / 10
    return float((1 - rivals) * (1 - probing))


def fluid_jain(cell: Mapping[str, Any]) -> float | None:
    return _FLUID.get(cell["pair"], {}).get(cell["buffer_bdp"])


def ware_error(runs: DataFrame) -> float:
    """The median, of several runs."""
    errors = runs.bbr_link_share_fraction - runs.apply(ware_share, axis=1)
    return float(errors.abs().median(skipna=False))


def v3_error_over_v1_error(runs: DataFrame) -> float:
    return ware_error(runs[runs.version == "bbr3"]) / ware_error(runs[runs.version == "bbr1"])


def fluid_error(runs: DataFrame) -> float:
    return float((runs.jain - runs.apply(fluid_jain, axis=1)).abs().iloc[0])
