"""Find the delimiter and the header of a CSV or TSV file from its first rows.

The delimiter is the one that splits the most rows into equally many cells. The header is the first row that
has the name of the text column and fits the rows below it, or else the row with the fewest empty cells.
``csv.Sniffer`` is of no use here: prose is full of commas and quotes, and it does not expect title rows.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from infometric.core.wording import Option, Phrase
from infometric.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    TEXT_COLUMN_OPTION,
    TEXT_NAMES,
    ColumnSample,
    is_numeric,
    is_prose,
    is_text_name,
)
from infometric.data.fields import canonical
from infometric.data.header_evidence import HINT, SIGN, USUAL_NAME, header_score
from infometric.data.records import data_error

NO_DELIMITER = ""  # for a table of one column, whose rows are not split

_MAX_HEADER_CANDIDATES = 30  # the header must be among this many first rows
_MAX_NAME_CHARACTERS = 64
_MAX_NAME_WORDS = 5
_MAX_TITLE_ROWS = 5  # above a single column, where a title looks like any text


class CsvRow(NamedTuple):
    """The cells of a row, and the line that it starts on."""

    line: int
    cells: list[str]


class CsvHeader:
    """A candidate for a table's header: ``rows[title_rows]``, where ``rows`` are the table's first rows.

    Attributes:
        delimiter: The delimiter that the rows were split at.
        title_rows: The number of rows above the header.
        line: The line that the header is on.
        cells: All cells of the header.
        names: The names of the columns, which are the cells up to the last that is not empty.
        rows_above: The cells of the rows above the header.
        rows_below: The cells of the sampled rows below the header.
    """

    def __init__(self, delimiter: str, rows: list[CsvRow], title_rows: int = 0) -> None:
        self.delimiter = delimiter
        self.title_rows = title_rows
        self.line, self.cells = rows[title_rows]
        last_named = max(index for index, cell in enumerate(self.cells) if cell)
        self.names = self.cells[: last_named + 1]
        self.rows_above = [row.cells for row in rows[:title_rows]]
        self.rows_below = [row.cells for row in rows[title_rows + 1 :]]

    def columns(self) -> list[ColumnSample]:
        return self._columns_of(self.rows_below)

    def _columns_of(self, rows: list[list[str]]) -> list[ColumnSample]:
        columns = []
        for index, name in enumerate(self.names):
            cells = [row[index] for row in rows if index < len(row)]
            columns.append(ColumnSample(name, cells))
        return columns

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each column, and only empty cells beyond them."""
        return len(cells) >= len(self.names) and not any(cells[len(self.names) :])

    def fits_most_rows(self) -> bool:
        """Whether at least half of the rows below fit the header."""
        fitting = [cells for cells in self.rows_below if self.fits(cells)]
        return 2 * len(fitting) >= len(self.rows_below)

    def fits_all_rows(self) -> bool:
        """Whether there are rows below, and all of them fit the header."""
        return bool(self.rows_below) and all(self.fits(cells) for cells in self.rows_below)

    def has_plausible_names(self) -> bool:
        """Whether the cells could be names: all are short, and none is a number or an exclamation."""
        for name in self.names:
            is_long = len(name) > _MAX_NAME_CHARACTERS or len(name.split()) > _MAX_NAME_WORDS
            if is_long or is_numeric([name]) or name.endswith("!"):
                return False
        return True

    def names_text_column(self, text_column: str | None) -> bool:
        """Whether the header has the user's ``text_column``, or without one, a name such as "text"."""
        if text_column:
            if is_numeric([text_column]) and not is_numeric(self.names):  # a value, such as a label
                return False
            return any(canonical(name) == canonical(text_column) for name in self.names)
        if not self.has_plausible_names():
            return False
        return self._heads_texts(
            [column for column in self.columns() if canonical(column.name) in TEXT_NAMES]
        )

    def looks_like_header(self) -> bool:
        """Whether the names differ from data: usual ones for texts or prompts, or a word above numbers."""
        if not self.has_plausible_names():
            return False
        columns = self.columns()

        if self._heads_texts([column for column in columns if is_text_name(column.name)]):
            return True
        names = {canonical(name) for name in self.names}
        if names.intersection(PROMPT_NAMES) and names.intersection(ANSWER_NAMES):
            return True
        return any(name and is_numeric(cells) for name, cells in columns)

    def may_be_data(self) -> bool:
        """Whether too little shows this row to be a header. Short words alone do not: data has those too."""
        rows = [row for row in self.rows_below if not self.is_repeated_in(row)]
        score = header_score(self._columns_of(rows))
        if score < SIGN or not self.has_plausible_names():
            return True
        if score > USUAL_NAME + HINT:
            return False

        # One usual name may be chance. So the rows above must not look like data either.
        if len(self.names) == 1:
            return self.title_rows > _MAX_TITLE_ROWS
        texts = [index for index, column in enumerate(self.columns()) if is_prose(column.values)]
        full_rows = [row for row in self.rows_above if self.fits(row) and all(row)]
        return any(is_prose([row[index]]) for row in full_rows for index in texts)

    def is_repeated_in(self, cells: list[str]) -> bool:
        """Whether a row is this header again, as in files that were joined."""
        return [cell.casefold() for cell in cells[: len(self.names)]] == [
            name.casefold() for name in self.names
        ]

    def _heads_texts(self, columns_named_as_texts: Sequence[ColumnSample]) -> bool:
        """Whether any of these columns, which have names such as "text", can be taken to hold texts.

        Below the first row, a cell "text" may well be a value, so there it must have prose under it.
        """
        if self.title_rows == 0:
            return bool(columns_named_as_texts)
        return any(is_prose(column.values) for column in columns_named_as_texts)


