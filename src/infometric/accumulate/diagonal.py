"""The diagonal structure: one number per parameter entry."""

from infometric.accumulate.moments import Moments
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal


class DiagonalAccumulator(Moments):
    """Accumulates a diagonal, and its error bars."""

    second_order = True

    def finalize(self, provenance: Provenance) -> Metric:
        return BlockDiagonal.of_diagonal(
            self.diagonal(), provenance, self.stderr() if provenance.error else None
        )
