"""The places where a shared tensor meets the examples, and the parameters behind each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.core.graph import (
    Edge,
    Node,
    normalize_dim,
    op_name,
    permutation,
    reverse_topological,
    shape_of,
)
from infometric.engine.gradients import EmbeddingGradient, Gradient
from infometric.engine.gradients.routed import RoutedGradient, keys_of
from infometric.engine.operations import known_of
from infometric.engine.ownership.axes import (
    Crossing,
    broadcast,
    grouped_product,
    matrix_product,
    reshape,
    side_of,
)
from infometric.engine.ownership.indices import Indices
from infometric.engine.ownership.moves import take
from infometric.engine.ownership.owners import NOBODY, Owners, Table, table_of
from infometric.engine.rules import Rule, Use, index_of, linear

_EXPERTS = 1024  # a longer stack is a table to look rows up in: going through its matrices would be slow


@dataclass(frozen=True)
class Site:
    """A use with its rule.

    Attributes:
        use: The operation and its shared operand.
        rule: How to differentiate it.
        sources: The parameters that the operand depends on.
        direct: Whether the rule gives the gradients of its one source, and not of a function of it.
        transposed: Whether they are those of its transpose.
    """

    use: Use
    rule: Rule
    sources: frozenset[str]
    direct: bool
    transposed: bool


class _Matrices(NamedTuple):
    """A stack of ``total`` matrices, by its ``name`` if it is a parameter, and which one each row meets."""

    name: str | None
    flipped: bool = False
    choices: Table | int = 0
    total: int = 1


class Weights:
    """What the tensors of a ``graph`` are to the parameters, whose nodes have these ``names``."""

    def __init__(
        self, graph: Sequence[tuple[Node, Mapping[int, Edge]]], names: Mapping[Node, str], indices: Indices
    ) -> None:
        self._graph, self._names, self._indices = graph, names, indices

    def is_weight(self, node: Node, slot: int) -> bool:
        """Whether an operand has a rule, and is a parameter or its matrices, at most cast or rearranged."""
        edge = node.next_functions[slot]
        if known_of(node).follow is grouped_product and len(shape_of(edge)) == 3:
            plain = self._stack(edge)[0] is not None
        else:
            plain = self._is_view(edge) or self.is_member(edge) or self._is_picked(node, slot)
        return plain and known_of(node).rule(node, slot) is not None

    def is_table(self, at: Crossing) -> bool:
        """Whether an operand is a weight, although its use would suit an activation too."""
        node, follow = at.node, known_of(at.node).follow
        if follow is take:
            index = index_of(node) if self._is_view(node.next_functions[0]) else None
            return index is not None and at.axis.index < index.ndim
        if follow is matrix_product:
            return at.axis.index != 1 + side_of(node, at.slot) and self._is_picked(node, at.slot)
        one_row = isinstance(at.axis, Owners) and len(at.axis.rows) == 1
        return one_row and follow is broadcast and self.is_weight(node, at.slot)

    def is_member(self, edge: Edge) -> bool:
        """Whether a tensor is one entry along a parameter's first axis, at most cast or rearranged."""
        return self._member(_behind_views(edge)[0]) is not None

    def site(self, use: Use, rule: Rule, routed: bool) -> Site | None:
        """The site of a use, in which each example may have ``routed`` any number of its rows."""
        edge, swapped = _behind_views(use.operand)
        member, shape = self._member(edge), shape_of((use.node, 0))
        if rule.rows and self._takes_rows(use, bool(member) or (routed and shape[0] == use.examples)):
            return self.by_rows(use, rule)
        if isinstance(use.axis, Owners) and rule.bilinear:  # padding would pass for pixels or tokens
            return None
        if edge[0] in self._names and (not swapped or (rule.apply is linear and _is_whole(swapped, use))):
            return Site(use, rule, frozenset([self._names[edge[0]]]), direct=True, transposed=bool(swapped))
        if member and member.name and len(shape_of(use.operand)) < 2:
            rule = Rule("embedding", partial(_as_row, rule, int(member.choices), member.total))
            return Site(use, rule, frozenset([member.name]), direct=True, transposed=False)
        return Site(use, rule, self._sources(use.operand), direct=False, transposed=False)

    def by_rows(self, use: Use, rule: Rule) -> Site:
        """The site of a matrix product whose rows are taken one by one."""
        grouped, shape = known_of(use.node).follow is grouped_product, shape_of((use.node, 0))
        left = not grouped and side_of(use.node, use.slot) == 0
        if grouped:
            ends = self._indices.only(use.node)
            groups = np.searchsorted(ends, np.arange(shape[0]), "right")
            matrices = _Matrices(*self._stack(use.operand), groups, len(ends))
        elif len(shape) == 3:
            picks, stack = self._indices.only(use.operand[0]), use.operand[0].next_functions[0]
            use, count = replace(use, operand=stack), shape_of(stack)[0]
            matrices = _Matrices(*self._stack(stack), picks[:, None] % count, count)
        else:
            edge, swapped = _behind_views(use.operand)
            matrices = self._member(edge) or _Matrices(self._names.get(edge[0]))
            plain = matrices.name and (not swapped or _is_whole(swapped, use))
            matrices = matrices._replace(flipped=bool(swapped)) if plain else _Matrices(None)
        name, flipped, choices, count = matrices
        owners = np.broadcast_to(table_of(use.axis, shape, use.examples), shape)
        owners = owners if len(shape) == 1 else owners[..., 0, :] if left else owners[..., 0]
        keys = keys_of(choices, np.where(choices < count, owners, NOBODY), use.examples)
        rule = replace(rule, apply=partial(_routed, rule, keys, count, left == flipped))
        sources = frozenset([name]) if name else self._sources(use.operand)
        return Site(replace(use, by_rows=True), rule, sources, direct=bool(name), transposed=False)

    def _takes_rows(self, use: Use, routed: bool) -> bool:
        if len(shape_of((use.node, 0))) == 3:
            return self._is_picked(use.node, use.slot)
        return routed or isinstance(use.axis, Owners) or known_of(use.node).follow is grouped_product

    def _is_view(self, edge: Edge) -> bool:
        return _behind_views(edge)[0][0] in self._names

    def _is_picked(self, node: Node, slot: int) -> bool:
        """Whether this is ``stack[choices]``, made for a stack of matrix products alone."""
        edge = node.next_functions[slot]
        return (
            op_name(node) in ("Bmm", "Baddbmm")
            and side_of(node, slot) >= 0
            and op_name(edge[0]) == "Index"
            and len(shape := shape_of(edge[0].next_functions[0])) == 3
            and shape[0] <= _EXPERTS
            and self._stack(edge[0].next_functions[0])[0] is not None
            and self._users[edge] == 1
            and [i is not None and i.ndim == 1 and i.dtype != bool for i in self._indices(edge[0])] == [True]
        )

    def _member(self, edge: Edge) -> _Matrices | None:
        """What ``parameter[number]`` is."""
        node, output = edge
        if op_name(node) not in ("Select", "Unbind"):
            return None
        (stack, swapped), shape = _behind_views(node.next_functions[0]), shape_of(node.next_functions[0])
        if swapped or stack[0] not in self._names or normalize_dim(node._saved_dim, len(shape)):
            return None
        number = normalize_dim(node._saved_index, shape[0]) if op_name(node) == "Select" else output
        return _Matrices(self._names[stack[0]], False, number, shape[0])

    def _stack(self, edge: Edge) -> tuple[str | None, bool]:
        """The parameter behind a stack of matrices if there is one, and whether each is transposed."""
        flipped = False
        while op_name(edge[0]) == "ToCopy" or permutation(edge[0], 3) == [0, 2, 1]:
            flipped ^= op_name(edge[0]) != "ToCopy"
            edge = edge[0].next_functions[0]
        edge, swapped = _behind_views(edge)
        return (None, False) if swapped or edge[0] not in self._names else (self._names[edge[0]], flipped)

    def _sources(self, edge: Edge) -> frozenset[str]:
        return frozenset(self._names[node] for node, _ in reverse_topological(edge[0]) if node in self._names)

    @cached_property
    def _users(self) -> Counter[Edge]:
        return Counter(edge for _, inputs in self._graph for edge in inputs.values())


