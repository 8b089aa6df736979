"""Blocks as Markdown."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

from fabrepro.report.blocks import Block, Code, Heading, Items, Paragraph, Picture, Table

# Besides Markdown's own marks: GitHub's maths, mentions and bare links, and what starts a list or a rule.
_MARKS = re.compile(r"[\\`*\[\]|#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]")


def render(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _text(text: object) -> str:
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", _MARKS.sub(r"\\\g<0>", plain))


def _block(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_text(text)}"
        case Paragraph(text, lead, tone):
            stop = "" if isinstance(lead, str) else "."
            return "> " * (tone == "warning") + f"**{_text(lead)}{stop}** " * bool(lead) + _text(text)
        case Items(texts):
            return "\n".join(f"- {_text(text)}" for text in texts)
        case Code(text):
            return textwrap.indent("\n".join(text.splitlines()), "    ")
        case Table(header, rows):
            lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Picture(name, caption):
            return f"![{_text(name)}](figures/{name}.png)\n\n{_text(caption)}"
    return ""
