"""`ADDRESS PERIOD PATIENCE AFTER FOR` pings, and prints when each request left and its RTT, or `-`.

The ping program lets its period drift, and does not say when a lost request left.
"""

from __future__ import annotations

import _socket
import os
import select
import sys
import time

_REQUEST, _REPLY = 8, 0


def _request(mark: bytes, number: int) -> bytes:
    """Return an ICMP echo request of the same length as ping's."""
    body = mark + (number & 0xFFFF).to_bytes(2, "big") + number.to_bytes(4, "big") + bytes(52)
    checksum = 0xFFFF - ((_REQUEST << 8) + int.from_bytes(body, "big")) % 0xFFFF
    return bytes([_REQUEST, 0]) + checksum.to_bytes(2, "big") + body


def _echo(address: str, period_s: float, patience_s: float, after_s: float, for_s: float) -> None:
    """Send a request in the middle of each period, and wait up to `patience_s` for the last replies."""
    zero = time.monotonic() + after_s
    mark = (os.getpid() & 0xFFFF).to_bytes(2, "big")
    link = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_ICMP)
    count = round(for_s / period_s)
    sent: list[float] = []
    rtts: dict[int, float] = {}
    while len(rtts) < count and (now_s := time.monotonic() - zero) < for_s + patience_s:
        due_s = (len(sent) + 0.5) * period_s if len(sent) < count else for_s + patience_s
        if now_s >= due_s:
            sent.append(now_s)
            link.sendto(_request(mark, len(sent) - 1), (address, 0))
        elif select.select([link], [], [], due_s - now_s)[0]:
            arrived_s, packet = time.monotonic() - zero, link.recv(200)
            reply = packet[4 * (packet[0] & 15) :]
            number = int.from_bytes(reply[8:12], "big")
            if reply[0] == _REPLY and reply[4:6] == mark and number < len(sent):
                rtts.setdefault(number, arrived_s - sent[number])
    print("\n".join(f"{at_s:.4f} " + (f"{rtts[n]:.6f}" if n in rtts else "-") for n, at_s in enumerate(sent)))


if __name__ == "__main__":
    _echo(sys.argv[1], *map(float, sys.argv[2:]))
