"""Read one batch's autograd graph, and decide the path of each parameter.

The graph holds every use of every parameter, whichever module or function made it. A parameter takes
the fast path only if each of its routes to the output leads through a use that has a rule.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from infometric.core.graph import (
    RAGGED,
    Edge,
    Node,
    dtype_of,
    from_output,
    operation,
    permutation,
    shape_of,
)
from infometric.engine.axes import Axis, Crossing, Reach, batch_norm, reshape
from infometric.engine.measure import measure
from infometric.engine.operations import known_of
from infometric.engine.rules import Rule, Use, index_of, linear


@dataclass(frozen=True)
class Site:
    """A use with its rule.

    Attributes:
        use: The operation and its shared operand.
        rule: How to differentiate it.
        sources: The parameters that the operand depends on.
        direct: Whether the operand is its one source, at most cast, reshaped or transposed.
        transposed: Whether it is transposed.
    """

    use: Use
    rule: Rule
    sources: frozenset[str]
    direct: bool
    transposed: bool


@dataclass
class Plan:
    """How to find each parameter's per-example gradients on one batch.

    Attributes:
        sites: The uses that have a rule.
        used: The parameters that the output depends on.
        general: Those of them that the sites do not cover.
        pooled: Whether a tensor with an example axis is also shared, as in ``x - x.mean(0)``.
    """

    sites: list[Site] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    general: set[str] = field(default_factory=set)
    pooled: bool = False

    def dtypes(self) -> set[torch.dtype]:
        """The types that the sites compute in, which under autocast are not the parameters'."""
        return {dtype_of((site.use.node, 0)) for site in self.sites}

    def paths(self) -> dict[str, set[str]]:
        """The paths that each used parameter takes."""
        paths = defaultdict(set)
        for site in self.sites:
            for name in site.sources:
                paths[name].add(site.rule.path if site.direct else "derived")
        return {name: {"general"} if name in self.general else paths[name] for name in self.used}


def make_plan(output: Tensor, parameters: Mapping[str, Tensor]) -> Plan:
    """Plan for an ``output`` that has the examples on axis 0."""
    plan, examples = Plan(), len(output)
    if not output.requires_grad:
        return plan
    root = get_gradient_edge(output)
    graph = list(from_output(root.node))
    by_identity = {id(parameter): name for name, parameter in parameters.items()}
    leaves = {node: id(getattr(node, "variable", None)) for node, inputs in graph if not inputs}
    names = {node: by_identity[leaf] for node, leaf in leaves.items() if leaf in by_identity}
    arrivals: dict[Node, set[tuple[int, Axis | Reach]]] = defaultdict(set)
    arrivals[root.node].add((root.output_nr, Axis(0, 1)))
    for node, inputs in graph:
        reaches = {reach for _, reach in arrivals[node]}
        if node in names:
            plan.used.add(names[node])
            if reaches != {Reach.SHARED}:
                plan.general.add(names[node])
        if not inputs or not reaches:
            continue
        axes = {number: reach for number, reach in arrivals[node] if isinstance(reach, Axis)}
        plan.pooled |= bool(axes) and (Reach.SHARED in reaches or _pools(node, axes, examples))
        found: Mapping[int, Axis | Reach]
        if len(axes) < len(arrivals[node]):
            found = dict.fromkeys(inputs, Reach.SHARED if reaches == {Reach.SHARED} else Reach.TANGLED)
        else:
            found, sites = _step(node, inputs, axes, examples, names)
            plan.sites += sites
        for slot, reach in found.items():
            source, number = inputs[slot]
            arrivals[source].add((number, reach))
    return plan


def _pools(node: Node, axes: Mapping[int, Axis], examples: int) -> bool:
    """Whether this is a batch norm that takes its statistics across examples, as instance norm does not."""
    return (
        examples > 1 and known_of(node).follow is batch_norm and node._saved_training and axes[0].index != 1
    )


def _step(
    node: Node, inputs: Mapping[int, Edge], axes: Mapping[int, Axis], examples: int, names: Mapping[Node, str]
) -> tuple[dict[int, Axis | Reach], list[Site]]:
    """Carry the example axis from a node's outputs to its operands; the shared ones become sites.

    Nothing is carried to an empty operand, such as what is left of a head once all of it is rotated.
    """
    number, axis = next(iter(axes.items()))
    output, shapes = shape_of((node, number)), {slot: shape_of(edge) for slot, edge in inputs.items()}
    if any(shape is RAGGED or 0 in shape for shape in (output, *shapes.values())):
        inputs = {slot: edge for slot, edge in inputs.items() if 0 not in shapes[slot]}
        if operation(node) != "Cat" or RAGGED in shapes.values():
            return dict.fromkeys(inputs, Reach.TANGLED), []
    found: dict[int, Axis | Reach] = {}
    known = known_of(node)
    for slot, edge in inputs.items():
        reach: Axis | Reach | None
        if examples == 1:  # all belongs to the one example, so any axis will do
            axis = Axis(0, 1)
            weight = output and _view_of(edge, names) and known.rule(node, slot)
            reach = Reach.SHARED if weight else axis
        else:
            reach = known.follow(Crossing(node, slot, axis, output, shapes[slot], examples))
            if reach is None and (index := index_of(node)) is not None and axis.index < index.ndim:
                reach = Reach.SHARED if _view_of(edge, names) else None  # activations are indexed too
        if reach is None or len(set(axes.values())) > 1:
            return measure(node, inputs, axes, examples), []
        found[slot] = reach

    sites = []
    for slot in [slot for slot, reach in found.items() if reach is Reach.SHARED]:
        if dtype_of((node, number)).is_complex or (rule := known.rule(node, slot)) is None:
            found[slot] = Reach.TANGLED
        else:
            sites.append(_site(Use(node, slot, axis, examples), rule, names))
    return found, sites


def _site(use: Use, rule: Rule, names: Mapping[Node, str]) -> Site:
    if view := _view_of(use.operand, names):
        name, swapped = view
        if not swapped or (rule.apply is linear and swapped == list(shape_of(use.operand)[-2:])):
            return Site(use, rule, frozenset([name]), direct=True, transposed=bool(swapped))
    sources = frozenset(names[node] for node, _ in from_output(use.operand[0]) if node in names)
    return Site(use, rule, sources, direct=False, transposed=False)


def _view_of(edge: Edge, names: Mapping[Node, str]) -> tuple[str, list[int]] | None:
    """The parameter that a tensor is a reshape of, or of whose transpose; then also that one's shape."""
    swapped: list[int] = []
    while (node := edge[0]) not in names:
        shape = shape_of(edge)
        if (order := permutation(node, len(shape))) is not None:
            long = [source for source, size in zip(order, shape, strict=True) if size != 1]
            if long != sorted(long):
                if len(long) > 2 or (swapped and swapped[::-1] != _long_axes(edge)):
                    return None
                swapped = [] if swapped else _long_axes(edge)
        elif known_of(node).follow is not reshape and not _expands_nothing(edge):
            return None
        edge = node.next_functions[0]
    return names[node], swapped


def _expands_nothing(edge: Edge) -> bool:
    node = edge[0]
    return operation(node) == "Expand" and shape_of(edge).numel() == shape_of(node.next_functions[0]).numel()


def _long_axes(edge: Edge) -> list[int]:
    return [size for size in shape_of(edge) if size != 1]
