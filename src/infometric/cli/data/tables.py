"""A reader of CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from infometric.cli.data.columns import SAMPLE, Wanted, choose
from infometric.cli.data.headers import Reading, Row, find_header, span
from infometric.cli.data.lines import MAX_CHARACTERS, TOO_LONG, Lines
from infometric.cli.data.records import Record, broken, counted
from infometric.cli.data.texts import TextReader
from infometric.core.errors import DataError

_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\x01"  # a delimiter that no line holds
_EXCEL_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)


class _QuoteError(DataError):
    """A row's quotes do not pair up."""


class Table(TextReader):
    """Texts in a column. Without a ``header``, the columns are named 1, 2 and so on."""

    def __init__(self, lines: Lines, wanted: Wanted, header: bool = True) -> None:
        super().__init__(lines, wanted)
        self._has_header = header

    def _records(self) -> Iterator[Record]:
        reading, start = self._layout
        if not reading.rows:
            return
        row, names = reading.rows[max(start - 1, 0)]
        names = names[: span(names)] if self._has_header else [str(n + 1) for n in range(reading.width)]
        if start == len(reading.rows):
            raise broken(self.path, row, "there is a header, but no rows below it.")
        cells = {place: reading.column(place, start) for place in range(len(names))}
        chosen = choose(self.path, row, names, cells, self._wanted)
        self._remark_on([names[place] for place in chosen.texts])
        if start > 1:
            self.remarks["title"] = (
                f"The header is row {row}; left out above it: {counted(start - 1, 'row')}."
            )
        for number, found in self._body(reading, start, names):
            label = None if chosen.label is None else found[chosen.label]
            yield Record(number, tuple(found[place] for place in chosen.texts), label)

    def _body(self, reading: Reading, start: int, names: list[str]) -> Iterator[Row]:
        """The rows below the header, which must fit it. Files that were joined repeat it."""
        header, repeats = [name.casefold() for name in names], 0
        for number, found in islice(self._rows(self._lines, reading), start, None):
            if len(found) < len(names) or any(found[len(names) :]):
                cause = f"{counted(len(found), 'cell')} for {counted(len(names), 'column')}."
                remedy = f"Quote texts that hold {reading.delimiter!r} or a line break, and name each column."
                raise broken(self.path, number, f"{cause} {remedy}")
            if reading.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in found):
                self.remarks.setdefault("joined", f"Quotes join row {number} with the next, as one example.")
            if self._has_header and [cell.casefold() for cell in found[: len(names)]] == header:
                repeats += 1
                self.remarks["repeats"] = f"Left out for repeating the header: {counted(repeats, 'row')}."
            else:
                yield number, found

    @cached_property
    def _layout(self) -> tuple[Reading, int]:
        """How to read the file, and how many rows come before the data."""
        whole, *splits = (self._sample(delimiter) for delimiter in _ONE_COLUMN + _DELIMITERS)
        if self._has_header and whole.rows:
            reading, start = find_header(self.path, whole, splits, next(iter(self._wanted.texts), None))
        else:  # prose is taken for several columns only if every row has as many
            reading, start = next((own for own in splits if own.fit == len(own.rows)), whole), 0
        if reading.delimiter == "\t" or (reading is whole and ".tsv" in self.path.name.lower()):
            try:
                deque(self._rows(self._lines, reading), maxlen=0)
            except _QuoteError:  # spreadsheets quote in TSV; most programs do not
                self.remarks["quotes"] = "Its quotes do not pair up, so they were read as part of the texts."
                reading = self._sample(reading.delimiter, quoted=False)
        return reading, start

    def _sample(self, delimiter: str, quoted: bool = True) -> Reading:
        rows = self._rows(islice(self._lines, 20 * SAMPLE), Reading(delimiter, quoted, []), strict=False)
        return Reading(delimiter, quoted, list(islice(rows, SAMPLE)))

    def _rows(self, lines: Iterable[tuple[int, str]], reading: Reading, strict: bool = True) -> Iterator[Row]:
        """The rows that are not blank, with their cells stripped. A guessed reading is not ``strict``."""
        first, size = 0, 0

        def feed() -> Iterator[str]:
            nonlocal first, size
            for number, line in lines:
                if number == 1 and _EXCEL_HINT.fullmatch(line.strip()):
                    continue
                first, size = first or number, size + len(line)
                if size > MAX_CHARACTERS + 1:
                    if not strict:
                        return
                    cause = f"{TOO_LONG} Split it, or close a quote that was left open."
                    raise _QuoteError(broken(self.path, first, cause))
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
        rows = csv.reader(
            feed(),
            delimiter=reading.delimiter,
            quoting=csv.QUOTE_MINIMAL if reading.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        try:
            for cells in rows:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield first, stripped
                first, size = 0, 0
        except csv.Error as error:
            cause = 'a quoted cell is never closed, or text follows its end. Write a quote in a cell as "".'
            raise _QuoteError(broken(self.path, first, cause)) from error
