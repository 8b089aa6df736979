"""A table's rows as runs, however the file was saved. The tables here are synthetic."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LOSS_STUDY, plan_of

from fabrepro.claims.measures import Measurer
from fabrepro.claims.verdicts import judge_claims
from fabrepro.core.errors import BadInput
from fabrepro.plan.cell import metrics_of
from fabrepro.record import published
from fabrepro.record.evidence import evidence_of
from fabrepro.record.importing.columns import split
from fabrepro.record.importing.reading import read_table
from fabrepro.record.manifest import Imported

TABLE = """\
cc,loss_fraction,repeat,goodput_bps
cubic,0.02,1,2500000.5
cubic,0,1,19000000
bbr1,0.02,1,17250000
"""
READ = [("cubic", 0.02, 1, 2500000.5), ("cubic", 0, 1, 19e6), ("bbr1", 0.02, 1, 17.25e6)]
GROUPS = """
topology: {builder: line, rate: 10Mbit, rtt: 40ms, buffer: $buffer}
workload: {kind: iperf3, duration: 8s, flows: [{name: a, cc: bbr1, count: $k}, {name: b, cc: cubic}]}
sweep: {k: [0, 2], buffer: [1bdp, 2bdp]}
"""
_plan = cache(plan_of)


def read(table, study=LOSS_STUDY, **options):
    raw = table if isinstance(table, bytes) else table.encode()
    return read_table(raw, "t.csv", Imported(file="t.csv", **options), _plan(study))


def meaning(reading):
    return [
        (*run.cell.columns.values(), run.stored.repeat, run.judgement.metrics["goodput_bps"])
        for run in reading.runs
    ]


SAVED = {
    "plain": TABLE,
    "BOM and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "UTF-16 and tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": TABLE.replace("0.02", '"0,02"').replace("2500000.5", '"2500000,5"'),
    "grouped": TABLE.replace("2500000.5", '"2,500,000.5"').replace("19000000", "19 000 000"),
    "title rows": "sep=,\nResults, March (cc),,\n,,,\n" + TABLE + "\n,,,\n",
    "another code page": ("Mesures d'été\n" + TABLE).encode("cp1252"),
    "letter case": TABLE.upper(),
    "joined": TABLE.replace("bbr1", TABLE.splitlines()[0] + "\nbbr1"),
    "padded": TABLE.replace(",", " , ").replace("\n", ",,\n"),
    "units in fields": TABLE.replace("_fraction", "")
    .replace("0.02", "2%")
    .replace("17250000", "17.25 Mbit/s"),
    "units in headings": "CC,Loss (%),Repeat,Goodput [Mbit/s]\n"
    "cubic,2,1,2.5000005\ncubic,0,1,19\nbbr1,2,1,1.725E1",
}


@pytest.mark.parametrize("table", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(table):
    assert meaning(read(table)) == READ


def test_other_columns_are_mapped_with_their_units():
    table = "algo,trial,Mb,note\nBBR,1,17.25,x\ncubic,1,2.5,y\n"
    columns = {"cc": "algo", "repeat": "trial", "goodput": "mb:Mbit"}
    reading = read(table, columns=columns, constants={"loss": "2%"}, words={"bbr": "bbr1"})
    assert meaning(reading) == [("bbr1", 0.02, 1, 17.25e6), ("cubic", 0.02, 1, 2.5e6)]
    assert reading.notes == ["Columns not used: note."]


@pytest.mark.parametrize(
    ("table", "line", "cause"),
    [
        ("", 1, "the file is empty"),
        (TABLE.splitlines()[0], 1, "no rows under its header"),
        (TABLE.replace("goodput_bps", "score"), 1, "no column is one of the study's metrics"),
        (TABLE.replace("goodput_bps", "goodput"), 2, "goodput: '2500000.5' has no unit"),
        (TABLE.replace("repeat", "Goodput (Mbit)"), 1, "both give goodput"),
        (TABLE.replace("bbr1", "bbr"), 4, "'bbr' means version 1 on some kernels"),
        (TABLE.replace("19000000", "fast"), 3, "'fast' is not a number"),
        (TABLE.replace("19000000", "19ms"), 3, "wrong unit"),
        (TABLE.replace("2500000.5", "2500000,5"), 2, "has 5 fields, and the header 4"),
        (TABLE.removesuffix(",1,17250000\n"), 4, "has 2 fields"),
        (TABLE + 'cubic,"0', 5, "this is not CSV"),
        (TABLE.replace("2500000.5", '"2500000,5"'), 2, "different decimal marks"),
        ("cc;loss (%);goodput (Mbit)\ncubic;2;1.234\n", 2, "'1.234' the mark could be"),
        (TABLE + "cubic,0,1,19000000\n", 5, "line 3 have the same repeat number"),
        ("cc,loss,goodput_bps\ncubic,0,5\ncubic,0,5\n", 3, "could be a repeat or a copy"),
        ("cc,loss,goodput (MB/s)\ncubic,0,5\n", 2, "'MB/s' is no clear unit"),
        ("cc,loss,goodput_bps,origin\ncubic,0,5,ns-3\n", 2, "'ns-3' is none of measured"),
        ("goodput_bps,cc,loss\n#DIV/0!,cubic,0\n", 2, "is not a number"),
        (TABLE + "cubic,0,1.5,5\n", 5, "does not number a run"),
        ("cc,goodput_bps\ncubic,5\n", 2, "does not give loss"),
        ("cc,loss,rtt,goodput_bps\ncubic,0,80ms,5\n", 2, "no cell has rtt 80 ms"),
        ("cc,loss,duration,goodput_bps\ncubic,0,60s,5\n", 2, "no cell has duration 60 s"),
        ("cc,loss,site,goodput_bps\ncubic,0,A,5\ncubic,0,B,6\n", 3, "differ in site"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_by_name(table, line, cause):
    with pytest.raises(BadInput, match=f"^t.csv:{line}: .*{cause}"):
        read(table)


@pytest.mark.parametrize(("decimal", "goodput"), [("point", 1234), ("comma", 1234e3)])
def test_the_decimal_mark_can_be_given(decimal, goodput):
    assert meaning(read("cc;loss;goodput (kbit)\ncubic;0;1.234\n", decimal=decimal))[0][-1] == goodput


@settings(derandomize=True, max_examples=60)
@given(st.integers(0, 10**12), st.integers(0, 999), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_keep_their_value(whole, part, marks):
    field = f"{whole:,}".replace(",", marks[0]) + f"{marks[1]}{part}"
    assert split(field, marks[1]) == (f"{whole}.{part}", "")


def test_a_row_that_fits_two_experiments_is_refused():
    with pytest.raises(BadInput, match="fits experiment one as well as two"):
        read(TABLE, LOSS_STUDY + "experiments: {one: , two: }")
    assert (
        len(read(TABLE, LOSS_STUDY + "experiments: {one: , two: }", constants={"experiment": "two"}).runs)
        == 3
    )


def test_rows_outside_the_study_are_counted():
    reading = read(TABLE + "reno,0,1,5\n")
    assert meaning(reading) == READ
    assert "1 of 4 rows fit no cell of the study. On line 5, no cell has cc reno" in reading.notes[0]


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ("2,6,3,", "valid", ""),
        ("2,8,4,", "valid", "flagged: the flows sum to 12 Mbit/s, above the link's 10 Mbit/s"),
        ("2,1,11,", "invalid", "the goodput of a flow is 11 Mbit/s, above the link's 10 Mbit/s"),
        ("0,1,5,", "invalid", "the group a has no flows, and yet a goodput"),
        ("2,-1,5,", "invalid", "a_goodput_bps is -1e+06, which cannot be"),
        ("2,inf,5,", "invalid", "a_goodput_bps is inf, which cannot be"),
        ("2,6,3,1.4", "invalid", "jain is 1.4, and cannot be above 1"),
        ("2,NA,,", "failed", "the row has no result"),
    ],
)
def test_impossible_values(fields, status, reason):
    [run] = read(f"buffer_bytes,k,a_goodput (Mbit),b_goodput (Mbit),jain\n50000,{fields}\n", GROUPS).runs
    assert run.judgement.status == status and run.judgement.reason.startswith(reason)
    assert bool(run.judgement.metrics) == (status == "valid")


def test_figures_that_contradict_each_other():
    [run] = read("buffer_bdp,k,a_goodput (Mbit),a_per_flow (Mbit)\n2,2,8,0.4\n", GROUPS).runs
    assert run.judgement.status == "invalid" and "other figures give 4e+06" in run.judgement.reason


@pytest.mark.parametrize(
    ("gaps", "verdict", "lean"), [(1, "supported", "for"), (2, "undecided", "for"), (5, "undecided", None)]
)
def test_a_cell_with_many_gaps_decides_nothing(gaps, verdict, lean):
    table = "cc,loss,repeat,goodput_bps,retransmits\n" + "".join(
        f"cubic,{loss},{n},{'NA' if loss and n < gaps else 19e6 + n},7\n"
        for loss in (0, "2%")
        for n in range(5)
    )
    plan = plan_of(LOSS_STUDY)
    result = judge_claims(plan, Measurer(evidence_of(read(table).runs), metrics_of(plan.cells), {}))[1]
    assert (result.verdict, result.lean) == (verdict, lean)


def test_metrics_that_follow_from_the_columns_are_filled_in():
    [run] = read("buffer_bdp,k,a_per_flow (Mbit),b_goodput (Mbit)\n2,2,3,2\n", GROUPS).runs
    found = run.judgement.metrics
    assert (found["goodput_bps"], found["a_share_fraction"], found["a_link_share_fraction"]) == (
        8e6,
        0.75,
        0.6,
    )


@pytest.mark.parametrize(
    ("column", "field", "reason"),
    [
        ("origin", "simulated", "not a measurement"),
        ("measured_s", "2", "for 2 s, not 8 s"),
        ("ping_rtt", "200ms", "on a path of 40 ms"),
        ("status", "Invalid", ""),
    ],
)
def test_what_is_not_the_run_asked_for_is_no_evidence(column, field, reason):
    [run] = read(f"cc,loss,goodput_bps,{column}\ncubic,0,5,{field}\n").runs
    assert run.judgement.status == "invalid" and reason in run.judgement.reason


def test_a_run_that_broke_off_counts_against_its_cell():
    table = "cc,loss,status,duration_s,goodput_bps\n" + "".join(
        f"cubic,2%,{status},{seconds},1e6\n"
        for status, seconds in [("valid", 8), ("valid", 4), ("failed", 4), ("failed", 60)]
    )
    assert [run.judgement.status for run in read(table).runs] == ["valid", "failed"]


def test_a_swept_word_is_never_a_missing_value():
    study = GROUPS.replace("$buffer", "1bdp").replace("buffer: [1bdp, 2bdp]", "mode: [none, big]")
    study = study.replace("duration: 8s,", "duration: 8s, commands: {tool: {run: [echo, $mode]}},")
    table = "k,mode,goodput_bps\n2,None,1e6\n2,big,2e6\n2,n/a,3e6\n"
    assert [run.cell.values["mode"] for run in read(table, study).runs] == ["none", "big"]
    assert len(read(table, study, words={"n/a": "none"}).runs) == 3


def test_a_published_row_goes_to_its_own_experiment_or_is_refused():
    cells = plan_of("""
topology: {builder: line, rate: 50Mbit, rtt: $rtt, buffer: 1bdp}
sweep: {rtt: [10ms]}
experiments:
  a: {workload: {kind: iperf3, duration: 10s, flows: [{cc: cubic}]}}
  b: {workload: {kind: iperf3, duration: 10s, flows: [{cc: bbr1}]}}
""").cells
    row = {"rtt_s": 0.01, "goodput_bps": 1.0}
    assert list(published._matched([row | {"experiment": "a"}], cells)) == [cells[0].id]
    with pytest.raises(ValueError, match="fits the experiments a and b"):
        published._matched([row], cells)
