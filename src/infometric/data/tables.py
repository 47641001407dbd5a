"""Read CSV and TSV files as people and spreadsheets save them.

Any usual delimiter will do. Rows above the header, such as a title, are left out.
"""

import csv
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from infometric.core.errors import DataError
from infometric.data.columns import SAMPLE_SIZE, ReadOptions, choose_label_column, choose_text_columns
from infometric.data.fields import Fields
from infometric.data.formats import RecordFormat, find_format
from infometric.data.headers import NO_DELIMITER, CsvHeader, CsvRow, find_header, numbered_header
from infometric.data.lines import TextFile
from infometric.data.records import MAX_CHARACTERS, TOO_LONG, Record, data_error, format_count
from infometric.data.texts import TextReader

_DELIMITERS = (NO_DELIMITER, "\t", ";", ",", "|")  # a tie goes to the earlier one
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=.?"?', re.IGNORECASE)

# Limits on the sample that is read with each delimiter to find the header.
_MAX_SAMPLE_LINES = 20 * SAMPLE_SIZE
_MAX_SAMPLE_CELLS = 500_000


class _QuoteError(DataError):
    """A row's quotes do not pair up."""


class CsvReader(TextReader):
    """Reads each row of a table as an example. If it has no header, the columns are named 1, 2 and so on."""

    def __init__(self, file: TextFile, options: ReadOptions, has_header: bool = True) -> None:
        super().__init__(file, options)
        self._file = file
        self._has_header = has_header
        self._uses_quotes = True

    def _raw_records(self) -> Iterator[Record]:
        header = self._header
        names = header.names
        if not header.rows_below:
            raise data_error(self.path, header.line, "there is a header, but no rows below it.")
        if header.title_rows:
            rows_above = format_count(header.title_rows, "row")
            self.remarks["title"] = f"The header is row {header.line}; left out above it: {rows_above}."

        rows = self._data_rows(header)
        if self._format:
            fields = (Fields(self.path, line, dict(zip(names, cells, strict=False))) for line, cells in rows)
            yield from self._read_formatted(self._format, fields, header.line, names)
            return

        text_indices = choose_text_columns(self.path, header.line, header.columns(), self._options)
        label_index = choose_label_column(self.path, header.line, names, self._options)
        self._remark_on_text_columns([names[index] for index in text_indices])

        for line, cells in rows:
            texts = tuple(cells[index] for index in text_indices)
            label = None if label_index is None else cells[label_index]
            yield Record(line, texts, label)

    @cached_property
    def _format(self) -> RecordFormat | None:
        """How to read the rows if they hold chats or token ids. None if they are plain texts."""
        return find_format(self.path, self._header.line, self._header.columns(), self._options)

    def _data_rows(self, header: CsvHeader) -> Iterator[CsvRow]:
        """Yield the rows below the header, which must fit it. Skip its repeats, as in concatenated files."""
        rows_to_skip = header.title_rows + 1 if self._has_header else 0
        width = len(header.names)

        repeats = 0
        for row in islice(self._parse(header.delimiter), rows_to_skip, None):
            if not header.fits(row.cells):
                cause = f"{format_count(len(row.cells), 'cell')} for {format_count(width, 'column')}."
                remedy = f"Quote texts that hold {header.delimiter!r} or a line break, and name each column."
                raise data_error(self.path, row.line, f"{cause} {remedy}")

            if header.delimiter == "\t" and _may_be_several_rows(row.cells):
                cause = "quotes join it with the next row, but both may be rows, with a quote in their text."
                remedy = 'Quote such texts, with "" for a quote in them, or save the data as .jsonl.'
                raise data_error(self.path, row.line, f"{cause} {remedy}")

            if self._has_header and header.is_repeated_in(row.cells):
                repeats += 1
                self.remarks["repeats"] = (
                    f"Left out for repeating the header: {format_count(repeats, 'row')}."
                )
            else:
                yield row

    @cached_property
    def _header(self) -> CsvHeader:
        header = self._find_header()

        is_tsv = header.delimiter == "\t"
        if header.delimiter == NO_DELIMITER:
            is_tsv = ".tsv" in self._file.path.name.lower()

        # Spreadsheets quote the cells of a TSV file, but most other programs write quotes as plain text.
        if is_tsv and not self._quotes_pair_up(header.delimiter):
            self.remarks["quotes"] = "Its quotes do not pair up, so they were read as part of the texts."
            self._uses_quotes = False
            return self._find_header()
        return header

    def _find_header(self) -> CsvHeader:
        samples = {}
        for delimiter in _DELIMITERS:
            if rows := list(islice(self._parse(delimiter, sampling=True), SAMPLE_SIZE)):
                samples[delimiter] = rows
        if not samples:
            raise data_error(self.path, None, "there are no examples in it.")

        if not self._has_header:
            return numbered_header(samples)
        text_column = self._options.text_columns[0] if self._options.text_columns else None
        return find_header(self._file.path, samples, text_column)

    def _quotes_pair_up(self, delimiter: str) -> bool:
        """Whether the whole file can be parsed with quoting."""
        try:
            for _ in self._parse(delimiter):
                pass
        except _QuoteError:
            return False
        return True

    def _parse(self, delimiter: str, sampling: bool = False) -> Iterator[CsvRow]:
        """Yield the rows that are not blank, with their cells stripped.

        With ``sampling`` the delimiter may be wrong, so faulty quotes are tolerated and the work is bounded.
        """
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
        lines = _CsvLines(self._file, sampling)
        reader = csv.reader(
            lines,
            delimiter=delimiter or "\x01",  # csv needs a delimiter, and TextFile refuses a line with this one
            quoting=csv.QUOTE_MINIMAL if self._uses_quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=not sampling,
        )

        cell_count = 0
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                if any(stripped):
                    yield CsvRow(lines.row_start, stripped)
                lines.start_row()

                cell_count += len(cells)
                if sampling and cell_count > _MAX_SAMPLE_CELLS:
                    return
        except csv.Error as error:
            cause = 'a quoted cell is never closed, or text follows its end. Write a quote in a cell as "".'
            raise _QuoteError(data_error(self.path, lines.row_start, cause).phrase) from error


def _may_be_several_rows(cells: list[str]) -> bool:
    """Whether each line of a TSV row would fill the table by itself, if its quotes were text."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


class _CsvLines:
    """Feeds lines to ``csv.reader``, and tracks the start and length of a row, which may span many lines."""

    def __init__(self, file: TextFile, sampling: bool) -> None:
        self._file = file
        self._sampling = sampling
        self.start_row()

    def start_row(self) -> None:
        """Take the next line as the start of a row."""
        self.row_start: int = 0  # the number of the row's first line, from 1; 0 until that line is read
        self._row_length = 0

    def __iter__(self) -> Iterator[str]:
        max_lines = _MAX_SAMPLE_LINES if self._sampling else None
        for number, line in islice(self._file, max_lines):
            if number == 1 and _EXCEL_SEPARATOR_LINE.fullmatch(line.strip()):
                continue

            if not self.row_start:
                self.row_start = number
            self._row_length += len(line)
            if self._row_length > MAX_CHARACTERS + 1:
                if self._sampling:
                    return
                cause = f"{TOO_LONG} Split it, or close a quote that was left open."
                raise _QuoteError(data_error(self._file.path, self.row_start, cause).phrase)
            yield line
