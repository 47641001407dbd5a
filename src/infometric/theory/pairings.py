"""Products of the entries of two symmetric matrices: each with its counterpart, or each with every one."""

from typing import Protocol

import torch
from torch import Tensor


class Pairing(Protocol):
    """Which covariances between the entries ``ij`` and ``kl`` of a matrix are wanted."""

    order: int

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        """``a[ij] b[kl]``."""

    def crossed(self, a: Tensor) -> Tensor:
        """``a[ik] a[jl] + a[il] a[jk]``: the covariance of ``s s^T`` for a normal ``s``."""

    def fourth(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The weighted sum over ``rows (K, P)`` of ``row[i] row[j] row[k] row[l]``."""


class Entrywise:
    """Each entry with itself: variances, ``(P, P)``."""

    order = 2

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def crossed(self, a: Tensor) -> Tensor:
        return torch.outer(a.diagonal(), a.diagonal()).addcmul_(a, a)

    def fourth(self, weights: Tensor, rows: Tensor) -> Tensor:
        return second_moment(weights, rows.square())


class Full:
    """Each entry with every one: covariances, ``(P, P, P, P)``."""

    order = 4

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.einsum("ij,kl->ijkl", a, b)

    def crossed(self, a: Tensor) -> Tensor:
        return torch.einsum("ik,jl->ijkl", a, a) + torch.einsum("il,jk->ijkl", a, a)

    def fourth(self, weights: Tensor, rows: Tensor) -> Tensor:
        outer = torch.einsum("ki,kj->kij", rows, rows).flatten(1)
        return second_moment(weights, outer).view([rows.shape[1]] * 4)


def second_moment(weights: Tensor, rows: Tensor) -> Tensor:
    """The weighted sum of the outer products of ``rows (K, P)``."""
    return rows.T @ (weights[:, None] * rows)
