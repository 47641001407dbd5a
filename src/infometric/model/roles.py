"""Identify the items of a batch: the tokens, the attention mask, the answer mask and the labels.

A mapping is read by the names that Hugging Face's tools use. A tuple has no names, so its items are told
apart by their shapes and values. `position_masks` uses the result to decide which output positions count.

Shapes are for a batch of B examples of T tokens each. A *position* is an index along the output's axis 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from infometric.data.token_ids import IGNORE_INDEX as IGNORE_INDEX
from infometric.model.batches import inputs_of

SHIFTED_LABELS_KEY = "shift_labels"  # labels that are already aligned with a causal model's outputs
LABEL_KEYS = ("labels", "label", "label_ids")
ANSWER_KEYS = ("completion_mask", "assistant_masks")


@dataclass(frozen=True)
class BatchRoles:
    """The items of a batch, by their role. Any of them may be missing.

    Attributes:
        tokens: The model's input, or a mapping's token ids or embeddings, ``(B, T, ...)``.
        attention_mask: Which tokens are not padding, ``(B, T)``.
        answer_mask: Which tokens the model is to predict, as fine-tuning tools mark them, ``(B, T)``.
        labels_key: The key or index of the labels in the batch.
        unexplained_masks: The indices of a tuple's items that look like masks, but not like padding.
        binary_items: A tuple's items that have a zero or a one for each token, by index, as masks on the CPU.
        attention_key: The key or index of the attention mask in the batch.
    """

    tokens: Tensor | None = None
    attention_mask: Tensor | None = None
    answer_mask: Tensor | None = None
    labels_key: str | int | None = None
    unexplained_masks: tuple[int, ...] = ()
    binary_items: Mapping[int, Tensor] = field(default_factory=dict)
    attention_key: str | int | None = None

    @classmethod
    def of_mapping(cls, batch: Mapping[str, Any], attention_key: str) -> Self:
        """Read a mapping by the names that Hugging Face's tools use."""
        answer_mask = None
        for key in ANSWER_KEYS:
            if batch.get(key) is not None:
                marked = torch.as_tensor(batch[key], device="cpu") != 0
                answer_mask = marked if answer_mask is None else answer_mask & marked

        label_keys = (key for key in (SHIFTED_LABELS_KEY, *LABEL_KEYS) if batch.get(key) is not None)
        return cls(
            tokens=tensor_at(batch, tokens_key(batch)),
            attention_mask=tensor_at(batch, attention_key),
            answer_mask=answer_mask,
            labels_key=next(label_keys, None),
            attention_key=attention_key,
        )

    @classmethod
    def of_tuple(cls, batch: Any, may_have_binary_labels: bool, pad_token_id: int | None) -> Self:
        """Read a tuple as ``(inputs, labels)``, unless an item is clearly a mask: ``(ids, mask, labels)``.

        Args:
            batch: A tuple or list, or the model's input alone.
            may_have_binary_labels: Whether a zero or one for each token could be this model's labels.
            pad_token_id: The token that pads the model's inputs, if known.
        """
        tokens = inputs_of(batch)
        indices = [] if tokens is batch else list(range(1, len(batch)))  # of the items after the input
        default_labels_key = 1 if indices else None
        if isinstance(tokens, Mapping):  # as in (encoding, labels)
            attention_mask = tensor_at(tokens, "attention_mask")
            return cls(tensor_at(tokens, tokens_key(tokens)), attention_mask, labels_key=default_labels_key)
        if not isinstance(tokens, Tensor):
            return cls(labels_key=default_labels_key)

        masks = _find_masks(batch, indices, tokens)
        if not masks:
            return cls(tokens, labels_key=default_labels_key)
        padding_masks = [index for index, mask in masks.items() if _looks_like_padding(mask, tokens)]

        # Zeros and ones as the second item may be a mask or labels. They are a mask if the labels come later.
        # Otherwise they are labels if the model may have binary ones, or if they are floats and the only item
        # after the input, which is how multi-label targets are given.
        has_later_labels = any(
            index not in padding_masks and _are_token_labels(batch[index], tokens) for index in indices[1:]
        )
        is_multi_label = len(indices) == 1 and batch[1].is_floating_point()
        second_may_be_labels = not has_later_labels and (may_have_binary_labels or is_multi_label)
        second_is_mask = 1 in masks and not second_may_be_labels

        attention_index = None
        for index in padding_masks:
            if (index == 1 and second_is_mask) or _masks_only_pad_tokens(masks[index], tokens, pad_token_id):
                attention_index = index
                break

        remaining = [index for index in indices if index != attention_index]
        unexplained: tuple[int, ...] = ()
        if second_is_mask:
            unexplained = tuple(index for index in remaining if index in masks and masks[index].any())
        if attention_index is None:
            return cls(tokens, labels_key=1, unexplained_masks=unexplained, binary_items=masks)

        # The labels are preferably an item that is not a mask, and then one with a class for each token.
        remaining.sort(key=lambda index: (index in masks, not _are_token_labels(batch[index], tokens)))
        labels_key = remaining[0] if remaining else None
        return cls(
            tokens,
            batch[attention_index],
            labels_key=labels_key,
            unexplained_masks=unexplained,
            binary_items=masks,
            attention_key=attention_index,
        )


