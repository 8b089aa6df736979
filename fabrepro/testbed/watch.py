"""Watch a node during a run. It runs on the node itself, on Python 3.8 or later.

`queue DEVICE AFTER FOR` prints the time and the bytes in the device's queue, ten times a second.
`port PORT COUNT WITHIN` prints how long it took until the port had that many connections.
"""

from __future__ import annotations

# Modules such as socket and pathlib would double the time that a lab guest takes to start this.
import _socket
import sys
import time

_GET_QDISC, _DUMP, _DONE, _STATS = 38, 0x301, 3, 3


def _number(data: bytes, at: int, size: int = 4) -> int:
    return int.from_bytes(data[at : at + size], sys.byteorder)


def _backlog(link: _socket.socket, device: int) -> int:
    """By netlink, since starting `tc` for each sample would cost more than the run."""
    link.send(
        b"".join(n.to_bytes(s, sys.byteorder) for n, s in ((36, 4), (_GET_QDISC, 2), (_DUMP, 2), (0, 28)))
    )
    found: list[int] = []
    while True:
        data, at = link.recv(65536), 0
        while at < len(data):
            if _number(data, at + 4, 2) <= _DONE:
                return found[0]
            end, field = at + _number(data, at), at + 36
            # The root's count would include what a netem holds back. The bottleneck's queue is 3:.
            if _number(data, at + 20) == device and _number(data, at + 24) == 3 << 16:
                while _number(data, field + 2, 2) != _STATS:
                    field += (_number(data, field, 2) + 3) & ~3
                found.append(_number(data, field + 36))
            at = end


def queue(device: str, after_s: float, for_s: float) -> None:
    link, zero = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW), time.monotonic() + after_s
    index, lines = _socket.if_nametoindex(device), []
    for tenth in range(round(10 * for_s)):
        time.sleep(max(0, zero + (tenth + 0.5) / 10 - time.monotonic()))
        lines.append(f"{tenth / 10 + 0.05:.2f} {_backlog(link, index)}")
    print("\n".join(lines))


def port(number: int, count: int, within_s: float) -> None:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < within_s:
        with open("/proc/self/net/tcp") as table:  # noqa: PTH123
            rows = [line.split() for line in table]
        if sum(row[1].endswith(f":{number:04X}") and row[3] == "01" for row in rows) >= count:
            print(f"{waited:.3f}")
            return
        time.sleep(0.01 + waited / 100)


if __name__ == "__main__":
    if sys.argv[1] == "queue":
        queue(sys.argv[2], float(sys.argv[3]), float(sys.argv[4]))
    else:
        port(int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
