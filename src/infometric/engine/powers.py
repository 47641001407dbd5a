"""Squares and fourth powers of per-example gradients, scaled to stay within float32's range.

A diagonal Fisher is the sum of ``g**2`` over K *directions* (backward passes) and B examples, and its error
bars need the sum of ``g**4``. A gradient of 1e-12 is nothing unusual, but its fourth power, 1e-48, is zero in
float32. So each tensor is first multiplied by a power of two, which is exact, and the exponent is tracked on
the host:

    absmax(g) = 1e-12, about 2**-39       exponent = -39 - 14 = -53
    squares = (g * 2**53)**2              in units of 2**(2 * exponent), and at most 2**28
    fourths = squares**2                  in units of 2**(4 * exponent), and at most 2**56

The running sums are `FlatSum` objects, whose units are a power of two as well. The ratio of the two units
becomes the ``alpha`` of the addition. `Gradient.add_powers` does the adding, and this module has what its
implementations share.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.compat import cpu_has_bfloat16
from infometric.core.numerics import ldexp, sum_dim_0, upcast
from infometric.core.sums import FlatSum

AbsMaxOf = Callable[[Tensor], float]  # returns the largest magnitude in one of a gradient's tensors

FEW_DIRECTIONS = 4  # up to this many, one call for each direction is quicker than one call for all

# Before they are squared, the two factors of an outer product are scaled to just below these powers of two.
_GRAD_OUTPUT_EXPONENT = 14
_INPUT_EXPONENT = 4

_COMPUTE_BOUND_EXAMPLES = 64  # with at least this many, a product's arithmetic outweighs its memory traffic

# The largest power of two, up or down, that is passed to a kernel as a scalar. float32 ends near 2**127.
_MAX_SCALAR_EXPONENT = 100


class PowerSums:
    """The settings and the cache for adding the powers of one `GradientChunk`'s gradients to running sums.

    For a parameter of P elements with the gradients ``g (K, B, P)``, the sum of squares gets ``g**2``. What
    the sum of fourth powers gets depends on the kind of error bars:

    - For the noise of random directions, ``noise[k] * g[k]**4`` for each direction ``k``. That estimates the
      variance of ``g[k]**2``. A direction is *noisy* if its factor is not zero.
    - For the variance over the population of examples, the square of each example's ``(g**2).sum(0)``.

    Args:
        noise: Each direction's noise factor: a float, or a tensor ``(B,)``. None means the population.
        absmax: Returns the largest magnitude in a tensor of the gradients.

    Attributes:
        is_population: Whether the error bars are those of the population.
        noise_by_direction: The factor of each noisy direction. For the population, all the directions count
            as one, so this is ``{0: 1.0}``.
    """

    def __init__(self, noise: Sequence[float | Tensor] | None, absmax: AbsMaxOf) -> None:
        self.absmax = absmax
        self.noise_by_direction = {
            direction: factor
            for direction, factor in enumerate(noise or [1.0])
            if isinstance(factor, Tensor) or factor != 0
        }
        self.is_population = noise is None
        self._cache: dict[Hashable, ScaledPowers] = {}
        self._noise_tables: dict[torch.device, Tensor] = {}

    def noise_table(self, like: Tensor) -> Tensor:
        """Every direction's and example's noise factor, in float32 on the device of ``like (K, B, ...)``."""
        if like.device not in self._noise_tables:
            table = like.new_zeros(like.shape[:2], dtype=torch.float32)
            for direction, factor in self.noise_by_direction.items():
                table[direction].add_(factor.to(table) if isinstance(factor, Tensor) else factor)
            self._noise_tables[like.device] = table
        return self._noise_tables[like.device]

    def cached_powers(self, values: Tensor) -> "ScaledPowers":
        """The powers of ``values (K, B, ...)``. A layer's weight and bias share those of ``grad_output``."""
        key = memory_key(values)
        if key not in self._cache:
            self._cache[key] = self.powers(values.flatten(2), self.absmax(values))
        return self._cache[key]

    def powers(self, values: Tensor, absmax: float) -> "ScaledPowers":
        """The powers of ``values (K, B, n)``, whose magnitudes are at most ``absmax``."""
        sum_directions = self.is_population or len(values) == 1
        # The result must not refer to this object: that cycle would keep a batch alive until the next GC.
        return ScaledPowers(values, absmax, self.noise_by_direction, sum_directions)

    def squared_input(self, input: Tensor) -> tuple[Tensor, int]:
        """The squares ``(B, n)`` of a linear map's ``input / 2**exponent``, and that exponent."""
        exponent = math.frexp(self.absmax(input))[1] - _INPUT_EXPONENT
        return scaled_square(input.flatten(2)[0], -exponent), exponent

    def fourth_power_dtype(self, input: Tensor) -> torch.dtype:
        """The dtype in which to multiply the fourth powers of ``input (B, n)`` and of ``grad_output``.

        Error bars for the noise of random directions need only two digits, so bfloat16 will do where it is
        faster. The variance over the population is a difference of sums, and needs all the digits.
        """
        if self.is_population or input.dtype != torch.float32 or len(input) < _COMPUTE_BOUND_EXAMPLES:
            return input.dtype
        return torch.bfloat16 if has_bfloat16_hardware(input.device) else input.dtype

    def add_tile(
        self, tile: Tensor, examples: slice, squares: Tensor, fourths: Tensor | None, parameters: int = 1
    ) -> Tensor | None:
        """Add the powers of materialised gradients, which are in the units of the sums already.

        Args:
            tile: The gradients ``(K, b, n)`` of b examples. They are overwritten.
            examples: Which of the chunk's examples those are.
            squares: The sum of squares ``(n,)``.
            fourths: The sum of fourth powers ``(n,)``, if there are error bars.
            parameters: How many parameters of equal size lie side by side in the n elements.

        Returns:
            With ``fourths``, the sum of squares of each noisy direction, example and parameter,
            ``(noisy, b, parameters)``.
        """
        if fourths is None and tile.shape[1] == 1 and len(tile) <= FEW_DIRECTIONS:
            for gradient in tile[:, 0]:
                squares.addcmul_(gradient, gradient)
            return None

        tile.square_()
        if self.is_population:
            tile = sum_dim_0(tile)[None]
        _add_rows(squares, tile.flatten(0, 1))
        if fourths is None:
            return None

        traces = []
        for direction, noise in self.noise_by_direction.items():
            square = tile[direction]
            traces.append(square.view(len(square), parameters, -1).sum(2))
            if isinstance(noise, Tensor):
                fourths.addmv_(square.square_().T, noise[examples].to(square))
            elif len(square) == 1:
                fourths.addcmul_(square[0], square[0], value=noise)
            else:
                _add_rows(fourths, square.square_(), noise)
        return traces[0][None] if len(traces) == 1 else torch.stack(traces)


