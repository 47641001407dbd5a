"""Choose how much to damp a Kronecker factor, by how well its feedback does on examples that it has not seen.

A factor from a few thousand tokens is noisy, and feedback that trusts it too much does harm. The best damping
differs widely between the factors of one model, and for another kind of text it is heavier still. So the
choice is not the best damping, but the heaviest that keeps most of the benefit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from infometric.quantization.sweep import reorder

_DAMPINGS = (16, 4, 1, 0.25)  # times the mean diagonal
_KEPT_BENEFIT = 0.88  # of the logarithm of the best cost
_WORTHWHILE_COST = 0.97
_ENTRIES_AT_ONCE = 2**24


class Damping(NamedTuple):
    """A multiple of a factor's mean diagonal, and the share of the KL that is left by feedback with it."""

    amount: float
    cost: float


def choose_damping(factor: Tensor, validation: Tensor) -> Damping | None:
    """One damping for a stack of factors, or None if their feedback does not help.

    Args:
        factor: ``(matrices, n, n)``.
        validation: Vectors ``(matrices, k, n)`` whose outer products add up to the factor of other examples.
    """
    without_feedback = float(validation.square().sum())
    if not without_feedback:
        return None

    step = max(1, _ENTRIES_AT_ONCE // factor[0].numel())
    parts = list(zip(factor.split(step), validation.split(step), strict=True))
    tried: list[Damping] = []
    for amount in _DAMPINGS:
        cost = sum(_cost(*part, amount) for part in parts) / without_feedback
        if tried and cost > tried[-1].cost:
            break
        tried.append(Damping(amount, cost))

    best = tried[-1].cost
    if not best < _WORTHWHILE_COST:
        return None
    return next(damping for damping in tried if damping.cost <= best**_KEPT_BENEFIT)


def damp_(factor: Tensor, amount: float) -> Tensor:
    """Add a multiple of each matrix's mean diagonal to it. A matrix of zeros becomes one without feedback."""
    diagonal = factor.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1, keepdim=True)
    diagonal.add_(amount * mean.where(mean > 0, 1))
    return factor


def _cost(factor: Tensor, validation: Tensor, amount: float) -> float:
    """``tr(L^-1 V L^-T)``, for the damped factor ``L D L^T`` and the validation's factor ``V``."""
    order = factor.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
    lower = torch.linalg.cholesky(damp_(reorder(factor, order, order), amount))
    residuals = torch.linalg.solve_triangular(lower, reorder(validation, None, order).mT, upper=False)
    return float(residuals.mul_(lower.diagonal(dim1=1, dim2=2)[:, :, None]).square_().sum())
