"""Propagators for the operations that move rows: indexing, slicing and concatenation.

These are how tokens get routed, unpadded and packed. Take ``y = x[[4, 0, 1]]``, where ``x`` has five rows and
the rows of ``y`` belong to the examples ``1 0 0``. Then `take` gives ``x`` the owners ``0 0 -1 -1 1``, where
-1 is `NO_OWNER`. Other operations may take the other rows, and `common_axis` merges what they all say.

A *propagator* takes the owners of an operation's output, which are the examples that its rows belong to, and
returns those of an operand. See `axes` for its possible answers, and `owners` for their types.
"""

import numpy as np

from infometric.core.compat import saved, saves_tensor
from infometric.core.graph import Node, normalize_dim, op_name, shape_of, to_signed
from infometric.engine.ownership.axes import OperandQuery
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.owners import (
    NO_OWNER,
    BatchAxis,
    IndexArray,
    NoAxis,
    OwnerMap,
    Ownership,
    scatter_owners,
)


def take(query: OperandQuery) -> Ownership | None:
    """``output = operand[indices]`` and ``index_select``."""
    indexing = _read_indexing(query)
    if indexing is None:
        return None
    start, indices = indexing

    # The dimensions ``start:operand_stop`` of the operand became ``start:output_stop`` of the output.
    operand_shape = query.operand_shape
    operand_stop = start + len(indices)
    output_stop = len(query.output_shape) - (len(operand_shape) - operand_stop)

    dim = query.axis.dim
    if start <= dim < output_stop:
        owners = query.output_owners.reshape(-1, *[1] * (output_stop - dim - 1))
    elif query.output_shape[dim] == 1:  # one example owns all that was taken, but not the rest of the operand
        owners = query.output_owners
    else:
        return _unindexed_axis(query, output_stop)

    owner_map = scatter_owners(owners, indices, operand_shape[start:operand_stop])
    return NoAxis.MIXED if owner_map is None else _unsqueeze_to(owner_map, start, len(operand_shape))


def put(query: OperandQuery) -> Ownership | None:
    """``output[indices] = values``, ``index_add`` and ``index_copy``. Slot 0 is the tensor written to."""
    if query.slot == 0:
        return query.axis

    indexing = _read_indexing(query)
    if indexing is None:
        return None
    start, indices = indexing

    stop = start + len(indices)
    index_shape = np.broadcast_shapes(*(index.shape for index in indices))
    if query.operand_shape != (*query.output_shape[:start], *index_shape, *query.output_shape[stop:]):
        return None  # the values are broadcast

    dim = query.axis.dim
    if not start <= dim < stop:
        return _unindexed_axis(query, stop)
    owners = np.broadcast_to(query.output_owners[indices[dim - start]], index_shape)
    return _unsqueeze_to(owners, start, len(query.operand_shape))


def slice_or_split(query: OperandQuery) -> Ownership | None:
    """A slice, or one output of a split."""
    node = query.node
    dim = query.axis.dim
    if normalize_dim(saved(node, "dim"), len(query.output_shape)) != dim:
        return query.axis

    if op_name(node) == "Slice":
        bounds = [saved(node, name) for name in ("start", "end", "step")]
        rows = slice(*(None if bound is None else to_signed(bound) for bound in bounds))
    else:
        start = sum(shape_of((node, earlier))[dim] for earlier in range(query.output_nr))
        rows = slice(start, start + query.output_shape[dim])

    owners = np.full(query.operand_shape[dim], NO_OWNER)
    owners[rows] = query.output_owners
    return _unsqueeze_to(owners, dim, len(query.operand_shape))


def concatenate(query: OperandQuery) -> Ownership | None:
    """``torch.cat``."""
    dim = query.axis.dim
    if normalize_dim(saved(query.node, "dim"), len(query.output_shape)) != dim:
        return query.axis

    sizes = {slot: shape[dim] for slot, shape in query.operand_shapes.items() if 0 not in shape}
    if sum(sizes.values()) != query.output_shape[dim]:
        return None  # some operands are constants, and the graph does not have their sizes

    start = sum(size for slot, size in sizes.items() if slot < query.slot)
    owners = query.output_owners[start : start + sizes[query.slot]]
    return _unsqueeze_to(owners, dim, len(query.operand_shape))


def is_operand_routed(node: Node, slot: int, indices: Indices, output_is_routed: bool) -> bool:
    """Whether an operand is *routed*: the data decides how many rows each example has in it.

    An expert's tokens are routed. The owners cannot show that, because they may be regular by chance, and
    always are in a batch of one. So it is inferred from the operation that scatters the rows back.
    """
    match op_name(node):
        case "IndexAdd" | "IndexCopy" | "Scatter" | "ScatterAdd" if slot:
            return output_is_routed or normalize_dim(saved(node, "dim"), len(shape_of((node, 0))) or 1) == 0
        case "IndexPut" | "IndexPutImpl" if slot:
            return output_is_routed or indices.of(node)[0] is not None
        case "Gather" | "Index" | "IndexSelect":  # which may put the experts' outputs back in order
            source, _ = node.next_functions[0]
            return op_name(source) == "Cat"
    return output_is_routed


def _read_indexing(query: OperandQuery) -> tuple[int, tuple[IndexArray, ...]] | None:
    """The first indexed dimension, and integer indices for that dimension and the following ones.

    Returns None for a scalar operand, and if the indexed dimensions are not adjacent, as in ``x[i, :, j]``.
    """
    if not query.operand_shape:
        return None

    node = query.node
    if not saves_tensor(node, "indices"):  # ``index_select`` and its kin have one ``dim`` and one ``index``
        dim = normalize_dim(saved(node, "dim"), len(query.output_shape))
        return dim, (query.indices.only(node).ravel(),)

    by_dim = {dim: index for dim, index in enumerate(query.indices.of(node)) if index is not None}
    start = min(by_dim)
    if max(by_dim) - start >= len(by_dim):
        return None

    indices: list[IndexArray] = []
    for index in by_dim.values():
        if index.dtype == bool:
            indices.extend(np.nonzero(index))
        else:
            indices.append(index)
    return start, tuple(indices)


def _unindexed_axis(query: OperandQuery, output_stop: int) -> BatchAxis:
    """The operand's batch axis, if the output's is not among the indexed dimensions.

    In the output, the indexed dimensions end before ``output_stop``.
    """
    dim = query.axis.dim
    if dim >= output_stop:
        dim += len(query.operand_shape) - len(query.output_shape)
    return query.axis.with_dim(dim)


def _unsqueeze_to(owners: OwnerMap, start: int, ndim: int) -> OwnerMap:
    """Add dimensions of size 1, so that ``owners`` begins at dimension ``start`` of ``ndim``."""
    return owners.reshape(*[1] * start, *owners.shape, *[1] * (ndim - start - owners.ndim))