class _FourthPowers(NamedTuple):
    """Each example's fourth powers, as ``factor * values (B, n)``, and its sums of squares ``(noisy, B)``."""

    values: Tensor
    factor: float
    traces: Tensor


@dataclass
class ScaledPowers:
    """The squares and fourth powers of one tensor, summed over the directions. Each is computed on first use.

    Attributes:
        values: The tensor, ``(K, B, n)``.
        absmax: An upper bound on its magnitudes.
        noise_by_direction: See `PowerSums.noise_by_direction`.
        sum_directions: Whether the fourth powers are the square of the summed squares.
    """

    values: Tensor
    absmax: float
    noise_by_direction: dict[int, float | Tensor]
    sum_directions: bool

    def squares(self, target: FlatSum, exponent: int = 0) -> tuple[Tensor, float]:
        """The squares ``(B, n)`` of ``values * 2**exponent``, and their ``alpha`` in ``target``'s units."""
        return _in_units(self._squares, 1.0, 2 * (self._exponent + exponent) - target.exponent)

    def fourths(self, target: FlatSum, exponent: int = 0) -> tuple[Tensor, float]:
        """Like `squares`, for the fourth powers times their noise factors."""
        values, factor, _ = self._fourths
        return _in_units(values, factor, 4 * (self._exponent + exponent) - target.exponent)

    def traces(self, squares: FlatSum, exponent: int = 0) -> Tensor:
        """Each noisy direction's and example's sum of squares, ``(noisy, B)``, in ``squares``'s units."""
        return ldexp(self._fourths.traces, 2 * (self._exponent + exponent) - squares.exponent)

    @cached_property
    def _exponent(self) -> int:
        return math.frexp(self.absmax)[1] - _GRAD_OUTPUT_EXPONENT

    @cached_property
    def _squares(self) -> Tensor:
        total = scaled_square(self.values[0], -self._exponent)
        for direction in range(1, len(self.values)):  # one at a time, to stay in the cache
            scaled_square(self.values[direction], -self._exponent, add_to=total)
        return total

    @cached_property
    def _fourths(self) -> _FourthPowers:
        fourths = []
        traces = []
        for direction in self.noise_by_direction:
            if self.sum_directions:
                traces.append(self._squares.sum(1))
                fourths.append(self._squares.square())
            else:
                square = scaled_square(self.values[direction], -self._exponent)
                traces.append(square.sum(1))
                fourths.append(square.square_())

        noises = list(self.noise_by_direction.values())
        if len(noises) == 1 and isinstance(noises[0], float):  # a single number is left for the ``alpha``
            return _FourthPowers(fourths[0], noises[0], traces[0][None])

        for fourth, noise in zip(fourths, noises, strict=True):
            fourth.mul_(noise[:, None].to(fourth) if isinstance(noise, Tensor) else noise)
        return _FourthPowers(sum(fourths[1:], fourths[0]), 1.0, torch.stack(traces))


