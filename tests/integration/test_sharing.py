"""Test what a package holds, what `verify` catches, and that the notebook and the Weave run."""

import getpass
import gzip
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from packages import run, shares
from support import LOSS_STUDY, rows, verdicts

import fabrepro
from fabrepro.backends.lab.backend import Lab
from fabrepro.sharing import archive, export, metadata
from fabrepro.sharing.layout import files_in

# This study names its author in its text, its code and its output. Its code leaves a trace when it runs.
PERSONAL_STUDY = {
    "study.yaml": """\
title: Sizes, by Quillfeather
topology: {builder: single_node}
workload:
  kind: command
  duration: 1s
  commands: {tool: {run: [sh, tool.sh], metrics: {size: {pattern: '^size (\\d+)$'}}}}
files: tool.sh
repeats: 3
claims:
  - {id: large, says: It is large., measure: {value: size}, expect: "> 5"}
  - {id: doubled, says: Twice it is small., measure: {function: doubled}, expect: "< 5"}
""",
    "tool.sh": """\
# From q.feather@example.edu
echo size 7
echo "in /home/quillfeather/x on $(uname -n), for Zebrafinch"
printf '{"system_info": "Linux node7.zanzibar.example.edu 6.1 #1"}\\nzanzibar? node7.\\n'
""",
    "analysis.py": """\
import os, pathlib  # /home/quillfeather
if "TRACE" in os.environ:
    pathlib.Path(os.environ["TRACE"]).touch()
def doubled(runs):
    return 2 * runs["size"].mean()
""",
}


def unpacked(package, folder):
    folder.mkdir(exist_ok=True)
    return archive.unpack(package, folder)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def rewrite_checksums(folder, crate_too=True):
    """Make the checksums match the edited files, as a forger would."""
    files = [file for file in (*files_in(folder), *folder.glob(".*")) if file.name != "SHA256SUMS"]
    if crate_too:
        data = json.loads((folder / "ro-crate-metadata.json").read_text())
        parts = metadata._parts(archive.checksums_of(folder, files))
        for entity in (entity for entity in data["@graph"] if "identifier" in entity):
            entity["identifier"] = f"sha256:{parts.get(entity['name'])}"
        (folder / "ro-crate-metadata.json").write_text(json.dumps(data))
    archive.write_checksums(folder, archive.checksums_of(folder, files))


def differing(folder, *options):
    """Return the DIFFERS lines of a verification that must fail."""
    output = run("verify", folder, *options, status=1)
    assert "Verified" not in output
    return "\n".join(line for line in output.splitlines() if line.startswith("DIFFERS"))


@pytest.fixture(scope="module")
def exported(finished_record, tmp_path_factory):
    record = shutil.copytree(finished_record, tmp_path_factory.mktemp("exported") / "record")
    for name in (".held-fabric.json", "id_rsa", "runs/.env"):
        (record / name).write_text("left behind")
    return shares(record, "--author", "Ada Lovelace", "--license", "CC-BY-4.0")


@pytest.fixture
def package(exported, tmp_path):
    return unpacked(exported, tmp_path / "unpacked")


@pytest.fixture(scope="module")
def personal(tmp_path_factory):
    """Return a record of the study that names its author."""
    folder = tmp_path_factory.mktemp("own") / "zebrafinch-grant"
    folder.mkdir()
    for name, text in PERSONAL_STUDY.items():
        (folder / name).write_text(text)
    run("approve", folder, "--by", "Jo Quillfeather", "--yes")
    return fabrepro.reproduce(folder, folder / "record", yes=True).folder


@pytest.fixture(scope="module")
def anonymous(personal):
    return shares(
        personal, "--anonymous", "--hide", "zebrafinch", "--hide", "zanzibar", "--author", "Q. Feather"
    )


