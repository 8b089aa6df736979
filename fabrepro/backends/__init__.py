"""Where runs happen. A back end executes steps and knows no workload."""
