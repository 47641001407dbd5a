"""Split rows into which a trainer has packed several texts.

Most models let such texts attend to each other, unless a special kernel keeps them apart. With a row of its
own, each text has the outputs that it would have alone, in any architecture.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import DataError
from infometric.model.roles import LABEL_KEYS, tokens_key

_OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_MAX_LENGTH_KEYS = ("max_length_q", "max_length_k", "max_seqlen")
#: The entries that do nothing but say where the texts are.
BOUNDARY_KEYS = frozenset(("seq_lengths", "seq_idx", *_OFFSET_KEYS, *_MAX_LENGTH_KEYS))

Row = dict[str, Any]  # a batch's entries for one row or text, without the axis of examples


def may_be_packed(batch: Mapping[str, Any], attention: Tensor | None) -> bool:
    """A quick test that most batches fail. ``attention`` is the batch's attention mask, on the CPU."""
    tokens = batch.get(tokens_key(batch))
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        return False
    if not BOUNDARY_KEYS.isdisjoint(batch):
        return True
    if attention is not None and attention.max() > 1:
        return True
    positions = batch.get("position_ids")
    return isinstance(positions, Tensor) and bool((positions[..., 1:] <= positions[..., :-1]).any())


def unpack_batch(batch: Mapping[str, Any], pad_token_id: int | None) -> tuple[list[Row], Row] | None:
    """The texts of a batch, and the entries that they all share; None if no row holds several."""
    per_row = {key: value for key, value in batch.items() if _has_length(value)}
    shared = {key: value for key, value in batch.items() if key not in per_row and key not in BOUNDARY_KEYS}
    rows = _rows(per_row)

    spans = [_find_texts(row, pad_token_id) for row in rows]
    if all(row_spans is None for row_spans in spans):
        return None
    if getattr(batch.get("position_ids"), "ndim", 0) == 3:
        raise _cannot_split_error("position_ids")
    return [text for row, row_spans in zip(rows, spans, strict=True) for text in _cut(row, row_spans)], shared


def unpack_row(row: Row, pad_token_id: int | None) -> list[Row]:
    """The texts of one example of a data set, which is usually a single text."""
    spans = _find_texts(row, pad_token_id)
    return [row] if spans is None else _cut(row, spans)


def boundaries_of_one_text(text: Row, like: Mapping[str, Any]) -> dict[str, Any]:
    """The boundary entries that the batch ``like`` has, for a batch of just ``text``."""
    tokens = text[tokens_key(text)]
    length = len(tokens)
    values = {"seq_lengths": [[length]], "seq_idx": [[0] * length]}
    entries: dict[str, Any] = values | dict.fromkeys(_OFFSET_KEYS, (0, length))
    entries |= dict.fromkeys(_MAX_LENGTH_KEYS, length)
    if "seq_lengths" in like and torch.as_tensor(like["seq_lengths"][0], device="cpu").ndim == 0:
        entries["seq_lengths"] = [length]

    return {
        key: like[key].new_tensor(value) if isinstance(like[key], Tensor) else value
        for key, value in entries.items()
        if key in like
    }


def _rows(batch: Mapping[str, Any]) -> list[Row]:
    """The rows of a batch. Each gets all of an entry of another length, such as a value for each text."""
    count, length = batch[tokens_key(batch)].shape[:2]
    rows: list[Row] = [{} for _ in range(count)]
    for key, value in batch.items():
        if key in _OFFSET_KEYS:
            key, value = "seq_lengths", _lengths_by_row(value, batch)
        elif key == "seq_lengths":
            value = _undo_transposition(value, count)
        elif key == "position_ids" and isinstance(value, Tensor):
            text_positions = value[0] if value.ndim == 3 else value  # the others are an image's
            value = text_positions.expand(count, length)
        elif key == "attention_mask" and isinstance(value, Tensor):
            value = value.expand(count, *value.shape[1:])

        for row, row_value in zip(rows, value if len(value) == count else [value] * count, strict=True):
            row[key] = torch.tensor(row_value, device="cpu") if _is_int_list(row_value) else row_value
    return rows


def _undo_transposition(lengths: Any, count: int) -> Any:
    """Lengths by row. Out of lists of lengths, a DataLoader makes a tensor ``(B,)`` for each text."""
    if isinstance(lengths, Tensor) or {getattr(item, "shape", None) for item in lengths} != {(count,)}:
        return lengths
    if len(lengths) == count > 1:
        raise DataError("It is not clear which axis of seq_lengths is the rows.\nGive it as one tensor.")
    return torch.stack([torch.as_tensor(item, device="cpu") for item in lengths], 1)


def _find_texts(row: Row, pad_token_id: int | None) -> list[Tensor] | None:
    """The indices of each text's tokens; None for a row of one text, with no padding that is unmarked."""
    tokens = row[tokens_key(row)]
    attention = row.get("attention_mask")
    has_padding_mask = isinstance(attention, Tensor) and attention.shape == tokens.shape[:1]
    real = _real_tokens(row)

    def at_real_tokens(key: str) -> np.ndarray | None:
        values = row.get(key)
        is_per_token = isinstance(values, Tensor) and values.shape == tokens.shape[:1]
        return row[key].cpu().long().numpy()[real] if is_per_token else None

    lengths = None
    if getattr(row.get("seq_lengths"), "ndim", 0) == 1:
        lengths = [length for length in row["seq_lengths"].tolist() if length > 0]
        if sum(lengths) > len(real) or (has_padding_mask and sum(lengths) < len(real)):
            raise DataError(
                f"The texts of a packed row have {sum(lengths)} tokens in all, but the row has {len(real)}.\n"
                "Correct its seq_lengths or cu_seq_lens_q. They may be from before it was truncated."
            )
    for numbers in (at_real_tokens("seq_idx"), at_real_tokens("attention_mask")):
        if lengths is None and numbers is not None and np.diff(numbers).any():
            lengths = _lengths_between(np.diff(numbers) != 0)
    if lengths is None and (positions := at_real_tokens("position_ids")) is not None:
        lengths = _lengths_from_positions(positions)
        if lengths is not None and not has_padding_mask:
            lengths = _without_padding(lengths, tokens, pad_token_id)

    if lengths is None or lengths == [len(real)]:
        return None
    if isinstance(attention, Tensor) and attention.ndim > 1 and _attends_across(attention, lengths):
        return None
    return list(torch.from_numpy(real[: sum(lengths)]).split(lengths))


