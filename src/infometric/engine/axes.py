"""Where the examples lie in each tensor, followed from the output back through each operation.

Sizes alone cannot tell: a sequence-first tensor may have as many tokens as examples. So the axis is
derived for the common operations here, and measured for all others in `measure`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from infometric.core.graph import Node, dimension, permutation


@dataclass(frozen=True, slots=True)
class Axis:
    """Entry ``i`` along axis ``index`` affects example ``(i // inner) % examples`` and no other."""

    index: int
    inner: int

    def split(self, tensor: Tensor, examples: int, lead: int = 0) -> Tensor:
        """Give the examples an axis of their own, after ``lead`` axes that are not the tensor's."""
        index = lead + self.index
        if self.index == 0 and tensor.shape[index] == examples * self.inner:  # the usual case, in one step
            return torch.unflatten(tensor, index, (examples, self.inner))
        parts = torch.unflatten(tensor, index, (-1, examples, self.inner))
        return parts.movedim(index + 1, lead).flatten(index + 1, index + 2)

    def spread(self, values: Tensor, shape: torch.Size) -> Tensor:
        """One value per example, laid out to broadcast against a tensor of ``shape``."""
        line = values.repeat_interleave(self.inner).repeat(shape[self.index] // (len(values) * self.inner))
        return line.view(-1, *[1] * (len(shape) - self.index - 1))


class Reach(Enum):
    """A tensor without an example axis."""

    SHARED = auto()  # every example uses all of it, as with a weight
    TANGLED = auto()  # anything else, as with tokens routed to an expert


@dataclass(slots=True)
class Crossing:
    """The way from an operation's ``output``, with at least 2 examples on ``axis``, back to an ``operand``.

    Each function below says where that operand has the examples, or gives None if it takes measuring.
    """

    node: Node
    slot: int
    axis: Axis
    output: torch.Size
    operand: torch.Size
    examples: int


Found = Axis | Reach | None
Follow = Callable[[Crossing], Found]


def side_of(node: Node, slot: int) -> int:
    """Which operand of a matrix product this is: 0 for the left, 1 for the right, -1 for a summand."""
    return slot + 2 - len(node.next_functions)


def reshape(at: Crossing) -> Found:
    """A reshape keeps the flat order, and with it the stride from one example to the next."""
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
    index, inner = at.axis.index - len(at.output) + len(at.operand), at.axis.inner
    size = at.operand[index] if index >= 0 else 1
    if size % (inner * at.examples) == 0:  # all the examples, which the output may repeat
        return Axis(index, inner)
    return Reach.TANGLED if inner % size else Reach.SHARED


def matrix_product(at: Crossing) -> Found:
    """A product of two matrices or stacks of them, which may follow a summand."""
    if (side := side_of(at.node, at.slot)) < 0:
        return broadcast(at)
    return Reach.SHARED if at.axis.index == len(at.output) - 1 - side else at.axis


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
    return None if order is None else Axis(order[at.axis.index], at.axis.inner)


def along(name: str) -> Follow:
    """For an operation that works along the axes that it saves under ``name``, or along all if none."""

    def follow(at: Crossing) -> Found:
        touched = _saved_axes(at.node, name, len(at.output))
        return at.axis if touched and at.axis.index not in touched else None

    return follow


def padding(name: str) -> Follow:
    """For padding of the last axes, by the widths that it saves under ``name``."""
    return lambda at: (
        at.axis if at.axis.index < len(at.output) - len(getattr(at.node, f"_saved_{name}")) // 2 else None
    )


def stack(at: Crossing) -> Found:
    """A new axis."""
    (new,), index = _saved_axes(at.node, "dim", len(at.output)), at.axis.index
    return None if index == new else Axis(index - (new < index), at.axis.inner)


def reduction(at: Crossing) -> Found:
    """Axes that are taken away, or left with one entry."""
    if (ndim := len(at.operand)) == len(at.output):
        return at.axis
    gone = _saved_axes(at.node, "dim", ndim)
    return Axis([index for index in range(ndim) if index not in gone][at.axis.index], at.axis.inner)


def _saved_axes(node: Node, name: str, ndim: int) -> set[int]:
    saved = getattr(node, f"_saved_{name}")
    return {dimension(dim, ndim) for dim in ([saved] if isinstance(saved, int) else saved)}
