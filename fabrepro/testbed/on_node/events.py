"""`LISTINGS PEERS AFTER AT BATCH [AT BATCH …]` gives tc each batch at its time.

It prints, as JSON, when each was done, and what the listings showed just before. A stopped queue
starts again only when it is given a packet, so each of PEERS gets an empty datagram after such a batch.
"""

from __future__ import annotations

import _socket
import json
import subprocess
import sys
import time

_AHEAD_S = 0.05
_DISCARD_PORT = 9


def _carry_out(
    listings: dict[str, list[str]], peers: list[str], after_s: float, events: list[tuple[float, str]]
) -> None:
    """List the queues just before each event, and then give tc the event's batch."""
    zero, seen = time.monotonic() + after_s, []
    for at_s, batch in events:
        time.sleep(max(0, zero + at_s - _AHEAD_S - time.monotonic()))
        listed = {
            name: subprocess.run(argv, stdout=subprocess.PIPE, text=True).stdout
            for name, argv in listings.items()
        }
        time.sleep(max(0, zero + at_s - time.monotonic()))
        subprocess.run(["tc", "-batch", "-"], input=batch, text=True, stdout=subprocess.DEVNULL)
        if " tbf " in batch:
            for peer in peers:
                _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM).sendto(b"", (peer, _DISCARD_PORT))
        seen.append({"at": round(time.monotonic() - zero, 4), "listed": listed})
    print(json.dumps(seen))


if __name__ == "__main__":
    timetable = list(zip(map(float, sys.argv[4::2]), sys.argv[5::2]))
    _carry_out(json.loads(sys.argv[1]), json.loads(sys.argv[2]), float(sys.argv[3]), timetable)
