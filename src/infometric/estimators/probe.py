"""Estimators that work from a factor of the output-space matrix, and need no labels."""

from collections.abc import Iterator
from dataclasses import dataclass

from infometric.core.errors import TooLargeError, check_count
from infometric.estimators.allotments import allot, spend
from infometric.estimators.base import Estimator, Step, Term


@dataclass(frozen=True)
class Exact(Estimator):
    """No sampling: one backward pass per position and rank, so C - 1 for C classes.

    Args:
        max_passes: Refuse a batch that needs more. None lifts the limit.
    """

    max_passes: int | None = 1024
    any_geometry = True

    def __post_init__(self) -> None:
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    def terms(self, step: Step) -> Iterator[Term]:
        passes, rank = step.exact_passes, step.geometry.rank(step.positions.event)
        if self.max_passes is not None and passes > self.max_passes:
            raise TooLargeError(
                f"Exact needs {passes:,} backward passes per batch ({passes // rank:,} positions x {rank:,} "
                f"directions); max_passes is {self.max_passes:,}.\nUse im.Probe(), which takes 2 and reports "
                "its error, or lift the limit with im.Exact(max_passes=None)."
            )
        return Probe(max(passes, 1)).terms(step)


@dataclass(frozen=True)
class Probe(Estimator):
    """An unbiased estimate from a fixed number of backward passes, with random signs in place of labels.

    An example for which the passes suffice is exact. Otherwise one with a single position gets its
    ``passes - 1`` heaviest directions exactly and one probe for all the rest, and one with several
    positions gets ``passes`` probes. An entry's relative variance is at most 2 per example, however
    confident the model; with sampled labels it has no bound. Compare Sun (arXiv 2505.13614), and the
    curvature propagation mode of kfac-jax.

    Args:
        passes: Backward passes per batch.
    """

    passes: int = 2
    any_geometry = True

    def __post_init__(self) -> None:
        check_count("passes", self.passes)

    def terms(self, step: Step) -> Iterator[Term]:
        return spend(step, allot(step, step.positions.counts > 0, self.passes - 1, 1))
