"""A distribution's outcomes: which they are, if few, and whether their range moves with the output."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from infometric.core.errors import ModelError
from infometric.core.numerics import to_float64
from infometric.geometry.families.distributions.recipes import Recipe

_NUDGE = 1e-3


def support_of(distribution: td.Distribution) -> Any:
    """Its constraint on outcomes; all real numbers if it declares none."""
    with suppress(NotImplementedError):
        if (support := distribution.support) is not None and not constraints.is_dependent(support):
            return support
    return constraints.real


def finite_support(distribution: td.Distribution, limit: int) -> Tensor | None:
    """All outcomes ``(count, *event)``, if there are at most ``limit``."""
    if isinstance(distribution, td.MixtureSameFamily):
        return finite_support(distribution.component_distribution, limit)
    if isinstance(distribution, td.Independent):
        each = finite_support(distribution.base_dist, limit)
        copies = distribution.event_shape[: distribution.reinterpreted_batch_ndims].numel()
        if each is None or len(each) ** copies > limit:
            return None
        picks = torch.cartesian_prod(*[torch.arange(len(each), device=each.device)] * copies)
        return each[picks].reshape(-1, *distribution.event_shape)
    with suppress(NotImplementedError):  # as for binomials with different numbers of trials
        outcomes: Tensor = distribution.enumerate_support(expand=False)
        return outcomes.reshape(-1, *distribution.event_shape) if len(outcomes) <= limit else None
    return None


def require_fixed_support(recipe: Recipe, live: Tensor, rows: Tensor) -> None:
    """Refuse a distribution whose ends move when its live numbers do."""
    rows = to_float64(rows)
    shares = torch.arange(2, len(live) + 2, device="cpu").sqrt() * live  # unlike, so that no two cancel
    nudged = rows + _NUDGE * shares.to(rows) * (1 + rows.nan_to_num(0, 0, 0).abs())
    ends = zip(*(_ends(recipe.build(point), rows) for point in (rows, nudged)), strict=True)
    if not all(torch.isclose(before, after, 1e-12, 1e-12, equal_nan=True).all() for before, after in ends):
        raise ModelError(
            f"The support of this {recipe.kind.__name__} moves with the model's output, so it has no Fisher "
            "information.\nKeep its bounds constant, with .detach() if need be, or choose a distribution "
            "whose support is fixed."
        )


def _ends(distribution: td.Distribution, like: Tensor) -> list[Tensor]:
    if isinstance(distribution, td.MixtureSameFamily):
        components, axis = distribution.component_distribution, len(distribution.batch_shape)
        shape = components.batch_shape + components.event_shape
        return [own for end in _ends(components, like) for own in end.expand(shape).unbind(axis)]
    if isinstance(distribution, td.Independent):
        return _ends(distribution.base_dist, like)
    if not isinstance(distribution, td.TransformedDistribution) or _declares_support(distribution):
        return _bounds(support_of(distribution), like)
    base = distribution.base_dist
    ends = _ends(base, like)
    if isinstance(base, td.Uniform):  # which people keep a rounding error away from 0 and 1
        ends = [end.round(decimals=5) for end in ends]
    shape = base.batch_shape + base.event_shape
    for transform in _flattened(distribution.transforms):
        ends, shape = _through(transform, ends, shape), transform.forward_shape(shape)
    return ends


def _declares_support(distribution: td.Distribution) -> bool:
    """Torch's own for a transformed distribution is only the last transform's codomain."""
    own: object = type(distribution).support
    return own is not td.TransformedDistribution.support


def _flattened(transforms: list[td.Transform]) -> list[td.Transform]:
    nested = (_flattened(t.parts) if isinstance(t, td.ComposeTransform) else [t] for t in transforms)
    return [transform for some in nested for transform in some]


def _through(transform: td.Transform, ends: list[Tensor], shape: torch.Size) -> list[Tensor]:
    if isinstance(transform, td.IndependentTransform):
        return _through(transform.base_transform, ends, shape)
    if isinstance(transform.inv, td.SigmoidTransform):  # torch's clamps, and so would end short of infinity
        return [end.logit() for end in ends]
    if isinstance(transform, td.StickBreakingTransform | td.CorrCholeskyTransform):
        return _bounds(transform.codomain, ends[0])
    return [transform(end.expand(shape)) for end in ends]


def _bounds(support: Any, like: Tensor) -> list[Tensor]:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    # A simplex or a cone of matrices has no bounds to read, but ends somewhere. So does a lattice's step.
    lower, upper = (-torch.inf, torch.inf) if support is constraints.real else (0, 1)
    if hasattr(support, "lower_bound") != hasattr(support, "upper_bound") and not support.is_discrete:
        lower, upper = -torch.inf, torch.inf
    found = getattr(support, "lower_bound", lower), getattr(support, "upper_bound", upper)
    return [torch.as_tensor(bound, dtype=like.dtype, device=like.device) for bound in found]
