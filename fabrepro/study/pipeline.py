"""The keys under `pipeline:`."""

from __future__ import annotations

import difflib
import json
import math
import re
import shlex
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from fabrepro.study.fields import (
    AsSpelt,
    Commit,
    FileName,
    LowerCase,
    Mark,
    Model,
    Name,
    OneOrMore,
    Prose,
    Repository,
    Sha256,
    ValueConflict,
    matching,
    quantity,
)
from fabrepro.study.units import NUMBER
from fabrepro.study.yamlfile import Document, Keys, overlaid

# fabrepro puts these in a stage's folder, or in its run's.
RESERVED = ("params.json", "parts", "logs", "stage.json", "run.json")

_PLAIN = r"\w[\w.+-]{0,99}"
Plain = Annotated[str, matching(_PLAIN, "Use letters, digits, '-', '_' and '.', and no folder.", "name")]
_Count = Annotated[int, Field(ge=1, le=1000)]
_Samples = Annotated[int, Field(ge=1)]
_Time = Annotated[float, BeforeValidator(quantity("time", 0.1, 30 * 86400))]
_Size = Annotated[float, BeforeValidator(quantity("size", 0, 1e15))]


def _argv(given: object) -> object:
    if isinstance(given, str):
        raise ValueError("a command is a list, since no shell reads it. Write, say, [python, count.py].")
    return given


def _with_any_word(columns: object) -> object:
    listed = [columns] if isinstance(columns, str) else columns
    is_names = isinstance(listed, list) and all(isinstance(name, str) for name in listed)
    return dict.fromkeys(listed, ()) if isinstance(listed, list) and is_names else columns


def _typed(node: Any) -> Any:
    if isinstance(node, dict):
        return {str(key): _typed(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_typed, node))
    if getattr(node, "is_quoted", False):
        return str(node)
    # With a zero in front, digits are a name.
    if node and re.fullmatch(rf"[-+]?(?!0\d){NUMBER}", node) and math.isfinite(float(node)):
        return int(Decimal(node)) if re.fullmatch(r"[-+]?\d+([eE]\+?\d+)?", node) else float(node)
    return node and {"true": True, "false": False}.get(node.lower(), str(node))


_Argv = Annotated[tuple[str, ...], BeforeValidator(_argv), Field(max_length=200)]
_Words = Annotated[tuple[Prose, ...], OneOrMore]
_Captions = Annotated[dict[Plain, Prose], AsSpelt, Field(max_length=50)]


class Program(Model):
    """One from the machine's distribution."""

    name: Plain
    """The command."""
    package: Plain | None = None
    """The package that has it. By default the one of its name."""
    asks: _Argv = ("--version",)
    """The arguments that make it print its version."""
    version: Prose = ""
    """The version expected. The report warns of another."""


class Environment(Model):
    requirements: FileName | None = None
    """A file that pins every Python package as `name==version`."""
    compiles: bool = False
    """Installs a compiler, for requirements that come as C or C++ source."""
    programs: Annotated[tuple[Program, ...], Field(max_length=50)] = ()
    """Programs from the machine's distribution, which are installed if missing."""


class Group(Model):
    name: Prose
    """Its value in the column `by`."""
    label: Prose = ""
    """Its name in sentences. By default `name`."""
    samples: _Samples | None = None
    """How many the paper had of it."""


class Used(Model):
    """What the paper had of a data set, which has a row for each sample."""

    samples: _Samples | None = None
    """How many it had in all."""
    by: Name | None = None
    """The column that groups the samples."""
    groups: tuple[Group, ...] = ()
    """The values of that column."""
    rest: Prose = ""
    """Where any that are missing may be had."""

    @model_validator(mode="after")
    def _has_column(self) -> Used:
        if bool(self.by) != bool(self.groups):
            raise ValueError("'by' and 'groups' go together. Name the column, and list its values.")
        return self


