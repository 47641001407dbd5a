"""The interface of every form of per-example gradients, and the simplest form, `DenseGradient`.

A *form* is a subclass of `Gradient`. It represents a tensor ``(K, B, P)``, usually without holding it: K
*directions*, which are the vectors that were backpropagated from the model's output, B examples, and the P
elements of the flattened parameter. A *span* is a slice of the P elements, and a *tile* is a span of some
examples' gradients as a real tensor.

A form must be able to materialise any aligned span. The reductions here are written in terms of that, one
tile at a time, and a form overrides those for which it has a cheaper way.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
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
from infometric.engine.powers import AbsMaxOf, PowerSums

StackShape = tuple[int, int, int]  # a parameter viewed as a stack of matrices: (matrices, rows, columns)
Tile = tuple[slice, slice, Tensor]  # a range of b examples, a span of n elements, and the gradients (K, b, n)


class Gradient(ABC):
    """Per-example gradients of one parameter, which represent a tensor ``(K, B, P)``."""

    @property
    @abstractmethod
    def alignment(self) -> int:
        """The ends of a span that is given to `dense` must be multiples of this, such as a row's length."""

    @property
    def patch_size(self) -> int:
        """About how many elements of temporary memory `dense` needs for each example."""
        return 0

    @property
    def tensors(self) -> list[Tensor]:
        """The floating-point tensors that the form is made of. The first has the shape ``(K, B, ...)``."""
        fields = vars(self).values()
        return [value for value in fields if isinstance(value, Tensor) and value.is_floating_point()]

    @property
    def elements(self) -> int:
        """How many elements the form's own tensors hold."""
        return sum(value.numel() for value in vars(self).values() if isinstance(value, Tensor))

    @property
    def device(self) -> torch.device:
        """Where the gradients are."""
        return next(value.device for value in vars(self).values() if isinstance(value, Tensor))

    @abstractmethod
    def dense(self, span: slice = slice(None)) -> Tensor:
        """Materialise a span of the P elements, as a new tensor ``(K, B, length)`` in float32 or wider."""

    @abstractmethod
    def select(self, examples: slice) -> Self:
        """The gradients of some of the examples."""

    @abstractmethod
    def bound(self, absmax: AbsMaxOf) -> float:
        """An upper bound on every element's magnitude, given the largest magnitude in each of `tensors`."""

    @abstractmethod
    def times_power_of_two(self, exponent: int) -> Self:
        """The gradients times ``2**exponent``."""

    def trimmed(self) -> Self:
        """The same gradients, without any parts that are zero and can be dropped cheaply."""
        return self

    def merge(self, uses: list["Gradient"]) -> "Gradient | None":
        """The sum of ``uses``, which include this one, if this form can represent it. Otherwise None."""
        return None

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """Add the gradients' squares and fourth powers to running sums ``(P,)``, as `PowerSums` defines them.

        Each sum is stored divided by ``2**exponent``. The caller must have set that so that the powers fit.

        Returns:
            With ``fourths``, the *traces* ``(noisy, B)``: the sum of squares over the P elements, for each
            entry of `PowerSums.noise_by_direction` and each example, scaled like ``squares``. Otherwise None.
        """
        template = self.tensors[0]
        device = template.device
        dtype = squares.buffer.dtype
        traces = Traces(template.shape[1])

        scaled = self.times_power_of_two(-squares.exponent // 2)
        tiles = scaled.tiles(template.new_empty(()).expand(len(squares.buffer)))
        for span, tiles_of_span in groupby(tiles, itemgetter(1)):
            with (
                squares.adding(span, device) as span_squares,
                nullcontext() if fourths is None else fourths.adding(span, device) as span_fourths,
            ):
                for examples, _, tile in tiles_of_span:
                    tile_traces = powers.add_tile(tile.to(dtype), examples, span_squares, span_fourths)
                    if tile_traces is not None:
                        traces.add(examples, tile_traces[..., 0])
        return traces.total

    def margins(self, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
        """The row and column sums of the squared gradients, viewed as a stack of this ``shape``.

        They need no scaling, since a square that float32 cannot hold has no place in the result either. Only
        a form that squares its factors separately must ask ``absmax``, and so wait for the host.

        Returns:
            Tensors ``(K, B, matrices, rows)`` and ``(K, B, matrices, columns)``.
        """
        matrices, height, width = shape
        template = self.tensors[0]
        directions, batch_size = template.shape[:2]
        if directions * batch_size * (math.prod(shape) + self.patch_size) <= tile_size(template.device):
            return _margins_of(self.dense().square_(), shape)

        dtype = accumulation_dtype(template.dtype)
        row_sums = template.new_zeros(directions, batch_size, matrices * height, dtype=dtype)
        column_sums = template.new_zeros(directions, batch_size, matrices, width, dtype=dtype)

        flat = template.new_empty(()).expand(math.prod(shape))
        for examples, span, tile in self.tiles(flat, width):
            tile = tile.square_().unflatten(2, (-1, width))
            start = span.start // width  # the tile's rows, counted through the whole stack
            stop = start + tile.shape[2]
            row_sums[:, examples, start:stop] = tile.sum(3)
            for matrix in range(start // height, (stop - 1) // height + 1):
                rows_in_tile = slice(max(0, matrix * height - start), (matrix + 1) * height - start)
                column_sums[:, examples, matrix].add_(tile[:, :, rows_in_tile].sum(2))
        return row_sums.unflatten(2, (matrices, height)), column_sums

    def tiles(self, like: Tensor, alignment: int = 1) -> Iterator[Tile]:
        """Materialise the gradients in tiles that fit the cache. All the tiles of one span come together.

        A tile may be overwritten by the caller, and is valid only until the next one is made. A form may
        leave out tiles that are all zero.

        Args:
            like: A tensor ``(P,)`` on the device of the work. Its values are not read.
            alignment: The spans end on multiples of this.
        """
        return self.tiles_within(slice(0, len(like)), alignment)

    def tiles_within(self, whole: slice, alignment: int = 1) -> Iterator[Tile]:
        """`tiles` for one aligned span, in the way that serves every form."""
        directions, batch_size = self.tensors[0].shape[:2]
        size = whole.stop - whole.start
        capacity = tile_size(self.device)
        alignment = math.lcm(alignment, self.alignment)

        num_spans = math.ceil(size * directions / capacity)
        span_length = math.ceil(size / num_spans / alignment) * alignment
        examples_per_tile = max(1, capacity // (directions * span_length + self.patch_size // 4))

        selections = []
        for first in range(0, batch_size, examples_per_tile):
            examples = slice(first, first + examples_per_tile)
            selections.append((examples, self.select(examples).trimmed()))

        for start in range(whole.start, whole.stop, span_length):
            span = slice(start, min(start + span_length, whole.stop))
            for examples, selected in selections:
                yield examples, span, selected.dense(span)


@dataclass(frozen=True)
class DenseGradient(Gradient):
    """Materialised per-example gradients.

    Attributes:
        values: The gradients, ``(K, B, P)``.
        sum_of: For a bias, the `view_key` of the ``grad_output (K, B, T, P)`` that was summed over each
            example's T positions, such as tokens. Kronecker factors use it to match a bias with its weight.
    """

    values: Tensor
    sum_of: Hashable = None
    alignment = 1

    def dense(self, span: slice = slice(None)) -> Tensor:
        return self.values[..., span].clone(memory_format=torch.contiguous_format)

    def select(self, examples: slice) -> Self:
        return type(self)(self.values[:, examples])

    def bound(self, absmax: AbsMaxOf) -> float:
        return absmax(self.values)

    def times_power_of_two(self, exponent: int) -> Self:
        return type(self)(ldexp(self.values, exponent))

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        scaled = powers.cached_powers(self.values)
        _add_examples(squares, *scaled.squares(squares))
        if fourths is None:
            return None

        _add_examples(fourths, *scaled.fourths(fourths))
        return scaled.traces(squares)

    def margins(self, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
        return _margins_of(self.values.square(), shape)


class Traces:
    """Adds up the traces ``(noisy, b)`` of tiles, for all the B examples.

    Attributes:
        total: The sum ``(noisy, B)``; None before the first tile.
    """

    def __init__(self, batch_size: int) -> None:
        self.total: Tensor | None = None
        self._batch_size = batch_size

    def add(self, examples: slice, traces: Tensor) -> None:
        if self.total is None and traces.shape[1] == self._batch_size:
            self.total = traces
            return
        if self.total is None:
            self.total = traces.new_zeros(len(traces), self._batch_size)
        self.total[:, examples].add_(traces)


def _margins_of(squares: Tensor, shape: StackShape) -> tuple[Tensor, Tensor]:
    """`Gradient.margins`, from materialised ``squares (K, B, P)``."""
    stack = squares.unflatten(2, shape)
    row_sums = stack[..., 0] if shape[2] == 1 else stack.sum(4)
    return row_sums, stack.sum(3)


def _add_examples(target: FlatSum, values: Tensor, alpha: float) -> None:
    """Add ``alpha`` times the sum of ``values (B, P)`` over the examples."""
    with target.adding(slice(None), values.device) as total:
        total.add_(values.sum(0), alpha=alpha)
