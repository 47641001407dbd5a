"""Per-example gradients of a linear map's weight, as the two sides of outer products."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.memory import tile_size
from infometric.core.numerics import ldexp, ldexp_, upcast
from infometric.core.sums import FlatSum
from infometric.engine.gradients.base import Gradient, Peak, Stack
from infometric.engine.powers import FEW, PowerSums

_LARGE = 2**16  # entries of a matrix


@dataclass(frozen=True)
class FactoredGradient(Gradient):
    """The gradients of a linear map's weight.

    Attributes:
        backward: The gradient at the map's output, ``(K, B, ...)``.
        forward: The map's input, ``(1, B, ...)``.
        transposed: Whether the weight has the inputs on its first axis.
    """

    backward: Tensor
    forward: Tensor
    transposed: bool

    def select(self, examples: slice) -> Self:
        return replace(self, backward=self.backward[:, examples], forward=self.forward[:, examples])

    def bound(self, peak: Peak) -> float:
        terms = self.backward.shape[2:].numel() // self.outputs
        return peak(self.backward) * peak(self.forward) * terms

    def shifted(self, exponent: int) -> Self:
        if self.backward.numel() < self.forward.numel():
            return replace(self, backward=ldexp(self.backward, exponent))
        return replace(self, forward=ldexp(self.forward, exponent))

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of the map's output features."""


