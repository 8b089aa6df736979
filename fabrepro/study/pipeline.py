"""Define the keys under `pipeline:`, and the state of a pipeline's data sets."""

from __future__ import annotations

import difflib
import json
import math
import re
import shlex
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from fabrepro.study import fields
from fabrepro.study.fields import FileName, LowerCase, Model, Name, OneOrMore, Prose, ValueConflict, matching
from fabrepro.study.units import NUMBER
from fabrepro.study.yamlfile import Document, Keys, overlaid

# fabrepro itself writes these names in the folder of a stage or of its run.
_RESERVED = ("params.json", "parts", "logs", "stage.json", "run.json")

_PLAIN = r"\w[\w.+-]{0,99}"
_Plain = Annotated[str, matching(_PLAIN, "Use letters, digits, '-', '_' and '.', and no folder.", "name")]
_Url = Annotated[str, matching(r"https?://[^\s@]+", "Give an address with no password.", "URL")]
_Count = Annotated[int, Field(ge=1, le=1000)]
_Samples = Annotated[int, Field(ge=1)]
_Time = Annotated[float, BeforeValidator(fields.quantity("time", 0.1, 30 * 86400))]
_Size = Annotated[float, BeforeValidator(fields.quantity("size", 0, 1e15))]


def _with_any_word(columns: object) -> object:
    """Turn a list of columns into a mapping in which each column allows any word."""
    listed = [columns] if isinstance(columns, str) else columns
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return dict.fromkeys(listed, ())
    return columns


def _typed(node: Any) -> Any:
    """Convert the unquoted numbers and booleans in a stage's parameters from text."""
    if isinstance(node, dict):
        return {str(key): _typed(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_typed, node))
    if getattr(node, "is_quoted", False):
        return str(node)
    # Digits with a leading zero, such as 007, stay text.
    if node and re.fullmatch(rf"[-+]?(?!0\d){NUMBER}", node) and math.isfinite(float(node)):
        return int(Decimal(node)) if re.fullmatch(r"[-+]?\d+([eE]\+?\d+)?", node) else float(node)
    return node and {"true": True, "false": False}.get(node.lower(), str(node))


def _argv(given: object) -> object:
    if isinstance(given, str):
        raise ValueError("a command is a list, since no shell reads it. An example is [python, count.py].")
    return given


_Argv = Annotated[tuple[str, ...], BeforeValidator(_argv), Field(max_length=200)]
_Words = Annotated[tuple[Prose, ...], OneOrMore]
_Captions = Annotated[dict[_Plain, Prose], fields.AsSpelt, Field(max_length=50)]


class Program(Model):
    """A program that comes from the machine's Linux distribution."""

    name: _Plain
    """Names the command."""
    package: _Plain | None = None
    """Names the package that has the command. The default is the command's name."""
    asks: _Argv = ("--version",)
    """Lists the arguments that make the command print its version."""
    version: Prose = ""
    """Gives the expected version. The report warns if the version is different."""


class Environment(Model):
    """The software that a stage runs in."""

    requirements: FileName | None = None
    """Names a file that pins every Python package as `name==version`."""
    compiles: bool = False
    """Installs a compiler, for requirements that come as C or C++ source."""
    programs: Annotated[tuple[Program, ...], Field(max_length=50)] = ()
    """Lists programs from the machine's distribution. They are installed if they are missing."""


class Group(Model):
    """A group of samples, such as the controls."""

    name: Prose
    """Gives the group's value in the column `by`."""
    label: Prose = ""
    """Names the group in sentences. The default is `name`."""
    samples: _Samples | None = None
    """Says how many samples the paper had in this group."""


class Used(Model):
    """The samples that the paper used, of a data set that has a row for each sample."""

    samples: _Samples | None = None
    """Says how many samples the paper had in total."""
    by: Name | None = None
    """Names the column that groups the samples."""
    groups: tuple[Group, ...] = ()
    """Lists the values of that column."""
    rest: Prose = ""
    """Says where to get any samples that are missing."""

    @model_validator(mode="after")
    def _has_column(self) -> Used:
        if bool(self.by) != bool(self.groups):
            raise ValueError("'by' and 'groups' go together. Name the column, and list its values.")
        return self


