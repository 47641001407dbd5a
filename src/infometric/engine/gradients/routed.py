"""Per-example gradients of linear maps whose input is a flat list of rows, such as routed tokens.

Each row belongs to one example, its *owner*, and goes through one matrix of the weight, such as an expert's.

In a mixture of experts, each example sends any number of tokens to each expert. Padding them all to one
length would waste memory, so the rows stay in one flat list, sorted by the key ``matrix * B + example``. For
two experts and B = 3 examples:

    matrix     0  0  0  1  1
    example    0  0  2  1  2
    key        0  0  2  4  5

The rows of one matrix and example are then adjacent, and a binary search on the host finds them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import accumulation_dtype, ldexp, upcast
from infometric.core.transfer import upload
from infometric.engine.gradients.base import Gradient, StackShape, Tile
from infometric.engine.gradients.products import (
    LinearGradient,
    prefers_single_example_tiles,
    single_example_tiles,
)
from infometric.engine.ownership.owners import NO_OWNER, IndexArray
from infometric.engine.powers import AbsMaxOf


def sort_keys(matrices: IndexArray | int, owners: IndexArray, batch_size: int) -> IndexArray:
    """Each row's key ``(N,)``, from its matrix and its owner. A row without an owner gets a negative key."""
    return np.where(owners == NO_OWNER, NO_OWNER, matrices * batch_size + owners).ravel()


