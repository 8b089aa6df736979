"""The keys of study.yaml. Builders and workloads define those under `topology:` and `workload:`."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fabrepro.core.errors import suggest
from fabrepro.core.plugins import BACKENDS
from fabrepro.study.claim import Claim, SweptValue, Where
from fabrepro.study.fields import (
    Amount,
    Commit,
    Cores,
    FileName,
    Label,
    Later,
    LowerCase,
    Mark,
    Memory,
    Model,
    Name,
    OneOrMore,
    Pattern,
    Prose,
    Repository,
    Sha256,
    Written,
    matching,
    quantity,
)

Nic = Literal["NIC_Basic", "NIC_ConnectX_5", "NIC_ConnectX_6"]
Repeats = Annotated[int, Field(ge=1, le=1000)]


def _backend(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"unknown back end '{name[:70]}'. {suggest(name[:70], BACKENDS.names())}")
    return name


_BuiltInBackend: Any = Literal.__getitem__(tuple(BACKENDS.built_in))
Backend = Annotated[str, LowerCase, AfterValidator(_backend), Written(_BuiltInBackend)]
Names = Annotated[tuple[Name, ...], OneOrMore]
Exclude = Annotated[tuple[Where, ...], Field(max_length=200), OneOrMore]
_Bundle = dict[Name, SweptValue]
_Axis = Written(
    Annotated[tuple[SweptValue | _Bundle, ...], Field(min_length=1)],
    SweptValue,
    dict[str, _Bundle],
    called="values or bundles",
)
_Sweep = Annotated[Any, Written(dict[Name, Annotated[Any, _Axis]])]
_Time = Annotated[Any, Written(Amount("time"), Pattern(r"\$\w+", "Write $name."), called="time")]


class Experiment(Model):
    # Left as they were read, lines and all: they are checked once `$name` has its value.
    topology: Annotated[Any, Later("topology")] = None
    """The network or the machines. An experiment's replaces the study's whole."""
    workload: Annotated[Any, Later("workload")] = None
    """What runs on the topology. An experiment's replaces the study's whole."""
    sweep: _Sweep = None
    """The values that each `$name` takes. Each combination is a cell. An experiment's adds to the study's."""
    exclude: Exclude = ()
    """Leaves out each cell for which one of these holds."""
    needs: Names = ()
    """What every cell needs besides its flows' algorithms, such as `bbr3` or `gpu`."""
    stand_in: Prose = ""
    """What replaces the paper's own set-up. A claim on it is at best partially supported."""


class Profile(Model):
    sweep: _Sweep = None
    """Other values for names that the study sweeps."""
    exclude: Exclude = ()
    """More cells to leave out."""
    duration: _Time = None
    """Replaces each workload's `duration`."""
    warmup: _Time = None
    """Replaces each workload's `warmup`."""
    workload: Annotated[Any, Later("workload", is_partial=True)] = None
    """Keys that replace those of each workload."""
    pipeline: Annotated[Any, Later("pipeline", is_partial=True)] = None
    """Laid over the study's, key by key. A list replaces a list."""
    repeats: Repeats | None = None
    """Replaces the study's."""
    whole: bool = False
    """Runs every cell, in the `scope` or not. A pipeline's changed stages are then no stand-ins."""
    default_on: Backend | None = None
    """The back end that takes this profile when none is named."""
    says: Prose = ""
    """What it changes, for the plan and the report."""


class Scope(Model):
    """The part of a paper's matrix that a study runs by default, and that its claims are then about."""

    where: Where
    """The cells that run by default."""
    says: Prose
    """The same in words, for the plan and the report."""


def _figure_kind(text: object) -> object:
    return text.lower().replace(" ", "").replace("-", "").replace("_", "") if isinstance(text, str) else text


class Figure(Model):
    kind: Annotated[Literal["line", "heatmap", "cdf", "series"], BeforeValidator(_figure_kind)] = "line"
    """The kind of plot. A `series` follows single runs over time."""
    name: Label | None = None
    """Of its files. By default `figure-1`, `figure-2` and so on."""
    title: Prose = ""
    """The start of its caption."""
    where: Where | None = None
    """The cells to draw. By default all."""
    x: Name = ""
    """A swept name, or in a `cdf` a metric."""
    y: Names = ()
    """Metrics, for a line each, or in a `heatmap` a swept name."""
    hue: Name | None = None
    """A swept name, or in a `heatmap` a metric."""
    facet: Name | None = None
    """A swept name, or `experiment`. Each of its values gets a panel."""
    function: Label | None = None
    """In the place of `y`: a function in analysis.py, called as a claim's is."""
    over: Names = ()
    """The swept names whose cells `function` gets together."""


