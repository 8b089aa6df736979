"""No row is filed under another set-up. The tables here are synthetic."""

import itertools
from functools import cache

import pytest
from support import plan_of

from fabrepro.cli.records import COLUMNS
from fabrepro.core.errors import BadInput
from fabrepro.core.table import as_csv
from fabrepro.record import upgrade
from fabrepro.record.evidence import evidence_of
from fabrepro.record.importing.reading import read_table
from fabrepro.record.manifest import Imported

FIXED = """
topology: {builder: line, rate: 50Mbit, rtt: 40ms, buffer: 64KiB}
workload: {kind: iperf3, duration: 20s, flows: [{cc: $cc}]}
sweep: {cc: [reno, bbr1]}
"""
BY_RTT = FIXED.replace("40ms", "$rtt").replace("sweep: {", "sweep: {rtt: [20ms, 40ms, 80ms], ")
BY_LOSS = FIXED.replace("64KiB", "64KiB, loss: $loss").replace("sweep: {", "sweep: {loss: [0%, 0.02%, 2%], ")
MIXED = FIXED.replace("[{cc: $cc}]", "[{cc: reno, count: 3}, {cc: bbr1}]").partition("sweep")[0]
LAMMPS = """
topology: {builder: single_node}
workload: {kind: lammps, benchmark: lj, ranks: $ranks}
sweep: {ranks: [1, 2]}
"""
plan = cache(plan_of)


def read(table, study=FIXED, reader=read_table, **options):
    return reader(table.encode(), "t.csv", Imported(file="t.csv", **options), plan(study))


def table_of(headings, *values):
    """Return a row for each combination of the values, each with a goodput of its own."""
    rows = (",".join(map(str, (*row, 10 + n / 8))) for n, row in enumerate(itertools.product(*values)))
    return "\n".join((f"{headings},goodput_mbps", *rows))


def refusal(table, study=FIXED, **options):
    with pytest.raises(BadInput) as caught:
        read(table, study, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("heading", "harmless", "telling", "cause"),
    [
        ("exit_code", 0, 1, "may have failed"),
        ("ReturnCode", "0.0", -9, "may have failed"),
        ("outcome", "done", "FAILED", "may have failed"),
        ("comment", "no error", "iperf3: error - unable to connect", "may have failed"),
        ("netem", "delay 20ms", "delay 100ms", "says 'delay 100ms'"),
        ("notes", "50 Mbit/s link with 0% loss", "with 2% loss", "says '2% loss'"),
        ("netem", "loss random 0%", "loss random 5%", "says 'loss random 5%'"),
        ("notes", "packet loss of 0%", "packet loss of 5%", "says 'loss of 5%'"),
        ("file", "run_50mbit_40ms.json", "run_50mbit_200ms.json", "says '_200ms.'"),
        ("cmd", "iperf3 -c h", "iperf3 -c h -C vegas", "-C vegas'"),
        ("cmd", "iperf3 -c h -P 1", "iperf3 -c h -P 4", "-P 4'"),
        ("cmd", "iperf3 -c h -J", "iperf3 -c h -u", "-u'"),
        ("notes", "queue droptail", "queue fq_codel", "says 'queue fq_codel'"),
        ("notes", "a large buffer", "buffer 3 packets", "says 'buffer 3 packets'"),
        ("source", "not simulated", "ns-3", "may not be measurements"),
        ("file", "bw50mbit_rtt40ms.json", "bw10mbit_rtt40ms.json", "says 'bw10mbit'"),
    ],
)
def test_an_unread_field_that_tells_of_a_failure_or_another_path_is_refused(
    heading, harmless, telling, cause
):
    assert len(read(table_of(f"cc,{heading}", ["reno", "bbr1"], [harmless])).runs) == 2
    table = table_of(f"cc,{heading}", ["reno", "bbr1"], [telling])
    assert cause in refusal(table)
    assert len(read(table, ignored=[heading]).runs) == 2


def test_a_title_is_held_to_the_cells_and_a_column_of_units_is_refused():
    table = table_of("cc", ["reno", "bbr1"])
    assert len(read(f"Results at 50 Mbit/s link rate and RTT 41 ms\n{table}").runs) == 2
    assert "t.csv:1: this line says 'delay 200ms'" in refusal(f"# netem: delay 200ms\n{table}")
    assert "--set origin=simulated" in refusal(f"# Simulation results\n{table}")
    marked = read(f"# Simulation results\n{table}", constants={"origin": "simulated"})
    assert {run.origin for run in marked.runs} == {"simulated"}
    assert "'Unit' gives units" in refusal(table_of("cc,Unit", ["reno"], ["Mbits/sec", "MBytes/sec"]))