class Data(Model):
    label: Prose
    """Its name in sentences."""
    credit: Prose = ""
    """Whose it is."""
    repository: Repository | None = None
    """For a file on GitHub, with `commit`, `path` and `sha256`."""
    commit: Commit | None = None
    """The commit, in full."""
    path: FileName | None = None
    """The file in the repository."""
    url: Annotated[str, matching(r"https?://[^\s@]+", "Give an address with no password.", "URL")] | None = (
        None
    )
    """For a file elsewhere, with `sha256`."""
    sha256: Sha256 | None = None
    """The file's checksum."""
    geo: Annotated[str, matching(r"GSE\d{1,9}", "Name a series, as in GSE244581.", "accession")] | None = None
    """For a GEO series, whose reads come from SRA."""
    columns: Annotated[dict[Name, _Words], BeforeValidator(_with_any_word), Mark.KEYS_ALONE] = Field(
        default_factory=dict
    )
    """Of a series: its sheet's columns, each with the words that it allows, if not any."""
    only: dict[Name, _Words] = Field(default_factory=dict)
    """Of a series: by column, the values that a sample must have to be taken."""
    optional: bool = False
    """Without it, its stages are skipped. The reads of an optional series are not looked for online."""
    how: Prose = ""
    """How to get it, for the reasons of claims that go untested."""
    simulated: bool = False
    """It is made up, so no claim is tested on it."""
    paper: Used = Field(default_factory=Used)
    """What the paper had of it, to hold the inventory against."""

    @model_validator(mode="after")
    def _one_source(self) -> Data:
        keys = ("repository", "commit", "path", "url", "sha256", "geo")
        given = {key for key in keys if getattr(self, key)}
        if given not in ({"repository", "commit", "path", "sha256"}, {"url", "sha256"}, {"geo"}):
            raise ValueError(
                "this names no single source."
                " Give repository, commit, path and sha256; or url and sha256; or geo."
            )
        if not self.geo and (self.columns or self.only):
            raise ValueConflict(
                "only" if self.only else "columns", "this is for a series. Remove it, or use 'geo'."
            )
        return self


class Result(Model):
    label: Prose = ""
    """What it is. By default its name."""
    unit: Annotated[Literal["number", "fraction", "time", "size", "rate"], LowerCase] = "number"
    """Its kind of quantity. The stage writes base units, and a fraction from −1 to 1."""
    log: bool = False
    """Takes the interval on logs, as suits a ratio."""
    over: Annotated[Literal["seeds", "replicates"], LowerCase] | None = None
    """What its repeats are. In and after a seeded stage they are taken for seeds."""
    groups: _Words = ()
    """The groups of samples that it rests on, if not all."""
    stand_in: Prose = ""
    """What it takes the place of."""
    paper: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The published figure."""
    within: Annotated[float, BeforeValidator(quantity("fraction", 0, 1))] = 0.05
    """How near the mean must be to `paper` to agree with it."""
    differs: Prose = ""
    """Why it does not agree."""
    rerun: Prose = ""
    """What an earlier reproduction found."""


class Stage(Model):
    says: Prose = ""
    """What it does."""
    run: Annotated[_Argv, Field(min_length=1)]
    """The command. `{NAME}` stands for one of `params`, or for `seed`, `threads`, `part` or `parts`."""
    each: _Argv = ()
    """A command that runs before `run`, once for each part or seed."""
    parts: _Count | None = None
    """With `each`: the number of parts."""
    seeded: bool = False
    """With `each`: there is one part for each seed."""
    environment: Name | None = None
    """One of the pipeline's `environments`. By default a Python with no packages."""
    files: Annotated[tuple[FileName, ...], Field(max_length=100), OneOrMore] = ()
    """Its code, beside the study or below it."""
    inputs: Annotated[dict[Plain, str], AsSpelt, Field(max_length=100)] = Field(default_factory=dict)
    """From a name in its folder to a data set, or to another stage's output as `stage/file`."""
    outputs: Annotated[tuple[Plain, ...], Field(max_length=100), OneOrMore] = ()
    """The files and folders that other stages may read."""
    params: Annotated[dict[str, Any], BeforeValidator(_typed)] = Field(default_factory=dict)
    """Values for its commands and its `params.json`."""
    results: Annotated[dict[Name, Result], Field(max_length=200)] = Field(default_factory=dict)
    """By name, the numbers that it writes to `results.csv`."""
    figures: _Captions = Field(default_factory=dict)
    """From NAME to a caption, for each `NAME.png` that it writes."""
    tables: _Captions = Field(default_factory=dict)
    """From the name of each CSV file that it writes to a caption."""
    threads: _Count = 1
    """For each command. Snakemake lowers it to the cores at hand."""
    memory: _Size = 0
    """What each command needs."""
    takes: _Time = 10
    """For `plan`: the time on one core of `each`, or else of `run`."""
    time_limit: _Time | None = None
    """After which a command is ended."""
    stand_in: Prose = ""
    """How it falls short of the paper's method. Claims from here on are at best partially supported."""
    simulated: bool = False
    """It makes its data up, so no claim is tested on it or on later stages."""
    skip: Prose = ""
    """Why it is left out, with the stages that depend on it."""

    @model_validator(mode="after")
    def _consistent(self) -> Stage:
        if self.seeded + bool(self.parts) != bool(self.each):
            raise ValueError("'each' goes with one of 'parts: N' and 'seeded: true'. Give both, or neither.")
        for key in ("each", "run"):
            _check_command(key, getattr(self, key), [*self.params, "seed", "threads", "part", "parts"])
        tops = {name.partition("/")[0] for name in self.files}
        taken = dict.fromkeys(RESERVED, "is a name that fabrepro uses")
        for key, names in (("files", tops), ("inputs", self.inputs), ("outputs", self.written)):
            if clash := next((name for name in names if name in taken), None):
                raise ValueConflict(key, f"'{clash}' {taken[clash]}. Give it another name.")
            taken |= dict.fromkeys(names, f"is also among the stage's {key}")
        return self

    @property
    def written(self) -> list[str]:
        """Every file that it must leave."""
        pictures = [f"{name}.png" for name in self.figures]
        return list(
            dict.fromkeys([*self.outputs, *self.tables, *pictures, *["results.csv"] * bool(self.results)])
        )

    @property
    def kept(self) -> list[str]:
        """Every file that the record keeps of it. Whatever else it leaves may be private."""
        beside_figures = [f"{name}.{kind}" for name in self.figures for kind in ("pdf", "csv")]
        return list(dict.fromkeys([*self.written, *beside_figures, "results.csv"]))


