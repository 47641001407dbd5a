"""The moments over the labels of each example's diagonal, in closed form.

An example's score is a sum over independent positions, whose cumulants add. So with ``f_t`` the Fisher
of position ``t`` and ``F`` their sum, ``Var(score^2) = sum_t (E score_t^4 - 3 f_t^2) + 2 F^2``.
"""

from torch import Tensor

from infometric.engine.second_order.derivatives import Curvature
from infometric.engine.second_order.units import Units
from infometric.estimators.base import Step


def label_passes(step: Step) -> int:
    """The backward passes that the moments of the labels take."""
    one = step.positions.at(next(step.positions.chunks())[:1])
    return int(step.positions.counts.max()) * step.family.cumulants(one).node_count


def label_tables(step: Step, units: Units, curvature: Curvature | None) -> list[Tensor]:
    """Tables of `Units`: the Fisher and the variance of one draw of `Score`.

    With ``curvature``, the variance of `NegativeHessian` and the covariance of the two follow.
    """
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
    return [fisher, first, *others]
