title: LAMMPS scaling
paper: >-
  Lawrence et al., "Performance of Molecular Dynamics Acceleration Strategies on Composable Cyberinfrastructure",
  PEARC24, doi:10.1145/3626203.3670631, with the CPU experiments of its rerun on FABRIC.

topology: {builder: mpi_cluster, workers: 4, cores: 16, memory: 64GB, head_cores: 32, head_memory: 128GB}
fabric: {image: rocky_8}
repeats: 5
optional:
  gpu: >-
    It takes a node with up to 10 NVIDIA GPUs, and a LAMMPS with the KOKKOS and GPU packages for CUDA,
    named with --program lmp=PATH.

experiments:
  strong:
    stand_in: &cpus CPU cores take the place of the paper's GPUs, on far smaller problems
    workload: {kind: lammps, benchmark: $benchmark, atoms: $size, ranks: $ranks}
    sweep:
      benchmark: {lj: {size: 256000}, eam: {size: 256000}, rhodo: {size: 32000}, spce: {size: 36000}}
      ranks: &ranks [1, 2, 4, 8, 16, 32, 48, 64, 96]
  weak:
    stand_in: *cpus
    workload: {kind: lammps, benchmark: $benchmark, atoms_per_rank: $size, ranks: $ranks}
    sweep:
      benchmark: {lj: {size: 32000}, eam: {size: 32000}, rhodo: {size: 32000}, spce: {size: 4500}}
      ranks: *ranks
  accelerated:
    workload:
      {kind: lammps, benchmark: $benchmark, atoms: $size, accelerator: $accelerator, gpus: $gpus, ranks_per_gpu: $per_gpu}
    sweep:
      benchmark: {lj: {size: 32000000}, eam: {size: 32000000}, rhodo: {size: 4000000}}
      build:
        kokkos: {accelerator: kokkos, per_gpu: 1}
        gpu: {accelerator: gpu, per_gpu: 8}
        gpu_one_core: {accelerator: gpu, per_gpu: 1}
      gpus: [1, 2, 3, 4, 8, 10]
    exclude: [build == gpu_one_core and gpus > 1]

profiles:
  quick:
    says: small LJ, EAM and SPC/E problems on up to 4 ranks, once each, and a busy machine only flags a run
    workload: {most_contention: 100%}
    sweep: {benchmark: {lj: {size: 4000}, eam: {size: 4000}, spce: {size: 4500}}, ranks: [1, 2, 4]}
    exclude: [experiment == accelerated, experiment == weak and benchmark == spce]
    repeats: 1
  lj-32k:
    says: LJ at its stock size on 4 to 240 ranks, as in HPC Carpentry's logs from JURECA
    sweep: {benchmark: {lj: {size: 32000}}, ranks: [4, 8, 16, 24, 32, 40, 48, 60, 72, 96, 144, 192, 240]}
    exclude: [experiment != strong]

claims:
  - id: data-movement-limits-scaling
    says: Data movement limits scaling. As ranks are added, communication's share rises and efficiency falls.
    cites: conclusion 1, as the FABRIC paper lists them
    because: The directions are the paper's. That a trend from 1 to 96 ranks shows them is this project's reading.
    tests:
      - {where: &papers experiment == strong and benchmark != spce, measure: {trend: comm, along: ranks}, expect: "> 0"}
      - {where: *papers, measure: {trend: efficiency, along: ranks}, expect: "< 0"}
  - id: kokkos-outscales-the-gpu-package
    says: The Kokkos package outscales the GPU package.
    cites: conclusion 2
    because: >-
      The direction is the paper's. Its figures, read approximately by a model, give speed-ups on 8 GPUs of 6.5 against
      1.5 for LJ, 6.1 against 1.5 for EAM, and 4.6 against 2.5 for Rhodopsin.
    where: experiment == accelerated and gpus == 8
    measure: {ratio: speedup, of: {build: kokkos}, to: {build: gpu}}
    expect: "> 1"
  - id: gpu-package-stalls
    says: The GPU package depends on CPU cores, and stalls past 3 GPUs in a node.
    cites: conclusion 3
    because: >-
      The paper's figures, read approximately by a model, give 10 GPUs 1.04 times the rate of 3 for LJ and EAM, where
      3.3 is ideal. Rhodopsin (1.56) does not stall, and is left out. Both thresholds are this project's.
    tests:
      - where: experiment == accelerated and build == gpu and benchmark != rhodo
        measure: {ratio: atom_steps_per_s, of: {gpus: 10}, to: {gpus: 3}}
        expect: "<= 1.25"
      - where: experiment == accelerated and gpus == 1
        measure: {ratio: atom_steps_per_s, of: {build: gpu}, to: {build: gpu_one_core}}
        expect: ">= 1.5"
  - id: communication-weighs-on-simple-potentials
    says: Communication weighs more on LJ and EAM than on Rhodopsin.
    cites: conclusion 4
    because: >-
      The direction is the paper's. Rhodopsin's Kspace mixes FFTs with messages, so Comm (tests 1 and 2) is the least
      that it can spend on communication, and Comm + Kspace (tests 3 and 4) the most. The claim holds for certain only
      if it holds by both.
    tests:
      - where: &parallel experiment == strong and ranks > 1
        measure: {ratio: comm, of: {benchmark: lj}, to: {benchmark: rhodo}}
        expect: "> 1"
      - {where: *parallel, measure: {ratio: comm, of: {benchmark: eam}, to: {benchmark: rhodo}}, expect: "> 1"}
      - {where: *parallel, measure: {ratio: comm_and_kspace, of: {benchmark: lj}, to: {benchmark: rhodo}}, expect: "> 1"}
      - {where: *parallel, measure: {ratio: comm_and_kspace, of: {benchmark: eam}, to: {benchmark: rhodo}}, expect: "> 1"}

deviations:
  - LAMMPS is 22 Jul 2025 with MPICH, unless --program names another. The rerun on FABRIC built 7 Feb 2024 with Open MPI.
  - The inputs are LAMMPS's stock benchmarks. That the paper used them unchanged is unconfirmed.
  - The rank counts between 1 and 96, the sizes for weak scaling and the ranks per GPU are assumed.
