"""What a lab guest can read and change, in a made-up home."""

import os
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support import rows

from fabrepro.backends.lab import landlock
from fabrepro.cli.main import fabrepro as command
from fabrepro.core.environment import cache
from fabrepro.core.errors import BadInput

SECRET = "the-made-up-secret"
PRIVATE = (".ssh/key", "notes.txt", "bin/tokens.env", ".local/share/keyring", "project/.env", "lib/diary")
STUDY = """\
topology: {builder: line, rate: 10Mbit, rtt: 10ms, buffer: 2bdp}
workload: {kind: command, duration: 1s, commands: {it: {run: [sh, script.sh]}}}
files: [script.sh]
repeats: 1
"""


def write(file, text, mode=0o600):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FABREPRO_CACHE", str(cache()))
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    for name in PRIVATE:
        write(home / name, SECRET)
    write(home / "bin/own-tool", "#!/bin/sh\necho own tool\n", 0o700)
    # One program is installed as pipx does it. A project's own folder is also a virtual environment.
    for environment in (pipx := home / ".local/share/pipx/venvs/tool", home / "project"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    write(next(pipx.glob("lib/*/site-packages")) / "installed.py", "print('installed tool')")
    write(pipx / "bin/installed-tool", f"#!{pipx}/bin/python\nimport installed\n", 0o700)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/installed-tool").symlink_to(pipx / "bin/installed-tool")
    folders = [home / "bin", home / ".local/bin", home / "project/bin", home, "/usr/bin", "/bin"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    write(home / "study/study.yaml", STUDY)
    monkeypatch.chdir(home / "study")
    return home


def reproduce(home, script, *options):
    write(home / "study/script.sh", script)
    return CliRunner().invoke(command, ["reproduce", "study.yaml", "--yes", "--out=record", *options])


def stored(home):
    return "".join(file.read_text() for file in home.glob("study/record/runs/*/*"))


def test_a_guest_runs_the_programs_on_path_and_reads_only_what_the_user_allows(home):
    write(home / "traces/a.txt", "an allowed trace")
    before = (home / "notes.txt").stat()
    script = f"""
        own-tool; installed-tool; cat {home}/traces/a.txt
        touch a; chmod 700 a; mkdir -p d/e; mv a d/e; ln -s e/a d/b; chmod 500 d; echo mode $(stat -Lc %a d/b)
        mkdir /run/again; mount -t hostfs none /run/again -o {home}/ && echo mounted
        for top in {home} /run/again; do
            cd $top; ls; cat {" ".join(PRIVATE)}
            echo x >>notes.txt; truncate -s 0 notes.txt; chmod 777 notes.txt; chown 1 notes.txt
            touch -d 2001-01-01 notes.txt; rm notes.txt; touch new traces/new; chmod 777 traces/a.txt
        done 2>/dev/null
        ln -s {home}/notes.txt /run/job/link.out
        true
    """
    done = reproduce(home, script, "--allow-read", str(home / "traces"))
    assert done.exit_code == 0, done.output
    [printed] = home.glob("study/record/runs/*/command-it.out")
    assert printed.read_text() == "own tool\ninstalled tool\nan allowed tracemode 700\nmounted\n"
    assert SECRET not in stored(home)
    assert (home / "notes.txt").stat().st_ctime_ns == before.st_ctime_ns
    assert stat.S_IMODE((home / "traces/a.txt").stat().st_mode) == 0o600
    assert not list(home.rglob("new"))
    assert "allow" not in (home / "study/record/record.json").read_text()


def test_a_command_that_lacks_a_file_is_told_of_the_option(home, monkeypatch):
    monkeypatch.setattr("fabrepro.run.sweep.MAX_ATTEMPTS", 1)
    assert reproduce(home, f"cat {home}/notes.txt").exit_code == 1
    [run] = rows(home / "study/record/runs.csv")
    assert "Permission denied" in run["reason"] and "--allow-read" in run["reason"]
    assert SECRET not in stored(home)


def test_without_landlock_commands_run_only_if_the_user_allows_it(home, monkeypatch):
    monkeypatch.setattr(landlock, "why_unavailable", lambda: "this kernel has no Landlock")
    assert "--allow-unconfined" in CliRunner().invoke(command, ["doctor"]).output
    refusal = reproduce(home, "echo ran").exception
    assert isinstance(refusal, BadInput) and "--allow-unconfined" in str(refusal)
    assert not stored(home)
    assert reproduce(home, "echo ran", "--allow-unconfined").exit_code == 0
