"""Read study.yaml and check it."""
