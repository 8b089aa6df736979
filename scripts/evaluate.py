"""How often a model drafts what a request means: `make eval`. docs/evaluation.md has the method."""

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
from fabrepro.assistant.drafting.ambiguity import ambiguities
from fabrepro.assistant.drafting.draft import draft
from fabrepro.assistant.drafting.intent import Expected, Stop
from fabrepro.assistant.drafting.text import read_text
from fabrepro.assistant.providers import Provider, Question, Reply, provider
from fabrepro.core.errors import Failure
from fabrepro.study.units import parse_value

REQUESTS = Path(__file__).parent.parent / "evals"
Row = dict[str, Any]


class FirstChoice:
    """No model: the first of each list that code offers, and no claim. It shows what a model adds."""

    most_letters = 10**6

    def reply(self, question: Question) -> Reply:
        fields = question.schema["properties"].items()
        place = -1 if question.stage == "claims" else 0
        return Reply(
            json.dumps({name: each["enum"][place] if "enum" in each else [] for name, each in fields}), "none"
        )


def attempt(request: Row, domains: Sequence[Domain], model: Provider) -> Row:
    caller, began = Caller(model), time.monotonic()
    try:
        intent = draft(read_text(request["request"], domains, model.most_letters), domains, caller).intent
        values = {each.name: list(each.values) for each in intent.settings}
        got = {"outcome": intent.block, "values": values, "claims": list(map(_as_labelled, intent.claims))}
    except Stop as stop:
        # The labels do not tell apart why there is no draft to be had.
        got = {"outcome": CANNOT if stop.kind == BY_HAND else stop.kind}
    return {
        "id": request["id"],
        **got,
        "calls": len(caller.calls),
        "seconds": round(time.monotonic() - began, 1),
    }


def mistakes(request: Row, got: Row, domains: Sequence[Domain]) -> list[str]:
    """None is a full match."""
    if got["outcome"] != request["outcome"]:
        return ["outcome"]
    parameters = (d.parameters_of(got["outcome"]) for d in domains if got["outcome"] in d.package.blocks)
    defaults = {name: each.default for own in parameters for name, each in own.items() if each.default}
    wanted, made = (
        {name: {parse_value(str(value)) for value in own} for name, own in values.items()}
        for values in (defaults | request.get("values", {}), got.get("values", {}))
    )
    claims = [
        [list(map(parse_value, claim.split())) for claim in row.get("claims", [])] for row in (request, got)
    ]
    return ["values"] * (wanted != made) + ["claims"] * (claims[0] != claims[1])


def _as_labelled(claim: Expected) -> str:
    if claim.form == "named":
        return claim.measure
    sides = f"{claim.high} > {claim.low}" + f" by {claim.threshold}" * bool(claim.threshold)
    forms = {"higher": sides, "at least": f">= {claim.threshold}", "at most": f"<= {claim.threshold}"}
    return f"{claim.measure}: {forms.get(claim.form, f'{claim.form} with {claim.parameter}')}"


def summary(name: str, requests: Sequence[Row], rows: Sequence[Row]) -> str:
    right = [not row["mistakes"] for row in rows]
    low, high = binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    lines = [
        f"{name}: {sum(right)} of {len(right)} match in full,"
        f" {sum(right) / len(right):.0%} ({low:.0%} to {high:.0%})"
    ]
    for key in ("kind", "domain"):
        groups = {
            each[key]: [ok for ok, r in zip(right, requests, strict=True) if r[key] == each[key]]
            for each in requests
        }
        lines.append(
            "  " + ", ".join(f"{group} {sum(own)} of {len(own)}" for group, own in sorted(groups.items()))
        )
    drafts = sum(bool(row["mistakes"]) and "values" in row for row in rows)
    seconds = [row["seconds"] for row in rows]
    lines.append(f"  {drafts} of the misses are wrong drafts, and the rest wrong stops")
    return "\n".join(
        [*lines, f"  stages 2 to 5: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"]
    )


@click.command()
@click.option("--model", envvar="FABREPRO_MODEL", help="As for `fabrepro draft`.")
@click.option(
    "--set", "name", type=click.Choice(["held-out", "tuning", "all"]), default="held-out", show_default=True
)
@click.option(
    "--sample", type=click.IntRange(min=1), help="So many of its requests, drawn with a fixed seed."
)
@click.option("--only", type=click.Choice(["with Skills", "without Skills", "no model"]), multiple=True)
@click.option(
    "--flagged",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    help="Requests on which stage 1 is timed.",
)
@click.option("--out", type=click.Path(path_type=Path), default="reports/eval.jsonl", show_default=True)
def main(
    model: str | None, name: str, sample: int | None, only: Sequence[str], flagged: int, out: Path
) -> None:
    files = sorted(REQUESTS.glob("*.yaml" if name == "all" else f"{name}.yaml"))
    requests = [request for file in files for request in yaml.safe_load(file.read_text(encoding="utf-8"))]
    requests = random.Random(1).sample(requests, min(sample or len(requests), len(requests)))
    # A server keeps what it has read of a prompt, and a domain's prompts begin alike.
    requests.sort(key=lambda request: request["domain"])
    domains = load_domains()
    bare = [replace(domain, skills=()) for domain in domains]
    conditions = {"with Skills": domains, "without Skills": bare, "no model": domains}
    with out.open("w", encoding="utf-8") as log:
        for condition in only or conditions:
            asked, rows = FirstChoice() if condition == "no model" else provider(model, 600), []
            for request in requests:
                got = attempt(request, conditions[condition], asked)
                rows.append({"condition": condition, **got, "mistakes": mistakes(request, got, domains)})
                print(json.dumps(rows[-1]), file=log, flush=True)
            print(summary(condition, requests, rows), flush=True)
    if flagged:
        caller = Caller(provider(model, 600))
        for request in requests[:flagged]:
            ambiguities(read_text(request["request"], domains, 10**6), caller)
        print(
            f"stage 1: median"
            f" {statistics.median(call.seconds for call in caller.calls):.1f} s, of {caller.calls[0].model}"
        )


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        raise SystemExit(f"Error: {failure}") from None
