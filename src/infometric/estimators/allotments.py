"""Spend backward passes on the columns of a factor, and on probes of what they leave."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor

from infometric.estimators.base import Direction, Noise, Squares, Step
from infometric.estimators.positions import Piece

# A gradient g that is linear in fair signs has Var(g^2) <= 2 (E g^2)^2, and hence <= (2/3) E g^4.
PROBE_NOISE = 2 / 3


@dataclass(frozen=True)
class Allotment:
    """The passes that some examples of a batch get.

    Attributes:
        examples: Which they are, as a mask.
        columns: Passes for exact columns, position by position. Probes can follow them only where
            there is one position, as those of several need independent signs in every direction.
        probes: Passes for probes of the rest.
        chance: For examples that were picked by lot, each one's chance, which their weight makes up for.
    """

    examples: Tensor
    columns: int
    probes: int
    chance: Tensor | None = None


def allot(step: Step, examples: Tensor, columns: int, probes: int) -> list[Allotment]:
    """Give ``examples`` up to ``columns + probes`` passes, in the best way that each one's positions allow.

    Each is judged by its own positions, so its batch and its padding change nothing.
    """
    counts = step.positions.counts.numpy() * examples.numpy()  # numpy is quicker at such small sums
    needed = counts * step.geometry.rank(step.positions.event)
    sampled = needed > columns + probes
    if not sampled.any():
        return [Allotment(examples, int(needed.max()), 0)]
    groups = [
        ((counts > 0) & ~sampled, int(needed[~sampled].max(initial=0)), 0),
        (sampled & (counts == 1), columns, probes),
        (sampled & (counts > 1), 0, columns + probes),
    ]
    return [Allotment(torch.from_numpy(mask), exact, rest) for mask, exact, rest in groups if mask.any()]


def spend(step: Step, allotments: list[Allotment]) -> Iterator[Squares]:
    """The terms of disjoint allotments, which share their backward passes."""
    streams = [pieces_by_pass(step, allotment) for allotment in allotments]
    directions = (
        Direction(step.positions.assemble(chain(*pieces)), _noise(step, allotments, number))
        for number, pieces in enumerate(zip_longest(*streams, fillvalue=()))
    )
    return step.squares(directions, max(allotment.columns + allotment.probes for allotment in allotments))


def pieces_by_pass(step: Step, allotment: Allotment) -> Iterator[Iterable[Piece]]:
    """For each pass, the allotment's vectors."""
    positions, skip = step.positions, allotment.columns
    for rows in positions.layers(allotment.examples) if skip else ():
        factor = step.geometry.factor(positions.at(rows))
        yield from ([(rows, c)] for c in factor.columns(min(skip, step.geometry.rank(positions.event))))

    def probe(rows: Tensor) -> Piece:
        vectors = step.geometry.factor(positions.at(rows)).probe(skip, step.generator)
        if allotment.chance is not None:
            chance = allotment.chance[rows // positions.mask.shape[1]]
            vectors = vectors * chance.rsqrt().to(vectors).view(-1, *[1] * len(positions.event))
        return rows, vectors if allotment.probes == 1 else vectors * allotment.probes**-0.5

    yield from (map(probe, positions.chunks(allotment.examples)) for _ in range(allotment.probes))


def _noise(step: Step, allotments: list[Allotment], number: int) -> Noise:
    """The noise of one pass, as a plain number where one serves for all examples."""
    probed = [a for a in allotments if a.columns <= number < a.columns + a.probes]
    if not probed:
        return 0.0
    if len(probed) == len(allotments) and all(allotment.chance is None for allotment in probed):
        return PROBE_NOISE
    # With chance c, Var = E g^4 / c - (E g^2)^2 for a gradient that is then divided by sqrt(c).
    parts = [a.examples * (1 - (1 - PROBE_NOISE) * _chance(a)) for a in probed]
    return torch.stack(parts).sum(0).to(step.generator.device)


def _chance(allotment: Allotment) -> Tensor:
    return torch.ones(1, dtype=torch.float64) if allotment.chance is None else allotment.chance