@pytest.mark.parametrize(
    ("heading", "of_runs", "of_parts"),
    [
        ("src_port", [5201] * 3, [50000, 50001, 50002]),
        ("Date", [45730, 45731, 45732], [45730.5, 45730.50001, 45730.50002]),
        ("timestamp", [0, 25, 50], [1, 2, 3]),
        ("timestamp", ["10:00:00", "10:00:30", "10:01:00"], ["10:00:00", "10:00:01", "10:00:02"]),
        ("date", ["2025-01-02"] * 3, [f"2025-01-02T10:00:0{second}" for second in range(3)]),
    ],
)
def test_the_flows_or_seconds_of_one_run_are_not_taken_for_repeats(heading, of_runs, of_parts):
    assert len(read(table_of(f"cc,{heading}", ["reno"], of_runs)).runs) == 3
    assert "Give each run one row" in refusal(table_of(f"cc,{heading}", ["reno"], of_parts))


@pytest.mark.parametrize(
    ("heading", "right", "wrong", "name"),
    [
        ("rtt_ms", 40, 20, "rtt"),
        ("RTT (ms)", 40, 20, "rtt"),
        ("Base RTT(ms)", 40, 20, "rtt"),
        ("baseRttMs", 40, 20, "rtt"),
        ("round-trip time in s", 0.04, 0.02, "rtt"),
        ("one_way_delay_ms", 20, 40, "rtt"),
        ("loss_pct", 0, 2, "loss"),
        ("Packet loss %", 0, 2, "loss"),
        ("bw_mbps", 50, 100, "rate"),
        ("bw", "50Mbit", "1Gbit", "rate"),
        ("Link speed [Gbit/s]", 0.05, 1, "rate"),
        ("CAPACITY_MBPS", 50, 10, "rate"),
        ("queue_size_KiB", 64, 32, "buffer"),
        ("buffer (x BDP)", 0.262144, 1, "buffer"),
        ("MTU", 1500, 9000, "mtu"),
        ("aqm", "none", "fq-codel", "queue"),
        ("qdisc", "pfifo", "cake", "queue"),
        ("ECN", "no", 1, "ecn"),
        ("jitter_ms", 0, 5, "jitter"),
        ("test_duration_sec", 20.1, 60, "duration"),
        ("proto", "TCP", "UDP", "protocol"),
        ("num_flows", 1, 4, "streams"),
        ("parallel", 1, 4, "streams"),
        ("direction", "forward", "reverse", "direction"),
        ("reverse", "false", "true", "reverse"),
        ("tool", "iperf3", "netperf", "tool"),
        ("cca", "TCP Reno", "vegas", "cc"),
    ],
)
def test_a_setting_is_checked_whether_it_is_fixed_or_a_default(heading, right, wrong, name):
    assert [run.is_valid for run in read(table_of(f"cc,{heading}", ["reno"], [right])).runs] == [True]
    assert name in refusal(table := table_of(f"cc,{heading}", ["reno"], [wrong])).splitlines()[0]
    assert len(read(table, ignored=[heading.upper()]).runs) == 1


@pytest.mark.parametrize(
    ("heading", "field"),
    [
        ("goodput_Mbps", 12),
        ("Throughput [Mbit/s]", 12),
        ("avg_tput_kbit_s", 12000),
        ("Goodput in Gb/s", 0.012),
        ("throughput (Mbyte/s)", 1.5),
    ],
)
def test_a_result_is_read_in_the_unit_of_its_heading(heading, field):
    table = f"Algorithm,{heading}\nBBRv1,{field}"
    for columns in ({}, {"goodput": heading}):
        [run] = read(table, columns=columns).runs
        assert (run.cell.values["cc"], run.judgement.metrics["goodput_bps"]) == ("bbr1", 12e6)


