"""Sites: the operations that apply a shared tensor to the examples, and the parameters behind that tensor.

A *rule* (see `rules`) gives the per-example gradients of an operation's operand, which is seldom the
parameter itself. `SiteBuilder` looks behind the operand to see how the two are related:

    x @ w                  direct
    F.linear(x, w)         direct and transposed: the operand is ``w.T``
    x @ w.half()           direct: casts and reshapes keep the order of the elements
    x[chosen] @ w[3]       direct and routed: matrix 3 of a stack of experts, applied to some of the rows
    x @ (w / w.norm())     not direct: autograd takes each example's gradient on from the operand to ``w``

In a *routed* site, each row of the input has its own matrix and its own *owner*, the example that it belongs
to. So the gradients are kept row by row, as a `RoutedGradient`. That covers experts in a loop,
``bmm(x, w[choices])``, ``grouped_mm``, and packed sequences.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.core.compat import saved
from infometric.core.graph import (
    Edge,
    Node,
    normalize_dim,
    op_name,
    permutation,
    reverse_topological,
    shape_of,
)
from infometric.engine import rules
from infometric.engine.gradients import EmbeddingGradient, Gradient
from infometric.engine.gradients.routed import RoutedGradient, sort_keys
from infometric.engine.operations import operation_of
from infometric.engine.ownership import axes, moves
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.owners import NO_OWNER, IndexArray, IrregularAxis, to_owner_map
from infometric.engine.uses import Rule, Use

_MAX_EXPERTS = 1024  # a longer stack is treated as a look-up table, as a loop over its matrices would be slow


@dataclass(frozen=True)
class Site:
    """One use of a shared tensor that has a per-example gradient rule.

    Attributes:
        use: The operation and its shared operand.
        rule: How to compute the operand's gradients.
        sources: The names of the parameters that the operand depends on.
        direct: Whether the rule gives the gradients of its one source, and not those of a function of it.
        transposed: Whether the rule gives the gradients of that source's transpose.
    """

    use: Use
    rule: Rule
    sources: frozenset[str]
    direct: bool
    transposed: bool


class _StackChoice(NamedTuple):
    """Which matrix of a stack each row of a product is multiplied by. A plain weight is a stack of one.

    Attributes:
        name: The parameter that the stack is, or None if the stack is computed.
        transposed: Whether each matrix is transposed before it is used.
        choices: The number of each row's matrix, or one number for all the rows.
        stack_size: The number of matrices.
    """

    name: str | None
    transposed: bool = False
    choices: IndexArray | int = 0
    stack_size: int = 1


class SiteBuilder:
    """Relates the shared operands of one graph to its parameters, and builds their sites.

    Args:
        graph: Each node with its operands.
        parameter_names: The name of each leaf node that is a selected parameter.
        indices: Reads the indices that the graph's operations saved.
    """

    def __init__(
        self,
        graph: Sequence[tuple[Node, Mapping[int, Edge]]],
        parameter_names: Mapping[Node, str],
        indices: Indices,
    ) -> None:
        self._graph = graph
        self._names = parameter_names
        self._indices = indices

    def is_weight(self, node: Node, slot: int) -> bool:
        """Whether an operand has a rule, and is a view or cast of a parameter or of some of its matrices."""
        edge = node.next_functions[slot]
        operation = operation_of(node)
        if operation.propagate is axes.grouped_product and len(shape_of(edge)) == 3:
            name, _ = self._stack_behind(edge)
            is_parameter = name is not None
        else:
            is_parameter = self._is_view(edge) or self.is_stack_entry(edge) or self._is_gathered(node, slot)
        return is_parameter and operation.rule(node, slot) is not None

    def is_ambiguous_weight(self, query: axes.OperandQuery) -> bool:
        """Whether an operand is a weight, in a use where `axes` or `moves` would take it for activations."""
        node = query.node
        propagate = operation_of(node).propagate

        if propagate is moves.take:  # ``table[tokens]``, and not ``hidden[rows]``
            if not self._is_view(node.next_functions[0]):
                return False
            index = rules.lookup_index(node)
            return index is not None and query.axis.dim < index.ndim

        if propagate is axes.matrix_product:  # ``bmm(x, stack[choices])``, and not ``bmm(x, y)``
            features_dim = 1 + axes.matmul_role(node, query.slot)  # the output dimension from this operand
            return query.axis.dim != features_dim and self._is_gathered(node, query.slot)

        # An expert with one token: its bias ``(1, C)`` has the same shape as that token's row.
        has_one_row = isinstance(query.axis, IrregularAxis) and len(query.axis.owners) == 1
        return has_one_row and propagate is axes.broadcast and self.is_weight(node, query.slot)

    def is_stack_entry(self, edge: Edge) -> bool:
        """Whether a tensor is a view or cast of ``parameter[number]``."""
        base, _ = _strip_views(edge)
        return self._stack_entry(base) is not None

    def site(self, use: Use, rule: Rule, routed: bool) -> Site | None:
        """Build the site of a use, or return None if the rule cannot handle its rows.

        ``routed`` says whether the data decides how many rows each example has.
        """
        base, transposed_shape = _strip_views(use.operand)
        entry = self._stack_entry(base)
        if rule.rows and self._needs_routed_site(use, entry is not None, routed):
            return self.routed_site(use, rule)
        if isinstance(use.axis, IrregularAxis) and rules.is_linear_map(rule):
            return None  # Kronecker factors would count the padding as pixels or tokens

        name = self._names.get(base[0])
        if name is not None:
            if not transposed_shape:
                return Site(use, rule, frozenset([name]), direct=True, transposed=False)
            if rule.apply is rules.matrix_operand and _is_plain_transpose(transposed_shape, use):
                return Site(use, rule, frozenset([name]), direct=True, transposed=True)

        if entry and entry.name and len(shape_of(use.operand)) < 2:  # such as one expert's bias
            rule = Rule("embedding", partial(_apply_to_table_row, rule, int(entry.choices), entry.stack_size))
            return Site(use, rule, frozenset([entry.name]), direct=True, transposed=False)
        return Site(use, rule, self._sources(use.operand), direct=False, transposed=False)

    def routed_site(self, use: Use, rule: Rule) -> Site:
        """Build the site of a matrix product whose gradients are kept row by row."""
        output_shape = shape_of((use.node, 0))
        is_grouped = operation_of(use.node).propagate is axes.grouped_product
        weight_is_left = not is_grouped and axes.matmul_role(use.node, use.slot) == axes.LEFT

        if is_grouped:
            choice = self._grouped_choice(use, num_rows=output_shape[0])
        elif len(output_shape) == 3:
            index_node, _ = use.operand
            choice = self._gathered_choice(index_node)
            use = replace(use, operand=index_node.next_functions[0])
        else:
            choice = self._single_choice(use)

        owners = _row_owners(use, output_shape, weight_is_left)
        owners = np.where(choice.choices < choice.stack_size, owners, NO_OWNER)  # rows after the last group
        keys = sort_keys(choice.choices, owners, use.batch_size)
        inputs_first = weight_is_left == choice.transposed  # as in ``x @ w`` and ``w.T @ x``

        rule = replace(rule, apply=partial(_apply_by_rows, rule, keys, choice.stack_size, inputs_first))
        sources = frozenset([choice.name]) if choice.name else self._sources(use.operand)
        return Site(replace(use, by_rows=True), rule, sources, direct=bool(choice.name), transposed=False)

    def _needs_routed_site(self, use: Use, is_stack_entry: bool, routed: bool) -> bool:
        output_shape = shape_of((use.node, 0))
        if len(output_shape) == 3:
            return self._is_gathered(use.node, use.slot)
        if is_stack_entry or isinstance(use.axis, IrregularAxis):
            return True
        if routed and output_shape[0] == use.batch_size:  # one row for each example, but only by chance
            return True
        return operation_of(use.node).propagate is axes.grouped_product

    def _grouped_choice(self, use: Use, num_rows: int) -> _StackChoice:
        """The choice in ``grouped_mm``, whose saved offsets say where each group of rows ends."""
        group_ends = self._indices.only(use.node)
        groups = np.searchsorted(group_ends, np.arange(num_rows), side="right")
        name, transposed = self._stack_behind(use.operand)
        return _StackChoice(name, transposed, groups, len(group_ends))

    def _gathered_choice(self, index_node: Node) -> _StackChoice:
        """The choice in ``bmm(x, stack[choices])``, given the node that indexes the stack."""
        stack = index_node.next_functions[0]
        stack_size = shape_of(stack)[0]
        choices = self._indices.only(index_node)[:, None] % stack_size  # an index may be negative
        name, transposed = self._stack_behind(stack)
        return _StackChoice(name, transposed, choices, stack_size)

    def _single_choice(self, use: Use) -> _StackChoice:
        """The choice in a product of all the rows with one matrix, which may be ``stack[number]``."""
        base, transposed_shape = _strip_views(use.operand)
        choice = self._stack_entry(base) or _StackChoice(self._names.get(base[0]))
        if not choice.name or (transposed_shape and not _is_plain_transpose(transposed_shape, use)):
            return _StackChoice(name=None)
        return choice._replace(transposed=bool(transposed_shape))

    def _is_view(self, edge: Edge) -> bool:
        """Whether a tensor is a view or cast of a parameter."""
        (base_node, _), _ = _strip_views(edge)
        return base_node in self._names

    def _is_gathered(self, node: Node, slot: int) -> bool:
        """Whether a matrix of a ``bmm`` is ``parameter[choices]``, and nothing else reads that tensor."""
        if op_name(node) not in ("Bmm", "Baddbmm") or axes.matmul_role(node, slot) == axes.ADDEND:
            return False
        edge = node.next_functions[slot]
        index_node, _ = edge
        if op_name(index_node) != "Index":
            return False

        stack = index_node.next_functions[0]
        stack_shape = shape_of(stack)
        if len(stack_shape) != 3 or stack_shape[0] > _MAX_EXPERTS:
            return False
        name, _ = self._stack_behind(stack)
        if name is None or self._reader_counts[edge] != 1:
            return False

        index, *other_indices = self._indices.of(index_node)
        return not other_indices and index is not None and index.ndim == 1 and index.dtype != bool

    def _stack_entry(self, edge: Edge) -> _StackChoice | None:
        """The parameter and number in ``parameter[number]``, or None if the tensor is something else."""
        node, output_nr = edge
        if op_name(node) not in ("Select", "Unbind"):
            return None

        stack = node.next_functions[0]
        stack_shape = shape_of(stack)
        (base_node, _), transposed_shape = _strip_views(stack)
        if transposed_shape or base_node not in self._names:
            return None
        if normalize_dim(saved(node, "dim"), len(stack_shape)) != 0:
            return None

        stack_size = stack_shape[0]
        number = output_nr if op_name(node) == "Unbind" else normalize_dim(saved(node, "index"), stack_size)
        return _StackChoice(self._names[base_node], choices=number, stack_size=stack_size)

    def _stack_behind(self, edge: Edge) -> tuple[str | None, bool]:
        """The parameter that a stack of matrices is a view of, if any, and whether each is transposed."""
        transposed = False
        while True:
            node, _ = edge
            if permutation(node, 3) == [0, 2, 1]:
                transposed = not transposed
            elif op_name(node) != "ToCopy":
                break
            edge = node.next_functions[0]

        (base_node, _), transposed_shape = _strip_views(edge)
        if transposed_shape or base_node not in self._names:
            return None, False
        return self._names[base_node], transposed

    def _sources(self, edge: Edge) -> frozenset[str]:
        """The names of the parameters that a tensor depends on."""
        return frozenset(self._names[node] for node, _ in reverse_topological(edge[0]) if node in self._names)

    @cached_property
    def _reader_counts(self) -> Counter[Edge]:
        """How many times each tensor of the graph is an operand."""
        return Counter(edge for _, inputs in self._graph for edge in inputs.values())


def _row_owners(use: Use, output_shape: torch.Size, weight_is_left: bool) -> IndexArray:
    """The owner of each row of a product's output, or of each column if the weight is the left matrix."""
    owners = np.broadcast_to(to_owner_map(use.axis, output_shape, use.batch_size), output_shape)
    if len(output_shape) == 1:
        return owners
    return owners[..., 0, :] if weight_is_left else owners[..., 0]


