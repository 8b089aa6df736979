"""A domain package: what a draft can be built from, its Skills, and what a critique looks for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from markdown_it import MarkdownIt
from pydantic import BeforeValidator, Field

from fabrepro.core.errors import BadInput, suggest
from fabrepro.study import yamlfile
from fabrepro.study.fields import Label, LowerCase, Model, Name, OneOrMore, Prose
from fabrepro.study.load import bundled_studies
from fabrepro.study.units import ZERO, Quantity, parse_quantity, parse_value
from fabrepro.study.yamlfile import Document, Keys, overlaid, texts

# What a phrase may stand for, besides a parameter's value.
MEASURE, BLOCK = "measure", "block"
BUNDLED = Path(__file__).with_name("domains")
TOO_VAGUE, CANNOT, BY_HAND = "too vague", "cannot", "by hand"
_Kind = Annotated[Literal["rate", "time", "size", "bdp", "packets", "fraction", "number"], LowerCase]
OFF, ON = "off", "on"
# In a block's study, a mapping with this key is left out unless that parameter has a value.
IF = "if"
TERM = re.compile(r"(?P<several>several )?(?P<name>\w+)(?: (?P<sign>=|<=) (?P<value>\S+))?")
_Names = Annotated[tuple[Name, ...], OneOrMore]
_Words = Annotated[tuple[Prose, ...], OneOrMore]
_Limit = Annotated[float | None, BeforeValidator(lambda text: parse_quantity(str(text)).value)]


@dataclass(frozen=True)
class Entry:
    phrase: str
    parameter: str
    values: tuple[str, ...]
    # Otherwise the phrase only suggests the values, and they are assumptions.
    is_synonym: bool
    skill: str
    place: str


@dataclass
class Skill:
    """Markdown that a model reads, with tables that code reads too."""

    name: str
    paragraphs: list[str] = field(default_factory=list)
    vocabulary: list[Entry] = field(default_factory=list)
    # Each a request, its block and its place.
    examples: list[tuple[str, str, str]] = field(default_factory=list)
    # From a phrase to why no block can express it.
    limits: dict[str, str] = field(default_factory=dict)
    # From a phrase to the key and the page with which a person can write it.
    by_hand: dict[str, str] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        """Return the Skill's first paragraph."""
        return self.paragraphs[0] if self.paragraphs else ""


def read_skill(file: Path) -> Skill:
    """Read a Skill's paragraphs and tables from its file."""
    with file.open("rb") as stream:
        text = yamlfile.text_of(stream.read(yamlfile.MAX_BYTES + 1), str(file))
    skill = Skill(file.stem.lower())
    for line, header, row in _parts(text):
        place = f"{file}:{line}"
        if not header:
            skill.paragraphs.append(" ".join(row[0].split()))
        elif header[0] not in ("phrase", "request"):
            skill.paragraphs.append(
                "; ".join(f"{name}: {cell}" for name, cell in zip(header, row, strict=True))
            )
        elif any(row) and not all(row):
            raise BadInput("this row has an empty cell", "Fill it in, or remove the row.", place)
        elif any(row):
            _add_row(skill, header, row, place)
    return skill


def _add_row(skill: Skill, header: list[str], row: list[str], place: str) -> None:
    if header == ["request", "block"]:
        skill.examples.append((row[0], row[1].lower(), place))
    elif header == ["phrase", "cannot, because"]:
        skill.limits |= dict.fromkeys(_listed(row[0]), row[1])
    elif header == ["phrase", "by hand"]:
        skill.by_hand |= dict.fromkeys(_listed(row[0]), row[1])
    elif header in (["phrase", "parameter", "means"], ["phrase", "parameter", "suggests"]):
        about = row[1].lower(), _listed(row[2]), header[2] == "means", skill.name, place
        skill.vocabulary += [Entry(phrase, *about) for phrase in _listed(row[0])]
    else:
        known = (
            "phrase, parameter, means; phrase, parameter, suggests; phrase, 'cannot, because';"
            " phrase, by hand; request, block"
        )
        raise BadInput("this row's table has unknown headings", f"Use one of: {known}.", place)


def _listed(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, (" ".join(item.split()) for item in cell.split(","))))


