"""Which column of a table, or key of JSON records, holds the text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from infometric.core.errors import DataError
from infometric.data.records import Origin, broken

SAMPLE = 200  # records that decide

TEXT_NAMES = {"body", "comment", "content", "message", "prompt", "review", "sentence", "text", "tweet"}
PROMPT_NAMES = ("instruction", "prompt", "question", "query", "problem")
ANSWER_NAMES = ("completion", "output", "response", "chosen", "chosen messages", "answer", "solution")
SYSTEM_NAMES = ("system", "system prompt", "system message", "system instruction", "sys prompt")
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
        answer: The name of the column that answers the texts; None to have it found, if there is one.
        answered: Whether to look for that column.
        running: Whether plain text and arrays run on, to be cut into windows.
    """

    texts: tuple[str, ...] = ()
    labelled: bool = False
    label: str | None = None
    answer: str | None = None
    answered: bool = True
    running: bool = False


@dataclass(frozen=True)
class Fields:
    """A record's parts, found by their names in any spelling."""

    path: Origin
    row: int
    parts: dict[str, Any]

    def get(self, name: str) -> Any:
        keys = [name] if name in self.parts else self._keys.get(canonical(name), [])
        if len(keys) != 1:
            raise self.broken(f"the record has {'several keys' if keys else 'no key'} {name!r}.")
        return self.parts[keys[0]]

    def optional(self, name: str) -> Any:
        return self.get(name) if canonical(name) in self._keys else None

    def text(self, name: str) -> str:
        return self.string(name, self.get(name))

    def string(self, name: str, text: Any) -> str:
        """A value that must be a string or null."""
        if text is None:
            return ""
        if not isinstance(text, str):
            listed = isinstance(text, list) and text and isinstance(text[0], dict)
            remedy = " If these are the records, save that list alone." if listed else ""
            raise self.broken(f"{name!r} is not a string, but {json.dumps(text, default=repr)[:40]}.{remedy}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.broken(f"{name!r} holds half of a \\u surrogate pair.") from error
        return text

    def broken(self, cause: str) -> DataError:
        return broken(self.path, self.row, cause)

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.parts:
            keys.setdefault(canonical(key), []).append(key)
        return keys


@lru_cache(256)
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
    path: Origin, row: int, columns: Sequence[tuple[str, list[str]]], wanted: Wanted
) -> tuple[list[int], int | None]:
    """The places of the texts and the labels, given each column's name (on ``row``) and first strings."""
    names = [name for name, _ in columns]
    texts = [place_of(path, row, names, name) for name in wanted.texts] or candidates(columns)
    if not texts:
        cause = f"none of the columns {_listing(names)} holds text."
        raise broken(path, row, f"{cause} Name one with --text-column; for numbers, use a .npy file.")
    if len(texts) > 1 and not wanted.texts:
        found = {canonical(names[place]): place for place in texts}
        if not {"question", "context"} <= found.keys():
            cause = f"the text could be in {_listing([names[place] for place in texts])}."
            remedy = "Choose with --text-column, and if another answers it, name that with --answer-column."
            raise broken(path, row, f"{cause} {remedy}")
        texts = [found["question"], found["context"]]
    return texts, label_of(path, row, names, wanted)


def place_of(path: Origin, row: int, names: Sequence[str], name: str) -> int:
    """The column that the user means by ``name``."""
    places = [place for place, own in enumerate(names) if own == name]
    places = places or [place for place, own in enumerate(names) if canonical(own) == canonical(name)]
    if len(places) > 1:
        raise broken(path, row, f"{len(places)} columns are named {name!r}. Rename all but one.")
    if not places:
        raise broken(path, row, f"no column is named {name!r}. There are {_listing(names)}.")
    return places[0]


def label_of(path: Origin, row: int, names: Sequence[str], wanted: Wanted) -> int | None:
    """The column of the labels, if they are wanted and there is one."""
    if wanted.labelled and wanted.label is not None:
        return place_of(path, row, names, wanted.label)
    labels = [place for place, name in enumerate(names) if canonical(name) in _LABEL_NAMES]
    return labels[0] if wanted.labelled and len(labels) == 1 else None


def candidates(columns: Sequence[tuple[str, list[str]]]) -> list[int]:
    """Columns of prose or with a usual name, or the only one; never numbers, labels or a system prompt."""
    return [
        place
        for place, (name, cells) in enumerate(columns)
        if (names_text(name) or is_prose(cells) or len(columns) == 1)
        and not (is_numeric(cells) or canonical(name) in _LABEL_NAMES + SYSTEM_NAMES)
    ]


def _listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])
