"""The rules of the fast path, which turn ``grad_output`` into per-example gradients of a shared operand.

An operand is *shared* if every example uses all of it, as with a weight. A rule is autograd's own backward
formula for it, without the sum over the examples. For ``y = x + bias``, autograd sums ``grad_output`` over
all the rows, and the rule sums it over each example's rows.

The first half of this file has the *selectors* that `OPERATIONS` lists. Each takes a node and the *slot* of a
shared operand, which is its index in ``node.next_functions``, and returns that operand's `Rule`, or None if
it has none. They run while the batch is planned. The second half has the formulas, which run in the backward
pass. Each takes a `Use` and a ``grad_output (K, B, ...)`` for K backward passes and B examples, and returns a
`Gradient`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from infometric.core.compat import raw_saved, saved
from infometric.core.graph import Node, normalize_dim, op_name, shape_of
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.engine.gradients import (
    ConvGradient,
    DenseGradient,
    EmbeddingGradient,
    Gradient,
    LinearGradient,
)
from infometric.engine.ownership.axes import ADDEND, RIGHT, matmul_role
from infometric.engine.powers import view_key
from infometric.engine.uses import Rule, Use

# Two values of the ``mode`` that ``embedding_bag`` saves.
_BAG_MEAN = 1
_BAG_MAX = 2

# The names under which a product saves its left and right matrix, if they are not "self" and "mat2".
_MATRIX_NAMES = {"Addmm": ("mat1", "mat2"), "Baddbmm": ("batch1", "batch2")}


# Selectors


def matrix_product(node: Node, slot: int) -> Rule | None:
    """The rule for the addend of a matrix product, or for either matrix unless the other one is sparse."""
    if matmul_role(node, slot) == ADDEND:
        return Rule("linear", _broadcast_operand)
    if _is_sparse(node, _other_matrix_name(node, slot)):
        return None
    return Rule("linear", matrix_operand, rows=_matrix_rows)


def grouped_product(node: Node, slot: int) -> Rule | None:
    """The rule for the stack of matrices in ``grouped_mm``. It is always applied through `Rule.rows`."""
    if slot == 1 and len(shape_of((node, 0))) == 2 and len(shape_of(node.next_functions[1])) == 3:
        return Rule("linear", matrix_operand, rows=_grouped_rows)
    return None


def recurrent_cell(node: Node, slot: int) -> Rule | None:
    """The rule for a bias of a fused recurrent cell: slot 3 or 4, which is added to the gates in slot 0 or 1.

    Only this cell reads those gates, so their gradient is the bias's. An LSTM adds both kinds of gates up, so
    either kind serves either bias.
    """
    if slot < 3:
        return None

    gate_slots = (0, 1) if op_name(node) == "ThnnFusedLstmCell" else (slot - 3,)
    for gate_slot in gate_slots:
        gates_node, _ = node.next_functions[gate_slot]
        if gates_node is not None:
            return Rule("linear", _sum_to_operand, added_to=gate_slot)
    return None


def vector_product(node: Node, slot: int) -> Rule | None:
    """The rule for the vector in ``x @ vector``."""
    if slot == 0 or _is_sparse(node, "self"):
        return None
    return Rule("linear", _vector_operand, rows=_vector_rows)


def convolution(node: Node, slot: int) -> Rule | None:
    """The rule for a convolution's kernel or bias."""
    if slot == 0:
        return None
    return Rule("convolution", _conv_kernel if slot == 1 else _channel_bias)


def lookup(node: Node, slot: int) -> Rule | None:
    """The rule for the table in ``embedding``, ``table[index]`` or ``index_select``."""
    if op_name(node) == "Embedding":
        has_rule = not saved(node, "scale_grad_by_freq")  # which counts over the whole batch
    else:
        has_rule = lookup_index(node) is not None
    return Rule("embedding", _embedding_table) if has_rule else None


def embedding_bag(node: Node, slot: int) -> Rule | None:
    """The rule for the table in an ``embedding_bag`` that takes sums or means."""
    if slot != 0 or saved(node, "mode") == _BAG_MAX or saved(node, "scale_grad_by_freq"):
        return None
    return Rule("embedding", _bag_table) if saved(node, "indices").numel() else None


