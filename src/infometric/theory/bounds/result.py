"""`Bound`, the result of an inequality, and the two usual ways to make one."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Bound:
    """The value of a bound, and whether it says anything. ``float(bound)`` is the value.

    The function that returns it says which side it bounds. Norms and distances are bounded from above, and
    probabilities and eigenvalues from below.

    Attributes:
        value: The bound.
        vacuous: Whether the bound says nothing, as "the probability is at least 0" does.
        note: Why it is vacuous, or a caveat about how it was computed.
        actual: The quantity that it bounds, where that is known.
        stderr: The standard error of ``value``, if that is estimated from random vectors (probes).
    """

    value: float
    vacuous: bool = False
    note: str = ""
    actual: float | None = None
    stderr: float | None = None

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        text = f"{self.value:.4g}"
        if self.stderr is not None:
            text += f" +- {self.stderr:.2g}"
        if self.actual is not None:
            text += f" (actual {self.actual:.4g})"
        if self.vacuous:
            text += ", vacuous"
        if self.note:
            text += f". {self.note}"
        return text


def norm_bound(
    value: float, note: str = "", *, actual: float | None = None, stderr: float | None = None
) -> Bound:
    """An upper bound on a norm. It is infinite, and vacuous, if ``value`` has overflowed or is NaN."""
    if math.isfinite(value):
        return Bound(value, note=note, actual=actual, stderr=stderr)
    return Bound(math.inf, vacuous=True, note=note, actual=actual, stderr=stderr)


def probability_bound(failure_bound: float, samples: int, stderr: float | None = None) -> Bound:
    """The lower bound ``1 - failure_bound / samples`` on the probability that an estimate succeeds.

    Args:
        failure_bound: Markov's upper bound on the probability of failure with one sample. It may exceed 1.
        samples: The number of independent samples that the estimate averages.
        stderr: The standard error of ``failure_bound``, if that is itself estimated.
    """
    if failure_bound >= samples:
        qualifier = "more than" if stderr is None else "about"
        return Bound(
            0.0, vacuous=True, note=f"It takes {qualifier} {failure_bound:,.4g} samples to say anything."
        )
    return Bound(1 - failure_bound / samples, stderr=None if stderr is None else stderr / samples)
