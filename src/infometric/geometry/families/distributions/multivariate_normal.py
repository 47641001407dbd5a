"""A matrix-free factor for a normal vector of k coordinates with any covariance ``L L^T``.

The factor is a list of vectors, its *columns*, whose outer products sum to an information matrix (see
`infometric.geometry.factors`). A linear combination of the columns costs O(k^3), where factoring a matrix
over the elements of ``L`` would cost O(k^6).

Two matrices share this code, as both are a `WhitenedForm`. The Fisher information is the Hessian of the KL
divergence, and its form is `fisher_form`. The *energetic information* comes in the same way from the energy
distance between two distributions. Its form needs the general weights (see `infometric.geometry.energetic`).

Each of N distributions has a *row* of parameters: the mean, followed by the k x k elements of the Cholesky
factor ``L``. The mask ``free`` over a row is True for the parameters that depend on the model. The mean is
free or constant as a whole, and so is ``L``, so only the first entry of each is read.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import to_float64
from infometric.geometry.factors import MatrixFreeFactor


@dataclass(frozen=True)
class WhitenedForm:
    """An information matrix, as a quadratic form in a change of the mean and of the covariance.

    In the whitened changes ``u = R^T d(mean)`` and ``U = R^T d(covariance) R``, the form is

        |a * u|^2 + |B^T diag(U)|^2 + sum_{i > j} (c_ij U_ij)^2.

    Attributes:
        whitening: ``R``, ``(N, k, k)``.
        mean_weights: ``a``, broadcastable to ``(N, k)``.
        diagonal_root: ``B``, broadcastable to ``(N, k, k)``.
        off_diagonal_weights: ``c``, broadcastable to ``(N, k, k)``.
    """

    whitening: Tensor
    mean_weights: Tensor
    diagonal_root: Tensor
    off_diagonal_weights: Tensor


def fisher_form(scale_tril: Tensor) -> WhitenedForm:
    """The Fisher information at Cholesky factors ``(N, k, k)``: ``|u|^2 + |U|_F^2 / 2``, for ``R = L^-T``."""
    identity = torch.eye(scale_tril.shape[-1], dtype=scale_tril.dtype, device=scale_tril.device)
    one = identity.new_ones(())
    return WhitenedForm(
        whitening=torch.linalg.solve_triangular(scale_tril, identity, upper=False).mT,
        mean_weights=one,
        diagonal_root=identity / math.sqrt(2),
        off_diagonal_weights=one,
    )


def multivariate_normal_rank(free: Tensor) -> int:
    """The number of columns: k for a mean that is free, and k (k + 1) / 2 for a covariance that is."""
    size = _dimension(len(free))
    rank = 0
    if free[0]:
        rank += size
    if free[size]:
        rank += size * (size + 1) // 2
    return rank


def scale_tril_of(rows: Tensor) -> Tensor:
    """The Cholesky factors ``(N, k, k)`` in rows of parameters, in float64."""
    size = _dimension(rows.shape[1])
    return to_float64(rows[:, size:]).reshape(len(rows), size, size).tril()


def _dimension(width: int) -> int:
    """The number of coordinates k, from the width ``k + k^2`` of a row."""
    return math.isqrt(width)


class MultivariateNormalFactor(MatrixFreeFactor):
    """The factor of a `WhitenedForm` at rows ``(N, k + k^2)``.

    Its columns are those for ``u``, then for the diagonal of ``U``, then for the rest of ``U``. A mean or a
    covariance that is constant has none.
    """

    def __init__(self, rows: Tensor, free: Tensor, form: WhitenedForm) -> None:
        super().__init__(rows, multivariate_normal_rank(free))
        self._rows = rows
        self._form = form
        self._scale_tril = scale_tril_of(rows)

        size = self._scale_tril.shape[-1]
        missing_mean = 0 if free[0] else size
        missing_covariance = 0 if free[size] else size * (size + 1) // 2
        self._padding = (missing_mean, missing_covariance)

    def _combine(self, coefficients: Tensor) -> Tensor:
        """The sum of the columns, weighted by ``coefficients`` ``(N, rank)``, as ``(N, k + k^2)``."""
        form = self._form
        size = self._scale_tril.shape[-1]
        coefficients = pad(to_float64(coefficients), self._padding)  # zeros for the absent columns
        for_mean, for_diagonal, for_off_diagonal = coefficients.tensor_split([size, 2 * size], 1)

        # The combination is a linear function of the changes: (a * for_mean) . u + <lower, U>.
        lower = torch.zeros_like(self._scale_tril)
        row_indices, column_indices = torch.tril_indices(size, size, -1, device=lower.device)
        lower[:, row_indices, column_indices] = for_off_diagonal
        diagonal = (form.diagonal_root @ for_diagonal[..., None])[..., 0]
        lower = lower * form.off_diagonal_weights + diagonal.diag_embed()

        # Its gradient in the mean and in L follows from d(covariance) = dL L^T + L dL^T.
        tril_gradient = form.whitening @ (lower + lower.mT) @ (form.whitening.mT @ self._scale_tril)
        mean_gradient = (form.whitening @ (form.mean_weights * for_mean)[..., None])[..., 0]
        return torch.cat([mean_gradient, tril_gradient.tril().flatten(1)], 1).to(self._rows)
