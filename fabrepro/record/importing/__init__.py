"""Read somebody's table of results as the runs of a record."""
