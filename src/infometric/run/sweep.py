"""The one loop: batch, outputs, directions, per-example gradients, sums."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from infometric.core.errors import ArgumentError, DataError, ErrorBarWarning, ModelError
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Estimator, Step, Tally
from infometric.geometry.factors import Geometry
from infometric.run.progress import progress_bar
from infometric.run.source import Source
from infometric.structures.accumulator import Accumulator


@dataclass(frozen=True)
class Run:
    """Everything that a sweep over the data needs but the structure."""

    engine: Engine
    source: Source
    geometry: Geometry
    estimator: Estimator
    error: ErrorMode = None
    seed: int = 0
    progress: bool | None = None
    kind: str = "Fisher"

    @property
    def layout(self) -> Layout:
        """The selected parameters."""
        return self.engine.layout

    @property
    def replayable(self) -> bool:
        """Whether the data can be read more than once."""
        return self.source.replayable

    def sweep(self, accumulator: Accumulator) -> Provenance:
        """Feed all the data to ``accumulator``."""
        if not set(self.estimator.yields) <= set(accumulator.accepts):
            raise ArgumentError(
                f"This structure cannot hold the terms of {self.estimator!r}.\n"
                'Use structure="diagonal" or "dense", or the estimator im.Probe().'
            )
        tally: Tally = defaultdict(float)
        with self.engine.borrow(), progress_bar(self.source.length, self.progress) as advance:
            for index, batch in enumerate(self.source.batches):
                self.feed(accumulator, batch, tally, (0, index))
                advance()
        return self.conclude(tally, accumulator.error)

    def feed(self, accumulator: Accumulator, batch: Any, tally: Tally, key: tuple[int, int]) -> None:
        """Add one batch, with draws keyed by rank and batch index. The model must be borrowed."""
        evaluation = Evaluation(self.engine, batch)
        if evaluation.examples == 0:
            return
        generator = keyed_generator(evaluation.output.values.device, self.seed, *key)
        whole = accumulator.error == "population"
        step = Step(evaluation, self.engine.call.family, self.geometry, generator, tally, whole)
        for term in self.estimator.terms(step):
            accumulator.update(term)
            del term  # or it would stay alive while the next is computed
        accumulator.close_batch(evaluation.examples)
        tally["examples"] += evaluation.examples
        tally["positions"] += int(step.positions.counts.sum())

    def conclude(self, tally: Tally, error: ErrorMode) -> Provenance:
        """Judge a finished sweep by its counts, and record it."""
        examples = int(tally["examples"])
        self._refuse_nothing(tally)
        assessment = self.estimator.assess(tally)
        notes = list(assessment.notes)
        if error and not assessment.has_error:
            error = None
            if assessment.warn:
                warnings.warn(" ".join(assessment.notes), ErrorBarWarning, stacklevel=5)
        if error == "population" and examples < 2:
            error = None
            notes.append("One example says nothing of a population's spread, so there are no error bars.")
        paths = {name: "+".join(sorted(self.engine.paths[name])) or "unused" for name in self.layout.shapes}
        return Provenance(
            kind=self.kind,
            family=repr(self.engine.call.family),
            estimator=repr(self.estimator),
            seed=self.seed,
            error=error,
            examples=examples,
            passes=tally["passes"] / examples,
            paths=paths,
            notes=tuple(notes),
        )

    def _refuse_nothing(self, tally: Tally) -> None:
        if not tally["examples"]:
            raise DataError(
                "The data has no examples.\nIf it is a generator, it may have been used up: make a new one."
            )
        if not tally["positions"]:
            raise DataError(
                "No position counts: all are masked, padded or labelled -100.\n"
                "Check the masks and labels. A causal language model needs at least two tokens."
            )
        trainable = [p for p in self.engine.call.model.parameters() if p.requires_grad]
        if not any(self.engine.paths.values()) and len(self.engine.parameters) >= len(trainable):
            raise ModelError(
                "The output depends on none of the parameters, as far as autograd can see.\n"
                "Look for torch.no_grad(), .detach() or an argmax in the model's forward."
            )
