"""Move batches, and take examples out of them, whatever they are nested in."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def copy_to(batch: Any, device: torch.device | None) -> Any:
    """A copy on ``device`` or where it is, so that a model that writes to its input leaves the data alone."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        movable = hasattr(leaf, "to") and not isinstance(leaf, torch.nn.Module)  # as a batch of graphs is
        return copy.copy(leaf).to(device) if movable else leaf

    return _map(move, batch)


def inputs_of(batch: Any) -> Any:
    """What goes to the model: a tuple's or list's first item, or else the whole batch."""
    paired = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return batch[0] if paired and len(batch) else batch


def select_examples(batch: Any, picks: Iterable[int], examples: int, axis: int) -> Any:
    """The examples ``picks`` of a batch. This is a guess from sizes, so check what the model makes of it.

    Args:
        batch: Tensors, arrays and lists of plain values, in any containers.
        picks: The examples to take, in order.
        examples: How many the batch has.
        axis: The axis to split where both of a tensor's leading two have that size.
    """
    index = np.fromiter(picks, np.int64)
    index_on = cache(torch.from_numpy(index).to)  # each copy waits for an accelerator

    def split(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [leaf[pick] for pick in index] if len(leaf) == examples else leaf
        for candidate in (axis, 1 - axis):
            if isinstance(leaf, Tensor | np.ndarray) and leaf.shape[candidate:][:1] == (examples,):
                if isinstance(leaf, np.ndarray):
                    return leaf.take(index, candidate)
                return leaf.index_select(candidate, index_on(leaf.device))
        return leaf

    return _map(split, batch)


def batch_signature(batch: Any) -> str | None:
    """What batches must share to be concatenated; None unless this one holds only tensors of one length."""
    lengths = {
        len(leaf) if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.ndim else 0
        for leaf in _leaves(batch)
    }
    if len(lengths) != 1 or 0 in lengths:
        return None
    return repr(_map(lambda leaf: (leaf.shape[1:], leaf.dtype, leaf.device), batch))


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Batches of one form as one, along axis 0."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*map(_leaves, batches), strict=True)
    return _map(lambda _: torch.cat(next(columns)), batches[0])


def tensors_in(batch: Any) -> list[Tensor]:
    """Every tensor of a batch."""
    return [leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor)]


def lengths_in(batch: Any) -> list[int]:
    """The length of every tensor, array and list of plain values in a batch."""
    leaves = (leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor | np.ndarray | list))
    return [len(leaf) for leaf in leaves if getattr(leaf, "ndim", 1)]


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return leaves


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``function`` to each leaf. A list of strings or numbers is one leaf, and None is none."""
    if isinstance(tree, Tensor):  # the usual leaf, ahead of the slower tests
        return function(tree)
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        items = {key: _map(function, value) for key, value in tree.items()}
        if not isinstance(tree, MutableMapping):
            return items
        clone = copy.copy(tree)  # of the same class, for those who read batch.input_ids
        for key, value in items.items():
            clone[key] = value
        return clone
    if isinstance(tree, list) and all(isinstance(item, str | int | float) for item in tree):
        return function(tree)
    if isinstance(tree, list | tuple):
        parts = [_map(function, item) for item in tree]
        if isinstance(tree, PackedSequence):
            parts[1] = tree.batch_sizes  # these stay on the CPU
        return getattr(type(tree), "_make", type(tree))(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, _map(function, getattr(tree, field.name)))
        return record
    return function(tree)
