"""Everything about studies that are pipelines: stages that read one another's files."""