class Data(Model):
    """A data set that a pipeline reads from outside the study."""

    label: Prose
    """Names the data set in sentences."""
    credit: Prose = ""
    """Says whose data it is."""
    repository: fields.Repository | None = None
    """Names the repository of a file on GitHub. It needs `commit`, `path` and `sha256`."""
    commit: fields.Commit | None = None
    """Gives the full hash of the commit."""
    path: FileName | None = None
    """Gives the path of the file in the repository."""
    url: _Url | None = None
    """Gives the address of a file that is not on GitHub. It needs `sha256`."""
    sha256: fields.Sha256 | None = None
    """Gives the checksum of the file."""
    geo: Annotated[str, matching(r"GSE\d{1,9}", "Name a series, as in GSE244581.", "accession")] | None = None
    """Names a GEO series. Its reads come from SRA."""
    columns: Annotated[dict[Name, _Words], BeforeValidator(_with_any_word), fields.Mark.KEYS_ALONE] = Field(
        default_factory=dict
    )
    """Lists the columns of a series' sample sheet. Each may list the words that it allows."""
    only: dict[Name, _Words] = Field(default_factory=dict)
    """Takes only those samples of a series that have one of these values in each column."""
    optional: bool = False
    """Skips its stages if the data is absent. The reads of an optional series are not looked for online."""
    how: Prose = ""
    """Says how to get the data. It is shown with the claims that cannot be tested without it."""
    simulated: bool = False
    """Says that the data is made up, so that no claim is tested on it."""
    paper: Used = Field(default_factory=Used)
    """Says which samples the paper used, to compare with the samples that are available."""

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
            key = "only" if self.only else "columns"
            raise ValueConflict(key, "this key is only for a series. Remove it, or use 'geo'.")
        return self


class Result(Model):
    """A number that a stage writes to results.csv."""

    label: Prose = ""
    """Says what the result is. The default is its name."""
    unit: Annotated[Literal["number", "fraction", "time", "size", "rate"], LowerCase] = "number"
    """Gives the kind of quantity. The stage must write base units, and a fraction from −1 to 1."""
    log: bool = False
    """Computes the interval on a logarithmic scale, which suits a ratio."""
    over: Annotated[Literal["seeds", "replicates"], LowerCase] | None = None
    """Says what the repeats are. In and after a seeded stage, the default is seeds."""
    groups: _Words = ()
    """Lists the groups of samples that the result is based on. The default is all groups."""
    stand_in: Prose = ""
    """Names the quantity that this result replaces."""
    paper: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """Gives the published value."""
    within: Annotated[float, BeforeValidator(fields.quantity("fraction", 0, 1))] = 0.05
    """Says how near the mean must be to `paper` to agree with it."""
    differs: Prose = ""
    """Explains why the result does not agree with the paper."""
    rerun: Prose = ""
    """Says what an earlier reproduction found."""


class Stage(Model):
    """One step of a pipeline: a command with its inputs and outputs."""

    says: Prose = ""
    """Says what the stage does."""
    run: Annotated[_Argv, Field(min_length=1)]
    """Gives the command. `{NAME}` stands for one of `params`, or `seed`, `threads`, `part` or `parts`."""
    each: _Argv = ()
    """Gives a command that runs before `run`, once for each part or seed."""
    parts: _Count | None = None
    """Runs `each` once for each of this many parts."""
    seeded: bool = False
    """Runs `each` once for each seed."""
    environment: Name | None = None
    """Names one of the pipeline's `environments`. The default is a Python with no packages."""
    files: Annotated[tuple[FileName, ...], Field(max_length=100), OneOrMore] = ()
    """Lists the stage's code. The files are beside the study, or in a folder below it."""
    inputs: Annotated[dict[_Plain, str], fields.AsSpelt, Field(max_length=100)] = Field(default_factory=dict)
    """Maps a name in the stage's folder to a data set, or to another stage's output as `stage/file`."""
    outputs: Annotated[tuple[_Plain, ...], Field(max_length=100), OneOrMore] = ()
    """Lists the files and folders that other stages may read."""
    params: Annotated[dict[str, Any], BeforeValidator(_typed)] = Field(default_factory=dict)
    """Gives values to the stage's commands and to its `params.json`."""
    results: Annotated[dict[Name, Result], Field(max_length=200)] = Field(default_factory=dict)
    """Describes, by name, the numbers that the stage writes to `results.csv`."""
    figures: _Captions = Field(default_factory=dict)
    """Maps NAME to a caption, for each `NAME.png` that the stage writes."""
    tables: _Captions = Field(default_factory=dict)
    """Maps the name of each CSV file that the stage writes to a caption."""
    threads: _Count = 1
    """Sets the threads of each command. Snakemake lowers the number to the available cores."""
    memory: _Size = 0
    """Says how much memory each command needs."""
    takes: _Time = 10
    """Tells `plan` how long `each` takes on one core, or how long `run` takes if there is no `each`."""
    time_limit: _Time | None = None
    """Stops a command that runs for longer than this."""
    stand_in: Prose = ""
    """Says how it differs from the paper's method. Claims from here on are at best partially supported."""
    simulated: bool = False
    """Says that the stage makes up its data, so that no claim is tested on it or on later stages."""
    skip: Prose = ""
    """Leaves out this stage and those that depend on it. The text gives the reason."""

    @model_validator(mode="after")
    def _consistent(self) -> Stage:
        is_split = self.seeded or bool(self.parts)
        if is_split != bool(self.each) or (self.seeded and self.parts):
            raise ValueError("'each' goes with one of 'parts: N' and 'seeded: true'. Give both, or neither.")
        for key in ("each", "run"):
            _check_command(key, getattr(self, key), [*self.params, "seed", "threads", "part", "parts"])
        top_names = {name.partition("/")[0] for name in self.files}
        taken = dict.fromkeys(_RESERVED, "is a name that fabrepro uses")
        for key, names in (("files", top_names), ("inputs", self.inputs), ("outputs", self.written)):
            if clash := next((name for name in names if name in taken), None):
                raise ValueConflict(key, f"'{clash}' {taken[clash]}. Give it another name.")
            taken |= dict.fromkeys(names, f"is also among the stage's {key}")
        return self

    @property
    def written(self) -> list[str]:
        """Return every file that the stage must write."""
        names = [*self.outputs, *self.tables, *(f"{name}.png" for name in self.figures)]
        if self.results:
            names.append("results.csv")
        return list(dict.fromkeys(names))

    @property
    def kept(self) -> list[str]:
        """Return the stage's files that the record keeps. Any other file that it writes may be private."""
        beside_figures = [f"{name}.{kind}" for name in self.figures for kind in ("pdf", "csv")]
        return list(dict.fromkeys([*self.written, *beside_figures, "results.csv"]))


