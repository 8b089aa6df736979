"""How the lab imitates hosts, which take their packets in batches and now and then stall.

Evenly spaced ACKs flatter a sender that does not pace. So ACKs wait for a netem slot, and the gaps between
slots are drawn from a table. docs/published.md says how the figures were chosen.
"""

from __future__ import annotations

from dataclasses import replace
from random import Random

from fabrepro.testbed.topology import Netem, Port, Topology

# Ordinary gaps are spread evenly up to this long.
USUAL_GAP_S = 420e-6
# Hosts differ, so each run draws its own value, up to so many times less or more.
_SPREAD = 1.5
# Stalls have a Pareto tail of this index. So many a second last over a millisecond.
_STALLS_PER_S = 1.5
_TAIL_INDEX = 1.5
_LONGEST_STALL_S = 0.008
# netem takes about this many entries at most. An entry counts 1/8192 of the jitter, in 16 signed bits.
_ENTRIES = 16_000
_UNITS_PER_JITTER = 8192
_JITTERS_PER_STALL = 3


def with_ack_bursts(topology: Topology, seed: int) -> Topology:
    """Return the topology with this run's gaps on the ports that face a sender. Real hosts get none."""
    rtts = {} if topology.is_real else {path.sender: path.rtt_s or 0 for path in topology.paths}
    usual_s = USUAL_GAP_S * _SPREAD ** Random(f"ACK bursts {seed}").uniform(-1, 1)

    def batched(port: Port, far: Port) -> Port:
        if not port.netem or far.node not in rtts:
            return port
        slot_s, stall_s = min(usual_s, rtts[far.node] / 10), min(_LONGEST_STALL_S, rtts[far.node] / 5)
        return replace(port, netem=replace(port.netem, slot_s=round(slot_s, 6), stall_s=round(stall_s, 6)))

    links = tuple(tuple(map(batched, link, reversed(link))) for link in topology.links)
    return replace(topology, links=links)


def tc_words(netem: Netem) -> str:
    """Return the options that start a netem's slots. tc reads the table from its library folder."""
    return f"slot distribution {_name(netem)} 0us {jitter_s(netem) * 1e6:.0f}us"


def jitter_s(netem: Netem) -> float:
    """Return the scale of the table's entries, which is what the kernel reports of it."""
    return max(1e-6, round(netem.stall_s / _JITTERS_PER_STALL, 6))


def tables(topology: Topology) -> dict[str, str]:
    """Return the text of each table that the topology needs, by its file name."""
    netems = {port.netem for link in topology.links for port in link if port.netem and port.netem.slot_s}
    found = {}
    for netem in netems:
        per_s = _UNITS_PER_JITTER / jitter_s(netem)
        found[f"{_name(netem)}.dist"] = " ".join(str(round(gap * per_s)) for gap in gaps_s(netem)) + "\n"
    return dict(sorted(found.items()))


def gaps_s(netem: Netem) -> list[float]:
    """Return the gaps that netem draws from, each as likely as any other."""
    draws_per_s = 2 / netem.slot_s / _ENTRIES
    stalls: list[float] = []
    while True:
        # Each entry stands for the stalls around its own rank.
        stall_s = 1e-3 * (_STALLS_PER_S / ((len(stalls) + 0.5) * draws_per_s)) ** (1 / _TAIL_INDEX)
        if stall_s <= netem.slot_s:
            break
        stalls.append(min(stall_s, netem.stall_s))
    usual = _ENTRIES - len(stalls)
    return [netem.slot_s * (rank + 0.5) / usual for rank in range(usual)] + stalls


def _name(netem: Netem) -> str:
    return f"ack-gaps-{netem.slot_s * 1e6:.0f}-{netem.stall_s * 1e6:.0f}"
