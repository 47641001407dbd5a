"""Say in plain words how accurate a result is, and what would improve it.

The command prints this verdict below its table, and the HTML report opens with it.

An *entry* is an element of the matrix's diagonal, and a layer's *trace* is the sum of its entries. Error bars
are of two kinds: a "dataset" error is the estimator's noise on the given examples, which more backward
*passes* reduce, and a "population" error adds the noise from having only those examples.
"""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from infometric.core.wording import Phrase
from infometric.metric.base import Metric
from infometric.metric.summary import Row, format_percent

Grade = Literal["good", "fair", "poor", "unknown"]

# The largest relative errors that get these grades.
_GOOD_ERROR = 0.05
_FAIR_ERROR = 0.25
_GRADES = ("good", "fair", "poor")
_FITNESS = {"good": "good enough", "fair": "a rough guide", "poor": "too noisy"}

_OUTLIER_FACTOR = 1.5  # the noisiest layer is named if its error is this many times the median

# `Phrase` itself fills {population_bars} and {dataset_bars}, with the option for that kind of error.
_ASK_FOR_POPULATION_ERROR = Phrase(
    "Other examples would give a somewhat different result. To include that in the error, use "
    "{population_bars}."
)
_TRACE_ERRORS_UNKNOWN = (
    "The errors of the layers' totals are unknown: files of release 0.1 and estimators from second "
    "derivatives have none."
)


@dataclass(frozen=True)
class Verdict:
    """A result's accuracy as a grade and as what it is good for (``finding``), with sentences of advice."""

    grade: Grade
    finding: str
    advice: list[str]


def judge(info: Metric, layers: list[Row]) -> Verdict:
    """Grade the accuracy of a result. ``layers`` has its summary row for each module."""
    norm_error = info.relative_error
    if norm_error is None:
        finding = "Unknown accuracy: this result has no error bars."
        if info.notes:  # they say why
            return Verdict("unknown", finding, [])
        advice = Phrase("Ask for them with {dataset_bars} and the diagonal structure.")
        return Verdict("unknown", finding, [advice])

    if not any(layer.diagonal_norm for layer in layers):
        causes = "The output does not depend on these parameters, or it is saturated on every example."
        return Verdict("unknown", "No information: every entry is zero.", [causes])

    if norm_error == 0 and not _has_population_error(info):
        finding = f"Exact for {_these_examples(info)}: the error is 0."
        more_data = "More passes would change nothing. Only more data can."
        return Verdict("good", finding, [more_data, _ASK_FOR_POPULATION_ERROR])

    return _judge_noisy(info, layers, norm_error)


def layer_error(layers: list[Row]) -> float | None:
    """The median relative error of the layers' nonzero traces, or None if any of those errors is unknown."""
    errors = []
    for layer in layers:
        if not layer.trace:
            continue
        if layer.trace_rel_error is None:
            return None
        errors.append(layer.trace_rel_error or 0)  # turns 0.0 into 0, for the JSON of an exact result
    return median(errors) if errors else None


def _judge_noisy(info: Metric, layers: list[Row], norm_error: float) -> Verdict:
    """Grade three relative errors: of the typical layer's trace, of the typical entry, and in norm."""
    trace_error = layer_error(layers)
    entry_error = info.typical_error

    part = "row or column" if info.structure == "margins" else "weight"
    parts = "rows or columns" if info.structure == "margins" else "weights"

    uses = {}  # the grade for each use
    figures = []
    if trace_error is not None:
        uses["comparing layers"] = _grade(trace_error)
        figures.append(f"{format_percent(trace_error)} for a typical layer's total")
    if entry_error is not None:
        uses[f"comparing single {parts}"] = _grade(entry_error)
        figures.append(f"{format_percent(entry_error)} for a typical {part}")
    figures.append(f"{format_percent(norm_error)} overall")

    # The overall error is that of the largest entries. It is mentioned if it is the worst.
    if not uses or _GRADES.index(_grade(norm_error)) > max(map(_GRADES.index, uses.values())):
        uses["the largest values"] = _grade(norm_error)
    grades = set(uses.values())
    grade = grades.pop() if len(grades) == 1 else "fair"

    advice = []
    if trace_error is None:
        advice.append(_TRACE_ERRORS_UNKNOWN)
    if trace_error and not _has_population_error(info) and info.provenance.passes == 1:
        advice.append("With one pass, the layers' errors are upper bounds.")
    if outlier := _outlier_layer(layers, trace_error):
        advice.append(
            f"The least certain layer is {outlier.name}, at {format_percent(outlier.trace_rel_error)}."
        )
    advice += _how_to_improve(info, grade)
    return Verdict(grade, f"{_describe_uses(uses)} {_describe_errors(info, figures)}", advice)


def _grade(error: float) -> Grade:
    if error <= _GOOD_ERROR:
        return "good"
    if error <= _FAIR_ERROR:
        return "fair"
    return "poor"


def _describe_uses(uses: dict[str, Grade]) -> str:
    """One sentence on what the result is good for, with the best use first."""
    clauses = []
    for grade, fitness in _FITNESS.items():
        if alike := [f"for {use}" for use in uses if uses[use] == grade]:
            clauses.append(f"{fitness} {' and '.join(alike)}")
    joint = ", but " if len(clauses) == 2 else ", "
    return f"This result is {joint.join(clauses)}."


def _describe_errors(info: Metric, figures: list[str]) -> str:
    """One sentence with the errors, and what they are measured against."""
    if _has_population_error(info):
        reference = "what unlimited data would give"
    else:
        reference = f"the exact result for {_these_examples(info)}"
    *others, last = figures
    listing = f"{', '.join(others)} and {last}" if others else last
    return f"It differs from {reference} by about {listing}."


def _outlier_layer(layers: list[Row], median_error: float | None) -> Row | None:
    """The layer with the noisiest trace, if that is both imprecise and well above the median."""
    if median_error is None:
        return None
    noisiest = max(layers, key=lambda layer: layer.trace_rel_error or 0)
    if (noisiest.trace_rel_error or 0) < max(_OUTLIER_FACTOR * median_error, _GOOD_ERROR):
        return None
    return noisiest


def _how_to_improve(info: Metric, grade: Grade) -> list[str]:
    """Sentences on whether more backward passes or more data would lower the error."""
    if not _has_population_error(info):
        if grade == "good":
            remedy = "More passes would gain little."
        elif info.converged:
            remedy = "It is as accurate overall as was asked. A smaller rtol would spend more passes."
        else:
            remedy = (
                "More passes or more data would help: four times as much of either about halves the error."
            )
        return [remedy, _ASK_FOR_POPULATION_ERROR]

    effect = "gain little" if grade == "good" else "help"
    more_data = f"More data would {effect}: four times as many examples about halve the error."
    if info.provenance.exact:
        return [more_data, "More passes would change nothing, as each example is already exact."]
    return [more_data, Phrase("More passes remove only the part of it that {dataset_bars} measures.")]


def _has_population_error(info: Metric) -> bool:
    return info.provenance.error == "population"


def _these_examples(info: Metric) -> str:
    return "this example" if info.examples == 1 else f"these {info.examples:,} examples"
