"""Turn a user's ``family`` argument into a `Family`: the distribution that the model's output describes.

The argument is a name, an object, or a mapping with one of these for each head of the model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from infometric.core.errors import ArgumentError
from infometric.geometry.batch_values import BatchValue
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gaussian, KnownStdGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.heads import Heads

FAMILIES: dict[str, ExponentialFamily] = {
    "categorical": Categorical(),
    "bernoulli": Bernoulli(),
    "poisson": Poisson(),
    "gaussian": Gaussian(),
}
FamilyLike: TypeAlias = str | Family | Mapping[Any, "FamilyLike"]


def as_family(family: FamilyLike) -> Family:
    """The family that a user's argument describes.

    `Distribution` and `Heads` cache the layout of the model's outputs, so each run gets a new instance.
    """
    if isinstance(family, Mapping) and family:
        return Heads({key: as_family(head) for key, head in family.items()})
    if isinstance(family, Distribution):
        return replace(family)  # a copy with empty caches
    if isinstance(family, str) and family == "distribution":
        return Distribution()
    if isinstance(family, Gaussian) and callable(family.std):
        return KnownStdGaussian(BatchValue("std", family.std), validate=False)
    if isinstance(family, Family):
        return family
    if isinstance(family, str) and family in FAMILIES:
        return FAMILIES[family]
    raise ArgumentError(
        f"{family!r} is not a family.\nUse {', '.join(map(repr, FAMILIES))}, 'distribution', an object "
        "such as im.families.Gaussian(std=0.1) or im.families.Distribution(function), or a mapping of these."
    )


def as_exponential(family: FamilyLike) -> ExponentialFamily:
    """`as_family`, for callers that need a natural parameter and cumulants."""
    resolved = as_family(family)
    if not isinstance(resolved, ExponentialFamily):
        raise ArgumentError(
            f"NegativeHessian, Mixed and the variance theory need an exponential family, and {resolved!r} is "
            "not given as one.\nUse im.fisher with Probe, Exact or Score, or subclass "
            "im.families.ExponentialFamily."
        )
    return resolved
