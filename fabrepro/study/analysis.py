"""A study's analysis.py: checked without running it, and run only when it is trusted."""

from __future__ import annotations

import ast
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fabrepro.core import environment
from fabrepro.core.errors import BadInput, suggest
from fabrepro.study.load import ANALYSIS, Source, functions_used

Functions = Mapping[str, Callable[..., Any]]


def check(source: Source) -> None:
    try:
        tree = ast.parse(source.analysis or "", ANALYSIS)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place = f"{Path(source.document.file_name).with_name(ANALYSIS)}:{getattr(error, 'lineno', None) or 1}"
        problem = error.args[0] if error.args else "it is too deeply nested"
        raise BadInput(f"this is not valid Python: {problem}", "Correct it.", place) from None
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    for name, path in functions_used(source.study).items():
        if name not in defined:
            hint = suggest(name, defined) if defined else f"Define it in {ANALYSIS}, beside the study."
            cause = f"there is no {ANALYSIS} for the" if source.analysis is None else f"{ANALYSIS} has no"
            raise source.document.error(source.document.node(*path), f"{cause} function '{name}'", hint)


def is_outside_code(source: Source) -> bool:
    """Only the very text that the package ships is trusted. A study's name proves nothing."""
    shipped = (
        path.read_text(encoding="utf-8") for path in environment.bundled("studies").glob(f"*/{ANALYSIS}")
    )
    return source.analysis is not None and source.analysis not in shipped


def run(source: Source) -> Functions:
    """Execute analysis.py. The caller has the user's consent, or has checked that none is needed."""
    if source.analysis is None:
        return {}
    module = module_of(source.analysis, ANALYSIS)
    return {name: getattr(module, name) for name in functions_used(source.study)}


def module_of(text: str, file_name: str) -> types.ModuleType:
    """From the text that was shown, not from the file, which may have changed since."""
    name = "fabrepro_" + re.sub(r"\W", "_", file_name.removesuffix(".py"))
    module = sys.modules[name] = types.ModuleType(name)
    with blamed(file_name):
        exec(compile(text, file_name, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def blamed(file_name: str = ANALYSIS) -> Iterator[None]:
    """Show a failure of the study's code at its own line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file_name
        ]
        lines += [error.lineno] if isinstance(error, SyntaxError) and error.filename == file_name else []
        place = f"{file_name}:{lines[-1]}" if lines else file_name
        hint = "Correct it and run `fabrepro reproduce` again; finished runs are kept."
        raise BadInput(f"{type(error).__name__}: {error}", hint, place) from None
