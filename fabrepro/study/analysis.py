"""Check a study's analysis.py without running it, and run it once it is trusted."""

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
    """Check, without running it, that analysis.py is valid Python and has the functions that are used."""
    try:
        tree = ast.parse(source.analysis or "", ANALYSIS)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place = f"{Path(source.document.file_name).with_name(ANALYSIS)}:{getattr(error, 'lineno', None) or 1}"
        problem = error.args[0] if error.args else "it is too deeply nested"
        raise BadInput(f"this is not valid Python: {problem}", "Correct it.", place) from None
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    for name, path in functions_used(source.study).items():
        if name not in defined:
            cause = f"{ANALYSIS} has no function '{name}'"
            if source.analysis is None:
                cause = f"there is no {ANALYSIS} for the function '{name}'"
            hint = suggest(name, defined) if defined else f"Define it in {ANALYSIS}, beside the study."
            raise source.document.error(source.document.node(*path), cause, hint)


def is_outside_code(source: Source) -> bool:
    """Return whether no bundled study has this text as its analysis.py. A study's name proves nothing."""
    files = environment.bundled("studies").glob(f"*/{ANALYSIS}")
    bundled_texts = (file.read_text(encoding="utf-8") for file in files)
    return source.analysis is not None and source.analysis not in bundled_texts


def run(source: Source) -> Functions:
    """Execute analysis.py and return its functions. The caller must first get any consent that is needed."""
    if source.analysis is None:
        return {}
    module = module_of(source.analysis, ANALYSIS)
    return {name: getattr(module, name) for name in functions_used(source.study)}


def module_of(text: str, file_name: str) -> types.ModuleType:
    """Execute the text that the user was shown as a module. The file itself may have changed since."""
    name = "fabrepro_" + re.sub(r"\W", "_", file_name.removesuffix(".py"))
    module = sys.modules[name] = types.ModuleType(name)
    with errors_in_user_code(file_name):
        exec(compile(text, file_name, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def errors_in_user_code(file_name: str = ANALYSIS) -> Iterator[None]:
    """Report an exception in the study's own code as bad input, at the line of that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file_name]
        if isinstance(error, SyntaxError) and error.filename == file_name:
            lines.append(error.lineno)
        place = f"{file_name}:{lines[-1]}" if lines else file_name
        hint = "Correct it and run `fabrepro reproduce` again; finished runs are kept."
        raise BadInput(f"{type(error).__name__}: {error}", hint, place) from None
