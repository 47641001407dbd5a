"""Per-example gradients of an embedding table, which are zero outside the rows that were looked up."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from infometric.core.numerics import ldexp, upcast
from infometric.core.sums import FlatSum, duplicate_representatives
from infometric.engine.gradients.base import Gradient, StackShape
from infometric.engine.powers import AbsMaxOf, PowerSums


@dataclass(frozen=True)
class EmbeddingGradient(Gradient):
    """The gradients of a table ``(num_rows, width)``, as the rows that each example adds to it.

    There are K backward passes and B examples, and each example looks up a row at each of T positions.

    Attributes:
        values: The gradient at each position's looked-up row, ``(K, B, T, width)``.
        index: The row of the table at each position, ``(B, T)``. An example may repeat a row.
        num_rows: The number of rows in the table.
    """

    values: Tensor
    index: Tensor
    num_rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", upcast(self.values))

    @property
    def alignment(self) -> int:
        """The table's width."""
        return self.values.shape[-1]

    def dense(self, span: slice = slice(None)) -> Tensor:
        start, stop, _ = span.indices(self.num_rows * self.alignment)
        return self.add_to(self.values.new_zeros(*self.values.shape[:2], stop - start), span)

    def add_to(self, tile: Tensor, span: slice) -> Tensor:
        """Add a span of the gradients to a contiguous ``tile (K, B, length)`` in place, and return it."""
        width = self.alignment
        height = tile.shape[-1] // width
        rows = self.index - (span.start or 0) // width
        in_span = (rows >= 0) & (rows < height)

        # Rows outside the span add zeros to its first row. Dropping them would synchronise with the host.
        example_offsets = height * torch.arange(len(rows), device=rows.device)[:, None]
        rows = rows * in_span + example_offsets
        values = (self.values * in_span[..., None]).flatten(1, 2)
        tile.view(len(tile), -1, width).index_add_(1, rows.flatten(), values)
        return tile

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """See `Gradient.add_powers`. Only the rows that were looked up are touched."""
        scaled = powers.powers(self.coalesced().values.flatten(2), self.bound(powers.absmax))
        self._add_rows(squares, *scaled.squares(squares))
        if fourths is None:
            return None

        self._add_rows(fourths, *scaled.fourths(fourths))
        return scaled.traces(squares)

    def margins(self, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
        if shape != (1, self.num_rows, self.alignment):
            return super().margins(shape, absmax)

        squares = self.coalesced().values.square_()
        position_sums = squares.sum(3)
        row_sums = position_sums.new_zeros(*position_sums.shape[:2], self.num_rows)
        row_sums.scatter_add_(2, self.index.expand_as(position_sums), position_sums)
        return row_sums[:, :, None], squares.sum(2, keepdim=True)

    def coalesced(self) -> Self:
        """The same gradients in new ``values``, which can be squared position by position.

        Where an example repeats a row, one of those positions holds their sum, and the others are zero.
        """
        batch_size, positions = self.index.shape
        example_offsets = positions * torch.arange(batch_size, device=self.index.device)[:, None]
        targets = duplicate_representatives(self.index) + example_offsets

        values = self.values.flatten(1, 2)
        summed = values.new_zeros(values.shape)
        if values.is_cuda:  # where index_add_ adds by atomics, in an order that varies
            summed.transpose(0, 1).index_put_((targets.flatten(),), values.transpose(0, 1), accumulate=True)
        else:
            summed.index_add_(1, targets.flatten(), values)
        return replace(self, values=summed.view(self.values.shape))

    def select(self, examples: slice) -> Self:
        return replace(self, values=self.values[:, examples], index=self.index[examples])

    def bound(self, absmax: AbsMaxOf) -> float:
        return absmax(self.values) * self.index.shape[1]

    def times_power_of_two(self, exponent: int) -> Self:
        return replace(self, values=ldexp(self.values, exponent))

    def _add_rows(self, target: FlatSum, values: Tensor, alpha: float) -> None:
        target.add_rows(self.index.flatten(), values.view(-1, self.alignment), alpha)