@pytest.mark.parametrize(
    ("table", "offered"),
    [
        ("cc,bandwidth_mbps\nreno,12", "--column rate=bandwidth_mbps or --column goodput=bandwidth_mbps"),
        ("cc,goodput_kBps\nreno,12", "--column goodput=goodput_kBps:Kbyte/s for bytes"),
        (table_of("cc,delay_ms", ["reno"], [40]), "--column one_way_delay=delay_ms"),
        (table_of("cc,rtt", ["reno"], [0.04]), "With --column rtt=rtt:s, 1 of 1"),
        (table_of("cc,buffer_kb", ["reno"], [64]), "With --column buffer=buffer_kb:KiB, 1 of 1"),
        (table_of("cc,buffer (KB)", ["reno"], [64]), "64,000 B = 64KB (the nearest has 65,536 B = 64KiB)"),
        (table_of("cc,time_s", ["reno"], [1, 2]), "--column duration=time_s"),
        (table_of("cc,threads", ["reno"], [2]), "threads 2, which the study does not set"),
        (table_of("cc,tso", ["reno"], ["off"]), "--ignore tso"),
        (table_of("cc,flow_id", ["reno"], [1, 2]), "--ignore flow_id"),
        (table_of("cc,valid", ["reno"], ["no"]), "--column status=valid"),
        (table_of("cc,label", ["reno"], ["udp"]), "'label' looks like a setting"),
        (table_of("cc,Laufzeit (ms),run", ["reno"], [5], [1, 2]), "'Laufzeit (ms)' looks like a setting"),
        (table_of("cc,nic,run", ["reno"], "ab", [1, 2]), "'nic' splits the rows of a cell into groups"),
        (table_of("cc,note", ["reno"], ["", "x", "Mean"]), "t.csv:4: this row is labelled 'Mean'"),
        (table_of("cc,trial", ["reno"], [1, 2, "avg"]), "t.csv:4: trial: 'avg' is not a number"),
        (table_of("cc,,run", ["reno"], [80], [1, 2]), "column 2 has no heading"),
        ("cc,rtt_ms,goodput_mbps\nreno,20,5\nreno,,6\nreno,40,7", "line 3 gives no rtt"),
        (table_of("cc,rtt_ms", ["reno"], [40, 40, 41, 40]), "scatter as measured ones do"),
    ],
)
def test_what_could_be_another_set_up_is_refused_with_a_hint(table, offered):
    assert offered in refusal(table)


def test_results_and_remarks_beside_the_runs_are_only_named():
    headings = "cc,Date,Time,operator,sender_kbps,goodput_std,cpu_util,log file,mss,run"
    table = table_of(
        headings, ["reno"], ["2024-03-01"], ["10:30"], "A", [9], [1], [3], ["a.log"], [""], [1, 2, 3, 4]
    )
    reading = read(table)
    assert len(reading.runs) == 4 and reading.used == {0, 9, 10}


def test_an_option_does_not_hide_a_column_that_says_otherwise():
    table = table_of("cc,rtt_ms,delay", ["reno"], [80], [40])
    assert "80 ms here, and 40 ms by another" in refusal(table, columns={"rtt": "delay:ms"})
    assert "80 ms here, and 40 ms by another" in refusal(table, constants={"rtt": "40ms"}, ignored=["delay"])


def test_a_reading_that_would_move_rows_to_other_cells_is_questioned():
    table = table_of("cc,p", ["reno"], [0, 0.0002, 0.02])
    assert "With --column loss=p:fraction, 3 of 3" in refusal(table, BY_LOSS, columns={"loss": "p"})
    assert "With --column loss=p:fraction, 3 of 3" in refusal(table, BY_LOSS, columns={"loss": "p:%"})
    right = read(table, BY_LOSS, columns={"loss": "p:fraction"})
    assert [run.cell.columns["loss_fraction"] for run in right.runs] == [0, 0.0002, 0.02]
    confirmed = read(table, BY_LOSS, columns={"loss": "p:%"}, leave_out=True)
    assert confirmed.left_out == 1 and "Is it misread?" in confirmed.notes[-1]

    delays = table_of("cc,delay_ms", ["reno"], [10, 20, 40])
    assert "--column one_way_delay=delay_ms:ms" in refusal(delays, BY_RTT, columns={"rtt": "delay_ms"})


def test_rows_of_a_wider_sweep_are_left_out_with_a_note():
    reading = read(table_of("cc,rtt_ms,run", ["reno"], [20, 38, 160], [1, 2]), BY_RTT)
    assert len(reading.runs) == 2
    assert "4 of 6 rows fit no cell" in (message := " ".join(reading.notes)) and "rtt 160 ms" in message

    zeros = read(table_of("cc,loss (%)", ["reno"], [0, 0.0002]), BY_LOSS)
    assert zeros.left_out == 1 and "Is it misread?" in zeros.notes[-1]


def test_one_algorithms_row_is_no_run_of_a_mix():
    assert "no cell has cc reno" in refusal(table_of("cc", ["reno"]), MIXED)
    assert "no cell has reno_flows 1" in refusal(table_of("n_reno", [1]), MIXED)
    assert len(read(table_of("cc,flows,n_reno", ["Reno vs BBR1"], [4], [3]), MIXED).runs) == 1


