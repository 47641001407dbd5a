"""Sums of squares and of fourth powers of per-example gradients, each form in its cheapest way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import peak
from infometric.engine.gradients import Convolution, Gradient, Lookup, Product
from infometric.estimators.base import Noise


@dataclass(frozen=True)
class Powers:
    """Where to add powers of gradients ``g`` of shape ``(K, B, size)``.

    Attributes:
        squares: Takes the sum of ``g**2``, flat.
        fourths: Takes the sum of ``noise * g**4``, flat; None if that is not wanted.
        noise: A factor for each direction. None asks for the sum of ``(g**2).sum(0)**2`` instead.
        examples: B.
        directions: K.
    """

    squares: Tensor
    fourths: Tensor | None
    noise: Sequence[Noise] | None
    examples: int
    directions: int

    def add(self, gradient: Gradient, exponent: int) -> None:
        """Add the powers of ``gradient * 2**exponent``."""
        gradient = gradient.shifted(exponent)
        if isinstance(gradient, Product) and gradient.backward.shape[2:4] == (1, 1):
            self._add_outer(gradient)
        elif isinstance(gradient, Lookup):
            self._add_rows(gradient.coalesced())
        else:
            for examples, span, tile in tiles(gradient, self.directions, self.examples, self.squares):
                self._add_tile(tile.square_(), examples, span)

    def _add_outer(self, gradient: Product) -> None:
        """One vector per example: the powers of an outer product are outer products of powers."""
        backward, forward = gradient.backward[:, :, 0, 0], gradient.forward[0, :, 0, 0]
        size = peak(forward)
        balance = torch.exp2(torch.where(size > 0, size.log2().floor(), 0).clamp(-120, 120))
        inputs = (forward / balance).square_()
        self._add_product(self.squares, (outputs := (backward * balance).square_()).sum(0), inputs, gradient)
        if self.fourths is not None:
            self._add_product(self.fourths, self._fourths(outputs, slice(None)), inputs.square_(), gradient)

    @staticmethod
    def _add_product(total: Tensor, outputs: Tensor, inputs: Tensor, gradient: Product) -> None:
        rows, columns = (inputs, outputs) if gradient.transposed else (outputs, inputs)
        total.view(rows.shape[1], -1).addmm_(rows.T.to(total), columns.to(total))

    def _add_rows(self, gradient: Lookup) -> None:
        """An embedding: touch only the rows that occur."""
        squares, rows = gradient.values.square(), gradient.index.flatten().to(self.squares.device)
        table = (gradient.rows, gradient.grain)
        self.squares.view(table).index_add_(0, rows, squares.sum(0).flatten(0, 1).to(self.squares))
        if self.fourths is not None:
            fourths = self._fourths(squares, slice(None)).flatten(0, 1)
            self.fourths.view(table).index_add_(0, rows, fourths.to(self.fourths))

    def _add_tile(self, squares: Tensor, examples: slice, span: slice) -> None:
        squares = squares.to(self.squares)
        self.squares[span] += _total(squares.flatten(0, 1))
        if self.fourths is None:
            return
        if self.noise is not None and squares.shape[:2] == (1, 1) and isinstance(self.noise[0], float):
            self.fourths[span].addcmul_(squares[0, 0], squares[0, 0], value=self.noise[0])
        else:
            self.fourths[span] += _total(self._fourths(squares, examples))

    def _fourths(self, squares: Tensor, examples: slice) -> Tensor:
        """Each example's part of `fourths`, from squares ``(K, B, ...)`` that it may overwrite."""
        if self.noise is None:
            return _total(squares).square_()
        parts: list[Tensor] = []
        for square, noise in zip(squares, self.noise, strict=True):
            if isinstance(noise, Tensor):
                parts.append(
                    square.square_().mul_(noise[examples].to(square).view(-1, *[1] * (square.ndim - 1)))
                )
            elif noise:
                parts.append(square.square_().mul_(noise))
        return sum(parts[1:], parts[0])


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
    width = min(size, max(1, room // directions // gradient.grain) * gradient.grain)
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
