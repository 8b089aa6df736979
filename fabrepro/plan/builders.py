"""Load a topology builder from topologies/."""

from __future__ import annotations

import importlib.util
import sys
from functools import cache
from types import ModuleType

from fabrepro import places


@cache
def names() -> list[str]:
    return sorted(path.stem for path in places.bundled("topologies").glob("[a-z]*.py"))


@cache
def builder(name: str) -> ModuleType:
    """A module with a model `Settings` and a function `build(settings)`."""
    path = places.bundled("topologies") / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"fabrepro_topology_{name}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
