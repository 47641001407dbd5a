"""The ``"margins"`` structure: a Fisher matrix of which only some sums over the diagonal are stored.

A *structure* is a form in which the matrix is stored, and a *block* is the part of it for some parameters.

The diagonal has one number for each element of a weight, so it can be laid out as a table in the weight's
shape. Its *margins* are that table's row sums and column sums. Where the table itself is needed, it is
approximated by the one of rank one with the same margins, ``outer(row sums, column sums) / total``:

    true table    row sums    column sums    approximation
      1  3           4           4  4            2  2
      3  1           4                           2  2
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.metric.blocks import Block

#: A tensor with a value for each row of a weight, and one with a value for each column.
RowsAndColumns = tuple[Tensor, Tensor]

# A name with "expert" in it and no index after that: "mlp.experts.down", but not "mlp.experts.3.down".
_STACKED_EXPERTS = re.compile(r"expert[^.]*(\.[^.\d][^.]*)*$", re.IGNORECASE)


def as_stack(name: str, shape: Sequence[int]) -> tuple[int, int, int]:
    """A parameter's shape as a stack of matrices: ``(matrices, rows, columns)``.

    A mixture-of-experts layer may keep the weights of all its experts in one tensor, which is recognised by
    its name and its three axes. Each expert is then a matrix. Any other parameter is one matrix, with axis 0
    as its rows, and all further axes as its columns.

    >>> as_stack("conv.weight", (8, 3, 5)), as_stack("mlp.experts.down", (8, 3, 5)), as_stack("bias", (8,))
    ((1, 8, 15), (8, 3, 5), (1, 8, 1))
    """
    if len(shape) == 3 and _STACKED_EXPERTS.search(name):
        return shape[0], shape[1], shape[2]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


def margins_of(name: str, diagonal: Tensor) -> RowsAndColumns:
    """The row sums and the column sums of one parameter's diagonal, as `Metric.margins` returns them."""
    tables = diagonal.reshape(as_stack(name, diagonal.shape))
    return tables.sum(2).squeeze(0), tables.sum(1).squeeze(0)


@dataclass(frozen=True, eq=False)
class MarginsBlock(Block):
    """A diagonal matrix over one parameter, of which only the row and column sums are known.

    If the parameter is a stack of several matrices (see `as_stack`), each has its own sums, and its own
    approximation of rank one.

    Attributes:
        values: The row sums of all matrices, and then their column sums: ``(matrices * (rows + columns),)``.
        stack: The parameter's shape as ``(matrices, rows, columns)``.
    """

    values: Tensor
    stack: Sequence[int]
    kind = "margins"  # the name of this class in a file
    linear_in = "values"  # the field to scale, in order to scale the block
    is_diagonal = True

    def __post_init__(self) -> None:
        matrices, rows, columns = self.stack
        are_integers = all(type(size) is int for size in self.stack)  # they may come from a file's JSON
        if not are_integers or self.values.shape != (matrices * (rows + columns),):
            raise ValueError(f"margins of shape {tuple(self.values.shape)} are not those of {self.stack}")

    @property
    def size(self) -> int:
        return math.prod(self.stack)

    @property
    def eigenvalues(self) -> Tensor:
        """The approximated diagonal ``(size,)``. A diagonal matrix's elements are its eigenvalues."""
        row_sums, column_sums = self._split_by_matrix(self.values)
        totals = column_sums.sum(1, keepdim=True)
        column_shares = column_sums / totals.where(totals > 0, 1)
        return (row_sums[:, :, None] * column_shares[:, None]).view(-1)

    def diagonal(self) -> Tensor:
        return self.eigenvalues

    def rotate(self, rows: Tensor) -> Tensor:
        """Take vectors ``(n, size)``, one in each row, to the eigenbasis. Here they are in it already."""
        return rows

    def unrotate(self, rows: Tensor) -> Tensor:
        """The inverse of `rotate`."""
        return rows

    def split(self, values: Tensor) -> RowsAndColumns:
        """Split a tensor that is laid out like `values` into the shapes that `Metric.margins` returns."""
        for_rows, for_columns = self._split_by_matrix(values)
        return for_rows.squeeze(0), for_columns.squeeze(0)

    def diagonal_stderr(self, margin_stderr: Tensor) -> Tensor:
        """The standard errors ``(size,)`` of `diagonal`, from those of `values`.

        An element is ``row sum * column sum / total``. The two sums' relative errors are added in quadrature,
        as if they were independent and the total were exact. That estimates the noise of the rank-one
        approximation, not its distance from the true diagonal.
        """
        _, rows, columns = self.stack
        if columns == 1:  # a vector's row sums are its elements
            return margin_stderr[: self.size].clone()
        if rows == 1:  # and so are the column sums of a single row
            return margin_stderr[-self.size :].clone()

        relative_errors = (margin_stderr / self.values).nan_to_num_(nan=0, posinf=0)
        row_errors, column_errors = self._split_by_matrix(relative_errors)
        return torch.hypot(row_errors[:, :, None], column_errors[:, None]).view(-1).mul_(self.eigenvalues)

    def _split_by_matrix(self, values: Tensor) -> RowsAndColumns:
        """Split a tensor laid out like `values` into ``(matrices, rows)`` and ``(matrices, columns)``."""
        matrices, rows, columns = self.stack
        for_rows, for_columns = values.split([matrices * rows, matrices * columns])
        return for_rows.view(matrices, rows), for_columns.view(matrices, columns)
