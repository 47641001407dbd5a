"""Running sums of Gram matrices ``X^T X``, such as KFAC's factors.

They are symmetric, so only the upper triangle is computed, in about half the work of a general product.

On CUDA, a half-precision ``X`` is multiplied in its own dtype and summed in float32. That loses nothing, as
float32 holds the product of two such numbers exactly. The result must never be rounded to half precision:
that would swamp the small eigenvalues, on which a solve depends.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Self

import torch
from torch import Tensor

from infometric.core.sums import RunningSum

_PANEL_ROWS = 128  # rows of the sum to update at once, from the diagonal rightwards
_ACCELERATOR_PANEL_ROWS = 1024  # the same, where a product must be large to keep the device busy
_BUFFERED_ROWS = 1024  # rows of X to collect, enough for a product to outweigh reading and writing the sum


class GramSum(RunningSum):
    """G separate sums of Gram matrices, ``(G, n, n)``. Only the upper triangle of `buffer` is valid.

    Every product reads and writes the whole sum, so short inputs are buffered and multiplied together.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(shape, dtype, device)
        self._pending_rows: list[Tensor] = []

    def add(self, x: Tensor, first_group: int = 0) -> None:
        """Add ``x^T x``.

        Args:
            x: ``(groups, rows, features)``. If the sum has one feature more, a column of ones is implied,
                as for a bias.
            first_group: The matrix to start at, if ``x`` has fewer groups than the sum.
        """
        groups, rows, _ = x.shape
        if not rows:
            return
        if rows >= self._flush_threshold or groups < len(self.buffer):
            _add_gram(self.buffer[first_group : first_group + groups], x.to(self.buffer.device))
            return

        self._pending_rows.append(x.to(self.buffer.device, copy=True))  # a loader may reuse the memory of x
        if sum(buffered.shape[1] for buffered in self._pending_rows) >= self._flush_threshold:
            self._flush()

    def scaled_total(self, factor: float) -> Tensor:
        self._flush()
        return super().scaled_total(factor)

    def total(self, factor: float = 1.0) -> Tensor:
        """``factor`` times the sum, as full symmetric matrices."""
        return _symmetrise_(super().total(factor))

    def collapse(self) -> Tensor:
        self._flush()
        return super().collapse()

    def decay(self, factor: float) -> None:
        self._flush()
        super().decay(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """The state, with the buffered rows as they are: flushing them would change the rounding."""
        state = super().state_dict()
        if self._pending_rows:
            state["waiting"] = torch.cat(self._pending_rows, 1)
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], device: torch.device) -> Self:
        sum_state = {key: tensor for key, tensor in state.items() if key != "waiting"}
        restored = super().from_state(sum_state, device)
        if "waiting" in state:
            restored._pending_rows.append(state["waiting"].to(device, copy=True))
        return restored

    @property
    def _flush_threshold(self) -> int:
        """How many pending rows trigger a product. That many take at most twice the sum's memory."""
        return min(_BUFFERED_ROWS, 2 * self.buffer.shape[-1])

    def _flush(self) -> None:
        if not self._pending_rows:
            return
        x = self._pending_rows[0] if len(self._pending_rows) == 1 else torch.cat(self._pending_rows, 1)
        _add_gram(self.buffer, x)
        self._pending_rows = []


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add ``x^T x`` to the upper triangles of ``total``, one panel of rows at a time."""
    if not _sums_in_wider_dtype(x.device, x.dtype, total.dtype):
        x = x.to(total.dtype)
    _, rows, features = x.shape
    if len(total) == 1:  # baddbmm_ would copy a target that is not contiguous, and addmm_ does not
        total = total[0]
        x = x[0]

    if total.shape[-1] > features:  # the implied column of ones
        total[..., :features, features].add_(x.sum(-2, dtype=total.dtype))
        total[..., features, features].add_(rows)

    height = _panel_rows(total)
    for index, panel in enumerate(x.mT.split(height, -2)):
        start = index * height
        _add_product(total[..., start : start + panel.shape[-2], start:features], panel, x[..., start:])


def _add_product(target: Tensor, left: Tensor, right: Tensor) -> None:
    """Add ``left @ right`` to a matrix or a stack of them, whose dtype may be wider than theirs."""
    if left.dtype == target.dtype and target.ndim == 2:
        target.addmm_(left, right)
    elif left.dtype == target.dtype:
        target.baddbmm_(left, right)
    elif target.ndim == 3:
        target += torch.bmm(left, right, out_dtype=target.dtype)
    elif target.stride(0) % 4:  # as with a bias. cuBLAS's quick kernels need rows that start on 16 bytes.
        target += torch.mm(left, right, out_dtype=target.dtype)
    else:
        torch.addmm(target, left, right, out_dtype=target.dtype, out=target)


@cache
def _sums_in_wider_dtype(device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> bool:
    """Whether a device adds products of half-precision matrices to a float32 one, without a copy of them.

    That depends on the version of torch and on the GPU, so it is tried. torch 2.9 refuses.
    """
    if device.type != "cuda" or narrow.itemsize != 2 or wide != torch.float32:
        return False
    total = torch.ones(8, 8, dtype=wide, device=device)
    ones = total.to(narrow)
    try:
        torch.addmm(total, ones, ones, out_dtype=wide, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())


def _panel_rows(matrices: Tensor) -> int:
    return _PANEL_ROWS if matrices.is_cpu else _ACCELERATOR_PANEL_ROWS


def _symmetrise_(matrices: Tensor) -> Tensor:
    """Copy the upper triangles of ``(G, n, n)`` to the lower ones, in place."""
    height = _panel_rows(matrices)
    for start in range(0, matrices.shape[2], height):
        panel = slice(start, start + height)
        below = slice(start + height, None)
        on_diagonal = matrices[:, panel, panel]
        on_diagonal.copy_(on_diagonal.triu() + on_diagonal.triu(1).mT)
        matrices[:, below, panel] = matrices[:, panel, below].mT
    return matrices
