"""Send and receive flows of a fixed size, each on a connection of its own.

`receive ADDRESS PORT SIZE` answers each flow with one byte once all of it has arrived.
`send ADDRESS PORT SIZE CC COUNT GAP SEED FROM TO PATIENCE AFTER` prints a line for each flow: when it was
due, when it began, how long it took, whether it finished, its retransmissions, and its congestion control.
"""

from __future__ import annotations

import _random
import _socket
import math
import select
import sys
import time

_BLOCK = memoryview(bytes(1 << 18))
_TCP_INFO, _TCP_CONGESTION = 11, 13


def arrivals(gap_s: float, seed: int, from_s: float, to_s: float) -> list[float]:
    """Return the times of a Poisson process with this mean gap, or only `from_s` if the gap is 0."""
    if not gap_s:
        return [from_s]
    draw, times = _random.Random(), []
    draw.seed(seed)
    time_s = from_s
    while (time_s := time_s - gap_s * math.log(1 - draw.random())) < to_s:
        times.append(time_s)
    return times


def _receive(address: str, port: int, size: int) -> None:
    """Accept flows for ever, and answer each with one byte once all of it has arrived."""
    listener, poll, buffer = _socket.socket(), select.epoll(), bytearray(1 << 20)
    listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    listener.bind((address, port))
    listener.listen(4096)
    poll.register(listener, select.EPOLLIN)
    waiting: dict[int, tuple[_socket.socket, int]] = {}
    while True:
        for number, _ in poll.poll():
            if number == listener.fileno():
                number = listener._accept()[0]  # type: ignore[attr-defined]
                link, left = _socket.socket(fileno=number), size
                poll.register(number, select.EPOLLIN)
            else:
                link, left = waiting.pop(number)
                try:
                    received = link.recv_into(buffer, 0, _socket.MSG_TRUNC | _socket.MSG_DONTWAIT)
                    left -= received
                    if left <= 0:
                        link.send(b"k")
                except OSError:
                    received = 0
                if left <= 0 or not received:
                    link.close()
                    continue
            # It is woken once for each block, and not for each packet.
            link.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVLOWAT, min(left, 1 << 16))
            waiting[number] = link, left


class _Flow:
    def __init__(self, due_s: float, began_s: float, size: int, cc: str) -> None:
        self.due_s, self.began_s, self.left = due_s, began_s, size
        self.link = _socket.socket()
        self.link.setsockopt(_socket.IPPROTO_TCP, _TCP_CONGESTION, cc.encode())
        self.link.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.link.setblocking(False)

    def advance(self, poll: select.epoll) -> bool | None:
        """Send more or read the answer. Return whether the flow finished, or None if it is not over."""
        try:
            if not self.left:
                return self.link.recv(1) == b"k"
            while self.left:
                flags = _socket.MSG_MORE if self.left > len(_BLOCK) else 0
                self.left -= self.link.send(_BLOCK[: self.left], flags)
            poll.modify(self.link, select.EPOLLIN)
        except BlockingIOError:
            pass
        except ConnectionRefusedError:
            raise
        except OSError:
            return False
        return None

    def end(self, now_s: float, has_finished: bool) -> str:
        """Close the connection, and return the flow's line of output."""
        info = self.link.getsockopt(_socket.IPPROTO_TCP, _TCP_INFO, 104)
        cc = self.link.getsockopt(_socket.IPPROTO_TCP, _TCP_CONGESTION, 16).partition(b"\0")[0].decode()
        self.link.close()
        times = f"{self.due_s:.6f} {self.began_s:.6f} {now_s - self.began_s:.6f}"
        return f"{times} {has_finished:d} {int.from_bytes(info[100:], sys.byteorder)} {cc}"


def _send(to: tuple[str, int], size: int, cc: str, due: list[float], until_s: float, after_s: float) -> None:
    """Start a flow at each time in `due`, and print a line for each when all are over or time is up."""
    zero, poll, lines = time.monotonic() + after_s, select.epoll(), []
    flows: dict[int, _Flow] = {}
    due = due[::-1]
    while (due or flows) and (now_s := time.monotonic() - zero) < until_s:
        if due and due[-1] <= now_s:
            flow = _Flow(due.pop(), now_s, size, cc)
            flow.link.connect_ex(to)
            poll.register(flow.link, select.EPOLLOUT)
            flows[flow.link.fileno()] = flow
            continue
        for number, _ in poll.poll((due[-1] if due else until_s) - now_s):
            if (has_finished := flows[number].advance(poll)) is not None:
                lines.append(flows.pop(number).end(time.monotonic() - zero, has_finished))
    print("\n".join([*lines, *(flow.end(until_s, False) for flow in flows.values())]))


def _main(task: str, address: str, port: str, size: str, *more: str) -> None:
    import resource

    # Every flow may be open at once.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = max(hard_limit, 20_000)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, wanted))
    except ValueError:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if task == "receive":
        _receive(address, int(port), int(size))
    cc, count, gap_s, seed, from_s, to_s, patience_s, after_s = more
    times = arrivals(float(gap_s), int(seed), float(from_s), float(to_s))
    due = [time_s for time_s in times for _ in range(int(count))]
    _send((address, int(port)), int(size), cc, due, float(to_s) + float(patience_s), float(after_s))


if __name__ == "__main__":
    _main(*sys.argv[1:])
