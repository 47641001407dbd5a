"""Read records that are already tokenized, with the masks and labels that were saved beside their ids."""

import re
from typing import Any

from infometric.data.fields import Fields, canonical
from infometric.data.records import MAX_CHARACTERS

ID_NAMES = ("input ids", "token ids", "tokens", "ids")

# The columns with an entry for each token that tokenizers and trainers save.
_PER_TOKEN_KEYS = ("attention_mask", "token_type_ids", "completion_mask", "assistant_masks")
_START_OF_LIST = re.compile(r"\[\s*-?\d")  # in a CSV cell, a list of numbers is a string


def holds_token_ids(name: str, value: Any) -> bool:
    """Whether a value in the column ``name`` looks like a list of token ids."""
    if isinstance(value, str):
        return canonical(name) in ID_NAMES and bool(_START_OF_LIST.match(value))
    if not isinstance(value, list) or not value:
        return False
    return canonical(name) == "input ids" or _as_integers(value) is not None


def read_token_ids(fields: Fields, column: str) -> dict[str, list[int]] | None:
    """Read the ids in ``column`` as "input_ids", with any masks and labels. None if there are no ids."""
    saved = {"input_ids": fields.get(column)}
    if not saved["input_ids"]:
        return None

    for key in _PER_TOKEN_KEYS:
        if value := fields.optional(key):
            saved[key] = value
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
        if key != "labels" and len(integers) != id_count:
            raise fields.error(
                f"there are {id_count:,} token ids, but {key!r} has {len(integers):,} entries."
            )
    return lists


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
