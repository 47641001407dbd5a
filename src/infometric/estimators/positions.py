"""The positions of a batch that count, as rows of one table."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.core.memory import tile_size
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.geometry.families.base import Family
from infometric.model.outputs import Output

Piece = tuple[Tensor, Tensor]  # row numbers, and a vector for each


class Positions:
    """A batch's outputs with one row per position, checked and detached.

    The bookkeeping stays on the CPU, so that it never waits for an accelerator.

    Attributes:
        mask: Which positions count, ``(examples, positions)``.
        counts: How many do in each example.
        event: The shape of one position's output.
    """

    def __init__(self, output: Output, family: Family) -> None:
        self._shape = output.values.shape
        self._table = output.values.detach().flatten(0, 1)
        self._weights = None if output.weights is None else output.weights.flatten()
        everywhere = torch.ones(self._shape[:2], dtype=torch.bool, device="cpu")
        self.mask = everywhere if output.mask is None else output.mask.cpu()
        self.counts = self.mask.sum(1)
        self.event = self._shape[2:]
        self._uploads: dict[bytes, Tensor] = {}
        try:
            family.check(self._table)
        except NonFiniteError:  # which is no fault where it does not count
            for rows in self.chunks():
                family.check(self.at(rows))

    def at(self, rows: Tensor) -> Tensor:
        """The outputs of some rows, given in order, in float32 or wider. Do not write to them."""
        table = self._table
        return upcast(table if len(rows) == len(table) else table.index_select(0, self._uploaded(rows)))

    @property
    def rows(self) -> Tensor:
        """All the rows that count."""
        return self.mask.flatten().nonzero()[:, 0]

    def chunks(self, examples: Tensor | None = None) -> Iterator[Tensor]:
        """The rows of the chosen examples, in runs that are short enough to work on in the cache."""
        mask = self.mask.numpy() if examples is None else self.mask.numpy() & examples.numpy()[:, None]
        rows = np.flatnonzero(mask)
        size = max(1, 2 * tile_size(self._table.device) // self.event.numel())
        return (torch.from_numpy(rows[start : start + size]) for start in range(0, len(rows), size))

    def layers(self, examples: Tensor) -> Iterator[Tensor]:
        """The rows of each chosen example's first position that counts, then of its second, and so on."""
        order = (self.mask.cumsum(1) * (self.mask & examples[:, None])).flatten()
        return ((order == place).nonzero()[:, 0] for place in range(1, int(order.max()) + 1))

    def weigh(self, rows: Tensor, vectors: Tensor, power: float = 0.5) -> Tensor:
        """Some rows' vectors times the roots of their weights, or another ``power`` of them."""
        if self._weights is None:
            return vectors
        weights = self._weights[self._uploaded(rows).to(self._weights.device)].to(vectors.device)
        return vectors * (weights**power).view(-1, *[1] * (vectors.ndim - 1))

    def assemble(self, pieces: Iterable[Piece], *, seed: bool = False) -> Tensor:
        """A vector in the output's shape with the pieces, weighed, and zeros elsewhere.

        One that only has to ``seed`` a backward pass stays in bfloat16: over a vocabulary, it is large.
        """
        table, dtype = None, self._table.dtype
        dtype = dtype if seed and dtype == torch.bfloat16 else accumulation_dtype(dtype)
        for rows, vectors in pieces:
            vectors = self.weigh(rows, vectors)
            if len(rows) == len(self._table):
                return vectors.to(dtype).reshape(self._shape)
            table = torch.zeros_like(self._table, dtype=dtype) if table is None else table
            table.index_copy_(0, self._uploaded(rows), vectors.to(dtype))
        return (torch.zeros_like(self._table, dtype=dtype) if table is None else table).reshape(self._shape)

    def _uploaded(self, rows: Tensor) -> Tensor:
        """The rows on the outputs' device. Each pass asks for the same, and each copy is a wait."""
        if rows.device == self._table.device:
            return rows
        if (key := rows.numpy().tobytes()) not in self._uploads:
            self._uploads[key] = rows.to(self._table.device)
        return self._uploads[key]
