"""What fabrepro takes from its surroundings: bundled files, the cache and secret variables."""

from __future__ import annotations

import os
import re
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled(folder: str) -> Path:
    """Return the folder `studies`, `topologies` or `playbooks`, in a wheel or in a checkout."""
    inside = _PACKAGE / "bundled"
    return (inside if inside.is_dir() else _PACKAGE.parent) / folder


def cache() -> Path:
    """Return the user's cache folder, which FABREPRO_CACHE can move."""
    return Path(os.environ.get("FABREPRO_CACHE") or platformdirs.user_cache_dir("fabrepro")).absolute()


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
