"""Families over real numbers."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError, ShapeError
from infometric.core.numerics import to_float64, upcast
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.cumulants import Cumulants, Tabulated, scalar, symmetric
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.given import BatchFunction, BatchValue


@dataclass(frozen=True)
class Gaussian(ExponentialFamily):
    """Independent normal outcomes of known spread, from their means.

    Args:
        std: The standard deviation of every outcome, or a function from a batch to one for each example
            or position, such as ``lambda batch: batch[2]``.
    """

    std: float | BatchFunction = 1.0

    def __post_init__(self) -> None:
        if not callable(self.std) and not (isinstance(self.std, Real) and 0 < float(self.std) < math.inf):
            raise ArgumentError(
                f"std must be a positive number, not {self.std!r}.\nFor one per observation, give a function "
                "of the batch. For a spread that the model predicts, use HeteroscedasticGaussian()."
            )

    @property
    def _std(self) -> float:
        """The number. `as_family` puts a `KnownSpread` in the place of a Gaussian that has a function."""
        return cast(float, self.std)

    def natural(self, output: Tensor) -> Tensor:
        return output / self._std**2

    def log_partition(self, natural: Tensor) -> Tensor:
        return (natural * self._std).square() / 2

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome

    def sample(self, natural: Tensor) -> Tensor:
        return natural * self._std**2 + self._std * torch.randn_like(natural)

    def factor(self, output: Tensor) -> Factor:
        return ExplicitFactor(torch.full_like(output, 1 / self._std)[None])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return ((to_float64(after) - to_float64(before)) / self._std).square() / 2

    def _cumulants(self, output: Tensor) -> Cumulants:
        zero = torch.zeros_like(output)
        return scalar(output, zero + self._std**2, zero, zero)


class _TwoParameters(ExponentialFamily):
    """A family that reads a last axis of size 2."""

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


def _two_columns(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> ExplicitFactor:
    return ExplicitFactor(torch.stack([torch.stack(first, -1), torch.stack(second, -1)]))


def _normal_columns(mean: Tensor, std: Tensor) -> ExplicitFactor:
    """How ``(y, y^2)`` depends on ``e = (y - mean) / std`` and on ``(e^2 - 1) / sqrt(2)``."""
    return _two_columns((std, 2 * mean * std), (torch.zeros_like(std), math.sqrt(2) * std.square()))


class _Normal(_TwoParameters):
    """The normal distribution with ``t = (y, y^2)`` (Soen and Sun, appendix H)."""

    def log_partition(self, natural: Tensor) -> Tensor:
        h1, h2 = natural.unbind(-1)
        return -h1.square() / (4 * h2) + (-math.pi / h2).log() / 2

    def statistic(self, outcome: Tensor) -> Tensor:
        return torch.stack([outcome, outcome.square()], -1)

    def sample(self, natural: Tensor) -> Tensor:
        mean, std = mean_and_std(natural)
        return mean + std * torch.randn_like(mean)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        (mean, std), (end, spread) = (
            mean_and_std(self.natural(to_float64(side))) for side in (before, after)
        )
        shrinking = 2 * (std / spread).log()
        return (((end - mean) / spread).square() + shrinking.expm1() - shrinking) / 2

    def _cumulants(self, output: Tensor) -> Cumulants:
        mean, std = mean_and_std(self.natural(output))
        tables = ((1, 0, 1), (0, math.sqrt(2), 0, math.sqrt(8)), (0, 0, 4, 0, 12))
        cores = [symmetric([torch.full_like(mean, entry) for entry in table]) for table in tables]
        basis = _normal_columns(mean, std).vectors.movedim(0, -1)
        return Tabulated(torch.stack([mean, mean.square() + std.square()], -1), basis, cores)


def mean_and_std(natural: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of a normal distribution with natural parameters ``(..., 2)``."""
    variance = -0.5 / natural[..., 1]
    return natural[..., 0] * variance, variance.sqrt()


@dataclass(frozen=True)
class NaturalGaussian(_Normal):
    """Normal outcomes, from ``(h1, h2) = (mean / std^2, -1 / (2 std^2))`` on the last axis."""

    def check(self, output: Tensor) -> None:
        super().check(output)
        if output[:, 1].amax() >= 0:
            raise self._invalid("a second natural parameter that is not negative")

    def factor(self, output: Tensor) -> Factor:
        return _normal_columns(*mean_and_std(output))


