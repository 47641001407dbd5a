"""Whether two runs of a model gave the same outputs, but for rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.numerics import upcast

_COMPARED = 2**14  # numbers per example: enough to see any difference, and cheap on a vocabulary
_CLASSES = 2**9  # of each position
_MASKED = 9e3  # a logit of this size, or this far below the largest, only rules its outcome out


def agree(
    found: Tensor,
    whole: Tensor,
    mask: Tensor | None,
    tolerance: float,
    centred: bool,
    picks: Sequence[int] | None = None,
) -> bool:
    """Compare each example by its root mean square difference. The largest one would grow with its size.

    Args:
        found: The outputs ``(examples, positions, *event)`` of the examples ``picks``, by default all.
        whole: Those that they should have, among others.
        mask: The positions of ``whole`` that count.
        tolerance: The relative difference that rounding can explain.
        centred: Whether an offset to all of a position's outputs means nothing, as with a softmax. It
            then excuses only its own last digit.
        picks: Rows of ``whole``.
    """
    if found.shape[1:] != whole.shape[1:]:
        return False
    device, width = whole.device, whole.shape[2:].numel()
    rows = torch.tensor(range(len(whole)) if picks is None else picks, device=device)
    entries = torch.arange(0, width, -(-width // _CLASSES) | 1, device=device)
    counted = whole.new_ones(whole.shape[:2], dtype=torch.bool) if mask is None else mask
    places, counts = _spread_over(counted[rows], _COMPARED // len(entries))
    expected, got = (
        upcast(
            table.detach().reshape(*table.shape[:2], width)[own[:, None, None], places[..., None], entries]
        )
        for table, own in ((whole, rows), (found, torch.arange(len(rows), device=device)))
    )
    same = (got == expected) | (got.isnan() & expected.isnan()) | (counts == 0)[:, None, None]
    gap, size = (got - expected).where(~same, 0), expected
    live = (expected > expected.amax(2, keepdim=True) - _MASKED) if centred else expected.abs() < _MASKED
    live &= (counts > 0)[:, None, None]
    if centred:
        gap, size = (values - _mean(values, live, 2) for values in (gap, expected))
    allowed = tolerance * (size.abs() + _mean(size.abs(), live, (0, 1, 2)) + expected.abs() / 8)
    return bool(((gap / allowed).where(~same, 0).square().mean((1, 2)) <= 1).all())


def _spread_over(counted: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """At most that many positions of each example, spread over those that count, and how many do."""
    ranks, most = counted.cumsum(1), min(most, counted.shape[1])
    wanted = torch.arange(most, device=counted.device) * ranks[:, -1:] // most + 1
    return torch.searchsorted(ranks, wanted).clamp_max(counted.shape[1] - 1), ranks[:, -1]


def _mean(values: Tensor, live: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    return values.where(live, 0).sum(axes, keepdim=True) / live.sum(axes, keepdim=True).clamp_min(1)
