"""Measure how far each estimator's diagonal Fisher is from the exact one, layer by layer.

`Probe` backpropagates random signs, `Score` draws labels from the model, and `Empirical` uses the true
labels. A layer's *trace* is the sum of its diagonal.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from infometric.api import fisher
from infometric.core.errors import ErrorBarWarning
from infometric.demo.training import TrainedClassifier
from infometric.estimators.base import Estimator
from infometric.estimators.empirical import Empirical
from infometric.estimators.probe import Exact, Probe
from infometric.estimators.score import Score
from infometric.metric.base import Metric
from infometric.metric.summary import Row, by_layer, sum_rows, summarise

SEEDS = 10  # runs of each random estimator
PASSES = 2  # backward passes of each run
_BATCH_SIZE = 128


@dataclass(frozen=True)
class LayerComparison:
    """The estimators on one layer, or on the whole model.

    Each error is a distance from the exact diagonal, relative to that diagonal's norm. For a random estimator
    it is the root mean square over the seeds.

    Attributes:
        elements: The number of parameter elements.
        probe_trace: The trace that `Probe` gave with the first seed.
        probe_claimed_error: The error that `Probe` reports for itself.
    """

    name: str
    elements: int
    exact_trace: float
    probe_trace: float
    probe_claimed_error: float
    probe_error: float
    score_error: float
    empirical_error: float


def compare_estimators(classifier: TrainedClassifier) -> tuple[list[LayerComparison], Metric]:
    """The comparison of each layer and of the total, on held-out data; and `Probe`'s first result."""
    batches = list(
        zip(classifier.images.split(_BATCH_SIZE), classifier.labels.split(_BATCH_SIZE), strict=True)
    )

    def estimate(estimator: Estimator, seed: int = 0) -> Metric:
        return fisher(classifier.model, batches, family="categorical", estimator=estimator, seed=seed)

    exact = estimate(Exact())
    empirical = estimate(Empirical())
    with warnings.catch_warnings(action="ignore", category=ErrorBarWarning):
        probes = [estimate(Probe(PASSES), seed) for seed in range(SEEDS)]
        scores = [estimate(Score(PASSES), seed) for seed in range(SEEDS)]

    probe_rows = [_layer_rows(probe.diagonal(), probe.stderr()) for probe in probes]
    probe_errors = _real_errors(probes, exact)
    score_errors = _real_errors(scores, exact)
    empirical_errors = _real_errors([empirical], exact)

    layers = []
    for index, exact_row in enumerate(_layer_rows(exact.diagonal())):
        layers.append(
            LayerComparison(
                name=exact_row.name,
                elements=exact_row.shape[0],
                exact_trace=exact_row.trace,
                probe_trace=probe_rows[0][index].trace,
                probe_claimed_error=_rms(rows[index].relative_error or 0 for rows in probe_rows),
                probe_error=probe_errors[index],
                score_error=score_errors[index],
                empirical_error=empirical_errors[index],
            )
        )
    return layers, probes[0]


def _real_errors(estimates: list[Metric], exact: Metric) -> list[float]:
    """For each of `_layer_rows`, the root mean square of the estimates' relative errors."""
    exact_diagonal = exact.diagonal()
    error_rows = []
    for estimate in estimates:
        differences = {name: values - exact_diagonal[name] for name, values in estimate.diagonal().items()}
        error_rows.append(_layer_rows(differences))

    errors = []
    for index, exact_row in enumerate(_layer_rows(exact_diagonal)):
        errors.append(_rms(rows[index].diagonal_norm / exact_row.diagonal_norm for rows in error_rows))
    return errors


def _layer_rows(diagonal: Mapping[str, Tensor], stderr: Mapping[str, Tensor] | None = None) -> list[Row]:
    """A summary of each layer, and then of the whole model."""
    layers = by_layer(summarise(diagonal, stderr))
    return [*layers, sum_rows(layers)]


def _rms(values: Iterable[float]) -> float:
    return math.sqrt(fmean(value**2 for value in values))
