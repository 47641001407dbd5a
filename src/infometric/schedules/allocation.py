"""Allocate backward passes to a pool's examples, at the least cost for a given variance.

A backward pass takes either one *column* of an example's information exactly, or a noisy *probe* of all the
remaining columns (see `estimators.probe`). A *pool* is a few consecutive batches.

The *size* of a probe is the norm of the diagonal that it estimates. A probe of size ``s`` adds about ``s**2``
of variance, so the cheapest way to a given total is to cap the size of every probe at one threshold. An
example's *effort* is its size divided by that threshold. It is the number of probes that the example needs,
unless exact columns are cheaper. An effort of zero means that its pilot probe was enough.

Examples with similar needs are then grouped into *tiers*, each of which is run as one batch.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infometric.estimators.probe import PROBE_NOISE

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

# The cost for one example, in backward passes.
_FORWARD_COST = 1
_ACCUMULATION_COST = 2


@dataclass(frozen=True)
class Tier:
    """Examples that are run together, and all get the same passes.

    Attributes:
        examples: Their indices in the pool.
        columns: The number of passes for exact columns.
        probes: The number of passes for probes of the rest.
    """

    examples: IntArray
    columns: int
    probes: int

    @property
    def passes(self) -> int:
        """The number of backward passes of both kinds."""
        return self.columns + self.probes


@dataclass(frozen=True)
class PassAllocator:
    """Turns the efforts of a pool's B examples into tiers.

    Attributes:
        tails: The share of each example's size that is left after 0, 1, ..., L exact columns, ``(B, L + 1)``.
        exact_passes: The number of passes that make each example exact, ``(B,)``.
        max_passes: The most passes that any example may get.
        tier_overhead: The fixed cost of running a tier, in backward passes of one example.
        batch_size: The most examples in a tier.
        has_graph: Whether the pool is a single batch whose autograd graph is still alive.
        can_split: Whether some of the examples can be run without the others.
    """

    tails: FloatArray
    exact_passes: FloatArray
    max_passes: float
    tier_overhead: float
    batch_size: int
    has_graph: bool
    can_split: bool

    def allocate(self, efforts: FloatArray) -> list[Tier]:
        """Group the examples that need any pass into tiers."""
        tiers = self._tiers(np.flatnonzero((efforts > 0) & (self.exact_passes > 0)), efforts)
        if self.has_graph:  # running all examples on it saves a forward pass
            everyone = self._tier_for(np.arange(len(efforts)), efforts)
            split_cost = sum(self._cost(tier, _FORWARD_COST) for tier in tiers)
            if not self.can_split or self._cost(everyone, forward_cost=0) <= split_cost:
                return [everyone]
        return tiers

    def relative_variance(self, tiers: list[Tier]) -> FloatArray:
        """The variance that each example's passes are predicted to add, divided by its squared size."""
        variance = np.zeros(len(self.tails))
        for tier in tiers:
            noise = np.where(tier.passes < self.exact_passes[tier.examples], PROBE_NOISE, 0)
            variance[tier.examples] = noise * self.tails[tier.examples, tier.columns] ** 2 / tier.probes
        return variance

    def is_saturated(self, tiers: list[Tier]) -> bool:
        """Whether the examples of every tier get all the passes that they can use or may have."""
        useful_passes = np.minimum(self.exact_passes, self.max_passes)
        return all(tier.passes >= useful_passes[tier.examples].max() for tier in tiers)

    def _cost(self, tier: Tier, forward_cost: float) -> float:
        """The cost of running a tier, in backward passes of one example."""
        return len(tier.examples) * (tier.passes + _ACCUMULATION_COST + forward_cost) + self.tier_overhead

    def _tiers(self, examples: IntArray, efforts: FloatArray) -> list[Tier]:
        """Sort examples by the passes that they need, and cut them into tiers."""
        is_heavy = efforts[examples] > 1
        heavy = examples[is_heavy]
        tail_efforts = self.tails[heavy] * efforts[heavy, None]
        columns, probes = self._cheapest_passes(tail_efforts, self.exact_passes[heavy])
        needs = np.ones(len(examples))
        needs[is_heavy] = columns + probes

        order = np.lexsort((-efforts[examples], -needs))
        examples = examples[order]
        needs = needs[order]

        tiers = []
        while len(examples):
            size = self._next_tier_size(needs)
            members = examples[:size]
            if efforts[members].max() > 1:
                tiers.append(self._tier_for(members, efforts))
            else:
                tiers.append(Tier(members, columns=0, probes=1))
            examples = examples[size:]
            needs = needs[size:]
        return tiers

    def _next_tier_size(self, needs: FloatArray) -> int:
        """How many examples go into the next tier, given their descending ``needs``.

        A tier ends before the batch size if the passes that this saves outweigh the overhead of another.
        """
        size = min(self.batch_size, len(needs))
        examples_after_cut = np.arange(size, 0, -1)
        savings = (needs[0] - needs[:size]) * examples_after_cut
        return int(savings.argmax()) if savings.max() > self.tier_overhead else size

    def _tier_for(self, examples: IntArray, efforts: FloatArray) -> Tier:
        """The cheapest tier that meets the needs of all these examples."""
        tail_efforts = (self.tails[examples] * efforts[examples, None]).max(0, keepdims=True)
        columns, probes = self._cheapest_passes(tail_efforts, self.exact_passes[examples].max(keepdims=True))
        return Tier(examples, int(columns[0]), int(probes[0]))

    def _cheapest_passes(
        self, tail_efforts: FloatArray, exact_passes: FloatArray
    ) -> tuple[IntArray, IntArray]:
        """The fewest exact columns and probes that keep each probe of N examples below the threshold.

        Args:
            tail_efforts: The effort that is left after 0, 1, ..., L exact columns, ``(N, L + 1)``.
            exact_passes: The number of passes that make each example exact, ``(N,)``.
        """
        columns = np.arange(tail_efforts.shape[1])
        useful_passes = np.maximum(np.minimum(exact_passes, self.max_passes), 1)
        allowed_probes = useful_passes[:, None] - columns
        wanted_probes = np.maximum(np.ceil(tail_efforts), 1)
        probes = np.clip(wanted_probes, 1, np.maximum(allowed_probes, 1))

        # A choice that the limit leaves with too few probes costs one pass more. The variance adds at most
        # half a pass, so it only breaks ties, such as those among the choices at the limit.
        falls_short = (probes < wanted_probes) & (columns + probes < exact_passes[:, None])
        variance = (tail_efforts / np.maximum(tail_efforts[:, :1], 1e-300)) ** 2 / probes
        costs = columns + probes + falls_short + variance / 2

        best_columns = np.where(allowed_probes < 1, np.inf, costs).argmin(1)
        best_probes = probes[np.arange(len(probes)), best_columns]
        return best_columns, best_probes.astype(np.int64)
