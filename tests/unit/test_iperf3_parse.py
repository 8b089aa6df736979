"""The iperf3 parsers and `fabrepro parse`."""

import csv
import io
import json
import re
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from fabrepro.cli.records import COLUMNS, LIMIT_MIB, parse
from fabrepro.core.errors import BadInput
from fabrepro.workloads.iperf3.parse import parse_output

FIXTURES = Path(__file__).parents[1] / "fixtures" / "iperf3"
SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
SAMPLES = sorted(path.name for path in FIXTURES.iterdir() if path.suffix in (".json", ".txt"))
METRICS = ("goodput_bps", "sender_bps", "retransmits", "received_bytes", "duration_s", "receiver_duration_s")

both_formats = pytest.mark.parametrize("suffix", [".json", ".txt"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def sample(name):
    return (FIXTURES / name).read_text()


def parsed(text):
    return parse_output(text.encode())


def one(text):
    (result,) = parsed(text)
    return result


def metrics(result):
    return [getattr(result, name) for name in METRICS]


def assert_failed(result, reason):
    assert result.status == "failed"
    assert reason in result.reason
    assert metrics(result) == [None] * len(METRICS)


def without(pattern, text):
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(pattern, line))


def edited(name, **sums):
    document = json.loads(sample(name))
    for key, fields in sums.items():
        document["end"][key].update(fields)
    return json.dumps(document)


def as_events(name):
    document = json.loads(sample(name))
    events = [("start", document["start"]), *(("interval", data) for data in document["intervals"])]
    events += [(key, document[key]) for key in ("error", "end") if key in document]
    return [json.dumps({"event": event, "data": data}) + "\n" for event, data in events]


# Whole tests


def test_json_gives_each_ends_own_figures():
    end = json.loads(sample("tcp.json"))["end"]
    sent, received = end["sum_sent"], end["sum_received"]
    result = one(sample("tcp.json"))
    assert (result.status, result.reason, result.version) == ("valid", "", "3.12")
    assert metrics(result) == [
        received["bits_per_second"],
        sent["bits_per_second"],
        sent["retransmits"],
        received["bytes"],
        sent["seconds"],
        received["seconds"],
    ]


@both_formats
@pytest.mark.parametrize(
    ("name", "protocol", "streams", "direction", "cc"),
    [
        ("tcp", "TCP", 1, "forward", "bbr"),
        ("reverse", "TCP", 1, "reverse", "reno"),
        ("bidir", "TCP", 2, "bidir", "bbr"),
        ("omit", "TCP", 1, "forward", "bbr"),
        ("parallel", "TCP", 3, "forward", "bbr"),
        ("with_server_output", "TCP", 1, "forward", "bbr"),
        ("udp", "UDP", 1, "forward", None),
        ("udp_reverse", "UDP", 2, "reverse", None),
    ],
)
def test_direction_algorithm_and_duration_follow_the_data(name, suffix, protocol, streams, direction, cc):
    result = one(sample(name + suffix))
    assert (result.protocol, result.streams) == (protocol, streams)
    assert (result.direction, result.cc) == (direction, cc)
    assert result.goodput_bps == pytest.approx(streams * 2e6, rel=0.03)
    assert result.duration_s == pytest.approx(1, abs=0.01)
    assert result.retransmits == (0 if protocol == "TCP" else None)


@pytest.mark.parametrize("name", ["with_server_json.txt", "with_server_text.json", "timestamps.txt"])
def test_prefixes_and_the_servers_copy_change_nothing(name):
    result = one(sample(name))
    assert (result.goodput_bps, result.sender_bps) == pytest.approx((2.03e6, 2.03e6), rel=0.001)


def test_every_unit_gives_the_same_rate_even_when_printed_as_zero():
    assert "0.00 Gbits/sec" in sample("every_unit.txt")
    rates = [result.goodput_bps for result in parsed(sample("every_unit.txt"))]
    assert rates == pytest.approx([2.03e6] * 8, rel=0.001)


def test_goodput_is_the_receivers_figure():
    text = re.sub(r"2.03( Mbits/sec +0 +sender)", r"812\1", sample("tcp.txt"))
    for result in one(text), one(edited("tcp.json", sum_sent={"bits_per_second": 812e6})):
        assert (result.goodput_bps, result.sender_bps) == pytest.approx((2.03e6, 812e6), rel=0.001)
        assert "times the receiver's" in result.reason


def test_a_stall_is_a_measurement():
    text = re.sub(r"248 KBytes +2.03 Mbits(/sec +receiver)", r"0.00 Bytes  0.00 bits\1", sample("tcp.txt"))
    for result in one(text), one(edited("tcp.json", sum_received={"bytes": 0, "bits_per_second": 0})):
        assert (result.status, result.goodput_bps, result.received_bytes) == ("valid", 0, 0)


def test_no_retransmits_field_is_missing():
    assert one(without('"retransmits"', sample("tcp.json"))).retransmits is None
    text = re.sub(r"/sec +0 +sender", "/sec      sender", sample("tcp.txt"))
    assert (one(text).status, one(text).retransmits) == ("valid", None)


def test_bidir_shows_client_to_server_and_tells_the_other_way():
    text = edited("bidir.json", sum_received_bidir_reverse={"bits_per_second": 1234})
    result = one(text)
    assert result.goodput_bps == one(sample("bidir.json")).goodput_bps
    assert "server to client was 1234 bit/s" in result.reason
    assert one(text.replace("_bidir_reverse", "")) == result  # older versions repeat the keys


def test_old_udp_has_an_offered_rate_and_no_goodput():
    document = json.loads(sample("udp.json"))
    del document["end"]["sum_sent"], document["end"]["sum_received"]
    text = without(r"receiver$", sample("udp.txt")).replace("Bitrate", "Bandwidth").replace("  sender", "")
    for result in one(json.dumps(document)), one(text):
        assert (result.status, result.goodput_bps) == ("valid", None)
        assert result.sender_bps == pytest.approx(2.03e6, rel=0.001)


def test_the_tail_of_a_parallel_test_gives_the_sum():
    lines = [line for line in sample("parallel.txt").splitlines() if line.endswith(("sender", "receiver"))]
    result = one("\n".join(lines[-4:]))
    assert (result.goodput_bps, result.streams) == (6.09e6, None)


# Server logs


@both_formats
@pytest.mark.parametrize("name", ["tcp", "udp", "bidir"])
def test_a_receiving_server_has_no_senders_figures(name, suffix):
    result = one(sample(f"{name}_server{suffix}"))
    assert result.goodput_bps == one(sample(name + suffix)).goodput_bps
    assert (result.sender_bps, result.retransmits, result.duration_s, result.cc) == (None,) * 4


@both_formats
def test_a_sending_server_has_no_goodput(suffix):
    result = one(sample("reverse_server" + suffix))
    assert (result.status, result.direction, result.cc) == ("valid", "reverse", "reno")
    assert (result.goodput_bps, result.received_bytes) == (None, None)
    assert result.sender_bps == one(sample("reverse" + suffix)).sender_bps


def test_an_old_servers_row_of_zeros_is_missing():
    zeros = "[  5]   0.00-1.00   sec  0.00 Bytes  0.00 bits/sec     "
    for name, end in ("tcp_server.txt", "sender"), ("reverse_server.txt", "receiver"):
        text = re.sub(rf".*\({end} statistics not available\)", zeros + end, sample(name))
        assert zeros in text
        assert one(text) == one(sample(name))


@pytest.mark.parametrize("error_first", [True, False])
def test_a_servers_error_fails_its_own_test_wherever_it_is_printed(error_first):
    first, cut, last = (
        without("^iperf", sample(f"{name}_server.txt")) for name in ("tcp", "interrupted", "udp")
    )
    error = "iperf3: the client has terminated\n"
    stopped_when_idle = "iperf3: interrupt - the server has terminated\nServer listening on 5201 (test #4)\n"
    results = parsed(first + (error + cut if error_first else cut + error) + last + stopped_when_idle)
    assert [result.reason for result in results] == ["", "the client has terminated", ""]


# Failures


@pytest.mark.parametrize("name", [name for name in SAMPLES if "interrupted" in name or "stopped" in name])
def test_an_interrupted_tests_sums_are_not_used(name):
    assert_failed(one(sample(name)), "has terminated")
    if name.endswith(".txt"):
        assert_failed(one(without("^iperf3:", sample(name))), "incomplete")


def test_an_interruption_with_no_error_is_not_a_stall():
    document = json.loads(sample("interrupted.json"))
    del document["error"]
    assert_failed(one(json.dumps(document)), "incomplete")


def test_an_empty_end_is_incomplete_and_an_error_is_the_reason():
    document = {**json.loads(sample("tcp.json")), "end": {}}
    assert_failed(one(json.dumps(document)), "incomplete")
    assert_failed(one(json.dumps({**document, "error": "the server is busy"})), "the server is busy")


def test_a_refused_connection_between_tests_is_its_own_row():
    results = parsed(sample("tcp.txt") + "iperf3: error - unable to connect to server\n" + sample("udp.txt"))
    assert [result.status for result in results] == ["valid", "failed", "valid"]


@pytest.mark.parametrize("count", [2**32 - 1, 2**64 - 2048, -1, 900_000_000])
def test_an_impossible_count_of_retransmits_is_empty(count):
    text = re.sub(r"/sec +0 +sender", f"/sec  {count}   sender", sample("tcp.txt"))
    for result in one(text), one(edited("tcp.json", sum_sent={"retransmits": count})):
        assert (result.status, result.retransmits) == ("valid", None)
        assert result.goodput_bps and str(count) in result.reason


def test_one_streams_wrapped_count_spoils_the_sum():
    document = json.loads(sample("parallel.json"))
    document["end"]["streams"][0]["sender"]["retransmits"] = 2**32 - 1
    text = re.sub(r"/sec +0 +sender", "/sec  4294967295   sender", sample("parallel.txt"), count=1)
    assert [one(text).retransmits, one(json.dumps(document)).retransmits] == [None, None]


def test_no_bytes_with_no_loss_is_not_a_goodput():
    zeros = {"bytes": 0, "bits_per_second": 0}
    text = re.sub(r"\S+ KBytes +\S+ Mbits(/sec.*receiver)", r"0.00 Bytes  0.00 bits\1", sample("udp.txt"))
    tcp = edited("tcp.json", sum_sent={"bytes": 10**8}, sum_received=zeros)
    for result in one(text), one(edited("udp.json", sum_received=zeros)), one(tcp):
        assert result.goodput_bps is None
        assert "reports 0 bytes, but" in result.reason
    assert one(re.sub(r"0/\d+ (.*receiver)", r"0/0 \1", text)).goodput_bps == 0
    assert one(edited("udp.json", sum_received={**zeros, "packets": 0})).goodput_bps == 0


def kept(pattern, *names):
    return "\n".join(line for name in names for line in sample(name).splitlines() if re.search(pattern, line))


def test_the_rows_that_grep_keeps_are_results():
    names = ("tcp.txt", "parallel.txt", "udp.txt", "tcp.txt")
    whole = [one(sample(name)) for name in names]
    received, sent = parsed(kept("receiver$", *names)), parsed(kept("sender$", *names))
    assert [(r.goodput_bps, r.sender_bps) for r in received] == [(w.goodput_bps, None) for w in whole]
    assert [(r.goodput_bps, r.sender_bps) for r in sent] == [(None, w.sender_bps) for w in whole]
    row = kept("receiver$", "tcp.txt")
    several = "\n".join(re.sub(r"\[ *\d+\]", f"[ {socket}]", row) for socket in (14, 15, 16))
    assert [result.goodput_bps for result in parsed(several)] == [2.03e6] * 3
    assert parsed(kept("Interval", "tcp.txt") + "\n" + several) == parsed(several)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (re.sub(r"2.03 Mbits(/sec +receiver)", r"nan (null)s\1", sample("tcp.txt")), "no valid rate"),
        (re.sub(r"2.03 Mbits(/sec +receiver)", r"inf Gbits\1", sample("tcp.txt")), "no valid rate"),
        (edited("tcp.json", sum_received={"bits_per_second": 0, "seconds": 0}), "no valid rate"),
        (without("sender$|receiver$", sample("tcp.txt")), "no summary"),
        (kept(r"KBytes *$", "tcp.txt"), "no summary"),
        (without("^iperf3:", sample("interrupted.txt")), "interrupted"),
        ("Server listening on 5201\n", "no test"),
        (sample("tcp.json").replace('"intervals":', 'warning: late\n"intervals":'), "not valid at `warning"),
        ("".join(as_events("tcp.json")).replace('"sum_sent"', "sum_sent"), "damaged"),
    ],
    ids=lambda text: text[:12],
)
def test_only_a_cut_is_called_truncated(text, cause):
    assert_failed(one(text), cause)
    assert not re.search("truncated|cut off", one(text).reason)


