"""Cholesky factors, for dense algebra that does not depend on the parameters' units.

With one covariate in dollars and another in millions, the smallest eigenvalue is lost in the largest one's
rounding error, although the matrix is far from singular. Rounding perturbs each element relative to its own
size, so whether it could make the matrix singular is judged after scaling to a unit diagonal. The accuracy
of a Cholesky factor does not depend on that scaling, while that of an eigendecomposition does.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infometric.core.numerics import cast_like, to_float64


@dataclass(frozen=True)
class Cholesky:
    """A positive definite matrix, as ``lower @ lower.T`` in float64. Vectors are rows ``(n, size)``."""

    lower: Tensor

    @classmethod
    def of(cls, matrix: Tensor, damping: float, rounding: float = 0.0) -> Self | None:
        """Factor ``matrix + damping Id``, or return None if it is not positive definite.

        Args:
            matrix: A symmetric matrix ``(size, size)``.
            damping: The number to add to its diagonal.
            rounding: The relative rounding error of its elements. If an error of that size could make it
                singular, the result is None too.
        """
        damped = to_float64(matrix).clone()
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return None

        if rounding and len(matrix):
            scales = damped.diagonal().rsqrt()
            unit_diagonal = damped.mul_(scales).mul_(scales[:, None])
            eigenvalues = torch.linalg.eigvalsh(unit_diagonal)  # ascending
            if eigenvalues[0] <= rounding * eigenvalues[-1]:
                return None
        return cls(lower)

    def solve(self, rows: Tensor) -> Tensor:
        """The product of the inverse matrix with each row."""
        columns = torch.cholesky_solve(to_float64(rows).T, self.lower)
        return cast_like(columns.T, rows)

    def logdet(self) -> float:
        """The log-determinant of the matrix."""
        return 2 * float(self.lower.diagonal().log().sum())

    def sample(self, noise: Tensor) -> Tensor:
        """Turn standard normal rows into draws whose covariance is the inverse matrix."""
        draws = torch.linalg.solve_triangular(self.lower, to_float64(noise), upper=False, left=False)
        return cast_like(draws, noise)
