"""Compare the outputs of two runs of a model, allowing for rounding.

The checks in `independence` rely on this to tell whether an example's output depends on its batch. Only a
sample of the positions and classes is compared, since a language model's logits are large.

Outputs have the shape ``(B, T, *event)``: B examples, each with T positions (such as tokens), where ``event``
is the shape of one position's output, such as ``(classes,)``.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from infometric.core.numerics import upcast

Array = NDArray[Any]

_FLOAT32_TOLERANCE = 1e3 * torch.finfo(torch.float32).eps
_ELEMENTS_PER_EXAMPLE = 2**14  # enough to see any difference, and cheap on a vocabulary
_CLASSES_PER_POSITION = 2**9
_MASKED_LOGIT = 9e3  # a logit of this size, or this far below the largest, only rules its outcome out


def parameter_dtypes(model: nn.Module) -> set[torch.dtype]:
    """The floating-point dtypes of a model's parameters."""
    return {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}


def rounding_tolerance(
    dtypes: Collection[torch.dtype], device: torch.device, in_float32: float = _FLOAT32_TOLERANCE
) -> float:
    """The relative difference that rounding can explain between two ways to compute the same number."""
    if device.type == "cuda" and torch.float32 in dtypes:
        dtypes = {*dtypes, torch.float16}  # TF32, the default for convolutions, has as few digits
    full_precision = {torch.float32: in_float32, torch.float64: 1e-10}
    return max(full_precision.get(dtype, 8 * torch.finfo(dtype).eps) for dtype in dtypes)


def outputs_agree(
    actual: Tensor,
    reference: Tensor,
    mask: Tensor | None,
    tolerance: float,
    shift_invariant: bool,
    indices: Sequence[int] | None = None,
) -> bool:
    """Whether each example's outputs match the reference.

    The measure is the root mean square of an example's relative differences. The largest difference would
    grow with the size of the output.

    Args:
        actual: The outputs to check, ``(len(indices), T, *event)``.
        reference: The outputs of the whole batch, ``(B, T, *event)``.
        mask: The positions of ``reference`` that count, ``(B, T)``; None if all do.
        tolerance: The relative difference that rounding can explain.
        shift_invariant: Whether adding a constant to all of a position's outputs means nothing, as before a
            softmax. A large offset then excuses only the rounding of its own last digit.
        indices: The examples of ``reference`` that ``actual`` is for, by default all.
    """
    if actual.shape[1:] != reference.shape[1:]:
        return False

    rows = np.arange(len(reference)) if indices is None else np.asarray(indices)
    counting = np.ones((len(rows), reference.shape[1]), bool) if mask is None else mask.cpu().numpy()[rows]

    width = reference.shape[2:].numel()
    class_step = -(-width // _CLASSES_PER_POSITION) | 1  # rounded up, and odd
    positions = _sample_positions(counting, _ELEMENTS_PER_EXAMPLE // len(range(0, width, class_step)))

    expected = _gather(reference, rows, positions, class_step)
    observed = _gather(actual, np.arange(len(rows)), positions, class_step)
    has_positions = counting.sum(1)[:, None, None] > 0
    with np.errstate(all="ignore"):
        return _within_tolerance(observed, expected, has_positions, tolerance, shift_invariant)


def _sample_positions(mask: Array, limit: int) -> Array:
    """For each example, at most ``limit`` positions, spread evenly among those that count: ``(B, limit)``."""
    limit = min(limit, mask.shape[1])
    counting_first = np.argsort(~mask, axis=1, kind="stable")
    ranks = np.arange(limit) * mask.sum(1, keepdims=True) // limit
    return np.take_along_axis(counting_first, ranks, axis=1)


def _gather(outputs: Tensor, rows: Array, positions: Array, class_step: int) -> Array:
    """The sampled outputs ``(rows, positions, classes)``, in float32 or wider.

    They are few, so NumPy compares them more quickly than torch, and without an accelerator's launches.
    """
    classes = outputs.detach().reshape(*outputs.shape[:2], outputs.shape[2:].numel())[..., ::class_step]
    return upcast(classes[torch.from_numpy(rows[:, None]), torch.from_numpy(positions)].cpu()).numpy()


def _within_tolerance(
    observed: Array, expected: Array, has_positions: Array, tolerance: float, shift_invariant: bool
) -> bool:
    """Compare the outputs that `_gather` sampled. An example in which no position counts always passes."""
    identical = (observed == expected) | (np.isnan(observed) & np.isnan(expected)) | ~has_positions
    if identical.all():
        return True
    difference = np.where(identical, 0, observed - expected)

    # Masked logits are huge, so they are kept out of the means that set the scale.
    if shift_invariant:
        unmasked = (expected > expected.max(2, keepdims=True) - _MASKED_LOGIT) & has_positions
        difference = difference - _masked_mean(difference, unmasked, axes=2)
        magnitude = abs(expected - _masked_mean(expected, unmasked, axes=2))
    else:
        unmasked = (abs(expected) < _MASKED_LOGIT) & has_positions
        magnitude = abs(expected)

    mean_magnitude = _masked_mean(magnitude, unmasked, axes=(0, 1, 2))
    allowed = tolerance * (magnitude + mean_magnitude + abs(expected) / 8)
    mean_squares = np.square(np.where(identical, 0, difference / allowed)).mean((1, 2))
    return bool((mean_squares <= 1).all())


def _masked_mean(values: Array, mask: Array, axes: int | tuple[int, ...]) -> Array:
    counts = np.maximum(mask.sum(axes, keepdims=True), 1)
    means: Array = np.where(mask, values, 0).sum(axes, keepdims=True) / counts
    return means
