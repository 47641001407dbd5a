"""Which column of a table, or key of JSON records, holds the text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infometric.cli.data.records import broken

SAMPLE = 200  # records that decide

TEXT_NAMES = {"body", "comment", "content", "message", "prompt", "review", "sentence", "text", "tweet"}
_LABEL_NAMES = ("label", "labels", "target", "class")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{5}")
_NUMBER = re.compile(r"[-+(]?[\d.,' :/%-]*\d[\d.,' :/%)-]*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """What the user asked for.

    Attributes:
        texts: The names of the text column, or of a pair; none to have it found.
        labelled: Whether to read labels, if there are any.
        label: The name of their column; None to have it found.
    """

    texts: tuple[str, ...] = ()
    labelled: bool = False
    label: str | None = None


def canonical(name: str) -> str:
    """A name, whatever its letter case and spacing.

    >>> canonical(" Review  Text") == canonical("review_text")
    True
    """
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def names_text(name: str) -> bool:
    """Whether a column's name is one of the usual ones for a text."""
    words = canonical(name).split()
    usual = 1 <= len(words) <= 2 and words[-1].rstrip("0123456789").removesuffix("s") in TEXT_NAMES
    return usual and words[0] != "label" and not re.search("[\t,;|]", name)


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column holds nothing but numbers, dates or times, in any country's spelling."""
    return any(cells) and all(len(cell) < 40 and _NUMBER.fullmatch(cell) for cell in cells if cell)


def is_prose(cells: Sequence[str]) -> bool:
    """Whether at least half the cells that are not empty hold several words."""
    filled = [cell[:200] for cell in cells if cell]
    wordy = sum(_words(cell) > 1 or bool(_UNSPACED_SCRIPT.search(cell)) for cell in filled)
    return bool(filled) and 2 * wordy >= len(filled)


def _words(cell: str) -> int:
    return sum(any(map(str.isalpha, word)) and not any(map(str.isdigit, word)) for word in cell.split())


def choose(
    path: Path, row: int, columns: Sequence[tuple[str, list[str]]], wanted: Wanted
) -> tuple[list[int], int | None]:
    """The places of the texts and the labels, given each column's name (on ``row``) and first strings."""
    names = [name for name, _ in columns]

    def listing(places: Sequence[int]) -> str:
        return ", ".join(repr(names[place][:40]) for place in places[:20])

    def find(name: str) -> int:
        places = [place for place, own in enumerate(names) if own == name]
        places = places or [place for place, own in enumerate(names) if canonical(own) == canonical(name)]
        if len(places) > 1:
            raise broken(path, row, f"{len(places)} columns are named {name!r}. Rename all but one.")
        if not places:
            raise broken(path, row, f"no column is named {name!r}. There are {listing(range(len(names)))}.")
        return places[0]

    texts = [find(name) for name in wanted.texts] or _candidates(columns)
    if not texts:
        cause = f"none of the columns {listing(range(len(names)))} holds text."
        raise broken(path, row, f"{cause} Name one with --text-column; for numbers, use a .npy file.")
    if len(texts) > 1 and not wanted.texts:
        raise broken(path, row, f"the text could be in {listing(texts)}. Choose with --text-column.")
    if wanted.labelled and wanted.label is not None:
        return texts, find(wanted.label)
    labels = [place for place, name in enumerate(names) if canonical(name) in _LABEL_NAMES]
    return texts, labels[0] if wanted.labelled and len(labels) == 1 else None


def _candidates(columns: Sequence[tuple[str, list[str]]]) -> list[int]:
    """Columns of prose or with a usual name, or the only one; never numbers or labels."""
    return [
        place
        for place, (name, cells) in enumerate(columns)
        if (names_text(name) or is_prose(cells) or len(columns) == 1)
        and not (is_numeric(cells) or canonical(name) in _LABEL_NAMES)
    ]
