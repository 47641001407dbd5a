"""Round a tensor with error feedback from both Kronecker factors of its Fisher.

An error ``E`` of a weight matrix costs a KL of about ``tr(E^T Rows E Columns) / 2`` (Thomas et al., 2016,
appendix A). *Plain* rounding, of each group by itself, sees only the diagonals of those factors. With each as
``L D L^T``, `sweep` rounds so that the cost is that of independent errors under the smaller ``D``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from infometric.quantization.factors import Factors
from infometric.quantization.grid import Grid, Rounded
from infometric.quantization.sweep import reorder, sweep, tile_height

_PIECE = 2**24  # weights to round at once, where there is a choice


class Piece(NamedTuple):
    """Some rows of some matrices of a tensor, in float32 and on the device to round on.

    Attributes:
        weight: ``(matrices, rows, columns)``.
        importance: The diagonal of the Fisher over the columns, ``(matrices, columns)``. It is positive.
        units: Those of integer scales and offsets, if the grid has such: ``(matrices, rows, groups, 2)``.
    """

    weight: Tensor
    importance: Tensor
    units: Tensor | None = None

    def to(self, device: torch.device) -> "Piece":
        units = None if self.units is None else self.units.to(device)
        return Piece(self.weight.to(device), self.importance.to(device), units)


#: Gives the factors of a range of a tensor's matrices.
FactorsOf = Callable[[slice], Factors]

#: Reads a range of a tensor's matrices, and a range of their rows.
ReadPiece = Callable[[slice, slice], Piece]


@dataclass(frozen=True)
class Feedback:
    """How errors are passed on along one side of a stack of matrices, from one block of lines to another.

    Attributes:
        order: The side's lines, ``(matrices, n)``, with the blocks from the least important to the most.
        lower: ``L`` of the factor in that order. Line ``j`` gets ``L[i, j]`` of the error of line ``i``.
        remaining: The share of each line's importance that is left after the feedback, in that order.
    """

    order: Tensor
    lower: Tensor
    remaining: Tensor

    @classmethod
    def of(cls, factor: Tensor, block: int, *, neighbours: bool) -> Self:
        """Decompose a damped factor. A line of zeros in it gives and gets no feedback.

        With ``neighbours``, a block is a run of lines that are adjacent in the matrix.
        """
        diagonal = factor.diagonal(dim1=1, dim2=2)
        run = block if neighbours else 1
        runs = diagonal.unflatten(1, (-1, run)).sum(2).argsort(dim=1, stable=True)
        order = (runs[:, :, None] * run + torch.arange(run, device=runs.device)).flatten(1)

        ordered = reorder(factor, order, order)
        before = ordered.diagonal(dim1=1, dim2=2)
        before.masked_fill_(before == 0, 1)
        before = before.clone()
        lower = torch.linalg.cholesky(ordered)
        del ordered

        # Dividing each block of columns by its diagonal block turns the Cholesky factor into L.
        panels = lower.unflatten(2, (-1, block)).movedim(2, 1)
        blocks = panels.unflatten(2, (-1, block)).diagonal(dim1=1, dim2=2).movedim(-1, 1).clone()
        panels.copy_(panels @ torch.linalg.inv(blocks))

        return cls(order, lower, blocks.square().sum(3).flatten(1) / before)


def round_tensor(
    shape: tuple[int, int, int], grid: Grid, read: ReadPiece, factors_of: FactorsOf | None
) -> Rounded:
    """Round a tensor ``(matrices, rows, columns)``, plainly without factors. The result is on the CPU."""
    count, height, width = shape
    codes = torch.empty(shape, dtype=torch.uint8, device="cpu")
    scales = torch.empty(2, count, height, width // grid.group_size, dtype=torch.float32, device="cpu")
    result = Rounded(codes, *scales)

    for matrices in _ranges(count, _PIECE // (height * width)):
        factors = Factors() if factors_of is None else factors_of(matrices)
        rows, columns = _feedback(factors, grid.group_size)
        del factors
        # Without feedback between them, the rows of a large table can be taken a few at a time.
        for some_rows in _ranges(height, height if rows else _PIECE // width):
            rounded = _round(read(matrices, some_rows), grid, rows, columns)
            for whole, part in zip(result, rounded, strict=True):
                whole[matrices, some_rows] = part
    return result


def _feedback(factors: Factors, group_size: int) -> tuple[Feedback | None, Feedback | None]:
    rows, columns = factors.sides
    return (
        None if rows is None else Feedback.of(rows, tile_height(rows.shape[1]), neighbours=False),
        None if columns is None else Feedback.of(columns, group_size, neighbours=True),
    )


def _round(piece: Piece, grid: Grid, rows: Feedback | None, columns: Feedback | None) -> Rounded:
    """Put a piece in the order of the sweep, which starts at the top row and the last column; and back."""
    weight, importance, units = piece
    if units is None:
        units = weight.new_zeros(*weight.shape[:2], weight.shape[2] // grid.group_size, 2)

    left = right = row_order = column_order = group_order = None
    if rows:
        left = rows.lower.mT.flip(1, 2)
        row_order = rows.order.flip(1)
    if columns:
        right = columns.lower.mT.contiguous()
        column_order = columns.order
        group_order = column_order[:, :: grid.group_size] // grid.group_size
        importance = importance.gather(1, column_order) * columns.remaining

    weight = reorder(weight, row_order, column_order)
    units = torch.stack([reorder(unit, row_order, group_order) for unit in units.unbind(3)], 3)
    codes, scales, offsets = sweep(weight, grid, importance, units, left, right)

    row_order, column_order, group_order = map(_inverse, (row_order, column_order, group_order))
    return Rounded(
        reorder(codes, row_order, column_order),
        reorder(scales, row_order, group_order),
        reorder(offsets, row_order, group_order),
    )


def _inverse(order: Tensor | None) -> Tensor | None:
    return None if order is None else order.argsort(1)


def _ranges(total: int, length: int) -> Iterator[slice]:
    length = max(1, length)
    return (slice(start, min(start + length, total)) for start in range(0, total, length))
