"""A block of low rank, whose algebra happens in the space of its n rows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.numerics import cast_like, to_float64
from infometric.metric.blocks import Block, DenseBlock, kept
from infometric.metric.cholesky import Cholesky


@dataclass(frozen=True, eq=False)
class LowRankBlock(Block):
    """The symmetric matrix ``left^T right``, from two tensors ``(n, size)``.

    The QR decomposition of ``left^T`` gives a basis in which it is zero outside an n x n corner. That
    basis is kept as n reflections, so nothing of ``size`` x ``size`` is formed unless n is as large.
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
        return _symmetric(self.left.T @ self.right)

    def rotate(self, rows: Tensor) -> Tensor:
        turned, rank = self._reflect(rows), self._corner.size
        return cast_like(torch.cat([self._corner.rotate(turned[:, :rank]), turned[:, rank:]], 1), rows)

    def unrotate(self, rows: Tensor) -> Tensor:
        rank = self._corner.size
        turned = torch.cat([self._corner.unrotate(rows[:, :rank]), rows[:, rank:]], 1)
        return cast_like(self._reflect(turned, back=True), rows)

    def cholesky(self, damping: float) -> Cholesky | None:
        return self._whole.cholesky(damping) if len(self.left) >= self.size else None

    @kept
    def _whole(self) -> DenseBlock:
        return DenseBlock(self.names, self.to_dense())

    def _reflect(self, rows: Tensor, back: bool = False) -> Tensor:
        mirrors, scales = self._reflections
        return torch.ormqr(mirrors, scales, to_float64(rows), left=False, transpose=back)

    @kept
    def _reflections(self) -> tuple[Tensor, Tensor]:
        mirrors, scales = torch.geqrf(to_float64(self.left).T)
        return mirrors, scales

    @kept
    def _corner(self) -> DenseBlock:
        rank = min(self.left.shape)
        corner = self._reflections[0][:rank].triu() @ self._reflect(self.right)[:, :rank]
        return DenseBlock(self.names, _symmetric(corner).to(self.left))


def _symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2
