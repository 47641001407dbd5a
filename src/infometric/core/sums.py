"""Running sums that stay accurate and in range in float32."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import NormalDist
from typing import Literal, Self

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import float64_device, ldexp, ldexp_, to_float64

_FAN = 128
_UNDITHERED = 128  # terms, whose rounding adds up to 1e-5 at the worst
_GOLDEN = (math.sqrt(5) - 1) / 2


class RunningSum:
    """A sum of tensors, kept as ``2**exponent`` times a cascade of partial sums.

    Batches are added to `head`. Every 128 of them it is emptied into a second level, and so on up, so
    rounding error grows with the logarithm of their number. That needs no float64, which would double
    the memory and is slow on most accelerators.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.exponent = 0
        self._levels = [torch.zeros(shape, dtype=dtype, device=_home(dtype, device))]
        self._batches = 0

    @property
    def head(self) -> Tensor:
        """The tensor to add to, in place and in the sum's units."""
        return self._levels[0]

    def close_batch(self) -> None:
        """Mark the end of a batch."""
        self._batches += 1
        level = 1
        while self._batches % _FAN**level == 0:
            if level == len(self._levels):
                self._levels.append(torch.zeros_like(self.head))
            self._levels[level] += self._levels[level - 1]
            self._levels[level - 1].zero_()
            level += 1

    def rescale(self, exponent: int) -> None:
        """Change the units, and keep the value."""
        for level in self._levels:
            ldexp_(level, self.exponent - exponent)
        self.exponent = exponent

    def scaled_total(self, factor: float) -> Tensor:
        """A new tensor: ``factor`` times the sum, in its units."""
        total = self.head * factor
        for level in self._levels[1:]:
            total.add_(level, alpha=factor)
        return total

    def total(self, factor: float = 1.0) -> Tensor:
        """A new tensor: ``factor`` times the sum."""
        return ldexp_(self.scaled_total(factor), self.exponent)

    def power_sum(self, power: Literal[1, 2]) -> Tensor:
        """The sum of the entries or of their squares, in float64, and on the sum's device if that has it."""
        whole = (self.head if len(self._levels) == 1 else self.scaled_total(1)).view(-1)
        if power == 1:
            return ldexp_(to_float64(whole.sum()), self.exponent)
        rows = whole.view(-1, math.gcd(len(whole), 1024))  # short, so that float32 holds their squares
        return ldexp_(to_float64(torch.linalg.vector_norm(rows, dim=1)).square().sum(), 2 * self.exponent)

    def collapse(self) -> Tensor:
        """Gather the whole sum in `head`, and return that."""
        if self._levels[1:]:
            self._levels = [self.scaled_total(1)]
        return self.head

    def merge(self, other: "RunningSum") -> None:
        """Add another sum."""
        self.rescale(max(self.exponent, other.exponent))
        self._levels[-1] += ldexp(other.scaled_total(1), other.exponent - self.exponent).to(self.head)

    def decay(self, factor: float) -> None:
        """Multiply by ``factor``."""
        for level in self._levels:
            level.mul_(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """All that is needed to go on, bit for bit."""
        levels = {str(number): level for number, level in enumerate(self._levels)}
        return {"counts": torch.tensor([self.exponent, self._batches], device="cpu"), **levels}

    @classmethod
    def from_state(cls, state: dict[str, Tensor], device: torch.device) -> Self:
        """The inverse of `state_dict`."""
        restored = cls((), torch.float32, device)
        restored.exponent, restored._batches = state["counts"].tolist()
        device = _home(state["0"].dtype, device)
        restored._levels = [state[str(number)].to(device, copy=True) for number in range(len(state) - 1)]
        return restored


def _home(dtype: torch.dtype, device: torch.device) -> torch.device:
    return float64_device(device) if dtype == torch.float64 else device


def first_places(index: Tensor) -> Tensor:
    """For each entry along the last axis, the place of the one that stands for all that equal it."""
    ordered, order = index.contiguous().sort(-1)
    return order.gather(-1, torch.searchsorted(ordered, index.contiguous()))


class FlatSum(RunningSum):
    """A flat sum as large as a parameter, which has no room for a cascade.

    Rounding to the nearest number errs the same way again and again once the terms are far smaller than the
    sum, and in the end drops them. So each late term is first moved by about one unit of the sum's last
    place, and the next by as much the other way. That makes the rounding unbiased: a million terms keep four
    digits. Add by `add`, or else call `open_term` and then `adding` or `add_rows`.
    """

    def close_batch(self) -> None:
        """Terms count here, not batches."""

    def open_term(self) -> None:
        """Mark the start of a term."""
        self._batches += 1

    def add(self, term: Tensor) -> None:
        """Add a whole term."""
        self.open_term()
        with self.adding(slice(None), term.device) as total:
            total += term.to(total.dtype)

    def spans(self, grain: int, device: torch.device) -> list[slice]:
        """Multiples of ``grain`` entries to give to `adding`, as long as is good for work on ``device``."""
        if self._is_plain(device):
            return [slice(0, len(self.head))]
        width = max(1, tile_size(device) // grain) * grain
        return [slice(start, start + width) for start in range(0, len(self.head), width)]

    @contextmanager
    def adding(self, span: slice, device: torch.device) -> Iterator[Tensor]:
        """A tensor on ``device``. What is added to it in place goes to a ``span`` of the sum."""
        part = self.head[span]
        if self._is_plain(device):
            yield part
        elif device == part.device:
            yield (term := part * self._dither)
            part += term
        else:
            yield (term := torch.zeros_like(part, device=device))
            part += term.to(part.device).add_(part, alpha=self._dither)

    def add_rows(self, index: Tensor, rows: Tensor, factor: float) -> None:
        """Add ``factor * rows`` to some rows of the sum as a table, and touch no others."""
        table, index = self.head.view(-1, rows.shape[1]), index.to(self.head.device)
        if self._dither:
            first = first_places(index)
            rows = (table[index] * self._dither).index_add_(0, first, rows.to(table), alpha=factor)
            rows, factor = rows * (first == torch.arange(len(first), device=first.device))[:, None], 1
        table.index_add_(0, index, rows.to(table), alpha=factor)

    @classmethod
    def from_state(cls, state: dict[str, Tensor], device: torch.device) -> Self:
        """The state may be a cascade's."""
        restored = super().from_state(state, device)
        restored.collapse()
        return restored

    def _is_plain(self, device: torch.device) -> bool:
        return device == self.head.device and not self._dither

    @property
    def _dither(self) -> float:
        """The share of the sum to move this term by: evenly spread normal quantiles, in opposite pairs."""
        if self._batches < _UNDITHERED or self.head.dtype == torch.float64:
            return 0.0
        pair, second = divmod(self._batches, 2)
        return NormalDist(0, 2.0**-23).inv_cdf(pair * _GOLDEN % 1) * (-1 if second else 1)
