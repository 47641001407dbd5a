"""Per-example gradients of linear maps whose rows each have an owner, and perhaps a matrix of their own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import accumulation_dtype, ldexp, upcast
from infometric.engine.gradients.base import Gradient, Peak, Stack
from infometric.engine.gradients.products import LinearGradient, one_by_one, worth_a_tile
from infometric.engine.ownership.owners import NOBODY, Table, upload


def keys_of(matrices: Table | int, owners: Table, batch_size: int) -> Table:
    """What rows are sorted by: their matrix, and then their example. Those of nobody get a negative key."""
    return np.where(owners == NOBODY, NOBODY, matrices * batch_size + owners).ravel()


@dataclass(frozen=True)
class RoutedGradient(Gradient):
    """A sum of outer products over N rows, each of which belongs to one example and one matrix of a stack.

    The rows are sorted by `keys_of`, and nothing is padded until it is written out.

    Attributes:
        backward: The gradient at the map's output, ``(K, N, outputs)``.
        forward: The map's input, ``(N, inputs)``.
        transposed: Whether each matrix has the inputs on its first axis.
        matrices: How many the weight has, such as one for each expert.
        batch_size: How many examples the batch has.
        examples: Those of them that this stands for.
        keys: Those of the rows, on the host.
        device_keys: The same, beside the rows.
    """

    backward: Tensor
    forward: Tensor
    transposed: bool
    matrices: int
    batch_size: int
    examples: range
    keys: Table
    device_keys: Tensor

    @classmethod
    def of(
        cls, backward: Tensor, forward: Tensor, transposed: bool, keys: Table, matrices: int, batch_size: int
    ) -> Self:
        """From rows in any order. Those with a negative key are left out."""
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        on_device = upload(np.concatenate([keys[order], order]), backward.device)
        if len(order) < len(keys) or (np.diff(keys) < 0).any():
            rows = on_device[len(order) :]
            backward, forward = _take(backward, rows), forward.index_select(0, rows)
        everyone, device_keys = range(batch_size), on_device[: len(order)]
        return cls(backward, forward, transposed, matrices, batch_size, everyone, keys[order], device_keys)

    @property
    def size(self) -> int:
        """The number of entries in one matrix."""
        return self.backward.shape[2] * self.forward.shape[1]

    @property
    def depth(self) -> int:
        """The most rows that one example has for one matrix."""
        return int(np.unique(self.keys, return_counts=True)[1].max(initial=0))

    @property
    def alignment(self) -> int:
        return self.backward.shape[2] if self.transposed else self.forward.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        """The largest magnitudes of each example's rows on either side, which stand in for the rows."""
        return [peaks[:, self._own] for peaks in self._peaks]

    def spans(self) -> Iterator[tuple[int, slice]]:
        """The matrices that these examples use, each with its rows."""
        used = np.unique(self.keys // self.batch_size)
        ends = np.searchsorted(
            self.keys, used[:, None] * self.batch_size + [self.examples.start, self.examples.stop]
        )
        return ((int(m), slice(*own)) for m, own in zip(used, ends.tolist(), strict=True) if own[0] < own[1])

    def dense(self, span: slice = slice(None)) -> Tensor:
        start, stop, _ = span.indices(self.matrices * self.size)
        shape = len(self.backward), len(self.examples), stop - start
        result = self.backward.new_zeros(shape, dtype=accumulation_dtype(self.backward.dtype))
        for matrix, _ in self.spans():
            offset = matrix * self.size
            if (first := max(start, offset)) < (last := min(stop, offset + self.size)):
                part = self._product(matrix).dense(slice(first - offset, last - offset))
                result[..., first - start : last - start] = part
        return result

    def tiles(self, like: Tensor, grain: int = 1) -> Iterator[tuple[slice, slice, Tensor]]:
        """Only those of the matrices in use."""
        if self.size % grain:
            yield from super().tiles(like, grain)
            return
        for matrix, _ in self.spans():
            offset = matrix * self.size
            if worth_a_tile(len(self.backward), own := like[offset : offset + self.size]):
                yield from one_by_one(self._factors(matrix), grain, offset)
                continue
            for examples, span, tile in self._product(matrix).tiles(own, grain):
                yield examples, slice(offset + span.start, offset + span.start + tile.shape[2]), tile

    def margins(self, shape: Stack, exponent: int, peak: Peak) -> tuple[Tensor, Tensor]:
        """Matrix by matrix, since each has few rows."""
        if shape != (self.matrices, self.size // self.alignment, self.alignment):
            return super().margins(shape, exponent, peak)
        leading, dtype = (
            (len(self.backward), len(self.examples), self.matrices),
            accumulation_dtype(self.backward.dtype),
        )
        rows, columns = (self.backward.new_zeros(*leading, size, dtype=dtype) for size in shape[1:])
        for matrix, _ in self.spans():
            product, own = self._product(matrix), slice(matrix, matrix + 1)
            peaks = dict(zip(product.tensors, map(peak, self.tensors), strict=True))
            rows[:, :, own], columns[:, :, own] = product.margins(
                (1, *shape[1:]), exponent, peaks.__getitem__
            )
        return rows, columns

    def select(self, examples: slice) -> Self:
        if (chosen := self.examples[examples]).step == 1:
            return replace(self, examples=chosen)
        numbers = np.full(self.batch_size, NOBODY)
        numbers[chosen] = range(len(chosen))
        matrices, owners = np.divmod(self.keys, self.batch_size)
        keys = keys_of(matrices, numbers[owners], len(chosen))
        return self.of(self.backward, self.forward, self.transposed, keys, self.matrices, len(chosen))

    def bound(self, peak: Peak) -> float:
        backward, forward = self.tensors
        return peak(backward) * peak(forward) * self.depth

    def shifted(self, exponent: int) -> Self:
        if self.backward.numel() < self.forward.numel():
            return replace(self, backward=ldexp(self.backward, exponent))
        return replace(self, forward=ldexp(self.forward, exponent))

    def join(self, uses: list[Gradient]) -> Self | None:
        """Maps that are applied again, and the matrices of one stack, are one map over more rows."""
        parts = [use for use in uses if isinstance(use, RoutedGradient) and use._form == self._form]
        if len(parts) < len(uses):
            return None
        parts.sort(key=lambda part: part.keys[:1].tolist())
        backward, forward = torch.cat([p.backward for p in parts], 1), torch.cat([p.forward for p in parts])
        keys = np.concatenate([part.keys for part in parts])
        joined = self.of(backward, forward, self.transposed, keys, self.matrices, self.batch_size)
        return replace(joined, examples=self.examples)

    def at_outputs(self) -> Tensor:
        """The sum of `backward` over each example's rows, ``(K, B, outputs)``."""
        rows = upcast(self.backward)
        sums = rows.new_zeros(len(rows), self.batch_size, rows.shape[2])
        return sums.index_add_(1, self.device_keys % self.batch_size, rows)[:, self._own]

    @property
    def _own(self) -> slice:
        return slice(self.examples.start, self.examples.stop)

    @property
    def _form(self) -> tuple[bool, int, int]:
        return self.transposed, self.backward.shape[2], self.forward.shape[1]

    @cached_property
    def _peaks(self) -> list[Tensor]:
        owners, peaks = self.device_keys % self.batch_size, []
        for side in (self.backward, self.forward[None]):
            rows = torch.maximum(side.amax(2), -side.amin(2))
            found = rows.new_zeros(len(rows), self.batch_size)
            peaks.append(found.scatter_reduce_(1, owners.expand_as(rows), rows, "amax")[..., None])
        return peaks

    def _bounds(self, matrix: int) -> Table:
        """Where each example's rows for a matrix start, and where the last one's end."""
        first = matrix * self.batch_size + self.examples.start
        return np.searchsorted(self.keys, np.arange(first, first + len(self.examples) + 1))

    def _factors(self, matrix: int) -> list[tuple[int, Tensor, Tensor]]:
        """The examples that use a matrix, each with the factors behind its rows and its columns."""
        rows, columns = (self.backward, self.forward[None])[:: -1 if self.transposed else 1]
        ends = enumerate(pairwise(self._bounds(matrix).tolist()))
        return [(n, rows[:, start:stop], columns[:, start:stop]) for n, (start, stop) in ends if start < stop]

    def _product(self, matrix: int) -> LinearGradient:
        """One matrix's gradients, with each example's rows padded to as many as any has."""
        first, count = matrix * self.batch_size + self.examples.start, len(self.examples)
        bounds = self._bounds(matrix)
        depths, device = np.diff(bounds), self.forward.device
        backward, forward = self.backward[:, bounds[0] : bounds[-1]], self.forward[bounds[0] : bounds[-1]]
        if depths.min() < depths.max():
            starts = torch.searchsorted(
                self.device_keys, torch.arange(first, first + count + 1, device=device)
            )
            rows = starts[:-1, None] + torch.arange(depths.max(), device=device)
            rows = (rows - bounds[0]).where(rows < starts[1:, None], len(forward)).flatten()
            backward, (forward,) = (
                _take(pad(side, (0, 0, 0, 1)), rows) for side in (backward, forward[None])
            )
        sizes = count, 1, int(depths.max())
        return LinearGradient(
            backward.unflatten(1, sizes), forward.unflatten(0, sizes)[None], self.transposed
        )


def _take(tables: Tensor, rows: Tensor) -> Tensor:
    """Some rows of each of K tables. A CPU copies whole rows only along the first axis."""
    return tables[0].index_select(0, rows)[None] if len(tables) == 1 else tables.index_select(1, rows)
