"""Tokenize a chat with the model's chat template, and find which tokens belong to the answers."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from infometric.core.errors import DataError, ModelError
from infometric.core.wording import Option, Phrase
from infometric.data.chats import Chat
from infometric.hf.answers import AnswerFinder, Stretch
from infometric.hf.rendering import ChatRenderer, RenderedChat
from infometric.hf.token_ids import TokenIds, ignore_unscored

Span = tuple[int, int]  # the start and end of a range of characters

LEFT_OUT = "left out"  # the topic of a remark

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
        remarks: Gets a sentence if the template leaves out a message.
    """

    tokenizer: Any
    all_tokens: bool
    max_length: int | None
    remarks: dict[str, str] = field(default_factory=dict)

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
        tokens = self._tokenize(text, add_special_tokens=not has_bos)
        if self.all_tokens:
            return {"input_ids": tokens.ids}
        scored = {index for span in answer_spans for index in tokens.overlapping(*span)}
        return tokens.labelled(scored, self.max_length)

    def _encode_templated(self, chat: Chat) -> TokenIds:
        rendered = self._render(chat)
        self._check_left_out(rendered)
        tokens = self._tokenize(rendered.text, add_special_tokens=False)  # the template writes those
        if self.all_tokens:
            return {"input_ids": tokens.ids}

        # A template with {% generation %} tags marks every reply itself. That serves if all are to be scored.
        replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if _GENERATION_TAG.search(rendered.template) and chat.answers == replies:
            tagged = rendered.apply_template(return_dict=True, return_assistant_tokens_mask=True)
            scored = {index for index, is_tagged in enumerate(tagged["assistant_masks"]) if is_tagged}
            if scored.isdisjoint(_tokens_of_others(rendered, tokens)):
                return tokens.labelled(scored)
        return tokens.labelled(self._find_answers(chat, rendered, tokens), self.max_length)

    def _find_answers(self, chat: Chat, rendered: RenderedChat, tokens: "_Tokens") -> set[int]:
        """The indices of the answers' tokens, as far as they are within `max_length`."""
        finder = AnswerFinder(rendered)
        inserted = len(rendered.messages) - len(chat.messages)  # a system message that lists the tools
        scored: set[int] = set()
        for answer in chat.answers:
            for stretch in finder.stretches(answer + inserted):
                indices = tokens.overlapping(stretch.start, stretch.end)
                if self.max_length is not None and indices.start >= self.max_length:
                    return scored
                scored.update(indices, self._closing_tokens(stretch, tokens))
        return scored

    def _closing_tokens(self, stretch: Stretch, tokens: "_Tokens") -> range:
        """The tokens after a stretch's last string: the model has to predict where its answer ends."""
        gap = tokens.within(stretch.end, stretch.limit)
        if tokens.ids[gap.start - 1] == self.tokenizer.eos_token_id:  # the answer has ended itself
            return range(0)
        closing = tokens.within(stretch.end, stretch.end + stretch.closing)
        stop = max((index + 1 for index in closing if not tokens.is_blank(index)), default=gap.start)

        if tokens.ids[stop - 1] not in self._special_ids:
            # The turn may end with a token that depends on what follows, such as the next speaker's.
            later = range(stop, gap.stop)
            following = next((index for index in later if tokens.ids[index] in self._special_ids), None)
            if following and (not stretch.is_closed or all(map(tokens.is_blank, range(stop, following)))):
                stop = following + 1

        indices = range(gap.start, stop)
        ends = (index + 1 for index in indices if tokens.ids[index] == self.tokenizer.eos_token_id)
        return range(gap.start, next(ends, stop))

    def _check_left_out(self, rendered: RenderedChat) -> None:
        if not rendered.left_out:
            return
        self.remarks[LEFT_OUT] = "The chat template leaves out some messages."
        roles = {index: message["role"] for index, message in enumerate(rendered.messages)}
        unknown = {
            index for index in rendered.left_out if roles[index] not in ("system", "assistant", "tool")
        }
        if unknown and not any(roles[mark.message] == "user" for mark, _ in rendered.marks):
            role = roles[min(unknown)]
            raise DataError(
                f"the model's chat template leaves out the prompt, whose role is {role[:40]!r}. "
                'Write it as {"role": "user", "content": "..."}.'
            )

    def _tokenize(self, text: str, add_special_tokens: bool) -> "_Tokens":
        encoded = self.tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=not self.all_tokens,
            verbose=False,
        )
        return _Tokens(text, encoded["input_ids"], encoded.get("offset_mapping", []))

    @cached_property
    def _render(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer)

    @cached_property
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}


class _Tokens:
    """A text's token ids, and which of its characters each token has."""

    def __init__(self, text: str, ids: list[int], offsets: list[Span]) -> None:
        self.ids = ids
        self._text = text
        # A token that the tokenizer adds, such as EOS, has the offsets (0, 0). It is put after the text.
        count = max((index + 1 for index, (_, end) in enumerate(offsets) if end), default=0)
        self._starts = [start for start, _ in offsets[:count]]
        self._ends = [end for _, end in offsets[:count]]

    def overlapping(self, start: int, end: int) -> range:
        """The indices of the tokens that have any of these characters."""
        first = bisect_right(self._ends, start)
        return range(first, bisect_left(self._starts, end) if start < end else first)

    def within(self, start: int, end: int) -> range:
        """The indices of the tokens that have no characters but these."""
        return range(bisect_left(self._starts, start), bisect_right(self._ends, end))

    def is_blank(self, index: int) -> bool:
        return not self._text[self._starts[index] : self._ends[index]].strip()

    def labelled(self, scored: set[int], cut: int | None = None) -> TokenIds:
        """The example in which the tokens with these indices are scored, as far as they precede ``cut``.

        The labels after a cut are never used, but they go into the digest that checkpoints store.
        """
        mask = [index in scored and (cut is None or index < cut) for index in range(len(self.ids))]
        return {"input_ids": self.ids, "labels": ignore_unscored(self.ids, mask)}


def _tokens_of_others(rendered: RenderedChat, tokens: _Tokens) -> set[int]:
    """The tokens of the strings that are not the assistant's, such as a tool's result inside its turn."""
    starts = {mark.string: position for mark, position in rendered.marks if not mark.closes}
    indices: set[int] = set()
    for mark, end in rendered.marks:
        if mark.closes and not mark.by_assistant and mark.string in starts:
            indices.update(tokens.within(starts[mark.string], end))
    return indices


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
