"""The report: HTML, Markdown and figures."""
