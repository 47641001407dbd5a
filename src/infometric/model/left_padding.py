"""Ways to run a batch that is padded on the left, so that the padding does not change its outputs.

Padding before a text moves its tokens to later positions, and passes through a recurrent model's state.
Padding after it does neither. But some models read their last position, and need the padding where it is.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any, Self

import torch
from torch import Tensor

from infometric.model.batches import select_examples, with_entries
from infometric.model.conventions import ModelConventions
from infometric.model.examples import entries_of
from infometric.model.roles import (
    ANSWER_KEYS,
    IGNORE_INDEX,
    LABEL_KEYS,
    SHIFTED_LABELS_KEY,
    are_class_indices,
    tensor_at,
)

_DECODER_MASK = "decoder_attention_mask"
_MAX_GUESSES = 16  # enough for any four entries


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
        return with_entries(self.batch, rotated)

    def with_position_ids(self) -> Any:
        """The batch with positions that skip the padding, as text generation passes them."""
        if not isinstance(self.batch, Mapping) or "position_ids" in self.batch:
            return self.as_given()
        positions = ((self._mask != 0).cumsum(1) - 1).clamp_min(0)
        return with_entries(self.batch, self._per_token_entries() | {"position_ids": positions})

    def as_given(self) -> Any:
        """The batch with its tokens where they are."""
        return with_entries(self.batch, self._per_token_entries())

    def unpadded(self) -> Any:
        """A batch of one row, without the padding at its start."""
        start = int(self._padding)
        return with_entries(
            self.batch, {key: value[:, start:] for key, value in self._per_token_entries().items()}
        )

    def test_rows(self) -> Iterator[Self]:
        """The rows that start with padding and predict something, from the most padded to the least."""
        predicts = (self._mask != 0).sum(1).cpu() > int(self.conventions.is_causal)
        for key, value in self._per_token_entries().items():
            if key in self.label_keys and value.ndim == 2 and are_class_indices(value):
                predicts &= (value != IGNORE_INDEX).any(1).cpu()
        padding = self._padding.cpu() * predicts
        for index in padding.argsort(descending=True)[: int(padding.count_nonzero())].tolist():
            yield replace(self, batch=select_examples(self.batch, [index], len(padding), axis=0))

    def readings_of_integers(self) -> Iterator[tuple[Self, Any]]:
        """A row with and without its padding, for each guess at which `index_keys` do hold indices.

        Indices move with their tokens. Other integers are the same in both, but are kept within the shorter
        row in case the guess is wrong: on a GPU, an index out of range ends the process.
        """
        start, end = int(self._padding), self._mask.shape[1]

        def moved(value: Any) -> Any:
            return _map_integers(value, lambda x: x.where((x < start) | (x > end), x - start))

        def in_range(value: Any) -> Any:
            return _map_integers(value, lambda x: x.where(x > end, x.clamp_max(end - start - 1)))

        entries = {key: self.batch[key] for key in self.index_keys()}
        guesses = (keys for count in range(len(entries) + 1) for keys in combinations(entries, count))
        for indices in islice(guesses, _MAX_GUESSES):
            others = {key: in_range(value) for key, value in entries.items() if key not in indices}
            row = replace(self, batch=with_entries(self.batch, others))
            yield row, with_entries(row.unpadded(), {key: moved(entries[key]) for key in indices})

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
        return replace(self, batch=with_entries(self.batch, dict.fromkeys(keys)))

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


@dataclass(frozen=True)
class LeftPaddedTargets(LeftPadded):
    """The same for the targets of an encoder-decoder, which a collator pads on the side of the inputs."""

    @classmethod
    def find(cls, batch: Mapping[str, Any], conventions: ModelConventions) -> Self | None:
        """The batch, if some of its targets start with padding."""
        if not conventions.is_encoder_decoder:
            return None
        mask = tensor_at(batch, _DECODER_MASK)
        labels = tensor_at(batch, "labels")
        if mask is None and labels is not None and labels.ndim == 2 and are_class_indices(labels):
            mask = labels != IGNORE_INDEX
        if mask is None or mask.ndim != 2 or not mask.numel() or mask[:, 0].all():
            return None
        found = cls(batch, _DECODER_MASK, (*LABEL_KEYS, SHIFTED_LABELS_KEY), conventions)
        # The user's code may give the decoder other tokens, where the labels only leave out a prompt.
        shapes = [getattr(found.batch[key], "shape", None) for key in found.index_keys()]
        may_be_prompt = mask.shape in shapes and batch.keys().isdisjoint((_DECODER_MASK, "decoder_input_ids"))
        return found if found._padding.any() and not may_be_prompt else None

    def with_position_ids(self) -> Any:
        """The batch as it is, since a decoder takes no positions."""
        return self.as_given()

    def index_keys(self) -> list[str | int]:
        """The other entries that hold integers, except for the encoder's."""
        encoder_keys = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
        return [key for key in super().index_keys() if key not in encoder_keys]

    @property
    def _mask(self) -> Tensor:
        if (mask := tensor_at(self.batch, _DECODER_MASK)) is not None:
            return mask
        is_real: Tensor = self.batch["labels"] != IGNORE_INDEX
        ids = tensor_at(self.batch, "decoder_input_ids")
        if ids is None or ids.shape != is_real.shape:
            return is_real
        # A token without a label is still an input, unless the decoder gets padding in its place.
        is_input = ids[:, 1:].to(is_real.device) != self._pad_token_id
        return is_real | torch.nn.functional.pad(is_input, (0, 1))

    @property
    def _pad_token_id(self) -> int:
        pad_token_id = self.conventions.pad_token_id
        return IGNORE_INDEX if pad_token_id is None else pad_token_id

    def _per_token_entries(self) -> dict[Any, Tensor]:
        shape = self._mask.shape
        entries = {
            key: value
            for key, value in self.batch.items()
            if (key in self.label_keys or key.startswith("decoder_"))
            and isinstance(value, Tensor)
            and value.shape[:2] == shape
        }
        if (ids := entries.get("decoder_input_ids")) is not None:
            # Inputs that were made by shifting the labels have their start token before the padding.
            is_first = torch.arange(shape[1], device=ids.device) == self._padding.to(ids.device)[:, None]
            entries["decoder_input_ids"] = ids[:, :1].where(is_first & (ids == self._pad_token_id), ids)
        return entries


def with_first_tokens_masked_and_cut(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """An example of several texts, ``(1, N, T)``, with its first tokens as padding, and without them."""
    mask = batch["attention_mask"].clone()
    mask[..., 0] = 0
    masked = with_entries(batch, {"attention_mask": mask})
    per_token = [key for key, value in batch.items() if getattr(value, "shape", ())[:3] == mask.shape]
    return masked, with_entries(batch, {key: batch[key][:, :, 1:] for key in per_token})


def _holds_integers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(item) is int for item in value)
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _map_integers(value: Tensor | list[int], function: Callable[[Tensor], Tensor]) -> Tensor | list[int]:
    if isinstance(value, list):
        return function(torch.tensor(value, device="cpu")).tolist()
    return function(value.long()).to(value.dtype)
