"""The style checks find what they are for, and imports stay light."""

import subprocess
import sys

import pytest
from check_style import problems_in


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ('_text = "s" * (len(runs) != 1)', "multiplied by a boolean"),
        ("_rows = [row] * bool(row)", "multiplied by a boolean"),
        ("def judge(run): ...", "judge has no docstring"),
        ('class Lease:\n    def facts(self):\n        """Of the machines."""', "must open with a verb"),
        ('def _lacking():\n    """Return the runs that"""', "be a full sentence"),
        ("\n" * 401, "over 400 lines"),
        ('def width(text):\n    """Return a rule."""\n    return "-" * len(text)', None),
    ],
)
def test_each_rule(code, problem, tmp_path):
    (file := tmp_path / "module.py").write_text(code)
    found = [text for _, text in problems_in(file)]
    assert [problem in text for text in found] == [True] if problem else not found


def test_the_api_imports_no_command():
    code = "import sys, fabrepro.api, fabrepro.run.reproduce; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(modules.split()).isdisjoint(["click", "fabrepro.cli", "numpy"])
