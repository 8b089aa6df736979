"""A stage gets its parameters as they were written, and its inputs as they were made."""

import importlib.util
import json
from pathlib import Path

import pytest
import yaml
from support import ROOT

from fabrepro.assistant.drafting.generate import _Dumper
from fabrepro.pipelines.plan import plan_pipeline
from fabrepro.record.manifest import StoredStudy
from fabrepro.study.load import from_text


def params_of(written, **options):
    text = f"pipeline: {{stages: {{fit: {{run: [fit], params: {written}}}}}}}"
    (stage,) = plan_pipeline(from_text("test", text, None, "study.yaml", **options), {}).cells
    return stage.settings.params


def test_quotes_keep_a_parameter_text():
    written = """{release: "1.10", chromosomes: ['1', X], label: "true", cut: 1.10, flag: true}"""
    expected = {"release": "1.10", "chromosomes": ["1", "X"], "label": "true", "cut": 1.1, "flag": True}
    assert params_of(written) == expected


def test_an_older_record_keeps_the_parameters_that_it_ran_with():
    stored = StoredStudy(name="test", text="", analysis=None, resolved=[])
    assert params_of('{release: "1.10"}', keeps_quotes=stored.keeps_quotes) == {"release": 1.1}


def test_a_drafts_decimal_stays_a_number():
    written = yaml.dump({"fdr": "0.10"}, Dumper=_Dumper, default_flow_style=True)
    assert params_of(written.strip()) == {"fdr": 0.1}


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Load the script that runs a task, with every file over ten bytes counting as large."""
    spec = importlib.util.spec_from_file_location("task", ROOT / "playbooks/pipeline/task.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "LARGE_BYTES", 10)
    monkeypatch.chdir(tmp_path)
    Path("made").mkdir()
    Path("made/reads").write_text("ACGT" * 10)
    return module


def test_a_large_input_that_changes_and_keeps_its_size_is_noticed(task):
    reads = Path("made/reads")
    Path("made/stage.json").write_text(json.dumps({"wrote": {"reads": task.fingerprint(reads)}}))
    assert task.as_found(reads) == task.as_made(reads)
    Path("other").write_text("TTTT" * 10)
    Path("other").replace(reads)
    assert task.as_found(reads) != task.as_made(reads)


def test_an_older_working_folder_is_still_used(task):
    Path("made/stage.json").write_text(json.dumps({"wrote": {"reads": "40 bytes"}}))
    assert task.as_found(Path("made/reads")) == "40 bytes"