def _parts(text: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line, header and cells of each table row. A paragraph is a row with no header."""
    header: list[str] = []
    row: list[str] = []
    tokens, line = MarkdownIt("commonmark").enable("table").parse(text), 0
    for before, token in itertools.pairwise(tokens):
        line = token.map[0] + 1 if token.map else line
        if token.type == "inline" and before.type == "paragraph_open":
            yield line, [], [token.content]
        elif token.type == "inline" and before.type in ("th_open", "td_open"):
            row.append(token.content.strip("`* "))
        elif token.type == "tr_close":
            if before.type == "th_close":
                header = [cell.lower() for cell in row]
            else:
                yield line, header, row
            row = []


class Parameter(Model):
    says: Prose
    # It takes one of these words, or a quantity of one of these kinds.
    words: Annotated[tuple[Annotated[Label, LowerCase], ...], OneOrMore] = ()
    units: Annotated[tuple[_Kind, ...], OneOrMore] = ()
    least: _Limit = None
    most: _Limit = None
    # Words that stand beside its quantity in a text.
    nouns: _Words = ()
    # Its quantity is read only beside one of them.
    needs_noun: bool = False
    # Those of its words that are plain English too. Only a Skill's phrase names them.
    common: _Words = ()
    # It is off or on, and its nouns name it.
    is_switch: bool = False
    # It is that parameter's value after a change in mid-run; or the time of the change.
    later: Name | None = None
    is_moment: bool = False
    # What it is compared with, where a request asks for its effect.
    baseline: _Words = ()
    # It is the second of a pair, and shares that parameter's vocabulary.
    like: Name | None = None
    default: _Words = ()
    # The question to ask where the text gives no value. Without one, it takes its default, or is left out.
    asks: Prose = ""
    is_single: bool = False
    # A quantity is written as a plain number, and a switch as 0 or 1.
    as_number: bool = False
    # Its words are the stages of a pipeline to run, or `all`.
    picks_stages: bool = False

    def takes(self, text: str) -> bool:
        """Say whether the text is one of the parameter's words, or a quantity in its range."""
        try:
            value = parse_value(text)
        except ValueError:
            return False
        if not isinstance(value, Quantity):
            return value.lower() in self.words
        is_in_range = (self.least or 0) <= value.value <= (self.most or float("inf"))
        return is_in_range and (value.kind in self.units or (value == ZERO and bool(self.units)))

    def written(self, value: str) -> str:
        """Return a value as the study file spells it."""
        return str(int(value == ON)) if self.is_switch and self.as_number else value


class Measure(Model):
    says: Prose
    unit: _Kind
    # The keys without which a study lacks it. Such a measure is taken only where the text names it.
    study: Any = None
    # Its name is plain English too, so only a Skill's phrase names it.
    is_common: bool = False
    # A claim's words need not tell the measures of a family apart.
    family: Name | None = None


class Rule(Model):
    """It applies where one of `when`, one of `also`, one of its wordings and none of `unless` hold."""

    when: _Words = ()
    also: _Words = ()
    phrases: _Words = ()
    # Regular expressions, for wordings that no list could hold. They are looked for only in a request.
    patterns: _Words = ()
    unless: _Words = ()
    does: Annotated[Literal["assume", "ask", "by hand", "note", "no claim"], LowerCase]
    values: dict[Name, _Words] = Field(default_factory=dict)
    says: Prose


class Expectation(Model):
    says: Prose
    because: Prose = ""
    test: Any


class Block(Model):
    says: Prose
    parameters: Annotated[tuple[Name, ...], OneOrMore]
    measures: Annotated[tuple[Name, ...], OneOrMore] = ()
    # The study's keys, with `$name` for each parameter.
    study: Any
    # A bundled study, perhaps under one of its profiles, that `study` is laid over.
    based_on: Label | None = None
    profile: Label | None = None
    expectations: dict[Name, Expectation] = Field(default_factory=dict)
    # It is offered only to a text that sets one of these, and a request that does gets no other.
    only_for: _Names = ()

    def has_kind(self, kind: str) -> bool:
        """Say whether the block makes cells of this kind, which is its workload's or a top-level key."""
        return kind in self.study or kind == (self.study.get("workload") or {}).get("kind")


class Package(Model):
    says: Prose
    parameters: dict[Name, Parameter] = Field(default_factory=dict)
    measures: dict[Name, Measure] = Field(default_factory=dict)
    blocks: dict[Name, Block] = Field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    # Parameters that tell a text's domain where it names nothing that a domain asks for.
    told_by: _Names = ()
    # Phrases that do the same.
    topics: _Words = ()
    # Phrases that hold a word of the vocabulary, and do not mean it.
    idioms: _Words = ()
    # What a study can do and a draft cannot.
    by_hand: Prose = ""
    environment: Prose = ""
    steps: _Words = ()
    critique: _Words = ()


@dataclass(frozen=True)
class Domain:
    name: str
    package: Package
    skills: Sequence[Skill]

    def parameters_of(self, block: str) -> dict[str, Parameter]:
        """Return the parameters of a block, by name."""
        return {name: self.package.parameters[name] for name in self.package.blocks[block].parameters}


def load_domains(folders: Sequence[Path] = ()) -> list[Domain]:
    """Load the bundled packages and these folders. A folder with a bundled one's name is laid over it."""
    by_name: dict[str, list[Path]] = {}
    for folder in (*sorted(BUNDLED.iterdir(), reverse=True), *folders):
        if not ((folder / "domain.yaml").is_file() or _skill_files(folder)):
            raise BadInput("this is no domain package", "It needs a domain.yaml or skills/*.md.", str(folder))
        by_name.setdefault(folder.resolve().name.lower(), []).append(folder)
    domains = [_domain(name, layers) for name, layers in by_name.items()]
    blocks = [block for domain in domains for block in domain.package.blocks]
    if twice := next((block for block in blocks if blocks.count(block) > 1), None):
        raise BadInput(f"two domains have the block '{twice}'", "Rename one.")
    return domains


def _skill_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("skills/*.[mM][dD]"))


