"""Divergences between distributions, and the losses whose curvature is the energetic information."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError, check_choice
from infometric.core.numerics import cast, float64_device, to_float64, upcast
from infometric.geometry.energetic.distances import DistanceLike, as_distance
from infometric.geometry.energetic.examples import bind
from infometric.geometry.families.discrete import Categorical

Reduction = Literal["mean", "sum", "none"]


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    """``KL(p || q)`` between probabilities ``(..., C)``. For nearby parameters it is ``v^T F v / 2``.

    >>> kl_divergence(torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5]))
    tensor(0.6931)
    """
    p, q = _distributions(p, q)
    dtype, device = torch.result_type(p, q), p.device
    p, q = to_float64(p), to_float64(q)
    # q - p sums to the probabilities' rounding, which would otherwise swamp a small divergence.
    terms = p * (p.where(p > 0, 1).log() - q.where(p > 0, 1).log()) + (q - p).detach()
    return cast(terms.sum(-1), device, dtype)


def squared_energy_distance(p: Tensor, q: Tensor, distance: DistanceLike, *, batch: Any = None) -> Tensor:
    """``2 p^T D q - p^T D p - q^T D q`` between probabilities ``(..., C)``.

    For nearby parameters it is ``v^T E v``, with no factor of one half (Thomas et al., appendix B). A
    distance that depends on the distribution is taken at ``p``, and no gradient flows through it. One
    that depends on the example needs the ``batch``.

    >>> import infometric as im
    >>> first, _, third = torch.eye(3)
    >>> squared_energy_distance(first, third, im.distances.Ordinal())
    tensor(4.)
    """
    p, q = _distributions(p, q)
    return _energy(distance, p, q - p, batch)


def energy_score(
    logits: Tensor,
    target: Tensor,
    distance: DistanceLike,
    *,
    reduction: Reduction = "mean",
    batch: Any = None,
) -> Tensor:
    """The energy score ``E d(Y, y) - E d(Y, Y') / 2`` of a categorical forecast.

    With `Ordinal` it is the ranked probability score. Under the model's own labels its expected Hessian
    is the energetic information, as that of the log loss is the Fisher.

    Args:
        logits: ``(examples, *positions, C)``, or log-probabilities.
        target: Class indices ``(examples, *positions)``, or probabilities in the shape of ``logits``,
            for which the loss is half the squared energy distance.
        distance: The distance between classes.
        reduction: ``"mean"`` is the scale of every metric: positions summed, examples averaged.
        batch: What a distance that depends on the example is a function of.

    Example:
        >>> import infometric as im
        >>> energy_score(torch.zeros(1, 2), torch.tensor([0]), im.distances.Ordinal())
        tensor(0.2500)
    """
    logits, target = _tensors(logits, target)
    if logits.ndim == 0 or target.shape not in (logits.shape, logits.shape[:-1]):
        raise ShapeError(
            f"The target has the shape {tuple(target.shape)}, and the logits {tuple(logits.shape)}.\n"
            "Put the classes on the logits' last axis, and give a class or probabilities per position."
        )
    rows = upcast(logits).reshape(-1, logits.shape[-1])
    target = (
        _distributions(target)[0].reshape(rows.shape) if target.shape == logits.shape else target.flatten()
    )
    probs, change = rows.softmax(-1).view(logits.shape), Categorical().score(rows, target).view(logits.shape)
    return _reduce(_energy(distance, probs, change, batch) / 2, reduction)


def gaussian_crps(
    mean: Tensor, std: Tensor | float, target: Tensor, *, reduction: Reduction = "mean"
) -> Tensor:
    """The continuous ranked probability score ``E |Y - y| - E |Y - Y'| / 2`` of a normal forecast.

    Args:
        mean: ``(examples, *positions)``.
        std: Positive, and broadcastable to ``mean``.
        target: The outcomes, in the shape of ``mean``.
        reduction: ``"mean"`` is the scale of every metric: positions summed, examples averaged.

    Example:
        >>> gaussian_crps(torch.zeros(1), 1.0, torch.zeros(1))
        tensor(0.2337)
    """
    mean, target = map(upcast, _tensors(mean, target))
    std = torch.as_tensor(std, dtype=mean.dtype, device=mean.device)
    sizes = zip(reversed(std.shape), reversed(mean.shape), strict=False)
    if target.shape != mean.shape or std.ndim > mean.ndim or any(own not in (1, size) for own, size in sizes):
        raise ShapeError(
            f"mean, std and target have the shapes {tuple(mean.shape)}, {tuple(std.shape)} and "
            f"{tuple(target.shape)}.\nGive a target for each mean, and a std that broadcasts to it."
        )
    if (std < 0).any():
        raise DataError("A standard deviation is negative.\nIf these are logarithms, pass log_std.exp().")
    error = target - mean
    # Beyond 40 standard deviations nothing depends on z, and its derivative could overflow.
    least = (error.detach().abs() / 40).clamp_min(torch.finfo(std.dtype).tiny ** 0.5)
    z = error / (math.sqrt(2) * std.maximum(least))
    spread = (math.sqrt(2) * (-z.square()).exp() - 1) / math.sqrt(math.pi)
    return _reduce(error * z.erf() + std * spread, reduction)


def _energy(distance: DistanceLike, probs: Tensor, change: Tensor, batch: Any) -> Tensor:
    """In full precision under autocast too, as torch's own losses are."""
    with torch.autocast(probs.device.type, enabled=False):
        return bind(as_distance(distance), batch, probs).energy(probs, change)


def _tensors(*arrays: Any) -> list[Tensor]:
    """Lists and NumPy arrays as tensors, on the device of those that already are."""
    device = next((array.device for array in arrays if isinstance(array, Tensor)), torch.device("cpu"))
    try:
        return [
            a if isinstance(a, Tensor) else _placed(torch.from_numpy(np.array(a)), device) for a in arrays
        ]
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError("A forecast or a target is not an array of numbers.\nGive tensors.") from error


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    narrow = tensor.dtype == torch.float64 and float64_device(device) != device
    return (tensor.float() if narrow else tensor).to(device)


def _distributions(*arrays: Any) -> tuple[Tensor, ...]:
    """Probabilities in one shape. NaN passes, as it does through any loss."""
    tensors = _tensors(*arrays)
    for tensor in tensors:
        sizes = zip(reversed(tensor.shape), reversed(tensors[0].shape), strict=False)
        clash = any(1 not in pair and pair[0] != pair[1] for pair in sizes)
        if tensor.ndim == 0 or tensor.shape[-1] != tensors[0].shape[-1] or clash:
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ShapeError(
                f"The shapes are {shapes}.\nPut the same classes on each one's last axis, and let the "
                "other axes broadcast."
            )
        slack = max(1e-3, 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0
        if (tensor < 0).any() or ((tensor.sum(-1) - 1).abs() > slack).any():
            raise DataError(
                "These are not probabilities: some are negative, or they do not sum to 1 on the last axis.\n"
                "For logits, pass logits.softmax(-1)."
            )
    return tuple(torch.broadcast_tensors(*map(upcast, tensors)))


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    return losses.sum() / len(losses) if reduction == "mean" and losses.ndim else losses.sum()
