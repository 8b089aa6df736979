"""LAMMPS's stock benchmarks. Their files are GPL-2.0, so they are read where LAMMPS is installed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

STEPS = 100
Box = tuple[int, int, int]


@dataclass(frozen=True)
class Benchmark:
    script: str
    data: tuple[str, ...]
    atoms: int
    # Any size is a multiple of this.
    block_atoms: int
    # TotEng at the last step, by atoms. docs/lammps.md says where these come from.
    energies: Mapping[int, float]
    # How far a larger size's energy per atom may be from the stock size's.
    spread: float
    # Rough, for `plan` and the time limit.
    core_s_per_atom: float
    bytes_per_atom: int
    is_energy_per_atom: bool = False

    def tolerance(self, atoms: int) -> float:
        # Fewer atoms average over less.
        return 1e-6 if atoms in self.energies else self.spread * (3 if atoms < self.atoms else 1)

    def energy(self, atoms: int) -> float:
        scale = 1 if self.is_energy_per_atom else atoms / self.atoms
        return self.energies.get(atoms, self.energies[self.atoms] * scale)


BENCHMARKS = {
    "lj": Benchmark(
        "in.lj", (), 32_000, 4000, {32_000: -4.6223613, 256_000: -4.6223461}, 5e-5, 5e-5, 500, True
    ),
    "eam": Benchmark(
        "in.eam", ("Cu_u3.eam",), 32_000, 4000, {32_000: -106640.77, 256_000: -853124.32}, 5e-5, 1.3e-4, 600
    ),
    "rhodo": Benchmark(
        "in.rhodo.scaled", ("data.rhodo",), 32_000, 32_000, {32_000: -25290.7364}, 0.005, 8e-4, 5000
    ),
    "spce": Benchmark(
        "POTENTIALS/in.spce", ("POTENTIALS/data.spce",), 36_000, 4500, {36_000: -116730.69}, 0.01, 1e-3, 5000
    ),
}


def box(name: str, atoms: int) -> Box:
    """Blocks along x, y and z, as near to a cube as they go."""
    blocks = atoms // BENCHMARKS[name].block_atoms
    if name == "spce" and atoms == BENCHMARKS[name].atoms:
        return 2, 4, 1
    divisors = [n for n in range(1, int(blocks**0.5) + 1) if blocks % n == 0]
    boxes = ((x, y, blocks // (x * y)) for x in divisors for y in divisors if blocks % (x * y) == 0)
    return min(boxes, key=lambda sides: (sum(sides), sides))