def _domain(name: str, layers: list[Path]) -> Domain:
    document = Document(str(layers[-1] / "domain.yaml"), Keys())
    for file in (layer / "domain.yaml" for layer in layers if (layer / "domain.yaml").is_file()):
        with file.open("rb") as stream:
            own = yamlfile.parse(yamlfile.text_of(stream.read(yamlfile.MAX_BYTES + 1), str(file)), str(file))
        document = Document(str(file), overlaid(document.data, own.data))
    package = document.validate(Package, document.data)
    _check_package(document, package)
    skills = {skill.name: skill for layer in layers for skill in map(read_skill, _skill_files(layer))}
    for skill in skills.values():
        _check_skill(skill, package)
    return Domain(name, package, list(skills.values()))


def _check_package(document: Document, package: Package) -> None:
    def require(what: str, name: str | None, known: Any, *path: str) -> None:
        if name and name not in known:
            raise document.error(document.node(*path), f"unknown {what} '{name}'", suggest(name, known))

    for name, parameter in package.parameters.items():
        require("parameter", parameter.like, package.parameters, "parameters", name, "like")
        require("parameter", parameter.later, package.parameters, "parameters", name, "later")
        switched = (OFF, ON) if parameter.is_switch else ()
        values = (*parameter.default, *parameter.baseline, *switched)
        if bool(parameter.words) == bool(parameter.units) or not all(map(parameter.takes, values)):
            hint = "Give it either 'words' or 'units', and a default that fits them."
            raise document.error(document.node("parameters", name), f"'{name}' takes no such value", hint)
    for name in package.told_by:
        require("parameter", name, package.parameters, "told_by")
    for index, rule in enumerate(package.rules):
        if fault := _fault_of(rule, package):
            raise document.error(document.node("rules", index), *fault)
    for name, measure in package.measures.items():
        if measure.study is not None and not isinstance(measure.study, Keys):
            raise document.error(document.node("measures", name), "'study' has no keys", "Write a study's.")
    for name, block in package.blocks.items():
        for each in block.only_for:
            require("parameter", each, block.parameters, "blocks", name, "only_for")
        require("study", block.based_on, bundled_studies(), "blocks", name, "based_on")
        if not isinstance(block.study, Keys):
            raise document.error(
                document.node("blocks", name, "study"), "'study' has no keys", "Write a study's."
            )
        for key, known in (("parameters", package.parameters), ("measures", package.measures)):
            for each in getattr(block, key):
                require(key[:-1], each, known, "blocks", name, key)
        for text in texts(block.study):
            if text.startswith("$") and text[1:].lower() not in block.parameters:
                raise document.error(text, f"'{text}' is not one of the block's parameters", "List it there.")


def _fault_of(rule: Rule, package: Package) -> tuple[str, str] | None:
    known = [*package.parameters, *package.measures, *package.blocks]
    values = [(name, value) for name, own in rule.values.items() for value in own]
    for text in (*rule.when, *rule.also, *rule.unless):
        if not (term := TERM.fullmatch(text)):
            return f"'{text}' is no condition", "Write NAME, several NAME, NAME = VALUE or NAME <= QUANTITY."
        if term["name"] not in known:
            return f"unknown name '{term['name']}'", suggest(term["name"], known)
        if term["value"]:
            values.append((term["name"], term["value"]))
    for name, value in values:
        if name not in package.parameters or not package.parameters[name].takes(value):
            return f"'{value}' is no value of {name}", "Give a parameter, and a value that it takes."
    for pattern in rule.patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            return f"'{pattern}' is no regular expression: {error}", "Correct it, or list 'phrases'."
    if bool(rule.values) != (rule.does == "assume"):
        return "'values' goes with does: assume", "Give both, or neither."
    return None


def _check_skill(skill: Skill, package: Package) -> None:
    for entry in skill.vocabulary:
        parameter = package.parameters.get(entry.parameter)
        others = {MEASURE: package.measures.keys(), BLOCK: package.blocks.keys()}
        if not parameter and entry.parameter not in others:
            hint = suggest(entry.parameter, [*package.parameters, *others])
            raise BadInput(f"unknown parameter '{entry.parameter}'", hint, entry.place)
        for value in entry.values:
            if not (parameter.takes(value) if parameter else value.lower() in others[entry.parameter]):
                hint = "Give a value that domain.yaml allows, with its unit."
                raise BadInput(f"'{value}' is no value of {entry.parameter}", hint, entry.place)
    for _, block, place in skill.examples:
        if block not in (known := [*package.blocks, TOO_VAGUE, CANNOT]):
            raise BadInput(f"unknown block '{block}'", suggest(block, known), place)
