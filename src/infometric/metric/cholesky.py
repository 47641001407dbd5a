"""Dense algebra that does not depend on the parameters' units.

With one covariate in dollars and another in millions, the smallest eigenvalue is lost in the largest one's
rounding, although the matrix is far from singular. Rounding acts on each entry by itself, so its effect is
judged on the matrix scaled to a unit diagonal. A Cholesky factor's error does not depend on that scaling.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infometric.core.numerics import cast_like, to_float64


@dataclass(frozen=True)
class Cholesky:
    """A positive definite matrix as ``lower @ lower.T``, in float64. Vectors are rows."""

    lower: Tensor

    @classmethod
    def of(cls, matrix: Tensor, damping: float, rounding: float = 0.0) -> Self | None:
        """That of the damped matrix; None if its entries' relative ``rounding`` could make it singular."""
        damped = to_float64(matrix).clone()
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return None
        if rounding and len(matrix):
            scales = damped.diagonal().rsqrt()
            values = torch.linalg.eigvalsh(damped.mul_(scales).mul_(scales[:, None]))
            if values[0] <= rounding * values[-1]:
                return None
        return cls(lower)

    def solve(self, rows: Tensor) -> Tensor:
        """The products with the inverse."""
        return cast_like(torch.cholesky_solve(to_float64(rows).T, self.lower).T, rows)

    def logdet(self) -> float:
        """The logarithm of the determinant."""
        return 2 * float(self.lower.diagonal().log().sum())

    def draw(self, noise: Tensor) -> Tensor:
        """Normal draws whose covariance is the inverse, from standard ones."""
        return cast_like(
            torch.linalg.solve_triangular(self.lower, to_float64(noise), upper=False, left=False), noise
        )
