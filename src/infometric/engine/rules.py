"""Fast rules: from the gradient at an operation's output to per-example gradients of a shared operand."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from infometric.core.graph import Edge, Node, normalize_dim, op_name, shape_of
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.engine.gradients import (
    ConvGradient,
    DenseGradient,
    EmbeddingGradient,
    Gradient,
    LinearGradient,
)
from infometric.engine.ownership.axes import side_of
from infometric.engine.ownership.owners import Axis, Owners, Place
from infometric.engine.powers import view_key

_MEAN, _MAX = 1, 2  # modes of a bag of embeddings


@dataclass(frozen=True)
class Use:
    """An operation that applies one shared tensor, its input number ``slot``, to every example.

    Attributes:
        node: The one whose output's gradient is needed, which is the operation's own but for `Rule.beside`.
        operand: The shared tensor.
        axis: Where that output has the examples.
        by_rows: Whether the rule takes the gradient as it is, and sorts out its rows itself.
    """

    node: Node
    slot: int
    operand: Edge
    axis: Place
    examples: int
    by_rows: bool = False

    @property
    def regular(self) -> bool:
        """Whether `split` only rearranges a tensor, and gives what the rule takes."""
        return isinstance(self.axis, Axis) and not self.by_rows

    def saved(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that the forward pass kept, in ``dtype`` or else in float32 or wider."""
        tensor: Tensor = getattr(self.node, f"_saved_{name}").detach().to_dense()
        return upcast(tensor) if dtype is None else tensor.to(dtype)

    def arrange(self, gradient: Tensor, scales: Tensor | None = None) -> Tensor:
        """K gradients at the output, ``(K, *shape)``, as the rule takes them, times ``scales (K, B)``."""
        if scales is not None:
            gradient = gradient * self.axis.spread(upcast(scales).to(gradient.device), gradient.shape[1:])
        return gradient if self.by_rows else self.split_exactly(gradient, lead=1)

    def split(self, tensor: Tensor) -> Tensor:
        """A tensor that has the examples where the output does, as ``(B, ...)``."""
        return self.axis.split(tensor, self.examples)

    def split_exactly(self, tensor: Tensor, lead: int = 0) -> Tensor:
        """`split` after ``lead`` axes, with zeros where an example has fewer rows than another."""
        parts = self.axis.split(tensor, self.examples, lead)
        if isinstance(self.axis, Owners):
            parts.masked_fill_(self.axis.filling(self.examples, tensor.ndim - lead, tensor.device), 0)
        return parts


@dataclass(frozen=True)
class Rule:
    """How to differentiate one kind of use.

    Attributes:
        path: Its name in ``Metric.paths``.
        apply: Takes the use and the gradient at its output, ``(K, B, ...)``, which may be in half precision.
        rows: For a matrix product, takes the use and the gradient ``(K, *shape)``, and gives that and the
            inputs with their features last.
        beside: For a summand, the slot of the tensor that it is added to. It takes the gradient of that.
    """

    path: str
    apply: Callable[[Use, Tensor], Gradient]
    rows: Callable[[Use, Tensor], tuple[Tensor, Tensor]] | None = None
    beside: int | None = None

    @property
    def bilinear(self) -> bool:
        """Whether it is for the weight of a linear map."""
        return self.apply in (linear, _convolution)


def matrix_product(node: Node, slot: int) -> Rule | None:
    """Either matrix, unless the other is sparse, or the summand."""
    if side_of(node, slot) < 0:
        return Rule("linear", _broadcast)
    sparse = _is_sparse(node, _other_matrix(node, slot))
    return None if sparse else Rule("linear", linear, _matrix_rows)


def grouped_product(node: Node, slot: int) -> Rule | None:
    """The stack of matrices that groups of rows are multiplied by, which is always taken by `Rule.rows`."""
    fits = slot == 1 and len(shape_of((node, 0))) == 2 and len(shape_of(node.next_functions[1])) == 3
    return Rule("linear", linear, rows=_grouped_rows) if fits else None


def cell(node: Node, slot: int) -> Rule | None:
    """A bias of a fused recurrent cell, whose gates are made for it alone. An LSTM adds both kinds up."""
    slots = (0, 1) if op_name(node) == "ThnnFusedLstmCell" else (slot - 3,)
    beside = next((own for own in slots if slot > 2 and node.next_functions[own][0] is not None), None)
    return None if beside is None else Rule("linear", _sum_copies, beside=beside)


def vector_product(node: Node, slot: int) -> Rule | None:
    """The vector of ``x @ v``."""
    return Rule("linear", _vector, rows=_vector_rows) if slot and not _is_sparse(node, "self") else None


def convolution(node: Node, slot: int) -> Rule | None:
    """The kernel or the bias."""
    return (None, Rule("convolution", _convolution), Rule("convolution", _channel_bias))[slot]


def lookup(node: Node, slot: int) -> Rule | None:
    """The table that rows are taken from."""
    plain = not node._saved_scale_grad_by_freq if op_name(node) == "Embedding" else index_of(node) is not None
    return Rule("embedding", _embedding) if plain else None


