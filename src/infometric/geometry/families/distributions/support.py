"""The support of a distribution: list it if it is small, and check that it does not depend on the model.

The Fisher information is defined only for a support that stays fixed as the parameters change.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from infometric.core.errors import ModelError
from infometric.core.numerics import to_float64
from infometric.geometry.families.distributions.spec import ConstructorSpec

_PERTURBATION = 1e-3  # the relative size of the change by which a moving support is detected


def support_of(distribution: td.Distribution) -> Any:
    """A distribution's constraint on its outcomes, or all real numbers if it declares none."""
    with suppress(NotImplementedError):
        support = distribution.support
        if support is not None and not constraints.is_dependent(support):
            return support
    return constraints.real


def finite_support(distribution: td.Distribution, limit: int) -> Tensor | None:
    """All outcomes as ``(count, *event)``, or None if they cannot be listed or are more than ``limit``."""
    if isinstance(distribution, td.MixtureSameFamily):
        return finite_support(distribution.component_distribution, limit)

    if isinstance(distribution, td.Independent):
        base_outcomes = finite_support(distribution.base_dist, limit)
        copies = distribution.event_shape[: distribution.reinterpreted_batch_ndims].numel()
        if base_outcomes is None or len(base_outcomes) ** copies > limit:
            return None
        indices = torch.arange(len(base_outcomes), device=base_outcomes.device)
        combinations = torch.cartesian_prod(*[indices] * copies)
        return base_outcomes[combinations].reshape(-1, *distribution.event_shape)

    try:
        outcomes: Tensor = distribution.enumerate_support(expand=False)
    except NotImplementedError:  # also raised for binomials with different numbers of trials
        return None
    if len(outcomes) > limit:
        return None
    return outcomes.reshape(-1, *distribution.event_shape)


def require_fixed_support(spec: ConstructorSpec, free: Tensor, rows: Tensor) -> None:
    """Raise `ModelError` if perturbing the free parameters moves an end of the support.

    Args:
        spec: Builds the distributions from ``rows``.
        free: ``(width,)``, True for each parameter that depends on the model.
        rows: The parameters of N distributions, ``(N, width)``.
    """
    rows = to_float64(rows)
    # Each parameter moves by a different amount, so that the effects of two cannot cancel.
    steps = torch.arange(2, len(free) + 2, device="cpu").sqrt() * free
    magnitudes = 1 + rows.nan_to_num(nan=0, posinf=0, neginf=0).abs()
    perturbed = rows + _PERTURBATION * steps.to(rows) * magnitudes

    endpoints_before = _endpoints(spec.build(rows), rows)
    endpoints_after = _endpoints(spec.build(perturbed), rows)
    for before, after in zip(endpoints_before, endpoints_after, strict=True):
        if not torch.isclose(before, after, rtol=1e-12, atol=1e-12, equal_nan=True).all():
            raise ModelError(
                f"The support of this {spec.cls.__name__} moves with the model's output, so it has no Fisher "
                "information.\nKeep its bounds constant, with .detach() if need be, or choose a distribution "
                "whose support is fixed."
            )


def _endpoints(distribution: td.Distribution, like: Tensor) -> list[Tensor]:
    """The ends of a distribution's support; for a mixture, those of every component."""
    if isinstance(distribution, td.MixtureSameFamily):
        components = distribution.component_distribution
        component_axis = len(distribution.batch_shape)
        shape = components.batch_shape + components.event_shape
        endpoints: list[Tensor] = []
        for endpoint in _endpoints(components, like):
            endpoints.extend(endpoint.expand(shape).unbind(component_axis))
        return endpoints
    if isinstance(distribution, td.Independent):
        return _endpoints(distribution.base_dist, like)
    if isinstance(distribution, td.TransformedDistribution) and not _overrides_support(distribution):
        return _transformed_endpoints(distribution, like)
    return _constraint_bounds(support_of(distribution), like)


def _overrides_support(distribution: td.TransformedDistribution) -> bool:
    """Whether a subclass declares its support. The inherited one is only the last transform's codomain."""
    support_property: object = type(distribution).support
    return support_property is not td.TransformedDistribution.support


def _transformed_endpoints(distribution: td.TransformedDistribution, like: Tensor) -> list[Tensor]:
    """The ends of the base distribution's support, mapped through all the transforms."""
    base = distribution.base_dist
    endpoints = _endpoints(base, like)
    if isinstance(base, td.Uniform):  # its bounds are often a rounding error away from 0 and 1, on purpose
        endpoints = [endpoint.round(decimals=5) for endpoint in endpoints]

    shape = base.batch_shape + base.event_shape
    for transform in _expand_compositions(distribution.transforms):
        endpoints = _apply_transform(transform, endpoints, shape)
        shape = transform.forward_shape(shape)
    return endpoints


def _expand_compositions(transforms: list[td.Transform]) -> list[td.Transform]:
    """The transforms in order, with each ``ComposeTransform`` replaced by its parts."""
    expanded = []
    for transform in transforms:
        if isinstance(transform, td.ComposeTransform):
            expanded.extend(_expand_compositions(transform.parts))
        else:
            expanded.append(transform)
    return expanded


def _apply_transform(transform: td.Transform, endpoints: list[Tensor], shape: torch.Size) -> list[Tensor]:
    """Map the ends of a support through a transform whose input has the given shape."""
    if isinstance(transform, td.IndependentTransform):
        return _apply_transform(transform.base_transform, endpoints, shape)
    if isinstance(transform.inv, td.SigmoidTransform):
        # Torch's inverse sigmoid clamps its input, and so would stop short of infinity.
        return [endpoint.logit() for endpoint in endpoints]
    if isinstance(transform, td.StickBreakingTransform | td.CorrCholeskyTransform):
        return _constraint_bounds(transform.codomain, endpoints[0])
    return [transform(endpoint.expand(shape)) for endpoint in endpoints]


def _constraint_bounds(constraint: Any, like: Tensor) -> list[Tensor]:
    """The lower and upper bound of a constraint, in the dtype and on the device of ``like``."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint

    # A missing bound is infinite for the real line and for a half-line. A simplex or a cone of matrices has
    # no bounds to read, but it does have edges, and a lattice has a step. The finite placeholders 0 and 1
    # reveal a transform that moves those.
    one_sided = hasattr(constraint, "lower_bound") != hasattr(constraint, "upper_bound")
    if constraint is constraints.real or (one_sided and not constraint.is_discrete):
        default_lower, default_upper = -torch.inf, torch.inf
    else:
        default_lower, default_upper = 0, 1

    lower = getattr(constraint, "lower_bound", default_lower)
    upper = getattr(constraint, "upper_bound", default_upper)
    return [torch.as_tensor(bound, dtype=like.dtype, device=like.device) for bound in (lower, upper)]
