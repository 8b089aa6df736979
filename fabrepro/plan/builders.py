"""Load and call topology builders, both those in topologies/ and a study's own."""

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
    """Return the names of the builders that come with fabrepro."""
    return sorted(path.stem for path in environment.bundled("topologies").glob("[a-z]*.py"))


@cache
def builder(name: str) -> ModuleType:
    """Import a bundled builder, which has a model `Settings` and a function `build(settings)`."""
    # The folder lies in one place in a checkout and in another in a wheel.
    package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
    package.__path__ = [str(environment.bundled("topologies"))]
    return importlib.import_module(f"{_PACKAGE}.{name}")


def is_own(name: str) -> bool:
    """Return whether a builder's name is that of one of the study's own files."""
    return name.endswith(".py")


def own_builder(source: Source, name: str) -> ModuleType:
    """Load a study's builder once, with consent. Without a `Settings`, it takes the keys of `Shaping`."""
    memo = source.document.memo
    if (name, 0) not in memo:
        if not source.consent:
            raise BadInput(f"{name} has no consent to run", "Check the study with `fabrepro plan`.")
        raw = source.paths[name].read_bytes()
        if hashlib.sha256(raw).hexdigest() != source.files[name]:
            raise BadInput("this file changed while the study was read", "Run the command again.", name)
        text = yamlfile.text_of(raw, name)
        source.consent(name, text)
        module = analysis.module_of(text, name)
        model = vars(module).setdefault("Settings", Shaping)
        has_settings = isinstance(model, type) and issubclass(model, Shaping)
        if not (has_settings and callable(getattr(module, "build", None))):
            hint = "Define build(settings), and derive any class Settings from fabrepro.builder.Shaping."
            raise BadInput("this is no builder", hint, name)
        memo[name, 0] = module
    loaded: ModuleType = memo[name, 0]
    return loaded


def build(module: ModuleType, name: str, settings: Model) -> Topology:
    """Build the topology, and apply the keys that all builders share, such as `events` and `setup`."""
    with analysis.errors_in_user_code(name) if is_own(name) else nullcontext():
        topology = module.build(settings)
        if not isinstance(topology, Topology):
            raise TypeError("build() must return what fabrepro.builder.network() does")
    if isinstance(settings, Shaping):
        topology = completed(topology, settings)
    return with_roles(topology, settings) if isinstance(settings, Roles) else topology


@cache
def as_data() -> TypeAdapter[tuple[dict[str, Any], Topology]]:
    """Return the converter for a block's resolved keys and its topology, as a record keeps them."""
    return TypeAdapter(tuple[dict[str, Any], Topology])