def bags(node: Node, slot: int) -> Rule | None:
    """The table behind sums or means of rows."""
    plain = not (slot or node._saved_mode == _MAX or node._saved_scale_grad_by_freq)
    return Rule("embedding", _bags) if plain and node._saved_indices.numel() else None


def layer_norm(node: Node, slot: int) -> Rule | None:
    """The scale or the shift."""
    return Rule("normalisation", _layer_scale if slot == 1 else _broadcast) if slot else None


def rms_norm(node: Node, slot: int) -> Rule | None:
    """The scale."""
    return Rule("normalisation", _rms_scale) if slot else None


def group_norm(node: Node, slot: int) -> Rule | None:
    """The scale or the shift."""
    return Rule("normalisation", _group_scale if slot == 1 else _channel_bias) if slot else None


def batch_norm(node: Node, slot: int) -> Rule | None:
    """The scale or the shift, with running statistics."""
    plain = slot and not node._saved_training
    return Rule("normalisation", _batch_scale if slot == 1 else _channel_bias) if plain else None


def elementwise(node: Node, slot: int) -> Rule | None:
    """Any operand, unless a division rounds or it is the input of PReLU."""
    unfit = getattr(node, "_saved_rounding_mode", None) or (op_name(node) == "PreluKernel" and not slot)
    return None if unfit else Rule("elementwise", _broadcast)


def index_of(node: Node) -> Tensor | None:
    """The rows that an operation takes from a table, if that is all that it does."""
    index = None
    match op_name(node):
        case "Embedding" if not node._saved_scale_grad_by_freq:
            index = node._saved_indices
        case "Index" if len(node._raw_saved_indices) == 1:
            (index,) = node._saved_indices
        case "IndexSelect" if (ndim := len(shape_of((node, 0)))) and not normalize_dim(node._saved_dim, ndim):
            index = node._saved_index
    return index if index is not None and index.dtype.is_signed else None


def _is_sparse(node: Node, name: str) -> bool:
    """Unpacking a saved tensor may rerun a checkpointed block, so one that is packed away counts as dense."""
    packed = getattr(getattr(node, f"_raw_saved_{name}"), "data", None)
    return isinstance(packed, Tensor) and packed.layout != torch.strided


def _other_matrix(node: Node, slot: int) -> str:
    saved = {"Addmm": ("mat1", "mat2"), "Baddbmm": ("batch1", "batch2")}.get(op_name(node), ("self", "mat2"))
    return saved[1 - side_of(node, slot)]


