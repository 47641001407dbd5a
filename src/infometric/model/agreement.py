"""Compare the outputs of two runs of a model, allowing for rounding.

The checks in `independence` rely on this to tell whether an example's output depends on its batch. Only a
sample of the positions and classes is compared, since a language model's logits are large.

Outputs have the shape ``(B, T, *event)``: B examples, each with T positions (such as tokens), where ``event``
is the shape of one position's output, such as ``(classes,)``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.numerics import upcast

_ELEMENTS_PER_EXAMPLE = 2**14  # enough to see any difference, and cheap on a vocabulary
_CLASSES_PER_POSITION = 2**9
_MASKED_LOGIT = 9e3  # a logit of this size, or this far below the largest, only rules its outcome out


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

    device = reference.device
    rows = torch.tensor(range(len(reference)) if indices is None else indices, device=device)
    if mask is None:
        mask = reference.new_ones(reference.shape[:2], dtype=torch.bool)

    width = reference.shape[2:].numel()
    class_step = -(-width // _CLASSES_PER_POSITION) | 1  # rounded up, and odd
    classes = torch.arange(0, width, class_step, device=device)
    positions, counts = _sample_positions(mask[rows], _ELEMENTS_PER_EXAMPLE // len(classes))

    expected = _gather(reference, rows, positions, classes)
    observed = _gather(actual, torch.arange(len(rows), device=device), positions, classes)
    has_positions = (counts > 0)[:, None, None]
    return _within_tolerance(observed, expected, has_positions, tolerance, shift_invariant)


def _sample_positions(mask: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Choose positions evenly among those that count.

    Returns:
        For each example, at most ``limit`` positions, ``(B, limit)``, and how many count in all, ``(B,)``.
    """
    length = mask.shape[1]
    limit = min(limit, length)
    ranks = mask.cumsum(1)  # numbers the positions that count, from 1
    wanted_ranks = torch.arange(limit, device=mask.device) * ranks[:, -1:] // limit + 1
    return torch.searchsorted(ranks, wanted_ranks).clamp_max(length - 1), ranks[:, -1]


def _gather(outputs: Tensor, rows: Tensor, positions: Tensor, classes: Tensor) -> Tensor:
    """The sampled outputs ``(rows, positions, classes)``, in float32 or wider."""
    flat_events = outputs.detach().reshape(*outputs.shape[:2], outputs.shape[2:].numel())
    return upcast(flat_events[rows[:, None, None], positions[..., None], classes])


def _within_tolerance(
    observed: Tensor, expected: Tensor, has_positions: Tensor, tolerance: float, shift_invariant: bool
) -> bool:
    """Compare the outputs that `_gather` sampled. An example in which no position counts always passes."""
    identical = (observed == expected) | (observed.isnan() & expected.isnan()) | ~has_positions
    difference = (observed - expected).where(~identical, 0)

    # Masked logits are huge, so they are kept out of the means that set the scale.
    if shift_invariant:
        unmasked = (expected > expected.amax(2, keepdim=True) - _MASKED_LOGIT) & has_positions
        difference = difference - _masked_mean(difference, unmasked, axes=2)
        magnitude = (expected - _masked_mean(expected, unmasked, axes=2)).abs()
    else:
        unmasked = (expected.abs() < _MASKED_LOGIT) & has_positions
        magnitude = expected.abs()

    mean_magnitude = _masked_mean(magnitude, unmasked, axes=(0, 1, 2))
    allowed = tolerance * (magnitude + mean_magnitude + expected.abs() / 8)
    mean_squares = (difference / allowed).where(~identical, 0).square().mean((1, 2))
    return bool((mean_squares <= 1).all())


def _masked_mean(values: Tensor, mask: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    return values.where(mask, 0).sum(axes, keepdim=True) / mask.sum(axes, keepdim=True).clamp_min(1)
