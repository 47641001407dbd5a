"""Ways to run a batch that is padded on the left, so that the padding does not change its outputs.

Padding before a text moves its tokens to later positions, and passes through a recurrent model's state.
Padding after it does neither. But some models read their last position, and need the padding where it is.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from infometric.model.batches import select_examples
from infometric.model.conventions import ModelConventions
from infometric.model.examples import entries_of
from infometric.model.roles import (
    ANSWER_KEYS,
    IGNORE_INDEX,
    LABEL_KEYS,
    SHIFTED_LABELS_KEY,
    are_class_indices,
)


@dataclass(frozen=True)
class LeftPadded:
    """A batch of B rows of T tokens, some of which start with padding.

    Attributes:
        batch: A mapping, tuple or list.
        mask_key: The key or index of its attention mask, ``(B, T)``.
        label_keys: Those of its labels.
        conventions: The model's conventions.
        labels_follow_tokens: Whether labels ``(B, T)`` are the tokens', or have that shape by chance.
    """

    batch: Any
    mask_key: str | int
    label_keys: tuple[str | int, ...]
    conventions: ModelConventions
    labels_follow_tokens: bool = True

    @classmethod
    def of(cls, batch: Any, mask_key: str | int, labels_key: Any, conventions: ModelConventions) -> Self:
        """The batch with the labels that its kind of container has."""
        label_keys = (*LABEL_KEYS, SHIFTED_LABELS_KEY) if isinstance(batch, Mapping) else (labels_key,)
        return cls(batch, mask_key, label_keys, conventions)

    def padded_on_right(self) -> Any:
        """The batch with each row rotated, so that it starts with its first token."""
        entries = self._per_token_entries()
        examples, length = self._mask.shape
        rows = torch.arange(examples, device=self._mask.device)[:, None]
        columns = (torch.arange(length, device=self._mask.device) + self._padding[:, None]) % length
        rotated = {
            key: value[rows.to(value.device), columns.to(value.device)] for key, value in entries.items()
        }
        return _updated(self.batch, rotated)

    def with_position_ids(self) -> Any:
        """The batch with positions that skip the padding, as text generation passes them."""
        if not isinstance(self.batch, Mapping) or "position_ids" in self.batch:
            return self.as_given()
        positions = ((self._mask != 0).cumsum(1) - 1).clamp_min(0)
        return _updated(self.batch, self._per_token_entries() | {"position_ids": positions})

    def as_given(self) -> Any:
        """The batch with its tokens where they are."""
        return _updated(self.batch, self._per_token_entries())

    def unpadded(self) -> Any:
        """A batch of one row, without the padding at its start."""
        start = int(self._padding)
        return _updated(
            self.batch, {key: value[:, start:] for key, value in self._per_token_entries().items()}
        )

    def test_row(self) -> Self | None:
        """The row with the most padding at its start, of those that predict something, if there are any."""
        predicts = (self._mask != 0).sum(1).cpu() > int(self.conventions.is_causal)
        for key, value in self._per_token_entries().items():
            if key in self.label_keys and value.ndim == 2 and are_class_indices(value):
                predicts &= (value != IGNORE_INDEX).any(1).cpu()
        padding = self._padding.cpu() * predicts
        if not padding.any():
            return None
        row = select_examples(self.batch, [int(padding.argmax())], len(padding), axis=0)
        return replace(self, batch=row)

    def has_gaps(self) -> bool:
        """Whether some row has masked tokens between others."""
        is_real = self._mask != 0
        stretches = is_real[:, 0].int() + (is_real[:, 1:] > is_real[:, :-1]).sum(1)
        return bool(stretches.max() > 1)

    def index_keys(self) -> list[str | int]:
        """The other entries that hold integers. They may be indices of tokens, which would go stale."""
        known = {*self._per_token_entries(), *self.label_keys}
        return [
            key
            for key, value in entries_of(self.batch)
            if key not in known and not str(key).startswith("decoder_") and _holds_integers(value)
        ]

    def without(self, keys: list[str | int]) -> Self:
        """The batch with None in place of some entries."""
        return replace(self, batch=_updated(self.batch, dict.fromkeys(keys)))

    @property
    def _mask(self) -> Tensor:
        mask: Tensor = self.batch[self.mask_key]
        return mask

    @property
    def _padding(self) -> Tensor:
        """How many tokens of padding each row starts with, ``(B,)``."""
        return (self._mask != 0).int().argmax(1)

    def _per_token_entries(self) -> dict[Any, Tensor]:
        """The entries ``(B, T, ...)``. In the labels, nothing that the padding would predict counts."""
        mask = self._mask
        skips_labels = self.conventions.is_encoder_decoder or not self.labels_follow_tokens
        entries = {}
        for key, value in entries_of(self.batch):
            is_labels = key in self.label_keys
            if key == "position_ids" and isinstance(value, Tensor) and value.ndim < 3:
                value = value.expand(mask.shape)
            if key in ANSWER_KEYS and isinstance(value, list):
                value = torch.tensor(value, device="cpu")
            if not isinstance(value, Tensor) or value.shape[:2] != mask.shape:
                continue
            if str(key).startswith("decoder_") or (is_labels and skips_labels):
                continue

            if is_labels and value.ndim == 2 and are_class_indices(value):
                shift = self.conventions.shifts_labels and key != SHIFTED_LABELS_KEY
                padding = self._padding.to(value.device)[:, None]
                ignored = torch.arange(mask.shape[1], device=value.device) < padding + (padding > 0) * shift
                value = value.masked_fill(ignored, IGNORE_INDEX)
            entries[key] = value
        return entries


def _holds_integers(value: Any) -> bool:
    if isinstance(value, list):
        return any(type(item) is int for item in value)
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _updated(batch: Any, entries: Mapping[Any, Any]) -> Any:
    """A batch of the same class, with some entries replaced or added."""
    if isinstance(batch, tuple | list):
        items = [entries.get(index, item) for index, item in enumerate(batch)]
        return getattr(type(batch), "_make", type(batch))(items)
    clone = copy.copy(batch) if hasattr(batch, "update") else dict(batch)
    clone.update(entries)
    return clone
