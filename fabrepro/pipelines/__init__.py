"""Plan, run, judge and report pipelines, which are studies whose stages read one another's files."""
