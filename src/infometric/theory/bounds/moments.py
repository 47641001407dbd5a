"""The norms of the statistic's covariance ``I`` and excess fourth moment ``T``, and bounds on them.

An input's positions (its predictions, such as one for each token) are independent parts of one label, so
these norms are over all positions together. They are entrywise. `infometric.bounds` defines the letters.
"""

import math

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.geometry.families.categorical_cumulants import CategoricalCumulants
from infometric.geometry.families.cumulants import Cumulants, entrywise_norm
from infometric.theory.bounds.result import Bound, norm_bound

# A larger T is not materialised. Its Frobenius norm is still exact, and its other norms are only bounded.
_MAX_EXCESS_ELEMENTS = 2**22


def excess_moment(cumulants: Cumulants, *, sharp: bool = False) -> Bound:
    """An upper bound on the Frobenius norm of the excess fourth moment (Soen and Sun, Lemma 9).

        |T|_F <= sqrt(2) (sum_a (sqrt(K_aaaa) + I_aa))^2

    Here ``I`` and ``K`` are the second and fourth central moments of the sufficient statistic, and
    ``T_abcd = K_abcd - I_ab I_cd``. The bound needs only their diagonals, so for C classes it costs O(C).

    Args:
        cumulants: From ``family.cumulants(output)`` or from an `Expansion`. Several positions count as the
            parts of one label.
        sharp: Use the trace of ``T`` instead, ``E|delta|^4 - |I|_F^2`` for the centred statistic ``delta``.
            That is a bound because ``T`` is positive semidefinite, as a matrix over pairs of indices.

    Returns:
        The bound, with the norm itself as ``actual``.
    """
    _check_cumulants(cumulants)
    variances, fourth_moments = cumulants.marginals()
    if sharp:
        value = cumulants.excess_trace().sum() + _sum_over_position_pairs(variances.sum(-1))
    else:
        value = math.sqrt(2) * (fourth_moments.sqrt() + variances).sum() ** 2

    actual, _ = joint_excess_norm(cumulants, q=2)
    return norm_bound(float(value), actual=float(actual))


def information(cumulants: Cumulants) -> Bound:
    """An upper bound on the Frobenius norm of the statistic's covariance ``I`` (Soen and Sun, Lemma 9).

        |I|_F <= trace(I)

    Args:
        cumulants: From ``family.cumulants(output)`` or from an `Expansion`.

    Returns:
        The bound, with the norm itself as ``actual``.

    Example:
        >>> import torch, infometric as im
        >>> print(im.bounds.information(im.families.Categorical().cumulants(torch.zeros(5))))
        0.8 (actual 0.4)
    """
    _check_cumulants(cumulants)
    variances, _ = cumulants.marginals()
    return norm_bound(float(variances.sum()), actual=float(joint_information_norm(cumulants, q=2)))


def joint_information_norm(cumulants: Cumulants, q: float) -> Tensor:
    """``|I|_q`` for all positions together. Each position is one block of the diagonal of ``I``."""
    return entrywise_norm(cumulants.information_norm(q), q)


def joint_excess_norm(cumulants: Cumulants, q: float) -> tuple[Tensor, str]:
    """``|T|_q`` for all positions together, and a note if the value is only an upper bound on that.

    Each position contributes its own ``T``. Two positions with the covariances ``I`` and ``I'`` also
    contribute the tensor product of ``I`` and ``I'``, twice in each order.
    """
    excess_elements = cumulants.mean.numel() * cumulants.mean.shape[-1] ** 3
    if q == 2 or excess_elements <= _MAX_EXCESS_ELEMENTS:
        within_positions = cumulants.excess_norm(q)
        note = ""
    else:
        within_positions = _excess_norm_bound(cumulants, q)
        note = f"The fourth moment is too large to write out, so a bound stands in for its {q:g}-norm."

    between_positions = _between_positions_norm(cumulants.information_norm(q).flatten(), q)
    return entrywise_norm(torch.cat([within_positions.flatten(), between_positions[None]]), q), note


def _between_positions_norm(information_norms: Tensor, q: float) -> Tensor:
    """The ``q``-norm of the entries of ``T`` that involve two positions, from each position's ``|I|_q``."""
    if q == math.inf:
        if len(information_norms) < 2:
            return information_norms.new_zeros(())
        return information_norms.topk(2).values.prod()

    scale = information_norms.max().clamp_min(1e-300)  # so that the powers stay in range
    powers = (information_norms / scale) ** q
    return (2 * _sum_over_position_pairs(powers)) ** (1 / q) * scale**2


def _excess_norm_bound(cumulants: Cumulants, q: float) -> Tensor:
    """An upper bound on each position's ``|T|_q`` that does not materialise ``T``.

    It interpolates, by Hoelder's inequality, between the Frobenius norm and a bound on the largest entry
    (for ``q > 2``) or on the 1-norm (for ``q < 2``).
    """
    variances, fourth_moments = cumulants.marginals()
    frobenius = cumulants.excess_norm()
    if q > 2:
        return frobenius ** (2 / q) * fourth_moments.amax(-1) ** (1 - 2 / q)

    # |T|_1 <= |K|_1 + |I|_1^2, and |K|_1 <= E|delta|_1^4.
    if isinstance(cumulants, CategoricalCumulants):
        # The one-hot residual of a class with probability p has the 1-norm 2 (1 - p).
        moment_bound = 16 * (variances * (1 - cumulants.mean).clamp_min(1e-15) ** 3).sum(-1)
    else:
        moment_bound = fourth_moments.pow(0.25).sum(-1) ** 4  # Minkowski's inequality
    one_norm_bound = moment_bound + cumulants.information_norm(q=1) ** 2
    return one_norm_bound ** (2 / q - 1) * frobenius ** (2 - 2 / q)


def _sum_over_position_pairs(values: Tensor) -> Tensor:
    """The sum of ``values[s] * values[t]`` over all ordered pairs of different positions."""
    values = values.flatten()
    earlier_sums = values.cumsum(0)[:-1]
    return 2 * (values[1:] * earlier_sums).sum()


def _check_cumulants(cumulants: Cumulants) -> None:
    if not isinstance(cumulants, Cumulants):
        raise ArgumentError(
            "This needs the result of family.cumulants(output), or an expansion's .cumulants, not a "
            f"{type(cumulants).__name__}."
        )
