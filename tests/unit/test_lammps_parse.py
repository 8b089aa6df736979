"""The LAMMPS log parser, and `fabrepro parse` on its logs."""

import csv
import io
import random
import re
import time
from dataclasses import replace
from decimal import Decimal

import pytest
from support import ROOT, SHARED, fabrepro, rows

from fabrepro.workloads.lammps.log import Loop, is_lammps, parse_log
from fabrepro.workloads.lammps.log_tables import SECTIONS

VERSION = "22 Jul 2025 - Update 4"
START = f"""\
LAMMPS ({VERSION})
  using 2 OpenMP thread(s) per MPI task
  1 by 1 by 2 MPI processor grid
"""
THERMO = """\
Per MPI rank memory allocation (min/avg/max) = 3.137 | 3.137 | 3.137 Mbytes
   Step          Temp          TotEng         Press
         0   1.44          -4.6176881     -5.0221006
        10   1.1347688     -4.6166043     -2.6072847
"""
LOOP_TIME = "Loop time of 0.25 on 4 procs for 10 steps with 500 atoms\n"
SUMMARY = """
Performance: 17280.000 tau/day, 40.000 timesteps/s, 20.000 katom-step/s
64.9% CPU use with 2 MPI tasks x 2 OpenMP threads

MPI task timing breakdown:
Section |  min time  |  avg time  |  max time  |%varavg|  %CPU | %total
-----------------------------------------------------------------------
Pair    | 0.21       | 0.22       | 0.23       |   0.0 |  62.3 | 88.00
Comm    | 0.01       | 0.01765    | 0.02       |   0.7 | 200.0 |  7.06
Other   |            | 0.01235    |            |       |       |  4.94

Thread timing breakdown (MPI rank 0):
Section |  min time  |  avg time  |  max time  |%varavg| %total
Pair    |    0.13167 |    0.14972 |    0.16776 |   3.6 | 61.05
Neigh   |   0.066434 |   0.070721 |   0.075008 |   1.6 | 17.29

Neighbor list builds = 1
Dangerous builds = 0
"""
END = "Total wall time: 0:00:01\n"
RUN = THERMO + LOOP_TIME + SUMMARY
SCREEN = START + RUN + END
LOG = START + "run 10\n" + RUN + END
OLD = """\
LAMMPS (1 Feb 2014)
  1 by 2 by 2 MPI processor grid
run 10
Memory usage per processor = 14.5 Mbytes
Step Temp TotEng
       0         1.44   -4.61
      10         0.75   -4.62
Loop time of 2 on 4 procs for 10 steps with 500 atoms

Kspce time (%) = 1.5 (75)
Outpt time (%) = 1e-06 (5e-05)
Other time (%) = 0.499999 (25)

Dangerous builds = 0
"""
GOOD = Loop(
    "valid",
    "",
    0.25,
    4,
    2,
    2,
    10,
    500,
    40,
    {"pair": 0.88, "comm": 0.0706, "other": 0.0494},
    -4.6166043,
    VERSION,
)
BARE = replace(GOOD, timesteps_per_s=None, shares={})
LOST = "ERROR: Lost atoms: original 500 current 2\nFor more information see err0008 (src/thermo.cpp:526)\n"


def parsed(text):
    return parse_log(text.encode())


def assert_failed(loop, cause):
    assert cause in loop.reason
    assert loop == Loop("failed", loop.reason, version=loop.version)


def assert_only_failed(text, cause):
    (loop,) = parsed(text)
    assert_failed(loop, cause)


# Whole loops


def test_a_log_and_the_screen_agree():
    assert parsed(LOG) == parsed(SCREEN) == parsed(LOG.replace(" ", "\xa0")) == [GOOD]


def test_the_old_format_needs_no_wall_time():
    shares = {"kspace": 0.75, "output": 5e-7, "other": 0.25}
    assert parsed(OLD) == [Loop("valid", "", 2, 4, 4, None, 10, 500, None, shares, -4.62, "1 Feb 2014")]
    (loop,) = parsed(OLD.replace("run 10", "run 10 post no").partition("\nKspce")[0])
    assert (loop.status, loop.shares) == ("valid", {})


def test_a_loop_takes_nothing_from_its_neighbours():
    no_setup = THERMO.partition("\n")[2].replace("TotEng", "PotEng")
    text = START + THERMO + LOOP_TIME + no_setup + LOOP_TIME + RUN + END
    assert parsed(text) == [BARE, replace(BARE, total_energy=None), GOOD]


def test_procs_alone_proves_neither_ranks_nor_threads():
    (loop,) = parsed(THERMO + LOOP_TIME + END)
    assert (loop.procs, loop.ranks, loop.threads, loop.version) == (4, None, None, "")


