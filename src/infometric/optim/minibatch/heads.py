"""Find a regression's *heads*: the linear maps whose outputs are the model's, but for linear operations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.graph import Node, op_name, operands
from infometric.engine.engine import Evaluation
from infometric.engine.linear_maps import LinearMap
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gaussian, HeteroscedasticGaussian, KnownStdGaussian

_LINEAR_OPERATIONS = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Cat", "Stack", "Select", "Slice", "Expand", "Clone"),
    *("Alias", "ToCopy", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "T", "Transpose"),
    *("Permute", "Split", "SplitWithSizes", "Unbind"),
}


class HeadRows(NamedTuple):
    """Which rows of a head's matrix predict means, and which log standard deviations."""

    means: list[int]
    log_stds: list[int]


def has_fixed_std(family: Family) -> bool:
    """Whether a family is Gaussian, with a standard deviation that the model does not predict."""
    return isinstance(family, Gaussian | KnownStdGaussian)


def means_of(outputs: Tensor, family: Family) -> Tensor:
    """The means among a Gaussian family's outputs."""
    return outputs[..., 0] if isinstance(family, HeteroscedasticGaussian) else outputs


def as_matrix(weight: Tensor, linear: LinearMap) -> Tensor:
    """A map's weight, or its gradient, as ``(outputs, inputs)`` without the bias."""
    return weight.reshape(-1, linear.outputs).T if linear.transposed else weight.reshape(linear.outputs, -1)


def find_heads(evaluation: Evaluation, maps: Iterable[LinearMap]) -> dict[str, HeadRows]:
    """The heads among some maps, by the names of their weights. A family that is not Gaussian has none."""
    family = evaluation.engine.runner.family
    values = evaluation.output.values
    if not isinstance(family, Gaussian | HeteroscedasticGaussian) or not values.requires_grad:
        return {}

    maps_by_weight = {linear.names[0]: linear for linear in maps}
    weights_at: dict[Node, set[str]] = defaultdict(set)
    for site in evaluation.check_and_plan().sites:
        weights_at[site.use.node] |= site.sources & maps_by_weight.keys()

    def rows_behind(outputs: Tensor, name: str) -> list[int]:
        weight = evaluation.engine.parameters[name]
        (gradient,) = torch.autograd.grad(outputs.sum(), weight, retain_graph=True, materialize_grads=True)
        return as_matrix(gradient, maps_by_weight[name]).any(1).nonzero()[:, 0].tolist()

    heads = {}
    for name in sorted(_weights_behind(values.grad_fn, weights_at)):
        if has_fixed_std(family):
            heads[name] = HeadRows(list(range(maps_by_weight[name].outputs)), [])
        else:
            heads[name] = HeadRows(rows_behind(values[..., 0], name), rows_behind(values[..., 1], name))
    return heads


def _weights_behind(root: Node, weights_at: Mapping[Node, set[str]]) -> set[str]:
    """The weights that are reached from the output's node through linear operations alone."""
    found: set[str] = set()
    pending = [root]
    seen = {root}
    while pending:
        node = pending.pop()
        if weights := weights_at.get(node):
            found |= weights
        elif op_name(node) in _LINEAR_OPERATIONS:
            sources = {source for source, _ in operands(node).values()} - seen
            seen |= sources
            pending += sources
    return found
