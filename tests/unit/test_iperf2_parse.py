"""The iperf 2 parser, on real output of 2.1.8 and on text in the formats of older and newer versions."""

import csv
import io
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from fabrepro.cli.records import parse
from fabrepro.workloads.iperf3.parse import parse_output

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAMPLES = sorted(path.stem for path in (FIXTURES / "iperf2").glob("*.txt"))

CLIENT = """\
Client connecting to 10.0.0.2, TCP port 5001
[  3] local 10.0.0.1 port 40000 connected with 10.0.0.2 port 5001
[ ID] Interval       Transfer     Bandwidth
[  3]  0.0-10.0 sec  14.0 MBytes  11.7 Mbits/sec
"""
LISTENING = "Server listening on TCP port 5001\n"
ACCEPTED = "[  4] local 10.0.0.2 port 5001 connected with 10.0.0.1 port 40000\n"
SERVER = LISTENING + ACCEPTED + "[  4]  0.0-12.3 sec  14.0 MBytes  9.55 Mbits/sec\n"
UDP_CLIENT = CLIENT.replace("TCP", "UDP") + "[  3] Sent 9987 datagrams\n"
REPORT = (
    "[  3] Server Report:\n[  3]  0.0-10.2 sec  7.00 MBytes  5.76 Mbits/sec   0.084 ms 4993/ 9986 (50%)\n"
)


def sample(name):
    return (FIXTURES / "iperf2" / f"{name}.txt").read_text()


def parsed(text):
    return parse_output(text.encode())


def rates(text):
    """Return each test's goodput and sender's rate, in Mbit/s."""
    results = parsed(text)
    assert {(result.tool, result.status) for result in results} == {("iperf2", "valid")}
    return [
        tuple(bps and round(bps / 1e6, 2) for bps in (result.goodput_bps, result.sender_bps))
        for result in results
    ]


@pytest.mark.parametrize(
    ("name", "streams", "client", "server"),
    [
        ("tcp", 1, [(None, 2.62)], [(2.61, None)]),
        ("intervals", 1, [(None, 2.59)], [(2.62, None)]),
        ("onei", 1, [(None, 2.60)], [(2.63, None)]),
        ("parallel", 3, [(None, 7.85)], [(7.83, None)]),
        ("sumonly", 2, [(None, 5.22)], [(5.19, None)]),
        ("enhanced_parallel", 2, [(None, 5.24)], [(5.22, None)]),
        ("udp", 1, [(2.12, 2.11)], [(2.12, None)]),
        ("udp_enhanced", 1, [(2.11, 2.11)], [(2.11, None)]),
        ("udp_parallel", 2, [(4.22, 4.21)], [(4.21, None)]),
        ("csv_udp", None, [(None, 2.11)], [(2.11, None)]),
        ("reverse", 1, [(2.10, None)], [(None, 2.09)]),
        ("duplex", 1, [(None, 2.62), (2.10, None)], [(2.61, None), (None, 2.62)]),
        ("dual", 1, [(None, 2.61), (2.10, None)], [(2.62, None), (None, 2.09)]),
        ("dualp", 2, [(None, 5.19), (4.20, None)], [(5.21, None), (None, 4.18)]),
        ("tradeoff", 1, [(None, 3.10), (2.09, None)], [(3.13, None), (None, 2.09)]),
        ("udp_dual", 1, [(2.11, 2.11), (2.10, None)], [(2.11, None), (2.10, 2.10)]),
    ],
)
def test_goodput_is_only_ever_the_receivers_figure(name, streams, client, server):
    directions = (
        ["forward", "reverse"] if len(client) == 2 else ["reverse" if name == "reverse" else "forward"]
    )
    for text, expected in (sample(name), client), (sample(f"{name}_server"), server):
        assert rates(text) == expected
        results = parsed(text)
        assert {(result.streams, result.protocol) for result in results} == {
            (streams, "UDP" if "udp" in name else "TCP")
        }
        if name not in ("sumonly", "csv_udp"):
            assert [result.direction for result in results] == directions


def test_enhanced_output_gives_retransmits_and_the_algorithm():
    (one,), (two,), (plain,) = (parsed(sample(name)) for name in ("enhanced", "enhanced_parallel", "tcp"))
    assert (one.retransmits, one.cc, two.retransmits, plain.retransmits) == (0, "cubic", 1, None)


