"""Turn bytes into text, make text safe to store, and word numbers."""

from __future__ import annotations

from collections.abc import Iterable

from fabrepro.core.errors import BadInput


def decode(raw: bytes, errors: str = "replace") -> str:
    """Return the text of a user's file, which is UTF-8, or UTF-16 with a byte-order mark."""
    import webencodings

    text: str = webencodings.decode(raw, "utf-8", errors)[0]
    return text


def without_controls(text: str, replacement: str = " ") -> str:
    """Return the text with each control character replaced, so that it is safe to store and to show."""
    return "".join(character if character.isprintable() else replacement for character in text)


def one_line(text: str) -> str:
    """Return the text on one line, with one space for each run of spaces and control characters."""
    return " ".join(without_controls(text).split())


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 run" and "1,200 runs"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def join(parts: Iterable[str], separator: str = " ") -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def pairs_of(texts: Iterable[str], option: str, form: str) -> dict[str, str]:
    """Read the values of an option that is given as NAME=VALUE, once for each name."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value) or name in pairs:
            raise BadInput(f"write {form}, once for each name", place=option)
        pairs[name] = value
    return pairs