@pytest.mark.parametrize(
    "text", ["hello", "{}", "[1, 2]", '{"start": 3}', '{"a":' * 50_000, "[" * 50_000], ids=len
)
def test_other_files_are_not_iperf3(text):
    assert_failed(one(text), "not iperf3")


def test_an_empty_file_says_so():
    assert_failed(one(" \n"), "empty")


# Odd files


@pytest.mark.parametrize("junk", ["warning: UDP block size {60000}\n", "^C", "\x1b[F", "^[[F", '{"a": \n'])
def test_junk_before_the_json_is_skipped(junk):
    assert parsed(junk + sample("tcp.json")) == parsed(sample("tcp.json"))


@both_formats
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_encodings(suffix, encoding):
    text = sample("tcp" + suffix)
    assert parse_output(text.replace("\n", "\r\n").encode(encoding)) == parsed(text)


@both_formats
def test_one_row_per_distinct_test(suffix):
    tcp, udp = sample("tcp" + suffix), sample("udp" + suffix)
    assert parsed(tcp + tcp + udp + tcp) == [one(tcp), one(udp)]


def test_documents_in_an_array_with_sorted_keys():
    texts = [sample("with_server_output.json"), sample("udp.json")]
    assert parsed(json.dumps([json.loads(text) for text in texts], sort_keys=True)) == list(map(one, texts))


