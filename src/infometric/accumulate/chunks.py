"""What the loop hands to an accumulator: per-example gradients, or diagonals from second derivatives."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.engine.absmax import AbsMaxima
from infometric.engine.gradients import Gradient
from infometric.estimators.base import NoiseFactor

_MAX_DENSE_ROWS = 1024  # gradients to materialise at once


class Part(NamedTuple):
    """A part of a batch. The attributes are those of `GradientChunk`."""

    examples: slice
    batch_size: int
    has_all_directions: bool


@dataclass
class GradientChunk:
    """The per-example gradients of K directions, for some of a batch's examples and parameters.

    A *direction* is an output-space vector that is backpropagated. It gives each of the chunk's B examples a
    gradient ``g``, which contributes ``g g^T`` to the matrix.

    Attributes:
        examples: The range of the batch's examples that the chunk covers.
        batch_size: The number of examples in the whole batch.
        has_all_directions: Whether no further chunk will bring other directions of these examples.
        gradients: Each parameter's gradients, in a compact form of the shape ``(K, B, size)``.
        noise: Each direction's `Direction.noise`, for these examples.
        absmax: The largest magnitudes in the gradients. The first use synchronises with the host.
    """

    examples: slice
    batch_size: int
    has_all_directions: bool
    gradients: dict[str, Gradient]
    noise: tuple[NoiseFactor, ...]
    absmax: AbsMaxima = field(init=False)

    def __post_init__(self) -> None:
        self.absmax = AbsMaxima(self.gradients)

    @property
    def count(self) -> int:
        """The number of examples, B."""
        return int(self.examples.stop - self.examples.start)

    @property
    def part(self) -> Part:
        """The part of the batch that the chunk covers."""
        return Part(self.examples, self.batch_size, self.has_all_directions)

    @property
    def directions(self) -> int:
        """The number of directions, K."""
        return len(self.noise)

    @property
    def random_directions(self) -> list[int]:
        """The indices of the directions that are not exact."""
        return [k for k, noise in enumerate(self.noise) if isinstance(noise, Tensor) or noise != 0]

    def only(self, names: Collection[str]) -> "GradientChunk":
        """The chunk of some of the parameters. It reuses `absmax`, and so needs no host synchronisation."""
        subset = copy(self)
        subset.gradients = {name: self.gradients[name] for name in names}
        bounds = self.absmax.bounds
        subset.absmax = copy(self.absmax)
        subset.absmax.bounds = {name: bounds[name] for name in names}
        return subset

    def add_to(self, matrix: Tensor, layout: Layout) -> None:
        """Add the gradients' outer products to a dense ``matrix`` over the parameters of ``layout``."""
        for rows in self.rows(layout):
            matrix.addmm_(rows.T, rows)

    def rows(self, layout: Layout) -> Iterator[Tensor]:
        """Materialise the gradients as ``(K * b, layout.size)``, for a few examples b at a time."""
        step = max(1, _MAX_DENSE_ROWS // self.directions)
        for start in range(0, self.count, step):
            examples = slice(start, min(start + step, self.count))
            shape = (self.directions, examples.stop - start, layout.size)
            rows = torch.zeros(shape, dtype=layout.dtype, device=layout.device)
            for name in self.gradients.keys() & layout.spans.keys():
                rows[..., layout.spans[name]] = self.gradients[name].select(examples).dense()
            yield rows.flatten(0, 1)


@dataclass(frozen=True)
class SignedDiagonals:
    """One batch's contribution to a diagonal, from an estimator whose values may be negative.

    P is the number of parameters.

    Attributes:
        diagonal: The sum of the examples' diagonals, ``(P,)``.
        squares: The sum of the squares of the examples' diagonals, ``(P,)``.
        variance: An estimate of the variance of `diagonal`, ``(P,)``.
    """

    diagonal: Tensor
    squares: Tensor
    variance: Tensor
