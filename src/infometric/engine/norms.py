"""How large each example's squared gradient is, and roughly where it lies, short of summing a diagonal."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.numerics import ldexp, upcast
from infometric.engine.gradients import DenseGradient, EmbeddingGradient, Gradient, LinearGradient
from infometric.engine.powers import identity

_PEAK = 12  # tensors are scaled to peak at this power of two, so that float32 holds sums of eighth powers
_SMALL = 2**16  # entries, up to which a weight's squares are summed in full


class RankOne(NamedTuple):
    """Stands for the flat matrix ``outer(rows / rows.sum(), columns)``; for ``columns`` if there are no rows.

    That has the same sums along both axes as the matrix that it outlines, and is zero only where that is.
    """

    rows: Tensor | None
    columns: Tensor


class GradientNorms(NamedTuple):
    """What one direction's gradients ``g`` of one parameter show, in units of ``2**exponent``.

    Attributes:
        fourths: Each example's sum of ``g**4``, which is the squared norm of its diagonal.
        squares: The weighted sum of ``g**2`` over the examples.
        shares: The sum of ``g**4`` over the examples, each scaled to a total of one.
    """

    exponent: int
    fourths: Tensor
    squares: RankOne
    shares: RankOne


class NormMeter:
    """Finds the `GradientNorms` of the gradients of one direction.

    Args:
        weights: Each example's weight in the sum of squares.
        peak: Gives the largest magnitude in a tensor of the gradients.
    """

    def __init__(self, weights: Tensor, peak: Callable[[Tensor], float]) -> None:
        self._weights, self._peak = weights, peak
        self._known: dict[Hashable, _Vectors] = {}

    def __call__(self, gradient: Gradient, size: int) -> GradientNorms:
        """Those of a parameter with ``size`` entries."""
        if isinstance(gradient, DenseGradient):
            own = self._vectors(gradient.values)
            squares = self._weights.to(own.squares) @ own.squares
            return GradientNorms(own.exponent, own.fourths, RankOne(None, squares), RankOne(None, own.shares))
        if isinstance(gradient, LinearGradient) and gradient.backward.shape[2:4] == (1, 1):
            return self._of_outer_products(*map(self._vectors, gradient.sides))
        exponent = math.frexp(gradient.bound(self._peak))[1] - _PEAK
        return self._of_tiles(gradient, size, exponent)

    def _vectors(self, values: Tensor) -> "_Vectors":
        """A layer's weight and bias share the gradient at its output."""
        if (key := identity(values)) not in self._known:
            self._known[key] = _Vectors(values.flatten(2)[0], self._peak(values))
        return self._known[key]

    def _of_outer_products(self, rows: "_Vectors", columns: "_Vectors") -> GradientNorms:
        """The norm of an outer product is the product of its sides' norms."""
        weights = self._weights.to(rows.squares)
        if rows.squares.shape[1] * columns.squares.shape[1] <= _SMALL:
            squares = RankOne(None, ((rows.squares.T * weights) @ columns.squares).flatten())
        else:
            squares = RankOne(
                (weights * columns.squares.sum(1)) @ rows.squares,
                (weights * rows.squares.sum(1)) @ columns.squares,
            )
        shares = RankOne(rows.shares, columns.shares)
        return GradientNorms(
            rows.exponent + columns.exponent, rows.fourths * columns.fourths, squares, shares
        )

    def _of_tiles(self, gradient: Gradient, size: int, exponent: int) -> GradientNorms:
        """Any form, as a matrix whose rows have the length of its grain."""
        like = upcast(gradient.tensors[0].new_empty(0))
        weights, width = self._weights.to(like), gradient.alignment
        fourths = torch.zeros_like(weights)
        squares, shares = (RankOne(like.new_zeros(size // width), like.new_zeros(width)) for _ in range(2))

        def add(outline: RankOne, factors: Tensor, index: Tensor, tile: Tensor, sums: Tensor) -> None:
            assert outline.rows is not None
            outline.rows.index_add_(0, index.flatten(), (factors[:, None] * sums).flatten())
            outline.columns.addmv_(tile.flatten(0, 1).T, factors[:, None].expand_as(sums).flatten())

        for examples, index, tile, part in _tiles(gradient, like.new_empty(1).expand(size)):
            tile = _scaled_square(tile, -exponent)
            add(squares, weights[examples], index, tile, tile.sum(2))
            sums = tile.square_().sum(2)
            fourths[examples] += (totals := sums.sum(1))
            add(shares, part * _inverse(totals), index, tile, sums)
        return GradientNorms(exponent, fourths, squares, shares)


class _Vectors:
    """The powers of a vector for each example, ``(B, n)``, in units of ``2**exponent``."""

    def __init__(self, values: Tensor, peak: float) -> None:
        self.exponent = math.frexp(peak)[1] - _PEAK
        self.squares = _scaled_square(values, -self.exponent)
        fourths = self.squares.square()
        self.fourths = fourths.sum(1)
        self.shares = _inverse(self.fourths) @ fourths


def _tiles(gradient: Gradient, like: Tensor) -> Iterable[tuple[slice, Tensor, Tensor, float]]:
    """Examples, the numbers ``(B, R)`` of some rows, their values, and their part of the whole."""
    if isinstance(gradient, EmbeddingGradient):
        lookup = gradient.coalesced()
        yield slice(None), lookup.index, lookup.values[0], 1.0
        return
    for examples, span, flat in gradient.tiles(like):
        tile = flat[0].unflatten(1, (-1, gradient.alignment))
        index = torch.arange(tile.shape[1], device=tile.device) + span.start // gradient.alignment
        yield examples, index.expand(len(tile), -1), tile, flat.shape[2] / len(like)


def _scaled_square(values: Tensor, exponent: int) -> Tensor:
    values = upcast(values)
    if abs(exponent) > 50:
        values, exponent = ldexp(values, exponent), 0
    return torch.addcmul(values.new_zeros(()), values, values, value=4.0**exponent)


def _inverse(totals: Tensor) -> Tensor:
    return totals.clamp_min(2**8 * torch.finfo(totals.dtype).tiny).reciprocal_()
