"""Stage 4: study.yaml from an intent. No model is involved, and the same intent gives the same bytes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from fabrepro.assistant.domain import IF, Block, Domain
from fabrepro.assistant.drafting.expectations import labelled, statement_of
from fabrepro.assistant.drafting.intent import Expected, Intent
from fabrepro.assistant.mentions import EVERY_STAGE
from fabrepro.core import environment
from fabrepro.study.load import Source, load
from fabrepro.study.units import parse_value, spell
from fabrepro.study.yamlfile import Keys, overlaid, parse
from fabrepro.testbed import congestion

_HEAD = "# A draft. Read spec.md, edit this as you like, and then run `fabrepro approve`.\n"
_LEFT_OUT = "The request leaves it out."


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Write a repeated value in full each time, with no YAML anchor."""
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Write 0.10 without quotes, which would make it text among a stage's parameters."""
        if re.fullmatch(r"[0-9]+\.[0-9]+", text):
            return self.represent_scalar("tag:yaml.org,2002:float", text)
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)


def base_of(block: Block) -> Source | None:
    """Return the bundled study that a block is based on, if there is one."""
    return load(str(environment.bundled("studies") / block.based_on)) if block.based_on else None


def generate(intent: Intent, domain: Domain) -> str:
    """Return the text of study.yaml for an intent."""
    block, parameters = domain.package.blocks[intent.block], domain.package.parameters
    values = {name: tuple(map(parameters[name].written, own)) for name, own in intent.values.items()}
    swept = {name: list(own) for name, own in values.items() if len(own) > 1 and not block.based_on}
    fixed = {name: own[0] for name, own in values.items() if name not in swept}
    keys = _with_measures(_filled(block.study, fixed, swept) or Keys(), intent, domain)
    study = {"title": intent.title, **_without(_plain(_laid_over_base(block, keys)), "title")}
    for name in (name for name in values if domain.package.parameters[name].picks_stages):
        _skip_the_rest(study["pipeline"]["stages"], values[name])
    if swept:
        study["sweep"] = swept
    # Then the lab runs the other cells, and says how to get these.
    if optional := sorted(
        {v for own in values.values() for v in own if v in congestion.KNOWN - congestion.MAINLINE}
    ):
        study["optional"] = optional
    if claims := [_claim(number, each, intent, domain) for number, each in enumerate(intent.claims, 1)]:
        study["claims"] = [*study.get("claims", ()), *claims]
    study["drafted"] = [setting.model_dump(mode="json", exclude_defaults=True) for setting in intent.settings]
    text = yaml.dump(
        _plain(study), Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
    )
    return _HEAD + text


def _laid_over_base(block: Block, own: Keys) -> Any:
    if not (base := base_of(block)):
        return own
    data = parse(base.text, "study.yaml").data
    profile = (data.pop("profiles", None) or {}).get(block.profile) or {}
    changes = Keys({key: value for key, value in profile.items() if key in ("pipeline", "repeats")})
    return overlaid(overlaid(data, changes), own)


def _with_measures(keys: Keys, intent: Intent, domain: Domain) -> Keys:
    """Add the keys that the measures need, so that no claim lacks its probe."""
    claimed = (claim.measure for claim in intent.claims if claim.form != "named")
    for name in (*intent.measures, *claimed):
        if more := domain.package.measures[name].study:
            figures = list(keys.get("figures") or ())
            figures += [each for each in more.get("figures", ()) if each not in figures]
            keys = Keys({**overlaid(keys, more), "figures": figures or None})
    return keys


def _filled(node: Any, fixed: Mapping[str, str], swept: Mapping[str, object]) -> Any:
    """Fill in the fixed values. Leave out a key whose parameter has none, and what that leaves empty."""
    if isinstance(node, dict):
        own = {
            key: value for key, given in node.items() if (value := _filled(given, fixed, swept)) is not None
        }
        is_wanted = IF not in node or own.pop(IF, None) is not None
        return Keys(own) if is_wanted and (own or not node) else None
    if isinstance(node, list):
        items = [value for item in node if (value := _filled(item, fixed, swept)) is not None]
        return items if items or not node else None
    is_name = node and node.startswith("$") and node[1:].lower() not in swept
    return fixed.get(node[1:].lower()) if is_name else node


