"""Error bars for numbers that each example has its own value of, such as a trace or the sum of a row.

The entries of one gradient err together in some part, so their own bars say little about their sum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.estimators.base import NoiseFactor

_ENOUGH = 8  # examples, for their spread to be trusted as a bound


class Totals:
    """The standard errors of the means of ``size`` such numbers, in float64 and in the sums of ``owner``.

    For a population, that is the spread between the examples. For a dataset it is the spread between each
    example's random directions, if it has two or more that are alike. Otherwise it is the smaller of two
    bounds: the estimator's own, and the spread between the examples, which includes their noise.
    """

    def __init__(self, owner: Accumulator, key: str, size: int) -> None:
        self._owner, self._key, self._size = owner, key, size
        self._batch: Tensor | None = None
        self._missed = False

    def add(
        self,
        values: Sequence[Tensor],
        noise: Sequence[NoiseFactor],
        examples: slice,
        batch_size: int,
        columns: Tensor | None = None,
    ) -> None:
        """Add what each of some directions gave, ``(examples, numbers)``, to some ``columns`` or to all.

        For a dataset's error, only the directions that have ``noise`` matter. An example that was picked at
        random may be wrong by all of its value, whatever that says.
        """
        if self._batch is None or self._batch.shape[1] != batch_size:  # a round may run some examples again
            self._flush()
            self._batch = values[0].new_zeros(4, batch_size, self._size)
        for own, factor in zip(values, noise, strict=True):
            if isinstance(factor, Tensor):
                factor = factor.to(own.device).to(own.dtype)[:, None]
                drawn = (factor > 0).expand_as(own).to(own.dtype)
                own, factor = own * drawn, factor if self._owner.iid_directions else factor.clamp_min(1)
            else:
                drawn = torch.ones_like(own)
            parts = torch.stack([own, square := own.square(), square * factor, drawn])
            if columns is None:
                self._batch[:, examples] += parts
            else:
                self._batch[:, examples].index_add_(2, columns, parts)

    def miss_batch(self) -> None:
        """Say that this batch's values are unknown, and so are the errors."""
        self._missed = True

    def close_batch(self, examples: int) -> None:
        """Mark the end of a batch."""
        self._flush()
        if not self._missed:
            self._owner.sum("counted " + self._key, (), torch.float64).head.add_(examples)

    def stderr(self) -> Tensor | None:
        """None unless all examples were seen, as those in a checkpoint of an earlier release were not."""
        sums, count = self._owner.sums, self._owner.weight
        if (counted := sums.get("counted " + self._key)) is None or float(counted.total()) != count:
            return None
        total, squares, variance = self._owner.sum(self._key, (3, self._size), torch.float64).total()
        spread = (squares - total.square() / count) * (count / max(count - 1, 1))
        if self._owner.error == "population":
            variance = spread
        elif count >= _ENOUGH:
            variance = torch.minimum(variance, spread)
        return torch.sqrt(variance.nan_to_num(torch.inf, torch.inf).clamp_min_(0)) / count

    def _flush(self) -> None:
        if self._batch is not None:
            (total, squares, variance, count), self._batch = self._batch, None
            square = total.square()
            if self._owner.iid_directions:
                variance = torch.where(count > 1, (count * squares - square) / (count - 1), variance)
            sums = self._owner.sum(self._key, (3, self._size), torch.float64)
            sums.head.add_(torch.stack([total, square, variance]).sum(1))
