"""Per-example gradients of a table, which touch only the rows that were looked up."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from infometric.core.numerics import ldexp, ldexp_, upcast
from infometric.core.sums import FlatSum, first_places
from infometric.engine.gradients.base import Gradient, Peak, Stack
from infometric.engine.powers import PowerSums


@dataclass(frozen=True)
class EmbeddingGradient(Gradient):
    """An embedding's gradients: ``values (K, B, T, width)`` added to rows ``index (B, T)`` of a table."""

    values: Tensor
    index: Tensor
    rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", upcast(self.values))

    @property
    def alignment(self) -> int:
        return self.values.shape[-1]

    def dense(self, span: slice = slice(None)) -> Tensor:
        start, stop, _ = span.indices(self.rows * self.alignment)
        return self.add_to(self.values.new_zeros(*self.values.shape[:2], stop - start), span)

    def add_to(self, tile: Tensor, span: slice) -> Tensor:
        """Add a span of the gradients to a contiguous ``tile`` of the others'."""
        height = tile.shape[-1] // self.alignment
        rows = self.index - (span.start or 0) // self.alignment
        inside = (rows >= 0) & (rows < height)
        # Rows outside the span add zeros to one inside: dropping them would wait for the device.
        rows = rows * inside + height * torch.arange(len(rows), device=rows.device)[:, None]
        values = (self.values * inside[..., None]).flatten(1, 2)
        tile.view(len(tile), -1, self.alignment).index_add_(1, rows.flatten(), values)
        return tile

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """Touch only the rows that occur."""
        squared = powers.square(self.coalesced().values.flatten(2), self.bound(powers.peak))
        for running, rows, factor in squared.parts(squares, fourths):
            running.add_rows(self.index.flatten(), rows.view(-1, self.alignment), factor)
        return None if fourths is None else squared.totals(squares)

    def margins(self, shape: Stack, exponent: int, peak: Peak) -> tuple[Tensor, Tensor]:
        if shape != (1, self.rows, self.alignment):
            return super().margins(shape, exponent, peak)
        squares = ldexp_(self.coalesced().values, exponent).square_()
        sums = squares.sum(3)
        rows = sums.new_zeros(*sums.shape[:2], self.rows).scatter_add_(2, self.index.expand_as(sums), sums)
        return rows[:, :, None], squares.sum(2, keepdim=True)

    def coalesced(self) -> Self:
        """The same gradients as new `values`, in which one of a row's places in an example holds it all."""
        index = self.index
        first = first_places(index) + index.shape[1] * torch.arange(len(index), device=index.device)[:, None]
        values = self.values.flatten(1, 2)
        summed = torch.zeros_like(values).index_add_(1, first.flatten(), values)
        return replace(self, values=summed.view(self.values.shape))

    def select(self, examples: slice) -> Self:
        return replace(self, values=self.values[:, examples], index=self.index[examples])

    def bound(self, peak: Peak) -> float:
        return peak(self.values) * self.index.shape[1]

    def shifted(self, exponent: int) -> Self:
        return replace(self, values=ldexp(self.values, exponent))
