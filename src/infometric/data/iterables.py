"""Data that is given in Python rather than as a file: a list, a generator or a ``datasets.Dataset``.

Strings are read like the lines of a .txt file. Chats and records are read like the lines of a .jsonl file.
Datasets, tensors and data frames are recognised without importing their libraries.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import count
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.data.json_files import as_record
from infometric.data.lines import read_pieces
from infometric.data.records import broken

NAME = "data"  # what messages call it, in place of a file's path

_ACCEPTED = "Give a path, or an iterable of strings, chats (lists of messages) or records (mappings)."


class Items:
    """Streams ``(row, item)`` from the user's iterable any number of times, with rows counted from 1.

    Each item is a copy in the types that JSON has, so the user's own objects are never changed.
    """

    def __init__(self, data: Any) -> None:
        _check_iterable(data)
        self._data = data
        # Arrow gives all dicts of a column the same keys, and fills those that were absent with None.
        self._drop_none = any(base.__module__.startswith("datasets.") for base in type(data).__mro__)

        # An iterator can be read only once, so its items are kept. They are taken no sooner than they are
        # needed, because with a limit on the examples it may be endless.
        is_one_shot = iter(data) is iter(data)
        self._kept: list[Any] | None = [] if is_one_shot else None
        self._unread = self._convert(data) if is_one_shot else iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._kept is not None:
            return enumerate(self._replay(self._kept), start=1)
        if isinstance(self._data, Iterable) or not hasattr(self._data, "__len__"):
            return enumerate(self._convert(self._data), start=1)

        # A map-style torch Dataset need not raise IndexError at its end.
        by_index = (self._data[index] for index in range(len(self._data)))
        return enumerate(self._convert(by_index), start=1)

    def holds_strings(self) -> bool:
        """Whether the first item that is not None is a string."""
        first = next((item for _, item in self if item is not None), "")
        return isinstance(first, str)

    def _replay(self, kept: list[Any]) -> Iterator[Any]:
        for index in count():
            if index == len(kept):
                try:
                    kept.append(next(self._unread))
                except StopIteration:
                    return
            yield kept[index]

    def _convert(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if isinstance(item, Mapping):
                # A record keeps its own None values: a row without a text is left out, and is no error.
                yield {str(key): _to_builtin(value, self._drop_none) for key, value in item.items()}
            else:
                yield _to_builtin(item, self._drop_none)


class StringItems:
    """Streams ``(row, text)`` from an iterable of strings. None counts as an empty string."""

    def __init__(self, items: Items) -> None:
        self.path = NAME
        self.remarks: dict[str, str] = {}
        self._items = items

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for row, item in self._items:
            text = "" if item is None else item
            if not isinstance(text, str):
                cause = f"this item is of the type {type(item).__name__}, but the first is a string."
                raise broken(NAME, row, f"{cause} Give strings only, or records only.")
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise broken(NAME, row, "the text holds half of a \\u surrogate pair.") from error
            yield row, text.removeprefix("\ufeff")

    def pieces(self) -> Iterator[tuple[int, str]]:
        """The lines of a file with these strings in it, each ended by a line feed unless it has one."""
        for row, text in self:
            ended = text if text.endswith("\n") else text + "\n"
            for piece in read_pieces(io.StringIO(ended, newline=None)):
                yield row, piece


class RecordItems:
    """Streams ``(row, record)`` from an iterable of records, chats or lists of token ids."""

    def __init__(self, items: Items) -> None:
        self.path = NAME
        self.remarks: dict[str, str] = {}
        self._items = items

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for row, item in self._items:
            if _is_data_frame(item):
                cause = f"this item is a {type(item).__name__}, not one record."
                raise broken(NAME, row, f"{cause} For a Dataset, pass data.with_format(None).")

            record = as_record(item)
            if record is None:
                cause = f"{repr(item)[:40]} is not a string, a chat, a record or a list of token ids."
                raise broken(NAME, row, f'{cause} Name its parts, as in {{"text": ..., "label": ...}}.')
            yield row, record


def _check_iterable(data: Any) -> None:
    """Refuse what cannot be iterated, and what would be misread because iterating it gives no examples."""
    type_name = type(data).__name__
    if isinstance(data, Mapping):
        keys = list(data)
        if keys and all(hasattr(split, "column_names") for split in data.values()):
            raise ArgumentError(f"data has the splits {keys}.\nChoose one, as in data[{keys[0]!r}].")
        raise ArgumentError(
            f"data is one {type_name}, not an iterable of examples.\nIf it holds columns, pass one of them "
            "or datasets.Dataset.from_dict(data). If it is a single record, put it in a list."
        )
    if _is_data_frame(data):
        raise ArgumentError(
            f"data is a {type_name}, and iterating it gives columns, not rows.\nPass its rows: "
            'data.to_dict("records") in pandas, data.to_dicts() in Polars, data.to_pylist() in PyArrow.'
        )
    if isinstance(data, Set):
        raise ArgumentError(f"data is a {type_name}, whose order can differ between runs.\nPass a list.")
    if isinstance(data, bytes | bytearray):
        raise ArgumentError(f"data is {type_name}.\n{_ACCEPTED}")
    try:
        iter(data)
    except TypeError as error:
        raise ArgumentError(f"data of the type {type_name} cannot be iterated.\n{_ACCEPTED}") from error


def _is_data_frame(value: Any) -> bool:
    """Whether a value is a table of pandas, Polars or PyArrow."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def _to_builtin(value: Any, drop_none: bool) -> Any:
    """A deep copy in which tensors, arrays and tuples are lists, and their scalars are Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_builtin(entry, drop_none) for entry in value]
    if isinstance(value, Mapping):
        return {
            str(key): _to_builtin(entry, drop_none)
            for key, entry in value.items()
            if entry is not None or not drop_none
        }
    return value
