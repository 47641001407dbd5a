"""The dense structure: every pair of parameter entries."""

from torch import Tensor

from infometric.accumulate.base import Sweeper
from infometric.accumulate.moments import Moments
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.estimators.base import Term
from infometric.metric.base import Metric, require_dense
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock


class Dense(BlockDiagonal):
    """A metric that is stored whole."""

    def __init__(
        self, matrix: Tensor, layout: Layout, provenance: Provenance, stderr: dict[str, Tensor] | None
    ):
        super().__init__("dense", [DenseBlock(tuple(layout.shapes), matrix)], layout, provenance, stderr)


class DenseAccumulator(Moments):
    """Accumulates a `Dense`, with error bars for its diagonal."""

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        require_dense(layout, copies=3)
        self.sums["matrix"] = RunningSum([layout.size] * 2, layout.dtype, layout.device)

    def update(self, term: Term) -> None:
        super().update(term)
        term.add_to(self.sums["matrix"].head, self.layout)

    def finalize(self, provenance: Provenance) -> Metric:
        matrix = self.sums["matrix"].total(1 / self.weight)
        matrix.diagonal().copy_(self.layout.flatten(self.diagonal()))  # checked, and safe from underflow
        provenance = self.judge(provenance, matrix)
        return Dense(matrix, self.layout, provenance, self.stderr() if provenance.error else None)


def build(run: Sweeper) -> Metric:
    """Sweep the data once."""
    accumulator = DenseAccumulator(run.layout, run.error)
    return accumulator.finalize(run.sweep(accumulator))
