"""A batch's outputs as one table, with a row for each position of each example.

A position is one prediction: a classifier has one for each example, and a language model one for each
token. With B examples of T positions each, position ``t`` of example ``b`` is row ``b * T + t``. A position
*counts* if a loss would score it.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.core.memory import tile_size
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.core.transfer import UploadCache
from infometric.geometry.families.base import Family
from infometric.model.runner import Output

#: The indices ``(N,)`` of some rows, and a vector ``(N, *event)`` for each.
RowVectors = tuple[Tensor, Tensor]


class Positions:
    """The outputs of a batch, validated and detached, and which of their positions count.

    Masks and row indices stay on the CPU, so that reading them never synchronises with an accelerator.

    Attributes:
        mask: Which positions count, ``(B, T)``.
        counts: How many positions count in each example, ``(B,)``.
        event: The shape of one position's output.
    """

    def __init__(self, output: Output, family: Family) -> None:
        self._shape = output.values.shape
        self._table = output.values.detach().flatten(0, 1)
        self._weights = None if output.weights is None else output.weights.flatten()
        self._uploads = UploadCache()

        if output.mask is None:
            self.mask = torch.ones(self._shape[:2], dtype=torch.bool, device="cpu")
        else:
            self.mask = output.mask.cpu()
        self.counts = self.mask.sum(1)
        self.event = self._shape[2:]

        try:
            family.check(self._table)
        except NonFiniteError:  # a bad value is harmless at a position that does not count
            for rows in self.chunks():
                family.check(self.at(rows))

    @property
    def rows(self) -> Tensor:
        """The indices of all rows that count."""
        return self.mask.flatten().nonzero()[:, 0]

    def at(self, rows: Tensor) -> Tensor:
        """The outputs at some ascending ``rows``, in float32 or wider. Do not write to the result."""
        if len(rows) == len(self._table):
            return upcast(self._table)
        return upcast(self._table.index_select(0, self._on_device(rows)))

    def chunks(self, examples: Tensor | None = None) -> Iterator[Tensor]:
        """The rows that count, in chunks that fit the cache. ``examples`` is a mask of those to include."""
        mask = self.mask.numpy()
        if examples is not None:
            mask = mask & examples.numpy()[:, None]
        rows = np.flatnonzero(mask)
        size = max(1, 2 * tile_size(self._table.device) // self.event.numel())
        return (torch.from_numpy(rows[start : start + size]) for start in range(0, len(rows), size))

    def one_per_example(self, examples: Tensor) -> Iterator[Tensor]:
        """The rows of each example's first position that counts, then those of its second, and so on.

        ``examples`` is a mask of those to include.
        """
        included = self.mask & examples[:, None]
        ordinals = (self.mask.cumsum(1) * included).flatten()  # from 1, and 0 for the other rows
        return ((ordinals == ordinal).nonzero()[:, 0] for ordinal in range(1, int(ordinals.max()) + 1))

    def apply_weights(self, rows: Tensor, vectors: Tensor, power: float = 0.5) -> Tensor:
        """Multiply each row's vector ``z`` by ``weight**power``. By default ``z z^T`` gets the weight."""
        if self._weights is None:
            return vectors
        indices = self._on_device(rows).to(self._weights.device)
        factors = self._weights[indices].to(vectors.device) ** power
        return vectors * factors.view(-1, *[1] * (vectors.ndim - 1))

    def assemble(self, pieces: Iterable[RowVectors], *, keep_bfloat16: bool = False) -> Tensor:
        """A tensor of the output's shape, with the weighted vectors at their rows and zeros elsewhere.

        It is in float32 or wider, unless the output is in bfloat16 and ``keep_bfloat16`` is set. That suits a
        vector that only starts a backward pass, since one over a vocabulary is large.
        """
        dtype = self._table.dtype
        if not (keep_bfloat16 and dtype == torch.bfloat16):
            dtype = accumulation_dtype(dtype)

        table = None
        for rows, vectors in pieces:
            vectors = self.apply_weights(rows, vectors)
            if len(rows) == len(self._table):
                return vectors.to(dtype).reshape(self._shape)
            if table is None:
                table = torch.zeros_like(self._table, dtype=dtype)
            table.index_copy_(0, self._on_device(rows), vectors.to(dtype))

        if table is None:
            table = torch.zeros_like(self._table, dtype=dtype)
        return table.reshape(self._shape)

    def _on_device(self, rows: Tensor) -> Tensor:
        """Row indices on the outputs' device. Every backward pass asks for the same ones."""
        if rows.device == self._table.device:
            return rows
        return self._uploads.upload(rows.numpy(), self._table.device)