def find_header(path: Path, samples: dict[str, list[CsvRow]], text_column: str | None) -> CsvHeader:
    """Choose the delimiter and the header, or refuse a table in which they are ambiguous.

    Args:
        path: The file, for error messages.
        samples: For each possible delimiter and for `NO_DELIMITER`, the first rows as split by it.
        text_column: The user's name for the text column, if any.
    """
    header = _likeliest_header(samples, text_column)
    if text_column:  # so there is a header. If it lacks that name, a later error lists its names.
        return header

    if not header.names_text_column(text_column=None):
        _refuse_if_title(path, header)
    if header.may_be_data():
        message = Phrase(
            "this does not look like a header, and may be data. "
            "If it is a header, name the text's column with {text_column}. If not, pass {no_header}.",
            text_column=TEXT_COLUMN_OPTION,
            no_header=Option("no_header", True),
        )
        raise data_error(path, header.line, message)
    return header


def _likeliest_header(samples: dict[str, list[CsvRow]], text_column: str | None) -> CsvHeader:
    delimiter = max(samples, key=lambda delimiter: _regularity(samples[delimiter]))
    split_rows = _candidates(delimiter, samples[delimiter])
    unsplit_rows = _candidates(NO_DELIMITER, samples[NO_DELIMITER])

    # The clear case: a row of several cells that names the text column and fits the table.
    named_rows = [row for row in split_rows if len(row.cells) > 1 and row.names_text_column(text_column)]
    for row in named_rows:
        if row.fits_most_rows():
            return row

    # Otherwise take the fullest row of the table's width. The first cell may be pandas' unnamed index.
    _, width = _regularity(samples[delimiter])
    full_width_rows = [row for row in split_rows if width > 1 and len(row.cells) == width]
    header = min(full_width_rows, key=lambda row: row.cells[1:].count(""), default=unsplit_rows[0])

    # Unless that row is convincing, the table may be a single column whose texts hold unquoted commas.
    is_regular = header.fits_all_rows() and header.has_plausible_names()
    is_convincing = bool(full_width_rows) and (is_regular or header.looks_like_header())
    if text_column or not is_convincing:
        named_unsplit_rows = [row for row in unsplit_rows if row.names_text_column(text_column)]
        if named_unsplit_rows:
            header = named_unsplit_rows[0]
        elif named_rows:
            header = named_rows[0]
        elif not text_column and unsplit_rows[0].looks_like_header():
            header = unsplit_rows[0]

    return header


def numbered_header(samples: dict[str, list[CsvRow]]) -> CsvHeader:
    """Make up the header 1, 2, ... for a table that has none. The ``samples`` are as in `find_header`."""
    # Prose holds commas too, so a delimiter counts only if it splits every row into equally many cells.
    delimiter = NO_DELIMITER
    for candidate, rows in samples.items():
        widths = {len(row.cells) for row in rows}
        if len(widths) == 1 and widths != {1}:
            delimiter = candidate
            break

    rows = samples[delimiter]
    names = [str(index + 1) for index in range(len(rows[0].cells))]
    return CsvHeader(delimiter, [CsvRow(rows[0].line, names), *rows])


def _candidates(delimiter: str, rows: list[CsvRow]) -> list[CsvHeader]:
    """Each of the first rows as a header."""
    count = min(len(rows), _MAX_HEADER_CANDIDATES)
    return [CsvHeader(delimiter, rows, title_rows) for title_rows in range(count)]


def _regularity(rows: list[CsvRow]) -> tuple[int, int]:
    """How many rows have the commonest number of cells, and that number. Rows of one cell do not count."""
    # mode() settles a tie by the first value. Titles come first in a file, so the rows are reversed.
    widths = [len(row.cells) for row in reversed(rows)]
    width = mode(widths)
    if width == 1:
        return 0, width
    return widths.count(width), width


def _refuse_if_title(path: Path, header: CsvHeader) -> None:
    """Check a header without a name such as "text". It could be the title above a single column."""
    if header.delimiter != NO_DELIMITER or not header.rows_below:
        return
    next_cell, *later_cells = header.columns()[0].values
    if next_cell.isascii() and next_cell.isidentifier() and is_prose(later_cells):
        message = Phrase(
            "the header could be {first} or {second}, below it. Choose with {option}.",
            first=repr(header.names[0][:40]),
            second=repr(next_cell[:40]),
            option=TEXT_COLUMN_OPTION,
        )
        raise data_error(path, header.line, message)
