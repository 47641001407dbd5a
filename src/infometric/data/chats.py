"""Convert chats, instructions and completions to the one form of messages that chat templates take.

The formats of OpenAI, ShareGPT and Alpaca are read. Of preference data, which has a "chosen" and a "rejected"
answer to each prompt, the chosen one is read.

A message is scored if the model's predictions of its tokens count towards the result; the others are only
context. Keys, roles and types are compared as `canonical` gives them: "Tool_Calls" is "tool calls".
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from infometric.data.columns import SYSTEM_NAMES
from infometric.data.fields import Fields, canonical
from infometric.data.normalization import to_nfc
from infometric.data.records import MAX_CHARACTERS, TOO_LONG

MAX_MESSAGES = 1000  # in one chat

Message = dict[str, Any]

# The role that templates expect, for each name that data sets give to a speaker.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function response", "ipython"], "tool"),
    "function call": "assistant",
}
# The key of the converted message that each type of content goes to.
_KEY_OF_CONTENT_TYPE = {
    **dict.fromkeys(["text", "input text", "output text"], "content"),
    **dict.fromkeys(["reasoning", "reasoning content"], "reasoning_content"),
    **dict.fromkeys(["tool call", "tool calls", "function call"], "tool_calls"),
    "tools": "tools",
}
# An answer is not scored if its message has zero or false under any of these keys.
_WEIGHT_KEYS = ("weight", "loss weight", "train", "training", "loss")

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_ONLY_TEXT = "Only text can be read: for other media, call im.fisher with the model's processor."
_MESSAGES_IN_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    """A conversation. Its ``repr`` goes into the digest that checkpoints store, and so must not change.

    Attributes:
        form: How the messages become one text. A "chat" needs the tokenizer's template, and an "instruction"
            uses it if there is one. A "completion" directly continues its prompt. "segments" are joined
            exactly as they are.
        messages: Dicts with a "role" and a "content", and perhaps tool calls or reasoning.
        answers: The indices of the messages that are scored.
        tools: The definitions of the tools that the assistant may call.
    """

    form: Literal["chat", "instruction", "completion", "segments"]
    messages: list[Message]
    answers: list[int]
    tools: list[Any]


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
        raise fields.error(f"the record has {media_column!r}. {_ONLY_TEXT}")

    messages, saved_as_chat = _read_prompt_and_answer(fields, prompt_columns, answer_column)
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return None

    system_column = fields.first_filled(SYSTEM_NAMES)
    if system_column and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": to_nfc(fields.text(system_column))})

    _check_length(fields, messages)
    if len(messages) > MAX_MESSAGES:
        raise fields.error(f"the chat has more than the limit of {MAX_MESSAGES:,} messages. Split it.")

    # Templates take neither tool definitions nor weights inside a message, so these are moved out.
    tools = _read_functions(fields, fields.optional("tools"))
    scored_indices = []
    for index, message in enumerate(messages):
        tools += message.pop("tools", [])
        is_scored = message.pop("scored", True)
        if is_scored and message["role"] == "assistant":
            scored_indices.append(index)

    if saved_as_chat:
        return Chat("chat", messages, scored_indices, tools)
    if canonical(answer_column or "") == "completion" and len(messages) == 2:
        return Chat("completion", messages, scored_indices, tools)
    return Chat("instruction", messages, scored_indices, tools)


def read_segments(fields: Fields, column: str) -> Chat | None:
    """Read the consecutive segments of one text, or None if it is empty. A true "label" means scored."""
    messages = []
    for segment in fields.get(column) or []:
        segment_fields = Fields(fields.path, fields.row, segment if isinstance(segment, dict) else {})
        role = "assistant" if _is_scored(fields, segment_fields.get("label")) else "user"
        messages.append({"role": role, "content": to_nfc(segment_fields.text("text"))})

    if not any(message["content"] for message in messages):
        return None
    _check_length(fields, messages)

    scored_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Chat("segments", messages, scored_indices, [])


def _read_prompt_and_answer(
    fields: Fields, prompt_columns: Sequence[str], answer_column: str | None
) -> tuple[list[Message], bool]:
    """The messages of both, and whether either was saved as messages rather than as a plain text."""
    prompt = fields.get(prompt_columns[0])
    answer = fields.get(answer_column) if answer_column else None
    prompt_is_chat = isinstance(prompt, list) or holds_messages(prompt)
    answer_is_chat = holds_messages(answer)

    if prompt_is_chat:
        prompt_messages = _read_messages(fields, prompt)
    elif prompt and not answer_column:
        raise fields.error(f"{prompt_columns[0]!r} is not a list of messages.")
    else:
        prompt_messages = _read_instruction(fields, prompt_columns)

    if answer_is_chat:
        answer_messages = _read_messages(fields, answer)
    elif answer_column:
        answer_messages = [{"role": "assistant", "content": to_nfc(fields.text(answer_column))}]
    else:
        answer_messages = []

    messages = _join_prompt_and_answer(prompt_messages, answer_messages, prompt_is_chat)
    return messages, prompt_is_chat or answer_is_chat


def _join_prompt_and_answer(
    prompt: list[Message], answer: list[Message], prompt_is_chat: bool
) -> list[Message]:
    """The messages of the whole chat. Data sets often repeat one column's messages in the other."""
    if not answer:
        return prompt
    if answer[0]["role"] in ("system", "user"):  # the answer repeats the prompt
        return answer
    if not prompt_is_chat:
        return prompt + answer
    if prompt and prompt[-1]["role"] == "assistant":  # the chat already ends with its answer
        return prompt

    # The assistant's earlier turns are context for the answer, and are not scored themselves.
    return [message | {"scored": False} for message in prompt] + answer


