"""One sweep's worth of ``sum of c J^T z`` over the estimator's vectors ``z``, for coefficients ``c``.

With ``c = z . J v`` that is the product ``G v``; with normal ``c`` it is a draw whose covariance is ``G``.
"""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from infometric.accumulate.checksums import ChecksumAccumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.core.layout import Layout
from infometric.core.random import keyed_generator
from infometric.estimators.base import Step


class Combinations(ChecksumAccumulator):
    """Accumulates ``count`` combinations of the per-example gradients, as the sum ``"rows"``."""

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        self.sum("rows", [count, layout.size])

    @abstractmethod
    def coefficients(self, term: GradientChunk, blank: Tensor) -> Tensor:
        """Fill ``blank``, which is ``(count, directions, examples)``."""

    def update(self, term: GradientChunk) -> None:
        rows = self.sums["rows"].head
        blank = rows.new_zeros(len(rows), len(term.noise), term.count)
        coefficients = self.coefficients(term, blank)
        for examples, own, tile in self._tiles(term, rows):
            own.addmm_(coefficients[..., examples].flatten(1), tile)

    def _tiles(self, term: GradientChunk, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Ranges of examples, some columns of ``rows``, and the gradients there as ``(K * B, columns)``."""
        for name, gradient in term.gradients.items():
            own = rows[:, self.layout.spans[name]]
            for examples, span, tile in gradient.tiles(own[0]):
                yield examples, own[:, span], tile.flatten(0, 1).to(own)


class RandomCombinations(Combinations):
    """Independent normal coefficients."""

    def __init__(self, layout: Layout, count: int, seed: int) -> None:
        super().__init__(layout, count)
        self._seed = seed

    def open_batch(self, step: Step) -> None:
        self._generator = keyed_generator(self.layout.device, self._seed, step.generator.initial_seed())
        super().open_batch(step)

    def coefficients(self, term: GradientChunk, blank: Tensor) -> Tensor:
        return blank.normal_(generator=self._generator)


class GradientProducts(Combinations):
    """Products with ``rows`` by way of per-example gradients: slow, but open to every model."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, len(rows))
        self.rows = rows

    def givens(self) -> list[Tensor]:
        return [self.rows]

    def coefficients(self, term: GradientChunk, blank: Tensor) -> Tensor:
        for examples, own, tile in self._tiles(term, self.rows):
            blank[..., examples] += (own @ tile.T).view(*blank.shape[:2], -1)
        return blank


class TangentProducts(GradientProducts):
    """The same with ``J v`` from forward mode. The engine adds to its `totals` from directions alone."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, rows)
        self.sum("energies", [len(rows)], torch.float64)

    def totals(self) -> tuple[Tensor, Tensor]:
        """The sums of the products, and of the coefficients' squares."""
        return self.sums["rows"].head, self.sums["energies"].head
