"""The result of an inequality, and the checks on its arguments."""

import math
from dataclasses import dataclass
from numbers import Real

from infometric.core.errors import ArgumentError


@dataclass(frozen=True)
class Bound:
    """One side of an inequality. ``float(bound)`` is its value.

    Attributes:
        value: The bound.
        vacuous: Whether it says nothing, as a probability of at least 0 does.
        note: Why it is vacuous, or what else to know about it.
        actual: The quantity that it bounds, where that is known.
    """

    value: float
    vacuous: bool = False
    note: str = ""
    actual: float | None = None

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        actual = "" if self.actual is None else f" (actual {self.actual:.4g})"
        return f"{self.value:.4g}{actual}{', vacuous' * self.vacuous}{f'. {self.note}' * bool(self.note)}"


def upper(value: float, note: str = "", actual: float | None = None) -> Bound:
    """An upper bound on a norm, which is vacuous if it overflows."""
    return Bound(value, False, note, actual) if math.isfinite(value) else Bound(math.inf, True, note, actual)


def check_kind(value: object, kind: type, source: str) -> None:
    """Refuse an argument that is not of the ``kind`` that the call ``source`` gives."""
    if not isinstance(value, kind):
        raise ArgumentError(f"This needs the result of {source}, not a {type(value).__name__}.")


def conjugate(p: float) -> float:
    """The ``q`` of the Hoelder pair ``1/p + 1/q = 1``."""
    if not isinstance(p, Real) or not float(p) >= 1:
        raise ArgumentError(f"p must be a number from 1 to math.inf, not {p!r}.")
    return math.inf if p == 1 else 1 / (1 - 1 / float(p))
