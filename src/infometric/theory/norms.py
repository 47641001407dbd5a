"""Bounds on the covariance of the two estimators, and on the moments behind them.

Every norm is entrywise unless it is called spectral; with induced norms Theorem A.6 is false. ``I`` is
the covariance of the statistic, ``T`` its excess fourth moment (see `Cumulants`), ``J`` and ``H`` the
natural parameter's Jacobian and Hessian, and ``N`` the samples.
"""

import math

import torch
from torch import Tensor

from infometric.geometry.families.classes import ClassCumulants
from infometric.geometry.families.cumulants import Cumulants, entrywise_norm
from infometric.geometry.families.discrete import Categorical
from infometric.theory.bound import Bound, check_kind, conjugate, upper
from infometric.theory.expansion import Expansion, check_expansion, hessians, require_pairs
from infometric.theory.pairings import Entrywise, Full, Pairing

_CUMULANTS = "family.cumulants(output), or an expansion's .cumulants"
_WRITTEN_OUT = 2**22  # entries of T, beyond which its norms other than Frobenius's are bounded instead


def score_covariance(at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False) -> Bound:
    """``|Cov Score|_p <= |J|_p^4 |T|_q / N``: Theorem 7 at ``p=2``, and Theorem A.6 at ``p=math.inf``.

    Args:
        at: The model at one input, from `expand`.
        samples: Labels per position.
        p: The norm, from 1 to ``math.inf``; ``q`` is its conjugate.
        sharp: Subtract from a softmax's derivatives their mean over the classes, which changes neither
            estimator, and at ``p=2`` use the spectral norm.
    """
    check_expansion(at, samples)
    excess, note = _excess_norm(at.cumulants, conjugate(p))
    return upper(float(_norm(_derivatives(at, 1, sharp), p, sharp) ** 4 * excess / samples), note)


def hessian_covariance(at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False) -> Bound:
    """``|Cov NegativeHessian|_p <= |H|_p^2 |I|_q / N``: Theorems 8 and A.6. See `score_covariance`."""
    check_expansion(at, samples)
    second = _information_norm(at.cumulants, conjugate(p))
    return upper(float(_norm(_derivatives(at, 2, sharp), p, sharp) ** 2 * second / samples))


def score_entries(
    at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False, full: bool = False
) -> Tensor:
    """``|Cov(Score_ij, Score_kl)| <= |J_i|_p |J_j|_p |J_k|_p |J_l|_p |T|_q / N``: Lemma A.4.

    The arguments are those of `score_covariance`. The result bounds each entry's variance, ``(P, P)``,
    or with ``full`` every covariance, ``(P, P, P, P)``.
    """
    pairing = _pairing(at, samples, full)
    excess, _ = _excess_norm(at.cumulants, conjugate(p))
    sizes = entrywise_norm(_derivatives(at, 1, sharp), p, 0)
    outer = torch.outer(sizes, sizes)
    return pairing.pair(outer, outer) * (excess / samples)


def hessian_entries(
    at: Expansion, *, samples: int = 1, p: float = 2, sharp: bool = False, full: bool = False
) -> Tensor:
    """``|Cov(NegativeHessian_ij, _kl)| <= |H_ij|_p |H_kl|_p |I|_q / N``: Lemma A.5. See `score_entries`."""
    pairing = _pairing(at, samples, full)
    second = _information_norm(at.cumulants, conjugate(p))
    sizes = entrywise_norm(_derivatives(at, 2, sharp), p, 0)
    return pairing.pair(sizes, sizes) * (second / samples)