@dataclass(frozen=True)
class HeteroscedasticGaussian(_Normal):
    """Normal outcomes, from ``(mean, log std)`` on the last axis."""

    def natural(self, output: Tensor) -> Tensor:
        precision = (-2 * output[..., 1]).exp()
        return torch.stack([output[..., 0] * precision, -precision / 2], -1)

    def factor(self, output: Tensor) -> Factor:
        zero = torch.zeros_like(output[:, 0])
        return _two_columns(((-output[:, 1]).exp(), zero), (zero, zero + math.sqrt(2)))


@dataclass(frozen=True, repr=False)
class KnownSpread(HeteroscedasticGaussian):
    """Normal outcomes whose means come from the model, and whose spreads are constants from the batch."""

    std: BatchValue

    @property
    def reads_batch(self) -> bool:
        return True

    def read(self, result: Any, batch: Any) -> Tensor:
        mean = upcast(super().read(result, batch))
        return torch.stack([mean, self.std(batch, mean.shape, mean.device).log().to(mean)], -1)

    def check(self, output: Tensor) -> None:
        if not output[:, 1].isfinite().all():
            raise NonFiniteError(
                "A std is zero, negative, infinite or NaN.\nCorrect it, or mask its position."
            )
        super().check(output)

    def rank(self, event: torch.Size) -> int:
        return 1

    def factor(self, output: Tensor) -> Factor:
        return ExplicitFactor(next(super().factor(output).columns(1))[None])

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        return super().score(output, outcome) * output.new_tensor([1, 0])

    def __repr__(self) -> str:
        return f"Gaussian(std={self.std!r})"


@dataclass(frozen=True)
class Gamma(_TwoParameters):
    """Positive outcomes, from ``(log shape, log rate)`` on the last axis; ``t = (log y, y)``."""

    def natural(self, output: Tensor) -> Tensor:
        return torch.stack([output[..., 0].expm1(), -output[..., 1].exp()], -1)

    def log_partition(self, natural: Tensor) -> Tensor:
        shape, rate = natural[..., 0] + 1, -natural[..., 1]
        return shape.lgamma() - shape * rate.log()

    def statistic(self, outcome: Tensor) -> Tensor:
        return torch.stack([outcome.log(), outcome], -1)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.distributions.Gamma(natural[..., 0] + 1, -natural[..., 1]).sample()

    def factor(self, output: Tensor) -> Factor:
        shape = to_float64(output[:, 0]).exp()
        # k^2 trigamma(k) - k, by the zeta function (torch's trigamma has nine digits) until it cancels.
        excess = torch.where(
            shape < 1e4,
            1 + shape.square() * torch.special.zeta(2, shape + 1) - shape,
            1 / 2 + 1 / (6 * shape),
        )
        root, rest = shape.sqrt().to(output), excess.sqrt().to(output)
        return _two_columns((root, -root), (rest, torch.zeros_like(rest)))

    def _cumulants(self, output: Tensor) -> Cumulants:
        # For a large shape k, log y and y are nearly collinear. With x = rate * y, work in the
        # uncorrelated pair (k log x - x, x / sqrt(k)), whose cumulants do not cancel.
        k, rate = output.exp().unbind(-1)

        def entry(m: int, n: int) -> Tensor:
            if n:
                falling = math.prod(range(1 - n, 1 - n - m, -1))
                return math.factorial(n - 1) * falling * k ** (1 - n / 2)
            tail: Tensor = 1 + k**m * torch.special.zeta(m, k + 1) - k / (m - 1)
            sign = -1 if m % 2 else 1
            return sign * math.factorial(m - 1) * tail.where(k < 1e4, 1 / 2 + m / (12 * k))

        cores = [symmetric([entry(order - n, n) for n in range(order + 1)]) for order in (2, 3, 4)]
        basis = _two_columns((1 / k, torch.zeros_like(k)), (k.rsqrt(), k.sqrt() / rate)).vectors
        return Tabulated(
            torch.stack([k.digamma() - output[..., 1], k / rate], -1), basis.movedim(0, -1), cores
        )
