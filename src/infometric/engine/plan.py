"""Read one batch's autograd graph, and decide the path of each parameter.

The graph holds every use of every parameter, whichever module or function made it. A parameter takes
the fast path only if each of its routes to the output leads through a use that has a rule.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from infometric.core.graph import (
    RAGGED,
    Edge,
    Node,
    dtype_of,
    node_signature,
    normalize_dim,
    op_name,
    reverse_topological,
    shape_of,
)
from infometric.engine.operations import known_of
from infometric.engine.ownership import moves
from infometric.engine.ownership.axes import Crossing, batch_norm, grouped_product
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.measure import measure
from infometric.engine.ownership.owners import NOBODY, Axis, Claim, Owners, Place, Reach, settle
from infometric.engine.rules import Use
from infometric.engine.sites import Site, Weights

__all__ = ["Plan", "Site", "make_plan"]

_SINGLED_OUT = 16  # examples with a use of a parameter to themselves; more are a loop over the examples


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


class _Arrival(NamedTuple):
    """What one user of a node's output ``number`` says of it.

    It is ``routed`` if that user takes any number of rows from each example, although it may look regular.
    """

    number: int
    claim: Claim
    routed: bool


def make_plan(output: Tensor, parameters: Mapping[str, Tensor]) -> Plan:
    """Plan for an ``output`` that has the examples on axis 0."""
    if not output.requires_grad:
        return Plan()
    root = get_gradient_edge(output)
    return _Planner(root.node, parameters, len(output)).run((root.node, root.output_nr))


@lru_cache(maxsize=16)
def _kept_for(graph: Hashable) -> list[Plan]:
    """Room for the plan of all graphs that look like this. It has the nodes' numbers in their place."""
    return []


def _moved(plan: Plan, nodes: Mapping[Node, int] | Sequence[Node]) -> Plan:
    """A plan without a general path, with other ``nodes`` in place of its own."""
    sites = []
    for site in plan.sites:
        use, (operand, output) = site.use, site.use.operand
        use = Use(nodes[use.node], use.slot, (nodes[operand], output), use.axis, use.examples)
        sites.append(Site(use, site.rule, site.sources, site.direct, site.transposed))
    return Plan(sites, set(plan.used))


