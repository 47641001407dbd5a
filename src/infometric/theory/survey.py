"""A pass over the data that draws nothing, and adds up closed forms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from infometric.core.errors import DataError, ModelError, check_count
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.second_order.custom import check_custom_functions
from infometric.engine.second_order.derivatives import twice_differentiable
from infometric.estimators.base import Step
from infometric.estimators.hessian import require_passes
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_family
from infometric.model.outputs import Forward
from infometric.run.progress import progress_bar
from infometric.run.source import as_source
from infometric.theory.parts import Parts


class Survey:
    """A model and its data. The arguments are those of `variance`.

    Attributes:
        engine: The model.
        source: The data.
        max_passes: The limit on backward passes per batch.
        examples: How many examples the last pass saw.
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
    ) -> None:
        if max_passes is not None:
            check_count("max_passes", max_passes)
        self.source = as_source(data, batch_size)
        self.engine = Engine(model, as_family(family), params, forward, self.source.batch_first)
        self.max_passes, self._progress, self.examples = max_passes, progress, 0

    def total(self, measure: Callable[[Step], Iterable[Parts]], second: bool) -> Parts:
        """The sum of what ``measure`` finds on each batch, with ``second`` derivatives or without."""
        found: list[Parts] = []

        def add(step: Step) -> None:
            for parts in measure(step):
                found[:] = [found[0].add_(parts) if found else parts]

        self.visit(add, second)
        return found[0]

    def visit(self, action: Callable[[Step], None], second: bool) -> None:
        """Run each batch in which a position counts through the model, and hand it to ``action``."""
        self.examples, counted = 0, False
        with self.engine.borrow(), twice_differentiable() if second else nullcontext():
            for step in self._steps():
                self.examples += step.evaluation.examples
                if passes := step.exact_passes:
                    require_passes("The closed form", passes, self.max_passes)
                    if second:
                        check_custom_functions(step.evaluation, step.positions.mask.flatten().nonzero()[:, 0])
                    action(step)
                    counted = True
        if not counted:
            raise DataError(
                "The data has no examples, or all their positions are masked.\n"
                "If it is a generator, it may have been used up: make a new one."
            )
        if not any(self.engine.paths.values()):
            raise ModelError(
                "The output depends on none of the selected parameters, as far as autograd can see.\n"
                "Check params, and look for torch.no_grad() or .detach() in the model's forward."
            )

    def _steps(self) -> Iterator[Step]:
        family = self.engine.call.family
        with progress_bar(self.source.length, self._progress) as advance:
            for batch in self.source.batches:
                evaluation = Evaluation(self.engine, batch)
                if evaluation.examples:
                    step = Step(evaluation, family, family, torch.Generator(), defaultdict(float))
                    _ = evaluation.plan  # which checks that the examples do not interact
                    yield step
                advance()
