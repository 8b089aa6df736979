"""Turn the evidence of a study's cells into a verdict on each of its claims."""
