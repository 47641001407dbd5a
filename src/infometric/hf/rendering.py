"""Give a chat to a chat template, in the form that the template reads.

Templates disagree on that form. Some take a message's content as a string and some as a list of parts; some
take a call's arguments as a dict and some as JSON. Given another form, a template may raise, but may as well
print nothing. So the forms are tried in turn, until the template prints every message.
"""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE

from infometric.core.errors import DataError
from infometric.data.chats import Chat
from infometric.data.messages import Message, holds_parts
from infometric.hf.marks import MarkedChat, without_results

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
# What a template writes if it expects a string and gets a list of parts.
_PRINTED_PART = re.compile(r"""["']type\\?["']: ?\\?["'](\w+_)?(text|thinking|reasoning|tool_call|tools)\b""")
# The names that transformers and Jinja give a meaning to, besides the arguments of apply_chat_template.
_RESERVED = {*DEFAULT_NAMESPACE, "self", "messages", "conversations", "raise_exception", "strftime_now"}


class RenderedChat(MarkedChat):
    """A `MarkedChat`, with the arguments of ``apply_chat_template`` that give its text."""

    def __init__(self, tokenizer: Any, messages: list[Message], keywords: dict[str, Any]) -> None:
        self.apply_template = partial(tokenizer.apply_chat_template, messages, **keywords)
        super().__init__(messages, partial(_render, tokenizer, keywords))
        self.template: str = keywords["chat_template"]


class ChatRenderer:
    """Renders chats with a tokenizer's template. A template that prints the date always gets the same."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._now = datetime.now()  # or data that is read again after midnight would differ
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*_RESERVED, *arguments} - {"documents"}

    def __call__(self, chat: Chat) -> RenderedChat:
        """The first form of which the template prints most. Raises `DataError` if it takes none."""
        template = self._tokenizer.get_chat_template(tools=chat.tools or None)
        template = _CLOCK.sub(lambda call: json.dumps(self._now.strftime(call[2])), template)
        keywords = self._variables(chat, template) | {"chat_template": template, "tools": chat.tools or None}

        candidates = []
        errors = []
        for messages in _forms(chat, template):
            try:
                rendered = RenderedChat(self._tokenizer, messages, keywords)
            except DataError as error:
                errors.append(error)
                continue
            prints_parts = _prints_parts(rendered.text, chat)
            if not prints_parts and not rendered.left_out:
                return rendered
            candidates.append((prints_parts, len(rendered.left_out), rendered))

        if not candidates:
            raise errors[0]
        return min(candidates, key=lambda candidate: candidate[:2])[-1]

    def _variables(self, chat: Chat, template: str) -> dict[str, Any]:
        """The record's other keys that the template names, with those of TRL's "chat_template_kwargs"."""
        values = dict(chat.other_keys)
        if isinstance(nested := _parse_cell(values.get("chat_template_kwargs")), dict):
            values |= nested
        names = _words(template) - self._reserved
        return {
            name: _parse_cell(value) for name, value in values.items() if name in names and value is not None
        }


def _render(tokenizer: Any, keywords: dict[str, Any], messages: list[Message]) -> str:
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False, **keywords)
    except Exception as error:  # a template is a program, and can raise anything
        raise DataError(f"the model's chat template refuses this chat: {error}") from error
    return text


def _forms(chat: Chat, template: str) -> Iterator[list[Message]]:
    """The distinct forms of a chat's messages, in the order of preference."""
    saved = chat.saved or chat.messages
    pairs = list(zip(chat.messages, saved, strict=True))
    with_strings = [message | {"role": _role(message, original, template)} for message, original in pairs]
    with_saved_content = list(map(partial(_with_saved_content, template=template), with_strings, saved))

    forms = [_inline_tools(with_saved_content, chat.tools, template)]
    if not any(map(_holds_results, saved)):
        with_inlined_tools = _inline_tools(with_strings, chat.tools, template)
        forms += [
            with_inlined_tools,
            list(map(_with_parts, with_inlined_tools)),
            _inline_tools(with_strings, [], template),  # some templates take no system message
        ]
    forms += [
        [original | {"role": message["role"]} for message, original in zip(with_strings, saved, strict=True)],
        saved,
    ]
    return (form for index, form in enumerate(forms) if form not in forms[:index])


def _role(message: Message, saved: Message, template: str) -> str:
    """The role as it was saved if the template knows that, as it may "developer", and else the usual one."""
    is_known = any(f"{quote}{saved['role']}{quote}" in template for quote in "\"'")
    return str(saved["role"] if is_known and message["role"] != "assistant" else message["role"])


def _with_saved_content(message: Message, saved: Message, template: str) -> Message:
    """A message with its content as it was saved, unless that has parts which the template does not know."""
    content = saved.get("content", "")
    if isinstance(content, str):
        return message
    if not holds_parts(message["role"], content):
        return message | {"content": content}

    types = {part["type"] for part in content} - {"text"}
    # As in: part["type"] == "thinking"
    is_known = all(re.search(rf"""type\b[^{{}}%]*["']{re.escape(name)}["']""", template) for name in types)
    if not is_known and not _holds_results(saved):
        return message
    # What has been taken out of the parts is not to be printed twice.
    taken_out = {"tool_calls", "reasoning_content"}.difference(saved)
    return {key: value for key, value in message.items() if key not in taken_out} | {"content": content}


def _holds_results(saved: Message) -> bool:
    """Whether an answer has a tool's result among its parts. One string would not tell them apart."""
    content = saved.get("content")
    return bool(saved["role"] == "assistant" and without_results(content) != content)


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _prints_parts(text: str, chat: Chat) -> bool:
    """Whether a template has printed lists of parts as Python or JSON, and not the texts in them."""
    if not (printed := len(_PRINTED_PART.findall(text))):
        return False
    contents = [message["content"] for message in chat.messages]
    others = [{**message, "content": ""} for message in chat.messages]
    return printed > len(
        _PRINTED_PART.findall("".join([*contents, str([others, chat.tools, chat.other_keys])]))
    )


def _inline_tools(messages: list[Message], tools: list[Any], template: str) -> list[Message]:
    """Copy the messages, with tools and tool calls as JSON text where the template would drop them."""
    messages = [dict(message) for message in messages]
    if tools and "tools" not in template:
        if messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": ""})
        _append_as_json(messages[0], tools)
    if "tool_calls" not in template:
        for message in messages:
            _append_as_json(message, message.pop("tool_calls", []))
    return messages


def _append_as_json(message: Message, tools: list[Any]) -> None:
    if not tools:
        return
    text = "\n".join(
        json.dumps(tool.get("function", tool), ensure_ascii=False, default=str) for tool in tools
    )
    content = message["content"]
    if holds_parts(message["role"], content):
        message["content"] = [*content, {"type": "text", "text": text}]
    else:
        message["content"] = f"{content}\n{text}" if content else text


def _parse_cell(value: Any) -> Any:
    """Parse a boolean, a list or a dict that was saved as a string, as a table's cell holds them."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


@lru_cache(16)
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))