def test_a_setting_gives_the_swept_name_that_it_takes():
    study = BY_RTT.replace("$rtt", "$far").replace("{rtt: [", "{far: [")
    [run] = read(table_of("cc,rtt_ms", ["reno"], [80]), study).runs
    assert run.cell.columns["far_s"] == 0.08


def test_a_swept_version_is_told_from_the_release_of_iperf():
    study = FIXED.replace("$cc", "$version").replace("{cc: [", "{version: [")
    for table in (table_of("version", ["bbr1"]), table_of("version,cc", ["3.16"], ["bbr1"])):
        assert [run.cell.values["version"] for run in read(table, study).runs] == ["bbr1"]


def test_two_logs_may_share_a_rounded_figure_but_not_a_long_one():
    table = "file,cc,goodput_bps\na.txt,reno,{0}\nb.txt,reno,{0}"
    assert len(read(table.format(2620000)).runs) == 2
    assert "could be a repeat or a copy" in refusal(table.format(2621873))


def test_what_parse_prints_is_checked():
    row = {"file": "a.json", "tool": "iperf3", "status": "valid", "goodput_bps": 4e7, "sender_bps": 4.1e7}
    row |= {"duration_s": 20, "test": 1, "version": "3.16", "protocol": "TCP", "streams": 1, "cc": "reno"}
    assert read(as_csv(COLUMNS, [row | {"direction": "forward"}])).runs[0].is_valid
    message = refusal(as_csv(COLUMNS, [row | {"direction": "bidir", "streams": 2}]))
    assert "streams 2" in message and "direction bidir" in message

    row = {
        "file": "a.log",
        "tool": "lammps",
        "loop_time_s": 1,
        "ranks": 2,
        "procs": 2,
        "timesteps_per_s": 100,
    }
    assert read(as_csv(COLUMNS, [row]), LAMMPS).runs[0].is_valid
    assert "procs 8" in refusal(as_csv(COLUMNS, [row | {"procs": 8}]), LAMMPS)
    assert "threads 4" in refusal("np,OMP threads,loop time (s)\n2,4,1", LAMMPS)


def test_rows_with_one_repeat_number_may_be_samples_of_one_run_and_are_refused():
    with pytest.raises(BadInput, match="have the same repeat number"):
        read(table_of("cc,trial", ["reno"], (1, 1, 1, 1)))


@pytest.mark.parametrize("numbers", [(0, 1, 2, 3), (7, 8, 9, 10), ("", 1, "", 2), "abcd"])
def test_every_valid_row_counts_whatever_its_number(numbers):
    [cell] = evidence_of(read(table_of("cc,trial", ["reno"], numbers)).runs).values()
    assert sorted(cell.values("goodput_bps")) == [10e6, 10.125e6, 10.25e6, 10.375e6]


@pytest.mark.parametrize(
    ("extra", "fields", "doubted"),
    [
        ("trial", (7, 3), 0),
        ("rtt_ms", (40, 40), 0),
        ("rtt_ms", (40, 160), 1),
        ("protocol", ("udp", "udp"), 2),
    ],
)
def test_a_table_of_the_first_release_keeps_its_runs_and_wrong_ones_decide_nothing(extra, fields, doubted):
    table = f"cc,{extra},goodput_bps\nreno,{fields[0]},1e6\nbbr1,{fields[1]},2e6\nBBRv1,{fields[0]},3e6"
    reading = read(table, reader=upgrade.read_again)
    assert [(run.line, run.stored.repeat, run.is_valid) for run in reading.runs] == [
        (2, 1, True),
        (3, 1, True),
    ]
    assert sum(bool(cell.obstacles) for cell in evidence_of(reading.runs).values()) == doubted
    assert ("would not pass today's checks" in reading.notes[0]) == bool(doubted)


def test_the_first_release_took_one_algorithms_row_for_a_run_of_a_mix():
    [run] = read("cc,goodput_bps\nreno,1e6", MIXED, upgrade.read_again).runs
    assert run.is_valid and run.obstacles["goodput_bps"] == upgrade.IN_DOUBT


def test_a_count_of_retransmissions_that_wrapped_around_is_no_measurement():
    runs = read(table_of("cc,retransmits", ["reno"], [12, 2**32 - 1])).runs
    assert [run.is_valid for run in runs] == [True, False] and "wrapped around" in runs[1].judgement.reason
