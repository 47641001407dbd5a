"""Bounds on the covariance of `Score` and `NegativeHessian` at one input: on its norm, and on each entry.

`infometric.bounds` defines the letters. In a shape, as for `Expansion`, T instead counts the input's
positions (predictions, such as tokens), C the natural parameters of each, and P the model's parameters.
"""

import math
from numbers import Real

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, check_count
from infometric.geometry.families.cumulants import entrywise_norm
from infometric.geometry.families.discrete import Categorical
from infometric.theory.bounds.moments import joint_excess_norm, joint_information_norm
from infometric.theory.bounds.result import Bound, norm_bound
from infometric.theory.expansion import Expansion, check_expansion, stacked_hessians
from infometric.theory.hessian_products import jackknife_largest_eigenvalue, mean_and_stderr
from infometric.theory.pairing import EntrywisePairing, FullPairing, Pairing


def score_covariance(at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False) -> Bound:
    """An upper bound on the norm of the covariance of `Score`.

        |Cov(Score)|_p <= |J|_p^4 |T|_q / N

    Here ``J`` is the natural parameter's Jacobian, and ``T`` is the statistic's `excess_moment`. The norms
    are entrywise, with ``1/p + 1/q = 1``. This is Soen and Sun's Theorem 7 at ``p=2``, and their Theorem A.6
    at ``p=math.inf``.

    Args:
        at: The model at one input, from `expand`.
        samples: N, the number of labels for each position.
        p: The order of the norm, from 1 to ``math.inf``.
        sharp: Tighten the bound in two ways. For a softmax, subtract from the derivatives their mean over
            the classes, which changes neither estimator. At ``p=2``, use their spectral norm.

    Example:
        With a single parameter the bound is the variance itself:

        >>> import torch, infometric as im
        >>> at = im.expand(torch.nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), "gaussian")
        >>> print(im.bounds.score_covariance(at, samples=2))
        81
    """
    check_expansion(at)
    check_count("samples", samples)
    excess_norm, note = joint_excess_norm(at.cumulants, _conjugate_exponent(p))
    jacobian_norm = _derivative_norm(_as_rows(at, at.jacobian, sharp), p, sharp)
    return norm_bound(float(jacobian_norm**4 * excess_norm / samples), note)


def hessian_covariance(at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False) -> Bound:
    """An upper bound on the norm of the covariance of `NegativeHessian`.

        |Cov(NegativeHessian)|_p <= |H|_p^2 |I|_q / N

    Here ``H`` is the natural parameter's Hessian, and ``I`` is the statistic's covariance. This is Soen and
    Sun's Theorem 8 at ``p=2``, and their Theorem A.6 at ``p=math.inf``. The norms and the arguments are those
    of `score_covariance`.

    If the expansion has only the Hessian's products with random vectors (the ``probes`` of `expand`), the
    bound at ``p=2`` is an estimate, and has a ``stderr``.
    """
    check_expansion(at)
    check_count("samples", samples)
    information_norm = joint_information_norm(at.cumulants, _conjugate_exponent(p))

    if at.sketch is not None and p == 2:
        squared_norms = _probed_squared_norms(at, at.sketch, sharp)
        value, stderr = mean_and_stderr(squared_norms * information_norm / samples)
        return norm_bound(value, f"The Hessian's norm is from {len(at.sketch):,} probes.", stderr=stderr)

    hessian_norm = _derivative_norm(_hessian_rows(at, sharp), p, sharp)
    return norm_bound(float(hessian_norm**2 * information_norm / samples))


def score_entries(
    at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False, full: bool = False
) -> Tensor:
    """An upper bound on the variance of each entry of `Score` (Soen and Sun, Lemma A.4).

        |Cov(Score_ij, Score_kl)| <= |J_i|_p |J_j|_p |J_k|_p |J_l|_p |T|_q / N

    Here ``J_i`` is the natural parameter's derivative in the parameter ``i``. The other letters and arguments
    are those of `score_covariance`.

    Returns:
        Bounds on the variances, ``(P, P)``; with ``full=True``, on all covariances, ``(P, P, P, P)``.
    """
    pairing = _checked_pairing(at, samples, full)
    excess_norm, _ = joint_excess_norm(at.cumulants, _conjugate_exponent(p))
    column_norms = entrywise_norm(_as_rows(at, at.jacobian, sharp), p, dim=0)
    norm_products = torch.outer(column_norms, column_norms)
    return pairing.product(norm_products, norm_products) * (excess_norm / samples)


