"""The variance of a diagonal on one batch, in memory linear in the parameters."""

from torch import Tensor

from infometric.engine.second_order.derivatives import SecondDerivatives
from infometric.engine.second_order.units import Units
from infometric.estimators.base import require_passes
from infometric.estimators.hessian import label_passes
from infometric.estimators.probe import allot
from infometric.run.second_order import label_tables
from infometric.schedules.base import LiveStep
from infometric.theory.parts import Parts, probe_vectors


def label_parts(step: LiveStep, units: Units, curvature: SecondDerivatives | None) -> Parts:
    """The parts of `Score`, and with ``curvature`` those of `NegativeHessian` too."""
    return _totals(units, *label_tables(step, units, curvature))


def probe_parts(step: LiveStep, passes: int) -> Parts:
    """The parts of ``Probe(passes)``: ``Var (sum_k sign_k w_k)^2 = 4 sum_{k<l} w_k^2 w_l^2``."""
    units = Units(step.evaluation)
    fisher, variance = units.zeros(), units.zeros()
    for allotment in allot(step, step.positions.counts > 0, passes - 1, 1):
        earlier = units.zeros()
        for rows, vectors, signed in probe_vectors(step, allotment):
            squares = units.squares(step.positions.assemble([(rows, vectors)]))
            fisher += squares
            if signed:
                variance.addcmul_(earlier, squares, value=4 / allotment.probes)
                earlier += squares
    return _totals(units, fisher, variance)


def affordable_curvature(step: LiveStep, units: Units, limit: int | None) -> SecondDerivatives:
    """The batch's second derivatives, unless `label_parts` would need more than ``limit`` passes for them."""
    curvature = SecondDerivatives(units, step.positions.rows)
    passes = label_passes(step) * (1 + curvature.passes)
    require_passes("The variance of NegativeHessian", limit, passes, curvature.costs)
    return curvature


def _totals(units: Units, fisher: Tensor, *variances: Tensor) -> Parts:
    return Parts(units.total(fisher), *(units.total(table, 2) for table in (fisher.square(), *variances)))
