"""The variance of a diagonal on one batch, in memory linear in the parameters.

An example's score is a sum over independent positions, whose cumulants add. So with ``f_t`` the Fisher
of position ``t`` and ``F`` their sum, ``Var(score^2) = sum_t (E score_t^4 - 3 f_t^2) + 2 F^2``.
"""

from torch import Tensor

from infometric.engine.second import Curvature
from infometric.engine.units import Units
from infometric.estimators.allotments import allot
from infometric.estimators.base import Step
from infometric.estimators.hessian import require_passes
from infometric.theory.parts import Parts, probe_vectors


def label_passes(step: Step) -> int:
    """The backward passes that the moments of the labels take."""
    one = step.positions.at(next(step.positions.chunks())[:1])
    return int(step.positions.counts.max()) * step.family.cumulants(one).node_count


def label_parts(step: Step, units: Units, curvature: Curvature | None) -> Parts:
    """The parts of `Score`, and with ``curvature`` those of `NegativeHessian` too."""
    positions = step.positions
    fisher, first = units.zeros(), units.zeros()
    others = [] if curvature is None else [units.zeros(), units.zeros()]

    def by_example(rows: Tensor, weights: Tensor) -> Tensor:
        owners = (rows // positions.mask.shape[1]).to(fisher.device)
        return fisher.new_zeros(len(fisher)).index_copy_(0, owners, weights.to(fisher))[:, None]

    for rows in positions.layers(positions.counts > 0):
        local = units.zeros()
        for node in step.family.cumulants(positions.at(rows)).nodes():
            squares = units.squares(units.through_link(rows, node.vector))
            local.addcmul_(squares, by_example(rows, node.second))
            if curvature is not None and curvature.costs:
                bends = curvature.diagonal(rows, node.vector)
                others[0].addcmul_(bends.square(), by_example(rows, node.second))
                others[1].addcmul_(bends.mul_(squares), by_example(rows, node.third), value=-1)
            first.addcmul_(squares.square_(), by_example(rows, node.fourth))
        first.addcmul_(local, local, value=-3)
        fisher += local
    first.addcmul_(fisher, fisher, value=2)
    return _totals(units, fisher, first, *others)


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
