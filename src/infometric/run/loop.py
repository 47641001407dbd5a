"""The one loop: batch, outputs, directions, per-example gradients, sums."""

import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.distributed as dist

from infometric.accumulate.base import Accumulator
from infometric.core.errors import ArgumentError, DataError, ErrorBarWarning, ModelError
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Estimator, Step, Tally
from infometric.geometry.factors import Geometry
from infometric.run.checkpoint import Journal
from infometric.run.identity import GIVENS, Identity, digest, identify
from infometric.run.progress import progress_bar
from infometric.run.ranks import Ranks, check_same_job, check_shards
from infometric.run.source import Source
from infometric.run.state import State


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
    group: "dist.ProcessGroup | None" = None
    checkpoint: Journal | None = None

    @property
    def layout(self) -> Layout:
        """The selected parameters."""
        return self.engine.layout

    @property
    def replayable(self) -> bool:
        """Whether the data can be read more than once."""
        return self.source.replayable

    def sweep(self, accumulator: Accumulator) -> Provenance:
        """Feed all the data to ``accumulator``. In a group, each rank feeds its own and gets the sum."""
        if not set(self.estimator.yields) <= set(accumulator.accepts):
            raise ArgumentError(
                f"This structure cannot hold the terms of {self.estimator!r}.\n"
                'Use structure="diagonal", "block" or "dense", or the estimator im.Probe().'
            )
        state = self._gather(accumulator, self.progress)
        provenance = self.conclude(state.tally, accumulator.error)
        return provenance.noting(*sorted(set(state.notes) - set(provenance.notes)))

    def replay(self, accumulator: Accumulator) -> None:
        """Sweep again with the same draws. It is saved and shown only as part of a checkpointed run."""
        self._gather(accumulator, self.progress if self.checkpoint and self.checkpoint.active else False)

    def feed(self, state: State, batch: Any, rank: int, index: int) -> None:
        """Add one batch, with draws keyed by rank and batch index. The model must be borrowed."""
        self._add(state, state.accumulator.evaluate(self.engine, batch), self.estimator, (rank, index))

    def flush(self, state: State, rank: int) -> None:
        """Add the batches that `feed` has held back, if it does that."""

    def conclude(self, tally: Tally, error: ErrorMode) -> Provenance:
        """Judge a finished sweep by its counts, and record it."""
        examples = int(tally["examples"])
        self._refuse_nothing(tally)
        assessment = self.estimator.assess(tally)
        notes = [*self.engine.notes, *assessment.notes]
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
            family=repr(self.geometry),
            estimator=repr(self.estimator),
            seed=self.seed,
            error=error,
            examples=examples,
            passes=tally["passes"] / examples,
            paths=paths,
            notes=tuple(notes),
        )

    def _add(self, state: State, evaluation: Evaluation, estimator: Estimator, key: tuple[int, int]) -> None:
        if evaluation.examples == 0:
            return
        accumulator, tally = state.accumulator, state.tally
        generator = keyed_generator(evaluation.output.values.device, self.seed, *key)
        whole = accumulator.error == "population"
        step = Step(evaluation, self.engine.call.family, self.geometry, generator, tally, whole)
        for term in accumulator.terms(estimator, step):
            accumulator.update(term)
            del term  # or it would stay alive while the next is computed
        accumulator.close_batch(evaluation.examples)
        tally["examples"] += evaluation.examples
        tally["positions"] += int(step.positions.counts.sum())

    def _gather(self, accumulator: Accumulator, progress: bool | None) -> State:
        """Feed the batches of all ranks."""
        state = State(accumulator, self.engine)
        if self.group is None:
            self._read(state, 0, progress, lambda batch: None)
            return state
        ranks, first = Ranks(self.group, self.layout.device), list[str]()
        notes = check_same_job(ranks.gather(self._identify(accumulator)))
        with ranks.working() as answer:

            def after(batch: Any) -> None:
                if not first:
                    first.append(digest(batch))
                answer()

            self._read(state, ranks.rank, progress if ranks.rank == 0 else False, after)
        notes += check_shards(ranks.gather(first), accumulator.error)
        ranks.reduce(state)
        state.notes += notes
        return state

    def _read(self, state: State, rank: int, progress: bool | None, after: Callable[[Any], None]) -> None:
        """Feed this process's batches, but for those that a checkpoint covers."""
        if self.checkpoint is not None and self.checkpoint.active:
            draws = {"seed": str(self.seed), "kind of device": self.layout.device.type}
            bookmark = self.checkpoint.begin(state, self._identify(state.accumulator) | draws, rank)
            batches = bookmark.pending(self.source.batches)
        else:
            batches = _all_pending(self.source.batches)
        with self.engine.borrow(), progress_bar(self.source.length, progress) as advance, closing(batches):
            for index, (batch, to_do) in enumerate(batches):
                if to_do:
                    self.feed(state, batch, rank, index)
                after(batch)
                advance()
            self.flush(state, rank)

    def _identify(self, accumulator: Accumulator) -> Identity:
        return self._identity | {
            "structure": type(accumulator).__name__,
            GIVENS: digest(accumulator.givens()),
            "estimator": repr(self.estimator),
            "kind of error bars": str(accumulator.error),
            "number of ranks": str(1 if self.group is None else self.group.size()),
        }

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.engine, self.geometry)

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


def _all_pending(batches: Iterable[Any]) -> Generator[tuple[Any, bool], None, None]:
    """Lazily, so that a shuffling loader draws from the global random state only while that is borrowed."""
    for batch in batches:
        yield batch, True
