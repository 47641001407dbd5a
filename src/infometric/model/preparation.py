"""Bring a trainer's batches into a form in which each example has the outputs that it would have alone.

Packed rows are split, lists of tokens are padded, and padding on the left is moved or skipped. A causal
language model of transformers is known to ignore padding on the right. For any other model, or with the
user's ``forward``, the first batch that needs a choice is tested: an example is run with and without padding.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from infometric.core.attributes import set_temporarily
from infometric.core.errors import DataError
from infometric.model import examples as collation
from infometric.model.batches import select_examples
from infometric.model.conventions import ModelConventions
from infometric.model.examples import Examples, is_token_sequence, tokens_of
from infometric.model.label_checks import LabelChecks
from infometric.model.left_padding import LeftPadded
from infometric.model.packing import (
    BOUNDARY_KEYS,
    boundaries_of_one_text,
    may_be_packed,
    unpack_batch,
    unpack_row,
)
from infometric.model.roles import BatchRoles, tensor_at, tokens_key

_UNTESTED_NOTE = (
    "The batches are padded on the left, and the model could not be run on an example without its padding. "
    "If the padding changes its outputs, as with absolute positions, pad on the right."
)


class Trial(NamedTuple):
    """The model's output on one example.

    Attributes:
        scored: The outputs at the positions that count, ``(1, N, *event)``.
        positions: The number of all positions.
    """

    scored: Tensor
    positions: int


class BatchPreparer:
    """Prepares the batches of one run.

    Args:
        conventions: The model's conventions.
        has_forward: Whether the user's ``forward`` calls the model.
        try_run: Runs a batch of one example; None if the model fails on it.
        agree: Whether two trials are equal up to rounding.
        checks: The run's checks on labels and masks.
        notes: The result's notes.
    """

    def __init__(
        self,
        conventions: ModelConventions,
        has_forward: bool,
        try_run: Callable[[Any], Trial | None],
        agree: Callable[[Trial, Trial], bool],
        checks: LabelChecks,
        notes: list[str],
    ) -> None:
        self._conventions = conventions
        self._has_forward = has_forward
        self._try_run = try_run
        self._agree = agree
        self._checks = checks
        self._notes = notes
        self._calls_transformers = conventions.is_hugging_face and not has_forward
        self._ignores_right_padding: bool | None = None
        self._left_padding_fix: Callable[[LeftPadded], Any] | None = None
        self._labels_follow_tokens = True
        self._masks_missing_values = False
        self._is_padded_on_right = False
        self._has_other_padding = False

    def __call__(self, batch: Any, roles_of: Callable[[Any], BatchRoles]) -> Iterator[Any]:
        """The batches to run in place of ``batch``. Usually that is just the batch itself."""
        examples = self._uncollated_examples(batch)
        for part in (batch,) if examples is None else self._collate_rows(examples):
            if isinstance(part, Mapping):
                yield from self._prepare_mapping(part)
            elif _is_encoding_with_labels(part):
                yield from self._prepare_encoding_with_labels(part)
            elif isinstance(part, tuple | list):
                roles = roles_of(part)
                key = roles.attention_key
                is_left_padded = isinstance(key, int) and not roles.binary_items[key][:, 0].all()
                yield self._fix_left_padding(part, key, roles.labels_key) if is_left_padded else part
            else:
                yield part

    def _uncollated_examples(self, batch: Any) -> Sequence[Any] | None:
        """The examples, if the batch is one or several that the model could not take as they are."""
        if isinstance(batch, Examples):
            return batch.items
        if self._has_forward or (isinstance(batch, Tensor) and not self._calls_transformers):
            return None

        tokens = tokens_of(batch)
        if is_token_sequence(tokens) and (isinstance(tokens, list) or self._calls_transformers):
            are_rows = isinstance(batch, list) and tokens is not batch and all(map(is_token_sequence, batch))
            return batch if are_rows else [batch]
        if isinstance(batch, list) and isinstance(tokens, Mapping) and is_token_sequence(tokens_of(tokens)):
            return batch if self._calls_transformers or isinstance(tokens_of(tokens), list) else None
        if isinstance(batch, Mapping) and isinstance(tokens, list) and is_token_sequence(tokens[0]):
            if isinstance(tokens[0], Tensor) and len({len(row) for row in tokens}) == 1:
                raise DataError(
                    "The batch's input_ids are a list of equal tensors. A DataLoader makes one for each "
                    "position, out of lists of tokens.\nPass the data set itself, or stack the tensors."
                )
            return collation.rows_of_columns(batch)
        return None

    def _collate_rows(self, examples: Sequence[Any]) -> Iterator[Any]:
        """Batches of a data set's examples, some of which may be packed."""
        rows = [collation.with_tensors(example) for example in examples if len(tokens_of(example))]
        if not rows:
            return
        if self._calls_transformers and isinstance(rows[0], Tensor):
            rows = [{"input_ids": row} for row in rows]
        if not isinstance(rows[0], Mapping):
            yield from collation.stack_by_shape(rows)
            return

        texts = [text for row in rows for text in unpack_row(row, self._conventions.pad_token_id)]
        like = {key: rows[0][key] for key in BOUNDARY_KEYS.intersection(rows[0])}
        if len(texts) > len(rows) or any(getattr(value, "ndim", 0) for value in like.values()):
            texts = [{key: text[key] for key in text if key not in BOUNDARY_KEYS} for text in texts]
            like = {key: value[None] if key == "seq_lengths" else value for key, value in like.items()}
        else:
            like = {}
        yield from self._collate_texts(texts, len(rows) * max(len(tokens_of(row)) for row in rows), like)

    def _prepare_mapping(self, batch: Mapping[str, Any]) -> Iterator[Any]:
        attention = self._read_attention_mask(batch)
        unpacked = None
        if may_be_packed(batch, attention):
            unpacked = unpack_batch(batch, self._conventions.pad_token_id)
        if unpacked is not None:
            texts, shared = unpacked
            texts = [text for text in texts if len(tokens_of(text))]
            for part in self._collate_texts(texts, tokens_of(batch).shape[:2].numel(), like=batch):
                yield _in_class_of(batch, part | shared)
        elif attention is not None and _is_left_padded(batch, attention):
            yield self._fix_left_padding(batch, "attention_mask", labels_key=None)
        else:
            yield batch

    def _prepare_encoding_with_labels(self, batch: Any) -> list[Any]:
        """Prepare ``(mapping, labels)`` as one mapping, and give the results the batch's form again."""
        encoding, labels = batch

        def nest(joined: Mapping[str, Any]) -> Any:
            inputs = {key: value for key, value in joined.items() if key != "labels"}
            return getattr(type(batch), "_make", type(batch))(
                [_in_class_of(encoding, inputs), joined["labels"]]
            )

        joined = {**encoding, "labels": labels}
        try_run = self._try_run
        with ExitStack() as stack:
            set_temporarily(stack, self, "_try_run", lambda trial: try_run(nest(trial)))
            return [batch if part is joined else nest(part) for part in self._prepare_mapping(joined)]

    def _read_attention_mask(self, batch: Mapping[str, Any]) -> Tensor | None:
        """A batch's mask ``(B, T)`` on the CPU; None if it has none, or if it need not be read.

        A copy from an accelerator is a host synchronisation. So once a batch there has shown that the data is
        padded on the right, later ones are only checked for that.
        """
        attention = tensor_at(batch, "attention_mask")
        if attention is None or attention.ndim != 2 or not attention.numel():
            return None
        if attention.is_cpu:
            return attention
        if self._is_padded_on_right:
            self._checks.refuse_if_any(
                _is_left_padded_or_packed(attention),
                "An attention mask has padding on the left or packed texts, unlike the earlier ones.",
                remedy="Pad all batches in the same way, or leave them on the CPU.",
            )
            return None

        attention = attention.cpu()
        self._has_other_padding = self._has_other_padding or bool(_is_left_padded_or_packed(attention).any())
        self._is_padded_on_right = not (self._has_other_padding or attention.all())
        return attention

    def _collate_texts(self, texts: Sequence[Any], max_tokens: int, like: Mapping[str, Any]) -> Iterator[Any]:
        """Batches of at most ``max_tokens``. ``like`` has the texts' boundaries, if they were packed."""
        if not self._calls_transformers and not BOUNDARY_KEYS.isdisjoint(like):
            # The user's code may read the boundaries, and only those of a single text are sure to suit it.
            for text in texts:
                (batch,) = collation.stack_by_shape([text])
                yield batch | boundaries_of_one_text(text, like)
            return

        differ = len({len(tokens_of(text)) for text in texts}) > 1 or self._conventions.is_encoder_decoder
        if differ and collation.can_be_padded(texts):
            for group in collation.split_by_size(texts, max_tokens):
                padded = collation.pad(group, max(0, self._conventions.pad_token_id or 0))
                yield from [padded] if self._may_pad(group, padded) else collation.stack_by_shape(group)
        else:
            yield from collation.stack_by_shape(texts)

    def _may_pad(self, texts: Sequence[Any], padded: Mapping[str, Any]) -> bool:
        """Whether padding on the right is known to change nothing."""
        if self._is_known_causal(padded):
            return True
        if self._ignores_right_padding is None:
            lengths = [len(tokens_of(text)) for text in texts]
            shortest = lengths.index(min(lengths))
            if min(lengths) == max(lengths):
                return False
            alone = self._try_run(next(collation.stack_by_shape([texts[shortest]])))
            if alone is None or not alone.scored.numel():
                return False
            trial = self._try_run(select_examples(padded, [shortest], len(texts), axis=0))
            self._ignores_right_padding = trial is not None and self._agree(trial, alone)
        return self._ignores_right_padding

    def _is_known_causal(self, batch: Any) -> bool:
        """Whether each token has an output that depends on the earlier tokens alone."""
        has_options = isinstance(batch, Mapping) and ("logits_to_keep" in batch or "past_key_values" in batch)
        return self._calls_transformers and self._conventions.is_causal and not has_options

    def _fix_left_padding(self, batch: Any, mask_key: Any, labels_key: Any) -> Any:
        padded = LeftPadded.of(batch, mask_key, labels_key, self._conventions)
        if self._is_known_causal(batch):
            has_several_axes = (
                isinstance(batch, Mapping) and getattr(batch.get("position_ids"), "ndim", 0) > 2
            )
            return padded.as_given() if has_several_axes else padded.padded_on_right()

        if not (self._conventions.is_causal or self._conventions.is_hugging_face):
            self._masks_missing_values = self._masks_missing_values or padded.has_gaps()
        if self._masks_missing_values:  # which are no padding, so the others keep their positions
            return batch

        if self._left_padding_fix is None:
            row = padded.test_row()
            if row is None:  # the padding is before nothing that counts
                return padded.as_given()
            self._left_padding_fix = self._choose_left_padding_fix(row)
        return self._left_padding_fix(replace(padded, labels_follow_tokens=self._labels_follow_tokens))

    def _choose_left_padding_fix(self, row: LeftPadded) -> Callable[[LeftPadded], Any]:
        """The first way to run a row that gives the outputs of its example alone."""
        # Code that reads indices of tokens fails without them, and is then not run on tokens that have moved.
        testable = row if self._calls_transformers else row.without(row.index_keys())
        alone = self._try_run(testable.unpadded())
        if alone is None:
            return self._untested_left_padding_fix(row)

        for fix in (LeftPadded.padded_on_right, LeftPadded.with_position_ids, LeftPadded.as_given):
            trial = self._try_run(fix(testable))
            if trial is not None and self._agree(trial, alone):
                self._labels_follow_tokens = trial.positions != alone.positions
                return fix
        raise DataError(
            "The batch is padded on the left, and an example's outputs differ from those without padding, "
            "even if that is moved to the right.\nHave the model apply the attention mask, or give batches "
            "without padding. If the padding is meant to be a part of the input, give the mask another name, "
            "and pass it on in forward=lambda model, batch: (output, mask)."
        )

    def _untested_left_padding_fix(self, row: LeftPadded) -> Callable[[LeftPadded], Any]:
        self._notes.append(_UNTESTED_NOTE)
        if self._conventions.is_causal and self._try_run(row.with_position_ids()) is not None:
            return LeftPadded.with_position_ids
        return LeftPadded.as_given


def _is_encoding_with_labels(batch: Any) -> bool:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return (
        is_pair
        and isinstance(batch[1], Tensor)
        and isinstance(batch[0], Mapping)
        and "labels" not in batch[0]
    )


def _is_left_padded(batch: Mapping[str, Any], attention: Tensor) -> bool:
    if attention[:, 0].all():
        return False
    tokens = tensor_at(batch, tokens_key(batch))
    is_about_tokens = tokens is None or tokens.shape[:2] == attention.shape
    return is_about_tokens and bool(_is_left_padded_or_packed(attention).any())


def _is_left_padded_or_packed(attention: Tensor) -> Tensor:
    """Whether each row of a mask starts with less than its largest value."""
    return attention[:, 0] < attention.amax(1)


def _in_class_of(batch: Mapping[str, Any], entries: dict[str, Any]) -> Mapping[str, Any]:
    """Entries in a mapping with the class and attributes of ``batch``."""
    if not isinstance(batch, MutableMapping):
        return entries
    clone = copy.copy(batch)
    clone.clear()
    clone.update(entries)
    return clone
