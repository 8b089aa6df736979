"""One study on SSH hosts with a distribution's kernel, and in the lab."""

import guests
import pytest
from support import fabrepro, rows

STUDY = """
topology: {builder: line, rate: 4Mbit, rtt: 100ms, buffer: 60KB, loss: $loss}
workload: {kind: iperf3, duration: 30s, flows: [{cc: $cc}]}
sweep:
  case: [{cc: cubic, loss: 0%}, {cc: reno, loss: 2%}, {cc: bbr1, loss: 2%}]
repeats: 3
"""


@pytest.mark.timeout(3000)
def test_hosts_agree_with_the_lab(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    fabrepro("reproduce", "study.yaml", "--out", "lab", cwd=tmp_path)
    with guests.line() as inventory:
        on_hosts = ["--backend", "ssh", "--inventory", inventory, "--yes"]
        print(fabrepro("reproduce", "study.yaml", "--out", "ssh", *on_hosts, cwd=tmp_path).stderr)
        assert "netem" not in guests.ssh(inventory, "router", "/sbin/tc", "qdisc", "show")

    pairs = list(zip(rows(tmp_path / "lab/cells.csv"), rows(tmp_path / "ssh/cells.csv"), strict=True))
    assert {ssh["repeats"] for _, ssh in pairs} == {"3"}
    for lab, ssh in pairs:
        print(lab["cc"], lab["metric"], *(f"{r['mean']} ({r['low']} to {r['high']})" for r in (lab, ssh)))
    for lab, ssh in pairs:
        change = abs(float(ssh["mean"]) / (float(lab["mean"]) or 1) - 1)
        overlap = float(lab["low"]) <= float(ssh["high"]) and float(ssh["low"]) <= float(lab["high"])
        if lab["metric"] == "ping_rtt_s":
            assert change < 0.02
        if lab["metric"] == "goodput_bps":
            assert overlap or change <= 0.15
