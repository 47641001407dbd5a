"""Choose the examples whose pilot probe is kept in the result, so that they need no further pass.

Most examples of a confident model add next to no variance, and one probe is ample for them. A choice that
depended on the probe itself would bias the result, so it is made beforehand, from the *trace* of each
example's matrix over the outputs. The earlier batches show how much variance a trace stands for.
"""

import numpy as np

from infometric.estimators.probe import PROBE_NOISE
from infometric.estimators.tally import Tally
from infometric.schedules.allocation import FloatArray
from infometric.schedules.budget import VarianceBudget, safe_divide
from infometric.schedules.pilot import PilotPass

_KEPT_SHARE = 0.4  # of the variance that a pool may add
_FIRST_SHARE = 1 / 32  # while it is only a guess that the diagonals are in proportion to the traces
_MIN_TERMS = 8  # no one example may take more than this part of what a batch may add
_NEGLIGIBLE = 2**-8


class Keeping:
    """Gives the weights with which the pilot probes of one pool's examples enter the result."""

    def __init__(self, budget: VarianceBudget) -> None:
        self._budget = budget
        self._before = budget.signals_and_variances()

        # The sums of the squared traces: of all examples so far, and of what has been kept of them.
        self._seen = 0.0
        self._kept = 0.0

    def weights(self, traces: FloatArray, pilot: PilotPass, tally: Tally) -> FloatArray | None:
        """The weight of each example of the next batch; None if none of them is kept.

        It is one for the examples with the smallest ``traces``. The others share their backward pass, and
        their gradients must be measured, so they get a weight that is negligible but not zero.
        """
        room = self._room(traces, pilot, tally)
        self._seen += float(np.square(traces).sum())

        order = np.argsort(traces, kind="stable")
        squares = traces[order] ** 2
        fits = (np.cumsum(squares) <= room) & (squares <= room / _MIN_TERMS)
        if not squares[fits].any():
            return None

        weights = _NEGLIGIBLE * np.minimum(safe_divide(np.sqrt(room / len(traces)), traces), 1)
        weights[order[fits]] = 1
        self._kept += float(np.square(weights * traces).sum())
        return weights

    def _room(self, traces: FloatArray, pilot: PilotPass, tally: Tally) -> float:
        """How large the sum of the squares of the batch's kept traces may be."""
        budget = self._budget
        if not self._seen:
            return float(_FIRST_SHARE * (budget.target * traces.sum()) ** 2)

        # The kept examples are the better guide to the next ones, once there are any.
        fourths = pilot.kept_fourths() if self._kept else pilot.fourths().sum(0)
        available = budget.available_variance(self._before, budget.by_part(pilot.signals()), tally, 1)
        load = safe_divide(PROBE_NOISE * budget.by_part(fourths), _KEPT_SHARE * available).max()
        return float((self._kept or self._seen) / max(load, 1e-30) - self._kept)