@dataclass(frozen=True)
class LabelAlignment:
    """Where a batch has its labels, and how they are aligned with the output's positions.

    Attributes:
        key: The key or index of the labels in the batch.
        shifted: Whether position t is scored by label t + 1, as in a causal language model.
        virtual_tokens: How many positions precede that of the first token, as with prompt tuning.
    """

    key: str | int | None = None
    shifted: bool = False
    virtual_tokens: int = 0

    def find(self, batch: Any) -> Tensor | None:
        """The batch's labels, not yet aligned."""
        return tensor_at(batch, self.key)

    def align(self, labels: Tensor, batch: Any, positions: int) -> Tensor:
        """Move each token's label, ``(B, T)``, to the position that predicts it.

        ``positions`` is the length of the output. Labels whose shape does not fit it are left as they are.
        """
        if labels.ndim != 2 or labels.shape[1] + self.virtual_tokens != positions:
            return labels
        already_shifted = isinstance(batch, Mapping) and labels is batch.get(SHIFTED_LABELS_KEY)
        shift = self.shifted and not already_shifted
        return align_to_positions(labels, fill=IGNORE_INDEX, virtual_tokens=self.virtual_tokens, shift=shift)


def align_to_positions(per_token: Tensor, fill: int, virtual_tokens: int, shift: bool) -> Tensor:
    """Turn a value for each token, ``(B, T)``, into one for each position, ``(B, virtual_tokens + T)``.

    With ``shift``, a position gets the value of the next token, which it predicts. Gaps get ``fill``.
    """
    offset = 1 if shift else 0
    return nn.functional.pad(per_token, (virtual_tokens - offset, offset), value=fill)


def tokens_key(batch: Mapping[str, Any]) -> str:
    """The key under which a mapping would have its tokens."""
    return "input_ids" if "input_ids" in batch else "inputs_embeds"


def tensor_at(batch: Mapping[str, Any] | Sequence[Any], key: Any) -> Tensor | None:
    """The item of a batch under a key or index, if there is one and it is a tensor."""
    if key is None:
        return None
    item = batch.get(key) if isinstance(batch, Mapping) else batch[key]
    return item if isinstance(item, Tensor) else None


def are_class_indices(labels: Tensor) -> bool:
    """Whether labels have a dtype that can hold both class indices and `IGNORE_INDEX`."""
    return not labels.is_floating_point() and labels.dtype.is_signed


def resembles_padding(mask: Tensor, tokens: Tensor) -> bool:
    """Whether a tuple's item that is not the labels is unlikely to be anything but a mask of padding."""
    if mask.all():
        return False
    is_padding = _looks_like_padding(mask, tokens) and _is_no_coincidence(mask)
    return is_padding or covers_padding(mask, tokens) or covers_padding(~mask, tokens)


def second_item_resembles_padding(batch: Sequence[Any], mask: Tensor, tokens: Tensor, classes: int) -> bool:
    """Whether a tuple's second item, which is ``mask``, is more likely padding than labels of ``classes``."""
    if mask.all() or not _looks_like_padding(mask, tokens):
        return False

    later_per_token = [
        item for item in batch[2:] if isinstance(item, Tensor) and item.shape[:2] == mask.shape
    ]
    labels_are_unlikely = classes > 2 or any(_as_mask(item, tokens) is None for item in later_per_token)
    if labels_are_unlikely and (batch[1].dtype == torch.bool or _is_no_coincidence(mask)):
        return True
    return covers_padding(mask, tokens)


def _is_no_coincidence(mask: Tensor) -> bool:
    return len(mask) > 1 and bool(mask.sum(1).min() > 1)


def covers_padding(mask: Tensor, tokens: Tensor) -> bool:
    """Whether a mask has several zeros, all at one end of their rows and all on the same token."""
    return (
        int((~mask).sum()) > 1
        and _looks_like_padding(mask, tokens)
        and _masked_tokens_are_equal(mask, tokens)
    )


def _find_masks(batch: Sequence[Any], indices: Sequence[int], tokens: Tensor) -> dict[int, Tensor]:
    """The items at ``indices`` that could be masks, as `_as_mask` gives them, by their index."""
    masks = {}
    for index in indices:
        mask = _as_mask(batch[index], tokens)
        if mask is not None:
            masks[index] = mask
    return masks


def _as_mask(item: Any, tokens: Tensor) -> Tensor | None:
    """An item as a boolean mask ``(B, T)``, if it has a zero or a one for each token.

    The mask is on the CPU, so that all the tests on it cost one host synchronisation together.
    """
    if not isinstance(item, Tensor) or item.ndim != 2 or item.shape != tokens.shape[:2]:
        return None

    values = item.cpu()
    if values.shape[1] > 1 and ((values == 0) | (values == 1)).all():
        return values != 0
    return None


def _are_token_labels(item: Any, tokens: Tensor) -> bool:
    return isinstance(item, Tensor) and are_class_indices(item) and item.shape == tokens.shape[:2]


def _masks_only_pad_tokens(mask: Tensor, tokens: Tensor, pad_token_id: int | None) -> bool:
    """Whether a mask has zeros, and all of them are at the model's padding token."""
    if pad_token_id is None or tokens.ndim != 2 or mask.all():
        return False
    return bool(((tokens.cpu() == pad_token_id) | mask).all())


def _looks_like_padding(mask: Tensor, tokens: Tensor) -> bool:
    """Whether a mask's zeros are all on the right, or all on the left."""
    zeros_on_right = (mask[:, :-1] >= mask[:, 1:]).all()
    if zeros_on_right:
        return bool(mask[:, 0].any())

    # Zeros on the left could also mark a prompt, so they count only if they all cover the same token.
    zeros_on_left = bool((mask[:, :-1] <= mask[:, 1:]).all())
    return zeros_on_left and _masked_tokens_are_equal(mask, tokens)


def _masked_tokens_are_equal(mask: Tensor, tokens: Tensor) -> bool:
    masked_tokens = tokens.cpu()[~mask]
    return bool((masked_tokens == masked_tokens[:1]).all())
