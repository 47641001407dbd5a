"""How a result came about."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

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
        converged: Whether an estimator that aims at a tolerance reached it; None for the others.
        scale: What the result has been multiplied by since.
        settings: What else a command recorded, such as the names of the model and the data.
        other_seeds: Those of further parts, if the result was pooled or summed.
        exact: Whether the estimator is `Exact`, in every part, so that nothing was drawn.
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
    converged: bool | None = None
    scale: float = 1.0
    settings: dict[str, str] = field(default_factory=dict)
    other_seeds: tuple[int, ...] = ()
    exact: bool = False

    @property
    def seeds(self) -> tuple[int, ...]:
        """Those of all parts."""
        return self.seed, *self.other_seeds

    def noting(self, *notes: str) -> Self:
        """The same, with those of the notes that it lacks."""
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))
