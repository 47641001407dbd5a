"""Decide which positions of a token-level output count: those that the model's loss would score.

If the labels are aligned with the output, the positions that count are those whose label is not
`IGNORE_INDEX`. Otherwise the attention mask decides, by leaving out the padding. An answer mask narrows
either down further. Where a batch is ambiguous, the user gets a warning or an error that says how to pass a
mask explicitly.

A *position* is one prediction within an example. A batch of B examples usually has T of them in each.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError
from infometric.core.wording import Phrase
from infometric.model.conventions import ModelConventions
from infometric.model.roles import (
    IGNORE_INDEX,
    BatchRoles,
    align_to_positions,
    are_class_indices,
    second_item_resembles_padding,
    tensor_at,
)
from infometric.model.validation import Notes

_PASS_A_MASK = Phrase("Say which positions count, even if all do, with {forward_with_mask}.")
_MASK_UNUSED = Phrase(
    "The batch's labels or masks are about its input tokens, but the output has another length, so they did "
    "not choose the positions that count. {remedy}",
    remedy=_PASS_A_MASK,
)
_ASSUMED_CAUSAL = Phrase(
    "The batch marks an answer's tokens, and each is taken to be predicted by the position before it. "
    "{remedy}",
    remedy=_PASS_A_MASK,
)
_MASK_READ_AS_LABELS = Phrase(
    "The batch's second item looks like a mask, but is read as labels, so masked positions count too. "
    "{remedy}",
    remedy=_PASS_A_MASK,
)


def unexplained_mask_error(index: int) -> DataError:
    """The error for a tuple's item that looks like a mask, but whose purpose cannot be told."""
    return DataError(
        f"The batch's item {index} has a zero or a one for each token, but is no mask of padding, so it is "
        "not clear what it is for.",
        remedy=Phrase(
            'Name the items in a mapping, as in {{"completion_mask": ...}}, or pass {forward_with_mask}.'
        ),
    )


