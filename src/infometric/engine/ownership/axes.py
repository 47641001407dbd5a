"""Propagate the batch axis from an operation's output to an operand, where the operation moves no rows.

A tensor's *batch axis* says along which dimension the examples lie, and in what pattern (see `owners`).

A *propagator* answers an `OperandQuery` for one kind of operation. Take ``y = x.sum(0)``, with ``x`` of shape
``(tokens, examples, features)``. The query says that ``y`` has the examples along dimension 0, and
`reduction` answers that ``x`` has them along dimension 1. A propagator returns one of:

- a batch axis, or an `OwnerMap`, which names the example that owns each element;
- `NoAxis.SHARED`, for an operand such as a weight, which every example uses whole;
- `NoAxis.MIXED`, if the operand's elements have no single owner;
- None, if it cannot tell. Then `measure` finds out by experiment, which is slower but always possible.

`moves` has the propagators for indexing, slicing and concatenation. `OPERATIONS` assigns them all to nodes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch

from infometric.core.compat import saved
from infometric.core.graph import Node, normalize_dim, permutation
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.owners import (
    BatchAxis,
    IndexArray,
    IrregularAxis,
    NoAxis,
    Ownership,
    RegularAxis,
    to_owner_map,
)

# The roles of the operands in ``ADDEND + LEFT @ RIGHT``.
ADDEND: Final = -1
LEFT: Final = 0
RIGHT: Final = 1


@dataclass(slots=True)
class OperandQuery:
    """The question "given this output's batch axis, who owns the elements of that operand?".

    Attributes:
        node: The operation.
        output_nr: Which of its outputs is known.
        slot: Which of its operands is asked about, as an index into ``node.next_functions``.
        axis: The batch axis of the output.
        output_shape: The shape of the output.
        operand_shapes: The shapes of the operands that require a gradient, by slot.
        batch_size: The number of examples, at least 2.
        indices: Reads the indices that the operation saved.
    """

    node: Node
    output_nr: int
    slot: int
    axis: BatchAxis
    output_shape: torch.Size
    operand_shapes: Mapping[int, torch.Size]
    batch_size: int
    indices: Indices

    @property
    def operand_shape(self) -> torch.Size:
        """The shape of the operand that is asked about."""
        return self.operand_shapes[self.slot]

    @property
    def output_owners(self) -> IndexArray:
        """The owner of each index along the output's batch axis."""
        return self.axis.owners_along(self.output_shape, self.batch_size)


Propagator = Callable[[OperandQuery], Ownership | None]


def matmul_role(node: Node, slot: int) -> int:
    """Whether an operand of ``mm``, ``bmm``, ``addmm`` or ``baddbmm`` is `ADDEND`, `LEFT` or `RIGHT`."""
    return slot + 2 - len(node.next_functions)  # the two matrices are always the last two operands


def reshape(query: OperandQuery) -> Ownership | None:
    """Views, reshapes and copies, which keep the flat order and so the stride between two examples."""
    axis = query.axis
    if isinstance(axis, IrregularAxis):
        return _reshape_irregular(query)

    stride = axis.run_length * math.prod(query.output_shape[axis.dim + 1 :])
    for dim, size in reversed(list(enumerate(query.operand_shape))):
        if size % (stride * query.batch_size) == 0:
            return RegularAxis(dim, stride)
        if stride % size:
            break
        stride //= size
    return NoAxis.MIXED


def _reshape_irregular(query: OperandQuery) -> Ownership:
    operand_shape = query.operand_shape
    leading_shape = query.output_shape[: query.axis.dim + 1]
    if operand_shape[: len(leading_shape)] == leading_shape:
        return query.axis

    # The output is a sequence of rows with one owner each. Find the operand's trailing dimensions that lie
    # within one row: the owner can vary only along the dimensions before them.
    row_size = math.prod(query.output_shape[query.axis.dim + 1 :])
    ndim = len(operand_shape)
    varying_dims = next(dim for dim in range(ndim + 1) if row_size % math.prod(operand_shape[dim:]) == 0)
    blocks_per_row = row_size // math.prod(operand_shape[varying_dims:])

    row_owners = np.broadcast_to(to_owner_map(query.axis, leading_shape, query.batch_size), leading_shape)
    block_owners = row_owners.repeat(blocks_per_row)
    return block_owners.reshape(*operand_shape[:varying_dims], *[1] * (ndim - varying_dims))


def broadcast(query: OperandQuery) -> Ownership | None:
    """Elementwise operations, whose operands are broadcast or repeated to the output's shape."""
    axis = query.axis
    operand_shape = query.operand_shape
    dim = axis.dim - len(query.output_shape) + len(operand_shape)  # shapes are aligned on the right
    size = operand_shape[dim] if dim >= 0 else 1

    if isinstance(axis, IrregularAxis):
        if dim >= 0 and size == len(axis.owners):
            return axis.with_dim(dim)
        return NoAxis.SHARED if size == 1 else None

    if size % (axis.run_length * query.batch_size) == 0:  # all the examples, which the output may repeat
        return RegularAxis(dim, axis.run_length)
    fits_in_each_run = axis.run_length % size == 0
    return NoAxis.SHARED if fits_in_each_run else NoAxis.MIXED


