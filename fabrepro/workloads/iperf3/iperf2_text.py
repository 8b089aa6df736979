"""Sort the lines of an iperf 2 log into streams and tests.

iperf 2 labels neither its totals nor the end that printed a row. Both follow from the order of the rows,
and from the banner and the connection line that came before them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import islice

from fabrepro.workloads.iperf3.iperf2_rows import (
    CSV_HEADER,
    CSV_ROW,
    ROW,
    SUM,
    Address,
    CsvLog,
    End,
    Row,
    Stream,
    Test,
    is_server_port,
    text_row,
)
from fabrepro.workloads.iperf3.result import Direction

CLIENT = re.compile(r"Client connecting to \S+ (TCP|UDP) port (\d{1,5})")
SERVER = re.compile(r"Server listening on (TCP|UDP) port (\d{1,5})")
CONNECTION = re.compile(
    r"\[ *(?P<star>\*)? *(?P<id>\d{1,9})\] +local (?P<host>[^\s%]+)\S* port (?P<port>\d{1,5}) "
    r"connected with (?P<peer>[^\s%]+)\S* port (?P<peer_port>\d{1,5})(?P<flags>.*)"
)
REFUSAL = re.compile(r"^\s*(?:\[ *\d+\] )?((?:tcp |listener )?(?:connect|bind) (?:to \S+ )?failed: .*)")
UDP_LINE = re.compile(r"\[ *\*?(\d{1,9})\] (?:Sent \d+ datagrams|(Server Report:))")
_BROKEN = re.compile(r"write\d? failed: (?:Connection re\w+(?: by peer)?|Broken pipe|Connection timed out)")
_UNANSWERED = re.compile(r"read failed: Connection refused|did not receive ack of last datagram")
_CC = re.compile(r"TCP congestion control set to (\S+)")
_MAX_RECENT_STREAMS = 256
_MAX_SHARING_A_LABEL = 16  # Programs that write to one terminal all count their streams from the same number.


@dataclass
class _TextLog:
    """What the lines read so far have shown about the log's programs, tests and streams."""

    listening: dict[int, str]  # from port to protocol
    connecting: dict[int, str]
    tests: list[Test] = field(default_factory=list)
    # These three describe the program whose banner came last.
    banners: list[End] = field(default_factory=list)
    protocol: str | None = None
    cc: str | None = None
    first_roles: dict[tuple[str, str], bool] = field(default_factory=dict)  # whether this host was the server
    latest_tests: dict[tuple[object, ...], Test] = field(default_factory=dict)
    test_of: dict[Stream, Test] = field(default_factory=dict)
    by_label: dict[str, list[Stream]] = field(default_factory=dict)
    unconnected: list[Stream] = field(default_factory=list)  # those with no connection line, since a sum
    latest: Stream | None = None  # the one that printed the last row
    client_test: Test | None = None  # the one that an error on stderr is about
    awaited_client: Test | None = None  # a client that has printed its banner and nothing else
    reporting: set[str] = field(default_factory=set)  # the labels whose next row is the server's
    refusal: str = ""


def split_tests(lines: list[str]) -> list[Test]:
    """Return the tests in order, each as one end saw it."""
    # With -P, a connection can be printed before its banner.
    log = _TextLog(
        listening={int(match[2]): match[1] for line in reversed(lines) if (match := SERVER.search(line))},
        connecting={int(match[2]): match[1] for line in reversed(lines) if (match := CLIENT.search(line))},
    )
    csv_log = CsvLog(log.tests)
    for line in lines:
        if match := CSV_ROW.search(line.rstrip()):
            _stop_waiting(log)
            csv_log.add(match)
        elif match := CSV_HEADER.search(line):
            csv_log.more_columns = match[1].strip().split(",")[1:]
        else:
            _read(log, line)
    tests = [test for test in log.tests if test.streams or test.error]
    if not tests and log.listening:
        return [Test(error="no test: the server was listening, and no client's test is shown")]
    return tests


