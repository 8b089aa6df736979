"""--kernel-source with real trees: Debian's 6.1 as it comes, and with its BBR changed to say v3."""

import re
import subprocess

import pytest
from support import fabrepro, rows

from fabrepro.core import environment

pytestmark = pytest.mark.timeout(7200)

STUDY = """\
topology: {builder: line, rate: 20Mbit, rtt: 40ms, buffer: 2bdp, loss: 1%}
workload: {kind: iperf3, duration: 10s, flows: [{cc: $cc}]}
sweep: {cc: [cubic, bbr1, bbr2, bbr3]}
optional: [bbr2, bbr3]
repeats: 3
"""


@pytest.fixture(scope="module")
def package():
    folder = environment.cache() / "test-trees"
    folder.mkdir(parents=True, exist_ok=True)
    if not list(folder.glob("*.deb")):
        subprocess.run(["apt-get", "download", "linux-source-6.1"], cwd=folder, check=True)
    return next(folder.glob("*.deb"))


def as_v3(package, folder):
    """BBRv1 with v3's version and start-up gains. It is no BBRv3, and passes for one."""
    subprocess.run(["dpkg-deb", "--extract", package, folder / "package"], check=True)
    subprocess.run(
        ["tar", "-xf", *folder.glob("package/usr/src/linux-source-*.tar.xz"), "-C", folder], check=True
    )
    [file] = folder.glob("linux-source-*/net/ipv4/tcp_bbr.c")
    gains = r"(case BBR_STARTUP:\s+bbr->pacing_gain = )\w+(;\s+bbr->cwnd_gain\s+= )\w+"
    text, changes = re.subn(gains, r"\g<1>710\g<2>512", file.read_text())
    assert changes == 1
    file.write_text(text + 'MODULE_VERSION("3");\n')
    return file.parents[2]


def test_each_cell_runs_on_the_first_tree_that_has_its_version(package, tmp_path):
    (tmp_path / "s.yaml").write_text(STUDY)
    trees = [f"--kernel-source={tree}" for tree in (as_v3(package, tmp_path), package)]
    fabrepro("reproduce", "s.yaml", "--out=record", *trees, cwd=tmp_path)
    runs = rows(tmp_path / "record/runs.csv")
    assert [run["status"] for run in runs] == ["valid"] * 9
    kernels = {run["cc"]: run["kernel"] for run in runs}
    assert kernels.keys() == {"cubic", "bbr1", "bbr3"}
    assert kernels["cubic"] == kernels["bbr3"] != kernels["bbr1"]
    assert all(kernel.startswith("6.1.") for kernel in kernels.values())
    assert (
        "which declares version 3 and starts with the gains of v3"
        in (tmp_path / "record/report.md").read_text()
    )
