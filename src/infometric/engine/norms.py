"""Cheap statistics of per-example gradients, for the pilot pass of the adaptive estimator.

The *pilot pass* is a trial backward pass that shows how much each example matters (see `schedules.pilot`).
For each of the B examples, it needs to know how large the Fisher diagonal ``g**2`` is, and roughly where in
the parameter it lies. That must cost less than summing the diagonals. For a linear layer on vectors, the
gradient is ``g = outer(grad_output, input)``, so

    (g**4).sum() = (grad_output**4).sum() * (input**4).sum()

takes ``out + in`` operations in place of ``out * in``. Sums over the examples are likewise kept only as their
row and column sums, in a `RankOne`. Other forms of gradient are materialised tile by tile.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.numerics import upcast
from infometric.engine.gradients import DenseGradient, EmbeddingGradient, Gradient, LinearGradient
from infometric.engine.powers import AbsMaxOf, memory_key, scaled_square

_SCALED_EXPONENT = 12  # tensors are scaled to just below 2**12, so that float32 holds sums of eighth powers
_MAX_EXACT_SIZE = 2**16  # the squares of a weight with up to this many elements are summed exactly


class RankOne(NamedTuple):
    """A rank-one approximation of a non-negative matrix: ``outer(rows / rows.sum(), columns)``.

    The approximation has the same row and column sums as the matrix, and is zero only where the matrix is.

    Attributes:
        rows: The row sums, up to a factor. None if ``columns`` is the whole matrix, flattened.
        columns: The column sums.
    """

    rows: Tensor | None
    columns: Tensor


class GradientNorms(NamedTuple):
    """Statistics of one parameter's gradients ``g (B, elements)`` from one direction (backward pass).

    Attributes:
        exponent: The statistics are those of ``g / 2**exponent``.
        fourths: Each example's sum of ``g**4``, which is the squared norm of its diagonal, ``(B,)``.
        squares: The weighted sum of ``g**2`` over the examples.
    """

    exponent: int
    fourths: Tensor
    squares: RankOne


class NormMeter:
    """Computes the `GradientNorms` of each parameter of one `GradientChunk`, which must have one direction.

    Args:
        weights: Each example's weight in the sum of squares, ``(B,)``.
        absmax: Returns the largest magnitude in a tensor of the gradients.
    """

    def __init__(self, weights: Tensor, absmax: AbsMaxOf) -> None:
        self._weights = weights
        self._weights_by_device: dict[torch.device, Tensor] = {}
        self._absmax = absmax
        self._cache: dict[Hashable, _VectorPowers] = {}

    def __call__(self, gradient: Gradient, size: int) -> GradientNorms:
        """The statistics of a parameter with ``size`` elements."""
        if isinstance(gradient, DenseGradient):
            return self._of_vectors(self._cached_powers(gradient.values))
        if isinstance(gradient, LinearGradient) and gradient.is_outer_product:
            rows, columns = gradient.factors
            return self._of_outer_products(self._cached_powers(rows), self._cached_powers(columns))
        return self._of_tiles(gradient, size)

    def _weights_like(self, like: Tensor) -> Tensor:
        """The weights in a tensor's dtype and on its device. Each copy to a device is a wait."""
        if like.device not in self._weights_by_device:
            self._weights_by_device[like.device] = self._weights.to(like.device)
        return self._weights_by_device[like.device].to(like.dtype)

    def _cached_powers(self, values: Tensor) -> "_VectorPowers":
        """The powers of ``values (1, B, ...)``. A layer's weight and bias share those of ``grad_output``."""
        key = memory_key(values)
        if key not in self._cache:
            self._cache[key] = _VectorPowers(values.flatten(2)[0], self._absmax(values))
        return self._cache[key]

    def _of_vectors(self, powers: "_VectorPowers") -> GradientNorms:
        squares = self._weights_like(powers.squares) @ powers.squares
        return GradientNorms(powers.exponent, powers.fourths, RankOne(rows=None, columns=squares))

    def _of_outer_products(self, rows: "_VectorPowers", columns: "_VectorPowers") -> GradientNorms:
        """The norm of an outer product is the product of its factors' norms."""
        weights = self._weights_like(rows.squares)
        if rows.squares.shape[1] * columns.squares.shape[1] <= _MAX_EXACT_SIZE:
            squares = RankOne(rows=None, columns=((rows.squares.T * weights) @ columns.squares).flatten())
        else:
            row_sums = (weights * columns.squares.sum(1)) @ rows.squares
            column_sums = (weights * rows.squares.sum(1)) @ columns.squares
            squares = RankOne(row_sums, column_sums)

        return GradientNorms(rows.exponent + columns.exponent, rows.fourths * columns.fourths, squares)

    def _of_tiles(self, gradient: Gradient, size: int) -> GradientNorms:
        """The statistics of any form, viewed as a matrix whose rows are as long as its ``alignment``."""
        exponent = math.frexp(gradient.bound(self._absmax))[1] - _SCALED_EXPONENT
        template = upcast(gradient.tensors[0].new_empty(0))  # for its dtype and device
        weights = self._weights_like(template)
        width = gradient.alignment

        fourths = torch.zeros_like(weights)
        squares = RankOne(template.new_zeros(size // width), template.new_zeros(width))
        for examples, rows, tile in _row_tiles(gradient, template.new_empty(1).expand(size)):
            tile = scaled_square(tile, -exponent)
            _add_margins(squares, weights[examples], rows, tile)
            fourths[examples] += tile.square_().sum((1, 2))
        return GradientNorms(exponent, fourths, squares)


class _VectorPowers:
    """The powers of one vector for each example, ``values (B, n)``.

    Attributes:
        exponent: The powers are those of ``values / 2**exponent``.
        squares: The squares, ``(B, n)``.
        fourths: Each example's sum of fourth powers, ``(B,)``.
    """

    def __init__(self, values: Tensor, absmax: float) -> None:
        self.exponent = math.frexp(absmax)[1] - _SCALED_EXPONENT
        self.squares = scaled_square(values, -self.exponent)
        self.fourths = torch.linalg.vector_norm(self.squares, dim=1).square_()


def _row_tiles(gradient: Gradient, like: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Materialise one direction's gradients, some whole rows of the parameter at a time.

    Yields:
        A range of b examples, the numbers ``(b, R)`` of the rows, and their values ``(b, R, width)``.
    """
    if isinstance(gradient, EmbeddingGradient):  # only the rows that were looked up
        coalesced = gradient.coalesced()
        yield slice(None), coalesced.index, coalesced.values[0]
        return

    width = gradient.alignment
    for examples, span, flat in gradient.tiles(like):
        tile = flat[0].unflatten(1, (-1, width))
        rows = torch.arange(tile.shape[1], device=tile.device) + span.start // width
        yield examples, rows.expand(len(tile), -1), tile


def _add_margins(total: RankOne, weights: Tensor, rows: Tensor, tile: Tensor) -> None:
    """Add the row and column sums of a ``tile (b, R, width)`` to ``total``, with ``weights (b,)``."""
    assert total.rows is not None
    row_sums = tile.sum(2)
    total.rows.index_add_(0, rows.flatten(), (weights[:, None] * row_sums).flatten())
    total.columns.addmv_(tile.flatten(0, 1).T, weights[:, None].expand_as(row_sums).flatten())
