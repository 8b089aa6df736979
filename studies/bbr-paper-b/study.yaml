title: BBR on a wide-area path (reconstructed)
paper: >-
  Probably Gomez, Kfoury, Crichigno and Srivastava, "Understanding the Performance of TCP BBRv2 Using FABRIC", 2023.
  Neither its text nor its data was at hand; the study's README says what it was rebuilt from.

experiments:
  throughput:
    topology: {builder: wan, rate: $rate, rtt: $rtt, buffer: 1bdp, loss: $loss}
    workload: {kind: iperf3, duration: 60s, flows: [{cc: $cc}]}
    sweep:
      rate: [10Gbit]
      cc: [cubic, reno, htcp, bbr1, bbr2, bbr3]
      loss: [0%, 0.0046%]
      rtt: [10ms, 20ms, 50ms, 100ms]
  unfairness:
    topology: {builder: wan, pairs: 2, rate: 1Gbit, rtt: 20ms, buffer: $buffer}
    workload: {kind: iperf3, duration: 120s, flows: [{name: near, cc: $cc}, {name: far, cc: $cc, rtt: 100ms}]}
    sweep:
      cc: [cubic, bbr1, bbr2, bbr3]
      buffer: [0.1bdp, 0.2bdp, 0.3bdp, 0.4bdp, 0.5bdp, 0.6bdp, 0.7bdp, 0.8bdp, 0.9bdp, 1bdp,
               2bdp, 3bdp, 4bdp, 5bdp, 6bdp, 7bdp, 8bdp, 9bdp, 10bdp,
               20bdp, 30bdp, 40bdp, 50bdp, 60bdp, 70bdp, 80bdp, 90bdp, 100bdp]
  occupancy:
    topology: {builder: wan, rate: 1Gbit, rtt: 20ms, buffer: $buffer}
    workload: {kind: iperf3, duration: 120s, flows: [{cc: $cc}]}
    sweep:
      cc: [cubic, bbr1, bbr2, bbr3]
      buffer: [0.5bdp, 1bdp, 2bdp, 5bdp, 10bdp]
optional: [bbr2, bbr3]
repeats: 5
fabric: {cores: 8, memory: 16GB}

profiles:
  paper:
  scaled:
    default_on: lab
    sweep: {rate: [1Gbit]}
    says: the throughput experiment runs at 1 Gbit/s, not 10, since the lab's time grows with packets
  quick:
    duration: 10s
    repeats: 3
    sweep: {rate: [100Mbit], rtt: [50ms], loss: [0.0046%], buffer: [10bdp]}

claims:
  - id: v1-keeps-its-rate-under-loss
    says: Under slight loss on a long path, BBRv1 delivers at least twice as much as CUBIC.
    because: A rerun on FABRIC gave BBRv1 several Gbit/s and CUBIC under about 1.3. The factor is this project's.
    where: &slight-loss loss > 0% and rtt >= 20ms
    measure: {ratio: goodput, of: {cc: bbr1}, to: {cc: cubic}}
    expect: ">= 2"
  - id: v2-keeps-its-rate-under-loss
    says: So does BBRv2.
    because: The direction is that of the same group's 2020 paper. The factor is this project's.
    where: *slight-loss
    measure: {ratio: goodput, of: {cc: bbr2}, to: {cc: cubic}}
    expect: ">= 2"
  - id: v1-favours-the-long-rtt
    says: In deep buffers BBRv1 gives a 100 ms flow more than a 20 ms flow.
    because: The 2020 paper finds BBRv1 unfair across RTTs. Which flow wins is this project's assumption.
    where: experiment == unfairness and cc == bbr1 and buffer >= 10bdp
    measure: {ratio: [far_goodput, near_goodput]}
    expect: "> 1"
    in: median
  - id: v2-is-fairer
    says: In deep buffers BBRv2 is fairer across RTTs than BBRv1.
    because: The direction is that of the 2020 paper.
    where: experiment == unfairness and buffer >= 10bdp
    measure: {difference: jain, of: {cc: bbr2}, to: {cc: bbr1}}
    expect: "> 0"
    in: median
  - id: bbr-keeps-queues-short
    says: In deep buffers BBR keeps at most half of CUBIC's queue.
    because: The 2020 paper finds BBRv2's queues short. The half, and that BBRv1 does the same, are assumed.
    tests:
      - where: &deep experiment == occupancy and buffer >= 5bdp
        measure: {ratio: queue_delay, of: {cc: bbr1}, to: {cc: cubic}}
        expect: "<= 0.5"
      - {where: *deep, measure: {ratio: queue_delay, of: {cc: bbr2}, to: {cc: cubic}}, expect: "<= 0.5"}

figures:
  - {name: throughput, where: experiment == throughput, x: rtt, y: goodput, hue: cc, facet: loss}
  - name: rtt-unfairness
    title: Goodput of the 20 ms (near) and the 100 ms (far) flow
    where: experiment == unfairness
    x: buffer
    y: [near_goodput, far_goodput]
  - {name: fairness, where: experiment == unfairness, x: buffer, y: jain, hue: cc}
  - {name: occupancy, where: experiment == occupancy, x: buffer, y: queue_fill, hue: cc}
  - {name: one-flow, kind: series, where: experiment == occupancy and buffer == 10bdp}
  - {name: two-rtts, kind: series, where: experiment == unfairness and buffer == 10bdp}

deviations:
  - The study is reconstructed. Its README lists each assumption, and no published figure stands beside its results.
  - A version of BBR runs only under its own name. The rerun that the study draws on ran BBRv3 under the name bbr2.
