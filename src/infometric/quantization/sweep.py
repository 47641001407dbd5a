"""Round a matrix in order, so that the later weights make up for the errors of the earlier ones.

With the error ``E = W - Q(...)`` and two block-triangular matrices, the weights are rounded to

    Q(W + left @ E @ right^T - E).

That is YAQA (Tseng, Sun and De Sa, 2025), and with ``left = Id`` it is GPTQ (Frantar et al., 2022).

Here ``Q`` rounds a whole *tile*: one group of weights in each of a few rows. So a group's scale can be fitted
to the weights as the feedback has moved them, whereas scales that are fixed beforehand lose their fit.
``left`` is lower triangular and ``right`` upper triangular, each with identities for its diagonal blocks.
A tile thus depends only on those above it and to its right, and a whole diagonal of tiles is rounded at once,
from the top right corner to the bottom left.
"""

import math

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.quantization.grid import Grid, GroupFit, GroupSearch, Rounded

# The rows of a tile do not make up for each other's errors, so it has only a small share of all rows.
_MIN_TILES = 32
_MAX_TILE_HEIGHT = 64


def tile_height(rows: int) -> int:
    """The number of rows in a tile, if there is feedback between the rows. It divides ``rows``."""
    wanted = min(max(rows // _MIN_TILES, 1), _MAX_TILE_HEIGHT)
    return math.gcd(rows, 2 ** int(math.log2(wanted)))


def reorder(matrices: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    """Give each matrix of a stack its own order of rows and of columns. None leaves a side as it is."""
    if rows is not None:
        matrices = matrices[torch.arange(len(rows), device=rows.device)[:, None], rows]
    if columns is not None:
        matrices = matrices.gather(2, columns[:, None].expand_as(matrices))
    return matrices.contiguous()


def sweep(
    weight: Tensor, grid: Grid, importance: Tensor, units: Tensor, left: Tensor | None, right: Tensor | None
) -> Rounded:
    """Round a stack of matrices.

    Args:
        weight: ``(matrices, rows, columns)``.
        grid: The type to round to.
        importance: How much the error in each column counts, after the feedback: ``(matrices, columns)``.
        units: Those of each group, for `GroupSearch.fit`: ``(matrices, rows, groups, 2)``.
        left: ``(matrices, rows, rows)``, with blocks of `tile_height`; or None for the identity.
        right: ``(matrices, columns, columns)``, with blocks of a group's size; or None.
    """
    matrices, row_count, column_count = weight.shape
    height = row_count if left is None else tile_height(row_count)
    width = grid.group_size
    tile_rows = row_count // height
    tile_columns = column_count // width

    search = GroupSearch(grid, weight.device)
    importance = importance.unflatten(1, (-1, 1, width))
    codes = torch.empty_like(weight, dtype=torch.uint8)
    scales, offsets = weight.new_empty(2, matrices, row_count, tile_columns)
    error = torch.zeros_like(weight)
    # right @ E^T: each error together with the feedback that its weight has had from its own row
    spread = None if left is None else weight.new_zeros(matrices, column_count, row_count)

    for offset in range(tile_columns - 1, -tile_rows, -1):
        first_row = max(0, -offset)
        first_column = max(0, offset)
        count = min(tile_rows - first_row, tile_columns - first_column)
        rows = slice(first_row, first_row + count)
        columns = slice(first_column, first_column + count)
        tiles = _diagonal(weight, offset, height, width)

        feedback = torch.zeros_like(tiles)
        if right is not None:
            done = slice((first_column + 1) * width, None)
            errors = _strips(error, height)[:, rows, :, done]
            feedback = errors @ _strips(right, width)[:, columns, :, done].mT
        if left is not None and spread is not None:
            _diagonal(spread, -offset, width, height).copy_(feedback.mT)
            done = slice(0, rows.stop * height)
            errors = _strips(spread, width)[:, columns, :, done]
            feedback = _strips(left, height)[:, rows, :, done] @ errors.mT

        tile_units = _diagonal(units.flatten(2), offset, height, 2)
        fit = _fit(search, tiles + feedback, importance[:, columns], tile_units)
        new_error = tiles - torch.addcmul(fit.offsets, fit.scales, fit.levels)

        _diagonal(codes, offset, height, width).copy_(search.codes(fit.levels))
        _diagonal(scales, offset, height, 1).copy_(fit.scales)
        _diagonal(offsets, offset, height, 1).copy_(fit.offsets)
        _diagonal(error, offset, height, width).copy_(new_error)
        if spread is not None:
            _diagonal(spread, -offset, width, height).add_(new_error.mT)
    return Rounded(codes, scales, offsets)


def _fit(search: GroupSearch, tiles: Tensor, importance: Tensor, units: Tensor) -> GroupFit:
    """`GroupSearch.fit` for groups under several axes, so many at a time that their trials fit the cache."""
    step = max(1, tile_size(tiles.device) // (128 * tiles.shape[-1]))
    flat = [values.flatten(0, -2).split(step) for values in (tiles, importance.expand_as(tiles), units)]
    fits = [search.fit(*part) for part in zip(*flat, strict=True)]
    return GroupFit(*(torch.cat(parts).unflatten(0, tiles.shape[:-1]) for parts in zip(*fits, strict=True)))


def _diagonal(matrices: Tensor, offset: int, height: int, width: int) -> Tensor:
    """A view of the tiles on a diagonal, ``(matrices, tiles, height, width)``."""
    tiles = torch.unflatten(_strips(matrices, height), 3, (-1, width))
    return tiles.diagonal(offset, 1, 3).movedim(-1, 1)


def _strips(matrices: Tensor, height: int) -> Tensor:
    """A view of the rows in strips, ``(matrices, strips, height, columns)``."""
    return torch.unflatten(matrices, 1, (-1, height))
