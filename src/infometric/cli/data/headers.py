"""Find a table's delimiter and header from its first rows.

``csv.Sniffer`` is of no use here: prose is full of commas and quotes, and it knows nothing of titles. So the
header is looked for under each delimiter, first by the name of the text's column and then by its shape.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from infometric.cli.data.columns import TEXT_NAMES, canonical, is_number, is_numeric, is_prose, names_text
from infometric.cli.data.records import broken

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_ABOVE = 30  # rows that may stand above the header


@dataclass(frozen=True)
class Reading:
    """A table's first rows that are not blank, as read with one delimiter and with or without quoting."""

    delimiter: str
    quoted: bool
    rows: list[Row]

    @cached_property
    def width(self) -> int:
        """The number of cells that most rows have."""
        return _commonest([len(cells) for _, cells in self.rows])

    @cached_property
    def fit(self) -> int:
        """How many rows have that many, if it is more than one."""
        return sum(len(cells) == self.width for _, cells in self.rows) if self.width > 1 else 0

    def column(self, place: int, start: int) -> list[str]:
        """A column's cells, without those of the first ``start`` rows."""
        return [cells[place] for _, cells in self.rows[start:] if place < len(cells)]


def find_header(
    path: Path, whole: Reading, splits: Sequence[Reading], name: str | None
) -> tuple[Reading, int]:
    """The right reading, and how many of its rows come before the data.

    Args:
        path: The file.
        whole: Its rows as one column.
        splits: Its rows under each delimiter.
        name: The text's column, if the user has named it.
    """
    best = max(splits, key=lambda reading: reading.fit)
    if not name and _is_table(best):  # a usual name in a title, or under another delimiter, is chance
        usual = _commonest([span(cells) for _, cells in best.rows])
        found = [(best, start) for start in _named(best, None) if span(best.rows[start - 1][1]) >= usual]
    else:
        found = [(own, start) for own in splits for start in _named(own, name) if own.rows[start - 1][1][1:]]
        found += [(whole, start) for start in _named(whole, name)]
    if found:
        reading, start = max(found, key=lambda pair: _merit(*pair))
    else:
        reading = best if best.fit else whole
        start = _first_full(reading)
    row, cells = reading.rows[start - 1]
    if not name and _may_be_title(reading, start):
        cause = f"the header could be {cells[0][:40]!r} or {reading.rows[start][1][0][:40]!r}, below it."
        raise broken(path, row, f"{cause} Choose with --text-column.")
    over_numbers = any(cell and is_numeric(reading.column(place, start)) for place, cell in enumerate(cells))
    plain = start == 1 and not any(" " in cell for cell in cells)
    if not (found or name or (_could_be_header(cells) and (over_numbers or plain))):
        remedy = "Name the text's column with --text-column, or pass --no-header if there is none."
        raise broken(path, row, f"this does not look like a header. {remedy}")
    return reading, start


def _named(reading: Reading, name: str | None) -> list[int]:
    """The rows, from 1, that name the text's column: as the user did, or in a usual way."""

    def names_it(cells: list[str], place: int, start: int) -> bool:
        if name:
            return canonical(cells[place]) == canonical(name)
        if not (names_text(cells[place]) and _could_be_header(cells)):
            return False
        # Further down, "text" may be a value, and "good review" a text.
        under_titles = all(_filled(above) < _filled(cells) for _, above in reading.rows[: start - 1])
        usual = under_titles or canonical(cells[place]) in TEXT_NAMES
        return start == 1 or (usual and is_prose(reading.column(place, start)))

    rows = enumerate(reading.rows[:_ABOVE], start=1)
    return [
        start
        for start, (_, cells) in rows
        if any(names_it(cells, place, start) for place in range(len(cells)))
    ]


def _merit(reading: Reading, start: int) -> tuple[bool, int, bool, int]:
    """Titles and texts may hold the column's name too.

    The header is the row that most rows below it fit. Among such, it has the most columns, then the plainest
    name, and then it comes first.
    """
    row, cells = reading.rows[start - 1]
    fits = _commonest([len(below) for _, below in reading.rows[start:]]) >= span(cells)
    return fits, span(cells), any(canonical(cell) in TEXT_NAMES for cell in cells), -row


def _may_be_title(reading: Reading, start: int) -> bool:
    """Whether the header of a single column has no usual name, and a lone word above the texts follows it."""
    (_, names), *below = reading.rows[start - 1 :]
    if len(names) > 1 or len(below) < 2 or canonical(names[0]) in TEXT_NAMES:
        return False
    word, texts = below[0][1][0], reading.column(0, start + 1)
    return _could_be_header(names) and word.isascii() and word.isidentifier() and is_prose(texts)


def _is_table(reading: Reading) -> bool:
    """Whether there are several columns throughout, under a row that could be their header."""
    rows = [cells for _, cells in reading.rows[_first_full(reading) - 1 :]]
    even = all(len(cells) == reading.width > 1 for cells in rows)
    return len(rows) > 1 and even and _could_be_header(rows[0])


def _first_full(reading: Reading) -> int:
    """The first row, from 1, that is as full as most. The index that pandas writes has no name."""
    usual = _commonest([_filled(cells) for _, cells in reading.rows])
    rows = enumerate((cells for _, cells in reading.rows), start=1)
    return next(
        (n for n, cells in rows if len(cells) >= reading.width and _filled(cells) + (not cells[0]) >= usual),
        1,
    )


def _could_be_header(cells: list[str]) -> bool:
    return all(
        len(c) <= 64 and len(c.split()) <= 5 and not is_number(c) and not c.endswith("!") for c in cells
    )


def span(cells: list[str]) -> int:
    """How many columns a header has: up to its last name, as the index that pandas writes has none."""
    return max(place + 1 for place, cell in enumerate(cells) if cell)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _commonest(counts: list[int]) -> int:
    """In a tie, the one that comes last: titles come first."""
    return Counter(reversed(counts)).most_common(1)[0][0] if counts else 0