@dataclass(frozen=True)
class RoutedGradient(Gradient):
    """The gradients of a stack of matrices, as N outer products that each belong to one matrix and example.

    ``grad_output`` and ``input`` are the two *factors* of those products. K is the number of backward passes.

    Attributes:
        grad_output: The gradient at the map's output, ``(K, N, out)``.
        input: The map's input, ``(N, in)``.
        transposed: Whether each matrix has the input features first.
        matrices: The number of matrices in the weight, such as one for each expert.
        batch_size: The number of examples in the batch.
        examples: The examples that these gradients are for. The rows of the others are ignored.
        keys: The rows' `sort_keys`, in increasing order, on the host.
        device_keys: The same keys, on the rows' device.
    """

    grad_output: Tensor
    input: Tensor
    transposed: bool
    matrices: int
    batch_size: int
    examples: range
    keys: IndexArray
    device_keys: Tensor

    @classmethod
    def from_rows(
        cls,
        grad_output: Tensor,
        input: Tensor,
        transposed: bool,
        keys: IndexArray,
        matrices: int,
        batch_size: int,
    ) -> Self:
        """Build the gradients from rows in any order. Rows with a negative key are left out."""
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        sorted_keys = keys[order]
        uploaded = upload(np.concatenate([sorted_keys, order]), grad_output.device)  # both in one copy
        device_keys = uploaded[: len(order)]

        if len(order) < len(keys) or (np.diff(keys) < 0).any():
            device_order = uploaded[len(order) :]
            grad_output = _select_rows(grad_output, device_order)
            input = input.index_select(0, device_order)
        return cls(
            grad_output, input, transposed, matrices, batch_size, range(batch_size), sorted_keys, device_keys
        )

    @property
    def matrix_size(self) -> int:
        """The number of elements in one matrix."""
        return self.grad_output.shape[2] * self.input.shape[1]

    @property
    def max_rows(self) -> int:
        """The most rows that one example has for one matrix."""
        _, counts = np.unique(self.keys, return_counts=True)
        return int(counts.max(initial=0))

    @property
    def alignment(self) -> int:
        """The width of one weight matrix. The spans given to `dense` start and end on multiples of it."""
        return self.grad_output.shape[2] if self.transposed else self.input.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        """Each example's largest magnitude in each factor.

        `Gradient.tensors` needs an axis of examples. The factors have none, so these maxima stand in.
        """
        return [maxima[:, self._example_slice] for maxima in self._example_maxima]

    def rows_by_matrix(self) -> Iterator[tuple[int, slice]]:
        """The index of each matrix that these examples use, and the range of the rows that go through it."""
        matrices = np.unique(self.keys // self.batch_size)
        key_ranges = matrices[:, None] * self.batch_size + [self.examples.start, self.examples.stop]
        row_ranges = np.searchsorted(self.keys, key_ranges)
        for matrix, (start, stop) in zip(matrices.tolist(), row_ranges.tolist(), strict=True):
            if start < stop:
                yield matrix, slice(start, stop)

    def dense(self, span: slice = slice(None)) -> Tensor:
        start, stop, _ = span.indices(self.matrices * self.matrix_size)
        shape = (len(self.grad_output), len(self.examples), stop - start)
        result = self.grad_output.new_zeros(shape, dtype=accumulation_dtype(self.grad_output.dtype))

        for matrix, _ in self.rows_by_matrix():
            offset = matrix * self.matrix_size
            overlap_start = max(start, offset)
            overlap_stop = min(stop, offset + self.matrix_size)
            if overlap_start < overlap_stop:
                overlap = self._padded(matrix).dense(slice(overlap_start - offset, overlap_stop - offset))
                result[..., overlap_start - start : overlap_stop - start] = overlap
        return result

    def tiles(self, like: Tensor, alignment: int = 1) -> Iterator[Tile]:
        """See `Gradient.tiles`. The matrices that these examples do not use are left out."""
        if self.matrix_size % alignment:
            yield from super().tiles(like, alignment)
            return

        for matrix, _ in self.rows_by_matrix():
            offset = matrix * self.matrix_size
            like_matrix = like[offset : offset + self.matrix_size]
            if prefers_single_example_tiles(len(self.grad_output), like_matrix):
                yield from single_example_tiles(self._factors_by_example(matrix), alignment, offset)
            else:
                for examples, span, tile in self._padded(matrix).tiles(like_matrix, alignment):
                    start = offset + span.start
                    yield examples, slice(start, start + tile.shape[2]), tile

    def margins(self, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
        """See `Gradient.margins`. This works matrix by matrix, since few input rows go through each."""
        width = self.alignment
        height = self.matrix_size // width
        if shape != (self.matrices, height, width):
            return super().margins(shape, absmax)

        leading_shape = (len(self.grad_output), len(self.examples), self.matrices)
        dtype = accumulation_dtype(self.grad_output.dtype)
        row_sums = self.grad_output.new_zeros(*leading_shape, height, dtype=dtype)
        column_sums = self.grad_output.new_zeros(*leading_shape, width, dtype=dtype)
        for matrix, _ in self.rows_by_matrix():
            padded = self._padded(matrix)
            in_stack = slice(matrix, matrix + 1)
            row_sums[:, :, in_stack], column_sums[:, :, in_stack] = padded.margins(
                (1, height, width), partial(self._bound_of_factor, absmax, padded)
            )
        return row_sums, column_sums

    def select(self, examples: slice) -> Self:
        chosen = self.examples[examples]
        if chosen.step == 1:
            return replace(self, examples=chosen)

        # The rows of a strided selection are not adjacent, so it becomes a smaller batch of its own.
        new_numbers = np.full(self.batch_size, NO_OWNER)
        new_numbers[chosen] = range(len(chosen))
        matrices, owners = np.divmod(self.keys, self.batch_size)
        keys = sort_keys(matrices, new_numbers[owners], len(chosen))
        return self.from_rows(self.grad_output, self.input, self.transposed, keys, self.matrices, len(chosen))

    def bound(self, absmax: AbsMaxOf) -> float:
        grad_output_maxima, input_maxima = self.tensors
        return absmax(grad_output_maxima) * absmax(input_maxima) * self.max_rows

    def times_power_of_two(self, exponent: int) -> Self:
        if self.grad_output.numel() < self.input.numel():  # scale the smaller factor
            return replace(self, grad_output=ldexp(self.grad_output, exponent))
        return replace(self, input=ldexp(self.input, exponent))

    def merge(self, uses: list[Gradient]) -> Self | None:
        """Sum the gradients from several uses of one weight, by concatenating their rows."""
        form = self._matrix_form
        routed = [use for use in uses if isinstance(use, RoutedGradient) and use._matrix_form == form]
        if len(routed) < len(uses):
            return None

        routed.sort(key=lambda use: use.keys[:1].tolist())  # so that the rows are often sorted already
        grad_output = torch.cat([use.grad_output for use in routed], 1)
        input = torch.cat([use.input for use in routed])
        keys = np.concatenate([use.keys for use in routed])
        merged = self.from_rows(grad_output, input, self.transposed, keys, self.matrices, self.batch_size)
        return replace(merged, examples=self.examples)

    def bias_gradients(self) -> Tensor:
        """The gradients ``(K, B, out)`` that a bias would have: the sums over each example's rows."""
        rows = upcast(self.grad_output)
        sums = rows.new_zeros(len(rows), self.batch_size, rows.shape[2])
        return sums.index_add_(1, self.device_keys % self.batch_size, rows)[:, self._example_slice]

    @property
    def _example_slice(self) -> slice:
        return slice(self.examples.start, self.examples.stop)

    @property
    def _matrix_form(self) -> tuple[bool, int, int]:
        return self.transposed, self.grad_output.shape[2], self.input.shape[1]

    @cached_property
    def _example_maxima(self) -> list[Tensor]:
        """For each factor, the largest magnitude in each example's rows, ``(K or 1, batch_size, 1)``."""
        owners = self.device_keys % self.batch_size
        results = []
        for factor in (self.grad_output, self.input[None]):
            row_maxima = torch.maximum(factor.amax(2), -factor.amin(2))
            maxima = row_maxima.new_zeros(len(row_maxima), self.batch_size)
            maxima.scatter_reduce_(1, owners.expand_as(row_maxima), row_maxima, "amax")
            results.append(maxima[..., None])
        return results

    def _bound_of_factor(self, absmax: AbsMaxOf, padded: LinearGradient, factor: Tensor) -> float:
        """A bound on a factor of one `_padded` matrix, which ``absmax`` does not know: that of all rows."""
        grad_output_maxima, input_maxima = self.tensors
        return absmax(grad_output_maxima if factor is padded.grad_output else input_maxima)

    def _row_offsets(self, matrix: int) -> IndexArray:
        """Where each example's rows for a matrix start, followed by where the last example's rows end."""
        first_key = matrix * self.batch_size + self.examples.start
        return np.searchsorted(self.keys, np.arange(first_key, first_key + len(self.examples) + 1))

    def _factors_by_example(self, matrix: int) -> list[tuple[int, Tensor, Tensor]]:
        """The examples that use a matrix, in the form that `single_example_tiles` takes."""
        input = self.input[None]
        rows, columns = (input, self.grad_output) if self.transposed else (self.grad_output, input)
        factors = []
        for example, (start, stop) in enumerate(pairwise(self._row_offsets(matrix).tolist())):
            if start < stop:
                factors.append((example, rows[:, start:stop], columns[:, start:stop]))
        return factors

    def _padded(self, matrix: int) -> LinearGradient:
        """One matrix's gradients, with each example's rows padded with zeros to the longest."""
        offsets = self._row_offsets(matrix)
        counts = np.diff(offsets)
        longest = int(counts.max())
        grad_output = self.grad_output[:, offsets[0] : offsets[-1]]
        input = self.input[offsets[0] : offsets[-1]]

        if counts.min() < longest:
            # The offsets are found again on the device, because copying them there would synchronise.
            first_key = matrix * self.batch_size + self.examples.start
            boundary_keys = torch.arange(first_key, first_key + len(offsets), device=input.device)
            starts = torch.searchsorted(self.device_keys, boundary_keys)

            rows = starts[:-1, None] + torch.arange(longest, device=input.device)  # (B, longest)
            zero_row = len(input)  # which is appended below
            rows = (rows - offsets[0]).where(rows < starts[1:, None], zero_row).flatten()
            grad_output = _select_rows(pad(grad_output, (0, 0, 0, 1)), rows)
            input = pad(input, (0, 0, 0, 1)).index_select(0, rows)

        sizes = (len(self.examples), 1, longest)
        return LinearGradient(
            grad_output.unflatten(1, sizes), input.unflatten(0, sizes)[None], self.transposed
        )


def _select_rows(tables: Tensor, rows: Tensor) -> Tensor:
    """``tables[:, rows]`` for ``tables (K, N, features)``."""
    if len(tables) == 1:  # on a CPU, index_select is fastest along dimension 0, where it copies whole rows
        return tables[0].index_select(0, rows)[None]
    return tables.index_select(1, rows)
