"""The variance that `Adaptive`'s target allows, and how much of it is left.

The relative error of a diagonal is ``sqrt(variance / signal)``, where the *signal* is its squared norm and
the variance is summed over its elements. The target holds for each *part* of the model: either the whole
diagonal, or each parameter by itself.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from infometric.accumulate.moments import MomentAccumulator
from infometric.estimators.tally import Tally
from infometric.schedules.allocation import FloatArray


@dataclass(frozen=True)
class VarianceBudget:
    """A target for the relative error of a run's sums.

    Attributes:
        accumulator: Holds those sums.
        target: The root-mean-square relative error that each part must stay within.
        per_parameter: Whether each parameter is a part. Otherwise the whole model is the only one.
    """

    accumulator: MomentAccumulator
    target: float
    per_parameter: bool

    @property
    def part_names(self) -> list[str]:
        """The names of the parts; ``""`` for the whole model."""
        return list(self.accumulator.layout.shapes) if self.per_parameter else [""]

    def by_part(self, values: FloatArray) -> FloatArray:
        """Sum values ``(..., parameters)`` into ``(..., parts)``."""
        return values if self.per_parameter else values.sum(-1, keepdims=True)

    def signals_and_variances(self) -> FloatArray:
        """Each parameter's signal and variance so far, ``(2, parameters)``."""
        return self.accumulator.signals_and_variances().numpy()

    def error_over_target(self) -> FloatArray:
        """Each part's relative error, divided by the target."""
        signal, variance = self.by_part(self.signals_and_variances())
        return np.sqrt(safe_divide(variance, signal)) / self.target

    def available(
        self, so_far: FloatArray, new_signal: FloatArray, tally: Tally, margin: float
    ) -> FloatArray:
        """The predicted variance that the next `Pool` of batches may add to each part.

        Args:
            so_far: The result of `signals_and_variances` before that pool.
            new_signal: The signal that the pool is expected to have in each part.
            tally: The run's counts.
            margin: The share of the allowed variance to plan for.
        """
        signal, variance = np.maximum(self.by_part(so_far), 0)

        # The pool's diagonal lies somewhere between orthogonal and parallel to the sum so far.
        total_signal = signal + new_signal + np.sqrt(signal) * np.sqrt(new_signal)
        allowed = self.target**2 * total_signal

        # Beyond the margin, take only a fraction of what is left: later pools may bring no signal.
        left = np.maximum(margin * allowed - variance, (allowed - variance) / (10 + tally.pools))

        # If earlier pools were noisier than predicted, expect the same of this one.
        predicted = self.read_counts(tally.predicted_variance)
        underestimate = np.where(predicted > 0, np.maximum(safe_divide(variance, predicted), 1), 1)
        return safe_divide(left, underestimate)

    def read_counts(self, counts: Mapping[str, float]) -> FloatArray:
        """A field of the `Tally` that is keyed by part, as an array ``(parts,)``."""
        return np.array([counts.get(name, 0.0) for name in self.part_names])

    def add_counts(self, counts: defaultdict[str, float], values: FloatArray) -> None:
        """Add ``values (parts,)`` to such a field."""
        for name, value in zip(self.part_names, values.tolist(), strict=True):
            counts[name] += value


def safe_divide(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide. The result is zero where the numerator is, or else infinite where the denominator is <= 0."""
    with np.errstate(all="ignore"):
        quotient = np.where(denominator > 0, numerator / denominator, np.inf)
    return np.where(numerator == 0, 0, quotient)
