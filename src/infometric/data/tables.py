"""A reader of CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from infometric.core.errors import DataError
from infometric.data.columns import SAMPLE, Fields, Wanted, choose
from infometric.data.headers import Header, Row, find_header
from infometric.data.lines import MAX_CHARACTERS, TOO_LONG, Lines
from infometric.data.records import Record, broken, counted
from infometric.data.shapes import Shape, find_shape
from infometric.data.texts import TextReader

_EXCEL_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)
_SAMPLE_CELLS = 500_000  # that a trial looks at


class _QuoteError(DataError):
    """A row's quotes do not pair up."""


class Table(TextReader):
    """Texts in a column. Without a ``header``, the columns are named 1, 2 and so on."""

    def __init__(self, lines: Lines, wanted: Wanted, header: bool = True) -> None:
        super().__init__(lines, wanted)
        self._lines, self._has_header, self._quoted = lines, header, True

    @cached_property
    def _shape(self) -> Shape | None:
        return find_shape(self.path, self._header.row, self._header.columns(), self._wanted)

    def _records(self) -> Iterator[Record]:
        header, names = self._header, self._header.names
        if not header.below:
            raise broken(self.path, header.row, "there is a header, but no rows below it.")
        if header.above:
            above = counted(header.above, "row")
            self.remarks["title"] = f"The header is row {header.row}; left out above it: {above}."
        rows = self._body(header)
        if self._shape:
            fields = (Fields(self.path, row, dict(zip(names, cells, strict=False))) for row, cells in rows)
            yield from self._shaped(self._shape, fields, header.row, names)
            return
        texts, label = choose(self.path, header.row, header.columns(), self._wanted)
        self._remark_on([names[place] for place in texts])
        for number, cells in rows:
            yield Record(number, tuple(cells[n] for n in texts), None if label is None else cells[label])

    def _body(self, header: Header) -> Iterator[Row]:
        """The rows below the header, which must fit it. Files that were joined repeat it."""
        names, delimiter, repeats = [name.casefold() for name in header.names], header.delimiter, 0
        for number, cells in islice(self._rows(delimiter), header.above + self._has_header, None):
            if not header.fits(cells):
                cause = f"{counted(len(cells), 'cell')} for {counted(len(names), 'column')}."
                remedy = f"Quote texts that hold {delimiter!r} or a line break, and name each column."
                raise broken(self.path, number, f"{cause} {remedy}")
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                self.remarks.setdefault("joined", f"Quotes join row {number} with the next, as one example.")
            if self._has_header and [cell.casefold() for cell in cells[: len(names)]] == names:
                repeats += 1
                self.remarks["repeats"] = f"Left out for repeating the header: {counted(repeats, 'row')}."
            else:
                yield number, cells

    @cached_property
    def _header(self) -> Header:
        header = self._find_header()
        if header.delimiter == "\t" or (not header.delimiter and ".tsv" in self._lines.path.name.lower()):
            try:
                deque(self._rows(header.delimiter), maxlen=0)
            except _QuoteError:  # spreadsheets quote in TSV; most programs do not
                self.remarks["quotes"] = "Its quotes do not pair up, so they were read as part of the texts."
                self._quoted = False
                return self._find_header()
        return header

    def _find_header(self) -> Header:
        samples = {own: list(islice(self._rows(own, trial=True), SAMPLE)) for own in ["", *"\t;,|"]}
        samples = {own: rows for own, rows in samples.items() if rows}
        if not samples:
            raise broken(self.path, None, "there are no examples in it.")
        if self._has_header:
            return find_header(self.path, samples, next(iter(self._wanted.texts), None))
        # Prose is taken for several columns only if every row has as many.
        widths = {own: {len(cells) for _, cells in rows} for own, rows in samples.items()}
        delimiter = next((own for own, found in widths.items() if len(found) == 1 and found != {1}), "")
        row, cells = samples[delimiter][0]
        return Header(delimiter, [(row, [str(n + 1) for n in range(len(cells))]), *samples[delimiter]])

    def _rows(self, delimiter: str, trial: bool = False) -> Iterator[Row]:
        """The rows that are not blank, with their cells stripped. A ``trial`` forgives faulty quotes."""
        first, size, cuts = 0, 0, 0

        def feed() -> Iterator[str]:
            nonlocal first, size
            for number, line in islice(self._lines, 20 * SAMPLE if trial else None):
                if number == 1 and _EXCEL_HINT.fullmatch(line.strip()):
                    continue
                first, size = first or number, size + len(line)
                if size > MAX_CHARACTERS + 1:
                    if trial:
                        return
                    cause = f"{TOO_LONG} Split it, or close a quote that was left open."
                    raise _QuoteError(broken(self.path, first, cause))
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
        rows = csv.reader(
            feed(),
            delimiter=delimiter or "\x01",  # which no line holds
            quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=not trial,
        )
        try:
            for cells in rows:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield first, stripped
                first, size, cuts = 0, 0, cuts + len(cells)
                if trial and cuts > _SAMPLE_CELLS:
                    return
        except csv.Error as error:
            cause = 'a quoted cell is never closed, or text follows its end. Write a quote in a cell as "".'
            raise _QuoteError(broken(self.path, first, cause)) from error
