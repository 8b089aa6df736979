"""Measure the time from an edit of a congestion control's C file to its new verdict."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Result, spent_on

_SOURCE = Path(__file__).parents[2] / "tests/fixtures/tcp_capped.c"
_STUDY = """\
topology:
  builder: line
  rate: 20Mbit
  rtt: 50ms
  buffer: 0.1bdp
  setup: {senders: {module: {name: tcp_capped, source: tcp_capped.c, parameters: {packets: $packets}}}}
workload: {kind: iperf3, duration: 60s, warmup: 10s, flows: [{cc: capped}]}
files: [tcp_capped.c]
sweep: {packets: [40, 80]}
claims:
  - {id: more, says: More., measure: {ratio: goodput, of: {packets: 80}, to: {packets: 40}}, expect: "> 1"}
"""
_MAX_S = 20


def measure(work: Path) -> Iterator[Result]:
    """Run a study of ten one-minute tests, edit its module, and yield the time of the second command."""
    study = work / "module.yaml"
    study.write_text(_STUDY)
    for edit in ("before", "after"):
        # The folder's name is new each time, so the cache cannot have this module.
        (work / _SOURCE.name).write_text(f"{_SOURCE.read_text()}/* {work.name} {edit} */\n")
        wall_s, _ = spent_on("reproduce", str(study), "--yes", f"--out={work / 'module'}")
    yield Result(
        f"{wall_s:.1f} s from an edit of a module to its verdict", f"under {_MAX_S}", wall_s < _MAX_S
    )
