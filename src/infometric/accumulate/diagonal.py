"""The diagonal structure: one value for each parameter element."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.accumulate.replicates import ReplicateGroups
from infometric.accumulate.stacking import PowerTerm, add_powers
from infometric.core.layout import Layout
from infometric.core.memory import free_memory, require_memory
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import FlatSum
from infometric.core.wording import Phrase
from infometric.engine.powers import PowerSums
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.uncertainty import Uncertainty


class DiagonalAccumulator(MomentAccumulator):
    """Accumulates a diagonal and its error bars. `conclude` builds the result in the memory of the sums.

    Args:
        layout: The parameters.
        error: Which error bars to compute, if any.
        replicates: Also divide the examples into this many disjoint groups, and keep a diagonal for each.
            `Metric.resample` bootstraps over those groups.
    """

    second_order = True

    def __init__(self, layout: Layout, error: ErrorMode = None, replicates: int = 0) -> None:
        moments = 2 if error else 1
        super().__init__(self._check_memory(layout, copies=moments + replicates), error)
        self._groups = ReplicateGroups(self, replicates) if replicates else None

    def update(self, chunk: GradientChunk) -> None:
        super().update(chunk)
        if self._groups:
            for first in range(min(self._groups.count, chunk.count)):
                group = self._groups.group_of(chunk.examples.start + first)
                self._add_to_group(chunk, group, members=slice(first, None, self._groups.count))

    def close_batch(self, examples: int) -> None:
        if self._groups:
            self._groups.close_batch(examples)
        super().close_batch(examples)

    def finalize(self, provenance: Provenance, *, in_place: bool = False) -> Metric:
        # The error bars read the sums of squares, so they come before the diagonal overwrites those.
        stderr = self.stderr(in_place=in_place) if provenance.error else None
        trace_errors = self.trace_errors() if provenance.error else {}
        spread = Uncertainty(trace_errors, *self._group_means(in_place))
        return BlockDiagonal.of_diagonal(self.diagonal(in_place=in_place), provenance, stderr, spread)

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        return self.finalize(provenance, in_place=True)

    def _add_to_group(self, chunk: GradientChunk, group: int, members: slice) -> None:
        """Add the squares of some of the chunk's examples to the sums of their replicate group."""
        terms = {}
        for name, gradient in chunk.gradients.items():
            if not chunk.absmax.bounds[name]:
                continue
            squares = self.sums[f"squares/{name}"]
            group_squares = cast(FlatSum, self.sum(f"group {group}/{name}", squares.buffer.shape))
            group_squares.rescale(squares.exponent)
            terms[name] = PowerTerm(gradient.select(members), group_squares, fourths=None)
        add_powers(PowerSums(noise=None, absmax=chunk.absmax), terms)

    def _group_means(self, in_place: bool) -> tuple[tuple[int, ...], dict[str, Tensor]]:
        """The size of each replicate group, and each parameter's mean diagonals ``(groups, *shape)``."""
        if not self._groups:
            return (), {}

        layout = self.layout
        sizes = self._groups.sizes()
        means = {}
        for name, shape in layout.shapes.items():
            means[name] = torch.zeros(len(sizes), *shape, dtype=layout.dtype, device=layout.device)
            for group, size in enumerate(sizes):
                squares = self._read_sum(f"group {group}/{name}", remove=in_place)
                if squares is not None:
                    means[name][group] = squares.total(1 / size).view(shape)
        return sizes, means

    def _check_memory(self, layout: Layout, copies: int) -> Layout:
        """Check that ``copies`` sums for each parameter fit in memory, and return the layout to use.

        If the model spans several devices and the result would not fit on the first, it goes to the CPU.
        """
        elements_by_device = Counter[torch.device]()
        for name, shape in layout.shapes.items():
            elements_by_device[layout.sum_device(name)] += shape.numel()

        result_bytes = copies * layout.size * layout.dtype.itemsize
        if len(elements_by_device) > 1 and result_bytes > free_memory(layout.device):
            layout = replace(layout, device=torch.device("cpu"))

        elements_by_device[layout.device] = layout.size
        require_sums(layout, copies, elements_by_device)
        return layout


def require_sums(layout: Layout, copies: int, elements_by_device: Mapping[torch.device, int]) -> None:
    """Raise `TooLargeError` unless each device has memory for ``copies`` sums over its elements."""
    bytes_per_element = copies * layout.dtype.itemsize
    for device, elements in elements_by_device.items():
        remedy = Phrase(
            "Use {structure}, which takes next to nothing, or select fewer with {params}.",
            structure=("margins",),
        )
        if device.type != "cpu":
            remedy = Phrase("{remedy} Or keep the sums on the CPU with {sums_device}.", remedy=remedy)
        subject = (
            f"a diagonal over {layout.size:,} parameters, at {bytes_per_element} bytes each, on {device}"
        )
        require_memory(elements * bytes_per_element, device, subject, remedy)
