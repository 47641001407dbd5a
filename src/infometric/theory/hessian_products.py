"""Hessian-vector products, and estimates from them for Hessians that are too large to materialise.

P is the number of parameters. The *natural parameters* are those of the output distribution, such as logits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.numerics import cast_like
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.second_order.derivatives import flat_gradient, jacobian_rows
from infometric.metric.checks import require_finite


def hessian_vector_products(gradient: Tensor, parameters: Sequence[Tensor], vectors: Tensor) -> Tensor:
    """The products of a scalar's Hessian with each of the ``vectors (K, P)``, as ``(K, P)``.

    The scalar's flat ``gradient (P,)`` must be differentiable in the ``parameters``.
    """
    products = [cast_like(flat_gradient(gradient, parameters, vector), vectors) for vector in vectors]
    return require_finite_derivatives(torch.stack(products))


def require_finite_derivatives(derivatives: Tensor) -> Tensor:
    """Return the derivatives, or raise `NonFiniteError` if one is NaN or infinite."""
    return require_finite(
        derivatives, "A derivative of the output", "Look for a root, logarithm or division at zero."
    )


def sketch_hessians(natural: Tensor, parameters: Sequence[Tensor], probes: int, seed: int) -> Tensor:
    """Estimate the Gram matrix of the Hessians ``H_a`` of N natural parameters, as ``(probes, N, N)``.

    Each probe ``v`` of random signs gives one unbiased estimate, since the mean of ``(H_a v) . (H_b v)`` is
    the Frobenius inner product of ``H_a`` and ``H_b`` (Hutchinson's estimator).
    """
    generator = keyed_generator(natural.device, seed)
    template = natural.new_empty(1, sum(parameter.numel() for parameter in parameters))

    grams = []
    for _ in range(probes):
        probe = signs_like(template, generator)
        gradients = jacobian_rows(natural, parameters, create_graph=True)
        products = torch.cat([hessian_vector_products(gradient, parameters, probe) for gradient in gradients])
        grams.append(products @ products.T)
    return torch.stack(grams)


def jackknife_largest_eigenvalue(grams: Tensor) -> Tensor:
    """The jackknife pseudo-values ``(probes,)`` of the largest eigenvalue of the mean of ``grams``.

    ``grams`` is the result of `sketch_hessians`. Noise inflates the largest eigenvalue of a mean, and the
    mean of the pseudo-values corrects for that bias.
    """
    total = grams.sum(0)
    with_all_probes: Tensor = torch.linalg.eigvalsh(total)[-1]
    leaving_one_out: Tensor = torch.linalg.eigvalsh(total - grams)[:, -1]
    return with_all_probes - leaving_one_out


def mean_and_stderr(samples: Tensor) -> tuple[float, float]:
    """The mean of independent samples, and its standard error."""
    return float(samples.mean()), float(samples.std()) / math.sqrt(len(samples))
