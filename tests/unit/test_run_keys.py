"""The run keys and seeds of the bundled studies and templates never change by accident.

A changed key makes `reproduce` run a finished cell again, and hides its stored runs from `report`.
`tests/fixtures/run-keys.json` has a digest of them for each study and profile, as release 0.1.0 gave them,
but for the experiments of papers A, C and D that have since stated `offload: on`.
"""

import json

import pytest
from support import ROOT

from fabrepro.pipelines.plan import plan_pipeline
from fabrepro.plan.cell import digest
from fabrepro.plan.plan import make_plan, run_key, run_seed
from fabrepro.study.load import load
from fabrepro.testbed import congestion

STUDIES = {path.parent.name: path for path in ROOT.glob("studies/*/study.yaml")}
STUDIES |= {f"template {path.stem}": path for path in ROOT.glob("fabrepro/cli/templates/*.yaml")}
PINNED = ROOT / "tests/fixtures/run-keys.json"


def keys_of(path, profile):
    """Return the number of cells, and a digest of each one's first run key and seed."""
    source = load(str(path))
    if source.study.pipeline:
        plan = plan_pipeline(source, {}, profile, repeats=5)
    else:
        plan = make_plan(source, congestion.ANY, profile)
    runs = sorted((run_key(cell, "lab", 1, 1, 1), run_seed(cell, 1, 1, 1)) for cell in plan.cells)
    return {"cells": len(runs), "digest": digest(runs)}


def test_every_bundled_study_and_template_is_pinned():
    assert json.loads(PINNED.read_text()).keys() == STUDIES.keys()


@pytest.mark.parametrize("name", sorted(STUDIES))
def test_run_keys_and_seeds_are_as_pinned(name):
    for profile, pinned in json.loads(PINNED.read_text())[name].items():
        assert keys_of(STUDIES[name], None if profile == "default" else profile) == pinned, profile
