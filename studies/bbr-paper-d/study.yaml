title: BBR's sharing with CUBIC and Reno, against two models
paper: >-
  Sarpkaya, Srivastava, Fund and Panwar, "BBR's Sharing Behavior with CUBIC and Reno", 2025, arXiv:2505.07741

experiments:
  # n BBR flows against one loss-based flow.
  single:
    topology: {builder: line, rate: $rate, rtt: $rtt, buffer: $buffer, burst: 1600B, offload: on}
    workload:
      kind: iperf3
      duration: 1000s
      warmup: 600s
      interval: 20s
      flows: [{name: bbr, cc: $version, count: $n}, {name: rival, cc: $rival}]
    sweep:
      version: [bbr1, bbr2, bbr3]
      link:
        - {rate: 10Mbit, rtt: 40ms, rival: cubic}
        - {rate: 50Mbit, rtt: 30ms, rival: cubic}
        - {rate: 10Mbit, rtt: 40ms, rival: reno}
      n: [1, 2, 4, 8, 16, 32]
      # The authors give tc x BDP in "kb", which it reads as KiB.
      x:
        1: {buffer: 1.024bdp}
        2: {buffer: 2.048bdp}
        4: {buffer: 4.096bdp}
        8: {buffer: 8.192bdp}
        16: {buffer: 16.384bdp}
        32: {buffer: 32.768bdp}
        64: {buffer: 65.536bdp}
  # Five flows against five. The paper's BDP is that of the shared 10 ms alone.
  multi:
    topology: {builder: dumbbell, pairs: 10, rate: 100Mbit, rtt: 10ms, buffer: $buffer, burst: 1600B, offload: off}
    workload:
      kind: iperf3
      duration: 300s
      warmup: 180s
      interval: 5s
      flows: [&a {name: first, cc: $first, rtt: 30ms to 40ms}, *a, *a, *a, *a,
              &b {name: second, cc: $second, rtt: 30ms to 40ms}, *b, *b, *b, *b]
    sweep:
      pair:
        bbr1-cubic: {first: bbr1, second: cubic}
        bbr1-reno: {first: bbr1, second: reno}
        bbr1-bbr1: {first: bbr1, second: bbr1}
        bbr2-cubic: {first: bbr2, second: cubic}
        bbr2-reno: {first: bbr2, second: reno}
        bbr2-bbr2: {first: bbr2, second: bbr2}
        bbr1-bbr2: {first: bbr1, second: bbr2}
        bbr3-cubic: {first: bbr3, second: cubic}
        bbr3-reno: {first: bbr3, second: reno}
        bbr3-bbr3: {first: bbr3, second: bbr3}
        bbr3-bbr1: {first: bbr3, second: bbr1}
      buffer: [1bdp, 2bdp, 3bdp, 4bdp, 5bdp, 6bdp, 7bdp, 8bdp, 16bdp, 32bdp, 64bdp]
optional: [bbr2, bbr3]
repeats: 5

scope:
  where: >-
    (rate == 10Mbit and rival == cubic) or (x in [1, 4, 16, 64] and n in [1, 4, 16])
    or (second == cubic and buffer in [1bdp, 2bdp, 3bdp, 16bdp, 32bdp, 64bdp])
    or (first == second and buffer in [1bdp, 2bdp, 64bdp])
  says: >-
    Against one flow, all 42 cells at 10 Mbit/s with CUBIC, and every second buffer and flow count (12 of 42) in the
    other two settings. Of five against five, the pairs and buffers that a claim names.

profiles:
  paper: {whole: true}
  quick:
    repeats: 3
    duration: 40s
    warmup: 20s
    sweep: {n: [1, 4], x: {4: {buffer: 4.096bdp}}}
    exclude: experiment == multi and buffer > 1bdp

