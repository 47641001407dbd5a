"""Validate a matrix ``D`` of distances between C outcomes, and find points with those squared distances.

``D`` is *conditionally negative definite* if ``v^T D v <= 0`` for every ``v`` that sums to zero. That makes
the energetic information positive semidefinite (Thomas et al., 2016, Theorem 1). By Schoenberg's theorem it
holds exactly when ``D_ij = |x_i - x_j|^2`` for some points ``x`` (their Corollary 1), and then

    -v^T D v = 2 |sum_i v_i x_i|^2.

The points come from classical multidimensional scaling: an eigendecomposition of the doubly centred ``D``.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import float64_device, to_float64

_MAX_RELATIVE_ERROR = 0.01  # the largest error that is put down to rounding, relative to the largest distance
_MAX_SHOWN_ENTRIES = 8  # of a vector in an error message


class DistanceError(ArgumentError):
    """A distance is malformed, or would give an indefinite metric."""


def violating_vector(matrix: Any) -> Tensor | None:
    """Test whether a matrix of distances ``D`` is conditionally negative definite, up to rounding.

    That means ``v^T D v <= 0`` for every ``v`` that sums to zero, and it guarantees that the energetic
    information is positive semidefinite (Thomas et al., 2016, Theorem 1). Euclidean distances and their
    squares always pass. Some distances that obey the triangle inequality do not.

    Args:
        matrix: ``(C, C)``, symmetric and zero on the diagonal.

    Returns:
        None if it passes. Otherwise the unit vector ``v`` with ``sum(v) = 0`` and the largest
        ``v^T D v``, which is positive.

    Example:
        A star whose leaves are four times as far from each other as from the centre:

        >>> v = violating_vector([[0, 1, 1, 1], [1, 0, 4, 4], [1, 4, 0, 4], [1, 4, 4, 0]])
        >>> (v / v[1]).round()
        tensor([-3.,  1.,  1.,  1.], dtype=torch.float64)
    """
    violation = _find_violation(as_distance_matrix(matrix))
    if violation is None:
        return None
    vector, _ = violation
    return vector


def euclidean_embedding(matrix: Any) -> Tensor:
    """Find points ``x`` whose squared distances are a given matrix: ``|x_i - x_j|^2 = D_ij``.

    They exist exactly when ``D`` is conditionally negative definite (Thomas et al., 2016, Corollary 1).

    Args:
        matrix: The distances ``D``, ``(C, C)``.

    Returns:
        The points ``(C, r)`` in float64. They are centred, in as few dimensions as possible, and the
        dimensions are in order of falling variance.

    Raises:
        DistanceError: If there are no such points.

    Example:
        The points -1, 0 and 1 on a line, up to sign:

        >>> euclidean_embedding([[0, 1, 4], [1, 0, 1], [4, 1, 0]]).abs().round()
        tensor([[1.],
                [0.],
                [1.]], dtype=torch.float64)
    """
    distances = as_distance_matrix(matrix)
    require_conditionally_negative_definite(distances)
    points = embed(distances)
    dimension = int((points.square().sum(0) > _eigenvalue_tolerance(distances)).sum())
    return points[:, : max(1, dimension)]


def embed(matrices: Tensor) -> Tensor:
    """Points ``(..., C, C - 1)`` for validated distances ``(..., C, C)``, in order of falling variance."""
    eigenvalues, eigenvectors = torch.linalg.eigh(_gram_matrix(matrices))
    points: Tensor = eigenvectors * eigenvalues.clamp_min(0).sqrt()[..., None, :]
    return points.flip(-1)[..., :-1]


def as_real_tensor(values: Any, name: str) -> Tensor:
    """Convert the argument ``name`` to a detached tensor of finite floats. Integers become float64."""
    try:
        tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values), device="cpu")
        tensor = tensor.detach().to_dense().to(float64_device(tensor.device))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DistanceError(f"{name} must be an array of numbers, not {values!r:.80}.") from error
    if tensor.is_complex() or not tensor.isfinite().all():
        raise DistanceError(
            f"There is a NaN, infinite or complex entry in {name}.\nGive finite real numbers."
        )
    return tensor if tensor.is_floating_point() else to_float64(tensor)


def as_distance_matrix(values: Any) -> Tensor:
    """Convert distances to a tensor, and check that it is square, finite, symmetric and zero-diagonal."""
    matrix = as_real_tensor(values, "the distances")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
        raise DistanceError(
            f"The distances have the shape {tuple(matrix.shape)}.\n"
            "Give a square matrix, with a row and a column for each of at least 2 outcomes."
        )

    asymmetry = (matrix - matrix.T).abs()
    if asymmetry.max() > _entry_tolerance(matrix):
        i, j = divmod(int(asymmetry.argmax()), len(matrix))
        raise DistanceError(
            f"The distances are not symmetric: d({i}, {j}) = {matrix[i, j]:.6g}, but d({j}, {i}) = "
            f"{matrix[j, i]:.6g}.\nUse (D + D.T) / 2."
        )

    # Rounding errors on the diagonal are small, and leave at least one entry much nearer to zero.
    diagonal = matrix.diagonal().abs()
    largest = matrix.abs().max()
    if diagonal.max() > _MAX_RELATIVE_ERROR * largest or diagonal.min() > _MAX_RELATIVE_ERROR / 10 * largest:
        i = int(diagonal.argmax())
        raise DistanceError(
            f"Outcome {i} is at a distance of {matrix[i, i]:.6g} from itself.\n"
            "Make the diagonal zero. A similarity K gives the distances K_ii + K_jj - 2 K_ij. If these are "
            "from torch.cdist, centre the points first, or give them in float64."
        )
    return matrix


def check_distance_matrices(matrices: Tensor) -> None:
    """Check that each of the finite matrices ``(N, C, C)`` is a conditionally negative definite distance."""
    asymmetries = (matrices - matrices.mT).abs().amax((1, 2))
    diagonals = matrices.diagonal(dim1=1, dim2=2).abs().amax(1)
    # Most are exactly symmetric with a zero diagonal, so only the others need a check of their own.
    for matrix in matrices[asymmetries + diagonals != 0]:
        as_distance_matrix(matrix)
    require_conditionally_negative_definite(matrices)


def require_conditionally_negative_definite(matrices: Tensor) -> None:
    """Raise `DistanceError` unless all the matrices ``(..., C, C)`` are conditionally negative definite."""
    violation = _find_violation(matrices)
    if violation is None:
        return

    vector, quadratic_form = violation
    entries = [f"{entry:.3g}" for entry in vector[:_MAX_SHOWN_ENTRIES].tolist()]
    if len(vector) > _MAX_SHOWN_ENTRIES:
        entries.append("...")
    raise DistanceError(
        f"The distances are not conditionally negative definite: v = ({', '.join(entries)}) sums to zero, "
        f"but v^T D v = {quadratic_form:.3g} > 0, so the metric would be indefinite.\nUse Euclidean "
        "distances between features of the outcomes, as im.distances.Euclidean(embedding) does. "
        "im.distances.violating_vector returns v."
    )


def _find_violation(matrices: Tensor) -> tuple[Tensor, float] | None:
    """For the first matrix that is not conditionally negative definite: the worst ``v``, and ``v^T D v``."""
    matrices = matrices.reshape(-1, *matrices.shape[-2:])
    tolerances = _eigenvalue_tolerance(matrices) + _entry_tolerance(matrices)
    grams = _gram_matrix(matrices)
    grams.diagonal(dim1=1, dim2=2).add_(tolerances[:, None])

    # A Cholesky factorisation is far quicker than eigenvalues, which are needed only where it fails.
    for index in torch.linalg.cholesky_ex(grams).info.nonzero()[:, 0]:
        eigenvalues, eigenvectors = torch.linalg.eigh(grams[index])
        if eigenvalues[0] < 0:
            return eigenvectors[:, 0], 2 * float(tolerances[index] - eigenvalues[0])
    return None


def _gram_matrix(matrices: Tensor) -> Tensor:
    """The inner products of the centred points: ``-D / 2``, less its row and column means, in float64."""
    gram = (to_float64(matrices) + to_float64(matrices).mT) / -4
    gram = gram - gram.mean(-1, keepdim=True)
    return gram - gram.mean(-2, keepdim=True)


def _eigenvalue_tolerance(matrices: Tensor) -> Tensor:
    """How far rounding each distance to its dtype may move the eigenvalues of `_gram_matrix`."""
    eps = max(torch.finfo(matrices.dtype).eps, 64 * torch.finfo(torch.float64).eps)
    return eps * to_float64(matrices).square().sum((-2, -1)).sqrt()


def _entry_tolerance(matrices: Tensor) -> Tensor:
    """The error to allow in distances that were computed from inner products, as torch.cdist's are.

    Small distances keep only half their digits that way. Between points far from the origin they keep fewer,
    and the size of the diagonal then shows the error.
    """
    magnitudes = to_float64(matrices).abs()
    largest = magnitudes.amax((-2, -1))
    largest_on_diagonal = magnitudes.diagonal(dim1=-2, dim2=-1).amax(-1)
    return _relative_precision(matrices) * largest + 2 * largest_on_diagonal


def _relative_precision(matrices: Tensor) -> float:
    """The relative error at half the dtype's digits, or zero for integers too small to have been rounded."""
    eps = torch.finfo(matrices.dtype).eps
    resolves_fractions = eps * matrices.abs().max() < 0.1
    if resolves_fractions and not matrices.frac().any():
        return 0.0
    return min(math.sqrt(eps), _MAX_RELATIVE_ERROR)
