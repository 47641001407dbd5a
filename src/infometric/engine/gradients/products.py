"""Per-example gradients of a linear map's weight, kept as the two factors of a matrix product.

For ``y = x @ weight.T``, one example's gradient is ``grad_output.T @ input``: a sum of outer products over
its T positions, such as tokens. The factors have ``T * (out + in)`` elements, and the product has
``out * in``. So the product is formed one tile at a time, or not at all where a reduction can be computed
from the factors. There is a gradient for each of K directions (backward passes) and B examples; see `base`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import cast_like, ldexp, ldexp_, to_float64, upcast
from infometric.core.precision import full_float32
from infometric.core.sums import FlatSum
from infometric.engine.gradients.base import Gradient, StackShape, Tile
from infometric.engine.powers import FEW_DIRECTIONS, AbsMaxOf, PowerSums, has_bfloat16_hardware

_LARGE_MATRIX = 2**16  # with at least this many elements, a call's overhead is small beside its work
_SAMPLED_FEATURES = 32
_BFLOAT16_SPEEDUP = 8  # over float32, roughly, of a product on hardware that has bfloat16
_SAFE_EXPONENT = 24  # factors whose largest magnitude is within 2**-24 to 2**24 have Gram matrices in range


@dataclass(frozen=True)
class FactoredGradient(Gradient):
    """The gradients of the weight of a linear map or a convolution, as two factors.

    Attributes:
        grad_output: The gradient at the map's output, ``(K, B, ...)``.
        input: The map's input, ``(1, B, ...)``.
        transposed: Whether the weight has the input features first, as in ``x @ weight``. That of
            ``nn.Linear`` has the output features first.
    """

    grad_output: Tensor
    input: Tensor
    transposed: bool

    @property
    @abstractmethod
    def out_features(self) -> int:
        """The number of the map's output features, over all its groups."""

    def select(self, examples: slice) -> Self:
        return replace(self, grad_output=self.grad_output[:, examples], input=self.input[:, examples])

    def bound(self, absmax: AbsMaxOf) -> float:
        positions = self.grad_output.shape[2:].numel() // self.out_features
        return absmax(self.grad_output) * absmax(self.input) * positions

    def times_power_of_two(self, exponent: int) -> Self:
        if self.grad_output.numel() < self.input.numel():  # scale the smaller factor
            return replace(self, grad_output=ldexp(self.grad_output, exponent))
        return replace(self, input=ldexp(self.input, exponent))


