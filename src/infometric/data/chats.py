"""Convert chats, instructions and completions to the one form of messages that chat templates take.

The formats of OpenAI, ShareGPT and Alpaca are read. Of preference data, which has a "chosen" and a "rejected"
answer to each prompt, the chosen one is read.

A message is scored if the model's predictions of its tokens count towards the result; the others are only
context.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from infometric.data.columns import SYSTEM_NAMES
from infometric.data.fields import Fields, canonical
from infometric.data.messages import (
    ONLY_TEXT,
    Message,
    Turn,
    parse_if_json,
    plain_turn,
    read_functions,
    read_turn,
    read_weight,
)
from infometric.data.records import MAX_CHARACTERS, TOO_LONG

Form = Literal["chat", "instruction", "completion", "segments"]

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_MESSAGES_IN_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    """A conversation. Its ``repr`` goes into the digest that checkpoints store, and so must not change.

    Attributes:
        form: How the messages become one text. A "chat" needs the tokenizer's template, and an "instruction"
            uses it if there is one. A "completion" directly continues its prompt. "segments" are joined
            exactly as they are.
        messages: Dicts with a "role", a string as "content", and whatever other keys were saved.
        answers: The indices of the messages that are scored.
        tools: The definitions of the tools that the assistant may call.
        saved: Each message as the data has it, for a template that reads it only so.
        other_keys: The rest of the record, such as "documents", of which a template may read some.
    """

    form: Form
    messages: list[Message]
    answers: list[int]
    tools: list[Any]
    saved: list[Message] = field(default_factory=list, repr=False, compare=False)
    other_keys: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


def holds_messages(value: Any) -> bool:
    """Whether a value holds messages: a list of them, one alone, a dict of lists, or JSON in a string."""
    if isinstance(value, str):
        return bool(_MESSAGES_IN_STRING.match(value))
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and any(canonical(key) in ("role", "from") for key in value)


def holds_segments(value: Any) -> bool:
    """Whether a value is a list of segments, each with a "text" and a "label"."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = {canonical(key) for key in value[0]}
    return "label" in keys and "text" in keys


def read_chat(fields: Fields, prompt_columns: Sequence[str], answer_column: str | None) -> Chat | None:
    """Read a record as a chat, or as None if it has no text.

    Args:
        fields: The record.
        prompt_columns: Either one column of messages, or the columns of an instruction and its input.
        answer_column: The column of the answer, as a text or as messages, if there is one.
    """
    if media_column := fields.first_filled(_MEDIA_COLUMNS):
        raise fields.error(f"the record has {media_column!r}. {ONLY_TEXT}")

    turns, saved_as_chat = _read_prompt_and_answer(fields, prompt_columns, answer_column)
    if not any(has_text(turn.message) for turn in turns):
        return None

    system_column = fields.first_filled(SYSTEM_NAMES)
    if system_column and turns[0].role != "system":
        turns.insert(0, plain_turn("system", fields.text(system_column)))

    form: Form = "chat" if saved_as_chat else "instruction"
    if not saved_as_chat and canonical(answer_column or "") == "completion" and len(turns) == 2:
        form = "completion"

    tools = read_functions(fields, fields.optional("tools"))
    tools += [tool for turn in turns for tool in turn.tools]
    read = {*map(canonical, [*prompt_columns, answer_column or ""]), *SYSTEM_NAMES, "history", "tools"}
    other_keys = {key: value for key, value in fields.values.items() if canonical(key) not in read}
    return replace(_chat_of(fields, form, turns), tools=tools, other_keys=other_keys)


def read_segments(fields: Fields, column: str) -> Chat | None:
    """Read the consecutive segments of one text, or None if it is empty. A true "label" means scored."""
    turns = []
    for segment in fields.get(column) or []:
        segment_fields = Fields(fields.path, fields.row, segment if isinstance(segment, dict) else {})
        role = "assistant" if read_weight(fields, segment_fields.get("label")) else "user"
        turns.append(plain_turn(role, segment_fields.text("text")))

    if not any(turn.message["content"] for turn in turns):
        return None
    return _chat_of(fields, "segments", turns)