@dataclass(frozen=True)
class LinearGradient(FactoredGradient):
    """A sum of outer products over T places, in G separate groups.

    ``backward`` is ``(K, B, G, T, outputs)`` and ``forward`` is ``(1, B, G, T, inputs)``. They are
    multiplied in their own type, or ``in_float16``: on an accelerator, float32 is many times slower.
    """

    in_float16: bool = False

    @property
    def outputs(self) -> int:
        return self.backward.shape[2] * self.backward.shape[4]

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The factors behind the weight's rows, and behind its columns."""
        return (self.forward, self.backward) if self.transposed else (self.backward, self.forward)

    @property
    def alignment(self) -> int:
        rows, columns = self.sides
        return columns.shape[4] * (1 if rows.shape[2] == 1 else rows.shape[2] * rows.shape[4])

    def dense(self, span: slice = slice(None)) -> Tensor:
        part = slice(None)
        if self.backward.shape[2] == 1:
            start, stop, _ = span.indices(self.sides[0].shape[4] * self.alignment)
            part = slice(start // self.alignment, stop // self.alignment)
        if not self.in_float16:
            return _multiply(self.sides[0][..., part], self.sides[1]).flatten(2)
        (rows, row_units), (columns, column_units) = _narrowed(self.sides[0][..., part]), self._narrow_columns
        return _multiply(rows, columns).mul_(row_units.mT).mul_(column_units).flatten(2)

    def tiles(self, like: Tensor, grain: int = 1) -> Iterator[tuple[slice, slice, Tensor]]:
        if self.in_float16 or self.backward.shape[2] > 1 or not worth_a_tile(len(self.backward), like):
            return super().tiles(like, grain)
        rows, columns = (side[:, :, 0].unbind(1) for side in self.sides)
        return one_by_one(list(zip(range(len(rows)), rows, columns, strict=True)), grain)

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """With one vector per example, the powers of an outer product are outer products of powers."""
        if self.backward.shape[2:4] != (1, 1):
            return super().add_powers(powers, squares, fourths)
        inputs, exponent = powers.of_inputs(self.forward)
        inputs, squared = inputs.to(squares.head.dtype), powers.of(self.backward)
        totals = None if fourths is None else squared.totals(squares, exponent) * inputs.sum(1)
        for order, (running, outputs, factor) in enumerate(squared.parts(squares, fourths, exponent)):
            dtype = powers.type_of_fourths(inputs) if order else inputs.dtype
            inputs, outputs = (inputs.square_() if order else inputs).to(dtype), outputs.to(dtype)
            rows, columns = (inputs, outputs) if self.transposed else (outputs, inputs)
            for span in running.spans(width := columns.shape[1], rows.device):
                with running.adding(span, rows.device) as total:
                    own = rows[:, span.start // width : span.stop // width]
                    _add_product(total.view(-1, width), own.T, columns, factor)
        return totals

    def margins(self, shape: Stack, exponent: int, peak: Peak) -> tuple[Tensor, Tensor]:
        """Over few places, Gram matrices of the places are cheaper than the product."""
        rows, columns = self.sides
        (groups, places, height), width = rows.shape[2:], columns.shape[4]
        if (
            shape != (groups, height, width)
            or self.in_float16
            or 2 * places * (height + width) > height * width
        ):
            return super().margins(shape, exponent, peak)
        sizes = [math.frexp(peak(side))[1] for side in self.sides]
        if max(map(abs, sizes)) > 24:  # or else their Gram matrices are in range as they are
            rows, columns = ldexp(rows, -sizes[0]), ldexp(columns, -sizes[1])
            exponent += sum(sizes)
        if rows.dtype == torch.bfloat16 and places > 1:
            order = -1 if self.transposed else 1
            rows, columns = _centred(*(rows, columns)[::order])[::order]
        return _summed_squares(rows, columns, exponent), _summed_squares(columns, rows, exponent)

    @cached_property
    def _narrow_columns(self) -> tuple[Tensor, Tensor]:
        return _narrowed(self.sides[1])


def worth_a_tile(directions: int, like: Tensor) -> bool:
    """Whether to write out a matrix ``like`` this for one example at a time, with `one_by_one`.

    On a CPU, the sums over a tile of several examples cost more than the calls that it saves.
    """
    return like.is_cpu and directions <= FEW and like.numel() >= _LARGE


def one_by_one(
    examples: Sequence[tuple[int, Tensor, Tensor]], grain: int, offset: int = 0
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The tiles of a matrix that starts at ``offset``, all in the same memory.

    Each example comes with its number, and the factors ``(K or 1, T, features)`` of the rows and columns.
    """
    _, rows, columns = examples[0]
    directions, height, width = max(len(rows), len(columns)), rows.shape[2], columns.shape[2]
    spans, grain = math.ceil(directions * height * width / tile_size(rows.device)), math.lcm(grain, width)
    step = math.ceil(height * width / spans / grain) * grain // width
    memory = rows.new_empty(directions * step * width)
    factors = [
        (slice(number, number + 1), rows.mT.expand(directions, -1, -1), columns.expand(directions, -1, -1))
        for number, rows, columns in examples
    ]
    for start in range(0, height, step):
        stop = min(start + step, height)
        tile = memory[: directions * (stop - start) * width].view(directions, 1, -1)
        span = slice(offset + start * width, offset + stop * width)
        targets = tile.view(directions, -1, width).unbind()
        for example, rows, columns in factors:
            for k, target in enumerate(targets):
                torch.mm(rows[k, start:stop], columns[k], out=target)
            yield example, span, upcast(tile)


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
        return
    height = max(1, tile_size(total.device) // total.shape[1])
    for part, own in zip(total.split(height), left.split(height), strict=True):
        part.add_(own @ right, alpha=factor)


def _multiply(rows: Tensor, columns: Tensor) -> Tensor:
    if len(columns) == 1 < len(rows) <= FEW and rows[0].numel() >= _LARGE:  # which copies neither side
        product = rows.new_empty(*rows.shape[:3], rows.shape[4], columns.shape[4])
        for own, target in zip(rows, product, strict=True):
            torch.matmul(own.mT, columns[0], out=target)
        return upcast(product)
    if len(columns) == 1 < len(rows):  # one tall product: broadcasting would copy the columns K times
        tall = rows.permute(1, 2, 0, 4, 3).flatten(2, 3) @ columns[0]
        return upcast(torch.unflatten(tall, 2, (len(rows), -1)).movedim(2, 0))
    return upcast(rows.mT @ columns)


def _narrowed(side: Tensor) -> tuple[Tensor, Tensor]:
    """A side in float16, and the units of its features, in which no product leaves that type's range."""
    units = side.abs().amax(3, keepdim=True).mul_(math.sqrt(side.shape[3]) / 128)
    units.clamp_min_(torch.finfo(units.dtype).tiny)
    return (side / units).half(), units


def _centred(backward: Tensor, forward: Tensor) -> tuple[Tensor, Tensor]:
    """The sides of the same product, with the inputs' mean as a place of its own.

    Attention's keys have gradients that sum to zero, and a Gram matrix in bfloat16 has too few digits for
    a large mean to cancel.
    """
    places, mean = forward.shape[3], forward.mean(3, keepdim=True)
    spare = 8 - places % 8  # GPUs are quickest at multiples of 8
    backward, forward = (pad(side, (0, 0, 0, spare)) for side in (backward, forward))
    backward[..., places, :] = backward.sum(3)
    forward[..., :places, :] -= mean
    forward[..., places, None, :] = mean
    return backward, forward


def _summed_squares(side: Tensor, other: Tensor, exponent: int) -> Tensor:
    """The squares of ``2**exponent side^T other``, summed over the features of ``other``."""
    if side.shape[3] == 1:
        return upcast(side[..., 0, :]).square() * ldexp_(upcast(other).square().sum(4), 2 * exponent)
    gram = ldexp_(other @ other.mT, 2 * exponent)
    width = max(1, tile_size(side.device) // side.shape[:4].numel())
    sums = [upcast(gram @ part).mul_(part).sum(3) for part in side.split(width, 4)]
    return torch.cat(sums, 3).clamp_min_(0)
