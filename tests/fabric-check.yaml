title: Does a FABRIC slice carry a shaped flow?
topology: {builder: line, rate: 100Mbit, rtt: 20ms, buffer: 2bdp}
workload: {kind: iperf3, duration: 10s, flows: [{cc: $cc}]}
sweep: {cc: [cubic, bbr1]}
repeats: 3
claims:
  - id: link-is-filled
    says: Both algorithms fill the shaped link.
    because: A full link carries 95.6 Mbit/s of payload; the rest allows for slow start.
    measure: {value: goodput}
    expect: 85Mbit to 100Mbit
