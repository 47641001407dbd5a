"""Tell from a sample of records whether they hold chats, prompts with answers, token ids or plain texts.

Columns are recognised by their `canonical` names: in lower case, with spaces for underscores and hyphens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from infometric.core.wording import Option, Phrase
from infometric.data.chats import holds_messages, holds_segments, read_chat, read_segments
from infometric.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    TEXT_COLUMN_OPTION,
    ColumnSample,
    ReadOptions,
    find_column,
    is_text_name,
    text_candidates,
)
from infometric.data.fields import Fields, canonical
from infometric.data.records import Origin, RecordKind, data_error
from infometric.data.token_ids import ID_NAMES, holds_token_ids, read_token_ids, says_what_is_scored

_CHAT_NAMES = ("messages", "conversations", "conversation", "prompt")
_INPUT_NAMES = ("input", "context")  # the second part of a prompt

# These columns are a prompt and its answer even if the answers are single words, which could be labels.
_CERTAIN_PAIRS = {("prompt", "completion"), ("instruction", "output")}


@dataclass(frozen=True)
class RecordFormat:
    """How to read records that hold something other than plain texts.

    Attributes:
        kind: What the records hold.
        remark: A sentence that tells the user which columns are read.
        read: Converts a record's fields to a `Record.value`, or to None if the record is empty.
    """

    kind: RecordKind
    remark: str
    read: Callable[[Fields], Any]


def find_format(
    path: Origin, row: int, columns: Sequence[ColumnSample], options: ReadOptions
) -> RecordFormat | None:
    """The format of records with these columns, or None for plain texts. Errors point at ``row``."""
    # Segments are consecutive pieces of one text, each labelled with whether it is to be predicted.
    with_segments = [name for name, values in columns if any(map(holds_segments, values))]
    segments = _first_named(with_segments, ["segments"])
    wants_other_columns = options.answer_column or any(
        canonical(name) != "segments" for name in options.text_columns
    )
    if segments and not wants_other_columns:
        remark = f"The text is in the pieces of {segments!r}."
        return RecordFormat("chats", remark, partial(read_segments, column=segments))

    if options.text_columns or options.answer_column:
        return _format_of_named_columns(path, row, columns, options)

    _refuse_one_message_per_record(path, row, columns)
    return _infer_format(path, row, columns, find_answers=options.infer_answer_column)


def _format_of_named_columns(
    path: Origin, row: int, columns: Sequence[ColumnSample], options: ReadOptions
) -> RecordFormat | None:
    """The format when the user has named the text columns, the answer column or both."""
    names = [column.name for column in columns]
    texts = [names[find_column(path, row, names, name)] for name in options.text_columns]

    if options.answer_column:
        answer = names[find_column(path, row, names, options.answer_column)]
        prompts = texts or _prompt_columns([name for name in names if name != answer])
        if not prompts:
            message = Phrase("name the prompt's column with {option}.", option=TEXT_COLUMN_OPTION)
            raise data_error(path, row, message)
        return _chat_format(prompts, answer)

    if len(texts) == 1:
        if texts[0] in _id_columns(columns):
            return _id_format(texts[0])
        if texts[0] in _chat_columns(columns):
            return _chat_format(texts, answer=None)
    return None


def _infer_format(
    path: Origin, row: int, columns: Sequence[ColumnSample], find_answers: bool
) -> RecordFormat | None:
    """The format when the user has named no column. The steps below are in order of precedence."""
    chat_columns = _chat_columns(columns)
    id_columns = _id_columns(columns)
    string_columns = [
        column.only_strings() for column in columns if column.name not in chat_columns + id_columns
    ]

    # 1. Token ids with a trainer's masks, which a text beside them lacks.
    id_column = _first_named(id_columns, ID_NAMES)
    if id_column and not chat_columns and any(map(_holds_masks, columns)):
        return _id_format(id_column)

    # 2. Plain texts, if only one column could hold a text and it has a usual name for one.
    only_text = _only_text_column(string_columns)
    if only_text and only_text != "prompt" and is_text_name(only_text):
        return None

    # 3. Chats, if any column holds lists of messages.
    string_names = [column.name for column in string_columns if column.values]
    prompts = _prompt_columns(string_names)
    answer = _first_named(string_names + chat_columns, ANSWER_NAMES)
    if chat_format := _format_of_chat_columns(path, row, chat_columns, prompts, answer):
        return chat_format

    # 4. Prompts with answers. If only one column holds text, the answers are more likely to be labels.
    if find_answers and prompts and answer:
        is_certain_pair = (canonical(prompts[0]), canonical(answer)) in _CERTAIN_PAIRS
        if is_certain_pair or not only_text:
            return _chat_format(prompts, answer, unsampled=_unsampled_inputs(columns, prompts[0]))

    # 5. Token ids, unless the text is there too.
    if id_column and not only_text:
        return _id_format(id_column)
    return None


def _format_of_chat_columns(
    path: Origin, row: int, chat_columns: list[str], prompts: list[str], answer: str | None
) -> RecordFormat | None:
    """Choose among the columns that hold messages, except the "rejected" answers of preference data."""
    candidates = [
        name for name in chat_columns if name != answer and not canonical(name).startswith("rejected")
    ]

    chat_column = _first_named(chat_columns, _CHAT_NAMES)
    if not chat_column and len(candidates) == 1:
        chat_column = candidates[0]
    if chat_column:
        return _chat_format([chat_column], answer)

    if answer in chat_columns:
        if prompts:
            return _chat_format(prompts, answer)
        return _chat_format([answer], answer=None)  # the answer column holds the whole chat

    if candidates:
        message = Phrase(
            "the chat could be in {names}. Choose with {option}.",
            names=candidates[:20],
            option=TEXT_COLUMN_OPTION,
        )
        raise data_error(path, row, message)
    return None


def _refuse_one_message_per_record(path: Origin, row: int, columns: Sequence[ColumnSample]) -> None:
    """Refuse a chat that was saved as a record for each message: its system prompt would become a text."""
    strings = {canonical(column.name): column.only_strings().values for column in columns}
    for role_key, content_key in (("role", "content"), ("from", "value")):
        roles = [canonical(role) for role in strings.get(role_key, [])]
        if content_key in strings and "system" in roles:
            message = Phrase(
                "each record is one message, and some are system prompts. "
                'Save each chat as {{"messages": [...]}}, or pass {option} for plain texts.',
                option=Option("text_column", content_key),
            )
            raise data_error(path, row, message)


def _chat_columns(columns: Sequence[ColumnSample]) -> list[str]:
    return [name for name, values in columns if any(map(holds_messages, values))]


def _id_columns(columns: Sequence[ColumnSample]) -> list[str]:
    return [name for name, values in columns if any(holds_token_ids(name, value) for value in values)]


def _holds_masks(column: ColumnSample) -> bool:
    return any(says_what_is_scored(column.name, value) for value in column.values)


def _only_text_column(string_columns: Sequence[ColumnSample]) -> str | None:
    """The canonical name of the column that could hold the text, if there is exactly one."""
    candidates = [string_columns[index] for index in text_candidates(string_columns)]
    names = [column.name for column in candidates if column.values]
    return canonical(names[0]) if len(names) == 1 else None


def _prompt_columns(names: Sequence[str]) -> list[str]:
    """The columns of the prompt and of its input, as far as they exist."""
    prompt_and_input = (_first_named(names, PROMPT_NAMES), _first_named(names, _INPUT_NAMES))
    return [name for name in prompt_and_input if name]


def _unsampled_inputs(columns: Sequence[ColumnSample], prompt_column: str) -> list[str]:
    """Alpaca's "input" column, if no sampled record fills it. It is optional, so a later record may."""
    if canonical(prompt_column) != "instruction":
        return []
    for name, values in columns:
        if canonical(name) == "input" and any(value is not None for value in values):
            return []
    return ["input"]


def _first_named(names: Sequence[str], usual_names: Sequence[str]) -> str | None:
    """The one of ``names`` whose canonical form comes earliest in ``usual_names``, if any is there."""
    spellings = {canonical(name): name for name in names}
    return next((spellings[name] for name in usual_names if name in spellings), None)


def _chat_format(prompts: list[str], answer: str | None, unsampled: Sequence[str] = ()) -> RecordFormat:
    """The ``unsampled`` columns are read as further parts of the prompt, but are not named to the user."""
    listed = " and ".join(map(repr, prompts))
    if answer:
        remark = f"The prompt is in {listed}, and the answer in {answer!r}."
    else:
        remark = f"The chat is in {listed}."

    read = partial(read_chat, prompt_columns=[*prompts, *unsampled], answer_column=answer)
    return RecordFormat("chats", remark, read)


def _id_format(column: str) -> RecordFormat:
    return RecordFormat(
        "token ids", f"The token ids are in {column!r}.", partial(read_token_ids, column=column)
    )
