"""Accumulators for linear combinations ``sum of c g`` of the per-example gradients ``g = J^T z``.

The matrix is ``G = mean of g g^T``. So with the coefficients ``c = g . v``, the combination is the product
``G v``, and with standard normal ones it is a random vector whose covariance is ``G``. An implicit metric
goes through the data once with one of these accumulators for each such request.

In the shapes, K vectors ``z`` are backpropagated for each of B examples, and P is the number of parameters.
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
    """Accumulates ``count`` linear combinations of the gradients, as the sum ``"rows"`` ``(count, P)``."""

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        self.sum("rows", [count, layout.size])

    @abstractmethod
    def coefficients(self, chunk: GradientChunk, out: Tensor) -> Tensor:
        """Write a chunk's coefficients into the zeros ``out (count, K, B)``, and return that."""

    def update(self, chunk: GradientChunk) -> None:
        rows = self.sums["rows"].buffer
        coefficients = self.coefficients(chunk, rows.new_zeros(len(rows), chunk.directions, chunk.count))
        for examples, columns, gradients in self._tiles(chunk, rows):
            columns.addmm_(coefficients[..., examples].flatten(1), gradients)

    def _tiles(self, chunk: GradientChunk, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Materialise a chunk's gradients in tiles, each beside the same n columns of ``rows (count, P)``.

        Yields:
            A range of b examples, a view ``(count, n)`` of ``rows``, and the gradients ``(K * b, n)``.
        """
        for name, gradient in chunk.gradients.items():
            columns = rows[:, self.layout.spans[name]]
            for examples, span, tile in gradient.tiles(columns[0]):
                yield examples, columns[:, span], tile.flatten(0, 1).to(columns)


class RandomCombinations(Combinations):
    """Random vectors whose covariance is the matrix, from independent standard normal coefficients."""

    def __init__(self, layout: Layout, count: int, seed: int) -> None:
        super().__init__(layout, count)
        self._seed = seed

    def open_batch(self, step: Step) -> None:
        self._generator = keyed_generator(self.layout.device, self._seed, step.generator.initial_seed())
        super().open_batch(step)

    def coefficients(self, chunk: GradientChunk, out: Tensor) -> Tensor:
        return out.normal_(generator=self._generator)


class GradientProducts(Combinations):
    """Products with the vectors ``rows (count, P)``, from per-example gradients. Slow, but general."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, len(rows))
        self.rows = rows

    def fixed_tensors(self) -> list[Tensor]:
        return [self.rows]

    def coefficients(self, chunk: GradientChunk, out: Tensor) -> Tensor:
        for examples, columns, gradients in self._tiles(chunk, self.rows):
            out[..., examples] += (columns @ gradients.T).view(*out.shape[:2], -1)
        return out


class TangentProducts(GradientProducts):
    """Products with the vectors ``rows``, from ``c = z . J v`` with ``J v`` by forward-mode autodiff.

    No per-example gradient is formed: `TangentEvaluation.add_products` adds straight to `totals`.
    """

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, rows)
        self.sum("energies", [len(rows)], torch.float64)

    def totals(self) -> tuple[Tensor, Tensor]:
        """The sums of the products ``(count, P)``, and of the squared coefficients ``(count,)``."""
        return self.sums["rows"].buffer, self.sums["energies"].buffer
