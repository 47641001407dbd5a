"""Autograd's graph: the few things that we read off one, and how to start one."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from infometric.core.numerics import to_float64

Node = Any  # its ``_saved_*`` attributes differ from one operation to the next
Edge = tuple[Node, int]  # a tensor: the node that made it, and which of its outputs it is
RAGGED = torch.Size([-1])


def op_name(node: Node) -> str:
    """A built-in operation's name, such as ``"Addmm"``; empty for any other node."""
    return _name(type(node))  # type: ignore[arg-type]


@cache
def _name(kind: type) -> str:
    found = re.fullmatch(r"(\w+)Backward\d+", kind.__name__)
    return found[1] if found else ""


def shape_of(edge: Edge) -> torch.Size:
    """The shape of a tensor of the forward pass; `RAGGED` for a nested one, which has none."""
    metadata = edge[0]._input_metadata[edge[1]]
    return RAGGED if metadata.is_nested_tensor else torch.Size(metadata.shape)


def dtype_of(edge: Edge) -> torch.dtype:
    """The type of a tensor of the forward pass."""
    dtype: torch.dtype = edge[0]._input_metadata[edge[1]].dtype
    return dtype


def empty_like(edge: Edge) -> torch.Tensor:
    """A new tensor with the shape, type and device of one of the forward pass."""
    metadata = edge[0]._input_metadata[edge[1]]
    return torch.empty(metadata.shape, dtype=metadata.dtype, device=metadata.device)


def node_signature(node: Node) -> Hashable:
    """All that a node shows but its operands and the tensors that it has saved."""
    outputs = [None if own.is_nested_tensor else (own.dtype, *own.shape) for own in node._input_metadata]
    kind: type = type(node)
    form: tuple[object, ...] = kind, *outputs, *[getattr(node, name) for name in _settings(kind)]
    return form


@cache
def _settings(kind: type) -> list[str]:
    """The attributes that are no tensors, without the operands' shapes and strides."""
    names = [name for name in dir(kind) if name.startswith("_saved_") and not hasattr(kind, f"_raw{name}")]
    return [name for name in names if not name.endswith(("_sym_sizes", "_sym_strides"))]


def operands(node: Node) -> dict[int, Edge]:
    """The inputs that depend on a parameter, by their place among the operation's inputs."""
    return {slot: edge for slot, edge in enumerate(node.next_functions) if edge[0] is not None}


def normalize_dim(saved: int, ndim: int) -> int:
    """A saved axis as a non-negative index."""
    return signed(saved) % ndim


def signed(saved: int) -> int:
    """A saved integer. Autograd hands negative ones back as unsigned."""
    return saved - 2**64 if saved >= 2**63 else saved


def permutation(node: Node, ndim: int) -> list[int] | None:
    """For an operation that reorders axes, the input axis behind each output axis."""
    order = list(range(ndim))
    match op_name(node):
        case "T":
            return order[::-1]
        case "Permute":
            return [normalize_dim(axis, ndim) for axis in node._saved_dims]
        case "Transpose" if ndim:
            first, second = normalize_dim(node._saved_dim0, ndim), normalize_dim(node._saved_dim1, ndim)
            order[first], order[second] = second, first
            return order
    return None


def reverse_topological(root: Node) -> Iterator[tuple[Node, dict[int, Edge]]]:
    """Every node with its `operands`, each after all the nodes that use its result."""
    users: dict[Node, int] = defaultdict(int)
    inputs, stack = {}, [root]
    while stack:
        if (node := stack.pop()) not in inputs:
            inputs[node] = operands(node)
            for source, _ in inputs[node].values():
                users[source] += 1
                stack.append(source)
    ready = [root]
    while ready:
        yield (node := ready.pop()), inputs[node]
        for source, _ in inputs[node].values():
            users[source] -= 1
            if not users[source]:
                ready.append(source)


@contextmanager
def float64_variable(value: torch.Tensor) -> Iterator[torch.Tensor]:
    """Turn autograd on, under ``torch.inference_mode`` too, and give a float64 copy to differentiate by."""
    with torch.inference_mode(False), torch.enable_grad():
        yield to_float64(value.detach()).clone().requires_grad_()
