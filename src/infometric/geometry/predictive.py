"""The distribution of an outcome, if the model's output is itself normally distributed.

It is the family's distribution, averaged over that output. For a normal outcome the average has a closed
form, and for logits an approximate one. For all others it is taken over fixed quasi-random draws.

An output has the shape ``(*batch, *event)``, and its covariance ``(*batch, E, E)``, over the E elements of
``event``. A covariance of None stands for an output that is certain.
"""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.numerics import cast_like, to_float64
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import (
    Gamma,
    Gaussian,
    HeteroscedasticGaussian,
    KnownStdGaussian,
    NaturalGaussian,
    constant_std,
    mean_and_std,
)
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.spec import ConstructorSpec
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.heads import Heads

_DRAWS = 512


def predictive(family: Family, mean: Tensor, covariance: Tensor | None) -> Any:
    """The outcome's ``torch.distributions`` object; for several heads, a dict of them.

    A categorical's covariance may be over only the `leading_classes`. The others keep their probabilities.
    """
    if isinstance(family, Heads):
        return _of_heads(family, mean, covariance)
    if covariance is None:
        return _given(family, mean)
    if isinstance(family, Categorical):
        return _given(family, _mean_log_probs(mean, covariance))
    if isinstance(family, Bernoulli):
        return _given(family, _shrunk(mean, covariance[..., 0, 0]))
    if isinstance(family, Gaussian | KnownStdGaussian):
        noise = _given(family, mean)
        return td.Normal(noise.mean, (noise.variance + covariance[..., 0, 0]).sqrt())

    axis = mean.ndim - family.event_ndim  # that of the draws
    centre = mean.unsqueeze(axis)
    shifts = _normal_draws(covariance).reshape(*mean.shape[:axis], _DRAWS, *mean.shape[axis:])
    log_weights = mean.new_zeros(shifts.shape[: axis + 1])
    if isinstance(family, Distribution):
        spec = family.flat_family(mean.shape[-1:]).spec
        draws = _shift_parameters(spec, centre.expand_as(shifts), shifts)
    else:  # leave out the draws that are no distribution of the family, as a negative variance is none
        assert isinstance(family, ExponentialFamily)
        draws = centre + shifts
        is_valid = family.log_partition(family.natural(to_float64(draws))).isfinite().to(mean.device)
        draws = draws.where(is_valid.view(*log_weights.shape, *[1] * family.event_ndim), centre)
        log_weights.masked_fill_(~is_valid.view(log_weights.shape), -math.inf)
    weights = td.Categorical(logits=log_weights, validate_args=False)
    return td.MixtureSameFamily(weights, _given(family, draws), validate_args=False)


def leading_classes(logits: Tensor, count: int) -> Tensor:
    """The ``count`` likeliest classes, from the likeliest on; or all classes in their order, if no more."""
    if count < logits.shape[-1]:
        return logits.topk(count).indices
    return torch.arange(logits.shape[-1], device=logits.device).expand(logits.shape)


def log_likelihood(distribution: Any, labels: Any, like: Tensor) -> Tensor:
    """The log-probabilities ``(N,)`` of N positions' labels, under the `predictive` of outputs ``like``."""
    if isinstance(distribution, dict):
        heads = [log_likelihood(head, labels[key], like) for key, head in distribution.items()]
        return torch.stack(heads).sum(0)

    labels = cast_like(labels, like)
    shape = distribution.batch_shape + distribution.event_shape
    if isinstance(distribution, td.Categorical) and labels.numel() > shape.numel():  # probabilities
        probs = labels.reshape(distribution.logits.shape)
        log_probs = (probs * distribution.logits).where(probs > 0, 0)
    else:
        log_probs = distribution.log_prob(labels.reshape(shape))
    return log_probs.reshape(shape[0], -1).sum(1)  # type: ignore[no-any-return]


def _given(family: Family, output: Tensor) -> Any:
    """The family's distribution at an output that is certain."""
    if isinstance(family, Categorical):
        return td.Categorical(logits=output, validate_args=False)
    if isinstance(family, Bernoulli):
        return td.Bernoulli(logits=output.clamp_min(torch.finfo(output.dtype).min), validate_args=False)
    if isinstance(family, Poisson):
        return td.Poisson(output.exp(), validate_args=False)
    if isinstance(family, Gaussian):
        return td.Normal(output, constant_std(family), validate_args=False)
    if isinstance(family, HeteroscedasticGaussian):
        return td.Normal(output[..., 0], output[..., 1].exp(), validate_args=False)
    if isinstance(family, NaturalGaussian):
        return td.Normal(*mean_and_std(output), validate_args=False)
    if isinstance(family, Gamma):
        return td.Gamma(output[..., 0].exp(), output[..., 1].exp(), validate_args=False)
    if isinstance(family, Distribution):
        return family.flat_family(output.shape[-1:]).spec.build(output)
    assert isinstance(family, ExponentialFamily)
    return _ExponentialDistribution(family, output)


