"""Convert one message of a chat, in the format of OpenAI, ShareGPT or transformers, to the usual form.

Keys, roles and types are compared as `canonical` gives them: "Tool_Calls" is "tool calls".
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from infometric.data.fields import Fields, canonical
from infometric.data.normalization import to_nfc

Message = dict[str, Any]

ONLY_TEXT = "Only text can be read: for other media, call im.fisher with the model's processor."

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
    **dict.fromkeys(["reasoning", "reasoning content", "thinking"], "reasoning_content"),
    **dict.fromkeys(["tool call", "tool calls", "function call"], "tool_calls"),
    "tools": "tools",
}
_MEDIA_TYPE = re.compile(r"\b(image|video|audio)\b")
# An answer is not scored if its message has zero or false under any of these keys.
_WEIGHT_KEYS = ("weight", "loss weight", "train", "training", "loss")
_CONTENT_KEYS = ("content", "value", "text")
_TYPED_KEYS = ("tool calls", "function call", "reasoning content")
_CONVERTED_KEYS = ("role", "from", *_CONTENT_KEYS, *_TYPED_KEYS, *_WEIGHT_KEYS)


@dataclass(frozen=True)
class Turn:
    """A message, and what was saved with it that is not for the template.

    Attributes:
        message: Its "role", its "content" as one string, any "tool_calls" and "reasoning_content", and all
            its other keys.
        saved: The message as the data has it. None if it was put together from columns.
        scored: Whether it counts towards the result, if it is the assistant's.
        tools: The definitions of tools that it holds.
    """

    message: Message
    saved: Message | None = None
    scored: bool = True
    tools: list[Any] = field(default_factory=list)

    @property
    def role(self) -> str:
        return str(self.message["role"])


def plain_turn(role: str, text: str) -> Turn:
    """A turn that is nothing but a text."""
    return Turn({"role": role, "content": to_nfc(text)})


def read_turn(fields: Fields, saved: Any) -> Turn:
    """Convert one message of the record ``fields``."""
    if not isinstance(saved, dict):
        raise fields.error('a message is not an object such as {"role": "user", "content": "..."}.')
    saved = {key: _normalized(fields, key, value) for key, value in saved.items() if value is not None}
    entries = {canonical(key): value for key, value in saved.items()}

    speaker = str(entries.get("role", entries.get("from", "")))
    # A template may know roles of its own. ShareGPT's "from" is for no template.
    role = _ROLES.get(canonical(speaker), entries.get("role"))
    if not role or not isinstance(role, str):
        raise fields.error(f"a message has the role {speaker[:40]!r}. Use system, user, assistant or tool.")

    message: Message = {"role": role, "content": ""}
    for key, value in _contents(fields, entries, role, speaker):
        if key in ("tools", "tool_calls"):
            message.setdefault(key, []).extend(read_functions(fields, value))
        else:
            message[key] = message.get(key, "") + _as_text(value)
    tools = message.pop("tools", [])

    message |= {key: value for key, value in saved.items() if canonical(key) not in _CONVERTED_KEYS}
    scored = all(read_weight(fields, entries[key]) for key in _WEIGHT_KEYS if key in entries)
    return Turn(message, saved if "role" in saved else None, scored, tools)


def holds_parts(role: str, content: Any) -> bool:
    """Whether a message's content is a list of parts, such as ``{"type": "text", "text": "..."}``."""
    if not isinstance(content, list):
        return False
    types = [part.get("type") if isinstance(part, dict) else None for part in content]
    names = [canonical(name) for name in types if isinstance(name, str)]
    if len(names) < len(types):
        return False
    # A tool's result may be any list of things that have a type.
    return role != "tool" or any(name in _KEY_OF_CONTENT_TYPE or _MEDIA_TYPE.search(name) for name in names)


def read_functions(fields: Fields, value: Any) -> list[Any]:
    """Read tool definitions or tool calls, each as ``{"type": "function", "function": {"name": ...}}``."""
    entries = parse_if_json(fields, value or [])
    if not isinstance(entries, list):
        entries = [entries]

    functions = []
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("function", {}), dict):
            raise fields.error("a tool, or a call of one, is not a JSON object.")
        if "function" not in entry and "name" not in entry:  # built in, as {"type": "code_interpreter"}
            functions.append(entry)
            continue

        wrapper: Any = entry if "function" in entry else {"type": "function", "function": entry}
        function = wrapper["function"]
        if "arguments" in function:
            function = function | {"arguments": _read_arguments(function["arguments"] or {})}
        functions.append(wrapper | {"function": function})
    return functions


def read_weight(fields: Fields, weight: Any) -> bool:
    """Read a boolean or a number, or a string of one. Only whether it is zero matters, not its size."""
    value = parse_if_json(fields, weight.lower()) if isinstance(weight, str) else weight
    if not isinstance(value, int | float):
        raise fields.error(
            f"{str(weight)[:40]!r} does not say whether a part is scored. Write true or false."
        )
    return bool(value)


def parse_if_json(fields: Fields, value: Any) -> Any:
    """Parse a string as JSON, which is how nested values are often saved. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise fields.error(f"{value[:40]!r} is not valid JSON. Write it with json.dumps.") from error


def _normalized(fields: Fields, name: str, value: Any) -> Any:
    """A copy of a value, with all its strings checked and in NFC. An error calls it ``name``."""
    if isinstance(value, str):
        return to_nfc(fields.check_text(name, value))
    if isinstance(value, list):
        return [_normalized(fields, name, entry) for entry in value]
    if isinstance(value, dict):
        return {key: _normalized(fields, name, entry) for key, entry in value.items()}
    return value


def _contents(fields: Fields, entries: dict[str, Any], role: str, speaker: str) -> list[tuple[str, Any]]:
    """Everything that a message says, each with its key in the converted message."""
    content: Any = next((entries[key] for key in _CONTENT_KEYS if key in entries), "")
    if holds_parts(role, content):
        contents = [_read_part(fields, part) for part in content]
    elif canonical(speaker) == "function call":
        contents = [("tool_calls", content)]
    else:
        contents = [("content", content)]
    return contents + [(_KEY_OF_CONTENT_TYPE[key], entries[key]) for key in _TYPED_KEYS if entries.get(key)]


def _read_part(fields: Fields, part: dict[str, Any]) -> tuple[str, Any]:
    part_type = canonical(part["type"])
    if _MEDIA_TYPE.search(part_type) or part_type in ("file", "input file"):
        raise fields.error(f"a message has a part of the type {part_type[:40]!r}. {ONLY_TEXT}")

    key = _KEY_OF_CONTENT_TYPE.get(part_type, "content")
    for name in ("text", "value", part["type"]):
        if part.get(name):
            return key, part[name]
    return key, "" if part_type in _KEY_OF_CONTENT_TYPE and key != "tool_calls" else part


def _as_text(value: Any) -> str:
    """A string as it is, and anything else, such as a tool's result, as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _read_arguments(arguments: Any) -> Any:
    """A call's arguments. OpenAI saves them as JSON in a string, but a string may also be code."""
    try:
        return json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