def _real_tokens(row: Row) -> np.ndarray:
    """The indices of the tokens that the attention mask does not mark as padding."""
    length = len(row[tokens_key(row)])
    attention = row.get("attention_mask")
    if isinstance(attention, Tensor) and attention.shape == (length,):
        return np.flatnonzero(attention.cpu().bool().numpy())
    return np.arange(length)


def _lengths_between(starts_text: np.ndarray) -> list[int]:
    """The lengths of the texts, given whether each token after the first starts one."""
    boundaries = [0, *(np.flatnonzero(starts_text) + 1).tolist(), len(starts_text) + 1]
    return [end - start for start, end in pairwise(boundaries)]


def _lengths_from_positions(positions: np.ndarray) -> list[int] | None:
    """The lengths of the texts, if positions count up by one, except where they start again."""
    counts_up = np.diff(positions) == 1
    if not counts_up.any():
        return None
    restarts = positions[1:] == positions.min()
    # The padding after the last text may have any position, if it is the same throughout.
    is_last_text = np.arange(len(counts_up)) <= np.flatnonzero(counts_up)[-1]
    if not (counts_up | restarts | ~is_last_text).all() or len(set(positions[1:][~is_last_text])) > 1:
        return None
    return _lengths_between(~counts_up)


def _without_padding(lengths: list[int], tokens: Tensor, pad_token_id: int | None) -> list[int]:
    """Drop the texts of one token at a row's end, if they are padding: trainers give all of it position 0."""
    count = next(index for index, length in enumerate(reversed(lengths)) if length > 1)
    if not count:
        return lengths
    last = tokens[-count:].cpu()
    is_pad_token = last.ndim == 1 and int(last[-1]) == pad_token_id
    is_padding = bool((last == last[-1]).all()) and (count > 1 or is_pad_token)
    return lengths[:-count] if is_padding else lengths


def _attends_across(attention: Tensor, lengths: list[int]) -> bool:
    """Whether a mask over pairs of tokens, ``(..., T, T)``, lets any two of the texts see each other."""
    is_additive = attention.is_floating_point() and bool(attention.max() <= 0)
    allowed = (attention > -1e3 if is_additive else attention != 0).cpu()
    for start, end in pairwise([0, *accumulate(lengths)]):
        allowed[..., start:end, start:end] = False
    return bool(allowed[..., : sum(lengths), :].any())


def _cut(row: Row, spans: list[Tensor] | None) -> list[Row]:
    """Each text's share of a row's entries."""
    length = len(row[tokens_key(row)])
    if spans is None:
        spans = [torch.from_numpy(_real_tokens(row))]

    texts: list[Row] = [{} for _ in spans]
    for key, value in row.items():
        if key in BOUNDARY_KEYS:
            continue
        shape = getattr(value, "shape", ())
        for index, (text, span) in enumerate(zip(texts, spans, strict=True)):
            if key == "attention_mask":
                if len(shape) == 1:
                    text[key] = value.new_ones(len(span))
            elif shape[:1] == (length,):
                text[key] = value[span]
            elif shape == (len(spans),):
                text[key] = value[index]
            elif len(spans) == 1 or not (shape or key in LABEL_KEYS):
                text[key] = value
            else:
                raise _cannot_split_error(key)
    return texts


def _lengths_by_row(offsets: Any, batch: Mapping[str, Any]) -> list[list[int]]:
    """The lengths of each row's texts, from their offsets in the batch's rows laid end to end."""
    count, length = batch[tokens_key(batch)].shape[:2]
    offsets = torch.as_tensor(offsets, device="cpu")
    if offsets.ndim == 2 and len(offsets) == count:
        return [row_offsets.diff().tolist() for row_offsets in offsets]

    attention = batch.get("attention_mask")
    row_lengths = [length] * count
    if isinstance(attention, Tensor) and attention.shape == (count, length):
        row_lengths = (attention != 0).sum(1).tolist()
    row_starts = [0, *accumulate(row_lengths)]
    boundaries = offsets.flatten().tolist()
    if boundaries[-1] > row_starts[-1] or not set(row_starts[:-1]) <= set(boundaries):
        raise DataError(
            f"The offsets of the packed texts do not fit the batch's {count} rows of {length} tokens.\n"
            "Count them from 0, over the rows laid end to end without their padding."
        )
    return [
        [end - start for start, end in pairwise(boundaries) if row_start <= start < row_end]
        for row_start, row_end in pairwise(row_starts)
    ]


def _has_length(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_int_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)


def _cannot_split_error(key: str) -> DataError:
    return DataError(
        f"A row holds several packed texts, but {key!r} has a value neither for each token nor for each "
        "text, so the row cannot be split.\nGive each text a row of its own. If the row is one example, "
        "leave out its boundaries, or rename them and pass them on in forward=lambda model, batch: ..."
    )
