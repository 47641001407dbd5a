"""Batches that have a tokenizer's output as one of their items, such as ``(encoding, labels)``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from infometric.model.batches import in_class_of, with_entries
from infometric.model.examples import entries_of
from infometric.model.roles import LABEL_KEYS, tensor_at, tokens_key


def encoding_keys(batch: Any) -> list[Any]:
    """The keys or indices of a batch's items that are encodings; none if the batch is one itself."""
    if not isinstance(batch, Mapping | tuple | list) or _is_encoding(batch):
        return []
    return [key for key, item in entries_of(batch) if _is_encoding(item)]


@dataclass(frozen=True)
class NestedEncoding:
    """Views a batch as its encoding at ``key``, with the other items as further entries."""

    batch: Any
    key: Any

    def joined(self) -> dict[str, Any]:
        """The encoding's entries and the batch's other items, in one mapping."""
        return {**self.batch[self.key], **{name: self.batch[key] for name, key in self._outer_keys().items()}}

    def restore(self, joined: Mapping[str, Any]) -> Any:
        """A mapping like `joined`, in the form of the batch."""
        outer_keys = self._outer_keys()
        encoding = {name: value for name, value in joined.items() if name not in outer_keys}
        items = {key: joined[name] for name, key in outer_keys.items()}
        return with_entries(self.batch, items | {self.key: in_class_of(self.batch[self.key], encoding)})

    def _outer_keys(self) -> dict[str, Any]:
        """The key of each of the other items, by its name in `joined`."""
        keys: dict[str, Any] = {}
        for key, item in entries_of(self.batch):
            is_labels = key in (1, *LABEL_KEYS) and isinstance(item, Tensor)
            if is_labels and "labels" not in keys and "labels" not in self.batch[self.key]:
                keys["labels"] = key
            elif key != self.key:
                keys[f"batch[{key!r}]"] = key
        return keys


def _is_encoding(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    return tensor_at(item, tokens_key(item)) is not None or tensor_at(item, "attention_mask") is not None
