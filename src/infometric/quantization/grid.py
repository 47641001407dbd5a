"""The values that a quantized type can store, and the search for those nearest to a group of weights.

A *group* is a run of neighbours in a row. Its weights are stored as ``scale * levels[code] + offset``, with a
code for each weight, and one scale and one offset for the group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: How scales or offsets are stored: as floats of a dtype, or as an integer of a range times a given *unit*.
Storage = torch.dtype | range

# The search stretches a group until its extreme weights lie so many steps beyond the outermost levels.
_OVERSHOOTS_BELOW = np.linspace(-1.2, 2.2, 14)
_OVERSHOOTS_ABOVE = np.linspace(-0.6, 1.2, 6)
_OVERSHOOTS_WITH_OFFSET = np.linspace(-0.6, 1.0, 5)  # at each end


@dataclass(frozen=True)
class Grid:
    """A quantized type.

    Attributes:
        levels: At most 256 increasing integers. Without offsets, they lie on both sides of zero.
        group_size: The number of weights in a group.
        scales: How the scales are stored. They may be negative or zero, if that can store them.
        offsets: How the offsets are stored, or None if the type has none.
    """

    levels: Sequence[int]
    group_size: int
    scales: Storage
    offsets: Storage | None = None


class Rounded(NamedTuple):
    """Quantized rows: uint8 ``codes (..., columns)``, and ``scales`` and ``offsets (..., groups)``."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor

    def values(self, grid: Grid) -> Tensor:
        """The weights that these stand for."""
        levels = self.scales.new_tensor(grid.levels)[self.codes.int()].view(*self.scales.shape, -1)
        return levels.mul_(self.scales[..., None]).add_(self.offsets[..., None]).flatten(-2)


class GroupFit(NamedTuple):
    """N rounded groups: ``levels (N, group size)``, and ``scales`` and ``offsets (N, 1)``."""

    levels: Tensor
    scales: Tensor
    offsets: Tensor


class GroupSearch:
    """Rounds groups to a grid, each with the best of about twenty scales.

    Each trial stretches the group over the levels, rounds it, and fits the scale and the offset to those
    levels by least squares. The errors of two trials are nearly independent, so the best is well below their
    mean, most of all in the few columns that matter most.
    """

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid = grid
        self._lowest = lowest = grid.levels[0]
        self._highest = highest = grid.levels[-1]
        levels = np.array(grid.levels)

        def on_device(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        # The levels are integers, so the borders between them are multiples of one half.
        borders = (levels[1:] + levels[:-1]) / 2
        self._borders = on_device(borders)
        self._is_uniform = len(levels) == highest - lowest + 1
        self._level_by_half = on_device(
            levels[borders.searchsorted(np.arange(lowest, highest + 1, 0.5) + 0.25)]
        )

        if grid.offsets is None:  # where each trial puts the weight of the largest magnitude
            below = lowest - (levels[1] - lowest) * _OVERSHOOTS_BELOW
            above = highest + (highest - levels[-2]) * _OVERSHOOTS_ABOVE
            self._peaks = on_device(np.concatenate([below, above])[:, None])
        else:  # where it puts the least weight, and how far from there the greatest
            below, above = (ends.reshape(-1, 1) for ends in np.meshgrid(*[_OVERSHOOTS_WITH_OFFSET] * 2))
            self._starts = on_device(lowest - below)
            self._spans = on_device(highest - lowest + below + above)

    def fit(self, groups: Tensor, importance: Tensor, units: Tensor) -> GroupFit:
        """Round some groups, for the least sum of squared errors times their importance.

        Args:
            groups: The weights, ``(N, group size)``.
            importance: Positive, and of the same shape.
            units: What an integer scale and an integer offset are multiplied by, ``(N, 2)``.
        """
        levels = self._nearest(self._trial_positions(groups[:, None]))  # (N, trials, group size)
        scales, offsets = self._least_squares(levels, groups, importance, units[:, None])

        errors = levels.mul_(scales).sub_(groups[:, None])
        if self._grid.offsets is not None:
            errors.add_(offsets)
        best = _weighted_sums(errors.square_(), importance).argmin(1, keepdim=True)

        scales, offsets = (trials.gather(1, best)[:, 0] for trials in (scales, offsets))
        return GroupFit(self._nearest(_divide(groups - offsets, scales)), scales, offsets)

    def codes(self, levels: Tensor) -> Tensor:
        """The index of each level."""
        return torch.bucketize(levels, self._borders).to(torch.uint8)

    def _trial_positions(self, groups: Tensor) -> Tensor:
        least, greatest = groups.aminmax(dim=2, keepdim=True)
        if self._grid.offsets is None:
            return _divide(groups, greatest.where(greatest > -least, least)) * self._peaks
        if isinstance(self._grid.offsets, range):  # such an offset is never positive
            least = least.clamp_max(0)
        return torch.addcmul(self._starts, _divide(groups - least, greatest - least), self._spans)

    def _least_squares(
        self, levels: Tensor, groups: Tensor, importance: Tensor, units: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The storable scale and offset that best fit each trial's levels, both ``(N, trials, 1)``."""
        grid = self._grid
        if grid.offsets is None:
            scales = _divide(
                _weighted_sums(levels, importance * groups), _weighted_sums(levels**2, importance)
            )
            return _storable(scales, grid.scales, units[..., :1]), torch.zeros_like(scales)

        shares = importance / importance.sum(1, keepdim=True)
        mean_weight = (shares * groups).sum(1, keepdim=True)
        mean_levels = _weighted_sums(levels, shares)
        centred = levels - mean_levels
        covariances = _weighted_sums(centred, shares * (groups - mean_weight))
        variances = _weighted_sums(centred.square_(), shares)
        scales = _storable(_divide(covariances, variances), grid.scales, units[..., :1])
        offsets = _storable(mean_weight[:, None] - scales * mean_levels, grid.offsets, units[..., 1:])

        # The offset may be far from the one that the scale was fitted to, as for a group of positive weights.
        products = covariances + mean_levels * (mean_weight[:, None] - offsets)
        scales = _divide(products, variances + mean_levels.square())
        return _storable(scales, grid.scales, units[..., :1]), offsets

    def _nearest(self, positions: Tensor) -> Tensor:
        """The nearest levels. This overwrites ``positions``."""
        positions.clamp_(self._lowest, self._highest)
        if self._is_uniform:
            return positions.round_()
        halves = positions.sub_(self._lowest).mul_(2).int()
        return self._level_by_half.index_select(0, halves.flatten()).view_as(positions)


def _storable(values: Tensor, storage: Storage, units: Tensor) -> Tensor:
    """The nearest values that can be stored."""
    if isinstance(storage, range):
        return _divide(values, units).round_().clamp_(storage[0], storage[-1]).mul_(units)
    largest = torch.finfo(storage).max
    return values.clamp(-largest, largest).to(storage).to(values.dtype)


def _weighted_sums(trials: Tensor, weights: Tensor) -> Tensor:
    """``(N, trials, 1)``, from ``(N, trials, group size)`` and ``(N, group size)``."""
    return (trials * weights[:, None]).sum(2, keepdim=True)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, or zero where it is not finite, as for a group of zeros."""
    return (numerator / denominator).nan_to_num_(0, 0, 0)
