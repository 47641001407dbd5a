"""What the loop hands to an accumulator."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.engine.absmax import AbsMaxima
from infometric.engine.gradients import Gradient
from infometric.estimators.base import NoiseFactor

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class GradientChunk:
    """The outer products of the gradients of K directions, for some examples and parameters of a batch.

    Attributes:
        examples: The examples.
        batch_size: How many the batch has.
        whole: Whether these are all the directions that they get.
        gradients: Those of each parameter.
        noise: That of each direction, for these examples.
        absmax: How large the gradients are.
    """

    examples: slice
    batch_size: int
    whole: bool
    gradients: dict[str, Gradient]
    noise: tuple[NoiseFactor, ...]
    absmax: AbsMaxima = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "absmax", AbsMaxima(self.gradients))

    @property
    def count(self) -> int:
        """How many examples it is about."""
        return int(self.examples.stop - self.examples.start)

    @property
    def noisy(self) -> bool:
        """Whether any direction is random."""
        return any(isinstance(noise, Tensor) or noise for noise in self.noise)

    def only(self, names: Collection[str]) -> "GradientChunk":
        """The term for some of its parameters, without another wait for their peaks."""
        term, peaks = copy(self), copy(self.absmax)
        peaks.bounds = {name: peaks.bounds[name] for name in names}
        vars(term).update(gradients={name: self.gradients[name] for name in names}, absmax=peaks)
        return term

    def add_to(self, matrix: Tensor, layout: Layout) -> None:
        """Add the term to a dense matrix over the parameters of ``layout``."""
        for rows in self.rows(layout):
            matrix.addmm_(rows.T, rows)

    def rows(self, layout: Layout) -> Iterator[Tensor]:
        """The gradients written out over ``layout``, one row per direction and example, some at a time."""
        directions, count = len(self.noise), self.count
        step = max(1, _ROWS_AT_ONCE // directions)
        for start in range(0, count, step):
            shape = (directions, min(step, count - start), layout.size)
            rows = torch.zeros(shape, dtype=layout.dtype, device=layout.device)
            for name in self.gradients.keys() & layout.spans.keys():
                rows[..., layout.spans[name]] = (
                    self.gradients[name].select(slice(start, start + step)).dense()
                )
            yield rows.flatten(0, 1)


@dataclass(frozen=True)
class SignedDiagonals:
    """A whole batch's diagonals, flat, from an estimate that need not be positive semidefinite.

    Attributes:
        diagonal: The sum of the examples' diagonals.
        squares: The sum of their squares.
        variance: An estimate of the variance of `diagonal`.
    """

    diagonal: Tensor
    squares: Tensor
    variance: Tensor
