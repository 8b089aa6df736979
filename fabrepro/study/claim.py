"""Read the claims of a study, and describe them in words."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, field_validator, model_validator

from fabrepro.study import fields
from fabrepro.study.fields import Label, Model, Name, OneOrMore, Prose, ValueConflict, Written
from fabrepro.study.units import ZERO, Quantity, Value, parse_quantity, parse_value, show
from fabrepro.study.where import TYPOGRAPHY, Condition, parse_condition

# Raise this with any change that can give the same raw data another number or verdict,
# and name the metrics that it changes in sharing/older_rules.py.
RULES_VERSION = 2

_MEASURES = ("value", "ratio", "difference", "trend", "function")
# From this number upwards, a float cannot tell neighbouring whole numbers apart.
_MAX_EXACT = 2**53
_EXAMPLES = '">= 5", "< 90Mbit" or "0.9 to 1.02"'


_EXPECTATION = fields.Pattern(
    r"""[\s"']*[<>≤≥][\s\S]+|[\s\S]+\s([tT][oO]|[aA][nN][dD])\s[\s\S]+|[\s"'=]*[-+−]?[\d.][\s\S]*""",
    f"Write {_EXAMPLES}.",
    "bound, range or value",
)


@dataclass(frozen=True)
class Bound:
    """One side of an expectation, such as ">= 5"."""

    operator: str  # <, <=, > or >=
    threshold: Quantity

    def met_by(self, value: float) -> bool:
        """Return whether a value is on the right side of the threshold."""
        if value == self.threshold.value:
            return self.operator.endswith("=")
        return (value > self.threshold.value) == self.is_lower

    @property
    def is_lower(self) -> bool:
        """Return whether values must lie above the threshold."""
        return self.operator.startswith(">")


def _text(value: object, example: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"this must be one piece of text. An example is {example}.")
    return value.strip()


def _threshold(text: str) -> Quantity:
    # Papers write a ratio as "5x".
    return parse_quantity(re.sub(r"(?<=\d) ?[xX×]$", "", text.strip()))


def _bounds(value: object) -> tuple[Bound, ...]:
    """Parse `expect`, which is one bound, a range, or a value with an optional tolerance."""
    text = " ".join(_text(value, _EXAMPLES).translate(TYPOGRAPHY).strip("\"'").split())
    if not text:
        # YAML reads an unquoted >5 as the start of a block of text.
        raise ValueError('this is empty. Put text that starts with ">" in quotes, as in expect: ">= 5".')
    if bound := re.fullmatch(r"([<>]=?)([^<>]+)", text):
        return (Bound(bound[1], _threshold(bound[2])),)
    if ends := re.fullmatch(r"(?i)(?:between )?([^<>]{1,50}?) (?:to|and) ([^<>]{1,50})", text):
        low, high = _threshold(ends[1]), _threshold(ends[2])
        if low.value >= high.value:
            raise ValueError(f"'{text}' is an empty range. Give the lower end first, with a unit on both.")
        return Bound(">=", low), Bound("<=", high)
    if exact := re.fullmatch(r"(?:==? ?)?([-+]?[\d.][^<>±]{0,50}?)(?: ?(?:±|\+/?-) ?([^<>]{1,50}))?", text):
        centre = _threshold(exact[1])
        if exact[2] and centre == ZERO:
            centre = Quantity(0.0, _threshold(exact[2]).kind)
        margin = _tolerance(centre, exact[2]) if exact[2] else 0.0
        low, high = (Quantity(centre.value + step, centre.kind) for step in (-margin, margin))
        return Bound(">=", low), Bound("<=", high)
    raise ValueError(f"'{text[:50]}' is not an expectation. Write {_EXAMPLES}.")


def _tolerance(centre: Quantity, text: str) -> float:
    """Return the tolerance in base units. A percentage is of the value, unless that is a percentage too."""
    given = _threshold(text)
    if given.value > 0 and given.kind == centre.kind:
        return given.value
    if given.value > 0 and given.kind == "fraction" and centre.value:
        return given.value * abs(centre.value)
    hint = "Give one above 0, in the same unit or in %."
    raise ValueError(f"'{text}' is no tolerance for {centre}. {hint}")


def is_exact(bounds: tuple[Bound, ...]) -> bool:
    """Return whether the expectation is one value, with no tolerance."""
    return len(bounds) == 2 and bounds[0].threshold == bounds[1].threshold


def _share(value: object) -> float | Literal["median"]:
    """Parse `in`, which gives a fraction of the cells or "median"."""
    text = _text(value, "all, median or 90%").lower()
    if text in ("all", "median"):
        return 1.0 if text == "all" else "median"
    share = parse_value(text) if text.endswith("%") else None
    if isinstance(share, Quantity) and share.kind == "fraction" and 0 < share.value <= 1:
        return share.value
    raise ValueError(f"'{text[:50]}' is not a share of the cells. Write all, median, or a share such as 90%.")


