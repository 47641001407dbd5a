"""The backward passes of `NegativeHessian` and `Mixed`, and of the closed forms for their variance.

The estimate is ``alpha * F1 + (1 - alpha) * (F - delta . H)``, as in ``estimators/hessian.py``:

- ``F1`` is the mean of the squared scores (gradients of the log-likelihood) at labels drawn from the model.
- ``F`` is the exact Fisher.
- ``delta`` is a label's residual, such as ``one_hot(label) - p``.
- ``H`` holds the Hessians of the natural parameters, such as the logits, with respect to the weights.

A *table* is a tensor ``(examples, units)`` with one example's diagonal in each row, compressed by
`UnitDiagonals`. A *position* is one prediction within an example, such as a token, and ``rows`` are indices
of positions in the flattened batch. A *direction* is an output-space vector to backpropagate.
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
from infometric.estimators.hessian import label_moment_passes
from infometric.geometry.families.lookup import as_exponential
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock
from infometric.run.pullback import pull_back
from infometric.schedules.base import StepWithGraph

_EIGENVALUE_ROUNDING = 64  # an eigenvalue within this many epsilons of zero, relative to the largest, is zero


def add_sampled_labels(step: StepWithGraph, labels: SampledLabels, accumulator: MomentAccumulator) -> None:
    """Add one batch's estimate at the drawn ``labels`` to the accumulator."""
    units = UnitDiagonals(step.evaluation)
    rows = step.positions.rows
    check_custom_functions(step.evaluation, rows)
    derivatives = SecondDerivatives(units, rows)

    first_order_passes = label_moment_passes(step) if labels.alpha else step.exact_passes
    passes = first_order_passes + len(labels.residuals) * derivatives.passes
    labels.require_passes(passes, derivatives.costs)
    step.tally.passes += (passes + len(labels.scores)) * step.examples
    if labels.alpha or derivatives.costs:  # the costs are empty if H is zero on the diagonal
        step.tally.noisy_diagonals += 1

    accumulator.add_diagonals(_diagonals(step, labels, units, derivatives))
    for layout, matrix in accumulator.matrices():
        _add_to_matrix(step, labels, derivatives, layout, matrix)


def _add_to_matrix(
    step: StepWithGraph, labels: SampledLabels, derivatives: SecondDerivatives, layout: Layout, matrix: Tensor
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
    for index, row in enumerate(derivatives.hessian(step.positions.rows, half_residual, list(layout.shapes))):
        row = row.to(matrix.device)
        matrix[index] += row
        matrix[:, index] += row
    step.tally.passes += layout.size * step.examples


def _diagonals(
    step: Step, labels: SampledLabels, units: UnitDiagonals, derivatives: SecondDerivatives
) -> SignedDiagonals:
    """The batch's diagonal and its variance.

    The drawn labels come in groups, one for each of ``labels.residuals``. The exact diagonal is known, so
    each group gives a sample of the error. These samples understate the variance of ``F1`` if a rare label
    was not drawn. ``missed_variance`` is the closed form of that variance, minus what the samples show of
    it, and is added where it is positive.
    """
    alpha = labels.alpha
    if alpha:
        fisher, missed_variance = label_moments(step, units, derivatives=None)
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

        error.add_(derivatives.diagonal(step.positions.rows, residual), alpha=alpha - 1)
        estimate += error
        variance.addcmul_(error, error)

    total_variance = units.sum_over_examples(variance, power=2)
    total_variance += units.sum_over_examples(missed_variance, power=2).clamp_min_(0)
    diagonal = units.sum_over_examples(estimate)
    squares = units.sum_over_examples(estimate.square_(), power=2)
    return SignedDiagonals(diagonal, squares, total_variance)


def label_moments(step: Step, units: UnitDiagonals, derivatives: SecondDerivatives | None) -> list[Tensor]:
    """Each example's exact moments over all labels, as tables of `UnitDiagonals`.

    An example's score is a sum over independent positions, whose cumulants add. So with ``f_t`` the Fisher
    of position ``t`` and ``F`` their sum, ``Var(score^2) = sum_t (E score_t^4 - 3 f_t^2) + 2 F^2``.

    Returns:
        The Fisher diagonal, and the variance of one draw of `Score`. With ``derivatives`` there are two more
        tables: the variance of one draw of `NegativeHessian`, and the covariance of the two estimators.
    """
    positions = step.positions
    family = as_exponential(step.family)
    fisher = units.zeros()
    score_variance = units.zeros()
    hessian_tables = [] if derivatives is None else [units.zeros(), units.zeros()]

    def by_example(rows: Tensor, weights: Tensor) -> Tensor:
        """The ``weights`` of the positions ``rows``, at most one per example, as ``(examples, 1)``."""
        examples = (rows // positions.mask.shape[1]).to(fisher.device)
        return fisher.new_zeros(len(fisher)).index_copy_(0, examples, weights.to(fisher))[:, None]

    for rows in positions.one_per_example(positions.counts > 0):
        position_fisher = units.zeros()
        # A sum over the nodes is an expectation over labels. For a classifier, each node is one label.
        # `node.second`, `node.third` and `node.fourth` are its weights in the moments of those orders.
        for node in family.cumulants(positions.at(rows)).nodes():
            squares = units.squares(units.pull_back_link(rows, node.vector))
            position_fisher.addcmul_(squares, by_example(rows, node.second))
            if derivatives is not None and derivatives.costs:
                hessian_variance, covariance = hessian_tables
                curvature = derivatives.diagonal(rows, node.vector)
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
        rounding = _EIGENVALUE_ROUNDING * torch.finfo(metric.layout.dtype).eps * float(values.abs().max())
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
