"""The Jacobian of n values that come with their graph, but with no model that could be run again.

One backward pass for each value would cross the whole graph n times. That is the last resort here, after
three methods whose work is linear in n:

1. If the values were stacked from separate graphs, differentiate each of those.
2. Treat the values as a batch's examples, and get all their gradients in one pass, with `FastPath`.
3. If the parameters have fewer than n elements, compute the Jacobian column by column.

The results of the last two are checked against autograd.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.compat import saved
from infometric.core.graph import empty_like, normalize_dim, op_name, shape_of
from infometric.core.numerics import norm, upcast
from infometric.core.random import keyed_generator
from infometric.engine.backward import FastPath
from infometric.engine.plan_cache import get_plan

_FEW_PASSES = 16  # this many backward passes cost no more than a plan and its check


def jacobian(values: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each parameter, the gradients ``(n, elements)`` of the n row sums of ``values``."""
    if row_edges := _stacked_rows(values):
        return _stack_gradients(_gradients(edge, _ones_like(edge), parameters) for edge in row_edges)

    totals = values.reshape(len(values), -1).sum(1)
    check_weights = torch.empty_like(totals).normal_(generator=keyed_generator(totals.device, 0))
    jacobians: dict[str, Tensor] = {}
    missing = dict(parameters)
    for method in (_by_fast_path, _by_columns):
        if missing:
            jacobians |= _verified(method(totals, missing), totals, check_weights, missing)
            missing = {name: parameter for name, parameter in missing.items() if name not in jacobians}

    if missing:
        jacobians |= _stack_gradients(_gradients(total, grad_output=None, inputs=missing) for total in totals)
    return {name: jacobians[name] for name in parameters}


def _stacked_rows(values: Tensor) -> list[GradientEdge]:
    """The tensors that ``values`` was stacked or concatenated from, if each is one row. Otherwise nothing."""
    node = values.grad_fn
    if node is None or op_name(node) not in ("Stack", "Cat") or len(node.next_functions) != len(values):
        return []
    if normalize_dim(saved(node, "dim"), values.ndim) != 0:
        return []

    edges = []
    for source, output_nr in node.next_functions:
        if source is None or shape_of((source, output_nr)).numel() != values[0].numel():
            return []
        edges.append(GradientEdge(source, output_nr))
    return edges


def _by_fast_path(totals: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The Jacobians of the parameters that the fast path covers or that are unused, in one backward pass."""
    num_rows = len(totals)
    if min(num_rows, _total_size(parameters.values())) <= _FEW_PASSES:
        return {}

    plan = get_plan(totals, parameters)
    derived = FastPath(totals, plan, parameters).derived
    if _total_size(derived.values()) < num_rows:
        plan.general |= derived.keys()  # they take a short pass for each row, so columns are quicker

    fast_path = FastPath(totals, plan, parameters)
    gradients = fast_path.collect(
        fast_path.pull_back([torch.ones_like(totals)]), directions=1, examples=slice(0, num_rows)
    )

    jacobians = {}
    for name, parameter in parameters.items():
        if name not in plan.used:
            jacobians[name] = upcast(parameter.new_zeros(num_rows, parameter.numel()))
    for name, gradient in gradients.items():
        if name not in plan.general:
            jacobians[name] = gradient.dense()[0].detach()
    return jacobians


def _by_columns(totals: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The Jacobians by one pass for each column, if there are fewer columns than rows.

    ``J^T w`` is linear in ``w``, so the gradient of its element ``i`` with respect to ``w`` is column ``i``.
    """
    if not 0 < _total_size(parameters.values()) < len(totals):
        return {}

    weights = torch.ones_like(totals, requires_grad=True)
    jacobians = {}
    try:
        for name, product in _gradients(totals, weights, parameters, create_graph=True).items():
            columns = [
                _gradients(element, grad_output=None, inputs={"weights": weights})["weights"]
                for element in product
            ]
            jacobians[name] = torch.stack(columns, 1)
    except RuntimeError:  # an operation has no second derivative
        return {}
    return jacobians


def _verified(
    jacobians: dict[str, Tensor], totals: Tensor, weights: Tensor, parameters: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The ``jacobians`` for which ``weights @ jacobian`` agrees with autograd.

    One may not, because the rows may interact, or a custom function may compute outside autograd's graph.
    """
    if not jacobians:
        return {}

    expected = _gradients(totals, weights, {name: parameters[name] for name in jacobians})
    sizes = {name: norm(rows) for name, rows in jacobians.items()}
    floor = 1e-2 * max(sizes.values())  # a gradient that is truly zero is all rounding error
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (totals, *parameters.values()))
    tolerance = min(100 * eps, 0.03)

    verified = {}
    for name, rows in jacobians.items():
        error = norm(weights.to(rows) @ rows - expected[name].to(rows))
        if error <= tolerance * (sizes[name] + floor):
            verified[name] = rows
    return verified


def _gradients(
    output: Tensor | GradientEdge,
    grad_output: Tensor | None,
    inputs: Mapping[str, Tensor],
    create_graph: bool = False,
) -> dict[str, Tensor]:
    """Autograd's gradient for each of the ``inputs``, flat and in float32 or wider."""
    gradients = torch.autograd.grad(
        output,
        list(inputs.values()),
        grad_output,
        retain_graph=True,
        create_graph=create_graph,
        materialize_grads=True,
    )
    return {name: upcast(grad.to_dense()).reshape(-1) for name, grad in zip(inputs, gradients, strict=True)}


def _ones_like(edge: GradientEdge) -> Tensor:
    return empty_like((edge.node, edge.output_nr)).fill_(1)


def _stack_gradients(gradients_by_row: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    rows = list(gradients_by_row)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _total_size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
