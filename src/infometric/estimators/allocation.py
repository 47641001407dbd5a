"""Share out backward passes so that a batch's predicted variance stays within an allowance.

The prediction uses the forward pass alone. A vector's *weight* is its squared length in output space,
and a probe of weight ``w`` is taken to add ``w**2`` of variance, up to a factor that the run measures.
The cheapest way to a given total then caps every probe's weight at one threshold.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infometric.estimators.allotments import PROBE_NOISE

Floats = NDArray[np.float64]

_LEAST_CHANCE = 1e-3  # every example can be drawn, so none is weighed more than a thousandfold
_LEAST_DRAWS = 4  # expected among those picked by lot, or their variance could go unseen
_FORWARD_COST, _SUMS_COST = 1, 2  # in backward passes


@dataclass(frozen=True)
class Tier:
    """Examples that are run together, with the passes that they get."""

    examples: NDArray[np.int64]
    columns: int
    probes: int


@dataclass(frozen=True)
class Demand:
    """What a batch's examples would need.

    Attributes:
        tails: Each one's weight that is left after 0, 1, ... exact columns, ``(B, L + 1)``.
        exact: The passes that make each one exact, ``(B,)``.
        budget: The most passes that any may get.
    """

    tails: Floats
    exact: Floats
    budget: float

    def threshold(self, allowance: float) -> float:
        """About the largest weight per probe at which the predicted variance is within ``allowance``."""
        weights = self.tails[:, 0]
        low, high = np.log([max(weights.max() * 1e-12, 1e-300), max(weights.sum(), 1e-300)])
        for _ in range(8):
            middle = (low + high) / 2
            threshold = np.exp(middle)
            fits = self.variance(*self.passes(threshold), self.chances(threshold)) <= allowance
            low, high = (middle, high) if fits else (low, middle)
        return float(np.exp(low))

    def chances(self, threshold: float) -> Floats:
        """Each example's chance of getting a backward pass at all."""
        weights = self.tails[:, 0]
        light = (weights < threshold) & (self.exact > 0)
        chances = np.maximum(weights / threshold, _LEAST_CHANCE)
        boost = max(1, _LEAST_DRAWS / chances[light].sum()) if light.any() else 1
        return np.where(light, np.minimum(chances * boost, 1), self.exact > 0)

    def passes(self, threshold: float) -> tuple[Floats, Floats]:
        """The fewest columns and probes that bring each example's probes down to ``threshold``."""
        return self._cheapest(self.tails, self.exact, threshold)

    def variance(self, columns: Floats, probes: Floats, chances: Floats) -> float:
        """The predicted variance of the whole batch."""
        left = self.tails[np.arange(len(self.tails)), columns.astype(int)]
        certain = PROBE_NOISE * left**2 / probes * (columns + probes < self.exact)
        by_lot = self.tails[:, 0] ** 2 * (1 / np.maximum(chances, _LEAST_CHANCE) - 1 + PROBE_NOISE)
        return float(np.where(chances < 1, by_lot, certain).sum())

    def pays_to_split(self, threshold: float, overhead: float) -> bool:
        """Whether to run tiers again by themselves, rather than give all what the neediest needs."""
        chances, whole = self.chances(threshold), self.tier(np.arange(len(self.exact)), threshold)
        tiers = self.tiers(np.flatnonzero(chances == 1), threshold, overhead)
        passes = sum(len(t.examples) * (t.columns + t.probes) for t in tiers) + chances[chances < 1].sum()
        split = passes + chances.sum() * (_FORWARD_COST + _SUMS_COST) + overhead * max(len(tiers) - 1, 0)
        return bool(split < len(chances) * (whole.columns + whole.probes + _SUMS_COST))

    def tiers(self, kept: NDArray[np.int64], threshold: float, overhead: float) -> list[Tier]:
        """Group the ``kept`` examples by need, where that saves more than ``overhead`` passes of one."""
        needs = np.add(*self.passes(threshold))[kept]
        kept, needs = kept[np.argsort(-needs)], -np.sort(-needs)
        tiers, start = [], 0
        while start < len(kept):
            savings = (needs[start] - needs[start:]) * np.arange(len(kept) - start, 0, -1)
            stop = start + int(savings.argmax()) if savings.max() > overhead else len(kept)
            tiers.append(self.tier(kept[start:stop], threshold))
            start = stop
        return tiers

    def tier(self, examples: NDArray[np.int64], threshold: float) -> Tier:
        """The passes that serve all of ``examples``."""
        tails, exact = self.tails[examples].max(0, keepdims=True), self.exact[examples].max(keepdims=True)
        columns, probes = self._cheapest(tails, exact, threshold)
        return Tier(examples, int(columns[0]), int(probes[0]))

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
