"""The `where` language. Python's parser gives the tree; only the few forms below have a meaning."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from fabrepro.errors import suggest
from fabrepro.study.units import EXAMPLE, NUMBER, Kind, Quantity, Value, parse_quantity, show

Names = Mapping[str, Value]

_MOST_CHARACTERS = 1000
_KEYWORD = r"(?i:and|or|not|in)\b"
_LITERAL = re.compile(
    rf"""("[^"]*"|'[^']*')|(?<![\w.])({NUMBER}(?:\s*(?!{_KEYWORD})(?:%|[^\W\d_]+(?:/s\b)?))?)"""
)
_COMPARISONS: dict[type, tuple[int, ...]] = {
    ast.Lt: (-1,),
    ast.LtE: (-1, 0),
    ast.Eq: (0,),
    ast.NotEq: (-1, 1),
    ast.GtE: (0, 1),
    ast.Gt: (1,),
}
_ALLOWED = (
    *_COMPARISONS,
    *(ast.In, ast.NotIn, ast.Compare, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Name, ast.Load, ast.List, ast.Tuple),
)
_GRAMMAR = "Write comparisons joined by 'and' or 'or', such as: rtt >= 50ms and cc in [cubic, bbr1]."
_PLAIN: tuple[Kind, ...] = ("number", "fraction")


class _Absent(Exception):
    """The cell's experiment does not have this name."""


@dataclass(frozen=True)
class Condition:
    text: str
    tree: ast.expr
    literals: Names

    def check_names(self, names: Collection[str], words: Collection[str]) -> None:
        """A misspelt word would otherwise just match nothing."""
        for node in ast.walk(self.tree):
            if not isinstance(node, ast.Name) or node.id in names:
                continue
            word = self.literals.get(node.id, node.id)
            if isinstance(word, str) and word not in words:
                raise ValueError(f"unknown name '{word}' in '{self.text}'. {suggest(word, {*names, *words})}")

    def holds(self, names: Names, known: Collection[str] = ()) -> bool:
        """`known` are the names that some cell has. A comparison with one that this cell lacks is false."""
        return _Evaluation(self, names, known).truth(self.tree)


def parse_condition(text: str) -> Condition:
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(
            f"the expression is over {_MOST_CHARACTERS} characters. Shorten it, with 'in' perhaps."
        )
    literals: dict[str, Value] = {}

    def stand_in(match: re.Match[str]) -> str:
        name = f"_{len(literals)}"
        literals[name] = match[1][1:-1].lower() if match[1] else parse_quantity(match[2])
        return f" {name} "

    text = " ".join(text.split())
    source = re.sub(r"\$(?=[a-z])", "", _LITERAL.sub(stand_in, text).lower()).strip()
    try:
        tree = ast.parse(source, mode="eval").body if "#" not in source else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    nodes = list(ast.walk(tree)) if tree else []
    if not tree or not all(isinstance(node, _ALLOWED) for node in nodes) or _depth(tree) > 100:
        hint = "Compare with '==', not '='." if re.search("[^<>=!]=[^=]", text) else _GRAMMAR
        raise ValueError(f"'{text[:100]}' is not a condition. {hint}")
    return Condition(text, tree, literals)


def _depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


@dataclass(frozen=True)
class _Evaluation:
    condition: Condition
    names: Names
    known: Collection[str]

    def truth(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BoolOp):
            # No short cut, so that a mistake on the right is always seen.
            parts = [self.truth(part) for part in node.values]
            return all(parts) if isinstance(node.op, ast.And) else any(parts)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self.truth(node.operand)
        if not isinstance(node, ast.Compare):
            raise self.mistake(f"compares nothing. {_GRAMMAR}")
        try:
            return all(list(self.chain(node)))
        except _Absent:
            return False

    def chain(self, node: ast.Compare) -> Iterator[bool]:
        for left, operator, right in zip(
            [node.left, *node.comparators], node.ops, node.comparators, strict=False
        ):
            if isinstance(operator, ast.In | ast.NotIn):
                options = right.elts if isinstance(right, ast.List | ast.Tuple) else [right]
                found = 0 in [self.order(left, option, False) for option in options]
                yield found == isinstance(operator, ast.In)
            else:
                ordered = not isinstance(operator, ast.Eq | ast.NotEq)
                yield self.order(left, right, ordered) in _COMPARISONS[type(operator)]

    def order(self, left: ast.expr, right: ast.expr, ordered: bool) -> int:
        a, b = self.value(left), self.value(right)
        if isinstance(a, str) or isinstance(b, str):
            if ordered or isinstance(a, Quantity) or isinstance(b, Quantity):
                raise self.mistake("compares a word as if it were a number. Use == or 'in' between words.")
            return int(a != b)
        self.common_kind((left, a), (right, b))
        return 0 if math.isclose(a.value, b.value, rel_tol=1e-9) else -1 if a.value < b.value else 1

    def value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            if node.id in self.known and node.id not in self.names:
                raise _Absent
            found = self.names.get(node.id, self.condition.literals.get(node.id, node.id))
            if isinstance(found, Quantity) and found.kind == "bdp":
                return Quantity(found.value * self.amount(ast.Name("bdp")).value, "size")
            return found
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            positive = self.amount(node.operand)
            return Quantity(-positive.value, positive.kind)
        if isinstance(node, ast.BinOp):
            return self.arithmetic(node, self.amount(node.left), self.amount(node.right))
        raise self.mistake(f"has a list or a condition where a value belongs. {_GRAMMAR}")

    def amount(self, node: ast.expr) -> Quantity:
        found = self.value(node)
        if isinstance(found, str):
            raise self.mistake(f"does arithmetic with the word '{found}'. Quote a word that holds '-'.")
        return found

    def arithmetic(self, node: ast.BinOp, a: Quantity, b: Quantity) -> Quantity:
        if isinstance(node.op, ast.Add | ast.Sub):
            sign = 1 if isinstance(node.op, ast.Add) else -1
            return Quantity(a.value + sign * b.value, self.common_kind((node.left, a), (node.right, b)))
        if isinstance(node.op, ast.Mult) and (a.kind in _PLAIN or b.kind in _PLAIN):
            return Quantity(
                a.value * b.value, b.kind if a.kind == "number" or b.kind not in _PLAIN else a.kind
            )
        if isinstance(node.op, ast.Div) and (b.kind in _PLAIN or a.kind == b.kind):
            if not b.value:
                raise self.mistake("divides by zero. Multiply the other side instead.")
            return Quantity(a.value / b.value, "number" if a.kind == b.kind else a.kind)
        raise self.mistake(f"combines a {a.kind} with a {b.kind}. For rate times RTT, write bdp.")

    def common_kind(self, *sides: tuple[ast.expr, Quantity]) -> Kind:
        for (node, this), (_, other) in (sides, sides[::-1]):
            if this.kind == other.kind or this == Quantity(0, "number"):
                return other.kind
            if this.kind == "number" and isinstance(node, ast.Name) and node.id in self.condition.literals:
                bare = show(this.value, "number")
                raise self.mistake(f"has {bare} without a unit. Give {EXAMPLE[other.kind]}.")
        first, second = (quantity.kind for _, quantity in sides)
        if first in _PLAIN and second in _PLAIN:
            return "fraction"
        raise self.mistake(f"mixes a {first} with a {second}. Give both sides the same kind of unit.")

    def mistake(self, cause: str) -> ValueError:
        return ValueError(f"'{self.condition.text[:100]}' {cause}")