def test_a_package_holds_the_record_and_nothing_that_lay_beside_it(package, exported, finished_record):
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=package, check=True)
    assert not any(b"left behind" in file.read_bytes() for file in package.rglob("*") if file.is_file())
    for file in files_in(finished_record):
        assert (package / "record" / file.relative_to(finished_record)).read_bytes() == file.read_bytes()
    with tarfile.open(exported) as opened:
        assert {(entry.uname, entry.uid) for entry in opened} == {("", 0)}
    assert "\npandas==" in (package / "requirements.txt").read_text()

    graph = {
        entity["@id"]: entity
        for entity in json.loads((package / "ro-crate-metadata.json").read_text())["@graph"]
    }
    root = graph[graph["ro-crate-metadata.json"]["about"]["@id"]]
    assert root["name"] and root["description"] and root["datePublished"]
    assert graph[root["license"]["@id"]]["name"] == "CC-BY-4.0"
    assert [graph[link["@id"]]["name"] for link in root["author"]] == ["Ada Lovelace"]
    assert all((package / part["@id"]).exists() and part["@id"] in graph for part in root["hasPart"])


def test_the_appendix_gives_a_claims_command_with_what_its_runs_took(package, monkeypatch):
    part = (package / "README.md").read_text().partition("### C1")[2].partition("### C2")[0]
    keys = [row["key"] for row in rows(package / "record/runs.csv") if row["loss_fraction"] != "0"]
    stored = [json.loads((package / "record/runs" / key / "run.json").read_text()) for key in keys]
    assert f"6 runs took {sum(data['outcome']['wall_s'] for data in stored):.0f} s" in part
    monkeypatch.chdir(package)
    [command] = [shlex.split(line) for line in part.splitlines() if line.startswith("    fabrepro")]
    assert json.loads(run("plan", *command[2:], "--json"))["runs"] == 6


def test_one_changed_raw_byte_is_named_however_the_checksums_were_rewritten(package):
    key = rows(package / "record/runs.csv")[0]["key"]
    file = package / "record/runs" / key / "client1.out"
    raw = bytearray(file.read_bytes())
    # Change one digit of the number of bytes received.
    at = raw.index(b'"bytes":', raw.index(b'"sum_received"')) + len(b'"bytes":\t') + 2
    raw[at] = ord("1") if raw[at] != ord("1") else ord("2")
    file.write_bytes(raw)
    assert f"record/runs/{key}/client1.out: its checksum differs" in differing(package)
    rewrite_checksums(package, crate_too=False)
    assert f"record/runs/{key}/: it has changed since the export" in differing(package)
    rewrite_checksums(package)
    assert f"record/runs.csv: line 2 (the run {key}) has goodput_bps" in differing(package)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        (
            "record/verdicts.json",
            '"not supported"',
            '"supported"',
            "the claim cubic-shrugs, verdict is 'supported', and the raw files give 'not supported'",
        ),
        ("record/report.html", ">not supported<", ">supported<", "the table of verdicts"),
        ("record/report.md", "**not supported.**", "**supported.**", "the claim cubic-shrugs"),
        ("README.md", "**Not supported.**", "**Supported.**", "the claim cubic-shrugs"),
        ("record/report.md", "\n\n**Evidence.**", "\n\nAll is well.\n\n**Evidence.**", "the summary"),
        ("record/report.md", " |\n\n", " |\n| 3 | More | supported | | |\n\n", "the table of verdicts"),
        ("record/report.html", "<main>\n", "<main>\n<h1>Supported</h1><div hidden>\n", "the summary"),
        ("record/report.html", "<h3", "<!-- <h3", "it has a comment"),
        ("README.md", "**Overall.**", "Not so: **Overall.**", "the overall verdict"),
        ("record/series.csv", "measured", "imported", "line 2"),
        ("study/study.yaml", "15Mbit", "1Mbit", "it is not the one"),
    ],
)
def test_an_edit_is_named_though_the_checksums_were_rewritten(file, old, new, named, package):
    edit(package / file, old, new)
    rewrite_checksums(package)
    assert f"{file}: {named}" in differing(package)


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_a_verdict_edited_in_a_tests_table_is_named(name, record):
    before, header, after = (record / name).read_text().rpartition("Cells that meet it")
    (record / name).write_text(before + header + after.replace("not supported", "supported", 1))
    assert f"{name}: the claim cubic-shrugs" in differing(record)


def test_a_report_that_is_older_than_the_runs_is_explained(record):
    lines = (record / "runs.csv").read_text().splitlines(keepends=True)
    (record / "runs.csv").write_text("".join(lines[:-2]))
    assert "runs.csv lacks 2 runs, as after a sweep that was stopped" in run("verify", record, status=1)