class Prediction(Model):
    """An analytical model of one metric."""

    name: Prose
    """Its name in the report."""
    says: Prose
    """What it assumes, in words."""
    function: Label
    """A function in analysis.py. It gets a cell's swept values, and returns base units or `None`."""
    predicts: Name
    """The metric."""
    where: Where | None = None
    """The cells that it applies to. By default all."""
    x: Name
    """The swept name to draw it along."""
    hue: Name | None = None
    """A swept name. Each of its values gets a line."""
    regimes: Annotated[tuple[Where, ...], Field(max_length=30), OneOrMore] = ()
    """Sets of cells. The model's error is tabulated for each."""


class Apart(Model):
    where: Where
    """The cells."""
    says: Prose
    """Why they are set apart."""
    backend: Backend | None = None
    """Sets them apart only in this back end's records."""


_Path = Annotated[
    str, matching(r"\w[\w.+-]*(/\w[\w.+-]*)*", "Give the file's path in the repository.", "path")
]


class Published(Model):
    label: Prose
    """The data's name in the report."""
    credit: Prose
    """Whose it is."""
    repository: Repository
    """The repository on GitHub."""
    commit: Commit
    """The commit, in full."""
    path: _Path
    """The file or the folder in the repository."""
    sha256: Sha256 | None = None
    """The file's checksum."""
    files: Annotated[dict[_Path, Sha256], Field(max_length=200)] = Field(default_factory=dict)
    """In the place of `sha256`, where `path` is a folder: the checksum of each file in it."""
    reader: Label
    """A function in analysis.py. It takes the file's path, and gives one mapping for each run."""
    experiment: Annotated[Label, LowerCase] | None = None
    """Matches only this experiment's cells."""
    apart: Apart | None = None
    """Cells whose agreement is also shown separately."""

    @model_validator(mode="after")
    def _pinned(self) -> Published:
        if bool(self.sha256) == bool(self.files):
            raise ValueError("published data must be pinned once. Give 'sha256', or 'files' for a folder.")
        return self


def _image(text: object) -> object:
    return f"default_{text}" if isinstance(text, str) and not text.startswith("default_") else text


def _nic(text: object) -> object:
    words = re.sub(r"[\W_]|^nic", "", text.lower()) if isinstance(text, str) else ""
    return next((nic for nic in get_args(Nic) if nic[4:].lower().replace("_", "") == words), text)


class OnFabric(Model):
    """The machines of a slice. The default image is that of the BBR papers, whose old kernels build on it."""

    image: Annotated[
        str,
        BeforeValidator(_image),
        LowerCase,
        matching(
            r"(default_)?(ubuntu|rocky|debian)_\d+",
            "Name an Ubuntu, Rocky or Debian, as in rocky_9.",
            "image",
        ),
    ] = "default_ubuntu_22"
    """One of FABRIC's Ubuntu, Rocky and Debian images, with or without `default_`."""
    nic: Annotated[
        Nic,
        BeforeValidator(_nic),
        Written(
            Literal["Basic", "ConnectX_5", "ConnectX_6"],
            Nic,
            called="`Basic`, `ConnectX_5` or `ConnectX_6`",
            default="Basic",
        ),
    ] = "NIC_Basic"
    """`Basic` is a port of a card that other slices share. The others are dedicated cards."""
    distinct_hosts: bool = False
    """Puts each node of a copy on another physical host."""
    cores: Cores = 2
    """Of each node, rounded up to an even number."""
    memory: Memory = 8e9
    """Of each node, rounded up to a power of two."""
    disk: Annotated[float, BeforeValidator(quantity("size", 1e9, 500 << 30))] = 10e9
    """Of each node, rounded up to 10, 100 or 500 GB."""


def _with_ways(needs: object) -> object:
    listed = [needs] if isinstance(needs, str) else needs
    if isinstance(listed, list) and all(isinstance(need, str) for need in listed):
        return dict.fromkeys(listed, "")
    return needs