def _in_units(values: Tensor, factor: float, exponent: int) -> tuple[Tensor, float]:
    """``values * factor * 2**exponent``, as a tensor and an ``alpha`` that float32 can hold."""
    if abs(exponent) > _MAX_SCALAR_EXPONENT:
        return ldexp(values, exponent), factor
    return values, factor * 2.0**exponent


def scaled_square(tensor: Tensor, exponent: int, add_to: Tensor | None = None) -> Tensor:
    """``(tensor * 2**exponent)**2`` in float32 or wider, as a new tensor or added to ``add_to`` in place.

    This is one kernel, unless ``4**exponent`` is near or beyond the limits of float32.
    """
    tensor = upcast(tensor)
    if 2 * abs(exponent) > _MAX_SCALAR_EXPONENT:
        tensor = ldexp(tensor, exponent)
        exponent = 0
    base = _zero(tensor.dtype, tensor.device) if add_to is None else add_to
    return torch.addcmul(base, tensor, tensor, value=4.0**exponent, out=add_to)


def memory_key(tensor: Tensor) -> Hashable:
    """A cache key that is equal for views of the same elements, for as long as they are alive.

    It ignores dimensions of size 1, in which the ``grad_output`` of a layer's weight and bias differ.
    """
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.numel()
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.data_ptr(), *((size, stride) for size, stride in dims if size > 1)


def view_key(tensor: Tensor) -> Hashable:
    """A key that is equal only for the same view of the same live storage. It does not keep that alive."""
    return weakref.ref(tensor.untyped_storage()), tensor.shape, memory_key(tensor)


@cache
def has_bfloat16_hardware(device: torch.device) -> bool:
    """Whether a device multiplies bfloat16 without emulation."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and cpu_has_bfloat16()


@cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


@cache
def _ones(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(length, dtype=dtype, device=device)


def _add_rows(total: Tensor, rows: Tensor, alpha: float = 1) -> None:
    """Add ``alpha`` times the sum of ``rows (N, n)`` to ``total (n,)``."""
    if len(rows) == 1 or rows.is_cpu:
        total.add_(sum_dim_0(rows), alpha=alpha)
    else:  # one launch, and no temporary
        total.addmv_(rows.T, _ones(len(rows), rows.dtype, rows.device), alpha=alpha)
