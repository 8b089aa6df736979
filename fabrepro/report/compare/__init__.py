"""Several records side by side. Each is judged on its own, and none is written to."""
