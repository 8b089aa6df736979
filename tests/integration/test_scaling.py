"""Test speed-up, Amdahl's law, and what too few cores do to a plan and its verdicts."""

import json
import re
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, fabrepro, plan_of, rows, verdicts

from fabrepro.claims.measures import Measurer
from fabrepro.claims.reasons import explain
from fabrepro.claims.verdicts import judge_claims
from fabrepro.core.errors import BadInput
from fabrepro.plan.cell import metrics_of
from fabrepro.plan.plan import make_plan
from fabrepro.record.contents import with_speedups
from fabrepro.record.evidence import Run, evidence_of
from fabrepro.record.importing.reading import read_table
from fabrepro.record.manifest import Imported, wording
from fabrepro.record.store import StoredRun
from fabrepro.report.sections import scaling
from fabrepro.study.load import load
from fabrepro.testbed.job import Facts
from fabrepro.testbed.topology import Capacity
from fabrepro.workloads.base import Judgement
from fabrepro.workloads.lammps.settings import BENCHMARKS, box

JURECA = SHARED / "data/lammps/jureca"
CLUSTER = Capacity({"head": 32, **{f"worker{n}": 16 for n in range(1, 5)}})
OWN = """
topology: {builder: single_node}
workload: {kind: lammps, benchmark: lj, ranks: $ranks}
sweep: {ranks: [1, 2, 4]}
repeats: 3
claims: [{id: efficient, says: It scales., where: ranks == 4, measure: {value: efficiency}, expect: ">= 50%"}]
profiles: {threaded: {workload: {threads: 2}}}
"""


def synthetic(cell, repeat, status="valid", attempt=1):
    """Return a run with made-up numbers, in which every conclusion about CPUs holds."""
    ranks = cell.counts["ranks"]
    noise = 1 + repeat / 100
    comm = ranks / (1000 if cell.settings.benchmark == "rhodo" else 200) * noise
    metrics = {
        "loop_time_s": (1 + 99 / ranks) * noise,
        "comm_fraction": comm,
        "comm_and_kspace_fraction": comm,
    }
    stored = StoredRun.model_construct(
        repeat=repeat, attempt=attempt, job=SimpleNamespace(topology=cell.topology)
    )
    return Run(cell, stored, Judgement(status, "", metrics), "simulated")


def judged(plan, runs=None):
    """Return the verdict and the reason of each claim, by default on three made-up runs of each cell."""
    runs = runs or [synthetic(cell, repeat) for cell in plan.chosen for repeat in (1, 2, 3)]
    measurer = Measurer(evidence_of(with_speedups(runs, plan)), metrics_of(plan.cells), {})
    return [
        (result.verdict, explain(result, plan, ["study"]).text) for result in judge_claims(plan, measurer)
    ]


def test_two_cores_cannot_decide_a_claim_about_96():
    plan = make_plan(load("lammps-scaling"), ()).limited_to(Capacity({"head": 2}))
    assert {cell.counts["ranks"] for cell in plan.chosen} == {1, 2}
    (first, why), second, third, (fourth, its_why) = judged(plan)
    assert first == "undecided" and "leans for" in why and "96 cores, and the machines have 2 cores" in why
    assert all(
        verdict == "undecided" and text.startswith("Untested: it needs gpu")
        for verdict, text in (second, third)
    )
    assert fourth == "partially supported" and "only 1 of the 8 cells" in its_why
    assert "1 machine stood in for 5" in its_why and "would settle it" not in its_why


def test_the_whole_cluster_is_still_a_stand_in_for_gpus():
    plan = make_plan(load("lammps-scaling"), ()).limited_to(CLUSTER)
    first, _, _, fourth = judged(plan)
    for verdict, why in (first, fourth):
        assert (
            verdict == "partially supported" and "CPU cores take the place" in why and "stood in" not in why
        )


def test_ranks_fill_the_nodes_in_order_and_gpus_keep_to_the_first():
    capacity = Capacity(CLUSTER.cores, gpus=8)
    plan = make_plan(load("lammps-scaling"), ["gpu"]).limited_to(capacity)
    commands = {
        tuple(map(str, cell.values.values())): " ".join(
            cell.workload.job("key", 1, cell.settings, cell.topology, Facts({}, {}, {}, capacity=capacity))
            .steps[-1]
            .argv
        )
        for cell in plan.chosen
    }
    assert commands["lj", "256000", "64"].startswith("fabrepro-mpirun head:32,worker1:16,worker2:16 1 lmp")
    on_gpus = {
        (key[2], key[-1]): command for key, command in commands.items() if key[0] == "lj" and len(key) > 3
    }
    assert re.search("head:8 1 .* -k on g 8 t 1 -sf kk -var x 10 -var y 10 -var z 10", on_gpus["kokkos", "8"])
    assert re.search("head:32 1 .* -sf gpu -pk gpu 4 ", on_gpus["gpu", "4"])
    assert not {("kokkos", "10"), ("gpu", "8")} & on_gpus.keys()


