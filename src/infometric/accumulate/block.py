"""The block structure: every pair of entries within one module."""

from collections import defaultdict

from infometric.accumulate.base import Sweeper
from infometric.accumulate.moments import Moments
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.estimators.base import Term
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock


class BlockAccumulator(Moments):
    """Accumulates a dense block for each module's own parameters, with error bars for the diagonal."""

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._modules = {module: layout.only(names) for module, names in by_module(layout).items()}
        largest = max(self._modules, key=lambda module: self._modules[module].size)
        require_memory(
            3 * sum(own.size**2 for own in self._modules.values()) * layout.dtype.itemsize,
            layout.device,
            f"a block per module, with {self._modules[largest].size:,} rows for {largest or 'the model'},",
            'Use structure="kfac" or "ekfac", or select smaller modules with params=[...].',
        )
        for module, own in self._modules.items():
            self.sums[f"matrix/{module}"] = RunningSum([own.size] * 2, layout.dtype, layout.device)

    def update(self, term: Term) -> None:
        super().update(term)
        for module, own in self._modules.items():
            term.add_to(self.sums[f"matrix/{module}"].head, own)

    def finalize(self, provenance: Provenance) -> Metric:
        blocks, diagonal = [], self.diagonal()
        for module, own in self._modules.items():
            matrix = self.sums[f"matrix/{module}"].total(1 / self.weight)
            matrix.diagonal().copy_(own.flatten(diagonal))  # checked, and safe from underflow
            blocks.append(DenseBlock(tuple(own.shapes), matrix))
        provenance = self.judge(provenance, *(block.matrix for block in blocks))
        stderr = self.stderr() if provenance.error else None
        return BlockDiagonal("block", blocks, self.layout, provenance, stderr)


def by_module(layout: Layout) -> dict[str, list[str]]:
    """The names of each module's own parameters."""
    modules = defaultdict(list)
    for name in layout.shapes:
        modules[name.rpartition(".")[0]].append(name)
    return modules


def build(run: Sweeper) -> Metric:
    """Sweep the data once."""
    accumulator = BlockAccumulator(run.layout, run.error)
    return accumulator.finalize(run.sweep(accumulator))
