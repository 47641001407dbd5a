"""`Adaptive` at work: from a look at a pool's examples to the passes that each one gets."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from infometric.estimators.base import Tally
from infometric.estimators.probe import SPREAD_SHARE, PassAssignment, assign_passes, make_directions
from infometric.schedules.allowance import Allowance, ratio
from infometric.schedules.base import LiveStep, Round, Task
from infometric.schedules.demand import Demand, Floats, Tier
from infometric.schedules.pool import Pool
from infometric.schedules.survey import Survey
from infometric.schedules.tails import tail_shares

_LEAST_CHANCE = 0.02  # a look can understate an example, so none is weighed more than fiftyfold
_LEAST_DRAWS = 32  # expected in a run, or their variance could go unseen
_LARGEST_PROBE = 1 / 4  # of the allowed error, so that the error is a sum of many terms
_MARGIN, _MARGIN_ON_A_BUDGET = 0.95, 0.6  # the share of the allowed variance that is planned for
_SCATTER = 3  # the variance that shows is a sum of random terms, and this many of its deviations must fit
_CALL_COST = 8e8  # Python's share of a forward and backward pass, in multiplications


class Steering:
    """One pool's passes. They leave the run within its target, as any pool may be the last.

    Args:
        step: The pool's batches, as one.
        survey: The look at them. Without one, they are taken to be like those that were looked at.
        budget: The most passes for any example.
    """

    def __init__(
        self, step: LiveStep, pool: Pool, survey: Survey | None, allowance: Allowance, budget: int | None
    ) -> None:
        self._step, self._pool, self._survey, self._allowance = step, pool, survey, allowance
        self._budget, self._margin = budget or math.inf, _MARGIN_ON_A_BUDGET if budget else _MARGIN
        self._before = allowance.figures()
        if survey is None:
            self._fourths = np.tile(_typical(allowance, step.tally), (step.examples, 1))
        else:
            self._fourths = allowance.by_part(survey.fourths())

    def rounds(self) -> Iterator[Round]:
        """Attempts with ever more effort, and the same lottery. All but the last are undone."""
        step, sums = self._step, self._allowance.sums
        demand, efforts = self._plan()
        draws = (
            torch.rand(step.examples, device=step.generator.device, generator=step.generator).cpu().numpy()
        )
        counts = {key: step.tally[key] for key in ("examples", "positions")}
        saved: dict[str, torch.Tensor] = {}
        while True:
            tiers, chances = allocation = demand.allocate(efforts, draws)
            last = demand.saturated(allocation) or demand.budget <= 2 * allocation.passes
            if not (last or saved):
                saved = {key: tensor.clone() for key, tensor in sums.state_dict().items()}
            yield Round(step, sums, chain.from_iterable(self._tasks(tier, chances) for tier in tiers))
            self._count_the_skipped(chances)
            if last or (miss := self._miss()) <= 1:
                break
            sums.load_state_dict(saved)
            step.tally.update(counts)
            demand = replace(demand, budget=demand.budget - allocation.passes)
            efforts = efforts * min(1.5 * miss, 16)
        self._allowance.record(step.tally, "predicted", demand.noise(allocation) @ self._fourths)
        step.tally["pools"] += 1
        if self._survey:
            self._allowance.record(step.tally, "fourths", self._fourths.sum(0))
            step.tally["looked at"] += step.examples
            step.tally["passes"] += self._survey.weight

    def _plan(self) -> tuple[Demand, Floats]:
        """The least efforts at which the predicted variance of every part fits its room."""
        step, allowance, counts = self._step, self._allowance, self._step.positions.counts.numpy()
        signals = allowance.by_part(self._survey.signals()) if self._survey else np.zeros(1)
        room = _room(allowance, self._before, signals, step.tally, self._margin)
        loads = np.minimum(ratio(self._fourths, room), 1e30)
        sizes = np.sqrt(loads.max(1))
        # No example adds more variance than its size times the threshold, unless the budget holds it back.
        low = min(1 / max(sizes.sum(), 1), _LARGEST_PROBE) * (1 if self._budget == math.inf else 1e-6)
        # Skipping a sequence would save less than its look has cost, and none is skipped without a look.
        certain = (counts > 1) | (self._survey is None)
        least = np.maximum(
            np.where(certain, 1, _LEAST_CHANCE), _LEAST_DRAWS / (allowance.sums.weight + step.examples)
        )
        demand = Demand(
            tail_shares(step, (sizes > low) | (least > 1)),
            exact=counts * float(step.rank),
            budget=self._budget,
            overhead=_CALL_COST / (allowance.sums.layout.size * step.positions.mask.shape[1]),
            batch_size=self._pool.batch_size,
            live=self._pool.live is not None,
            divisible=step.evaluation.engine.split_axis is not None,
        )
        high = _LARGEST_PROBE
        while high > 1.05 * low:
            middle = math.sqrt(low * high)
            load = (demand.noise(demand.allocate(np.maximum(sizes / middle, least))) @ loads).max()
            fits = load + _SCATTER * middle * math.sqrt(load) <= 1
            low, high = (middle, high) if fits else (low, middle)
        return demand, np.maximum(sizes / low, least)

    def _tasks(self, tier: Tier, chances: Floats) -> Iterator[Task]:
        for evaluation, rows in self._pool.rerun(tier.examples):
            own = self._step
            if evaluation is not own.evaluation:
                own = LiveStep.of(evaluation, own.geometry, own.generator, own.tally)
            chosen, chance = torch.from_numpy(np.isin(rows, tier.examples)), torch.from_numpy(chances[rows])
            allotments = assign_passes(own, chosen & (chance == 1), tier.columns, tier.probes)
            if (at_random := chosen & (chance < 1)).any():
                allotments.append(PassAssignment(at_random, 0, 1, chance))
            yield Task(own, make_directions(own, allotments))
            del evaluation, own  # or their graph would stay alive while the next is made

    def _count_the_skipped(self, chances: Floats) -> None:
        """Add a share of the lottery's variance over all examples, or what the kept did not show of it."""
        if self._survey is None or chances.min() == 1:
            return
        lottery = (1 / chances - 1) @ self._survey.fourths()
        shown = self._allowance.figures()[1] - self._before[1]
        unseen = np.maximum(lottery - shown, SPREAD_SHARE * lottery)
        for name, place, rows, columns in self._survey.spreads():
            if unseen[place]:
                self._allowance.sums.add_variance(name, unseen[place], rows, columns)

    def _miss(self) -> float:
        """The variance that this pool has added, over what it could have."""
        signal, variance = self._allowance.by_part(self._allowance.figures())
        earlier = self._allowance.by_part(self._before)[1]
        added = np.maximum(variance - earlier, 0)
        return float(ratio(added, self._allowance.target**2 * signal - earlier).max())


