"""The loop under `Adaptive`: tell the estimator how the error stands, and say whether it got there."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.core.provenance import Provenance
from infometric.core.summary import format_percent
from infometric.estimators.adaptive import Adaptive
from infometric.estimators.base import Tally
from infometric.estimators.factored import Probe
from infometric.run.sweep import Run
from infometric.structures.accumulator import Accumulator
from infometric.structures.diagonal import DiagonalAccumulator
from infometric.structures.moments import Moments

_LEAST_EXAMPLES = 100  # before a population's spread is believed


@dataclass(frozen=True)
class AdaptiveRun(Run):
    """A run whose estimator reads the running error."""

    estimator: Adaptive

    def sweep(self, accumulator: Accumulator) -> Provenance:
        if not isinstance(accumulator, Moments) or accumulator.error is None:
            raise ArgumentError(
                'Adaptive steers by error bars, and these settings have none.\nUse structure="diagonal" or '
                '"dense" with error="dataset" or "population", or the estimator im.Probe().'
            )
        run = self
        if accumulator.error == "population":
            run = replace(self, source=replace(self.source, batches=self._until_enough(accumulator)))
        provenance = Run.sweep(run, accumulator)
        bound = self._bound(accumulator)
        notes = self._notes(bound, accumulator.error == "population")
        return replace(provenance, converged=bound <= self.estimator.rtol, notes=provenance.notes + notes)

    def feed(self, accumulator: Accumulator, batch: Any, tally: Tally, key: tuple[int, int]) -> None:
        assert isinstance(accumulator, Moments)
        if accumulator.error == "population":  # more examples help against both kinds of noise
            probe = Probe(min(2, self.estimator.max_passes or 2))
            Run.feed(replace(self, estimator=probe), accumulator, batch, tally, key)  # type: ignore[arg-type]
            return
        if not tally["gain"]:
            self._pilot(batch, tally, (key[0], -1 - key[1]))
        super().feed(accumulator, batch, tally, key)
        tally["batches"] += 1
        signal, tally["variance"] = accumulator.signal_and_variance()
        if tally["weight"]:
            tally["signal per weight"] = signal / tally["weight"]
        if tally["predicted"] and tally["gain"]:
            measured = tally["batches"] * tally["variance"] / tally["predicted"]
            tally["gain"] = (tally["pilot gain"] + measured) / (1 + tally["batches"])

    def _pilot(self, batch: Any, tally: Tally, key: tuple[int, int]) -> None:
        """Measure the scale of things with one probe per example, and throw its sums away."""
        scratch = DiagonalAccumulator(self.layout, "dataset")
        counts: Tally = defaultdict(float)
        super().feed(scratch, batch, counts, key)
        signal, variance = scratch.signal_and_variance()
        tally["passes"] += counts["passes"]
        if variance and counts["predicted"]:
            tally["gain"] = tally["pilot gain"] = variance / counts["predicted"]
            tally["signal per weight"] = signal / counts["weight"]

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
            return (
                "Reading stops once there are enough examples, which assumes a random order.",
            ) * population
        remedy = "Raise max_passes." if self.estimator.max_passes else "Shuffle the data, or ask for less."
        return (
            f"Not converged: the error may be {format_percent(bound)}, and {format_percent(rtol)} was asked "
            f"for. {'More examples are needed.' if population else remedy}",
        )
