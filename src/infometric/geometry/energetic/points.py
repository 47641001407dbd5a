"""A factor of the energetic information of a softmax, from a point for each class.

Suppose that the distances are ``D_ij = |x_i - x_j|^2`` for points ``x``, the rows of a matrix ``X`` (Thomas
et al., 2016, Corollary 1). With the Fisher information ``I = diag(p) - p p^T``, the energetic information is

    -I D I = A A^T,      A = sqrt(2) I X.

So the columns of ``A`` are a *factor*: vectors whose outer products sum to that matrix. They need only
products with ``X``, which cost O(C) for C ordered or equidistant classes. ``N`` counts the softmaxes, one at
each *position*, such as an example or a token.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.geometry.factors import MatrixFreeFactor
from infometric.geometry.softmax import softmax_product

_ROTATED_COLUMNS = 3  # how many leading columns are rotated towards the largest singular directions


class ClassPoints(Protocol):
    """A point for each of C classes, as a linear operator ``X`` of the shape ``(C, rank)``."""

    @property
    def rank(self) -> int:
        """The dimension of the points."""

    def matvec(self, direction: Tensor) -> Tensor:
        """``X u``, from ``(..., rank)`` to ``(..., C)``."""

    def rmatvec(self, weights: Tensor) -> Tensor:
        """``X^T w``, from ``(..., C)`` to ``(..., rank)``."""


@dataclass(frozen=True)
class ExplicitPoints:
    """Points stored as a ``matrix``: ``(C, rank)``, or ``(N, C, rank)`` if they differ by position."""

    matrix: Tensor

    @property
    def rank(self) -> int:
        return self.matrix.shape[-1]

    def matvec(self, direction: Tensor) -> Tensor:
        return (direction[..., None, :] @ self.matrix.to(direction).mT)[..., 0, :]

    def rmatvec(self, weights: Tensor) -> Tensor:
        return (weights[..., None, :] @ self.matrix.to(weights))[..., 0, :]


class OrdinalPoints:
    """Points for the distance ``|y_i - y_j|`` between values ``y``.

    With the values in ascending order, each point is the previous one plus a step along a new axis, whose
    squared length is the gap between their values. So products with ``X`` are cumulative sums.

    Args:
        values: ``(C,)``, or ``(N, C)`` if they differ by position.
    """

    def __init__(self, values: Tensor) -> None:
        ascending, self._order = values.sort()
        self._inverse_order = self._order.argsort()
        self._step_lengths = ascending.diff().sqrt()
        self.rank = values.shape[-1] - 1

    def matvec(self, direction: Tensor) -> Tensor:
        in_order = pad((direction * self._step_lengths.to(direction)).cumsum(-1), (1, 0))
        return in_order.gather(-1, self._inverse_order.to(in_order.device).expand_as(in_order))

    def rmatvec(self, weights: Tensor) -> Tensor:
        descending = weights.gather(-1, self._order.flip(-1).to(weights.device).expand_as(weights))
        weight_above_step = descending[..., :-1].cumsum(-1).flip(-1)
        return weight_above_step * self._step_lengths.to(weights)


@dataclass(frozen=True)
class SimplexPoints:
    """The ``rank + 1`` vertices of a regular simplex with edges of length 1.

    They are ``e_i / sqrt(2)`` for each axis i, and ``(c, ..., c) / sqrt(2)`` for a constant ``c``.
    """

    rank: int

    def matvec(self, direction: Tensor) -> Tensor:
        last = self._last_coordinate * direction.sum(-1, keepdim=True)
        return torch.cat([direction, last], -1) / math.sqrt(2)

    def rmatvec(self, weights: Tensor) -> Tensor:
        return (weights[..., :-1] + self._last_coordinate * weights[..., -1:]) / math.sqrt(2)

    @property
    def _last_coordinate(self) -> float:
        """The constant ``c``."""
        return (1 - math.sqrt(self.rank + 1)) / self.rank


class PointsFactor(MatrixFreeFactor):
    """The columns of ``A Q`` at logits ``(N, C)``, for an orthogonal ``Q`` that puts the largest ones first.

    Any orthogonal ``Q`` gives a factor, so a rough choice introduces no bias. This one is a product of a few
    Householder reflections. Reflection k turns column k towards the largest singular direction that is left,
    as found by one power iteration from the row of ``A`` for the k-th likeliest class.
    """

    def __init__(self, logits: Tensor, points: ClassPoints) -> None:
        super().__init__(logits, points.rank)
        self._probs = logits.softmax(-1)
        self._points = points
        self._householder_vectors: list[Tensor] = []

        likeliest_classes = logits.topk(min(_ROTATED_COLUMNS, points.rank - 1)).indices
        for k, classes in enumerate(likeliest_classes.T):
            direction = self._adjoint_direction(
                torch.zeros_like(logits).scatter_(-1, classes[:, None], 1), skip=k
            )
            direction = self._adjoint_direction(_normalise(self._combine(direction)), skip=k)
            # The reflection that swaps this direction with axis k, up to the sign that avoids cancellation.
            direction[:, k] += torch.where(direction[:, k] < 0, -1, 1)
            self._householder_vectors.append(_normalise(direction))

    def _combine(self, coefficients: Tensor) -> Tensor:
        """``A Q u`` for the coefficients ``u``."""
        for normal in reversed(self._householder_vectors):
            coefficients = _reflect(coefficients, normal)
        return math.sqrt(2) * softmax_product(self._probs, self._points.matvec(coefficients))

    def _adjoint_direction(self, weights: Tensor, skip: int) -> Tensor:
        """``(A Q)^T w`` for the weights ``w``, with its first ``skip`` entries zeroed, at unit length."""
        direction = self._points.rmatvec(softmax_product(self._probs, weights))
        for normal in self._householder_vectors:
            direction = _reflect(direction, normal)
        direction[:, :skip] = 0
        return _normalise(direction)


def _reflect(vectors: Tensor, normals: Tensor) -> Tensor:
    """The Householder reflection ``v - 2 (n . v) n`` along the last axis, for unit normals ``n``."""
    return vectors.addcmul(normals, (normals * vectors).sum(-1, keepdim=True), value=-2)


def _normalise(vectors: Tensor) -> Tensor:
    """Scale each row to unit length, even if its squares would underflow. A row of zeros stays zero."""
    tiny = torch.finfo(vectors.dtype).tiny
    scaled = vectors / vectors.abs().amax(-1, keepdim=True).clamp_min(tiny)
    return scaled / scaled.square().sum(-1, keepdim=True).sqrt().clamp_min(tiny)