def excess_moment(cumulants: Cumulants, *, sharp: bool = False) -> Bound:
    """``|T|_F <= sqrt(2) (sum_a sqrt(K_aaaa) + I_aa)^2``: Lemma 9. For classes it costs O(C).

    Args:
        cumulants: From ``family.cumulants(output)`` or an `Expansion`. Positions are parts of one label.
        sharp: Use the trace ``E|delta|^4 - |I|_F^2`` instead, as ``T`` is positive semidefinite.
    """
    check_kind(cumulants, Cumulants, _CUMULANTS)
    variances, fourths = cumulants.marginals()
    if sharp:
        value = cumulants.excess_trace().sum() + _across(variances.sum(-1))
    else:
        value = math.sqrt(2) * (fourths.sqrt() + variances).sum() ** 2
    return upper(float(value), actual=float(_excess_norm(cumulants, 2)[0]))


def information(cumulants: Cumulants) -> Bound:
    """``|I|_F <= tr I``: Lemma 9. See `excess_moment`."""
    check_kind(cumulants, Cumulants, _CUMULANTS)
    return upper(float(cumulants.marginals()[0].sum()), actual=float(_information_norm(cumulants, 2)))


def _derivatives(at: Expansion, order: int, centre: bool) -> Tensor:
    """``J`` or ``H``, with the positions and statistics on one leading axis."""
    table = at.jacobian if order == 1 else hessians(at).view(*at.jacobian.shape, -1)
    if centre and isinstance(at.family, Categorical):
        table = table - table.mean(1, keepdim=True)
    return table.flatten(0, 1)


def _norm(table: Tensor, p: float, sharp: bool) -> Tensor:
    if sharp and p == 2:
        spectral: Tensor = torch.linalg.matrix_norm(table.flatten(1), 2)
        return spectral
    return entrywise_norm(table, p)


def _pairing(at: Expansion, samples: int, full: bool) -> Pairing:
    check_expansion(at, samples)
    pairing = Full() if full else Entrywise()
    require_pairs(len(at.point), pairing, at.point.device)
    return pairing


def _information_norm(cumulants: Cumulants, q: float) -> Tensor:
    return entrywise_norm(cumulants.information_norm(q), q)


def _excess_norm(cumulants: Cumulants, q: float) -> tuple[Tensor, str]:
    """``|T|_q`` for all positions together, and a note if it is only a bound.

    Beside each position's own ``T``, two positions contribute ``I (x) I'`` twice in each order.
    """
    note = ""
    if q == 2 or cumulants.mean.numel() * cumulants.mean.shape[-1] ** 3 <= _WRITTEN_OUT:
        own = cumulants.excess_norm(q)
    else:
        own = _excess_ceiling(cumulants, q)
        note = f"The fourth moment is too large to write out, so a bound stands in for its {q:g}-norm."
    seconds = cumulants.information_norm(q).flatten()
    scale = seconds.max().clamp_min(1e-300)
    if q == math.inf:
        across = seconds.topk(2).values.prod() if len(seconds) > 1 else torch.zeros_like(scale)
    else:
        across = (2 * _across((seconds / scale) ** q)) ** (1 / q) * scale**2
    return entrywise_norm(torch.cat([own.flatten(), across[None]]), q), note


def _excess_ceiling(cumulants: Cumulants, q: float) -> Tensor:
    """A bound on ``|T|_q``, by interpolation between the Frobenius norm and a bound at ``q`` = 1 or inf."""
    _, fourths = cumulants.marginals()
    if q > 2:
        return cumulants.excess_norm() ** (2 / q) * fourths.amax(-1) ** (1 - 2 / q)
    # |K|_1 <= E|delta|_1^4: by Minkowski in general, and a one-hot residual has length 2 (1 - p).
    moment = fourths.pow(0.25).sum(-1) ** 4
    if isinstance(cumulants, ClassCumulants):
        moment = 16 * (cumulants.marginals()[0] * (1 - cumulants.mean).clamp_min(1e-15) ** 3).sum(-1)
    return (moment + cumulants.information_norm(1) ** 2) ** (2 / q - 1) * cumulants.excess_norm() ** (
        2 - 2 / q
    )


def _across(values: Tensor) -> Tensor:
    """The sum of the products of every two different positions' values, in either order."""
    values = values.flatten()
    return 2 * (values[1:] * values.cumsum(0)[:-1]).sum()
