"""Accumulate a diagonal for a sharded model, with each rank keeping only its shard of the sums.

Whole sums on every rank would take several times the memory that sharding the weights has saved.

Each parameter has up to two sums: of its squared gradients, and of their fourth powers for the error bars.
A sum is stored divided by ``2**exponent``, and the ranks must agree on that exponent before they add.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.diagonal import DiagonalAccumulator, require_sums
from infometric.core.layout import Layout
from infometric.core.numerics import ldexp_
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import FlatSum
from infometric.metric.base import Metric
from infometric.run.weights.sharding import ShardedWeights

_CPU = torch.device("cpu")


class ShardedDiagonalAccumulator(DiagonalAccumulator):
    """Reduce-scatters each parameter's sums among the ranks as soon as a chunk of gradients has made them.

    The final result is gathered on the CPU of every rank.
    """

    def __init__(self, layout: Layout, error: ErrorMode, shards: ShardedWeights) -> None:
        self._shards = shards
        self._local_shards: dict[str, FlatSum] = {}

        # The ranks refer to a sum by its index in this list.
        self._keys = [f"{moment}/{name}" for name in layout.shapes for moment in ("squares", "fourths")]
        self._index_of = {key: index for index, key in enumerate(self._keys)}
        self._contributed: Collection[int] = ()  # the sums that this rank has asked to reduce in this round

        super().__init__(layout, error)
        shards.register_sums(len(self._keys), self._reduce_scatter)

    def update(self, chunk: GradientChunk) -> None:
        for name, gradient in chunk.gradients.items():
            super().update(replace(chunk, gradients={name: gradient}))
            self._scatter_finished_sums()

    def close_batch(self, examples: int) -> None:
        super().close_batch(examples)
        self._scatter_finished_sums()

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        self.layout = replace(self.layout, device=_CPU, sum_devices={})
        for key in self._keys:
            if key in self._local_shards:
                shard = self._local_shards.pop(key)
                size = self._size(key)
                full = self.sum(key, [size])
                full.buffer.copy_(self._shards.all_gather(shard.buffer)[:size])
                full.exponent = shard.exponent
        return super().conclude(provenance, replay)

    def _check_memory(self, layout: Layout, copies: int) -> Layout:
        """Check that the device has memory for one shard of the sums, and the CPU for all of them."""
        sizes = {layout.device: layout.size // self._shards.size}
        sizes[_CPU] = layout.size
        require_sums(layout, copies, sizes)
        return layout

    def _scatter_finished_sums(self) -> None:
        """Have this rank's full-size sums reduced, except where the same examples have gradients to come."""
        exponents = {
            self._index_of[key]: running.exponent
            for key, running in self.sums.items()
            if key in self._index_of and _parameter_name(key) not in self._partial_diagonals
        }
        if exponents:
            self._contributed = exponents.keys()
            self._shards.request_reduction(exponents)
            self._contributed = ()

    def _reduce_scatter(self, exponents: Mapping[int, int]) -> None:
        """Add up the sums that any rank has asked to reduce, and keep this rank's shard of each.

        ``exponents`` has, for each sum's index, the largest exponent that any rank keeps it with.
        """
        for index, exponent in exponents.items():
            key = self._keys[index]
            _, device = self._class_and_device_of(key)
            addend = self._shards.reduce_scatter(self._take_contribution(index, exponent, device)).to(device)

            if key not in self._local_shards:
                self._local_shards[key] = FlatSum(addend.shape, addend.dtype, device)
                self._local_shards[key].exponent = exponent
            shard = self._local_shards[key]
            shard.rescale(max(shard.exponent, exponent))
            shard.add(ldexp_(addend, exponent - shard.exponent))

    def _take_contribution(self, index: int, exponent: int, device: torch.device) -> Tensor:
        """Remove and return a full-size sum in units of ``2**exponent``, padded to split evenly among ranks.

        It is zeros if only other ranks have asked to reduce this sum.
        """
        key = self._keys[index]
        size = self._size(key)
        padded_size = math.ceil(size / self._shards.size) * self._shards.size
        if index not in self._contributed:
            return torch.zeros(padded_size, dtype=self.layout.dtype, device=device)

        running = self.sums.pop(key)
        contribution = ldexp_(running.buffer, running.exponent - exponent)
        return contribution if size == padded_size else pad(contribution, (0, padded_size - size))

    def _size(self, key: str) -> int:
        return self.layout.shapes[_parameter_name(key)].numel()


def _parameter_name(key: str) -> str:
    """The parameter of a sum whose key is ``MOMENT/NAME``."""
    return key.partition("/")[2]
