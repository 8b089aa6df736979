"""Blocks as one HTML file that needs no network and no script."""

from __future__ import annotations

import base64
from collections.abc import Sequence

import jinja2

from fabrepro.report.blocks import Block


def render(title: str, blocks: Sequence[Block]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fabrepro.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("report.html").render(title=title, blocks=blocks)
