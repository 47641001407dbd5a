"""The block of the ``"margins"`` structure: a weight's diagonal, stored as its row sums and column sums."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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

    Experts that are stacked in one tensor are a matrix each. Any other parameter is one matrix, with axis 0
    as its rows, and all further axes as its columns.

    >>> as_stack("conv.weight", (8, 3, 5)), as_stack("mlp.experts.down", (8, 3, 5)), as_stack("bias", (8,))
    ((1, 8, 15), (8, 3, 5), (1, 8, 1))
    """
    if len(shape) == 3 and _STACKED_EXPERTS.search(name):
        return shape[0], shape[1], shape[2]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


def margins_of(name: str, diagonal: Tensor) -> RowsAndColumns:
    """The row sums and the column sums of one parameter's diagonal, as `Metric.margins` returns them."""
    stack = diagonal.reshape(as_stack(name, diagonal.shape))
    return stack.sum(2).squeeze(0), stack.sum(1).squeeze(0)


@dataclass(frozen=True, eq=False)
class MarginsBlock(Block):
    """A diagonal matrix over one parameter, of which only the row and column sums are known.

    The diagonal has one element for each of the parameter's, and the sums are taken in the parameter's shape
    (see `as_stack`). In that shape, each matrix of the diagonal is taken to be the rank-one table with those
    sums: ``outer(rows, columns) / total``.

    Attributes:
        values: The row sums of all matrices, and then their column sums: ``(matrices * (rows + columns),)``.
        stack: The parameter's shape as ``(matrices, rows, columns)``.
    """

    values: Tensor
    stack: Sequence[int]
    kind = "margins"
    linear_in = "values"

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
        row_sums, column_sums = self._split_by_matrix(self.values)
        totals = column_sums.sum(1, keepdim=True)
        column_shares = column_sums / totals.where(totals > 0, 1)
        return (row_sums[:, :, None] * column_shares[:, None]).view(-1)

    def diagonal(self) -> Tensor:
        return self.eigenvalues

    def rotate(self, rows: Tensor) -> Tensor:
        return rows

    def unrotate(self, rows: Tensor) -> Tensor:
        return rows

    def split(self, values: Tensor) -> RowsAndColumns:
        """Split a tensor that is laid out like `values` into the shapes that `Metric.margins` returns."""
        for_rows, for_columns = self._split_by_matrix(values)
        return for_rows.squeeze(0), for_columns.squeeze(0)

    def diagonal_stderr(self, margin_stderr: Tensor) -> Tensor:
        """The standard errors ``(size,)`` of `diagonal`, from those of `values`.

        An element is the product of its row's sum and its column's, so their relative errors are added in
        quadrature. That is the noise of the rank-one approximation, not its distance from the true diagonal.
        """
        _, _, columns = self.stack
        if columns == 1:  # a vector's row sums are its elements
            return margin_stderr[: self.size].clone()

        relative_errors = (margin_stderr / self.values).nan_to_num_(nan=0, posinf=0)
        row_errors, column_errors = self._split_by_matrix(relative_errors)
        return torch.hypot(row_errors[:, :, None], column_errors[:, None]).view(-1).mul_(self.eigenvalues)

    @property
    def _zero_threshold(self) -> float:
        return 0.0  # as for any diagonal matrix

    def _split_by_matrix(self, values: Tensor) -> RowsAndColumns:
        """Split a tensor laid out like `values` into ``(matrices, rows)`` and ``(matrices, columns)``."""
        matrices, rows, columns = self.stack
        for_rows, for_columns = values.split([matrices * rows, matrices * columns])
        return for_rows.view(matrices, rows), for_columns.view(matrices, columns)


class OnDemand(Mapping[str, Tensor]):
    """A mapping that computes a tensor at each look-up, for tensors that are too large to hold together."""

    def __init__(self, names: Collection[str], compute: Callable[[str], Tensor]) -> None:
        self._names = names
        self._compute = compute

    def __getitem__(self, name: str) -> Tensor:
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names  # the default would compute the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors, each made when it is asked for>"
