"""The block of the ``"sampled"`` structure: a matrix of rank at most n, whose algebra is done in n x n.

It is built from n sampled gradients. ``size`` is the number of elements of the block's parameters.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import cast_like, to_float64
from infometric.metric.blocks import Block, DenseBlock, cached_for_autograd
from infometric.metric.cholesky import Cholesky


@dataclass(frozen=True, eq=False)
class LowRankBlock(Block):
    """The symmetric matrix ``left^T right``.

    In the basis ``Q`` of the QR decomposition of ``left^T``, the matrix is zero outside its leading n x n
    corner, so only that corner is decomposed. ``Q`` is kept as n Householder reflections, and nothing of
    ``size`` x ``size`` is formed unless n is as large.

    Attributes:
        left: ``(n, size)``.
        right: ``(n, size)``, such that the product is symmetric.
    """

    left: Tensor
    right: Tensor
    kind = "low-rank"
    linear_in = "right"

    def __post_init__(self) -> None:
        if self.left.ndim != 2 or self.left.shape != self.right.shape:
            raise ValueError("the two sides of a low-rank block are not matrices of one shape")

    @property
    def size(self) -> int:
        return self.left.shape[1]

    @property
    def eigenvalues(self) -> Tensor:
        return pad(self._corner.eigenvalues, (0, self.size - self._corner.size))

    def diagonal(self) -> Tensor:
        return (self.left * self.right).sum(0)

    def apply(self, rows: Tensor) -> Tensor:
        return rows @ self.left.T @ self.right

    def to_dense(self) -> Tensor:
        return _symmetrise(self.left.T @ self.right)

    def rotate(self, rows: Tensor) -> Tensor:
        rank = self._corner.size
        in_qr_basis = self._times_q(rows)
        in_eigenbasis = torch.cat([self._corner.rotate(in_qr_basis[:, :rank]), in_qr_basis[:, rank:]], 1)
        return cast_like(in_eigenbasis, rows)

    def unrotate(self, rows: Tensor) -> Tensor:
        rank = self._corner.size
        in_qr_basis = torch.cat([self._corner.unrotate(rows[:, :rank]), rows[:, rank:]], 1)
        return cast_like(self._times_q(in_qr_basis, transpose=True), rows)

    def cholesky(self, damping: float) -> Cholesky | None:
        if len(self.left) < self.size:
            return None
        return self._dense.cholesky(damping)

    def _times_q(self, rows: Tensor, transpose: bool = False) -> Tensor:
        """``rows @ Q``, or ``rows @ Q^T``, in float64."""
        packed, tau = self._householder_qr
        return torch.ormqr(packed, tau, to_float64(rows), left=False, transpose=transpose)

    @cached_for_autograd
    def _dense(self) -> DenseBlock:
        return DenseBlock(self.names, self.to_dense())

    @cached_for_autograd
    def _householder_qr(self) -> tuple[Tensor, Tensor]:
        """The QR decomposition of ``left^T``: ``R`` packed above the reflectors, and their scales."""
        packed, tau = torch.geqrf(to_float64(self.left).T)
        return packed, tau

    @cached_for_autograd
    def _corner(self) -> DenseBlock:
        """The nonzero corner of ``Q^T (left^T right) Q``, which equals ``R (right Q)``."""
        rank = min(self.left.shape)
        packed, _ = self._householder_qr
        corner = packed[:rank].triu() @ self._times_q(self.right)[:, :rank]
        return DenseBlock(self.names, _symmetrise(corner).to(self.left))


def _symmetrise(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2
