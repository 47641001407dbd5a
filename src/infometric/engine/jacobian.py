"""The Jacobian of n numbers whose graph is all that is known: there is no model to run again.

A backward pass for each number would cross the whole graph n times. That is the last resort here, after three
ways whose work is linear in n.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import empty_like, normalize_dim, op_name, shape_of
from infometric.core.numerics import norm, upcast
from infometric.core.random import keyed_generator
from infometric.engine.backward import FastPath
from infometric.engine.plan import make_plan

Tensors = Mapping[str, Tensor]

_FEW = 16  # so many backward passes cost no more than a plan and its check


def jacobian(values: Tensor, tensors: Tensors) -> dict[str, Tensor]:
    """For each tensor, the gradient ``(n, size)`` of the sum of each row of ``values``."""
    if pieces := _pieces(values):
        seeds = (empty_like((piece.node, piece.output_nr)).fill_(1) for piece in pieces)
        return _stacked(_gradients(*pair, tensors) for pair in zip(pieces, seeds, strict=True))
    totals, found = values.reshape(len(values), -1).sum(1), dict[str, Tensor]()
    weights = torch.empty_like(totals).normal_(generator=keyed_generator(totals.device, 0))
    for way in (_by_rules, _by_columns):
        if rest := {name: tensor for name, tensor in tensors.items() if name not in found}:
            found |= _confirmed(way(totals, rest), totals, weights, rest)
    if rest := {name: tensor for name, tensor in tensors.items() if name not in found}:
        found |= _stacked(_gradients(total, None, rest) for total in totals)
    return {name: found[name] for name in tensors}


def _pieces(values: Tensor) -> list[GradientEdge]:
    """The rows of a tensor that was put together from them, each of which may have a graph of its own."""
    node = values.grad_fn
    if node is None or op_name(node) not in ("Stack", "Cat") or len(node.next_functions) != len(values):
        return []
    edges = [GradientEdge(source, number) for source, number in node.next_functions if source is not None]
    rows = [shape_of((edge.node, edge.output_nr)).numel() == values[0].numel() for edge in edges]
    along_rows = normalize_dim(node._saved_dim, values.ndim) == 0  # type: ignore[attr-defined]
    return edges if along_rows and sum(rows) == len(values) else []


def _by_rules(totals: Tensor, tensors: Tensors) -> dict[str, Tensor]:
    """The per-example gradients of the fast path, in one backward pass."""
    if min(len(totals), _size(tensors.values())) <= _FEW:
        return {}
    plan = make_plan(totals, tensors)
    derived = FastPath(totals, plan, tensors).derived
    if _size(derived.values()) < len(totals):  # these take a short pass per row, so columns are quicker
        plan.general |= derived.keys()
    path = FastPath(totals, plan, tensors)
    found = path.collect(path.pull([torch.ones_like(totals)]), 1, slice(0, len(totals)))
    unused = {
        name: upcast(t.new_zeros(len(totals), t.numel()))
        for name, t in tensors.items()
        if name not in plan.used
    }
    return unused | {
        name: part.dense()[0].detach() for name, part in found.items() if name not in plan.general
    }


def _by_columns(totals: Tensor, tensors: Tensors) -> dict[str, Tensor]:
    """A pass for each column, from the derivative of a backward pass, if they are fewer than the rows."""
    if not 0 < _size(tensors.values()) < len(totals):
        return {}
    weights = torch.ones_like(totals, requires_grad=True)
    try:
        return {
            name: torch.stack([_gradients(entry, None, {"": weights})[""] for entry in pulled], 1)
            for name, pulled in _gradients(totals, weights, tensors, again=True).items()
        }
    except RuntimeError:  # no second derivative
        return {}


def _confirmed(
    found: dict[str, Tensor], totals: Tensor, weights: Tensor, tensors: Tensors
) -> dict[str, Tensor]:
    """Those whose weighted sum is autograd's: rows may interact, and a function may leave its sight."""
    if not found:
        return {}
    expected = _gradients(totals, weights, {name: tensors[name] for name in found})
    sizes = {name: norm(rows) for name, rows in found.items()}
    floor = 1e-2 * max(sizes.values())  # a gradient that is truly zero is all rounding
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (totals, *tensors.values()))
    return {
        name: rows
        for name, rows in found.items()
        if norm(weights.to(rows) @ rows - expected[name].to(rows))
        <= min(100 * eps, 0.03) * (sizes[name] + floor)
    }


def _gradients(
    output: Tensor | GradientEdge, seed: Tensor | None, tensors: Tensors, again: bool = False
) -> dict[str, Tensor]:
    parts = torch.autograd.grad(
        output, list(tensors.values()), seed, True, create_graph=again, materialize_grads=True
    )
    return {name: upcast(part.to_dense()).reshape(-1) for name, part in zip(tensors, parts, strict=True)}


def _stacked(rows: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    listed = list(rows)
    return {name: torch.stack([row[name] for row in listed]) for name in listed[0]}


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
