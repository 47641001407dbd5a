"""The three ways to differentiate the model. A sweep, which is one pass over the data, uses only one.

A `Task` is the work on one batch. Its ``step`` has the batch, the model's output and the autograd graph. Its
``directions`` come from the estimator: the output-space vectors ``z`` to backpropagate, or for second
derivatives, labels that were drawn from the model. An *accumulator* holds the sums that become the result.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.accumulate.products import TangentProducts
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.second_order.derivatives import twice_differentiable
from infometric.engine.tangents import TangentEvaluation
from infometric.estimators.base import Directions, SampledLabels
from infometric.run.pullback import pull_back
from infometric.run.second_order import add_sampled_labels
from infometric.schedules.base import Task


class Differentiation:
    """The usual way: per-example gradients by reverse-mode autodiff. The subclasses are the other two."""

    def context(self) -> AbstractContextManager[None]:
        """The context that the whole sweep runs in."""
        return nullcontext()

    def evaluate(self, engine: Engine, batch: Any) -> Evaluation:
        """Run a batch's forward pass."""
        return Evaluation(engine, batch)

    def accumulate(self, task: Task, accumulator: Accumulator) -> None:
        """Run a task's backward passes, and add what they give to the accumulator."""
        # The variance across examples squares each one's whole diagonal, which needs all its directions.
        prefer_one_chunk = accumulator.error == "population"
        directions = cast(Directions, task.directions)
        pull_back(
            task.step,
            directions,
            accumulator.update,
            prefer_one_chunk,
            accumulator.grouping,
            check_finite=not accumulator.checks_finite,
        )


class SecondOrder(Differentiation):
    """For the estimators that take the log-likelihood's second derivatives: `NegativeHessian`, `Mixed`."""

    def context(self) -> AbstractContextManager[None]:
        return twice_differentiable()

    def accumulate(self, task: Task, accumulator: Accumulator) -> None:
        if task.step.positions.counts.any():  # otherwise every prediction is masked, and has no label
            labels = cast(SampledLabels, task.directions)
            add_sampled_labels(task.step, labels, cast(MomentAccumulator, accumulator))


@dataclass(frozen=True)
class ForwardMode(Differentiation):
    """The matrix times some vectors ``v``, by forward-mode autodiff, which forms no per-example gradient.

    With ``J`` the Jacobian of the output, each direction adds ``J^T z (z . J v)`` to ``products``.
    """

    products: TangentProducts

    def evaluate(self, engine: Engine, batch: Any) -> Evaluation:
        return TangentEvaluation(engine, batch, self.products.rows)

    def accumulate(self, task: Task, accumulator: Accumulator) -> None:
        vectors = (direction.vector for direction in cast(Directions, task.directions).iterator)
        evaluation = cast(TangentEvaluation, task.step.evaluation)
        product_sums, quadratic_form_sums = self.products.totals()
        evaluation.add_products(vectors, product_sums, quadratic_form_sums)  # adds to both in place


def differentiation_for(accumulator: Accumulator, second_order: bool) -> Differentiation:
    """The way to fill an accumulator, from an estimator that takes second derivatives or not."""
    if isinstance(accumulator, TangentProducts):
        return ForwardMode(accumulator)
    return SecondOrder() if second_order else Differentiation()