def _matrix_rows(use: Use, gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs = use.saved(_other_matrix(use.node, use.slot), gradient.dtype)
    if (alpha := getattr(use.node, "_saved_alpha", 1)) != 1:
        gradient = gradient * alpha
    return (gradient, inputs) if side_of(use.node, use.slot) else (gradient.mT, inputs.mT)


def _grouped_rows(use: Use, gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs = use.node._saved_self if op_name(use.node) else use.node.saved_tensors[0]
    return gradient, inputs.detach().to(gradient.dtype)


def _vector_rows(use: Use, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return gradient[..., None], use.saved("self", gradient.dtype)


def linear(use: Use, gradient: Tensor) -> Gradient:
    """Either operand of a matrix product, or of a stack of them."""
    inputs = use.split_exactly(use.saved(_other_matrix(use.node, use.slot), gradient.dtype))[None]
    if (alpha := getattr(use.node, "_saved_alpha", 1)) != 1:
        gradient = gradient * alpha
    if gradient.ndim == 4:
        gradient, inputs = gradient[:, :, None], inputs[:, :, None]
    if side_of(use.node, use.slot):
        return LinearGradient(gradient, inputs, transposed=True)  # x @ W
    return LinearGradient(gradient.mT, inputs.mT, transposed=False)  # W @ x


def _vector(use: Use, gradient: Tensor) -> Gradient:
    """A linear map with one output."""
    inputs = use.split(use.saved("self", gradient.dtype))
    return LinearGradient(gradient[:, :, None, :, None], inputs[None, :, None], transposed=True)


def _convolution(use: Use, gradient: Tensor) -> Gradient:
    node, kernel = use.node, shape_of(use.operand)[2:]
    stride, padding, dilation = (
        tuple(values) * (len(kernel) // len(values))
        for values in (node._saved_stride, node._saved_padding, node._saved_dilation)
    )
    gradient, inputs = upcast(gradient), use.split(use.saved("input"))[None]
    return ConvGradient(
        gradient, inputs, node._saved_transposed, tuple(kernel), stride, padding, dilation, node._saved_groups
    )


def _embedding(use: Use, gradient: Tensor) -> Gradient:
    shape, index = shape_of(use.operand), index_of(use.node)
    assert index is not None
    rows, width = shape[0], shape[1:].numel()
    index = index.to(gradient.device, torch.long) % rows
    index = (use.split(index) if index.ndim else index).reshape(use.examples, -1)
    values = gradient.reshape(len(gradient), use.examples, -1, width)
    if 0 <= (padding := getattr(use.node, "_saved_padding_idx", -1)) < rows:
        values = values.masked_fill((index == padding)[..., None], 0)  # where a gradient may be NaN
    return EmbeddingGradient(values, index, rows)


def _bags(use: Use, gradient: Tensor) -> Gradient:
    """Bags of embeddings, each padded to the longest with rows that weigh nothing."""
    node, (rows, width) = use.node, shape_of(use.operand)
    index, bags = node._saved_indices.long(), shape_of((node, 0))[0]
    bounds = functional.pad(node._saved_offsets.long(), (0, 1), value=len(index))[: bags + 1, None]
    places = bounds[:-1] + torch.arange(int(bounds.diff(dim=0).max()), device=index.device)
    inside, places = places < bounds[1:], places.clamp_max(len(index) - 1)
    index, padding = index[places], node._saved_padding_idx
    weights = (inside & (index != (padding if padding < rows else -1))).to(accumulation_dtype(gradient.dtype))
    if node._saved_mode == _MEAN:
        weights /= weights.sum(1, keepdim=True).clamp_min(1)
    if (given := node._saved_per_sample_weights) is not None:
        weights *= given.detach()[places]
    weights = use.split(weights)[..., None]
    values = (gradient[..., None, :] * weights).masked_fill_(weights == 0, 0)
    return EmbeddingGradient(
        values.reshape(len(gradient), use.examples, -1, width), use.split(index).flatten(1), rows
    )


def _layer_scale(use: Use, gradient: Tensor) -> Gradient:
    normalised = (use.saved("input") - use.saved("result1")).mul_(use.saved("result2"))
    return _broadcast(use, gradient * use.split(normalised))


def _rms_scale(use: Use, gradient: Tensor) -> Gradient:
    return _broadcast(use, gradient * use.split(use.saved("input") * use.saved("result1")))


def _batch_scale(use: Use, gradient: Tensor) -> Gradient:
    eps = use.node._saved_eps if op_name(use.node) == "NativeBatchNorm" else use.node._saved_epsilon
    inputs, mean, variance = map(use.saved, ("input", "running_mean", "running_var"))
    normalised = functional.batch_norm(inputs, mean, variance, eps=eps)
    return _channel_bias(use, gradient * use.split(normalised))


def _group_scale(use: Use, gradient: Tensor) -> Gradient:
    inputs, mean, scale = use.saved("input"), use.saved("result1")[..., None], use.saved("result2")[..., None]
    normalised = (inputs.reshape(*mean.shape[:2], -1) - mean).mul_(scale).reshape(inputs.shape)
    return _channel_bias(use, gradient * use.split(normalised))


def _channel_bias(use: Use, gradient: Tensor) -> Gradient:
    return DenseGradient(upcast(gradient).sum([2, *range(4, gradient.ndim)]))


def _broadcast(use: Use, gradient: Tensor) -> Gradient:
    """An operand that is broadcast or repeated over the output, and combined with it entry by entry."""
    node, output, gradient = use.node, shape_of((use.node, 0)), upcast(gradient)
    paired = len(node.next_functions) == 2  # or else the other operand is a Python number

    def spread(saved: Tensor) -> Tensor:
        return use.split(saved.to(gradient.device).expand(output))

    match op_name(node), use.slot:
        case "Mul", slot if paired:
            gradient = gradient * spread(use.saved("self" if slot else "other"))
        case "Div", 0 if paired:
            gradient = gradient / spread(use.saved("other"))
        case "Div", 1:
            gradient = gradient * spread(-use.saved("self") / use.saved("other").square())
        case "Mul", _:
            gradient = gradient * node._saved_other
        case "Div", _:
            gradient = gradient / node._saved_other
        case "Addcmul", 1 | 2 as slot:
            gradient = gradient * spread(use.saved(f"tensor{3 - slot}")) * node._saved_value
        case "PreluKernel", _:
            gradient = gradient * spread(use.saved("self").clamp_max(0))
        case "Where", slot:
            gradient = gradient.where(spread(node._saved_condition) != bool(slot), 0)
        case "Sub", 1:
            gradient = gradient * -node._saved_alpha
        case "Add", 1 if node._saved_alpha != 1:
            gradient = gradient * node._saved_alpha
        case "Addmm" | "Baddbmm", _ if node._saved_beta != 1:
            gradient = gradient * node._saved_beta
    return _sum_copies(use, gradient)


def _sum_copies(use: Use, gradient: Tensor) -> Gradient:
    """An operand that is broadcast or repeated over the output, and added to it."""
    shape, gradient = shape_of(use.operand), upcast(gradient)
    padded = (1,) * (gradient.ndim - 2 - len(shape)) + shape
    sizes = [n for full, own in zip(gradient.shape[2:], padded, strict=True) for n in (full // own, own)]
    copies = [2 + axis for axis in range(0, len(sizes), 2) if sizes[axis] > 1]
    sum_of = view_key(gradient) if gradient.shape[3:] == shape else None
    gradient = gradient.reshape(*gradient.shape[:2], *sizes)
    return DenseGradient(
        (gradient.sum(copies) if copies else gradient).reshape(*gradient.shape[:2], -1), sum_of
    )
