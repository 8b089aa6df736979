"""Run a paper's experiment again and report, claim by claim, whether its conclusions hold."""

__version__ = "0.1.0"
