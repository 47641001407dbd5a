"""The backward passes behind estimates and closed forms that need second derivatives, or all labels."""

import math
from functools import partial

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk, SignedDiagonals
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.numerics import to_float64
from infometric.core.wording import Phrase
from infometric.engine.second_order.custom import check_custom_functions
from infometric.engine.second_order.derivatives import SecondDerivatives
from infometric.engine.second_order.units import UnitDiagonals
from infometric.estimators.base import Direction, Directions, SampledLabels, Step
from infometric.estimators.hessian import label_passes
from infometric.geometry.families.lookup import as_exponential
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock
from infometric.run.pullback import pull_back
from infometric.schedules.base import LiveStep


def add_draws(step: LiveStep, draws: SampledLabels, accumulator: MomentAccumulator) -> None:
    """Add ``alpha`` times the squared scores and ``1 - alpha`` times the negative Hessian."""
    units, rows, alpha = UnitDiagonals(step.evaluation), step.positions.rows, draws.alpha
    check_custom_functions(step.evaluation, rows)
    second = SecondDerivatives(units, rows)
    passes = (label_passes(step) if alpha else step.exact_passes) + len(draws.residuals) * second.passes
    draws.require(passes, second.costs)
    step.tally["passes"] += (passes + len(draws.scores)) * step.examples
    step.tally["noisy diagonals"] += bool(alpha or second.costs)
    accumulator.add_signed(_diagonals(step, draws, units, second))

    residual = torch.stack(draws.residuals).sum(0) * (alpha - 1) / 2
    for layout, matrix in accumulator.matrices():
        for vectors, count, weight in (
            (draws.columns(), step.exact_passes, 1 - alpha),
            (draws.scores, len(draws.scores), alpha / draws.samples),
        ):
            directions = Directions(count, (Direction(v * math.sqrt(weight)) for v in vectors))
            pull_back(step, directions, partial(GradientChunk.add_to, matrix=matrix, layout=layout))
        for index, row in enumerate(second.hessian(rows, residual, list(layout.shapes))):
            row = row.to(matrix.device)
            matrix[index] += row  # half by rows and half by columns, against rounding's asymmetry
            matrix[:, index] += row
        step.tally["passes"] += layout.size * step.examples


def _diagonals(
    step: Step, draws: SampledLabels, units: UnitDiagonals, second: SecondDerivatives
) -> SignedDiagonals:
    if alpha := draws.alpha:
        fisher, unseen = label_tables(step, units, None)
        unseen.mul_(alpha**2 / draws.samples)
    else:
        fisher, unseen = units.zeros(), units.zeros()
        for column in draws.columns():
            fisher += units.squares(column)
    estimate, variance = fisher.clone(), units.zeros()
    for group, residual in enumerate(draws.residuals):
        # The exact diagonal is at hand, so each group's deviation from it is a sample of the error.
        deviation = units.zeros()
        for score in draws.scores[group :: len(draws.residuals)]:
            deviation.add_(units.squares(score).sub_(fisher), alpha=alpha / draws.samples)
        unseen.addcmul_(deviation, deviation, value=-1)
        deviation.add_(second.diagonal(step.positions.rows, residual), alpha=alpha - 1)
        estimate += deviation
        variance.addcmul_(deviation, deviation)
    # The draws miss the variance that a rare label brings to `Score`. Its closed form makes that up.
    noise = units.total(variance, 2) + units.total(unseen, 2).clamp_min_(0)
    return SignedDiagonals(units.total(estimate), units.total(estimate.square_(), 2), noise)


def label_tables(step: Step, units: UnitDiagonals, second: SecondDerivatives | None) -> list[Tensor]:
    """Tables of `UnitDiagonals`: the Fisher and the variance of one draw of `Score`.

    With ``second``, the variance of `NegativeHessian` and the covariance of the two follow.

    An example's score is a sum over independent positions, whose cumulants add. So with ``f_t`` the Fisher
    of position ``t`` and ``F`` their sum, ``Var(score^2) = sum_t (E score_t^4 - 3 f_t^2) + 2 F^2``.
    """
    positions = step.positions
    fisher, first = units.zeros(), units.zeros()
    others = [] if second is None else [units.zeros(), units.zeros()]

    def by_example(rows: Tensor, weights: Tensor) -> Tensor:
        owners = (rows // positions.mask.shape[1]).to(fisher.device)
        return fisher.new_zeros(len(fisher)).index_copy_(0, owners, weights.to(fisher))[:, None]

    for rows in positions.layers(positions.counts > 0):
        local = units.zeros()
        for node in as_exponential(step.family).cumulants(positions.at(rows)).nodes():
            squares = units.squares(units.through_link(rows, node.vector))
            local.addcmul_(squares, by_example(rows, node.second))
            if second is not None and second.costs:
                bends = second.diagonal(rows, node.vector)
                others[0].addcmul_(bends.square(), by_example(rows, node.second))
                others[1].addcmul_(bends.mul_(squares), by_example(rows, node.third), value=-1)
            first.addcmul_(squares.square_(), by_example(rows, node.fourth))
        first.addcmul_(local, local, value=-3)
        fisher += local
    first.addcmul_(fisher, fisher, value=2)
    return [fisher, first, *others]


def definiteness(metric: BlockDiagonal) -> str:
    """A note on whether the estimate is indefinite, by its eigenvalues or, if that is all, its diagonal."""
    spectra = [
        torch.linalg.eigvalsh(to_float64(block.matrix))
        for block in metric.blocks
        if isinstance(block, DenseBlock)
    ]
    values = torch.cat(spectra or [part.flatten() for part in metric.diagonal().values()])
    rounding = 64 * torch.finfo(metric.layout.dtype).eps * values.abs().max() if spectra else 0
    what = "eigenvalues" if spectra else "diagonal entries"
    if not (negative := int((values < -rounding).sum())):
        return f"None of the estimate's {what} is negative, but other draws could give some that are."
    return Phrase(
        "The estimate is indefinite: {finding}. More {samples} make that rarer; {probe} and {score} never "
        "give one.",
        finding=f"{negative:,} of its {len(values):,} {what} are negative, down to {values.min():.3g}",
    )
