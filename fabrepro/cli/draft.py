"""`fabrepro draft` and `fabrepro approve`."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.assess import ModelOptions, domains_option, model_options
from fabrepro.cli.options import yes_option
from fabrepro.core.console import columns, print_result, say
from fabrepro.core.errors import BadInput, Failure

if TYPE_CHECKING:
    from fabrepro.assistant.drafting.draft import Draft
    from fabrepro.assistant.drafting.intent import Stop
    from fabrepro.assistant.drafting.text import Text

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_STOPS = {
    "questions": ("the request leaves too much open", "Add the answers to it, and draft again."),
    "by hand": (
        "fabrepro can do this, but only in a study that you write by hand",
        "Draft the rest, or start with `fabrepro new`, and add those keys.",
    ),
    "cannot": (
        "fabrepro cannot draft this",
        "docs/guides/studies.md has what a study written by hand can do.",
    ),
    "failed": (
        "no valid study came of three tries and a fresh start",
        "Reword the request, or use a stronger model.",
    ),
}


@click.command()
@click.argument("text", required=False)
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="A new folder for the study."
)
@click.option(
    "--artifact", type=_FOLDER, metavar="DIR", help="The paper's code and data. Nothing in it is run."
)
@click.option(
    "--replay",
    type=_FOLDER,
    metavar="DIR",
    help="Make an earlier draft again from its saved replies, offline.",
)
@click.option(
    "--most-letters",
    type=click.IntRange(min=1000),
    metavar="N",
    help="The most characters of a document that the model is shown.",
)
@domains_option
@model_options
def draft(
    text: str | None,
    out: Path,
    artifact: Path | None,
    replay: Path | None,
    most_letters: int | None,
    domains: Sequence[Path],
    **model: Any,
) -> None:
    """Draft a study for a person to review.

    TEXT is a sentence in quotes, a PDF or a text file. The study does not run until it is approved.
    """
    from fabrepro.assistant.calls import Caller, Replay
    from fabrepro.assistant.domain import load_domains
    from fabrepro.assistant.drafting import draft as stages
    from fabrepro.assistant.drafting.artifact import Artifact, read_artifact
    from fabrepro.assistant.drafting.intent import Stop
    from fabrepro.assistant.drafting.spec import spec
    from fabrepro.assistant.drafting.text import ambiguities, read_text
    from fabrepro.study.load import DRAFT

    if bool(text) == bool(replay):
        raise BadInput("a draft is made from a text, or replayed", "Give either TEXT or --replay DIR.")
    known, examined = load_domains(domains), read_artifact(artifact) if artifact else None
    if replay:
        caller, source = (
            Caller(Replay(replay / DRAFT / "calls", 0), out / DRAFT / "calls"),
            _saved_text(replay / DRAFT),
        )
        if not examined and (saved := replay / DRAFT / "artifact.json").exists():
            examined = Artifact.model_validate_json(saved.read_bytes())
    else:
        caller = ModelOptions(**model).caller(out / DRAFT / "calls")
        source = read_text(
            text or "",
            known,
            most_letters or caller.provider.most_letters,
        )
    _clear(out, out / DRAFT, replay)
    (out / DRAFT / "text.json").write_text(source.model_dump_json(indent=1) + "\n", encoding="utf-8")
    if examined:
        (out / DRAFT / "artifact.json").write_text(
            examined.model_dump_json(indent=1) + "\n", encoding="utf-8"
        )
    say("Asking the model")
    flagged = ambiguities(source, caller)
    try:
        made = stages.draft(source, known, caller)
    except Stop as stop:
        raise _stopped(stop) from None
    _write(made, out, out / DRAFT)
    use = [call.use for call in caller.calls]
    (out / "spec.md").write_text(spec(made, source, flagged, examined, _cost(out), use), encoding="utf-8")
    _show(made, out)


def _saved_text(folder: Path) -> Text:
    from fabrepro.assistant.drafting.text import Text

    try:
        return Text.model_validate_json((folder / "text.json").read_bytes())
    except (FileNotFoundError, ValueError):
        raise BadInput(
            "this is no draft", "Name the folder that `draft` wrote.", str(folder.parent)
        ) from None


def _clear(out: Path, saved: Path, replay: Path | None) -> None:
    """Make an empty folder for a draft. One that holds only a failed draft may be used again."""
    is_unfinished = out.is_dir() and list(out.iterdir()) == [saved] and (saved / "text.json").exists()
    if is_unfinished and _has_only_drafted_files(saved) and not (replay and replay.samefile(out)):
        shutil.rmtree(saved)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput("this already exists", "Choose a new folder with --out.", str(out))
    saved.mkdir(parents=True)


def _has_only_drafted_files(saved: Path) -> bool:
    own = {saved / "text.json", saved / "artifact.json", saved / "calls"}
    return set(saved.rglob("*")) <= own.union(saved.glob("calls/[0-9][0-9][0-9]-*.json"))


def _stopped(stop: Stop) -> Failure:
    cause, hint = _STOPS[stop.kind]
    return (Failure if stop.kind == "failed" else BadInput)(
        cause, "\n  ".join([*(f"- {line}" for line in stop.lines), hint])
    )


def _write(made: Draft, out: Path, saved: Path) -> None:
    from fabrepro.assistant.drafting.generate import base_of
    from fabrepro.backends.base import copy_files

    (saved / "intent.json").write_text(made.intent.model_dump_json(indent=1) + "\n", encoding="utf-8")
    if base := base_of(made.choice.domain.package.blocks[made.intent.block]):
        copy_files(base.paths, out)
        if base.analysis:
            (out / "analysis.py").write_text(base.analysis, encoding="utf-8")
    (out / "study.yaml").write_text(made.source.text, encoding="utf-8")


def _cost(out: Path) -> str:
    from fabrepro.run.options import Options
    from fabrepro.run.reproduce import describe, plan_study

    options = Options(study=str(out))
    try:
        return describe(*plan_study(options), options)
    except Failure as failure:
        return f"It cannot run here as it is: {failure.cause}. {failure.hint}"


def _show(made: Draft, out: Path) -> None:
    rows = [
        [each.name, ", ".join(each.values), "; ".join(each.quotes), each.assumed]
        for each in made.intent.settings
    ]
    print_result(columns([["Setting", "Values", "Quoted", "Assumed"], *rows]) + "\n")
    for claim in made.source.study.claims if made.intent.claims else ():
        print_result(f"Claim: {claim.says}")
    print_result(
        f"Read {out / 'spec.md'} and {out / 'study.yaml'}, then: fabrepro"
        f" approve {shlex.quote(str(out))} --by NAME"
    )


@click.command()
@click.argument("study")
@click.option("--by", "name", required=True, metavar="NAME", help="Who has read it.")
@yes_option
def approve(study: str, name: str, yes: bool) -> None:
    """Record that you accept a study as it now is.

    A drafted study does not run before that, nor after an edit until it is approved again.
    """
    from fabrepro.assistant.calls import saved_calls
    from fabrepro.cli.options import short_text
    from fabrepro.record.manifest import now
    from fabrepro.run.consent import load_asking
    from fabrepro.run.kinds import kind_of
    from fabrepro.study.load import DRAFT, Approval, approval_file, is_bundled

    source = load_asking(study, yes)
    if is_bundled(source):
        raise BadInput("a bundled study needs no approval", "Run it with `fabrepro reproduce`.")
    kind_of(source).check(source)
    file = approval_file(Path(source.document.file_name))
    calls = saved_calls(file.with_name(DRAFT) / "calls") if source.study.drafted else ()
    approval = Approval(
        by=short_text(name, "--by"), at=now(), sha256=source.content, use=[call.use for call in calls]
    )
    file.write_text(approval.model_dump_json(indent=1) + "\n", encoding="utf-8")
    print_result(f"Approved by {approval.by}. To run it: fabrepro reproduce {shlex.quote(study)}")
