"""The loop under `Adaptive`: tell the estimator how the error stands, and say whether it got there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from infometric.accumulate.base import Accumulator
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.moments import Moments
from infometric.core.errors import ArgumentError
from infometric.core.provenance import Provenance
from infometric.engine.engine import Evaluation
from infometric.estimators.base import Term
from infometric.estimators.probe import Probe
from infometric.metric.summary import format_percent
from infometric.model.batches import copy_to, form_of
from infometric.run.loop import Run
from infometric.run.state import State
from infometric.schedules.adaptive import Adaptive
from infometric.schedules.steering import Reading, Steered

_LEAST_EXAMPLES = 500  # before a population's spread is believed
_STOPS_EARLY = (
    "Reading stops once there are enough examples. That assumes a random order, and that no rare examples "
    "outweigh those that were read."
)


@dataclass(frozen=True)
class AdaptiveRun(Run):
    """A run whose estimator reads the running error."""

    estimator: Adaptive

    def sweep(self, accumulator: Accumulator) -> Provenance:
        if not isinstance(accumulator, Moments) or accumulator.error is None:
            raise ArgumentError(
                'Adaptive steers by error bars, and these settings have none.\nUse structure="diagonal", '
                '"block" or "dense" with error="dataset" or "population", or the estimator im.Probe().'
            )
        run = self
        if accumulator.error == "population":
            run = replace(self, source=replace(self.source, batches=self._until_enough(accumulator)))
        provenance = Run.sweep(run, accumulator)
        bound = self._bound(accumulator)
        notes = self._notes(bound, accumulator.error == "population")
        return replace(provenance, converged=bound <= self.estimator.rtol, notes=provenance.notes + notes)

    def feed(self, state: State, batch: Any, rank: int, index: int) -> None:
        """Hold batches back while they can be pooled, so that their passes go where they matter most."""
        if state.accumulator.error == "population":  # more examples help against both kinds of noise
            probe = Probe(min(2, self.estimator.max_passes or 2))
            self._add(state, Evaluation(self.engine, batch), probe, (rank, index))
            return
        pool = state.pool
        if not pool.expects(batch):
            self.flush(state, rank)
        pool.live = None  # never two graphs at once
        if not isinstance(self.source.batches, Sequence) and form_of(batch):
            batch = copy_to(batch, None)  # a stream may fill the same tensors again
        evaluation = Evaluation(self.engine, batch)
        if not pool.accepts(evaluation):
            self.flush(state, rank)
        if evaluation.examples:
            pool.add(evaluation)
        shape = evaluation.output.values.shape
        del evaluation  # the pool alone says whether its graph is kept
        if pool.full or shape[1] * self.geometry.rank(shape[2:]) <= 1:  # or one pass is exact
            self.flush(state, rank)

    def flush(self, state: State, rank: int) -> None:
        assert isinstance(state.accumulator, Moments)
        if state.pool:
            steered = Steered(self.estimator, state.pool, state.accumulator.signal_and_variance, self._trial)
            self._add(state, state.pool.whole(), steered, (rank, int(state.tally["examples"])))
            state.pool.clear()

    def _trial(self, terms: Iterator[Term]) -> Reading:
        scratch = DiagonalAccumulator(self.layout, "dataset")
        for term in terms:
            scratch.update(term)
            del term  # or it would stay alive while the next is computed
        return scratch.signal_and_variance()

    def _until_enough(self, accumulator: Moments) -> Iterator[Any]:
        for batch in self.source.batches:
            yield batch
            if accumulator.weight >= _LEAST_EXAMPLES and self._bound(accumulator) <= self.estimator.rtol:
                return

    def _bound(self, accumulator: Moments) -> float:
        """The upper confidence bound on the relative error."""
        signal, variance = accumulator.signal_and_variance()
        error = 0 if variance == 0 else math.sqrt(variance / signal) if signal > 0 else math.inf
        return error * self.estimator.rtol / self.estimator.target

    def _notes(self, bound: float, population: bool) -> tuple[str, ...]:
        rtol = self.estimator.rtol
        if bound <= rtol:
            return (_STOPS_EARLY,) if population else ()
        if population:
            remedy = "More examples are needed."
        elif self.estimator.max_passes:
            remedy = "Raise max_passes."
        else:
            remedy = "A few examples were noisier than predicted: ask for a smaller rtol, or use im.Exact()."
        asked = f"the error may be {format_percent(bound)}, and {format_percent(rtol)} was asked for"
        return (f"Not converged: {asked}. {remedy}",)