@pytest.mark.parametrize(
    "thermo",
    [
        "---- Step 0 ----- CPU = 0 (sec) ----\nTotEng = -1.0 Temp = 1.4\n"
        "---- Step 10 ----- CPU = 0.25 (sec) ----\nTotEng = -4.6166043 Temp = 1.1\nPress = 2\n",
        "---\nkeywords: ['Step', 'TotEng', ]\ndata:\n  - [0, -1, ]\n  - [10, -4.6166043, ]\n...\n",
        "TotEng Temp\n-1 1.4\nWARNING: Step TotEng\nStep done\n-4.6166043 1.1\n",
    ],
    ids=["multi", "yaml", "custom"],
)
def test_thermo_styles(thermo):
    text = SCREEN.replace(THERMO, thermo)
    assert parsed(text) == [GOOD]
    assert_only_failed(text.replace("-4.6166043", "-nan"), "TotEng is NaN")


def test_an_earlier_steps_energy_is_not_the_last():
    assert parsed(LOG.replace("-2.6072847", "-2.6 srun: noise")) == [replace(GOOD, total_energy=None)]


@pytest.mark.parametrize("printed", ["10 -6.3 1.13 5", "10\t-6.3\t1.13\t5", "        10   -6.3   1.13   5"])
def test_a_row_from_fix_print_is_not_thermos(printed):
    setup, header, first, last = THERMO.splitlines(keepends=True)
    start = f"{START}{printed}\n{setup}{header}{first}{printed}\n"
    halt = "Fix halt condition for fix-id h met on step 10 with value 10\n"
    assert parsed(start + halt + LOOP_TIME + SUMMARY + END) == [replace(GOOD, total_energy=None)]
    assert parsed(start + last + LOOP_TIME + SUMMARY + END) == [GOOD]


def test_a_printed_nan_or_table_fails_no_loop():
    assert parsed(SCREEN.replace("        10 ", "5 nan 1 1\n        10 ")) == [GOOD]
    assert parsed(START + "Step E\n0 -6.7\n" + RUN + "Step E\n10 -6.3\n" + END) == [GOOD]


def test_a_halted_loop_without_steps_has_no_last_energy():
    thermo = "Temp    TotEng\n1.4    -1\n1.1    -2\nFix halt condition for fix-id h met on step 10\n"
    assert parsed(SCREEN.replace(THERMO, thermo)) == [replace(GOOD, total_energy=None)]


def test_the_energy_is_the_sum_of_its_parts():
    thermo = "keywords: ['Step', 'KinEng', 'PotEng', ]\n  - [0, 2, -3, ]\n  - [10, 1.5, -6.1166043, ]\n"
    assert parsed(SCREEN.replace(THERMO, thermo)) == [GOOD]


@pytest.mark.parametrize("method", ["PRD", "TAD", "Hyper"])
def test_a_replica_methods_own_table_is_not_the_task_table(method):
    own = f"{method} stats:\n  Comm     time (%) = 0.1 (40)\n  Other    time (%) = 0.15 (60)\n\n"
    setup_only = "".join(THERMO.splitlines(keepends=True)[:3])
    assert parsed(START + setup_only + RUN.replace("MPI task timing", own + "MPI task timing") + END) == [
        GOOD
    ]
    assert parsed(OLD.replace("Kspce", own + "Kspce")) == parsed(OLD)


# Noise


@pytest.mark.parametrize(
    "line",
    [
        "# ERROR: Lost atoms (src/thermo.cpp:526)",
        "# written for LAMMPS (1 Feb 2014)",
        f"fix 1 all nve # {LOOP_TIME}",
        "variable ERROR equal 1",
        f'print "{LOOP_TIME.strip()}"\n{LOOP_TIME}',
        'print "ERROR: none (a.cpp:1)"\nERROR: none (a.cpp:1)',
        "ERROR: Unable to locate a modulefile for 'gcc'",
        "Step 1 is done",
    ],
)
def test_lines_that_only_look_like_results(line):
    assert parsed("\n".join([line, START, line, "run 10", RUN, line, END, line])) == [GOOD]


@pytest.mark.parametrize("label", ["[0] ", "[1,0]<stdout>:", " 0: "])
def test_rank_labels(label):
    assert parsed(re.sub(r"(?m)^", label, SCREEN)) == [GOOD]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_encodings(encoding):
    data = LOG.replace("\n", "\r\n").encode(encoding)
    assert is_lammps(data)
    assert parse_log(data) == [GOOD]


def test_concatenated_logs_share_nothing():
    assert parsed(LOG + OLD + SCREEN) == [GOOD, *parsed(OLD), GOOD]


@pytest.mark.parametrize("text", ["", "hello", "# LAMMPS (1 Feb 2014)", "ERROR: no (main.cpp:1)", END])
def test_other_files(text):
    assert not is_lammps(text.encode())
    assert_only_failed(text, "not a LAMMPS log" if text else "empty")


