"""Find the linear maps that read the same rows, so that KFAC multiplies those once and keeps one sum of them.

Attention's queries, keys and values read one tensor, and so do the two projections of a gated MLP. But each
map counts only the positions that have a gradient: where only the last token is scored, the last layer's
queries count that token, and its keys count them all. So which maps agree is decided for each batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from infometric.accumulate.kfac_positions import counted_rows
from infometric.core.transfer import to_host
from infometric.engine.gradients import LinearGradient
from infometric.engine.linear_maps import LinearMap, flatten_to_rows
from infometric.engine.powers import view_key

Readers = tuple[LinearMap, ...]


class SharedInput(NamedTuple):
    """The input of one or more maps, the ``readers``: ``rows (G, N, features)``, of which ``counted`` count.

    The other rows are zero.
    """

    readers: Readers
    rows: Tensor
    counted: int


def distinct_inputs(
    gradients: Mapping[LinearMap, LinearGradient], masks: Mapping[LinearMap, Tensor]
) -> Iterator[SharedInput]:
    """The maps' inputs, once for all that count the same positions of the same memory.

    Comparing the ``masks (N,)`` takes one host synchronisation. An input without any position is left out.
    """
    readers_by_input = defaultdict(list)
    for layer, host_mask in zip(masks, to_host(list(masks.values())), strict=True):
        positions = host_mask.numpy().tobytes()
        readers_by_input[view_key(gradients[layer].input), layer.has_bias, positions].append(layer)

    for (_, _, positions), readers in readers_by_input.items():
        count = positions.count(True)
        if not count:
            continue
        rows = flatten_to_rows(gradients[readers[0]].input)
        if count < len(positions):
            rows = counted_rows(rows, masks[readers[0]])
        yield SharedInput(tuple(readers), rows, count)


def assign_sums(readers: Sequence[LinearMap], existing: Iterable[Readers]) -> list[Readers]:
    """Split the readers of one input into groups that each have a sum, given the groups that have one so far.

    A map that shares a sum already joins no new group, or the sums could grow in number with every batch.
    """
    groups = []
    remaining = set(readers)
    already_sharing: set[LinearMap] = set()
    for group in existing:
        if len(group) > 1:
            already_sharing.update(group)
            if remaining.issuperset(group):
                groups.append(group)
                remaining.difference_update(group)

    groups += [(layer,) for layer in readers if layer in remaining and layer in already_sharing]
    if new_group := tuple(layer for layer in readers if layer not in already_sharing):
        groups.append(new_group)
    return groups