class MaskInference:
    """Infers the mask of one batch's output positions from the batch's labels and masks.

    Args:
        conventions: How the model aligns its outputs with the tokens.
        batch: The batch as the user gave it.
        roles: The batch's items by their role.
        output: The model's output, ``(*position_shape, *event)``, where ``event`` is the shape of one
            position's output, such as ``(classes,)``.
        position_shape: The leading axes of the output's shape, usually ``(B, T)``.
        notes: Receives the warnings.
    """

    def __init__(
        self,
        conventions: ModelConventions,
        batch: Any,
        roles: BatchRoles,
        output: Tensor,
        position_shape: torch.Size,
        notes: Notes,
    ) -> None:
        self._conventions = conventions
        self._batch = batch
        self._roles = roles
        self._output = output
        self._position_shape = position_shape
        self._notes = notes
        # The position of the first token; None unless the output has a vector for each token.
        self._token_offset = conventions.token_offset(roles, output)

    def mask(self) -> Tensor | None:
        """A boolean mask over the leading axes of ``position_shape``; None if every position counts."""
        is_hugging_face_classifier = self._conventions.is_hugging_face and self._output.ndim == 2
        if len(self._position_shape) < 2 or is_hugging_face_classifier:
            return None
        self._check_for_mask_read_as_labels()

        labelled = self._mask_from_labels()
        if labelled is not None:
            return self._restrict_to_answers(labelled, from_labels=True)
        return self._restrict_to_answers(self._mask_from_attention(), from_labels=False)

    def _check_for_mask_read_as_labels(self) -> None:
        """Warn or raise if the item of a tuple that is read as the tokens' labels looks like a mask."""
        index = self._roles.labels_key
        tokens = self._roles.tokens
        if not isinstance(index, int) or tokens is None:
            return

        classes = self._output.shape[-1] if self._output.ndim > 2 else 1
        if index in self._roles.unexplained_masks and classes > 2 and self._token_offset is not None:
            if not self._conventions.may_have_binary_labels:
                raise unexplained_mask_error(index)
            if index == 1:
                self._notes.warn_once(_MASK_READ_AS_LABELS)
            return

        is_per_token = self._output.shape[:2] == tokens.shape[:2]
        if index == 1 and is_per_token and second_item_resembles_padding(self._batch, tokens, classes):
            self._notes.warn_once(_MASK_READ_AS_LABELS)

    def _mask_from_labels(self) -> Tensor | None:
        """The positions that have a label; None unless the batch has a class index for each position."""
        labels = tensor_at(self._batch, self._roles.labels_key)
        if labels is None or not are_class_indices(labels) or self._output.ndim <= labels.ndim:
            return None

        # A mapping's labels follow Hugging Face's convention for padding, but a tuple's need not.
        attention = self._roles.attention_mask
        if not isinstance(self._batch, Mapping) and attention is not None and attention.shape == labels.shape:
            labels = labels.where(attention.to(labels.device) != 0, IGNORE_INDEX)

        alignment = self._conventions.label_alignment(self._roles, self._output)
        aligned = alignment.align(labels, self._batch, self._position_shape[1])
        if aligned.shape == self._position_shape:
            return aligned != IGNORE_INDEX

        self._warn_if_unused(labels != IGNORE_INDEX)
        return None

    def _mask_from_attention(self) -> Tensor | None:
        """The positions that are not padding, and that predict a real token; None if that is all of them."""
        real_tokens = self._real_tokens()
        offset = self._token_offset
        is_causal = self._conventions.is_causal
        if offset is None or (offset == 0 and not is_causal):
            return real_tokens

        if real_tokens is None:
            examples, positions = self._position_shape[:2]
            real_tokens = torch.ones(examples, positions - offset, dtype=torch.bool, device="cpu")
        predicts_real_token = align_to_positions(
            real_tokens, fill=False, virtual_tokens=offset, shift=is_causal
        )
        is_not_padding = align_to_positions(real_tokens, fill=True, virtual_tokens=offset, shift=False)
        return is_not_padding & predicts_real_token

    def _real_tokens(self) -> Tensor | None:
        """The attention mask as booleans, if there is padding and the mask is about the output's axis 1."""
        attention = self._roles.attention_mask
        if attention is None or attention.ndim != 2 or attention.bool().all():
            return None

        examples, positions = self._position_shape[:2]
        is_aligned = attention.shape == (examples, positions - (self._token_offset or 0))
        is_mapping = isinstance(self._batch, Mapping)
        if is_aligned and (self._output.ndim > 2 or not is_mapping):
            return attention.bool()

        expects_token_outputs = is_mapping or self._conventions.is_causal
        is_per_sequence = self._output.ndim == 2 or positions == 1 or not expects_token_outputs
        if not is_aligned and is_per_sequence:
            return None
        raise ShapeError(
            f"The batch is padded, but it is not clear how its attention mask {tuple(attention.shape)} lines "
            f"up with the output {tuple(self._output.shape)}.",
            remedy=_PASS_A_MASK,
        )

    def _restrict_to_answers(self, mask: Tensor | None, from_labels: bool) -> Tensor | None:
        """Keep only those positions of ``mask`` that predict a token of an answer, if the batch marks any."""
        answers = self._roles.answer_mask
        if answers is None:
            return mask

        conventions = self._conventions
        examples, positions = self._output.shape[:2]
        offset = self._token_offset
        if offset is not None and answers.shape == (examples, positions - offset):
            is_known = conventions.is_hugging_face or conventions.is_causal or conventions.is_encoder_decoder
            if not is_known:
                if from_labels and mask is not None and not mask.all():
                    return mask  # the labels already select the answer, and only they show the alignment
                self._notes.warn_once(_ASSUMED_CAUSAL)
            shift = conventions.is_causal or not is_known
            answers = align_to_positions(answers, fill=False, virtual_tokens=offset, shift=shift)
        elif answers.shape != (examples, positions):
            self._warn_if_unused(answers)
            return mask

        if mask is None:
            return answers
        trailing_axes = (1,) * (mask.ndim - 2)
        return mask & answers.to(mask.device).view(answers.shape + trailing_axes)

    def _warn_if_unused(self, scored_tokens: Tensor) -> None:
        """Warn that a mask over the tokens could not be applied to the output.

        There is no warning if the output is for the whole sequence, or may be for the scored tokens alone.
        """
        tokens = self._roles.tokens
        if tokens is None or scored_tokens.ndim != 2 or scored_tokens.shape != tokens.shape[:2]:
            return
        if self._output.ndim <= 2:
            return

        fewest_scored = int(scored_tokens.sum(1).min())
        if self._output.shape[1] > max(1, fewest_scored):
            self._notes.warn_once(_MASK_UNUSED)


def expand_mask(mask: Any, position_shape: torch.Size) -> Tensor:
    """Expand a mask over the leading axes of ``position_shape`` to booleans over all of them.

    The mask may come from the user's ``forward``, so it is validated.
    """
    if not _is_valid_mask(mask, position_shape):
        description = "none"
        if isinstance(mask, Tensor):
            description = f"a {mask.dtype} tensor of shape {tuple(mask.shape)}"
        raise ShapeError(
            f"forward returned a pair, whose second item must be a mask of zeros and ones of shape "
            f"{tuple(position_shape)}, but is {description}.\nReturn the output alone, or (output, mask)."
        )

    trailing_axes = (1,) * (len(position_shape) - mask.ndim)
    expanded: Tensor = mask.bool().reshape(mask.shape + trailing_axes).expand(position_shape)
    return expanded


def _is_valid_mask(mask: Any, position_shape: torch.Size) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim == 0 or mask.shape != position_shape[: mask.ndim]:
        return False
    return mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all())