def _check_command(key: str, argv: tuple[str, ...], known: list[str]) -> None:
    if argv and " " in argv[0] and "/" not in argv[0].partition(" ")[0]:
        raise ValueConflict(key, f"'{argv[0][:50]}' is no program. Put a comma between its words.")
    # Other braces may be awk's, say.
    for name in re.findall(r"(?<!\$)\{(\w+)\}", " ".join(argv)):
        if name not in known and (near := difflib.get_close_matches(name.lower(), known, 1, 0.8)):
            raise ValueConflict(key, f"nothing fills in '{{{name}}}'. Did you mean '{{{near[0]}}}'?")


class Pipeline(Model):
    environments: Annotated[dict[Name, Environment], Field(max_length=20)] = Field(default_factory=dict)
    """By name, the software that stages run in."""
    data: Annotated[dict[Name, Data], Field(max_length=100)] = Field(default_factory=dict)
    """By name, what stages read from outside."""
    stages: Annotated[dict[Name, Stage], Field(min_length=1, max_length=100)]
    """By name, the stages. Their `inputs` decide their order."""
    paper: Prose = ""
    """Whose figures the results' `paper` are."""
    rerun: Prose = ""
    """Whose findings the results' `rerun` are."""

    def environment_of(self, stage: Stage) -> Environment:
        return self.environments[stage.environment] if stage.environment else Environment()

    def files(self) -> list[str]:
        locks = (each.requirements for each in self.environments.values() if each.requirements)
        return [*locks, *(name for stage in self.stages.values() for name in stage.files)]

    def commands(self) -> list[str]:
        """All that it would run or install, for a person to read."""
        programs = [program for each in self.environments.values() for program in each.programs]
        found = [f"{shlex.join([p.name, *p.asks])}, from the package {p.package or p.name}" for p in programs]
        for name, stage in self.stages.items():
            # They may be put into a command.
            params = f" with {json.dumps(stage.params)}" * bool(stage.params)
            found += [f"{name}: {shlex.join(argv)}{params}" for argv in (stage.each, stage.run) if argv]
        return found


def written_under(document: Document, profile: str | None) -> Any:
    """The block, with the profile's own laid over it."""
    own = (document.data.get("profiles") or {}).get(profile) or {}
    return overlaid(document.data["pipeline"], own.get("pipeline") or Keys())


def pipeline_under(document: Document, profile: str | None) -> Pipeline:
    key = (f"pipeline {profile}", 0)
    if key not in document.memo:
        document.memo[key] = document.validate(Pipeline, written_under(document, profile))
    return document.memo[key]  # type: ignore[no-any-return]


# MERGED: What there is of each of a pipeline's data sets.
class Stock(BaseModel):
    """It goes into the record, and so names no path."""

    state: Literal["there", "listed", "to download", "absent"]
    # Of the file; or of a series' sheet and its reads' MD5s.
    sha256: str = ""
    size_bytes: int = 0
    samples: int | None = None
    # By the lower-case name of each.
    groups: dict[str, int] = {}
