"""Export a record as a package for other people, and verify a package or a record."""
