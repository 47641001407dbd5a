"""A diagonal of which each rank keeps only its shard."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch.nn.functional import pad

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.diagonal import DiagonalAccumulator, require_sums
from infometric.core.layout import Layout
from infometric.core.numerics import ldexp_
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import FlatSum
from infometric.metric.base import Metric
from infometric.run.remote.sharding import Shards

_CPU = torch.device("cpu")


class ShardedDiagonal(DiagonalAccumulator):
    """Deals out a parameter's sums as soon as a term has made them. The result is whole, on the CPU."""

    def __init__(self, layout: Layout, error: ErrorMode, shards: Shards) -> None:
        self._shards, self._own = shards, dict[str, FlatSum]()
        self._keys = [f"{kind}/{name}" for name in layout.shapes for kind in ("squares", "fourths")]
        self._offered: Collection[int] = ()
        self._places = {key: place for place, key in enumerate(self._keys)}
        super().__init__(layout, error)
        shards.places, shards.serve = len(self._keys), self._take_shards

    def update(self, term: GradientChunk) -> None:
        for name, gradient in term.gradients.items():
            super().update(replace(term, gradients={name: gradient}))
            self._deal_out()

    def close_batch(self, examples: int) -> None:
        super().close_batch(examples)
        self._deal_out()

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        self.layout = replace(self.layout, device=_CPU, homes={})
        for key in [key for key in self._keys if key in self._own]:
            shard, size = self._own.pop(key), self._size(key)
            whole = self.sum(key, [size])
            whole.head.copy_(self._shards.join(shard.head)[:size])
            whole.exponent = shard.exponent
        return super().conclude(provenance, replay)

    def _fitted(self, layout: Layout, copies: int) -> Layout:
        require_sums(layout, copies, {layout.device: layout.size // self._shards.size} | {_CPU: layout.size})
        return layout

    def _deal_out(self) -> None:
        """All but those whose examples still wait for further directions."""
        done = (
            key for key in self.sums if key in self._places and key.partition("/")[2] not in self._partial
        )
        if offers := {self._places[key]: self.sums[key].exponent for key in done}:
            self._offered = offers.keys()
            self._shards.offer(offers)
            self._offered = ()

    def _take_shards(self, exponents: Mapping[int, int]) -> None:
        """Add up what any ranks have offered, in the largest of their units."""
        for place, exponent in exponents.items():
            key = self._keys[place]
            size, home = self._size(key), self._place(key)[1]
            padded = -(-size // self._shards.size) * self._shards.size
            if place in self._offered:
                own = self.sums.pop(key)
                whole = ldexp_(own.head, own.exponent - exponent)
                whole = whole if size == padded else pad(whole, (0, padded - size))
            else:
                whole = torch.zeros(padded, dtype=self.layout.dtype, device=home)
            part = self._shards.scatter(whole).to(home)
            if key not in self._own:
                self._own[key] = FlatSum(part.shape, part.dtype, home)
                self._own[key].exponent = exponent
            shard = self._own[key]
            shard.rescale(max(shard.exponent, exponent))
            shard.add(ldexp_(part, exponent - shard.exponent))

    def _size(self, key: str) -> int:
        return self.layout.shapes[key.partition("/")[2]].numel()