def _with_checksums(files: object) -> object:
    listed = [files] if isinstance(files, str) else files
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return dict.fromkeys(listed)
    if isinstance(listed, list):
        raise ValueError("this is neither a list of names nor names with checksums. Write one or the other.")
    return (
        {getattr(name, "spelt", name): sha for name, sha in files.items()}
        if isinstance(files, dict)
        else files
    )


def _filled(named: object) -> object:
    """An experiment or a profile with nothing after its name changes nothing."""
    if isinstance(named, dict):
        return {name: {} if block is None else block for name, block in named.items()}
    return named


class Asked(Model):
    """A setting of a drafted study, and where it came from."""

    name: Name
    """The setting."""
    values: Annotated[tuple[Prose, ...], OneOrMore]
    """The values that it was given."""
    quotes: Annotated[tuple[Prose, ...], OneOrMore] = ()
    """The words of the request that ask for them."""
    assumed: Prose = ""
    """What was assumed, where the request does not settle it."""


class Study(Experiment):
    title: Prose = ""
    """The report's heading."""
    paper: Prose = ""
    """The paper that it reproduces, for the report's heading."""
    experiments: Annotated[
        dict[Label, Experiment], Field(max_length=200), BeforeValidator(_filled), Mark.MAY_BE_EMPTY
    ] = Field(default_factory=dict)
    """By name, several sweeps in one study. By default there is one, named `main`."""
    # It is checked once a profile's has been laid over it.
    pipeline: Annotated[Any, Later("pipeline")] = None
    """Stages that read each other's files, in the place of a workload and a sweep."""
    repeats: Repeats = 5
    """Runs of each cell, or a pipeline's seeds. `--repeats` overrides it."""
    files: Annotated[
        dict[FileName, Sha256 | None],
        Field(max_length=100),
        BeforeValidator(_with_checksums),
        Mark.KEYS_ALONE,
    ] = Field(default_factory=dict)
    """Files beside the study, such as inputs, scripts and builders, each perhaps with its checksum."""
    scope: Scope | None = None
    """The part of the sweep that runs by default, and that claims are then about."""
    fabric: OnFabric = Field(default_factory=OnFabric)
    """The machines of a slice. Other back ends ignore it."""
    optional: Annotated[dict[Name, Prose], BeforeValidator(_with_ways), Mark.KEYS_ALONE] = Field(
        default_factory=dict
    )
    """Needs whose cells are skipped where they are lacking, each perhaps with the way to get it."""
    profiles: Annotated[
        dict[Label, Profile], Field(max_length=20), BeforeValidator(_filled), Mark.MAY_BE_EMPTY
    ] = Field(default_factory=dict)
    """By name, smaller or larger versions, which `--profile` chooses."""
    claims: Annotated[tuple[Claim, ...], Field(max_length=200)] = ()
    """What the results should show."""
    figures: Annotated[tuple[Figure, ...], Field(max_length=50)] = ()
    """Plots beyond the default ones."""
    models: Annotated[tuple[Prediction, ...], Field(max_length=10)] = ()
    """Analytical models to set beside the results."""
    published: tuple[Published, ...] = ()
    """The authors' results, to set beside the measured ones."""
    deviations: Annotated[tuple[Prose, ...], OneOrMore] = ()
    """Sentences on how the study differs from the paper, for the report."""
    drafted: Annotated[tuple[Asked, ...], Field(max_length=100)] = ()
    """What was asked of a draft. Such a study runs only once it is approved."""

    def default_profile(self, backend: str) -> str | None:
        return next((name for name, profile in self.profiles.items() if profile.default_on == backend), None)

    def named(self, block: str, key: str) -> set[str]:
        """Return the values that one key of a block has in all experiments, such as each workload's `kind`."""
        blocks = (getattr(part, block) for part in (self, *self.experiments.values()))
        return {str(written.get(key)).lower() for written in blocks if isinstance(written, dict)}

    def stand_in_of(self, experiment: str) -> str:
        return self.experiments.get(experiment, self).stand_in or self.stand_in

    def repeats_under(self, profile: str | None) -> int:
        return (self.profiles[profile].repeats if profile else None) or self.repeats
