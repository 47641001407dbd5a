"""The energetic information of each family, with respect to its output (Thomas et al., 2016).

    E = -E[d(y, y') s(y) s(y')^T]

for independent outcomes ``y`` and ``y'`` with scores ``s``. A distance is summed over independent
positions, and so then is ``E``.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.geometry.energetic.base import Energetic
from infometric.geometry.energetic.distances import Distance, DistanceLike, Euclidean, Ordinal, as_distance
from infometric.geometry.energetic.distributions import OfDistribution, Vectors
from infometric.geometry.energetic.embedding import DistanceError
from infometric.geometry.energetic.examples import ByExample, Labelled, numbers_error
from infometric.geometry.energetic.joint import Joint, JointFactor
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import (
    Gaussian,
    HeteroscedasticGaussian,
    NaturalGaussian,
    mean_and_std,
)
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson, two_classes
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.heads import Heads
from infometric.geometry.families.product import Part, Product


class _Classes(Energetic):
    def rank(self, event: torch.Size) -> int:
        return self.distance.rank(event[0])

    def factor(self, output: Tensor) -> Factor:
        return self.distance.factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.distance.between(before, after)


class _Coin(Energetic):
    """Two classes, of which the first has the logit zero."""

    def factor(self, output: Tensor) -> Factor:
        (column,) = self._of_classes.factor(two_classes(output)).columns(1)
        return ExplicitFactor(column[None, :, 1])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._of_classes.between(two_classes(before), two_classes(after))

    @property
    def _of_classes(self) -> Distance:
        return Ordinal() if self.distance.absolute else self.distance


class _Counts(Energetic):
    """``2 sum_k (d CDF_k)^2 = 2 rate^2 sum_k p_k^2``, and the last sum is a Bessel function."""

    def factor(self, output: Tensor) -> Factor:
        rate = to_float64(output).exp()
        return ExplicitFactor((rate * (2 * torch.special.i0e(2 * rate)).sqrt()).to(output)[None])


@dataclass(frozen=True, repr=False)
class _Normal(Energetic):
    """``diag(1, 1/2) / (std sqrt(pi))`` in ``(mean, std)``, where the Fisher is ``diag(1, 2) / std^2``."""

    family: ExponentialFamily

    def factor(self, output: Tensor) -> Factor:
        if isinstance(self.family, Gaussian):
            return ExplicitFactor(
                torch.full_like(output, (self.family._std * math.sqrt(math.pi)) ** -0.5)[None]
            )
        scale = (self._moments(output)[1][:, None] / math.sqrt(math.pi)).sqrt().to(output)
        of_mean, *of_std = self.family.factor(output).columns(self.rank(output.shape[1:]))
        return ExplicitFactor(scale * torch.stack([of_mean, *(column / 2 for column in of_std)]))

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        (mean, std), (end, spread) = self._moments(before), self._moments(after)
        gap, width = end - mean, math.sqrt(2) * torch.hypot(std, spread)  # y - y' is normal too
        apart = gap * (gap / width).erf() + width * (-(gap / width).square()).exp() / math.sqrt(math.pi)
        return 2 * (apart - (std + spread) / math.sqrt(math.pi))

    def _moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.family, Gaussian):
            return to_float64(output), torch.full_like(to_float64(output), self.family._std)
        return mean_and_std(self.family.natural(to_float64(output)))


@dataclass(frozen=True, repr=False)
class _NormalVector(Energetic):
    family: Joint

    def factor(self, output: Tensor) -> Factor:
        return JointFactor(self.family.each, output)


@dataclass(frozen=True, repr=False)
class _OfHeads(Energetic):
    """The sum over the heads. Its own ``distance`` is that of the first."""

    family: Heads
    heads: Mapping[Any, Energetic]

    def rank(self, event: torch.Size) -> int:
        return self._product(event).rank(event)

    def sampled(self, event: torch.Size) -> bool:
        return self._product(event).sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self._product(output.shape[1:]).factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._product(before.shape[1:]).divergence(before, after)

    def __repr__(self) -> str:
        return repr(dict(self.heads))

    def _product(self, event: torch.Size) -> Product[Energetic]:
        pairs = zip(self.family.product(event).parts, self.heads.values(), strict=True)
        return Product([Part(head, part.event, part.copies) for part, head in pairs])


def _of_heads(family: Heads, distance: DistanceLike | Mapping[Any, Any]) -> Energetic:
    distances = distance if isinstance(distance, Mapping) else dict.fromkeys(family.families, distance)
    if distances.keys() != family.families.keys():
        raise DistanceError(
            f"There are distances for {list(distances)}, but the heads are {list(family.families)}.\n"
            "Give one for each head."
        )
    heads = {key: energetic_geometry(head, distances[key]) for key, head in family.families.items()}
    reading = Heads({key: head.family for key, head in heads.items()})
    return _OfHeads(reading, next(iter(heads.values())).distance, heads)


def energetic_geometry(family: Family, distance: DistanceLike | Mapping[Any, Any]) -> Energetic:
    """The energetic information of a family under a distance. Its ``repr`` names both."""
    if isinstance(family, Heads):
        return _of_heads(family, distance)
    if isinstance(distance, Mapping):
        raise DistanceError(f"{family!r} has no heads.\nGive one distance, not a mapping.")
    distance = as_distance(distance)
    if isinstance(family, Distribution):
        if not distance.absolute:
            return ByExample(Labelled(family, distance), distance)
        joint = isinstance(distance, Euclidean) and distance.joint
        return OfDistribution(Vectors(family.function, draws=family.draws) if joint else family, distance)
    normal = Gaussian | HeteroscedasticGaussian | NaturalGaussian
    if isinstance(distance, Euclidean) and distance.joint:
        if not isinstance(family, normal):
            raise DistanceError(
                f"{distance!r} has a closed form for Gaussians alone, not for {family!r}.\n"
                "Leave out joint=True to sum the distance over positions, or use im.from_scores."
            )
        return _NormalVector(Joint(family), distance)
    if distance.given and isinstance(family, Categorical | Bernoulli):
        return ByExample(Labelled(family, distance), distance)
    if isinstance(family, Categorical):
        return _Classes(family, distance)
    if isinstance(family, Bernoulli):
        return _Coin(family, distance)
    if not isinstance(family, normal | Poisson):
        raise DistanceError(
            f"The energetic information of {family!r} has no closed form here.\n"
            "Give it as an im.families.Distribution, or use im.from_scores(scores, distances)."
        )
    if not distance.absolute:
        raise numbers_error(distance, repr(family))
    return _Counts(family, distance) if isinstance(family, Poisson) else _Normal(family, distance)
