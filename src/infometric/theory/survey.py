"""Add up closed forms over the loop's steps, with nothing drawn."""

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
from infometric.model.outputs import Forward
from infometric.run.differentiation import Differentiation, SecondOrder
from infometric.run.loop import Loop
from infometric.run.source import as_source
from infometric.schedules.base import LiveStep, Schedule
from infometric.theory.parts import Parts


class Survey:
    """A model and its data, by the arguments of `variance`. ``examples`` counts those of the last pass."""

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
        self.source, self.family, self._seed = as_source(data, batch_size), as_exponential(family), seed
        self.engine = Engine(model, self.family, params, forward, self.source.batch_first)
        self.max_passes, self._progress, self.examples = max_passes, progress, 0

    def keep_data(self) -> None:
        """Hold data that can be read only once, for several passes."""
        if not self.source.replayable:
            self.source = replace(self.source, batches=list(self.source.batches))

    def total(self, measure: Callable[[LiveStep], Iterable[Parts]], second: bool) -> Parts:
        """The sum of what ``measure`` finds on each batch, with ``second`` derivatives or without."""
        found: list[Parts] = []

        def add(step: LiveStep) -> None:
            for parts in measure(step):
                found[:] = [found[0].add_(parts) if found else parts]

        self.visit(add, second)
        return found[0]

    def visit(self, action: Callable[[LiveStep], None], second: bool) -> None:
        """Hand each batch in which a position counts to ``action``."""
        self.examples, counted = 0, False

        def watch(step: LiveStep) -> None:
            nonlocal counted
            self.examples += step.examples
            passes, _ = (
                step.exact_passes,
                step.evaluation.check_and_plan(),
            )  # which checks that examples do not interact
            if passes:
                require_passes("The closed form", self.max_passes, passes)
                if second:
                    check_custom_functions(step.evaluation, step.positions.rows)
                action(step)
                counted = True

        differentiation = SecondOrder() if second else Differentiation()
        loop = Loop(
            self.engine, self.source, self.family, self._progress, differentiation, watch, (self._seed,)
        )
        loop.run(Schedule())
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