def _read(log: _TextLog, line: str) -> None:
    """Add one line of text to the log, according to its kind."""
    if line.count("/sec") == 1 and (match := ROW.search(line)):
        _stop_waiting(log)
        _add_row(log, match)
    elif match := CONNECTION.search(line):
        _stop_waiting(log)
        _add_connection(log, match)
    elif match := CLIENT.search(line) or SERVER.search(line):
        _add_banner(log, "sender" if match.re is CLIENT else "receiver", match[1], int(match[2]))
    elif match := UDP_LINE.search(line):
        if match[2]:
            log.reporting.add(match[1])
        for stream in log.by_label.get(match[1], [])[-1:]:
            if stream in log.test_of:
                log.test_of[stream].protocol = "UDP"
                stream.end = stream.end or "sender"
    elif match := REFUSAL.search(line):
        _stop_waiting(log)
        if match[1] != log.refusal:  # Each stream of -P repeats it.
            log.tests.append(Test(error=match[1]))
        log.refusal = match[1]
    elif match := _CC.search(line):
        log.cc = match[1]
    elif (match := _BROKEN.search(line)) and log.client_test:
        log.client_test.error = match[0]
    elif (match := _UNANSWERED.search(line)) and log.client_test:
        log.client_test.unanswered = log.client_test.unanswered or match[0]


def _add_banner(log: _TextLog, end: End, protocol: str, port: int) -> None:
    """Note that a client or a server has started, and forget what belonged to the previous program."""
    if end == "receiver":
        log.listening[port] = protocol
        log.first_roles.clear()
    else:
        log.connecting[port] = protocol
        if log.awaited_client is None and not any(log.first_roles.values()):
            log.awaited_client = Test(error="truncated: the output ends after the client's banner")
            log.tests.append(log.awaited_client)
    if log.latest or log.by_label.get(SUM):
        log.banners.clear()
        log.by_label.pop(SUM, None)
    log.banners.append(end)
    log.protocol, log.cc, log.refusal = protocol, None, ""
    log.latest = None
    log.unconnected.clear()


def _stop_waiting(log: _TextLog) -> None:
    """Note that output followed the client's banner, so that the log was not cut off there."""
    if log.awaited_client:
        log.awaited_client.error = ""
    log.awaited_client = None


def _add_connection(log: _TextLog, match: re.Match[str]) -> None:
    """Open the streams of a connection line, and work out their direction and the end that printed it."""
    local, remote = (
        Address(match["host"], int(match["port"])),
        Address(match["peer"], int(match["peer_port"])),
    )
    label = match["id"]
    log.reporting.discard(label)
    if log.refusal and (local.port == 0 or local.host == "0.0.0.0"):
        log.by_label[label] = [Stream(label, flow=(local, remote))]  # Its rows of zeros belong to no test.
        return
    log.refusal = ""
    is_server = _is_server(log, local, remote)
    if is_server is None:
        _open(log, Stream(label, flow=(local, remote)), (local.host, remote.host, remote.port), None, None)
        return
    # With -d and -r the server calls back, so one host has both roles towards the other.
    is_client_log = log.banners[-2:] == ["receiver", "sender"] and log.latest is None
    was_server = log.first_roles.setdefault((local.host, remote.host), is_server and not is_client_log)
    is_call_back = was_server != is_server and _answers_a_test(log, local, remote)

    client, server = (remote, local) if is_server else (local, remote)
    is_reverse = "(reverse)" in match["flags"] and not (is_call_back and match["star"])
    directions = [False, True] if "full-duplex" in match["flags"] else [is_reverse]
    for from_server in directions:
        flow = (server, client) if from_server else (client, server)
        stream = Stream(label, "sender" if from_server == is_server else "receiver", flow)
        if from_server and len(directions) == 2:
            stream.label = f"*{label}"
        key = (local.host, remote.host, server.port, is_server, from_server)
        protocol = (log.listening if is_server else log.connecting).get(server.port)
        test = _open(log, stream, key, protocol, "reverse" if from_server or is_call_back else "forward")
        if stream.end == "sender":
            test.cc = None if from_server or is_call_back else log.cc
            log.client_test = None if is_server else test


def _answers_a_test(log: _TextLog, local: Address, remote: Address) -> bool:
    """Tell a call back from a server and a client that only share a terminal, and so show one flow twice."""
    flows = [stream.flow for stream in islice(reversed(log.test_of), _MAX_RECENT_STREAMS) if stream.flow]
    if not (log.listening and log.connecting) or (local, remote) in flows or (remote, local) in flows:
        return False
    return any({source.host, target.host} == {local.host, remote.host} for source, target in flows)


