"""What every reader of DATA gives, and how it complains."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from infometric.core.errors import DataError

Kind = Literal["texts", "chats", "token ids", "arrays", "images"]
Origin = Path | str  # what messages name: a file or folder, or "data" for an iterable


@dataclass(frozen=True)
class Record:
    """One example, from a line of a text file or a place among the others: its ``row``, counted from 1.

    The ``value`` is a text or a pair of them as a tuple, a `Chat`, lists of token ids or arrays by name,
    or the path of an image.
    """

    row: int
    value: Any
    label: Any = None


class Reader(Protocol):
    """Streams a file's records, as often as it is asked to.

    Its ``remarks`` are what the user should know about how the file or folder has been read, by topic.
    """

    remarks: dict[str, str]

    @property
    def path(self) -> Origin: ...

    @property
    def kind(self) -> Kind: ...

    def __iter__(self) -> Iterator[Record]: ...

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        """Check the first ``limit`` records. Gives their bytes in pieces, each with the records it adds."""


def broken(path: Origin, row: int | None, cause: str) -> DataError:
    """An error of one line that names the file, the row and the cause."""
    return DataError(f"{path}: {cause}" if row is None else f"{path}, row {row}: {cause}")


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
