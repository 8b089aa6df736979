"""The workload that runs TCP and UDP flows, and the parsers for the output of iperf3 and iperf 2."""
