"""Turn the ``data`` argument of `infometric.fisher` and its relatives into an iterable of batches."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from infometric.core import compat
from infometric.core.errors import ArgumentError, DataError, check_count
from infometric.model.examples import Examples, entries_of, is_token_sequence, rows_of_columns, tokens_of
from infometric.model.text_batch import TOKENIZE_FIRST, is_untokenized, untokenized_error

DEFAULT_BATCH_SIZE = 32
_LOADER_OPTIONS = (
    *("batch_size", "collate_fn", "drop_last", "generator", "pin_memory"),
    *("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout"),
)


@dataclass(frozen=True)
class Source:
    """Batches, with what is known about them before they are read.

    Attributes:
        replayable: Whether they can be read more than once.
        length: Their number, if it is known.
        batch_first: Whether the examples are known to be on axis 0, because the data was split here.
    """

    batches: Iterable[Any]
    replayable: bool
    length: int | None
    batch_first: bool = False


def as_source(data: Any, batch_size: int | None = None, has_forward: bool = True) -> Source:
    """Take an iterable of batches as it is, or split a whole tensor, mapping or Dataset into batches.

    A list of tokenized examples is split too, unless the user's ``forward`` may take each as a batch.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)

    if _holds_examples(data, batch_size, has_forward):
        batches: Iterable[Any] | None = _split_examples(data, batch_size or DEFAULT_BATCH_SIZE)
    else:
        batches = _split(data, batch_size or DEFAULT_BATCH_SIZE)
    was_split = batches is not None
    if batches is None:
        _check_ready_made(data, batch_size)
        batches = _without_repeats(data)

    underlying = getattr(batches, "dataset", batches)  # a DataLoader can be read as often as its dataset
    replayable = not isinstance(underlying, Iterator)
    return Source(batches, replayable, _length(batches), batch_first=was_split)


def _split(data: Any, batch_size: int) -> Iterable[Any] | None:
    """The batches of a whole tensor, mapping or Dataset; None for anything else."""
    if isinstance(data, Tensor | np.ndarray):
        return torch.split(_as_tensor(data, "data"), batch_size)
    if isinstance(data, Mapping):
        tokens = data.get("input_ids")
        if isinstance(tokens, list) and tokens and is_token_sequence(tokens[0]):
            return _split_examples(rows_of_columns(data), batch_size)
        return _split_columns(data, batch_size)
    if isinstance(data, Dataset) or type(data).__module__.startswith("datasets."):
        return DataLoader(data, batch_size, collate_fn=_collate)
    return None


def _holds_examples(data: Any, batch_size: int | None, has_forward: bool) -> bool:
    """Whether data is a list of tokenized examples, and not of batches."""
    if not isinstance(data, list | tuple) or not data:
        return False
    tokens = tokens_of(data[0])
    may_be_rows = isinstance(data[0], list) and tokens is not data[0]
    if may_be_rows or not is_token_sequence(tokens) or not len(tokens):
        return False
    if batch_size is not None:
        return not _looks_like_inputs_and_labels(data)
    return isinstance(tokens, list) and not has_forward


def _split_examples(examples: Sequence[Any], batch_size: int) -> list[Examples]:
    return [Examples(examples[start : start + batch_size]) for start in range(0, len(examples), batch_size)]


def _needs_padding(examples: list[Any]) -> bool:
    """Whether examples are tokenized, and have lists or unequal shapes, which torch would collate wrongly."""
    first = examples[0]
    if not is_token_sequence(tokens_of(first)):
        return False
    if isinstance(tokens_of(first), list):
        return True
    rows = [[value for _, value in entries_of(example)] for example in examples]
    has_number_list = any(isinstance(value, list) and is_token_sequence(value) for value in rows[0])
    shapes = {tuple(getattr(value, "shape", None) for value in row) for row in rows}
    return has_number_list or len(shapes) > 1


def _collate(examples: list[Any]) -> Any:
    """Collate as torch does, and explain a failure on untokenized text, such as chats of unequal length."""
    if _needs_padding(examples):
        return Examples(examples)
    try:
        return default_collate(examples)
    except (RuntimeError, TypeError, KeyError) as error:
        if is_untokenized(examples[0]):
            raise untokenized_error() from error
        raise


