"""Accuracy on demand."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Any

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import Moments
from infometric.core.errors import ArgumentError, check_count
from infometric.core.wording import Phrase
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Assessment, Tally
from infometric.estimators.probe import Probe
from infometric.metric.summary import format_percent
from infometric.model.batches import copy_to, form_of
from infometric.schedules.base import Fixed, LiveStep, Round, Schedule
from infometric.schedules.pool import Pool
from infometric.schedules.steering import Steering

MakeStep = Callable[[Evaluation, int], LiveStep]  # with a number that keys its draws

_LEAST_EXAMPLES = 500  # before a population's spread is believed
_STOPS_EARLY = (
    "Reading stops once there are enough examples. That assumes a random order, and that no rare examples "
    "outweigh those that were read."
)


@dataclass(frozen=True)
class Adaptive:
    """Spend backward passes where the variance is, until the diagonal is within ``rtol``.

    Confident examples get a probe at random, uncertain ones get exact directions, and sequences get more
    probes. An example's passes are settled before its draws, from forward passes, a discarded pilot and
    earlier batches, so the estimate is unbiased. It reads the data once, so a stream will do.

    ``rtol`` bounds the error of the diagonal as a whole, in the Euclidean norm. Small entries may be
    much further off. ``Metric.converged`` says whether the bound was met.

    With ``error="population"`` it stops reading once it has enough, so the data must be shuffled.
    That error is judged by the examples seen: rare ones that would outweigh them all can be missed.
    Otherwise, stopping on the running error leaves a bias of the order of ``rtol**2``.

    Args:
        rtol: The relative error to stay within.
        confidence: How sure to be of that.
        max_passes: The most backward passes for any example, besides a pilot's. None sets no limit.
    """

    rtol: float = 0.05
    confidence: float = 0.95
    max_passes: int | None = None
    any_geometry = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("confidence", self.confidence)):
            if not isinstance(value, Real) or not 0 < float(value) < 1:
                raise ArgumentError(f"{name} must lie between 0 and 1, as 0.05 does for 5%, not {value!r}.")
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    @property
    def target(self) -> float:
        """The root-mean-square error at which the real one is within ``rtol`` with the given confidence.

        The error is nearly normal, and the norm of a normal vector has its heaviest tail when all the
        variance lies in one direction (Szekely and Bakirov, 2003, for a confidence above 0.79).
        """
        return self.rtol / NormalDist().inv_cdf((1 + max(self.confidence, 0.79)) / 2)


def schedule_for(goal: Adaptive, accumulator: Accumulator, engine: Engine, make_step: MakeStep) -> Schedule:
    """The schedule that pursues ``goal``, by the error bars of ``accumulator``."""
    if accumulator.repeatable:
        raise ArgumentError(
            "Adaptive would choose other directions in each product of an implicit metric.\n"
            "Use im.Exact(), whose products cost no more, or im.Probe()."
        )
    if not isinstance(accumulator, Moments) or accumulator.error is None:
        raise ArgumentError(
            "Adaptive steers by error bars, and these settings have none.",
            remedy=Phrase(
                "Use {structure} with {error}, or {probe}.",
                structure=("diagonal", "block", "dense"),
                error=("dataset", "population"),
            ),
        )
    if accumulator.error == "population":
        return _UntilEnough(goal, accumulator)
    return _Pooling(goal, accumulator, Pool(engine), make_step)


class _UntilEnough(Fixed):
    """For a population, more examples help against both kinds of noise, so all get the same few passes."""

    accumulator: Moments

    def __init__(self, goal: Adaptive, accumulator: Moments) -> None:
        super().__init__(Probe(min(2, goal.max_passes or 2)), accumulator)
        self._goal = goal

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            if (
                self.accumulator.weight >= _LEAST_EXAMPLES
                and _bound(self._goal, self.accumulator) <= self._goal.rtol
            ):
                return

    def assess(self, tally: Tally) -> Assessment:
        missed = _missed(self._goal, self.accumulator, "More examples are needed.")
        return Assessment(notes=missed or (_STOPS_EARLY,), converged=not missed)


@dataclass
class _Pooling(Schedule):
    """Holds batches back while they can be pooled, so that their passes go where they matter most."""

    goal: Adaptive
    accumulator: Moments
    pool: Pool
    make_step: MakeStep

    def held(self) -> int:
        return len(self.pool)

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        streamed = not isinstance(batches, Sequence)  # and so may fill the same tensors again
        for batch in batches:
            yield copy_to(batch, None) if streamed and form_of(batch) else batch

    def make_room(self, batch: Any) -> Iterator[Round]:
        if not self.pool.expects(batch):
            yield from self.finish()
        self.pool.live = None  # never two graphs at once

    def take(self, step: LiveStep) -> Iterator[Round]:
        if not self.pool.accepts(step.evaluation):
            yield from self.finish()
        if step.examples:
            self.pool.add(step.evaluation)
        exact_in_one = step.output.values.shape[1] * step.rank <= 1
        del step  # the pool alone says whether its graph is kept
        if self.pool.full or exact_in_one:
            yield from self.finish()

    def finish(self) -> Iterator[Round]:
        if self.pool:
            step = self.make_step(self.pool.whole(), int(self.accumulator.weight))
            steering = Steering(step, self.pool, self.accumulator, self.goal.target, self.goal.max_passes)
            yield Round(step, self.accumulator, steering.tasks())
            self.pool.clear()

    def assess(self, tally: Tally) -> Assessment:
        remedy = Phrase(
            "Raise {max_passes}."
            if self.goal.max_passes
            else "A few examples were noisier than predicted: ask for a smaller rtol, or use {exact}."
        )
        missed = _missed(self.goal, self.accumulator, remedy)
        return Assessment(notes=missed, converged=not missed)


def _bound(goal: Adaptive, accumulator: Moments) -> float:
    """The upper confidence bound on the relative error."""
    signal, variance = accumulator.signal_and_variance()
    error = 0 if variance == 0 else math.sqrt(variance / signal) if signal > 0 else math.inf
    return error * goal.rtol / goal.target


def _missed(goal: Adaptive, accumulator: Moments, remedy: str) -> tuple[str, ...]:
    """A note, if the goal is not met."""
    if (bound := _bound(goal, accumulator)) <= goal.rtol:
        return ()
    asked = f"the error may be {format_percent(bound)}, and {format_percent(goal.rtol)} was asked for"
    return (Phrase("Not converged: {asked}. {remedy}", asked=asked, remedy=remedy),)