def hessian_entries(
    at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False, full: bool = False
) -> Tensor:
    """An upper bound on the variance of each entry of `NegativeHessian` (Soen and Sun, Lemma A.5).

        |Cov(NegativeHessian_ij, NegativeHessian_kl)| <= |H_ij|_p |H_kl|_p |I|_q / N

    Here ``H_ij`` is the natural parameter's second derivative in the parameters ``i`` and ``j``, and ``I`` is
    the statistic's covariance. The arguments and the result are those of `score_entries`.
    """
    pairing = _checked_pairing(at, samples, full)
    information_norm = joint_information_norm(at.cumulants, _conjugate_exponent(p))
    entry_norms = entrywise_norm(_hessian_rows(at, sharp), p, dim=0)
    return pairing.product(entry_norms, entry_norms) * (information_norm / samples)


def _checked_pairing(at: Expansion, samples: int, full: bool) -> Pairing:
    """The pairing of a bound on each entry, after checking its arguments and that it fits in memory."""
    check_expansion(at)
    check_count("samples", samples)
    pairing = FullPairing() if full else EntrywisePairing()
    pairing.check_memory(len(at.point), at.point.device)
    return pairing


def _conjugate_exponent(p: float) -> float:
    """The ``q`` with ``1/p + 1/q = 1``, as in Hoelder's inequality."""
    if not isinstance(p, Real) or not float(p) >= 1:
        raise ArgumentError(f"p must be a number from 1 to math.inf, not {p!r}.")
    if p == 1:
        return math.inf
    return 1 / (1 - 1 / float(p))


def _as_rows(at: Expansion, derivatives: Tensor, sharp: bool) -> Tensor:
    """Derivatives ``(T, C, ...)`` as ``(T * C, ...)``. With ``sharp``, a softmax's are centred over C."""
    if sharp and isinstance(at.family, Categorical):
        derivatives = derivatives - derivatives.mean(1, keepdim=True)
    return derivatives.flatten(0, 1)


def _hessian_rows(at: Expansion, sharp: bool) -> Tensor:
    """The Hessians as `_as_rows` gives them, ``(T * C, P, P)``."""
    return _as_rows(at, stacked_hessians(at).view(*at.jacobian.shape, -1), sharp)


def _derivative_norm(rows: Tensor, p: float, sharp: bool) -> Tensor:
    """The entrywise ``p``-norm of ``J`` or ``H``; with ``sharp`` at ``p=2``, the smaller spectral norm."""
    if sharp and p == 2:
        spectral_norm: Tensor = torch.linalg.matrix_norm(rows.flatten(1), 2)
        return spectral_norm
    return entrywise_norm(rows, p)


def _probed_squared_norms(at: Expansion, grams: Tensor, sharp: bool) -> Tensor:
    """Each probe's estimate of the square of the Hessians' `_derivative_norm` at ``p=2``.

    The squared Frobenius norm is the trace of the Hessians' Gram matrix, of which ``grams`` are estimates.
    The squared spectral norm is its largest eigenvalue.
    """
    if not sharp:
        return grams.diagonal(dim1=1, dim2=2).sum(1)

    if isinstance(at.family, Categorical):
        # Centring the Hessians over the classes centres their Gram matrix on both sides.
        positions, classes, _ = at.jacobian.shape
        centred = grams.view(len(grams), positions, classes, positions, classes)
        centred = centred - centred.mean(2, keepdim=True)
        centred = centred - centred.mean(4, keepdim=True)
        grams = centred.view(grams.shape)
    return jackknife_largest_eigenvalue(grams)
