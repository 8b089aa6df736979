"""A study's own congestion control, compiled from its C source and loaded in the lab's guests."""

import os
import re

import pytest
from altered_kernels import private_cache
from support import ROOT, fabrepro, rows, verdicts

SOURCE = (ROOT / "tests/fixtures/tcp_capped.c").read_text()
WINDOW = "tcp_sk(sk)->snd_cwnd = FACTOR * packets;"
STUDY = """\
topology:
  builder: line
  rate: 50Mbit
  rtt: 50ms
  buffer: 2bdp
  setup: {senders: {module: {name: tcp_capped, source: tcp_capped.c, parameters: {packets: $packets}}}}
workload: {kind: iperf3, duration: 6s, warmup: 1s, flows: [{cc: capped}]}
files: [tcp_capped.c]
sweep: {packets: [20, 40]}
repeats: 3
claims: [{id: c, says: Slow., measure: {value: goodput}, expect: < 14Mbit}]
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return private_cache(tmp_path_factory.mktemp("cache")).parent


@pytest.fixture
def reproduce(cache, tmp_path):
    def run(*arguments, source=SOURCE, study=STUDY, status=0):
        (tmp_path / "tcp_capped.c").write_bytes(source.encode())
        (tmp_path / "s.yaml").write_text(study)
        variables = os.environ | {"FABREPRO_CACHE": str(cache)}
        command = ["reproduce", "s.yaml", "--out=record", "--yes", *arguments]
        return " ".join(fabrepro(*command, cwd=tmp_path, env=variables, status=status).stderr.split())

    return run


def windows(record):
    """Return each cell's goodput in packets per RTT, by its parameter."""
    runs = rows(record / "runs.csv")
    assert {run["status"] for run in runs} == {"valid"}
    return {int(run["packets"]): float(run["goodput_bps"]) * 0.05 / 8 / 1448 for run in runs}


def test_a_verdict_follows_the_modules_parameters_and_each_edit(reproduce, tmp_path):
    record = tmp_path / "record"
    reproduce()
    assert windows(record) == pytest.approx({20: 20, 40: 40}, rel=0.08)
    assert verdicts(record)["claims"][0]["verdict"] == "supported"
    assert "Compiling" in reproduce(source=SOURCE.replace("FACTOR 1", "FACTOR 4"))
    assert windows(record) == pytest.approx({20: 80, 40: 160}, rel=0.08)
    assert verdicts(record)["claims"][0]["verdict"] == "not supported"
    assert "Compiling" not in reproduce("--repeats=4")
    assert windows(record) == pytest.approx({20: 20, 40: 40}, rel=0.08)


def test_an_edit_to_a_header_is_another_module_on_dask_too(reproduce, tmp_path):
    source = "\ufeff" + SOURCE.replace("#define FACTOR 1", '#include "factor.h"').replace("\n", "\r\n")
    study = STUDY.replace("files: [", "files: [factor.h, ")
    for factor, options in ((2, ()), (3, ["--scheduler=local"])):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}\n")
        reproduce("--repeats=1", *options, source=source, study=study)
        assert windows(tmp_path / "record") == pytest.approx({20: 20 * factor, 40: 40 * factor}, rel=0.08)


def test_a_compile_error_is_shown_at_its_line(reproduce):
    said = reproduce(source=SOURCE.replace("* packets", "* pakets"), status=2)
    line = SOURCE[: SOURCE.index(WINDOW)].count("\n") + 1
    assert re.search(rf"tcp_capped.c:{line}: .pakets. undeclared", said)


def test_an_oops_or_a_warning_is_the_reason_of_its_run(reproduce, tmp_path):
    faults = "if (packets == 40) *(volatile int *)8 = 1; WARN_ON_ONCE(packets == 50); int unused;"
    study = STUDY.replace("[20, 40]", "[20, 40, 50]")
    said = reproduce("--repeats=1", source=SOURCE.replace(WINDOW, faults + WINDOW), study=study, status=1)
    assert re.search(r" tcp_capped.c:13:\d+: warning: unused variable", said)
    reasons = {run["packets"]: run["reason"] for run in rows(tmp_path / "record/runs.csv")}
    place = r"in capped_cong_avoid\S*\+0x\S+ \[tcp_capped\]"
    assert reasons["20"] == ""
    assert re.match(f"the guest's kernel crashed {place}", reasons["40"])
    assert re.fullmatch(f"the guest's kernel warned {place}: tcp_capped.c:13", reasons["50"])


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("{packets: $", "{pakets: $", 1, "pakets"),
        ("[20, 40]", "[many]", 1, "`many' invalid for parameter `packets'"),
        ("cc: capped", "cc: caped", 1, "has no caped Its congestion controls beyond Linux's own: capped."),
    ],
)
def test_a_name_or_value_that_the_module_lacks_gives_no_run(old, new, status, message, reproduce, tmp_path):
    assert message in reproduce("--repeats=1", study=STUDY.replace(old, new), status=status)
    assert not any(
        run["status"] == "valid" for file in tmp_path.glob("record/runs.csv") for run in rows(file)
    )


def test_a_copy_of_linuxs_own_algorithm_is_never_mistaken_for_it(reproduce):
    study = STUDY.replace("cc: capped", "cc: cubic")
    assert "a name of its own" in reproduce(
        source=SOURCE.replace('"capped"', '"cubic"'), study=study, status=2
    )


def test_a_parameter_is_read_back_by_its_value(reproduce, tmp_path):
    source = SOURCE + "static bool loud;\nmodule_param(loud, bool, 0444);\n"
    study = STUDY.replace("{packets: $packets}", "{packets: 0x10, loud: yes}")
    reproduce("--repeats=1", source=source, study=study.replace("sweep: {packets: [20, 40]}\n", ""))
    [run] = rows(tmp_path / "record/runs.csv")
    assert float(run["goodput_bps"]) == pytest.approx(16 * 1448 * 8 / 0.05, rel=0.08)
