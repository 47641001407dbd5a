"""Change which parameters some blocks cover: cut out a submatrix, or pad with zeros.

`Metric.select` takes submatrices. Padding lets two metrics be added although the model has gained parameters
between them, or a parameter has gained rows, as a classifier's head does with new classes.

A `Block` is the part of a stored matrix over some parameters, and a `Layout` lists their names and shapes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout, abridge
from infometric.core.provenance import Provenance
from infometric.core.wording import Phrase
from infometric.metric.blocks import Block, DenseBlock, DiagonalBlock
from infometric.metric.kronecker import KroneckerBlock
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.margins import MarginsBlock, as_stack


def flat_indices(outer: Layout, inner: Layout) -> Tensor:
    """The index ``(inner.size,)`` of each element of ``inner`` in a flat vector of ``outer``.

    ``outer`` has all the parameters of ``inner``, and each may have further rows at its end.
    """
    ranges = []
    for name, shape in inner.shapes.items():
        start = outer.spans[name].start
        ranges.append(torch.arange(start, start + shape.numel(), device=outer.device))
    return torch.cat(ranges)


def restrict_blocks(blocks: Iterable[Block], old_layout: Layout, new_layout: Layout) -> list[Block]:
    """The blocks of the submatrix over ``new_layout``, which has some of the parameters of ``old_layout``."""
    restricted = []
    for block in blocks:
        names = tuple(name for name in block.names if name in new_layout.shapes)
        if names == block.names:
            restricted.append(block)
        elif names:
            restricted.append(_sub_block(block, names, old_layout))
    return restricted


def _sub_block(block: Block, names: tuple[str, ...], layout: Layout) -> Block:
    """The rows and columns of a block that belong to some, but not all, of its parameters."""
    if isinstance(block, KroneckerBlock):
        # The bias is the last input, and the weight has all the others.
        keeps_weight = names == block.names[:1]
        inputs = slice(-1) if keeps_weight else slice(-1, None)
        return replace(block, names=names, inputs=block.inputs[:, inputs, inputs].contiguous())

    index = flat_indices(layout.only(block.names), layout.only(names))
    if isinstance(block, DenseBlock):
        return DenseBlock(names, block.matrix[index[:, None], index])
    if isinstance(block, LowRankBlock):
        return LowRankBlock(names, block.left[:, index], block.right[:, index])
    raise ArgumentError(
        f"This structure cannot separate {' from '.join(block.names)}.",
        remedy=Phrase("Select both, or compute it with {params}.", params=names),
    )


def has_gained_rows(before: torch.Size, after: torch.Size) -> bool:
    """Whether a parameter's shape has changed only by gaining rows, along axis 0."""
    return len(before) == len(after) > 0 and before[1:] == after[1:] and before[0] < after[0]


def union_layout(first: Layout, second: Layout) -> Layout:
    """The parameters of both layouts, each with the larger of its numbers of rows.

    They are in the order of ``first``, unless ``second`` has all of those and more. Then ``second`` describes
    the later model, and its order is used.
    """
    second_has_more = first.shapes.keys() < second.shapes.keys()
    shapes = dict(second.shapes if second_has_more else first.shapes)
    for name, shape in (*first.shapes.items(), *second.shapes.items()):
        known_shape = shapes.setdefault(name, shape)
        if has_gained_rows(known_shape, shape):
            shapes[name] = shape
        elif known_shape != shape and not has_gained_rows(shape, known_shape):
            raise ShapeError(
                f"The metrics give {name!r} the shapes {tuple(first.shapes[name])} and "
                f"{tuple(second.shapes[name])}, which differ by more than added rows.\n"
                "Compute both on the same model, or leave it out of one with info.select(...)."
            )
    return replace(first, shapes=shapes)


def pad_blocks(
    blocks: Sequence[Block], old_layout: Layout, other_blocks: Sequence[Block], new_layout: Layout
) -> list[Block]:
    """Pad the blocks of one term of a sum with zeros, so that they correspond to the other term's.

    Args:
        blocks: The blocks to pad.
        old_layout: The parameters that they cover.
        other_blocks: The other term's blocks. Padding those in turn gives blocks over the same parameters.
        new_layout: The union of both terms' parameters.
    """
    block_of = {name: block for block in blocks for name in block.names}
    other_block_of = {name: block for block in other_blocks for name in block.names}

    padded = []
    for names in _linked_parameters([*blocks, *other_blocks], new_layout):
        members = list(dict.fromkeys(block_of[name] for name in names if name in block_of))
        if members:
            padded.append(pad_to_one_block(members, old_layout, new_layout.only(names)))
        else:  # only the other term has these parameters, so take its block times zero
            padded.append(other_block_of[names[0]].converted(factor=0, layout=new_layout))
    return padded


