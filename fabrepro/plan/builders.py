"""Topology builders: those in topologies/, and a study's own."""

from __future__ import annotations

import hashlib
import importlib
import sys
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter

from fabrepro.core import environment
from fabrepro.core.errors import BadInput
from fabrepro.study import analysis, yamlfile
from fabrepro.study.fields import Model
from fabrepro.study.load import Source
from fabrepro.testbed.changes import completed
from fabrepro.testbed.roles import Roles, with_roles
from fabrepro.testbed.settings import Shaping
from fabrepro.testbed.topology import Topology

_PACKAGE = "fabrepro_topologies"


@cache
def names() -> list[str]:
    return sorted(path.stem for path in environment.bundled("topologies").glob("[a-z]*.py"))


@cache
def builder(name: str) -> ModuleType:
    """A module with a model `Settings` and a function `build(settings)`."""
    # The folder lies in one place in a checkout and in another in a wheel.
    package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
    package.__path__ = [str(environment.bundled("topologies"))]
    return importlib.import_module(f"{_PACKAGE}.{name}")


def is_own(name: str) -> bool:
    return name.endswith(".py")


def own_builder(source: Source, name: str) -> ModuleType:
    """Run once, and only with consent. Without a `Settings`, it takes the keys of `Shaping`."""
    memo = source.document.memo
    if (name, 0) not in memo:
        if not source.consent:
            raise BadInput(f"{name} has no consent to run", "Check the study with `fabrepro plan`.")
        raw = source.paths[name].read_bytes()
        if hashlib.sha256(raw).hexdigest() != source.files[name]:
            raise BadInput("this changed while the study was read", "Give the command again.", name)
        source.consent(name, text := yamlfile.decode(raw, name))
        module = analysis.module_of(text, name)
        model = vars(module).setdefault("Settings", Shaping)
        if not (
            callable(getattr(module, "build", None))
            and isinstance(model, type)
            and issubclass(model, Shaping)
        ):
            hint = "Define build(settings), and derive any class Settings from fabrepro.builder.Shaping."
            raise BadInput("this is no builder", hint, name)
        memo[name, 0] = module
    found: ModuleType = memo[name, 0]
    return found


def build(module: ModuleType, name: str, settings: Model) -> Topology:
    """With what every builder's keys add."""
    with analysis.blamed(name) if is_own(name) else nullcontext():
        if not isinstance(topology := module.build(settings), Topology):
            raise TypeError("build() must return what fabrepro.builder.network() does")
    topology = completed(topology, settings) if isinstance(settings, Shaping) else topology
    return with_roles(topology, settings) if isinstance(settings, Roles) else topology


@cache
def as_data() -> TypeAdapter[tuple[dict[str, Any], Topology]]:
    """A block's resolved keys and its topology, as a record keeps them."""
    return TypeAdapter(tuple[dict[str, Any], Topology])