def test_fewer_nodes_never_stand_in_where_their_number_is_swept():
    text = "topology: {builder: mpi_cluster, workers: $n}\nsweep: {n: [1, 2]}\n"
    text += "workload: {kind: lammps, benchmark: lj}"
    assert [
        cell.columns for cell in plan_of(text).limited_to(Capacity({"head": 9, "worker1": 9})).chosen
    ] == [{"n": 1}]


def test_efficiency_is_against_the_smallest_cell_or_not_at_all():
    plan = plan_of(OWN)
    runs = [synthetic(cell, repeat) for cell in plan.cells for repeat in (1, 2, 3)]
    assert judged(plan, runs)[0][0] == "supported"
    assert judged(plan, runs[3:])[0][0] == "undecided"
    # If the smallest cell had too many failures, its valid runs may be a biased sample.
    assert judged(plan, [*runs, synthetic(plan.cells[0], 1, "invalid", 2)])[0][0] == "undecided"
    assert judged(plan_of(OWN, profile="threaded"))[0][0] == "partially supported"


def test_a_curve_has_one_problem_and_may_grow_its_cluster():
    plan = plan_of("""
topology: {builder: mpi_cluster, workers: $workers}
workload: {kind: lammps, benchmark: lj, ranks: $ranks, most_contention: $most}
sweep: {size: [{ranks: 8, workers: 3}, {ranks: 4, workers: 1}], most: [5%, 50%]}
""")
    curves = [[tuple(cell.columns.values()) for cell in curve.cells] for curve in plan.curves]
    assert curves == [[(4, 1, most), (8, 3, most)] for most in (0.05, 0.5)]


def test_taking_a_stand_in_away_is_an_edit_of_the_claim():
    plain, marked = plan_of(OWN), plan_of(OWN + "stand_in: a laptop")
    [claim] = plain.source.study.claims
    assert wording(claim, plain) != wording(claim, marked)
    assert judged(marked)[0][0] == "partially supported"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("benchmark: rhodo, atoms: 50000", "rhodo cannot have 50,000 atoms"),
        ("benchmark: lj, atoms: 4000, atoms_per_rank: 4000", "the size is given twice"),
        ("benchmark: lj, steps: 10", "a stock benchmark fixes its steps"),
        ("benchmark: lj, gpus: 2", "half described"),
        ("ranks: 2", "names no single problem"),
        ("input: in.melt, atoms: 10", "Add steps and energy"),
        ("input: in.melt, atoms: 10, steps: 1, energy: -1.5", "is not one of the study's files"),
        ("input: ../in.melt", "cannot be used here"),
    ],
)
def test_a_mistake_is_shown_at_its_line(keys, message):
    with pytest.raises(BadInput) as raised:
        plan_of(f"topology: {{builder: single_node}}\nworkload: {{kind: lammps, {keys}}}")
    assert str(raised.value).startswith("study.yaml:2: ") and message in str(raised.value)


def test_more_ranks_than_cores_are_refused_and_fabric_gets_the_papers_cluster(tmp_path):
    (tmp_path / "study.yaml").write_text(OWN.replace("[1, 2, 4]", "[1, 4, 4096]"))
    error = fabrepro("plan", tmp_path, "--where", "ranks > 4", status=2).stderr
    assert "no cell fits: they take up to 4096 cores" in error
    plan = json.loads(fabrepro("plan", "lammps-scaling", "--backend", "fabric", "--json").stdout)
    assert (plan["request"]["Slice"], plan["cut"]) == ("5 nodes, 96 cores and 384 GB of memory", 0)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0, 0.9), st.floats(0.01, 1000), st.sets(st.integers(1, 240), min_size=4, max_size=10))
def test_amdahls_law_is_recovered(serial, total_s, counts):
    fit = scaling.fit_amdahl({ranks: total_s * (serial + (1 - serial) / ranks) for ranks in counts})
    assert fit.serial_fraction == pytest.approx(serial, abs=1e-6)
    assert scaling.fit_amdahl(dict.fromkeys(list(counts)[:3], 1.0)) is None


@settings(derandomize=True, max_examples=40)
@given(st.sampled_from(sorted(BENCHMARKS)), st.integers(1, 10_000))
def test_a_box_has_the_atoms_asked_for(name, blocks):
    assert numpy.prod(box(name, blocks * BENCHMARKS[name].block_atoms)) == blocks


