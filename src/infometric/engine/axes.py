"""Where the examples lie in each tensor, followed from the output back through each operation.

Sizes alone cannot tell: a sequence-first tensor may have as many tokens as examples. So the axis is
derived for the common operations here, and measured for all others in `measure`.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from infometric.core.graph import Node, dimension, operation, permutation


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


RESHAPES = {"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
MATRIX_PRODUCTS = {"Mm": 0, "Bmm": 0, "Addmm": 1, "Baddbmm": 1}  # the slot of the left operand
BATCH_NORMS = {"NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"}
_POINTWISE = {
    *("Abs", "Add", "Clamp", "ClampMin", "Cos", "Div", "Elu", "Erf", "Exp", "Expand", "Gelu", "Hardsigmoid"),
    *("Hardswish", "Hardtanh", "LeakyRelu", "Log", "LogSigmoid", "MaskedFill", "Mish", "Mul", "Neg", "Pow"),
    *("Addcmul", "PreluKernel", "Relu", "Repeat", "Rsqrt", "Rsub", "Sigmoid", "Silu", "Sin", "Softplus"),
    *("Sqrt", "Sub", "Tanh", "Where"),
}
_ALONG_ONE_AXIS = {
    "Cat",
    "Cumsum",
    "LogSoftmax",
    "SafeSoftmax",
    "Slice",
    "Softmax",
    "Split",
    "SplitWithSizes",
}
_ALONG_ONE_AXIS |= {"UnsafeSplit"}
_REDUCTIONS = {"Amax", "LinalgVectorNorm", "Logsumexp", "Mean", "Select", "Sum", "Unbind", "Var"}
_PADDINGS = ("PadNd", "Pad1D", "Pad2D", "Pad3D")
_BY_FIRST_AXIS = ("AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool", "MaxPool", "ScaledDotProduct", "Upsample")


def follow(
    node: Node, slot: int, axis: Axis, output: torch.Size, operand: torch.Size, examples: int
) -> Axis | Reach | None:
    """Where an operand has the examples that lie along ``axis`` of the output; None if it takes measuring.

    Args:
        node: The operation.
        slot: The operand's place among its inputs.
        axis: Where the output has its examples.
        output: The output's shape.
        operand: The operand's shape.
        examples: How many there are; at least 2.
    """
    name, index, last = operation(node), axis.index, len(output) - 1
    if name in RESHAPES:
        return _reshaped(axis, output, operand, examples)
    if name in _POINTWISE or (name.startswith(_BY_FIRST_AXIS) and index == 0):
        return _broadcast(axis, output, operand, examples)
    if name in MATRIX_PRODUCTS:
        side = slot - MATRIX_PRODUCTS[name]
        if side < 0:
            return _broadcast(axis, output, operand, examples)
        return Reach.SHARED if index == last - side else axis
    if name == "Mv":
        return Reach.SHARED if slot else axis
    if (order := permutation(node, len(output))) is not None:
        return Axis(order[index], axis.inner)
    if name in _ALONG_ONE_AXIS and index != dimension(node._saved_dim, len(output)):
        return axis
    if name in ("Flip", "Roll") and node._saved_dims:
        return None if index in {dimension(dim, len(output)) for dim in node._saved_dims} else axis
    if name.endswith(_PADDINGS) and index < len(output) - len(_widths(node)) // 2:
        return axis
    if name == "Stack" and index != (new := dimension(node._saved_dim, len(output))):
        return Axis(index - (new < index), axis.inner)
    if name in _REDUCTIONS:
        return axis if len(operand) == len(output) else _reduced(node, axis, len(operand))
    if name in ("Embedding", "EmbeddingBag") and index < last and not slot:
        return Reach.SHARED
    if (
        (name in ("Convolution", "NativeGroupNorm") and index == 0)
        or (name == "NativeLayerNorm" and index <= last - len(node._saved_normalized_shape))
        or (name in BATCH_NORMS and index != 1 and not node._saved_training)
    ):
        return Reach.SHARED if slot else axis
    return None


def _reshaped(axis: Axis, output: torch.Size, operand: torch.Size, examples: int) -> Axis | Reach:
    """A reshape keeps the flat order, and with it the stride from one example to the next."""
    stride = axis.inner * math.prod(output[axis.index + 1 :])
    for index in reversed(range(len(operand))):
        if operand[index] % (stride * examples) == 0:
            return Axis(index, stride)
        if stride % operand[index]:
            break
        stride //= operand[index]
    return Reach.TANGLED


def _broadcast(axis: Axis, output: torch.Size, operand: torch.Size, examples: int) -> Axis | Reach:
    index = axis.index - len(output) + len(operand)
    size = operand[index] if index >= 0 else 1
    if size % (axis.inner * examples) == 0:  # all the examples, which the output may repeat
        return Axis(index, axis.inner)
    return Reach.TANGLED if axis.inner % size else Reach.SHARED


def _widths(node: Node) -> tuple[int, ...]:
    return tuple(node._saved_pad if operation(node) == "ConstantPadNd" else node._saved_padding)


def _reduced(node: Node, axis: Axis, ndim: int) -> Axis:
    saved = node._saved_dim
    gone = {dimension(dim, ndim) for dim in ([saved] if isinstance(saved, int) else saved)}
    return Axis([index for index in range(ndim) if index not in gone][axis.index], axis.inner)
