"""Where the examples lie in each tensor, followed from the output back through each operation.

Sizes alone cannot tell: a sequence-first tensor may have as many tokens as examples. So the axis is
derived for the common operations here and in `moves`, and measured for all others in `measure`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from infometric.core.graph import Node, normalize_dim, permutation
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.owners import Axis, Claim, Owners, Place, Reach, Table, table_of


@dataclass(slots=True)
class Crossing:
    """The way from an operation's ``output``, with at least 2 examples on ``axis``, back to an ``operand``.

    They are its output ``number`` and its input ``slot``, and ``shapes`` has all its operands. Each function
    below says where that operand has the examples, or gives None if it takes measuring.
    """

    node: Node
    number: int
    slot: int
    axis: Place
    output: torch.Size
    shapes: Mapping[int, torch.Size]
    examples: int
    indices: Indices

    @property
    def operand(self) -> torch.Size:
        """The shape of the operand."""
        return self.shapes[self.slot]

    @property
    def line(self) -> Table:
        """The owners along the output's axis."""
        return self.axis.line(self.output, self.examples)


Found = Claim | None
Follow = Callable[[Crossing], Found]


def side_of(node: Node, slot: int) -> int:
    """Which operand of a matrix product this is: 0 for the left, 1 for the right, -1 for a summand."""
    return slot + 2 - len(node.next_functions)


def reshape(at: Crossing) -> Found:
    """A reshape keeps the flat order, and with it the stride from one example to the next."""
    if isinstance(at.axis, Owners):
        return _reshape_owners(at)
    stride = at.axis.inner * math.prod(at.output[at.axis.index + 1 :])
    for index, size in reversed(list(enumerate(at.operand))):
        if size % (stride * at.examples) == 0:
            return Axis(index, stride)
        if stride % size:
            break
        stride //= size
    return Reach.TANGLED


def broadcast(at: Crossing) -> Found:
    """An operation entry by entry."""
    index = at.axis.index - len(at.output) + len(at.operand)
    size = at.operand[index] if index >= 0 else 1
    if isinstance(at.axis, Owners):
        if index >= 0 and size == len(at.axis.rows):
            return at.axis.moved(index)
        return Reach.SHARED if size == 1 else None
    inner = at.axis.inner
    if size % (inner * at.examples) == 0:  # all the examples, which the output may repeat
        return Axis(index, inner)
    return Reach.TANGLED if inner % size else Reach.SHARED


def matrix_product(at: Crossing) -> Found:
    """A product of two matrices or stacks of them, which may follow a summand."""
    if (side := side_of(at.node, at.slot)) < 0:
        return broadcast(at)
    return Reach.SHARED if at.axis.index == len(at.output) - 1 - side else at.axis


def grouped_product(at: Crossing) -> Found:
    """Groups of rows, each times its own matrix of a stack."""
    fits = len(at.output) == 2 and len(at.operand) == 2 + at.slot and at.axis.index == 0
    return weighted(at) if fits else None


def cell(at: Crossing) -> Found:
    """A recurrent cell's gates from the input and from the state, its state, and their two biases."""
    return None if at.axis.index else at.axis if at.slot < 3 else Reach.SHARED


def weighted(at: Crossing) -> Found:
    """An input that keeps its examples where they are, followed by weights."""
    return Reach.SHARED if at.slot else at.axis


def by_first_axis(follow: Follow) -> Follow:
    """For an operation that keeps only axis 0 apart, as pooling and convolutions do."""
    return lambda at: None if at.axis.index else follow(at)


def layer_norm(at: Crossing) -> Found:
    """It mixes the last axes."""
    return weighted(at) if at.axis.index < len(at.output) - len(at.node._saved_normalized_shape) else None


def batch_norm(at: Crossing) -> Found:
    """With running statistics, it mixes nothing."""
    return weighted(at) if at.axis.index != 1 and not at.node._saved_training else None


def table(at: Crossing) -> Found:
    """Rows of an embedding."""
    return Reach.SHARED if at.axis.index < len(at.output) - 1 and not at.slot else None


def permute(at: Crossing) -> Found:
    """A new order of the axes."""
    order = permutation(at.node, len(at.output))
    return None if order is None else at.axis.moved(order[at.axis.index])


def along(name: str) -> Follow:
    """For an operation that works along the axes that it saves under ``name``, or along all if none."""

    def follow(at: Crossing) -> Found:
        index, touched = at.axis.index, _saved_axes(at.node, name, len(at.output))
        return at.axis if touched and index not in touched and at.operand[index] == at.output[index] else None

    return follow


def padding(name: str) -> Follow:
    """For padding of the last axes, by the widths that it saves under ``name``."""
    return lambda at: (
        at.axis if at.axis.index < len(at.output) - len(getattr(at.node, f"_saved_{name}")) // 2 else None
    )


def stack(at: Crossing) -> Found:
    """A new axis."""
    (new,), index = _saved_axes(at.node, "dim", len(at.output)), at.axis.index
    return None if index == new else at.axis.moved(index - (new < index))


def reduction(at: Crossing) -> Found:
    """Axes that are taken away, or left with one entry."""
    if (ndim := len(at.operand)) == len(at.output):
        return at.axis
    gone = _saved_axes(at.node, "dim", ndim)
    return at.axis.moved([index for index in range(ndim) if index not in gone][at.axis.index])


def _reshape_owners(at: Crossing) -> Found:
    leading, run = at.output[: at.axis.index + 1], math.prod(at.output[at.axis.index + 1 :])
    if at.operand[: len(leading)] == leading:
        return at.axis
    table = table_of(at.axis, leading, at.examples)
    kept = next(n for n in range(len(at.operand) + 1) if run % math.prod(at.operand[n:]) == 0)
    flat = np.broadcast_to(table, leading).repeat(run // math.prod(at.operand[kept:]))
    return flat.reshape(*at.operand[:kept], *[1] * (len(at.operand) - kept))


def _saved_axes(node: Node, name: str, ndim: int) -> set[int]:
    saved = getattr(node, f"_saved_{name}")
    return {normalize_dim(dim, ndim) for dim in ([saved] if isinstance(saved, int) else saved)}
