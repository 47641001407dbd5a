"""The Fisher information of torch's distributions in closed form, with respect to their own parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td
from torch.special import i0e, i1e, zeta

from infometric.geometry.families.distributions.negative_binomial import total_count_information

# The entries of a symmetric matrix over parameters, each ``(N,)``. A diagonal entry is keyed by its
# parameter's name, and an off-diagonal one by a pair of names. Pairs that are left out are zero.
MatrixEntries = Mapping[str | tuple[str, str], Tensor]

# Takes a distribution with the batch shape ``(N,)``, and gives its information matrix.
Formula = Callable[[Any], MatrixEntries]

# A floor that keeps a Poisson's 1 / rate finite. Where the rate has underflowed, so has its derivative.
_MIN_RATE = 1e-60


class GeneralizedPareto(td.GeneralizedPareto):
    """Torch's class with two methods replaced. It keeps that name, which error messages show.

    Torch's methods work only in the default dtype, and have no gradient at a concentration of zero.
    """

    def log_prob(self, value: Tensor) -> Tensor:
        """``-log(scale) - (1 + c) z log(1 + u) / u``, for the concentration ``c`` and ``u = c z``."""
        z = (value - self.loc) / self.scale
        u = self.concentration * z
        away_from_zero = u.abs() > 1e-5
        safe_u = u.where(away_from_zero, 1)  # so that the unused branch has a finite gradient
        log1p_over_u = torch.where(away_from_zero, safe_u.log1p() / safe_u, 1 - u / 2 + u**2 / 3)
        return -self.scale.log() - (1 + self.concentration) * z * log1p_over_u

    def icdf(self, value: Tensor) -> Tensor:
        """``loc + scale z (exp(u) - 1) / u``, for ``z = -log(1 - value)`` and ``u = concentration z``."""
        z = -(-value).log1p()
        u = self.concentration * z
        return self.loc + self.scale * z * (u.expm1() / u).where(u != 0, 1)


def _generalized_pareto(distribution: GeneralizedPareto) -> MatrixEntries:
    shape = distribution.concentration
    scale = distribution.scale
    return {
        "scale": 1 / (scale**2 * (1 + 2 * shape)),
        "concentration": 2 / ((1 + shape) * (1 + 2 * shape)),
        ("scale", "concentration"): 1 / (scale * (1 + shape) * (1 + 2 * shape)),
    }


def _negative_binomial(distribution: td.NegativeBinomial) -> MatrixEntries:
    probs = distribution.logits.sigmoid()
    return {
        "total_count": total_count_information(distribution),
        "logits": distribution.total_count * probs,
        ("total_count", "logits"): probs,
    }


def _student_t(distribution: td.StudentT) -> MatrixEntries:
    df = distribution.df
    scale = distribution.scale
    # zeta(2, x) is trigamma(x). For many degrees of freedom this formula cancels, and its series takes over.
    df_exact = (zeta(2, df / 2) - zeta(2, (df + 1) / 2)) / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    df_asymptotic = (3.5 - 13 / df + 39.5 / df**2) / df**4
    return {
        "loc": (df + 1) / (df + 3) / scale**2,
        "scale": 2 * df / (df + 3) / scale**2,
        "df": df_exact.where(df < 1e3, df_asymptotic),
        ("df", "scale"): -2 / ((df + 1) * (df + 3) * scale),
    }


def _weibull(distribution: td.Weibull) -> MatrixEntries:
    shape = distribution.concentration
    scale = distribution.scale
    digamma_2 = 1 - np.euler_gamma  # digamma(2)
    return {
        "scale": (shape / scale) ** 2,
        "concentration": (digamma_2**2 + math.pi**2 / 6) / shape**2,
        ("scale", "concentration"): -digamma_2 / scale,
    }


def _von_mises(distribution: td.VonMises) -> MatrixEntries:
    kappa = distribution.concentration
    mean_cosine = i1e(kappa) / i0e(kappa)
    # The variance of the cosine. For a large concentration it cancels, and its series takes over.
    exact = 1 - mean_cosine / kappa - mean_cosine**2
    asymptotic = (1 + 1 / (2 * kappa)) / (2 * kappa**2)
    return {"loc": kappa * mean_cosine, "concentration": exact.where(kappa < 1e4, asymptotic)}


FISHER_FORMULAS: dict[type, Formula] = {
    td.Bernoulli: lambda d: {"logits": d.logits.sigmoid() * (-d.logits).sigmoid()},
    td.Binomial: lambda d: {"logits": d.total_count * d.logits.sigmoid() * (-d.logits).sigmoid()},
    td.Cauchy: lambda d: dict.fromkeys(("loc", "scale"), 0.5 / d.scale**2),
    GeneralizedPareto: _generalized_pareto,
    td.Geometric: lambda d: {"logits": (-d.logits).sigmoid()},
    td.HalfCauchy: lambda d: {"scale": 0.5 / d.scale**2},
    td.HalfNormal: lambda d: {"scale": 2 / d.scale**2},
    td.Laplace: lambda d: dict.fromkeys(("loc", "scale"), 1 / d.scale**2),
    td.NegativeBinomial: _negative_binomial,
    td.Normal: lambda d: {"loc": 1 / d.scale**2, "scale": 2 / d.scale**2},
    td.Pareto: lambda d: {"alpha": 1 / d.alpha**2},
    td.Poisson: lambda d: {"rate": 1 / d.rate.clamp_min(_MIN_RATE)},
    td.StudentT: _student_t,
    td.VonMises: _von_mises,
    td.Weibull: _weibull,
}

#: The parameters that set the support. A formula applies only if they are constants.
REQUIRED_CONSTANTS: dict[type, tuple[str]] = {
    td.Binomial: ("total_count",),
    GeneralizedPareto: ("loc",),
    td.Pareto: ("scale",),
}

#: Torch's KL divergence for these has no kink and no clamp, so its Hessian is the Fisher information.
SMOOTH_KL_CLASSES = (
    td.Beta,
    td.Chi2,
    td.ContinuousBernoulli,
    td.Dirichlet,
    td.Exponential,
    td.Gamma,
    td.Gumbel,
)


def assemble_matrices(entries: MatrixEntries, names: list[str]) -> Tensor:
    """The symmetric matrices over the parameters ``names``, ``(N, len(names), len(names))``."""
    zero = torch.zeros_like(entries[names[0]])

    def entry(row: str, column: str) -> Tensor:
        if row == column:
            return entries[row]
        if (row, column) in entries:
            return entries[row, column]
        return entries.get((column, row), zero)

    rows = []
    for row in names:
        rows.append(torch.stack([entry(row, column) for column in names], -1))
    return torch.stack(rows, -1)
