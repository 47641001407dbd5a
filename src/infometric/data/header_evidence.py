"""Weigh whether a table's row is its header or its first example.

Each cell is compared with the column below it. Its score is positive if it is like a name, and negative if it
is like the column's values.
"""

from collections import Counter
from collections.abc import Sequence

from infometric.data.columns import (
    ANSWER_NAMES,
    LABEL_NAMES,
    PROMPT_NAMES,
    ColumnSample,
    is_numeric,
    is_prose,
    is_text_name,
)
from infometric.data.fields import canonical
from infometric.data.token_ids import ID_NAMES

HINT = 1  # may well be chance
SIGN = 2  # is enough for a header, if nothing speaks against it
USUAL_NAME = 3

_TEXT_NAMES = {*PROMPT_NAMES, *ANSWER_NAMES, "input", "title", "headline", "description"}
_OTHER_NAMES = {
    *("id", "idx", "index", "category", "sentiment", "messages", "conversation", "conversations", "segments"),
    *(*LABEL_NAMES, *ID_NAMES),
}
_MISSING_NUMBERS = {"n/a", "na", "nan", "nil", "none", "null", "missing", "unknown", "inf", "tbd", "x"}

_RARE = 20  # a kind of value is rare if at most one in this many is of it


def header_score(columns: Sequence[ColumnSample]) -> int:
    """The evidence that the columns' names are names. Less than `SIGN` means that they may be data."""
    has_prose = any(is_prose(column.values) for column in columns)
    score = sum(_score(column, has_prose) for column in columns)
    first = columns[0]
    if not first.name and first.values[:2] in (["0"], ["0", "1"]):  # pandas' index
        score += SIGN
    return score


def _score(column: ColumnSample, table_has_prose: bool) -> int:
    name = canonical(column.name)
    counts = Counter(map(canonical, column.values))
    if not name:
        return 0
    if "@" in name or "://" in name:
        return -SIGN
    if is_prose(column.values):
        return _score_above_prose(column)
    if name in counts:
        return -SIGN

    if name in _OTHER_NAMES:
        return USUAL_NAME
    # Beside a column of prose, a word such as "question" or "comment" may be that text's label.
    if _is_name_for_texts(name) and not table_has_prose:
        return USUAL_NAME
    if is_numeric(column.values):
        return SIGN if name not in _MISSING_NUMBERS and any(map(str.isalpha, name)) else 0

    # Above labels that all recur, a new one is unlikely.
    singles = sum(count == 1 for count in counts.values())
    return HINT if _is_rare(singles, column.values) else 0


def _score_above_prose(column: ColumnSample) -> int:
    name = canonical(column.name)
    if name in _OTHER_NAMES or (_is_name_for_texts(name) and " " not in column.name):
        return USUAL_NAME
    if is_text_name(name):  # "Review Text" is a name, "Customer Review" may be one, and "good review" is not
        return SIGN if name.endswith(" text") else HINT * column.name.istitle()
    if len(column.name.split()) > 2 or name.endswith("."):
        return -HINT

    if is_prose([column.name]):
        return -HINT * column.name.islower()
    single_words = sum(not is_prose([value]) for value in column.values)
    return HINT if _is_rare(single_words, column.values) else 0


def _is_name_for_texts(name: str) -> bool:
    return name in _TEXT_NAMES or is_text_name(name)


def _is_rare(count: int, values: Sequence[str]) -> bool:
    """Whether a kind of value is rare, if the first row is counted as one more of them."""
    return (count + 1) * _RARE <= len(values)