def _is_server(log: _TextLog, local: Address, remote: Address) -> bool | None:
    """Say whether the local address is the server's, or return None if the log does not show it."""
    listens, connects = local.port in log.listening, remote.port in log.connecting
    if listens != connects:
        return listens
    if listens:
        return log.banners[-1] == "receiver" if log.banners else None
    return is_server_port(local.port, remote.port)


def _open(
    log: _TextLog, stream: Stream, key: tuple[object, ...], protocol: str | None, direction: Direction | None
) -> Test:
    """Add the stream to the test that it is parallel to, or to a new one. Return that test."""
    test = log.latest_tests.get(key)
    if test is None or any(other.rows or other.label == stream.label for other in test.streams):
        test = log.latest_tests[key] = Test(protocol=protocol, direction=direction)
        log.tests.append(test)
    test.streams.append(stream)
    log.test_of[stream] = test
    sharing = [other for other in log.by_label.get(stream.label, []) if not other.is_finished]
    log.by_label[stream.label] = [*sharing, stream][-_MAX_SHARING_A_LABEL:]
    return test


def _add_row(log: _TextLog, match: re.Match[str]) -> None:
    """Add a row of the table to its stream. It may also be a [SUM] row, or a UDP server's report."""
    row, label = text_row(match), match["id"]
    log.refusal = ""
    if label in log.reporting and row.end != "sender" and row.is_udp and log.by_label.get(label):
        log.reporting.discard(label)
        sender = log.by_label[label][-1]
        sender.end, sender.peer = "sender", Stream(label, "receiver", rows=[row])
        return
    if label == SUM and _add_sum(log, row):
        return
    if match["star"] and log.by_label.get(f"*{label}") and not log.by_label[f"*{label}"][-1].is_finished:
        label = f"*{label}"
    stream = _owner(log.by_label.get(label, []), row)
    if stream is None:
        stream = _open_unconnected(log, label, bool(match["star"]))
        if label == SUM:
            stream.count = int(match["streams"]) if match["streams"] else None
    stream.rows.append(row)
    if label != SUM:
        log.latest = stream


def _owner(streams: list[Stream], row: Row) -> Stream | None:
    """Find the stream that the row continues, among those with its label."""
    running = [stream for stream in reversed(streams) if not stream.is_finished]
    if row.start_s > 0:
        fitting = [stream for stream in running if stream.rows and stream.rows[-1].stop_s == row.start_s]
        return next(iter(fitting or running), None)
    for stream in running:
        if not stream.rows or (stream.total is None and stream.is_covered_by(row)):
            if stream.end != running[0].end and not stream.rows:
                stream.end = running[0].end = None  # A client and a server share the label and the terminal.
            return stream
    # Two rows from time 0 are an interval and its total, unless a filter left only totals of several tests.
    if streams and streams[-1].flow and not streams[-1].is_finished and streams[-1].is_covered_by(row):
        return streams[-1]
    return None


def _open_unconnected(log: _TextLog, label: str, is_starred: bool) -> Stream:
    """Open a stream that has no connection line, as after grep, tail or --sum-only."""
    end = log.banners[0] if len(set(log.banners)) == 1 and not is_starred else None
    stream = Stream(label, end)
    _open(log, stream, (stream,), log.protocol, None)
    if label != SUM:
        log.unconnected.append(stream)
    return stream


def _add_sum(log: _TextLog, row: Row) -> bool:
    """Give a [SUM] row to the streams above it. Return False if there are none, so that it stands alone."""
    if log.latest is None:
        return False
    if log.latest.flow is None and log.latest in log.test_of:
        parallel = list({stream.label: stream for stream in log.unconnected}.values())
        log.unconnected.clear()
        test = log.test_of[log.latest]
        for stream in parallel:
            log.test_of[stream].streams.remove(stream)
            test.streams.append(stream)
            log.test_of[stream] = test
        if len(test.streams) < 2:
            return False
    if row.start_s == 0:
        log.latest.sums.append(row)
        if log.latest.flow is None:
            log.latest = None
    return True
