"""Helpers that read autograd's graph: its nodes, their operands, and the shapes of the tensors between them.

Autograd names things from the view of the backward pass. Here they are named from the forward pass: a node is
an operation, its *operands* are the tensors that it read, and its *outputs* are the tensors that it made. An
operand's *slot* is its index in ``node.next_functions``. The graph holds no activations except those that an
operation saved, so a tensor is identified by an `Edge`.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from infometric.core.compat import output_metadata, saved, saved_settings
from infometric.core.numerics import to_float64

Node = Any  # a ``grad_fn``; its attributes differ from one operation to the next
Edge = tuple[Node, int]  # a tensor: the node that made it, and which of that node's outputs it is
RAGGED = torch.Size([-1])  # the shape reported for a nested tensor, which has none


def op_name(node: Node) -> str:
    """A built-in operation's name, such as ``"Addmm"``; empty for any other node."""
    return op_name_of_type(type(node))  # type: ignore[arg-type]


@cache
def op_name_of_type(node_type: type) -> str:
    """The `op_name` of all the nodes of a class, such as ``AddmmBackward0``."""
    match = re.fullmatch(r"(\w+)Backward\d+", node_type.__name__)
    return match[1] if match else ""


def shape_of(edge: Edge) -> torch.Size:
    """The shape of a tensor of the forward pass, or `RAGGED` for a nested tensor."""
    node, output_nr = edge
    metadata = output_metadata(node)[output_nr]
    return RAGGED if metadata.is_nested_tensor else torch.Size(metadata.shape)


def dtype_of(edge: Edge) -> torch.dtype:
    """The dtype of a tensor of the forward pass."""
    node, output_nr = edge
    dtype: torch.dtype = output_metadata(node)[output_nr].dtype
    return dtype


def empty_like(edge: Edge) -> torch.Tensor:
    """An uninitialised tensor with the shape, dtype and device of a tensor of the forward pass."""
    node, output_nr = edge
    metadata = output_metadata(node)[output_nr]
    return torch.empty(metadata.shape, dtype=metadata.dtype, device=metadata.device)


def node_signature(node: Node) -> Hashable:
    """A node's type, the dtype and shape of each output, and its settings, such as ``dim`` or ``stride``.

    The signature leaves out the node's operands and the tensors that it saved.
    """
    outputs = [None if meta.is_nested_tensor else (meta.dtype, *meta.shape) for meta in output_metadata(node)]
    signature: tuple[object, ...] = (type(node), *outputs, *saved_settings(node))
    return signature


def operands(node: Node) -> dict[int, Edge]:
    """A node's operands that require a gradient, by slot."""
    return {slot: edge for slot, edge in enumerate(node.next_functions) if edge[0] is not None}


def normalize_dim(saved_dim: int, ndim: int) -> int:
    """A dimension that a node saved, as a non-negative index."""
    return to_signed(saved_dim) % ndim


def to_signed(saved_int: int) -> int:
    """Restore the sign of an integer that a node saved. Autograd returns negative ones as unsigned."""
    return saved_int - 2**64 if saved_int >= 2**63 else saved_int


def permutation(node: Node, ndim: int) -> list[int] | None:
    """The operand's dimension behind each output dimension, or None if the node is no permutation."""
    order = list(range(ndim))
    match op_name(node):
        case "T":
            return order[::-1]
        case "Permute":
            return [normalize_dim(dim, ndim) for dim in saved(node, "dims")]
        case "Transpose" if ndim:
            first = normalize_dim(saved(node, "dim0"), ndim)
            second = normalize_dim(saved(node, "dim1"), ndim)
            order[first], order[second] = second, first
            return order
    return None


def reverse_topological(root: Node) -> Iterator[tuple[Node, dict[int, Edge]]]:
    """Yield every node behind ``root`` with its `operands`, each after all the nodes that use its outputs."""
    operands_of = {}
    pending_users: dict[Node, int] = defaultdict(int)
    stack = [root]
    while stack:
        node = stack.pop()
        if node not in operands_of:
            operands_of[node] = operands(node)
            for source, _ in operands_of[node].values():
                pending_users[source] += 1
                stack.append(source)

    ready = [root]
    while ready:
        node = ready.pop()
        yield node, operands_of[node]
        for source, _ in operands_of[node].values():
            pending_users[source] -= 1
            if not pending_users[source]:
                ready.append(source)


@contextmanager
def float64_variable(value: torch.Tensor) -> Iterator[torch.Tensor]:
    """Enable autograd, even under ``torch.inference_mode``, and yield a float64 leaf equal to ``value``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield to_float64(value.detach()).clone().requires_grad_()
