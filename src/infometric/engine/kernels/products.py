"""The powers and the margins of per-example gradients in Triton: the launches of `programs`.

The tiles are fixed, since tuning them by timing would change the order of the sums from run to run. They
spill no registers, and fit the 99 KiB of shared memory that a block has on sm_86 and sm_89.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.engine.kernels import programs
from infometric.engine.kernels.operands import Operands

_ALIGNMENT = 16  # Triton pipelines wide loads only if it knows addresses and strides to be multiples of this
_BUSY_PROGRAMS = 256  # enough to occupy any GPU; a constant, so that the order of the sums does not vary
_MIN_STEPS = 64  # of a program's loop over positions; sharing out fewer costs more in launches than it saves


class Tiling(NamedTuple):
    """A program's tile, the positions in a step of its loop, its warps, and the steps that it prefetches."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int


# By the precision of the product. `margins` keeps one tile in registers, and `add_powers` up to three.
_MARGIN_TILINGS = {
    "bfloat16": Tiling(128, 128, 64, 8, 3),
    "float16": Tiling(128, 128, 64, 8, 3),
    "TF32": Tiling(128, 128, 16, 8, 3),
    "float32": Tiling(128, 64, 16, 8, 3),
}
_POWER_TILINGS = {
    "bfloat16": Tiling(128, 64, 64, 8, 4),
    "float16": Tiling(128, 64, 64, 8, 4),
    "TF32": Tiling(128, 64, 16, 8, 3),
    "float32": Tiling(64, 64, 16, 4, 3),
}


