"""Check a matrix of distances, and write it as squared distances between points.

``D`` is conditionally negative definite if ``v^T D v <= 0`` for every ``v`` that sums to zero. By
Schoenberg's theorem that holds exactly when ``D_ij = |x_i - x_j|^2`` for some points ``x``, and then
``-v^T D v = 2 |sum_i v_i x_i|^2`` (Thomas et al., Theorem 1 and Corollary 1).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import float64_device, to_float64

_BLUR = 0.01  # a diagonal up to this share of the largest distance is taken for rounding


class DistanceError(ArgumentError):
    """A distance is malformed, or would give an indefinite metric."""


def violating_vector(matrix: Any) -> Tensor | None:
    """Test a ``(C, C)`` matrix of distances for conditional negative definiteness, up to rounding.

    Returns:
        None if it passes. Otherwise the unit vector ``v`` with ``sum(v) = 0`` and the largest
        ``v^T D v``, which is positive.

    Example:
        A star whose leaves are four times as far from each other as from the centre:

        >>> v = violating_vector([[0, 1, 1, 1], [1, 0, 4, 4], [1, 4, 0, 4], [1, 4, 4, 0]])
        >>> (v / v[1]).round()
        tensor([-3.,  1.,  1.,  1.], dtype=torch.float64)
    """
    violation = _violation(as_matrix(matrix))
    return None if violation is None else violation[0]


def euclidean_embedding(matrix: Any) -> Tensor:
    """Points ``x`` with ``|x_i - x_j|^2 = D_ij`` (Thomas et al., Corollary 1).

    Returns:
        ``(C, r)`` in float64: centred, in as few dimensions as will do, the widest first.

    Example:
        >>> euclidean_embedding([[0, 1, 4], [1, 0, 1], [4, 1, 0]]).abs().round()
        tensor([[1.],
                [0.],
                [1.]], dtype=torch.float64)
    """
    require_definite(table := as_matrix(matrix))
    points = points_of(table)
    return points[:, : max(1, int((points.square().sum(0) > _rounding(table)).sum()))]


def points_of(matrices: Tensor) -> Tensor:
    """For checked distances ``(..., C, C)``, points ``(..., C, C - 1)`` with the widest dimension first."""
    values, vectors = torch.linalg.eigh(_gram(matrices))
    points: Tensor = vectors * values.clamp_min(0).sqrt()[..., None, :]
    return points.flip(-1)[..., :-1]


def as_real(values: Any, name: str) -> Tensor:
    """Finite numbers as a detached floating-point tensor. Whole numbers are exact, so they get float64."""
    try:
        given = values if isinstance(values, Tensor) else torch.tensor(np.array(values), device="cpu")
        tensor = given.detach().to_dense().to(float64_device(given.device))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DistanceError(f"{name} must be an array of numbers, not {values!r:.80}.") from error
    if tensor.is_complex() or not tensor.isfinite().all():
        raise DistanceError(
            f"There is a NaN, infinite or complex entry in {name}.\nGive finite real numbers."
        )
    return tensor if tensor.is_floating_point() else to_float64(tensor)


def as_matrix(values: Any) -> Tensor:
    """A square, finite and symmetric matrix with a zero diagonal."""
    matrix = as_real(values, "the distances")
    if matrix.ndim != 2 or not 2 <= len(matrix) == matrix.shape[1]:
        raise DistanceError(
            f"The distances have the shape {tuple(matrix.shape)}.\n"
            "Give a square matrix, with a row and a column for each of at least 2 outcomes."
        )
    skew = (matrix - matrix.T).abs()
    if skew.max() > _noise(matrix):
        i, j = divmod(int(skew.argmax()), len(matrix))
        raise DistanceError(
            f"The distances are not symmetric: d({i}, {j}) = {matrix[i, j]:.6g}, but d({j}, {i}) = "
            f"{matrix[j, i]:.6g}.\nUse (D + D.T) / 2."
        )
    own, largest = matrix.diagonal().abs(), matrix.abs().max()
    if own.max() > _BLUR * largest or own.min() > _BLUR / 10 * largest:  # rounding leaves some near zero
        i = int(own.argmax())
        raise DistanceError(
            f"Outcome {i} is at a distance of {matrix[i, i]:.6g} from itself.\n"
            "Make the diagonal zero. A similarity K gives the distances K_ii + K_jj - 2 K_ij. If these are "
            "from torch.cdist, centre the points first, or give them in float64."
        )
    return matrix


def require_distances(matrices: Tensor) -> None:
    """Refuse matrices ``(N, C, C)`` as `as_matrix` and `require_definite` would refuse any one of them."""
    flaws = (matrices - matrices.mT).abs().amax((1, 2)) + matrices.diagonal(dim1=1, dim2=2).abs().amax(1)
    for matrix in matrices[flaws != 0]:
        as_matrix(matrix)
    require_definite(matrices)


def require_definite(matrices: Tensor) -> None:
    """Refuse matrices ``(..., C, C)`` that are not conditionally negative definite."""
    if (violation := _violation(matrices)) is not None:
        vector, excess = violation
        entries = ", ".join(f"{entry:.3g}" for entry in vector[:8].tolist()) + ", ..." * (len(vector) > 8)
        raise DistanceError(
            f"The distances are not conditionally negative definite: v = ({entries}) sums to zero, but "
            f"v^T D v = {excess:.3g} > 0, so the metric would be indefinite.\nUse Euclidean distances "
            "between features of the outcomes, as im.distances.Euclidean(embedding) does. "
            "im.distances.violating_vector returns v."
        )


def _violation(matrices: Tensor) -> tuple[Tensor, float] | None:
    """The worst ``v`` of the first matrix that has one, and its ``v^T D v``."""
    matrices = matrices.reshape(-1, *matrices.shape[-2:])
    gram, slack = _gram(matrices), _rounding(matrices) + _noise(matrices)
    gram.diagonal(dim1=1, dim2=2).add_(slack[:, None])
    for number in torch.linalg.cholesky_ex(gram).info.nonzero()[:, 0]:  # far quicker than eigenvalues
        values, vectors = torch.linalg.eigh(gram[number])
        if values[0] < 0:
            return vectors[:, 0], 2 * float(slack[number] - values[0])
    return None


def _gram(matrices: Tensor) -> Tensor:
    """The inner products of the centred points."""
    gram = (to_float64(matrices) + to_float64(matrices).mT) / -4
    gram = gram - gram.mean(-1, keepdim=True)
    return gram - gram.mean(-2, keepdim=True)


def _rounding(matrices: Tensor) -> Tensor:
    """How far rounding each distance may move the eigenvalues of `_gram`."""
    eps = max(torch.finfo(matrices.dtype).eps, 64 * torch.finfo(torch.float64).eps)
    return eps * to_float64(matrices).square().sum((-2, -1)).sqrt()


def _noise(matrices: Tensor) -> Tensor:
    """The error of distances that come from inner products, as torch.cdist's do.

    Near zero those keep half their digits, and fewer far from the origin, which the diagonal then shows.
    """
    sizes = to_float64(matrices).abs()
    return _resolution(matrices) * sizes.amax((-2, -1)) + 2 * sizes.diagonal(dim1=-2, dim2=-1).amax(-1)


def _resolution(matrices: Tensor) -> float:
    """Half the digits; but a table of whole numbers, with digits to spare, was not rounded."""
    eps = torch.finfo(matrices.dtype).eps
    whole = eps * matrices.abs().max() < 0.1 and not matrices.frac().any()
    return 0.0 if whole else min(math.sqrt(eps), _BLUR)
