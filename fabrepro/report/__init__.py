"""Build a record's report: its HTML and Markdown, its figures and its data files."""
