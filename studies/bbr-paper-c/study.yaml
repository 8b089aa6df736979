title: When to use and when not to use BBR
paper: >-
  Datta and Fund, "Replication: When to Use and When Not to Use BBR", IMC 2023,
  doi:10.1145/3618257.3624837, which repeats Figure 5 of Cao et al., IMC 2019, doi:10.1145/3355369.3355579

topology: {builder: line, rate: $rate, rtt: $rtt, buffer: $buffer, burst: 1600B, offload: on}
workload: {kind: iperf3, duration: 60s, window: 100MiB, flows: [{cc: $cc}]}
repeats: 5

experiments:
  grid:
    sweep:
      rate: &rates [10Mbit, 20Mbit, 50Mbit, 100Mbit, 250Mbit, 500Mbit, 750Mbit, 1000Mbit]
      rtt: &rtts [5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 150ms, 200ms]
      buffer: &buffers [100KiB, 10000KiB]
      cc: [cubic, bbr1]
  # CUBIC runs again here, so that BBRv2 is compared with CUBIC on its own kernel.
  grid_v2:
    needs: [bbr2]
    sweep: {rate: *rates, rtt: *rtts, buffer: *buffers, cc: [cubic, bbr2]}
  # Two more of Cao's experiments. The replication has no data for them, so no claim rests on them.
  lossy:
    topology: {builder: line, rate: 100Mbit, rtt: 25ms, buffer: 10MB, burst: 1600B, loss: $loss}
    sweep:
      cc: [cubic, bbr1, bbr2, bbr3]
      loss: [0%, 1%, 2%, 3%, 6%, 12%, 18%, 27%, 36%, 45%, 50%]
  sharing:
    topology: {builder: line, rate: 1Gbit, rtt: 20ms, buffer: $buffer, burst: 1600B}
    workload: {kind: iperf3, duration: 60s, flows: [{name: bbr, cc: $version}, {name: cubic, cc: cubic}]}
    sweep:
      version: [bbr1, bbr2, bbr3]
      buffer: [10KB, 100KB, 1000KB, 5000KB, 10000KB]
optional: [bbr2, bbr3]

profiles:
  quick:
    sweep: {rate: [10Mbit, 100Mbit], rtt: [10ms, 100ms], loss: [2%]}
    exclude: experiment == sharing and buffer != 1000KB
    repeats: 3

claims:
  - id: bbr-wins-in-shallow-buffers
    says: BBRv1 beats CUBIC where the buffer is shallow for the BDP.
    cites: Figure 5 of Cao et al., shallow buffer
    basis: derived
    because: BBR is ahead in 27 of these 28 cells in Cao's data, and in all 28 in the replication's.
    where: buffer == 100KiB and bdp > 10 * buffer
    measure: &v1-over-cubic {ratio: goodput, of: {cc: bbr1}, to: {cc: cubic}}
    expect: "> 1"
    in: 90%
  - id: no-gain-when-buffer-holds-bdp
    says: BBRv1 gains nothing where the buffer holds a BDP.
    cites: Figure 5 of Cao et al., shallow buffer
    basis: derived
    because: BBR is ahead in none of these 11 cells in any published data set; 2% is this project's margin.
    where: buffer == 100KiB and bdp <= buffer
    measure: *v1-over-cubic
    expect: "<= 1.02"
  - id: cubic-level-in-deep-buffers
    says: With a deep buffer, CUBIC is level with BBRv1 or just ahead.
    cites: Figure 5 of Cao et al., deep buffer
    basis: derived
    because: The published medians are 0.96 to 0.98; the margin around them is this project's.
    where: buffer == 10000KiB
    measure: *v1-over-cubic
    expect: 0.90 to 1.02
    in: median
  - id: bbr-retransmits-more
    says: BBRv1 pays for its gain with many more retransmissions than CUBIC.
    cites: the replication's data for Linux 4.15 and 5.15
    basis: derived
    because: The published medians are 514 and 267; 10 is this project's reading of "many more".
    where: buffer == 100KiB and bdp > 10 * buffer
    measure: {ratio: retransmits, of: {cc: bbr1}, to: {cc: cubic}}
    expect: ">= 10"
    in: median
  - id: v2-retransmits-less
    says: BBRv2 retransmits far less than BBRv1.
    cites: the replication's data for Linux 5.13.12
    basis: derived
    because: The published medians are 10.8 and 6.4; 3 is this project's reading of "far less".
    where: buffer == 100KiB and bdp > 10 * buffer
    measure: {ratio: retransmits, of: {experiment: grid, cc: bbr1}, to: {experiment: grid_v2, cc: bbr2}}
    expect: ">= 3"
    in: median
  - id: v2-keeps-the-pattern
    says: BBRv2 wins and loses against CUBIC where BBRv1 does.
    cites: the replication's data for Linux 5.13.12
    basis: derived
    because: These are the tests of the first three claims.
    tests:
      - where: buffer == 100KiB and bdp > 10 * buffer
        measure: &v2-over-cubic {ratio: goodput, of: {cc: bbr2}, to: {cc: cubic}}
        expect: "> 1"
        in: 90%
      - {where: buffer == 100KiB and bdp <= buffer, measure: *v2-over-cubic, expect: "<= 1.02"}
      - {where: buffer == 10000KiB, measure: *v2-over-cubic, expect: 0.90 to 1.02, in: median}