@pytest.mark.skipif(not JURECA.is_dir(), reason="JURECA's logs are not beside the checkout")
def test_the_series_from_jureca(tmp_path):
    logs = sorted(JURECA.glob("*.log"))
    (tmp_path / "table.csv").write_text(fabrepro("parse", *logs).stdout)
    command = ["import", "lammps-scaling", "table.csv", "--set"]
    fabrepro(*command, "benchmark=lj", "--out", "record", cwd=tmp_path)

    # The expected numbers are read from the logs with none of fabrepro's code.
    times, shares = {}, {}
    for lines in ([line.split() for line in log.read_text().splitlines()] for log in logs):
        [loop], [comm] = (
            [words for words in lines if words[:2] == start] for start in (["Loop", "time"], ["Comm", "|"])
        )
        times[int(loop[5])], shares[int(loop[5])] = float(loop[3]), float(comm[-1]) / 100

    def drawn(figure, origin="imported"):
        data = rows(tmp_path / f"record/figures/strong-{figure}.csv")
        return {int(row["ranks"]): float(row["value"]) for row in data if row["origin"] == origin}

    assert len(times) == 13
    assert drawn("speedup") == pytest.approx({n: times[4] / time for n, time in times.items()}, rel=1e-5)
    assert drawn("speedup", "modelled: ideal") == {n: n / 4 for n in times}
    assert drawn("communication") == pytest.approx(shares)
    assert (round(drawn("efficiency")[240], 2), shares[4], shares[240]) == pytest.approx(
        (0.38, 0.0349, 0.3213)
    )
    ranks, seconds = numpy.array(list(times)), numpy.array(list(times.values()))
    parallel, serial = numpy.polyfit(1 / ranks, seconds, 1, w=1 / seconds)
    assert f"{100 * serial / (serial + parallel):.4g}%" in (tmp_path / "record/report.md").read_text()
    claim = verdicts(tmp_path / "record")["claims"][0]
    assert (claim["verdict"], claim["lean"]) == ("undecided", "for")

    fabrepro(*command, "benchmark=lj", "--out", "again", cwd=tmp_path)
    assert "speed-up" in fabrepro("compare", "record", "again", "--out", "both", cwd=tmp_path).stdout

    # Rhodopsin has as many atoms as these logs, but a different energy.
    fabrepro(*command, "benchmark=rhodo", "--set", "experiment=strong", "--out", "wrong", cwd=tmp_path)
    assert {row["status"] for row in rows(tmp_path / "wrong/runs.csv")} == {"invalid"}


def test_the_smallest_cell_is_no_evidence_of_efficiency():
    every = OWN.replace("where: ranks == 4, ", "")
    assert judged(plan_of(every).limited_to(Capacity({"node": 1})))[0][0] == "undecided"
    faster = every.replace("{value: efficiency}", "{value: speedup}").replace(">= 50%", "> 1")
    assert judged(plan_of(faster))[0][0] == "supported"
    for text in (OWN.replace("ranks == 4", "ranks == 1"), every.replace("ranks: $ranks", "threads: $ranks")):
        with pytest.raises(BadInput, match="has no cell with more ranks"):
            plan_of(text.partition("profiles")[0])
    with pytest.raises(BadInput, match="no figures over time"):
        plan_of(OWN + "figures: [{kind: series}]")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("b.log,2016,4,0.3,", "are of one experiment, and differ in version"),
        ("copy.log,2025,1,1.04127,", "could be a repeat or a copy"),
    ],
)
def test_an_import_mixes_no_builds_and_counts_no_copies(second, message):
    table = f"file,version,ranks,loop_time_s,accelerator\na.log,2025,1,1.04127,\n{second}\n"
    with pytest.raises(BadInput, match=message):
        read_table(table.encode(), "table.csv", Imported(file="table.csv"), plan_of(OWN))


@pytest.mark.skipif(not JURECA.is_dir(), reason="the logs are not beside the checkout")
def test_a_log_from_a_gpu_is_no_run_on_cpus():
    table = fabrepro("parse", *sorted(JURECA.parent.glob("upstream/*1Feb14*"))).stdout
    assert [line.rpartition(",")[2] for line in table.splitlines()] == ["accelerator", "gpu", "kokkos"]
    plan = plan_of(OWN.replace("benchmark: lj", "benchmark: lj, threads: 6"))
    header, _, kokkos = table.splitlines()
    with pytest.raises(BadInput, match="no cell has accelerator kokkos"):
        read_table(f"{header}\n{kokkos}".encode(), "table.csv", Imported(file="table.csv"), plan)
