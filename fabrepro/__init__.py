"""Run a paper's experiment again and report, claim by claim, whether its conclusions hold."""

from importlib import import_module

__version__ = "0.2.0"
__all__ = ["Failure", "Record", "Study", "Verdicts", "load_study", "open_record", "reproduce"]


def __getattr__(name: str) -> object:
    """Import the API when it is first used, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'fabrepro' has no attribute '{name}'")
    return getattr(import_module("fabrepro.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