class _Planner:
    """Carries the example axis from the output back to the parameters."""

    def __init__(self, root: Node, parameters: Mapping[str, Tensor], examples: int) -> None:
        self._plan, self._examples, self._graph = Plan(), examples, list(reverse_topological(root))
        by_identity = {id(parameter): name for name, parameter in parameters.items()}
        leaves = {node: id(getattr(node, "variable", None)) for node, inputs in self._graph if not inputs}
        self._names = {node: by_identity[leaf] for node, leaf in leaves.items() if leaf in by_identity}
        indexed = moves.take, moves.put, grouped_product
        self._indices = Indices(
            likely := [node for node, _ in self._graph if known_of(node).follow in indexed]
        )
        self._reads_values = bool(likely)
        self._weights = Weights(self._graph, self._names, self._indices)

    def run(self, output: Edge) -> Plan:
        """An earlier graph's plan serves again if it followed from the form of that graph alone."""
        if self._reads_values:
            return self._derive(output)
        numbers = {node: number for number, (node, _) in enumerate(self._graph)}
        kept = _kept_for((self._examples, output[1], *self._forms(numbers)))
        for plan in (_moved(plan, list(numbers)) for plan in kept):
            if all(known_of(s.use.node).rule(s.use.node, s.use.slot) == s.rule for s in plan.sites):
                return plan
        plan = self._derive(output)
        plain = all(site.use.regular and site.rule.beside is None for site in plan.sites)
        if plain and not (self._reads_values or plan.general or plan.pooled):
            kept[:] = [_moved(plan, numbers)]
        return plan

    def _forms(self, numbers: Mapping[Node, int]) -> list[Hashable]:
        return [
            (
                self._names.get(node),
                node_signature(node),
                *[(slot, numbers[n], i) for slot, (n, i) in inputs.items()],
            )
            for node, inputs in self._graph
        ]

    def _derive(self, output: Edge) -> Plan:
        arrivals: dict[Node, list[_Arrival]] = defaultdict(list)
        arrivals[output[0]].append(_Arrival(output[1], Axis(0, 1), False))
        for node, inputs in self._graph:
            if not (own := arrivals.pop(node, None)):
                continue
            if node in self._names:
                self._plan.used.add(self._names[node])
                if any(arrival.claim is not Reach.SHARED for arrival in own):
                    self._plan.general.add(self._names[node])
            for slot, claim, routed in self._visit(node, inputs, own) if inputs else ():
                if not isinstance(claim, np.ndarray) or claim.max() != NOBODY:
                    arrivals[inputs[slot][0]].append(_Arrival(inputs[slot][1], claim, routed))
        self._plan.general |= self._looped()
        self._unify()
        return self._plan

    def _visit(
        self, node: Node, inputs: Mapping[int, Edge], arrivals: Sequence[_Arrival]
    ) -> list[tuple[int, Claim, bool]]:
        """What a node says of each of its operands. The shared ones become sites."""
        routed = all(arrival.routed for arrival in arrivals)
        if all(arrival.claim is Reach.SHARED for arrival in arrivals):
            return [(slot, Reach.SHARED, routed) for slot in inputs]
        tables = [arrival.claim for arrival in arrivals if isinstance(arrival.claim, np.ndarray)]
        if len(tables) == len(arrivals) and op_name(node) == "Unsqueeze":
            # As in weights[tokens, ranks, None]: the few entries of one expert may suit a wrong axis too.
            return [
                (0, table.squeeze(normalize_dim(node._saved_dim, table.ndim)), routed) for table in tables
            ]
        claims = defaultdict(list)
        for number, claim, _ in arrivals:
            if not isinstance(claim, Reach):
                claims[number].append(claim)
        settled = {n: settle(own, shape_of((node, n)), self._examples) for n, own in claims.items()}
        axes = {number: axis for number, axis in settled.items() if axis}
        self._plan.pooled |= self._pools(node, axes, arrivals)
        if len(axes) < len(claims) or any(isinstance(arrival.claim, Reach) for arrival in arrivals):
            return [(slot, Reach.TANGLED, False) for slot in inputs]
        found: list[tuple[int, Claim, bool]] = []
        for number, axis, slot, claim in self._cross(node, inputs, axes):
            if claim is not Reach.SHARED:
                found.append((slot, claim, moves.routes(node, slot, self._indices, routed)))
            elif site := self._site(Use(node, slot, inputs[slot], axis, self._examples), number, routed):
                self._plan.sites.append(site)
                found.append((slot, claim, isinstance(axis, Owners)))
            else:
                found.append((slot, Reach.TANGLED, False))
        return found

    def _pools(self, node: Node, axes: Mapping[int, Place], arrivals: Sequence[_Arrival]) -> bool:
        """Whether all the examples share a tensor that has them on an axis, or a batch norm's statistics."""
        if not any(isinstance(axis, Axis) for axis in axes.values()):
            return False
        if any(arrival.claim is Reach.SHARED and not arrival.routed for arrival in arrivals):
            return True
        training = known_of(node).follow is batch_norm and node._saved_training
        return training and self._examples > 1 and axes[0].index != 1  # instance norm has them on axis 1

    def _cross(
        self, node: Node, inputs: Mapping[int, Edge], axes: Mapping[int, Place]
    ) -> list[tuple[int, Place, int, Claim]]:
        """Each output with its axis, and each operand with what follows from that.

        Nothing is carried to an empty operand, such as the rows of an expert that no token chose.
        """
        follow, shapes = known_of(node).follow, {slot: shape_of(edge) for slot, edge in inputs.items()}
        outputs = {number: shape_of((node, number)) for number in axes}
        first, axis = next(iter(axes.items()))
        if any(shape is RAGGED or 0 in shape for shape in (outputs[first], *shapes.values())):
            inputs = {slot: edge for slot, edge in inputs.items() if 0 not in shapes[slot]}
            if follow not in (moves.join, moves.put) or RAGGED in shapes.values():
                return [(first, axis, slot, Reach.TANGLED) for slot in inputs]
        if self._examples == 1:  # all belongs to the one example, so any axis will do
            weights = [slot for slot in inputs if outputs[first] and self._weights.is_weight(node, slot)]
            return [(first, axis, slot, Reach.SHARED if slot in weights else axis) for slot in inputs]
        followed: Mapping[int, Place] = axes
        if len(axes) > 1 and follow is not moves.cut:
            alike = len(set(outputs.values())) == 1
            common = settle(list(axes.values()), outputs[first], self._examples) if alike else None
            followed = {first: common} if common else {}
        found = []
        for number, axis in followed.items():
            for slot in inputs:
                at = Crossing(
                    node, number, slot, axis, outputs[number], shapes, self._examples, self._indices
                )
                found.append((number, axis, slot, Reach.SHARED if self._weights.is_table(at) else follow(at)))
        derived = [(number, axis, slot, claim) for number, axis, slot, claim in found if claim is not None]
        if followed and len(derived) == len(found):
            return derived
        self._reads_values = True
        return [(first, axis, *pair) for pair in measure(node, inputs, axes, self._examples).items()]

    def _site(self, use: Use, number: int, routed: bool) -> Site | None:
        node = use.node
        if dtype_of((node, number)).is_complex or (rule := known_of(node).rule(node, use.slot)) is None:
            return None
        if rule.beside is not None:
            use = replace(use, node=node.next_functions[rule.beside][0])
        return self._weights.site(use, rule, routed)

    def _unify(self) -> None:
        """If one use takes a weight by rows, as the later steps of packed sequences do, all of them do."""
        sites = self._plan.sites
        routed = {name for site in sites if site.use.by_rows for name in site.sources}
        for number, site in enumerate(sites if routed else ()):
            plain = site.use.regular and site.rule.rows and len(shape_of((site.use.node, 0))) < 3
            if plain and site.direct and site.sources <= routed:
                sites[number] = self._weights.by_rows(site.use, site.rule)

    def _looped(self) -> set[str]:
        """The parameters in a loop over the examples, where each use would take room for all of them."""
        singled_out = defaultdict(set)
        for site in self._plan.sites:
            use = site.use
            if isinstance(use.axis, Owners) and not use.by_rows and not self._weights.is_member(use.operand):
                for name in site.sources:
                    singled_out[name].add(use.axis.sole)
        return {name for name, examples in singled_out.items() if len(examples) > _SINGLED_OUT}
