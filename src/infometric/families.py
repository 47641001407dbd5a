"""Output distributions: how a model's output is read as a distribution over labels.

The Fisher information belongs to a model *and* a likelihood, so every entry point takes a ``family``.
Choose the one whose negative log-likelihood is your training loss:

| Loss | Family | The model outputs |
|---|---|---|
| Cross-entropy | `Categorical` | Logits or log-probabilities |
| Binary cross-entropy | `Bernoulli` | One logit per label |
| Squared error | `Gaussian` | Means |
| Gaussian, with a predicted variance | `HeteroscedasticGaussian` | ``(mean, log std)`` |
| Poisson | `Poisson` | Log rates |
| Gamma | `Gamma` | ``(log shape, log rate)`` |
| ``-distribution.log_prob(y)`` | `Distribution` | Whatever builds the ``torch.distributions`` object |

To add an exponential family of your own, subclass `ExponentialFamily`.
"""

from infometric.geometry.families.continuous import Gamma, Gaussian, HeteroscedasticGaussian, NaturalGaussian
from infometric.geometry.families.cumulants import Cumulants
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.exponential import ExponentialFamily

__all__ = [
    "Bernoulli",
    "Categorical",
    "Cumulants",
    "Distribution",
    "ExponentialFamily",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "NaturalGaussian",
    "Poisson",
]
