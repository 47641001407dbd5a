"""Squares and fourth powers of per-example gradients, scaled to stay within float32."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from infometric.core.numerics import ldexp, upcast
from infometric.core.sums import FlatSum

# Before they are squared, the two sides of an outer product are scaled to peak at these powers of two.
_BACKWARD_PEAK, _FORWARD_PEAK = 14, 4
_DEEP = 64  # examples, from which on the arithmetic of a product outweighs its memory traffic
FEW = 4  # directions, up to which a call for each is quicker than one for all


class PowerSums:
    """What the gradients ``g``, of shape ``(K, B, size)``, of one backward pass share when they are summed.

    The squares are ``g**2``. The fourth powers are ``noise * g**4`` or, without a ``noise``, the square of
    each example's ``(g**2).sum(0)``.

    Attributes:
        noise: A factor for each direction, the same for all examples or not.
        peak: Gives the largest magnitude in a tensor of the gradients.
        noisy: The directions whose factor is not zero, with that factor.
        count: How many squares of each example are behind its fourth powers.
    """

    def __init__(self, noise: Sequence[float | Tensor] | None, peak: Callable[[Tensor], float]) -> None:
        self.noise, self.peak = noise, peak
        self.noisy = {k: own for k, own in enumerate(noise or [1.0]) if isinstance(own, Tensor) or own}
        self.count = len(self.noisy)
        self._known: dict[Hashable, Squared] = {}

    def of(self, values: Tensor) -> "Squared":
        """A layer's weight and bias share the gradient at its output, which is squared once for both."""
        if (key := identity(values)) not in self._known:
            self._known[key] = self.square(values.flatten(2), self.peak(values))
        return self._known[key]

    def square(self, values: Tensor, peak: float) -> "Squared":
        """It does not refer to this object: such a cycle would keep a batch alive until it is collected."""
        return Squared(values, peak, self.noisy, whole=self.noise is None or len(values) == 1)

    def of_inputs(self, inputs: Tensor) -> tuple[Tensor, int]:
        """The squares ``(B, n)`` of a linear map's inputs, after dividing by two to the power returned."""
        exponent = math.frexp(self.peak(inputs))[1] - _FORWARD_PEAK
        return _scaled_square(inputs.flatten(2)[0], -exponent), exponent

    def type_of_fourths(self, inputs: Tensor) -> torch.dtype:
        """The type in which to multiply the fourth powers of ``inputs (B, n)`` by those of the outputs.

        An estimator's error bars need two digits. A population's are a difference, and need them all.
        """
        rough = self.noise is not None and inputs.dtype == torch.float32 and len(inputs) >= _DEEP
        return torch.bfloat16 if rough and _multiplies_bfloat16(inputs.device) else inputs.dtype

    def add_tile(
        self, tile: Tensor, examples: slice, squares: Tensor, fourths: Tensor | None, totals: Tensor | None
    ) -> None:
        """Add gradients that are written out, and use them up. ``totals`` go with ``fourths``."""
        if tile.shape[1] == 1 and len(tile) <= (1 if self.noise is None else FEW):
            self._add_example(tile, examples, squares, fourths, totals)
            return
        tile.square_()
        if self.noise is None:
            tile = _total(tile)[None]
        squares.add_(_total(tile.flatten(0, 1)))
        if fourths is None or totals is None:
            return
        for total, (k, noise) in zip(totals, self.noisy.items(), strict=True):
            total[examples] += (square := tile[k]).sum(1)
            if isinstance(noise, Tensor):
                fourths.addmv_(square.square_().T, noise[examples].to(square))
            else:
                fourths.add_(square.square_().sum(0), alpha=noise)

    def _add_example(
        self, tile: Tensor, example: slice, squares: Tensor, fourths: Tensor | None, totals: Tensor | None
    ) -> None:
        """With one example, no sum needs memory of its own."""
        for k in range(len(tile)):
            gradient, noise = tile[k, 0], self.noisy.get(k)
            if fourths is None or totals is None or noise is None:
                squares.addcmul_(gradient, gradient)
                continue
            squares.add_(square := gradient.mul_(gradient))
            totals[list(self.noisy).index(k), example].add_(square.sum())
            if isinstance(noise, Tensor):
                fourths.addcmul_(square.mul_(square), noise[example].to(square))
            else:
                fourths.addcmul_(square, square, value=noise)


