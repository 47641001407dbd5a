"""Choose and run the backward passes of one pool of batches, so that `Adaptive` stays within its target.

A *pool* is a few consecutive batches. The *pilot pass*, one trial backward pass of every example,
gives each example's *size*: the norm of its Fisher diagonal. An example's *effort*, roughly the passes that
it gets, is its size divided by a threshold (see `allocation`). A bisection finds the largest threshold whose
predicted variance fits the budget of every *part*: the whole model, or each parameter (see `budget`).

The prediction can be wrong, so the variance is measured after the passes have run. If it is too large, the
sums are restored and the passes are run again with more effort, and without any probe of the pilot pass.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from infometric.accumulate.error_bars import ErrorBarAccumulator
from infometric.engine.engine import Evaluation
from infometric.estimators.probe import PROBE_NOISE, assign_passes, make_directions
from infometric.estimators.tally import Tally
from infometric.schedules.allocation import FloatArray, IntArray, PassAllocator, Tier
from infometric.schedules.base import ExampleCounts, Round, StepWithGraph, Task, weighted
from infometric.schedules.budget import VarianceBudget, safe_divide
from infometric.schedules.pilot import PilotPass
from infometric.schedules.pool import Pool
from infometric.schedules.tails import tail_shares

_MAX_KEPT_SHARE = 0.8  # of the available variance; if the kept pilot probes have more, they are discarded
_MAX_PROBE_SIZE = 1 / 4  # of the allowed error, so that the error is a sum of many terms
_PLANNED_SHARE = 0.95  # of the allowed variance; the rest is a reserve
_PLANNED_SHARE_WITH_MAX_PASSES = 0.6  # a second attempt would then have few passes left
_STANDARD_DEVIATIONS = 3  # the measured variance is itself random, and this many deviations of it must fit
_RETRY_FACTOR = 1.5  # a retry multiplies the efforts by this many times the overshoot
_MAX_EFFORT_GROWTH = 16  # from one attempt to the next
_CALL_OVERHEAD = 8e8  # Python's share of a forward and backward pass, in multiplications


class PoolController:
    """Produces one pool's `Round` objects. Any pool may be the last, so each must leave the run on target.

    Args:
        step: All the pool's examples, as one batch.
        pool: Runs subsets of them again.
        pilot: Their pilot pass. Without one, each is assumed to be like the average of the earlier examples.
        budget: The run's target and sums.
        max_passes: The most backward passes for any example, over all attempts.
    """

    def __init__(
        self,
        step: StepWithGraph,
        pool: Pool,
        pilot: PilotPass | None,
        budget: VarianceBudget,
        max_passes: int | None,
    ) -> None:
        self._step = step
        self._pool = pool
        self._pilot = pilot
        self._budget = budget
        self._max_passes = max_passes
        self._before = budget.signals_and_variances()

        # Each example's squared size in each part, which is a sum of g**4: (examples, parts).
        if pilot is None:
            self._fourths = np.tile(_mean_fourths(budget, step.tally), (step.examples, 1))
        else:
            self._fourths = budget.by_part(pilot.fourths())

        # The share of each example that the kept pilot probes leave to be estimated.
        self._remainders = np.ones(step.examples)

    def rounds(self) -> Iterator[Round]:
        """One round for each attempt. Every attempt but the last is undone."""
        step = self._step
        accumulator = self._budget.accumulator
        available = self._available_variance()
        kept, kept_variance = self._take_kept_probes(available)
        allocator, efforts = self._plan(available - kept_variance)

        sums_before = None
        while True:
            tiers = allocator.allocate(efforts)
            passes = max((tier.passes for tier in tiers), default=0)
            can_improve = self._remainders.min() < 1 or not allocator.is_saturated(tiers)
            can_retry = can_improve and 2 * passes < allocator.max_passes
            if can_retry and sums_before is None:
                sums_before = {key: tensor.clone() for key, tensor in accumulator.state_dict().items()}
            if kept:
                accumulator.merge(kept)
                kept = None

            counts = ExampleCounts.of(step.tally)
            yield Round(step, accumulator, self._tasks(tiers))
            if not can_retry or (overshoot := self._overshoot()) <= 1:
                break

            assert sums_before is not None
            accumulator.load_state_dict(sums_before)
            counts.restore(step.tally)
            passes_left = allocator.max_passes - passes
            if self._remainders.min() < 1:
                self._remainders = np.ones(step.examples)
                kept_variance = np.zeros(1)
                allocator, efforts = self._plan(available)
            allocator = replace(allocator, max_passes=passes_left)
            efforts = efforts * min(_RETRY_FACTOR * overshoot, _MAX_EFFORT_GROWTH)

        self._record(kept_variance + allocator.relative_variance(tiers) @ self._remaining_fourths())

    def _take_kept_probes(self, available: FloatArray) -> tuple[ErrorBarAccumulator | None, FloatArray]:
        """The sums of the pilot probes that go into the result, if any, and their variance in each part."""
        pilot = self._pilot
        if pilot is None or pilot.kept is None:
            return None, np.zeros(1)

        kept = pilot.kept
        pilot.kept = None
        variance = PROBE_NOISE * self._budget.by_part(pilot.kept_fourths())
        if safe_divide(variance, available).max() > _MAX_KEPT_SHARE:
            return None, np.zeros(1)
        self._remainders = 1 - pilot.weights()
        return kept, variance

    def _remaining_fourths(self) -> FloatArray:
        return self._fourths * self._remainders[:, None] ** 2

    def _plan(self, available: FloatArray) -> tuple[PassAllocator, FloatArray]:
        """The pool's allocator, and the least efforts at which every part's predicted variance fits."""
        # A load is a squared size in units of the variance that is available, so the loads may sum to one.
        loads = np.minimum(safe_divide(self._remaining_fourths(), available), 1e30)
        sizes = np.sqrt(loads.max(1))

        # However small an example looked, it may be the only one with information on some element.
        min_efforts = (self._remainders > 0).astype(np.float64)

        # Bisect for the threshold. No example adds more variance than its size times the threshold, so `low`
        # is certain to fit.
        low = min(1 / max(sizes.sum(), 1), _MAX_PROBE_SIZE)
        if self._max_passes:
            low *= 1e-6  # unless the limit holds some examples back
        high = _MAX_PROBE_SIZE
        allocator = self._allocator(may_need_columns=sizes > low)

        while high > 1.05 * low:
            threshold = math.sqrt(low * high)
            tiers = allocator.allocate(np.maximum(sizes / threshold, min_efforts))
            load = (allocator.relative_variance(tiers) @ loads).max()
            if load + _STANDARD_DEVIATIONS * threshold * math.sqrt(load) <= 1:
                low = threshold
            else:
                high = threshold
        return allocator, np.maximum(sizes / low, min_efforts)

    def _available_variance(self) -> FloatArray:
        new_signal = self._budget.by_part(self._pilot.signals()) if self._pilot else np.zeros(1)
        planned_share = _PLANNED_SHARE_WITH_MAX_PASSES if self._max_passes else _PLANNED_SHARE
        return self._budget.available_variance(self._before, new_signal, self._step.tally, planned_share)

    def _allocator(self, may_need_columns: NDArray[np.bool_]) -> PassAllocator:
        step = self._step
        multiplications_per_pass = self._budget.accumulator.layout.size * step.positions.mask.shape[1]
        return PassAllocator(
            tails=tail_shares(step, may_need_columns),
            exact_passes=step.positions.counts.numpy() * float(step.rank),
            max_passes=self._max_passes or math.inf,
            tier_overhead=_CALL_OVERHEAD / multiplications_per_pass,
            batch_size=self._pool.batch_size,
            has_graph=self._pool.live is not None,
            can_split=step.evaluation.engine.split_axis is not None,
        )

    def _tasks(self, tiers: list[Tier]) -> Iterator[Task]:
        for tier in tiers:
            for evaluation, indices in self._pool.rerun(tier.examples):
                yield self._task(evaluation, indices, tier)
                del evaluation  # or its graph would stay alive while the next is made

    def _task(self, evaluation: Evaluation, indices: IntArray, tier: Tier) -> Task:
        """A tier's passes through an evaluation of the examples ``indices``, which may include others too."""
        step = self._step
        if evaluation is not step.evaluation:
            step = StepWithGraph.of(evaluation, step.geometry, step.generator, step.tally)

        in_tier = torch.from_numpy(np.isin(indices, tier.examples))
        directions = make_directions(step, assign_passes(step, in_tier, tier.columns, tier.probes))
        return Task(step, weighted(directions, self._remainders[indices]))

    def _overshoot(self) -> float:
        """The variance that this pool has added, divided by what it was allowed, in the worst part."""
        signal, variance = self._budget.by_part(self._budget.signals_and_variances())
        _, variance_before = self._budget.by_part(self._before)
        added = np.maximum(variance - variance_before, 0)
        allowed = self._budget.target**2 * signal - variance_before
        return float(safe_divide(added, allowed).max())

    def _record(self, predicted_variance: FloatArray) -> None:
        """Add the finished pool to the tally, from which later pools are planned."""
        tally = self._step.tally
        tally.pools += 1
        self._budget.add_to(tally.predicted_variance, predicted_variance)
        if self._pilot:
            self._budget.add_to(tally.pilot_fourths, self._fourths.sum(0))
            tally.pilot_examples += self._step.examples
            tally.passes += self._pilot.passes


def one_probe_suffices(budget: VarianceBudget, step: StepWithGraph) -> bool:
    """Whether one probe for each example is ample, if a batch is like those that had a pilot pass."""
    if not step.tally.pilot_examples:
        return False
    so_far = budget.signals_and_variances()
    available = budget.available_variance(
        so_far, new_signal=np.zeros(1), tally=step.tally, planned_share=_PLANNED_SHARE
    )
    loads = safe_divide(_mean_fourths(budget, step.tally), available)
    return bool(loads.max() <= min(1 / (2 * step.examples), _MAX_PROBE_SIZE**2))


def _mean_fourths(budget: VarianceBudget, tally: Tally) -> FloatArray:
    """An example's squared size in each part, averaged over the pilot passes so far."""
    return budget.to_array(tally.pilot_fourths) / tally.pilot_examples
