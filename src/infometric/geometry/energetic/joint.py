"""The energetic information of a normal vector under the Euclidean distance ``|y - y'|``.

Write ``|z|`` as an integral of ``1 - exp(-t |z|^2)``, whose expectation is elementary. Along the principal
axes, with variances ``v_i``, ``w_i = x v_i / (1 + x v_i)`` and the measure

    m(dx) = x^(-3/2) prod_i (1 - w_i)^(1/2) dx / (2 sqrt(pi)),

let ``a_i`` be the integral of ``w_i``, and ``b_ij`` that of ``w_i w_j``. A change of the mean by ``u_i`` and
of the covariance by ``U_ij``, both in units of the standard deviations, then has the squared length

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
from infometric.geometry.energetic.embedding import as_real
from infometric.geometry.factors import MappedFactor
from infometric.geometry.families.continuous import Gaussian, mean_and_std
from infometric.geometry.families.exponential import ExponentialFamily

_STEP = 1 / 3  # of the trapezoid rule in log x
_BELOW, _ABOVE = 70, 35  # how far it reaches past the scales of the widest and the narrowest axis


def gaussian_information(covariance: Any) -> tuple[Tensor, Tensor]:
    """The energetic information of a normal vector with any covariance, for the distance ``|y - y'|``.

    Args:
        covariance: ``(k, k)``, symmetric and positive definite.

    Returns:
        In float64, the block of the mean, ``(k, k)``, and that of the covariance, ``(k, k, k, k)``, which
        is to be contracted with two symmetric changes of it. The block between them is zero.

    Example:
        >>> of_mean, of_covariance = gaussian_information([[1.0]])
        >>> round(1 / of_mean.item() ** 2, 6)
        3.141593
    """
    matrix = as_real(covariance, "the covariance")
    if matrix.ndim != 2 or not 1 <= len(matrix) == matrix.shape[1]:
        raise ShapeError(f"The covariance has the shape {tuple(matrix.shape)}.\nGive one square matrix.")
    require_memory(32 * len(matrix) ** 4, matrix.device, "the covariance's block", "Use im.from_scores.")
    variances, axes = torch.linalg.eigh(to_float64(matrix))
    rounding = 8 * len(matrix) * torch.finfo(matrix.dtype).eps * variances[-1]
    if variances[0] <= 0 or (matrix - matrix.T).abs().max() > rounding:
        raise DataError(
            "The covariance is not symmetric and positive definite.\nFor a factor L, give L @ L.T."
        )
    (first,), (second,) = integrals(variances.log()[None])
    whiten = axes * variances.rsqrt()
    squares = whiten[:, None] * whiten
    pairs = squares @ second @ squares.flatten(0, 1).T / 8
    pairs = pairs.unflatten(2, matrix.shape)
    return squares @ first, pairs + pairs.permute(0, 2, 1, 3) + pairs.permute(0, 2, 3, 1)


@dataclass(frozen=True, repr=False)
class Joint(ExponentialFamily):
    """A family whose last axis of positions is read as the coordinates of one outcome."""

    each: ExponentialFamily

    def __post_init__(self) -> None:
        object.__setattr__(self, "event_ndim", self.each.event_ndim + 1)

    @property
    def reads_batch(self) -> bool:
        return self.each.reads_batch

    def read(self, result: Any, batch: Any) -> Tensor:
        return self.each.read(result, batch)

    def natural(self, output: Tensor) -> Tensor:
        return self.each.natural(output)

    def log_partition(self, natural: Tensor) -> Tensor:
        return self.each.log_partition(natural).sum(-1)

    def statistic(self, outcome: Tensor) -> Tensor:
        return self.each.statistic(outcome)

    def sample(self, natural: Tensor) -> Tensor:
        return self.each.sample(natural)

    def arrange(self, output: Tensor) -> Tensor:
        if (output := self.each.arrange(output)).ndim <= self.event_ndim:
            raise ShapeError(
                f"The output has the shape {tuple(output.shape)}, so each example has one outcome of "
                f"{self.each!r}, and no vector.\nLeave out joint=True, or add an axis of coordinates."
            )
        return output

    def check(self, output: Tensor) -> None:
        self.each.check(output.flatten(0, 1))

    def rank(self, event: torch.Size) -> int:
        return event[0] * self.each.rank(event[1:])

    def __repr__(self) -> str:
        return f"a vector of {self.each!r}"


class JointFactor(MappedFactor):
    """The factor at outputs ``(N, k, *event)`` of a Gaussian family: the Fisher's columns, mixed anew."""

    def __init__(self, family: ExponentialFamily, output: Tensor) -> None:
        count, size = output.shape[:2]
        super().__init__(output, size * (rank := family.rank(output.shape[2:])))
        columns = family.factor(output.flatten(0, 1)).columns(rank)
        self._columns = [column.reshape(count, size, -1) for column in columns]
        self._shape = output.shape
        self._of_std: Tensor | None = None
        if isinstance(family, Gaussian):
            ratio = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
            self._of_mean = output.new_tensor(math.sqrt(family._std * ratio / size))
            return
        require_memory(
            32 * count * size**2,
            output.device,
            f"the joint information of {size:,} outputs",
            "Use smaller batches, or leave out joint=True.",
        )
        first, second = integrals(2 * mean_and_std(family.natural(to_float64(output)))[1].log())
        second.diagonal(dim1=1, dim2=2).mul_(3)
        self._of_mean, self._of_std = first.sqrt().to(output), torch.linalg.cholesky(second / 4).to(output)

    def _apply(self, direction: Tensor) -> Tensor:
        parts = direction.view(*self._shape[:2], -1)
        vectors = self._columns[0] * (self._of_mean * parts[..., 0])[..., None]
        if self._of_std is not None and len(self._columns) > 1:
            vectors += self._columns[1] * (self._of_std @ parts[..., 1:])
        return vectors.view(self._shape)


def integrals(log_variances: Tensor) -> tuple[Tensor, Tensor]:
    """``a`` and ``b`` for each row of ``(N, k)``, to about 13 digits."""
    if not log_variances.isfinite().all():
        raise NonFiniteError("A variance is zero or infinite in float64.\nBound the predicted spreads.")
    widest = log_variances.amax(1, keepdim=True)
    spread = float((widest - log_variances).max())
    nodes = torch.arange(-_BELOW, spread + _ABOVE, _STEP, dtype=widest.dtype, device=widest.device)
    first = torch.zeros_like(log_variances)
    second = first.new_zeros(*first.shape, first.shape[1])
    for some in nodes.split(16):
        log_x = (some - widest)[..., None]
        log_odds = log_x + log_variances[:, None]
        log_density = (logsigmoid(-log_odds).sum(2, keepdim=True) - log_x) / 2
        shares = log_odds.sigmoid()
        weighted = shares * log_density.exp() * (_STEP / (2 * math.sqrt(math.pi)))
        first += weighted.sum(1)
        second.baddbmm_(weighted.mT, shares)
    return first, second