def _linked_parameters(blocks: Sequence[Block], layout: Layout) -> list[list[str]]:
    """Partition the parameters into the smallest groups that no block crosses, in the layout's order."""
    group_of = {name: frozenset([name]) for name in layout.shapes}
    for block in blocks:
        merged = frozenset(member for name in block.names for member in group_of[name])
        for name in merged:
            group_of[name] = merged

    groups: dict[frozenset[str], list[str]] = {}
    for name, group in group_of.items():
        groups.setdefault(group, []).append(name)
    return list(groups.values())


def pad_to_one_block(blocks: Sequence[Block], old_layout: Layout, new_layout: Layout) -> Block:
    """One block over all of ``new_layout``, which holds ``blocks`` and is zero elsewhere.

    ``blocks`` is a single block, unless they are dense.
    """
    first = blocks[0]
    names = tuple(new_layout.shapes)
    if first.names == names and old_layout.only(names).shapes == new_layout.shapes:
        return first

    if isinstance(first, DiagonalBlock):
        return DiagonalBlock(names, _pad_rows(first.values, new_layout.shapes[names[0]]))
    if isinstance(first, MarginsBlock):
        stack = as_stack(names[0], new_layout.shapes[names[0]])
        return MarginsBlock(names, _pad_margins(first, first.values, stack), stack)
    if isinstance(first, LowRankBlock):
        index = flat_indices(new_layout, old_layout)
        zeros = first.left.new_zeros(len(first.left), new_layout.size)
        left = zeros.index_copy(1, index, first.left)
        right = zeros.index_copy(1, index, first.right)
        return LowRankBlock(names, left, right)

    matrix = torch.zeros(new_layout.size, new_layout.size, dtype=new_layout.dtype, device=new_layout.device)
    for block in blocks:
        index = flat_indices(new_layout, old_layout.only(block.names))
        matrix[index[:, None], index] = block.to_dense()
    return DenseBlock(names, matrix)


def pad_stderr(
    stderr: Mapping[str, Tensor] | None, new_layout: Layout, blocks: Sequence[Block]
) -> dict[str, Tensor] | None:
    """Pad the standard errors of ``blocks`` to ``new_layout``. The padding is exact, so its errors are 0."""
    if stderr is None:
        return None

    margins_blocks = {block.names[0]: block for block in blocks if isinstance(block, MarginsBlock)}
    zero = torch.zeros((), dtype=new_layout.dtype, device=new_layout.device)
    padded = {}
    for name, shape in new_layout.shapes.items():
        stack = as_stack(name, shape)
        matrices, rows, columns = stack
        if name not in stderr:
            padded[name] = zero.expand([matrices * (rows + columns)] if margins_blocks else shape)
        elif margins_blocks:
            padded[name] = _pad_margins(margins_blocks[name], stderr[name], stack)
        else:
            padded[name] = _pad_rows(stderr[name], shape)
    return padded


def note_padding(provenance: Provenance, old_layout: Layout, new_layout: Layout) -> Provenance:
    """Add a note that names the padded parameters, since a metric of the wrong model would be padded too."""
    names = [name for name, shape in new_layout.shapes.items() if old_layout.shapes.get(name) != shape]
    if not names:
        return provenance
    return provenance.noting(
        f"A part of this sum lacks {abridge(names, most=4)}, or their last rows, and counts as zero there."
    )


def _pad_rows(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Append rows of zeros to a tensor until it has this shape."""
    if tensor.shape == tuple(shape):
        return tensor
    return torch.cat([tensor, tensor.new_zeros(shape[0] - len(tensor), *shape[1:])])


def _pad_margins(block: MarginsBlock, values: Tensor, stack: tuple[int, int, int]) -> Tensor:
    """Pad a tensor that is laid out like the block's margins, to the larger shape ``stack``."""
    matrices, rows, columns = stack
    for_rows, for_columns = block.split(values)
    for_rows = _pad_rows(for_rows.flatten(), [matrices * rows])
    for_columns = _pad_rows(for_columns.flatten(), [matrices * columns])
    return torch.cat([for_rows, for_columns])
