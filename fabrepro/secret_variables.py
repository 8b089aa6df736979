"""The environment variables whose values must not reach a record or a package."""

from __future__ import annotations

import os
import re
from pathlib import Path

_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|PASSPHRASE)$")
# A shorter value would turn up by chance.
_MIN_CHARACTERS = 8


def secret_values() -> dict[str, bytes]:
    """Return the value of each variable that is named like a secret, unless it is the path of one."""
    return {
        name: os.fsencode(value)
        for name, value in os.environ.items()
        if _NAME.search(name) and len(value) >= _MIN_CHARACTERS and not Path(value).is_absolute()
    }
