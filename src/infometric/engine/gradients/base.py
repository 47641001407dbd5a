"""What every form of per-example gradients can do, and the form that is written out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Self

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import accumulation_dtype, ldexp
from infometric.core.sums import FlatSum
from infometric.engine.powers import PowerSums

Peak = Callable[[Tensor], float]  # gives the largest magnitude in one of a gradient's tensors
Stack = tuple[int, int, int]  # matrices, rows and columns


class Gradient(ABC):
    """Per-example gradients of one parameter."""

    @property
    @abstractmethod
    def alignment(self) -> int:
        """What the ends of a span given to `dense` must be multiples of."""

    @property
    def patch_size(self) -> int:
        """About how many numbers `dense` needs on the way, for each example."""
        return 0

    @property
    def tensors(self) -> list[Tensor]:
        """The floating-point tensors that it is made of, one of shape ``(K, B, ...)`` first."""
        return [part for part in vars(self).values() if isinstance(part, Tensor) and part.is_floating_point()]

    @abstractmethod
    def dense(self, span: slice = slice(None)) -> Tensor:
        """A span of the flat gradients as a new tensor in float32 or wider, ``(K, B, length)``."""

    @abstractmethod
    def select(self, examples: slice) -> Self:
        """Some of the examples."""

    @abstractmethod
    def bound(self, peak: Peak) -> float:
        """An upper bound on every entry's magnitude, given the largest magnitude in each of `tensors`."""

    @abstractmethod
    def shifted(self, exponent: int) -> Self:
        """The gradients times ``2**exponent``."""

    def join(self, uses: list["Gradient"]) -> "Gradient | None":
        """The sum of ``uses``, among which this is, if its form can hold that."""
        return None

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """Add their powers to flat sums, in units that they fit. A form with a cheaper way overrides this.

        Returns:
            With ``fourths``, the totals of the squares behind them, ``(powers.count, B)``, in those units.
        """
        like, dtype = self.tensors[0], squares.head.dtype
        totals = None if fourths is None else like.new_zeros(powers.count, like.shape[1], dtype=dtype)
        tiles = self.shifted(-squares.exponent // 2).tiles(like.new_empty(()).expand(len(squares.head)))
        for span, column in groupby(tiles, itemgetter(1)):
            with (
                squares.adding(span, like.device) as own,
                fourths.adding(span, like.device) if fourths else nullcontext() as own_fourths,
            ):
                for examples, _, tile in column:
                    powers.add_tile(tile.to(dtype), examples, own, own_fourths, totals)
        return totals

    def margins(self, shape: Stack, exponent: int, peak: Peak) -> tuple[Tensor, Tensor]:
        """The sums of the squares along the rows and along the columns of a stack of matrices of ``shape``.

        They are ``(K, B, stack, rows)`` and ``(K, B, stack, columns)``, for gradients times ``2**exponent``.
        """
        like, (stack, height, width) = self.tensors[0], shape
        rows = like.new_zeros(*like.shape[:2], stack * height, dtype=accumulation_dtype(like.dtype))
        columns = rows.new_zeros(*like.shape[:2], stack, width)
        for examples, span, tile in self.shifted(exponent).tiles(
            like.new_empty(()).expand(math.prod(shape)), width
        ):
            tile, first = tile.square_().unflatten(2, (-1, width)), span.start // width
            rows[:, examples, first : first + tile.shape[2]] = tile.sum(3)
            for matrix in range(first // height, (first + tile.shape[2] - 1) // height + 1):
                own = slice(max(0, matrix * height - first), (matrix + 1) * height - first)
                columns[:, examples, matrix] += tile[:, :, own].sum(2)
        return rows.unflatten(2, (stack, height)), columns

    def tiles(self, like: Tensor, grain: int = 1) -> Iterator[tuple[slice, slice, Tensor]]:
        """Write them out in tiles that fit the cache: ranges of examples and of entries, and their values.

        ``like`` is a flat tensor of the parameter's size, on the device of the work. The ranges of entries
        end on multiples of ``grain``. A tile may be written to, and is gone when the next is made.
        """
        (directions, examples), room, size = self.tensors[0].shape[:2], tile_size(like.device), len(like)
        spans, grain = math.ceil(size * directions / room), math.lcm(grain, self.alignment)
        width = math.ceil(size / spans / grain) * grain
        height = max(1, room // (directions * width + self.patch_size // 4))
        parts = [
            (rows := slice(first, first + height), self.select(rows)) for first in range(0, examples, height)
        ]
        for start in range(0, size, width):
            span = slice(start, start + width)
            for rows, part in parts:
                yield rows, span, part.dense(span)


@dataclass(frozen=True)
class DenseGradient(Gradient):
    """Gradients written out as ``values`` of shape ``(K, B, size)``.

    Those of a bias have the `mark` of the tensor ``(K, B, T, size)`` that they are the ``sum_of``.
    """

    values: Tensor
    sum_of: Hashable = None
    alignment = 1

    def dense(self, span: slice = slice(None)) -> Tensor:
        return self.values[..., span].clone(memory_format=torch.contiguous_format)

    def select(self, examples: slice) -> Self:
        return type(self)(self.values[:, examples])

    def bound(self, peak: Peak) -> float:
        return peak(self.values)

    def shifted(self, exponent: int) -> Self:
        return type(self)(ldexp(self.values, exponent))

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        squared = powers.of(self.values)
        for running, rows, factor in squared.parts(squares, fourths):
            with running.adding(slice(None), rows.device) as total:
                total.add_(rows.sum(0), alpha=factor)
        return None if fourths is None else squared.totals(squares)
