"""The variance of a diagonal on one batch, in memory linear in the parameters."""

from torch import Tensor

from infometric.engine.second_order.derivatives import Curvature
from infometric.engine.second_order.units import Units
from infometric.estimators.allotments import allot
from infometric.estimators.base import Step
from infometric.estimators.hessian import require_passes
from infometric.estimators.label_moments import label_passes, label_tables
from infometric.theory.parts import Parts, probe_vectors


def label_parts(step: Step, units: Units, curvature: Curvature | None) -> Parts:
    """The parts of `Score`, and with ``curvature`` those of `NegativeHessian` too."""
    return _totals(units, *label_tables(step, units, curvature))


def probe_parts(step: Step, passes: int) -> Parts:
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


def affordable_curvature(step: Step, units: Units, limit: int | None) -> Curvature:
    """The batch's second derivatives, unless `label_parts` would need more than ``limit`` passes for them."""
    curvature = Curvature(units, step.positions.mask.flatten().nonzero()[:, 0])
    passes = label_passes(step) * (1 + curvature.passes)
    require_passes("The variance of NegativeHessian", passes, limit, curvature)
    return curvature


def _totals(units: Units, fisher: Tensor, *variances: Tensor) -> Parts:
    return Parts(units.total(fisher), *(units.total(table, 2) for table in (fisher.square(), *variances)))
