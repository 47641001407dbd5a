"""`Bound`, the result of an inequality, and the two usual ways to make one."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Bound:
    """The value of a bound, and whether it says anything. ``float(bound)`` is the value.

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
    """An upper bound on a norm. It is infinite, and vacuous, if ``value`` has overflowed."""
    if math.isfinite(value):
        return Bound(value, note=note, actual=actual, stderr=stderr)
    return Bound(math.inf, vacuous=True, note=note, actual=actual, stderr=stderr)


def probability_bound(numerator: float, samples: int, stderr: float | None = None) -> Bound:
    """The lower bound ``1 - numerator / samples`` on a probability, as Markov's inequality gives it.

    ``stderr`` is the standard error of the ``numerator``, if that is an estimate.
    """
    if numerator >= samples:
        qualifier = "more than" if stderr is None else "about"
        return Bound(
            0.0, vacuous=True, note=f"It takes {qualifier} {numerator:,.4g} samples to say anything."
        )
    return Bound(1 - numerator / samples, stderr=None if stderr is None else stderr / samples)
