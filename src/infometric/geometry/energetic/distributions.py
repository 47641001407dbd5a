"""The energetic information of any ``torch.distributions`` object, under the Euclidean distance.

A few distributions have closed forms. The others are summed over their outcomes, or estimated from samples.

The information ``E`` is defined in `infometric.geometry.energetic`, and the methods in `Geometry`. A *row*
holds one distribution's parameters (see `FlatFamily`), and the *free* ones depend on the model. An outcome's
*score* is the gradient of its log-probability with respect to those.

Shapes here: ``n`` rows, ``S`` outcomes for each, ``k`` coordinates of an outcome, and ``r`` free parameters.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import ShapeError
from infometric.core.memory import tile_size
from infometric.core.numerics import to_float64
from infometric.geometry.energetic.base import EnergeticGeometry
from infometric.geometry.energetic.distances import Ordinal, pairwise_distances
from infometric.geometry.energetic.joint import JointGaussianFactor, principal_axis_integrals
from infometric.geometry.factors import Factor, TransformedFactor
from infometric.geometry.families.continuous import HeteroscedasticGaussian
from infometric.geometry.families.distributions.closed_forms import Formula
from infometric.geometry.families.distributions.factor_builder import FactorBuilder, MonteCarloTerms
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.flat_families import CATEGORICAL_CLASSES, FlatFamily
from infometric.geometry.families.distributions.multivariate_normal import (
    MultivariateNormalFactor,
    WhitenedForm,
    scale_tril_of,
)
from infometric.geometry.families.distributions.outcomes import weighted_outcomes

# Samples are paired only within groups of this size. All pairs would cost far more, for little less noise.
_GROUP_SIZE = 64

#: For scalar outcomes with the distribution function ``F``, ``E = 2 * integral of grad F(y) grad F(y)^T dy``.
_ENERGETIC_FORMULAS: dict[type, Formula] = {
    td.Cauchy: lambda d: dict.fromkeys(("loc", "scale"), 1 / (math.pi * d.scale)),
    td.Exponential: lambda d: {"rate": 0.5 / d.rate**3},
    td.Laplace: lambda d: {"loc": 0.5 / d.scale, "scale": 0.25 / d.scale},
    td.Normal: lambda d: {"loc": math.pi**-0.5 / d.scale, "scale": math.pi**-0.5 / (2 * d.scale)},
    td.Poisson: lambda d: {"rate": 2 * torch.special.i0e(2 * d.rate)},
}


class JointDistribution(Distribution):
    """A `Distribution` for ``joint=True``: scalar outcomes along the last batch axis form one vector."""

    def distribution_of(self, result: Any) -> td.Distribution:
        distribution = super().distribution_of(result)
        if distribution.event_shape:
            return distribution
        if len(distribution.batch_shape) < 2:
            raise ShapeError(
                f"The batch_shape is {tuple(distribution.batch_shape)}, so each example has one outcome, and "
                "no vector.\nLeave out joint=True, or add an axis of coordinates."
            )
        return td.Independent(distribution, 1)


@dataclass(frozen=True, repr=False)
class DistributionEnergetic(EnergeticGeometry):
    """The energetic information of a `Distribution`, under the distance ``|y - y'|`` between outcomes."""

    family: Distribution

    def rank(self, event: torch.Size) -> int:
        family = self.family.flat_family(event)
        if _is_independent_normal(family):
            return event[0]
        if _is_multivariate_normal(family) or self._has_ordered_classes(family):
            return family.rank(event)
        return int(family.free.sum())

    def is_sampled(self, event: torch.Size) -> bool:
        family = self.family.flat_family(event)
        has_closed_form = (
            family.has_formula(_ENERGETIC_FORMULAS)
            or self._has_ordered_classes(family)
            or _is_independent_normal(family)
            or _is_multivariate_normal(family)
        )
        return not has_closed_form

    def factor(self, output: Tensor) -> Factor:
        family = self.family.flat_family(output.shape[1:])
        if family.has_formula(_ENERGETIC_FORMULAS):
            return family.factor_by_formula(_ENERGETIC_FORMULAS, output)
        if self._has_ordered_classes(family):
            return Ordinal().factor(output)
        if _is_independent_normal(family):
            return _independent_normal_factor(output)
        if _is_multivariate_normal(family):
            return MultivariateNormalFactor(output, family.free, _energetic_form(scale_tril_of(output)))
        return _factor_from_outcomes(family, output)

    def _has_ordered_classes(self, family: FlatFamily) -> bool:
        """Whether the outcomes count as class indices. Under `Ordinal`, one-hot vectors do too."""
        if isinstance(self.distance, Ordinal):
            return family.spec.cls in CATEGORICAL_CLASSES
        return family.spec.cls is td.Categorical


def _nested_classes(family: FlatFamily) -> list[type]:
    """The classes in a family's spec, from the outermost inwards and without its tensors."""
    return [spec.cls for spec in family.spec.walk() if spec.cls is not Tensor]


def _is_independent_normal(family: FlatFamily) -> bool:
    return _nested_classes(family) == [td.Independent, td.Normal]


def _is_multivariate_normal(family: FlatFamily) -> bool:
    return _nested_classes(family) == [td.MultivariateNormal]


