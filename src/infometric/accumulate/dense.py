"""The dense and block structures: every pair of entries, or every pair within one module."""

from typing import ClassVar

from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.wording import Phrase
from infometric.engine.backward import Grouping
from infometric.metric.base import Metric, require_dense
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock
from infometric.metric.spread import Spread


class DenseAccumulator(MomentAccumulator):
    """Accumulates the whole matrix, with error bars for its diagonal."""

    grouping: ClassVar[Grouping] = "all"
    second_order = True
    _structure = "dense"

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._blocks = self._divide()
        for key, own in self._blocks.items():
            self.sum(key, [own.size] * 2)

    def matrices(self) -> list[tuple[Layout, Tensor]]:
        return [(own, self.sums[key].head) for key, own in self._blocks.items()]

    def update(self, term: GradientChunk) -> None:
        super().update(term)
        for own, matrix in self.matrices():
            if term.gradients.keys() & own.shapes.keys():
                term.add_to(matrix, own)

    def finalize(self, provenance: Provenance) -> Metric:
        blocks, diagonal = [], self.diagonal()
        for key, own in self._blocks.items():
            matrix = self.sums[key].total(1 / self.weight)
            matrix.diagonal().copy_(own.flatten(diagonal))  # checked, and safe from underflow
            blocks.append(DenseBlock(tuple(own.shapes), matrix))
        stderr = self.stderr() if provenance.error else None
        spread = Spread(self.trace_errors() if provenance.error else {})
        return BlockDiagonal(self._structure, blocks, self.layout, provenance, stderr, spread)

    def _divide(self) -> dict[str, Layout]:
        """The parameters of each matrix, by the key of its sum, if all will fit."""
        require_dense(self.layout, copies=3)
        return {"matrix": self.layout}


class BlockAccumulator(DenseAccumulator):
    """Accumulates a matrix for each module's own parameters."""

    grouping = "module"
    _structure = "block"

    def _divide(self) -> dict[str, Layout]:
        modules = {module: self.layout.only(names) for module, names in self.layout.by_module().items()}
        largest = max(modules, key=lambda module: modules[module].size)
        require_memory(
            3 * sum(own.size**2 for own in modules.values()) * self.layout.dtype.itemsize,
            self.layout.device,
            f"a block per module, with {modules[largest].size:,} rows for {largest or 'the model'},",
            Phrase("Use {structure}, or select smaller modules with {params}.", structure=("kfac", "ekfac")),
        )
        return {f"matrix/{module}": own for module, own in modules.items()}