def _without_repeats(batches: Any) -> Any:
    """A loader without the example that a DistributedSampler repeats to make the shards equally long."""
    sampler = batches.sampler if type(batches) is DataLoader else None
    if type(sampler) is not DistributedSampler:
        return batches
    own_examples = len(range(sampler.rank, len(batches.dataset), sampler.num_replicas))
    if own_examples >= len(sampler):
        return batches
    options = {name: getattr(batches, name) for name in _LOADER_OPTIONS}
    return DataLoader(batches.dataset, sampler=list(sampler)[:own_examples], **options)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _as_tensor(values: Tensor | np.ndarray, name: str) -> Tensor:
    """A tensor with one row for each example, and at least one row."""
    if isinstance(values, np.ndarray):
        if is_untokenized(values):
            raise untokenized_error()
        values = torch.tensor(np.ascontiguousarray(values), device="cpu")
    if values.ndim == 0 or len(values) == 0:
        raise DataError(f"{name} has no examples: its shape is {tuple(values.shape)}.\nGive at least one.")
    return values


def _split_columns(data: Mapping[str, Any], batch_size: int) -> list[dict[str, Tensor]]:
    for key, column in data.items():
        if not isinstance(column, Tensor | np.ndarray):
            remedy = 'Give tensors (a tokenizer does with return_tensors="pt"), or one ready batch as [data].'
            if is_untokenized(data):
                remedy += f" {TOKENIZE_FIRST}"
            raise DataError(
                f"data[{key!r}] is a {type(column).__name__}, which cannot be split into batches.\n{remedy}"
            )

    columns = {key: _as_tensor(column, f"data[{key!r}]") for key, column in data.items()}
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"The entries of data differ in length: {lengths}.\n"
            "Give one row per example in each, or one ready batch as [data]."
        )

    split_columns = [column.split(batch_size) for column in columns.values()]
    return [dict(zip(columns, tensors, strict=True)) for tensors in zip(*split_columns, strict=True)]


def _check_ready_made(data: Any, batch_size: int | None) -> None:
    """Refuse what is not an iterable of batches, and a batch size that would be ignored."""
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        remedy = "Give an iterable of batches, or a tensor, mapping or Dataset."
        if isinstance(data, str | bytes | os.PathLike):
            remedy += f" {TOKENIZE_FIRST}"
        raise DataError(f"data is a {type(data).__name__}.\n{remedy}")

    if _looks_like_inputs_and_labels(data):
        raise DataError(
            "data looks like (inputs, labels), but would be read as separate batches.\nPass [(X, y)] for one "
            "batch, or TensorDataset(X, y) to have it split. If these are two batches, pass them in a list."
        )

    if batch_size is not None:
        remedy = "Leave it out, or give a whole tensor, mapping or Dataset to be split."
        if isinstance(data, Sequence) and data and is_untokenized(data[0]):
            remedy += f" {TOKENIZE_FIRST}"
        raise ArgumentError(
            f"A {type(data).__name__} is read as ready-made batches, so batch_size has no effect.\n{remedy}"
        )


def _looks_like_inputs_and_labels(data: Iterable[Any]) -> bool:
    """Whether data seems to be ``(X, y)``, which would be read as two batches."""
    if not isinstance(data, tuple | list) or len(data) < 2:
        return False
    for item in data:
        if not isinstance(item, Tensor | np.ndarray) or item.shape[:1] != data[0].shape[:1]:
            return False

    # All have equally many rows. Batches would also agree in dtype and in their number of axes.
    if len({(item.ndim, item.dtype) for item in data}) > 1:
        return True
    return isinstance(data, tuple) and len(data) == 2 and not _are_consecutive_views(data)


def _are_consecutive_views(tensors: Iterable[Any]) -> bool:
    """Whether tensors are consecutive rows of one tensor, as ``split`` returns them."""
    for first, second in pairwise(tensors):
        if not isinstance(first, Tensor) or first.shape[1:] != second.shape[1:]:
            return False
        base = compat.view_base(first)
        if base is None or base is not compat.view_base(second):
            return False
        if second.storage_offset() != first.storage_offset() + len(first) * first.stride(0):
            return False
    return True
