"""Read records that are already tokenized, with the masks and labels that were saved beside their ids.

A trainer may pack several documents into one row. They do not attend to each other, so each is an example.
"""

import re
from itertools import accumulate, compress, pairwise
from typing import Any

from infometric.data.fields import Fields, canonical
from infometric.data.records import MAX_CHARACTERS

ID_NAMES = ("input ids", "token ids", "tokens", "ids")
IGNORE_INDEX = -100  # the label of a position that does not count, as cross_entropy's ignore_index

# The columns with an entry for each token that tokenizers and trainers save.
_PER_TOKEN_KEYS = (
    "attention_mask",
    "token_type_ids",
    "completion_mask",
    "assistant_masks",
    "shift_labels",
    "position_ids",
    "seq_idx",
)
_LENGTH_KEYS = ("seq_lengths", "cu_seq_lens_q", "cu_seqlens")  # the documents' lengths, or their running sums
_PACKING_KEYS = ("position_ids", "seq_idx", *_LENGTH_KEYS)
# Trainers differ on what these mean, or on whether a mask is shifted. Each has the name to give it instead.
_UNCLEAR_KEYS = {
    **dict.fromkeys(("loss_mask", "loss_masks", "label_mask", "labels_mask"), "completion_mask"),
    **dict.fromkeys(("assistant_mask", "response_mask", "target_mask"), "completion_mask"),
    **dict.fromkeys(("seq_lens", "seqlens", "doc_lens", "document_lengths"), "seq_lengths"),
    **dict.fromkeys(("segment_ids", "document_ids", "doc_ids", "sequence_ids"), "seq_idx"),
    **dict.fromkeys(("cu_seq_lens", "cu_seqlens_q"), "cu_seqlens"),
}
_MEANINGS = {
    "completion_mask": "marks the tokens to predict, unshifted",
    "seq_lengths": "has the lengths of packed documents",
    "seq_idx": "numbers packed documents",
    "cu_seqlens": "has the offsets of packed documents",
}
_START_OF_LIST = re.compile(r"\[\s*-?\d")  # in a CSV cell, a list of numbers is a string


def holds_token_ids(name: str, value: Any) -> bool:
    """Whether a value in the column ``name`` looks like a list of token ids."""
    if isinstance(value, str):
        return canonical(name) in ID_NAMES and bool(_START_OF_LIST.match(value))
    if not isinstance(value, list) or not value:
        return False
    return canonical(name) == "input ids" or _as_integers(value) is not None


def says_what_is_scored(name: str, value: Any) -> bool:
    """Whether a value in the column ``name`` is a trainer's mask or packing, which a text beside it lacks."""
    key = canonical(name).replace(" ", "_")
    if key in ("labels", "shift_labels"):
        return IGNORE_INDEX in (_as_integers(value) or ())
    if key == "attention_mask":
        return max(_as_integers(value) or [0]) > 1  # it numbers the documents
    keys = ("completion_mask", "assistant_masks", *_PACKING_KEYS, *_UNCLEAR_KEYS)
    return key in keys and bool(_as_integers(value))


def read_token_ids(fields: Fields, column: str) -> dict[str, list[int]] | None:
    """Read the ids in ``column`` as "input_ids", with any masks and labels. None if there are no ids."""
    saved = {"input_ids": fields.get(column)}
    if not saved["input_ids"]:
        return None

    for key in (*_PER_TOKEN_KEYS, *_LENGTH_KEYS):
        if value := fields.optional(key):
            saved[key] = [value] if key == "seq_lengths" and str(value).isdigit() else value
    labels = fields.optional("labels")
    if isinstance(labels, list) or _START_OF_LIST.match(str(labels)):  # not a classifier's single label
        saved["labels"] = labels

    lists: dict[str, list[int]] = {}
    for key, value in saved.items():
        integers = _as_integers(value)
        if integers is None:
            name = column if key == "input_ids" else key
            raise fields.error(f"{name!r} is not a list of whole numbers.")
        if len(integers) > MAX_CHARACTERS:
            raise fields.error(f"it has more than the limit of {MAX_CHARACTERS:,} tokens. Split it.")
        lists[key] = integers

        # The labels may differ in length, because they can be the target of a sequence-to-sequence model.
        id_count = len(lists["input_ids"])
        if key in _PER_TOKEN_KEYS and len(integers) != id_count:
            raise fields.error(
                f"there are {id_count:,} token ids, but {key!r} has {len(integers):,} entries."
            )

    if shifted := lists.pop("shift_labels", None):  # label t is that of token t + 1
        lists.setdefault("labels", [IGNORE_INDEX, *shifted[:-1]])
    _refuse_unclear_columns(fields, lists)
    return lists


