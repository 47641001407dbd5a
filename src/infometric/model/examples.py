"""Turn examples whose numbers of tokens differ into batches, as a trainer's collator would.

An *example* is what a tokenized data set yields: a list of token ids, a tuple that starts with one, or a
mapping with ``input_ids``. Its entries have no axis of examples.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from infometric.core.errors import DataError
from infometric.model.roles import IGNORE_INDEX, LABEL_KEYS, SHIFTED_LABELS_KEY, are_class_indices, tokens_key

_MASKS = {
    "input_ids": "attention_mask",
    "inputs_embeds": "attention_mask",
    "decoder_input_ids": "decoder_attention_mask",
}


@dataclass(frozen=True)
class Examples:
    """A batch that is not yet collated, because how to pad it depends on the model."""

    items: Sequence[Any]


def tokens_of(example: Any) -> Any:
    """The entry of an example that would be its tokens."""
    if isinstance(example, Mapping):
        return example.get(tokens_key(example))
    is_token_list = isinstance(example, list) and all(isinstance(item, Integral) for item in example)
    if isinstance(example, tuple | list) and example and not is_token_list:
        return example[0]
    return example


def entries_of(example: Any) -> list[tuple[Any, Any]]:
    """The keys or indices of a mapping or tuple, with their values. Anything else has the one key None."""
    if isinstance(example, Mapping):
        return list(example.items())
    return list(enumerate(example)) if isinstance(example, tuple | list) else [(None, example)]


def is_token_sequence(value: Any) -> bool:
    """Whether a value is a list or vector of integers."""
    if isinstance(value, list):
        return all(isinstance(item, Integral) for item in value)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return isinstance(value, Tensor) and value.ndim == 1 and value.dtype in (torch.int32, torch.int64)


def rows_of_columns(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The examples of a mapping with a row for each in every entry, as a tokenizer returns it."""
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The entries differ in length: {lengths}.\nGive one row per example in each.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def with_tensors(example: Any) -> Any:
    """An example with tensors in place of its arrays and lists of numbers."""
    if isinstance(example, Mapping):
        return {key: _as_tensor(value) for key, value in example.items() if value is not None}
    if tokens_of(example) is example:
        return _as_tensor(example)
    return [_as_tensor(item) for item in example]


def stack_by_shape(examples: Sequence[Any], in_order: bool = False) -> Iterator[Any]:
    """One batch for each set of examples with equal shapes. These need no padding, so they suit any model.

    With ``in_order``, only neighbours share a batch.
    """

    def shapes_of(example: Any) -> Hashable:
        return tuple((key, getattr(value, "shape", None)) for key, value in entries_of(example))

    groups: dict[Hashable, list[Any]] = defaultdict(list)
    for number, (shapes, neighbours) in enumerate(groupby(examples, shapes_of)):
        groups[number if in_order else shapes] += neighbours

    for group in groups.values():
        columns = {
            key: _stack([dict(entries_of(row))[key] for row in group]) for key, _ in entries_of(group[0])
        }
        if isinstance(group[0], Tensor):
            yield columns[None]
        else:
            yield columns if isinstance(group[0], Mapping) else list(columns.values())


def split_by_size(examples: Sequence[Any], max_tokens: int, in_order: bool) -> Iterator[Sequence[Any]]:
    """Groups of examples with at most ``max_tokens`` when padded, so that they fit where the batch did."""
    if len(examples) * max(len(tokens_of(example)) for example in examples) <= max_tokens:
        yield examples
        return
    remaining = examples if in_order else sorted(examples, key=lambda example: -len(tokens_of(example)))
    while remaining:
        count = max(1, max_tokens // max(len(tokens_of(example)) for example in remaining))
        yield remaining[:count]
        remaining = remaining[count:]


def can_be_padded(examples: Sequence[Any]) -> bool:
    """Whether examples are mappings that differ only in the lengths of their tokens and labels."""
    first = examples[0]
    if not all(isinstance(example, Mapping) and example.keys() == first.keys() for example in examples):
        return False

    for key in first:
        shapes = [getattr(example[key], "shape", ()) for example in examples]
        if len(set(shapes)) == 1:
            continue
        has_own_length = key in LABEL_KEYS or key.startswith("decoder_")
        follows_tokens = all(
            shape[:1] == tokens_of(example).shape[:1] for shape, example in zip(shapes, examples, strict=True)
        )
        if not (has_own_length or follows_tokens) or len({(len(shape), *shape[1:]) for shape in shapes}) > 1:
            return False
    return True


def pad(examples: Sequence[Mapping[str, Any]], pad_token_id: int) -> dict[str, Any]:
    """One batch of examples that `can_be_padded`, with the padding on the right and an attention mask."""
    columns = {key: [example[key] for example in examples] for key in examples[0]}
    for key, mask_key in _MASKS.items():
        if key in columns and mask_key not in columns:
            columns[mask_key] = [ids.new_ones(len(ids), dtype=torch.long) for ids in columns[key]]

    batch = {}
    for key, values in columns.items():
        if len({getattr(value, "shape", None) for value in values}) == 1:
            batch[key] = _stack(values)
            continue
        fill = pad_token_id if key.endswith("input_ids") else 0
        if key in (*LABEL_KEYS, SHIFTED_LABELS_KEY) and are_class_indices(values[0]):
            fill = IGNORE_INDEX
        batch[key] = pad_sequence(values, batch_first=True, padding_value=fill)
    return batch


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, list | np.ndarray):
        return value
    try:
        tensor = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):  # such as a chat's messages
        return value
    return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()


def _stack(values: list[Any]) -> Any:
    return default_collate(values) if isinstance(values[0], Tensor | np.number | int | float) else values