def test_text_and_json_in_one_file():
    texts = [sample("tcp.txt"), sample("udp.json"), sample("reverse.txt")]
    assert parsed("".join(texts)) == list(map(one, texts))


def test_interleaved_clients_are_told_apart_by_title():
    first = sample("timestamps.txt")
    second = first.replace("flow1", "flow2").replace("248 KBytes/sec", "100 KBytes/sec")
    lines = [line for pair in zip(first.splitlines(), second.splitlines(), strict=True) for line in pair]
    assert [result.goodput_bps for result in parsed("\n".join(lines))] == [248 * 8192, 100 * 8192]


def test_repeated_keys_and_a_bare_nan():
    text = sample("tcp.json").replace('"cookie":', '"jitter": -nan, "jitter": nan, "cookie":')
    assert one(text) == one(sample("tcp.json"))
    assert_failed(one(re.sub(r'("bits_per_second":\s*)[\d.]+', r"\1nan", text)), "incomplete")


def test_json_stream():
    tcp, interrupted = as_events("tcp.json"), as_events("interrupted.json")
    assert parsed("".join(tcp + interrupted)) == parsed(sample("tcp.json") + sample("interrupted.json"))
    assert_failed(one("".join([*interrupted[:-2], interrupted[-1], interrupted[-2]])), "has terminated")
    assert_failed(one("".join(tcp[:-1])), "truncated")
    assert_failed(one("".join(tcp)[:-20]), "truncated")
    assert [result.status for result in parsed("".join(tcp) + interrupted[0][:50])] == ["valid", "failed"]


