"""Kernels that the lab gets by itself: pinned trees, commits that a study names, and patches.

git, patch, make and gcc are real. The tree is small, and its makefile ends by copying a kernel that runs.
tests/vm/check_trees.py serves a whole Linux tree instead.
"""

import re
from types import SimpleNamespace

import pytest
from altered_kernels import NAMED_BBR2, private_cache, write_altered
from git_server import commit, git_server, write_pins
from support import fabrepro, rows, verdicts

STUDY = """\
topology: {builder: line, rate: 20Mbit, rtt: 40ms, buffer: 2bdp}
workload: {kind: iperf3, duration: 3s, flows: [{cc: $cc}]}
sweep: {cc: [bbr2, bbr1]}
optional: [bbr2]
repeats: 3
profiles: {quick: {repeats: 1}}
claims: [{id: c, says: Alike., measure: {ratio: goodput, of: {cc: bbr2}, to: {cc: bbr1}}, expect: 0.2 to 5}]
"""
MAKEFILE = """\
KERNEL = v2
linux:
\tgcc -c tcp_bbr2.c
\tcp {kernels}/$(KERNEL) linux
tinyconfig:
\ttouch .config
mrproper olddefconfig modules:
"""
PATCH = """\
--- a/Makefile
+++ b/Makefile
@@ -1,2 +1,2 @@
-KERNEL = v2
+KERNEL = p1
 linux:
"""


@pytest.fixture
def google(tmp_path):
    """A stand-in for Google's server, with a commit that compiles and one that does not."""
    tree = tmp_path / "bbr"
    (tree / "arch/um").mkdir(parents=True)
    (tree / "arch/um/Kconfig").write_text("config HZ\n")
    (tree / "Makefile").write_text(MAKEFILE.format(kernels=tmp_path))
    (tree / "tcp_bbr2.c").write_text("int gain;\nint beta = undeclared;\n")
    broken = commit(tree)
    (tree / "tcp_bbr2.c").write_text("int gain;\n")
    good = commit(tree)
    cache = private_cache(tmp_path / "cache")
    for name in ("v2", "p1"):
        write_altered(tmp_path / name, name, NAMED_BBR2)
    with git_server(tmp_path) as server:
        url, requests = f"{server.url}/bbr", []
        # Each request notes whether a report existed by then.
        server.on_request = lambda: requests.append((tmp_path / "record/report.md").exists())

        def run(*arguments, pin=good, study=STUDY, status=0):
            (tmp_path / "s.yaml").write_text(study)
            variables = write_pins(tmp_path / "pins.yml", url, bbr2=pin) | {
                "FABREPRO_CACHE": str(cache.parent)
            }
            arguments = arguments or ("reproduce", "s.yaml", "--out=record", "--yes")
            result = fabrepro(*arguments, cwd=tmp_path, env=variables, status=status)
            return " ".join((result.stdout + result.stderr).split())

        yield SimpleNamespace(run=run, server=server, url=url, requests=requests, good=good, broken=broken)


def test_a_pinned_kernel_is_downloaded_built_and_run_with_no_option(google, tmp_path):
    assert re.search(
        r"1 kernel: bbr2 from 127\S+ at \w{12}\. That adds about .* GB", google.run("plan", "s.yaml")
    )
    assert google.requests == []
    google.run()
    assert google.requests and all(google.requests)
    runs = rows(tmp_path / "record/runs.csv")
    assert {(run["cc"], run["kernel"].endswith("v2"), run["status"]) for run in runs} == {
        ("bbr1", False, "valid"),
        ("bbr2", True, "valid"),
    }
    assert verdicts(tmp_path / "record")["claims"][0]["verdict"] == "supported"
    assert google.good[:12] in (tmp_path / "record/report.md").read_text()

    google.requests.clear()
    assert "To build" not in google.run("plan", "s.yaml")
    google.run("reproduce", "s.yaml", "--out=again", "--profile=quick")
    assert google.requests == [] and len(rows(tmp_path / "again/runs.csv")) == 2


def test_a_kernel_that_cannot_be_had_skips_its_cells_with_the_cause(google, tmp_path):
    def skipped(pin):
        said = google.run(pin=pin)
        assert {run["cc"] for run in rows(tmp_path / "record/runs.csv")} == {"bbr1"}
        assert not verdicts(tmp_path / "record")["claims"][0]["tested"]
        return said, (tmp_path / "record/report.md").read_text()

    assert "the server has no such commit" in skipped("1" * 39 + "a")[1]
    said, report = skipped(google.broken)
    assert re.search(r"did not compile: tcp\\?_bbr2.c:2:\d+: error: .undeclared", report)
    [log] = tmp_path.glob("cache/lab/*.log")
    assert str(log) in said and "undeclared" in log.read_text()
    google.server.cuts = True
    assert re.search("could not be downloaded: .*(EOF|closed|disconnect)", skipped(google.good)[1])

    google.server.cuts = False
    google.run()
    assert verdicts(tmp_path / "record")["claims"][0]["verdict"] == "supported"
    assert "could not be" not in (tmp_path / "record/report.md").read_text()


def test_a_kernel_that_is_not_optional_stops_the_command(google):
    study = STUDY.replace("optional: [bbr2]", "")
    assert "did not compile" in google.run(pin=google.broken, study=study, status=1)


@pytest.mark.parametrize("option", ["--profile=quick", "--no-bbr-kernels", "--where=cc == bbr1"])
def test_nothing_is_downloaded_with(option, google, tmp_path):
    google.run("reproduce", "s.yaml", "--out=record", "--repeats=1", option)
    assert google.requests == [] and [run["cc"] for run in rows(tmp_path / "record/runs.csv")] == ["bbr1"]


def patched_study(google):
    return f"""\
topology:
  builder: line
  rate: 20Mbit
  rtt: 40ms
  buffer: 2bdp
  setup: {{all: {{kernel: "{google.url}@{google.good}", patches: $patches}}}}
workload: {{kind: iperf3, duration: 3s, flows: [{{cc: cubic}}]}}
files: [mine.patch]
sweep: {{patches: [none, mine.patch]}}
repeats: 1
"""


def test_a_study_sweeps_over_the_patches_of_a_commit(google, tmp_path):
    (tmp_path / "mine.patch").write_text(PATCH)
    google.run(study=patched_study(google))
    stored = [file.read_text() for file in tmp_path.glob("record/runs/*/run.json")]
    endings = sorted(re.search(r'"kernel": ?"[\d.]+(\w*)"', text)[1] for text in stored)
    assert endings == ["p1", "v2"]
    assert "with mine.patch" in (tmp_path / "record/report.md").read_text()


def test_a_patch_that_does_not_apply_is_named(google, tmp_path):
    (tmp_path / "mine.patch").write_text(PATCH.replace("-KERNEL = v2", "-KERNEL = v1"))
    said = google.run(study=patched_study(google), status=2)
    assert "mine.patch: this patch does not apply" in said and "Hunk #1 FAILED" in said
