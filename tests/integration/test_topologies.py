"""The builders: what they give, and that the lab's packets agree."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fabrepro, plan_of, rows, run_cells, with_step

from fabrepro.core.errors import BadInput
from fabrepro.testbed.graph import merged
from fabrepro.testbed.job import Wiring
from fabrepro.testbed.real_hosts import fitted, why_impossible

PATH = "rate: 20Mbit, rtt: 20ms, buffer: 200KB"


def study(topology, flows="{cc: cubic}", seconds=10):
    return f"topology: {{{topology}}}\nworkload: {{kind: iperf3, duration: {seconds}s, flows: [{flows}]}}\n"


def built(topology):
    return plan_of(study(topology)).topologies()[0]


@pytest.mark.parametrize("builder", ["line, nodes: 4", "dumbbell", "wan"])
def test_a_flow_gets_the_rate_and_rtt_that_were_asked_for(builder, tmp_path):
    [[run]] = run_cells(plan_of(study(f"builder: {builder}, {PATH}")), tmp_path).values()
    assert (run.status, run.reason) == ("valid", "")
    assert run.metrics["goodput_bps"] == pytest.approx(20e6 * 1448 / 1514, rel=0.02)
    assert run.metrics["ping_rtt_s"] == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize("loss", ["0%", "1%"])
def test_pairs_with_their_own_rtts_share_the_bottleneck_over_the_same_seconds(loss, tmp_path):
    topology = f"builder: dumbbell, pairs: 3, other_rtts: [300ms, 100ms], loss: {loss}, {PATH}"
    plan = plan_of(study(topology, "{cc: bbr1}, {cc: bbr1}, {cc: bbr1}, {cc: bbr1, pair: 2}", 5))
    [[run]] = run_cells(plan, tmp_path).values()
    assert (run.status, run.reason) == ("valid", "")
    # Counted over different seconds, the flows would sum to more than the link carries. So short a run ends
    # with much of its data waiting behind start-up's losses: 14 to 19 Mbit/s arrive, by the seed.
    assert 12e6 < run.metrics["goodput_bps"] <= 20e6 * 1448 / 1514 * 1.005
    clients = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*/client?.out"))]
    least_us = [client["end"]["streams"][0]["sender"]["min_rtt"] for client in clients]
    assert [rtt >= asked for rtt, asked in zip(least_us, (20e3, 300e3, 100e3, 300e3), strict=True)] == [
        True
    ] * 4
    assert [(flow["pair"], round(flow["ping_rtt_s"], 2)) for flow in run.flows[:2]] == [(1, 0.02), (2, 0.3)]
    hosts = [client["start"]["connected"][0]["local_host"] for client in clients]
    assert hosts == ["10.10.1.2", "10.10.2.2", "10.10.3.2", "10.10.2.2"]


def test_a_wrong_delay_on_another_pair_makes_the_run_invalid(tmp_path):
    def shorten(job):
        return with_step(
            job, "left-shape", lambda s: replace(s, stdin=s.stdin.replace("100000us", "50000us"))
        )

    plan = plan_of(study(f"builder: dumbbell, other_rtts: 100ms, {PATH}", "{cc: cubic}, {cc: cubic}", 3))
    [[run]] = run_cells(plan, tmp_path, change=shorten).values()
    assert run.status == "invalid" and "the measured RTT from sender2 is 50" in run.reason


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.sampled_from(["line", "line, nodes: 4"]) | st.integers(1, 16).map("dumbbell, pairs: {}".format))
def test_the_routes_lead_from_every_node_to_every_address(builder):
    topology = built(f"builder: {builder}")
    owner = {port.address: port.node for link in topology.links for port in link}
    nodes = {node.name: node for node in topology.nodes}
    for start in nodes.values():
        for address in owner:
            subnet, here = address.rpartition(".")[0] + ".0/24", start
            for _ in range(3):
                if gateway := dict(here.routes).get(subnet):
                    assert any(
                        gateway.rpartition(".")[0] == p.address.rpartition(".")[0]
                        for p in topology.ports(here.name)
                    )
                    here = nodes[owner[gateway]]
                    assert here.forwards
            assert any(port.address.startswith(subnet[:-4]) for port in topology.ports(here.name))


def test_each_real_path_keeps_only_the_delay_that_it_lacks():
    def delays(topology, base):
        devices = {n.name: {p.name: p.name for p in topology.ports(n.name)} for n in topology.nodes}
        real = fitted(topology, Wiring(devices, base, 1e9))
        return [port.netem.delay_s for link in real.links for port in link if port.netem]

    wan = built(f"builder: wan, pairs: 2, other_rtts: 100ms, {PATH}")
    assert delays(wan, {"sender": 0.012, "sender2": 0.013}) == [0.008, 0.087]
    assert delays(built(f"builder: line, nodes: 4, {PATH}"), {"sender": 0.004}) == [0.008, 0.008]
    assert "an RTT of 100 ms" in why_impossible(wan, Wiring({}, {"sender": 0.01, "sender2": 0.2}, 1e9))


def test_topologies_share_machines_where_they_are_wired_alike():
    whole = merged([built("builder: wan"), built("builder: wan, pairs: 2")])
    # The conductor reaches each node through those before it.
    assert [node.name for node in whole.nodes] == [
        "sender",
        "left",
        "right",
        "sender2",
        "receiver",
        "receiver2",
    ]
    assert "10.10.102.0/24" in dict(whole.nodes[0].routes)
    [network] = merged([built(f"builder: mpi_cluster, workers: {n}") for n in (3, 1, 2)]).links
    assert len(network) == 4
    for other in ("line, nodes: 4", "dumbbell", "mpi_cluster"):
        with pytest.raises(BadInput, match="wired once"):
            merged([built("builder: line"), built(f"builder: {other}")])
    with pytest.raises(BadInput, match="wired once"):
        merged([built("builder: wan"), built("builder: dumbbell")])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (study("builder: single_node"), "s.yaml:2: iperf3 needs a sender and a receiver"),
        (study("builder: mpi_cluster"), "s.yaml:1: this topology is of real machines"),
        (study(f"builder: line, nodes: 5, {PATH}"), "s.yaml:1: nodes"),
        (
            study(f"builder: line, {PATH}", "{cc: cubic, pair: 2}"),
            "s.yaml:2: a flow is on pair 2, but the topology has 1",
        ),
        (
            study(f"builder: dumbbell, other_rtts: [1s, 2s], {PATH}"),
            "there are 1 pairs besides the first, not 2",
        ),
        (study(f"builder: dumbbell, other_rtts: 100, {PATH}"), "'100' has no unit"),
        (study(f"builder: line, {PATH}") + "fabric: {nic: X7}", "s.yaml:3: nic"),
        (study(f"builder: line, {PATH}") + "fabric: {image: '{{ 1 }}'}", "s.yaml:3: image"),
    ],
)
def test_a_mistake_is_shown_at_its_line(text, said, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    assert said in fabrepro("plan", "s.yaml", cwd=tmp_path, status=2).stderr


def test_the_report_draws_the_topology_with_its_settings(finished_record):
    assert "The line topology of 4 cells." in (finished_record / "report.md").read_text()
    drawn = {
        (row["node"], row["port"]): row["shaping"] for row in rows(finished_record / "figures/topology.csv")
    }
    assert drawn["router", "data0"] == "delay 40 ms"
    assert drawn["router", "data1"] == "loss 0% to 2%; 20 Mbit/s; buffer 200 KB"
