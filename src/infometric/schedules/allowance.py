"""How much variance a run may have, and how much of that is left."""

from dataclasses import dataclass

import numpy as np

from infometric.accumulate.moments import MomentAccumulator
from infometric.estimators.base import Tally
from infometric.schedules.demand import Floats


@dataclass(frozen=True)
class Allowance:
    """A target for the sums of a run. Its figures are by *part*: the whole diagonal, or each parameter.

    Attributes:
        target: The root-mean-square relative error for each part to stay within.
        apart: Whether each parameter is a part.
    """

    sums: MomentAccumulator
    target: float
    apart: bool

    def by_part(self, figures: Floats) -> Floats:
        """Figures whose last axis is the parameters, with the parts there instead."""
        return figures if self.apart else figures.sum(-1, keepdims=True)

    def figures(self) -> Floats:
        """Each parameter's signal, which is its squared norm, and its variance: ``(2, P)``."""
        return self.sums.signals_and_variances().numpy()

    def excess(self) -> Floats:
        """Each part's relative error over the target."""
        signal, variance = self.by_part(self.figures())
        return np.sqrt(ratio(variance, signal)) / self.target

    def recall(self, tally: Tally, kind: str) -> Floats:
        """Each part's total of what was recorded. The tally keeps it, so checkpoints do."""
        return np.array([tally.get(key, 0.0) for key in self._keys(kind)])

    def record(self, tally: Tally, kind: str, figures: Floats) -> None:
        """Add to those totals."""
        for key, figure in zip(self._keys(kind), figures.tolist(), strict=True):
            tally[key] += figure

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{name}" for name in self.sums.layout.shapes] if self.apart else [kind]


def ratio(some: Floats, whole: Floats) -> Floats:
    """Zero where there is nothing, and else infinite where the whole is not positive."""
    with np.errstate(all="ignore"):
        return np.where(some == 0, 0, np.where(whole > 0, some / whole, np.inf))
