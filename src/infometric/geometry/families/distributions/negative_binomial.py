"""The negative binomial's Fisher information and KL divergence, at a cost that does not grow with its mean.

Let ``Y`` be the count and ``r`` the ``total_count``. Both quantities need the expectation of
``lgamma(r + Y)`` or of its second derivative, which as a sum over counts is long for a large mean. Gauss's
integral for the digamma function turns each into an integral over ``t > 0`` of the Laplace transform

    E exp(-t Y) = (1 + exp(logits) (1 - exp(-t)))^(-r).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import logsigmoid

from infometric.core.memory import tile_size

_STEP = 0.3  # of the trapezoidal rule in log t, whose error is about exp(-pi^2 / step)
_LOG_RANGE = (-36.0, 4.0)  # the range of log(t * decay_rate) that is integrated over
_MIN_DECAY_RATE = 1e-60  # keeps t finite where the decay rate is zero


def total_count_information(distribution: td.NegativeBinomial) -> Tensor:
    """The Fisher information about ``r``: ``E[trigamma(r) - trigamma(r + Y)]``."""
    r = distribution.total_count
    return _gauss_integral(distribution, r, lambda t: t**2 * (-r * t).exp())


def negative_binomial_kl(p: td.NegativeBinomial, q: td.NegativeBinomial) -> Tensor:
    """``KL(p || q)``, as the expectation under ``p`` of each term of ``log p(Y) - log q(Y)``.

    A log-probability is ``lgamma(r + Y) - lgamma(r) + r log(1 - probs) + Y log(probs) - lgamma(1 + Y)``.
    """
    smaller_r = p.total_count.minimum(q.total_count)
    difference = p.total_count - q.total_count

    def kernel(t: Tensor) -> Tensor:
        """``|exp(-r_p t) - exp(-r_q t)|``, without cancellation."""
        return -(-smaller_r * t).exp() * (-difference.abs() * t).expm1()

    gamma_terms = difference.sign() * _gauss_integral(p, smaller_r, kernel)
    constant_terms = p.total_count * logsigmoid(-p.logits) - q.total_count * logsigmoid(-q.logits)
    count_terms: Tensor = p.mean * (logsigmoid(p.logits) - logsigmoid(q.logits))
    return gamma_terms + constant_terms + count_terms.where(p.mean != 0, 0)


def _gauss_integral(
    distribution: td.NegativeBinomial, decay_rate: Tensor, kernel: Callable[[Tensor], Tensor]
) -> Tensor:
    """Integrate ``kernel(t) E[1 - exp(-t Y)] / (1 - exp(-t))`` with respect to ``log t``.

    The kernel must fall off like ``exp(-decay_rate t)``, which sets the range of ``t``. There is one
    ``decay_rate`` for each distribution in the batch.
    """
    nodes = torch.arange(*_LOG_RANGE, _STEP, dtype=decay_rate.dtype, device=decay_rate.device).exp()
    nodes_per_tile = max(1, tile_size(decay_rate.device) // max(1, len(decay_rate)))
    odds = distribution.logits.exp()

    total = torch.zeros_like(decay_rate)
    for tile in nodes.split(nodes_per_tile):
        t = tile[:, None] / decay_rate.clamp_min(_MIN_DECAY_RATE)
        denominator = -(-t).expm1()
        transform_minus_one = (-distribution.total_count * (odds * denominator).log1p()).expm1()
        total -= (kernel(t) * transform_minus_one / denominator).sum(0)
    return _STEP * total
