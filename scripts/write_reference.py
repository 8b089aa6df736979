"""Write docs/reference/study-keys.md from the models of study.yaml: `make reference`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabrepro.schema.forms import Block, Form, Key, ListOf, MapOf, alternatives, family, in_words, keys_of
from fabrepro.study.fields import Later, Model
from fabrepro.study.model import Study
from fabrepro.study.pipeline import Pipeline

PAGE = Path(__file__).parent.parent / "docs/reference/study-keys.md"
_HEAD = """\
<!-- Written by `make reference`. Edit the fields' docstrings, and not this page. -->

# Study keys

Every key of `study.yaml`. [Studies](../guides/studies.md) explains the file,
its [units](../guides/studies.md#units) and
[conditions](../guides/studies.md#conditions).
Below, `name → X` is a mapping from names of your choice, and `[]` is
an item of a list. Under `topology` and `workload`, any single value may be a swept `$name`.

{contents}

## In an editor

`fabrepro new` writes `study.schema.json` beside a study, unless one is there. With it, an editor that uses
yaml-language-server completes, explains and checks the keys. For another study, or after an upgrade, run
`fabrepro schema > study.schema.json`, and start the study with this line:

    # yaml-language-server: $schema=study.schema.json

The schema wants keys in lower case, and words as they are spelt below. It leaves conditions, the ranges of
quantities, swept values and the rules between keys to `fabrepro plan`.
"""


@dataclass(frozen=True)
class Table:
    path: str
    keys: Sequence[Key]
    # Only these builders or kinds have the keys. If it is empty, all have them.
    only: Sequence[str] = ()
    model: type[Model] | None = None

    @property
    def heading(self) -> str:
        """Return the path of the block, with the builders or kinds that the table is limited to."""
        name = self.path or "The study"
        return f"{name}: {', '.join(self.only)}" if self.only else name

    @property
    def anchor(self) -> str:
        """Return the link to the table's heading."""
        return "#" + re.sub(r"[^\w -]", "", self.heading.lower()).replace(" ", "-")

    @property
    def is_main(self) -> bool:
        """Return whether the table gets a section of its own, which the contents list."""
        return not self.only and "." not in self.path.removesuffix(".NAME")


def tables() -> list[Table]:
    """Return one table for each block, in the order in which the blocks first occur."""
    by_identity: dict[object, Table] = {}

    def add(identity: object, table: Table) -> None:
        if identity not in by_identity:
            by_identity[identity] = table
            for key in table.keys:
                visit(key.form, f"{table.path}.{key.name}".lstrip("."))

    def visit(form: Form, path: str) -> None:
        for option in alternatives(form):
            match option:
                case Later("pipeline"):
                    visit(Block(Pipeline), "pipeline")
                case Later(block):
                    for table in _of_family(block):
                        add(table.heading, table)
                case Block(model):
                    add(model, Table(path, keys_of(model), model=model))
                case ListOf(item):
                    visit(item, f"{path}[]")
                case MapOf(_, value):
                    visit(value, f"{path}.NAME")

    visit(Block(Study), "")
    return list(by_identity.values())


def _of_family(block: str) -> Iterator[Table]:
    """Yield the tables of all builders or kinds. Keys that several of them inherit are listed once."""
    models = family(block).models
    owned: dict[type, dict[str, Key]] = {}
    for key in (key for model in models.values() for key in keys_of(model)):
        owned.setdefault(key.owner, {})[key.name] = key
    users = {owner: [name for name, model in models.items() if issubclass(model, owner)] for owner in owned}
    shared = [key for owner in owned if users[owner] == list(models) for key in owned[owner].values()]
    yield Table(block, [family(block).chooser, *shared])
    for owner in (owner for owner in owned if users[owner] != list(models)):
        yield Table(block, list(owned[owner].values()), users[owner])


def page() -> str:
    """Return the whole page as Markdown."""
    all_tables = tables()

    def link(form: Block | Later) -> str:
        table = next(
            t
            for t in all_tables
            if (t.path == form.block if isinstance(form, Later) else t.model is form.model)
        )
        return f"[keys]({table.anchor})"

    main = (f"[{re.sub(r'[.[].*', '', t.heading)}]({t.anchor})" for t in all_tables if t.is_main)
    lines = [_HEAD.replace("{contents}", " ·\n".join(main))]
    for table in all_tables:
        lines += [f"{'##' if table.is_main else '###'} {table.heading}", ""]
        lines += ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
        for key in table.keys:
            if key.is_required:
                default = f"required, or `{key.in_place_of}`" if key.in_place_of else "required"
            else:
                default = f"`{key.default}`" if key.default else ""
            cells = (f"`{key.name}`", in_words(key.form, link), default, key.says)
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
