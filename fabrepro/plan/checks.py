"""Whether a study's claims, figures and published data fit its cells."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fabrepro.errors import suggest
from fabrepro.plan.axes import ORIGIN_COLUMNS, RUN_COLUMNS
from fabrepro.plan.cell import Cell, matching, metrics_of, vocabulary
from fabrepro.plan.scope import groups, is_same
from fabrepro.study.claim import Measure, Test
from fabrepro.study.load import Source
from fabrepro.study.model import Figure
from fabrepro.study.units import EXAMPLE, Kind, Quantity, Value
from fabrepro.study.where import Condition
from fabrepro.testbed import congestion
from fabrepro.workloads.seam import Metric

Swept = Mapping[str, Collection[Value]]


def check_study(source: Source, cells: Sequence[Cell]) -> None:
    study, document = source.study, source.document
    known, words = vocabulary(cell.names for cell in cells)
    metrics = metrics_of(cells)
    swept: dict[str, set[Value]] = {"experiment": {cell.experiment for cell in cells}}
    for cell in cells:
        for name, value in cell.values.items():
            swept.setdefault(name, set()).add(value)

    def check_where(condition: Condition | None, *path: str | int) -> None:
        if condition:
            with document.at(document.node(*path, "where")):
                select(condition, cells, known, words)

    with document.at(document.node("sweep")):
        _check_columns(cells, swept, metrics)
    for index, claim in enumerate(study.claims):
        if claim.id.lower() in [earlier.id.lower() for earlier in study.claims[:index]]:
            raise document.error(
                document.node("claims", index, "id"), f"two claims are '{claim.id}'", "Rename one."
            )
        for number, test in enumerate(claim.tests):
            path = ("claims", index, "tests", number)
            check_where(test.where, *path)
            with document.at(document.node(*path, "measure")):
                _check_measure(test.measure, swept, metrics)
                if not groups(test, cells, known):
                    raise ValueError(
                        f"the claim '{claim.id}' matches no cell. The measure compares cells that differ"
                        " only in what it names; make sure that `where` and `exclude` keep them all."
                    )
            with document.at(document.node(*path, "expect")):
                _check_thresholds(test, metrics)
    for index, figure in enumerate(study.figures):
        check_where(figure.where, "figures", index)
        with document.at(document.node("figures", index)):
            _check_figure(figure, swept, metrics)
            if figure.name and figure.name.lower() in [(f.name or "").lower() for f in study.figures[:index]]:
                raise ValueError(f"two figures are named '{figure.name}'. Rename one.")
    for index, data in enumerate(study.published):
        check_where(data.apart.where if data.apart else None, "published", index, "apart")
        if data.experiment:
            with document.at(document.node("published", index, "experiment")):
                _require("experiment", data.experiment, [str(name) for name in swept["experiment"]])
    declared = [(("needs",), study.needs), (("optional",), tuple(study.optional))]
    for path_to, needs in declared + [
        (("experiments", n, "needs"), e.needs) for n, e in study.experiments.items()
    ]:
        with document.at(document.node(*path_to)):
            for need in needs:
                _require("need", need, congestion.KNOWN)


def select(condition: Condition, cells: Sequence[Cell], known: set[str], words: set[str]) -> list[Cell]:
    condition.check_names(known, words)
    if chosen := matching(condition, cells, known):
        return chosen
    raise ValueError(f"'{condition.text[:100]}' matches no cell. Change it, or add such values to the sweep.")


def measure_kind(test: Test, metrics: Mapping[str, Metric]) -> Kind:
    measure = test.measure
    if measure.kind in ("value", "difference"):
        return metrics[measure.subject].kind
    # A function returns base units, of whatever kind its threshold has.
    return test.expect[-1].threshold.kind if measure.function else "number"


def _require(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"unknown {what} '{name}'. {suggest(name, known)}")


def _check_columns(cells: Sequence[Cell], swept: Swept, metrics: Mapping[str, Metric]) -> None:
    taken = {*RUN_COLUMNS, *ORIGIN_COLUMNS, *metrics, *(metric.column for metric in metrics.values())}
    names = swept.keys() - {"experiment"}
    if clash := taken & {*names, *(column for cell in cells for column in cell.columns)}:
        raise ValueError(f"'{min(clash)}' is the name of a result. Sweep it under another name.")


def _check_measure(measure: Measure, swept: Swept, metrics: Mapping[str, Metric]) -> None:
    if not measure.function:
        _require("metric", measure.subject, metrics)
    for name in (*measure.of, *measure.over, *([measure.along] if measure.along else [])):
        _require("swept name", name, swept)
    for name, value in (*measure.of.items(), *measure.to.items()):
        if not any(is_same(option, value) for option in swept[name]):
            options = ", ".join(sorted(map(str, swept[name]))[:20])
            raise ValueError(f"{name} {value} matches no cell. The sweep has: {options}.")
    if measure.along:
        kinds = {value.kind if isinstance(value, Quantity) else None for value in swept[measure.along]}
        if len(kinds) > 1 or None in kinds:
            raise ValueError(f"the values of '{measure.along}' have no order. Use a ratio or a difference.")


def _check_thresholds(test: Test, metrics: Mapping[str, Metric]) -> None:
    kind = measure_kind(test, metrics)
    for threshold in (bound.threshold for bound in test.expect):
        as_percent = test.measure.kind == "ratio" and threshold.kind == "fraction"
        if threshold.kind != kind and threshold != Quantity(0, "number") and not as_percent:
            problem = "has no unit" if threshold.kind == "number" else "has the wrong unit"
            raise ValueError(f"expect: '{threshold}' {problem}. Give {EXAMPLE[kind]}.")
        if test.measure.trend and abs(threshold.value) > 1:
            raise ValueError('a trend is a rank correlation, from -1 to 1. Write "> 0" for a rise.')


def _check_figure(figure: Figure, swept: Swept, metrics: Mapping[str, Metric]) -> None:
    result = {"line": "y", "heatmap": "hue", "cdf": "x"}[figure.kind]
    required = {"line": "xy", "heatmap": ("x", "y", "hue"), "cdf": "x"}[figure.kind]
    if figure.kind == "cdf" and figure.y:
        raise ValueError("a CDF has no 'y'. Give the metric as 'x'.")
    given = {key: name for key in ("x", "y", "hue", "facet") if (name := getattr(figure, key))}
    for key in required:
        if key not in given:
            raise ValueError(
                f"this figure needs '{key}'. Give {'a metric' if key == result else 'a swept name'}."
            )
    for key, name in given.items():
        _require("metric" if key == result else "swept name", name, metrics if key == result else swept)
    if len(set(given.values())) < len(given):
        raise ValueError("this figure uses a name twice. Give x, y, hue and facet each its own.")
