"""Find out which axis of an output holds the classes, from the labels or from the layer that made it."""

import math

import torch
from torch import Tensor

from infometric.core.compat import saved
from infometric.core.graph import Edge, Node, normalize_dim, op_name, operands, permutation, shape_of
from infometric.model.activations import RESAMPLING_PREFIXES, are_probabilities

_CHANNELS_FIRST_PREFIXES = ("Convolution", "PixelShuffle", *RESAMPLING_PREFIXES)
_RESHAPING_OPS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_RESIZING_OPS = {"Slice", "Cat", "ConstantPadNd", "Split", "SplitWithSizes"}
_REDUCING_OPS = {"Mean", "Sum", "Amax", "Max", "Logsumexp", "Select"}
_OPAQUE_OPS = {"Bmm", "Baddbmm", "Embedding", "Cdist"}  # an operand of the same shape is a coincidence
_MAX_VISITED_NODES = 50

# For each axis of a tensor, the axis of the model's output that it becomes; None if there is no single one.
_AxisMap = list[int | None]


def log_softmax_axis(output: Tensor) -> int | None:
    """The axis of the log-softmax that made an output, if one did."""
    node: Node = output.grad_fn
    return normalize_dim(saved(node, "dim"), output.ndim) if op_name(node) == "LogSoftmax" else None


def axes_that_fit(labels: Tensor, output_shape: torch.Size) -> list[int]:
    """The axes on which an output may have its classes, if it is to suit the labels."""
    return [axis for axis in range(1, len(output_shape)) if _labels_fit(labels, output_shape, axis)]


def feature_axis(output: Tensor) -> int | None:
    """The axis of an output that holds the last layer's features or channels; None if it is not clear."""
    pending: list[tuple[Edge, _AxisMap]] = [((output.grad_fn, output.output_nr), list(range(output.ndim)))]
    found: set[int | None] = set()
    for _ in range(_MAX_VISITED_NODES):
        if not pending:
            break
        edge, axes = pending.pop(0)
        node, _ = edge
        if op_name(node).startswith(_CHANNELS_FIRST_PREFIXES):
            found.add(axes[1] if shape_of(edge)[1] > 1 or output.ndim > 3 else None)
        elif op_name(node) in ("Addmm", "Mm"):
            found.add(axes[1] if shape_of(edge)[1] > 1 and _is_linear_layer(node) else None)
        elif op_name(node) == "Bmm" and shape_of(edge)[0] == 1:  # as einsum multiplies by a weight
            for slot, (operand, _) in operands(node).items():
                if _is_parameter(operand) and shape_of(edge)[1 + slot] > 1:
                    found.add(axes[1 + slot])
        elif op_name(node) and op_name(node) not in _OPAQUE_OPS:
            pending += _operands_with_axes(edge, axes)

    axis = found.pop() if len(found) == 1 else None
    return axis or None  # axis 0 is the examples


def _operands_with_axes(edge: Edge, axes: _AxisMap) -> list[tuple[Edge, _AxisMap]]:
    """The operands of an operation whose axes can be followed through it."""
    node, _ = edge
    name = op_name(node)
    shape = shape_of(edge)
    order = permutation(node, len(shape))

    followed = []
    for operand in operands(node).values():
        operand_shape = shape_of(operand)
        if order is not None:
            followed.append((operand, [axes[order.index(axis)] for axis in range(len(shape))]))
        elif name in _RESHAPING_OPS:
            followed.append((operand, _axes_before_reshape(operand_shape, shape, axes)))
        elif name in _REDUCING_OPS and shape and (dims := saved(node, "dim", None)) is not None:
            followed.append((operand, _axes_before_reduction(len(operand_shape), dims, axes)))
        elif name == "Stack":
            new_axis = normalize_dim(saved(node, "dim"), len(shape))
            if axes[new_axis] is None:  # or it may be the classes, as with the logits -z and z
                followed.append((operand, axes[:new_axis] + axes[new_axis + 1 :]))
        elif operand_shape == shape or (name in _RESIZING_OPS and len(operand_shape) == len(shape)):
            followed.append((operand, axes))
    return followed


def _axes_before_reshape(before: torch.Size, after: torch.Size, axes: _AxisMap) -> _AxisMap:
    """An axis survives a reshape if it keeps its size, and as many elements precede it."""
    surviving = {(math.prod(after[:axis]), size): axes[axis] for axis, size in enumerate(after)}
    return [surviving.get((math.prod(before[:axis]), size)) for axis, size in enumerate(before)]


def _axes_before_reduction(ndim: int, dims: int | tuple[int, ...], axes: _AxisMap) -> _AxisMap:
    reduced = {normalize_dim(dim, ndim) for dim in ((dims,) if isinstance(dims, int) else dims)}
    if len(axes) == ndim:  # with keepdim
        return [None if axis in reduced else axes[axis] for axis in range(ndim)]
    remaining = iter(axes)
    return [None if axis in reduced else next(remaining) for axis in range(ndim)]


def _is_linear_layer(product: Node) -> bool:
    """Whether a product has a weight on its right, selected or not, so that its columns are features."""
    (left, _), (right, _) = product.next_functions[-2:]
    return _is_parameter(right) or (right is None and not _is_parameter(left))


def _is_parameter(node: Node) -> bool:
    while op_name(node) in {"T", "Transpose", "Permute", "ToCopy", "WeightNormInterface", *_RESHAPING_OPS}:
        node, _ = node.next_functions[0]
    return hasattr(node, "variable")


def _labels_fit(labels: Tensor, output_shape: torch.Size, axis: int) -> bool:
    """Whether labels suit an output with its classes on ``axis``.

    They may be probabilities, or a map of class indices, perhaps at a multiple of the output's resolution.
    """
    if labels.shape == output_shape:
        return are_probabilities(labels, axis)
    if labels.ndim == len(output_shape) and labels.shape[axis] == 1:
        labels = labels.squeeze(axis)

    spatial_shape = output_shape[1:axis] + output_shape[axis + 1 :]
    scale = labels.shape[-1] // max(1, spatial_shape[-1]) if labels.ndim > 2 else 1
    expected_shape = (output_shape[0], *(scale * size for size in spatial_shape))
    return output_shape[axis] > 1 and labels.shape == expected_shape
