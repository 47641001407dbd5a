"""Read one batch's autograd graph, and decide how each parameter's per-example gradients are computed.

The planner walks the graph from the output to the parameters, and propagates the *batch axis*, which says
which example owns each row of a tensor (see `ownership`). An operand that turns out to be shared by all the
examples becomes a *site* if its operation has a *rule*: a formula for that operand's per-example gradients
(see `sites` and `rules`). For example:

    h = x @ w                  # w is shared, and a matrix product has a rule: a site
    y = torch.maximum(h, c)    # c is shared, but ``maximum`` has no rule: c takes the general path
    out = y @ w.T + b          # a second site of w, and one of b

The *fast path* applies the rules during a backward pass over the whole batch. The *general path* is plain
autograd on one example at a time. A parameter takes the fast path only if every route from it to the output
leads through a site. One use without a rule sends that parameter, and no other, down the general path. A
tensor whose elements have no single owner sends all the parameters that it depends on there.

Call `plan_cache.get_plan`, which reuses the plan of an earlier batch where it can.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from infometric.core.compat import saved
from infometric.core.graph import (
    RAGGED,
    Edge,
    Node,
    dtype_of,
    normalize_dim,
    op_name,
    reverse_topological,
    shape_of,
)
from infometric.engine.operations import operation_of
from infometric.engine.ownership import axes, moves
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.measure import measure
from infometric.engine.ownership.owners import (
    NO_OWNER,
    BatchAxis,
    IrregularAxis,
    NoAxis,
    Ownership,
    RegularAxis,
    common_axis,
)
from infometric.engine.sites import Site, SiteBuilder
from infometric.engine.uses import Use

_INDEXING = (moves.take, moves.put, axes.grouped_product)  # the propagators that read saved indices
_MAX_LOOPED_EXAMPLES = 16  # if more examples have a site of their own, the model loops over the examples


@dataclass
class Plan:
    """How to compute each parameter's per-example gradients on one batch.

    Attributes:
        sites: The uses of parameters that have a rule.
        used: The parameters that the output depends on.
        general: The used parameters that take the general path, because the sites miss some of their uses.
        reduces_over_batch: Whether all the examples share a tensor that has a batch axis, as in
            ``x - x.mean(0)``. The examples may then affect each other.
    """

    sites: list[Site] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    general: set[str] = field(default_factory=set)
    reduces_over_batch: bool = False

    def dtypes(self) -> set[torch.dtype]:
        """The dtypes that the sites compute in. Under autocast, these differ from the parameters'."""
        return {dtype_of((site.use.node, 0)) for site in self.sites}

    def paths(self) -> dict[str, set[str]]:
        """The names of the paths that each used parameter takes, as ``Metric.paths`` reports them."""
        paths = defaultdict(set)
        for site in self.sites:
            for name in site.sources:
                paths[name].add(site.rule.path if site.direct else "derived")
        return {name: {"general"} if name in self.general else paths[name] for name in self.used}


class _Constraint(NamedTuple):
    """What one operation that reads a node's output says about that output.

    Attributes:
        output_nr: Which of the node's outputs it reads.
        ownership: Who owns that output's elements.
        routed: Whether the data decides how many rows each example has (see `moves.is_operand_routed`). With
            `NoAxis.SHARED`, whether every site on this route has an `IrregularAxis`.
    """

    output_nr: int
    ownership: Ownership
    routed: bool


# An output's number and batch axis, and then an operand's slot and the ownership that follows for it.
_Propagated = tuple[int, BatchAxis, int, Ownership]


