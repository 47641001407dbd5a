"""The loop over the data that every computation shares: from each batch to its gradients' sums.

The loop runs the forward passes. A `Schedule` decides which backward passes follow, a `Differentiation` runs
them, and an accumulator sums what they give. A *step* is a batch after its forward pass, and a *sweep* is one
pass over all the batches.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Geometry
from infometric.run.differentiation import Differentiation
from infometric.run.progress import progress_bar
from infometric.run.source import Source
from infometric.schedules.base import Round, Schedule, StepWithGraph

#: Batches, each with whether it still has to be run. One that a checkpoint covers does not.
PendingBatches = Generator[tuple[Any, bool], None, None]

#: A callback that sees each batch after its forward pass.
Watch = Callable[[StepWithGraph], None]


def _all_pending(batches: Iterable[Any]) -> PendingBatches:
    """Mark all batches as pending. It starts lazily, so a loader shuffles only once the RNG is protected."""
    for batch in batches:
        yield batch, True


@dataclass(frozen=True)
class Loop:
    """One process's sweep over its batches.

    Attributes:
        engine: The model and its selected parameters.
        source: The batches.
        geometry: Gives the matrix over the model's outputs. For the Fisher, it is the output distribution.
        progress: Whether to show a progress bar; None shows one on a long run in a terminal.
        differentiation: How to run the forward and backward passes.
        watch: Is called with every step that has examples, before the schedule sees it.
        key: Selects the random streams, together with each batch's index.
        tally: The counts, which the loop adds to.
    """

    engine: Engine
    source: Source
    geometry: Geometry
    progress: bool | None = False
    differentiation: Differentiation = field(default_factory=Differentiation)
    watch: Watch | None = None
    key: tuple[int, ...] = ()
    tally: Tally = field(default_factory=Tally)

    def run(
        self,
        schedule: Schedule,
        resume: Callable[[Iterable[Any]], PendingBatches] | None = None,
        after: Callable[[Any], None] = lambda batch: None,
    ) -> None:
        """Run each batch through the model, and then the backward passes that ``schedule`` asks for.

        Args:
            schedule: Decides on the backward passes.
            resume: Marks the batches that a checkpoint already covers.
            after: Is called with each batch once it is done or skipped.
        """
        mark_pending = resume or _all_pending
        with (
            self.engine.eval_context(),
            self.differentiation.context(),
            progress_bar(self.source.length, self.progress) as advance,
            closing(mark_pending(self._prepared(schedule.read(self.source.batches), advance))) as batches,
        ):
            for index, (batch, is_pending) in enumerate(batches):
                if is_pending:
                    self._run_batch(schedule, batch, index)
                after(batch)
            self._run_rounds(schedule.finish())

    def step(self, evaluation: Evaluation, index: int) -> StepWithGraph:
        """The step of an evaluation, with the random stream of the batch ``index``."""
        generator = keyed_generator(evaluation.output.values.device, *self.key, index)
        return StepWithGraph.of(evaluation, self.geometry, generator, self.tally)

    def _prepared(self, batches: Iterable[Any], advance: Callable[[], None]) -> Iterable[Any]:
        """The batches to run. A packed one may become several, and progress counts it once."""
        for batch in batches:
            yield from self.engine.runner.prepare(batch)
            advance()

    def _run_batch(self, schedule: Schedule, batch: Any, index: int) -> None:
        self._run_rounds(schedule.before_forward(batch))
        if not self.engine.runner.is_empty(batch):
            # The step gets no name here, so that the schedule alone decides how long its graph lives.
            self._run_rounds(schedule.after_forward(self._forward(batch, index)))

    def _forward(self, batch: Any, index: int) -> StepWithGraph:
        step = self.step(self.differentiation.evaluate(self.engine, batch), index)
        if self.watch and step.examples:
            self.watch(step)
        return step

    def _run_rounds(self, rounds: Iterable[Round]) -> None:
        for step, accumulator, tasks in rounds:
            # If the matrix over the outputs is itself sampled, all backward passes share those draws.
            if self.geometry.is_sampled(step.output.values.shape[2:]):
                accumulator.iid_directions = False

            accumulator.open_batch(step)
            for task in tasks:
                self.differentiation.accumulate(task, accumulator)
                del task  # or its graph would stay alive while the next is made
            accumulator.close_batch(step.examples)

            positions = int(step.positions.counts.sum())  # the predictions that count, such as tokens
            self.tally.examples += step.examples
            self.tally.positions += positions
            self.tally.exact_passes += positions * step.rank
