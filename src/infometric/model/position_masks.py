"""Decide which positions of a token-level output count: those that the model's loss would score.

If the labels are aligned with the output, the positions that count are those whose label is not
`IGNORE_INDEX`. Otherwise the attention mask decides, by leaving out the padding. An answer mask narrows
either down further. Where a batch is ambiguous, the user gets an error that says how to pass a mask
explicitly.

A *position* is one prediction within an example. A batch of B examples usually has T of them in each.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError
from infometric.core.wording import Phrase
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.model.conventions import ModelConventions
from infometric.model.label_checks import PASS_A_MASK, LabelChecks
from infometric.model.roles import (
    IGNORE_INDEX,
    BatchRoles,
    align_to_positions,
    are_class_indices,
    tensor_at,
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
        family: The output distribution.
        checks: The run's checks on labels.
    """

    def __init__(
        self,
        conventions: ModelConventions,
        batch: Any,
        roles: BatchRoles,
        output: Tensor,
        position_shape: torch.Size,
        family: Family,
        checks: LabelChecks,
    ) -> None:
        self._conventions = conventions
        self._batch = batch
        self._roles = roles
        self._output = output
        self._position_shape = position_shape
        self._family = family
        self._checks = checks
        # The position of the first token; None unless the output has a vector for each token.
        self._token_offset = conventions.token_offset(roles, output)

    def mask(self, has_position_weights: bool) -> Tensor | None:
        """A boolean mask over the leading axes of ``position_shape``; None if every position counts.

        If the user has given weights for the positions, a mask in a tuple is taken to be meant for those.
        """
        if len(self._position_shape) < 2:
            self._refuse_flattened_tokens()
            return None
        if self._conventions.is_hugging_face and self._output.ndim == 2:  # a classifier
            return None
        if isinstance(self._roles.labels_key, int) and not has_position_weights:
            self._refuse_mask_in_tuple()
        if isinstance(self._batch, Mapping) and "loss_mask" in self._batch and not has_position_weights:
            self._refuse_loss_mask()

        labelled = self._mask_from_labels()
        if labelled is not None:
            return self._restrict_to_answers(labelled, from_labels=True)
        return self._restrict_to_answers(self._mask_from_attention(), from_labels=False)

    def _refuse_flattened_tokens(self) -> None:
        """Refuse an output ``(B * T, C)`` if some of the tokens do not count."""
        tokens = self._roles.tokens
        rows = len(self._output)
        if tokens is None or tokens.ndim < 2 or rows == len(tokens) or rows != tokens.shape[:2].numel():
            return
        problem = "The output has a row for each token, so the tokens that are padded or ignored would count."
        labels = tensor_at(self._batch, self._roles.labels_key)
        if labels is not None and labels.numel() == rows:
            self._checks.refuse_if_any(_is_ignored(labels), problem)
        for mask in (self._roles.attention_mask, self._roles.answer_mask):
            if mask is not None:
                self._checks.refuse_if_any(mask == 0, problem)

    def _refuse_mask_in_tuple(self) -> None:
        """Refuse a tuple with an item that looks like a mask, but would be read as labels or not at all."""
        roles = self._roles
        if type(self._batch[0]) in (tuple, list):
            self._checks.check_nested_inputs(self._batch, self._position_shape)
        if roles.tokens is None or self._output.shape[:2] != roles.tokens.shape[:2]:
            if 1 in roles.binary_items and roles.labels_key == 1 and self._output.ndim > 2:
                self._refuse_unaligned(roles.binary_items[1])
            return

        classes = self._output.shape[-1] if self._output.ndim > 2 else 1
        cannot_be_labels = classes > 2 and not self._conventions.may_have_binary_labels
        if cannot_be_labels and roles.labels_key in roles.unexplained_masks:
            raise unexplained_mask_error(roles.unexplained_masks[0])
        self._checks.check_tuple(self._batch, roles, classes, isinstance(self._family, ExponentialFamily))

    def _refuse_loss_mask(self) -> None:
        """Refuse a ``loss_mask`` that excludes more than the labels and the attention mask do."""
        mask = self._batch["loss_mask"]
        excluded = torch.as_tensor(mask, device=getattr(mask, "device", "cpu")) == 0
        labels = tensor_at(self._batch, self._roles.labels_key)
        attention = self._roles.attention_mask
        if labels is not None and labels.shape == excluded.shape:
            excluded &= ~_is_ignored(labels).to(excluded.device)
        if attention is not None and attention.shape == excluded.shape:
            excluded &= attention.to(excluded.device) != 0
        self._checks.refuse_if_any(
            excluded,
            "The batch has a loss_mask, which some trainers align with the tokens and some with the outputs.",
        )

    def _mask_from_labels(self) -> Tensor | None:
        """The positions that have a label; None unless the batch has a class index for each position."""
        labels = tensor_at(self._batch, self._roles.labels_key)
        if labels is None or labels.ndim < 2 or labels.dtype == torch.bool:
            return None
        is_categorical = isinstance(self._family, Categorical)
        if is_categorical and labels.ndim == self._output.ndim > 2 and labels.shape[1] == 1:
            labels = labels.squeeze(1)  # a segmentation map with one channel
        marks_padding = isinstance(self._batch, Mapping) and labels.dtype.is_signed
        if is_categorical and labels.dtype == torch.uint8:
            labels = labels.long()
        if not are_class_indices(labels) or self._output.ndim <= labels.ndim:
            return self._mask_from_outcomes(labels)

        # A mapping's labels follow Hugging Face's convention for padding, but a tuple's need not.
        attention = self._roles.attention_mask
        if not marks_padding and attention is not None and attention.shape == labels.shape:
            labels = labels.where(attention.to(labels.device) != 0, IGNORE_INDEX)

        alignment = self._conventions.label_alignment(self._roles, self._output)
        aligned = alignment.align(labels, self._batch, self._position_shape[1])
        is_aligned = aligned.shape == self._position_shape[: labels.ndim]
        if is_categorical and (is_aligned or labels.ndim > 2):
            self._checks.require_classes(aligned, classes=self._output.shape[-1])
        if is_aligned and aligned.shape == self._position_shape:
            return aligned != IGNORE_INDEX
        if is_aligned:
            return self._mask_if_any_ignored(aligned)

        self._refuse_unaligned(labels != IGNORE_INDEX)
        return None

    def _mask_from_outcomes(self, labels: Tensor) -> Tensor | None:
        """The same for other labels, if `IGNORE_INDEX` is no outcome of the family."""
        is_discrete = isinstance(self._family, Categorical | Bernoulli | Poisson)
        if is_discrete and labels.shape == self._position_shape[: labels.ndim] and labels.dtype.is_signed:
            return self._mask_if_any_ignored(labels)
        return None

    def _mask_if_any_ignored(self, labels: Tensor) -> Tensor | None:
        """The positions that have a label and are no padding; None if no label is `IGNORE_INDEX`."""
        ignored = labels == IGNORE_INDEX
        if not ignored.is_cpu:  # to find out would take a host synchronisation for every batch
            self._checks.refuse_if_any(ignored, f"A label is {IGNORE_INDEX}, but its position would count.")
            return None
        if not ignored.any():
            return None

        attention = self._roles.attention_mask
        if attention is not None and attention.shape == labels.shape[:2]:
            ignored |= _with_trailing_axes(attention.cpu() == 0, labels.ndim)
        return ~ignored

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
        """The attention mask as booleans; None if it has no bearing on the output's axis 1."""
        attention = self._roles.attention_mask
        if attention is None or attention.ndim != 2:
            return None

        examples, positions = self._position_shape[:2]
        is_aligned = attention.shape == (examples, positions - (self._token_offset or 0))
        if is_aligned and self._conventions.is_causal and self._token_offset is not None:
            return attention.bool()  # there is a mask in any case, so it need not be read here
        if attention.bool().all():
            return None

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
            remedy=PASS_A_MASK,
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
                raise DataError(
                    "The batch marks an answer's tokens, but it is not known which of this model's positions "
                    "predicts a token.",
                    remedy=Phrase(
                        "Say which positions count, with {forward_with_mask}. If the model predicts the next "
                        "token, those are (logits[:, :-1], answer_mask[:, 1:])."
                    ),
                )
            shift = conventions.is_causal
            answers = align_to_positions(answers, fill=False, virtual_tokens=offset, shift=shift)
        elif answers.shape != (examples, positions):
            self._refuse_unaligned(answers)
            return mask

        if mask is None:
            return answers
        return mask & _with_trailing_axes(answers.to(mask.device), mask.ndim)

    def _refuse_unaligned(self, scored: Tensor) -> None:
        """Refuse labels or a mask whose shape does not fit the output's positions, unless they do not matter.

        They do not if the output is for the whole sequence, or has been cut to the ``scored`` tokens.
        """
        examples, positions = self._position_shape[:2]
        tokens = self._roles.tokens
        if self._output.ndim <= 2 or self._position_shape[1:].numel() == 1 or len(scored) != examples:
            return
        if tokens is None and self._conventions.is_hugging_face and scored.ndim == 2:
            return  # a speech model's labels are a transcript, and not about its positions

        problem = (
            "The batch's labels or masks have another length than the output, so they cannot be applied."
        )
        is_about_tokens = tokens is not None and scored.shape == tokens.shape[:2]
        if is_about_tokens and positions > scored.shape[1]:
            raise DataError(problem, remedy=PASS_A_MASK)

        excluded = ~scored
        if is_about_tokens:
            always_scored = scored.all(0).sum()
            if self._conventions.is_causal:
                excluded = excluded & (always_scored < positions)
            else:
                excluded = excluded & ((always_scored != positions) | (scored.any(0).sum() != positions))
        self._checks.refuse_if_any(excluded, problem)


def _is_ignored(labels: Tensor) -> Tensor:
    return labels == IGNORE_INDEX if labels.dtype.is_signed else torch.zeros_like(labels, dtype=torch.bool)


def _with_trailing_axes(mask: Tensor, ndim: int) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))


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

    return _with_trailing_axes(mask.bool(), len(position_shape)).expand(position_shape)


def _is_valid_mask(mask: Any, position_shape: torch.Size) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim == 0 or mask.shape != position_shape[: mask.ndim]:
        return False
    return mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all())
