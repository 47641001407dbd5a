"""The energetic information of a normal vector of k coordinates, under the Euclidean distance ``|y - y'|``.

It has no elementary form in general, but reduces to integrals in one variable. Write the length ``|z|`` as an
integral over ``t`` of ``1 - exp(-t |z|^2)``, whose expectation is elementary. Along the principal axes of the
covariance, with the variances ``v_i``, define for ``x > 0``

    w_i = x v_i / (1 + x v_i),      m(dx) = x^(-3/2) prod_i (1 - w_i)^(1/2) dx / (2 sqrt(pi)).

Let ``a_i`` be the integral of ``w_i``, and ``b_ij`` that of ``w_i w_j``, under the measure ``m``. Change the
mean by ``u_i`` and the covariance by ``U_ij``, both in units of the standard deviations. The information is
then the quadratic form

    sum_i a_i u_i^2 + sum_ij b_ij (U_ii U_jj + 2 U_ij^2) / 8.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from infometric.core.errors import DataError, NonFiniteError, ShapeError
from infometric.core.memory import require_memory
from infometric.core.numerics import to_float64
from infometric.geometry.energetic.embedding import as_real_tensor
from infometric.geometry.factors import MatrixFreeFactor
from infometric.geometry.families.continuous import Gaussian, constant_std, mean_and_std
from infometric.geometry.families.exponential import ExponentialFamily

# The trapezoidal rule in log x: its step, and how far it extends below -log(largest variance) and above
# -log(smallest variance).
_STEP = 1 / 3
_LOWER_MARGIN = 70
_UPPER_MARGIN = 35
_NODES_PER_TILE = 16


def gaussian_information(covariance: Any) -> tuple[Tensor, Tensor]:
    """The energetic information of a normal vector with any covariance, for the distance ``|y - y'|``.

    A small change ``m`` of the mean and a small symmetric change ``S`` of the covariance move the
    distribution by the squared energy distance

        sum_ij A_ij m_i m_j + sum_ijkl B_ijkl S_ij S_kl.

    There is no cross term, and the result does not depend on the mean. It comes from a quadrature in one
    variable that is accurate to about 13 digits.

    Args:
        covariance: ``(k, k)``, symmetric and positive definite.

    Returns:
        The mean's block ``A``, ``(k, k)``, and the covariance's block ``B``, ``(k, k, k, k)``, in float64.

    Example:
        A standard normal scalar has ``A = 1 / sqrt(pi)``:

        >>> mean_block, covariance_block = gaussian_information([[1.0]])
        >>> round(1 / mean_block.item() ** 2, 6)
        3.141593
    """
    matrix = as_real_tensor(covariance, "the covariance")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) == 0:
        raise ShapeError(f"The covariance has the shape {tuple(matrix.shape)}.\nGive one square matrix.")
    require_memory(32 * len(matrix) ** 4, matrix.device, "the covariance's block", "Use im.from_scores.")

    variances, principal_axes = torch.linalg.eigh(to_float64(matrix))
    tolerance = 8 * len(matrix) * torch.finfo(matrix.dtype).eps * variances[-1]
    if variances[0] <= 0 or (matrix - matrix.T).abs().max() > tolerance:
        raise DataError(
            "The covariance is not symmetric and positive definite.\nFor a factor L, give L @ L.T."
        )

    (a,), (b,) = principal_axis_integrals(variances.log()[None])
    whitening = principal_axes * variances.rsqrt()
    outer_products = whitening[:, None] * whitening  # [:, :, i] is that of column i with itself
    mean_block = outer_products @ a

    # The term b_ij U_ii U_jj / 8. Its two other pairings of the four indices give 2 b_ij U_ij^2 / 8.
    paired = (outer_products @ b @ outer_products.flatten(0, 1).T / 8).unflatten(2, matrix.shape)
    covariance_block = paired + paired.permute(0, 2, 1, 3) + paired.permute(0, 2, 3, 1)
    return mean_block, covariance_block


@dataclass(frozen=True, repr=False)
class JointGaussian(ExponentialFamily):
    """A Gaussian family for ``joint=True``: the outcomes along the last axis of positions form one vector.

    ``base`` has one independent outcome at each *position* of its output ``(examples, *positions, *event)``.
    This family moves the last of those axes into the ``event``, the shape of one distribution's parameters.

    Attributes:
        base: The family of one coordinate.
    """

    base: ExponentialFamily

    def __post_init__(self) -> None:
        object.__setattr__(self, "event_ndim", self.base.event_ndim + 1)

    @property
    def reads_batch(self) -> bool:
        return self.base.reads_batch

    def read(self, result: Any, batch: Any) -> Tensor:
        return self.base.read(result, batch)

    def natural(self, output: Tensor) -> Tensor:
        return self.base.natural(output)

    def log_partition(self, natural: Tensor) -> Tensor:
        return self.base.log_partition(natural).sum(-1)

    def statistic(self, outcome: Tensor) -> Tensor:
        return self.base.statistic(outcome)

    def sample(self, natural: Tensor) -> Tensor:
        return self.base.sample(natural)

    def arrange(self, output: Tensor) -> Tensor:
        output = self.base.arrange(output)
        if output.ndim <= self.event_ndim:
            raise ShapeError(
                f"The output has the shape {tuple(output.shape)}, so each example has one outcome of "
                f"{self.base!r}, and no vector.\nLeave out joint=True, or add an axis of coordinates."
            )
        return output

    def check(self, output: Tensor) -> None:
        self.base.check(output.flatten(0, 1))

    def rank(self, event: torch.Size) -> int:
        return event[0] * self.base.rank(event[1:])

    def __repr__(self) -> str:
        return f"a vector of {self.base!r}"


class JointGaussianFactor(MatrixFreeFactor):
    """The factor for a vector of independent normal coordinates, at outputs ``(N, k, *event)``.

    A factor is a list of vectors, its *columns*, whose outer products sum to the information. Each
    coordinate's Fisher factor has a column for its mean and, if the model predicts it, one for its standard
    deviation. In the module's notation, they measure ``u_i`` and ``U_ii / sqrt(2)``. So this factor scales
    the first by ``sqrt(a_i)``, and mixes the second between coordinates by a Cholesky factor of
    ``(b + 2 diag(b)) / 4``.

    Args:
        family: The Gaussian family of one coordinate.
        output: ``(N, k, *event)``.
    """

    def __init__(self, family: ExponentialFamily, output: Tensor) -> None:
        row_count, size = output.shape[:2]
        rank_per_coordinate = family.rank(output.shape[2:])
        super().__init__(output, size * rank_per_coordinate)
        self._shape = output.shape

        fisher_columns = family.factor(output.flatten(0, 1)).columns(rank_per_coordinate)
        self._fisher_columns = [column.reshape(row_count, size, -1) for column in fisher_columns]
        self._std_mixing: Tensor | None = None

        if isinstance(family, Gaussian):
            # With equal variances, a = std Gamma((k + 1) / 2) / (k Gamma(k / 2)).
            gamma_ratio = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
            self._mean_scales = output.new_tensor(math.sqrt(constant_std(family) * gamma_ratio / size))
            return

        require_memory(
            32 * row_count * size**2,  # bytes for four float64 matrices per row
            output.device,
            f"the joint information of {size:,} outputs",
            "Use smaller batches, or leave out joint=True.",
        )
        _, std = mean_and_std(family.natural(to_float64(output)))
        a, b = principal_axis_integrals(2 * std.log())
        b.diagonal(dim1=1, dim2=2).mul_(3)  # b + 2 diag(b)
        self._mean_scales = a.sqrt().to(output)
        self._std_mixing = torch.linalg.cholesky(b / 4).to(output)

    def _combine(self, coefficients: Tensor) -> Tensor:
        coefficients = coefficients.view(*self._shape[:2], -1)  # (N, k, columns per coordinate)
        combined = self._fisher_columns[0] * (self._mean_scales * coefficients[..., 0])[..., None]
        if self._std_mixing is not None and len(self._fisher_columns) > 1:
            combined += self._fisher_columns[1] * (self._std_mixing @ coefficients[..., 1:])
        return combined.view(self._shape)


def principal_axis_integrals(log_variances: Tensor) -> tuple[Tensor, Tensor]:
    """The integrals ``a`` ``(N, k)`` and ``b`` ``(N, k, k)`` of the module's docstring, to about 13 digits.

    Args:
        log_variances: The logarithms of the variances along the principal axes, ``(N, k)``.
    """
    if not log_variances.isfinite().all():
        raise NonFiniteError(
            "A variance is zero or infinite in float64.\nBound the predicted standard deviations."
        )
    largest = log_variances.amax(1, keepdim=True)
    log_range = float((largest - log_variances).max())
    nodes = torch.arange(
        -_LOWER_MARGIN, log_range + _UPPER_MARGIN, _STEP, dtype=largest.dtype, device=largest.device
    )

    a = torch.zeros_like(log_variances)
    b = a.new_zeros(*a.shape, a.shape[1])
    for tile in nodes.split(_NODES_PER_TILE):
        log_x = (tile - largest)[..., None]  # (N, nodes, 1)
        logit_w = log_x + log_variances[:, None]  # (N, nodes, k)
        log_density = (logsigmoid(-logit_w).sum(2, keepdim=True) - log_x) / 2  # of m, with respect to log x
        w = logit_w.sigmoid()
        weighted = w * log_density.exp() * (_STEP / (2 * math.sqrt(math.pi)))
        a += weighted.sum(1)
        b.baddbmm_(weighted.mT, w)
    return a, b
