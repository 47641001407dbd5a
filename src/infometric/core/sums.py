"""Running sums over a whole data set that stay accurate and in range in float32.

Summing in float64 would double the memory, and is slow on most accelerators. Instead, a sum keeps a separate
power of two as its scale, and limits its rounding error in one of two ways: `RunningSum` by a cascade of
partial sums, and `FlatSum`, which cannot afford that memory, by dithering.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import NormalDist
from typing import Literal, Self

import torch
from torch import Tensor

from infometric.core.compat import foreach_add_, foreach_mul
from infometric.core.memory import tile_size
from infometric.core.numerics import float64_device, ldexp, ldexp_, to_float64

_BATCHES_PER_LEVEL = 128
_UNDITHERED_TERMS = 128  # the rounding errors of this many terms add up to 1e-5 at the worst
_FLOAT32_EPS = 2.0**-23
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, are evenly spread


class RunningSum:
    """A sum of tensors, kept as ``2**exponent`` times a cascade of partial sums.

    Batches are added to `buffer`. In float32 it is emptied into a second level every 128 batches, and so on
    up, so that the rounding error grows with the logarithm of the number of batches.

    Attributes:
        exponent: The sum's scale. A value "in the sum's units" has been divided by ``2**exponent``.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.exponent = 0
        self._levels = [torch.zeros(shape, dtype=dtype, device=_device_for(dtype, device))]
        self._count = 0  # of the batches so far, or of the terms in a FlatSum

    @property
    def buffer(self) -> Tensor:
        """The tensor to add to, in place and in the sum's units."""
        return self._levels[0]

    def close_batch(self) -> None:
        """Mark the end of a batch, and empty each level that is full into the next."""
        self._count += 1
        if self.buffer.dtype == torch.float64:  # which has digits to spare
            return
        level = 1
        while self._count % _BATCHES_PER_LEVEL**level == 0:
            if level == len(self._levels):
                self._levels.append(torch.zeros_like(self.buffer))
            self._levels[level] += self._levels[level - 1]
            self._levels[level - 1].zero_()
            level += 1

    def add_columns(self, columns: Tensor, values: Tensor, rows: slice = slice(None)) -> None:
        """Add ``values (..., n)`` at n distinct indices of the last dimension, in the sum's units."""
        self.buffer[rows].scatter_add_(-1, columns.expand_as(values), values)

    def rescale(self, exponent: int) -> None:
        """Change the sum's units to ``2**exponent``, and keep its value."""
        for level in self._levels:
            ldexp_(level, self.exponent - exponent)
        self.exponent = exponent

    def scaled_total(self, factor: float) -> Tensor:
        """A new tensor: ``factor`` times the sum, in the sum's units."""
        total = self.buffer * factor
        for level in self._levels[1:]:
            total.add_(level, alpha=factor)
        return total

    def total(self, factor: float = 1.0) -> Tensor:
        """A new tensor: ``factor`` times the sum."""
        return ldexp_(self.scaled_total(factor), self.exponent)

    def power_sum(self, power: Literal[1, 2]) -> Tensor:
        """The sum over all elements of their values or of their squares, as a float64 scalar.

        The result is on the sum's device, if that has float64.
        """
        total = self.buffer if len(self._levels) == 1 else self.scaled_total(1)
        elements = total.view(-1)
        if power == 1:
            return ldexp_(to_float64(elements.sum()), self.exponent)

        # The rows are short, so that float32 can hold the sums of their squares.
        rows = elements.view(-1, math.gcd(len(elements), 1024))
        row_norms = to_float64(torch.linalg.vector_norm(rows, dim=1))
        return ldexp_(row_norms.square().sum(), 2 * self.exponent)

    def collapse(self) -> Tensor:
        """Add all the levels up in `buffer`, and return that."""
        if len(self._levels) > 1:
            self._levels = [self.scaled_total(1)]
        return self.buffer

    def merge(self, other: "RunningSum") -> None:
        """Add another sum to this one."""
        self.rescale(max(self.exponent, other.exponent))
        self._levels[-1] += ldexp(other.scaled_total(1), other.exponent - self.exponent).to(self.buffer)

    def decay(self, factor: float) -> None:
        """Multiply the sum by ``factor``."""
        for level in self._levels:
            level.mul_(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """The state from which the sum can be continued, bit for bit. The tensors are not copies."""
        levels = {str(index): level for index, level in enumerate(self._levels)}
        return {"counts": torch.tensor([self.exponent, self._count], device="cpu"), **levels}

    @classmethod
    def from_state(cls, state: dict[str, Tensor], device: torch.device) -> Self:
        """Rebuild a sum on ``device`` from its `state_dict`."""
        restored = cls((), torch.float32, device)
        restored.exponent, restored._count = state["counts"].tolist()

        device = _device_for(state["0"].dtype, device)
        level_count = len(state) - 1  # all entries but "counts"
        restored._levels = [state[str(index)].to(device, copy=True) for index in range(level_count)]
        return restored


class FlatSum(RunningSum):
    """A one-dimensional sum as large as a parameter, for which a cascade would take too much memory.

    Once the terms are far smaller than the sum, rounding to nearest errs in the same direction again and
    again, and in the end drops them. So later terms are dithered: one is shifted by about a unit in the sum's
    last place, and the next by as much the other way. That makes the rounding unbiased, and a million terms
    keep four digits.

    Add a term with `add`, or else call `open_term` and then `adding` or `add_rows`.
    """

    def close_batch(self) -> None:
        """Do nothing: this sum counts terms, and not batches."""

    def open_term(self) -> None:
        """Mark the start of a term."""
        self._count += 1

    def add(self, term: Tensor) -> None:
        """Add a term that has the sum's length and is in its units."""
        self.open_term()
        with self.adding(slice(None), term.device) as total:
            total += term.to(total.dtype)

    @staticmethod
    def add_each(sums: Sequence["FlatSum"], terms: Tensor) -> None:
        """`add` each row of ``terms`` to its own sum, in shared launches. The sums are on one device."""
        for total in sums:
            total.open_term()
        buffers = [total.buffer for total in sums]
        rows = list(terms.to(buffers[0]).unbind())

        dithers = [total.dither for total in sums]
        if any(dithers):
            foreach_add_(rows, foreach_mul(buffers, dithers))
        foreach_add_(buffers, rows)

    def spans(self, alignment: int, device: torch.device) -> list[slice]:
        """Split the sum into spans for `adding`, each a multiple of ``alignment`` elements long.

        Where `adding` needs a temporary, the spans are of a size that suits work on ``device``.
        """
        if self._adds_directly(device):
            return [slice(0, len(self.buffer))]
        width = max(1, tile_size(device) // alignment) * alignment
        return [slice(start, start + width) for start in range(0, len(self.buffer), width)]

    @contextmanager
    def adding(self, span: slice, device: torch.device) -> Iterator[Tensor]:
        """Yield a tensor on ``device``. What is added to it in place is added to a ``span`` of the sum."""
        target = self.buffer[span]
        if self._adds_directly(device):
            yield target
        elif device == target.device:
            term = target * self.dither
            yield term
            target += term
        else:
            term = torch.zeros_like(target, device=device)
            yield term
            target += term.to(target.device).add_(target, alpha=self.dither)

    def add_rows(self, index: Tensor, rows: Tensor, factor: float) -> None:
        """View the sum as a matrix, and add ``factor * rows`` to its rows ``index``, touching no others.

        Args:
            index: The rows to add to, ``(N,)``. It may have duplicates.
            rows: What to add, ``(N, width)``.
            factor: A factor on ``rows``.
        """
        matrix = self.buffer.view(-1, rows.shape[1])
        index = index.to(self.buffer.device)
        if self.dither:
            # Each row must be dithered once, so duplicates are summed into one of them and the others zeroed.
            representatives = duplicate_representatives(index)
            rows = (matrix[index] * self.dither).index_add_(0, representatives, rows.to(matrix), alpha=factor)
            is_representative = representatives == torch.arange(len(index), device=index.device)
            rows = rows * is_representative[:, None]
            factor = 1
        matrix.index_add_(0, index, rows.to(matrix), alpha=factor)

    @classmethod
    def from_state(cls, state: dict[str, Tensor], device: torch.device) -> Self:
        """Rebuild a sum from its `state_dict`, or from that of a `RunningSum` with several levels."""
        restored = super().from_state(state, device)
        restored.collapse()
        return restored

    def _adds_directly(self, device: torch.device) -> bool:
        """Whether a term on ``device`` can be added to `buffer` without a temporary."""
        return device == self.buffer.device and not self.dither

    @property
    def dither(self) -> float:
        """The fraction of the sum by which to shift the current term.

        The fractions are evenly spread quantiles of a normal distribution, in pairs of opposite sign.
        """
        if self._count < _UNDITHERED_TERMS or self.buffer.dtype == torch.float64:
            return 0.0
        pair, is_second = divmod(self._count, 2)
        dither = NormalDist(0, _FLOAT32_EPS).inv_cdf(pair * _INVERSE_GOLDEN_RATIO % 1)
        return -dither if is_second else dither


def duplicate_representatives(index: Tensor) -> Tensor:
    """For each element along the last axis, the position of the one that represents all its duplicates."""
    sorted_index, order = index.contiguous().sort(-1)
    return order.gather(-1, torch.searchsorted(sorted_index, index.contiguous()))


def _device_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """The device to keep a sum on: ``device``, unless that lacks the dtype."""
    return float64_device(device) if dtype == torch.float64 else device
