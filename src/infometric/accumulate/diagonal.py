"""The diagonal structure: one number per parameter entry."""

from torch import Tensor

from infometric.accumulate.base import Sweeper
from infometric.accumulate.moments import Moments
from infometric.core.layout import Layout
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DiagonalBlock


class Diagonal(BlockDiagonal):
    """A metric that is zero off its diagonal."""

    def __init__(self, values: dict[str, Tensor], provenance: Provenance, stderr: dict[str, Tensor] | None):
        blocks = [DiagonalBlock((name,), part) for name, part in values.items()]
        super().__init__("diagonal", blocks, Layout.of(values), provenance, stderr)


class DiagonalAccumulator(Moments):
    """Accumulates a `Diagonal`."""

    def finalize(self, provenance: Provenance) -> Metric:
        return Diagonal(self.diagonal(), self.judge(provenance), self.stderr() if provenance.error else None)


def build(run: Sweeper) -> Metric:
    """Sweep the data once."""
    accumulator = DiagonalAccumulator(run.layout, run.error)
    return accumulator.finalize(run.sweep(accumulator))