def _check_length(fields: Fields, messages: list[Message]) -> None:
    if sum(len(message["content"]) for message in messages) > MAX_CHARACTERS:
        raise fields.error(f"{TOO_LONG} Split it.")


def _read_instruction(fields: Fields, prompt_columns: Sequence[str]) -> list[Message]:
    """Read Alpaca's format: any earlier rounds, and then the instruction with its input on the next line."""
    history = _read_history(fields)

    instruction_column, *input_columns = prompt_columns
    lines = [fields.text(instruction_column)]
    lines += [fields.text(column) for column in input_columns if fields.optional(column)]
    return [*history, {"role": "user", "content": to_nfc("\n".join(lines))}]


def _read_history(fields: Fields) -> list[Message]:
    """Read the "history" column, which holds messages or pairs of a prompt and an answer."""
    history = _parse_if_json(fields, fields.optional("history") or [])
    if holds_messages(history):
        return _read_messages(fields, history)

    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise fields.error("'history' is not a list of pairs of a prompt and an answer.")

    messages = []
    for prompt, answer in history:
        messages.append({"role": "user", "content": prompt})
        messages.append({"role": "assistant", "content": answer})
    return _read_messages(fields, messages)


def _read_messages(fields: Fields, value: Any) -> list[Message]:
    """Read messages in any of the forms that `holds_messages` accepts."""
    value = _parse_if_json(fields, value)
    if not isinstance(value, dict):
        messages = value
    elif all(isinstance(column, list) for column in value.values()):  # {"role": [...], "content": [...]}
        rows = zip(*value.values(), strict=False)
        messages = [dict(zip(value, row, strict=True)) for row in rows]
    else:
        messages = [value]
    return [_read_message(fields, message) for message in messages]


def _read_message(fields: Fields, saved: Any) -> Message:
    """Convert one message. The result also has "scored" and perhaps "tools", which `read_chat` removes."""
    if not isinstance(saved, dict):
        raise fields.error('a message is not an object such as {"role": "user", "content": "..."}.')
    entries = {canonical(key): value for key, value in saved.items() if value is not None}

    speaker = str(entries.get("role", entries.get("from", "")))
    role = _ROLES.get(canonical(speaker))
    if role is None:
        raise fields.error(f"a message has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    if entries.keys().isdisjoint(["content", "value", "text", "tool calls", "function call"]):
        raise fields.error("a message has no 'content' or 'value'.")

    is_scored = all(_is_scored(fields, entries[key]) for key in _WEIGHT_KEYS if key in entries)
    message: Message = {"role": role, "content": "", "scored": is_scored}

    for content_type, value in _typed_contents(entries, speaker):
        key = _KEY_OF_CONTENT_TYPE.get(content_type)
        if key is None:
            raise fields.error(f"a message has a part of the type {content_type[:40]!r}. {_ONLY_TEXT}")
        if key in ("tools", "tool_calls"):
            message.setdefault(key, []).extend(_read_functions(fields, value))
        else:
            message[key] = message.get(key, "") + to_nfc(fields.check_text("content", value))

    for key in ("name", "tool_call_id"):
        if saved.get(key):
            message[key] = saved[key]
    return message


def _typed_contents(entries: dict[str, Any], speaker: str) -> list[tuple[str, Any]]:
    """Everything that a message says, as ``(canonical type, value)``, given its entries by canonical key."""
    content = next((entries[key] for key in ("content", "value", "text") if key in entries), "")

    contents = []
    if isinstance(content, list) and all(isinstance(block, dict) for block in content):
        for block in content:
            content_type = canonical(str(block.get("type")))
            contents.append((content_type, block.get("text") or block.get("value")))
    elif canonical(speaker) == "function call":
        contents.append(("tool calls", content))
    else:
        contents.append(("text", content))

    for key in ("tool calls", "function call", "reasoning content"):
        if entries.get(key):
            contents.append((key, entries[key]))
    return contents


def _read_functions(fields: Fields, value: Any) -> list[Any]:
    """Read tool definitions or tool calls, each as ``{"type": "function", "function": {"name": ...}}``."""
    entries = _parse_if_json(fields, value or [])
    if not isinstance(entries, list):
        entries = [entries]

    functions = []
    for entry in entries:
        is_wrapped = isinstance(entry, dict) and "function" in entry
        wrapper = entry if is_wrapped else {"type": "function", "function": entry}

        function = wrapper["function"]
        if not isinstance(function, dict):
            raise fields.error("a tool, or a call of one, is not a JSON object.")
        if "arguments" in function:
            function = function | {"arguments": _parse_if_json(fields, function["arguments"] or {})}
        functions.append(wrapper | {"function": function})
    return functions


def _is_scored(fields: Fields, weight: Any) -> bool:
    """Read a boolean or a number, or a string of one. Only whether it is zero matters, not its size."""
    value = _parse_if_json(fields, weight.lower()) if isinstance(weight, str) else weight
    if not isinstance(value, int | float):
        raise fields.error(
            f"{str(weight)[:40]!r} does not say whether a part is scored. Write true or false."
        )
    return bool(value)


def _parse_if_json(fields: Fields, value: Any) -> Any:
    """Parse a string as JSON, which is how nested values are often saved. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise fields.error(f"{value[:40]!r} is not valid JSON. Write it with json.dumps.") from error