def _apply_by_rows(
    rule: Rule, keys: IndexArray, stack_size: int, transposed: bool, use: Use, grad_output: Tensor
) -> Gradient:
    """The `Rule.apply` of a routed site. The site binds the first four arguments."""
    assert rule.rows
    grad_rows, input_rows = rule.rows(use, grad_output)
    return RoutedGradient.from_rows(
        grad_rows.flatten(1, -2), input_rows.flatten(0, -2), transposed, keys, stack_size, use.batch_size
    )


def through_lookup(site: Site, parameters: Mapping[str, Tensor]) -> Site:
    """Make a site direct if its operand is some rows of a table, the same for all examples.

    That is how most transformers add their positions. Autograd would fill a whole table for each example.
    """
    if site.direct or site.rule.rows or len(site.sources) != 1:
        return site
    (lookup, _), transposed_shape = _strip_views(site.use.operand)
    if transposed_shape or op_name(lookup) != "Embedding" or saved(lookup, "scale_grad_by_freq"):
        return site

    (name,) = site.sources
    if getattr(lookup.next_functions[0][0], "variable", None) is not parameters[name]:
        return site
    return replace(site, rule=Rule("embedding", partial(_apply_to_lookup, site.rule, lookup)), direct=True)


def _apply_to_lookup(rule: Rule, lookup: Node, use: Use, grad_output: Tensor) -> Gradient:
    """The `Rule.apply` for an operand ``embedding(index, table)``, which returns the table's gradients."""
    num_rows, width = shape_of(lookup.next_functions[0])
    index = saved(lookup, "indices").long().flatten().repeat(use.batch_size, 1)
    values = rule.apply(use, grad_output).dense().unflatten(2, (-1, width))
    values = values.to(index.device)  # the table's, from which the rows may have been moved

    padding_idx = saved(lookup, "padding_idx")
    if 0 <= padding_idx < num_rows:
        values.masked_fill_((index == padding_idx)[..., None], 0)
    return EmbeddingGradient(values, index, num_rows)


