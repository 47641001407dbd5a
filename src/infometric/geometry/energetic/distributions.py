"""The energetic information of any distribution, under the Euclidean distance between its outcomes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import ShapeError
from infometric.core.memory import tile_size
from infometric.core.numerics import to_float64
from infometric.geometry.energetic.base import Energetic
from infometric.geometry.energetic.distances import Ordinal, between_rows
from infometric.geometry.energetic.joint import JointFactor, integrals
from infometric.geometry.factors import Converted, Factor
from infometric.geometry.families.continuous import HeteroscedasticGaussian
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.formulas import Formula
from infometric.geometry.families.distributions.laws import CLASSES, Law
from infometric.geometry.families.distributions.matrices import Columns, Terms
from infometric.geometry.families.distributions.normal import NormalFactor, Quadratic, lower_of
from infometric.geometry.families.distributions.outcomes import outcomes_of

_GROUP = 64  # draws whose distances are taken; all pairs would cost more than they tell

#: Each is twice the integral of the squared slope of the distribution function.
_FORMULAS: dict[type, Formula] = {
    td.Cauchy: lambda d: dict.fromkeys(("loc", "scale"), 1 / (math.pi * d.scale)),
    td.Exponential: lambda d: {"rate": 0.5 / d.rate**3},
    td.Laplace: lambda d: {"loc": 0.5 / d.scale, "scale": 0.25 / d.scale},
    td.Normal: lambda d: {"loc": math.pi**-0.5 / d.scale, "scale": math.pi**-0.5 / (2 * d.scale)},
    td.Poisson: lambda d: {"rate": 2 * torch.special.i0e(2 * d.rate)},
}


class Vectors(Distribution):
    """A distribution whose last axis of positions is read as the coordinates of one outcome."""

    def _of(self, result: Any) -> td.Distribution:
        distribution = super()._of(result)
        if distribution.event_shape:
            return distribution
        if len(distribution.batch_shape) < 2:
            raise ShapeError(
                f"The batch_shape is {tuple(distribution.batch_shape)}, so each example has one outcome, and "
                "no vector.\nLeave out joint=True, or add an axis of coordinates."
            )
        return td.Independent(distribution, 1)


@dataclass(frozen=True, repr=False)
class OfDistribution(Energetic):
    """The distance is the length of ``y - y'`` over the event's axes."""

    family: Distribution

    def rank(self, event: torch.Size) -> int:
        law = self._law(event)
        if _is_normal_vector(law):
            return event[0] if law.recipe.kind is td.Independent else law.rank(event)
        return law.rank(event) if self._ordered(law) else int(law.live.sum())

    def sampled(self, event: torch.Size) -> bool:
        law = self._law(event)
        return not (law.follows(_FORMULAS) or _is_normal_vector(law) or self._ordered(law))

    def factor(self, output: Tensor) -> Factor:
        law = self._law(output.shape[1:])
        if law.follows(_FORMULAS):
            return law.by_formula(_FORMULAS, output)
        if self._ordered(law):
            return Ordinal().factor(output)
        if not _is_normal_vector(law):
            return _by_outcomes(law, output)
        if law.recipe.kind is td.Independent:
            return _of_independent_normals(output)
        return NormalFactor(output, law.live, _quadratic(lower_of(output)))

    def _law(self, event: torch.Size) -> Law:
        return self.family._laws[event[0]]

    def _ordered(self, law: Law) -> bool:
        """Whether the outcomes are the classes' numbers, which `Ordinal` makes of one-hot vectors too."""
        return law.recipe.kind in (CLASSES if isinstance(self.distance, Ordinal) else (td.Categorical,))


def _is_normal_vector(law: Law) -> bool:
    kinds = [part.kind for part in law.recipe.within() if part.kind is not Tensor]
    return kinds in ([td.MultivariateNormal], [td.Independent, td.Normal])


def _of_independent_normals(output: Tensor) -> Factor:
    mean, std = output.unflatten(1, (-1, 2)).unbind(-1)
    units = torch.stack([torch.ones_like(std), std], -1)  # from log std to std
    factor = JointFactor(HeteroscedasticGaussian(), torch.stack([mean, std.log()], -1))
    return Converted(factor, lambda vectors: (vectors / units).flatten(1))


def _quadratic(lower: Tensor) -> Quadratic:
    """That of `joint.py`, along the principal axes."""
    axes, spreads, _ = torch.linalg.svd(lower)
    first, second = integrals(2 * spreads.log())
    tripled = second + 2 * second.diagonal(dim1=1, dim2=2).diag_embed()
    return Quadratic(
        axes / spreads[:, None], first.sqrt(), torch.linalg.cholesky(tripled / 8), (second / 2).sqrt()
    )


def _by_outcomes(law: Law, output: Tensor) -> Factor:
    """Before a constant bijection, scores are taken where no outcome has rounded to the edge of its range."""
    base = law.base if law.recipe.kind is td.TransformedDistribution else None
    recipe, columns = base or law.recipe, Columns(output, law.live)
    for some in outcomes_of(recipe, output[:, : recipe.width], law.draws):
        values = some.values
        if base:
            rows = to_float64(output)[some.index]
            values = td.ComposeTransform(law.recipe.build(rows).transforms)(values)
        points = values.reshape(*values.shape[:2], -1).transpose(0, 1).to(some.rows)
        scores, weights = some.scores(law.live[: recipe.width]), some.weights.T[..., None]
        partners = _GROUP if some.drawn else len(values) if points.shape[2] > 1 else 1
        size = max(1, tile_size(points.device) // (len(values) * partners))
        for index, *own in zip(*(t.split(size) for t in (some.index, points, scores, weights)), strict=True):
            columns.fill(_estimate(*own) if some.drawn else _sum(*own), index)
    return columns.factor()


def _sum(points: Tensor, scores: Tensor, probs: Tensor) -> Tensor:
    slopes = probs * (scores - (probs * scores).sum(1, keepdim=True))
    if points.shape[2] > 1:
        return -slopes.mT @ between_rows(points) @ slopes
    points, order = points.sort(1)  # on a line, the slopes of the distribution function will do
    below = slopes.take_along_dim(order, 1).cumsum(1)[:, :-1]
    return 2 * below.mT @ (points.diff(dim=1) * below)


def _estimate(points: Tensor, scores: Tensor, weights: Tensor) -> Terms:
    """Unbiased, by U-centred distances within groups of draws (Szekely and Rizzo, 2014)."""
    count = points.shape[1] // _GROUP * _GROUP
    points, left = (
        t[:, :count].unflatten(1, (-1, _GROUP)) for t in (points, scores * weights * weights.shape[1])
    )
    distances, left = between_rows(points), left - left.mean(2, keepdim=True)
    sums = distances.sum(-1, keepdim=True)
    distances += (sums.sum(-2, keepdim=True) / (_GROUP - 1) - sums - sums.mT) / (_GROUP - 2)
    distances.diagonal(dim1=-2, dim2=-1).zero_()
    return Terms(left.flatten(1, 2), (distances @ left).flatten(1, 2) / (3 - _GROUP), degree=2)
