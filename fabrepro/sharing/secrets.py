"""Find keys and tokens, which a command may have printed or a study's file may hold."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from fabrepro.errors import BadInput
from fabrepro.secret_variables import secret_values
from fabrepro.sharing.compressed import layers
from fabrepro.sharing.layout import STUDY

# Each begins with plain text, which is quick to search for, and matches the whole secret.
_SHAPES = {
    "a private key": (
        rb"BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr])+[\w+/:-]{8}(?:[\w+/=:,.\s\\]|-(?!-))*"
    ),
    "a model's key": rb"sk-(?:ant|proj)-[\w-]{20,}",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}",
    "a GitHub access token": rb"github_pat_\w{30,}",
    "an identity token": rb"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "an AWS key": rb"AKIA(?<![A-Z]AKIA)(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16}\b",
    "an address with a password": rb"://[\w.%-]+:[^\s/@\"'$<{]{6,}@\w",
}


def refuse_secrets(
    files: Iterable[tuple[str, bytes]], of_environment: bool = True, throwaway: Iterable[bytes] = ()
) -> None:
    """Refuse the first secret in these named contents, unless it is also in one of the `throwaway` ones.

    Taking a secret out would change the evidence, so that is left to its owner.
    """
    shapes = {what: re.compile(shape) for what, shape in _SHAPES.items()}
    for name, value in secret_values().items() if of_environment else ():
        shapes[f"the value of {name}"] = re.compile(re.escape(value))
    allowed = {secret for content in throwaway for _, _, secret in _secrets(content, shapes)}
    for file, content in files:
        for what, line, secret in _secrets(content, shapes):
            if secret in allowed:
                continue
            hint = "Take it out, and export again."
            if file.startswith(f"{STUDY}/"):
                option = f"--throwaway {shlex.quote(file.removeprefix(f'{STUDY}/'))}"
                hint = f"If it protects nothing and may be published, add {option}. If not, take it out."
            cause = f"this looks like {what}, and would be published"
            raise BadInput(cause, f"{hint} Nothing was written.", f"{file}:{line}")


def _secrets(content: bytes, shapes: Mapping[str, re.Pattern[bytes]]) -> Iterator[tuple[str, int, bytes]]:
    """Yield each one's kind, its line, and its text without line ends, whether plain or escaped in JSON."""
    # Without its zero bytes, UTF-16 text has the same secrets as any other.
    for layer in (each.replace(b"\0", b"") for each in layers(content)):
        for what, shape in shapes.items():
            for found in shape.finditer(layer):
                yield what, layer.count(b"\n", 0, found.start()) + 1, re.sub(rb"\s|\\+[nr]", b"", found[0])
