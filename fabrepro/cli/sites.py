"""One study at several sites: a record each, side by side in time, and then their comparison."""

from __future__ import annotations

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from fabrepro.cli.consent import functions_of
from fabrepro.cli.options import Options
from fabrepro.errors import BadInput
from fabrepro.plan.plan import Plan


def at_each_site(options: Options, plan: Plan, folder: Path, strict: bool) -> int:
    """Each site has its own process, so that one's failure stops no other. Returns the exit status."""
    from fabrepro.cli.compare import write_comparison

    if (folder / "record.json").exists():
        raise BadInput(
            "this is one site's record", "Give several sites a new folder with --out.", str(folder)
        )
    functions_of(plan.source, options.yes)
    sweeps = {site: _start(options, site, folder / site, strict) for site in options.site_names()}
    with ThreadPoolExecutor(len(sweeps)) as pool:
        relays = [pool.submit(_relay, site, sweep) for site, sweep in sweeps.items()]
        try:
            statuses = [relay.result() for relay in relays]
        except KeyboardInterrupt:
            for sweep in sweeps.values():
                sweep.send_signal(signal.SIGTERM)
            raise
    for site, status in zip(sweeps, statuses, strict=True):
        if status not in (0, 3):
            click.echo(f"{site} did not finish. The same command tries it again.", err=True)
    records = [folder / site for site in sweeps if any(folder.glob(f"{site}/runs/*"))]
    if len(records) > 1:
        write_comparison(records, folder / "comparison", True)
    return next((status for status in (2, 1, 3) if status in statuses), int(any(statuses)))


def _start(options: Options, site: str, out: Path, strict: bool) -> subprocess.Popen[str]:
    arguments = replace(options, sites=(site,), out=out).arguments("fabric")
    given = {"--repeats": options.repeats, "--where": options.where, "--jobs": options.jobs}
    arguments += [f"{flag}={value}" for flag, value in given.items() if value]
    arguments += ["--keep"] * options.keep + ["--strict"] * strict
    return subprocess.Popen(
        # The study's code has had its consent. In its own session, each gets Ctrl-C once, from here.
        [sys.executable, "-I", "-m", "fabrepro", "reproduce", "--yes", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def _relay(site: str, sweep: subprocess.Popen[str]) -> int:
    for line in sweep.stdout or ():
        if line.strip():
            click.echo(f"{site}: {line.rstrip()}", err=True)
    return sweep.wait()
