"""Find the home folders of Linux, macOS and Windows in raw bytes."""

from __future__ import annotations

import re

# JSON doubles a backslash and may escape a slash, and a URL encodes both.
_SEPARATOR = rb"(?:\\+/?|/|%5[Cc]|%2[Ff])"
_WORD = rb"(?:[\w.@~'\x80-\xff-]|\\+u[0-9a-fA-F]{4}|%(?!5[Cc]|2[Ff])[0-9A-Fa-f]{2})+(?<!')"
# The folder of a user of Windows or macOS may have spaces. Then another separator must end it.
_SPACED = rb"%b(?: %b){1,3}(?=%b)" % (_WORD, _WORD, _SEPARATOR)
_DRIVE = rb"(?<![A-Za-z])[A-Za-z](?::|%3[Aa])"
_HOME = re.compile(
    rb"(?:(?:%b|/mnt/[a-z]|/cygdrive/[a-z])%b(?i:Users|Documents and Settings)|%bUsers)%b(?P<spaced>%b|%b)"
    % (_DRIVE, _SEPARATOR, _SEPARATOR, _SEPARATOR, _SPACED, _WORD)
    + rb"|%b(?:home[s\d]?\d?)%b(?P<plain>%b)" % (_SEPARATOR, _SEPARATOR, _WORD)
    # Clusters have these at the top.
    + rb"|(?<![\w./:-])/(?:users?|u|scratch)/(?P<cluster>%b)" % _WORD
)
# Searching for these first is much quicker, and most files have none.
_HINT = re.compile(rb"home|[Uu]ser|USERS|ettings|ETTINGS|/u/|/scratch/")


def without_homes(content: bytes, stand_in: bytes) -> bytes:
    return _HOME.sub(stand_in, content) if _HINT.search(content) else content


def owners(content: bytes) -> list[str]:
    """Return the names of the users whose home folders the content shows."""
    found = _HOME.finditer(content) if _HINT.search(content) else ()
    names = (each["spaced"] or each["plain"] or b"" for each in found)
    return [name.decode(errors="replace").rstrip(".") for name in dict.fromkeys(names) if name]