# Failures


def test_an_error_is_one_row_and_spares_finished_loops():
    first, second = parsed(START + RUN + THERMO + LOST + LOST + "Abort(1) on node 0\n")
    assert first == GOOD
    assert_failed(second, "ERROR: Lost atoms")
    assert parsed(START + THERMO + LOOP_TIME + LOST) == [BARE, second]


def test_an_error_before_the_banner():
    text = "ERROR on proc 0: Cannot open input script in.lj (src/lammps.cpp:565)\n"
    assert is_lammps(text.encode())
    assert_only_failed(text, "Cannot open input script")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("-5.0221006", "-nan", "Press is NaN"),
        ("-4.6166043", "inf", "TotEng is infinite"),
        ("        10 ", "WARNING: Wall time limit reached (src/timer.cpp:201)\n10 ", "timer timeout"),
        ("MPI task timing", "Stopping criterion = walltime limit reached\nMPI task timing", "timer timeout"),
        (RUN, "", "no loop"),
        ("run 10\n" + RUN, "New timer settings: timeout=00:00:00\nrun ${n}\nrun 10\n", "timer timeout"),
        ("        10 ", "WARNING: Lost atoms: original 500 current 2\n10 ", "Lost atoms"),
        (LOOP_TIME + SUMMARY, "Dangerous builds = 0\n", "timer off"),
        ("Comm ", "Pair ", "garbled"),
        ("Dangerous builds = 0\n" + END, "", "cut off"),
    ],
    ids=lambda text: text[:12],
)
def test_a_failed_loop_has_its_cause_and_no_metrics(old, new, cause):
    assert_only_failed(LOG.replace(old, new), cause)


@pytest.mark.parametrize("text", [START + RUN, RUN, START + RUN + "log next.log\n", THERMO + LOOP_TIME])
def test_finished_loops_need_no_wall_time(text):
    (loop,) = parsed(text)
    assert (loop.status, loop.loop_time_s) == ("valid", 0.25)
    assert ("no `Total wall time`" in loop.reason) == (SUMMARY in text)


@pytest.mark.parametrize("begun", ["run 10\n", "Setting up Verlet run ...\n", THERMO])
def test_a_log_that_ends_in_the_next_loop_is_cut_off(begun):
    first, second = parsed(START + RUN + begun)
    assert first == GOOD
    assert_failed(second, "cut off")


def test_a_log_without_loops_says_where_they_are():
    master = f"LAMMPS ({VERSION})\nRunning on 4 partitions of processors\nStep T0 T1 T2 T3\n0 0 1 2 3\n"
    assert_only_failed(master, "partitions' logs")
    assert_only_failed(master + END, "partitions' logs")
    assert_only_failed(master + LOST, "Lost atoms")
    assert_only_failed(START + "log melt.log\n", "to melt.log")


def test_atoms_that_were_lost_are_missing_from_later_loops_too():
    lossy = RUN.replace("        10 ", "WARNING: Lost atoms: original 500 current 2\n10 ")
    first, second, third = parsed(START + lossy + RUN + "clear\n" + RUN + END)
    assert_failed(first, "Lost atoms")
    assert_failed(second, "Lost atoms")
    assert third == GOOD


def test_quit_ends_a_log():
    assert parsed(START + RUN + "quit\n") == [GOOD]
    assert_failed(parsed(START + RUN + "quit 3\n")[1], "`quit 3`")


# Properties


def assert_cut_is_safe(data, at, tail=b""):
    whole, cut = parse_log(data), parse_log(data[:at] + tail)
    for number, loop in enumerate(cut):
        if loop.status == "valid":
            assert replace(loop, reason="") == whole[number], at
        else:
            assert_failed(loop, "")
    if at < data.rfind(b"Total wall time") or at < data.rfind(b"Dangerous builds"):
        assert cut[-1].status == "failed" or "no `Total wall time`" in cut[-1].reason, at


@pytest.mark.parametrize("text", [START + RUN + RUN + END, OLD], ids=["modern", "old"])
def test_no_cut_changes_a_number(text):
    for at in range(len(text)):
        assert_cut_is_safe(text.encode(), at)
        assert_cut_is_safe(text.encode(), at, b"\nERROR: job 7 was cancelled\n")


def test_a_cut_log_spares_the_next():
    for at in range(len(START), LOG.index("Dangerous builds")):
        *_, cut, last = parsed(LOG[:at] + SCREEN)
        assert_failed(cut, "cut off")
        assert last == GOOD


def test_damage_never_raises():
    generator, data = random.Random(1), (LOG + OLD).encode()
    for _ in range(1000):
        at = generator.randrange(len(data))
        junk = generator.choice([generator.randbytes(5), b"9" * 5000, b"e+999", b"\n", b"0"])
        assert parse_log(data[:at] + junk + data[at + generator.randrange(30) :])