Where = Annotated[
    Condition,
    PlainValidator(lambda value: parse_condition(_text(value, "rtt >= 50ms and cc == cubic"))),
    PlainSerializer(lambda condition: condition.text),
    Written(Prose, called="condition"),
]
SweptValue = Annotated[
    Value,
    PlainValidator(lambda value: swept_value(_text(value, "of: {cc: bbr1}"))),
    PlainSerializer(str),
    Written(str, called="value"),
]


_Compared = Annotated[tuple[Name, ...], Field(max_length=2), OneOrMore]


def swept_value(text: str) -> Value:
    """Parse a swept value, which is a quantity or a word in lower case."""
    value = parse_value(text)
    return value.lower() if isinstance(value, str) else value


class Measure(Model):
    """The number that a test computes from the runs."""

    value: Name | None = None
    """Measures this metric in each cell, or this result of a pipeline."""
    ratio: _Compared = ()
    """Divides a metric in the `of` cell by that in the `to` cell, or one metric of a run by another."""
    difference: _Compared = ()
    """Measures a metric in the `of` cell minus that in the `to` cell, or one metric minus another."""
    trend: Name | None = None
    """Measures the rank correlation of this metric with `along`, from −1 to 1."""
    function: Label | None = None
    """Names a function in analysis.py. It gets one repeat's runs as a data frame, and returns base units."""
    of: dict[str, SweptValue] = Field(default_factory=dict)
    """Chooses the first cell of a ratio or a difference by its swept values, as in `{cc: bbr1}`."""
    to: dict[str, SweptValue] = Field(default_factory=dict)
    """Chooses the second cell, by other values of the same names."""
    along: Name | None = None
    """Names the swept quantity that a trend follows."""
    over: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Lists swept names. `function` gets the cells that differ only in these in one call."""

    @property
    def kind(self) -> str:
        """Return the key that says what is measured, such as "ratio"."""
        return next(kind for kind in _MEASURES if getattr(self, kind))

    @property
    def subjects(self) -> tuple[str, ...]:
        """Return the names of the one or two metrics, or the name of the function."""
        return self.ratio or self.difference or (getattr(self, self.kind),)

    @property
    def subject(self) -> str:
        """Return the name of the first metric, or of the function."""
        return self.subjects[0]

    @model_validator(mode="after")
    def _check_keys(self) -> Measure:
        if len([kind for kind in _MEASURES if getattr(self, kind)]) != 1:
            raise ValueError(f"this names no single measure. Give exactly one of: {', '.join(_MEASURES)}.")
        needed = {"ratio": {"of", "to"}, "difference": {"of", "to"}, "trend": {"along"}}.get(self.kind, set())
        if len(self.subjects) == 2:
            needed = set()
            if len(set(self.subjects)) == 1:
                hint = "Name two different metrics, or name one and add 'of' and 'to'."
                raise ValueConflict(self.kind, f"this compares a metric with itself. {hint}")
        allowed = {"over"} if self.kind == "function" else needed
        for key in ("of", "to", "along", "over"):
            if key in needed and not getattr(self, key):
                example = {"of": "{cc: bbr1}", "to": "{cc: cubic}", "along": "rtt"}[key]
                raise ValueError(f"a {self.kind} needs '{key}'. Add it, as in {key}: {example}")
            if key not in allowed and getattr(self, key):
                hint = "Remove it, or choose cells with 'where'."
                raise ValueConflict(key, f"a {self.kind} takes no '{key}'. {hint}")
        if self.of and (self.of.keys() != self.to.keys() or self.of == self.to):
            raise ValueError("'of' and 'to' do not pair up. Give both the same names, with different values.")
        return self


class Test(Model):
    """A measure, what it should be, and the cells in which that must hold."""

    where: Where | None = None
    """Chooses the cells that the test is about. The default is all cells."""
    measure: Measure
    """Says what to compute. It takes one of `value`, `ratio`, `difference`, `trend` and `function`."""
    deterministic: bool = False
    """Says that every run gives the same result, so one run decides. Repeats that differ are an error."""
    expect: Annotated[
        tuple[Bound, ...],
        PlainValidator(_bounds),
        PlainSerializer(lambda bounds: describe_expectation(bounds)),
        Written(_EXPECTATION),
    ]
    """Says what the measure should be: `">= 5"`, `0.9 to 1.1`, `40 ± 5%`, or one value if deterministic."""
    share: Annotated[
        float | Literal["median"],
        PlainValidator(_share),
        Field(alias="in"),
        Written(Literal["all", "median"], fields.Amount("fraction"), default="all"),
    ] = 1.0
    """Says where `expect` must hold: in all cells, in at least a share of them, or in the median cell."""

    @field_validator("expect")
    @classmethod
    def _exact_needs_deterministic(cls, bounds: tuple[Bound, ...], info: ValidationInfo) -> tuple[Bound, ...]:
        if is_exact(bounds) and not info.data.get("deterministic"):
            raise ValueError(
                'a result with noise never equals one value. Write a bound such as ">= 5" or a range,'
                " or add deterministic: true if every run gives the same result."
            )
        if is_exact(bounds) and abs(bounds[0].threshold.value) >= _MAX_EXACT:
            raise ValueError(
                "this number has too many digits to be compared exactly. Let the program print"
                " a value of at most 15 digits, or give a range."
            )
        return bounds


class Claim(Model):
    """A statement of the paper, with the tests that decide it."""

    id: Label
    """Names the claim. No two claims may have the same name."""
    says: Prose
    """States the claim in words. The text is shown, and never interpreted."""
    cites: Prose = ""
    """Says where the paper makes the claim."""
    basis: Annotated[Literal["quoted", "derived", "assumed"], fields.LowerCase] = "assumed"
    """Says whether the threshold is stated in the paper, worked out from it, or your own reading."""
    because: Prose = ""
    """Explains why the threshold was chosen."""
    second_hand: Prose = ""
    """Names the source of the claim's wording, if that is not the paper's own text."""
    untestable: Prose = ""
    """Says what it would take to test a claim that this study cannot test. The claim then has no test."""
    tests: Annotated[tuple[Test, ...], Field(min_length=1, max_length=20), fields.Mark.INLINE] = ()
    """Lists tests that must all be supported. The keys of a single test may stand in the claim itself."""

    @model_validator(mode="wrap")
    @classmethod
    def _one_test_inline(cls, data: Any, handler: Any) -> Any:
        """Move the keys of a test that stand in the claim itself into `tests`."""
        if not isinstance(data, dict):
            return handler(data)
        claim_keys = [name for name in cls.model_fields if name != "tests"]
        test_keys = [field.alias or name for name, field in Test.model_fields.items()]
        fields.refuse_unknown(data, [*claim_keys, *test_keys, "tests"])
        if data.get("untestable"):
            if extra := next((key for key in data if key not in claim_keys), None):
                raise ValueConflict(extra, f"an untestable claim has no '{extra}'. Remove one or the other.")
            return handler(data)
        if data.get("tests") is not None:
            if extra := next((key for key in data if key in test_keys), None):
                cause = f"a claim with 'tests' has no '{extra}' of its own"
                raise ValueConflict(extra, f"{cause}. Move it into each test.")
            return handler(data)
        test = {key: value for key, value in data.items() if key in test_keys}
        return handler({key: value for key, value in data.items() if key in claim_keys} | {"tests": [test]})


def describe_expectation(bounds: tuple[Bound, ...]) -> str:
    """Describe an expectation, as in "≥ 5" or "0.9 to 1.1"."""
    if is_exact(bounds):
        return f"exactly {show(bounds[0].threshold.value, bounds[0].threshold.kind, 15)}"
    if len(bounds) == 2:
        return f"{bounds[0].threshold} to {bounds[1].threshold}"
    return f"{bounds[0].operator.replace('>=', '≥').replace('<=', '≤')} {bounds[0].threshold}"


def describe_measure(measure: Measure) -> str:
    """Describe what is measured, as in "goodput of bbr1 ÷ cubic"."""
    of, to = (
        " ".join(value if isinstance(value, str) else f"{name} {value}" for name, value in side.items())
        for side in (measure.of, measure.to)
    )
    if len(measure.subjects) == 2:
        return (" ÷ " if measure.ratio else " − ").join(measure.subjects)
    return {
        "value": measure.subject,
        "ratio": f"{measure.subject} of {of} ÷ {to}",
        "difference": f"{measure.subject} of {of} − {to}",
        "trend": f"trend of {measure.subject} along {measure.along}",
        "function": measure.subject + (f" over {', '.join(measure.over)}" if measure.over else ""),
    }[measure.kind]


def describe_test(test: Test) -> str:
    """Describe the whole test in one line. Records keep it, to tell later whether a claim was edited."""
    if test.share == "median":
        cells = "the median cell"
    else:
        cells = "all cells" if test.share == 1 else f"{100 * test.share:g}% of cells"
    where = f" where {test.where.text}" if test.where else ""
    runs = ", the same in every run" if test.deterministic else ""
    return f"{describe_measure(test.measure)} is {describe_expectation(test.expect)} in {cells}{where}{runs}"
