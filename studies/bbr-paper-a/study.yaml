title: BBR dominance
paper: >-
  Srivastava, Fund and Panwar, "Some of the Internet may be Heading Towards BBR Dominance: An Experimental Study",
  CNERT 2023

experiments:
  ten:
    topology: {builder: line, nodes: 4, rate: 100Mbit, rtt: $rtt, buffer: 2bdp, burst: 1600B}
    workload:
      kind: iperf3
      duration: 200s
      interval: 2s
      total_flows: 10
      flows: [{name: bbr, cc: $version, count: $k}, {name: cubic, cc: cubic, count: rest}]
    sweep:
      version: [bbr1, bbr2, bbr3]
      rtt: [5ms, 40ms]
      k: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  fifty:
    topology: {builder: line, nodes: 4, rate: $rate, rtt: $rtt, buffer: $buffer, burst: 1600B, offload: on}
    workload:
      kind: iperf3
      duration: 120s
      interval: 5s
      # As the authors do. The smaller group then connects first, and in deep buffers that head start lasts.
      align: clients
      total_flows: 50
      flows: [{name: bbr, cc: bbr1, count: $k}, {name: cubic, cc: cubic, count: rest}]
    sweep:
      rate: [50Mbit, 100Mbit, 500Mbit]
      rtt: [5ms, 20ms, 40ms, 80ms]
      buffer: [0.5bdp, 5bdp, 10bdp, 20bdp, 30bdp, 40bdp, 50bdp]
      k: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
          26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50]
optional: [bbr2, bbr3]
repeats: 5

scope:
  where: >-
    experiment == ten or (rate <= 100Mbit and buffer == 0.5bdp and k >= 49)
    or (rate == 50Mbit and rtt == 40ms and buffer in [5bdp, 20bdp, 50bdp])
  says: >-
    All of the 10-flow experiment. Of the 84 settings with 50 flows, the 8 with 0.5 BDP at 50 and 100 Mbit/s, at the
    two mixes that show whether all-BBR is stable; and 3 with every mix, at 50 Mbit/s, 40 ms and 5, 20 and 50 BDP.

profiles:
  paper: {whole: true}
  quick:
    repeats: 3
    duration: 20s
    sweep: {rtt: [40ms]}
    exclude: [experiment == ten and k > 1 and k < 9, experiment == fifty and (rate > 50Mbit or buffer > 0.5bdp)]

claims:
  - id: lone-bbr-takes-more
    says: A lone BBRv1 flow among nine CUBIC flows takes far more than its share.
    basis: derived
    because: The paper's plots show 5.3 times a CUBIC flow's goodput at 40 ms and 5.9 at 5 ms; 3 is this project's "far".
    where: version == bbr1 and k == 1
    measure: &bbr-over-cubic {ratio: [bbr_per_flow, cubic_per_flow]}
    expect: ">= 3"
  - id: gain-shrinks
    says: Each BBRv1 flow gets less as more flows use it.
    basis: derived
    because: At 40 ms the paper's plot falls at every step, from 35.7 to 7.9 Mbit/s.
    where: version == bbr1 and k <= 9
    measure: {trend: bbr_per_flow, along: k}
    expect: "< 0"
  - id: stable-mix-at-40ms
    says: At 40 ms a CUBIC flow first overtakes a BBRv1 flow once BBR has the majority, so that mix is stable.
    basis: derived
    because: In the paper's plot that happens with 8 BBR flows; 6 to 9 are the mixes with a BBR majority.
    where: version == bbr1 and rtt == 40ms and k <= 9
    measure: {function: first_cubic_lead, over: k}
    expect: 6 to 9
  - id: bbr-always-wins-at-5ms
    says: At 5 ms a BBRv1 flow beats a CUBIC flow in every mix.
    basis: derived
    because: In the paper's plot BBR is ahead in all nine, with 10.5 against 1.4 Mbit/s in the last.
    where: version == bbr1 and rtt == 5ms and k <= 9
    measure: *bbr-over-cubic
    expect: "> 1"
  - id: queue-stays-full
    says: The queue stays full while any CUBIC flow remains.
    basis: derived
    because: The paper's plots show 81 to 90% of the buffer; the margin below that is this project's.
    where: version == bbr1 and k <= 9
    measure: {value: queue_fill}
    expect: ">= 70%"
  - id: shallow-buffers-go-all-bbr
    says: With 50 flows and a shallow buffer, no flow gains by leaving an all-BBR network.
    basis: derived
    because: That is the definition of an equilibrium. It holds in 12 of 12 settings of the authors' data.
    where: experiment == fifty and buffer == 0.5bdp and k >= 49
    measure: {function: gain_from_staying_with_bbr, over: k}
    expect: ">= 1"
    in: 90%
  - id: deep-buffers-keep-a-mix
    says: With 50 flows and a deep buffer, a mix of BBRv1 and CUBIC is an equilibrium.
    basis: derived
    because: It holds in 45 of 45 settings of the authors' data. The measure is 1 where it does, and otherwise 0.
    where: experiment == fifty and buffer >= 10bdp and rtt >= 20ms
    measure: {function: has_mixed_equilibrium, over: k}
    expect: "> 0.5"
    in: 90%
  - id: deeper-buffers-keep-more-cubic
    says: The deeper the buffer, the more CUBIC flows remain at equilibrium.
    basis: derived
    because: In the authors' data the median rises from 0 to 41 flows. The measure is a rank correlation.
    where: experiment == fifty
    measure: {function: rise_of_cubic_with_buffer, over: [k, buffer]}
    expect: "> 0"
    in: median