@pytest.mark.parametrize("start", ["", "Pair ", "Performance: ", "run 1", "Loop time of ", "ERROR: "])
def test_long_lines_take_linear_time(start):
    lines = [
        start + piece * (90_000 // len(piece)) + "x\n" for piece in [*" -1|[", "1 ", "LAMMPS (1 May 2020"]
    ]
    began = time.process_time()
    assert parsed(START + THERMO + LOOP_TIME + "".join(lines) + END)
    assert time.process_time() - began < 2


# The command


def command(*files):
    return list(csv.DictReader(io.StringIO(fabrepro("parse", *files).stdout)))


def test_both_tools_in_one_call(tmp_path):
    (tmp_path / "log").write_text(START + RUN + LOST)
    (tmp_path / "notes").write_text("hello")
    (tmp_path / "empty").touch()
    good, bad, iperf3, other, empty = command(
        tmp_path / "log", ROOT / "tests/fixtures/iperf3/tcp.txt", tmp_path / "notes", tmp_path / "empty"
    )
    assert ",".join(list(good.values())[1:]) == (
        f"lammps,valid,,,,,,1,{VERSION},,,,,0.25,2,2,10,500,0.0706,,0.88,,,,,,0.0494,4,40,-4.6166043,"
    )
    assert {f"{section}_fraction" for section in SECTIONS} < set(good)
    assert (bad["tool"], bad["test"], bad["status"], bad["loop_time_s"]) == ("lammps", "2", "failed", "")
    assert (iperf3["tool"], iperf3["loop_time_s"]) == ("iperf3", "")
    assert (other["tool"], other["reason"]) == ("", "not iperf3 output, iperf 2 output or a LAMMPS log")
    assert (empty["tool"], empty["reason"]) == ("", "empty: there is no output")


# Other people's logs, which are not part of the repository

COLUMNS = {
    **{name: name for name in ("loop_time_s", "procs", "steps", "atoms", "timesteps_per_s")},
    "comm_pct": "comm_fraction",
    "kspace_pct": "kspace_fraction",
    "mpi_tasks": "ranks",
    "omp_threads": "threads",
}
# expected.csv leaves these empty, since it does not read the processor grid.
PROVED_BY_GRID = {
    ("upstream/log.26Jun12.spce.4", "1"): {"mpi_tasks": "4"},
    ("upstream/log.lj.1Feb14.gpu.4", "1"): {"mpi_tasks": "4"},
    ("local/multirun-timer-modes.log", "2"): {"mpi_tasks": "1", "omp_threads": "1"},
}


@pytest.fixture
def folder():
    if not (SHARED / "data/lammps").exists():
        pytest.skip("other people's logs are kept outside the repository, in ../shared/data/lammps")
    return SHARED / "data/lammps"


def test_public_logs_match_their_expected_answers(folder):
    logs = sorted(folder.glob("*/*"))
    printed = {(row["file"], row["test"]): row for row in command(*logs)}
    for answer in rows(folder / "expected.csv"):
        answer |= PROVED_BY_GRID.get((answer["file"], answer["run"]), {})
        file, number = str(folder / answer["file"]), int(answer["run"])
        if number:
            row = printed.pop((file, str(number)))
            assert (row["tool"], row["status"]) == ("lammps", "valid"), file
            for theirs, ours in COLUMNS.items():
                scale = 100 if theirs.endswith("_pct") else 1
                expected = Decimal(answer[theirs]) / scale if answer[theirs] else None
                assert (Decimal(row[ours]) if row[ours] else None) == expected, (file, ours)
        if answer["error"]:
            row = printed.pop((file, str(number + 1)))
            assert (row["tool"], row["status"], row["reason"]) == ("lammps", "failed", answer["error"])
            assert not any(row[column] for column in COLUMNS.values())
    (skipped,) = printed.values()  # it has no `Loop time`, so expected.csv has no row for it
    assert skipped["file"].endswith("multirun-timer-modes.log")
    assert "timer timeout" in skipped["reason"]


@pytest.mark.parametrize(
    ("name", "energy"),
    [
        ("upstream/log.15Jul25.eam.fixed.g++.4", -106640.77),
        ("upstream/log.15Jul25.rhodo.fixed.g++.4", -25290.7364),
        ("jureca/lj-32k.240procs.log", -4.6223613),
    ],
)
def test_public_logs_give_the_known_energies(folder, name, energy):
    assert parse_log((folder / name).read_bytes())[0].total_energy == energy


def test_no_cut_of_a_public_log_changes_a_number(folder):
    generator = random.Random(1)
    for log in sorted(folder.glob("*/*")):
        data = log.read_bytes()
        for at in generator.sample(range(len(data)), 50):
            assert_cut_is_safe(data, at)
