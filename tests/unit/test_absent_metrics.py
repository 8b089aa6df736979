"""A study that is about to be run cannot rest a claim or a figure on a metric that its runs will lack."""

import pytest
from click.testing import CliRunner
from support import plan_of

from fabrepro.cli.reproduce import plan as plan_command
from fabrepro.core.errors import BadInput
from fabrepro.plan.cell_checks import check_metrics

PATH = "builder: line, rate: 8Mbit, rtt: 30ms, buffer: 40p"
SIZED = "flows: [{cc: reno, size: 30KB}]"
LATE_UDP = "flows: [{cc: reno}, {name: u, udp: 1Mbit, start: 5s}], phases: {early: 0s to 4s}"
SWEPT = "flows: [{cc: reno}, {name: n, cc: cubic, count: $k}]"


def study(workload, more, path=PATH):
    return f"topology: {{{path}}}\nworkload: {{kind: iperf3, duration: 9s, {workload}}}\n{more}"


def claim(metric, more=""):
    return f"claims: [{{id: a, says: b, measure: {{value: {metric}}}, expect: '> 0'{more}}}]"


REFUSED = [
    (study(SIZED, claim("goodput")), "every flow has a size"),
    (study(SIZED, claim("mean_rtt")), "no TCP flow without a size"),
    (study(f"{SIZED}, phases: {{p: 1s to 2s}}", claim("p_goodput")), "every flow has a size"),
    (study(f"{SIZED}, phases: {{p: 1s to 2s}}", claim("p_fct_max")), "begins from 1 s to 2 s"),
    (study(f"{SIZED}, warmup: 2s", claim("fct_p50")), "begins from 2 s to 9 s"),
    (study("flows: [{udp: 1Mbit}]", claim("retransmits")), "UDP has udp_loss"),
    (study("flows: [{cc: reno}]", claim("jain")), "fewer than two flows"),
    (study(LATE_UDP, claim("early_jain")), "fewer than two flows"),
    (study(LATE_UDP, claim("early_u_udp_loss")), "no UDP flow named u has started by 4 s"),
    (study(SWEPT, claim("n_per_flow") + "\nsweep: {k: [0, 1]}"), "with k 0 there is no flow named n"),
    (
        study("flows: [{cc: reno}], probes: {ping: 4s}, phases: {p: 3s to 5s}", claim("p_ping_loss")),
        "no ping",
    ),
    (study(SIZED, "figures: [{kind: series, y: goodput}]"), "every flow has a size"),
    (study(SIZED, "figures: [{kind: cdf, x: retransmits}]"), "no TCP flow without a size"),
    (study(SWEPT, "figures: [{x: k, y: n_per_flow, where: k == 0}]\nsweep: {k: [0, 1]}"), "would be empty"),
    (study("flows: [{cc: reno}]", claim("queue_delay"), "builder: line"), "no bottleneck"),
]


@pytest.mark.parametrize(("text", "phrase"), REFUSED, ids=[phrase for _, phrase in REFUSED])
def test_a_metric_that_cannot_be_had_is_refused_at_its_line(text, phrase):
    # A stored record of such a study still has a plan, and so still opens.
    plan = plan_of(text)
    with pytest.raises(BadInput) as refusal:
        check_metrics(plan.source, plan.full, plan.known_names)
    assert phrase in str(refusal.value) and refusal.value.place == "study.yaml:3"


@pytest.mark.parametrize(
    "more",
    [
        claim("n_per_flow", ", where: k > 0"),
        claim("n_per_flow", ", in: 50%"),
        claim("n_goodput"),
        "figures: [{x: k, y: jain}, {kind: series, y: [rtt, queue]}]",
    ],
)
def test_a_metric_that_enough_cells_have_is_accepted(more):
    plan = plan_of(study(SWEPT, more + "\nsweep: {k: [0, 1]}"))
    assert check_metrics(plan.source, plan.full, plan.known_names) is None


def test_the_plan_command_refuses_it(tmp_path):
    (tmp_path / "study.yaml").write_text(REFUSED[0][0])
    done = CliRunner().invoke(plan_command, [str(tmp_path / "study.yaml")])
    assert isinstance(done.exception, BadInput) and "every flow has a size" in str(done.exception)
