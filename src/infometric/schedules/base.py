"""The interface between the loop and a schedule, and the schedule of a fixed estimator.

The loop over the data shows each batch to the schedule, which answers with `Round` objects: backward passes
for the loop to run. A `Step` is a batch after its forward pass, and *directions* are the output-space vectors
to backpropagate through it (see `estimators.base`).
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from infometric.accumulate.base import Accumulator
from infometric.core.numerics import cast_like, upcast
from infometric.engine.engine import Evaluation
from infometric.estimators.base import Assessment, Direction, Directions, Estimator, SampledLabels, Step
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Geometry


@dataclass
class StepWithGraph(Step):
    """A `Step` that also has its ``evaluation``, and so the autograd graph to backpropagate through."""

    evaluation: Evaluation

    @classmethod
    def of(cls, evaluation: Evaluation, geometry: Geometry, generator: torch.Generator, tally: Tally) -> Self:
        """The step of a batch that has been evaluated."""
        return cls(
            batch=evaluation.batch,
            output=evaluation.output,
            parameters=evaluation.engine.parameters,
            family=evaluation.engine.runner.family,
            geometry=geometry,
            generator=generator,
            tally=tally,
            evaluation=evaluation,
        )


class Task(NamedTuple):
    """The ``directions`` to backpropagate through one ``step``'s graph."""

    step: StepWithGraph
    directions: Directions | SampledLabels


class Round(NamedTuple):
    """Tasks whose gradients enter an accumulator as one batch.

    Attributes:
        step: All the examples of the round. A task may cover only some of them.
        accumulator: Takes the gradients.
        tasks: The loop finishes each one before it asks for the next.
    """

    step: StepWithGraph
    accumulator: Accumulator
    tasks: Iterable[Task]


def weighted(directions: Directions, weights: NDArray[np.float64]) -> Directions:
    """The directions whose gradients give each example's contribution times its weight, ``(B,)``."""
    if (weights == 1).all():
        return directions
    roots = torch.from_numpy(np.sqrt(weights))

    def scale(direction: Direction) -> Direction:
        vector = upcast(direction.vector)
        return replace(direction, vector=vector * cast_like(roots, vector).view(-1, *[1] * (vector.ndim - 1)))

    return Directions(directions.count, map(scale, directions.iterator))


class ExampleCounts(NamedTuple):
    """The counts of a `Tally` that each round adds to. A round that is a trial must take them back."""

    examples: int
    positions: int
    exact_passes: int

    @classmethod
    def of(cls, tally: Tally) -> Self:
        """The counts so far."""
        return cls(tally.examples, tally.positions, tally.exact_passes)

    def restore(self, tally: Tally) -> None:
        """Set the tally back to these counts."""
        tally.examples, tally.positions, tally.exact_passes = self


class Schedule:
    """Decides, over one sweep through the data, which examples get which backward passes, and when.

    This base class asks for none, which suits a sweep that only observes the forward passes.
    """

    def held(self) -> int:
        """How many of the latest batches are held back, and so are in no sum yet."""
        return 0

    def read(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The batches to run. A schedule may copy them, or stop early."""
        return batches

    def before_forward(self, batch: Any) -> Iterable[Round]:
        """The work to do before a batch's forward pass."""
        return ()

    def after_forward(self, step: StepWithGraph) -> Iterable[Round]:
        """The work to do after a batch's forward pass."""
        return ()

    def finish(self) -> Iterable[Round]:
        """The work that is left after the last batch."""
        return ()

    def assess(self, tally: Tally) -> Assessment:
        """Judge the finished sweep, once the sums of all ranks are in."""
        return Assessment()


@dataclass
class FixedSchedule(Schedule):
    """Gives every batch the directions of the same estimator, straight after its forward pass."""

    estimator: Estimator
    accumulator: Accumulator

    def after_forward(self, step: StepWithGraph) -> Iterable[Round]:
        if step.examples:
            yield Round(step, self.accumulator, [Task(step, self.estimator.directions(step))])

    def assess(self, tally: Tally) -> Assessment:
        return self.estimator.assess(tally)
