"""Families by name."""

from infometric.core.errors import ArgumentError
from infometric.geometry.families.continuous import Gaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.exponential import ExponentialFamily

FAMILIES: dict[str, ExponentialFamily] = {
    "categorical": Categorical(),
    "bernoulli": Bernoulli(),
    "poisson": Poisson(),
    "gaussian": Gaussian(),
}


def as_family(family: str | ExponentialFamily) -> ExponentialFamily:
    """The family that an argument names or is."""
    if isinstance(family, ExponentialFamily):
        return family
    if isinstance(family, str) and family in FAMILIES:
        return FAMILIES[family]
    raise ArgumentError(
        f"{family!r} is not a family.\nUse {', '.join(map(repr, FAMILIES))}, or an object such as "
        "im.families.Gaussian(std=0.1)."
    )
