"""The seam between the loop and a schedule, and the plainest schedule."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from infometric.accumulate.base import Accumulator
from infometric.engine.engine import Evaluation
from infometric.estimators.base import Assessment, Directions, Estimator, SampledLabels, Step, Tally
from infometric.geometry.factors import Geometry


@dataclass
class LiveStep(Step):
    """A step with the ``evaluation`` behind it, through which vectors can be pulled back."""

    evaluation: Evaluation

    @classmethod
    def of(cls, evaluation: Evaluation, geometry: Geometry, generator: torch.Generator, tally: Tally) -> Self:
        """The step of an evaluation."""
        engine = evaluation.engine
        seen = evaluation.batch, evaluation.output, engine.parameters, engine.runner.family
        return cls(*seen, geometry, generator, tally, evaluation)


class Task(NamedTuple):
    """Backward passes for the loop to run."""

    step: LiveStep
    directions: Directions | SampledLabels


class Round(NamedTuple):
    """Examples that enter the sums as one batch. Each task is done before the next is asked for."""

    step: LiveStep
    accumulator: Accumulator
    tasks: Iterable[Task]


class Schedule:
    """Decides, over one sweep, which examples get which backward passes, and when. This one gives none."""

    def held(self) -> int:
        """How many of the latest batches are in no sum yet."""
        return 0

    def read(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The batches to run."""
        return batches

    def make_room(self, batch: Any) -> Iterable[Round]:
        """What to do before a batch's forward pass."""
        return ()

    def take(self, step: LiveStep) -> Iterable[Round]:
        """What to do after it."""
        return ()

    def finish(self) -> Iterable[Round]:
        """What is left to do after the last batch."""
        return ()

    def assess(self, tally: Tally) -> Assessment:
        """Judge the finished sweep, once the sums of all ranks are in."""
        return Assessment()


@dataclass
class FixedSchedule(Schedule):
    """Every batch gets the same estimator, at once."""

    estimator: Estimator
    accumulator: Accumulator

    def take(self, step: LiveStep) -> Iterable[Round]:
        if step.examples:
            yield Round(step, self.accumulator, [Task(step, self.estimator.directions(step))])

    def assess(self, tally: Tally) -> Assessment:
        return self.estimator.assess(tally)
