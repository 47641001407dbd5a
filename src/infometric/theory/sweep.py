"""A sweep (one pass over the data) that evaluates closed forms on each batch, and draws no labels.

A *step* is one batch after its forward pass. A *position* is one prediction of an example, such as a token.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from infometric.core.errors import DataError, ModelError, check_count
from infometric.engine.engine import Engine
from infometric.engine.second_order.custom import check_custom_functions
from infometric.estimators.base import require_passes
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_exponential
from infometric.model.runner import Forward
from infometric.run.differentiation import Differentiation, SecondOrder
from infometric.run.loop import Loop
from infometric.run.source import as_source
from infometric.schedules.base import Schedule, StepWithGraph
from infometric.theory.components import VarianceComponents


class ClosedFormSweep:
    """Runs a model on each batch of its data, and hands the batch to a function.

    The arguments are those of `infometric.variance`. The ``seed`` is that of each step's random generator.

    Attributes:
        source: The batches.
        family: The output distribution.
        engine: The model and its selected parameters.
        max_passes: The most backward passes that one batch may take; None for no limit.
        examples: The number of examples in the latest sweep.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        family: str | ExponentialFamily,
        params: str | Sequence[str] | None,
        forward: Forward | None,
        batch_size: int | None = None,
        max_passes: int | None = None,
        progress: bool | None = False,
        seed: int = 0,
    ) -> None:
        if max_passes is not None:
            check_count("max_passes", max_passes)
        self.source = as_source(data, batch_size, has_forward=forward is not None)
        self.family = as_exponential(family)
        self.engine = Engine(model, self.family, params, forward, self.source.batch_first)
        self.max_passes = max_passes
        self.examples = 0
        self._progress = progress
        self._seed = seed

    def cache_data(self) -> None:
        """Load data that can be read only once, such as a generator, so that it can be swept again."""
        if not self.source.replayable:
            self.source = replace(self.source, batches=list(self.source.batches))

    def sum_components(
        self, measure: Callable[[StepWithGraph], Iterable[VarianceComponents]], *, second_order: bool
    ) -> VarianceComponents:
        """The sum of all components that ``measure`` yields on the batches. See `for_each_batch`."""
        total: VarianceComponents | None = None

        def add_batch(step: StepWithGraph) -> None:
            nonlocal total
            for components in measure(step):
                if total is None:
                    total = components
                else:
                    total.add_(components)

        self.for_each_batch(add_batch, second_order=second_order)
        assert total is not None
        return total

    def for_each_batch(self, action: Callable[[StepWithGraph], None], *, second_order: bool) -> None:
        """Call ``action`` on each batch that has at least one unmasked position.

        With ``second_order``, the model is run so that its output can be differentiated twice.
        """
        self.examples = 0
        has_positions = False

        def visit(step: StepWithGraph) -> None:
            nonlocal has_positions
            self.examples += step.examples
            passes = step.exact_passes
            step.evaluation.check_and_plan()  # raises if the examples of the batch interact
            if not passes:
                return

            require_passes("The closed form", self.max_passes, passes)
            if second_order:
                check_custom_functions(step.evaluation, step.positions.rows)
            action(step)
            has_positions = True

        differentiation = SecondOrder() if second_order else Differentiation()
        loop = Loop(
            self.engine,
            self.source,
            geometry=self.family,
            progress=self._progress,
            differentiation=differentiation,
            watch=visit,
            key=(self._seed,),
        )
        loop.run(Schedule())  # the base class asks for no backward passes; `visit` does all the work

        if not has_positions:
            raise DataError(
                "The data has no examples, or all their positions are masked.\n"
                "If it is a generator, it may have been used up: make a new one."
            )
        if not any(self.engine.paths.values()):
            raise ModelError(
                "The output depends on none of the selected parameters, as far as autograd can see.\n"
                "Check params, and look for torch.no_grad() or .detach() in the model's forward."
            )


def unmasked_examples(step: StepWithGraph) -> list[int]:
    """The indices of the batch's examples that have at least one unmasked position."""
    return step.positions.counts.nonzero()[:, 0].tolist()
