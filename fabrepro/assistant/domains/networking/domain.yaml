says: TCP congestion control and queues on a network path
by_hand: >-
  By hand, a study can also have any mix of flows (docs/guides/flows.md), your own 'commands' (docs/guides/own-commands.md), a kernel, module
  or playbook under 'setup' (docs/guides/own-setup.md), and your own 'builder' (docs/guides/builders.md).
told_by: [queue, ecn, mtu, jitter, sack, timestamps, idle_restart, later_rate, later_rtt, later_loss, size, udp, direction]
topics: [bufferbloat, AQM, AQMs, active queue management, qdisc, qdiscs, parallel streams, parallel TCP streams, congestion window,
  cwnd, flow completion time, flow completion times]
idioms: [in red, red line, red lines, red curve, pie chart, pie charts, piece of cake, random packet drops, high-latency, long latency,
  low-latency link, low-latency path, low-latency network, base latency, path latency, link latency, ping-pong, stock kernel,
  default kernel, mainline kernel, stock Linux kernel, line topology, simple topology, default topology]
parameters:
  cc:
    says: TCP congestion control
    words: &algorithms [bbr1, bbr2, bbr3, bic, cdg, cubic, dctcp, highspeed, htcp, hybla, illinois, lp, nv, reno, scalable, vegas, veno,
      westwood, yeah]
    common: [lp, nv, scalable]
    asks: &which Which congestion controls should run, such as CUBIC, Reno or BBRv1?
  rival:
    says: congestion control of the other flows
    like: cc
    words: *algorithms
    asks: Which congestion control should the competing flows use?
  rate:
    says: link rate
    units: rate
    nouns: [link, bottleneck, bandwidth, capacity, path, downlink, downstream]
    default: 100Mbit
  rtt:
    says: round-trip time
    units: time
    most: 2s
    nouns: [rtt, rtts, round-trip, round trip, latency, delay, ping]
    default: 40ms
  buffer:
    says: buffer
    units: [bdp, size, packets]
    nouns: [buffer, buffers, queue, queues, fifo, pfifo, drop-tail, droptail, limit]
    default: 1bdp
  loss:
    says: random loss
    units: fraction
    nouns: [loss, losses, lost, drop, drops]
    default: 0%
  duration:
    says: length of a run
    units: time
    least: 3s
    default: 30s
  flows:
    says: number of flows
    units: number
    nouns: [flow, flows, stream, streams, connection, connections]
    default: 1
    baseline: 1
  rivals:
    says: number of the other flows
    like: flows
    units: number
    nouns: [flow, flows, stream, streams, connection, connections]
    default: 1
  repeats:
    says: repeats
    units: number
    nouns: [repeats, repetitions, trials, runs, times]
    is_single: true
    default: 5
  queue:
    says: queueing discipline
    words: [fifo, fq, codel, fq_codel, pie, red, cake]
    baseline: fifo
  ce_threshold:
    says: queueing delay above which packets are marked
    units: time
    nouns: [ce_threshold, ce threshold, marking threshold]
    needs_noun: true
  ecn:
    says: ECN
    words: &switch [off, on]
    is_switch: true
    nouns: [ecn, explicit congestion notification]
    baseline: *switch
  mtu:
    says: MTU in bytes
    units: [size, number]
    least: 576
    most: 65000
    nouns: [mtu, mtus, frames, packets]
    needs_noun: true
    as_number: true
    baseline: 1500
  jitter: {says: jitter, units: time, most: 1s, nouns: [jitter, delay variation], needs_noun: true, baseline: 0ms}
  reverse_rate:
    says: rate of the way back
    units: rate
    nouns: [reverse, return, way back, ack path]
    needs_noun: true
  uplink:
    says: rate of the uploads' way
    units: rate
    nouns: [reverse, return, way back, uplink, upstream, up]
    needs_noun: true
  sack:
    says: SACK
    words: *switch
    is_switch: true
    as_number: true
    nouns: [sack, tcp_sack, net.ipv4.tcp_sack, selective acknowledgements, selective acknowledgments, selective acks]
    baseline: *switch
  timestamps:
    says: TCP timestamps
    words: *switch
    is_switch: true
    as_number: true
    nouns: [tcp timestamps, tcp_timestamps, net.ipv4.tcp_timestamps]
    baseline: *switch
  idle_restart:
    says: slow start after idle
    words: *switch
    is_switch: true
    as_number: true
    nouns: [slow start after idle, slow start restart, tcp_slow_start_after_idle, net.ipv4.tcp_slow_start_after_idle]
    baseline: *switch
  later_rate: {says: link rate after the change, units: rate, later: rate, nouns: rate}
  later_rtt: {says: round-trip time after the change, units: time, most: 2s, later: rtt}
  later_loss: {says: random loss after the change, units: fraction, later: loss}
  change_at: {says: time of the change, units: time, least: 1s, is_moment: true}
  udp: {says: rate of each UDP flow, units: rate, nouns: [udp, cbr], needs_noun: true}
  udp_flows: {says: number of UDP flows, units: number, nouns: [udp, cbr], needs_noun: true}
  direction: {says: as many flows the other way, words: reverse, common: reverse}
  size:
    says: size of each short flow
    units: size
    nouns: [flow, flows, transfer, transfers, file, files, object, objects, download, downloads, responses]
    needs_noun: true
  every: {says: mean gap between arrivals, units: time, nouns: [every, apart, gap, inter-arrival], needs_noun: true}
  bulk: {says: number of bulk flows beside them, units: number, nouns: [bulk, background, long, elephant], needs_noun: true}
