"""The variance that `Adaptive`'s target allows, and how much of it is left.

`Adaptive` estimates the Fisher's diagonal from random backward passes, and runs just enough of them to keep
its relative error within a target. It plans them for one *pool*, a few consecutive batches, at a time.

The relative error is ``sqrt(variance / signal)``. The *signal* is the squared norm of the true diagonal, and
the variance is the estimate's, summed over its elements. So the target allows a variance of
``target**2 * signal``. That holds for each *part*: either the whole model, or each parameter by itself. A
parameter is a whole tensor, such as a layer's weight.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from infometric.accumulate.error_bars import ErrorBarAccumulator
from infometric.estimators.tally import Tally
from infometric.schedules.allocation import FloatArray

# Pool number n, from 0, may always take 1 / (this + n) of the unspent variance.
# Over n pools that bring no signal, what is unspent then shrinks like 1 / n, and not exponentially.
_INITIAL_SHARES = 10


@dataclass(frozen=True)
class VarianceBudget:
    """A target for the relative error of the diagonal that a run is summing.

    Attributes:
        accumulator: Holds the sum over the examples so far, and its variance.
        target: The root-mean-square relative error that each part must stay within.
        per_parameter: Whether each parameter is a part. Otherwise the whole model is the only one.
    """

    accumulator: ErrorBarAccumulator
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
        """Each parameter's signal and variance so far, ``(2, parameters)``.

        The signal is an unbiased estimate, so it can be negative. The variance cannot.
        """
        return self.accumulator.signals_and_variances().numpy()

    def error_over_target(self) -> FloatArray:
        """Each part's relative error over the target; infinite if it has variance but no positive signal."""
        signal, variance = self.by_part(self.signals_and_variances())
        return np.sqrt(safe_divide(variance, signal)) / self.target

    def available_variance(
        self, so_far: FloatArray, new_signal: FloatArray, tally: Tally, planned_share: float
    ) -> FloatArray:
        """The variance that the plan for the next pool may add to each part, ``(parts,)``.

        It is negative for a part that already has more variance than the target allows.

        Args:
            so_far: The result of `signals_and_variances` before that pool.
            new_signal: The signal that the pool is expected to have in each part.
            tally: The run's counts, with the number of earlier pools and their predicted variance.
            planned_share: The share of the allowed variance to spend. The rest is a reserve.
        """
        signal, variance = np.maximum(self.by_part(so_far), 0)

        # |a + b|^2 = |a|^2 + |b|^2 + 2 cos |a| |b|, for the sum so far and the pool's diagonal.
        # Neither has negative elements, so the unknown cosine is between 0 and 1. Take it to be 1/2.
        total_signal = signal + new_signal + np.sqrt(signal) * np.sqrt(new_signal)
        allowed = self.target**2 * total_signal

        # Once the planned share is spent, take only a little of the reserve: later pools may bring no signal.
        left_of_plan = planned_share * allowed - variance
        share_of_unspent = (allowed - variance) / (_INITIAL_SHARES + tally.pools)
        available = np.maximum(left_of_plan, share_of_unspent)

        # If earlier pools were noisier than predicted, expect the same of this one.
        predicted = self.to_array(tally.predicted_variance)
        measured_over_predicted = np.where(predicted > 0, safe_divide(variance, predicted), 1)
        return safe_divide(available, np.maximum(measured_over_predicted, 1))

    def to_array(self, totals: Mapping[str, float]) -> FloatArray:
        """Totals that are keyed by the part's name, as in a `Tally`, as an array ``(parts,)``."""
        return np.array([totals.get(name, 0.0) for name in self.part_names])

    def add_to(self, totals: defaultdict[str, float], values: FloatArray) -> None:
        """Add ``values (parts,)`` to totals that are keyed by the part's name."""
        for name, value in zip(self.part_names, values.tolist(), strict=True):
            totals[name] += value


def safe_divide(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide. The result is zero where the numerator is, or else infinite where the denominator is <= 0."""
    with np.errstate(all="ignore"):
        quotient = np.where(denominator > 0, numerator / denominator, np.inf)
    return np.where(numerator == 0, 0, quotient)
