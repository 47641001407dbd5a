"""The Triton programs for the powers and the margins of per-example gradients. `products` launches them.

A program owns one tile of one matrix. It multiplies an example's factors into float32 registers and squares
the product there, so no gradient is ever written to memory. What programs must add up among themselves they
store as partial sums, never by atomics, so the same inputs give the same bits.

A *factor* arrives as the tuple that `products` makes of it: its address, the strides of its directions,
examples, matrices and positions, and its number of features. All are multiples of 16. No other argument is
specialised, so neither a new shape nor a new length compiles a program again. An offset into a tensor can
pass 2**31, so each is computed in 64 bits.
"""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # rows of tiles that advance together, which keeps their factors in the L2 cache

_SHARED_ARGUMENTS = ["offsets", "slots", "scales", "examples", "matrices", "positions", "height", "width"]


@triton.jit(do_not_specialize=[*_SHARED_ARGUMENTS, "traces", "noise", "directions"])
def powers(
    row_factor,
    column_factor,
    lookup_factor,
    offsets,
    slots,
    scales,
    examples,
    matrices,
    positions,
    height,
    width,
    directions,
    scale,
    squares,
    squares_dither,
    fourths,
    fourths_dither,
    traces,
    noise,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add one share of the examples to one tile of that share's ``squares`` and ``fourths``.

    The grid is ``(matrices * tiles, shares)``, and ``traces`` is ``(K, B, matrices * tiles)``. The sums are
    ``(shares, matrices, height, the column factor's features)``.
    """
    matrix, tile_row, tile_column = _locate(height, width, ROWS, COLUMNS)
    rows = tile_row * ROWS + tl.arange(0, ROWS)
    columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)
    share = tl.program_id(1)

    second = tl.full((ROWS, COLUMNS), 0, tl.float32)
    fourth = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for example in range(share, examples, tl.num_programs(1)):
        start, stop = _position_range(offsets, matrix, example, examples, positions)
        diagonal = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for direction in range(directions):
            place = (direction, example, matrix)
            gradient = _product(row_factor, column_factor, place, start, stop, rows, columns, STEP, PRECISION)
            term = direction * tl.cast(examples, tl.int64) + example
            if scales is not None:
                gradient *= tl.load(scales + term)
            if slots is not None:
                gradient += _looked_up(lookup_factor, slots, place, rows, columns, height)
            gradient *= scale
            square = gradient * gradient

            if fourths is None:
                second += square
            else:
                tl.store(traces + term * tl.num_programs(0) + tl.program_id(0), tl.sum(tl.sum(square, 1)))
                if noise is None:
                    diagonal += square
                else:
                    second += square
                    fourth += tl.load(noise + term) * square * square

        if fourths is not None and noise is None:
            second += diagonal
            fourth += diagonal * diagonal

    padded_width = column_factor[5]
    first_row = (share.to(tl.int64) * matrices + matrix) * height
    elements = (first_row + rows[:, None]) * padded_width + columns[None, :]
    inside = (rows[:, None] < height) & (columns[None, :] < padded_width)
    _add(squares + elements, second, squares_dither, inside)
    if fourths is not None:
        _add(fourths + elements, fourth, fourths_dither, inside)


@triton.jit(do_not_specialize=[*_SHARED_ARGUMENTS, "row_sums", "column_sums"])
def margins(
    row_factor,
    column_factor,
    lookup_factor,
    offsets,
    slots,
    scales,
    examples,
    matrices,
    positions,
    height,
    width,
    row_sums,
    column_sums,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Store the row and column sums of one tile of one squared gradient.

    The grid is ``(K * B * matrices * tiles,)``. ``row_sums`` is ``(K, B, matrices, tile columns, height)``,
    and ``column_sums`` is ``(K, B, matrices, tile rows, width)``.
    """
    number, tile_row, tile_column = _locate(height, width, ROWS, COLUMNS)
    rows = tile_row * ROWS + tl.arange(0, ROWS)
    columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)
    matrix = number % matrices
    example = number // matrices % examples
    place = (number // matrices // examples, example, matrix)

    start, stop = _position_range(offsets, matrix, example, examples, positions)
    gradient = _product(row_factor, column_factor, place, start, stop, rows, columns, STEP, PRECISION)
    if scales is not None:
        gradient *= tl.load(scales + number // matrices)
    if slots is not None:
        gradient += _looked_up(lookup_factor, slots, place, rows, columns, height)
    square = gradient * gradient

    row_sums += (number.to(tl.int64) * tl.cdiv(width, COLUMNS) + tile_column) * height
    column_sums += (number.to(tl.int64) * tl.cdiv(height, ROWS) + tile_row) * width
    tl.store(row_sums + rows, tl.sum(square, 1), rows < height)
    tl.store(column_sums + columns, tl.sum(square, 0), columns < width)


@triton.jit
def _locate(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The number of this program's matrix, and the row and column of its tile."""
    tile_rows = tl.cdiv(height, ROWS)
    tile_columns = tl.cdiv(width, COLUMNS)
    number = tl.program_id(0) // (tile_rows * tile_columns)
    tile = tl.program_id(0) % (tile_rows * tile_columns)

    band_start = tile // (_BAND * tile_columns) * _BAND
    band_height = tl.minimum(tile_rows - band_start, _BAND)
    in_band = tile % (_BAND * tile_columns)
    return number, band_start + in_band % band_height, in_band // band_height


@triton.jit
def _position_range(offsets, matrix, example, examples, positions):
    if offsets is None:
        start = 0
        stop = positions
    else:
        offset = offsets + matrix * (examples + 1) + example
        start = tl.load(offset).to(tl.int32)
        stop = tl.load(offset + 1).to(tl.int32)
    return start, stop


@triton.jit
def _product(
    row_factor, column_factor, place, start, stop, rows, columns, STEP: tl.constexpr, PRECISION: tl.constexpr
):
    """One tile of the sum of the factors' outer products over a range of positions."""
    left, left_stride, height = _open(row_factor, place)
    right, right_stride, width = _open(column_factor, place)
    steps = tl.arange(0, STEP)
    left_elements = steps[None, :] * left_stride + rows[:, None]
    right_elements = steps[:, None] * right_stride + columns[None, :]

    total = tl.full((rows.shape[0], columns.shape[0]), 0, tl.float32)
    for position in range(start, stop, STEP):
        exists = steps < stop - position
        left_addresses = left + position * left_stride + left_elements
        right_addresses = right + position * right_stride + right_elements
        a = tl.load(left_addresses, exists[None, :] & (rows[:, None] < height), other=0.0)
        b = tl.load(right_addresses, exists[:, None] & (columns[None, :] < width), other=0.0)
        if PRECISION == "TF32":
            total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
        elif PRECISION == "float32":
            total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
        else:
            total = tl.dot(a, b, total)
    return total


@triton.jit
def _looked_up(lookup_factor, slots, place, rows, columns, height):
    """One tile of a look-up's gradient."""
    values, stride, width = _open(lookup_factor, place)
    slot = tl.load(slots + place[1] * tl.cast(height, tl.int64) + rows, rows < height, other=-1)[:, None]
    exists = (slot >= 0) & (columns[None, :] < width)
    return tl.load(values + slot * stride + columns[None, :], exists, other=0.0)


@triton.jit
def _open(factor, place):
    """The address of one gradient's part of a factor, the stride of its positions, and its features."""
    address, direction_stride, example_stride, matrix_stride, position_stride, features = factor
    direction, example, matrix = place
    address += direction * tl.cast(direction_stride, tl.int64)
    address += example * tl.cast(example_stride, tl.int64)
    address += matrix * tl.cast(matrix_stride, tl.int64)
    return address, tl.cast(position_stride, tl.int64), features


@triton.jit
def _round_to_tf32(values):
    """Round to ten bits. Tensor cores would truncate, which makes every product too small."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(values == values, rounded, values)  # a GPU's NaN has all bits set, and would become zero


@triton.jit
def _add(addresses, term, dither, inside):
    total = tl.load(addresses, inside)
    tl.store(addresses, total + (term + dither * total), inside)