def layer_norm(node: Node, slot: int) -> Rule | None:
    """The rule for a layer norm's weight or bias."""
    if slot == 0:
        return None
    return Rule("normalisation", _layer_norm_weight if slot == 1 else _broadcast_operand)


def rms_norm(node: Node, slot: int) -> Rule | None:
    """The rule for a fused RMS norm's weight."""
    return None if slot == 0 else Rule("normalisation", _rms_norm_weight)


def group_norm(node: Node, slot: int) -> Rule | None:
    """The rule for a group norm's weight or bias."""
    if slot == 0:
        return None
    return Rule("normalisation", _group_norm_weight if slot == 1 else _channel_bias)


def batch_norm(node: Node, slot: int) -> Rule | None:
    """The rule for the weight or bias of a batch norm that uses its running statistics."""
    if slot == 0 or saved(node, "training"):
        return None
    return Rule("normalisation", _batch_norm_weight if slot == 1 else _channel_bias)


def elementwise(node: Node, slot: int) -> Rule | None:
    """The rule for an elementwise operation's operand, except in a rounding division or PReLU's input."""
    if saved(node, "rounding_mode", None) or (op_name(node) == "PreluKernel" and slot == 0):
        return None
    return Rule("elementwise", _broadcast_operand)


def is_linear_map(rule: Rule) -> bool:
    """Whether a rule is for the weight of a matrix product or a convolution."""
    return rule.apply in (matrix_operand, _conv_kernel)


def lookup_index(node: Node) -> Tensor | None:
    """The numbers of the rows that an operation takes from a table, if it does nothing else."""
    index: Tensor
    match op_name(node):
        case "Embedding" if not saved(node, "scale_grad_by_freq"):
            index = saved(node, "indices")
        case "Index" if len(raw_saved(node, "indices")) == 1:
            (index,) = saved(node, "indices")
        case "IndexSelect" if _selects_rows(node):
            index = saved(node, "index")
        case _:
            return None
    return index if index.dtype.is_signed else None  # a mask is bool or uint8


def _selects_rows(node: Node) -> bool:
    ndim = len(shape_of((node, 0)))
    return ndim > 0 and normalize_dim(saved(node, "dim"), ndim) == 0


def _is_sparse(node: Node, name: str) -> bool:
    """Whether a saved tensor is sparse. A checkpointed one counts as dense, to avoid recomputing it."""
    packed = getattr(raw_saved(node, name), "data", None)
    return isinstance(packed, Tensor) and packed.layout != torch.strided


def _other_matrix_name(node: Node, slot: int) -> str:
    """The name under which a product saved the matrix that the one in ``slot`` is multiplied by."""
    left, right = _MATRIX_NAMES.get(op_name(node), ("self", "mat2"))
    return left if matmul_role(node, slot) == RIGHT else right


# Formulas


def matrix_operand(use: Use, grad_output: Tensor) -> Gradient:
    """The gradients of either matrix in ``mm`` or ``bmm``, left as their two factors."""
    input_name = _other_matrix_name(use.node, use.slot)
    input = use.split_zero_padded(use.saved_tensor(input_name, grad_output.dtype))[None]
    alpha = saved(use.node, "alpha", 1)
    if alpha != 1:
        grad_output = grad_output * alpha

    if grad_output.ndim == 4:  # ``mm`` is ``bmm`` with one group
        grad_output = grad_output[:, :, None]
        input = input[:, :, None]
    if matmul_role(use.node, use.slot) == RIGHT:
        return LinearGradient(grad_output, input, transposed=True)  # x @ W
    return LinearGradient(grad_output.mT, input.mT, transposed=False)  # W @ x


