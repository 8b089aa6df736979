"""Where the bundled files and the per-user cache are."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent


def bundled(folder: str) -> Path:
    """`studies`, `topologies` or `playbooks`: inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / "bundled"
    return (inside if inside.is_dir() else _PACKAGE.parent) / folder


def cache() -> Path:
    return Path(os.environ.get("FABREPRO_CACHE") or platformdirs.user_cache_dir("fabrepro")).absolute()