measures:
  goodput: {says: goodput, unit: rate}
  retransmits: {says: the number of retransmissions, unit: number}
  queue_delay: {says: queueing delay, unit: time, family: delay}
  latency_p50:
    says: the median latency
    unit: time
    family: delay
    study: &ping
      workload: {probes: {ping: 100ms}}
      figures: [{name: latency, title: Latency under load, kind: cdf, x: latency}]
  latency_p95: {says: the 95th percentile of latency, unit: time, family: delay, study: *ping}
  latency_p99: {says: the 99th percentile of latency, unit: time, family: delay, study: *ping}
  drops:
    says: the number of packet drops
    unit: number
    is_common: true
    family: signals
    study: &counted {topology: {offload: off}}
  marks: {says: the number of marked packets, unit: number, is_common: true, family: signals, study: *counted}
  cwnd:
    says: the mean congestion window
    unit: packets
    family: window
    study: &tcp
      workload: {probes: {tcp: 50ms}}
      figures: [{name: window, title: The congestion window, kind: series, y: [cwnd, ssthresh]}]
  ssthresh: {says: the mean slow-start threshold, unit: packets, family: window, study: *tcp}
  backoff: {says: the share of the window that is kept after a loss, unit: number, is_common: true, family: window, study: *tcp}
  udp_loss: {says: UDP's loss, unit: fraction, study: {workload: {kind: iperf3}}}
  fct_p50: {says: the median flow completion time, unit: time, family: fct}
  fct_p95: {says: the 95th percentile of flow completion time, unit: time, family: fct}
  fct_p99: {says: the 99th percentile of flow completion time, unit: time, family: fct}
blocks:
  separate:
    says: TCP congestion controls, each alone on the link in its own run, to measure or compare them
    parameters: [cc, rate, rtt, buffer, loss, duration, flows, repeats, queue, ce_threshold, ecn, mtu, jitter,
      reverse_rate, sack, timestamps, idle_restart, later_rate, later_rtt, later_loss, change_at]
    measures: [goodput, retransmits, queue_delay, latency_p50, latency_p95, latency_p99, drops, marks, cwnd, ssthresh, backoff]
    study:
      topology: &line
        builder: line
        rate: $rate
        rtt: $rtt
        buffer: $buffer
        loss: $loss
        queue: &queue {kind: $queue, ce_threshold: $ce_threshold}
        ecn: $ecn
        mtu: $mtu
        jitter: $jitter
        reverse_rate: $reverse_rate
        sysctls: &sysctls
          all: {net.ipv4.tcp_sack: $sack, net.ipv4.tcp_timestamps: $timestamps, net.ipv4.tcp_slow_start_after_idle: $idle_restart}
        events: &events [{at: $change_at, rate: $later_rate, rtt: $later_rtt, loss: $later_loss}]
      workload:
        kind: iperf3
        duration: $duration
        flows: [{cc: $cc, count: $flows}]
        phases: &phases {if: $change_at, before: [0s, $change_at], after: [$change_at, $duration]}
      repeats: $repeats
      figures: &over_time [{if: $change_at, name: over-time, title: Goodput as the path changes, kind: series, y: goodput}]
  together:
    says: two kinds of TCP flow that share one link at the same time, to see fairness or which takes more
    parameters: [cc, rival, flows, rivals, rate, rtt, buffer, loss, duration, repeats, queue, ce_threshold, ecn, mtu, jitter,
      reverse_rate, sack, timestamps, idle_restart, later_rate, later_rtt, later_loss, change_at]
    measures: [latency_p50, latency_p95, latency_p99, drops, marks, cwnd]
    study:
      topology: *line
      workload:
        kind: iperf3
        duration: $duration
        flows: [{name: first, cc: $cc, count: $flows}, {name: second, cc: $rival, count: $rivals}]
        phases: *phases
      repeats: $repeats
      figures: *over_time
    expectations:
      more:
        says: A $cc flow gets more than a $rival flow.
        test: {measure: {ratio: [first_per_flow, second_per_flow]}, expect: "> 1"}
      less:
        says: A $cc flow gets less than a $rival flow.
        test: {measure: {ratio: [first_per_flow, second_per_flow]}, expect: "< 1"}
      fair:
        says: The flows share the link fairly.
        because: Jain's index of 0.9 is the domain's line for fair.
        test: {measure: {value: jain}, expect: ">= 0.9"}
  beside:
    says: TCP beside UDP, or uploads and downloads at the same time
    only_for: [udp, direction]
    parameters: [cc, flows, udp, udp_flows, direction, rate, rtt, buffer, loss, duration, repeats, queue, ce_threshold, ecn, mtu, jitter,
      uplink, sack, timestamps, idle_restart, later_rate, later_rtt, later_loss, change_at]
    measures: [udp_loss, latency_p50, latency_p95, latency_p99, drops, marks, cwnd]
    study:
      topology: {builder: line, rate: $rate, rtt: $rtt, buffer: $buffer, loss: $loss, queue: *queue, ecn: $ecn, mtu: $mtu,
        jitter: $jitter, reverse_rate: $uplink, sysctls: *sysctls, events: *events}
      workload:
        kind: iperf3
        duration: $duration
        flows:
          - {name: tcp, cc: $cc, count: $flows}
          - {if: $udp, name: stream, udp: $udp, count: $udp_flows}
          - {if: $direction, name: back, cc: $cc, count: $flows, direction: $direction}
        phases: *phases
      repeats: $repeats
      figures: *over_time
  transfers:
    says: TCP flows of a fixed size, to see how long they take to complete
    only_for: size
    parameters: [cc, size, every, flows, bulk, rate, rtt, buffer, loss, duration, repeats, queue, ce_threshold, ecn, mtu, jitter,
      reverse_rate, sack, timestamps, idle_restart, later_rate, later_rtt, later_loss, change_at]
    measures: [fct_p50, fct_p95, fct_p99, latency_p50, latency_p95, latency_p99, drops, marks]
    study:
      topology: *line
      workload:
        kind: iperf3
        duration: $duration
        flows:
          - {cc: $cc, count: $flows, size: $size, every: $every}
          - {if: $bulk, name: bulk, cc: $cc, count: $bulk}
        phases: *phases
      repeats: $repeats
      figures:
        - {name: completion-times, title: Flow completion times, kind: cdf, x: fct}
        - {if: $change_at, name: over-time, title: Completion times as the path changes, kind: series, y: fct}
rules:
  # What the text speaks of, and gives no value.
  - {phrases: [congestion control, congestion controls, algorithm, algorithms, CCA, CCAs, variants], unless: cc, does: ask, says: *which}
  - phrases: [AQM, AQMs, active queue management, qdisc, qdiscs, queueing discipline, queuing discipline, queue disciplines]
    unless: queue
    does: ask
    says: Which queues should run? There are fifo, fq, codel, fq_codel, pie, red and cake.
  - {phrases: jitter, unless: jitter, does: ask, says: "How much jitter should the path have? Write, say, 5 ms of jitter."}
  - {phrases: [MTU, MTUs], unless: mtu, does: ask, says: "Which MTU? Write, say, an MTU of 9000."}
  - {phrases: [UDP, CBR], unless: udp, does: ask, says: "At what rate should UDP send? Write, say, 20 Mbit/s of UDP."}
  - phrases: [completion time, completion times, FCT, FCTs]
    unless: size
    does: ask
    says: How large are the flows? Write, say, 50 KB flows.
  - phrases: [flows per second, flows a second, flows/s, arrivals per second, transfers per second, arrival rate]
    unless: every
    does: ask
    says: &how_often How often do the flows arrive? Write, say, 50 KB flows every 200 ms.
  - phrases: [asymmetric, asymmetrical]
    unless: [reverse_rate, uplink]
    does: ask
    says: What is the rate of the way back? Write, say, a 10 Mbit/s return path.
  - phrases: [mid-run, midway, halfway, half way, partway, suddenly, sudden, link drops from, link drops to, link falls, link changes,
      rate drops from, rate drops to, rate changes, bandwidth drops, bandwidth changes, capacity drops, capacity changes, RTT jumps]
    patterns:
      - \b(changing|varying|variable|fluctuating)[ -](link|bottleneck|capacity)\b
      - \b(a|each|the) (rate|bandwidth|capacity|RTT|delay) (change|step)\b
      - \b(a|the) (step|change|drop|cut) (in|of) (the )?(link('s)?( rate)?|bandwidth|capacity)\b
    unless: change_at
    does: ask
    says: What changes, and when? Write, say, the link drops from 100 to 10 Mbit/s after 10 s.
  - when: size
    phrases: [against, beside, next to, background, cross traffic]
    unless: bulk
    does: ask
    says: Should a bulk flow run beside the short ones? Write 'with a bulk flow' or 'with no bulk flow'.
  - patterns: '\b(parallel|more|multiple|several|many) (\w+ )?streams\b'
    unless: flows
    does: ask
    says: How many streams? Write, say, 1, 4 and 16 streams.
  - {when: uplink, unless: direction, does: ask, says: "Which way does the data go? Call the rate of its way the link's."}
  - {when: later_rate, unless: rate, does: ask, says: "What is the link's rate before the change? Write, say, from 100 to 10 Mbit/s."}
  - {when: later_rtt, unless: rtt, does: ask, says: "What is the RTT before the change? Write, say, from 20 to 100 ms."}
  - {when: change_at, unless: [duration, change_at <= 20s], does: ask, says: "How long is a run? Write, say, in runs of 90 s."}
  # What a draft does not offer.
  - phrases: [script, scripts, command, commands, program, programs, executable, HTTP, HTTPS, web server, tcpdump, tshark, sockperf,
      nuttcp, irtt, iperf2, redis, memcached, ffmpeg, rsync, scp]
    patterns:
      - '(^|\s)(\.{0,2}|~)/[a-z][\w.-]*|\s--[a-z]|\s-[a-z]\b|`(?!net\.)[^` ]+ [^`]*`'
      - \b(my|our|own|custom|home-?made) ([\w.-]+ ){0,2}(benchmark|tool|app|application|client|binary|generator|harness|workload)s?\b
      - \b(benchmark|tool|app|application|client|harness|code) (that |which )?(I|we) (wrote|built|made)\b
    does: by hand
    says: "Programs go under the workload's 'commands': docs/guides/own-commands.md."
  - patterns:
      - \b(kernels|vmlinuz|bzImage|XanMod|Liquorix|net-next)\b|\b(Linux|kernel)[ -]v?\d+\.(\d+|x)\b(?! ?([kmg]b|%|m?s\b|bdp))
      - \b(an?|my|our|own|this|custom|patched|modified|another|different|newe?r?|olde?r?|latest) ((?!in |the )[\w.-]+ ){0,2}kernel\b
      - \bkernel (that |which )?(I|we)\b|\b(own|custom|patched|modified) Linux\b
    does: by hand
    says: "A kernel goes under 'setup', as 'kernel': docs/guides/own-setup.md."
  - phrases: [module, modules, ko, eBPF, out-of-tree]
    patterns:
      - \b(my|our|own|custom|patched|modified) ((new|own|TCP|experimental|patched|modified) ){0,2}(congestion.control|CCA|algorithm|variant|version|CUBIC|Reno|BBR)
    does: by hand
    says: "A module goes under 'setup', as 'module', and a flow's 'cc' takes any name that the kernel lists: docs/guides/own-setup.md."
  - phrases: [builder, builders, topologies, multi-hop, multi-bottleneck]
    patterns:
      - (?<!dumbbell )\btopology\b
      - \b(a|an) (star|ring|mesh|tree|chain)\b
      - \b([2-9]|\d\d+|two|three|four|five|six|several|multiple) (routers|bottlenecks|hops|switches)\b
    does: by hand
    says: "A draft has one sender, one router and one receiver. Another shape is a 'builder': docs/guides/topologies.md and docs/guides/builders.md."
  - when: udp
    unless: cc
    patterns: \b(alone|only|by itself|on its own)\b|\b(no|without) TCP\b
    does: by hand
    says: "A draft runs UDP beside TCP. UDP alone goes under 'flows', as {udp: 20Mbit}: docs/guides/flows.md."
  - when: queue
    phrases: [target, targets, interval, intervals, quantum, tupdate, alpha, beta, flow_limit, max, min_th, max_th, probability,
      threshold, thresholds]
    unless: ce_threshold
    does: by hand
    says: &tuning "A queue's parameters go under 'queue', as in {kind: codel, target: 10ms}: docs/guides/paths.md and docs/reference/study-keys.md."
  - {when: ce_threshold, phrases: [target, interval, quantum, flow_limit], does: by hand, says: *tuning}
  - phrases: [sysctl, sysctls]
    unless: [sack, timestamps, idle_restart]
    does: by hand
    says: "Any net.* setting goes under the topology's 'sysctls': docs/guides/paths.md."
  - {when: udp, also: direction, does: by hand, says: &mix "Such a mix of flows goes under 'flows', with an entry for each kind: docs/guides/flows.md."}
  - {when: several cc, also: [direction, bulk], does: by hand, says: *mix}
  - {when: several cc, also: [udp, size], phrases: [share, shares, sharing, compete, competing, coexist, together, at once,
      at the same time, simultaneously], does: by hand, says: *mix}
  # What some settings call for.
  - when: [cc = dctcp, rival = dctcp, ce_threshold]
    does: assume
    values: {ecn: on, queue: codel, ce_threshold: 1ms, buffer: 1000p}
    says: needed so that the queue marks early and does not drop, as DCTCP expects
  - when: [cc = dctcp, rival = dctcp]
    also: [ecn = off, queue = fifo]
    does: ask
    says: DCTCP works only with ECN on and a queue that marks. Should every run have them, or should DCTCP be left out?
  - when: ce_threshold
    also: [queue = red, queue = pie, queue = cake]
    does: by hand
    says: "A draft marks early, as DCTCP expects, only with codel, fq_codel or fq. Tune another under 'queue': docs/guides/paths.md."
  - {when: [ecn = on, marks], does: assume, values: {ecn: on, queue: fq_codel}, says: "needed for marks, which a FIFO does not make"}
  - when: [queue, ecn, mtu, jitter, sack, timestamps, idle_restart, change_at, size, direction, reverse_rate]
    does: assume
    values: {cc: cubic}
    says: &linux Linux's default, since the text names no congestion control
  - {when: flows, patterns: '\bparallel (TCP )?streams\b', does: assume, values: {cc: cubic}, says: *linux}
  - {when: size, also: together, does: assume, values: {bulk: 1}, says: what the short flows are taken to compete with}
  - {when: size <= 100KB, unless: flows, does: assume, values: {every: 200ms}, says: a gap that gives many short flows in a run}
  - {when: size, also: change_at, unless: every, does: ask, says: *how_often}
  # What the reviewer should know.
  - {when: size, unless: every, does: note, says: "The flows start once, at 0 s. Should more keep arriving? Add 'every' by hand."}
  - when: change_at
    does: no claim
    says: No claim is drafted across a change. Add one on a phase's metric, such as after_goodput or before_fct_p50?
  - when: [udp, direction]
    does: note
    says: No claim on goodput is drafted, since it counts all flows. Add one on tcp_goodput, stream_goodput or back_goodput?
  - when: idle_restart
    does: note
    says: No drafted connection is ever idle, so slow start after idle should change nothing. Add a command whose connection pauses?
environment: Linux TCP and iperf3, by default in the lab, which is an ideal machine with no NIC, CPU limit or cross traffic.
steps:
  - Build a line of sender, router and receiver, and shape it for each cell.
  - Run the flows, and read the set-up back to check each run.
critique:
  - BBR has three versions that behave differently.
  - A buffer in BDP grows with the rate and the RTT, and one in bytes does not.
  - Goodput is what reached the receiver. It is not the sending rate.
  - Flows that ran in separate runs say nothing about fairness.
  - A metric of the whole run mixes the times before and after a change of the path.