def test_lost_and_added_files_are_named_but_not_those_of_a_rerun(package):
    (package / "rerun").mkdir()
    (package / "rerun/record.json").touch()
    assert run("verify", package).endswith("Verified.\n")
    (package / "seaborn.py").touch()
    assert "seaborn.py: it is not in" in differing(package)
    (package / "study/more.py").touch()
    lost = next(package.glob("record/runs/*/run.json"))
    lost.unlink()
    differences = differing(package)
    assert (
        "study/more.py: it is not in" in differences
        and f"{lost.relative_to(package)}: it is missing" in differences
    )
    (package / "SHA256SUMS").unlink()
    assert "SHA256SUMS: it is missing" in differing(package)


def test_a_run_that_was_copied_into_another_repeat_is_named(record):
    key, other = (row["key"] for row in rows(record / "runs.csv")[3:5])
    seed, its_seed = (row["seed"] for row in rows(record / "runs.csv")[3:5])
    copy_iperf3_output(record / "runs" / key, record / "runs" / other)
    edit(record / "runs" / other / "run.json", its_seed, seed)
    run("report", record)
    assert f"{other} (cc cubic, loss 2%, repeat 2): its seed does not follow" in differing(record)
    # Under another key, as in an anonymous package, its seed cannot be derived.
    edit(record / "runs" / other / "run.json", other, "0" * 16)
    (record / "runs" / other).rename(record / "runs" / ("0" * 16))
    run("report", record)
    assert "it has the seed of repeat" in differing(record)


def test_a_record_in_mid_sweep_has_no_series_and_verifies(record):
    (record / "series.csv").unlink()
    assert "There is no series.csv" in run("verify", record)


def rerun_one_of(record, keys):
    """Keep only these runs, and return the output of one rerun. The tables then differ too, as expected."""
    for folder in record.glob("runs/*"):
        if folder.name not in keys:
            shutil.rmtree(folder)
    return run("verify", record, "--rerun=1", status=1)


def copy_iperf3_output(source, folder):
    """Copy only iperf3's output. The queues that another run read back have its own ACK bursts."""
    for file in (*source.glob("client*"), *source.glob("server*")):
        shutil.copy(file, folder)


def test_a_rerun_catches_raw_data_that_was_forged_throughout(record, finished_record):
    key, other = (row["key"] for row in rows(record / "runs.csv")[3:5])
    # Another repeat's output is valid in every way, but is not what this seed gives.
    copy_iperf3_output(finished_record / "runs" / other, record / "runs" / key)
    assert f"the run {key} (cc cubic, loss 2%, repeat 1): goodput_bps is" in rerun_one_of(record, [key])


@pytest.mark.parametrize(
    ("files", "what"), [("record.json", "host system"), ("runs/*/run.json", "Python in guests")]
)
def test_a_rerun_with_other_software_is_held_to_the_spread_of_the_repeats(
    files, what, record, finished_record
):
    for file in record.glob(files):
        file.write_text(re.sub(f'"{what}": ?"', r"\g<0>Another ", file.read_text()))
    keys = [row["key"] for row in rows(record / "runs.csv")[3:6]]
    for key, other in zip(keys, keys[1:] + keys[:1], strict=True):
        copy_iperf3_output(finished_record / "runs" / other, record / "runs" / key)
    assert "1 rerun, with another kernel or other tools, fell within the spread" in rerun_one_of(record, keys)
    for key in keys:
        file = record / "runs" / key / "client1.out"
        file.write_text(
            re.sub(r'("sum_received".*?"bytes":\s*)\d+', r"\g<1>99999", file.read_text(), flags=re.S)
        )
    assert "and its cell's repeats predict" in rerun_one_of(record, keys)


def test_a_packages_code_does_not_run_unasked(anonymous, tmp_path, monkeypatch):
    trace = tmp_path / "trace"
    monkeypatch.setenv("TRACE", str(trace))
    folder = unpacked(anonymous, tmp_path / "unpacked")
    output = run("verify", folder, status=2)
    assert "the claims doubled, since analysis.py was not run" in output and "Verified" not in output
    assert "1 verdict follow" in output
    assert "no consent" in run("export", folder / "record", "--out", tmp_path / "p.tgz", status=2)
    edit(folder / "record/verdicts.json", '"supported"', '"undecided"')
    assert "the claim large, verdict" in differing(folder)
    assert not trace.exists()
    assert "only lab runs" in run("verify", anonymous, "--yes", "--rerun=1", status=1)
    assert trace.exists()


