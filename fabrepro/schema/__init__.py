"""Describe the keys of study.yaml, from their models, for editors and for the reference page."""