def has_text(message: Message) -> bool:
    """Whether a message holds anything besides its speaker."""
    values = (value for key, value in message.items() if key not in ("role", "name"))
    return any(value.strip() if isinstance(value, str) else value for value in values)


def _chat_of(fields: Fields, form: Form, turns: list[Turn]) -> Chat:
    messages = [turn.message for turn in turns]
    if sum(len(message["content"]) for message in messages) > MAX_CHARACTERS:
        raise fields.error(f"{TOO_LONG} Split it.")

    answers = [index for index, turn in enumerate(turns) if turn.scored and turn.role == "assistant"]
    return Chat(form, messages, answers, [], saved=[turn.saved or turn.message for turn in turns])


def _read_prompt_and_answer(
    fields: Fields, prompt_columns: Sequence[str], answer_column: str | None
) -> tuple[list[Turn], bool]:
    """The turns of both, and whether either was saved as messages rather than as a plain text."""
    prompt = fields.get(prompt_columns[0])
    answer = fields.get(answer_column) if answer_column else None
    prompt_is_chat = isinstance(prompt, list) or holds_messages(prompt)
    answer_is_chat = holds_messages(answer)

    if prompt_is_chat:
        prompt_turns = _read_turns(fields, prompt)
    elif prompt and not answer_column:
        raise fields.error(f"{prompt_columns[0]!r} is not a list of messages.")
    else:
        prompt_turns = _read_instruction(fields, prompt_columns)

    if answer_is_chat:
        answer_turns = _read_turns(fields, answer)
    elif answer_column:
        answer_turns = [plain_turn("assistant", fields.text(answer_column))]
    else:
        answer_turns = []

    turns = _join_prompt_and_answer(prompt_turns, answer_turns, prompt_is_chat)
    return turns, prompt_is_chat or answer_is_chat


def _join_prompt_and_answer(prompt: list[Turn], answer: list[Turn], prompt_is_chat: bool) -> list[Turn]:
    """The turns of the whole chat. Data sets often repeat one column's messages in the other."""
    if not answer:
        return prompt
    if answer[0].role in ("system", "user"):  # the answer repeats the prompt
        return answer
    if not prompt_is_chat:
        return prompt + answer
    if prompt and prompt[-1].role == "assistant":  # the chat already ends with its answer
        return prompt

    # The assistant's earlier turns are context for the answer, and are not scored themselves.
    return [replace(turn, scored=False) for turn in prompt] + answer


def _read_instruction(fields: Fields, prompt_columns: Sequence[str]) -> list[Turn]:
    """Read Alpaca's format: any earlier rounds, and then the instruction with its input on the next line."""
    history = _read_history(fields)

    instruction_column, *input_columns = prompt_columns
    lines = [fields.text(instruction_column)]
    lines += [fields.text(column) for column in input_columns if fields.optional(column)]
    return [*history, plain_turn("user", "\n".join(lines))]


def _read_history(fields: Fields) -> list[Turn]:
    """Read the "history" column, which holds messages or pairs of a prompt and an answer."""
    history = parse_if_json(fields, fields.optional("history") or [])
    if holds_messages(history):
        return _read_turns(fields, history)

    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise fields.error("'history' is not a list of pairs of a prompt and an answer.")

    turns = []
    for prompt, answer in history:
        turns.append(plain_turn("user", fields.check_text("history", prompt)))
        turns.append(plain_turn("assistant", fields.check_text("history", answer)))
    return turns


def _read_turns(fields: Fields, value: Any) -> list[Turn]:
    """Read messages in any of the forms that `holds_messages` accepts."""
    value = parse_if_json(fields, value)
    if not isinstance(value, dict):
        messages = value
    elif all(isinstance(column, list) for column in value.values()):  # {"role": [...], "content": [...]}
        rows = zip(*value.values(), strict=False)
        messages = [dict(zip(value, row, strict=True)) for row in rows]
    else:
        messages = [value]
    return [read_turn(fields, message) for message in messages]
