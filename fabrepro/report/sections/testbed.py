"""The networks that the runs were made on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from matplotlib.axes import Axes

from fabrepro.claims.findings import Findings
from fabrepro.core.text import count
from fabrepro.plan import offload
from fabrepro.plan.cell import Cell
from fabrepro.report.blocks import Block, Heading, Paragraph
from fabrepro.report.figures import COLOURS, GREY, Drawing, Gallery, panels
from fabrepro.study.units import Kind, show
from fabrepro.testbed.changes import stages
from fabrepro.testbed.graph import ways_from, within
from fabrepro.testbed.queues import FIFOS
from fabrepro.testbed.topology import Capacity, Link, Port, Topology

# MERGED: A topology's nodes and links, with what shapes each link.
Point = tuple[float, float]
_SWITCH = "(switch)"
_ROW_INCHES = 0.42


def draw(topologies: Sequence[Topology], sites: Sequence[str], caption: str) -> Drawing:
    """The topologies differ only in their queues, which are given as ranges."""
    first, topologies = topologies[0], [stage for each in topologies for stage in stages(each)]
    places = _places(first)
    width, top = max(x for x, _ in places.values()), max(y for _, y in places.values())
    figure, [axes] = panels(1, 1, max(4.5, 2.0 * width + 1.2), _ROW_INCHES * (2 * top + 2.6))
    axes.set(xlim=(-0.35, width + 0.35), ylim=(-top - 0.8, top + 1.8))
    axes.set_axis_off()
    rows = []
    for alike in zip(*(each.links for each in topologies), strict=True):
        link = alike[0]
        shaping = [list(_shaping(ports)) for ports in zip(*alike, strict=True)]
        _link(axes, link, shaping, places)
        rows += [
            {"node": port.node, "port": port.name, "address": port.address, "shaping": "; ".join(words)}
            for port, words in zip(link, shaping, strict=True)
        ]
    for node in first.nodes:
        size = f", {node.cores} core{'s' * (node.cores > 1)}" * bool(node.cores)
        box = {"boxstyle": "round,pad=0.45", "fc": "#eef0f2" if node.forwards else "#dcecf7", "ec": GREY}
        axes.text(*places[node.name], node.name + size, ha="center", va="center", bbox=box)
    for site in {node.site for node in first.nodes} if sites or any(n.site for n in first.nodes) else ():
        xs = [places[node.name][0] for node in first.nodes if node.site == site]
        axes.axvspan(min(xs) - 0.3, max(xs) + 0.22, color="#f6f7f8", zorder=0)
        name = sites[site] if site < len(sites) else f"site {site + 1}"
        axes.text(min(xs) - 0.26, top + 1.7, name, va="top", color=GREY)
    return Drawing(
        figure, caption, rows or [{"node": node.name} for node in first.nodes], "As the study asks."
    )


def _places(topology: Topology) -> dict[str, Point]:
    """Columns by distance from the first node, in which all senders stand."""
    ways = ways_from(topology.nodes[0].name, topology.links)
    senders = {path.sender for path in topology.paths}
    columns: dict[float, list[str]] = {}
    for node in topology.nodes:
        columns.setdefault(0 if node.name in senders else len(ways[node.name]), []).append(node.name)
    if any(len(link) > 2 for link in topology.links):
        columns[0.5] = [_SWITCH]
    return {
        name: (x, (len(names) - 1) / 2 - row)
        for x, names in columns.items()
        for row, name in enumerate(names)
    }


def _link(axes: Axes, link: Link, shaping: Sequence[Sequence[str]], places: dict[str, Point]) -> None:
    if len(link) > 2:
        for port in link:
            axes.plot(*zip(places[port.node], places[_SWITCH], strict=True), color=GREY, lw=1)
        axes.text(*places[_SWITCH], "switch", ha="center", va="center", bbox={"fc": "white", "ec": GREY})
        return
    ends = [places[port.node] for port in link]
    (x0, y0), (x1, y1) = sorted(ends)
    # Where links fan out, each first runs level from its own node, which leaves room for its label.
    bend = (x0 + 0.72, y0) if abs(y0) > abs(y1) else (x1 - 0.72, y1)
    is_narrow = any(port.bottleneck for port in link)
    axes.plot((x0, bend[0], x1), (y0, bend[1], y1), color=COLOURS[1] if is_narrow else GREY, lw=1 + is_narrow)
    for end, words in zip(ends, shaping, strict=True):
        text = "\n".join(f"{word} →" if end[0] == x0 else f"← {word}" for word in words)
        axes.text((x0 + x1) / 2, y0 + 0.1, text, ha="center", va="bottom", fontsize=7)


def _shaping(ports: Sequence[Port]) -> Iterator[str]:
    """Of one port in every cell."""
    necks = [port.bottleneck for port in ports if port.bottleneck]
    settings: list[tuple[str, Kind, list[float]]] = [
        ("delay ", "time", [port.netem.delay_s if port.netem else 0 for port in ports]),
        ("jitter ", "time", [port.netem.jitter_s if port.netem else 0 for port in ports]),
        ("loss ", "fraction", [port.netem.loss_fraction if port.netem else 0 for port in ports]),
        ("", "rate", [neck.rate_bps for neck in necks]),
        ("buffer ", "size", [neck.buffer_bytes for neck in necks]),
    ]
    for name, kind, values in settings:
        if any(values):
            yield name + " to ".join(dict.fromkeys(show(end(values), kind, 3) for end in (min, max)))
    if queues := sorted({"fifo" if neck.queue in FIFOS else neck.queue for neck in necks}):
        yield from [", ".join(queues) if len(queues) <= 3 else f"{len(queues)} queues"] * (queues != ["fifo"])


_MAX_DRAWN = 4


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    backend, site = findings.manifest.backend_info, findings.manifest.site
    if not backend.has_network:
        return
    alike: dict[object, list[Cell]] = {}
    for cell in (cell for cell in findings.plan.cells if cell.id in findings.evidence):
        alike.setdefault(tuple((node.name, node.site) for node in cell.topology.nodes), []).append(cell)
    if alike:
        yield Heading(2, "Testbed")
    if modes := offload.describe({run.cell: run.stored.job.topology.offload for run in findings.runs}):
        yield Paragraph(f"Segmentation offload: {modes}.")
    sites = site.split("+") if site and not backend.site_is_private else []
    for number, cells in enumerate(list(alike.values())[:_MAX_DRAWN], 1):
        builder, experiments = (
            cells[0].setup["topology"]["builder"],
            dict.fromkeys(c.experiment for c in cells),
        )
        whose = f" of {', '.join(experiments)}" * bool(findings.plan.source.study.experiments)
        caption = f"The {builder} topology of {count(len(cells), 'cell')}{whose}."
        topologies = [cell.topology for cell in cells]
        if capacity := findings.manifest.capacity:
            topologies = [_as_found(each, capacity) for each in topologies]
        elif not backend.is_virtual:
            caption += " The delay includes the real path's own."
        if backend.is_virtual:
            # A run may have drawn its own RTTs.
            ids = {cell.id for cell in cells}
            topologies = [run.stored.job.topology for run in findings.runs if run.cell.id in ids]
        drawing = draw(list(dict.fromkeys(topologies)), sites, caption)
        drawing = replace(drawing, origin="As it was found.") if capacity else drawing
        yield gallery.add("topology" if len(alike) == 1 else f"topology-{number}", drawing)
    if len(alike) > _MAX_DRAWN:
        yield Paragraph(f"{len(alike) - _MAX_DRAWN} more are not drawn; record.json has them.", tone="aside")


def _as_found(asked: Topology, capacity: Capacity) -> Topology:
    there = within(asked, capacity.cores)
    nodes = (replace(node, cores=capacity.cores[node.name], memory_bytes=0) for node in there.nodes)
    return replace(there, nodes=tuple(nodes))
