"""How a result came about."""

from dataclasses import dataclass, field
from typing import Literal

ErrorMode = Literal["dataset", "population"] | None


@dataclass(frozen=True)
class Provenance:
    """The settings and counts of a run, all plain values that JSON can hold.

    Attributes:
        kind: ``"Fisher"`` or ``"energetic"``.
        family: The output distribution, as its ``repr``.
        estimator: The estimator, as its ``repr``.
        seed: The seed of the draws.
        error: What the error bars measure; None if there are none.
        examples: How many examples the mean is over.
        passes: Backward passes per example, on average.
        paths: For each parameter, how its per-example gradients were found.
        notes: What a reader of the result must know, a sentence or two each.
    """

    kind: str
    family: str
    estimator: str
    seed: int
    error: ErrorMode
    examples: int
    passes: float
    paths: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
