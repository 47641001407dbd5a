"""A running sum that stays accurate and in range in float32."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from infometric.core.numerics import shift_, shifted

_FAN = 128


class RunningSum:
    """A sum of tensors, kept as ``2**exponent`` times a cascade of partial sums.

    Batches are added to `head`. Every 128 of them it is emptied into a second level, and so on up, so
    rounding error grows with the logarithm of their number. That needs no float64, which would double
    the memory and is slow on most accelerators.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.exponent = 0
        self._levels = [torch.zeros(shape, dtype=dtype, device=device)]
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
            shift_(level, self.exponent - exponent)
        self.exponent = exponent

    def scaled_total(self, factor: float) -> Tensor:
        """A new tensor: ``factor`` times the sum, in its units."""
        total = self.head * factor
        for level in self._levels[1:]:
            total.add_(level, alpha=factor)
        return total

    def total(self, factor: float = 1.0) -> Tensor:
        """A new tensor: ``factor`` times the sum."""
        return shift_(self.scaled_total(factor), self.exponent)

    def power_sum(self, power: Literal[1, 2]) -> Tensor:
        """The sum of the entries or of their squares, in float64 and on the sum's device."""
        whole = (self.head if len(self._levels) == 1 else self.scaled_total(1)).view(-1)
        if power == 1:
            return shift_(whole.sum().double(), self.exponent)
        rows = whole.view(-1, math.gcd(len(whole), 1024))  # short, so that float32 holds their squares
        return shift_(torch.linalg.vector_norm(rows, dim=1).double().square().sum(), 2 * self.exponent)

    def collapse(self) -> Tensor:
        """Gather the whole sum in `head`, and return that."""
        self._levels = [self.scaled_total(1)]
        return self.head

    def merge(self, other: "RunningSum") -> None:
        """Add another sum."""
        self.rescale(max(self.exponent, other.exponent))
        self._levels[-1] += shifted(other.scaled_total(1), other.exponent - self.exponent).to(self.head)

    def decay(self, factor: float) -> None:
        """Multiply by ``factor``."""
        for level in self._levels:
            level.mul_(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """All that is needed to go on, bit for bit."""
        levels = {str(number): level for number, level in enumerate(self._levels)}
        return {"counts": torch.tensor([self.exponent, self._batches]), **levels}

    @classmethod
    def from_state(cls, state: dict[str, Tensor], device: torch.device) -> "RunningSum":
        """The inverse of `state_dict`."""
        restored = cls((), torch.float32, device)
        restored.exponent, restored._batches = state["counts"].tolist()
        restored._levels = [state[str(number)].to(device, copy=True) for number in range(len(state) - 1)]
        return restored
