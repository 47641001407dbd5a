"""Share out backward passes so that some examples' predicted variance stays within an allowance.

The prediction uses the forward pass alone. A vector's *weight* is its squared length in output space,
and a probe of weight ``w`` is taken to add ``w**2`` of variance, up to a factor that the run measures.
The cheapest way to a given total then caps every probe's weight at one threshold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from infometric.estimators.probe import PROBE_NOISE
from infometric.schedules.pool import Rows

Floats = NDArray[np.float64]

_LEAST_CHANCE = 1e-3  # every example can be drawn, so none is weighed more than a thousandfold
_LEAST_DRAWS = 4  # expected among those picked at random, or their variance could go unseen
_FORWARD_COST, _SUMS_COST = 1, 2  # in backward passes


@dataclass(frozen=True)
class Tier:
    """Examples that are run together, with the passes that they get."""

    examples: Rows
    columns: int
    probes: int


@dataclass(frozen=True)
class Demand:
    """What some examples would need.

    Attributes:
        tails: Each one's weight that is left after 0, 1, ... exact columns, ``(B, L + 1)``.
        exact: The passes that make each one exact, ``(B,)``.
        budget: The most passes that any may get.
        overhead: The fixed cost of a tier, in passes of one example.
        batch_size: The most examples in a tier.
    """

    tails: Floats
    exact: Floats
    budget: float
    overhead: float
    batch_size: int

    @cached_property
    def weights(self) -> Floats:
        """Each example's whole weight."""
        return self.tails[:, 0].copy()

    def levelled(self) -> "Demand":
        """The same with equal weights, whose squares have the same sum."""
        shares = self.tails / np.maximum(self.tails[:, :1], 1e-300)
        return replace(self, tails=shares * np.sqrt(np.square(self.weights).mean()))

    def threshold(self, allowance: float) -> float:
        """About the largest weight per probe at which the predicted variance is within ``allowance``."""

        def fits(threshold: float) -> bool:
            chances = self.chances(threshold)
            return self.variance(self._likely_tiers(chances, threshold), chances) <= allowance

        total = self.weights.sum()
        safe = max(allowance / total, 1e-12 * total)  # no example adds more than its weight times this
        if np.isfinite(self.budget) and not fits(safe):
            return float(1e-12 * total)
        return _bisect(fits, min(safe, total), total)[0]

    def sample(self, size: int) -> Floats:
        """Chances at which those drawn will most likely number under ``size``."""
        total = self.weights.sum()
        _, threshold = _bisect(lambda t: self.chances(t).sum() > 0.7 * size, 1e-12 * total, total / size * 2)
        return self.chances(threshold)

    def chances(self, threshold: float) -> Floats:
        """Each example's chance of getting a backward pass at all."""
        light = (self.weights < threshold) & (self.exact > 0)
        chances = np.maximum(self.weights / threshold, _LEAST_CHANCE)
        boost = max(1, _LEAST_DRAWS / chances[light].sum()) if light.any() else 1
        return np.where(light, np.minimum(chances * boost, 1), self.exact > 0)

    def variance(self, tiers: list[Tier], chances: Floats) -> float:
        """The predicted variance of all the examples' sum. Those in no tier count with one probe."""
        left, probes, passes = self.weights.copy(), np.ones(len(chances)), np.ones(len(chances))
        for tier in tiers:
            left[tier.examples] = self.tails[tier.examples, tier.columns]
            probes[tier.examples], passes[tier.examples] = tier.probes, tier.columns + tier.probes
        certain = PROBE_NOISE * left**2 / probes * (passes < self.exact)
        at_random = self.weights**2 * (1 / np.maximum(chances, _LEAST_CHANCE) - 1 + PROBE_NOISE)
        return float(np.where(chances < 1, at_random, certain).sum())

    def pays_to_split(self, threshold: float) -> bool:
        """Whether to run tiers again by themselves, rather than give all what the neediest needs."""

        def cost(tier: Tier) -> float:
            return len(tier.examples) * (tier.columns + tier.probes + _SUMS_COST) + self.overhead

        tiers = self._likely_tiers(self.chances(threshold), threshold)
        split = sum(cost(tier) + len(tier.examples) * _FORWARD_COST for tier in tiers)
        return split < cost(self.tier(np.arange(len(self.exact)), threshold))

    def tiers(self, kept: Rows, threshold: float) -> list[Tier]:
        """Group the ``kept`` examples by need. A tier ends early where that saves more than its overhead."""
        needs, heavy = np.ones(len(kept)), self.weights[kept] > threshold
        needs[heavy] = np.add(*self._cheapest(self.tails[kept[heavy]], self.exact[kept[heavy]], threshold))
        order = np.lexsort((-self.weights[kept], -needs))
        kept, needs, tiers = kept[order], needs[order], []
        while some := min(self.batch_size, len(kept)):
            savings = (needs[0] - needs[:some]) * np.arange(some, 0, -1)
            stop = int(savings.argmax()) if savings.max() > self.overhead else some
            tiers.append(self.tier(kept[:stop], threshold))
            kept, needs = kept[stop:], needs[stop:]
        return tiers

    def tier(self, examples: Rows, threshold: float) -> Tier:
        """The passes that serve all of ``examples``."""
        tails, exact = self.tails[examples].max(0, keepdims=True), self.exact[examples].max(keepdims=True)
        columns, probes = self._cheapest(tails, exact, threshold)
        return Tier(examples, int(columns[0]), int(probes[0]))

    def _likely_tiers(self, chances: Floats, threshold: float) -> list[Tier]:
        """The tiers if chance picks the heaviest of the light examples."""
        return self.tiers(self._heaviest_first[: round(chances.sum())], threshold)

    @cached_property
    def _heaviest_first(self) -> Rows:
        return np.argsort(-self.weights)

    def _cheapest(self, tails: Floats, exact: Floats, threshold: float) -> tuple[Floats, Floats]:
        columns = np.arange(tails.shape[1])
        room = np.maximum(np.minimum(exact, self.budget), 1)[:, None] - columns
        wanted = np.maximum(np.ceil(tails / threshold), 1)
        probes = np.clip(wanted, 1, np.maximum(room, 1))
        # Among equally cheap ways, and so also at the budget, take the one with the least variance.
        noise = (tails / np.maximum(tails[:, :1], 1e-300)) ** 2 / probes
        short = (probes < wanted) & (columns + probes < exact[:, None])
        cost = np.where(room < 1, np.inf, columns + probes + short + noise / 2)
        best = cost.argmin(1)
        return best.astype(np.float64), probes[np.arange(len(tails)), best]


def _bisect(low_enough: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """Two close numbers, between which ``low_enough`` ends."""
    while high > 1.1 * low:
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (middle, high) if low_enough(middle) else (low, middle)
    return low, high