def test_both_ends_in_one_file_are_one_test():
    assert rates(CLIENT + SERVER) == rates(SERVER + CLIENT) == [(9.55, 11.7)]
    assert rates(sample("parallel") + sample("parallel_server")) == [(7.83, 7.85)]
    assert rates(sample("reverse_server") + sample("reverse")) == [(2.10, 2.09)]


def test_a_servers_log_has_a_row_for_each_client():
    text = (
        LISTENING
        + ACCEPTED
        + "[  5] local 10.0.0.2 port 5001 connected with 10.0.0.3 port 40001\n"
        + "[  5]  0.0-10.0 sec  3.58 MBytes  3.00 Mbits/sec\n"
        + "[  4]  0.0-10.0 sec  7.15 MBytes  6.00 Mbits/sec\n"
        + ACCEPTED.replace("40000", "40002")
        + "[  4]  0.0-10.0 sec  10.7 MBytes  9.00 Mbits/sec\n"
    )
    assert rates(text) == [(6, None), (3, None), (9, None)]


def test_two_clients_on_one_terminal_share_a_label():
    banner, connection, _, row = CLIENT.splitlines(keepends=True)
    text = (
        banner
        + connection
        + banner
        + connection.replace("40000", "40001")
        + row
        + row.replace("11.7", "11.6")
    )
    assert sorted(rates(text)) == [(None, 11.6), (None, 11.7)]


def test_a_sum_that_counts_an_interval_twice_is_not_used():
    text = sample("parallel_server").replace("1.88 MBytes  7.83", "2.75 MBytes  11.5")
    assert rates(text) == [(7.83, None)]


@pytest.mark.parametrize(
    ("printed", "bps"),
    [
        ("14680064 Bytes  9547000 bits/sec", 9_547_000),
        ("14336 KBytes  9547 Kbits/sec", 9_547_000),
        ("14.0 GBytes  9.78 Gbits/sec", 9_780_000_000),
        ("14336 KBytes  1166 KBytes/sec", 1166 * 8192),
        ("14.0 MBytes  1.14 MBytes/sec", 1.14 * 8 * 2**20),
        ("14.0 MBytes  0.01 Gbits/sec", 9_548_009),
        ("0.00 Bytes  0.00 bits/sec", 0),
    ],
)
def test_every_unit(printed, bps):
    (result,) = parsed(SERVER.replace("14.0 MBytes  9.55 Mbits/sec", printed))
    assert result.goodput_bps == bps


def test_rows_with_no_banner_give_no_goodput():
    rows = (
        "[  7]  0.0- 5.0 sec  3.00 MBytes  5.03 Mbits/sec\n[  7]  5.0-10.0 sec  1.00 MBytes  1.68 Mbits/sec\n"
    )
    total = "[  7]  0.0-10.0 sec  4.00 MBytes  3.36 Mbits/sec\n"
    assert rates(rows + total) == [(None, 3.36)]
    assert "which end" in parsed(total)[0].reason
    assert rates(total * 3) == [(None, 3.36)] * 3
    assert rates(total + total.replace("  7", "SUM") * 2) == [(None, 3.36)] * 3
    assert rates(REPORT.partition("\n")[2]) == [(5.76, None)]  # Only a receiver knows jitter.
    assert parsed(rows)[0].reason.startswith("no total")


def test_the_tail_of_a_parallel_test_gives_the_sum():
    (result,) = parsed("\n".join(sample("parallel").splitlines()[-3:]))
    assert (result.sender_bps, result.streams) == (7.85e6, None)


def test_an_old_udp_client_has_goodput_only_with_the_servers_report():
    assert rates(UDP_CLIENT + REPORT) == [(5.76, 11.7)]
    lost = UDP_CLIENT + "[  3] WARNING: did not receive ack of last datagram after 10 tries.\n"
    assert rates(lost) == [(None, 11.7)]
    assert "never arrived" in parsed(lost)[0].reason
    assert rates(re.sub(r"\[  1\] Server Report:\n.*\n", "", sample("udp_parallel"))) == [(None, 4.21)]


