"""The Gaussian and gamma families, with closed forms for their factors and cumulants.

A *factor* is a list of vectors, its *columns*, whose outer products sum to the Fisher information. `Family`
defines the other terms and documents the methods.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError, ShapeError
from infometric.core.numerics import to_float64, upcast
from infometric.geometry.batch_values import BatchFunction, BatchValue
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.base import ValidatedFamily
from infometric.geometry.families.cumulants import Cumulants
from infometric.geometry.families.explicit_cumulants import (
    ExplicitCumulants,
    scalar_cumulants,
    symmetric_tensor,
)
from infometric.geometry.families.exponential import ExponentialFamily

# The cumulants of orders 2, 3 and 4 of the pair (e, (e^2 - 1) / sqrt(2)), for a standard normal e.
# Each order is listed as `symmetric_tensor` takes it.
_STANDARD_NORMAL_CUMULANTS = ((1, 0, 1), (0, math.sqrt(2), 0, math.sqrt(8)), (0, 0, 4, 0, 12))

# Above this shape, the gamma family's exact formulas cancel, and asymptotic series replace them.
_LARGE_SHAPE = 1e4


@dataclass(frozen=True)
class Gaussian(ExponentialFamily):
    """Independent normal outcomes with a known standard deviation: the likelihood of squared error.

    Each element of the model's output is the mean of one outcome, and the Fisher information with respect
    to it is ``1 / std^2``. So the default, which the name ``"gaussian"`` means, gives the Gauss-Newton
    matrix of half the summed squared error. If the model predicts the standard deviation too, use
    `HeteroscedasticGaussian`.

    Args:
        std: The standard deviation of every outcome. Or a function that takes a batch and returns one for
            each example or position, such as ``lambda batch: batch[2]``.

    Example:
        >>> Gaussian(std=0.5).trace(torch.zeros(1))
        tensor([4.])
    """

    std: float | BatchFunction = 1.0

    def __post_init__(self) -> None:
        if callable(self.std):
            return
        if not isinstance(self.std, Real) or not 0 < float(self.std) < math.inf:
            raise ArgumentError(
                f"std must be a positive number, not {self.std!r}.\nFor one per observation, give a function "
                "of the batch. For one that the model predicts, use HeteroscedasticGaussian()."
            )

    def natural(self, output: Tensor) -> Tensor:
        """``mean / std^2``."""
        return output / constant_std(self) ** 2

    def log_partition(self, natural: Tensor) -> Tensor:
        return (natural * constant_std(self)).square() / 2

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome

    def sample(self, natural: Tensor) -> Tensor:
        std = constant_std(self)
        return natural * std**2 + std * torch.randn_like(natural)

    def factor(self, output: Tensor) -> Factor:
        """The single column ``1 / std``."""
        return ExplicitFactor(torch.full_like(output, 1 / constant_std(self))[None])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return ((to_float64(after) - to_float64(before)) / constant_std(self)).square() / 2

    def _cumulants(self, output: Tensor) -> Cumulants:
        zero = torch.zeros_like(output)
        return scalar_cumulants(output, zero + constant_std(self) ** 2, zero, zero)


def constant_std(family: Gaussian) -> float:
    """``family.std`` as a number. If it is a function, `as_family` swaps in a `KnownStdGaussian` first."""
    return cast(float, family.std)


class _TwoParameterFamily(ExponentialFamily):
    """A family whose two parameters are on the output's last axis."""

    event_ndim = 1

    def arrange(self, output: Tensor) -> Tensor:
        if output.ndim < 2 or output.shape[-1] != 2:
            raise ShapeError(
                f"{self!r} needs examples on axis 0 and its two parameters on a last axis of size 2, but "
                f"the output's shape is {tuple(output.shape)}.\nStack them with torch.stack([a, b], dim=-1)."
            )
        return output

    def check(self, output: Tensor) -> None:
        super().check(self.arrange(output))


