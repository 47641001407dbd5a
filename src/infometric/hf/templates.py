"""A chat as a language model reads it, with its answers marked."""

import json
import re
from bisect import bisect
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from infometric.core.errors import DataError, ModelError
from infometric.data.chats import Chat, Message
from infometric.model.roles import IGNORED

Span = tuple[int, int]  # of characters

_STAND_IN = "\ue000"  # for an answer: a character of private use
_MARKS_ANSWERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_SPACED_WORD = re.compile(r"(?![\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff])\w")


@dataclass(frozen=True)
class ChatEncoder:
    """Gives a chat's ``input_ids``, and ``labels`` that ignore all but its answers.

    Attributes:
        all_tokens: Whether to score the prompts too.
        reach: The number of tokens beyond which answers need not be found.
    """

    tokenizer: Any
    all_tokens: bool
    reach: int | None

    def takes_template(self, chat: Chat) -> bool:
        return chat.form == "chat" or (chat.form == "instruction" and bool(self.tokenizer.chat_template))

    def __call__(self, chat: Chat) -> dict[str, list[int]]:
        templated = self.takes_template(chat)
        if templated and not self.tokenizer.chat_template:
            raise ModelError(
                "The tokenizer has no chat template, so it is unknown how this model reads a chat.\n"
                "Use a chat model, or save a chat_template.jinja beside the tokenizer."
            )
        if not (self.all_tokens or self.tokenizer.is_fast):
            raise ModelError("This tokenizer cannot tell which tokens an answer has.\nPass --all-tokens.")
        template = self.tokenizer.get_chat_template(tools=chat.tools or None) if templated else ""
        messages = _spelled_out(chat, template)
        text, spans = (self._render(chat, messages), []) if templated else _joined(chat)
        bare = not (templated or (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)))
        encoded = self.tokenizer(
            text, add_special_tokens=bare, return_offsets_mapping=not self.all_tokens, verbose=False
        )
        ids = encoded["input_ids"]
        if self.all_tokens:
            return {"input_ids": ids}
        replies = [n for n, own in enumerate(chat.messages) if own["role"] == "assistant"]
        if _MARKS_ANSWERS.search(template) and chat.answers == replies:
            marked = self._render(chat, messages, tokenize=True, return_assistant_tokens_mask=True)
            scored = marked["assistant_masks"]
        else:
            offsets = encoded["offset_mapping"][: self.reach]
            if templated and offsets:
                spans = self._answers(chat, messages, text, offsets[-1][1])
            scored = self._covering(spans, offsets, ids, text, templated)
        labels = [own if counts else IGNORED for own, counts in zip(ids, scored, strict=True)]
        return {"input_ids": ids, "labels": labels}

    def _render(self, chat: Chat, messages: list[Message], **options: bool) -> Any:
        options = {"tokenize": False, "return_dict": bool(options)} | options
        try:
            return self.tokenizer.apply_chat_template(messages, tools=chat.tools or None, **options)
        except TemplateError as error:
            raise DataError(f"the model's chat template refuses this chat: {error}") from error

    def _answers(self, chat: Chat, messages: list[Message], text: str, reach: int) -> list[Span]:
        """An answer is the part of the text that changes when something else stands in for it.

        Rendering the chat up to each turn would not do: some templates rewrite the turns before the last.
        """
        spans = []
        for place in (own + len(messages) - len(chat.messages) for own in chat.answers):
            stand_in = {"role": "assistant", "content": _STAND_IN}
            other = self._render(chat, [*messages[:place], stand_in, *messages[place + 1 :]])
            if (start := _shared(text, other)) >= reach:
                break
            spans.append((start, len(text) - _shared(text[start:][::-1], other[start:][::-1])))
        return spans

    def _covering(
        self, spans: list[Span], offsets: list[Span], ids: list[int], text: str, closed: bool
    ) -> list[bool]:
        """The tokens that overlap a span, and if spans are ``closed``, the special token that ends each."""
        scored, place, added = [False] * len(ids), 0, self.tokenizer.added_tokens_decoder
        for start, end in (span for span in spans if span[0] < span[1]):
            while place < len(offsets) and offsets[place][0] < end:
                scored[place] = offsets[place][1] > start
                place += 1
            last = place
            while last < len(offsets) and not text[slice(*offsets[last])].strip():
                last += 1
            ends = [n < len(offsets) and ids[n] in added and added[ids[n]].special for n in (place - 1, last)]
            if closed and ends == [False, True]:
                scored[place : last + 1] = [True] * (last + 1 - place)
                place = last + 1
        return scored


def _shared(text: str, other: str) -> int:
    """The number of characters that both start with."""
    return bisect(range(len(text)), False, key=lambda last: not other.startswith(text[: last + 1]))


def _spelled_out(chat: Chat, template: str) -> list[Message]:
    """Tools and their calls as JSON in the messages, where the template would drop them."""
    messages = [dict(own) for own in chat.messages]

    def add(message: Message, functions: list[Any]) -> None:
        lines = (json.dumps(own["function"], ensure_ascii=False, default=str) for own in functions)
        message["content"] = "\n".join(filter(None, [message["content"], *lines]))

    if chat.tools and "tools" not in template:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        add(messages[0], chat.tools)
    for message in messages if "tool_calls" not in template else ():
        add(message, message.pop("tool_calls", []))
    return messages


def _joined(chat: Chat) -> tuple[str, list[Span]]:
    """Each message on a new line, or a completion after its prompt with a space if that is wanting."""
    text, spans, answers = "", [], set(chat.answers)
    for place, message in enumerate(chat.messages):
        if text and chat.form == "instruction":
            text += "\n"
        elif chat.form == "completion" and text[-1:].strip() and _SPACED_WORD.match(message["content"]):
            text += " "
        start, text = len(text), text + message["content"]
        if place in answers:
            spans.append((start, len(text)))
    return text, spans