class Planner:
    """Makes the plan for one graph. Call `run` once.

    Args:
        output: The model's output, with the examples along dimension 0. It must require a gradient.
        parameters: The selected parameters, by name.

    Attributes:
        root: The output, as an edge of the graph.
        batch_size: The number of examples.
        graph: Each node with its operands, from the output to the leaves.
        parameter_names: The name of each leaf node that is a selected parameter.
        depends_on_values: Whether the plan depends on more than the graph's structure: on saved indices, or
            on what `run` had to measure.
    """

    def __init__(self, output: Tensor, parameters: Mapping[str, Tensor]) -> None:
        root = get_gradient_edge(output)
        self.root: Edge = (root.node, root.output_nr)
        self.batch_size = len(output)
        self.graph = list(reverse_topological(root.node))

        names_by_id = {id(parameter): name for name, parameter in parameters.items()}
        leaf_ids = {node: id(getattr(node, "variable", None)) for node, inputs in self.graph if not inputs}
        self.parameter_names = {
            node: names_by_id[key] for node, key in leaf_ids.items() if key in names_by_id
        }

        indexing_nodes = [node for node, _ in self.graph if operation_of(node).propagate in _INDEXING]
        self.depends_on_values = bool(indexing_nodes)
        self._indices = Indices(prefetch=indexing_nodes)
        self._site_builder = SiteBuilder(self.graph, self.parameter_names, self._indices)
        self._constraints: dict[Node, list[_Constraint]] = defaultdict(list)
        self._plan = Plan()

    def run(self) -> Plan:
        """Walk the graph. When a node is visited, all the operations that read it have left constraints."""
        self._constrain(self.root, RegularAxis(dim=0, run_length=1), routed=False)
        for node, inputs in self.graph:
            constraints = self._constraints.pop(node, None)
            if not constraints:
                continue  # the node affects no example
            if inputs:
                self._visit_operation(node, inputs, constraints)
            elif node in self.parameter_names:
                self._visit_parameter(self.parameter_names[node], constraints)

        self._plan.general |= self._parameters_in_a_loop()
        self._unify_routed_sites()
        return self._plan

    def _constrain(self, edge: Edge, ownership: Ownership, routed: bool) -> None:
        if isinstance(ownership, np.ndarray) and ownership.max() == NO_OWNER:
            return
        node, output_nr = edge
        self._constraints[node].append(_Constraint(output_nr, ownership, routed))

    def _visit_parameter(self, name: str, constraints: Sequence[_Constraint]) -> None:
        """Mark a parameter as used, and send it down the general path if some route to it misses the sites.

        Only a site starts a `NoAxis.SHARED` constraint, so any other constraint comes from such a route.
        """
        self._plan.used.add(name)
        if any(constraint.ownership is not NoAxis.SHARED for constraint in constraints):
            self._plan.general.add(name)

    def _visit_operation(
        self, node: Node, inputs: Mapping[int, Edge], constraints: Sequence[_Constraint]
    ) -> None:
        """Turn the constraints on a node's outputs into constraints on its operands."""
        routed = all(constraint.routed for constraint in constraints)
        if all(constraint.ownership is NoAxis.SHARED for constraint in constraints):
            for edge in inputs.values():  # the node lies between a site and its parameters
                self._constrain(edge, NoAxis.SHARED, routed)
            return

        owner_maps = [ownership for _, ownership, _ in constraints if isinstance(ownership, np.ndarray)]
        if len(owner_maps) == len(constraints) and op_name(node) == "Unsqueeze":
            # Pass the maps on unmerged. In ``weights[tokens, ranks, None]``, the few elements that one expert
            # takes may also fit a wrong axis.
            for owner_map in owner_maps:
                new_dim = normalize_dim(saved(node, "dim"), owner_map.ndim)
                self._constrain(inputs[0], owner_map.squeeze(new_dim), routed)
            return

        output_axes = self._resolve_output_axes(node, constraints)
        if output_axes is None:
            for edge in inputs.values():
                self._constrain(edge, NoAxis.MIXED, routed=False)
            return

        for output_nr, axis, slot, ownership in self._propagate(node, inputs, output_axes):
            if ownership is NoAxis.SHARED:
                self._visit_use(Use(node, slot, inputs[slot], axis, self.batch_size), output_nr, routed)
            else:
                operand_is_routed = moves.is_operand_routed(node, slot, self._indices, routed)
                self._constrain(inputs[slot], ownership, operand_is_routed)

    def _resolve_output_axes(
        self, node: Node, constraints: Sequence[_Constraint]
    ) -> dict[int, BatchAxis] | None:
        """The batch axis of each output that is read, or None if one of them has none.

        This also records in the plan whether the node reduces over the batch.
        """
        all_resolved = True
        ownerships_by_output = defaultdict(list)
        for output_nr, ownership, _ in constraints:
            if isinstance(ownership, NoAxis):
                all_resolved = False
            else:
                ownerships_by_output[output_nr].append(ownership)

        output_axes = {}
        for output_nr, ownerships in ownerships_by_output.items():
            axis = common_axis(ownerships, shape_of((node, output_nr)), self.batch_size)
            if axis is None:
                all_resolved = False
            else:
                output_axes[output_nr] = axis

        self._plan.reduces_over_batch |= self._reduces_over_batch(node, output_axes, constraints)
        return output_axes if all_resolved else None

    def _reduces_over_batch(
        self, node: Node, output_axes: Mapping[int, BatchAxis], constraints: Sequence[_Constraint]
    ) -> bool:
        """Whether all the examples share an output that has a batch axis, or a batch norm's statistics."""
        if not any(isinstance(axis, RegularAxis) for axis in output_axes.values()):
            return False
        if any(ownership is NoAxis.SHARED and not routed for _, ownership, routed in constraints):
            return True
        if operation_of(node).propagate is axes.batch_norm and saved(node, "training"):
            return self.batch_size > 1 and output_axes[0].dim != 1  # instance norm has the examples on dim 1
        return False

    def _propagate(
        self, node: Node, inputs: Mapping[int, Edge], output_axes: Mapping[int, BatchAxis]
    ) -> list[_Propagated]:
        """The ownership of each operand: from the operation's propagator if it can tell, or else measured."""
        propagate = operation_of(node).propagate
        operand_shapes = {slot: shape_of(edge) for slot, edge in inputs.items()}
        output_shapes = {output_nr: shape_of((node, output_nr)) for output_nr in output_axes}
        first_nr, first_axis = next(iter(output_axes.items()))

        shapes = (output_shapes[first_nr], *operand_shapes.values())
        if any(shape is RAGGED or 0 in shape for shape in shapes):
            # An empty operand, such as the rows of an expert that no token chose, affects no example.
            inputs = {slot: edge for slot, edge in inputs.items() if 0 not in operand_shapes[slot]}
            if propagate not in (moves.concatenate, moves.put) or RAGGED in operand_shapes.values():
                return [(first_nr, first_axis, slot, NoAxis.MIXED) for slot in inputs]

        if self.batch_size == 1:
            ownerships = self._single_example_ownerships(node, inputs, first_axis, output_shapes[first_nr])
        else:
            answers = self._ask_propagator(
                node, propagate, inputs, output_axes, output_shapes, operand_shapes
            )
            if answers is not None:
                return answers
            self.depends_on_values = True
            ownerships = measure(node, inputs, output_axes, self.batch_size)
        return [(first_nr, first_axis, slot, ownership) for slot, ownership in ownerships.items()]

    def _single_example_ownerships(
        self, node: Node, inputs: Mapping[int, Edge], axis: BatchAxis, output_shape: torch.Size
    ) -> dict[int, Ownership]:
        """In a batch of one, that example owns everything but the weights, and any axis describes that."""
        ownerships: dict[int, Ownership] = {}
        for slot in inputs:
            is_weight = len(output_shape) > 0 and self._site_builder.is_weight(node, slot)
            ownerships[slot] = NoAxis.SHARED if is_weight else axis
        return ownerships

    def _ask_propagator(
        self,
        node: Node,
        propagate: axes.Propagator,
        inputs: Mapping[int, Edge],
        output_axes: Mapping[int, BatchAxis],
        output_shapes: Mapping[int, torch.Size],
        operand_shapes: Mapping[int, torch.Size],
    ) -> list[_Propagated] | None:
        """Ask the propagator about each operand. Returns None if it cannot tell for one of them."""
        if len(output_axes) > 1 and propagate is not moves.slice_or_split:
            # Except in a split, several outputs count as one. They must have the same shape and batch axis.
            first_nr = next(iter(output_axes))
            if len(set(output_shapes.values())) > 1:
                return None
            merged = common_axis(list(output_axes.values()), output_shapes[first_nr], self.batch_size)
            if merged is None:
                return None
            output_axes = {first_nr: merged}

        answers = []
        for output_nr, axis in output_axes.items():
            output_shape = output_shapes[output_nr]
            for slot in inputs:
                query = axes.OperandQuery(
                    node, output_nr, slot, axis, output_shape, operand_shapes, self.batch_size, self._indices
                )
                is_weight = self._site_builder.is_ambiguous_weight(query)
                ownership = NoAxis.SHARED if is_weight else propagate(query)
                if ownership is None:
                    return None
                answers.append((output_nr, axis, slot, ownership))
        return answers

    def _visit_use(self, use: Use, output_nr: int, routed: bool) -> None:
        """Make a shared operand a site. If it has no rule, its parameters take the general path."""
        site = self._make_site(use, output_nr, routed)
        if site is None:
            self._constrain(use.operand, NoAxis.MIXED, routed=False)
            return

        self._plan.sites.append(site)
        # Irregular rows may all belong to one example, so what they share is no reduction over the batch.
        self._constrain(use.operand, NoAxis.SHARED, routed=isinstance(use.axis, IrregularAxis))

    def _make_site(self, use: Use, output_nr: int, routed: bool) -> Site | None:
        node = use.node
        if dtype_of((node, output_nr)).is_complex:
            return None
        rule = operation_of(node).rule(node, use.slot)
        if rule is None:
            return None

        if rule.added_to is not None:
            addend_node, _ = node.next_functions[rule.added_to]
            use = replace(use, node=addend_node)
        return self._site_builder.site(use, rule, routed)

    def _parameters_in_a_loop(self) -> set[str]:
        """The parameters that the model applies in a loop over the examples.

        Each turn of the loop is a site, whose gradients would take memory for all the examples.
        """
        only_owners = defaultdict(set)
        for site in self._plan.sites:
            use = site.use
            if not isinstance(use.axis, IrregularAxis) or use.by_rows:
                continue
            if not self._site_builder.is_stack_entry(use.operand):  # which would be a loop over experts
                for name in site.sources:
                    only_owners[name].add(use.axis.only_owner)
        return {name for name, owners in only_owners.items() if len(owners) > _MAX_LOOPED_EXAMPLES}

    def _unify_routed_sites(self) -> None:
        """If one site takes a weight row by row, make all its sites do so, so that their gradients merge.

        An RNN over packed sequences has regular rows in its first steps, and irregular rows later.
        """
        sites = self._plan.sites
        routed_names = {name for site in sites if site.use.by_rows for name in site.sources}
        if not routed_names:
            return

        for index, site in enumerate(sites):
            use = site.use
            is_plain_product = use.is_regular and site.rule.rows and len(shape_of((use.node, 0))) < 3
            if is_plain_product and site.direct and site.sources <= routed_names:
                sites[index] = self._site_builder.routed_site(use, site.rule)
