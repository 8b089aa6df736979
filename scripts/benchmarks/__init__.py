"""These are the parts of `make bench`."""
