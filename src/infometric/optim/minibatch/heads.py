"""Find a regression's *heads*, the last linear maps, and what each of their rows predicts."""

from collections.abc import Container, Iterable, Mapping
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from infometric.core.graph import Edge, Node, empty_like, op_name, operands, reverse_topological
from infometric.engine.engine import Evaluation
from infometric.engine.linear_maps import LinearMap
from infometric.geometry.energetic.joint import JointGaussian
from infometric.geometry.energetic.per_example import LogitsWithTable
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gaussian, HeteroscedasticGaussian, KnownStdGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.spec import ConstructorSpec
from infometric.geometry.families.heads import Heads

# What may lie between a head and the output. After anything else, such as a sigmoid, a row has no units.
_UNBOUNDED_OPERATIONS = {
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Cat", "Stack", "Select", "Slice", "Index", "Expand"),
    *("Clone", "Alias", "ToCopy", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "T"),
    *("Transpose", "Permute", "Split", "SplitWithSizes", "Unbind", "PixelShuffle"),
    *("Exp", "Expm1", "Softplus", "Elu", "Relu", "Clamp", "ClampMin", "Sqrt"),
}
_SCALINGS = {("Mul", 0), ("Mul", 1), ("Div", 0)}  # with the one operand that is not a constant


class Role(IntEnum):
    """What a row predicts. A row with several roles has the last of them."""

    MEAN = 0  # a location, where the spread is fixed and so says nothing about the targets
    LOCATION = 1  # a location, where the model predicts the spread too
    SHAPE = 2  # a spread, a rate, or any other parameter
    UNITLESS = 3  # a class's logit, a bounded output, or nothing


class HeadRows(NamedTuple):
    """What a head's rows predict, and from what.

    Attributes:
        roles: The `Role` of each row.
        are_logs: Whether each row goes through an exponential.
        trunk: The names of the parameters that the head's inputs depend on.
    """

    roles: list[int]
    are_logs: list[bool]
    trunk: list[str]


def has_classes(family: Family) -> bool:
    """Whether a family's outputs are logits."""
    return isinstance(family, Categorical | Bernoulli)


def has_fixed_std(family: Family) -> bool:
    """Whether a family is Gaussian, with a standard deviation that the model does not predict."""
    return isinstance(family, Gaussian | KnownStdGaussian)


def as_matrix(weight: Tensor, linear: LinearMap) -> Tensor:
    """A map's weight, or its gradient, as ``(outputs, inputs)`` without the bias."""
    return weight.reshape(-1, linear.outputs).T if linear.transposed else weight.reshape(linear.outputs, -1)


def as_weight(matrix: Tensor, linear: LinearMap, weight: Tensor) -> Tensor:
    """The inverse of `as_matrix`, with the shape and the device of the ``weight``."""
    return (matrix.T if linear.transposed else matrix).reshape_as(weight).to(weight.device)


def matrix_of(tensors: Mapping[str, Tensor], linear: LinearMap) -> Tensor:
    """A map's parameters or gradients as ``(outputs, inputs)``, with any bias as the last column."""
    weight, *bias = (tensors[name].detach() for name in linear.names)
    return torch.cat([as_matrix(weight, linear), *(each.reshape(-1, 1) for each in bias)], 1)


def set_matrix(parameters: Mapping[str, Tensor], linear: LinearMap, matrix: Tensor) -> None:
    """Copy a matrix like that of `matrix_of` into the parameters."""
    weight, *bias = (parameters[name] for name in linear.names)
    columns = matrix[:, : linear.inputs - linear.has_bias]
    weight.copy_(as_weight(columns, linear, weight))
    if bias:
        bias[0].copy_(matrix[:, -1].view_as(bias[0]))


