"""The powers and the margins of per-example gradients in Triton: the launches of `programs`.

The tiles are fixed, since tuning them by timing would change the order of the sums from run to run. They
spill no registers, and fit the 99 KiB of shared memory that a block has on sm_86 and sm_89.
"""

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


# By the precision of the product. `add_powers` keeps up to four tiles in registers, and `margins` one.
_POWER_TILINGS = {
    "half": Tiling(128, 64, 64, 8, 4),
    "tf32": Tiling(128, 64, 16, 8, 3),
    "float32": Tiling(64, 64, 16, 8, 3),
}
_MARGIN_TILINGS = {
    "half": Tiling(128, 128, 64, 8, 3),
    "tf32": Tiling(128, 128, 16, 8, 3),
    "float32": Tiling(128, 64, 16, 8, 3),
}


def add_powers(
    operands: Operands, scale: float, noise: Tensor | None, squares: Tensor, fourths: Tensor | None
) -> Tensor | None:
    """Add the squares and fourth powers of ``scale`` times the gradients to two sums.

    Args:
        operands: The gradients ``g (K, B, P)``.
        scale: A factor that brings their fourth powers into float32's range.
        noise: The weight ``(K, B)`` of each ``g**4``. If None, ``fourths`` gets the square of each example's
            ``(g**2).sum(0)``.
        squares: A contiguous sum in float32, ``(P,)``.
        fourths: Another, if there are error bars.

    Returns:
        With ``fourths``, the sums of squares over the P elements, ``(K, B)``. Otherwise None.
    """
    directions, examples = operands.rows.shape[:2]
    matrices, height, width = operands.shape
    tiling = _POWER_TILINGS[_precision(operands)]
    tiles = matrices * triton.cdiv(height, tiling.rows) * triton.cdiv(width, tiling.columns)

    # A small matrix has too few tiles to occupy the GPU, so its examples are shared out among several sums.
    steps = directions * _positions_per_matrix(operands) // tiling.step
    shares = max(1, min(examples, _BUSY_PROGRAMS // tiles, steps // _MIN_STEPS))
    sums = [squares] if fourths is None else [squares, fourths]
    partial_sums = None
    if shares > 1 or not _aligned(width, *(total.data_ptr() for total in sums)):
        partial_sums = squares.new_zeros(len(sums), shares, matrices * height, _padded(width))
    targets = sums if partial_sums is None else partial_sums.unbind()

    traces = None
    error_arguments: list[Tensor | None] = [None, None, None]
    if fourths is not None:
        traces = squares.new_empty(directions, examples, tiles)
        error_arguments = [targets[1], traces, None if noise is None else noise.contiguous()]
    arguments = (scale, targets[0], *error_arguments, directions)
    _launch(programs.powers, (tiles, shares), tiling, operands, *arguments)

    if partial_sums is not None:
        for total, term in zip(sums, partial_sums.sum(1), strict=True):
            total.view(-1, width).add_(term[:, :width])
    return None if traces is None else traces.sum(2)


def margins(operands: Operands) -> tuple[Tensor, Tensor]:
    """The row sums ``(K, B, G, height)`` and column sums ``(K, B, G, width)`` of ``g**2``."""
    directions, examples = operands.rows.shape[:2]
    matrices, height, width = operands.shape
    tiling = _MARGIN_TILINGS[_precision(operands)]
    tile_rows = triton.cdiv(height, tiling.rows)
    tile_columns = triton.cdiv(width, tiling.columns)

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


def _launch(program: Any, grid: tuple[int, ...], tiling: Tiling, operands: Operands, *arguments: Any) -> None:
    _, examples, matrices, positions, height = operands.rows.shape
    lookup = operands.lookup
    precision = _precision(operands)
    if triton.knobs.runtime.interpret and operands.rows.dtype == torch.bfloat16:
        precision = "float32"  # the interpreter would multiply the bits of bfloat16 as integers

    with torch.cuda.device_of(operands.rows):  # Triton launches on the current device
        program[grid](
            _as_factor(operands.rows),
            _as_factor(operands.columns),
            None if lookup is None else _as_factor(lookup.values[:, :, None]),
            None if operands.offsets is None else operands.offsets.contiguous(),
            None if lookup is None else lookup.slots.contiguous(),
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
    if tensor.stride(4) == 1 and _aligned(tensor.data_ptr(), *strides, features):
        return tensor, *strides, features

    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]  # undoes `expand`
    padded = tensor.new_zeros(*distinct.shape[:4], _padded(features))
    padded[..., :features] = distinct
    return _as_factor(padded)


def _aligned(*numbers: int) -> bool:
    return not any(number % _ALIGNMENT for number in numbers)


def _padded(features: int) -> int:
    return features + -features % _ALIGNMENT


def _precision(operands: Operands) -> str:
    if operands.rows.dtype != torch.float32:
        return "half"
    return "tf32" if operands.in_tf32 else "float32"


def _positions_per_matrix(operands: Operands) -> int:
    """How many positions of all the examples go through a matrix, on average."""
    _, examples, matrices, positions, _ = operands.rows.shape
    return examples * positions if operands.offsets is None else positions // matrices
