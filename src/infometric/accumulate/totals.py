"""Standard errors of totals over many elements, such as a parameter's trace or the sum along a row.

The elements of one gradient have correlated errors, so their individual error bars say little about their
total. The total is therefore formed for each example and *direction* (a vector that is backpropagated, either
exact or random), and its variance is estimated directly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import Part
from infometric.core.numerics import sum_dim_0
from infometric.core.sums import RunningSum
from infometric.estimators.base import NoiseFactor

_MIN_EXAMPLES = 8  # for the variance between examples to be trusted as an upper bound

# `Adaptive` adds a sliver of an example apart from the rest, which can hide this share of its square.
_SPLIT_SHARE = 2**-7


class _Moments(NamedTuple):
    """Sums over an example's random directions, each ``(examples, columns)`` or broadcast to that."""

    total: Tensor
    squares: Tensor
    variance_bound: Tensor
    directions: Tensor | int


class TotalErrors:
    """Estimates the standard errors of ``size`` totals, each averaged over the examples.

    - For ``error="population"``, the variance is that between the examples.
    - For ``error="dataset"``, it is the sample variance between an example's random directions, if it has
      two or more i.i.d. ones, and otherwise the estimator's own bound. The variance between the examples
      includes the directions' noise, so it serves as an upper limit.

    Args:
        accumulator: Holds the running sums, in float64, so that checkpoints and ranks carry them.
        key: The key of those sums.
        size: The number of totals.
    """

    def __init__(self, accumulator: Accumulator, key: str, size: int) -> None:
        self._accumulator = accumulator
        self._key = key
        self._count_key = f"counted {key}"
        self._size = size
        self._incomplete = False
        # The `_Moments` so far of examples whose directions come in several parts, (4, batch size, size).
        self._unfinished: Tensor | None = None

    def add(self, totals: Tensor, noise: Sequence[NoiseFactor], columns: Tensor, part: Part) -> None:
        """Add the totals that some directions gave.

        Args:
            totals: ``(directions, examples, columns)``. For a dataset's error, give only the random
                directions.
            noise: Each direction's `Direction.noise`.
            columns: The indices of the totals that are given.
            part: The examples that they belong to.
        """
        moments = self._moments_of(totals, noise)
        if part.has_all_directions:
            self._sums().add_columns(columns, self._sum_over_examples(moments))
            return

        # Adaptive runs subsets of a batch again, each as a batch of another size.
        if self._unfinished is None or self._unfinished.shape[1] != part.batch_size:
            self._finish()
            self._unfinished = totals.new_zeros(len(moments), part.batch_size, self._size)
        directions = torch.zeros_like(moments.total).add_(moments.directions)
        terms = torch.stack([moments.total, moments.squares, moments.variance_bound, directions])
        self._unfinished[:, part.examples].scatter_add_(2, columns.expand_as(terms), terms)

    def mark_incomplete(self) -> None:
        """Record that the current batch has no totals, so that `stderr` will be unknown."""
        self._incomplete = True

    def close_batch(self, examples: int) -> None:
        """End the current batch."""
        self._finish()
        if not self._incomplete:
            self._accumulator.sum(self._count_key, (), torch.float64).buffer.add_(examples)

    def stderr(self) -> Tensor | None:
        """The standard errors ``(size,)``; None if some examples had no totals, as in an old checkpoint."""
        count = self._accumulator.example_count
        counted = self._accumulator.sums.get(self._count_key)
        if counted is None or float(counted.total()) != count:
            return None

        total, squares, variance = self._sums().total()
        between_examples = (squares - total.square() / count) * (count / max(count - 1, 1))
        if self._accumulator.error == "population":
            variance = between_examples
        elif count >= _MIN_EXAMPLES:
            if not self._accumulator.iid_directions:
                between_examples = between_examples.maximum(_SPLIT_SHARE * squares)
            variance = torch.minimum(variance, between_examples)
        return torch.sqrt(variance.nan_to_num(nan=torch.inf, posinf=torch.inf).clamp_min_(0)) / count

    def _moments_of(self, totals: Tensor, noise: Sequence[NoiseFactor]) -> _Moments:
        """Sum over the directions. An example gets nothing from a direction that is exact for it."""
        if all(isinstance(factor, float) and factor == noise[0] for factor in noise):
            squares = sum_dim_0(totals.square())
            return _Moments(sum_dim_0(totals), squares, squares * noise[0], len(noise))

        factors = noise_table(noise, totals)
        is_random = factors > 0
        if not self._accumulator.iid_directions:
            # Nothing else checks this bound, so take an example to be wrong by up to its whole value.
            factors = factors.clamp_min(1)
        totals = totals * is_random
        squares = totals.square()
        return _Moments(sum_dim_0(totals), sum_dim_0(squares), sum_dim_0(squares * factors), is_random.sum(0))

    def _sum_over_examples(self, moments: _Moments) -> Tensor:
        """What examples with all their directions add to `_sums`, ``(3, columns)``."""
        total, squares, variance, directions = moments
        if isinstance(directions, int) and directions == 1:
            return torch.stack([total, squares, variance]).sum(1)

        squared_total = total.square()
        if self._accumulator.iid_directions:
            sample_variance = (directions * squares - squared_total) / (directions - 1)
            if isinstance(directions, Tensor):
                sample_variance = sample_variance.where(directions > 1, variance)
            variance = sample_variance
        return torch.stack([total, squared_total, variance]).sum(1)

    def _finish(self) -> None:
        if self._unfinished is not None:
            self._sums().buffer.add_(self._sum_over_examples(_Moments(*self._unfinished)))
            self._unfinished = None

    def _sums(self) -> RunningSum:
        """Over all examples, the sums of the totals, of their squares and of their variances."""
        return self._accumulator.sum(self._key, (3, self._size), torch.float64)


def noise_table(noise: Sequence[NoiseFactor], like: Tensor) -> Tensor:
    """The noise factors as ``(directions, examples, 1)``, to multiply ``like (directions, examples, n)``."""
    rows = [
        factor.to(like.device).to(like.dtype)
        if isinstance(factor, Tensor)
        else like.new_full(like.shape[1:2], factor)
        for factor in noise
    ]
    return torch.stack(rows)[..., None]