def test_csv():
    client = "20200101120010,10.0.0.1,40000,10.0.0.2,5001,3,0.0-10.0,12500000,10000000\n"
    server = "20200101120010,10.0.0.2,5001,10.0.0.1,40000,4,0.0-12.5,12500000,8000000\n"
    report = "20200101120010,10.0.0.2,5001,10.0.0.1,40000,3,0.0-10.0,6250000,5000000,0.015,50,100,50.000,0\n"
    second = client.replace("40000", "40001").replace(",3,", ",4,")
    total = "20200101120010,10.0.0.1,0,10.0.0.2,5001,-1,0.0-10.0,25000000,20000000\n"
    assert rates(sample("csv")) == [(None, 2.6)]
    assert (rates(client), rates(server), rates(client + report)) == ([(None, 10)], [(8, None)], [(5, 10)])
    assert rates(client + second + total) == [(None, 20)]
    assert rates(client + second.replace("120010", "120020")) == [(None, 10)] * 2
    assert "lacks digits" in parsed(server[:-3])[0].reason


def test_csv_with_a_header():
    header = "time,srcaddress,srcport,dstaddr,dstport,transferid,istart,iend,bytes,speed,"
    row = "+0000:20240101120010.123,10.0.0.1,40000,10.0.0.2,5001,1,0.0,10.0,12500000,10000000,"
    (sent,) = parsed(f"{header}writecnt,writeerr,tcpretry\n{row}96,0,7\n")
    assert (sent.sender_bps, sent.retransmits) == (10e6, 7)
    assert rates(f"{header}readcnt,bin0\n{row}96,96\n") == [(10, None)]


def test_mininets_summary():
    text = (
        "*** Iperf: testing TCP bandwidth between h1 and h2\n"
        "*** Results: ['9.50 Mbits/sec', '11.8 Mbits/sec']\n"
        "*** Results: ['10M', '9.71 Mbits/sec', '9.71 Mbits/sec']\n"
    )
    assert rates(text) == [(9.5, 11.8), (9.71, None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sample("refused"), "tcp connect failed: Connection refused"),
        ("connect failed: No route to host\n", "connect failed: No route to host"),
        (sample("udp_noserver"), "read failed: Connection refused"),
        (CLIENT + "write failed: Connection reset by peer\n", "write failed"),
        (LISTENING, "no test"),
        (CLIENT.partition("\n")[0], "truncated"),
        (LISTENING + ACCEPTED, "truncated"),
        (sample("intervals_server").rpartition("[  1]")[0], "truncated: the intervals end at 2 s"),
        (SERVER.replace("9.55 M", "147573952589676281856 "), "unusable"),
        (SERVER.replace("9.55 Mbits", "-nan bits"), "unusable"),
        (SERVER.replace("14.0 MBytes  9.55 M", "0.00 GBytes  0.00 G"), "unusable"),
    ],
    ids=lambda text: text[:12],
)
def test_a_failure_names_its_cause(text, cause):
    (result,) = parsed(text)
    assert (result.tool, result.status) == ("iperf2", "failed")
    assert (result.goodput_bps, result.sender_bps) == (None, None)
    assert result.reason.startswith(cause)


def test_both_tools_in_one_file():
    iperf3 = (FIXTURES / "iperf3/tcp.txt").read_text()
    text = (CLIENT + iperf3 + sample("udp_server") + iperf3.replace("2.03", "2.04")).replace("\n", "\r\n")
    rows = csv.DictReader(io.StringIO(CliRunner().invoke(parse, ["-"], input=text.encode("utf-16")).stdout))
    assert [(row["tool"], row["goodput_bps"]) for row in rows] == [
        ("iperf2", ""),
        ("iperf3", "2030000"),
        ("iperf2", "2120000"),
        ("iperf3", "2040000"),
    ]


def test_damage_never_raises():
    rng = random.Random(1)
    lines = [line for name in SAMPLES for line in sample(name).splitlines()]
    for _ in range(300):
        data = sample(rng.choice(SAMPLES)).encode()
        at = rng.randrange(len(data))
        assert parse_output(data[:at] + rng.randbytes(3) + data[at + rng.randrange(60) :])
        assert parsed("\n".join(rng.sample(lines, 12)))
