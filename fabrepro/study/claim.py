"""A claim as a study states it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, field_validator, model_validator

from fabrepro.study.fields import (
    Amount,
    Label,
    LowerCase,
    Mark,
    Model,
    Name,
    OneOrMore,
    Pattern,
    Prose,
    ValueConflict,
    Written,
    refuse_unknown,
)
from fabrepro.study.units import ZERO, Quantity, Value, parse_quantity, parse_value, show
from fabrepro.study.where import TYPOGRAPHY, Condition, parse_condition

# MERGED: What can be said of a claim, by the toolkit or by a reviewer.
Verdict = Literal["supported", "partially supported", "not supported", "undecided"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

# Raise this with any change that can give the same raw data another number or verdict,
# and name the metrics that it changes in sharing/older_rules.py.
RULES_VERSION = 2


MEASURES = ("value", "ratio", "difference", "trend", "function")
# From here on, a floating-point number no longer tells whole numbers apart.
_MAX_EXACT = 2**53
_EXPECTATIONS = '">= 5", "< 90Mbit" or "0.9 to 1.02"'


@dataclass(frozen=True)
class Bound:
    operator: str  # <, <=, > or >=
    threshold: Quantity

    def met_by(self, value: float) -> bool:
        if value == self.threshold.value:
            return self.operator.endswith("=")
        return (value > self.threshold.value) == self.is_lower

    @property
    def is_lower(self) -> bool:
        return self.operator.startswith(">")


def _text(value: object, example: str = "") -> str:
    if not isinstance(value, str):
        raise ValueError(f"this must be one piece of text. Write, say, {example}.")
    return value.strip()


def _threshold(text: str) -> Quantity:
    # "5x" is how papers write a ratio.
    return parse_quantity(re.sub(r"(?<=\d) ?[xX×]$", "", text.strip()))


def _bounds(value: object) -> tuple[Bound, ...]:
    text = " ".join(_text(value, _EXPECTATIONS).translate(TYPOGRAPHY).strip("\"'").split())
    if not text:
        # YAML reads an unquoted >5 as the start of a block of text.
        raise ValueError('this is empty. Put text that starts with ">" in quotes, as in expect: ">= 5".')
    if one := re.fullmatch(r"([<>]=?)([^<>]+)", text):
        return (Bound(one[1], _threshold(one[2])),)
    if two := re.fullmatch(r"(?i)(?:between )?([^<>]{1,50}?) (?:to|and) ([^<>]{1,50})", text):
        low, high = _threshold(two[1]), _threshold(two[2])
        if low.value >= high.value:
            raise ValueError(f"'{text}' is an empty range. Give the lower end first, with a unit on both.")
        return Bound(">=", low), Bound("<=", high)
    if exact := re.fullmatch(r"(?:==? ?)?([-+]?[\d.][^<>±]{0,50}?)(?: ?(?:±|\+/?-) ?([^<>]{1,50}))?", text):
        centre = _threshold(exact[1])
        if exact[2] and centre == ZERO:
            centre = Quantity(0.0, _threshold(exact[2]).kind)
        reach = _tolerance(centre, exact[2]) if exact[2] else 0.0
        low, high = (Quantity(centre.value + step, centre.kind) for step in (-reach, reach))
        return Bound(">=", low), Bound("<=", high)
    raise ValueError(f"'{text[:50]}' is not an expectation. Write {_EXPECTATIONS}.")


def _tolerance(centre: Quantity, text: str) -> float:
    """Return the tolerance in base units. A percentage is of the value, unless that is a percentage too."""
    given = _threshold(text)
    if given.value > 0 and given.kind == centre.kind:
        return given.value
    if given.value > 0 and given.kind == "fraction" and centre.value:
        return given.value * abs(centre.value)
    raise ValueError(f"'{text}' is no tolerance for {centre}. Give one above 0, in the same unit or in %.")


def is_exact(bounds: tuple[Bound, ...]) -> bool:
    """Return whether the expectation is one value, with no tolerance."""
    return len(bounds) == 2 and bounds[0].threshold == bounds[1].threshold


_EXPECTATION = Pattern(
    r"""[\s"']*[<>≤≥][\s\S]+|[\s\S]+\s([tT][oO]|[aA][nN][dD])\s[\s\S]+|[\s"'=]*[-+−]?[\d.][\s\S]*""",
    f"Write {_EXPECTATIONS}.",
    "bound, range or value",
)


def _share(value: object) -> float | Literal["median"]:
    text = _text(value, "all, median or 90%").lower()
    if text in ("all", "median"):
        return 1.0 if text == "all" else "median"
    share = parse_value(text) if text.endswith("%") else None
    if not (isinstance(share, Quantity) and share.kind == "fraction" and 0 < share.value <= 1):
        raise ValueError(
            f"'{text[:50]}' is not a share of the cells. Write all, median, or a share such as 90%."
        )
    return share.value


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


def swept_value(text: str) -> Value:
    value = parse_value(text)
    return value.lower() if isinstance(value, str) else value


Compared = Annotated[tuple[Name, ...], Field(max_length=2), OneOrMore]


