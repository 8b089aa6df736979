"""Define the blocks of plain text that a report is made of, and write them, escaped, as Markdown or HTML."""

from __future__ import annotations

import base64
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import jinja2

from fabrepro.core.text import join

# This finds Markdown's own marks, GitHub's maths, mentions and bare links, and what starts a list or a rule.
_MARKS = re.compile(r"[\\`*\[\]|#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]")


@dataclass(frozen=True)
class Badge:
    """A badge is a verdict, which the HTML shows in colour."""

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
    # This is shown in bold before the text.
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
    # The folder figures/ has files of this name that end in .png, .pdf and .csv.
    name: str
    caption: str
    png: bytes
    width_px: int


@dataclass(frozen=True)
class Folded:
    """These are details that the HTML opens on a click, and that the Markdown leaves out."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Paragraph | Items | Code | Table | Picture | Folded


def to_markdown(blocks: Iterable[Block]) -> str:
    """Return the blocks as a Markdown document, without the folded ones."""
    return join(map(_markdown_of, blocks), "\n\n") + "\n"


def to_html(title: str, blocks: Sequence[Block]) -> str:
    """Return the blocks as one HTML page that needs no network and no script."""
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


def aside(text: str) -> Paragraph:
    """Return a remark in small print."""
    return Paragraph(text, tone="aside")


def truncated_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], max_rows: int, file: str
) -> list[Block]:
    """Return a table of the first rows. If some are left out, add a remark that the file has them."""
    if len(rows) <= max_rows:
        return [Table(header, rows)]
    remark = f"These are the first {max_rows} of {len(rows):,} rows. All of them are in {file}."
    return [Table(header, rows[:max_rows]), aside(remark)]


def without_empty_columns(header: Sequence[str], rows: Sequence[Sequence[str | Badge]]) -> Table:
    """Return a table of the columns that have something in at least one row."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Table([header[index] for index in kept], [[row[index] for index in kept] for row in rows])


def capital(text: str) -> str:
    """Make the first character upper case. Unlike str.capitalize, this leaves a word such as RTT alone."""
    return text[:1].upper() + text[1:]


def _markdown_of(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_escaped(text)}"
        case Paragraph(text, lead, tone):
            line = _escaped(text)
            if lead:
                line = f"**{_escaped(lead)}{'.' if isinstance(lead, Badge) else ''}** {line}"
            return f"> {line}" if tone == "warning" else line
        case Items(texts):
            return "\n".join(f"- {_escaped(text)}" for text in texts)
        case Code(text):
            return textwrap.indent("\n".join(text.splitlines()), "    ")
        case Table(header, rows):
            lines = [map(_escaped, header), ["---"] * len(header), *(map(_escaped, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Picture(name, caption):
            return f"![{_escaped(name)}](figures/{name}.png)\n\n{_escaped(caption)}"
    return ""


def _escaped(text: object) -> str:
    """Return text on one line, in a form that Markdown shows as it was typed."""
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", _MARKS.sub(r"\\\g<0>", plain))