claims:
  - id: ware-fits-v1
    says: Ware's model predicts the share that BBRv1 takes from one loss-based flow.
    basis: derived
    because: The authors' first trial is off by a median of 5.2, 3.9 and 4.4 points; 10 is this project's margin.
    tests:
      - where: version == bbr1 and rate == 10Mbit and rival == cubic
        measure: {function: ware_error}
        expect: "<= 10%"
        in: median
      - {where: version == bbr1 and rate == 50Mbit, measure: {function: ware_error}, expect: "<= 10%", in: median}
      - {where: version == bbr1 and rival == reno, measure: {function: ware_error}, expect: "<= 10%", in: median}
  - id: ware-misses-v2
    says: Ware's model does not predict BBRv2's share.
    basis: derived
    because: The authors' first trial is off by a median of 29.6 points; 15 is this project's margin.
    where: version == bbr2 and rate == 10Mbit and rival == cubic
    measure: {function: ware_error}
    expect: ">= 15%"
    in: median
  - id: ware-misses-v3
    says: Ware's model predicts BBRv3's share clearly worse than BBRv1's.
    basis: derived
    because: The authors' median errors are 10.3 and 5.2 points; 1.5 times is this project's margin.
    where: version != bbr2 and rate == 10Mbit and rival == cubic
    measure: {function: v3_error_over_v1_error, over: [version, x, n]}
    expect: ">= 1.5"
  - id: v3-takes-more-than-v2
    says: BBRv3 takes more from a CUBIC flow than BBRv2 does.
    basis: derived
    because: It does in 35 of the 42 cells of the authors' first trial; 75% is this project's margin.
    where: rate == 10Mbit and rival == cubic
    measure: {difference: bbr_link_share, of: {version: bbr3}, to: {version: bbr2}}
    expect: "> 0"
    in: 75%
  - id: v1-starves-cubic-when-shallow
    says: Five BBRv1 flows starve five CUBIC flows in shallow buffers only.
    basis: derived
    because: The authors' Jain indices are 0.42 to 0.45, and 0.96 to 0.99; the margins are this project's.
    tests:
      - {where: first == bbr1 and second == cubic and buffer <= 3bdp, measure: {value: jain}, expect: "<= 0.6"}
      - {where: first == bbr1 and second == cubic and buffer >= 16bdp, measure: {value: jain}, expect: ">= 0.9"}
  - id: v2-is-fairest-when-shallow
    says: Against CUBIC in shallow buffers, BBRv2 is fairest, then BBRv3, then BBRv1.
    basis: derived
    because: The authors' Jain indices are about 0.90, 0.71 and 0.44.
    tests:
      - where: &shallow second == cubic and buffer <= 3bdp
        measure: {difference: jain, of: {first: bbr2}, to: {first: bbr3}}
        expect: "> 0"
      - {where: *shallow, measure: {difference: jain, of: {first: bbr3}, to: {first: bbr1}}, expect: "> 0"}
  - id: fluid-model-misses-fairness
    says: The fluid model misses the fairness among ten BBRv1 flows, in shallow and in very deep buffers.
    basis: derived
    because: The authors' Jain indices are off by 0.44, 0.48 and 0.27; 0.15 is this project's margin.
    where: first == bbr1 and second == bbr1 and buffer in [1bdp, 2bdp, 64bdp]
    measure: {function: fluid_error}
    expect: ">= 0.15"

models:
  - name: Ware's model
    says: The steady-state model of Ware et al., doi:10.1145/3355369.3355604, computed here from its equations.
      n is the number of BBR flows, and x the buffer in BDP.
    function: ware_share
    predicts: bbr_link_share
    where: experiment == single
    x: x
    hue: n
    regimes:
      - version == bbr1 and x <= 4
      - version == bbr1 and 8 <= x <= 16
      - version == bbr1 and x >= 32
      - version == bbr1 and n == 1
      - version == bbr1 and 2 <= n <= 8
      - version == bbr1 and n >= 16
      - version == bbr2
      - version == bbr3
  - name: The fluid model
    says: >-
      Scherrer et al., doi:10.1145/3517745.3561420. It is a simulation and is not run here. Its values are quoted from
      the authors' artifact, for three buffers and four pairs.
    function: fluid_jain
    predicts: jain
    where: experiment == multi
    x: buffer
    hue: pair
    regimes: [buffer <= 2bdp, buffer == 64bdp, first == second, second == cubic]

figures:
  - {name: one-against-one, kind: series, where: n == 1 and x == 4 and rate == 10Mbit and rival == cubic}
  - {name: five-against-five, kind: series, where: second == cubic and buffer == 1bdp}

deviations:
  - The kernel is the one named under Provenance. The paper ran Linux 5.13.12 and, for BBRv3, 6.4.
  - In five against five, each sender has a receiver of its own and its whole RTT is on the way back. The paper has
    one receiver, and 20 to 30 ms of the RTT on the way there.
  - Socket buffers are sized from the BDP and the buffer, where the paper allows 64 MiB.
  - The claims put into words what the paper's abstract, figures and data show. They are not quotations.