def _routed(rule: Rule, keys: Table, count: int, transposed: bool, use: Use, gradient: Tensor) -> Gradient:
    assert rule.rows
    backward, forward = rule.rows(use, gradient)
    return RoutedGradient.of(
        backward.flatten(1, -2), forward.flatten(0, -2), transposed, keys, count, use.examples
    )


def _as_row(rule: Rule, number: int, count: int, use: Use, gradient: Tensor) -> Gradient:
    values = rule.apply(use, gradient).dense()[:, :, None]
    return EmbeddingGradient(values, torch.full((use.examples, 1), number, device=values.device), count)


def _behind_views(edge: Edge) -> tuple[Edge, list[int]]:
    """The tensor that this one is a reshape of, or of whose transpose; then also that one's shape."""
    swapped: list[int] = []
    while True:
        node = edge[0]
        if known_of(node).follow is not reshape and not _expands_nothing(edge):
            shape = shape_of(edge)
            if (order := permutation(node, len(shape))) is None:
                return edge, swapped
            long = [source for source, size in zip(order, shape, strict=True) if size != 1]
            if long != sorted(long):
                if len(long) > 2 or (swapped and swapped[::-1] != _long_axes(edge)):
                    return edge, swapped
                swapped = [] if swapped else _long_axes(edge)
        edge = node.next_functions[0]


def _is_whole(swapped: list[int], use: Use) -> bool:
    """Whether what was transposed is the matrix that is used, and not another arrangement of its numbers."""
    return swapped == list(shape_of(use.operand)[-2:])


def _expands_nothing(edge: Edge) -> bool:
    node = edge[0]
    return op_name(node) == "Expand" and shape_of(edge).numel() == shape_of(node.next_functions[0]).numel()


def _long_axes(edge: Edge) -> list[int]:
    return [size for size in shape_of(edge) if size != 1]