def add_powers(
    operands: Operands, scale: float, noise: Tensor | None, sums: Sequence[Tensor], dithers: Sequence[float]
) -> Tensor | None:
    """Add the squares of ``scale`` times the gradients to one sum, and their fourth powers to another.

    Args:
        operands: The gradients ``g (K, B, P)``.
        scale: A factor that brings their fourth powers into float32's range.
        noise: The weight ``(K, B)`` of each ``g**4``. None is for the error bars of a population: the second
            sum then gets the square of each example's ``(g**2).sum(0)``.
        sums: Contiguous tensors ``(P,)`` in float32. Without error bars, there is only the first.
        dithers: The `FlatSum.dither` of each.

    Returns:
        With two sums, the sums of squares over the P elements, ``(K, B)``. Otherwise None.
    """
    directions, examples = operands.rows.shape[:2]
    matrices, height, width = operands.shape
    tiling = _power_tiling(operands, has_fourths=len(sums) > 1, has_noise=noise is not None)
    tiles = matrices * math.ceil(height / tiling.rows) * math.ceil(width / tiling.columns)

    # A small matrix has too few tiles to occupy the GPU, so its examples are shared out among several terms.
    steps = directions * _positions_per_matrix(operands) // tiling.step
    shares = max(1, min(examples, _BUSY_PROGRAMS // tiles, steps // _MIN_STEPS))
    terms = None
    if shares > 1 or not _aligned(width, *(total.data_ptr() for total in sums)):
        terms = sums[0].new_zeros(len(sums), shares, matrices * height, _padded(width))
    targets = sums if terms is None else terms.unbind()

    traces = None
    error_arguments: tuple[Any, ...] = (None, None, None, None)
    if len(sums) > 1:
        traces = sums[0].new_empty(directions, examples, tiles)
        error_arguments = (targets[1], dithers[1], traces, _contiguous(noise))
    arguments = (directions, scale, targets[0], dithers[0], *error_arguments)
    _launch(programs.powers, (tiles, shares), tiling, operands, *arguments)

    if terms is not None:
        for total, term, dither in zip(sums, terms.sum(1)[..., :width], dithers, strict=True):
            matrix = total.view(-1, width)
            matrix += term.add_(matrix, alpha=dither) if dither else term
    return None if traces is None else traces.sum(2)


def margins(operands: Operands) -> tuple[Tensor, Tensor]:
    """The row sums ``(K, B, G, height)`` and column sums ``(K, B, G, width)`` of ``g**2``."""
    directions, examples = operands.rows.shape[:2]
    matrices, height, width = operands.shape
    tiling = _MARGIN_TILINGS[operands.precision]
    tile_rows = math.ceil(height / tiling.rows)
    tile_columns = math.ceil(width / tiling.columns)

    partial_size = directions * matrices * (tile_columns * height + tile_rows * width)
    at_once = max(1, tile_size(operands.rows.device) // partial_size)
    if examples > at_once:
        ranges = [slice(first, first + at_once) for first in range(0, examples, at_once)]
        rows, columns = zip(*(margins(operands.select(some)) for some in ranges), strict=True)
        return torch.cat(rows, 1), torch.cat(columns, 1)

    leading = (directions, examples, matrices)
    row_sums = operands.rows.new_empty(*leading, tile_columns, height, dtype=torch.float32)
    column_sums = operands.rows.new_empty(*leading, tile_rows, width, dtype=torch.float32)
    grid = (directions * examples * matrices * tile_rows * tile_columns,)
    _launch(programs.margins, grid, tiling, operands, row_sums, column_sums)
    return row_sums.sum(3), column_sums.sum(3)


def _power_tiling(operands: Operands, *, has_fourths: bool, has_noise: bool) -> Tiling:
    """The tiling for `add_powers`, made smaller for the variants that would spill registers."""
    tiling = _POWER_TILINGS[operands.precision]
    if has_fourths and not has_noise:  # a population's error bars keep a fourth tile
        return tiling._replace(step=min(tiling.step, 32))
    if not has_fourths and operands.lookup is not None and operands.precision == "float32":
        return tiling._replace(columns=32)
    return tiling


def _launch(program: Any, grid: tuple[int, ...], tiling: Tiling, operands: Operands, *arguments: Any) -> None:
    _, examples, matrices, positions, height = operands.rows.shape
    lookup = operands.lookup
    precision = operands.precision
    if precision == "bfloat16" and triton.knobs.runtime.interpret:
        precision = "float32"  # the interpreter would multiply the bits of bfloat16 as integers

    with torch.cuda.device_of(operands.rows):  # Triton launches on the current device
        program[grid](
            _as_factor(operands.rows),
            _as_factor(operands.columns),
            None if lookup is None else _as_factor(lookup.values[:, :, None]),
            _contiguous(operands.offsets),
            None if lookup is None else lookup.slots.contiguous(),
            _contiguous(operands.scales),
            examples,
            matrices,
            positions,
            height,
            operands.columns.shape[4],
            *arguments,
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            STEP=tiling.step,
            PRECISION=precision,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )


def _as_factor(tensor: Tensor) -> tuple[Any, ...]:
    """A tensor ``(K, B, G, T, features)`` as `programs` takes it. If it is not aligned, it is copied.

    The copy, whose features are padded with zeros, costs far less than a product with narrow loads would.
    """
    *sizes, features = tensor.shape
    strides = [stride if size > 1 else 0 for size, stride in zip(sizes, tensor.stride(), strict=False)]
    address = tensor.data_ptr()  # null for the zeros without memory that autograd makes, as behind `sgn`
    if address and tensor.stride(4) == 1 and _aligned(address, *strides, features):
        return tensor, *strides, features

    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]  # undoes `expand`
    padded = tensor.new_zeros(*distinct.shape[:4], _padded(features))
    padded[..., :features] = distinct
    return _as_factor(padded)


def _aligned(*numbers: int) -> bool:
    return not any(number % _ALIGNMENT for number in numbers)


def _padded(features: int) -> int:
    return features + -features % _ALIGNMENT


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _positions_per_matrix(operands: Operands) -> int:
    """How many positions of all the examples go through a matrix, on average."""
    _, examples, matrices, positions, _ = operands.rows.shape
    return examples * positions if operands.offsets is None else positions // matrices