# Properties


@seeded
@given(st.sampled_from(SAMPLES), st.floats(0, 1))
def test_a_cut_never_changes_a_number(name, share):
    text = sample(name)
    whole = parsed(text)
    for result, original in zip(parsed(text[: int(share * len(text))]), whole, strict=False):
        assert result.status == "failed" or metrics(result) == metrics(original)


@seeded
@given(st.sampled_from(["parallel.json", "bidir.json", "parallel.txt"]), st.floats(0.1, 0.6))
def test_a_cut_off_test_fails_and_spares_the_next(name, share):
    text, following = sample(name), sample("udp" + Path(name).suffix)
    cut, result = parsed(text[: int(share * len(text))] + "\n" + following)
    assert_failed(cut, "truncated")
    assert result == one(following)


@seeded
@given(st.sampled_from(SAMPLES), st.floats(0, 1), st.integers(0, 200), st.binary(max_size=20))
def test_damage_never_raises(name, share, length, junk):
    data = sample(name).encode()
    at = int(share * len(data))
    results = parse_output(data[:at] + junk + data[at + length :])
    assert results
    for result in results:
        if result.status == "failed":
            assert_failed(result, "")


@pytest.mark.parametrize(
    "value", [None, True, -1, 10**400, float("inf"), "\ud800", [], {}], ids=lambda value: ascii(value)[:9]
)
def test_a_value_of_the_wrong_type_never_raises(value):
    document = json.loads(sample("tcp.json"))
    start, end = document["start"], document["end"]
    for parent in document, start, start["test_start"], end, end["sum_received"]:
        for key, original in list(parent.items()):
            parent[key] = value
            rates = {result.goodput_bps for result in parsed(json.dumps(document))}
            parent[key] = original
            assert rates <= {None, end["sum_received"]["bits_per_second"]}