def _independent_normal_factor(output: Tensor) -> Factor:
    """The factor for ``Independent(Normal)``, whose rows are pairs ``(mean, std)``."""
    mean, std = output.unflatten(1, (-1, 2)).unbind(-1)
    factor = JointGaussianFactor(HeteroscedasticGaussian(), torch.stack([mean, std.log()], -1))
    # That factor is with respect to (mean, log std), and d log(std) = d std / std.
    divisors = torch.stack([torch.ones_like(std), std], -1)
    return TransformedFactor(factor, lambda column: (column / divisors).flatten(1))


def _energetic_form(scale_tril: Tensor) -> WhitenedForm:
    """The quadratic form of the module `joint`, for the covariances' Cholesky factors ``(N, k, k)``."""
    principal_axes, stds, _ = torch.linalg.svd(scale_tril)
    a, b = principal_axis_integrals(2 * stds.log())
    tripled_diagonal = b + 2 * b.diagonal(dim1=1, dim2=2).diag_embed()
    return WhitenedForm(
        whitening=principal_axes / stds[:, None],
        mean_weights=a.sqrt(),
        diagonal_root=torch.linalg.cholesky(tripled_diagonal / 8),
        off_diagonal_weights=(b / 2).sqrt(),
    )


def _factor_from_outcomes(family: FlatFamily, output: Tensor) -> Factor:
    """The factor from the definition of ``E``, by a sum over the outcomes or from samples of them."""
    # Under constant transforms, the scores are those of the base distribution, whose outcomes have not been
    # rounded to the edge of their range. Only the distances need the transformed outcomes.
    base = family.base if family.spec.cls is td.TransformedDistribution else None
    spec = base or family.spec

    builder = FactorBuilder(output, family.free)
    for outcomes in weighted_outcomes(spec, output[:, : spec.width], family.draws):
        values = outcomes.values
        if base is not None:
            transforms = family.spec.build(to_float64(output)[outcomes.index]).transforms
            values = td.ComposeTransform(transforms)(values)
        points = values.reshape(*values.shape[:2], -1).transpose(0, 1).to(outcomes.rows)
        scores = outcomes.scores(family.free[: spec.width])
        weights = outcomes.weights.T[..., None]

        rows_per_tile = max(1, tile_size(points.device) // _distances_per_row(points, outcomes.sampled))
        for start in range(0, len(points), rows_per_tile):
            tile = slice(start, start + rows_per_tile)
            index = outcomes.index[tile]
            if outcomes.sampled:
                builder.add_estimate(_u_statistic(points[tile], scores[tile], weights[tile]), index)
            else:
                builder.add_exact(_exact_sum(points[tile], scores[tile], weights[tile]), index)
    return builder.factor()


def _distances_per_row(points: Tensor, sampled: bool) -> int:
    """How many distances `_u_statistic` or `_exact_sum` computes for one row of ``(n, S, k)``."""
    _, outcome_count, dimension = points.shape
    if sampled:
        return outcome_count * _GROUP_SIZE
    return outcome_count * outcome_count if dimension > 1 else outcome_count


def _exact_sum(points: Tensor, scores: Tensor, probs: Tensor) -> Tensor:
    """``E = -M^T D M`` as ``(n, r, r)``, with ``M`` the Jacobian of the probabilities (Thomas et al., 2016).

    Args:
        points: All the outcomes, ``(n, S, k)``.
        scores: Their scores, ``(n, S, r)``.
        probs: Their probabilities, ``(n, S, 1)``.
    """
    jacobian = probs * (scores - (probs * scores).sum(1, keepdim=True))
    if points.shape[2] > 1:
        return -jacobian.mT @ pairwise_distances(points) @ jacobian

    # On a line, E = 2 sum_j (y_{j+1} - y_j) grad F(y_j) grad F(y_j)^T for the distribution function F.
    points, order = points.sort(1)
    cdf_gradients = jacobian.take_along_dim(order, 1).cumsum(1)[:, :-1]
    return 2 * cdf_gradients.mT @ (points.diff(dim=1) * cdf_gradients)


def _u_statistic(points: Tensor, scores: Tensor, weights: Tensor) -> MonteCarloTerms:
    """An unbiased estimate of ``E`` from samples, by U-centred distances (Szekely and Rizzo, 2014).

    A group of m samples with the scores ``s`` gives ``-s^T U s / (m (m - 3))``. ``U`` has a zero diagonal,
    and with ``t`` the row sums of the distances ``D``, its other entries are

        U_ij = D_ij - (t_i + t_j) / (m - 2) + sum(t) / ((m - 1) (m - 2)).

    Args:
        points: The samples, ``(n, S, k)``.
        scores: Their scores, ``(n, S, r)``.
        weights: Their Monte Carlo weights, ``(n, S, 1)``, which are ``1 / S`` without importance sampling.
    """
    sample_count = points.shape[1]
    used = sample_count // _GROUP_SIZE * _GROUP_SIZE
    points = points[:, :used].unflatten(1, (-1, _GROUP_SIZE))
    scores = (scores * weights * sample_count)[:, :used].unflatten(1, (-1, _GROUP_SIZE))
    scores = scores - scores.mean(2, keepdim=True)

    distances = pairwise_distances(points)
    row_sums = distances.sum(-1, keepdim=True)
    total = row_sums.sum(-2, keepdim=True)
    distances += (total / (_GROUP_SIZE - 1) - row_sums - row_sums.mT) / (_GROUP_SIZE - 2)
    distances.diagonal(dim1=-2, dim2=-1).zero_()

    partner_means = (distances @ scores).flatten(1, 2) / (3 - _GROUP_SIZE)
    return MonteCarloTerms(scores.flatten(1, 2), partner_means, degree=2)
