"""How far a result can be trusted and what would improve it, in plain words."""

import math
from dataclasses import dataclass
from typing import Literal

from infometric.core.wording import Phrase
from infometric.metric.base import Metric
from infometric.metric.summary import Row, format_percent

Grade = Literal["good", "fair", "poor", "unknown"]

_GRADES: list[tuple[float, Grade, str]] = [
    (0.05, "good", "Precise"),
    (0.25, "fair", "Somewhat noisy"),
    (math.inf, "poor", "Noisy"),
]
_MEASURE_POPULATION = Phrase(
    "The error leaves out the noise from having only these examples; {population_bars} includes it."
)


@dataclass(frozen=True)
class Verdict:
    """A grade, a one-line finding, and sentences of advice."""

    grade: Grade
    finding: str
    advice: list[str]


def judge(info: Metric, layers: list[Row]) -> Verdict:
    """The verdict on a result with these layers."""
    error = info.relative_error
    examples = "this example" if info.examples == 1 else f"these {info.examples:,} examples"
    if error is None:
        unasked = Phrase("Ask for them with {dataset_bars} and the diagonal structure.")
        finding = "Unknown accuracy: this result has no error bars."
        return Verdict("unknown", finding, [] if info.notes else [unasked])
    if not any(layer.size for layer in layers):
        advice = ["The output does not depend on these parameters, or it is saturated on every example."]
        return Verdict("unknown", "No information: every entry is zero.", advice)
    population = info.provenance.error == "population"
    if error == 0 and not population:
        advice = ["More passes would change nothing. Only more data can.", _MEASURE_POPULATION]
        return Verdict("good", f"Exact for {examples}: the error is 0.", advice)
    if error == math.inf:
        grade, finding = _GRADES[-1][1], "Too noisy to use: the noise is as large as the estimate."
    else:
        grade, word = next((grade, word) for limit, grade, word in _GRADES if error <= limit)
        truth = "what unlimited data would give" if population else f"exact for {examples}"
        distance = f"about {format_percent(error)}".replace("about <", "under ")  # typical, and not a bound
        finding = f"{word}: the diagonal is {distance} from {truth}."
    return Verdict(grade, finding, [*_remedies(info, grade), *_noisiest(layers, error)])


def _remedies(info: Metric, grade: Grade) -> list[str]:
    if info.provenance.error != "population":
        if grade == "good":
            return ["More passes would gain little.", _MEASURE_POPULATION]
        both = "More passes or more data would help: four times as much of either about halves the error."
        if info.converged:
            both = "It meets its rtol. A smaller one would spend more passes."
        return [both, _MEASURE_POPULATION]
    verb = "gain little" if grade == "good" else "help"
    data = f"More data would {verb}: four times as many examples about halve the error."
    if info.provenance.exact:
        return [data, "More passes would change nothing, as each example is already exact."]
    passes = Phrase("More passes remove only the part of it that {dataset_bars} measures.")
    return [data, passes]


def _noisiest(layers: list[Row], error: float) -> list[str]:
    worst = max(layers, key=lambda layer: layer.relative_error or 0)
    if (worst.relative_error or 0) < max(1.5 * error, _GRADES[0][0]) or error == math.inf:
        return []
    return [f"The noisiest layer is {worst.name}; its error is {format_percent(worst.relative_error)}."]
