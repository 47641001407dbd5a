"""The base class of the geometries that give a family's energetic information."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.geometry.energetic.distances import Distance
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family

_SIMPSON_RULE = ((0, 1 / 6), (1 / 2, 2 / 3), (1, 1 / 6))  # nodes and weights on [0, 1]


@dataclass(frozen=True, repr=False)
class EnergeticGeometry(ABC):
    """The energetic information ``E`` of a family of distributions, under a distance between their outcomes.

    `infometric.geometry.energetic` defines ``E``. This is a `Geometry`, which documents the methods and whose
    module explains a factor and its columns.

    Attributes:
        family: The family that must read the model's output. It may wrap the one that the user gave.
        distance: The distance between outcomes.
    """

    family: Family
    distance: Distance

    def rank(self, event: torch.Size) -> int:
        return self.family.rank(event)

    def is_sampled(self, event: torch.Size) -> bool:
        return False

    @abstractmethod
    def factor(self, output: Tensor) -> Factor:
        """A factor of the energetic information with respect to outputs ``(N, *event)``."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The squared energy distance between outputs ``(N, *event)``, as float64 ``(N,)``.

        Subclasses with a closed form override this. The default is a bound that is tight for a small step
        ``v = after - before``: the mean of ``v^T E v`` along the segment between the outputs.
        """
        start = to_float64(before)
        valid = self.family.divergence(before, after).isfinite()
        event_axes = [1] * (start.ndim - 1)
        step = (to_float64(after) - start).nan_to_num(0).where(valid.view(-1, *event_axes), 0)

        total = start.new_zeros(len(start))
        with as_global_rng(keyed_generator(before.device, 0)):
            for fraction, weight in _SIMPSON_RULE:
                for column in self.factor(start + fraction * step).columns(self.rank(start.shape[1:])):
                    total += weight * (column * step).reshape(len(step), -1).sum(1).square()
        return total.where(valid, torch.inf)

    def __repr__(self) -> str:
        return f"{self.family!r} with the distance {self.distance!r}"
