"""`Adaptive` at work: from a pool's outputs and the running error to the passes that each example gets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from infometric.estimators.allotments import Allotment, allot, spend
from infometric.estimators.base import Estimator, Step, Term
from infometric.schedules.adaptive import Adaptive
from infometric.schedules.demand import Demand, Floats, Tier
from infometric.schedules.pool import Pool, Rows
from infometric.schedules.weights import gradient_sizes, leverage_of, tail_weights

Reading = tuple[float, float]  # the true diagonal's squared norm, and the variance of all its entries

_PILOT = 128  # examples, or a batch if that is more
_WIDEST_GAIN = 20  # of an example's squared gradient per weight, over the median; ordinary models give 2 to 4
_MARGIN = 0.6  # the share of the allowed variance that is planned for; the rest absorbs misprediction
_CALL_COST = 8e8  # Python's share of a forward and backward pass, in multiplications


@dataclass(frozen=True)
class Steered(Estimator):
    """It keeps the run within its target after every pool of batches, as any may be the last.

    Attributes:
        goal: The accuracy and the budget.
        pool: The batches, which it is given as one.
        running: Reads the sum over the earlier pools.
        trial: Reads the sum of some terms, and throws it away.
    """

    goal: Adaptive
    pool: Pool
    running: Callable[[], Reading]
    trial: Callable[[Iterator[Term]], Reading]

    def terms(self, step: Step) -> Iterator[Term]:
        engine, count = step.evaluation.engine, step.evaluation.examples
        everyone, certain = np.arange(count), np.ones(count)
        if step.exact_passes <= 1:  # exact, and lots would save little
            yield from self._probe(step, everyone, certain)
            return
        tails = tail_weights(step)
        demand = Demand(
            tails * leverage_of(self.pool.input_peaks())[:, None],
            exact=step.positions.counts.double().numpy() * step.geometry.rank(step.positions.event),
            budget=self.goal.max_passes or math.inf,
            overhead=_CALL_COST / (engine.layout.size * step.positions.mask.shape[1]),
            batch_size=self.pool.batch_size,
        )
        if (allowance := self._allowance(step, demand, float(np.square(tails[:, 0]).sum()))) is None:
            yield from self._probe(step, everyone, certain)
            return
        demand = demand.levelled() if step.tally["levelled"] else demand
        threshold = demand.threshold(allowance)
        # This choice changes the examples' weights, so it must come before the lots are drawn.
        if self.pool.live and (engine.cut_axis is None or not demand.pays_to_split(threshold)):
            tiers, chances = [demand.tier(everyone, threshold)], certain
        else:
            chances = demand.chances(threshold)
            tiers = demand.tiers(_draw(step, chances), threshold)
        for tier in tiers:
            yield from self._run(step, tier, chances)
        step.tally["predicted variance"] += demand.variance(tiers, chances)
        step.tally["steered pools"] += 1

    def _allowance(self, step: Step, demand: Demand, own: float) -> float | None:
        """The predicted variance that this pool may add; None if it shows no information to go by.

        ``own`` is the sum of its examples' squared weights. The tally keeps what is learnt, for checkpoints.
        """
        if not (own and np.isfinite(demand.weights).all()):
            return None
        tally, (signal, variance) = step.tally, self.running()
        seen, pools = tally["squared weight"], tally["steered pools"]
        tally["squared weight"] += own
        if not (signal and tally["pilot gain"]) or own > 3 * seen:  # the past is no guide to this pool
            piloted, noise, predicted = self._pilot(step, demand)
            if not noise:
                return None
            signal, seen = signal + piloted, seen + own
            tally["pilot gain"] = noise / predicted
        # The gain turns predicted variance into real variance. The pilot's counts as one pool's.
        gain = tally["pilot gain"]
        if tally["predicted variance"]:
            gain = (gain + pools * variance / tally["predicted variance"]) / (1 + pools)
        allowed = _MARGIN * self.goal.target**2 * signal * min(tally["squared weight"] / seen, 2)
        return max(allowed - variance, allowed / (100 + pools)) / gain

    def _pilot(self, step: Step, demand: Demand) -> tuple[float, float, float]:
        """A trial's signal and variance, and the variance that was predicted for it.

        Where a sample's gradients are far from following its weights, as when few examples touch the
        parameters, the run is *levelled*: from then on all examples weigh the same, and all are tried.
        """
        certain = np.ones(len(demand.exact))
        if not step.tally["levelled"]:
            chances = certain if self.pool.live else demand.sample(max(_PILOT, self.pool.batch_size))
            drawn, sizes = _draw(step, chances), np.zeros(len(chances))
            reading = self.trial(self._probe(step, drawn, chances, sizes))
            drawn = drawn[demand.weights[drawn] > 0]
            gains = sizes[drawn] * chances[drawn] / demand.weights[drawn]
            if len(gains) and gains.max() < _WIDEST_GAIN * np.median(gains):
                return *reading, demand.variance([], chances)
            step.tally["levelled"] = 1
        reading = self.trial(self._probe(step, np.arange(len(certain)), certain))
        return *reading, demand.levelled().variance([], certain)

    def _probe(
        self, step: Step, examples: Rows, chances: Floats, sizes: Floats | None = None
    ) -> Iterator[Term]:
        """One pass for each of ``examples``."""
        for start in range(0, len(examples), size := self.pool.batch_size):
            yield from self._run(step, Tier(examples[start : start + size], 0, 1), chances, sizes)

    def _run(self, step: Step, tier: Tier, chances: Floats, sizes: Floats | None = None) -> Iterator[Term]:
        """A tier's terms. The sizes of their gradients are added to ``sizes``, if that is given."""
        for evaluation, rows in self.pool.rerun(tier.examples):
            own = step if evaluation is step.evaluation else replace(step, evaluation=evaluation)
            chosen, chance = torch.from_numpy(np.isin(rows, tier.examples)), torch.from_numpy(chances[rows])
            allotments = allot(own, chosen & (chance == 1), tier.columns, tier.probes)
            if (by_lot := chosen & (chance < 1)).any():
                allotments.append(Allotment(by_lot, 0, 1, chance))
            for term in spend(own, allotments):
                if sizes is not None:
                    sizes[rows[term.examples]] += gradient_sizes(term, step.generator.device)
                yield term
                del term  # or it would stay alive while the next is computed
            del evaluation, own  # and so would their graph


def _draw(step: Step, chances: Floats) -> Rows:
    device = step.generator.device
    lots = torch.rand(len(chances), dtype=torch.float64, device=device, generator=step.generator)
    return np.flatnonzero(lots.cpu().numpy() < chances)
