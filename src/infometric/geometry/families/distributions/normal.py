"""The factor of a normal vector with any covariance, in its mean and the Cholesky factor ``L``."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import to_float64
from infometric.geometry.factors import MappedFactor


@dataclass(frozen=True)
class Quadratic:
    """The squared length of changes ``u = R^T d(mean)`` and ``U = R^T d(covariance) R``.

    It is ``|mean * u|^2 + |variances^T diag(U)|^2 + sum_{i > j} (covariances_ij U_ij)^2``.

    Attributes:
        whiten: ``R``, ``(N, k, k)``.
    """

    whiten: Tensor
    mean: Tensor
    variances: Tensor
    covariances: Tensor


def fisher_quadratic(lower: Tensor) -> Quadratic:
    """``|u|^2 + |U|^2 / 2``."""
    eye = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    whiten = torch.linalg.solve_triangular(lower, eye, upper=False).mT
    return Quadratic(whiten, eye.new_ones(()), eye / math.sqrt(2), eye.new_ones(()))


def normal_rank(live: Tensor) -> int:
    """The columns for the mean and for the covariance, where each is not a constant."""
    size = math.isqrt(len(live))
    return size * bool(live[0]) + size * (size + 1) // 2 * bool(live[size])


def lower_of(rows: Tensor) -> Tensor:
    """``L`` in float64, from rows that have the mean and then its entries."""
    size = math.isqrt(rows.shape[1])
    return to_float64(rows[:, size:]).reshape(len(rows), size, size).tril()


class NormalFactor(MappedFactor):
    """A probe costs O(k^3), where a matrix over the entries of ``L`` would cost O(k^6)."""

    def __init__(self, rows: Tensor, live: Tensor, quadratic: Quadratic) -> None:
        super().__init__(rows, normal_rank(live))
        self._rows, self._lower, self._quadratic = rows, lower_of(rows), quadratic
        self._size = size = self._lower.shape[-1]
        self._margins = size * (not live[0]), size * (size + 1) // 2 * (not live[size])

    def _apply(self, direction: Tensor) -> Tensor:
        form, size = self._quadratic, self._size
        of_mean, of_variances, rest = pad(to_float64(direction), self._margins).tensor_split(
            [size, 2 * size], 1
        )
        half = torch.zeros_like(self._lower)
        below = torch.tril_indices(size, size, -1, device=half.device)
        half[:, below[0], below[1]] = rest
        half = half * form.covariances + (form.variances @ of_variances[..., None])[..., 0].diag_embed()
        of_lower = form.whiten @ (half + half.mT) @ (form.whiten.mT @ self._lower)
        of_mean = (form.whiten @ (form.mean * of_mean)[..., None])[..., 0]
        return torch.cat([of_mean, of_lower.tril().flatten(1)], 1).to(self._rows)
