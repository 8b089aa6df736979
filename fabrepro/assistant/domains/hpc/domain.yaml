says: the scaling of LAMMPS molecular dynamics on CPU cores
parameters:
  benchmark:
    says: LAMMPS benchmark
    words: [lj, eam, rhodo, spce]
    asks: Which benchmark should run? There are Lennard-Jones, EAM, Rhodopsin and SPC/E water.
  ranks:
    says: MPI ranks
    units: number
    nouns: [rank, ranks, core, cores, process, processes, processor, processors, cpus, tasks]
    default: [1, 2, 4, 8]
  atoms:
    says: atoms
    units: number
    nouns: [atom, atoms, particles]
    default: null
  atoms_per_rank:
    says: atoms per rank
    units: number
    nouns: [atoms per rank, atoms per core, atoms per process, atoms a rank, atoms each, atoms, particles]
    asks: How many atoms should each rank have? For LJ and EAM that is a multiple of 4,000.
  threads:
    says: threads of each rank
    units: number
    nouns: [thread, threads]
    default: null
  repeats:
    says: repeats
    units: number
    nouns: [repeats, repetitions, trials, runs, times]
    is_single: true
    default: 5
measures:
  loop_time: {says: the loop time, unit: time}
  speedup: {says: speed-up, unit: number}
  efficiency: {says: parallel efficiency, unit: fraction}
  comm: {says: communication's share of the time, unit: fraction}
blocks:
  strong:
    says: LAMMPS with one problem size on some numbers of ranks (timing, strong scaling)
    parameters: [benchmark, ranks, atoms, threads, repeats]
    measures: &measures [loop_time, speedup, efficiency, comm]
    study:
      topology: {builder: single_node}
      workload: {kind: lammps, benchmark: $benchmark, ranks: $ranks, atoms: $atoms, threads: $threads}
      repeats: $repeats
  weak:
    says: LAMMPS with a problem that grows with the ranks (weak scaling, atoms per rank)
    parameters: [benchmark, ranks, atoms_per_rank, threads, repeats]
    measures: *measures
    study:
      topology: {builder: single_node}
      workload: {kind: lammps, benchmark: $benchmark, ranks: $ranks, atoms_per_rank: $atoms_per_rank, threads: $threads}
      repeats: $repeats
rules:
  - patterns: \b(my|our|own|custom|patched) ((?!benchmark)[\w.-]+ )?(script|input|deck|potential|build|binary)s?\b
    does: by hand
    says: "Your own input goes under 'files', and your own build is named with --program: docs/guides/lammps.md."
environment: A pinned LAMMPS with MPICH, by default on this machine. Cells that need more cores than it has are cut.
steps:
  - Run each cell alone, with each rank on a core of its own.
  - Check each run's ranks, atoms and final energy.
critique:
  - Strong scaling keeps the problem's size, and weak scaling grows it.
  - Speed-up is taken against the fewest ranks that were run, which may be more than one.
  - Comm leaves out the messages inside Kspace.
