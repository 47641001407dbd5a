"""The `VarianceComponents` of a data set, for the estimators that draw labels and for `Probe`.

A ``pairing`` of None selects the diagonal, which is computed a batch at a time in memory linear in the
parameters. With a `Pairing`, the dense matrix's components are computed one example at a time.

A *step* is one batch after its forward pass, and a *position* is one prediction of an example. The Fisher of
a position's outputs is a sum of outer products of *columns*. `Probe` gives some columns a backward pass each,
and sums the others with random signs into a *probe* (see `infometric.estimators.probe`).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.engine.second_order.derivatives import SecondDerivatives, flat_gradient
from infometric.engine.second_order.units import UnitDiagonals
from infometric.estimators.base import require_passes
from infometric.estimators.hessian import label_moment_passes
from infometric.estimators.probe import PassAssignment, assign_passes
from infometric.geometry.factors import ExplicitFactor
from infometric.geometry.softmax import SoftmaxFactor
from infometric.run.second_order import label_moments
from infometric.schedules.base import StepWithGraph
from infometric.theory.components import VarianceComponents
from infometric.theory.expansion import components_at, expand_example, unmasked_outputs
from infometric.theory.pairing import Pairing
from infometric.theory.sweep import ClosedFormSweep, unmasked_examples


def label_components(
    sweep: ClosedFormSweep, pairing: Pairing | None, *, second_order: bool
) -> VarianceComponents:
    """The components of `Score` on a data set, and with ``second_order`` those of `NegativeHessian` too."""
    layout = sweep.engine.layout
    if pairing is not None:
        pairing.check_memory(layout.size, layout.device)

    def measure(step: StepWithGraph) -> Iterator[VarianceComponents]:
        if pairing is None:
            yield diagonal_label_components(step, sweep.max_passes, second_order=second_order)[0]
            return

        passes = label_moment_passes(step)
        if second_order:
            passes *= 1 + layout.size  # one more for each row of a Hessian
        require_passes("The closed form", sweep.max_passes, passes)
        for example in unmasked_examples(step):
            yield components_at(
                expand_example(step, example, second_order=second_order), pairing, second_order=second_order
            )

    return sweep.sum_components(measure, second_order=second_order)


def diagonal_label_components(
    step: StepWithGraph, max_passes: int | None, *, second_order: bool
) -> tuple[VarianceComponents, SecondDerivatives | None]:
    """The components of `Score` for the diagonal of one batch.

    With ``second_order`` they include those of `NegativeHessian`, and the batch's `SecondDerivatives` is
    returned too, which knows how many passes each parameter takes.
    """
    passes = label_moment_passes(step)
    require_passes("The closed form", max_passes, passes)

    units = UnitDiagonals(step.evaluation)
    derivatives = None
    if second_order:
        derivatives = SecondDerivatives(units, step.positions.rows)
        passes *= 1 + derivatives.passes
        require_passes("The variance of NegativeHessian", max_passes, passes, derivatives.costs)

    fisher, *variances = label_moments(step, units, derivatives)
    return _batch_components(units, fisher, variances), derivatives


def probe_components(sweep: ClosedFormSweep, pairing: Pairing | None, passes: int) -> VarianceComponents:
    """The components of ``Probe(passes)`` on a data set."""
    layout = sweep.engine.layout
    if pairing is not None:
        pairing.check_memory(layout.size, layout.device)

    def measure(step: StepWithGraph) -> Iterator[VarianceComponents]:
        if pairing is None:
            yield _diagonal_probe_components(step, passes)
            return
        for example in unmasked_examples(step):
            yield _dense_probe_components(step, example, passes, pairing)

    return sweep.sum_components(measure, second_order=False)


def _diagonal_probe_components(step: StepWithGraph, passes: int) -> VarianceComponents:
    """The components of ``Probe(passes)`` for the diagonal of one batch.

    An element of a probe's gradient is ``g = sum_k sign_k w_k``, where ``w_k`` is that element's gradient for
    the ``k``-th column that is probed. The columns that are taken exactly add no variance, and

        Var(g^2) = 4 sum_{k<l} w_k^2 w_l^2.
    """
    units = UnitDiagonals(step.evaluation)
    fisher = units.zeros()
    variance = units.zeros()

    for assignment in assign_passes(step, examples=step.positions.counts > 0, columns=passes - 1, probes=1):
        earlier_squares = units.zeros()
        for rows, vectors, is_probed in _factor_columns(step, assignment):
            squares = units.squares(step.positions.assemble([(rows, vectors)]))
            fisher += squares
            if is_probed:
                variance.addcmul_(earlier_squares, squares, value=4 / assignment.probes)
                earlier_squares += squares

    return _batch_components(units, fisher, [variance])


def _dense_probe_components(
    step: StepWithGraph, example: int, passes: int, pairing: Pairing
) -> VarianceComponents:
    """The components of ``Probe(passes)`` for the dense matrix of one example.

    A probe's gradient is ``g = sum_m sign_m w_m``, where ``w_m (P,)`` is the gradient for the ``m``-th column
    that is probed. With ``S = sum_m w_m w_m^T``,

        Cov(g_i g_j, g_k g_l) = S_ik S_jl + S_il S_jk - 2 sum_m w_mi w_mj w_mk w_ml.
    """
    outputs = unmasked_outputs(step, example)
    parameters = list(step.parameters.values())
    is_this_example = torch.arange(step.examples, device="cpu") == example
    (assignment,) = assign_passes(step, is_this_example, columns=passes - 1, probes=1)

    mask = step.positions.mask[example]
    output_index = mask.cumsum(0) - 1  # where each position lies in `outputs`, which skips the masked ones

    gradient_rows = []
    probed_flags = []
    for rows, vectors, is_probed in _factor_columns(step, assignment):
        # A row's index is example * len(mask) + position.
        position_outputs = outputs[output_index[rows % len(mask)]]
        gradient_rows.append(to_float64(flat_gradient(position_outputs, parameters, vectors)))
        probed_flags.append(is_probed)

    gradients = torch.stack(gradient_rows)
    fisher = gradients.T @ gradients
    probed = gradients[torch.tensor(probed_flags, device=gradients.device)]
    weights = probed.new_ones(len(probed))
    covariance = pairing.normal_covariance(probed.T @ probed) - 2 * pairing.fourth_moment(weights, probed)
    return VarianceComponents(fisher, pairing.product(fisher, fisher), covariance / max(1, assignment.probes))


def _factor_columns(step: StepWithGraph, assignment: PassAssignment) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """The columns of the examples in an ``assignment``, position by position.

    Yields:
        The rows (indices among all the batch's positions) of one position in each example, the column at
        each of them, and whether `Probe` gives the column a random sign rather than a pass of its own.
    """
    rank = step.family.rank(step.positions.event)
    for rows in step.positions.one_per_example(assignment.examples):
        factor = step.family.factor(step.positions.at(rows))
        assert isinstance(factor, ExplicitFactor | SoftmaxFactor)
        if assignment.columns:
            for column in factor.columns(min(assignment.columns, rank)):
                yield rows, column, False
        if assignment.probes:
            for column in factor.probe_terms(assignment.columns):
                yield rows, column, True


def _batch_components(units: UnitDiagonals, fisher: Tensor, variances: list[Tensor]) -> VarianceComponents:
    """Sum tables of ``units``, which have a row for each example, over a batch.

    ``variances`` has a table for ``first_order_variance`` and, if they are known, for ``hessian_variance``
    and ``cross_covariance``.
    """
    fisher_sum = units.sum_over_examples(fisher)
    squares_sum = units.sum_over_examples(fisher.square(), power=2)
    variance_sums = [units.sum_over_examples(table, power=2) for table in variances]
    return VarianceComponents(fisher_sum, squares_sum, *variance_sums)
