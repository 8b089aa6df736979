"""Print the running kernel's tick, what it shows of its BBRs, and the files named, each line as `name:line`.

It runs as root on the machine itself, on Python 3.8 or later, and sends only over loopback.
"""

import contextlib
import pathlib
import socket
import struct
import sys
import time

_TCP_CONGESTION = 13
_TCP_CC_INFO = 26
_CLOCK_MONOTONIC_COARSE = 6


def start_up(name: str) -> str:
    """Return a new connection's pacing and window gains in 256ths, and the size of its BBR state."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        client.settimeout(10)
        # This also loads the algorithm's module.
        client.setsockopt(socket.IPPROTO_TCP, _TCP_CONGESTION, name.encode())
        client.connect(server.getsockname())
        with server.accept()[0] as accepted:
            # The gains are set when the first data is acknowledged.
            client.send(b"x")
            accepted.send(accepted.recv(1))
            client.recv(1)
            state = client.getsockopt(socket.IPPROTO_TCP, _TCP_CC_INFO, 256)
    pacing, window = struct.unpack_from("II", state, 12)
    return f"{pacing} {window} {len(state)}"


if __name__ == "__main__":
    print(f"timer tick in seconds:{time.clock_getres(_CLOCK_MONOTONIC_COARSE):.6f}")
    for name in ("bbr", "bbr1", "bbr2", "bbr3"):
        with contextlib.suppress(OSError, struct.error):
            print(f"start-up of {name}:{start_up(name)}")
    for path in sys.argv[1:]:
        with contextlib.suppress(OSError):
            print(f"{path}:{pathlib.Path(path).read_text().strip()}")
