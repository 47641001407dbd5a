"""The energetic information of the built-in exponential families, in closed form.

Each class gives it as a *factor*: vectors, the *columns*, whose outer products sum to the matrix. `Geometry`
documents the methods. ``y`` and ``y'`` are two independent outcomes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.geometry.energetic.base import EnergeticGeometry
from infometric.geometry.energetic.distances import Distance, Ordinal
from infometric.geometry.energetic.joint import JointGaussian, JointGaussianFactor
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.continuous import Gaussian, constant_std, mean_and_std
from infometric.geometry.families.discrete import two_class_logits
from infometric.geometry.families.exponential import ExponentialFamily


class CategoricalEnergetic(EnergeticGeometry):
    """The categorical family, for which each `Distance` has its own factor."""

    def rank(self, event: torch.Size) -> int:
        return self.distance.rank(event[0])

    def factor(self, output: Tensor) -> Factor:
        return self.distance.factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.distance.divergence(before, after)


class BernoulliEnergetic(EnergeticGeometry):
    """The Bernoulli family, as a categorical one with the logits ``(0, output)``."""

    def factor(self, output: Tensor) -> Factor:
        (column,) = self._class_distance.factor(two_class_logits(output)).columns(1)
        return ExplicitFactor(column[None, :, 1])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._class_distance.divergence(two_class_logits(before), two_class_logits(after))

    @property
    def _class_distance(self) -> Distance:
        return Ordinal() if self.distance.is_numeric else self.distance


class PoissonEnergetic(EnergeticGeometry):
    """The Poisson family under ``|y - y'|``.

    With ``F_k`` the distribution function and ``p_k`` the probability of the count k, the information with
    respect to the log rate is

        E = 2 sum_k (d F_k / d log rate)^2 = 2 rate^2 sum_k p_k^2 = 2 rate^2 exp(-2 rate) I_0(2 rate),

    where ``I_0`` is the modified Bessel function.
    """

    def factor(self, output: Tensor) -> Factor:
        rate = to_float64(output).exp()
        column = rate * (2 * torch.special.i0e(2 * rate)).sqrt()
        return ExplicitFactor(column.to(output)[None])


@dataclass(frozen=True, repr=False)
class GaussianEnergetic(EnergeticGeometry):
    """Any of the Gaussian families under ``|y - y'|``.

    With respect to ``(mean, std)``, the information is ``diag(1, 1/2) / (std sqrt(pi))``, and the Fisher is
    ``diag(1, 2) / std^2``. So rescaling the Fisher's two columns gives a factor, in any parameterisation.
    """

    family: ExponentialFamily

    def factor(self, output: Tensor) -> Factor:
        if isinstance(self.family, Gaussian):
            root = (constant_std(self.family) * math.sqrt(math.pi)) ** -0.5
            return ExplicitFactor(torch.full_like(output, root)[None])

        _, std = self._mean_and_std(output)
        scale = (std[:, None] / math.sqrt(math.pi)).sqrt().to(output)
        columns = list(self.family.factor(output).columns(self.rank(output.shape[1:])))
        if len(columns) == 2:  # the std is predicted, and not taken from the batch
            columns[1] = columns[1] / 2
        return ExplicitFactor(scale * torch.stack(columns))

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """``2 E|x - y| - E|x - x'| - E|y - y'|``, for ``x`` from ``before`` and ``y`` from ``after``."""
        mean_before, std_before = self._mean_and_std(before)
        mean_after, std_after = self._mean_and_std(after)

        # x - y is normal, so E|x - y| is the mean of a folded normal.
        shift = mean_after - mean_before
        width = math.sqrt(2) * torch.hypot(std_before, std_after)
        z = shift / width
        mean_distance = shift * z.erf() + width * (-z.square()).exp() / math.sqrt(math.pi)
        return 2 * (mean_distance - (std_before + std_after) / math.sqrt(math.pi))

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        output = to_float64(output)
        if isinstance(self.family, Gaussian):
            return output, torch.full_like(output, constant_std(self.family))
        return mean_and_std(self.family.natural(output))


@dataclass(frozen=True, repr=False)
class JointGaussianEnergetic(EnergeticGeometry):
    """Any of the Gaussian families under ``Euclidean(joint=True)``."""

    family: JointGaussian

    def factor(self, output: Tensor) -> Factor:
        return JointGaussianFactor(self.family.base, output)
