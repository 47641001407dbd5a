"""The one loop: batch, outputs, directions, per-example gradients, sums."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from infometric.accumulate.moments import MomentAccumulator
from infometric.accumulate.products import TangentProducts
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.second_order.derivatives import twice_differentiable
from infometric.engine.tangents import TangentEvaluation
from infometric.estimators.base import SampledLabels, Tally
from infometric.geometry.factors import Geometry
from infometric.run.progress import progress_bar
from infometric.run.pullback import pull_back
from infometric.run.second_order import add_draws
from infometric.run.source import Source
from infometric.schedules.base import LiveStep, Round, Schedule

Pending = Generator[tuple[Any, bool], None, None]  # batches, each with whether it is still to do
Watch = Callable[[LiveStep], None]


@dataclass(frozen=True)
class Loop:
    """One process's sweep over its batches.

    Attributes:
        second_order: Whether the model must be differentiable twice.
        watch: Sees every step that has examples, before the schedule does.
        along: Directions in parameter space, for the forward pass to carry along.
        key: With a batch's number, it keys the draws.
    """

    engine: Engine
    source: Source
    geometry: Geometry
    progress: bool | None = False
    second_order: bool = False
    watch: Watch | None = None
    along: Tensor | None = None
    key: tuple[int, ...] = ()
    tally: Tally = field(default_factory=lambda: defaultdict(float))

    def run(
        self,
        schedule: Schedule,
        resume: Callable[[Iterable[Any]], Pending] | None = None,
        after: Callable[[Any], None] = lambda batch: None,
    ) -> None:
        """Run each batch through the model, and the backward passes that ``schedule`` asks for.

        ``resume`` marks the batches that a checkpoint covers, and ``after`` is called with each in turn.
        """
        batches = (resume or _all_pending)(schedule.read(self.source.batches))
        with (
            self.engine.eval_context(),
            twice_differentiable() if self.second_order else nullcontext(),
            progress_bar(self.source.length, self.progress) as advance,
            closing(batches),
        ):
            for number, (batch, to_do) in enumerate(batches):
                if to_do:
                    _carry_out(schedule.make_room(batch))
                    if not self.engine.runner.is_empty(batch):
                        _carry_out(schedule.take(self._forward(batch, number)))
                after(batch)
                advance()
            _carry_out(schedule.finish())

    def step(self, evaluation: Evaluation, number: int) -> LiveStep:
        """An evaluation, with the random stream that goes with its ``number``."""
        generator = keyed_generator(evaluation.output.values.device, *self.key, number)
        return LiveStep.of(evaluation, self.geometry, generator, self.tally)

    def _forward(self, batch: Any, number: int) -> LiveStep:
        engine, along = self.engine, self.along
        step = self.step(
            Evaluation(engine, batch) if along is None else TangentEvaluation(engine, batch, along), number
        )
        if self.watch and step.examples:
            self.watch(step)
        return step


def _carry_out(rounds: Iterable[Round]) -> None:
    for whole, accumulator, tasks in rounds:
        accumulator.iid_directions &= not whole.geometry.sampled(
            whole.output.values.shape[2:]
        )  # all share the draws
        accumulator.open_batch(whole)
        for step, directions in tasks:
            if isinstance(directions, SampledLabels):
                assert isinstance(accumulator, MomentAccumulator)
                add_draws(step, directions, accumulator)
            elif isinstance(accumulator, TangentProducts):
                assert isinstance(step.evaluation, TangentEvaluation)
                step.evaluation.add_products((d.vector for d in directions.each), *accumulator.totals())
            else:
                keep_whole = accumulator.error == "population"
                pull_back(step, directions, accumulator.update, keep_whole, accumulator.grouping)
            del step, directions  # or their graph would stay alive while the next is made
        accumulator.close_batch(whole.examples)
        whole.tally["examples"] += whole.examples
        whole.tally["positions"] += (positions := int(whole.positions.counts.sum()))
        whole.tally["exact passes"] += positions * whole.rank


def _all_pending(batches: Iterable[Any]) -> Pending:
    """Lazily, so that a shuffling loader draws from the global random state only while that is borrowed."""
    for batch in batches:
        yield batch, True
