"""The kernel's timer tick, and the times that it cannot keep."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT, plan_of

from fabrepro.backends.lab import build
from fabrepro.backends.lab.backend import Lab
from fabrepro.core.errors import BadInput
from fabrepro.record.store import Record
from fabrepro.run import resume
from fabrepro.testbed import congestion, roles
from fabrepro.testbed.job import by_path


def topology(keys):
    path = f"{{builder: line, rate: 50Mbit, rtt: 1ms, buffer: 90KB, {keys}}}"
    return (
        plan_of(f"topology: {path}\nworkload: {{kind: iperf3, duration: 2s, flows: [{{cc: reno}}]}}")
        .cells[0]
        .topology
    )


def min_rto(microseconds):
    return topology(f"sysctls: {{sender: {{net.ipv4.tcp_rto_min_us: {microseconds}}}}}")


def test_the_lab_refuses_a_time_that_its_tick_would_round_up():
    assert "tcp_rto_min_us of 0.3 ms would act as 1 ms" in Lab().why_unsupported(min_rto(300))
    assert "would act as 2 ms" in Lab().why_unsupported(min_rto(1400))
    assert "tupdate of 0.5 ms" in Lab().why_unsupported(topology("queue: {kind: pie, tupdate: 500us}"))
    for allowed in (
        min_rto(1000),
        min_rto(3000),
        min_rto(200_500),
        topology("queue: {kind: pie, tupdate: 15ms}"),
    ):
        assert not Lab().why_unsupported(allowed)


def test_a_real_hosts_tick_is_read_from_its_kernel():
    output = subprocess.run(
        congestion.probe(sys.executable), capture_output=True, text=True, check=True
    ).stdout
    assert pytest.approx(1 / roles.tick_of(by_path(output)), rel=0.01) in (100, 250, 300, 1000)
    with pytest.raises(BadInput, match="of 5 ms would act as 8 ms"):
        roles.require_coarse_enough([min_rto(5000)], by_path("timer tick in seconds:0.004"))


def test_a_tree_gets_the_tick_without_a_write_through_its_links(tmp_path):
    original = tmp_path / "own"
    original.write_text("config HZ\n\tint\n\tdefault 100\n")
    (tmp_path / "arch/um").mkdir(parents=True)
    (tmp_path / "arch/um/Kconfig").symlink_to(original)
    build.adapt(tmp_path)
    assert (tmp_path / "arch/um/Kconfig").read_text().split()[4] == str(round(1 / roles.LAB_TICK_S))
    assert original.read_text().split()[4:] == ["100"]
    assert "CONFIG_HZ=1000" in build.missing_options("CONFIG_HZ=100\n", {"HZ"})


def test_an_option_that_older_trees_keep_as_a_number_is_off_when_it_is_0():
    assert "CONFIG_BASE_SMALL=n" not in build.missing_options("CONFIG_BASE_SMALL=0\n", {"BASE_SMALL"})
    assert "CONFIG_BASE_SMALL=n" in build.missing_options("CONFIG_BASE_SMALL=1\n", {"BASE_SMALL"})


def test_runs_with_the_present_tick_never_join_a_record_from_before_it(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/records/format-1.tar.xz", tmp_path)
    with pytest.raises(BadInput, match="tick of 10 ms, and the lab now has 1 ms"):
        resume.refuse_older_method(Record(tmp_path / "record"))


def test_runs_on_hosts_never_join_runs_that_were_measured_in_an_earlier_way(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/records/format-1.tar.xz", tmp_path)
    for file in tmp_path.glob("record/runs/*/run.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"backend": "ssh"}))
    with pytest.raises(BadInput, match="measured goodput in another way"):
        resume.refuse_older_method(Record(tmp_path / "record"))
