"""The layout of GGUF's types with scalar codes, so that we can write their blocks ourselves.

A *block* holds 32 weights and their scale, or 256 in groups whose scales are integers times the block's
*unit*. We replace the codes, the scales and the offsets. The units stay as ``llama-quantize`` chose them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.quantization.formats.gguf.ggml_types import block_layout
from infometric.quantization.grid import Grid, Rounded


class _Field(NamedTuple):
    """Where a block keeps some bits of a series of integers.

    The field is made of runs of bytes. A run's lowest ``bits`` belong to as many consecutive integers as it
    has bytes, its next ``bits`` to the following ones, and so on.
    """

    first_byte: int
    run: int
    bits: int
    lowest_bit: int = 0  # of the integers


class _Layout(NamedTuple):
    """A type's grid, and the places of its parts in a block.

    Attributes:
        floats: The first byte of the float16 scale and offset, or of their units.
        codes: The fields of the codes.
        integers: The fields of the integer scales, followed by the integer offsets.
    """

    grid: Grid
    floats: int
    codes: Sequence[_Field]
    integers: Sequence[_Field] = ()


_HALF = torch.float16
_IQ4 = gguf.quants.IQ4_NL.kvalues

_LAYOUTS = {
    "Q4_0": _Layout(Grid(range(-8, 8), 32, _HALF), 0, [_Field(2, 16, 4)]),
    "Q4_1": _Layout(Grid(range(16), 32, _HALF, _HALF), 0, [_Field(4, 16, 4)]),
    "Q5_0": _Layout(Grid(range(-16, 16), 32, _HALF), 0, [_Field(6, 16, 4), _Field(2, 1, 1, 4)]),
    "Q5_1": _Layout(Grid(range(32), 32, _HALF, _HALF), 0, [_Field(8, 16, 4), _Field(4, 1, 1, 4)]),
    "Q8_0": _Layout(Grid(range(-127, 128), 32, _HALF), 0, [_Field(2, 1, 8)]),
    "IQ4_NL": _Layout(Grid(_IQ4, 32, _HALF), 0, [_Field(2, 16, 4)]),
    "IQ4_XS": _Layout(
        Grid(_IQ4, 32, range(-32, 32)), 0, [_Field(8, 16, 4)], [_Field(4, 1, 4), _Field(2, 1, 2, 4)]
    ),
    "Q2_K": _Layout(Grid(range(4), 16, range(16), range(16)), 80, [_Field(16, 32, 2)], [_Field(0, 16, 4)]),
    "Q3_K": _Layout(
        Grid(range(-4, 4), 16, range(-32, 32)),
        108,
        [_Field(32, 32, 2), _Field(0, 32, 1, 2)],
        [_Field(96, 8, 4), _Field(104, 4, 2, 4)],
    ),
    "Q4_K": _Layout(Grid(range(16), 32, range(64), range(64)), 0, [_Field(16, 32, 4)]),
    "Q5_K": _Layout(Grid(range(32), 32, range(64), range(64)), 0, [_Field(48, 32, 4), _Field(16, 32, 1, 4)]),
    "Q6_K": _Layout(
        Grid(range(-32, 32), 16, range(-128, 128)),
        208,
        [_Field(0, 64, 4), _Field(128, 32, 2, 4)],
        [_Field(192, 1, 8)],
    ),
}

#: The types that we can round to. The IQ1 to IQ3 types are not, as they code several weights as one.
GRIDS = {name: layout.grid for name, layout in _LAYOUTS.items()}


def read_units(data: NDArray[np.uint8], ggml_type: str) -> Tensor | None:
    """The units ``(..., groups, 2)`` of rows of blocks ``(..., bytes)``, if the type has integer scales."""
    layout = _LAYOUTS[ggml_type]
    grid = layout.grid
    if not isinstance(grid.scales, range):
        return None

    block_weights, block_bytes = block_layout(ggml_type)
    floats = data.reshape(*data.shape[:-1], -1, block_bytes)[..., _floats(layout)]
    stored = torch.from_numpy(np.array(floats).view(np.float16)).float()
    units = torch.stack([stored[..., 0], -stored[..., -1]], -1)  # an integer offset is subtracted
    return units.repeat_interleave(block_weights // grid.group_size, dim=-2)


def write_blocks(data: NDArray[np.uint8], ggml_type: str, rounded: Rounded) -> NDArray[np.uint8]:
    """A copy of rows of blocks, with other codes, scales and offsets."""
    layout = _LAYOUTS[ggml_type]
    grid = layout.grid
    _, block_bytes = block_layout(ggml_type)
    blocks = np.array(data).reshape(-1, block_bytes)
    _pack(blocks, rounded.codes.reshape(len(blocks), -1).numpy(), layout.codes, lowest=grid.levels[0])

    scales = torch.stack([rounded.scales, rounded.offsets], -1)
    kept = 1 if grid.offsets is None else 2
    units = read_units(data, ggml_type)
    if units is None:
        blocks[:, _floats(layout)] = (
            scales.reshape(-1, 2)[:, :kept].half().contiguous().numpy().view(np.uint8)
        )
        return blocks.reshape(data.shape)

    assert isinstance(grid.scales, range)
    integers = (scales / units).nan_to_num_(0).round_().sub_(grid.scales[0]).to(torch.uint8)
    series = integers.reshape(len(blocks), -1, 2).mT[:, :kept].flatten(1).numpy()
    if layout.integers:
        _pack(blocks, series, layout.integers, lowest=grid.scales[0])
    else:
        blocks[:, 4:16] = _pack_six_bit_pairs(series)
    return blocks.reshape(data.shape)


def _floats(layout: _Layout) -> slice:
    return slice(layout.floats, layout.floats + (2 if layout.grid.offsets is None else 4))


def _pack(
    blocks: NDArray[np.uint8], counts: NDArray[np.uint8], fields: Sequence[_Field], lowest: int
) -> None:
    """Store integers, given as ``counts`` up from ``lowest``. So they are stored, except in a signed byte."""
    for first_byte, run, bits, lowest_bit in fields:
        if bits == 8:
            packed = counts + np.uint8(lowest % 256)
        else:
            parts = (counts.reshape(len(blocks), -1, 8 // bits, run) >> lowest_bit) & (2**bits - 1)
            shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
            packed = np.bitwise_or.reduce(parts << shifts, axis=2).reshape(len(blocks), -1)
        blocks[:, first_byte : first_byte + packed.shape[1]] = packed


def _pack_six_bit_pairs(series: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The 12 bytes that Q4_K and Q5_K have for 8 scales and 8 offsets. The later four of each are split."""
    early_scales, late_scales, early_offsets, late_offsets = np.split(series, 4, axis=1)
    parts = [
        early_scales | (late_scales >> 4 << 6),
        early_offsets | (late_offsets >> 4 << 6),
        (late_scales & 15) | (late_offsets << 4),
    ]
    return np.concatenate(parts, axis=1)
