"""The diagonal structure: one number per parameter entry."""

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.provenance import Provenance
from infometric.structures.accumulator import Sweeper
from infometric.structures.metric import Metric, require_dense
from infometric.structures.moments import Moments


class Diagonal(Metric):
    """A metric that is zero off its diagonal."""

    structure = "diagonal"

    def __init__(self, values: dict[str, Tensor], provenance: Provenance, stderr: dict[str, Tensor] | None):
        super().__init__(Layout.of(values), provenance, stderr)
        self._values = values

    def diagonal(self) -> dict[str, Tensor]:
        return dict(self._values)

    def to_dense(self) -> Tensor:
        require_dense(self.layout)
        return torch.diag(self.layout.flatten(self._values))


class DiagonalAccumulator(Moments):
    """Accumulates a `Diagonal`."""

    def finalize(self, provenance: Provenance) -> Metric:
        return Diagonal(self.diagonal(), provenance, self.stderr() if provenance.error else None)


def build(run: Sweeper) -> Metric:
    """Sweep the data once."""
    accumulator = DiagonalAccumulator(run.layout, run.error)
    return accumulator.finalize(run.sweep(accumulator))
