"""Print for the user. Results go to stdout, and progress, notes and questions to stderr."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def print_result(text: str) -> None:
    """Print a result on stdout."""
    print(printable(text), flush=True)


def say(text: str) -> None:
    """Print progress or a note on stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(printable(text), sys.stderr)


def agrees(question: str) -> bool:
    """Ask a question and return whether the answer is yes. Without a terminal, it is no."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N]: ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file or a host cannot redraw the terminal."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text
    )


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines of text, with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