figures:
  - {name: loss, title: Goodput under random loss, where: experiment == lossy, x: loss, y: goodput, hue: cc}
  - name: sharing
    title: One BBR flow and one CUBIC flow on 1 Gbit/s and 20 ms
    where: experiment == sharing
    x: buffer
    y: [bbr_share, cubic_share]

published:
  - label: FABRIC, Linux 5.15
    credit: &credit Datta and Fund, 2023 (Apache-2.0)
    repository: sdatta97/imcbbrrepro
    commit: &commit f5a170f60af22e872f27b2c953fd93233c7c90cf
    path: data/re-when-to-use-bbr-515-Sep6-ffund_00417771375.15.0-75-generic_cubic_bbr.tgz
    sha256: 10a79169359a996663c6d1ba2a9ca5fa0d31a8a8c374d28be5b2cb0f3a533bbe
    reader: read_logs
    experiment: grid
    apart:
      backend: lab
      where: cc == cubic and buffer == 100KiB and rate >= 250Mbit
      says: >-
        A known miss of the lab: with the shallow buffer at 250 Mbit/s and above, CUBIC's goodput depends on how
        hosts batch their ACKs. The lab's ACK bursts were chosen on half of these cells, and what remains is not
        explained. In goodput, the authors' own two kernels differ there by 32% in the median.
  - label: FABRIC, Linux 5.13.12 with BBRv2
    credit: *credit
    repository: sdatta97/imcbbrrepro
    commit: *commit
    path: data/re-when-to-use-bbr-513-Sep6-ffund_00417771375.13.12_cubic_bbr2.tgz
    sha256: e98664b4afddc24b67e1d45bd2b2e8db85f29cb5c4345146993792fba8a3d3bf
    reader: read_logs
    experiment: grid_v2

deviations:
  - The kernel is the one named under Provenance. The paper ran Linux 4.15, 5.15 and, for BBRv2, 5.13.12.
  - The netem limit is sized from the BDP, where the paper has 10,000 packets.
  - Socket limits are just large enough for the paper's 100 MiB window, where the paper sets them to 2 GiB.
  - iperf3 writes 1 MiB blocks without copying them, where the paper keeps the default of 128 KiB.
  - The experiments lossy and sharing are Cao's. Only their rates, RTTs, loss rates and range of buffers are known.
  - The claims put into words what the paper's figures and data show. They are not quotations.
