"""study.yaml: reading it, checking it and expanding it into cells."""
