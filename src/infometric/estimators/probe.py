"""Estimators that work from a factor of the output-space matrix, and need no labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor

from infometric.core.errors import check_count
from infometric.core.numerics import accumulation_dtype
from infometric.estimators.base import Direction, Directions, Estimator, NoiseFactor, Step, require_passes
from infometric.estimators.positions import Piece

# A gradient g that is linear in fair signs has Var(g^2) <= 2 (E g^2)^2, and hence <= (2/3) E g^4.
PROBE_NOISE = 2 / 3

# The share of a lottery's variance that is left to whoever draws it, to count over the skipped examples too.
SPREAD_SHARE = 1 / 4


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

    def directions(self, step: Step) -> Directions:
        passes = step.exact_passes
        require_passes(f"Exact, at {step.rank:,} per position,", self.max_passes, passes)
        return Probe(max(passes, 1)).directions(step)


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

    def directions(self, step: Step) -> Directions:
        return make_directions(step, assign_passes(step, step.positions.counts > 0, self.passes - 1, 1))


@dataclass(frozen=True)
class PassAssignment:
    """The passes that some examples of a batch get.

    Attributes:
        examples: Which they are, as a mask.
        columns: Passes for exact columns, position by position. Probes can follow them only where
            there is one position, as those of several need independent signs in every direction.
        probes: Passes for probes of the rest.
        chance: For examples that were picked at random, each one's chance, which their weight makes up for.
    """

    examples: Tensor
    columns: int
    probes: int
    chance: Tensor | None = None


def assign_passes(step: Step, examples: Tensor, columns: int, probes: int) -> list[PassAssignment]:
    """Give ``examples`` up to ``columns + probes`` passes, in the best way that each one's positions allow.

    Each is judged by its own positions, so its batch and its padding change nothing.
    """
    counts = step.positions.counts.numpy() * examples.numpy()  # numpy is quicker at such small sums
    needed = counts * step.rank
    sampled = needed > columns + probes
    if not sampled.any():
        return [PassAssignment(examples, int(needed.max()), 0)]
    groups = [
        ((counts > 0) & ~sampled, int(needed[~sampled].max(initial=0)), 0),
        (sampled & (counts == 1), columns, probes),
        (sampled & (counts > 1), 0, columns + probes),
    ]
    return [PassAssignment(torch.from_numpy(mask), exact, rest) for mask, exact, rest in groups if mask.any()]


def make_directions(step: Step, allotments: list[PassAssignment]) -> Directions:
    """The directions of disjoint allotments, which share their backward passes."""
    streams = [pieces_by_pass(step, allotment) for allotment in allotments]
    directions = (
        Direction(
            step.positions.assemble(chain(*pieces), seed=True),
            _noise(step, allotments, number) + step.factors.noise(allotments, number),
        )
        for number, pieces in enumerate(zip_longest(*streams, fillvalue=()))
    )
    return Directions(max(allotment.columns + allotment.probes for allotment in allotments), directions)


def pieces_by_pass(step: Step, allotment: PassAssignment) -> Iterator[Iterable[Piece]]:
    """For each pass, the allotment's vectors."""
    positions, skip = step.positions, allotment.columns
    for rows in positions.layers(allotment.examples) if skip else ():
        factor = step.factor(rows)
        yield from ([(rows, c)] for c in factor.columns(min(skip, step.rank)))

    def probe(rows: Tensor) -> Piece:
        vectors = step.factor(rows).probe(skip, step.generator)
        if allotment.chance is not None:
            chance = allotment.chance[rows // positions.mask.shape[1]]
            vectors = vectors * chance.rsqrt().to(vectors).view(-1, *[1] * len(positions.event))
        return rows, vectors if allotment.probes == 1 else vectors * allotment.probes**-0.5

    yield from (map(probe, positions.chunks(allotment.examples)) for _ in range(allotment.probes))


def _noise(step: Step, allotments: list[PassAssignment], number: int) -> NoiseFactor:
    """The noise of one pass, as a plain number where one serves for all examples."""
    probed = [a for a in allotments if a.columns <= number < a.columns + a.probes]
    if not probed:
        return 0.0
    if len(probed) == len(allotments) and all(allotment.chance is None for allotment in probed):
        return PROBE_NOISE
    parts = [a.examples * _factor(a.chance) for a in probed]
    return torch.stack(parts).sum(0).to(step.generator.device, accumulation_dtype(step.output.values.dtype))


def _factor(chance: Tensor | None) -> NoiseFactor:
    """With chance c, a gradient divided by sqrt(c) has Var(g^2) + E g^4 (1 - c) / c, and shows E g^4 / c."""
    return PROBE_NOISE if chance is None else PROBE_NOISE * chance + (1 - SPREAD_SHARE) * (1 - chance)