def test_a_rerun_asks_before_a_studys_commands(record, monkeypatch):
    edit(record / "record.json", "duration: 8s,", "duration: 8s, commands: {sly: {run: [touch, trace]}},")
    monkeypatch.setattr(Lab, "acquire", lambda *_: pytest.fail("the lab was started"))
    output = run("verify", record, "--rerun=1", status=1)
    assert "touch trace" in output and "The reruns, since the study's commands have no consent" in output


def test_an_anonymous_package_names_nobody_and_keeps_its_verdicts(anonymous, personal, tmp_path):
    folder = unpacked(anonymous, tmp_path)
    names = [
        "quillfeather",
        "feather@",
        "zebrafinch",
        "zanzibar",
        "node7",
        str(personal.parent.parent).lower(),
    ]
    names += [name.lower() for name in (getpass.getuser(), socket.gethostname()) if len(name) > 9]
    for file in (file for file in folder.rglob("*") if file.is_file()):
        content = os.fsencode(file.relative_to(tmp_path)) + file.read_bytes()
        assert not [name for name in names if name.encode() in content.lower()], file
    before, after = (
        [(claim["verdict"], claim["edited"]) for claim in verdicts(record)["claims"]]
        for record in (personal, folder / "record")
    )
    assert before == after == [("supported", False), ("not supported", False)]
    assert "Quillfeather" in (personal / "record.json").read_text()


def test_a_smoke_tests_own_table_stays_a_smoke_test_when_imported(record, tmp_path):
    (tmp_path / "mine.yaml").write_text(LOSS_STUDY + "profiles: {quick: {repeats: 3}}\n")
    manifest = json.loads((record / "record.json").read_text()) | {"profile": "quick"}
    (record / "record.json").write_text(json.dumps(manifest))
    run("import", tmp_path / "mine.yaml", record / "runs.csv", "--out", tmp_path / "theirs")
    assert "the quick profile is a smoke test" in verdicts(tmp_path / "theirs")["counts"]


def test_people_are_hidden_in_every_spelling_and_a_credits_plain_words_stay(record, tmp_path):
    study = LOSS_STUDY + "# The next step, in 2025: Müller, José; MÜLLER; M\\u00fcller; Okafor. okafor25\n"
    (tmp_path / "mine.yaml").write_text(study)
    credit = ["--credit", "The lab next door (Okafor), 2025"]
    run("import", tmp_path / "mine.yaml", record / "runs.csv", "--out", tmp_path / "theirs", *credit)
    output = run(
        "export", tmp_path / "theirs", "--out", tmp_path / "p.tgz", "--anonymous", "--author", "José Müller"
    )
    assert "study/study.yaml still has okafor within a longer word" in output and "u00fc" not in output
    text = (unpacked(tmp_path / "p.tgz", tmp_path / "unpacked") / "study/study.yaml").read_text()
    assert "# The next step, in 2025: anonymous, anonymous; anonymous; anonymous; anonymous." in text


def test_a_name_that_the_results_depend_on_is_not_hidden_silently(personal):
    output = run(
        "export",
        personal,
        "--out",
        personal.with_name("no.tgz"),
        "--anonymous",
        "--hide=size",
        "-y",
        status=2,
    )
    assert "--spare" in output and not personal.with_name("no.tgz").exists()


def test_what_must_not_be_published_stops_the_export(record, personal, monkeypatch):
    def refused(folder=record, status=2):
        output = run("export", folder, "--out", record.with_name("out") / "p.tar.gz", "--yes", status=status)
        assert not list(record.with_name("out").iterdir())
        return output

    monkeypatch.setattr(export, "MAX_BYTES", 100_000)
    assert "Artifact Manager takes 0.1 MB" in refused(status=1)
    monkeypatch.setenv("SOME_TOKEN", "made-up-for-this-test")
    leak = next(record.glob("runs/*")) / "client1.out"
    for text in ("made-up-for-this-test", "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEga2V5"):
        leak.write_text(f"\n{text}")
        output = refused()
        assert f"{leak.relative_to(record.parent)}:2: this looks like" in output
        assert text not in output
    leak.unlink()
    leak.symlink_to(record / "record.json")
    assert "a link" in refused() and "a link" in run("verify", record, status=2)
    moved = shutil.copytree(personal, record.with_name("moved"))
    edit(moved / "record.json", f'"{personal.parent}"', '"gone"')
    assert "'tool.sh' was not found" in refused(moved)


