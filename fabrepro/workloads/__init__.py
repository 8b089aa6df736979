"""What runs do. A workload makes steps and judges their output, and knows no back end."""
