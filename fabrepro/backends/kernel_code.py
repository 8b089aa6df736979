"""What the lab and real hosts share about a study's own kernel code: the pins, and a module's build."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from fabrepro.core import environment
from fabrepro.core.errors import BadInput
from fabrepro.testbed.topology import Setup

# The sources get a folder of their own, so that one of them can have the module's name.
_SOURCES = "sources"
_MAX_ERROR_LINES = 12
_ERROR = re.compile(r"\berror: ", re.IGNORECASE)


def pins() -> dict[str, tuple[str, str]]:
    """Return the address and the commit of each pinned kernel, from the kernel playbook's own list."""
    file = Path(
        os.environ.get("FABREPRO_KERNEL_PINS") or environment.bundled("playbooks") / "kernel/pins.yml"
    )
    hint = "Write it as playbooks/kernel/pins.yml is written, with all 40 digits of each commit."
    try:
        listed = yaml.load(file.read_bytes(), yaml.BaseLoader)["kernel_pins"]
        found = {name: (pin["git"], pin["commit"].lower()) for name, pin in listed.items()}
    except OSError as error:
        raise BadInput(
            f"this cannot be read: {error.strerror}", "Check FABREPRO_KERNEL_PINS.", str(file)
        ) from None
    except yaml.MarkedYAMLError as error:
        place = f"{file}:{error.problem_mark.line + 1}" if error.problem_mark else str(file)
        raise BadInput(f"this is not YAML: {error.problem}", hint, place) from None
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        cause = "this needs the key 'kernel_pins', and under it a 'git' and a 'commit' for each kernel"
        raise BadInput(cause, hint, str(file)) from None
    for name, (_, commit) in found.items():
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise BadInput(f"the commit of {name} is not a whole hash", hint, str(file))
    return found


def commit_named(kernel: str) -> tuple[str, str]:
    """Return the address and the commit that a study's `kernel` names, as a pin or as URL@COMMIT."""
    if "://" in kernel:
        url, _, commit = kernel.rpartition("@")
        return url, commit
    if not (pin := pins().get(kernel)):
        raise BadInput(f"no kernel is pinned for {kernel}", "Check FABREPRO_KERNEL_PINS.")
    return pin


def without_build_folder(output: str) -> str:
    """Return a compiler's or a kernel's output, with a module's files named as the study names them."""
    return re.sub(rf"(?<![\w/.])(?:/\S*?/|\./)?{_SOURCES}/", "", output)


@dataclass(frozen=True)
class ModuleSource:
    """This is a study's module as it was read, so that an edit in mid-sweep changes no run."""

    name: str
    # These are its C files and all of the study's headers, by their names in the study.
    contents: Mapping[str, bytes]
    paths: Mapping[str, Path]

    @classmethod
    def read(cls, setup: Setup, files: Mapping[str, Path]) -> ModuleSource:
        """Read the module of a set-up from the study's files."""
        names = [*setup.module_source, *sorted(name for name in files if name.endswith(".h"))]
        return cls(setup.module, {name: files[name].read_bytes() for name in names}, files)

    def write(self, folder: Path) -> None:
        """Write the files into a folder in which Linux's makefiles can build the module."""
        for name, content in self.contents.items():
            (folder / _SOURCES / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / _SOURCES / name).write_bytes(content)
        objects = " ".join(f"{_SOURCES}/{name[:-2]}.o" for name in self.contents if name.endswith(".c"))
        (folder / "Kbuild").write_text(f"obj-m := {self.name}.o\n{self.name}-y := {objects}\n")

    def compile_error(self, output: str, kernel: str) -> BadInput:
        """Return the error for a failed build, placed at the first of the study's lines that it names."""
        output = without_build_folder(output)
        lines = [line for line in output.splitlines() if not re.match(r"  [A-Z]{2,} |make\S*: ", line)]
        first = next((number for number, line in enumerate(lines) if _ERROR.search(line)), 0)
        message = _ERROR.split(lines[first], 1)[-1] if lines else output.strip()[-300:]
        place = str(self.paths[next(iter(self.contents))])
        # If the error is inside one of the kernel's macros, another line has the study's file.
        for line in (*lines[first:], *reversed(lines[:first])):
            if (match := re.search(r"([\w./+-]+):(\d+)", line)) and match[1] in self.contents:
                place = f"{self.paths[match[1]]}:{match[2]}"
                break
        details = "\n  ".join(lines[first + 1 : first + _MAX_ERROR_LINES])
        if "No such file" in message:
            details += "\n  A module can include those of the study's 'files' whose names end in .h."
        return BadInput(f"{message.strip()} (while compiling {self.name} for {kernel})", details, place)