class _ExponentialDistribution(td.Distribution):
    """A user's exponential family at some outputs. Its density is relative to the family's base measure."""

    def __init__(self, family: ExponentialFamily, output: Tensor) -> None:
        self._family = family
        self._natural = family.natural(output)
        batch_shape = output.shape[: output.ndim - family.event_ndim]
        with torch.random.fork_rng([output.device] if output.is_cuda else []):
            outcome = family.sample(self._natural.flatten(0, len(batch_shape) - 1)[:1])
        super().__init__(batch_shape, outcome.shape[1:], validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._family.sample(self._natural.expand(*sample_shape, *self._natural.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        products = self._family.statistic(value.to(self._natural.dtype)) * self._natural
        if event_ndim := self._natural.ndim - len(self.batch_shape):
            products = products.flatten(-event_ndim).sum(-1)
        return products - self._family.log_partition(self._natural)


def _of_heads(family: Heads, mean: Tensor, covariance: Tensor | None) -> dict[Any, Any]:
    """Each head's distribution, from its stretch of the rows and its squares on the covariance's diagonal."""
    heads = {}
    start = 0
    for key, marginal in zip(family.families, family.product(mean.shape[-1:]).marginals, strict=True):
        span = slice(start, start + marginal.width)
        start = span.stop
        batch_shape = (*mean.shape[:-1], *marginal.shape)
        size = marginal.event.numel()
        squares = None
        if covariance is not None:
            by_copy = covariance[..., span, span].reshape(-1, marginal.copies, size, marginal.copies, size)
            squares = by_copy.diagonal(dim1=1, dim2=3).movedim(3, 1).reshape(*batch_shape, size, size)
        heads[key] = predictive(
            marginal.geometry, mean[..., span].reshape(*batch_shape, *marginal.event), squares
        )
    return heads


def _mean_log_probs(logits: Tensor, covariance: Tensor) -> Tensor:
    """The logarithm of the mean softmax, for a covariance over the leading classes.

    A softmax is ``1 / sum_j exp(logit_j - logit_k)``, and each difference is shrunk by its own variance (Lu,
    Ie and Sha, 2020). Unlike the usual probit rule, that ignores the variance that all the logits share.
    """
    classes = leading_classes(logits, covariance.shape[-1])
    log_probs = logits.log_softmax(-1)
    leading = log_probs.gather(-1, classes).clamp_min(torch.finfo(logits.dtype).min / 2)  # a masked class

    variances = covariance.diagonal(dim1=-2, dim2=-1)
    of_differences = variances[..., None] + variances[..., None, :] - 2 * covariance
    differences = _shrunk(leading[..., None, :] - leading[..., None], of_differences.clamp_min(0))
    shares = (-differences.logsumexp(-1)).log_softmax(-1)
    return log_probs.scatter(-1, classes, shares + leading.logsumexp(-1, keepdim=True))


def _shrunk(logit: Tensor, variance: Tensor) -> Tensor:
    """The logit of the mean sigmoid of a normal variable, in the probit approximation (MacKay, 1992)."""
    return logit / (1 + math.pi / 8 * variance).sqrt()


def _normal_draws(covariance: Tensor) -> Tensor:
    """Draws ``(*batch, draws, E)`` with mean zero. An element without variance is exactly zero."""
    eigenvalues, eigenvectors = torch.linalg.eigh(to_float64(covariance))
    # The symmetric root does not depend on the eigenvectors' signs, so it is continuous in the covariance.
    root = (eigenvectors * eigenvalues.clamp_min(0).sqrt().unsqueeze(-2)) @ eigenvectors.mT
    varies = covariance.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) > 0
    return cast_like(_standard_draws(covariance.shape[-1]), covariance) @ (
        cast_like(root, covariance) * varies
    )


@cache
@torch.inference_mode(False)
def _standard_draws(size: int) -> Tensor:
    """Evenly spread standard normal draws ``(draws, size)``, in pairs of opposite sign."""
    with torch.device("cpu"):
        sobol = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
        draws: Tensor = torch.special.ndtri(
            sobol.draw(_DRAWS // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
        )
    draws /= draws.square().mean(0).sqrt()
    return torch.cat([draws, -draws])


def _shift_parameters(spec: ConstructorSpec, rows: Tensor, shifts: Tensor, constraint: Any = None) -> Tensor:
    """``rows + shifts`` to first order, but within each constraint: a scale moves on a log scale."""
    if spec.cls is Tensor:
        shape = (*rows.shape[:-1], *spec.inner_shape)
        with suppress(NotImplementedError):  # no constraint, or that of a constant
            transform = td.transform_to(constraint)
            free, free_shifts = torch.autograd.functional.jvp(
                transform.inv, rows.reshape(shape), shifts.reshape(shape)
            )
            moved: Tensor = transform(free + free_shifts).reshape(rows.shape)
            return moved.where(shifts != 0, rows)
        return rows + shifts

    constraints = getattr(spec.cls, "arg_constraints", None)
    constraints = constraints if isinstance(constraints, dict) else {}
    widths = [child.width for child in spec.children.values()]
    by_copy = (tensor.unflatten(-1, (-1, spec.copy_width)).split(widths, -1) for tensor in (rows, shifts))
    children = [
        _shift_parameters(child, child_rows, child_shifts, constraints.get(name))
        for (name, child), child_rows, child_shifts in zip(spec.children.items(), *by_copy, strict=True)
        if child.width
    ]
    return torch.cat(children, -1).flatten(-2)
