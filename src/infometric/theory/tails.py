"""Bounds on how an estimate can go wrong: by being indefinite, or by being far off."""

import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import norm
from infometric.estimators.hessian import NegativeHessian
from infometric.theory.bound import Bound
from infometric.theory.expansion import Expansion, check_expansion, hessians

Entries = Tensor | Mapping[str, Tensor]


def psd_probability(at: Expansion, *, samples: int = 1, sharp: bool = False) -> Bound:
    """A lower bound on the probability that `NegativeHessian` is positive semidefinite: Theorem 10.

        1 - C |rho|^2 lambda_max(I) / (N lambda_min(F)^2)

    Here ``rho`` holds the spectral radius of the Hessian of each of the C natural parameters. The bound
    is 0, and vacuous, if the Fisher ``F`` is singular, as it is with more parameters than outputs.

    Args:
        at: The model at one input, from `expand`.
        samples: N, the labels per position.
        sharp: Use the better of two numerators that are never larger: ``|rho|^2 tr I``, and the total
            variance of the estimate's entries.
    """
    check_expansion(at, samples)
    radii, spectrum = _radii(at), torch.linalg.eigvalsh(at.fisher())
    if spectrum[0] <= len(spectrum) * torch.finfo(spectrum.dtype).eps * spectrum[-1]:
        return Bound(
            0.0, True, "The Fisher is singular, so the smallest noise can make the estimate indefinite."
        )
    if sharp:
        risk = min(
            radii.square().sum() * at.cumulants.marginals()[0].sum(), at.variance(NegativeHessian()).sum()
        )
    else:
        risk = len(radii) * radii.square().sum() * torch.linalg.eigvalsh(at.cumulants.tensor(2)).max()
    threshold = float(risk / spectrum[0] ** 2)
    if threshold >= samples:
        return Bound(0.0, True, f"It takes more than {threshold:,.4g} samples to say anything.")
    return Bound(1 - threshold / samples)


def eigenvalue_floor(at: Expansion, labels: Tensor, *, sharp: bool = False) -> Bound:
    """``lambda_min(NegativeHessian) >= -sum_a rho_a |mean residual_a|`` on some labels: Theorem 11.

    Args:
        at: The model at one input, from `expand`.
        labels: Such as those of ``at.draw(samples)``.
        sharp: Add the Fisher's smallest eigenvalue, which the theorem drops.
    """
    check_expansion(at)
    floor = -_radii(at) @ at.residuals(labels).mean(0).flatten().abs()
    if sharp:
        floor += torch.linalg.eigvalsh(at.fisher())[0].clamp_min(0)
    return Bound(float(floor), actual=float(torch.linalg.eigvalsh(at.estimate(labels, alpha=0))[0]))


def confidence_radius(variance: Entries, *, confidence: float = 0.95, fisher: Entries | None = None) -> Bound:
    """The Frobenius distance from the truth that an estimate stays within: Lemma 12.

        radius = sqrt(sum(variance) / (1 - confidence))

    Args:
        variance: Of each entry of the estimate, from `variance`.
        confidence: The least probability of staying within it.
        fisher: The matrix or diagonal that is estimated. Given it, a radius beyond its norm is vacuous.

    Example:
        >>> import torch, infometric as im
        >>> im.bounds.confidence_radius(torch.tensor([0.5, 0.5]), confidence=0.75).value
        2.0
    """
    radius = math.sqrt(_mean_square(variance, confidence))
    if fisher is not None and radius > (size := norm(_flat(fisher))):
        return Bound(radius, True, f"It exceeds the Fisher's own norm, {size:.4g}: zero would do as well.")
    return Bound(radius, vacuous=radius == math.inf)


def samples_needed(variance: Entries, radius: float, *, confidence: float = 0.95) -> int:
    """The fewest samples for which `confidence_radius` is at most ``radius``.

    Args:
        variance: Of each entry of an estimate from one sample, for fixed inputs.
        radius: The Frobenius distance to stay within.
        confidence: The least probability of doing so.
    """
    if not isinstance(radius, Real) or not float(radius) > 0:
        raise ArgumentError(f"radius must be a positive number, not {radius!r}.")
    needed = _mean_square(variance, confidence) / radius / radius
    if not math.isfinite(needed):
        raise ArgumentError(
            f"No number of samples brings this variance within {radius:g}.\nAllow a larger radius."
        )
    return max(1, math.ceil(needed * (1 - 1e-12)))


def _radii(at: Expansion) -> Tensor:
    spectra: Tensor = torch.linalg.eigvalsh(hessians(at))
    return spectra.abs().amax(-1)


def _mean_square(variance: Entries, confidence: float) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise ArgumentError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")
    if not ((entries := _flat(variance)) >= 0).all():
        raise ArgumentError(
            "A variance is negative or NaN.\nGive the result of im.variance, not im.covariance."
        )
    return float(entries.sum()) / (1 - confidence)


def _flat(entries: Entries) -> Tensor:
    parts = entries.values() if isinstance(entries, Mapping) else [entries]
    try:
        return torch.cat([torch.as_tensor(part, dtype=torch.float64).reshape(-1) for part in parts])
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"This {type(entries).__name__} holds no entries to read.\nGive a tensor, or one for each "
            "parameter; for a Metric, pass info.diagonal() or info.to_dense()."
        ) from error
