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
        value: The example itself. Its type depends on the reader's ``kind``:

            - ``"texts"``: a tuple of one or two strings.
            - ``"chats"``: a `Chat`.
            - ``"token ids"``: a dict of lists of integers, such as ``"input_ids"``.
            - ``"arrays"``: a dict of NumPy arrays.
            - ``"images"``: the path of the image's file.
        label: The example's label as it was saved, or None.
        skipped: How many empty records were left out just before this one.
    """

    row: int
    value: Any
    label: Any = None
    skipped: int = 0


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
        """Read the first ``limit`` records, or all for None, so that they can be counted and hashed.

        Yields:
            Pairs ``(count, bytes)``. The counts add up to the number of records, and the bytes, in order,
            identify their content. A pair may stand for one record, for many, or for none.

        Raises:
            DataError: A record is malformed.
        """


def data_error(path: Origin, row: int | None, message: str) -> DataError:
    """Build an error of one line that names the file and the row.

    The message may be a `Phrase`: a string whose options can be respelled, as ``--max-length`` for the
    command and ``max_length`` for Python. An f-string would lose that, so the whole line is a `Phrase` too.
    """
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
