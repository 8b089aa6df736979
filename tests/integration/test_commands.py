"""The commands around a sweep, consent, and machines on which the lab cannot work."""

import os
import pty
import subprocess
import sys

import pytest
from support import COMMAND, LOSS_STUDY, ROOT, fabrepro, verdicts

FUNCTION = """\
  - id: own
    says: The slower algorithm gets something through.
    measure: {function: slowest, over: cc}
    expect: "> 100kbit"
"""
ANALYSIS = """\
open("ran", "w").close()  # \x1b[2K\x1b[1A hidden?

def slowest(runs):
    return runs.goodput_bps.min()
"""
REPRODUCE = ["reproduce", "study.yaml", "--out", "record"]


@pytest.fixture
def with_code(record):
    (record.parent / "study.yaml").write_text(LOSS_STUDY + FUNCTION)
    (record.parent / "analysis.py").write_text(ANALYSIS)
    return record.parent


def pretending(code):
    return [sys.executable, "-c", f"{code}\nfrom fabrepro.cli.main import main\nmain()"]


def test_list_new_and_doctor(tmp_path):
    assert "bbr-paper-c" in fabrepro("list").stdout
    assert "The lab back end is ready" in fabrepro("doctor").stdout
    fabrepro("new", "my study", cwd=tmp_path)
    assert "already exists" in fabrepro("new", "my study", cwd=tmp_path, status=2).stderr
    fabrepro("reproduce", "my study", "--profile", "quick", cwd=tmp_path)
    found = verdicts(tmp_path / "reports/my-study/lab-quick")
    assert (found["overall"], len(found["claims"])) == ("inconclusive", 2)


def test_help_imports_no_heavy_library():
    said = fabrepro("--help", command=[sys.executable, "-X", "importtime", "-m", "fabrepro"]).stderr
    assert "click" in said and not [name for name in ("pydantic", "numpy", "yaml") if name in said]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["reproduce", "bbr-papre-c"], "Did you mean 'bbr-paper-c'?"),
        (["reproduce", "bbr-paper-c", "--backend", "lba"], "Did you mean 'lab'?"),
        (["reproduce", "bbr-paper-c", "--profile", "quik"], "Did you mean 'quick'?"),
        (["reproduce", "bbr-paper-c", "--jobs", "0"], "--jobs"),
        (["reproduce", "bbr-paper-c", "--where", "rtt > 1h"], "matches no cell"),
        (["report", "nothing"], "not a record"),
    ],
)
def test_bad_options_exit_2_and_write_nothing(arguments, said, tmp_path):
    assert said in fabrepro(*arguments, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_outside_code_runs_only_with_consent(with_code):
    assert "only with your consent" in fabrepro("plan", "study.yaml", cwd=with_code).stdout
    said = fabrepro(*REPRODUCE, cwd=with_code, status=2).stderr
    assert "def slowest" in said and "--yes" in said and "\x1b" not in said
    assert not (with_code / "ran").exists()

    fabrepro(*REPRODUCE, "--yes", cwd=with_code)
    assert verdicts(with_code / "record")["claims"][2]["verdict"] == "supported"
    # A record carries the code, and whoever receives it is asked too.
    (with_code / "ran").unlink()
    fabrepro("report", "record", cwd=with_code, status=2)
    assert not (with_code / "ran").exists()
    fabrepro("report", "record", "--yes", cwd=with_code)
    assert (with_code / "ran").exists()


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("n\n", 2), ("\n", 2)])
def test_a_person_at_a_terminal_is_asked(answer, status, with_code):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    done = subprocess.run([*COMMAND, *REPRODUCE], stdin=terminal, capture_output=True, cwd=with_code)
    os.close(keyboard)
    os.close(terminal)
    assert (done.returncode, (with_code / "ran").exists()) == (status, status == 0)


def test_a_bundled_name_earns_no_trust(tmp_path):
    folder = tmp_path / "bbr-paper-c"
    folder.mkdir()
    for name, more in (("study.yaml", ""), ("analysis.py", "open('ran', 'w')\n")):
        (folder / name).write_text((ROOT / "studies/bbr-paper-c" / name).read_text() + more)
    fabrepro("reproduce", "bbr-paper-c", cwd=tmp_path, status=2)
    assert not (tmp_path / "ran").exists()


def test_a_fault_in_a_studys_code_is_shown_at_its_line(with_code):
    (with_code / "analysis.py").write_text(ANALYSIS.replace("goodput_bps", "godput"))
    assert "analysis.py:4: AttributeError" in fabrepro(*REPRODUCE, "--yes", cwd=with_code, status=2).stderr


# A seccomp filter that answers ptrace with EPERM, as a container's may.
NO_PTRACE = """
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 101), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
"""


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ("import platform; platform.system = lambda: 'Darwin'", "this is Darwin"),
        ("import platform; platform.machine = lambda: 'aarch64'", "on aarch64"),
        (NO_PTRACE, "needs ptrace"),
    ],
    ids=["macOS", "Arm", "no ptrace"],
)
def test_where_the_lab_cannot_work_it_says_so_at_once(machine, said, tmp_path):
    for arguments in (["doctor"], ["reproduce", "bbr-paper-c"]):
        done = fabrepro(*arguments, command=pretending(machine), cwd=tmp_path, status=1)
        assert all(words in done.stdout + done.stderr for words in (said, "ssh", "fabric"))
    assert not list(tmp_path.iterdir())


def test_a_user_who_may_not_install_is_given_the_command():
    machine = (
        "import os, shutil; os.geteuid = lambda: 1000; which = shutil.which\n"
        "shutil.which = lambda n, **k: None if n in ('iperf3', 'tc', 'sudo', 'dnf') else which(n, **k)"
    )
    for command in ("setup", "doctor"):
        done = fabrepro(command, command=pretending(machine), status=1)
        assert "sudo apt-get install -y iperf3 iproute2" in done.stdout + done.stderr


def test_make_takes_the_study_as_text(tmp_path):
    study = f"$(shell touch {tmp_path}/a) `touch {tmp_path}/b`; \"'"
    done = subprocess.run(["make", "reproduce", f"STUDY={study}"], cwd=ROOT, capture_output=True, text=True)
    assert f"there is no study '{study}'" in done.stderr
    assert not list(tmp_path.iterdir())
