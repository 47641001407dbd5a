"""The energetic information of each family, with respect to its output (Thomas et al., 2016).

    E = -E[d(y, y') s(y) s(y')^T]

for independent outcomes ``y`` and ``y'`` with scores ``s``. A distance is summed over independent
positions, and so then is ``E``.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.geometry.energetic.distances import Distance, DistanceLike, Euclidean, Ordinal, as_distance
from infometric.geometry.energetic.embedding import DistanceError
from infometric.geometry.energetic.joint import Joint, JointFactor
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.continuous import (
    Gaussian,
    HeteroscedasticGaussian,
    NaturalGaussian,
    mean_and_std,
)
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.exponential import ExponentialFamily


@dataclass(frozen=True, repr=False)
class Energetic(ABC):
    """A family's energetic information. ``family`` is the one that reads the model's output."""

    family: ExponentialFamily
    distance: Distance

    def rank(self, event: torch.Size) -> int:
        return self.family.rank(event)

    @abstractmethod
    def factor(self, output: Tensor) -> Factor:
        """The factor at outputs ``(N, *event)``."""

    def __repr__(self) -> str:
        return f"{self.family!r} with the distance {self.distance!r}"


class _Classes(Energetic):
    def rank(self, event: torch.Size) -> int:
        return self.distance.rank(event[0])

    def factor(self, output: Tensor) -> Factor:
        return self.distance.factor(output)


class _Coin(Energetic):
    """Two classes, of which the first has the logit zero."""

    def factor(self, output: Tensor) -> Factor:
        distance = Ordinal() if _is_absolute(self.distance) else self.distance
        (column,) = distance.factor(torch.stack([torch.zeros_like(output), output], -1)).columns(1)
        return ExplicitFactor(column[None, :, 1])


class _Counts(Energetic):
    """``2 sum_k (d CDF_k)^2 = 2 rate^2 sum_k p_k^2``, and the last sum is a Bessel function."""

    def factor(self, output: Tensor) -> Factor:
        rate = output.double().exp()
        return ExplicitFactor((rate * (2 * torch.special.i0e(2 * rate)).sqrt()).to(output)[None])


class _Normal(Energetic):
    """``diag(1, 1/2) / (std sqrt(pi))`` in ``(mean, std)``, where the Fisher is ``diag(1, 2) / std^2``."""

    def factor(self, output: Tensor) -> Factor:
        if isinstance(self.family, Gaussian):
            return ExplicitFactor(
                torch.full_like(output, (self.family.std * math.sqrt(math.pi)) ** -0.5)[None]
            )
        _, std = mean_and_std(self.family.natural(output.double()))
        scale = (std[:, None] / math.sqrt(math.pi)).sqrt().to(output)
        of_mean, of_std = self.family.factor(output).columns(2)
        return ExplicitFactor(torch.stack([scale * of_mean, scale * of_std / 2]))


@dataclass(frozen=True, repr=False)
class _NormalVector(Energetic):
    family: Joint

    def factor(self, output: Tensor) -> Factor:
        return JointFactor(self.family.each, output)


def energetic_geometry(family: ExponentialFamily, distance: DistanceLike) -> Energetic:
    """The energetic information of a family under a distance. Its ``repr`` names both."""
    distance = as_distance(distance)
    normal = isinstance(family, Gaussian | HeteroscedasticGaussian | NaturalGaussian)
    if isinstance(distance, Euclidean) and distance.joint:
        if not normal:
            raise DistanceError(
                f"{distance!r} has a closed form for Gaussians alone, not for {family!r}.\n"
                "Leave out joint=True to sum the distance over positions, or use im.from_scores."
            )
        return _NormalVector(Joint(family), distance)
    if isinstance(family, Categorical):
        return _Classes(family, distance)
    if isinstance(family, Bernoulli):
        return _Coin(family, distance)
    if not normal and not isinstance(family, Poisson):
        raise DistanceError(
            f"The energetic information of {family!r} has no closed form here.\n"
            "Estimate it from sampled outcomes with im.from_scores(scores, distances)."
        )
    if not _is_absolute(distance):
        raise DistanceError(
            f"{distance!r} is a distance between classes, and {family!r} has numbers for outcomes.\n"
            "Use im.distances.Euclidean(), or im.from_scores for any other distance."
        )
    return _Counts(family, distance) if isinstance(family, Poisson) else _Normal(family, distance)


def _is_absolute(distance: Distance) -> bool:
    """Whether it is ``|y - y'|`` between the outcomes themselves."""
    if isinstance(distance, Ordinal):
        return distance.values is None
    return isinstance(distance, Euclidean) and distance.embedding is None
