"""TCP flows made by iperf3."""