def _plain(node: Any) -> Any:
    """Convert a value to the types that YAML writes without tags or needless quotes."""
    if isinstance(node, dict):
        return {
            str(getattr(key, "spelt", key)): _plain(value) for key, value in node.items() if value is not None
        }
    if isinstance(node, list):
        return list(map(_plain, node))
    if isinstance(node, bool):
        return node
    if re.fullmatch(r"0|[1-9][0-9]{0,14}", text := str(node)):
        return int(text)
    is_decimal = re.fullmatch(r"[0-9]+\.[0-9]+", text) and str(float(text)) == text
    return float(text) if is_decimal else {"true": True, "false": False}.get(text, text)


def _without(keys: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != name}


def _skip_the_rest(stages: dict[str, Any], picked: tuple[str, ...]) -> None:
    """Mark the stages that are not needed as skipped, so that their claims still count as untested."""
    kept = list(stages) if EVERY_STAGE in picked else list(picked)
    for name in kept:
        inputs = stages.get(name, {}).get("inputs", {}).values()
        kept += {given.partition("/")[0] for given in inputs if "/" in given}.difference(kept)
    for name in stages.keys() - kept:
        stages[name]["skip"] = _LEFT_OUT


def _claim(number: int, expected: Expected, intent: Intent, domain: Domain) -> dict[str, Any]:
    """Return a claim's keys. Its words are made from its test, so they cannot say more."""
    says, test, because = _test(expected, intent, domain)
    parameters = domain.package.parameters
    clauses = [
        f"{name} in [{', '.join(spell(parse_value(parameters[name].written(v))) for v in own)}]"
        for name, own in expected.when.items()
    ]
    scope = " and ".join(f"{name} is {' or '.join(own)}" for name, own in expected.when.items())
    says = says.rstrip(".") + (f", where {scope}" if scope else "")
    return {
        "id": f"claim-{number}",
        "says": f"{says[:1].upper()}{says[1:]}.",
        "cites": f'"{expected.quote}"',
        "basis": "quoted" if expected.threshold else "assumed",
        "because": None if expected.threshold else because or "The text gives a direction, and no size.",
        "where": " and ".join(clauses) or None,
        **test,
    }


def _test(expected: Expected, intent: Intent, domain: Domain) -> tuple[str, dict[str, Any], str]:
    name, parameter, threshold = expected.measure, expected.parameter, expected.threshold
    if expected.form == "named":
        own = domain.package.blocks[intent.block].expectations[name]
        return statement_of(own.says, intent.values), _plain(own.test), own.because
    says = domain.package.measures[name].says
    if expected.form == "higher":
        about, sides = domain.package.parameters[parameter], (expected.high, expected.low)
        of, to = ({parameter: about.written(side)} for side in sides)
        high, low = (labelled(parameter, side, about) for side in sides)
        size = f"at least {threshold} times as high" if threshold else "higher"
        says += f" is {size} with {high} {'as' if threshold else 'than'} with {low}"
        measure = {"ratio": name, "of": of, "to": to}
        return says, {"measure": measure, "expect": f">= {threshold}" if threshold else "> 1"}, ""
    if expected.form in ("rises", "falls"):
        test = {
            "measure": {"trend": name, "along": parameter},
            "expect": "> 0" if expected.form == "rises" else "< 0",
        }
        return f"{says} {expected.form} with the {domain.package.parameters[parameter].says}", test, ""
    sign = ">=" if expected.form == "at least" else "<="
    return (
        f"{says} is {expected.form} {threshold}",
        {"measure": {"value": name}, "expect": f"{sign} {threshold}"},
        "",
    )
