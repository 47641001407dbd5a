"""Readers of text: an example on each line, one running text, or structured records.

A reader takes its rows from a source, which is a file or an iterable. Structured records may also hold chats
or token ids; a `RecordFormat` then says which columns those are in, and reads them. ``remarks`` are sentences
for the user on how the data was read, keyed by topic. A reader adds its own to those of its source.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from infometric.data.columns import (
    SAMPLE_SIZE,
    ColumnSample,
    ReadOptions,
    choose_label_column,
    choose_text_columns,
)
from infometric.data.fields import Fields, canonical
from infometric.data.formats import RecordFormat, find_format
from infometric.data.normalization import to_nfc
from infometric.data.records import (
    MAX_CHARACTERS,
    TOO_LONG,
    Origin,
    Record,
    RecordKind,
    data_error,
    format_count,
)
from infometric.data.token_ids import split_documents

_CHUNK_CHARACTERS = 2**16  # running text is tokenized in chunks of about this length
_SAMPLED_CHARACTERS = 1000  # of each value, when the columns are chosen

# Matches up to the last space between two words. Tokenizers split there too, so a cut changes no token.
_UP_TO_LAST_WORD_BREAK = re.compile(r"(?s:.*)\w(?= \w)")


class LineSource(Protocol):
    """Streams ``(row, line)`` from a text file or from strings."""

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    def __iter__(self) -> Iterator[tuple[int, str]]: ...

    def pieces(self) -> Iterator[tuple[int, str]]:
        """The lines with their line feeds, and very long lines in several pieces."""


class RecordSource(Protocol):
    """Streams ``(row, dict)`` from JSON, Parquet or Arrow files, or from mappings."""

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]: ...


class TextReader(ABC):
    """The base of the readers of text. It normalizes texts to NFC, and skips and counts empty records."""

    def __init__(self, source: LineSource | RecordSource, options: ReadOptions) -> None:
        self.path = source.path
        self.remarks = source.remarks
        self._options = options

    @property
    def kind(self) -> RecordKind:
        return self._format.kind if self._format else "texts"

    def __iter__(self) -> Iterator[Record]:
        empty_rows = 0
        skipped = 0
        for record in self._raw_records():
            if self._is_empty(record):
                empty_rows += 1
                skipped += 1
                self.remarks["empty"] = f"Left out for having no text: {format_count(empty_rows, 'row')}."
                continue

            value = record.value
            if not self._format:  # `RecordFormat.read` has already checked and normalized the others
                if sum(map(len, value)) > MAX_CHARACTERS:
                    raise data_error(self.path, record.row, f"{TOO_LONG} Split it.")
                value = tuple(map(to_nfc, value))
            yield Record(record.row, value, record.label, record.skipped + skipped)
            skipped = 0

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        """For each of the first ``limit`` records, yield 1, to count it, and its bytes, to hash it."""
        for record in islice(self, limit):
            yield 1, repr(record.value).encode()

    @abstractmethod
    def _raw_records(self) -> Iterator[Record]:
        """Yield a record for each row, including the empty ones."""

    @cached_property
    def _format(self) -> RecordFormat | None:
        """How to read the records if they hold chats or token ids. None if they are plain texts."""
        return None

    def _is_empty(self, record: Record) -> bool:
        if self._format:
            return not record.value
        return not any(text.strip() for text in record.value)

    def _read_formatted(
        self, record_format: RecordFormat, rows: Iterator[Fields], header_row: int, names: list[str]
    ) -> Iterator[Record]:
        """Read chats or token ids from rows with the columns ``names``."""
        self.remarks["column"] = record_format.remark
        label_index = choose_label_column(self.path, header_row, names, self._options)
        for fields in rows:
            value = record_format.read(fields)
            label = None if label_index is None else fields.get(names[label_index])
            examples = (
                split_documents(fields, value) if value and record_format.kind == "token ids" else [value]
            )
            if len(examples) > 1:
                self.remarks["packed"] = "Rows are packed, and each of their documents is an example."
            for example in examples:
                yield Record(fields.row, example, label)

    def _remark_on_text_columns(self, names: list[str]) -> None:
        """Tell the user which columns were inferred."""
        if self._options.text_columns:
            return
        noun = "columns" if len(names) > 1 else "column"
        self.remarks["column"] = f"The text is in the {noun} {' and '.join(map(repr, names))}."


class LineReader(TextReader):
    """Reads each line that is not blank as an example, without the white space around it."""

    def __init__(self, lines: LineSource, options: ReadOptions) -> None:
        if options.text_columns or options.label_column or options.answer_column:
            remedy = "Use .csv, .tsv or .jsonl." if isinstance(lines.path, Path) else "Give records instead."
            raise data_error(lines.path, None, f"plain text has no columns. {remedy}")
        super().__init__(lines, options)
        self._lines = lines

    def _raw_records(self) -> Iterator[Record]:
        previous = 0
        for number, line in self._lines:
            if text := line.strip():
                yield Record(number, (text,), skipped=number - previous - 1)
                previous = number


class RunningTextReader(LineReader):
    """Reads all lines as one text with its line feeds, to be cut into windows of tokens (``pack``).

    Each record is a chunk of that text, cut between two words where possible.
    """

    def __iter__(self) -> Iterator[Record]:
        pending: list[str] = []
        pending_length = 0
        first_row = 1
        for number, line in self._lines.pieces():
            pending.append(line)
            pending_length += len(line)
            if pending_length < _CHUNK_CHARACTERS:
                continue

            text = "".join(pending)
            word_break = _UP_TO_LAST_WORD_BREAK.match(text, pos=len(text) - _CHUNK_CHARACTERS // 2)
            cut = word_break.end() if word_break else len(text)
            yield Record(first_row, (to_nfc(text[:cut]),))

            pending = [text[cut:]]
            pending_length = len(text) - cut
            first_row = number

        if text := "".join(pending).rstrip():
            yield Record(first_row, (to_nfc(text),))


class StructuredReader(TextReader):
    """Reads records with named fields. A sample of the first records decides which fields are read."""

    def __init__(self, source: RecordSource, options: ReadOptions) -> None:
        super().__init__(source, options)
        self._source = source

    def _raw_records(self) -> Iterator[Record]:
        first_row, columns = self._sample
        names = [column.name for column in columns]
        if self._format:
            yield from self._read_formatted(self._format, self._rows(), first_row, names)
            return

        string_columns = [column.only_strings() for column in columns]
        text_indices = choose_text_columns(self.path, first_row, string_columns, self._options)
        label_index = choose_label_column(self.path, first_row, names, self._options)

        # Prefer the names as the user wrote them, which can tell apart keys such as "text" and "Text".
        text_names = list(self._options.text_columns) or [names[index] for index in text_indices]
        self._remark_on_text_columns(text_names)

        for fields in self._rows():
            texts = tuple(map(fields.text, text_names))
            label = None if label_index is None else fields.get(names[label_index])
            yield Record(fields.row, texts, label)

    @cached_property
    def _format(self) -> RecordFormat | None:
        first_row, columns = self._sample
        return find_format(self.path, first_row, columns, self._options)

    @cached_property
    def _sample(self) -> tuple[int, list[ColumnSample]]:
        """The row of the first record, and the columns with their first values.

        Keys that differ only in letter case or in their spaces, underscores and hyphens are one column.
        """
        first_row = None
        keys_as_written: dict[str, str] = {}
        values: dict[str, list[Any]] = {}
        for fields in islice(self._rows(), SAMPLE_SIZE):
            if first_row is None:
                first_row = fields.row
            for key, value in fields.values.items():
                if isinstance(value, str | bytes):
                    value = value[:_SAMPLED_CHARACTERS]
                keys_as_written[canonical(key)] = key
                values.setdefault(canonical(key), []).append(value)

        if first_row is None:
            raise data_error(self.path, None, "there are no examples in it.")
        return first_row, [ColumnSample(keys_as_written[name], values[name]) for name in keys_as_written]

    def _rows(self) -> Iterator[Fields]:
        for row, values in self._source:
            # Translation data sets nest their texts, as in {"translation": {"de": ..., "en": ...}}.
            languages = values.get("translation")
            if isinstance(languages, dict):
                values = languages | {key: value for key, value in values.items() if key != "translation"}
            yield Fields(self.path, row, values)
