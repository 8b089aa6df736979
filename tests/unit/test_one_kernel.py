"""The lab's nodes share one kernel, so it refuses a study in which competing nodes would have to differ."""

import pytest

from fabrepro.backends.lab.backend import Lab
from fabrepro.plan.plan import make_plan
from fabrepro.study.load import load
from fabrepro.testbed import congestion

MINE = "module: {name: mine, source: a.c}"
TUNED = "module: {name: mine, source: a.c, parameters: {gain: 3}}"
CUBIC = "module: {name: tcp_cubic, parameters: {beta: 500}}"


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        ({"sender": MINE, "sender2": TUNED}, "the same parameters"),
        ({"sender": TUNED, "receiver": TUNED.replace("3", "4")}, "the same parameters"),
        ({"sender": CUBIC}, "the same parameters"),
        ({"sender": MINE, "sender2": MINE.replace("a.c", "b.c")}, "different sources"),
        ({"sender2": "patches: a.patch"}, "different kernels"),
        ({"receiver": "kernel: bbr3"}, "different kernels"),
        ({"senders": "kernel: bbr2", "receivers": "kernel: bbr3"}, "different kernels"),
        ({"sender": TUNED}, ""),
        ({"sender": TUNED, "sender2": "module: {name: other, source: b.c}"}, ""),
        ({"senders": CUBIC}, ""),
        ({"senders": "patches: a.patch"}, ""),
    ],
)
def test_what_one_node_gets_never_reaches_its_rival_unasked(roles, cause, tmp_path):
    setup = ", ".join(f"{role}: {{{keys}}}" for role, keys in roles.items())
    for name in ("a.c", "b.c", "a.patch"):
        (tmp_path / name).write_text(name)
    (tmp_path / "s.yaml").write_text(f"""\
topology: {{builder: dumbbell, pairs: 2, rate: 20Mbit, rtt: 40ms, buffer: 2bdp, setup: {{{setup}}}}}
workload: {{kind: iperf3, duration: 3s, flows: [{{cc: cubic, pair: 1}}, {{cc: cubic, pair: 2}}]}}
files: [a.c, b.c, a.patch]
""")
    [cell] = make_plan(load(str(tmp_path / "s.yaml")), congestion.ANY).cells
    reason = Lab().why_unsupported(cell.topology)
    assert cause in reason and bool(reason) == bool(cause)
