"""Copy, split, join and measure batches, whatever containers their tensors are nested in."""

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
    """Copy a batch to ``device``, so that a model that writes to its input leaves the user's data alone.

    With None for the device, each copy stays on the device of its original.
    """

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if hasattr(leaf, "to") and not isinstance(leaf, torch.nn.Module):  # such as a batch of graphs
            return copy.copy(leaf).to(device)
        return leaf

    return _map_leaves(copy_leaf, batch)


def inputs_of(batch: Any) -> Any:
    """The model's input: the first item of a tuple or list, or else the whole batch."""
    has_items = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return batch[0] if has_items and len(batch) else batch


def with_entries(batch: Any, entries: Mapping[Any, Any]) -> Any:
    """A mapping, tuple or list of the same class, with some entries replaced or added."""
    if isinstance(batch, tuple | list):
        items = [entries.get(index, item) for index, item in enumerate(batch)]
        return getattr(type(batch), "_make", type(batch))(items)
    return in_class_of(batch, {**batch, **entries})


def in_class_of(batch: Mapping[str, Any], entries: dict[str, Any]) -> Mapping[str, Any]:
    """Entries in a mapping with the class and attributes of ``batch``."""
    if not isinstance(batch, MutableMapping):
        return entries
    clone = copy.copy(batch)
    clone.clear()
    clone.update(entries)
    return clone


def select_examples(batch: Any, indices: Iterable[int], batch_size: int, axis: int) -> Any:
    """Take some examples out of a batch.

    Which axis holds the examples is guessed from sizes, so the caller must check the model's output on them.

    Args:
        batch: Tensors, arrays and lists of plain values, in any containers.
        indices: The examples to take, in order.
        batch_size: How many examples the batch has.
        axis: The axis to try first, 0 or 1. If its size is not ``batch_size``, the other one is tried.
    """
    index = np.fromiter(indices, np.int64)
    index_on = cache(torch.from_numpy(index).to)  # each copy to an accelerator is a host synchronisation

    def select_from(leaf: Any) -> Any:
        if isinstance(leaf, list) and len(leaf) == batch_size:
            return [leaf[example] for example in index]
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf

        for candidate in (axis, 1 - axis):
            if leaf.ndim > candidate and leaf.shape[candidate] == batch_size:
                if isinstance(leaf, np.ndarray):
                    return leaf.take(index, candidate)
                return leaf.index_select(candidate, index_on(leaf.device))
        return leaf

    return _map_leaves(select_from, batch)


def batch_signature(batch: Any) -> str | None:
    """The structure, shapes, dtypes and devices that batches must share to be concatenated.

    It is None for a batch that cannot be: one that holds anything but dense tensors of one non-zero length.
    """
    lengths = set()
    for leaf in _leaves(batch):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or not leaf.ndim:
            return None
        lengths.add(len(leaf))
    if len(lengths) != 1 or 0 in lengths:
        return None
    return repr(_map_leaves(lambda leaf: (leaf.shape[1:], leaf.dtype, leaf.device), batch))


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Concatenate batches with the same `batch_signature` along axis 0."""
    if len(batches) == 1:
        return batches[0]
    corresponding_leaves = zip(*map(_leaves, batches), strict=True)
    return _map_leaves(lambda _: torch.cat(next(corresponding_leaves)), batches[0])


def tensors_in(batch: Any) -> list[Tensor]:
    """Every tensor of a batch."""
    return [leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor)]


def lengths_in(batch: Any) -> list[int]:
    """The length of every tensor, array and list of plain values in a batch. Scalars are left out."""
    lengths = []
    for leaf in _leaves(batch):
        if isinstance(leaf, list) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim):
            lengths.append(len(leaf))
    return lengths


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []

    def record(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    _map_leaves(record, tree)
    return leaves


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested containers with ``function`` applied to each leaf.

    A list of strings or numbers is a single leaf, and None is not a leaf.
    """
    if isinstance(tree, Tensor):  # the usual leaf, ahead of the slower tests
        return function(tree)
    if tree is None:
        return None

    if isinstance(tree, Mapping):
        entries = {key: _map_leaves(function, value) for key, value in tree.items()}
        if not isinstance(tree, MutableMapping):
            return entries
        clone = copy.copy(tree)  # of the same class, for code that reads batch.input_ids
        for key, value in entries.items():
            clone[key] = value
        return clone

    if isinstance(tree, list) and all(isinstance(item, str | int | float) for item in tree):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [_map_leaves(function, item) for item in tree]
        if isinstance(tree, PackedSequence):
            items[1] = tree.batch_sizes  # these must stay on the CPU
        rebuild = getattr(type(tree), "_make", type(tree))  # a named tuple takes an iterable in _make
        return rebuild(items)

    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            value = _map_leaves(function, getattr(tree, field.name))
            object.__setattr__(record, field.name, value)  # it may be frozen
        return record

    return function(tree)
