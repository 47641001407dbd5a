"""From a run's settings to its result, by way of sweeps: passes over the data that feed an accumulator.

The result is a *metric*: the information matrix in some *structure*, such as diagonal or K-FAC. Each
structure has an *accumulator*, which sums the per-example gradients into it. Most structures take one sweep,
EKFAC takes two, and the implicit one, which stores no matrix, takes one more for each matrix-vector product.
This module sets each sweep up, shares it among ranks, connects it to a checkpoint, and describes the outcome.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist

from infometric.accumulate.base import Accumulator, AccumulatorT
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.margins import MarginsAccumulator
from infometric.core.errors import ArgumentError, DataError, ErrorBarWarning, ModelError
from infometric.core.precision import full_float32
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.random import as_global_rng, keyed_generator
from infometric.core.structures import STRUCTURES, structures_with
from infometric.core.wording import Phrase
from infometric.engine.engine import Engine
from infometric.engine.unreached import unreached_note
from infometric.estimators.base import Estimator
from infometric.estimators.probe import Exact, Probe
from infometric.estimators.sampling import sampling_notes
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Geometry
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.run.checkpoint.manager import CheckpointManager
from infometric.run.deficiency import rank_notes, zero_notes
from infometric.run.differentiation import differentiation_for
from infometric.run.fingerprint import model_fingerprint
from infometric.run.identity import FIXED_TENSORS, Identity, code_identity, digest, model_identity
from infometric.run.loop import Loop, Watch
from infometric.run.ranks import Ranks, check_data_is_sharded, check_same_job
from infometric.run.second_order import definiteness_note
from infometric.run.source import Source
from infometric.run.state import SweepState
from infometric.run.weights.on_demand import WeightLoader
from infometric.run.weights.sharded_diagonal import ShardedDiagonalAccumulator
from infometric.run.weights.sharding import ShardedWeights
from infometric.schedules.adaptive import Adaptive, schedule_for
from infometric.schedules.base import FixedSchedule, Schedule, StepWithGraph


@dataclass(frozen=True)
class Run:
    """Everything that a result needs but its structure. Most fields are arguments of `infometric.fisher`.

    Attributes:
        engine: Runs the model, and computes per-example gradients.
        source: The batches.
        geometry: Gives the matrix over the model's outputs. For the Fisher, it is the output distribution.
        kind: What the result is called: "Fisher" or "energetic".
        replicates: How many groups of examples keep sums of their own; zero for none.
        remote: Loads the model's weights, if they are offloaded or sharded.
        for_user: Whether the result is handed out. It then gets the weights' fingerprint, and a note on
            parameters without information, which an optimizer's step has no use for.
    """

    engine: Engine
    source: Source
    geometry: Geometry
    estimator: Estimator | Adaptive
    error: ErrorMode = None
    seed: int = 0
    progress: bool | None = None
    kind: str = "Fisher"
    group: "dist.ProcessGroup | None" = None
    checkpoint: CheckpointManager | None = None
    sums_device: torch.device | None = None
    replicates: int = 0
    remote: WeightLoader | None = None
    for_user: bool = True

    def compute(self, structure: str, watch: Watch | None = None) -> Metric:
        """The metric in a structure. ``watch`` sees each batch of the first sweep after its forward pass."""
        accumulator_class = accumulator_of(structure)
        if accumulator_class.rereads and not self.source.replayable:
            raise DataError(
                f'structure="{structure}" reads the data more than once, and an iterator or generator can be '
                'read only once.\nGive a list or a DataLoader, or use structure="kfac".'
            )
        if self.remote and (accumulator_class.repeatable or self._second_order):
            raise ArgumentError(
                f"The structure {structure!r} with {self.estimator!r} needs all the weights at once, and "
                "this model's are offloaded or sharded.",
                remedy=Phrase("Use {structure} with {probe}.", structure=("margins", "diagonal", "kfac")),
            )

        accumulator = self._make_accumulator(structure)
        provenance = self.sweep(accumulator, watch)
        replay = partial(self._replay, provenance.examples) if self.source.replayable else None
        metric = accumulator.conclude(provenance, replay)
        if self._second_order:
            assert isinstance(metric, BlockDiagonal)
            metric.provenance = metric.provenance.noting(definiteness_note(metric))
        if self.for_user:
            provenance = metric.provenance.noting(*zero_notes(metric))
            metric.provenance = replace(provenance, fingerprint=model_fingerprint(self.engine, self.remote))
        return metric

    def sweep(self, accumulator: Accumulator, watch: Watch | None = None) -> Provenance:
        """Feed all the data to ``accumulator``. In a group, each rank feeds its shard and gets the sum."""
        if self._second_order and not accumulator.second_order:
            raise ArgumentError(
                f"This structure cannot hold the terms of {self.estimator!r}.",
                remedy=Phrase("Use {structure}, or {probe}.", structure=("diagonal", "block", "dense")),
            )
        accumulator.iid_directions = isinstance(self.estimator, Probe)
        state, schedule = self._accumulate(accumulator, self.progress, watch)
        self._refuse_empty_result(state.tally)
        return self._provenance(state, schedule)

    def _replay(self, examples: int, accumulator: AccumulatorT) -> AccumulatorT:
        """Sweep again with the same random draws, and check that there are still that many ``examples``.

        The sweep is saved, and may show a progress bar, only while a checkpoint is active.
        """
        progress = self.progress if self._active_checkpoint else False
        self._accumulate(accumulator, progress)
        if accumulator.example_count != examples:
            raise DataError(
                f"The data had {examples:,} examples when it was first read, and now has "
                f"{accumulator.example_count:,.0f}.\nGive data that stays the same, such as list(loader)."
            )
        return accumulator

    def _accumulate(
        self, accumulator: Accumulator, progress: bool | None, watch: Watch | None = None
    ) -> tuple[SweepState, Schedule]:
        """Feed the batches of all ranks to ``accumulator``, except those that a checkpoint covers."""
        state = SweepState(accumulator, self.engine)
        ranks = self._make_ranks()
        rank = ranks.rank if ranks else 0
        loop = Loop(
            self.engine,
            self.source,
            self.geometry,
            progress=progress if rank == 0 else False,
            differentiation=differentiation_for(accumulator, self._second_order),
            watch=watch,
            key=(self.seed, rank),
            tally=state.tally,
        )
        schedule = self._make_schedule(accumulator, loop)

        with _repeatable_if_needed(accumulator):
            if ranks:
                self._run_on_ranks(loop, schedule, state, ranks)
            else:
                self._run_loop(loop, schedule, state)
        return state, schedule

    def _run_on_ranks(self, loop: Loop, schedule: Schedule, state: SweepState, ranks: Ranks) -> None:
        """Run this rank's shard, and then replace ``state`` by the sum over all ranks."""
        accumulator = state.accumulator
        identity = self._identity(accumulator, ranks) | code_identity(self.engine, self.geometry)
        identity["structure"] = type(accumulator).__name__
        notes = check_same_job(ranks.gather(identity))

        first_batch_digest: list[str] = []  # stays empty for an empty shard
        with ranks.working() as heartbeat:

            def after_batch(batch: Any) -> None:
                if not first_batch_digest:
                    first_batch_digest.append(digest(batch))
                heartbeat()

            self._run_loop(loop, schedule, state, ranks, after_batch)

        notes += check_data_is_sharded(ranks.gather(first_batch_digest), accumulator.error)
        ranks.all_reduce_state(state)
        state.notes += notes

    def _run_loop(
        self,
        loop: Loop,
        schedule: Schedule,
        state: SweepState,
        ranks: Ranks | None = None,
        after_batch: Callable[[Any], None] = lambda batch: None,
    ) -> None:
        """Run this process's batches, resuming from the checkpoint and saving to it if there is one."""
        checkpoint = self._active_checkpoint
        if checkpoint is None:
            loop.run(schedule, resume=None, after=after_batch)
            return

        identity = self._identity(state.accumulator, ranks)
        identity["seed"] = str(self.seed)
        identity["kind of device"] = self.engine.layout.device.type  # each has random streams of its own
        rank = ranks.rank if ranks else 0
        cursor = checkpoint.start_sweep(loop, state, identity, self.estimator, rank, schedule.held)

        def watch(step: StepWithGraph) -> None:
            cursor.observe(step)
            if loop.watch:
                loop.watch(step)

        replace(loop, watch=watch).run(schedule, resume=cursor.pending, after=after_batch)

    def _make_accumulator(self, structure: str) -> Accumulator:
        accumulator_class = accumulator_of(structure)
        layout = self.engine.layout
        if self.sums_device is not None:
            layout = replace(layout, device=self.sums_device, sum_devices={})
        adaptive = isinstance(self.estimator, Adaptive)

        if not self.replicates:
            # A checkpoint, and Adaptive, need sums of this rank's examples alone.
            needs_local_sums = self.sums_device or self.checkpoint or adaptive
            if isinstance(self.remote, ShardedWeights) and structure == "diagonal" and not needs_local_sums:
                return ShardedDiagonalAccumulator(layout, self.error, self.remote)
            return accumulator_class(layout, self.error)

        if not STRUCTURES[structure].replicable or self._second_order or adaptive:
            raise ArgumentError(
                f"Replicates cannot be kept for the structure {structure!r} with {self.estimator!r}.",
                remedy=Phrase("Use {structure}, with {probe}.", structure=structures_with("replicable")),
            )
        assert issubclass(accumulator_class, DiagonalAccumulator | MarginsAccumulator)
        return accumulator_class(layout, self.error, self.replicates)

    def _make_schedule(self, accumulator: Accumulator, loop: Loop) -> Schedule:
        if isinstance(self.estimator, Adaptive):
            return schedule_for(self.estimator, accumulator, self.engine, loop.step)
        return FixedSchedule(self.estimator, accumulator)

    def _make_ranks(self) -> Ranks | None:
        """The processes that share the run, if there are several. A sharded model determines them."""
        if isinstance(self.remote, ShardedWeights):
            members = dist.get_process_group_ranks
            if self.group is not None and members(self.group) != members(self.remote.group):
                raise ArgumentError("group is not that of the ranks which share the model.\nLeave it out.")
            return self.remote
        if self.group is None:
            return None
        return Ranks(self.group, self.engine.layout.device)

    def _provenance(self, state: SweepState, schedule: Schedule) -> Provenance:
        """The description of a finished sweep, with its notes and whether it has error bars."""
        tally = state.tally
        examples = tally.examples
        assessment = schedule.assess(tally)
        notes_on_sampling = sampling_notes(tally)
        notes = [*self.engine.notes, *assessment.notes, *notes_on_sampling]
        if not self._second_order:
            notes += rank_notes(state.accumulator, tally)

        error = state.accumulator.error
        if error and not assessment.has_error:
            error = None
            if assessment.warn:
                warnings.warn(" ".join(assessment.notes), ErrorBarWarning, stacklevel=6)
        if error == "population" and examples < 2:
            error = None
            notes.append("One example says nothing of a population's spread, so there are no error bars.")

        paths = self.engine.paths  # by parameter, the methods that have given its gradients
        if unreached := [name for name in self.engine.parameters if not paths[name]]:
            notes.append(unreached_note(unreached))

        provenance = Provenance(
            kind=self.kind,
            family=repr(self.geometry),
            estimator=repr(self.estimator),
            seed=self.seed,
            error=error,
            examples=examples,
            passes=tally.passes / examples,
            paths={name: "+".join(sorted(paths[name])) or "unused" for name in self.engine.parameters},
            converged=assessment.converged,
            exact=isinstance(self.estimator, Exact) and not notes_on_sampling,
            positions=None if self.engine.runner.weights else tally.positions,
            kernels=self.engine.dispatcher.ran,
        )
        return provenance.noting(*notes, *sorted(state.notes))

    def _refuse_empty_result(self, tally: Tally) -> None:
        if not tally.examples:
            raise DataError(
                "The data has no examples.\nIf it is a generator, it may have been used up: make a new one."
            )
        if not tally.positions:
            raise DataError(
                "No position counts: all are masked, padded or labelled -100.\n"
                "Check the masks and labels. A causal language model needs at least two tokens."
            )
        trainable = [p for p in self.engine.runner.model.parameters() if p.requires_grad]
        if not any(self.engine.paths.values()) and len(self.engine.parameters) >= len(trainable):
            raise ModelError(
                "The output depends on none of the parameters, as far as autograd can see.\n"
                "Look for torch.no_grad(), .detach() or an argmax in the model's forward."
            )

    def _identity(self, accumulator: Accumulator, ranks: Ranks | None) -> Identity:
        """What must match between a run and its checkpoint, and also between the ranks of a run."""
        identity = self._model_identity | {
            FIXED_TENSORS: digest(accumulator.fixed_tensors()),
            "estimator": repr(self.estimator),
            "kind of error bars": str(accumulator.error),
            "number of ranks": str(ranks.size if ranks else 1),
        }
        if self.replicates:
            identity["number of replicates"] = str(self.replicates)
        return identity

    @cached_property
    def _model_identity(self) -> Identity:
        remote_digest = self.remote.digest() if self.remote else None
        return model_identity(self.engine, remote_digest)

    @property
    def _active_checkpoint(self) -> CheckpointManager | None:
        return self.checkpoint if self.checkpoint and self.checkpoint.active else None

    @property
    def _second_order(self) -> bool:
        return isinstance(self.estimator, Estimator) and self.estimator.second_order


def accumulator_of(structure: str) -> type[Accumulator]:
    """The accumulator class that the table of structures names."""
    accumulator_class: type[Accumulator] = resolve_name(
        f"infometric.accumulate.{STRUCTURES[structure].accumulator}"
    )
    return accumulator_class


@contextmanager
def _repeatable_if_needed(accumulator: Accumulator) -> Iterator[None]:
    """Fix the global random state and use full float32, if all of the accumulator's sweeps must agree."""
    if not accumulator.repeatable:
        yield
        return
    # A loader may shuffle or augment by torch's global random state.
    with as_global_rng(keyed_generator(torch.device("cpu"), 0)), full_float32(convolutions=True):
        yield
