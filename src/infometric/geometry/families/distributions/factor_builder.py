"""Factor each distribution's small information matrix, and bound its noise if it is a Monte Carlo estimate.

To factor a matrix is to find vectors, the *columns*, whose outer products sum to it. A *row* holds the
parameters of one distribution, and the *free* ones are those that depend on the model.

Shapes here: ``n`` rows, ``S`` samples for each, and ``r`` free parameters.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.core.memory import require_memory
from infometric.geometry.factors import ExplicitFactor

_NULL_EIGENVALUE = 1e-12  # for a matrix with a unit diagonal, an eigenvalue below this is rounding error
_POWER_ITERATIONS = 3


@dataclass(frozen=True)
class MonteCarloTerms:
    """An estimate of a matrix at each row: the mean over the samples of the outer products ``left right^T``.

    Attributes:
        left: ``(n, S, r)``.
        right: ``(n, S, r)``.
        degree: 1 for a plain mean. 2 for a U-statistic over pairs of samples, in which each term is itself a
            mean over the other samples. The variance of the estimate has a factor of ``degree^2``.
    """

    left: Tensor
    right: Tensor
    degree: int = 1

    def mean(self) -> Tensor:
        """The estimate, ``(n, r, r)``."""
        return self.left.mT @ self.right / self.left.shape[1]

    def diagonal_bound(self) -> Tensor:
        """The Cauchy-Schwarz bound ``(n, r)`` on the diagonal of `mean`. Its terms cannot cancel."""
        bound: Tensor = self.left.norm(dim=1) * self.right.norm(dim=1) / self.left.shape[1]
        return bound


class FactorBuilder:
    """Assembles an `ExplicitFactor` from the information matrices of a few rows at a time.

    Args:
        output: All the rows, ``(N, width)``. The columns get their shape, dtype and device.
        free: ``(width,)``, True for the ``r`` parameters that the matrices are over.
    """

    def __init__(self, output: Tensor, free: Tensor) -> None:
        self._free_indices = free.nonzero()[:, 0].to(output.device)
        rank = len(self._free_indices)
        require_memory(
            8 * len(output) * rank * (len(free) + 4 * rank),
            output.device,
            f"the information of a distribution with {rank:,} parameters",
            "Use smaller batches, or split it into independent parts.",
        )
        self._columns = output.new_zeros(rank, *output.shape)
        self._noise: Tensor | None = None

    def add_exact(self, matrices: Tensor, index: Tensor | None = None) -> None:
        """Factor float64 matrices ``(n, r, r)`` for the rows ``index``, or by default for all rows."""
        if index is None:
            index = torch.arange(self._columns.shape[1], device="cpu")
        diagonal = matrices.diagonal(dim1=1, dim2=2).abs()
        self._store(_ScaledEigendecomposition(matrices, diagonal), index)

    def add_estimate(self, terms: MonteCarloTerms, index: Tensor) -> None:
        """Factor a Monte Carlo estimate for the rows ``index``, and record its noise."""
        index = index.to(self._columns.device)
        decomposition = _ScaledEigendecomposition(terms.mean(), terms.diagonal_bound())
        self._store(decomposition, index)

        if self._noise is None:
            rank, row_count, _ = self._columns.shape
            self._noise = self._columns.new_zeros(row_count, rank)
        whitening = decomposition.whitening()
        noise = terms.degree**2 * _noise_coefficients(terms.left @ whitening, terms.right @ whitening)
        self._noise[index] = noise.to(self._columns)

    def factor(self) -> ExplicitFactor:
        """The factor, once every row has been added."""
        return ExplicitFactor(self._columns, self._noise)

    def _store(self, decomposition: "_ScaledEigendecomposition", index: Tensor) -> None:
        columns = decomposition.root().permute(2, 0, 1).to(self._columns)
        self._columns[:, index.to(columns.device)[:, None], self._free_indices] = columns


class _ScaledEigendecomposition:
    """Matrices ``(n, r, r)`` as ``M = U Q diag(eigenvalues) Q^T U``, with the largest eigenvalue first.

    ``U`` is the square root of the given ``diagonal`` ``(n, r)``. Dividing by it first means that no digits
    are lost where the parameters have very different units.
    """

    def __init__(self, matrices: Tensor, diagonal: Tensor) -> None:
        if not matrices.isfinite().all():
            raise NonFiniteError(
                "The distribution's information is NaN or infinite: a parameter is at the edge of its range, "
                "or outcomes round to the edge of theirs.\nBound the model's outputs, as a scale by a floor."
            )
        self._units = diagonal.sqrt()[..., None]
        self._inverse_units = self._units.reciprocal().nan_to_num(nan=0, posinf=0, neginf=0)
        scaled = (matrices + matrices.mT) / 2 * self._inverse_units * self._inverse_units.mT
        eigenvalues, eigenvectors = torch.linalg.eigh(scaled)
        self._roots: Tensor = eigenvalues.flip(1)[:, None].clamp_min(0).sqrt()
        self._eigenvectors: Tensor = eigenvectors.flip(2)

    def root(self) -> Tensor:
        """``R`` with ``R R^T = M``."""
        return self._units * self._eigenvectors * self._roots

    def whitening(self) -> Tensor:
        """``W`` with ``W^T R = Id``, except that its columns for null eigenvalues are zero."""
        inverse_roots = self._roots.reciprocal().where(self._roots**2 > _NULL_EIGENVALUE, 0)
        return self._inverse_units * self._eigenvectors * inverse_roots


def _noise_coefficients(left: Tensor, right: Tensor) -> Tensor:
    """Each column's noise ``(n, r)``, as `noise_of` defines it, from whitened terms ``(n, S, r)``.

    The mean ``M`` of the terms ``left right^T`` is the identity. Let ``d_k^4`` be the fourth moment of
    coordinate ``k``, and ``c`` the largest eigenvalue of the covariance of the terms once each coordinate is
    divided by its ``d_k``. Then for any vector ``g``,

        Var(g^T M g) <= c (sum_k d_k^2 g_k^2)^2 / S <= sum_k (r c d_k^4 / S) g_k^4.
    """
    sample_count, rank = left.shape[1:]

    # Give the two sides the same size, which leaves their products as they are.
    size_ratio = right[..., :1].norm(dim=1, keepdim=True) / left[..., :1].norm(dim=1, keepdim=True)
    balance = size_ratio.sqrt().nan_to_num(nan=1)
    left = left * balance
    right = right / balance

    fourth_moments = (left**4 + right**4).mean(1) / 2
    inverse_scales = fourth_moments.pow(-0.25).nan_to_num(nan=0, posinf=0, neginf=0)[:, None]
    left = left * inverse_scales
    right = right * inverse_scales
    return rank * _largest_covariance_eigenvalue(left, right)[:, None] * fourth_moments / sample_count


def _largest_covariance_eigenvalue(left: Tensor, right: Tensor) -> Tensor:
    """The largest eigenvalue ``(n,)`` of the covariance of the terms ``left right^T``, by power iteration.

    That covariance is an operator on symmetric matrices, so the iterate is a matrix ``(n, r, r)``.
    """
    row_count, sample_count, rank = left.shape
    iterate = torch.eye(rank, dtype=left.dtype, device=left.device).add(1 / rank).expand(row_count, -1, -1)
    for _ in range(_POWER_ITERATIONS):
        iterate = (iterate / iterate.norm(dim=(1, 2), keepdim=True)).nan_to_num(0)
        projections = ((left @ iterate) * right).sum(2, keepdim=True)
        iterate = left.mT @ (right * (projections - projections.mean(1, keepdim=True))) / sample_count
        iterate = (iterate + iterate.mT) / 2
    eigenvalue: Tensor = iterate.norm(dim=(1, 2))
    return eigenvalue