def matrix_product(query: OperandQuery) -> Ownership | None:
    """``mm``, ``bmm``, ``addmm`` and ``baddbmm``.

    The right matrix is shared if the examples lie along the output's rows, and the left one if they lie along
    its columns.
    """
    role = matmul_role(query.node, query.slot)
    if role == ADDEND:
        return broadcast(query)

    ndim = len(query.output_shape)
    other_matrix_dim = ndim - 2 if role == RIGHT else ndim - 1
    return NoAxis.SHARED if query.axis.dim == other_matrix_dim else query.axis


def grouped_product(query: OperandQuery) -> Ownership | None:
    """``grouped_mm``, which multiplies each group of rows by its own matrix of a stack."""
    expected_ndim = 3 if query.slot else 2
    if len(query.output_shape) == 2 and len(query.operand_shape) == expected_ndim and query.axis.dim == 0:
        return input_and_weights(query)
    return None


def recurrent_cell(query: OperandQuery) -> Ownership | None:
    """A fused GRU or LSTM cell. Its operands are the input gates, hidden gates, state, and two biases."""
    if query.axis.dim != 0:
        return None
    return query.axis if query.slot < 3 else NoAxis.SHARED


def input_and_weights(query: OperandQuery) -> Ownership | None:
    """An operation whose first operand has the output's batch axis, and whose other operands are weights."""
    return query.axis if query.slot == 0 else NoAxis.SHARED


def only_dim_0(propagate: Propagator) -> Propagator:
    """Restrict a propagator to examples along dimension 0: pooling and convolutions mix along the others."""
    return lambda query: propagate(query) if query.axis.dim == 0 else None


def layer_norm(query: OperandQuery) -> Ownership | None:
    """Layer norm and RMS norm, which mix the trailing dimensions."""
    unmixed_dims = len(query.output_shape) - len(saved(query.node, "normalized_shape"))
    return input_and_weights(query) if query.axis.dim < unmixed_dims else None


def batch_norm(query: OperandQuery) -> Ownership | None:
    """Batch norm, which mixes nothing if it uses running statistics. Dimension 1 has the channels."""
    if query.axis.dim == 1 or saved(query.node, "training"):
        return None
    return input_and_weights(query)


def embedding(query: OperandQuery) -> Ownership | None:
    """``embedding`` and ``embedding_bag``, whose table is shared unless the examples are its columns."""
    is_table = query.slot == 0
    return NoAxis.SHARED if is_table and query.axis.dim < len(query.output_shape) - 1 else None


def permute(query: OperandQuery) -> Ownership | None:
    """Transposes and permutations of the dimensions."""
    order = permutation(query.node, len(query.output_shape))
    return None if order is None else query.axis.with_dim(order[query.axis.dim])


def along(setting: str) -> Propagator:
    """Make a propagator for operations such as softmax, which mix along the dimensions saved as ``setting``.

    An empty list of dimensions means all of them.
    """

    def propagate(query: OperandQuery) -> Ownership | None:
        dim = query.axis.dim
        mixed_dims = _saved_dims(query.node, setting, len(query.output_shape))
        if not mixed_dims or dim in mixed_dims:
            return None
        return query.axis if query.operand_shape[dim] == query.output_shape[dim] else None

    return propagate


def padding(setting: str) -> Propagator:
    """Make a propagator for padding of the trailing dimensions, by the widths saved as ``setting``."""

    def propagate(query: OperandQuery) -> Ownership | None:
        unpadded_dims = len(query.output_shape) - len(saved(query.node, setting)) // 2
        return query.axis if query.axis.dim < unpadded_dims else None

    return propagate


def stack(query: OperandQuery) -> Ownership | None:
    """``torch.stack``, which inserts a dimension."""
    (new_dim,) = _saved_dims(query.node, "dim", len(query.output_shape))
    dim = query.axis.dim
    if dim == new_dim:
        return None
    return query.axis.with_dim(dim - 1 if dim > new_dim else dim)


def reduction(query: OperandQuery) -> Ownership | None:
    """Reductions, ``select`` and ``unbind``, which remove dimensions or leave them with size 1."""
    ndim = len(query.operand_shape)
    if ndim == len(query.output_shape):
        return query.axis

    removed_dims = _saved_dims(query.node, "dim", ndim)
    kept_dims = [dim for dim in range(ndim) if dim not in removed_dims]
    return query.axis.with_dim(kept_dims[query.axis.dim])


def _saved_dims(node: Node, setting: str, ndim: int) -> set[int]:
    """The dimension or dimensions that a node saved as ``setting``, as non-negative indices."""
    dims = saved(node, setting)
    if isinstance(dims, int):
        return {normalize_dim(dims, ndim)}
    return {normalize_dim(dim, ndim) for dim in dims}