@dataclass
class Squared:
    """The powers of ``values (K, B, n)``, whose largest magnitude is ``peak``, for each example.

    The fourth powers are those of the ``noisy`` directions, or of all of an example's as a ``whole``.
    """

    values: Tensor
    peak: float
    noisy: dict[int, float | Tensor]
    whole: bool

    def parts(
        self, squares: FlatSum, fourths: FlatSum | None, exponent: int = 0
    ) -> Iterator[tuple[FlatSum, Tensor, float]]:
        """Each sum, with the rows ``(B, n)`` and the factor that add ``values * 2**exponent`` to it."""
        for order, running in ((2, squares), (4, fourths)):
            if running is not None:
                rows, factor = (self._squares, 1.0) if order == 2 else self._fourths[:2]
                gap = order * (self._exponent + exponent) - running.exponent
                if abs(gap) > 100:  # the factor itself would be beyond float32
                    rows, gap = ldexp(rows, gap), 0
                yield running, rows, factor * 2.0**gap

    def totals(self, squares: FlatSum, exponent: int = 0) -> Tensor:
        """The sums ``(count, B)`` of the squares behind the fourth powers, in the units of ``squares``."""
        return ldexp(self._fourths[2], 2 * (self._exponent + exponent) - squares.exponent)

    @cached_property
    def _exponent(self) -> int:
        return math.frexp(self.peak)[1] - _BACKWARD_PEAK

    @cached_property
    def _squares(self) -> Tensor:
        total = _scaled_square(self.values[0], -self._exponent)
        for direction in range(1, len(self.values)):  # one at a time, to stay in the cache
            _scaled_square(self.values[direction], -self._exponent, onto=total)
        return total

    @cached_property
    def _fourths(self) -> tuple[Tensor, float, Tensor]:
        """The rows, their factor, and the totals."""
        whole, rows, totals = self.whole, [], []
        for k, noise in self.noisy.items():
            square = self._squares if whole else _scaled_square(self.values[k], -self._exponent)
            totals.append(square.sum(1))
            rows.append((square.square() if whole else square.square_(), noise))
        if len(rows) == 1 and isinstance(rows[0][1], float):
            return rows[0][0], rows[0][1], totals[0][None]
        weighted = [
            row.mul_(noise[:, None].to(row) if isinstance(noise, Tensor) else noise) for row, noise in rows
        ]
        return sum(weighted[1:], weighted[0]), 1.0, torch.stack(totals)


def _scaled_square(tensor: Tensor, exponent: int, onto: Tensor | None = None) -> Tensor:
    """``(tensor * 2**exponent)**2``, new or added to ``onto``; in one pass if the factor fits float32."""
    tensor = upcast(tensor)
    if abs(exponent) > 50:
        tensor, exponent = ldexp(tensor, exponent), 0
    base = _zero(tensor.dtype, tensor.device) if onto is None else onto
    return torch.addcmul(base, tensor, tensor, value=4.0**exponent, out=onto)


@cache
def _multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware does, and not an emulation."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def identity(tensor: Tensor) -> Hashable:
    """What live views of the same numbers have in common, such as a layer's weight's and its bias's."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.numel()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.data_ptr(), *(axis for axis in axes if axis[0] > 1)


def view_key(tensor: Tensor) -> Hashable:
    """Equal only for equal views of a tensor that is still alive. It does not keep that alive."""
    return weakref.ref(tensor.untyped_storage()), tensor.shape, identity(tensor)


def _total(tensor: Tensor) -> Tensor:
    return tensor[0] if len(tensor) == 1 else tensor.sum(0)
