"""The record of how a result was computed, which is saved with it."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

ErrorMode = Literal["dataset", "population"] | None


@dataclass(frozen=True)
class Provenance:
    """The settings and counts of a run, all plain values that JSON can hold.

    Attributes:
        kind: ``"Fisher"``, or ``"energetic"`` for a result of `infometric.energetic`.
        family: The output distribution, as its ``repr``.
        estimator: The estimator, as its ``repr``.
        seed: The seed of the random draws.
        error: What the error bars measure. ``"dataset"`` is the estimator's noise on this data set, and
            ``"population"`` adds the sampling of its examples. None if there are no error bars.
        examples: How many examples the mean is over.
        passes: Backward passes per example, on average.
        paths: For each parameter, how its per-example gradients were found.
        notes: What a reader of the result must know, a sentence or two each.
        converged: Whether an estimator that aims at a tolerance reached it; None for the others.
        scale: The factor by which the result has been multiplied since it was computed.
        settings: What else a command recorded, such as the names of the model and the data.
        other_seeds: The seeds of the other runs, if the result was pooled or summed from several.
        exact: Whether the estimator is `Exact` in all those runs, so that nothing was sampled.
        positions: How many predictions were scored in all the examples, such as a language model's tokens.
            None if they had weights, for a sum of results, and for a file of an earlier release.
        fingerprint: A few values of each of the model's parameters, which tell its weights from others.
            Empty for a file of an earlier release.
        kernels: For each fused kernel that had work, what did it: ``"triton"``, its ``"interpreter"``, or the
            ``"reference"``, joined by ``+`` if several did. Empty if PyTorch did everything, as on a CPU.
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
    positions: int | None = None
    fingerprint: dict[str, str] = field(default_factory=dict, repr=False)
    kernels: dict[str, str] = field(default_factory=dict)

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds of all the runs that the result was made from."""
        return self.seed, *self.other_seeds

    def noting(self, *notes: str) -> Self:
        """A copy with these notes appended, except for any that it has already."""
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))
