"""Divide the examples into disjoint groups, whose sums `Metric.resample` bootstraps over."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch

from infometric.accumulate.base import Accumulator

GROUP_SIZES = "groups"  # the key of a sum, which is kept on the CPU


class ReplicateGroups:
    """Deals an accumulator's examples to ``count`` groups in turn, and counts them.

    Each batch starts at a hashed group, so that no period in the data can line up with the groups.
    """

    def __init__(self, accumulator: Accumulator, count: int) -> None:
        self.count = count
        self._accumulator = accumulator

    def group_of(self, example: int) -> int:
        """The group of an example of the current batch."""
        examples_before = int(self._accumulator.example_count)
        offset = zlib.crc32(b"%d" % (examples_before // self.count))
        return (examples_before + example + offset) % self.count

    def runs(self, examples: slice) -> Iterator[tuple[slice, slice]]:
        """Split a range of the batch into runs: their groups, and their positions within the range."""
        total = examples.stop - examples.start
        start = 0
        while start < total:
            group = self.group_of(examples.start + start)
            length = min(total - start, self.count - group)
            yield slice(group, group + length), slice(start, start + length)
            start += length

    def close_batch(self, examples: int) -> None:
        """Count the current batch's examples. Call it before the accumulator counts them."""
        groups = (self.group_of(0) + np.arange(examples)) % self.count
        sizes = self._accumulator.sum(GROUP_SIZES, [self.count], torch.float64).buffer
        sizes += torch.from_numpy(np.bincount(groups, minlength=self.count))

    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each group."""
        return tuple(self._accumulator.sums[GROUP_SIZES].total().long().tolist())