# Other people's files, which are not part of the repository


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"other people's files are kept outside the repository, in ../shared/data/{name}")
    return SHARED / name


def read_table(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def test_public_samples_match_their_expected_answers():
    folder = shared("iperf3")
    expected = {}
    for row in read_table(folder / "expected.csv"):
        del row["doc"]
        if row not in expected.setdefault(row["file"], []):  # a repeated document is one test
            expected[row["file"]].append(row)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    assert set(expected) == files - {"expected.csv"}
    # The table was made when iperf 2 was refused.
    (row,) = expected["40_iperf2_not_iperf3.txt"]
    row.update(error="", protocol="TCP", streams="1", receiver_bps="196000000")
    for file, rows in expected.items():
        for row, result in zip(rows, parse_output((folder / file).read_bytes()), strict=True):
            assert result.status == ("failed" if row["error"] else "valid"), file
            assert row["error"] in result.reason, file
            assert [result.version, result.protocol, result.cc] == [
                row[column] or None for column in ("iperf_version", "protocol", "congestion_control")
            ], file
            assert [result.streams, result.goodput_bps, result.sender_bps, result.retransmits] == [
                float(row[column]) if row[column] else None
                for column in ("streams", "receiver_bps", "sender_bps", "retransmits")
            ], file


def test_paper_cs_logs_match_its_tables():
    archives = list(shared("upstream/sdatta97").rglob("*.tgz"))
    for table in shared("paper-c").glob("fabric_*.csv"):
        (archive,) = (path for path in archives if path.stem.endswith(table.stem.removeprefix("fabric_")))
        with tarfile.open(archive) as tar:
            logs = {Path(file.name).stem: tar.extractfile(file).read() for file in tar if file.isfile()}
        for row in read_table(table):
            name = "{buffer_kb}_{bandwidth_mbps}_{rtt_ms}_{trial}_{cc}".format(**row)
            (result,) = parse_output(logs[name])
            assert [result.goodput_bps / 1000, result.sender_bps / 1000, result.retransmits] == [
                float(row[column]) for column in ("goodput_kbps", "sender_kbps", "retransmits")
            ], name
            assert result.cc in (None, row["cc"]), name


# The command


def run(*arguments, **options):
    outcome = CliRunner().invoke(parse, [str(argument) for argument in arguments], **options)
    return outcome, list(csv.DictReader(io.StringIO(outcome.stdout)))


def test_a_failed_test_is_a_row_and_not_an_error():
    outcome, (good, bad, other) = run(
        FIXTURES / "tcp.txt", FIXTURES / "interrupted.json", FIXTURES / "README.md"
    )
    assert outcome.exit_code == 0
    assert tuple(good) == COLUMNS
    line = ",".join(list(good.values())[1:])
    assert line.rstrip(",") == "iperf3,valid,,2030000,0,2030000,1,1,3.12,TCP,1,bbr,forward"
    assert (bad["status"], bad["goodput_bps"], bad["retransmits"]) == ("failed", "", "")
    assert (other["tool"], other["reason"]) == ("", "not iperf3 output, iperf 2 output or a LAMMPS log")


def test_tests_on_standard_input_are_numbered():
    _, rows = run("-", input=sample("tcp.json") + sample("udp.json"))
    assert [(row["file"], row["test"]) for row in rows] == [("stdin", "1"), ("stdin", "2")]


def test_a_name_that_the_locale_cannot_print_is_escaped(tmp_path):
    path = tmp_path / "zoë.txt"
    path.write_text(sample("tcp.txt"))
    assert "zo\\xeb.txt,iperf3,valid" in CliRunner(charset="ascii").invoke(parse, [str(path)]).stdout


def test_unreadable_files_do_not_stop_the_others(tmp_path):
    large = tmp_path / "large.json"
    with large.open("wb") as stream:
        stream.truncate(LIMIT_MIB * 2**20 + 1)
    outcome, rows = run(tmp_path / "absent.json", tmp_path, large, FIXTURES / "tcp.json")
    assert [row["status"] for row in rows] == ["valid"]
    assert isinstance(outcome.exception, BadInput)
    for part in "absent.json: cannot be read", "is a folder", f"large.json: is over the limit of {LIMIT_MIB}":
        assert part in str(outcome.exception)
