"""Sums of squares and of fourth powers of per-example gradients, each form in its cheapest way."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import shifted
from infometric.core.sums import RunningSum
from infometric.engine.gradients import Convolution, Explicit, Gradient, Lookup, Product
from infometric.engine.peaks import identity
from infometric.estimators.base import Noise, Squares

# Before they are squared, the two sides of an outer product are scaled to peak at these powers of two.
_BACKWARD_PEAK, _FORWARD_PEAK = 14, 4


class Powers:
    """Adds the powers of one term's gradients ``g``, of shape ``(K, B, size)``, to running sums.

    The squares are ``g**2``. The fourth powers are ``noise * g**4`` or, ``by_example``, the square of
    each example's ``(g**2).sum(0)``.
    """

    def __init__(self, term: Squares, by_example: bool) -> None:
        self._term, self._noise = term, None if by_example else term.noise
        self._known: dict[Hashable, _Squared] = {}

    def add(self, name: str, squares: RunningSum, fourths: RunningSum | None) -> None:
        """Add one parameter's. The sums must be in units that the gradients fit, as `Moments` keeps them."""
        gradient = self._term.gradients[name]
        if isinstance(gradient, Product) and gradient.backward.shape[2:4] == (1, 1):
            self._add_outer(gradient, squares, fourths)
        elif isinstance(gradient, Explicit):
            for total, rows, factor in self._square(gradient.values).parts(squares, fourths):
                total.add_(rows.sum(0).to(total), alpha=factor)
        elif isinstance(gradient, Lookup):  # touch only the rows that occur
            lookup = gradient.coalesced()
            squared = _Squared(lookup.values.flatten(2), self._term.peaks.bounds[name], self._noise)
            for total, rows, factor in squared.parts(squares, fourths):
                index, rows = lookup.index.flatten().to(total.device), rows.view(-1, lookup.grain).to(total)
                total.view(lookup.rows, -1).index_add_(0, index, rows, alpha=factor)
        else:
            scaled = gradient.shifted(-squares.exponent // 2)
            self._add_tiles(scaled, squares.head, None if fourths is None else fourths.head)

    def _add_outer(self, gradient: Product, squares: RunningSum, fourths: RunningSum | None) -> None:
        """One vector per example: the powers of an outer product are outer products of powers."""
        exponent = math.frexp(self._term.peaks(gradient.forward))[1] - _FORWARD_PEAK
        inputs = _scaled_square(gradient.forward.flatten(2)[0], -exponent).to(squares.head)
        parts = self._square(gradient.backward).parts(squares, fourths, exponent)
        for order, (total, outputs, factor) in enumerate(parts):
            inputs, outputs = inputs.square_() if order else inputs, outputs.to(total)
            rows, columns = (inputs, outputs) if gradient.transposed else (outputs, inputs)
            total.view(rows.shape[1], -1).addmm_(rows.T, columns, alpha=factor)

    def _square(self, values: Tensor) -> "_Squared":
        """A layer's weight and bias share the gradient at its output, which is squared once for both."""
        if (key := identity(values)) not in self._known:
            self._known[key] = _Squared(values.flatten(2), self._term.peaks(values), self._noise)
        return self._known[key]

    def _add_tiles(self, gradient: Gradient, squares: Tensor, fourths: Tensor | None) -> None:
        count = self._term.examples.stop - self._term.examples.start
        for examples, span, tile in tiles(gradient, len(self._term.noise), count, squares):
            tile = tile.to(squares)
            if fourths is None and tile.shape[:2] == (1, 1):
                squares[span].addcmul_(tile[0, 0], tile[0, 0])
                continue
            tile.square_()
            if self._noise is None:
                tile = _total(tile)[None]
            squares[span].add_(_total(tile.flatten(0, 1)))
            if fourths is None:
                continue
            for square, noise in zip(tile, self._noise or [1.0], strict=True):
                if isinstance(noise, Tensor):
                    fourths[span].addmv_(square.square_().T, noise[examples].to(square))
                elif noise and len(square) == 1:
                    fourths[span].addcmul_(square[0], square[0], value=noise)
                elif noise:
                    fourths[span].add_(square.square_().sum(0), alpha=noise)


@dataclass
class _Squared:
    """The powers of ``values (K, B, n)``, whose largest magnitude is ``peak``, for each example."""

    values: Tensor
    peak: float
    noise: tuple[Noise, ...] | None

    def parts(
        self, squares: RunningSum, fourths: RunningSum | None, exponent: int = 0
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Each sum's tensor, with the rows ``(B, n)`` and the factor to add to it.

        Args:
            squares: The sum of squares.
            fourths: The sum of fourth powers, if there is one.
            exponent: The values are to be multiplied by two to this power.
        """
        for order, running in ((2, squares), (4, fourths)):
            if running is not None:
                rows, factor = (self._squares, 1.0) if order == 2 else self._fourths
                gap = order * (self._exponent + exponent) - running.exponent
                if abs(gap) > 100:  # the factor itself would be beyond float32
                    rows, gap = shifted(rows, gap), 0
                yield running.head, rows, factor * 2.0**gap

    @cached_property
    def _exponent(self) -> int:
        return math.frexp(self.peak)[1] - _BACKWARD_PEAK

    @cached_property
    def _squares(self) -> Tensor:
        total = _scaled_square(self.values[0], -self._exponent)
        for direction in range(1, len(self.values)):  # one at a time, to stay in the cache
            _scaled_square(self.values[direction], -self._exponent, onto=total)
        return total

    @cached_property
    def _fourths(self) -> tuple[Tensor, float]:
        if self.noise is None:
            return self._squares.square(), 1.0
        rows = []
        for k, noise in enumerate(self.noise):
            if isinstance(noise, Tensor) or noise:
                alone = len(self.noise) == 1
                square = self._squares if alone else _scaled_square(self.values[k], -self._exponent)
                rows.append((square.square(), noise))
        if len(rows) == 1 and isinstance(rows[0][1], float):
            return rows[0][0], rows[0][1]
        weighted = [
            row.mul_(noise[:, None].to(row) if isinstance(noise, Tensor) else noise) for row, noise in rows
        ]
        return sum(weighted[1:], weighted[0]), 1.0


def _scaled_square(tensor: Tensor, exponent: int, onto: Tensor | None = None) -> Tensor:
    """``(tensor * 2**exponent)**2``, new or added to ``onto``; in one pass if the factor fits float32."""
    if abs(exponent) > 50:
        tensor, exponent = shifted(tensor, exponent), 0
    base = _zero(tensor.dtype, tensor.device) if onto is None else onto
    return torch.addcmul(base, tensor, tensor, value=4.0**exponent, out=onto)


@cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def tiles(
    gradient: Gradient, directions: int, examples: int, like: Tensor
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Write gradients out in tiles that fit the cache: ranges of examples and of entries, and their values.

    Args:
        gradient: The gradients.
        directions: K.
        examples: B.
        like: A flat tensor of the parameter's size, on its device.
    """
    room, size = tile_size(like.device), len(like)
    spans = math.ceil(size * directions / room)
    width = math.ceil(size / spans / gradient.grain) * gradient.grain
    cost = directions * width
    if isinstance(gradient, Convolution):
        cost += gradient.patch_size // 4
    height = max(1, room // cost)
    parts = [
        (rows := slice(first, first + height), gradient.select(rows)) for first in range(0, examples, height)
    ]
    for start in range(0, size, width):
        span = slice(start, start + width)
        for rows, part in parts:
            yield rows, span, part.dense(span)


def _total(tensor: Tensor) -> Tensor:
    return tensor[0] if len(tensor) == 1 else tensor.sum(0)
