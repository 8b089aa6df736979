"""What a draft is made from (a sentence, a text file or a PDF), and the phrases in it that are ambiguous."""

from __future__ import annotations

import json
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from fabrepro.assistant.calls import DATA, BadReply, Caller, list_of, record_of, shown, text_of
from fabrepro.assistant.domain import Domain
from fabrepro.assistant.mentions import mentions_in
from fabrepro.assistant.providers import Question
from fabrepro.core.errors import BadInput
from fabrepro.core.text import decode, one_line

MAX_BYTES = 32_000_000
MAX_PAGES = 100
MAX_LETTERS = 1_000_000
# A longer text is a document, which speaks of more than it asks for.
_REQUEST_LETTERS = 600

_SYSTEM = (
    "You review the description of an experiment. Find up to three"
    " ambiguous phrases whose reading would change its"
    f" result. Copy each phrase exactly, and give two short readings"
    f" and a short rewrite that settles it. {DATA}"
)
_EXAMPLE = (
    shown("Is the new disk much faster with 4 writers on a big file?"),
    json.dumps(
        {
            "ambiguous": [
                {
                    "phrase": "much faster",
                    "readings": ["more bytes a second", "lower latency"],
                    "rewrite": "twice the throughput",
                },
                {
                    "phrase": "big file",
                    "readings": ["fits in memory", "larger than memory"],
                    "rewrite": "a 100 GB file",
                },
            ]
        }
    ),
)


class Text(BaseModel):
    # The file's name, or nothing for a request.
    name: str
    whole: str
    # What the model is shown.
    shown: str

    @property
    def is_request(self) -> bool:
        """Say whether the text is short enough to be a request, and not a document."""
        return len(self.whole) <= _REQUEST_LETTERS

    def quoted(self, quote: str) -> str | None:
        """Return the quote as the text spells it, or None if the text does not have those words."""
        words = re.escape(tidy(quote).strip('."')).replace(r"\ ", "[ -]")
        found = re.search(rf"(?i)(?<![^\W_]){words}(?![^\W_])", self.whole) if words else None
        return found[0] if found else None


def tidy(text: str) -> str:
    """Return the text on one line, without ligatures, curly quotes or the hyphens of broken words."""
    plain = unicodedata.normalize("NFKC", re.sub(r"(?<=[a-z])-\r?\n(?=[a-z])", "", text))
    plain = plain.translate(str.maketrans("‘’“”‐‑", "''\"\"--"))
    return one_line(plain)


def read_text(given: str, domains: Sequence[Domain], most_letters: int) -> Text:
    """Read the text to draft from. `given` is a file's path, or the request itself."""
    is_file = os.path.isfile(given)  # noqa: PTH113 (Path raises on a long name)
    if not is_file and re.fullmatch(r"(?i)\S+|.*\.(pdf|txt|md)", given.strip()):
        raise BadInput(
            f"there is no file '{given[:200]}'", "Name a PDF or a text file, or ask in a sentence."
        )
    own = _read(Path(given)) if is_file else given
    if len(own) > MAX_LETTERS:
        raise BadInput(
            f"the text is over the limit of {MAX_LETTERS:,} letters", "Give the part that matters."
        )
    if not tidy(own):
        raise BadInput("this has no text", "A scanned PDF needs OCR first.", given if is_file else "")
    whole = tidy(own)
    name = tidy(Path(given).name) if is_file else ""
    return Text(name=name, whole=whole, shown=_excerpt(whole, domains, most_letters))


def _read(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise BadInput(f"the file is over the limit of {MAX_BYTES:,} bytes", "Give its text.", str(file))
    if b"%PDF-" in (raw := file.read_bytes())[:1024]:
        return _pdf(file)
    if "\0" in (text := decode(raw)):
        raise BadInput("this is neither a PDF nor text", "Save it as one.", str(file))
    return text


def _pdf(file: Path) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = pypdf.PdfReader(file).pages
        if len(pages) <= MAX_PAGES:
            return "\n".join(page.extract_text() for page in pages)
    # A damaged file raises nearly anything.
    except Exception as error:
        cause = f"this PDF cannot be read ({type(error).__name__})"
        raise BadInput(cause, "If it is encrypted or damaged, print it to a new one.", str(file)) from None
    raise BadInput(
        f"the PDF is over the limit of {MAX_PAGES} pages", "Give the pages that matter.", str(file)
    )


def _excerpt(whole: str, domains: Sequence[Domain], most: int) -> str:
    """Return the opening and the sentences that name the most settings, in order, up to a length."""
    if len(whole) <= most:
        return whole
    sentences = [part[:1000] for part in re.split(r"(?<=[.?!]) (?=[A-Z])", whole)]

    def worth(index: int) -> float:
        found = (
            m for d in domains for m in mentions_in(sentences[index], d, d.package.parameters) if m.readings
        )
        return 99 if index < 3 else sum(1 + bool(m.amounts) for m in found) / len(sentences[index]) ** 0.5

    kept, room = [], most
    for index in sorted(range(len(sentences)), key=worth, reverse=True):
        if len(sentences[index]) < room:
            kept.append(index)
            room -= len(sentences[index]) + 1
    return " ".join(sentences[index] for index in sorted(kept))


class Ambiguity(BaseModel):
    phrase: str
    readings: list[str]
    rewrite: str


def ambiguities(text: Text, caller: Caller) -> list[Ambiguity]:
    """Ask for ambiguous phrases, which only the reviewer sees. One that is not in the text is dropped."""
    each = record_of(phrase=text_of(200), readings=list_of(text_of(200), 3), rewrite=text_of(300))
    question = Question(
        "ambiguity", _SYSTEM, shown(text.shown), record_of(ambiguous=list_of(each, 3)), [_EXAMPLE]
    )
    try:
        found = caller.ask(question, may_be_cut=True)["ambiguous"]
    except BadReply:
        return []
    quoted = {phrase: item for item in found if (phrase := text.quoted(item["phrase"]))}
    return [
        Ambiguity(phrase=phrase, readings=list(map(tidy, item["readings"])), rewrite=tidy(item["rewrite"]))
        for phrase, item in quoted.items()
    ]
