"""Chats, instructions and completions, in the one form that chat templates take."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from infometric.data.columns import SYSTEM_NAMES, Fields, canonical
from infometric.data.lines import MAX_CHARACTERS, TOO_LONG, composed

MAX_MESSAGES = 1000  # of one chat

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function response", "ipython"], "tool"),
    "function call": "assistant",
}
_MARKS = ("weight", "loss weight", "train", "training", "loss")  # that can keep an answer from being scored
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ONLY_TEXT = "Only text can be read: for other media, call im.fisher with the model's processor."
_SAVED_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    """Messages with a ``role`` and a ``content``, of which those at the places ``answers`` are to be scored.

    A "chat" needs the tokenizer's template, an "instruction" takes it if there is one, and a "completion"
    goes straight on from its prompt. "segments" are joined exactly as they are.
    """

    form: Literal["chat", "instruction", "completion", "segments"]
    messages: list[Message]
    answers: list[int]
    tools: list[Any]


def holds_messages(value: Any) -> bool:
    """Whether a value is a list of messages: as such, as a list for each key, or as JSON in a string."""
    if isinstance(value, str):
        return bool(_SAVED_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(canonical(key) in ("role", "from") for key in first)


def read_chat(fields: Fields, prompts: Sequence[str], answer: str | None) -> Chat | None:
    """From the columns of the prompt's parts or of the messages, and that of the answer; None if empty."""
    if media := next(filter(fields.optional, _MEDIA), None):
        raise fields.broken(f"the record has {media!r}. {_ONLY_TEXT}")
    asked, given = fields.get(prompts[0]), fields.get(answer) if answer else None
    listed = isinstance(asked, list) or holds_messages(asked)
    if asked and not (listed or answer):
        raise fields.broken(f"{prompts[0]!r} is not a list of messages.")
    turns = _messages(fields, asked) if listed else _instruction(fields, prompts)
    if holds_messages(given):
        reply = _messages(fields, given)
    else:
        reply = [{"role": "assistant", "content": composed(fields.text(answer))}] if answer else []
    if reply and reply[0]["role"] in ("system", "user"):  # it repeats the prompt
        turns = []
    elif listed and turns and turns[-1]["role"] == "assistant":
        reply = []
    elif listed and reply:
        turns = [turn | {"weight": 0} for turn in turns]
    messages = turns + reply
    if not any(own["content"].strip() or "tool_calls" in own for own in messages):
        return None
    system = next(filter(fields.optional, SYSTEM_NAMES), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": composed(fields.text(system))})
    if sum(len(own["content"]) for own in messages) > MAX_CHARACTERS:
        raise fields.broken(f"{TOO_LONG} Split it.")
    if len(messages) > MAX_MESSAGES:
        raise fields.broken(f"the chat has more than the limit of {MAX_MESSAGES:,} messages. Split it.")
    tools = _functions(fields, fields.optional("tools"))
    tools += [tool for own in messages for tool in own.pop("tools", ())]
    answers = [n for n, own in enumerate(messages) if own.pop("weight", 1) and own["role"] == "assistant"]
    if listed or holds_messages(given):
        return Chat("chat", messages, answers, tools)
    continues = canonical(answer or "") == "completion" and len(messages) == 2
    return Chat("completion" if continues else "instruction", messages, answers, tools)


def read_segments(fields: Fields, name: str) -> Chat | None:
    """Pieces of one text, of which those with a true ``label`` are scored."""
    messages = []
    for found in fields.get(name) or ():
        own = Fields(fields.path, fields.row, found if isinstance(found, dict) else {})
        role = "assistant" if _is_true(fields, own.get("label")) else "user"
        messages.append({"role": role, "content": composed(own.text("text"))})
    if (size := sum(len(own["content"]) for own in messages)) > MAX_CHARACTERS:
        raise fields.broken(f"{TOO_LONG} Split it.")
    answers = [n for n, own in enumerate(messages) if own["role"] == "assistant"]
    return Chat("segments", messages, answers, []) if size else None


def _is_true(fields: Fields, mark: Any) -> bool:
    """A mark on whether a part is scored. Any weight but zero counts as one."""
    if not isinstance(value := _parsed(fields, mark.lower() if isinstance(mark, str) else mark), int | float):
        raise fields.broken(f"{str(mark)[:40]!r} does not say whether a part is scored. Write true or false.")
    return bool(value)


def _instruction(fields: Fields, prompts: Sequence[str]) -> list[Message]:
    """Alpaca's earlier rounds, and then its instruction with the input on the next line."""
    history = _parsed(fields, fields.optional("history") or [])
    if holds_messages(history):
        turns = _messages(fields, history)
    elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        said = (own for pair in history for own in zip(("user", "assistant"), pair, strict=True))
        turns = _messages(fields, [{"role": role, "content": content} for role, content in said])
    else:
        raise fields.broken("'history' is not a list of pairs of a prompt and an answer.")
    parts = [fields.text(prompts[0]), *map(fields.text, filter(fields.optional, prompts[1:]))]
    return [*turns, {"role": "user", "content": composed("\n".join(parts))}]


def _messages(fields: Fields, value: Any) -> list[Message]:
    value = _parsed(fields, value)
    if isinstance(value, dict):
        by_key = all(isinstance(own, list) for own in value.values())
        rows = zip(*value.values(), strict=False) if by_key else [value.values()]
        value = [dict(zip(value, row, strict=True)) for row in rows]
    return [_message(fields, own) for own in value]


def _message(fields: Fields, found: Any) -> Message:
    if not isinstance(found, dict):
        raise fields.broken('a message is not an object such as {"role": "user", "content": "..."}.')
    own = {canonical(key): value for key, value in found.items() if value is not None}
    speaker = str(own.get("role", own.get("from", "")))
    if (role := _ROLES.get(canonical(speaker))) is None:
        raise fields.broken(f"a message has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    if not {"content", "value", "text", "tool calls", "function call"} & own.keys():
        raise fields.broken("a message has no 'content' or 'value'.")
    content = own.get("content", own.get("value", own.get("text", "")))
    parts = [("tool calls" if canonical(speaker) == "function call" else "text", content)]
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [
            (canonical(str(part.get("type"))), part.get("text") or part.get("value")) for part in content
        ]
    parts += [(key, own[key]) for key in ("tool calls", "function call", "reasoning content") if own.get(key)]
    scored = all(_is_true(fields, own[key]) for key in _MARKS if key in own)
    message: Message = {"role": role, "content": "", "weight": scored}
    for kind, value in parts:
        if kind in ("text", "input text", "output text", "reasoning", "reasoning content"):
            key = "reasoning_content" if kind.startswith("reasoning") else "content"
            message[key] = message.get(key, "") + composed(fields.string("content", value))
        elif kind in ("tools", "tool call", "tool calls", "function call"):
            message.setdefault("tools" if kind == "tools" else "tool_calls", []).extend(
                _functions(fields, value)
            )
        else:
            raise fields.broken(f"a message has a part of the type {kind[:40]!r}. {_ONLY_TEXT}")
    return message | {key: found[key] for key in ("name", "tool_call_id") if found.get(key)}


def _functions(fields: Fields, value: Any) -> list[Any]:
    """Tools, or calls of them, each as ``{"type": "function", "function": {"name": ...}}``."""
    value = _parsed(fields, value or [])
    functions = []
    for own in value if isinstance(value, list) else [value]:
        wrapped = (
            own if isinstance(own, dict) and "function" in own else {"type": "function", "function": own}
        )
        if not isinstance(function := wrapped["function"], dict):
            raise fields.broken("a tool, or a call of one, is not a JSON object.")
        if "arguments" in function:
            arguments = _parsed(fields, function["arguments"] or {})
            wrapped = wrapped | {"function": function | {"arguments": arguments}}
        functions.append(wrapped)
    return functions


def _parsed(fields: Fields, value: Any) -> Any:
    """What a string holds as JSON, as nested values are often saved."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise fields.broken(f"{value[:40]!r} is not valid JSON. Write it with json.dumps.") from error
