"""The keys of a LAMMPS `workload:` block."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from fabrepro.study.fields import FileName, LowerCase, Misfit, Model, matching, quantity
from fabrepro.testbed.capacity import Demand
from fabrepro.workloads.lammps.benchmarks import BENCHMARKS, STEPS

_MOST_ATOMS = 2_000_000_000
Atoms = Annotated[int, Field(ge=1, le=_MOST_ATOMS)]
Variable = Annotated[str, matching(r"\w{1,64}", "Use letters, digits and '_'.")]
Word = Annotated[str, matching(r"[\w.+][\w.+-]{0,99}|-\d[\d.eE+-]{0,30}", "Give a number or a plain word.")]


def _as_spelt(variables: object) -> object:
    """A study's keys are read in lower case, and to LAMMPS T is not t."""
    if not isinstance(variables, dict):
        return variables
    return {getattr(name, "spelt", name): value for name, value in variables.items()}


class Settings(Model):
    benchmark: Annotated[Literal["lj", "eam", "rhodo", "spce"], LowerCase] | None = None
    # Or one of the study's files.
    input: FileName | None = None
    variables: Annotated[dict[Variable, Word], BeforeValidator(_as_spelt)] = Field(default_factory=dict)
    # In all, for strong scaling, or else for each rank.
    atoms: Atoms | None = None
    atoms_per_rank: Atoms | None = None
    steps: Annotated[int, Field(ge=1)] | None = None
    energy: Annotated[float, Field(allow_inf_nan=False)] | None = None
    energy_within: Annotated[float, BeforeValidator(quantity("fraction", 0, 0.1))] = 1e-6
    time_limit: Annotated[float, BeforeValidator(quantity("time", 1, 7 * 86400))] | None = None

    ranks: Annotated[int, Field(ge=1, le=4096)] | None = None
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    accelerator: Annotated[Literal["kokkos", "gpu"], LowerCase] | None = None
    gpus: Annotated[int, Field(ge=1, le=64)] | None = None
    ranks_per_gpu: Annotated[int, Field(ge=1, le=128)] = 1
    most_contention: Annotated[float, BeforeValidator(quantity("fraction", 0, 1))] = 0.1

    @property
    def demand(self) -> Demand:
        return Demand(
            self.gpus * self.ranks_per_gpu if self.gpus else self.ranks or 1, self.threads, self.gpus or 0
        )

    @property
    def total_atoms(self) -> int:
        if self.atoms_per_rank:
            return self.atoms_per_rank * self.demand.ranks
        return self.atoms or BENCHMARKS[str(self.benchmark)].atoms

    @property
    def total_steps(self) -> int:
        return self.steps or STEPS

    @model_validator(mode="after")
    def _one_problem(self) -> Settings:
        if bool(self.benchmark) == bool(self.input):
            raise ValueError("this names no single problem. Give either benchmark: lj, or input: FILE.")
        if self.atoms and self.atoms_per_rank:
            raise Misfit("atoms", "the size is given twice. Keep 'atoms', or 'atoms_per_rank'.")
        if not self.benchmark:
            given = {"atoms": self.atoms or self.atoms_per_rank, "steps": self.steps, "energy": self.energy}
            if absent := [key for key, value in given.items() if value is None]:
                raise Misfit(
                    "input",
                    f"an input of your own needs its known answer. Add {' and '.join(absent)},"
                    " as `fabrepro parse` shows them for a run that you trust.",
                )
            return self
        for key in {"variables", "steps", "energy", "energy_within"} & self.model_fields_set:
            raise Misfit(key, f"a stock benchmark fixes its {key}. Leave it out, or give your own 'input'.")
        block, key = (
            BENCHMARKS[self.benchmark].block_atoms,
            "atoms_per_rank" if self.atoms_per_rank else "atoms",
        )
        if self.total_atoms % block or self.total_atoms > _MOST_ATOMS:
            cause = f"{self.benchmark} cannot have {self.total_atoms:,} atoms"
            raise Misfit(key, f"{cause}. Give a multiple of {block}, up to {_MOST_ATOMS:,} in all.")
        return self

    @model_validator(mode="after")
    def _one_kind_of_processor(self) -> Settings:
        if bool(self.accelerator) != bool(self.gpus) or (self.ranks_per_gpu > 1 and not self.gpus):
            raise ValueError("a run on GPUs is half described. Give both 'accelerator' and 'gpus'.")
        if self.gpus and self.ranks:
            raise Misfit("ranks", "on GPUs the ranks follow from 'gpus'. Give 'ranks_per_gpu' instead.")
        return self
