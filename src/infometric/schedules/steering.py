"""`Adaptive` at work: from a pool's outputs and the running error to the passes that each example gets."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from infometric.accumulate.moments import Moments
from infometric.accumulate.terms import Squares
from infometric.estimators.probe import Allotment, allot, spend
from infometric.schedules.base import LiveStep, Task
from infometric.schedules.demand import Demand, Floats, Tier
from infometric.schedules.pool import Pool, Rows
from infometric.schedules.weights import gradient_sizes, leverage_of, tail_weights

_PILOT = 128  # examples, or a batch if that is more
_WIDEST_GAIN = 20  # of an example's squared gradient per weight, over the median; ordinary models give 2 to 4
_MARGIN = 0.6  # the share of the allowed variance that is planned for; the rest absorbs misprediction
_CALL_COST = 8e8  # Python's share of a forward and backward pass, in multiplications


class _Trial(Moments):
    """The sums of a pilot, which are thrown away, and with ``sizes`` each example's squared gradient."""

    def __init__(self, like: Moments, sizes: Floats | None = None) -> None:
        super().__init__(like.layout, "dataset")
        self.sizes = sizes

    def observe(self, rows: Rows, term: Squares) -> None:
        if self.sizes is not None:
            self.sizes[rows[term.examples]] += gradient_sizes(term, self.layout.device)
        self.update(term)


@dataclass(frozen=True)
class Steering:
    """One pool's passes. They keep the run within its target, as any pool may be the last.

    Attributes:
        step: The pool's batches, as one.
        running: The sums over the earlier pools.
        target: The root-mean-square relative error to stay within.
        budget: The most passes for any example.
    """

    step: LiveStep
    pool: Pool
    running: Moments
    target: float
    budget: int | None

    def tasks(self) -> Iterator[Task]:
        """A pilot's if one is needed, and then those that count."""
        step, engine = self.step, self.step.evaluation.engine
        everyone, certain = np.arange(step.examples), np.ones(step.examples)
        if step.exact_passes <= 1:  # exact, and skipping examples would save little
            yield from self._probe(everyone, certain)
            return
        tails = tail_weights(step)
        demand = Demand(
            tails * leverage_of(self.pool.input_peaks())[:, None],
            exact=step.positions.counts.double().numpy() * step.rank,
            budget=self.budget or math.inf,
            overhead=_CALL_COST / (engine.layout.size * step.positions.mask.shape[1]),
            batch_size=self.pool.batch_size,
        )
        allowance = yield from self._allowance(demand, float(np.square(tails[:, 0]).sum()))
        if allowance is None:
            yield from self._probe(everyone, certain)
            return
        demand = demand.levelled() if step.tally["levelled"] else demand
        threshold = demand.threshold(allowance)
        # This choice changes the examples' weights, so it must come before they are drawn.
        if self.pool.live and (engine.split_axis is None or not demand.pays_to_split(threshold)):
            tiers, chances = [demand.tier(everyone, threshold)], certain
        else:
            chances = demand.chances(threshold)
            tiers = demand.tiers(self._draw(chances), threshold)
        for tier in tiers:
            yield from self._run(tier, chances)
        step.tally["predicted variance"] += demand.variance(tiers, chances)
        step.tally["steered pools"] += 1

    def _allowance(self, demand: Demand, own: float) -> Generator[Task, None, float | None]:
        """The predicted variance that this pool may add; None if it shows no information to go by.

        ``own`` is the sum of its examples' squared weights. The tally keeps what is learnt, for checkpoints.
        """
        if not (own and np.isfinite(demand.weights).all()):
            return None
        tally, (signal, variance) = self.step.tally, self.running.signal_and_variance()
        seen, pools = tally["squared weight"], tally["steered pools"]
        tally["squared weight"] += own
        if not (signal and tally["pilot gain"]) or own > 3 * seen:  # the past is no guide to this pool
            piloted, noise, predicted = yield from self._pilot(demand)
            if not noise:
                return None
            signal, seen = signal + piloted, seen + own
            tally["pilot gain"] = noise / predicted
        # The gain turns predicted variance into real variance. The pilot's counts as one pool's.
        gain = tally["pilot gain"]
        if tally["predicted variance"]:
            gain = (gain + pools * variance / tally["predicted variance"]) / (1 + pools)
        allowed = _MARGIN * self.target**2 * signal * min(tally["squared weight"] / seen, 2)
        return max(allowed - variance, allowed / (100 + pools)) / gain

    def _pilot(self, demand: Demand) -> Generator[Task, None, tuple[float, float, float]]:
        """A trial's signal and variance, and the variance that was predicted for it.

        Where a sample's gradients are far from following its weights, as when few examples touch the
        parameters, the run is *levelled*: from then on all examples weigh the same, and all are tried.
        """
        certain = np.ones(len(demand.exact))
        if not self.step.tally["levelled"]:
            chances = certain if self.pool.live else demand.sample(max(_PILOT, self.pool.batch_size))
            drawn, sizes = self._draw(chances), np.zeros(len(chances))
            yield from self._probe(drawn, chances, trial := _Trial(self.running, sizes))
            drawn = drawn[demand.weights[drawn] > 0]
            gains = sizes[drawn] * chances[drawn] / demand.weights[drawn]
            if len(gains) and gains.max() < _WIDEST_GAIN * np.median(gains):
                return *trial.signal_and_variance(), demand.variance([], chances)
            self.step.tally["levelled"] = 1
        yield from self._probe(np.arange(len(certain)), certain, trial := _Trial(self.running))
        return *trial.signal_and_variance(), demand.levelled().variance([], certain)

    def _probe(self, examples: Rows, chances: Floats, trial: _Trial | None = None) -> Iterator[Task]:
        """One pass for each of ``examples``."""
        for start in range(0, len(examples), size := self.pool.batch_size):
            yield from self._run(Tier(examples[start : start + size], 0, 1), chances, trial)

    def _run(self, tier: Tier, chances: Floats, trial: _Trial | None = None) -> Iterator[Task]:
        for evaluation, rows in self.pool.rerun(tier.examples):
            own = self.step
            if evaluation is not own.evaluation:
                own = LiveStep.of(evaluation, own.geometry, own.generator, own.tally)
            chosen, chance = torch.from_numpy(np.isin(rows, tier.examples)), torch.from_numpy(chances[rows])
            allotments = allot(own, chosen & (chance == 1), tier.columns, tier.probes)
            if (at_random := chosen & (chance < 1)).any():
                allotments.append(Allotment(at_random, 0, 1, chance))
            yield Task(own, spend(own, allotments), partial(trial.observe, rows) if trial else None)
            del evaluation, own  # or their graph would stay alive while the next is made

    def _draw(self, chances: Floats) -> Rows:
        generator = self.step.generator
        draws = torch.rand(len(chances), dtype=torch.float64, device=generator.device, generator=generator)
        return np.flatnonzero(draws.cpu().numpy() < chances)
