"""The backward passes of `NegativeHessian` and `Mixed`, and of the closed forms for their variance.

The estimate is ``alpha * F1 + (1 - alpha) * (F - delta . H)``, in the notation of ``estimators/hessian.py``,
where ``F1`` is the mean of the squared scores. Each example's diagonal is held in a table of `UnitDiagonals`.
"""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk, SignedDiagonals
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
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


def add_sampled_labels(step: LiveStep, labels: SampledLabels, accumulator: MomentAccumulator) -> None:
    """Add one batch's estimate at the drawn ``labels`` to the accumulator."""
    units = UnitDiagonals(step.evaluation)
    rows = step.positions.rows
    check_custom_functions(step.evaluation, rows)
    second = SecondDerivatives(units, rows)

    first_order_passes = label_passes(step) if labels.alpha else step.exact_passes
    passes = first_order_passes + len(labels.residuals) * second.passes
    labels.require_passes(passes, second.costs)
    step.tally.passes += (passes + len(labels.scores)) * step.examples
    if labels.alpha or second.costs:
        step.tally.noisy_diagonals += 1

    accumulator.add_signed(_diagonals(step, labels, units, second))
    for layout, matrix in accumulator.matrices():
        _add_to_matrix(step, labels, second, layout, matrix)


def _add_to_matrix(
    step: LiveStep, labels: SampledLabels, second: SecondDerivatives, layout: Layout, matrix: Tensor
) -> None:
    """Add the batch's estimate to a dense ``matrix`` over the parameters of ``layout``."""
    add_chunk = partial(GradientChunk.add_to, matrix=matrix, layout=layout)

    def add_outer_products(vectors: Iterable[Tensor], count: int, weight: float) -> None:
        directions = (Direction(vector * math.sqrt(weight)) for vector in vectors)
        pull_back(step, Directions(count, directions), add_chunk)

    add_outer_products(labels.exact_directions(), step.exact_passes, 1 - labels.alpha)
    add_outer_products(labels.scores, len(labels.scores), labels.alpha / labels.samples)

    # Half of the Hessian is added by rows and half by columns, so that rounding leaves the matrix symmetric.
    half_residual = torch.stack(labels.residuals).sum(0) * (labels.alpha - 1) / 2
    for index, row in enumerate(second.hessian(step.positions.rows, half_residual, list(layout.shapes))):
        row = row.to(matrix.device)
        matrix[index] += row
        matrix[:, index] += row
    step.tally.passes += layout.size * step.examples


def _diagonals(
    step: Step, labels: SampledLabels, units: UnitDiagonals, second: SecondDerivatives
) -> SignedDiagonals:
    """The batch's diagonal and its variance.

    The exact diagonal is known, so each group of draws gives a sample of the error. Such samples miss the
    variance that a rare label brings to the squared scores, so its closed form makes up for what they lack.
    """
    alpha = labels.alpha
    if alpha:
        fisher, missed_variance = label_moments(step, units, None)
        missed_variance.mul_(alpha**2 / labels.samples)
    else:
        fisher = units.zeros()
        missed_variance = units.zeros()
        for direction in labels.exact_directions():
            fisher += units.squares(direction)

    estimate = fisher.clone()
    variance = units.zeros()
    groups = len(labels.residuals)
    for group, residual in enumerate(labels.residuals):
        error = units.zeros()
        for score in labels.scores[group::groups]:
            error.add_(units.squares(score).sub_(fisher), alpha=alpha / labels.samples)
        missed_variance.addcmul_(error, error, value=-1)

        error.add_(second.diagonal(step.positions.rows, residual), alpha=alpha - 1)
        estimate += error
        variance.addcmul_(error, error)

    total_variance = units.sum_over_examples(variance, 2) + units.sum_over_examples(
        missed_variance, 2
    ).clamp_min_(0)
    diagonal = units.sum_over_examples(estimate)
    squares = units.sum_over_examples(estimate.square_(), 2)
    return SignedDiagonals(diagonal, squares, total_variance)


def label_moments(step: Step, units: UnitDiagonals, second: SecondDerivatives | None) -> list[Tensor]:
    """Each example's exact moments over all labels, as tables of `UnitDiagonals`.

    An example's score is a sum over independent positions, whose cumulants add. So with ``f_t`` the Fisher
    of position ``t`` and ``F`` their sum, ``Var(score^2) = sum_t (E score_t^4 - 3 f_t^2) + 2 F^2``.

    Returns:
        The Fisher diagonal, and the variance of one draw of `Score`. If ``second`` is given, the variance of
        one draw of `NegativeHessian` and the covariance of the two estimators follow.
    """
    positions = step.positions
    family = as_exponential(step.family)
    fisher = units.zeros()
    score_variance = units.zeros()
    hessian_tables = [] if second is None else [units.zeros(), units.zeros()]

    def by_example(rows: Tensor, weights: Tensor) -> Tensor:
        """The ``weights`` of at most one row of each example, as a column ``(B, 1)``."""
        examples = (rows // positions.mask.shape[1]).to(fisher.device)
        return fisher.new_zeros(len(fisher)).index_copy_(0, examples, weights.to(fisher))[:, None]

    for rows in positions.one_per_example(positions.counts > 0):
        position_fisher = units.zeros()
        for node in family.cumulants(positions.at(rows)).nodes():
            squares = units.squares(units.pull_back_link(rows, node.vector))
            position_fisher.addcmul_(squares, by_example(rows, node.second))
            if second is not None and second.costs:
                hessian_variance, covariance = hessian_tables
                curvature = second.diagonal(rows, node.vector)
                hessian_variance.addcmul_(curvature.square(), by_example(rows, node.second))
                covariance.addcmul_(curvature.mul_(squares), by_example(rows, node.third), value=-1)
            score_variance.addcmul_(squares.square_(), by_example(rows, node.fourth))
        score_variance.addcmul_(position_fisher, position_fisher, value=-3)
        fisher += position_fisher

    score_variance.addcmul_(fisher, fisher, value=2)
    return [fisher, score_variance, *hessian_tables]


def definiteness_note(metric: BlockDiagonal) -> str:
    """A note on whether an estimate is indefinite, from its eigenvalues or else from its diagonal."""
    matrices = [block.matrix for block in metric.blocks if isinstance(block, DenseBlock)]
    if matrices:
        subject = "eigenvalues"
        values = torch.cat([torch.linalg.eigvalsh(to_float64(matrix)) for matrix in matrices])
        rounding = 64 * torch.finfo(metric.layout.dtype).eps * float(values.abs().max())
    else:
        subject = "diagonal entries"
        values = torch.cat([diagonal.flatten() for diagonal in metric.diagonal().values()])
        rounding = 0.0

    negative = int((values < -rounding).sum())
    if not negative:
        return f"None of the estimate's {subject} is negative, but other draws could give some that are."
    return Phrase(
        "The estimate is indefinite: {finding}. More {samples} make that rarer; {probe} and {score} never "
        "give one.",
        finding=f"{negative:,} of its {len(values):,} {subject} are negative, down to {values.min():.3g}",
    )
