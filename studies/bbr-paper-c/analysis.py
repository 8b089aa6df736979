"""Read the authors' logs for paper C."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from fabrepro.workloads.iperf3.parse import parse_output

_LOG_NAME = re.compile(r"/(\d+)_(\d+)_(\d+)_(\d+)_(cubic|bbr|bbr2)\.txt$")


def read_logs(archive: Path) -> Iterator[dict[str, object]]:
    with tarfile.open(archive) as logs:
        for member in logs:
            named = _LOG_NAME.search(member.name)
            if not named or not (stream := logs.extractfile(member)):
                continue
            buffer_kib, rate_mbps, rtt_ms, trial = map(int, named.groups()[:4])
            result = parse_output(stream.read())[0]
            if result.status == "valid":
                yield {
                    "rate_bps": rate_mbps * 1e6,
                    "rtt_s": rtt_ms / 1000,
                    "buffer_bytes": buffer_kib * 1024,
                    # On the authors' kernels, plain `bbr` is version 1.
                    "cc": "bbr1" if named[5] == "bbr" else named[5],
                    "repeat": trial,
                    "goodput_bps": result.goodput_bps,
                    "retransmits": result.retransmits,
                }