class Pipeline(Model):
    environments: Annotated[dict[Name, Environment], Field(max_length=20)] = Field(default_factory=dict)
    """Describes, by name, the software that stages run in."""
    data: Annotated[dict[Name, Data], Field(max_length=100)] = Field(default_factory=dict)
    """Describes, by name, the data sets that stages read from outside the study."""
    stages: Annotated[dict[Name, Stage], Field(min_length=1, max_length=100)]
    """Defines the stages by name. Their `inputs` decide their order."""
    paper: Prose = ""
    """Names the source of the values that results give under `paper`."""
    rerun: Prose = ""
    """Names the source of the findings that results give under `rerun`."""

    def environment_of(self, stage: Stage) -> Environment:
        """Return the stage's environment, or an empty one if it names none."""
        return self.environments[stage.environment] if stage.environment else Environment()

    def files(self) -> list[str]:
        """Return the names of the requirements files and of the stages' code."""
        locks = filter(None, (environment.requirements for environment in self.environments.values()))
        return [*locks, *(name for stage in self.stages.values() for name in stage.files)]

    def commands(self) -> list[str]:
        """Return everything that the pipeline would run or install, for a person to read."""
        programs = [program for environment in self.environments.values() for program in environment.programs]
        lines = [f"{shlex.join([p.name, *p.asks])}, from the package {p.package or p.name}" for p in programs]
        for name, stage in self.stages.items():
            # The parameters are shown too, since they may be put into a command.
            params = f" with {json.dumps(stage.params)}" if stage.params else ""
            lines += [f"{name}: {shlex.join(argv)}{params}" for argv in (stage.each, stage.run) if argv]
        return lines


class Stock(BaseModel):
    """How much of a data set is available. The record stores this, so it holds no path."""

    state: Literal["there", "listed", "to download", "absent"]
    # This is the checksum of the file, or of a series' sheet and the MD5s of its reads.
    sha256: str = ""
    size_bytes: int = 0
    samples: int | None = None
    # This maps the lower-case name of each group to its number of samples.
    groups: dict[str, int] = {}


def written_under(document: Document, profile: str | None) -> Any:
    """Return the unchecked `pipeline:` block, with the profile's changes applied."""
    changes = (document.data.get("profiles") or {}).get(profile) or {}
    return overlaid(document.data["pipeline"], changes.get("pipeline") or Keys())


def pipeline_under(document: Document, profile: str | None) -> Pipeline:
    """Return the checked pipeline, with the profile's changes applied."""
    key = (f"pipeline {profile}", 0)
    if key not in document.memo:
        document.memo[key] = document.validate(Pipeline, written_under(document, profile))
    return document.memo[key]  # type: ignore[no-any-return]


def _check_command(key: str, argv: tuple[str, ...], known: list[str]) -> None:
    """Refuse a command whose words are not separated, or that has a misspelt `{NAME}`."""
    if argv and " " in argv[0] and "/" not in argv[0].partition(" ")[0]:
        raise ValueConflict(key, f"'{argv[0][:50]}' is no program. Put a comma between its words.")
    # Only a near miss is refused, since other braces may belong to a program such as awk.
    for name in re.findall(r"(?<!\$)\{(\w+)\}", " ".join(argv)):
        if name not in known and (near := difflib.get_close_matches(name.lower(), known, 1, 0.8)):
            raise ValueConflict(key, f"nothing fills in '{{{name}}}'. Did you mean '{{{near[0]}}}'?")