figures:
  - name: ten-flows
    title: Goodput per flow, with k of 10 flows on BBR and the rest on CUBIC
    where: experiment == ten
    x: k
    y: [bbr_per_flow, cubic_per_flow]
  - {name: queue-delay, where: experiment == ten, x: k, y: queue_delay, hue: version}
  - {name: lone-bbr, kind: series, where: k == 1 and rtt == 40ms and experiment == ten}
  - name: fifty-flows
    title: Goodput per flow, with k of 50 flows on BBR. An equilibrium lies where the lines cross
    where: experiment == fifty and buffer > 0.5bdp
    x: k
    y: [bbr_per_flow, cubic_per_flow]
  - name: equilibria
    title: CUBIC flows at the Nash equilibrium, of 50
    where: experiment == fifty and buffer > 0.5bdp
    function: cubic_flows_at_equilibrium
    over: k
    x: buffer
    hue: rtt

published:
  - label: FABRIC, Ubuntu 20.04, one trial
    credit: Srivastava, Fund and Panwar, 2023 (MIT)
    repository: ashutoshs25/bbr-dominance-experiments
    commit: 7a308fd1ec1a22729dd28bc2d90ff8763cd58439
    reader: read_results
    experiment: fifty
    path: Nash_equilibirium_experiments
    files:
      slice_1_results/bbr_results.csv: 8813cc90ca675eb0d2dceb472ad4a279a106df77f88f66daf34fad82b4d82955
      slice_1_results/cubic_results.csv: e65ae30dbe2864aa57460cfd734b13ad977ad2befbffa8d0180da31d7babc95c
      slice_2_results/bbr_results.csv: 22a4a6718f41e6a1d4fd7d2ad18be49c1030a9c499e5aa2df2346ebbc05d63f2
      slice_2_results/cubic_results.csv: 6758e04a07340f7f72d6deb9b51564e58bc91300a1ee42db41e24a0a5c322977
      slice_3_results/bbr_results.csv: ac7ed3a48b3c429c3fb5f116de91bab780f32e198ea540818bc49cead10f9c0f
      slice_3_results/cubic_results.csv: a3c8180241fadab6748e877e2ae53adc6c56b6d585d894f8be2c168d226ee3eb
      slice_4_results/bbr_results.csv: c61c2434cf2f81080f35a2d63fbacd01f5c1eb83ddd560eafd6304b38e976da0
      slice_4_results/cubic_results.csv: 027f2295bee289cdd0437e42e789467a9032b0c4544bce32085a15bb6cd6e95c
      slice_5_results/bbr_results.csv: ab17577ce82cdb9a7d961b9ef0a7680642131cef7210bef8a27a3ac0b13009a6
      slice_5_results/cubic_results.csv: c067634b9e0d44fb1c398f0491e22c1c96719029d81993f4213389596b31404b
      slice_6_results/bbr_results.csv: faaac591e31e1e7587f0071ff7b4dd818a7b7439da786f918181725fab0f2fe1
      slice_6_results/cubic_results.csv: 09aa8f942420701f44e183d18490f96adebd10436c59312c8039fe6214ceb655
      slice_7_results/bbr_results.csv: 168566f46f13acb679f6ab516082322c8b8fe2e13fd1fb7ecc4e71efb1ccbd39
      slice_7_results/cubic_results.csv: 4a4f8be0514eaa75a6245fbf9d0f23850b21567aa391cf5121c8ca754107f785
      slice_8_results/bbr_results.csv: 274d7512834cecc14341b9dcae0f58133bca71ce7c24d0150a6a5f44a63b96c8
      slice_8_results/cubic_results.csv: 40bdc13c33a654a2ec232af7eeb70626cc98e283eabdd1d0a842e8ee733fee8b
      slice_9_results/bbr_results.csv: 6cd09a1cb318fbecd2e62df5621f3fe81b218add9cd6523867c74475c9660a24
      slice_9_results/cubic_results.csv: b46310b19d3a85028fc4209de75c4b178c56b183a5417d37d85cea24821ddcde
      slice_10_results/bbr_results.csv: e5309f069a9de4fe66fc6f4b599b24e5cf06b29a42aa18402c173175b46b49f6
      slice_10_results/cubic_results.csv: 8f333517019ef2de1dcc967c4f30b48aed17d415aa85d3217c081d8e5f74c9fa
      slice_11_results/bbr_results.csv: 3a0cf39809bbe9d3d1d1a38638defefaf3e49b49bf38ba36f1098489ca13547e
      slice_11_results/cubic_results.csv: 63b859af09fb3845a2c2a3b1e6cb0604c66d2e0e8c2702aa9c5369d0c7b5af48
      slice_12_results/bbr_results.csv: 2a40a280b60f1b45953cbeb880671f101829dc5dde70c4aa2bfb224d262c4ed4
      slice_12_results/cubic_results.csv: cb68f2d36135fa9e1e1f68a33e4ce19371e67b26e122afaaf2ff25f1d55ff122

deviations:
  - The kernel is the one named under Provenance. The paper ran Ubuntu 20.04's.
  - Both groups are counted over the same seconds, from when the later one has connected. The paper's clients each
    count on their own.
  - With 10 flows, both groups begin at the same moment. In the paper the smaller one is ahead by up to 8 round trips.
  - With 50 flows the smaller group connects first, as in the paper. Claim 7 depends on that head start; see the README.
  - Socket buffers are sized from the BDP and the buffer. The paper keeps the defaults, which can cap a flow in the
    deepest buffers.
  - Each cell runs five times, where the paper has one trial.
  - The claims put into words what the paper's figures and data show. They are not quotations.
