"""Choose the geometry that computes the energetic information for a family and a distance.

The *family* is the distribution that the model's output describes, and the *distance* is between its
outcomes. `infometric.geometry.energetic` defines the information, and `Geometry` the methods that compute it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.geometry.energetic.base import EnergeticGeometry
from infometric.geometry.energetic.distances import Distance, DistanceLike, Euclidean, as_distance
from infometric.geometry.energetic.distributions import DistributionEnergetic, JointDistribution
from infometric.geometry.energetic.embedding import DistanceError
from infometric.geometry.energetic.exponential import (
    BernoulliEnergetic,
    CategoricalEnergetic,
    GaussianEnergetic,
    JointGaussianEnergetic,
    PoissonEnergetic,
)
from infometric.geometry.energetic.joint import JointGaussian
from infometric.geometry.energetic.per_example import LogitsWithTable, PerExampleEnergetic, no_classes_error
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gaussian, HeteroscedasticGaussian, NaturalGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.heads import Heads
from infometric.geometry.families.product import Marginal, ProductGeometry

_GAUSSIAN_FAMILIES = (Gaussian, HeteroscedasticGaussian, NaturalGaussian)


def energetic_geometry(family: Family, distance: DistanceLike | Mapping[Any, Any]) -> EnergeticGeometry:
    """The energetic information of a family under a distance. Its ``repr`` names both.

    Read the model's output with the returned geometry's ``family``, which may wrap the one given here.

    Args:
        family: A result of `as_family`.
        distance: The user's argument. For `Heads` it may be a mapping, with a distance for each head.
    """
    if isinstance(family, Heads):
        return _heads_geometry(family, distance)
    if isinstance(distance, Mapping):
        raise DistanceError(f"{family!r} has no heads.\nGive one distance, not a mapping.")

    distance = as_distance(distance)
    if isinstance(family, Distribution):
        return _distribution_geometry(family, distance)

    if _is_joint(distance):
        if not isinstance(family, _GAUSSIAN_FAMILIES):
            raise DistanceError(
                f"{distance!r} has a closed form for Gaussians alone, not for {family!r}.\n"
                "Leave out joint=True to sum the distance over positions, or use im.from_scores."
            )
        return JointGaussianEnergetic(JointGaussian(family), distance)

    # Families over classes take any distance.
    if isinstance(family, Categorical | Bernoulli) and distance.batch_value is not None:
        return PerExampleEnergetic(LogitsWithTable(family, distance), distance)
    if isinstance(family, Categorical):
        return CategoricalEnergetic(family, distance)
    if isinstance(family, Bernoulli):
        return BernoulliEnergetic(family, distance)

    # Families over numbers take only |y - y'|.
    if not isinstance(family, (*_GAUSSIAN_FAMILIES, Poisson)):
        raise DistanceError(
            f"The energetic information of {family!r} has no closed form here.\n"
            "Give it as an im.families.Distribution, or use im.from_scores(scores, distances)."
        )
    if not distance.is_numeric:
        raise no_classes_error(distance, repr(family))
    if isinstance(family, Poisson):
        return PoissonEnergetic(family, distance)
    return GaussianEnergetic(family, distance)


def _is_joint(distance: Distance) -> bool:
    return isinstance(distance, Euclidean) and distance.joint


def _distribution_geometry(family: Distribution, distance: Distance) -> EnergeticGeometry:
    if not distance.is_numeric:  # it is between classes, so the distribution must have logits
        return PerExampleEnergetic(LogitsWithTable(family, distance), distance)
    if _is_joint(distance):
        family = JointDistribution(family.function, draws=family.draws)
    return DistributionEnergetic(family, distance)


def _heads_geometry(family: Heads, distance: DistanceLike | Mapping[Any, Any]) -> EnergeticGeometry:
    distances = distance if isinstance(distance, Mapping) else dict.fromkeys(family.families, distance)
    if distances.keys() != family.families.keys():
        raise DistanceError(
            f"There are distances for {list(distances)}, but the heads are {list(family.families)}.\n"
            "Give one for each head."
        )

    geometries = {key: energetic_geometry(head, distances[key]) for key, head in family.families.items()}
    wrapped_family = Heads({key: geometry.family for key, geometry in geometries.items()})
    first_distance = next(iter(geometries.values())).distance
    return _HeadsEnergetic(wrapped_family, first_distance, geometries)


@dataclass(frozen=True, repr=False)
class _HeadsEnergetic(EnergeticGeometry):
    """The sum of the energetic information of several heads.

    Attributes:
        heads: Each head's geometry, with its own distance. The inherited ``distance`` is the first head's.
    """

    family: Heads
    heads: Mapping[Any, EnergeticGeometry]

    def rank(self, event: torch.Size) -> int:
        return self._product(event).rank(event)

    def is_sampled(self, event: torch.Size) -> bool:
        return self._product(event).is_sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self._product(output.shape[1:]).factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._product(before.shape[1:]).divergence(before, after)

    def __repr__(self) -> str:
        return repr(dict(self.heads))

    def _product(self, event: torch.Size) -> ProductGeometry[EnergeticGeometry]:
        """The family's layout of the heads, with each head's Fisher replaced by its energetic information."""
        marginals = []
        for marginal, geometry in zip(self.family.product(event).marginals, self.heads.values(), strict=True):
            marginals.append(Marginal(geometry, marginal.event, marginal.copies))
        return ProductGeometry(marginals)
