"""Read the index tensors that operations saved, as NumPy arrays on the host.

To know which example each row of ``x`` in ``x[index]`` belongs to, one needs the values of ``index``. Reading
them is costly in two ways: it may recompute a checkpointed block, and it synchronises with an accelerator. So
each node's indices are read once, and those of a whole graph in one copy.
"""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.core.compat import saved, saves_tensor
from infometric.core.graph import Node
from infometric.core.transfer import to_host


class Indices:
    """A lazy cache of the indices that the nodes of one graph saved.

    Args:
        prefetch: The nodes whose indices will probably be needed. The first read copies theirs too.
    """

    def __init__(self, prefetch: Iterable[Node]) -> None:
        self._prefetch = prefetch
        self._arrays: dict[Node, list[NDArray[Any] | None]] = {}

    def of(self, node: Node) -> list[NDArray[Any] | None]:
        """A node's integer indices and boolean masks, with None for each dimension that is not indexed."""
        if node not in self._arrays:
            self._read(dict.fromkeys([node, *self._prefetch]))
            self._prefetch = ()
        return self._arrays[node]

    def only(self, node: Node) -> NDArray[Any]:
        """The index of a node that has exactly one."""
        (index,) = self.of(node)
        assert index is not None
        return index

    def _read(self, nodes: Iterable[Node]) -> None:
        indices_by_node = {node: _saved_indices(node) for node in nodes}
        tensors = [index for indices in indices_by_node.values() for index in indices if index is not None]
        host_copies = iter(to_host([tensor.long() for tensor in tensors]))

        for node, indices in indices_by_node.items():
            self._arrays[node] = [
                None if index is None else _to_numpy(next(host_copies), index.dtype) for index in indices
            ]


def _saved_indices(node: Node) -> list[Tensor | None]:
    for name in ("indices", "index", "offs"):
        if saves_tensor(node, name):
            indices = saved(node, name)
            break
    else:
        indices = node.offs  # the fallback of transformers for ``grouped_mm`` keeps them on its context
    return [indices] if isinstance(indices, Tensor) else list(indices)


def _to_numpy(host_copy: Tensor, original_dtype: torch.dtype) -> NDArray[Any]:
    is_mask = original_dtype in (torch.bool, torch.uint8)
    return host_copy.bool().numpy() if is_mask else host_copy.numpy()
