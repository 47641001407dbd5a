"""Standard errors of totals over many elements, such as a parameter's trace or the sum along a row.

The elements of one gradient have correlated errors, so their individual error bars say little about their
total. The total is therefore formed for each example and *direction* (a vector that is backpropagated, either
exact or random), and its variance is estimated directly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.core.sums import RunningSum
from infometric.estimators.base import NoiseFactor

_MIN_EXAMPLES = 8  # for the variance between examples to be trusted as an upper bound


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
        # Over the current batch's directions: the sum, the sum of squares, the variance bound and the count.
        self._batch_moments: Tensor | None = None  # (4, batch size, size)

    def add(
        self,
        totals: Sequence[Tensor],
        noise: Sequence[NoiseFactor],
        examples: slice,
        batch_size: int,
        columns: Tensor | None = None,
    ) -> None:
        """Add the totals that some directions gave.

        Args:
            totals: For each direction, ``(examples, columns)``. For a dataset's error, give only the random
                directions.
            noise: Each direction's `Direction.noise`.
            examples: The range of the batch that the rows belong to.
            batch_size: The number of examples in the batch.
            columns: The indices of the totals that are given; None for all.
        """
        # Adaptive runs subsets of a batch again, each as a batch of another size.
        if self._batch_moments is None or self._batch_moments.shape[1] != batch_size:
            self._flush()
            self._batch_moments = totals[0].new_zeros(4, batch_size, self._size)

        for values, noise_factor in zip(totals, noise, strict=True):
            moments = self._moments_of(values, noise_factor)
            if columns is None:
                self._batch_moments[:, examples] += moments
            else:
                self._batch_moments[:, examples].index_add_(2, columns, moments)

    def mark_incomplete(self) -> None:
        """Record that the current batch has no totals, so that `stderr` will be unknown."""
        self._incomplete = True

    def close_batch(self, examples: int) -> None:
        """End the current batch."""
        self._flush()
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
            variance = torch.minimum(variance, between_examples)
        return torch.sqrt(variance.nan_to_num(nan=torch.inf, posinf=torch.inf).clamp_min_(0)) / count

    def _moments_of(self, values: Tensor, noise: NoiseFactor) -> Tensor:
        """What one direction adds to `_batch_moments`. An example for which it is exact adds nothing."""
        if isinstance(noise, Tensor):
            noise = noise.to(values.device).to(values.dtype)[:, None]
            is_random = (noise > 0).expand_as(values).to(values.dtype)
            values = values * is_random
            if not self._accumulator.iid_directions:
                # An example that was subsampled may be wrong by its whole value, whatever its factor says.
                noise = noise.clamp_min(1)
        else:
            is_random = torch.ones_like(values)
        squares = values.square()
        return torch.stack([values, squares, squares * noise, is_random])

    def _flush(self) -> None:
        """Reduce the current batch's moments over its examples, and add them to the running sums."""
        if self._batch_moments is None:
            return
        total, squares, variance, count = self._batch_moments
        self._batch_moments = None

        squared_total = total.square()
        if self._accumulator.iid_directions:
            sample_variance = (count * squares - squared_total) / (count - 1)
            variance = torch.where(count > 1, sample_variance, variance)
        self._sums().buffer.add_(torch.stack([total, squared_total, variance]).sum(1))

    def _sums(self) -> RunningSum:
        """Over all examples, the sums of the totals, of their squares and of their variances."""
        return self._accumulator.sum(self._key, (3, self._size), torch.float64)