def _two_column_factor(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> ExplicitFactor:
    """A factor from its two columns, each given as its entries for the two parameters."""
    return ExplicitFactor(torch.stack([torch.stack(first, -1), torch.stack(second, -1)]))


def _natural_normal_factor(mean: Tensor, std: Tensor) -> ExplicitFactor:
    """A factor of the covariance of ``t = (y, y^2)``, for a normal ``y``.

    With ``e = (y - mean) / std``, the variables ``e`` and ``(e^2 - 1) / sqrt(2)`` are uncorrelated and have
    unit variance. ``t`` is linear in them, and the two columns are its coefficients.
    """
    linear = (std, 2 * mean * std)
    quadratic = (torch.zeros_like(std), math.sqrt(2) * std.square())
    return _two_column_factor(linear, quadratic)


class _TwoParameterGaussian(_TwoParameterFamily):
    """The normal distribution with an unknown mean and variance (Soen and Sun, 2021, appendix H).

    Its statistic is ``t = (y, y^2)``, and its natural parameter ``(h1, h2) = (mean, -1/2) / std^2``.
    """

    def log_partition(self, natural: Tensor) -> Tensor:
        """``A(h) = -h1^2 / (4 h2) + log(-pi / h2) / 2``."""
        h1, h2 = natural.unbind(-1)
        return -h1.square() / (4 * h2) + (-math.pi / h2).log() / 2

    def statistic(self, outcome: Tensor) -> Tensor:
        """``t(y) = (y, y^2)``, on a new last axis."""
        return torch.stack([outcome, outcome.square()], -1)

    def sample(self, natural: Tensor) -> Tensor:
        mean, std = mean_and_std(natural)
        return mean + std * torch.randn_like(mean)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        mean_before, std_before = mean_and_std(self.natural(to_float64(before)))
        mean_after, std_after = mean_and_std(self.natural(to_float64(after)))
        shift = (mean_after - mean_before) / std_after
        log_variance_ratio = 2 * (std_before / std_after).log()
        return (shift.square() + log_variance_ratio.expm1() - log_variance_ratio) / 2

    def _cumulants(self, output: Tensor) -> Cumulants:
        mean, std = mean_and_std(self.natural(output))
        standardised = []
        for entries in _STANDARD_NORMAL_CUMULANTS:
            standardised.append(symmetric_tensor([torch.full_like(mean, entry) for entry in entries]))
        basis = _natural_normal_factor(mean, std).vectors.movedim(0, -1)
        mean_statistic = torch.stack([mean, mean.square() + std.square()], -1)
        return ExplicitCumulants(mean_statistic, basis, standardised)


def mean_and_std(natural: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of normal distributions with natural parameters ``(..., 2)``."""
    variance = -0.5 / natural[..., 1]
    return natural[..., 0] * variance, variance.sqrt()


@dataclass(frozen=True)
class NaturalGaussian(_TwoParameterGaussian):
    """Normal outcomes, from a model that outputs their natural parameters.

    The output's last axis is ``(h1, h2) = (mean / std^2, -1 / (2 std^2))``, so ``h2`` must be negative. The
    Fisher information with respect to it is the covariance of ``(y, y^2)`` (Soen and Sun, 2021, appendix H):

        [[std^2,         2 mean std^2            ],
         [2 mean std^2,  4 mean^2 std^2 + 2 std^4]]
    """

    def check(self, output: Tensor) -> None:
        super().check(output)
        if output[:, 1].amax() >= 0:
            raise self._invalid_output("a second natural parameter that is not negative")

    def factor(self, output: Tensor) -> Factor:
        """The two columns ``(std, 2 mean std)`` and ``(0, sqrt(2) std^2)``."""
        return _natural_normal_factor(*mean_and_std(output))


@dataclass(frozen=True)
class HeteroscedasticGaussian(ValidatedFamily, _TwoParameterGaussian):
    """Normal outcomes, from a model that predicts both their mean and their standard deviation.

    The output's last axis is ``(mean, log std)``, as ``torch.stack([mean, log_std], dim=-1)`` gives it. The
    Fisher information with respect to that pair is ``diag(1 / std^2, 2)``.

    Args:
        validate: Whether to refuse an output that looks like a standard deviation, and not its logarithm.

    Example:
        >>> HeteroscedasticGaussian().trace(torch.zeros(1, 2))
        tensor([3.])
    """

    def natural(self, output: Tensor) -> Tensor:
        """``(mean / std^2, -1 / (2 std^2))``."""
        precision = (-2 * output[..., 1]).exp()
        return torch.stack([output[..., 0] * precision, -precision / 2], -1)

    def factor(self, output: Tensor) -> Factor:
        """The two columns ``(1 / std, 0)`` and ``(0, sqrt(2))``."""
        zero = torch.zeros_like(output[:, 0])
        inverse_std = (-output[:, 1]).exp()
        return _two_column_factor((inverse_std, zero), (zero, zero + math.sqrt(2)))


@dataclass(frozen=True, repr=False)
class KnownStdGaussian(HeteroscedasticGaussian):
    """``Gaussian(std=function)``: the model outputs the means, and the batch has the standard deviations.

    `read` stacks the two as ``(mean, log std)``. The second is a constant, so the factor and the score keep
    only the mean's share.
    """

    std: BatchValue

    @property
    def reads_batch(self) -> bool:
        return True

    def read(self, result: Any, batch: Any) -> Tensor:
        mean = upcast(super().read(result, batch))
        log_std = self.std(batch, mean.shape, mean.device).log().to(mean)
        return torch.stack([mean, log_std], -1)

    def check(self, output: Tensor) -> None:
        if not output[:, 1].isfinite().all():
            raise NonFiniteError(
                "A std is zero, negative, infinite or NaN.\nCorrect it, or mask its position."
            )
        super().check(output)

    def rank(self, event: torch.Size) -> int:
        return 1

    def factor(self, output: Tensor) -> Factor:
        (mean_column,) = super().factor(output).columns(1)
        return ExplicitFactor(mean_column[None])

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        return super().score(output, outcome) * output.new_tensor([1, 0])

    def __repr__(self) -> str:
        return f"Gaussian(std={self.std!r})"


@dataclass(frozen=True)
class Gamma(ValidatedFamily, _TwoParameterFamily):
    """Positive outcomes with a gamma distribution, such as durations or amounts.

    The output's last axis is ``(log shape, log rate)``. With the shape ``k``, the Fisher information with
    respect to that pair is

        [[k^2 trigamma(k),  -k],
         [-k,                k]]

    The sufficient statistic is ``t = (log y, y)``, and the natural parameter ``h = (k - 1, -rate)``.

    Args:
        validate: Whether to refuse an output that looks like a shape or a rate, and not its logarithm.
    """

    def natural(self, output: Tensor) -> Tensor:
        """``(shape - 1, -rate)``."""
        return torch.stack([output[..., 0].expm1(), -output[..., 1].exp()], -1)

    def log_partition(self, natural: Tensor) -> Tensor:
        shape = natural[..., 0] + 1
        rate = -natural[..., 1]
        return shape.lgamma() - shape * rate.log()

    def statistic(self, outcome: Tensor) -> Tensor:
        """``t(y) = (log y, y)``, on a new last axis."""
        return torch.stack([outcome.log(), outcome], -1)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.distributions.Gamma(natural[..., 0] + 1, -natural[..., 1]).sample()

    def factor(self, output: Tensor) -> Factor:
        """The two columns ``(sqrt(k), -sqrt(k))`` and ``(sqrt(k^2 trigamma(k) - k), 0)``."""
        shape = to_float64(output[:, 0]).exp()
        # trigamma(k) = 1 / k^2 + zeta(2, k + 1). Torch's own trigamma has only nine digits.
        exact = 1 + shape.square() * torch.special.zeta(2, shape + 1) - shape
        asymptotic = 1 / 2 + 1 / (6 * shape)
        remainder = torch.where(shape < _LARGE_SHAPE, exact, asymptotic)

        root_shape = shape.sqrt().to(output)
        root_remainder = remainder.sqrt().to(output)
        zero = torch.zeros_like(root_remainder)
        return _two_column_factor((root_shape, -root_shape), (root_remainder, zero))

    def _cumulants(self, output: Tensor) -> Cumulants:
        # For a large shape k, log y and y are nearly collinear, and contractions of their cumulants cancel.
        # So with x = rate * y, work in the uncorrelated pair (u, v) = (k log x - x, x / sqrt(k)).
        shape, rate = output.exp().unbind(-1)
        decorrelated = []
        for order in (2, 3, 4):
            entries = [_gamma_cumulant(shape, order - n, n) for n in range(order + 1)]
            decorrelated.append(symmetric_tensor(entries))

        # The coefficients of u and of v in t = (log y, y).
        along_u = (1 / shape, torch.zeros_like(shape))
        along_v = (shape.rsqrt(), shape.sqrt() / rate)
        basis = _two_column_factor(along_u, along_v).vectors.movedim(0, -1)
        mean = torch.stack([shape.digamma() - output[..., 1], shape / rate], -1)
        return ExplicitCumulants(mean, basis, decorrelated)


def _gamma_cumulant(k: Tensor, m: int, n: int) -> Tensor:
    """The joint cumulant of ``m`` copies of ``u = k log x - x`` and ``n`` copies of ``v = x / sqrt(k)``.

    For ``x ~ Gamma(k, 1)`` and ``m + n >= 2``, it is

        (n - 1)! (1 - n) (-n) ... (2 - n - m) k^(1 - n/2)       if n > 0,
        (-1)^m (m - 1)! (k^m zeta(m, k) - k / (m - 1))          if n = 0.
    """
    if n:
        falling_factorial = math.prod(range(1 - n, 1 - n - m, -1))
        return math.factorial(n - 1) * falling_factorial * k ** (1 - n / 2)

    exact: Tensor = 1 + k**m * torch.special.zeta(m, k + 1) - k / (m - 1)
    asymptotic = 1 / 2 + m / (12 * k)
    sign = -1 if m % 2 else 1
    return sign * math.factorial(m - 1) * exact.where(k < _LARGE_SHAPE, asymptotic)
