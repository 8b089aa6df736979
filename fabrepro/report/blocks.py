"""What a report is made of. Every string in a block is plain text; each writer escapes it."""

from __future__ import annotations

import base64
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import jinja2


@dataclass(frozen=True)
class Badge:
    verdict: str
    note: str = ""

    def __str__(self) -> str:
        return f"{self.verdict} ({self.note})" if self.note else self.verdict


@dataclass(frozen=True)
class Link:
    text: str
    anchor: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Heading:
    level: int
    text: str
    anchor: str = ""


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: str | Badge = ""
    tone: Literal["plain", "aside", "warning", "headline"] = "plain"


@dataclass(frozen=True)
class Items:
    texts: Sequence[str]


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Badge | Link]]


@dataclass(frozen=True)
class Picture:
    # figures/ has it as .png, .pdf and .csv.
    name: str
    caption: str
    png: bytes
    width_px: int


@dataclass(frozen=True)
class Folded:
    """Detail that the HTML opens on a click, and the Markdown leaves out."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Paragraph | Items | Code | Table | Picture | Folded


def table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int, rest_in: str) -> list[Block]:
    """A table that is cut to a readable length, and says so."""
    cut = Paragraph(f"These are the first {most} of {len(rows):,} rows; {rest_in} has all.", tone="aside")
    return [Table(header, rows[:most]), *[cut] * (len(rows) > most)]


def capital(text: str) -> str:
    """Unlike str.capitalize, it leaves an RTT alone."""
    return text[:1].upper() + text[1:]


# MERGED: Blocks as Markdown.
# Besides Markdown's own marks: GitHub's maths, mentions and bare links, and what starts a list or a rule.
_MARKS = re.compile(r"[\\`*\[\]|#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]")


def to_markdown(blocks: Iterable[Block]) -> str:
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


# MERGED: Blocks as one HTML file that needs no network and no script.
def to_html(title: str, blocks: Sequence[Block]) -> str:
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
