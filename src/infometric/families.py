"""Output distributions: what the model's output says about the label."""

from infometric.geometry.continuous import Gamma, Gaussian, HeteroscedasticGaussian, NaturalGaussian
from infometric.geometry.cumulants import Cumulants
from infometric.geometry.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.exponential import ExponentialFamily

__all__ = [
    "Bernoulli",
    "Categorical",
    "Cumulants",
    "ExponentialFamily",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "NaturalGaussian",
    "Poisson",
]
