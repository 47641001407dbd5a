"""Data that is given in Python rather than as a file: a list, a generator or a ``datasets.Dataset``.

Strings are read like the lines of a .txt file. Chats and records are read like the lines of a .jsonl file.
Datasets, tensors and data frames are recognised without importing their libraries.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.data.json_files import as_record
from infometric.data.lines import split_lines
from infometric.data.records import data_error

_NAME = "data"  # what messages call it, in place of a file's path

_ACCEPTED = "Give a path, or an iterable of strings, chats (lists of messages) or records (mappings)."


class CachedIterator:
    """Makes a one-shot iterator readable again, by keeping a copy of each item in a list.

    Items are taken no sooner than they are needed: with a limit on the examples, the iterator may be endless.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._cache: list[Any] = []
        self._exhausted = False

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while index < len(self._cache) or self._cache_next():
            yield self._cache[index]
            index += 1

    def _cache_next(self) -> bool:
        """Add one item to the cache. Returns False at the end of the iterator."""
        if self._exhausted:  # not asked again, because a file may have been closed since
            return False
        try:
            item = next(self._iterator)
        except StopIteration:
            self._exhausted = True
            return False
        self._cache.append(to_builtin(item))  # a generator may yield one object over and over
        return True


class IterableRows:
    """Streams ``(row, item)`` from an iterable that can be read again, with rows counted from 1.

    Each item is a copy in the types that JSON has, so the user's own objects are never changed.
    """

    def __init__(self, data: Any) -> None:
        _check_iterable(data)
        self._data = data
        self._is_dataset = any(base.__module__.startswith("datasets.") for base in type(data).__mro__)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        items = self._data
        if isinstance(items, Sized) and not isinstance(items, Iterable):
            # A map-style torch Dataset need not raise IndexError at its end.
            items = (self._data[index] for index in range(len(self._data)))

        for row, item in enumerate(items, start=1):
            yield row, self._convert(item)

    def holds_strings(self) -> bool:
        """Whether the first item that is not None is a string. An empty iterable counts as strings."""
        for _, item in self:
            if item is not None:
                return isinstance(item, str)
        return True

    def holds_messages(self) -> bool:
        """Whether the first item is a single message, as it is if the iterable is one chat."""
        for _, item in self:
            return isinstance(item, dict) and item.keys() == {"role", "content"}
        return False

    def _convert(self, item: Any) -> Any:
        # Arrow gives all the dicts of a column the same keys, and fills in None for those that were absent.
        # Left in, these would reach a chat template, for example as arguments of a tool call.
        drop_none = self._is_dataset
        if not isinstance(item, Mapping):
            return to_builtin(item, drop_none)

        # A column that is None stays: a row without a text is then left out, where a missing key is an error.
        return {str(column): to_builtin(value, drop_none) for column, value in item.items()}


class StringRows:
    """Streams ``(row, text)`` from an iterable of strings. None counts as an empty string."""

    def __init__(self, rows: IterableRows) -> None:
        self.path = _NAME
        self.remarks: dict[str, str] = {}
        self._rows = rows

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for row, item in self._rows:
            text = "" if item is None else item
            if not isinstance(text, str):
                cause = f"this item is of the type {type(item).__name__}, but the first is a string."
                raise data_error(_NAME, row, f"{cause} Give strings only, or records only.")
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise data_error(_NAME, row, "the text holds half of a \\u surrogate pair.") from error
            yield row, text.removeprefix("\ufeff")

    def pieces(self) -> Iterator[tuple[int, str]]:
        """The lines of a file with these strings in it, each ended by a line feed unless it has one."""
        for row, text in self:
            if not text.endswith("\n"):
                text += "\n"
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            for piece in split_lines([text]):
                yield row, piece


class RecordRows:
    """Streams ``(row, record)`` from an iterable of records, chats or lists of token ids."""

    def __init__(self, rows: IterableRows) -> None:
        self.path = _NAME
        self.remarks: dict[str, str] = {}
        self._rows = rows

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for row, item in self._rows:
            if _is_data_frame(item):
                cause = f"this item is a {type(item).__name__}, not one record."
                raise data_error(_NAME, row, f"{cause} For a Dataset, pass data.with_format(None).")

            record = as_record(item)
            if record is None:
                cause = f"{repr(item)[:40]} is not a string, a chat, a record or a list of token ids."
                raise data_error(_NAME, row, f'{cause} Name its parts, as in {{"text": ..., "label": ...}}.')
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
    if isinstance(data, set | frozenset):
        raise ArgumentError(f"data is a {type_name}, whose order can differ between runs.\nPass a list.")
    if isinstance(data, bytes | bytearray):
        raise ArgumentError(f"data is {type_name}.\n{_ACCEPTED}")
    if isinstance(data, list | tuple) and data and all(map(_names_file, data)):
        raise ArgumentError(
            f"data is a {type_name} of files, whose names would be read as the texts.\n"
            "Pass one path, or the files' contents, as from datasets.load_dataset(..., data_files=data)."
        )
    try:
        iter(data)
    except TypeError as error:
        raise ArgumentError(f"data of the type {type_name} cannot be iterated.\n{_ACCEPTED}") from error


def _names_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)


def _is_data_frame(value: Any) -> bool:
    """Whether a value is a table of pandas, Polars or PyArrow."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def to_builtin(value: Any, drop_none: bool = False) -> Any:
    """A deep copy in which tensors, arrays and tuples are lists, and their scalars are Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_builtin(entry, drop_none) for entry in value]
    if isinstance(value, Mapping):
        return {
            str(key): to_builtin(entry, drop_none)
            for key, entry in value.items()
            if entry is not None or not drop_none
        }
    return value
