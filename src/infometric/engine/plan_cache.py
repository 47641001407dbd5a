"""Reuse an earlier batch's plan when the graph has the same structure.

A `Plan` says how each parameter's per-example gradients are computed. It is mostly a list of *sites*. A site
has a *use*, such as the autograd node of ``x @ weight``, and a *rule*: the formula that gives the weight's
per-example gradients there. A parameter with a use that has no rule takes the slow *general path*.

Most models build the same autograd graph for every batch of one shape, and planning is slow beside a small
model's backward pass. So plans are cached under the graph's *signature*: each node's type, shapes and
settings, and how the nodes are connected. A cached plan holds the nodes' numbers in place of the nodes, so it
keeps no graph alive.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from torch import Tensor

from infometric.core.graph import Node, node_signature
from infometric.engine.operations import operation_of
from infometric.engine.plan import Plan, Planner
from infometric.model.checkpoint_detection import refuse_reentrant_checkpoint


def get_plan(output: Tensor, parameters: Mapping[str, Tensor]) -> Plan:
    """The plan for an ``output`` with the examples along dimension 0. The caller may modify it."""
    if not output.requires_grad:
        return Plan()

    planner = Planner(output, parameters)
    refuse_reentrant_checkpoint(node for node, _ in planner.graph)
    if planner.depends_on_values:  # such as the indices that route tokens to experts
        return planner.run()

    node_numbers = {node: number for number, (node, _) in enumerate(planner.graph)}
    entry = _cache_entry(_graph_signature(planner, node_numbers))
    if entry.plan is not None:
        plan = _replace_nodes(entry.plan, list(node_numbers))
        if _rules_still_apply(plan):
            return plan

    plan = planner.run()  # which may find that it depends on values after all
    if not planner.depends_on_values and _is_reusable(plan):
        entry.plan = _replace_nodes(plan, node_numbers)
    return plan


@dataclass
class _CacheEntry:
    plan: Plan | None = None


@lru_cache(maxsize=16)
def _cache_entry(signature: Hashable) -> _CacheEntry:
    """The entry for a signature, empty at first. A signature is long, and this hashes it only once."""
    return _CacheEntry()


def _graph_signature(planner: Planner, node_numbers: Mapping[Node, int]) -> Hashable:
    """The batch size, and then each node followed by the edges to its operands."""
    _, root_output_nr = planner.root
    signature: list[Hashable] = [planner.batch_size, root_output_nr]
    for node, inputs in planner.graph:
        signature.append((planner.parameter_names.get(node), node_signature(node)))
        for slot, (source, output_nr) in inputs.items():
            signature.append((slot, node_numbers[source], output_nr))
    return tuple(signature)


def _is_reusable(plan: Plan) -> bool:
    """Whether a plan is of the common, simple kind that `_replace_nodes` can copy whole.

    No parameter takes the general path, and no operation mixes the examples. At each site, a reshape splits
    the examples, and the rule needs no other node than its own.
    """
    if plan.general or plan.reduces_over_batch:
        return False
    return all(site.use.is_regular and site.rule.added_to is None for site in plan.sites)


def _rules_still_apply(plan: Plan) -> bool:
    """A rule can depend on a saved tensor, such as whether it is sparse, which the signature leaves out."""
    for site in plan.sites:
        node = site.use.node
        if operation_of(node).rule(node, site.use.slot) != site.rule:
            return False
    return True


def _replace_nodes(plan: Plan, replacements: Mapping[Node, int] | Sequence[Node]) -> Plan:
    """Copy a reusable plan, with its nodes replaced by their numbers, or its numbers by nodes."""
    sites = []
    for site in plan.sites:
        source, output_nr = site.use.operand
        use = replace(site.use, node=replacements[site.use.node], operand=(replacements[source], output_nr))
        sites.append(replace(site, use=use))
    return Plan(sites=sites, used=set(plan.used))
