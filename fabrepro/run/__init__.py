"""Run a study: plan it, acquire machines, execute the runs, record them, judge the claims and report."""