def _apply_to_table_row(rule: Rule, row: int, num_rows: int, use: Use, grad_output: Tensor) -> Gradient:
    """The `Rule.apply` for an operand ``table[row]``, which returns the gradients of the whole table."""
    values = rule.apply(use, grad_output).dense()[:, :, None]
    return EmbeddingGradient(values, torch.full((use.batch_size, 1), row, device=values.device), num_rows)


def _strip_views(edge: Edge) -> tuple[Edge, list[int]]:
    """Follow a tensor back through reshapes, casts and transposes of a matrix.

    Returns:
        The tensor that those start from, and the shape of the transposed matrix. The shape is empty if there
        was no transpose, or if the transposes cancel.
    """
    transposed_shape: list[int] = []
    while True:
        node, _ = edge
        if operation_of(node).propagate is not axes.reshape and not _is_trivial_expand(edge):
            shape = shape_of(edge)
            order = permutation(node, len(shape))
            if order is None:
                return edge, transposed_shape

            squeezed_order = [dim for dim, size in zip(order, shape, strict=True) if size != 1]
            if squeezed_order != sorted(squeezed_order):  # moving a dimension of size 1 is only a reshape
                squeezed_shape = [size for size in shape if size != 1]
                if len(squeezed_shape) == 2 and not transposed_shape:
                    transposed_shape = squeezed_shape
                elif squeezed_shape == transposed_shape[::-1]:
                    transposed_shape = []
                else:
                    return edge, transposed_shape
        edge = node.next_functions[0]


def _is_plain_transpose(transposed_shape: list[int], use: Use) -> bool:
    """Whether the operand is the transposed matrix itself, as in ``w.T``, and not ``w.T.reshape(4, 4)``."""
    return transposed_shape == list(shape_of(use.operand)[-2:])


def _is_trivial_expand(edge: Edge) -> bool:
    """Whether a tensor comes from an ``expand`` that adds no elements."""
    node, _ = edge
    return op_name(node) == "Expand" and shape_of(edge).numel() == shape_of(node.next_functions[0]).numel()
