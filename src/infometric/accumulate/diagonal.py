"""The diagonal structure: one number per parameter entry."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
from infometric.core.memory import free_memory, require_memory
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import FlatSum
from infometric.core.wording import Phrase
from infometric.engine.powers import PowerSums
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.spread import Spread


class DiagonalAccumulator(MomentAccumulator):
    """Accumulates a diagonal, and its error bars. The result of a run takes over the memory of the sums.

    With ``replicates``, the examples are also dealt out to that many groups, each with a sum of its own.
    """

    second_order = True

    def __init__(self, layout: Layout, error: ErrorMode = None, replicates: int = 0) -> None:
        super().__init__(self._fitted(layout, (2 if error else 1) + replicates), error)
        self._replicates = replicates

    def update(self, term: GradientChunk) -> None:
        self.add_entries(self.entries_of(term))

    def add_entries(self, term: GradientChunk) -> None:
        """Add a term from `entries_of`."""
        super().update(term)
        for first in range(min(self._replicates, term.count)):
            group, powers = self._group_of(term.examples.start + first), PowerSums(None, term.absmax)
            for name in filter(term.absmax.bounds.get, term.gradients):
                squares = self.sums[f"squares/{name}"]
                own = cast(FlatSum, self.sum(f"group {group}/{name}", squares.head.shape))
                own.rescale(squares.exponent)
                own.open_term()
                term.gradients[name].select(slice(first, None, self._replicates)).add_powers(
                    powers, own, None
                )

    def close_batch(self, examples: int) -> None:
        for first in range(min(self._replicates, examples)):
            counts = self.sum("groups", [self._replicates], torch.float64).head
            counts[self._group_of(first)] += len(range(first, examples, self._replicates))
        super().close_batch(examples)

    def finalize(self, provenance: Provenance, *, spend: bool = False) -> Metric:
        stderr = self.stderr(spend=spend) if provenance.error else None
        spread = Spread(self.trace_errors() if provenance.error else {}, *self._groups(spend))
        return self.result(self.diagonal(spend=spend), stderr, spread, provenance)

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        return self.finalize(provenance, spend=True)

    def result(
        self,
        values: dict[str, Tensor],
        stderr: dict[str, Tensor] | None,
        spread: Spread,
        provenance: Provenance,
    ) -> BlockDiagonal:
        """The metric of the finished sums."""
        return BlockDiagonal.of_diagonal(values, provenance, stderr, spread)

    def _fitted(self, layout: Layout, copies: int) -> Layout:
        """Refuse sums that will not fit. If their result would not fit on one device, it goes to the CPU."""
        sizes = Counter[torch.device]()
        for name, shape in layout.shapes.items():
            sizes[layout.home(name)] += shape.numel()
        if len(sizes) > 1 and copies * layout.size * layout.dtype.itemsize > free_memory(layout.device):
            layout = replace(layout, device=torch.device("cpu"))
        require_sums(layout, copies, {**sizes, layout.device: layout.size})
        return layout

    def _group_of(self, example: int) -> int:
        """Deal in turn, from a start that jumps about, so that no period in the data matches the groups."""
        before = int(self.weight)
        return (before + example + zlib.crc32(b"%d" % (before // self._replicates))) % self._replicates

    def _groups(self, spend: bool) -> tuple[tuple[int, ...], dict[str, Tensor]]:
        if not self._replicates:
            return (), {}
        layout, counts = self.layout, tuple(self.sums["groups"].total().long().tolist())
        groups = {}
        for name, shape in layout.shapes.items():
            groups[name] = torch.zeros(len(counts), *shape, dtype=layout.dtype, device=layout.device)
            for group, count in enumerate(counts):
                if own := (self.sums.pop if spend else self.sums.get)(f"group {group}/{name}", None):
                    groups[name][group] = own.total(1 / count).view(shape)
        return counts, groups


def require_sums(layout: Layout, copies: int, sizes: Mapping[torch.device, int]) -> None:
    """Refuse unless each device has room for ``copies`` sums of so many entries."""
    for device, size in sizes.items():
        require_memory(
            copies * size * layout.dtype.itemsize,
            device,
            f"a diagonal over {layout.size:,} parameters, at {copies * layout.dtype.itemsize} bytes each, "
            f"on {device}",
            Phrase(
                "Use {structure}, which takes next to nothing, or select fewer with {params}."
                + " Or keep the sums on the CPU with {sums_device}." * (device.type != "cpu"),
                structure=("margins",),
            ),
        )
