"""How close an estimate stays to the true Fisher, from its variance and Chebyshev's inequality."""

import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import norm
from infometric.theory.bounds.result import Bound

#: A value for each entry of an estimate: one tensor, or a tensor for each parameter.
EntryValues = Tensor | Mapping[str, Tensor]


def confidence_radius(
    variance: EntryValues, *, confidence: float = 0.95, fisher: EntryValues | None = None
) -> Bound:
    """The Frobenius distance from the truth within which an estimate lies, with some confidence.

        radius = sqrt(sum(variance) / (1 - confidence))

    This is Soen and Sun's Lemma 12. It holds for any unbiased estimator, whatever its distribution.

    Args:
        variance: The variance of each entry of the estimate, from `infometric.variance`.
        confidence: The least probability that the estimate lies within the radius.
        fisher: The matrix or diagonal that is estimated. If it is given, a radius beyond its norm is marked
            as vacuous.

    Example:
        >>> import torch, infometric as im
        >>> im.bounds.confidence_radius(torch.tensor([0.5, 0.5]), confidence=0.75).value
        2.0
    """
    radius = math.sqrt(_squared_radius(variance, confidence))
    if fisher is not None:
        fisher_norm = norm(_flatten(fisher))
        if radius > fisher_norm:
            note = f"It exceeds the Fisher's own norm, {fisher_norm:.4g}: zero would do as well."
            return Bound(radius, vacuous=True, note=note)
    return Bound(radius, vacuous=radius == math.inf)


def samples_needed(variance: EntryValues, radius: float, *, confidence: float = 0.95) -> int:
    """The fewest samples for which `confidence_radius` is at most ``radius``.

        samples = ceil(sum(variance) / ((1 - confidence) radius^2))

    Args:
        variance: The variance of each entry of an estimate from one sample, with the inputs held fixed.
        radius: The Frobenius distance from the truth to stay within.
        confidence: The least probability of staying within it.

    Example:
        >>> import torch, infometric as im
        >>> im.bounds.samples_needed(torch.tensor([0.5, 0.5]), radius=0.1, confidence=0.75)
        400
    """
    if not isinstance(radius, Real) or not float(radius) > 0:
        raise ArgumentError(f"radius must be a positive number, not {radius!r}.")
    samples = _squared_radius(variance, confidence) / radius / radius
    if not math.isfinite(samples):
        raise ArgumentError(
            f"No number of samples brings this variance within {radius:g}.\nAllow a larger radius."
        )
    return max(1, math.ceil(samples * (1 - 1e-12)))  # so that rounding does not add one to a whole number


def _squared_radius(variance: EntryValues, confidence: float) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise ArgumentError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")
    variances = _flatten(variance)
    if not (variances >= 0).all():
        raise ArgumentError(
            "A variance is negative or NaN.\nGive the result of im.variance, not im.covariance."
        )
    return float(variances.sum()) / (1 - confidence)


def _flatten(values: EntryValues) -> Tensor:
    """All the values as one vector, in float64 on the CPU."""
    tensors = values.values() if isinstance(values, Mapping) else [values]
    try:
        return torch.cat([_to_cpu_float64(tensor).reshape(-1) for tensor in tensors])
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"This {type(values).__name__} holds no entries to read.\nGive a tensor, or one for each "
            "parameter; for a Metric, pass info.diagonal() or info.to_dense()."
        ) from error


def _to_cpu_float64(values: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        values = values.cpu()  # before the conversion, since not every device has float64
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")
