"""`Gradient.add_powers` and `Gradient.margins`, by a fused kernel wherever one can run and suits the form."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from infometric.core.dispatch import dispatcher_for
from infometric.core.memory import tile_size
from infometric.core.sums import FlatSum
from infometric.engine.gradients import Gradient, LinearGradient
from infometric.engine.gradients.base import StackShape, Traces
from infometric.engine.kernels.forms import operands_of
from infometric.engine.kernels.operands import Operands
from infometric.engine.powers import AbsMaxOf, PowerSums

# A kernel squares a whole matrix for each example, however few its positions. PyTorch then has cheaper ways:
# the powers of a single outer product, and the margins from Gram matrices over the positions.
_MIN_POSITIONS_FOR_POWERS = 2
_MIN_POSITIONS_FOR_MARGINS = 32

_MAX_SCALE_EXPONENT = 100  # a kernel takes its scale as a float32

# How far the reference may be off, by the precision of the product. Unlike a kernel, it rounds each gradient
# to that precision, and a fourth power has four times the error.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 2e-2, "TF32": 2e-2, "float32": 1e-3}


def add_powers(
    gradient: Gradient, powers: PowerSums, squares: FlatSum, fourths: FlatSum | None
) -> Tensor | None:
    """See `Gradient.add_powers`."""
    device = gradient.device
    dispatcher = dispatcher_for(device)
    exponent = -squares.exponent // 2
    fits_float32 = squares.buffer.dtype == torch.float32 and abs(exponent) <= _MAX_SCALE_EXPONENT
    operands = _operands(gradient, _MIN_POSITIONS_FOR_POWERS) if dispatcher and fits_float32 else None
    if dispatcher is None or operands is None:
        return gradient.add_powers(powers, squares, fourths)

    sums = [squares] if fourths is None else [squares, fourths]
    error_bars = "no" if fourths is None else "population" if powers.is_population else "dataset"
    traces = Traces(operands.rows.shape[1])
    for span in _spans(operands, gradient.alignment):
        with ExitStack() as stack:
            targets, dithers = zip(*(_target(stack, total, span, device) for total in sums), strict=True)
            span_traces = dispatcher.run(
                "powers",
                f"{operands.variant}, {error_bars} error bars",
                device,
                partial(_kernel_powers, operands.narrow(span), powers, exponent, dithers),
                partial(_reference_powers, gradient, span, powers, exponent, dithers),
                tolerance=_TOLERANCES[operands.precision],
                sums=targets,
            )
        if span_traces is not None:
            traces.add(slice(None), span_traces)
    return traces.total


def margins(gradient: Gradient, shape: StackShape, absmax: AbsMaxOf) -> tuple[Tensor, Tensor]:
    """See `Gradient.margins`."""
    dispatcher = dispatcher_for(gradient.device)
    operands = _operands(gradient, _MIN_POSITIONS_FOR_MARGINS) if dispatcher else None
    if dispatcher is None or operands is None or operands.shape != shape:
        return gradient.margins(shape, absmax)

    return dispatcher.run(
        "margins",
        operands.variant,
        gradient.device,
        partial(_kernel_margins, operands),
        partial(gradient.margins, shape, absmax),
        tolerance=_TOLERANCES[operands.precision],
    )


def _operands(gradient: Gradient, min_positions: int) -> Operands | None:
    if isinstance(gradient, LinearGradient) and gradient.input.shape[3] < min_positions:
        return None
    return operands_of(gradient)


def _spans(operands: Operands, alignment: int) -> Iterator[slice]:
    """Spans of about a tile. They bound the memory of a comparison, and of a term for a sum on the host."""
    matrices, height, width = operands.shape
    size = matrices * height * width
    unit = math.lcm(alignment, height * width if matrices > 1 else 128 * width)  # keeps the rows aligned
    length = max(1, tile_size(operands.rows.device) // unit) * unit
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


def _target(stack: ExitStack, total: FlatSum, span: slice, device: torch.device) -> tuple[Tensor, float]:
    """The tensor on ``device`` that a span's term is added to, and the dither that the term still needs."""
    if total.buffer.device == device:
        return total.buffer[span], total.dither
    return stack.enter_context(total.adding(span, device)), 0.0


def _kernel_powers(
    operands: Operands, powers: PowerSums, exponent: int, dithers: tuple[float, ...], *sums: Tensor
) -> Tensor | None:
    from infometric.engine.kernels import products

    has_noise = len(sums) > 1 and not powers.is_population
    noise = powers.noise_table(operands.rows) if has_noise else None
    traces = products.add_powers(operands, 2.0**exponent, noise, sums, dithers)
    if traces is None:
        return None
    if powers.is_population:
        return traces.sum(0, keepdim=True)
    if len(powers.noise_by_direction) == len(traces):
        return traces
    return torch.stack([traces[direction] for direction in powers.noise_by_direction])


def _reference_powers(
    gradient: Gradient,
    span: slice,
    powers: PowerSums,
    exponent: int,
    dithers: tuple[float, ...],
    *sums: Tensor,
) -> Tensor | None:
    terms = [total * dither if dither else total for total, dither in zip(sums, dithers, strict=True)]
    traces = Traces(gradient.tensors[0].shape[1])
    for examples, tile_span, tile in gradient.times_power_of_two(exponent).tiles_within(span):
        in_term = slice(tile_span.start - span.start, tile_span.stop - span.start)
        squares, *fourths = (term[in_term] for term in terms)
        tile_traces = powers.add_tile(tile, examples, squares, fourths[0] if fourths else None)
        if tile_traces is not None:
            traces.add(examples, tile_traces[..., 0])

    for total, term in zip(sums, terms, strict=True):
        if term is not total:
            total += term
    return traces.total


def _kernel_margins(operands: Operands) -> tuple[Tensor, Tensor]:
    from infometric.engine.kernels import products

    return products.margins(operands)
