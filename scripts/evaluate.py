"""Measure how often a model's draft matches a request.

`make eval` runs this; see docs/validation/evaluation.md.
"""

from __future__ import annotations

import json
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import yaml
from scipy.stats import binomtest

from fabrepro.assistant.calls import Caller
from fabrepro.assistant.domain import BY_HAND, CANNOT, Domain, load_domains
from fabrepro.assistant.drafting.draft import draft
from fabrepro.assistant.drafting.intent import Expected, Stop
from fabrepro.assistant.drafting.text import ambiguities, read_text
from fabrepro.assistant.providers import Provider, Question, Reply, provider
from fabrepro.core.console import print_result
from fabrepro.core.errors import Failure
from fabrepro.study.units import parse_value

REQUESTS = Path(__file__).parent.parent / "evals"
Row = dict[str, Any]


class FirstChoice:
    """A baseline without a model, which shows what a model adds."""

    most_letters = 10**6

    def reply(self, question: Question) -> Reply:
        """Choose the first of the options for each field, and make no claim."""
        fields = question.schema["properties"].items()
        place = -1 if question.stage == "claims" else 0
        answer: Row = {name: field["enum"][place] if "enum" in field else [] for name, field in fields}
        return Reply(json.dumps(answer), "none")


def attempt(request: Row, domains: Sequence[Domain], model: Provider) -> Row:
    """Return the outcome of drafting one request, in the form of the request's labels."""
    caller = Caller(model)
    began = time.monotonic()
    try:
        intent = draft(read_text(request["request"], domains, model.most_letters), domains, caller).intent
        values = {setting.name: list(setting.values) for setting in intent.settings}
        got = {"outcome": intent.block, "values": values, "claims": list(map(_as_labelled, intent.claims))}
    except Stop as stop:
        # The labels do not distinguish the reasons why no draft is possible.
        got = {"outcome": CANNOT if stop.kind == BY_HAND else stop.kind}
    return {
        "id": request["id"],
        **got,
        "calls": len(caller.calls),
        "seconds": round(time.monotonic() - began, 1),
    }


def mistakes(request: Row, got: Row, domains: Sequence[Domain]) -> list[str]:
    """Return the parts in which a draft differs from the request's labels. A full match has none."""
    if got["outcome"] != request["outcome"]:
        return ["outcome"]
    parameters = (d.parameters_of(got["outcome"]) for d in domains if got["outcome"] in d.package.blocks)
    defaults = {name: item.default for block in parameters for name, item in block.items() if item.default}
    wanted, made = (
        {name: {parse_value(str(value)) for value in listed} for name, listed in values.items()}
        for values in (defaults | request.get("values", {}), got.get("values", {}))
    )
    claims = [
        [list(map(parse_value, claim.split())) for claim in row.get("claims", [])] for row in (request, got)
    ]
    matches = {"values": wanted == made, "claims": claims[0] == claims[1]}
    return [part for part, is_match in matches.items() if not is_match]


def _as_labelled(claim: Expected) -> str:
    if claim.form == "named":
        return claim.measure
    sides = f"{claim.high} > {claim.low}"
    if claim.threshold:
        sides += f" by {claim.threshold}"
    forms = {"higher": sides, "at least": f">= {claim.threshold}", "at most": f"<= {claim.threshold}"}
    return f"{claim.measure}: {forms.get(claim.form, f'{claim.form} with {claim.parameter}')}"


def summary(name: str, requests: Sequence[Row], rows: Sequence[Row]) -> str:
    """Summarise one condition: the share of full matches, its breakdown, and the time taken."""
    right = [not row["mistakes"] for row in rows]
    low, high = binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    lines = [
        f"{name}: {sum(right)} of {len(right)} match in full,"
        f" {sum(right) / len(right):.0%} ({low:.0%} to {high:.0%})"
    ]
    for key in ("kind", "domain"):
        groups: dict[str, list[bool]] = {}
        for is_right, request in zip(right, requests, strict=True):
            groups.setdefault(request[key], []).append(is_right)
        counts = (f"{group} {sum(marks)} of {len(marks)}" for group, marks in sorted(groups.items()))
        lines.append("  " + ", ".join(counts))
    drafts = sum(bool(row["mistakes"]) and "values" in row for row in rows)
    seconds = [row["seconds"] for row in rows]
    lines.append(f"  {drafts} of the misses are wrong drafts, and the rest wrong stops")
    return "\n".join(
        [*lines, f"  stages 2 to 5: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"]
    )


@click.command()
@click.option("--model", envvar="FABREPRO_MODEL", help="The model, named as for `fabrepro draft`.")
@click.option(
    "--set", "name", type=click.Choice(["held-out", "tuning", "all"]), default="held-out", show_default=True
)
@click.option("--sample", type=click.IntRange(min=1), help="Use this many requests, drawn with a fixed seed.")
@click.option("--only", type=click.Choice(["with Skills", "without Skills", "no model"]), multiple=True)
@click.option(
    "--flagged",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    help="The number of requests on which stage 1 is timed.",
)
@click.option("--out", type=click.Path(path_type=Path), default="reports/eval.jsonl", show_default=True)
def main(
    model: str | None, name: str, sample: int | None, only: Sequence[str], flagged: int, out: Path
) -> None:
    """Print how many of the labelled requests are drafted correctly under each condition."""
    files = sorted(REQUESTS.glob("*.yaml" if name == "all" else f"{name}.yaml"))
    requests = [request for file in files for request in yaml.safe_load(file.read_text(encoding="utf-8"))]
    requests = random.Random(1).sample(requests, min(sample or len(requests), len(requests)))
    # A server caches the start of a prompt, and the prompts of one domain begin alike.
    requests.sort(key=lambda request: request["domain"])
    domains = load_domains()
    bare = [replace(domain, skills=()) for domain in domains]
    conditions = {"with Skills": domains, "without Skills": bare, "no model": domains}
    with out.open("w", encoding="utf-8") as log:
        for condition in only or conditions:
            asked = FirstChoice() if condition == "no model" else provider(model, 600)
            rows = []
            for request in requests:
                got = attempt(request, conditions[condition], asked)
                rows.append({"condition": condition, **got, "mistakes": mistakes(request, got, domains)})
                print(json.dumps(rows[-1]), file=log, flush=True)
            print_result(summary(condition, requests, rows))
    if flagged:
        caller = Caller(provider(model, 600))
        for request in requests[:flagged]:
            ambiguities(read_text(request["request"], domains, 10**6), caller)
        median_s = statistics.median(call.seconds for call in caller.calls)
        print_result(f"stage 1: median {median_s:.1f} s, of {caller.calls[0].model}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        raise SystemExit(f"Error: {failure}") from None
