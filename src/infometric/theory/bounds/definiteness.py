"""Bounds on how likely `NegativeHessian` is to be indefinite at one input, and by how much.

`infometric.bounds` defines the letters. A *position* is one prediction of the input, such as a token.
"""

import torch
from torch import Tensor

from infometric.core.errors import check_count
from infometric.estimators.hessian import NegativeHessian
from infometric.theory.bounds.result import Bound, probability_bound
from infometric.theory.expansion import Expansion, check_expansion, stacked_hessians


def psd_probability(at: Expansion, *, samples: int = 1, sharp: bool = False) -> Bound:
    """A lower bound on the probability that `NegativeHessian` is positive semidefinite.

        1 - C |rho|^2 lambda_max(I) / (N lambda_min(F)^2)

    This is Soen and Sun's Theorem 10. Here ``rho`` holds the spectral radius of the Hessian of each of the C
    natural parameters, ``I`` is the statistic's covariance, and ``F`` is the Fisher.

    The bound is 0, and vacuous, if ``F`` is singular, as it is whenever there are more parameters than
    outputs. For a data set, whose Fisher has a higher rank, use `dataset_psd_probability`.

    Args:
        at: The model at one input, from `expand`.
        samples: N, the number of labels for each position.
        sharp: Use the smaller of two other numerators, neither of which is ever larger than the theorem's:
            ``|rho|^2 trace(I)``, and the total variance of the estimate's entries.
    """
    check_expansion(at)
    check_count("samples", samples)
    radii = _spectral_radii(at)

    eigenvalues = torch.linalg.eigvalsh(at.fisher())
    rounding = len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps * eigenvalues[-1]
    if eigenvalues[0] <= rounding:
        note = "The Fisher is singular, so the smallest noise can make the estimate indefinite."
        return Bound(0.0, vacuous=True, note=note)

    squared_radii = radii.square().sum()
    if sharp:
        statistic_variances, _ = at.cumulants.marginals()
        total_variance = at.variance(NegativeHessian()).sum()
        numerator = min(squared_radii * statistic_variances.sum(), total_variance)
    else:
        largest_variance = torch.linalg.eigvalsh(at.cumulants.tensor(order=2)).max()
        numerator = len(radii) * squared_radii * largest_variance
    return probability_bound(float(numerator / eigenvalues[0] ** 2), samples)


def eigenvalue_floor(at: Expansion, labels: Tensor, *, sharp: bool = False) -> Bound:
    """A lower bound on the smallest eigenvalue of `NegativeHessian` on some labels.

        lambda_min(NegativeHessian) >= -sum_a rho_a |mean(delta_a)|

    This is Soen and Sun's Theorem 11. For each natural parameter ``a``, ``rho_a`` is the spectral radius of
    its Hessian, and ``delta_a`` is a label's sufficient statistic minus its expected value.

    Args:
        at: The model at one input, from `expand`.
        labels: The labels of the estimate, such as those of ``at.draw(samples)``.
        sharp: Add the Fisher's smallest eigenvalue, which the theorem drops.

    Returns:
        The bound, with the smallest eigenvalue itself as ``actual``.
    """
    check_expansion(at)
    radii = _spectral_radii(at)
    mean_residual = at.residuals(labels).mean(0).flatten()
    floor = -radii @ mean_residual.abs()
    if sharp:
        floor += torch.linalg.eigvalsh(at.fisher())[0].clamp_min(0)

    actual = torch.linalg.eigvalsh(at.estimate(labels, alpha=0))[0]
    return Bound(float(floor), actual=float(actual))


def _spectral_radii(at: Expansion) -> Tensor:
    """The largest absolute eigenvalue of each natural parameter's Hessian, flat over all positions."""
    eigenvalues: Tensor = torch.linalg.eigvalsh(stacked_hessians(at))
    return eigenvalues.abs().amax(-1)
