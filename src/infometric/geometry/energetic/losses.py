"""Divergences between distributions, and the losses whose expected Hessian is the energetic information.

``C`` counts classes. A *position* is one forecast: an example, or one of its tokens or other outputs.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError, check_choice
from infometric.core.numerics import cast, float64_device, to_float64, upcast
from infometric.geometry.energetic.distances import DistanceLike, as_distance
from infometric.geometry.energetic.per_example import bind_to_batch
from infometric.geometry.families.discrete import Categorical

Reduction = Literal["mean", "sum", "none"]

# Beyond this many standard deviations the CRPS does not depend on z, whose derivative could overflow.
_MAX_DEVIATIONS = 40


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    """The Kullback-Leibler divergence ``KL(p || q) = sum_c p_c log(p_c / q_c)``.

    If a small step ``v`` in the parameters turns ``p`` into ``q``, this is about ``v^T F v / 2`` for the
    Fisher information ``F`` (Thomas et al., 2016, appendix A). It is computed in float64, so that a small
    divergence keeps its digits.

    Args:
        p: Probabilities ``(..., C)``, not logits.
        q: Probabilities that broadcast against ``p``.

    Returns:
        The divergence at each position, ``(...)``.

    Example:
        >>> kl_divergence(torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5]))
        tensor(0.6931)
    """
    p, q = _as_probabilities(p, q)
    dtype = torch.result_type(p, q)
    device = p.device

    p = to_float64(p)
    q = to_float64(q)
    log_ratios = p.where(p > 0, 1).log() - q.where(p > 0, 1).log()
    # The sum of q - p would be zero but for the probabilities' rounding. Adding it cancels that rounding,
    # which would otherwise swamp a small divergence.
    terms = p * log_ratios + (q - p).detach()
    return cast(terms.sum(-1), device, dtype)


def squared_energy_distance(p: Tensor, q: Tensor, distance: DistanceLike, *, batch: Any = None) -> Tensor:
    """The squared energy distance ``2 p^T D q - p^T D p - q^T D q``, for distances ``D`` between classes.

    If a small step ``v`` in the parameters turns ``p`` into ``q``, this is about ``v^T E v`` for the
    energetic information ``E`` (Thomas et al., 2016, appendix B). Unlike for the KL divergence, there is no
    factor of one half.

    Args:
        p: Probabilities ``(..., C)``, not logits.
        q: Probabilities that broadcast against ``p``.
        distance: The distance between classes. One that depends on the probabilities is evaluated at ``p``,
            and no gradient flows through it.
        batch: The batch, if the distance is a function of it.

    Returns:
        The squared distance at each position, ``(...)``.

    Example:
        >>> import infometric as im
        >>> first, _, third = torch.eye(3)
        >>> squared_energy_distance(first, third, im.distances.Ordinal())
        tensor(4.)
    """
    p, q = _as_probabilities(p, q)
    return _energy(distance, p, q - p, batch)


def energy_score(
    logits: Tensor,
    target: Tensor,
    distance: DistanceLike,
    *,
    reduction: Reduction = "mean",
    batch: Any = None,
) -> Tensor:
    """The energy score of a categorical forecast: a proper loss that knows how far apart the classes are.

    For the distance ``d``, the observed class ``y``, and independent draws ``Y`` and ``Y'`` from the
    forecast, it is

        E d(Y, y) - E d(Y, Y') / 2.

    With `Ordinal` that is the ranked probability score, and with `ZeroOne` half the Brier score. If the
    labels come from the model itself, its expected Hessian is the energetic information, as that of the log
    loss is the Fisher.

    Args:
        logits: ``(examples, *positions, C)``, or log-probabilities.
        target: Class indices ``(examples, *positions)``. Or probabilities in the shape of ``logits``, for
            which the loss is half the squared energy distance.
        distance: The distance between classes.
        reduction: ``"mean"`` sums over positions and averages over examples, which is the scale of every
            metric in this library. ``"sum"`` sums over both, and ``"none"`` keeps each position's loss.
        batch: The batch, if the distance is a function of it.

    Example:
        >>> import infometric as im
        >>> energy_score(torch.zeros(1, 2), torch.tensor([0]), im.distances.Ordinal())
        tensor(0.2500)
    """
    logits, target = _as_tensors(logits, target)
    if logits.ndim == 0 or target.shape not in (logits.shape, logits.shape[:-1]):
        raise ShapeError(
            f"The target has the shape {tuple(target.shape)}, and the logits {tuple(logits.shape)}.\n"
            "Put the classes on the logits' last axis, and give a class or probabilities per position."
        )

    rows = upcast(logits).reshape(-1, logits.shape[-1])
    if target.shape == logits.shape:
        (target,) = _as_probabilities(target)
        target = target.reshape(rows.shape)
    else:
        target = target.flatten()

    probs = rows.softmax(-1).view(logits.shape)
    # This is target - probs, computed so that it stays accurate on a confident model.
    change = Categorical().score(rows, target).view(logits.shape)
    return _reduce(_energy(distance, probs, change, batch) / 2, reduction)


def gaussian_crps(
    mean: Tensor, std: Tensor | float, target: Tensor, *, reduction: Reduction = "mean"
) -> Tensor:
    """The continuous ranked probability score (CRPS) of a normal forecast, in the units of the target.

    It is the energy score ``E |Y - y| - E |Y - Y'| / 2``, for the target ``y`` and independent draws ``Y``
    and ``Y'`` from the forecast. With ``z = (y - mean) / (sqrt(2) std)``, that is

        (y - mean) erf(z) + std (sqrt(2) exp(-z^2) - 1) / sqrt(pi).

    Its matching metric is the energetic information of a Gaussian family under ``Euclidean()``.

    Args:
        mean: ``(examples, *positions)``.
        std: Positive, and broadcastable to ``mean``.
        target: The outcomes, in the shape of ``mean``.
        reduction: ``"mean"`` sums over positions and averages over examples, which is the scale of every
            metric in this library. ``"sum"`` sums over both, and ``"none"`` keeps each position's loss.

    Example:
        >>> gaussian_crps(torch.zeros(1), 1.0, torch.zeros(1))
        tensor(0.2337)
    """
    mean, target = map(upcast, _as_tensors(mean, target))
    std = torch.as_tensor(std, dtype=mean.dtype, device=mean.device)
    if target.shape != mean.shape or not _expands_to(std.shape, mean.shape):
        raise ShapeError(
            f"mean, std and target have the shapes {tuple(mean.shape)}, {tuple(std.shape)} and "
            f"{tuple(target.shape)}.\nGive a target for each mean, and a std that broadcasts to it."
        )
    if (std < 0).any():
        raise DataError("A standard deviation is negative.\nIf these are logarithms, pass log_std.exp().")

    error = target - mean
    min_std = (error.detach().abs() / _MAX_DEVIATIONS).clamp_min(torch.finfo(std.dtype).tiny ** 0.5)
    z = error / (math.sqrt(2) * std.maximum(min_std))
    std_coefficient = (math.sqrt(2) * (-z.square()).exp() - 1) / math.sqrt(math.pi)
    return _reduce(error * z.erf() + std * std_coefficient, reduction)


def _energy(distance: DistanceLike, probs: Tensor, change: Tensor, batch: Any) -> Tensor:
    """`Distance.energy` for a user's argument, in full precision under autocast, like torch's losses."""
    with torch.autocast(probs.device.type, enabled=False):
        return bind_to_batch(as_distance(distance), batch, probs).energy(probs, change)


def _as_tensors(*arrays: Any) -> list[Tensor]:
    """Convert lists and NumPy arrays to tensors, on the device of the first argument that already is one."""
    devices = [array.device for array in arrays if isinstance(array, Tensor)]
    device = devices[0] if devices else torch.device("cpu")
    try:
        return [_as_tensor(array, device) for array in arrays]
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError("A forecast or a target is not an array of numbers.\nGive tensors.") from error


def _as_tensor(array: Any, device: torch.device) -> Tensor:
    if isinstance(array, Tensor):
        return array
    tensor = torch.from_numpy(np.array(array))
    if tensor.dtype == torch.float64 and float64_device(device) != device:
        tensor = tensor.float()  # the device has no float64
    return tensor.to(device)


def _as_probabilities(*arrays: Any) -> tuple[Tensor, ...]:
    """Validate probabilities ``(..., C)``, and broadcast them. NaN passes, as it does through any loss."""
    tensors = _as_tensors(*arrays)
    first_shape = tensors[0].shape
    for tensor in tensors:
        has_same_classes = tensor.ndim > 0 and tensor.shape[-1] == first_shape[-1]
        if not has_same_classes or not _broadcastable(tensor.shape, first_shape):
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ShapeError(
                f"The shapes are {shapes}.\nPut the same classes on each one's last axis, and let the "
                "other axes broadcast."
            )

        tolerance = max(1e-3, 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0
        if (tensor < 0).any() or ((tensor.sum(-1) - 1).abs() > tolerance).any():
            raise DataError(
                "These are not probabilities: some are negative, or they do not sum to 1 on the last axis.\n"
                "For logits, pass logits.softmax(-1)."
            )
    return tuple(torch.broadcast_tensors(*map(upcast, tensors)))


def _broadcastable(first: torch.Size, second: torch.Size) -> bool:
    aligned = zip(reversed(first), reversed(second), strict=False)
    return all(size == other or 1 in (size, other) for size, other in aligned)


def _expands_to(shape: torch.Size, target: torch.Size) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    if reduction == "sum" or losses.ndim == 0:
        return losses.sum()
    return losses.sum() / len(losses)
