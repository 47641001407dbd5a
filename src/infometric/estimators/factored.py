"""Estimators that work from a factor of the output-space matrix, and need no labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

from torch import Tensor

from infometric.core.errors import TooLargeError, check_count
from infometric.estimators.base import Direction, Estimator, Noise, Step, Term
from infometric.estimators.positions import Piece

# A gradient g that is linear in fair signs has Var(g^2) <= 2 (E g^2)^2, and hence <= (2/3) E g^4.
PROBE_NOISE = 2 / 3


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
        positions, rank = int(step.positions.counts.max()), step.geometry.rank(step.positions.event)
        passes = positions * rank
        if self.max_passes is not None and passes > self.max_passes:
            raise TooLargeError(
                f"Exact needs {passes:,} backward passes per batch ({positions:,} positions x {rank:,} "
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
        # Each example is judged by its own positions, so its batch and its padding change nothing.
        counts = step.positions.counts
        needed = counts * step.geometry.rank(step.positions.event)
        exact = needed <= self.passes
        single, several = ~exact & (counts == 1), ~exact & (counts > 1)
        groups = [(self._columns, exact), (self._columns_then_probe, single), (self._probes, several)]
        streams = [stream(step, examples) for stream, examples in groups if examples.any()]
        early, last = _noise(step, several), _noise(step, ~exact)
        directions = (
            Direction(step.positions.assemble(chain(*pieces)), last if number == self.passes else early)
            for number, pieces in enumerate(zip_longest(*streams, fillvalue=()), start=1)
        )
        return step.squares(directions, min(self.passes, int(needed.max())))

    def _columns(self, step: Step, examples: Tensor) -> Iterator[Iterable[Piece]]:
        for rows in step.positions.layers(examples):
            factor = step.geometry.factor(step.positions.at(rows))
            yield from ([(rows, c)] for c in factor.columns(step.geometry.rank(step.positions.event)))

    def _columns_then_probe(self, step: Step, examples: Tensor) -> Iterator[Iterable[Piece]]:
        (rows,) = step.positions.layers(examples)
        factor = step.geometry.factor(step.positions.at(rows))
        if self.passes > 1:
            yield from ([(rows, column)] for column in factor.columns(self.passes - 1))
        yield [(rows, factor.probe(self.passes - 1, step.generator))]

    def _probes(self, step: Step, examples: Tensor) -> Iterator[Iterable[Piece]]:
        def probe(rows: Tensor) -> Piece:
            vectors = step.geometry.factor(step.positions.at(rows)).probe(0, step.generator)
            return rows, vectors if self.passes == 1 else vectors.mul_(self.passes**-0.5)

        return (map(probe, step.positions.chunks(examples)) for _ in range(self.passes))


def _noise(step: Step, probed: Tensor) -> Noise:
    """`PROBE_NOISE` for the probed examples, as a plain number where one serves for all."""
    if not probed.any():
        return 0.0
    if (probed | (step.positions.counts == 0)).all():
        return PROBE_NOISE
    return PROBE_NOISE * probed.double().to(step.generator.device)
