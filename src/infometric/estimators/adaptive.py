"""Accuracy on demand."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from statistics import NormalDist

import numpy as np
import torch

from infometric.core.errors import ArgumentError, check_count
from infometric.estimators.allocation import Demand, Floats, Tier
from infometric.estimators.allotments import PROBE_NOISE, Allotment, allot, spend
from infometric.estimators.base import Estimator, Step, Term
from infometric.estimators.factored import Probe

Reading = tuple[float, float]  # the true diagonal's squared norm, and the variance of all its entries

_KNOWN_COLUMNS = 32
_MARGIN = 0.7  # the share of the allowed variance that is planned for; the rest absorbs misprediction
_CALL_COST = 4e8  # Python's share of a forward and backward pass, in multiplications


@dataclass(frozen=True)
class Adaptive(Estimator):
    """Spend backward passes where the variance is, until the diagonal is within ``rtol``.

    Confident examples get a probe by lot, uncertain ones get exact directions, and sequences get more
    probes. A batch's passes are settled before its draws, from its forward pass, a discarded pilot and
    the batches before it, so the estimate is unbiased. It takes one sweep, and so works on a stream.

    ``rtol`` bounds the error of the diagonal as a whole, in the Euclidean norm. Small entries may be
    much further off. ``Metric.converged`` says whether the bound was met.

    With ``error="population"`` it stops reading once it has enough, so the data must be shuffled.
    That error is judged by the examples seen: rare ones that would outweigh them all can be missed.
    Otherwise, stopping on the running error leaves a bias of the order of ``rtol**2``.

    Args:
        rtol: The relative error to stay within.
        confidence: How sure to be of that.
        max_passes: The most backward passes for any example, besides a pilot's one. None sets no limit.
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

    def terms(self, step: Step) -> Iterator[Term]:
        raise ArgumentError(
            "Adaptive steers by the running error of im.fisher or im.energetic, and has none here.\n"
            "Use im.Probe() or im.Exact()."
        )


@dataclass(frozen=True)
class Steered(Estimator):
    """`Adaptive` within a run. It keeps the run within its target after every batch, as any may be the last.

    Attributes:
        goal: The accuracy and the budget.
        running: Reads the sum over the batches so far.
        trial: Reads the sum of some terms, and throws it away.
    """

    goal: Adaptive
    running: Callable[[], Reading]
    trial: Callable[[Iterator[Term]], Reading]

    def terms(self, step: Step) -> Iterator[Term]:
        counted = step.positions.counts > 0
        if step.exact_passes <= 1:
            yield from Probe(1).terms(step)  # exact, and lots would save little
            return
        demand = _demand(step, self.goal.max_passes or math.inf)
        if (allowance := self._allowance(step, float(np.square(demand.tails[:, 0]).sum()))) is None:
            yield from spend(step, [Allotment(counted, 0, 1)])
            return
        demand = replace(demand, tails=demand.tails * _leverage(step)[:, None])
        threshold = demand.threshold(allowance)
        chances, (columns, probes) = demand.chances(threshold), demand.passes(threshold)
        overhead = _CALL_COST / (step.evaluation.engine.layout.size * step.positions.mask.shape[1])
        # This choice changes the examples' weights, so it must come before the lots are drawn.
        if step.evaluation.engine.cut_axis is not None and demand.pays_to_split(threshold, overhead):
            device = step.generator.device
            lots = torch.rand(len(chances), dtype=torch.float64, device=device, generator=step.generator)
            tiers = demand.tiers(np.flatnonzero(lots.cpu().numpy() < chances), threshold, overhead)
        else:
            tiers, chances = [demand.tier(np.arange(len(chances)), threshold)], np.ones(len(chances))
        for tier in tiers:
            columns[tier.examples], probes[tier.examples] = tier.columns, tier.probes
            yield from _run(step, tier, chances)
        step.tally["predicted variance"] += demand.variance(columns, probes, chances)
        step.tally["steered batches"] += 1

    def _allowance(self, step: Step, own: float) -> float | None:
        """The predicted variance that this batch may add; None if it shows no information to go by.

        ``own`` is the sum of its examples' squared weights. What is
        learnt stays in the tally, for checkpoints.
        """
        tally, (signal, variance) = step.tally, self.running()
        seen, batches = tally["squared weight"], tally["steered batches"]
        tally["squared weight"] += own
        if not (signal and tally["pilot gain"]) or own > 3 * seen:  # the past is no guide to this batch
            piloted, noise = self.trial(spend(step, [Allotment(step.positions.counts > 0, 0, 1)]))
            if not (noise and own):
                return None
            signal, seen, tally["pilot gain"] = signal + piloted, seen + own, noise / (PROBE_NOISE * own)
        # The gain turns predicted variance into real variance. The pilot's counts as one batch's.
        gain = tally["pilot gain"]
        if tally["predicted variance"]:
            gain = (gain + batches * variance / tally["predicted variance"]) / (1 + batches)
        allowed = _MARGIN * self.goal.target**2 * signal * min(tally["squared weight"] / seen, 2)
        return max(allowed - variance, allowed / (100 + batches)) / gain


def _demand(step: Step, budget: float) -> Demand:
    positions, rank = step.positions, step.geometry.rank(step.positions.event)
    single = positions.counts == 1
    known = min(rank, _KNOWN_COLUMNS) if single.any() else 0
    weights = torch.zeros(len(single), known + 1, dtype=torch.float64)
    for examples, count in ((single, known), (~single, 0)):
        for rows in positions.chunks(examples):
            factor = step.geometry.factor(positions.at(rows))
            vectors = list(factor.columns(count)) if count else []
            # A probe that is thrown away weighs what the columns leave, in any geometry.
            vectors.append(factor.probe(count, step.generator) if count < rank else 0 * vectors[0])
            sizes = torch.stack(vectors).reshape(count + 1, len(rows), -1).square().sum(-1)
            owners = rows // positions.mask.shape[1]
            weights[:, known - count :].index_add_(0, owners, sizes.T.cpu().double())
    tails = weights.flip(1).cumsum(1).flip(1).numpy()
    return Demand(tails, (positions.counts * rank).double().numpy(), budget)


def _leverage(step: Step) -> Floats:
    """What to multiply each example's weight by: an outsize input to a layer makes outsize gradients."""
    peaks = step.evaluation.input_peaks().cpu().double().numpy()
    typical = np.array([np.median(row[row > 0]) if row.any() else 1 for row in peaks])
    leverage: Floats = np.maximum(peaks / typical[:, None], 1).max(0) ** 2
    return leverage


def _run(step: Step, tier: Tier, chances: Floats) -> Iterator[Term]:
    """A tier's terms, from a forward pass of its own unless it is the whole batch or cannot be cut out."""
    chosen = torch.zeros(len(chances), dtype=torch.bool).index_fill_(0, torch.from_numpy(tier.examples), True)
    chance = torch.from_numpy(chances)
    picks = tier.examples.tolist()
    if len(picks) < len(chances) and (subset := step.evaluation.subset(picks)) is not None:
        step, chosen, chance = replace(step, evaluation=subset), chosen[picks], chance[picks]
    allotments = allot(step, chosen & (chance == 1), tier.columns, tier.probes)
    if (by_lot := chosen & (chance < 1)).any():
        allotments.append(Allotment(by_lot, 0, 1, chance))
    return spend(step, allotments)