def _matrix_rows(use: Use, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    input = use.saved_tensor(_other_matrix_name(use.node, use.slot), grad_output.dtype)
    alpha = saved(use.node, "alpha", 1)
    if alpha != 1:
        grad_output = grad_output * alpha

    if matmul_role(use.node, use.slot) == RIGHT:
        return grad_output, input
    return grad_output.mT, input.mT


def _grouped_rows(use: Use, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    is_builtin = bool(op_name(use.node))  # or else it is the fallback of transformers, a custom function
    input = saved(use.node, "self") if is_builtin else use.node.saved_tensors[0]
    return grad_output, input.detach().to(grad_output.dtype)


def _vector_operand(use: Use, grad_output: Tensor) -> Gradient:
    """The gradients of the vector in ``x @ vector``, as a linear map with one output."""
    input = use.split(use.saved_tensor("self", grad_output.dtype))
    return LinearGradient(grad_output[:, :, None, :, None], input[None, :, None], transposed=True)


def _vector_rows(use: Use, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    return grad_output[..., None], use.saved_tensor("self", grad_output.dtype)


def _conv_kernel(use: Use, grad_output: Tensor) -> Gradient:
    kernel_size = tuple(shape_of(use.operand)[2:])

    def per_spatial_dim(setting: str) -> tuple[int, ...]:
        values = saved(use.node, setting)  # which may be one value for all the dimensions
        return tuple(values) * (len(kernel_size) // len(values))

    return ConvGradient(
        upcast(grad_output),
        use.split(use.saved_tensor("input"))[None],
        transposed=saved(use.node, "transposed"),
        kernel_size=kernel_size,
        stride=per_spatial_dim("stride"),
        padding=per_spatial_dim("padding"),
        dilation=per_spatial_dim("dilation"),
        groups=saved(use.node, "groups"),
    )


def _embedding_table(use: Use, grad_output: Tensor) -> Gradient:
    table_shape = shape_of(use.operand)
    num_rows = table_shape[0]

    index = lookup_index(use.node)
    assert index is not None
    index = index.to(grad_output.device, torch.long) % num_rows  # an index may be negative
    if index.ndim:
        index = use.split(index)
    index = index.reshape(use.batch_size, -1)

    values = grad_output.reshape(len(grad_output), use.batch_size, -1, table_shape[1:].numel())
    padding_idx = saved(use.node, "padding_idx", -1)
    if 0 <= padding_idx < num_rows:
        values = values.masked_fill((index == padding_idx)[..., None], 0)  # not a product: they may be NaN
    return EmbeddingGradient(values, index, num_rows)


def _bag_table(use: Use, grad_output: Tensor) -> Gradient:
    """The gradients of the table in ``embedding_bag``, as those of a plain look-up with weights."""
    num_rows, width = shape_of(use.operand)
    index, weights = _padded_bags(use.node, num_rows, accumulation_dtype(grad_output.dtype))

    weights = use.split(weights)[..., None]
    values = (grad_output[..., None, :] * weights).masked_fill_(weights == 0, 0)
    values = values.reshape(len(grad_output), use.batch_size, -1, width)
    return EmbeddingGradient(values, use.split(index).flatten(1), num_rows)


def _padded_bags(node: Node, num_rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows in each bag and their weights, both ``(bags, longest)``. Padding has the weight zero."""
    flat_index = saved(node, "indices").long()
    num_bags = shape_of((node, 0))[0]
    offsets = functional.pad(saved(node, "offsets").long(), (0, 1), value=len(flat_index))
    offsets = offsets[: num_bags + 1, None]  # ``include_last_offset`` may have given the end already

    longest = int(offsets.diff(dim=0).max())
    slots = offsets[:-1] + torch.arange(longest, device=flat_index.device)
    is_in_bag = slots < offsets[1:]
    slots = slots.clamp_max(len(flat_index) - 1)
    index = flat_index[slots]

    padding_idx = saved(node, "padding_idx")
    if padding_idx >= num_rows:  # there is none, and its -1 was saved as unsigned
        padding_idx = -1
    weights = (is_in_bag & (index != padding_idx)).to(dtype)
    if saved(node, "mode") == _BAG_MEAN:
        weights /= weights.sum(1, keepdim=True).clamp_min(1)

    per_sample_weights = saved(node, "per_sample_weights")
    if per_sample_weights is not None:
        weights *= per_sample_weights.detach()[slots]
    return index, weights


def _layer_norm_weight(use: Use, grad_output: Tensor) -> Gradient:
    mean = use.saved_tensor("result1")
    inverse_std = use.saved_tensor("result2")
    normalised = (use.saved_tensor("input") - mean).mul_(inverse_std)
    return _broadcast_operand(use, grad_output * use.split(normalised))


def _rms_norm_weight(use: Use, grad_output: Tensor) -> Gradient:
    inverse_rms = use.saved_tensor("result1")
    return _broadcast_operand(use, grad_output * use.split(use.saved_tensor("input") * inverse_rms))


def _batch_norm_weight(use: Use, grad_output: Tensor) -> Gradient:
    eps = saved(use.node, "eps" if op_name(use.node) == "NativeBatchNorm" else "epsilon")
    input = use.saved_tensor("input")
    mean = use.saved_tensor("running_mean")
    variance = use.saved_tensor("running_var")
    normalised = functional.batch_norm(input, mean, variance, eps=eps)
    return _channel_bias(use, grad_output * use.split(normalised))


def _group_norm_weight(use: Use, grad_output: Tensor) -> Gradient:
    input = use.saved_tensor("input")
    mean = use.saved_tensor("result1")[..., None]  # (images, groups, 1)
    inverse_std = use.saved_tensor("result2")[..., None]
    normalised = (input.reshape(*mean.shape[:2], -1) - mean).mul_(inverse_std).reshape(input.shape)
    return _channel_bias(use, grad_output * use.split(normalised))


def _channel_bias(use: Use, grad_output: Tensor) -> Gradient:
    """The gradients of a bias for each channel, from ``grad_output (K, B, images, channels, *spatial)``."""
    return DenseGradient(upcast(grad_output).sum([2, *range(4, grad_output.ndim)]))


def _broadcast_operand(use: Use, grad_output: Tensor) -> Gradient:
    """The gradients of an operand that is broadcast or repeated over the output, and combined elementwise.

    ``grad_output`` is multiplied by the operation's partial derivative, which is 1 unless a case is listed.
    """
    node = use.node
    output_shape = shape_of((node, 0))
    has_two_tensors = len(node.next_functions) == 2  # or else the other operand is a Python number

    def by_example(tensor: Tensor) -> Tensor:  # saved tensors are upcast, and so promote `grad_output`
        return use.split(tensor.to(grad_output.device).expand(output_shape))

    match op_name(node), use.slot:
        case "Mul", slot if has_two_tensors:
            grad_output = grad_output * by_example(use.saved_tensor("self" if slot else "other"))
        case "Div", 0 if has_two_tensors:
            grad_output = grad_output / by_example(use.saved_tensor("other"))
        case "Div", 1:
            grad_output = grad_output * by_example(
                -use.saved_tensor("self") / use.saved_tensor("other").square()
            )
        case "Mul", _:
            grad_output = upcast(grad_output) * saved(node, "other")
        case "Div", _:
            grad_output = upcast(grad_output) / saved(node, "other")
        case "Addcmul", 1 | 2 as slot:
            other_factor = "tensor2" if slot == 1 else "tensor1"
            grad_output = grad_output * by_example(use.saved_tensor(other_factor)) * saved(node, "value")
        case "PreluKernel", _:
            grad_output = grad_output * by_example(use.saved_tensor("self").clamp_max(0))
        case "Where", slot:
            is_else_branch = slot == 1
            grad_output = grad_output.where(by_example(saved(node, "condition")) != is_else_branch, 0)
        case "Sub", 1:
            grad_output = upcast(grad_output) * -saved(node, "alpha")
        case "Add", 1 if saved(node, "alpha") != 1:
            grad_output = upcast(grad_output) * saved(node, "alpha")
        case "Addmm" | "Baddbmm", _ if saved(node, "beta") != 1:
            grad_output = upcast(grad_output) * saved(node, "beta")
    return _sum_to_operand(use, grad_output)


def _sum_to_operand(use: Use, grad_output: Tensor) -> Gradient:
    """Sum each example's ``grad_output`` over the copies of an operand that is broadcast or repeated."""
    operand_shape = shape_of(use.operand)
    sum_of = view_key(grad_output) if grad_output.shape[3:] == operand_shape else None

    # Unflatten each dimension after K and B into (copies, the operand's size), and sum over the copies.
    aligned_shape = (1,) * (grad_output.ndim - 2 - len(operand_shape)) + operand_shape
    sizes = list(grad_output.shape[:2])
    copy_dims = []
    for output_size, operand_size in zip(grad_output.shape[2:], aligned_shape, strict=True):
        copies = output_size // operand_size
        if copies > 1:
            copy_dims.append(len(sizes))
        sizes += [copies, operand_size]

    grad_output = grad_output.reshape(sizes)
    dtype = accumulation_dtype(grad_output.dtype)
    summed = grad_output.sum(copy_dims, dtype=dtype) if copy_dims else grad_output.to(dtype)
    return DenseGradient(summed.reshape(*sizes[:2], -1), sum_of)