class Measure(Model):
    value: Name | None = None
    """A metric in each cell, or a pipeline's result."""
    ratio: Compared = ()
    """A metric in the `of` cell divided by that in the `to` cell, or two metrics of one run."""
    difference: Compared = ()
    """A metric in the `of` cell minus that in the `to` cell, or two metrics of one run."""
    trend: Name | None = None
    """A metric, for its rank correlation with `along`, from −1 to 1."""
    function: Label | None = None
    """A function in analysis.py. It gets one repeat's runs as a data frame, and returns base units."""
    of: dict[str, SweptValue] = Field(default_factory=dict)
    """The swept values of the first cell of a ratio or a difference, as in `{cc: bbr1}`."""
    to: dict[str, SweptValue] = Field(default_factory=dict)
    """The second cell's values of the same names."""
    along: Name | None = None
    """The swept quantity of a trend."""
    over: Annotated[tuple[Name, ...], OneOrMore] = ()
    """The swept names whose cells `function` gets together."""

    @property
    def kind(self) -> str:
        return next(kind for kind in MEASURES if getattr(self, kind))

    @property
    def subjects(self) -> tuple[str, ...]:
        """The metrics, or the function's name."""
        return self.ratio or self.difference or (getattr(self, self.kind),)

    @property
    def subject(self) -> str:
        return self.subjects[0]

    @model_validator(mode="after")
    def _complete(self) -> Measure:
        if sum(bool(getattr(self, kind)) for kind in MEASURES) != 1:
            raise ValueError(f"this names no single measure. Give exactly one of: {', '.join(MEASURES)}.")
        takes = {"ratio": {"of", "to"}, "difference": {"of", "to"}, "trend": {"along"}}.get(self.kind, set())
        if len(self.subjects) == 2:
            takes = set()
            if len(set(self.subjects)) == 1:
                raise ValueConflict(
                    self.kind, "this compares a metric with itself. Name two, or add 'of' and 'to'."
                )
        for key in ("of", "to", "along", "over"):
            if key in takes and not getattr(self, key):
                example = {"of": "{cc: bbr1}", "to": "{cc: cubic}", "along": "rtt"}[key]
                raise ValueError(f"a {self.kind} needs '{key}'. Add, say, {key}: {example}")
            if key not in takes and getattr(self, key) and (key, self.kind) != ("over", "function"):
                raise ValueConflict(
                    key, f"a {self.kind} takes no '{key}'. Remove it, or choose cells with 'where'."
                )
        if self.of and (self.of.keys() != self.to.keys() or self.of == self.to):
            raise ValueError("'of' and 'to' do not pair up. Give both the same names, with other values.")
        return self


class Test(Model):
    where: Where | None = None
    """The cells that it is about. By default all."""
    measure: Measure
    """The number to work out. It takes one of `value`, `ratio`, `difference`, `trend` and `function`."""
    deterministic: bool = False
    """Every run gives the same result, so one run decides. Repeats that differ are then an error."""
    expect: Annotated[
        tuple[Bound, ...],
        PlainValidator(_bounds),
        PlainSerializer(lambda bounds: words(bounds)),
        Written(_EXPECTATION),
    ]
    """What that number should be: `">= 5"`, `0.9 to 1.1`, `40 ± 5%`, or one value if it is deterministic."""
    share: Annotated[
        float | Literal["median"],
        PlainValidator(_share),
        Field(alias="in"),
        Written(Literal["all", "median"], Amount("fraction"), default="all"),
    ] = 1.0
    """The cells in which that must hold: all, at least a share of them, or the median one."""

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


def words(bounds: tuple[Bound, ...]) -> str:
    if is_exact(bounds):
        return f"exactly {show(bounds[0].threshold.value, bounds[0].threshold.kind, 15)}"
    if len(bounds) == 2:
        return f"{bounds[0].threshold} to {bounds[1].threshold}"
    return f"{bounds[0].operator.replace('>=', '≥').replace('<=', '≤')} {bounds[0].threshold}"


class Claim(Model):
    id: Label
    """A name that no other claim has."""
    says: Prose
    """The claim in words. It is shown, and never interpreted."""
    cites: Prose = ""
    """Where the paper makes it."""
    basis: Annotated[Literal["quoted", "derived", "assumed"], LowerCase] = "assumed"
    """Whether the threshold is stated in the paper, worked out from it, or your own reading."""
    because: Prose = ""
    """The reasoning behind the threshold."""
    second_hand: Prose = ""
    """What its wording was taken from, if not the paper's own text."""
    untestable: Prose = ""
    """What alone could test it, if the study cannot. It then has no test."""
    tests: Annotated[tuple[Test, ...], Field(min_length=1, max_length=20), Mark.INLINE] = ()
    """Several tests, which must all be supported. The keys of a single one may stand in the claim itself."""

    @model_validator(mode="wrap")
    @classmethod
    def _one_test_inline(cls, data: Any, handler: Any) -> Any:
        if not isinstance(data, dict):
            return handler(data)
        own = [name for name in cls.model_fields if name != "tests"]
        inline = [field.alias or name for name, field in Test.model_fields.items()]
        refuse_unknown(data, [*own, *inline, "tests"])
        if data.get("untestable"):
            if stray := next((key for key in data if key not in own), None):
                raise ValueConflict(stray, f"an untestable claim has no '{stray}'. Remove one or the other.")
            return handler(data)
        if data.get("tests") is not None:
            if stray := next((key for key in data if key in inline), None):
                raise ValueConflict(
                    stray, f"a claim with 'tests' has no '{stray}' of its own. Move it into each test."
                )
            return handler(data)
        test = {key: value for key, value in data.items() if key in inline}
        return handler({key: value for key, value in data.items() if key in own} | {"tests": [test]})


def describe_measure(measure: Measure) -> str:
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


def describe(test: Test) -> str:
    """The whole test in one line. Records keep it, to tell later whether a claim was edited."""
    if test.share == "median":
        cells = "the median cell"
    else:
        cells = "all cells" if test.share == 1 else f"{100 * test.share:g}% of cells"
    where = f" where {test.where.text}" if test.where else ""
    runs = ", the same in every run" if test.deterministic else ""
    return f"{describe_measure(test.measure)} is {words(test.expect)} in {cells}{where}{runs}"
