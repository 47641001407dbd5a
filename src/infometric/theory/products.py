"""The natural parameters' Hessians by their products with vectors, where they are too large to write out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.numerics import cast_like
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.second_order.derivatives import flat_gradient, jacobian_rows
from infometric.metric.solvers import require_finite


def products(slope: Tensor, parameters: Sequence[Tensor], rows: Tensor) -> Tensor:
    """The products of a Hessian with ``rows (K, P)``, from its gradient ``slope`` with a graph."""
    return require_finite_derivatives(
        torch.stack([cast_like(flat_gradient(slope, parameters, row), rows) for row in rows])
    )


def require_finite_derivatives(tensor: Tensor) -> Tensor:
    """The tensor, unless it holds a NaN or an infinity."""
    return require_finite(
        tensor, "A derivative of the output", "Look for a root, logarithm or division at zero."
    )


def sketch(natural: Tensor, parameters: Sequence[Tensor], probes: int, seed: int) -> Tensor:
    """Unbiased estimates ``(probes, N, N)`` of the inner products of the Hessians of N natural parameters.

    For random signs ``v``, the mean of ``H_a v . H_b v`` is the sum of the entries of ``H_a * H_b``.
    """
    generator, grams = keyed_generator(natural.device, seed), []
    blank = natural.new_empty(1, sum(parameter.numel() for parameter in parameters))
    for _ in range(probes):
        signs, slopes = signs_like(blank, generator), jacobian_rows(natural, parameters, again=True)
        images = torch.cat([products(slope, parameters, signs) for slope in slopes])
        grams.append(images @ images.T)
    return torch.stack(grams)


def largest_eigenvalue(grams: Tensor) -> Tensor:
    """The jackknife's pseudo-values for the largest eigenvalue of the mean, which noise would inflate."""
    total = grams.sum(0)
    values: Tensor = torch.linalg.eigvalsh(total)[-1] - torch.linalg.eigvalsh(total - grams)[:, -1]
    return values


def mean_and_error(samples: Tensor) -> tuple[float, float]:
    """The mean of independent samples, and its standard error."""
    return float(samples.mean()), float(samples.std()) / math.sqrt(len(samples))
