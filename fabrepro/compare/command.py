"""Compare the records in some folders, or first make one record for each of several sites."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fabrepro.compare import build, comparison, matching
from fabrepro.compare.comparison import Comparison
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput
from fabrepro.run.consent import functions_of
from fabrepro.run.options import Options
from fabrepro.run.reproduce import plan_with_consent
from fabrepro.study.analysis import Functions, is_outside_code
from fabrepro.study.load import Source


def write_comparison(folders: Sequence[Path], out: Path, yes: bool) -> Comparison:
    """Judge each record again, and write their comparison into the folder `out`."""
    manifests = matching.read_manifests(folders)
    build.check_output_folder(out)
    agreed: set[str | None] = set()

    def functions(folder: Path, source: Source) -> Functions:
        # The user agrees to a text, so twelve sites of one study ask only once.
        has_consent = yes or source.analysis in agreed
        if not has_consent and is_outside_code(source):
            say(f"In the record {folder}:")
        found = functions_of(source, has_consent)
        agreed.add(source.analysis)
        return found

    compared = comparison.compare(matching.judge_records(folders, manifests, functions))
    build.write(compared, out)
    return compared


def reproduce_at_each_site(options: Options, strict: bool) -> tuple[Path, list[Path], int]:
    """Run a study at all sites at once. Return their folder, the records with runs, and an exit status.

    Each site has its own process, so that a failure at one does not stop the others.
    """
    plan, backend = plan_with_consent(options)
    folder = options.folder(plan, backend.name)
    if (folder / "record.json").exists():
        raise BadInput(
            "this is one site's record", "Give several sites a new folder with --out.", str(folder)
        )
    functions_of(plan.source, options.yes)
    processes = {site: _start(options, backend.name, site, folder / site, strict) for site in options.site}
    with ThreadPoolExecutor(len(processes)) as pool:
        relays = [pool.submit(_relay, site, process) for site, process in processes.items()]
        try:
            statuses = [relay.result() for relay in relays]
        except KeyboardInterrupt:
            for process in processes.values():
                process.send_signal(signal.SIGTERM)
            raise
    for site, status in zip(processes, statuses, strict=True):
        if status not in (0, 3):
            say(f"{site} did not finish. The same command tries it again.")
    records = [folder / site for site in processes if any(folder.glob(f"{site}/runs/*"))]
    worst = next((status for status in (2, 1, 3) if status in statuses), 1 if any(statuses) else 0)
    return folder, records, worst


def _start(options: Options, backend: str, site: str, out: Path, strict: bool) -> subprocess.Popen[str]:
    arguments = options.model_copy(update={"site": (site,), "out": out}).arguments(backend)
    values = {"--repeats": options.repeats, "--where": options.where, "--jobs": options.jobs}
    arguments += [f"{flag}={value}" for flag, value in values.items() if value]
    arguments += [flag for flag, is_set in {"--keep": options.keep, "--strict": strict}.items() if is_set]
    return subprocess.Popen(
        # The user has already agreed to the study's code.
        [sys.executable, "-I", "-m", "fabrepro", "reproduce", "--yes", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # Ctrl-C then reaches each process only once, from this one.
        start_new_session=True,
    )


def _relay(site: str, process: subprocess.Popen[str]) -> int:
    """Print a site's output under its name, and return its exit status."""
    for line in process.stdout or ():
        if line.strip():
            say(f"{site}: {line.rstrip()}")
    return process.wait()
