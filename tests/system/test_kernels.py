"""Several kernels in one record, and the version of BBR.

The other kernels are real, and run: each is the lab's own with a few bytes changed. tests/vm/check_trees.py
builds them from changed sources instead, which takes too long for every day.
"""

import contextlib
import json
import os
import re

import pytest
from altered_kernels import NAMED_BBR2, SAYS_V3, private_cache, write_altered
from packages import shares
from support import fabrepro, rows, verdicts

from fabrepro.backends.base import Request
from fabrepro.backends.lab import build
from fabrepro.backends.lab.backend import Guests, Lab
from fabrepro.backends.lab.sources import Tree
from fabrepro.core.errors import Failure
from fabrepro.plan.plan import make_plan
from fabrepro.record.store import writing
from fabrepro.run.resume import begin
from fabrepro.run.sweep import run_sweep
from fabrepro.study.load import from_text
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Kernel

STUDY = """\
topology: {builder: line, rate: 20Mbit, rtt: 40ms, buffer: 2bdp, loss: 1%}
workload: {kind: iperf3, duration: 3s, flows: [{cc: $cc}]}
sweep: {cc: [cubic, bbr1, bbr2]}
optional: [bbr2]
repeats: 3
claims: [{id: c, says: Alike., measure: {ratio: goodput, of: {cc: bbr2}, to: {cc: bbr1}}, expect: 0.2 to 5}]
"""


@pytest.fixture
def lab(tmp_path):
    """Runs fabrepro with a cache in which the trees `v3` and `v2` are built already."""
    cache = private_cache(tmp_path / "cache")
    for name, edits in {"v3": SAYS_V3, "v2": NAMED_BBR2}.items():
        (tmp_path / name / "arch/um").mkdir(parents=True)
        (tmp_path / name / "arch/um/Kconfig").write_text(name)
        (built := cache / build.kernel_folder(Tree(tmp_path / name)).name).mkdir()
        write_altered(built / "linux", name, edits)
        (built / "source").write_text(name)

    def reproduce(*trees, study=STUDY, status=0):
        (tmp_path / "s.yaml").write_text(study)
        arguments = ["reproduce", "s.yaml", "--out=record", *(f"--kernel-source={tree}" for tree in trees)]
        environment = os.environ | {"FABREPRO_CACHE": str(cache.parent)}
        return fabrepro(*arguments, cwd=tmp_path, env=environment, status=status).stderr

    return reproduce


def kernels_in(record):
    """The two letters that end an altered kernel's release."""
    found = {(run["cc"], re.sub(r"^[\d.]+", "", run["kernel"]) or "own") for run in rows(record / "runs.csv")}
    assert len(dict(found)) == len(found)
    return dict(found)


def test_a_kernel_whose_bbr_says_v3_is_never_bbr1_or_bbr2(lab, tmp_path):
    lab("v3", study=STUDY.replace("repeats: 3", "repeats: 1"))
    assert kernels_in(tmp_path / "record") == {"cubic": "v3", "bbr1": "own"}
    assert not verdicts(tmp_path / "record")["claims"][0]["tested"]
    assert "the study needs bbr2, which" in lab("v3", study=STUDY.replace("optional: [bbr2]", ""), status=2)


def test_nor_is_it_bbr3_while_it_behaves_as_v1(lab):
    said = lab("v3", study=STUDY.replace("optional: [bbr2]", "").replace("bbr2", "bbr3"), status=2)
    assert (
        "cannot be told: it declares version 3, but starts with the gains of v1 and v2 (2.89, 2.89)" in said
    )


def test_a_record_gains_a_kernel_and_a_claim_compares_them(lab, tmp_path):
    record = tmp_path / "record"
    lab()
    assert "put --kernel-source default first" in lab("v2", status=2)
    before = {run["key"] for run in rows(record / "runs.csv")}
    lab("default", "v3", "v2")
    runs = rows(record / "runs.csv")
    assert len(runs) == 9 and before < {run["key"] for run in runs}
    assert kernels_in(record) == {"cubic": "own", "bbr1": "own", "bbr2": "v2"}
    assert verdicts(record)["claims"][0]["verdict"] == "supported"
    evidence = json.loads((record / "runs" / runs[-1]["key"] / "run.json").read_text())["evidence"]
    assert evidence["start-up of bbr2"] == "739 739 20"
    report = (record / "report.md").read_text()
    assert "the kernel may lie behind a difference" in report and "Skipped" not in report
    fabrepro("report", record)
    assert (record / "report.md").read_text() == report
    shares(record)


