"""The types behind `rules`: a `Use` of a shared tensor, and the `Rule` that differentiates it.

A tensor is *shared* if every example uses all of it, as with a weight. In shapes, B is the number of
examples, and K the number of directions: backward passes whose ``grad_output`` tensors are stacked.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.compat import saved
from infometric.core.graph import Edge, Node
from infometric.core.numerics import upcast
from infometric.engine.gradients import Gradient
from infometric.engine.ownership.owners import BatchAxis, IrregularAxis, RegularAxis


@dataclass(frozen=True)
class Use:
    """An operation that applies one shared tensor to every example, as ``x @ weight`` does.

    Attributes:
        node: The node whose ``grad_output`` the rule needs. That is the operation itself, except where
            `Rule.added_to` names another.
        slot: Which of the operation's operands is the shared tensor.
        operand: The shared tensor.
        axis: The batch axis of the node's output, which says which example each row belongs to.
        batch_size: The number of examples.
        by_rows: Whether the rule takes ``grad_output`` unsplit, and sorts the rows by example itself.
    """

    node: Node
    slot: int
    operand: Edge
    axis: BatchAxis
    batch_size: int
    by_rows: bool = False

    @property
    def is_regular(self) -> bool:
        """Whether the rule takes a ``grad_output`` that `split` only reshapes."""
        return isinstance(self.axis, RegularAxis) and not self.by_rows

    def saved_tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that the operation saved, in ``dtype``, or by default in float32 or wider."""
        tensor: Tensor = saved(self.node, name).detach().to_dense()
        return upcast(tensor) if dtype is None else tensor.to(dtype)

    def prepare(self, grad_output: Tensor, scales: Tensor | None = None) -> Tensor:
        """Bring ``grad_output (K, *output_shape)`` into the layout that the rule takes.

        If ``scales (K, B)`` is given, each example's rows are multiplied by it.
        """
        if scales is not None:
            row_scales = self.axis.per_row(upcast(scales).to(grad_output.device), grad_output.shape[1:])
            grad_output = grad_output * row_scales
        return grad_output if self.by_rows else self.split_zero_padded(grad_output, leading_dims=1)

    def split(self, tensor: Tensor) -> Tensor:
        """Group the rows of a tensor that has the output's batch axis by example, as ``(B, ...)``.

        Examples with fewer rows are padded with arbitrary ones. That is harmless if the result is then
        multiplied by ``grad_output``, whose padding is zero.
        """
        return self.axis.split(tensor, self.batch_size)

    def split_zero_padded(self, tensor: Tensor, leading_dims: int = 0) -> Tensor:
        """`split` after ``leading_dims`` dimensions, with zeros as the padding."""
        by_example = self.axis.split(tensor, self.batch_size, leading_dims)
        if isinstance(self.axis, IrregularAxis):
            padding = self.axis.padding_mask(self.batch_size, tensor.ndim - leading_dims, tensor.device)
            by_example.masked_fill_(padding, 0)
        return by_example


@dataclass(frozen=True)
class Rule:
    """How to compute the per-example gradients of the shared operand, for one kind of `Use`.

    Attributes:
        path: The rule's name in ``Metric.paths``.
        apply: Computes the gradients from the use and ``grad_output (K, B, ...)``, which may be in half
            precision.
        rows: Only for matrix products, to keep their gradients row by row as a `RoutedGradient`. Takes the
            use and the unsplit ``grad_output (K, *output_shape)``, and returns ``grad_output`` and the input,
            each with its features in the last dimension.
        added_to: Only for a bias that a fused operation adds to another of its operands: the slot of that
            operand. The rule then takes that operand's gradient as its ``grad_output``.
    """

    path: str
    apply: Callable[[Use, Tensor], Gradient]
    rows: Callable[[Use, Tensor], tuple[Tensor, Tensor]] | None = None
    added_to: int | None = None
