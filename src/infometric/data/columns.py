"""Choose the columns that hold the text and the label, by the user's names or from a sample of the data.

A column is a column of a table or a key of JSON records. Where the choice is ambiguous, the user is asked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from infometric.core.wording import Option, Phrase
from infometric.data.fields import canonical
from infometric.data.records import Origin, data_error

SAMPLE_SIZE = 200  # the columns are chosen from this many first records

# The usual names of columns, as `canonical` writes them (lower case). In a tuple, earlier ones are preferred.
TEXT_NAMES = {"body", "comment", "content", "message", "prompt", "review", "sentence", "text", "tweet"}
PROMPT_NAMES = ("instruction", "prompt", "question", "query", "problem")
ANSWER_NAMES = ("completion", "output", "response", "chosen", "chosen messages", "answer", "solution")
SYSTEM_NAMES = ("system", "system prompt", "system message", "system instruction", "sys prompt")
LABEL_NAMES = ("label", "labels", "target", "class")

TEXT_COLUMN_OPTION = Option("text_column")

# Thai, Lao, Japanese and Chinese put no spaces between words.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{5}")
_NUMBER = re.compile(r"[-+(]?[\d.,' :/%-]*\d[\d.,' :/%)-]*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class ReadOptions:
    """The user's options on what to read from the data.

    Attributes:
        text_columns: The name of the text column, or the names of a pair. If empty, the column is inferred.
        labelled: Whether to read labels, if there are any.
        label_column: The name of the label column. If None, it is inferred.
        answer_column: The name of the column with the answers to the texts. If None, it is inferred.
        infer_answer_column: Whether to infer an answer column at all. A classifier, for example, has no use
            for one.
        pack: Whether the data will be cut into windows of tokens. Plain text and arrays are then read as one
            continuous sequence, not as an example in each row.
    """

    text_columns: tuple[str, ...] = ()
    labelled: bool = False
    label_column: str | None = None
    answer_column: str | None = None
    infer_answer_column: bool = True
    pack: bool = False


class ColumnSample(NamedTuple):
    """A column's name, and its values in the first records."""

    name: str
    values: list[Any]

    def only_strings(self) -> "ColumnSample":
        return ColumnSample(self.name, [value for value in self.values if isinstance(value, str)])


def choose_text_columns(
    path: Origin, row: int, columns: Sequence[ColumnSample], options: ReadOptions
) -> list[int]:
    """The index of the text column, or the indices of a pair.

    The samples must hold strings only. Errors point at ``row``, where the columns' names are.
    """
    names = [column.name for column in columns]
    if options.text_columns:
        return [find_column(path, row, names, name) for name in options.text_columns]

    candidates = text_candidates(columns)
    if len(candidates) == 1:
        return candidates
    if not candidates:
        message = Phrase(
            "none of the columns {names} holds text. Name one with {option}; for numbers, use a .npy file.",
            names=_list_names(names),
            option=TEXT_COLUMN_OPTION,
        )
        raise data_error(path, row, message)

    index_by_name = {canonical(names[index]): index for index in candidates}
    if "question" in index_by_name and "context" in index_by_name:
        return [index_by_name["question"], index_by_name["context"]]

    message = Phrase(
        "the text could be in {names}. "
        "Choose with {text}, and if another answers it, name that with {answer}.",
        names=_list_names([names[index] for index in candidates]),
        text=TEXT_COLUMN_OPTION,
        answer=Option("answer_column"),
    )
    raise data_error(path, row, message)


def choose_label_column(path: Origin, row: int, names: Sequence[str], options: ReadOptions) -> int | None:
    """The index of the label column. None if labels are not wanted, or no single column has a usual name."""
    if not options.labelled:
        return None
    if options.label_column is not None:
        return find_column(path, row, names, options.label_column)

    matches = [index for index, name in enumerate(names) if canonical(name) in LABEL_NAMES]
    return matches[0] if len(matches) == 1 else None


def find_column(path: Origin, row: int, names: Sequence[str], wanted_name: str) -> int:
    """The index of the column that the user named. An exact match wins over other spellings."""
    matches = [index for index, name in enumerate(names) if name == wanted_name]
    if not matches:
        matches = [index for index, name in enumerate(names) if canonical(name) == canonical(wanted_name)]

    if not matches:
        raise data_error(path, row, f"no column is named {wanted_name!r}. There are {_list_names(names)}.")
    if len(matches) > 1:
        raise data_error(path, row, f"{len(matches)} columns are named {wanted_name!r}. Rename all but one.")
    return matches[0]


def text_candidates(columns: Sequence[ColumnSample]) -> list[int]:
    """The indices of the columns that could hold the text, given samples that hold strings only.

    A candidate has a usual name for a text, holds prose, or is the only column. Numbers, labels and system
    prompts are never candidates.
    """
    candidates = []
    for index, (name, cells) in enumerate(columns):
        if is_numeric(cells) or canonical(name) in LABEL_NAMES + SYSTEM_NAMES:
            continue
        if is_text_name(name) or is_prose(cells) or len(columns) == 1:
            candidates.append(index)
    return candidates


def is_text_name(name: str) -> bool:
    """Whether a name is a usual one for a text column, such as "text", "Review Text" or "sentence1"."""
    if re.search("[\t,;|]", name):  # several names that were not split at their delimiter
        return False

    words = canonical(name).split()
    if len(words) not in (1, 2) or words[0] == "label":
        return False
    return words[-1].rstrip("0123456789").removesuffix("s") in TEXT_NAMES


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether the filled cells hold nothing but numbers, dates or times, in any country's notation."""
    if not any(cells):
        return False
    return all(len(cell) < 40 and _NUMBER.fullmatch(cell) for cell in cells if cell)


def is_prose(cells: Sequence[str]) -> bool:
    """Whether at least half of the filled cells hold several words."""
    filled = [cell for cell in cells if cell]
    if not filled:
        return False

    prose_cells = [cell for cell in filled if _has_several_words(cell[:200])]
    return 2 * len(prose_cells) >= len(filled)


def _has_several_words(text: str) -> bool:
    words = [token for token in text.split() if _is_word(token)]
    return len(words) > 1 or bool(_UNSPACED_SCRIPT.search(text))


def _is_word(token: str) -> bool:
    return any(map(str.isalpha, token)) and not any(map(str.isdigit, token))


def _list_names(names: Sequence[str]) -> str:
    """Quote names for a message, shortened in case they are really data."""
    return ", ".join(repr(name[:40]) for name in names[:20])