def has_room(allowance: Allowance, step: LiveStep) -> bool:
    """Whether one probe each will amply do for a batch that is like those that were looked at."""
    if not step.tally.get("looked at"):
        return False
    room = _room(allowance, allowance.figures(), np.zeros(1), step.tally, _MARGIN)
    loads = ratio(_typical(allowance, step.tally), room)
    return bool(loads.max() <= min(1 / (2 * step.examples), _LARGEST_PROBE**2))


def _typical(allowance: Allowance, tally: Tally) -> Floats:
    return allowance.recall(tally, "fourths") / tally["looked at"]


def _room(allowance: Allowance, figures: Floats, signals: Floats, tally: Tally, margin: float) -> Floats:
    """The predicted variance that a pool with these ``signals`` may add to each part."""
    signal, variance = np.maximum(allowance.by_part(figures), 0)
    # The pool's diagonal lies somewhere between orthogonal and parallel to the sum so far.
    allowed = allowance.target**2 * (signal + signals + np.sqrt(signal) * np.sqrt(signals))
    # Some is always left for later pools, which may bring no signal.
    room = np.maximum(margin * allowed - variance, (allowed - variance) / (10 + tally["pools"]))
    predicted = allowance.recall(tally, "predicted")
    # Where earlier pools were noisier than predicted, this one is taken to be so too.
    return ratio(room, np.where(predicted > 0, np.maximum(ratio(variance, predicted), 1), 1))
