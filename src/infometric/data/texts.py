"""Readers of texts: one to a line, running on, or in records that may also hold chats or token ids."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from infometric.data.columns import SAMPLE, Fields, Wanted, canonical, choose, label_of
from infometric.data.lines import MAX_CHARACTERS, TOO_LONG, composed
from infometric.data.records import Kind, Origin, Record, broken, counted
from infometric.data.shapes import Columns, Shape, find_shape, strings_of

_PIECE = 2**16  # characters of running text that are tokenized at once
_LAST_GAP = re.compile(r"(?s:.*)\w(?= \w)")  # tokenizers cut there too


class Source(Protocol):
    """Streams a file's records as ``(row, object)``."""

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]: ...


class LineSource(Protocol):
    """Streams ``(row, line)`` from a text file or from strings."""

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    def __iter__(self) -> Iterator[tuple[int, str]]: ...

    def pieces(self) -> Iterator[tuple[int, str]]: ...


class TextReader(ABC):
    """Composes accents, which some programs save apart, and leaves out and counts records without text."""

    def __init__(self, source: LineSource | Source, wanted: Wanted) -> None:
        self.path, self.remarks, self._wanted = source.path, source.remarks, wanted

    @property
    def kind(self) -> Kind:
        return self._shape.kind if self._shape else "texts"

    def __iter__(self) -> Iterator[Record]:
        empty = 0
        for record in self._records():
            if self._shape and record.value:
                yield record
            elif not self._shape and any(text.strip() for text in record.value):
                if sum(map(len, record.value)) > MAX_CHARACTERS:
                    raise broken(self.path, record.row, f"{TOO_LONG} Split it.")
                yield replace(record, value=tuple(map(composed, record.value)))
            else:
                empty += 1
                self.remarks["empty"] = f"Left out for having no text: {counted(empty, 'row')}."

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        return ((1, repr(record.value).encode()) for record in islice(self, limit))

    @abstractmethod
    def _records(self) -> Iterator[Record]: ...

    @cached_property
    def _shape(self) -> Shape | None:
        return None

    def _shaped(
        self, shape: Shape, records: Iterator[Fields], row: int, names: list[str]
    ) -> Iterator[Record]:
        self.remarks["column"] = shape.remark
        label = label_of(self.path, row, names, self._wanted)
        for own in records:
            yield Record(own.row, shape.read(own), None if label is None else own.get(names[label]))

    def _remark_on(self, names: list[str]) -> None:
        if not self._wanted.texts:
            listed = " and ".join(map(repr, names))
            self.remarks["column"] = f"The text is in the column{'s' * (len(names) > 1)} {listed}."


class PlainText(TextReader):
    """A text on each line that is not blank, without the spaces around it."""

    def __init__(self, lines: LineSource, wanted: Wanted) -> None:
        if wanted.texts or wanted.label or wanted.answer:
            remedy = "Use .csv, .tsv or .jsonl." if isinstance(lines.path, Path) else "Give records instead."
            raise broken(lines.path, None, f"plain text has no columns. {remedy}")
        super().__init__(lines, wanted)
        self._lines = lines

    def _records(self) -> Iterator[Record]:
        return (Record(number, (text,)) for number, line in self._lines if (text := line.strip()))


class RunningText(PlainText):
    """All of a file with its line ends, in pieces that are cut between words where there are any."""

    def __iter__(self) -> Iterator[Record]:
        held, size, first = [], 0, 1
        for number, line in self._lines.pieces():
            held.append(line)
            if (size := size + len(line)) >= _PIECE:
                text = "".join(held)
                cut = gap.end() if (gap := _LAST_GAP.match(text, size - _PIECE // 2)) else size
                yield Record(first, (composed(text[:cut]),))
                held, size, first = [text[cut:]], size - cut, number
        if text := "".join(held).rstrip():
            yield Record(first, (composed(text),))


class Objects(TextReader):
    """Records with named parts. The first ones decide which parts are read."""

    def __init__(self, source: Source, wanted: Wanted) -> None:
        super().__init__(source, wanted)
        self._source = source

    @cached_property
    def _sample(self) -> tuple[int, Columns]:
        """The first record's row, and the columns."""
        first, spellings = 0, {}
        values: dict[str, list[Any]] = {}
        for record in islice(self._fields(), SAMPLE):
            first = first or record.row
            for key, value in record.parts.items():
                spellings[name := canonical(key)] = key
                values.setdefault(name, []).append(value[:1000] if isinstance(value, str | bytes) else value)
        if not first:
            raise broken(self.path, None, "there are no examples in it.")
        return first, list(zip(spellings.values(), values.values(), strict=True))

    @cached_property
    def _shape(self) -> Shape | None:
        return find_shape(self.path, *self._sample, self._wanted)

    def _fields(self) -> Iterator[Fields]:
        for row, parts in self._source:
            if isinstance(languages := parts.get("translation"), dict):
                parts = languages | {key: value for key, value in parts.items() if key != "translation"}
            yield Fields(self.path, row, parts)

    def _records(self) -> Iterator[Record]:
        row, columns = self._sample
        names = [name for name, _ in columns]
        if self._shape:
            yield from self._shaped(self._shape, self._fields(), row, names)
            return
        texts, label = choose(self.path, row, strings_of(columns), self._wanted)
        keys = list(self._wanted.texts) or [names[place] for place in texts]
        self._remark_on(keys)
        for own in self._fields():
            yield Record(
                own.row, tuple(map(own.text, keys)), None if label is None else own.get(names[label])
            )
