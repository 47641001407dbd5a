"""Owners through the operations that move rows: indexing, and cutting or joining along the examples."""

import numpy as np

from infometric.core.graph import Node, normalize_dim, op_name, shape_of, signed
from infometric.engine.ownership.axes import Crossing, Found
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.owners import NOBODY, Reach, Table, scattered


def take(at: Crossing) -> Found:
    """``operand[indices]`` or ``index_select``."""
    if not (found := _indexed(at)):
        return None
    first, indices = found
    end = len(at.output) - (len(at.operand) - first - len(indices))  # of the axes that the indices make
    if first <= at.axis.index < end:
        owners = at.line.reshape(-1, *[1] * (end - at.axis.index - 1))
    elif at.output[at.axis.index] == 1:  # one example has all that was taken, but not the rest
        owners = at.line
    else:
        return at.axis.moved(at.axis.index + (len(at.operand) - len(at.output)) * (at.axis.index >= end))
    table = scattered(owners, indices, at.operand[first : first + len(indices)])
    return Reach.TANGLED if table is None else _embedded(table, first, len(at.operand))


def put(at: Crossing) -> Found:
    """``output[indices] = operand``, or ``index_add`` or ``index_copy``, after the tensor written to."""
    if not at.slot:
        return at.axis
    if not (found := _indexed(at)):
        return None
    first, indices = found
    made, end = np.broadcast_shapes(*(index.shape for index in indices)), first + len(indices)
    if at.operand != (*at.output[:first], *made, *at.output[end:]):
        return None
    if not first <= at.axis.index < end:
        return at.axis.moved(at.axis.index + (len(at.operand) - len(at.output)) * (at.axis.index >= end))
    owners = np.broadcast_to(at.line[indices[at.axis.index - first]], made)
    return _embedded(owners, first, len(at.operand))


def cut(at: Crossing) -> Found:
    """A slice, or one part of a split."""
    node, index = at.node, at.axis.index
    if normalize_dim(node._saved_dim, len(at.output)) != index:
        return at.axis
    if op_name(node) == "Slice":
        part = slice(*(n and signed(n) for n in (node._saved_start, node._saved_end, node._saved_step)))
    else:
        start = sum(shape_of((node, number))[index] for number in range(at.number))
        part = slice(start, start + at.output[index])
    owners = np.full(at.operand[index], NOBODY)
    owners[part] = at.line
    return _embedded(owners, index, len(at.operand))


def join(at: Crossing) -> Found:
    """A concatenation. The graph does not have the sizes of its constant parts."""
    index = at.axis.index
    if normalize_dim(at.node._saved_dim, len(at.output)) != index:
        return at.axis
    sizes = {slot: shape[index] for slot, shape in at.shapes.items() if 0 not in shape}
    if sum(sizes.values()) != at.output[index]:
        return None
    start = sum(size for slot, size in sizes.items() if slot < at.slot)
    return _embedded(at.line[start : start + at.operand[index]], index, len(at.operand))


def routes(node: Node, slot: int, indices: Indices, routed: bool) -> bool:
    """Whether an operand has any number of rows for each example, given whether the output is so ``routed``.

    Owners cannot tell: they may be regular by chance, and always are in a batch of one.
    """
    match op_name(node):
        case "IndexAdd" | "IndexCopy" | "Scatter" | "ScatterAdd" if slot:
            return routed or not normalize_dim(node._saved_dim, len(shape_of((node, 0))) or 1)
        case "IndexPut" | "IndexPutImpl" if slot:
            return routed or indices(node)[0] is not None
        case "Gather" | "Index" | "IndexSelect":  # which may put the experts' outputs back in order
            return op_name(node.next_functions[0][0]) == "Cat"
    return routed


def _indexed(at: Crossing) -> tuple[int, tuple[Table, ...]] | None:
    """The first axis that is indexed, and the indices for it and those that follow, unless there are gaps."""
    if not at.operand:
        return None
    if not hasattr(at.node, "_raw_saved_indices"):
        return normalize_dim(at.node._saved_dim, len(at.output)), (at.indices.only(at.node).ravel(),)
    saved = at.indices(at.node)
    axes = [axis for axis, index in enumerate(saved) if index is not None]
    if axes[-1] - axes[0] >= len(axes):
        return None
    given = [index for index in saved if index is not None]
    return axes[0], tuple(own for i in given for own in (np.nonzero(i) if i.dtype == bool else [i]))


def _embedded(table: Table, first: int, ndim: int) -> Table:
    return table.reshape(*[1] * first, *table.shape, *[1] * (ndim - first - table.ndim))
