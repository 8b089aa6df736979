"""A record loses nothing of its own to a power cut, and nothing of the user's to fabrepro."""

import json
import os
import shutil
from pathlib import Path

import pytest
from stored import stored

from fabrepro.core.errors import BadInput
from fabrepro.record.evidence import read_runs
from fabrepro.record.ledger import Ledger, checksums_in, install
from fabrepro.record.store import Record, writing
from fabrepro.run.kinds import stored_plan
from fabrepro.run.resume import recover_manifest
from fabrepro.sharing.export import raw_files, stray_files


@pytest.fixture
def folder(tmp_path):
    return stored("sweep", tmp_path)


def add_again(record):
    """Take a run out and add it as a sweep does. Return its folder."""
    run = next(record.stored_runs())
    (record.runs / run.job.key / "run.json").unlink()
    (record.runs / run.job.key).rename(record.scratch / run.job.key)
    record.add(run)
    return record.runs / run.job.key


def installed(folder, texts):
    (staged := folder.with_name("staged")).mkdir(exist_ok=True)
    for name, text in texts.items():
        (staged / name).write_text(text)
    install(staged, folder / ".ledger", Ledger(files=checksums_in(staged)))
    files = (file for file in folder.rglob("[!.]*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_only_files_that_are_as_fabrepro_wrote_them_are_replaced_or_removed(tmp_path):
    (out := tmp_path / "out").mkdir()
    installed(out, dict.fromkeys("abcd", "first"))
    for name in "bde":
        (out / name).write_text("mine")
    found = installed(out, dict.fromkeys("abe", "second"))
    assert found == dict.fromkeys("abe", "second") | dict.fromkeys(
        ("d", "set-aside/b", "set-aside/e"), "mine"
    )
    (out / "b").write_text("mine again")
    found = installed(out, {"b": "third"})
    assert (found["set-aside/b"], found["set-aside/b-2"]) == ("mine", "mine again")


def test_a_ledger_cannot_name_files_outside_its_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "thesis").write_text("mine")
    (out / ".ledger").write_text(json.dumps({"files": {"../thesis": "", str(tmp_path / "thesis"): ""}}))
    installed(out, {"a": "new"})
    assert (tmp_path / "thesis").exists()


def test_a_ledger_cannot_name_a_records_raw_data(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "record.json").write_text("{}")
    (tmp_path / ".ledger").write_text(json.dumps({"files": {"runs": "", "record.json": ""}}))
    installed(tmp_path, {"a": "new"})
    assert (tmp_path / "runs").is_dir() and (tmp_path / "record.json").is_file()


def test_a_run_and_the_manifest_are_synced_before_they_appear(folder, monkeypatch):
    synced, fsync = [], os.fsync

    def spy(descriptor):
        synced.append(Path(f"/proc/self/fd/{descriptor}").readlink())
        fsync(descriptor)

    with writing(folder) as record:
        monkeypatch.setattr(os, "fsync", spy)
        run = add_again(record)
        written = {record.scratch / run.name / file.name for file in run.iterdir() if file.stat().st_size}
        assert written < set(synced) and synced[-1] == record.runs
        synced.clear()
        record.save_manifest(record.manifest())
        assert synced[:2] == [record.scratch / "file", folder]


@pytest.mark.parametrize("damage", [b"", b"\0" * 4096, b'{"format_version": 1, "stu', None])
def test_a_damaged_manifest_is_restored_from_its_backup(damage, folder):
    before = (folder / "record.json").read_bytes()
    with writing(folder):
        (folder / "record.json").unlink()
    if damage is not None:
        (folder / "record.json").write_bytes(damage)
    assert Record(folder).require_runs().study.name == "sweep"
    with writing(folder):
        assert (folder / "record.json").read_bytes() == before


def test_without_a_backup_the_manifest_is_made_again_for_the_same_study_only(folder, tmp_path):
    before = Record(folder).manifest()
    plan, other = (
        stored_plan(before, folder),
        stored_plan(Record(stored("queue", tmp_path)).manifest(), folder),
    )
    (folder / "record.json").write_bytes(b"")
    with pytest.raises(BadInput, match="The runs are kept"):
        Record(folder).require_runs()
    with writing(folder) as record:
        with pytest.raises(BadInput, match="no run here is of this study"):
            recover_manifest(record, other, "lab", ["queue.yaml"])
        recover_manifest(record, plan, "lab", before.arguments)
        after = record.require_runs()
    assert (after.kernel, after.versions, after.seed) == (before.kernel, before.versions, before.seed)
    assert (
        after.recovered
        and [run.is_valid for run in read_runs(record, stored_plan(after, folder))[0]] == [True] * 3
    )


@pytest.mark.parametrize("name", ["run.json", "client1.out"])
def test_a_damaged_run_is_set_aside_and_the_others_stay(name, folder):
    with writing(folder) as record:
        run = add_again(record)
    (run / name).write_bytes(b"")
    if name == "run.json":
        with pytest.raises(BadInput, match="this run is damaged"):
            list(Record(folder).stored_runs())
    with writing(folder) as record:
        assert len(list(record.stored_runs())) == 2
    assert (folder / "set-aside/runs" / run.name / "server1.out").stat().st_size


def test_notes_among_the_runs_are_no_evidence_and_all_raw_files_are(folder):
    raw = set(folder.glob("runs/*/*"))
    with writing(folder) as record:
        listed = add_again(record)
    unlisted = max(folder.glob("runs/*"))
    (folder / "runs/ideas").mkdir()
    notes = [listed / "notes.txt", unlisted / "mine.out", folder / "runs/ideas/a", folder / "runs/todo.md"]
    for file in notes:
        file.write_text("private")
    found = raw_files(record, stored_plan(record.manifest(), folder))
    assert found == raw
    named = [*notes[:2], folder / "runs/ideas", notes[3]]
    assert {folder / name for name in stray_files(record, found)} == set(named)


@pytest.mark.parametrize(
    "names", [["report.md"], ["record.json", "cells.csv"], ["runs/1/run.json"], [".partial/a"]]
)
def test_a_folder_that_only_looks_like_a_record_is_left_alone(names, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    before = set(tmp_path.rglob("*"))
    with pytest.raises(BadInput), writing(tmp_path):
        shutil.rmtree(tmp_path)
    assert set(tmp_path.rglob("*")) == before
