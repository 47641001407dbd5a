"""What all readers share: the record that they yield, their interface, and the form of their errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from infometric.core.errors import DataError
from infometric.core.wording import Phrase

MAX_CHARACTERS = 1_000_000  # in one record
TOO_LONG = f"the record is longer than the limit of {MAX_CHARACTERS:,} characters."

RecordKind = Literal["texts", "chats", "token ids", "arrays", "images"]
Origin = Path | str  # what messages name: a file or folder, or "data" for an iterable


@dataclass(frozen=True)
class Record:
    """One example.

    Attributes:
        row: Where the example is, counted from 1: its line in a text file, or else its position.
        value: By the reader's kind, a tuple of one or two texts, a `Chat`, a dict of lists of token ids,
            a dict of arrays, or the path of an image.
        label: The example's label as it was saved, or None.
    """

    row: int
    value: Any
    label: Any = None


class Reader(Protocol):
    """Streams records from the start each time that it is iterated.

    Attributes:
        remarks: Sentences for the user on how the data was read, such as which column held the text. They
            are added while reading, and keyed by topic so that reading again repeats none.
    """

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    @property
    def kind(self) -> RecordKind: ...

    def __iter__(self) -> Iterator[Record]: ...

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        """Check the first ``limit`` records, and yield ``(count, bytes)`` for `opening.check_records`.

        That adds up the counts to get the number of records, and hashes the bytes.
        """


def data_error(path: Origin, row: int | None, message: str) -> DataError:
    """Build an error of one line that names the file and the row. The message may be a `Phrase`."""
    if row is None:
        return DataError(Phrase("{path}: {message}", path=path, message=message))
    return DataError(Phrase("{path}, row {row}: {message}", path=path, row=row, message=message))


def format_count(count: int, noun: str) -> str:
    """Write a number with its noun in the singular or the plural.

    >>> format_count(1, "row"), format_count(1200, "row")
    ('1 row', '1,200 rows')
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
