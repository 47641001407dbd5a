"""One Kronecker factor of a layer's metric, as a running average with an orthonormal eigenbasis.

A factor is the mean of ``x x^T`` over the *rows* ``x`` that a layer reads, or over the gradients at its
output. A narrow side keeps the whole matrix. A wider one keeps only some leading eigenvectors, or none.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from infometric.core.numerics import to_float64

_JITTER = 1e-6  # of the mean eigenvalue; without it, eigh may fail on a matrix with many zero rows


class Factor(ABC):
    """A factor over n features. It starts in the standard basis.

    Attributes:
        values: The diagonal of the factor in its basis, ``(n,)``. The subclasses' other attributes are
            tensors too, and together they are the whole state.
    """

    def __init__(self, like: Tensor, features: int) -> None:
        self.values = like.new_zeros(features)

    @abstractmethod
    def update(self, rows: Tensor, weight: float, squares: Tensor) -> None:
        """Move the average towards ``rows^T rows`` by ``weight``, and find its new basis.

        ``squares (m, n)`` holds mean squares in the old basis, and is carried over to the new one in place.
        """

    @abstractmethod
    def rotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        """Express the rows of ``matrix (m, n)`` in the basis: in place or in ``spare``. Returns which."""

    @abstractmethod
    def unrotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        """The inverse of `rotate`."""

    def to_dense(self) -> Tensor:
        """The factor as a matrix ``(n, n)``."""
        diagonal = self.values.diag()
        half = self.unrotate(diagonal, torch.empty_like(diagonal))
        return self.unrotate(half.T, torch.empty_like(half))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the tensors."""
        return {name: tensor.clone() for name, tensor in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for name, tensor in vars(self).items():
            tensor.copy_(state[name])


class DiagonalFactor(Factor):
    """A factor that stays in the standard basis."""

    def update(self, rows: Tensor, weight: float, squares: Tensor) -> None:
        self.values.lerp_(rows.square().sum(0), weight)

    def rotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        return matrix

    unrotate = rotate


class FullFactor(Factor):
    """A factor with all its eigenvectors."""

    def __init__(self, like: Tensor, features: int) -> None:
        super().__init__(like, features)
        self.matrix = like.new_zeros(features, features)
        self.vectors = torch.ones_like(self.values).diag()

    def update(self, rows: Tensor, weight: float, squares: Tensor) -> None:
        self.matrix.addmm_(rows.T, rows, beta=1 - weight, alpha=weight)
        values, vectors = _eigh(self.matrix)
        squares.copy_(squares @ (self.vectors.T @ vectors).square())
        self.values.copy_(values)
        self.vectors.copy_(vectors)

    def rotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        return torch.mm(matrix, self.vectors, out=spare)

    def unrotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        return torch.mm(matrix, self.vectors.T, out=spare)


class LowRankFactor(Factor):
    """A factor with r leading eigenvectors, which never forms a matrix ``(n, n)``.

    The basis is the product ``Id - V^T W`` of r Householder reflections, with ``V`` and ``W`` both ``(r, n)``
    (Schreiber and Van Loan, 1989). Its first r columns are the eigenvectors, and the others stay near the
    standard basis. So a rotation takes 2r multiplications for each element, in place of n.
    """

    def __init__(self, like: Tensor, features: int, rank: int) -> None:
        super().__init__(like, features)
        self.vectors = like.new_zeros(features, rank)
        self.reflectors = like.new_zeros(rank, features)  # V
        self.weights = like.new_zeros(rank, features)  # W

    def update(self, rows: Tensor, weight: float, squares: Tensor) -> None:
        rank = len(self.weights)
        old_vectors = self.vectors.clone()
        self.vectors.copy_(self._leading_vectors(rows, weight))
        self._set_reflections()

        overlaps = (old_vectors.T @ self.vectors).square()
        lost = (1 - overlaps.sum(0)).clamp_min(0)  # the share of each new vector that lay in the tail
        for diagonal in (squares, self.values[None]):
            tail = diagonal[:, rank:].mean(1, keepdim=True)
            diagonal[:, :rank] = diagonal[:, :rank] @ overlaps + tail * lost
        self.values.lerp_(self.rotate(rows.clone(), spare=rows).square().sum(0), weight)

    def rotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        return _reflect(matrix, self.reflectors, self.weights)

    def unrotate(self, matrix: Tensor, spare: Tensor) -> Tensor:
        return _reflect(matrix, self.weights, self.reflectors)

    def _leading_vectors(self, rows: Tensor, weight: float) -> Tensor:
        """The leading eigenvectors of the new average, within the span of the old ones and one iteration."""
        rank = len(self.weights)
        old_rows = (self.vectors * self.values[:rank].sqrt()).T
        rows = torch.cat([old_rows * (1 - weight) ** 0.5, rows * weight**0.5])
        rows = rows / rows.norm().clamp_min(torch.finfo(rows.dtype).tiny)

        # The old vectors, and as many of the new rows.
        starts = torch.cat([self.vectors, rows[rank:][:rank].T], 1)
        return leading_within(torch.linalg.qr(rows.T @ (rows @ starts)).Q, rows)[:, :rank]

    def _set_reflections(self) -> None:
        reflectors = torch.geqrf(self.vectors)[0].tril(-1)
        reflectors.diagonal().fill_(1)
        gram = reflectors.T @ reflectors
        gram.diagonal().div_(2)
        self.reflectors.copy_(reflectors.T)
        self.weights.copy_(torch.linalg.solve_triangular(gram, reflectors.T, upper=True))


def new_factor(like: Tensor, features: int, rank: int) -> Factor:
    """A factor that keeps ``rank`` eigenvectors, with the dtype and device of ``like``."""
    if rank == 0:
        return DiagonalFactor(like, features)
    if rank == features:
        return FullFactor(like, features)
    return LowRankFactor(like, features, rank)


def leading_within(span: Tensor, rows: Tensor) -> Tensor:
    """The eigenvectors of ``rows^T rows`` within an orthonormal ``span``, by falling eigenvalue."""
    projected = rows @ span
    _, rotation = _eigh(projected.T @ projected)
    return span @ rotation.flip(1)


def _reflect(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Multiply by ``Id - left^T right`` in place."""
    # On a CPU, a product with a few contiguous rows is up to twenty times as fast as other forms.
    projected = left @ matrix.T
    return matrix.addmm_(projected.T, right, alpha=-1)


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues and the eigenvectors of a positive semidefinite matrix of any scale."""
    scale = matrix.diagonal().mean().clamp_min(torch.finfo(matrix.dtype).tiny)
    scaled = matrix / scale
    scaled.diagonal().add_(_JITTER)
    try:
        values, vectors = torch.linalg.eigh(scaled)
    except RuntimeError:  # no convergence in float32, or a device without eigh
        values, vectors = torch.linalg.eigh(to_float64(scaled))
    return (values.to(matrix) - _JITTER).clamp_min(0) * scale, vectors.to(matrix)