def split_documents(fields: Fields, row: dict[str, list[int]]) -> list[dict[str, list[int]]]:
    """The documents of a row from `read_token_ids`: the row itself, unless it is packed."""
    length = len(row["input_ids"])
    mask = row.get("attention_mask") or _implied_mask(row)
    lists = {key: values for key, values in row.items() if key not in _PACKING_KEYS}
    if (len(lists) == len(row) and max(mask) <= 1) or not any(mask):
        return [lists]
    if not all(mask):
        lists["attention_mask"] = mask

    attended = list(compress(range(length), mask))
    starts = _starts_from_lengths(fields, row, attended) | _starts_from_tokens(row, attended)
    bounds = [0, *sorted(start for start in starts if attended[0] < start <= attended[-1]), length]
    if len(bounds) == 2:
        return [lists]
    if len(lists.get("labels", mask)) != length:
        raise fields.error(f"there are {length:,} token ids, but {len(lists['labels']):,} labels.")

    # Padding whose positions are all 0 looks like documents of one token, at either end of the row.
    spans = [(start, end) for start, end in pairwise(bounds) if any(mask[start:end])]
    longer = [index for index, (start, end) in enumerate(spans) if end - start > 1]
    if longer and "position_ids" in row:
        spans = spans[longer[0] : longer[-1] + 1]
    return [{key: values[start:end] for key, values in lists.items()} for start, end in spans]


def _refuse_unclear_columns(fields: Fields, row: dict[str, list[int]]) -> None:
    """Refuse a column that may mask or divide the row, unless a known column does that already."""
    is_masked = "completion_mask" in row or "assistant_masks" in row or IGNORE_INDEX in row.get("labels", ())
    is_divided = any(key in row for key in _PACKING_KEYS)
    attended = row.get("attention_mask")

    for key, known in _UNCLEAR_KEYS.items():
        values = _as_integers(fields.optional(key))
        if not values or (is_masked if known == "completion_mask" else is_divided):
            continue
        if known == "completion_mask":
            matters = not all(values) and values != attended
        elif known == "seq_idx":
            matters = len(set(compress(values, attended or [1] * len(values)))) > 1
        else:
            matters = len(list(filter(None, values))) > 1
        if matters:
            raise fields.error(
                f"it is not clear what {key!r} means. If it {_MEANINGS[known]}, rename it to {known!r}. "
                "To have it ignored, remove it."
            )


def _implied_mask(row: dict[str, list[int]]) -> list[int]:
    """The attention mask of a row that has none. What follows its documents is padding, if it is one id."""
    if "seq_idx" in row and min(row["seq_idx"]) < 0:
        return [int(number >= 0) for number in row["seq_idx"]]
    input_ids = row["input_ids"]
    used = max(sum(row.get("seq_lengths", [len(input_ids)])), 1)
    is_padded = len(set(input_ids[used:])) == 1
    return [int(index < used or not is_padded) for index in range(len(input_ids))]


def _starts_from_tokens(row: dict[str, list[int]], attended: list[int]) -> set[int]:
    """Where documents start, by positions that stop counting up, or by a mask that numbers the documents."""
    starts: set[int] = set()
    if positions := row.get("position_ids"):
        steps = (
            (token, positions[token] - positions[last], token - last) for last, token in pairwise(attended)
        )
        starts.update(token for token, step, distance in steps if step not in (1, distance))
    for key in ("attention_mask", "seq_idx"):
        if numbers := row.get(key):
            starts.update(token for last, token in pairwise(attended) if numbers[token] != numbers[last])
    return starts


def _starts_from_lengths(fields: Fields, row: dict[str, list[int]], attended: list[int]) -> set[int]:
    """Where documents start, by a list of their lengths. Those may count a row's padding, or leave it out."""
    key = next((key for key in _LENGTH_KEYS if key in row), None)
    if key is None:
        return set()

    ends = list(accumulate(row[key])) if key == "seq_lengths" else row[key]
    if ends == sorted(ends) and ends[0] >= 0:
        if ends[-1] == len(row["input_ids"]):
            return set(ends)
        if ends[-1] == len(attended):
            return {attended[end] for end in ends if end < len(attended)}
    raise fields.error(
        f"there are {len(attended):,} token ids, but the lengths in {key!r} make {ends[-1]:,}. "
        "If the row is padded, save its 'attention_mask' too."
    )


def _as_integers(value: Any) -> list[int] | None:
    """Convert a list, or the string that pandas writes for one. None unless every entry is a whole number."""
    if isinstance(value, str) and _START_OF_LIST.match(value) and value.endswith("]"):
        value = value[1:-1].replace(",", " ").split()
    if not isinstance(value, list):
        return None

    try:
        numbers = [entry if isinstance(entry, int) else float(entry) for entry in value]
        integers = list(map(int, numbers))
    except (TypeError, ValueError, OverflowError):
        return None
    return integers if integers == numbers else None
