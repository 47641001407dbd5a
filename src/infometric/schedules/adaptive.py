"""Accuracy on demand."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist

from infometric.core.errors import ArgumentError, check_count
from infometric.estimators.base import Estimator, Step, Term


@dataclass(frozen=True)
class Adaptive(Estimator):
    """Spend backward passes where the variance is, until the diagonal is within ``rtol``.

    Confident examples get a probe by lot, uncertain ones get exact directions, and sequences get more
    probes. An example's passes are settled before its draws, from forward passes, a discarded pilot and
    earlier batches, so the estimate is unbiased. It takes one sweep, and so works on a stream.

    ``rtol`` bounds the error of the diagonal as a whole, in the Euclidean norm. Small entries may be
    much further off. ``Metric.converged`` says whether the bound was met.

    With ``error="population"`` it stops reading once it has enough, so the data must be shuffled.
    That error is judged by the examples seen: rare ones that would outweigh them all can be missed.
    Otherwise, stopping on the running error leaves a bias of the order of ``rtol**2``.

    Args:
        rtol: The relative error to stay within.
        confidence: How sure to be of that.
        max_passes: The most backward passes for any example, besides a pilot's. None sets no limit.
    """

    rtol: float = 0.05
    confidence: float = 0.95
    max_passes: int | None = None
    any_geometry = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("confidence", self.confidence)):
            if not isinstance(value, Real) or not 0 < float(value) < 1:
                raise ArgumentError(f"{name} must lie between 0 and 1, as 0.05 does for 5%, not {value!r}.")
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    @property
    def target(self) -> float:
        """The root-mean-square error at which the real one is within ``rtol`` with the given confidence.

        The error is nearly normal, and the norm of a normal vector has its heaviest tail when all the
        variance lies in one direction (Szekely and Bakirov, 2003, for a confidence above 0.79).
        """
        return self.rtol / NormalDist().inv_cdf((1 + max(self.confidence, 0.79)) / 2)

    def terms(self, step: Step) -> Iterator[Term]:
        raise ArgumentError(
            "Adaptive steers by the running error of im.fisher or im.energetic, and has none here.\n"
            "Use im.Probe() or im.Exact()."
        )