def find_heads(evaluation: Evaluation, maps: Iterable[LinearMap]) -> dict[LinearMap, HeadRows]:
    """The heads among some maps."""
    family = evaluation.engine.runner.family
    values = evaluation.output.values
    if not values.requires_grad:
        return {}

    parameters = evaluation.engine.parameters
    maps_by_weight = {linear.names[0]: linear for linear in maps}
    sites = evaluation.check_and_plan().sites
    map_at = {
        site.use.node: maps_by_weight[name] for site in sites for name in site.sources & maps_by_weight.keys()
    }
    root = values.grad_fn, values.output_nr
    nodes, exponentials, others = _walk(root, map_at)
    event = values.shape[2:]
    columns = torch.tensor(_roles(family, event), device=values.device).view(event).expand_as(values)
    are_locations = columns == Role.LOCATION
    if are_locations.any() and not _is_trained(values, columns == Role.SHAPE, list(parameters.values())):
        columns = columns.masked_fill(are_locations, Role.MEAN)

    heads = {}
    for node in nodes:
        linear = map_at[node]
        rows_behind = partial(_rows_behind, parameters[linear.names[0]], linear)
        roles = torch.full((linear.outputs,), Role.UNITLESS, device="cpu")
        for role in columns.unique().tolist():
            roles[rows_behind([root], columns == role)] = role
        roles[rows_behind(others)] = Role.UNITLESS

        behind = {each for each, _ in reverse_topological(node)}
        trunk = {name for name, each in parameters.items() if get_gradient_edge(each).node in behind}
        are_logs = rows_behind(exponentials).tolist()
        heads[linear] = HeadRows(roles.tolist(), are_logs, sorted(trunk - set(linear.names)))
    return heads


def _is_trained(values: Tensor, mask: Tensor, parameters: list[Tensor]) -> bool:
    """Whether any of the values under a mask depends on the parameters."""
    gradients = torch.autograd.grad(values, parameters, mask.to(values), retain_graph=True, allow_unused=True)
    return any(gradient is not None and gradient.any() for gradient in gradients)


def _roles(family: Family, event: torch.Size) -> list[Role]:
    """The role of each element of one position's output."""
    if isinstance(family, Heads):
        roles = []
        for marginal in family.product(event).marginals:
            roles += _roles(marginal.geometry, marginal.event) * marginal.copies
        return roles + [Role.UNITLESS] * (event.numel() - len(roles))

    if isinstance(family, JointGaussian):
        return _roles(family.base, event[1:]) * event[0]

    if isinstance(family, Distribution):
        return _distribution_roles(family.flat_family(event).spec)

    if isinstance(family, HeteroscedasticGaussian):
        return [Role.LOCATION, Role.SHAPE]
    if has_classes(family) or isinstance(family, LogitsWithTable):
        return [Role.UNITLESS] * event.numel()
    return [Role.MEAN if has_fixed_std(family) else Role.SHAPE] * event.numel()


def _distribution_roles(spec: ConstructorSpec) -> list[Role]:
    """The role of each parameter of a flattened distribution."""
    roles = []
    for name, child in spec.children.items():
        if child.cls is not Tensor:
            roles += _distribution_roles(child)
        elif name == "logits" and getattr(spec.cls, "has_enumerate_support", False):
            roles += [Role.UNITLESS] * child.width
        else:
            roles += [Role.LOCATION if name == "loc" else Role.SHAPE] * child.width
    return roles * spec.inner_shape.numel()


def _walk(root: Edge, maps: Container[Node]) -> tuple[list[Node], list[Edge], list[Edge]]:
    """Go back from the output, through unbounded operations.

    Returns:
        The ``maps`` that it reaches, the exponentials on its way, and the other tensors at which it stops.
    """
    reached, exponentials, others = [], [], []
    edges = [root]
    for edge in edges:
        node = edge[0]
        operation = op_name(node)
        sources = operands(node)
        if node in maps:
            reached.append(node)
        elif operation in _UNBOUNDED_OPERATIONS or (operation, *sources) in _SCALINGS:
            edges += [source for source in sources.values() if source not in edges]
            if operation in ("Exp", "Expm1"):
                exponentials.append(edge)
        elif sources:
            others.append(edge)
    return reached, exponentials, others


def _rows_behind(weight: Tensor, linear: LinearMap, edges: list[Edge], mask: Tensor | float = 1.0) -> Tensor:
    """A mask of the rows of a weight that some tensors depend on, or their elements under a ``mask``."""
    gradient = torch.zeros_like(weight)
    for edge in edges:
        like = empty_like(edge)
        # A softmax would cancel a constant vector.
        vector = torch.linspace(1, 2, like.numel(), device=like.device).view_as(like) * mask
        outputs = GradientEdge(*edge)
        gradient += torch.autograd.grad(
            outputs, weight, vector.to(like), retain_graph=True, materialize_grads=True
        )[0]
    return as_matrix(gradient, linear).any(1).cpu()
