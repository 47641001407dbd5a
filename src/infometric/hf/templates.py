"""Tokenize a chat with the model's chat template, and find which tokens belong to the answers."""

import json
import re
from bisect import bisect
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from infometric.core.errors import DataError, ModelError
from infometric.core.wording import Option, Phrase
from infometric.data.chats import Chat, Message
from infometric.hf.token_ids import TokenIds, ignore_unscored

Span = tuple[int, int]  # the start and end of a range of characters

_PLACEHOLDER = "\ue000"  # a private-use character, which no answer starts or ends with
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# A word character of a script that puts spaces between words, as Thai, Lao, Japanese and Chinese do not.
_SPACED_WORD = re.compile(r"(?![\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff])\w")


@dataclass(frozen=True)
class ChatEncoder:
    """Turns a chat into ``input_ids``, and ``labels`` that ignore all tokens but those of its answers.

    Attributes:
        all_tokens: Whether the prompts' tokens are scored too: whether predicting them counts towards the
            result. There are then no labels.
        max_length: Where the example will be truncated, so that later answers need not be found.
    """

    tokenizer: Any
    all_tokens: bool
    max_length: int | None

    def takes_template(self, chat: Chat) -> bool:
        """Whether a chat is rendered by the chat template. Otherwise its messages are concatenated."""
        if chat.form == "instruction":
            return bool(self.tokenizer.chat_template)
        return chat.form == "chat"

    def __call__(self, chat: Chat) -> TokenIds:
        templated = self.takes_template(chat)
        if templated and not self.tokenizer.chat_template:
            raise ModelError(
                "The tokenizer has no chat template, so it is unknown how this model reads a chat.\n"
                "Use a chat model, or save a chat_template.jinja beside the tokenizer."
            )
        if not self.all_tokens and not self.tokenizer.is_fast:  # only a fast one gives character offsets
            raise ModelError(
                "This tokenizer cannot tell which tokens an answer has.",
                remedy=Phrase("Pass {option}.", option=Option("all_tokens", True)),
            )
        return self._encode_templated(chat) if templated else self._encode_concatenated(chat)

    def _encode_concatenated(self, chat: Chat) -> TokenIds:
        text, answer_spans = _concatenate(chat)
        bos = self.tokenizer.bos_token
        has_bos = bool(bos) and text.startswith(bos)
        input_ids, offsets = self._tokenize(text, add_special_tokens=not has_bos)
        if self.all_tokens:
            return {"input_ids": input_ids}

        scored = self._tokens_in_spans(answer_spans, text, input_ids, offsets, with_end_of_turn=False)
        return {"input_ids": input_ids, "labels": ignore_unscored(input_ids, scored)}

    def _encode_templated(self, chat: Chat) -> TokenIds:
        template = self.tokenizer.get_chat_template(tools=chat.tools or None)
        messages = _inline_tools(chat, template)
        text = self._render(chat, messages)
        input_ids, offsets = self._tokenize(text, add_special_tokens=False)  # the template writes those
        if self.all_tokens:
            return {"input_ids": input_ids}

        # A template with {% generation %} tags marks every reply itself. That serves if all are to be scored.
        replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if _GENERATION_TAG.search(template) and chat.answers == replies:
            marked = self._render(chat, messages, tokenize=True)
            scored = marked["assistant_masks"]
        else:
            answer_spans = []
            if offsets:
                _, kept_characters = offsets[-1]
                answer_spans = self._find_answers(chat, messages, text, kept_characters)
            scored = self._tokens_in_spans(answer_spans, text, input_ids, offsets, with_end_of_turn=True)
        return {"input_ids": input_ids, "labels": ignore_unscored(input_ids, scored)}

    def _tokenize(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[Span]]:
        """All the token ids, and the character spans of the first `max_length` if answers are to be found."""
        encoded = self.tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=not self.all_tokens,
            verbose=False,
        )
        return encoded["input_ids"], encoded.get("offset_mapping", [])[: self.max_length]

    def _render(self, chat: Chat, messages: list[Message], tokenize: bool = False) -> Any:
        """Apply the template. That gives the text, or with ``tokenize`` a dict with ``assistant_masks``."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                tokenize=tokenize,
                return_dict=tokenize,
                return_assistant_tokens_mask=tokenize,
            )
        except TemplateError as error:
            raise DataError(f"the model's chat template refuses this chat: {error}") from error

    def _find_answers(self, chat: Chat, messages: list[Message], text: str, limit: int) -> list[Span]:
        """The spans of the answers that start within the first ``limit`` characters of the rendered text.

        An answer is the part of the text that changes when a placeholder takes its place. Rendering the chat
        up to each turn would not do, because some templates rewrite the turns before the last.
        """
        inserted_messages = len(messages) - len(chat.messages)  # _inline_tools may add a system message
        spans = []
        for answer in chat.answers:
            altered_messages = list(messages)
            altered_messages[answer + inserted_messages] = {"role": "assistant", "content": _PLACEHOLDER}
            altered_text = self._render(chat, altered_messages)

            start = _common_prefix_length(text, altered_text)
            if start >= limit:
                break
            common_suffix = _common_prefix_length(text[start:][::-1], altered_text[start:][::-1])
            spans.append((start, len(text) - common_suffix))
        return spans

    def _tokens_in_spans(
        self, spans: list[Span], text: str, input_ids: list[int], offsets: list[Span], with_end_of_turn: bool
    ) -> list[bool]:
        """For each token, whether it overlaps one of the spans, which are in order.

        With ``with_end_of_turn``, the special token that follows a span counts too, with any whitespace
        before it: the model has to predict where its answer ends.
        """
        added_tokens = self.tokenizer.added_tokens_decoder

        def is_special(index: int) -> bool:
            if index >= len(offsets) or input_ids[index] not in added_tokens:
                return False
            return bool(added_tokens[input_ids[index]].special)

        def is_whitespace(index: int) -> bool:
            token_start, token_end = offsets[index]
            return not text[token_start:token_end].strip()

        scored = [False] * len(input_ids)
        position = 0  # the first token that has not been decided
        for start, end in spans:
            if start >= end:
                continue
            while position < len(offsets) and offsets[position][0] < end:
                scored[position] = offsets[position][1] > start
                position += 1
            if not with_end_of_turn or is_special(position - 1):
                continue

            following = position
            while following < len(offsets) and is_whitespace(following):
                following += 1
            if is_special(following):
                for index in range(position, following + 1):
                    scored[index] = True
                position = following + 1
        return scored


def _common_prefix_length(text: str, other: str) -> int:
    """The number of characters that two texts both start with, by binary search."""
    # The key is False up to the first character that differs, and True from there on.
    return bisect(range(len(text)), False, key=lambda last: not other.startswith(text[: last + 1]))


def _inline_tools(chat: Chat, template: str) -> list[Message]:
    """Copy the messages, with tools and tool calls as JSON text where the template would drop them."""
    messages = [dict(message) for message in chat.messages]
    if chat.tools and "tools" not in template:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        _append_as_json(messages[0], chat.tools)
    if "tool_calls" not in template:
        for message in messages:
            _append_as_json(message, message.pop("tool_calls", []))
    return messages


def _append_as_json(message: Message, tools: list[Any]) -> None:
    lines = [message["content"]] if message["content"] else []
    lines += [json.dumps(tool["function"], ensure_ascii=False, default=str) for tool in tools]
    message["content"] = "\n".join(lines)


def _concatenate(chat: Chat) -> tuple[str, list[Span]]:
    """Join the messages without a template, and return the text with the spans of the answers.

    An instruction has each message on a new line. A completion follows its prompt directly, after a space if
    two words would otherwise run together.
    """
    answers = set(chat.answers)
    text = ""
    spans = []
    for index, message in enumerate(chat.messages):
        if text and chat.form == "instruction":
            text += "\n"
        elif chat.form == "completion" and text[-1:].strip() and _SPACED_WORD.match(message["content"]):
            text += " "

        start = len(text)
        text += message["content"]
        if index in answers:
            spans.append((start, len(text)))
    return text, spans
