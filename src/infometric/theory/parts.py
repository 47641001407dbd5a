"""The second moments that every variance is made of, and the products of entries behind them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.estimators.hessian import Mixed
from infometric.estimators.score import Score


@dataclass
class Parts:
    """Sums over examples, for one draw each. A part that was not computed is None.

    Attributes:
        fisher: The exact Fisher.
        squares: Its products with itself, from which a population's spread follows.
        first: The variance of the estimator that needs first derivatives only: `Score` or `Probe`.
        second: That of `NegativeHessian`.
        cross: The covariance of `Score` with `NegativeHessian`.
    """

    fisher: Tensor
    squares: Tensor
    first: Tensor
    second: Tensor | None = None
    cross: Tensor | None = None

    def add_(self, other: Self) -> Self:
        """Take in other examples."""
        for name, part in vars(self).items():
            if part is not None:
                part += getattr(other, name)
        return self

    def mixed(self, alpha: float) -> Tensor:
        """The variance of `Mixed` (Soen and Sun, A.11), or of the first estimator if ``alpha`` is 1."""
        if alpha == 1:
            return self.first
        assert self.second is not None
        assert self.cross is not None
        both = self.cross + self.cross.permute(2, 3, 0, 1) if self.cross.ndim == 4 else 2 * self.cross
        return alpha**2 * self.first + (1 - alpha) ** 2 * self.second + alpha * (1 - alpha) * both

    def entries(self, span: slice) -> "Parts":
        """Some entries of flat parts."""
        return Parts(**{name: part[span] for name, part in vars(self).items() if part is not None})

    def best_alpha(self, shared: bool) -> Tensor:
        """The unclipped ``alpha`` of least variance; 1 where the two estimators are the same."""
        assert self.second is not None
        assert self.cross is not None
        first, second, cross = (p.sum() if shared else p for p in (self.first, self.second, self.cross))
        gap = first + second - 2 * cross
        return torch.where(gap > 1e-12 * (first + second), (second - cross) / gap, 1)


class Entrywise:
    """Pairs each entry ``ij`` of a symmetric matrix with itself as ``kl``: variances, ``(P, P)``."""

    order = 2

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        """``a[ij] b[kl]``."""
        return a * b

    def crossed(self, a: Tensor) -> Tensor:
        """``a[ik] a[jl] + a[il] a[jk]``: the covariance of ``s s^T`` for a normal ``s``."""
        return torch.outer(a.diagonal(), a.diagonal()).addcmul_(a, a)

    def fourth(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The weighted sum over ``rows (K, P)`` of ``row[i] row[j] row[k] row[l]``."""
        return second_moment(weights, rows.square())


class Full:
    """As `Entrywise`, but with every entry ``kl``: covariances, ``(P, P, P, P)``."""

    order = 4

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.einsum("ij,kl->ijkl", a, b)

    def crossed(self, a: Tensor) -> Tensor:
        return torch.einsum("ik,jl->ijkl", a, a) + torch.einsum("il,jk->ijkl", a, a)

    def fourth(self, weights: Tensor, rows: Tensor) -> Tensor:
        outer = torch.einsum("ki,kj->kij", rows, rows).flatten(1)
        return second_moment(weights, outer).view([rows.shape[1]] * 4)


Pairing = Entrywise | Full


def second_moment(weights: Tensor, rows: Tensor) -> Tensor:
    """The weighted sum of the outer products of ``rows (K, P)``."""
    return rows.T @ (weights[:, None] * rows)


def weights_of(estimator: object) -> tuple[float, int]:
    """The ``alpha`` and the samples of an estimator that draws labels."""
    if isinstance(estimator, Mixed):
        return float(estimator.alpha), estimator.samples
    if isinstance(estimator, Score):
        return 1.0, estimator.samples
    raise ArgumentError(
        f"There is no closed form for {estimator!r} here.\nUse im.Score(), im.NegativeHessian() or "
        "im.Mixed(alpha); im.variance and im.covariance also take im.Probe() and im.Exact()."
    )
