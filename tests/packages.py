"""Export and verify in this process, where another would only import everything again."""

import json

from click.testing import CliRunner

from fabrepro.cli.main import fabrepro
from fabrepro.core.errors import Failure


def run(*arguments, status=0):
    """What the command said."""
    done = CliRunner().invoke(fabrepro, list(map(str, arguments)))
    if isinstance(done.exception, Failure):
        assert done.exception.exit_status == status, done.exception
        return f"{done.output}{done.exception}"
    if done.exception and not isinstance(done.exception, SystemExit):
        raise done.exception
    assert done.exit_code == status, done.output
    return done.output


def shares(record, *options):
    """Its package verifies, with all its claims."""
    package = record.parent / "package.tar.gz"
    run("export", record, "--out", package, "--weave", "--force", "--yes", *options)
    claims = json.loads((record / "verdicts.json").read_text())["claims"]
    said = run("verify", package, "--yes")
    assert f"{len(claims)} verdict" in said and "NOT CHECKED" not in said
    return package
