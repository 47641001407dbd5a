"""Bring a trainer's batches into a form in which each example has the outputs that it would have alone.

Packed rows are split, lists of tokens are padded, and padding on the left is moved or skipped. A causal
language model of transformers is known to ignore padding on the right. For any other model, or with the
user's ``forward``, the first batch that needs a choice is tested: an example is run with and without padding.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from infometric.core.attributes import set_temporarily
from infometric.core.errors import DataError
from infometric.model import examples as collation
from infometric.model.agreement import outputs_agree
from infometric.model.batches import in_class_of, select_examples
from infometric.model.conventions import ModelConventions
from infometric.model.examples import Examples, is_token_sequence, tokens_of
from infometric.model.left_padding import LeftPadded, LeftPaddedTargets, with_first_tokens_masked_and_cut
from infometric.model.nested_encodings import NestedEncoding, encoding_keys
from infometric.model.packing import (
    BOUNDARY_KEYS,
    boundaries_of_one_text,
    may_be_packed,
    unpack_batch,
    unpack_row,
)
from infometric.model.roles import BatchRoles, covers_padding, tensor_at, tokens_key

# The ways to run a batch that is padded on the left, as methods of `LeftPadded`.
_METHODS_IN_PLACE = ("with_position_ids", "as_given")
_METHODS = ("padded_on_right", *_METHODS_IN_PLACE)


class _Fix(NamedTuple):
    """A tested way to run batches that are padded on the left."""

    method: str
    labels_follow_tokens: bool = True

    def apply(self, padded: LeftPadded) -> Any:
        return getattr(replace(padded, labels_follow_tokens=self.labels_follow_tokens), self.method)()


class Trial(NamedTuple):
    """The model's output on one example.

    Attributes:
        scored: The outputs at the positions that count, ``(1, N, *event)``.
        positions: The number of all positions.
        tolerance: The relative difference that rounding can explain.
        is_logits: Whether the outputs are a softmax's logits, to which adding a constant makes no difference.
    """

    scored: Tensor
    positions: int
    tolerance: float
    is_logits: bool

    def agrees_with(self, other: "Trial") -> bool:
        """Whether the scored outputs are equal up to rounding."""
        if self.scored.shape != other.scored.shape or not self.scored.numel():
            return self.scored.shape == other.scored.shape
        return outputs_agree(self.scored, other.scored, None, self.tolerance, shift_invariant=self.is_logits)


class BatchPreparer:
    """Prepares the batches of one run.

    Args:
        conventions: The model's conventions.
        has_forward: Whether the user's ``forward`` calls the model.
        run: Runs a batch as a test.
    """

    def __init__(self, conventions: ModelConventions, has_forward: bool, run: Callable[[Any], Trial]) -> None:
        self._conventions = conventions
        self._has_forward = has_forward
        self._run = run
        self._calls_transformers = conventions.is_hugging_face and not has_forward
        self._ignores_right_padding: bool | None = None
        self._fixes: dict[tuple[Hashable, type[LeftPadded]], _Fix] = {}
        self._encoding_key: Hashable = None  # of the nested encoding that is being prepared
        self._choices_ignore_left_padding = False
        self._masks_missing_values = False
        self._in_order = False

    def __call__(self, batch: Any, roles_of: Callable[[Any], BatchRoles], in_order: bool) -> Iterator[Any]:
        """The batches to run in place of ``batch``. Usually that is just the batch itself.

        With ``in_order`` the examples keep their order, and None stands for each one without tokens.
        """
        self._in_order = in_order
        examples = self._uncollated_examples(batch)
        for part in (batch,) if examples is None else self._collate_examples(examples):
            if keys := encoding_keys(part):
                yield from self._prepare_nested(part, keys)
            elif isinstance(part, Mapping):
                yield from self._prepare_mapping(part)
            elif isinstance(part, tuple | list):
                yield self._prepare_tuple(part, roles_of(part))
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

    def _collate_examples(self, examples: Sequence[Any]) -> Iterator[Any]:
        for is_empty, run in groupby(examples, lambda row: self._in_order and not len(tokens_of(row))):
            rows = list(run)
            yield from [None] * len(rows) if is_empty else self._collate_rows(rows)

    def _collate_rows(self, examples: Sequence[Any]) -> Iterator[Any]:
        """Batches of a data set's examples, some of which may be packed."""
        rows = [collation.with_tensors(example) for example in examples if len(tokens_of(example))]
        if not rows:
            return
        if self._calls_transformers and isinstance(rows[0], Tensor):
            rows = [{"input_ids": row} for row in rows]
        if not isinstance(rows[0], Mapping):
            yield from collation.stack_by_shape(rows, self._in_order)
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
        if targets := LeftPaddedTargets.find(batch, self._conventions):
            batch = self._apply_tested_fix(targets)
        self._check_padding_of_choices(batch)

        attention = _attention_mask_on_cpu(batch)
        unpacked = None
        if may_be_packed(batch, attention):
            unpacked = unpack_batch(batch, self._conventions.pad_token_id)
        if unpacked is not None:
            texts, shared = unpacked
            texts = [text for text in texts if len(tokens_of(text))]
            for part in self._collate_texts(texts, tokens_of(batch).shape[:2].numel(), like=batch):
                yield in_class_of(batch, part | shared)
        elif attention is not None and _is_left_padded(batch, attention):
            yield self._fix_left_padding(batch, "attention_mask", labels_key=None)
        else:
            yield batch

    def _prepare_tuple(self, batch: Any, roles: BatchRoles) -> Any:
        key, labels_key = roles.attention_key, roles.labels_key
        if key is None and self._has_forward and self._conventions.is_causal and roles.tokens is not None:
            # Such an item is refused as unclear, unless ``forward`` applies it.
            masks = (
                index for index, item in roles.binary_items.items() if covers_padding(item, roles.tokens)
            )
            key, labels_key = next(masks, None), None
        if isinstance(key, int) and not roles.binary_items[key][:, 0].all():
            return self._fix_left_padding(batch, key, labels_key)
        return batch

    def _prepare_nested(self, batch: Any, keys: Sequence[Any]) -> list[Any]:
        """Prepare each of the encodings at ``keys`` in turn, as one mapping with the batch's other items."""
        if not keys:
            return [batch]
        nested = NestedEncoding(batch, keys[0])
        joined = nested.joined()
        run = self._run
        with ExitStack() as stack:
            set_temporarily(stack, self, "_run", lambda trial: run(nested.restore(trial)))
            set_temporarily(stack, self, "_encoding_key", keys[0])
            parts = [
                batch if part is joined else nested.restore(part) for part in self._prepare_mapping(joined)
            ]
        return [prepared for part in parts for prepared in self._prepare_nested(part, keys[1:])]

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
            for group in collation.split_by_size(texts, max_tokens, self._in_order):
                padded = collation.pad(group, max(0, self._conventions.pad_token_id or 0))
                may_pad = self._may_pad(group, padded)
                yield from [padded] if may_pad else collation.stack_by_shape(group, self._in_order)
        else:
            yield from collation.stack_by_shape(texts, self._in_order)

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
            self._ignores_right_padding = trial is not None and trial.agrees_with(alone)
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

        return self._apply_tested_fix(padded)

    def _apply_tested_fix(self, padded: LeftPadded) -> Any:
        kind = (self._encoding_key, type(padded))
        fix = self._fixes.get(kind) or self._choose_left_padding_fix(padded)
        if fix is None:
            return padded.as_given()
        self._fixes[kind] = fix
        return fix.apply(padded)

    def _check_padding_of_choices(self, batch: Mapping[str, Any]) -> None:
        """Refuse left padding in examples of several texts, ``(B, N, T)``, if it changes their outputs."""
        ids, mask = tensor_at(batch, "input_ids"), tensor_at(batch, "attention_mask")
        if ids is None or mask is None or mask.ndim != 3 or mask.shape != ids.shape or not mask.numel():
            return
        if self._choices_ignore_left_padding:
            return
        is_padded = (mask[..., 0] < mask.amax(2)).any(1)
        if not is_padded.any():
            return

        # The texts of an example differ in length, so they cannot all lose their padding. One token can go.
        example = select_examples(batch, [int(is_padded.int().argmax())], len(mask), axis=0)
        masked, cut = map(self._try_run, with_first_tokens_masked_and_cut(example))
        if masked is None or cut is None or not masked.agrees_with(cut):
            raise _left_padding_error()
        self._choices_ignore_left_padding = True

    def _choose_left_padding_fix(self, padded: LeftPadded) -> _Fix | None:
        """A way to run rows that gives their examples' own outputs; None if no padded row counts."""
        for row in padded.test_rows():
            # Code that reads indices of tokens fails without them, and must not see tokens that have moved.
            plain = row if self._calls_transformers else row.without(row.index_keys())
            alone = self._try_run(plain.unpadded())
            if alone is None:
                fix = self._fix_without_moving(row)
            elif alone.scored.numel():
                fix = self._first_to_agree(_METHODS, plain, alone)
            else:
                continue

            if fix is None:
                self._run(padded.batch)  # if the model fails anyway, its own error is the one to show
                raise _left_padding_error()
            return fix
        return None

    def _fix_without_moving(self, row: LeftPadded) -> _Fix | None:
        """A way to run a row for code that needs its other integers, or its length."""
        needs_length = True
        for padded, unpadded in row.readings_of_integers():
            if (alone := self._try_run(unpadded)) is not None:
                needs_length = False
                if fix := self._first_to_agree(_METHODS_IN_PLACE, padded, alone):
                    return fix
        if not needs_length:
            return None

        if not (self._has_forward or self._conventions.is_hugging_face or self._conventions.is_causal):
            return _Fix("as_given")  # the model has no outputs without padding
        moved = self._try_run(row.padded_on_right())
        if moved is None or (fix := self._first_to_agree(_METHODS_IN_PLACE, row, moved)) is None:
            return None
        return _Fix(fix.method, labels_follow_tokens=moved.positions > 1)

    def _first_to_agree(self, methods: Sequence[str], row: LeftPadded, expected: Trial) -> _Fix | None:
        if not expected.scored.numel():
            return None
        for method in methods:
            trial = self._try_run(_Fix(method).apply(row))
            if trial is not None and trial.agrees_with(expected):
                return _Fix(method, labels_follow_tokens=trial.positions != expected.positions)
        return None

    def _try_run(self, batch: Any) -> Trial | None:
        with suppress(Exception):
            return self._run(batch)
        return None


def _left_padding_error() -> DataError:
    return DataError(
        "The batch is padded on the left, and no way was found to run it that gives an example the outputs "
        "that it has without padding.\nPad on the right, or have the model apply the batch's attention_mask "
        "and position_ids. If the padding is meant to be a part of the input, give the mask another name, "
        "and pass it on in forward=lambda model, batch: (output, mask)."
    )


def _attention_mask_on_cpu(batch: Mapping[str, Any]) -> Tensor | None:
    """A batch's mask ``(B, T)``, if it has one. All the tests on it then cost one host synchronisation."""
    attention = tensor_at(batch, "attention_mask")
    if attention is None or attention.ndim != 2 or not attention.numel():
        return None
    return attention.cpu()


def _is_left_padded(batch: Mapping[str, Any], attention: Tensor) -> bool:
    if attention[:, 0].all():
        return False
    tokens = tensor_at(batch, tokens_key(batch))
    is_about_tokens = tokens is None or tokens.shape[:2] == attention.shape
    return is_about_tokens and bool((attention[:, 0] < attention.amax(1)).any())
