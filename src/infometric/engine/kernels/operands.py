"""What the kernels compute per-example gradients from: the two factors of a product, and a look-up.

For a stack of G matrices ``(height, width)``, the gradient of direction k and example b is

    g[k, b, matrix] = sum over its positions t of outer(rows[k, b, matrix, t], columns[k, b, matrix, t]).

Padded positions need no mask, since one of their factors is zero.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Lookup(NamedTuple):
    """What a tied embedding adds to the rows of a single matrix.

    Attributes:
        values: Vectors in float32, ``(K, B, T, width)``.
        slots: Which of its T vectors each example adds to each row, or -1 for none: int32 ``(B, height)``.
    """

    values: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Operands:
    """The per-example gradients of a stack of matrices. The tensors may have any strides.

    Attributes:
        rows: The factor whose features are a matrix's rows, ``(K, B, G, T, height)``.
        columns: The other factor, ``(K, B, G, T, width)``, of the same dtype.
        offsets: For routed positions, ``(G, B + 1)``. The factors are then the same for all examples and
            matrices, and example b has the positions ``offsets[matrix, b] <= t < offsets[matrix, b + 1]``.
        lookup: A term that is added to the products.
        scales: Factors on the products, in float32, ``(K, B)``.
    """

    rows: Tensor
    columns: Tensor
    offsets: Tensor | None = None
    lookup: Lookup | None = None
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The stack's ``(G, height, width)``."""
        return self.rows.shape[2], self.rows.shape[4], self.columns.shape[4]

    @property
    def precision(self) -> str:
        """The name of the factors' dtype, or "TF32" if that is float32 and torch is set to round it so."""
        if self.rows.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "TF32"
        return str(self.rows.dtype).removeprefix("torch.")

    @property
    def variant(self) -> str:
        """A description of all that makes a kernel compile differently."""
        parts = {"routed": self.offsets, "tied": self.lookup, "scaled": self.scales}
        return ", ".join([self.precision, *(word for word, part in parts.items() if part is not None)])

    def select(self, examples: slice) -> Self:
        """The gradients of a range of examples."""
        offsets = self.offsets
        if offsets is not None:
            offsets = offsets[:, examples.start : examples.stop + 1]
        lookup = self.lookup
        if lookup is not None:
            lookup = Lookup(lookup.values[:, examples], lookup.slots[examples])
        scales = None if self.scales is None else self.scales[:, examples]
        return type(self)(self.rows[:, examples], self.columns[:, examples], offsets, lookup, scales)

    def narrow(self, span: slice) -> Self:
        """A span of the flattened stack: some rows of a single matrix, or else some whole matrices."""
        matrices, height, width = self.shape
        if span == slice(0, matrices * height * width):
            return self
        if matrices > 1:
            kept = slice(span.start // (height * width), span.stop // (height * width))
            offsets = None if self.offsets is None else self.offsets[kept]
            return replace(
                self, rows=self.rows[:, :, kept], columns=self.columns[:, :, kept], offsets=offsets
            )

        kept = slice(span.start // width, span.stop // width)
        lookup = None if self.lookup is None else Lookup(self.lookup.values, self.lookup.slots[:, kept])
        return replace(self, rows=self.rows[..., kept], lookup=lookup)
