"""The networks that the runs were made on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fabrepro.plan import offload
from fabrepro.plan.cell import Cell
from fabrepro.report.blocks import Block, Heading, Paragraph
from fabrepro.report.findings import Findings
from fabrepro.report.plots import topology
from fabrepro.report.plots.gallery import Gallery
from fabrepro.testbed.capacity import Capacity
from fabrepro.testbed.graph import within
from fabrepro.testbed.topology import Topology
from fabrepro.text import count

_MOST_DRAWN = 4


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    if findings.manifest.imported or findings.manifest.backend == "local":
        return
    alike: dict[object, list[Cell]] = {}
    for cell in (cell for cell in findings.plan.cells if cell.id in findings.evidence):
        alike.setdefault(tuple((node.name, node.site) for node in cell.topology.nodes), []).append(cell)
    if alike:
        yield Heading(2, "Testbed")
    if modes := offload.describe({run.cell: run.stored.job.topology.offload for run in findings.runs}):
        yield Paragraph(f"Segmentation offload: {modes}.")
    sites = findings.manifest.site.split("+") if findings.manifest.backend == "fabric" else []
    for number, cells in enumerate(list(alike.values())[:_MOST_DRAWN], 1):
        builder, experiments = (
            cells[0].setup["topology"]["builder"],
            dict.fromkeys(c.experiment for c in cells),
        )
        whose = f" of {', '.join(experiments)}" * bool(findings.plan.source.study.experiments)
        caption = f"The {builder} topology of {count(len(cells), 'cell')}{whose}."
        topologies = [cell.topology for cell in cells]
        if capacity := findings.manifest.capacity:
            topologies = [_as_found(each, capacity) for each in topologies]
        elif findings.manifest.backend != "lab":
            caption += " The delay includes the real path's own."
        if findings.manifest.backend == "lab":
            # A run may have drawn its own RTTs.
            ids = {cell.id for cell in cells}
            topologies = [run.stored.job.topology for run in findings.runs if run.cell.id in ids]
        drawing = topology.draw(list(dict.fromkeys(topologies)), sites, caption)
        drawing = replace(drawing, origin="As it was found.") if capacity else drawing
        yield gallery.add("topology" if len(alike) == 1 else f"topology-{number}", drawing)
    if len(alike) > _MOST_DRAWN:
        yield Paragraph(f"{len(alike) - _MOST_DRAWN} more are not drawn; record.json has them.", tone="aside")


def _as_found(asked: Topology, capacity: Capacity) -> Topology:
    there = within(asked, capacity.cores)
    nodes = (replace(node, cores=capacity.cores[node.name], memory_bytes=0) for node in there.nodes)
    return replace(there, nodes=tuple(nodes))