@dataclass(frozen=True)
class LinearGradient(FactoredGradient):
    """The gradients of a stack of G matrices, each a sum of outer products over T positions.

    G counts the *groups*: the matrices of a ``bmm``, or the groups of a convolution. For ``mm`` it is 1.

    The gradient at the output is ``(K, B, G, T, out)``, and the input is ``(1, B, G, T, in)``. They are
    multiplied in their own dtype, because on an accelerator float32 is many times slower than half precision.

    Attributes:
        in_float16: Whether to multiply them in float16. They are then rescaled first, to fit its range.
    """

    in_float16: bool = False

    @property
    def out_features(self) -> int:
        return self.grad_output.shape[2] * self.grad_output.shape[4]

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """The factor whose features are the weight's rows, and the one whose features are its columns."""
        return (self.input, self.grad_output) if self.transposed else (self.grad_output, self.input)

    @property
    def is_outer_product(self) -> bool:
        """Whether each gradient is a single outer product: one group, and one position."""
        return self.grad_output.shape[2:4] == (1, 1)

    @property
    def alignment(self) -> int:
        """The length of a row of the weight. A weight with several groups is never split."""
        rows, columns = self.factors
        groups = rows.shape[2]
        width = columns.shape[4]
        return width if groups == 1 else groups * rows.shape[4] * width

    def trimmed(self) -> Self:
        """Drop the leading and trailing positions at which ``grad_output`` is zero in every example.

        Those are padding, and in a classifier's last layer all but the pooled token. Looking for them would
        make an accelerator wait, and is not worth its time for a small matrix.
        """
        positions, out_features = self.grad_output.shape[3:]
        is_large = out_features * self.input.shape[4] >= _LARGE_MATRIX
        if not (positions > 1 and is_large and self.grad_output.is_cpu):
            return self

        kept = _nonzero_span(self.grad_output)
        return replace(self, grad_output=self.grad_output[..., kept, :], input=self.input[..., kept, :])

    def dense(self, span: slice = slice(None)) -> Tensor:
        rows, columns = self.factors
        if rows.shape[2] == 1:  # with several groups, the span is the whole weight
            width = columns.shape[4]
            start, stop, _ = span.indices(rows.shape[4] * width)
            rows = rows[..., start // width : stop // width]
        if not self.in_float16:
            return _multiply(rows, columns).flatten(2)

        rows, row_scales = _to_float16(rows)
        columns, column_scales = self._float16_columns
        return _multiply(rows, columns).mul_(row_scales.mT).mul_(column_scales).flatten(2)

    def tiles(self, like: Tensor, alignment: int = 1) -> Iterator[Tile]:
        directions, batch_size, groups = self.grad_output.shape[:3]
        if self.in_float16 or groups > 1 or not prefers_single_example_tiles(directions, like):
            return super().tiles(like, alignment)

        rows, columns = (factor[:, :, 0].unbind(1) for factor in self.factors)
        examples = list(zip(range(batch_size), rows, columns, strict=True))
        for number in _ends_in_use(self.grad_output).logical_not_().nonzero()[:, 0].tolist():
            trimmed_rows, trimmed_columns = self.select(slice(number, number + 1)).trimmed().factors
            examples[number] = (number, trimmed_rows[:, 0, 0], trimmed_columns[:, 0, 0])
        return single_example_tiles(examples, alignment)

    def add_powers(self, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None) -> Tensor | None:
        """See `Gradient.add_powers`. The powers of one outer product are the outer product of the powers."""
        if not self.is_outer_product:
            return super().add_powers(powers, squares, fourths)

        input_powers, exponent = powers.squared_input(self.input)
        input_powers = input_powers.to(squares.buffer.dtype)
        scaled = powers.cached_powers(self.grad_output)
        self._add_outer_products(squares, input_powers, *scaled.squares(squares, exponent))
        if fourths is None:
            return None

        traces = scaled.traces(squares, exponent) * input_powers.sum(1)
        dtype = powers.fourth_power_dtype(input_powers)
        input_powers = input_powers.square_().to(dtype)
        self._add_outer_products(fourths, input_powers, *scaled.fourths(fourths, exponent))
        return traces

    def margins(self, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
        """See `Gradient.margins`. With few positions, ``(T, T)`` Gram matrices beat the product.

        They are in full float32, because they square any cancellation between the positions. That is severe
        for attention's keys, whose gradients sum to zero while their inputs share a large mean.
        """
        rows, columns = self.factors
        groups, positions, height = rows.shape[2:]
        width = columns.shape[4]
        if positions == 1 and shape == (groups, height, width):
            return _outer_product_margins(rows, columns), _outer_product_margins(columns, rows)

        gram_cost = 2 * positions * (height + width)
        if rows.dtype == torch.bfloat16 and has_bfloat16_hardware(rows.device):
            gram_cost *= _BFLOAT16_SPEEDUP
        if shape != (groups, height, width) or self.in_float16 or gram_cost > height * width:
            return super().margins(shape, absmax)

        _, row_exponent = math.frexp(absmax(rows))
        _, column_exponent = math.frexp(absmax(columns))
        exponent = 0
        if max(abs(row_exponent), abs(column_exponent)) > _SAFE_EXPONENT:
            rows = ldexp(rows, -row_exponent)
            columns = ldexp(columns, -column_exponent)
            exponent = row_exponent + column_exponent

        with full_float32(convolutions=False):
            return _squared_row_norms(rows, columns, exponent), _squared_row_norms(columns, rows, exponent)

    def _add_outer_products(self, target: FlatSum, inputs: Tensor, outputs: Tensor, alpha: float) -> None:
        """Add ``alpha`` times the summed outer products of ``outputs (B, out)`` and ``inputs (B, in)``."""
        outputs = outputs.to(inputs.dtype)
        rows, columns = (inputs, outputs) if self.transposed else (outputs, inputs)
        width = columns.shape[1]
        for span in target.spans(width, rows.device):
            with target.adding(span, rows.device) as total:
                rows_in_span = rows[:, span.start // width : span.stop // width]
                _addmm_(total.view(-1, width), rows_in_span.T, columns, alpha)

    @cached_property
    def _float16_columns(self) -> tuple[Tensor, Tensor]:
        """The columns' factor from `_to_float16`, which every span shares."""
        _, columns = self.factors
        return _to_float16(columns)


def prefers_single_example_tiles(directions: int, like: Tensor) -> bool:
    """Whether to materialise a matrix of the size and device of ``like`` with `single_example_tiles`.

    On a CPU, summing a large tile over several examples costs more than the calls that it saves.
    """
    return like.is_cpu and directions <= FEW_DIRECTIONS and like.numel() >= _LARGE_MATRIX


def single_example_tiles(
    examples: Sequence[tuple[int, Tensor, Tensor]], alignment: int, offset: int = 0
) -> Iterator[Tile]:
    """Materialise one matrix's gradients for one example at a time, always into the same buffer.

    Args:
        examples: Each example's number, and its two `LinearGradient.factors` as ``(K or 1, T, features)``.
        alignment: The spans end on multiples of this.
        offset: Where the matrix starts in the flattened parameter.
    """
    _, rows, columns = examples[0]
    directions = max(len(rows), len(columns))
    height = rows.shape[2]
    width = columns.shape[2]
    alignment = math.lcm(alignment, width)

    num_spans = math.ceil(directions * height * width / tile_size(rows.device))
    rows_per_span = math.ceil(height * width / num_spans / alignment) * alignment // width
    buffer = rows.new_empty(directions * rows_per_span * width)
    operands = [
        (slice(number, number + 1), rows.mT.expand(directions, -1, -1), columns.expand(directions, -1, -1))
        for number, rows, columns in examples
    ]

    for start in range(0, height, rows_per_span):
        stop = min(start + rows_per_span, height)
        span = slice(offset + start * width, offset + stop * width)
        tile = buffer[: directions * (stop - start) * width].view(directions, 1, -1)
        targets = tile.view(directions, -1, width).unbind()
        for example, left, right in operands:
            for direction, target in enumerate(targets):
                torch.mm(left[direction, start:stop], right[direction], out=target)
            yield example, span, upcast(tile)


def _ends_in_use(grad_output: Tensor) -> Tensor:
    """For each example, whether a few features show a gradient at its first and last position, ``(B,)``."""
    last = max(1, grad_output.shape[3] - 1)
    return grad_output[..., ::last, :_SAMPLED_FEATURES].any((0, 2, 4)).all(1)


def _nonzero_span(grad_output: Tensor) -> slice:
    """The positions from the first to the last at which ``grad_output (..., T, out)`` is not zero."""
    if _ends_in_use(grad_output).any():
        return slice(None)

    # A few features show most of the positions. Only the first and those outside are read in full.
    in_use = _has_gradient(grad_output[..., :_SAMPLED_FEATURES])
    sampled = _span_of(in_use)
    for outside in (slice(0, sampled.start + 1), slice(sampled.stop, None)):
        in_use[outside] = _has_gradient(grad_output[..., outside, :])
    return _span_of(in_use)


def _has_gradient(grad_output: Tensor) -> Tensor:
    """Whether any direction, example or feature has a gradient at each position, ``(T,)``."""
    return torch.maximum(grad_output.amax(4), -grad_output.amin(4)).flatten(0, 2).any(0)


def _span_of(in_use: Tensor) -> slice:
    """The positions from the first to the last that are in use. If none is, position 0."""
    positions = in_use.nonzero()[:, 0].tolist() or [0]
    return slice(positions[0], positions[-1] + 1)


def _addmm_(total: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """``total.addmm_``, which also takes operands of a narrower dtype. It multiplies those tile by tile."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=alpha)
        return

    height = max(1, tile_size(total.device) // total.shape[1])
    for total_rows, left_rows in zip(total.split(height), left.split(height), strict=True):
        total_rows.add_(left_rows @ right, alpha=alpha)


def _multiply(rows: Tensor, columns: Tensor) -> Tensor:
    """``rows.mT @ columns`` for factors ``(K or 1, B, G, T, features)``, upcast afterwards."""
    directions = len(rows)
    if directions == 1 or len(columns) > 1:
        return upcast(rows.mT @ columns)

    # All the directions share the columns, which broadcasting would copy K times.
    if directions <= FEW_DIRECTIONS and rows[0].numel() >= _LARGE_MATRIX:  # a loop copies neither factor
        product = rows.new_empty(*rows.shape[:3], rows.shape[4], columns.shape[4])
        for direction_rows, target in zip(rows, product, strict=True):
            torch.matmul(direction_rows.mT, columns[0], out=target)
        return upcast(product)

    tall_product = rows.permute(1, 2, 0, 4, 3).flatten(2, 3) @ columns[0]  # (B, G, K * height, width)
    return upcast(torch.unflatten(tall_product, 2, (directions, -1)).movedim(2, 0))


def _to_float16(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each feature by a scale, and return the float16 factor and the scales ``(..., 1, features)``.

    No element is then above ``128 / sqrt(T)``, so a sum of T products is at most ``2**14``, which float16
    holds.
    """
    scales = factor.abs().amax(3, keepdim=True).mul_(math.sqrt(factor.shape[3]) / 128)
    scales.clamp_min_(torch.finfo(scales.dtype).tiny)
    return (factor / scales).half(), scales


def _outer_product_margins(left: Tensor, right: Tensor) -> Tensor:
    """The squared norm of each row of ``left.mT @ right``, for factors with one position."""
    left = upcast(left[..., 0, :])
    right_norm = torch.linalg.vector_norm(to_float64(right), dim=4)  # whose squares float32 may not hold
    return (left * cast_like(right_norm, left)).square_()


def _squared_row_norms(left: Tensor, right: Tensor, exponent: int) -> Tensor:
    """The squared norm of each row of ``2**exponent * left.mT @ right``, without forming that product.

    For a column ``a`` of ``left``, it is ``a^T (right right^T) a``, scaled.
    """
    gram = reduce(Tensor.add_, (block @ block.mT for block in _feature_blocks(right)))
    ldexp_(gram, 2 * exponent)
    norms = [(gram @ block).mul_(block).sum(3) for block in _feature_blocks(left)]
    return torch.cat(norms, 3).clamp_min_(0)  # rounding can make them negative


def _feature_blocks(factor: Tensor) -> Iterator[Tensor]:
    """A factor in float32 or wider, about a tile of its features at a time."""
    width = max(1, tile_size(factor.device) // factor.shape[:4].numel())
    return map(upcast, factor.split(width, 4))