def test_runs_are_grouped_by_kernel(lab, tmp_path):
    lab("v2")
    stored = sorted((tmp_path / "record").glob("runs/*/run.json"), key=lambda file: file.stat().st_mtime_ns)
    assert [json.loads(file.read_text())["kernel"].endswith("v2") for file in stored] == [True] * 6 + [
        False
    ] * 3


def test_flows_that_no_one_kernel_has_are_refused(lab):
    study = STUDY.replace("[{cc: $cc}]", "[{cc: $cc}, {cc: bbr1}]")
    assert "no one kernel has bbr1 and bbr2" in lab("v2", study=study, status=2)


@pytest.mark.parametrize(
    ("tree", "said"),
    [("absent", "no such kernel source"), ("v2/arch", "not a Linux tree"), ("s.yaml", "cannot be unpacked")],
)
def test_what_is_no_tree_is_refused(tree, said, lab):
    assert said in lab(tree, status=2)


@pytest.mark.parametrize("optional", [True, False])
def test_a_kernel_that_cannot_be_installed_costs_only_its_own_cells(optional, tmp_path):
    class WithABrokenKernel(Guests):
        def boot(self, kernel):
            if kernel.name == "bbr2":
                raise Failure("gcc is too new")
            return super().boot(kernel)

    study = from_text("s", STUDY if optional else STUDY.replace("optional: [bbr2]", ""), None, "s.yaml")
    plan, reports = make_plan(study, congestion.KNOWN, repeats=1), []
    with writing(tmp_path) as record, Lab().acquire(Request(plan.programs(), record.scratch)) as guests:
        lease = WithABrokenKernel(**vars(guests))
        lease.kernels = [*guests.kernels, Kernel("bbr2", frozenset({"cubic", "bbr2"}))]
        sweep = begin(record, plan, "lab", lease, ["s.yaml"])
        with contextlib.nullcontext() if optional else pytest.raises(Failure, match="too new"):
            run_sweep(sweep, lease, lambda _: reports.append(len(sweep.runs)), to_confirm=dict)
    assert reports == [2] and sweep.lacking() == (not optional)
    fabrepro("report", tmp_path)
    assert ("could not be installed: gcc is too new" in (tmp_path / "report.md").read_text()) == optional


def test_a_trees_identity_is_its_contents(tmp_path):
    for name, text in {"one": "a", "copy": "a", "edited": "b"}.items():
        (tmp_path / name / ".git").mkdir(parents=True)
        (tmp_path / name / ".git/HEAD").write_text(name)
        (tmp_path / name / "tcp_bbr.c").write_text(text)
        (tmp_path / name / "link").symlink_to("nowhere")
    one, copy, edited = (Tree(tmp_path / name).digest for name in ("one", "copy", "edited"))
    assert one == copy != edited


def test_a_run_on_another_kernel_than_planned_is_invalid(record):
    [file, *_] = record.glob("runs/*/sender-settings.out")
    file.write_text(file.read_text().replace("osrelease:", "osrelease:other-"))
    fabrepro("report", record, status=1)
    [run] = [run for run in rows(record / "runs.csv") if run["status"] != "valid"]
    assert run["reason"] == f"sender ran Linux other-{run['kernel']}, not {run['kernel']}"


V1, V2, V3 = "739 739 20", "739 739 56", "710 512 56"


# Made-up evidence. The first five are what mainline, Google's trees and Zen's are reported to show.
@pytest.mark.parametrize(
    ("starts", "version", "names"),
    [
        ({"bbr": V1}, None, {"bbr1": "bbr"}),
        ({"bbr": V1, "bbr2": V2}, None, {"bbr1": "bbr", "bbr2": "bbr2"}),
        ({"bbr": V3}, "3", {"bbr3": "bbr"}),
        ({"bbr": V3, "bbr1": V2}, "3", {"bbr3": "bbr", "bbr1": "bbr1"}),
        ({"bbr": V1, "bbr3": V3}, None, {"bbr1": "bbr", "bbr3": "bbr3"}),
        ({"bbr": V3}, None, {}),
        ({"bbr": V2}, None, {}),
        ({"bbr": V1}, "3", {}),
        ({"bbr": V3}, "4", {}),
        ({"bbr": V3}, "", {}),
        ({"bbr2": V3}, None, {}),
        ({"bbr": ""}, None, {}),
    ],
)
def test_a_version_counts_only_where_name_declaration_and_behaviour_agree(starts, version, names):
    release, available, version_file = congestion.FILES
    evidence = {release: "1.0", available: " ".join(["cubic", *starts])}
    evidence |= {f"start-up of {name}": start for name, start in starts.items() if start}
    evidence |= {} if version is None else {version_file: version}
    assert congestion.confirmed(evidence) == {"cubic": "cubic", **names}
    assert bool(names) or "cannot be told" in " ".join(congestion.why_not(evidence).values())
