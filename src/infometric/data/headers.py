"""Find a table's delimiter and header from its first rows.

The delimiter is the one that cuts most rows into as many cells. The header is the first row that has the name
of the text's column and fits the rows below it, or else the fullest row. ``csv.Sniffer`` is of no use here:
prose is full of commas and quotes, and it knows nothing of titles.
"""

import re
from statistics import mode

from infometric.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    TEXT_NAMES,
    canonical,
    is_numeric,
    is_prose,
    names_text,
)
from infometric.data.records import Origin, broken

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_ABOVE = 30  # rows that may stand above the header


class Header:
    """One of a table's first rows as its header, with that many rows ``above`` it."""

    def __init__(self, delimiter: str, rows: list[Row], above: int = 0) -> None:
        self.delimiter, self.above, (self.row, self.cells) = delimiter, above, rows[above]
        self.names = self.cells[: max(place + 1 for place, name in enumerate(self.cells) if name)]
        self.below = [cells for _, cells in rows[above + 1 :]]

    def columns(self) -> list[tuple[str, list[str]]]:
        return [(name, [row[n] for row in self.below if n < len(row)]) for n, name in enumerate(self.names)]

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each name, and none under no name."""
        return len(cells) >= len(self.names) and not any(cells[len(self.names) :])

    def could_be_one(self) -> bool:
        """Whether its cells are short, and none is a number or an exclamation."""
        short = all(len(name) <= 64 and len(name.split()) <= 5 for name in self.names)
        return short and not any(is_numeric([name]) or name.endswith("!") for name in self.names)

    def has(self, name: str | None) -> bool:
        """Whether it has the user's name, or else a plain one. Further down, "text" may be a value."""
        if name:
            return canonical(name) in map(canonical, self.names)
        plain = [cells for own, cells in self.columns() if canonical(own) in TEXT_NAMES]
        return self.could_be_one() and any(not self.above or is_prose(cells) for cells in plain)

    def stands_out(self) -> bool:
        """Whether it has a word over numbers, or usual names for a text or for a prompt and its answer."""
        names = set(map(canonical, self.names))
        paired = not (names.isdisjoint(PROMPT_NAMES) or names.isdisjoint(ANSWER_NAMES))
        usual = any(names_text(own) and (not self.above or is_prose(cells)) for own, cells in self.columns())
        over_numbers = any(own and is_numeric(cells) for own, cells in self.columns())
        return self.could_be_one() and (usual or paired or over_numbers)


def find_header(path: Origin, samples: dict[str, list[Row]], name: str | None) -> Header:
    """Given the first rows as each delimiter cuts them ("" does not), and the user's name for the text."""
    delimiter = max(samples, key=lambda own: _evenness(samples[own]))
    whole, cut = _each_row("", samples[""]), _each_row(delimiter, samples[delimiter])
    named = [own for own in cut if own.has(name) and len(own.cells) > 1]
    if fitting := [own for own in named if 2 * sum(map(own.fits, own.below)) >= len(own.below)]:
        return fitting[0]
    wide = [own for own in cut if len(own.cells) == _evenness(samples[delimiter])[1] > 1]
    header = min(wide, key=lambda own: own.cells[1:].count(""), default=whole[0])  # pandas' index has no name
    even = set(map(header.fits, header.below)) == {True} and header.could_be_one()
    if name or not wide or not (even or header.stands_out()):  # one column may hold commas without quotes
        lone = [own for own in whole if own.has(name)]
        first = whole[0] if not name and whole[0].stands_out() else header
        header = [*lone, *named, first][0]
    if not (name or header.has(None)):
        _refuse_if_unsure(path, header)
    return header


def _each_row(delimiter: str, rows: list[Row]) -> list[Header]:
    return [Header(delimiter, rows, above) for above in range(min(len(rows), _ABOVE))]


def _evenness(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of cells, if that is more than one; and that number."""
    widths = [len(cells) for _, cells in reversed(rows)]  # in a tie, the later: titles come first
    return widths.count(mode(widths)) * (mode(widths) > 1), mode(widths)


def _refuse_if_unsure(path: Origin, header: Header) -> None:
    """A row without a plain name could as well be data, or the title of a single column."""
    words = not header.above and header.could_be_one() and not re.search(r"[\s,;|]", "".join(header.names))
    if not (words or header.stands_out()):
        remedy = "Name the text's column with --text-column, or pass --no-header if there is none."
        raise broken(path, header.row, f"this does not look like a header. {remedy}")
    word, *texts = header.columns()[0][1] or [""]
    if not header.delimiter and word.isascii() and word.isidentifier() and is_prose(texts):
        cause = f"the header could be {header.names[0][:40]!r} or {word[:40]!r}, below it."
        raise broken(path, header.row, f"{cause} Choose with --text-column.")
