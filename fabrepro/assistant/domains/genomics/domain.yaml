says: the Tn-seq and RNA-seq analyses of protein homeostasis in Caulobacter (Aldikacti et al.)
parameters:
  analysis:
    says: analysis
    words: [tnseq, combat, fitness, knockoffs, emd, gaphdp, rnaseq, deseq2, quadrants, network, all]
    picks_stages: true
    asks: Which analysis should run, such as the fitness classes, the knockoffs or differential expression? Or all of them?
  fdr:
    says: false discovery rate of the knockoffs
    units: [number, fraction]
    most: 0.5
    nouns: [fdr, false discovery rate, false-discovery rate]
    is_single: true
    as_number: true
    default: null
  draws:
    says: knockoff draws
    units: number
    nouns: [draws]
    is_single: true
    default: null
  steps:
    says: steps of the GaP-HDP sampler
    units: number
    nouns: [steps, iterations, sweeps]
    is_single: true
    default: null
  stress:
    says: stress for differential expression and the quadrants
    words: [heat, oxidative-peroxide, canavanine]
    is_single: true
    default: null
  seeds:
    says: seeds
    units: number
    nouns: [seed, seeds]
    is_single: true
    default: null
blocks:
  counts:
    says: analyses of the Caulobacter study on the authors' published count table
    based_on: genomics-proteostasis
    parameters: [analysis, fdr, draws, steps, seeds]
    study:
      repeats: $seeds
      pipeline:
        stages:
          knockoffs: &knockoffs {params: {fdr: $fdr, draws: $draws}}
          gaphdp: &gaphdp {params: {steps: $steps}}
  reads:
    says: analyses of the Caulobacter study from its raw sequencing reads in GEO and SRA
    based_on: genomics-proteostasis
    profile: full
    parameters: &all [analysis, fdr, draws, steps, stress, seeds]
    study: &study
      repeats: $seeds
      pipeline:
        stages:
          knockoffs: *knockoffs
          gaphdp: *gaphdp
          deseq2: {params: {stress: $stress}}
          quadrants: {params: {stress: $stress}}
  simulated:
    says: analyses of the Caulobacter study on small simulated data, as a test
    based_on: genomics-proteostasis
    profile: quick
    parameters: *all
    study: *study
rules:
  - patterns: \b(my|our|own|custom) ([\w.-]+ )?(script|command|program|tool|stage)s?\b
    does: by hand
    says: "A stage of your own goes under the pipeline's 'stages': docs/guides/pipelines.md."
environment: Snakemake, pinned Python environments and the distribution's sequencing tools, by default on this machine.
steps:
  - Take the inventory of the data.
  - Run the chosen stages, and those that they read.
critique:
  - The public count table has no ΔclpB, and no RNA-seq counts are public.
  - Seeds show a method's own noise, and not that of the samples.
  - Simulated data supports no claim.