def entry(name, kind=tarfile.REGTYPE, **more):
    made = tarfile.TarInfo(name)
    made.type = kind
    for key, value in more.items():
        setattr(made, key, value)
    return made.tobuf()


HOSTILE = {
    "up": (entry("p/../../escaped"), "outside its folder"),
    "absolute": (entry("ROOT/escaped"), "outside its folder"),
    "symbolic link": (entry("p/out", tarfile.SYMTYPE, linkname="../..") + entry("p/out/escaped"), "a link"),
    "hard link": (entry("p/out", tarfile.LNKTYPE, linkname="../../p.tgz"), "a link"),
    "device": (entry("p/null", tarfile.CHRTYPE, devmajor=1, devminor=3), "a device"),
    "pipe": (entry("p/pipe", tarfile.FIFOTYPE), "a device"),
    "twice": (entry("p/a") * 2, "p/a twice"),
    "huge file": (entry("p/zeros", size=10**12), "unpacks to over"),
    "huge header": (entry("p/long", tarfile.GNUTYPE_LONGNAME, size=4 * 10**9), "header of over"),
    "many entries": (entry("p", tarfile.DIRTYPE) * 1000, "unpacks to over"),
    "escape sequence": (entry("p/\x1b[2J"), "unprintable"),
    "cut short": (entry("p/a", size=9000), "damaged"),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_archive_is_refused(case, tmp_path, monkeypatch):
    content, message = HOSTILE[case]
    if case == "absolute":
        content = entry(f"{tmp_path}/escaped")
    (tmp_path / "p.tgz").write_bytes(gzip.compress(content + bytes(1024)))
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(archive, "_ALWAYS_ALLOWED_BYTES", 1_000_000)
    assert message in run("verify", tmp_path / "p.tgz", status=2)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["p.tgz", "scratch"]


def test_the_weave_runs_as_loomai_would_run_it(anonymous, tmp_path):
    folder = unpacked(anonymous, tmp_path)
    weave = json.loads((folder / "weave.json").read_text())
    assert weave["category"] == "weave" and all(
        5 <= len(weave[key]) <= 255 for key in ("name", "description")
    )
    given = {argument["name"]: argument["default"] for argument in weave["args"]} | {"REPEATS": "4"}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def started(**more):
        variables = os.environ | given | {"PATH": path, "TRACE": str(tmp_path / "trace"), **more}
        command = ["bash", weave["run_script"], "a-slice"]
        options = {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, capture_output=True, text=True, **options)

    refused = started()
    assert refused.returncode == 2 and "set CONSENT=yes" in refused.stdout
    assert not (tmp_path / "trace").exists() and not list(folder.glob("rerun-weave/*/runs"))
    done = started(CONSENT="yes")
    assert done.returncode == 0 and "### PROGRESS: Done" in done.stdout, done.stderr
    assert [row["size"] for row in rows(folder / "rerun-weave/local/runs.csv")] == ["7"] * 4
    assert (folder / "rerun-weave/local-comparison/report.html").is_file()
    # The notebook and the appendix need that folder for a record of their own.
    assert not (folder / "rerun").exists()
    assert run("verify", folder, "--yes").endswith("Verified.\n")


def test_the_notebook_runs_on_the_fabrepro_that_the_package_carries(anonymous, tmp_path, monkeypatch):
    folder = unpacked(anonymous, tmp_path / "unpacked")
    [wheel] = folder.glob("software/*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "carried")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "carried"))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(folder / "explore.ipynb", 4)
    nbformat.validate(notebook)
    # The last cell runs as it was exported, and then once more with the reader's consent.
    trusted = notebook.cells[-1].source.replace("trusted = False", "trusted = True")
    unchanged = "import os\nassert not os.path.exists('rerun')"
    notebook.cells += map(nbformat.v4.new_code_cell, (unchanged, trusted, "fabrepro.__file__"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    shown = [out.data for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out]
    assert "Twice it is small." in shown[0]["text/html"] and any("image/png" in data for data in shown)
    assert "verdict_again" in shown[-2]["text/plain"] and "carried" in shown[-1]["text/plain"]
    assert verdicts(folder / "rerun")["counts"] == verdicts(folder / "record")["counts"]
