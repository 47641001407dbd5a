"""The dense and block structures: one full matrix over all parameters, or one for each module."""

from typing import ClassVar

from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.wording import Phrase
from infometric.engine.backward import Grouping
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock
from infometric.metric.checks import require_dense_fits
from infometric.metric.uncertainty import Uncertainty


class DenseAccumulator(MomentAccumulator):
    """Accumulates the whole matrix, with error bars for its diagonal."""

    grouping: ClassVar[Grouping] = "all"
    second_order = True
    _structure = "dense"

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._blocks = self._partition()
        for key, block_layout in self._blocks.items():
            self.sum(key, (block_layout.size, block_layout.size))

    def matrices(self) -> list[tuple[Layout, Tensor]]:
        return [(block_layout, self.sums[key].buffer) for key, block_layout in self._blocks.items()]

    def update(self, chunk: GradientChunk) -> None:
        super().update(chunk)
        for block_layout, matrix in self.matrices():
            if chunk.gradients.keys() & block_layout.shapes.keys():
                chunk.add_to(matrix, block_layout)

    def finalize(self, provenance: Provenance) -> Metric:
        diagonal = self.diagonal()
        blocks = []
        for key, block_layout in self._blocks.items():
            matrix = self.sums[key].total(1 / self.example_count)
            # The separately summed diagonal is known to be finite, and was protected from underflow.
            matrix.diagonal().copy_(block_layout.flatten(diagonal))
            blocks.append(DenseBlock(tuple(block_layout.shapes), matrix))

        stderr = self.stderr() if provenance.error else None
        trace_errors = self.trace_errors() if provenance.error else {}
        return BlockDiagonal(
            self._structure, blocks, self.layout, provenance, stderr, Uncertainty(trace_errors)
        )

    def _partition(self) -> dict[str, Layout]:
        """The parameters of each matrix, by the key of its sum. Refuses matrices that would not fit."""
        require_dense_fits(self.layout, copies=3)
        return {"matrix": self.layout}


class BlockAccumulator(DenseAccumulator):
    """Accumulates one matrix for each module, over the parameters that the module holds directly."""

    grouping = "module"
    _structure = "block"

    def _partition(self) -> dict[str, Layout]:
        layouts = {module: self.layout.only(names) for module, names in self.layout.by_module().items()}
        elements = sum(layout.size**2 for layout in layouts.values())
        largest = max(layouts, key=lambda module: layouts[module].size)
        require_memory(
            3 * elements * self.layout.dtype.itemsize,
            self.layout.device,
            f"a block per module, with {layouts[largest].size:,} rows for {largest or 'the model'},",
            Phrase("Use {structure}, or select smaller modules with {params}.", structure=("kfac", "ekfac")),
        )
        return {f"matrix/{module}": layout for module, layout in layouts.items()}
