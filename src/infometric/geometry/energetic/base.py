"""What every family's energetic information has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.geometry.energetic.distances import Distance
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family


@dataclass(frozen=True, repr=False)
class Energetic(ABC):
    """A family's energetic information. ``family`` is the one that reads the model's output."""

    family: Family
    distance: Distance

    def rank(self, event: torch.Size) -> int:
        return self.family.rank(event)

    def sampled(self, event: torch.Size) -> bool:
        return False

    @abstractmethod
    def factor(self, output: Tensor) -> Factor:
        """The factor at outputs ``(N, *event)``."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The squared energy distance; or here, for want of a closed form, a bound that is tight for a small
        step: the mean of ``v^T E v`` along the straight way between the outputs, by Simpson's rule.
        """  # noqa: D205
        start, end = to_float64(before), to_float64(after)
        valid = self.family.divergence(before, after).isfinite()
        step = (end - start).nan_to_num(0).where(valid.view(-1, *[1] * (start.ndim - 1)), 0)
        total = start.new_zeros(len(start))
        with as_global_rng(keyed_generator(before.device, 0)):
            for share, weight in ((0, 1 / 6), (1 / 2, 2 / 3), (1, 1 / 6)):
                for column in self.factor(start + share * step).columns(self.rank(start.shape[1:])):
                    total += weight * (column * step).reshape(len(step), -1).sum(1).square()
        return total.where(valid, torch.inf)

    def __repr__(self) -> str:
        return f"{self.family!r} with the distance {self.distance!r}"
