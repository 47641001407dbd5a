"""Find the parts of a rendered chat that the assistant writes.

The marks (see `marks`) show where each message's own strings are. So an answer has all of its own, and none
of another message's. What is left to decide is the template's text between them, such as a turn's header or
the syntax of a tool call:

- An answer starts where the text departs from that of a plain reply in its place.
- It goes on for as long as the text is the same whether or not anything follows the answer.

Both compare the text with that of another chat, from the last mark on, because many templates rewrite the
turns before. If the template refuses that other chat, the marks alone decide.
"""

from bisect import bisect
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from infometric.data.chats import has_text
from infometric.data.messages import Message
from infometric.hf.marks import SPARE_NUMBER, MarkedChat, Rendering, without_results


class Stretch(NamedTuple):
    """Characters that the assistant writes in one go.

    Attributes:
        start: Where it starts.
        end: Where its last string ends.
        closing: How many of the template's characters after that belong to it for certain.
        is_closed: Whether those are all that the template writes if the chat ends with this answer.
        limit: Where the next string begins.
    """

    start: int
    end: int
    closing: int
    is_closed: bool
    limit: int


class AnswerFinder:
    """Finds the stretches of a chat's answers. A *gap* is the text between two marks that follow each other.

    Gap ``n`` lies before mark ``n``, and the last one after all marks.
    """

    def __init__(self, chat: MarkedChat) -> None:
        self._chat = chat
        self._messages = chat.messages
        self._marks = [mark for mark, _ in chat.marks]
        self._bounds = [0, *(position for _, position in chat.marks), len(chat.text)]
        self._marked_messages = {mark.message for mark in self._marks}
        self._own_marks: dict[int, list[int]] = {}
        for place, mark in enumerate(self._marks):
            if mark.by_assistant:
                self._own_marks.setdefault(mark.message, []).append(place)

        # Equal gaps are divided alike, so that a long chat is not rendered again for each of its turns.
        self._headers: dict[str, int | None] = {}
        self._closings: dict[str, tuple[int, bool]] = {}

    def stretches(self, answer: int) -> Iterator[Stretch]:
        """Those of the message with this index. There are several if a tool's result interrupts it."""
        own = self._own_marks.get(answer)
        if not own:
            yield from self._stretch_without_marks(answer)
            return

        start = self._start(answer, gap=own[0])
        for place, following in zip(own, [*own[1:], None], strict=True):
            gap = place + 1
            if following == gap and not self._hides_result(answer, gap):
                continue

            text = self._text_of(gap)
            if text not in self._closings:
                self._closings[text] = self._closing(answer, gap)
            yield Stretch(start, self._bounds[gap], *self._closings[text], limit=self._bounds[gap + 1])
            if following is not None:
                start = self._bounds[following + 1]

    def _start(self, answer: int, gap: int) -> int:
        """Where an answer starts, given the gap before its first mark."""
        text = self._text_of(gap)
        if text not in self._headers:
            self._headers[text] = self._header(answer, gap)
        header = self._headers[text]
        return self._bounds[gap] + (len(text) if header is None else header)

    def _stretch_without_marks(self, answer: int) -> Iterator[Stretch]:
        """That of an answer none of whose marks is printed, if the template writes anything for it."""
        message = self._messages[answer]
        is_empty = not (message.get("content") or has_text(message))
        if is_empty or self._is_left_out(answer):
            return
        gap = max((place + 1 for place, mark in enumerate(self._marks) if mark.message < answer), default=0)
        header = self._header(answer, gap)
        if header is None or header == len(self._text_of(gap)):
            return
        closing, is_closed = self._closing(answer, gap)
        start = self._bounds[gap] + header
        yield Stretch(start, start + 1, max(closing - header - 1, 0), is_closed, self._bounds[gap + 1])

    def _is_left_out(self, answer: int) -> bool:
        """Whether a template writes nothing of an answer. It may print no mark, but the words between two."""
        message = self._messages[answer]
        if answer not in self._chat.left_out or "tool_calls" in message:  # a call may get words of its own
            return False
        blanked = [*self._messages[:answer], message | {"content": ""}, *self._messages[answer + 1 :]]
        rendering = self._chat.render(blanked)
        return rendering is None or len(rendering.text) >= len(self._chat.text)

    def _hides_result(self, answer: int, gap: int) -> bool:
        """Whether a result without marks, such as a number, lies in a gap between two of an answer's."""
        if self._marks[gap - 1].string == self._marks[gap].string:
            return False
        message = self._messages[answer]
        later = range(answer + 1, len(self._messages))
        results = takewhile(lambda index: self._messages[index]["role"] not in ("user", "assistant"), later)
        if self._marked_messages.issuperset(results) and without_results(message) == message:
            return False
        ending = self._rest_of(self._ending_with(answer), gap)
        return ending is not None and not ending.startswith(self._text_of(gap))

    def _header(self, answer: int, gap: int) -> int | None:
        """How many of a gap's characters would also precede a plain reply in the answer's place."""
        messages = self._messages
        replied = [
            *messages[:answer],
            _plain_message("assistant", self._chat.spare_mark, like=messages[answer]),
        ]
        # The user's later turns stay, as they decide whether a template keeps an answer's reasoning.
        later = (index for index in range(answer + 1, len(messages)) if messages[index]["role"] == "user")
        rest = messages[next(later, len(messages)) :]

        rendering = self._chat.render([*replied, *rest])
        if rendering is None and rest:
            rendering = self._chat.render(replied)
        if rendering is None:
            return None
        up_to_reply = rendering._replace(text=rendering.text[: rendering.positions.get(SPARE_NUMBER)])
        header = self._rest_of(up_to_reply, gap)
        return None if header is None else _common_prefix_length(self._text_of(gap), header)

    def _closing(self, answer: int, gap: int) -> tuple[int, bool]:
        """A stretch's `Stretch.closing` and `Stretch.is_closed`, given the gap after it."""
        ending = self._rest_of(self._ending_with(answer), gap)
        if ending is None:
            return 0, False
        length = _common_prefix_length(self._text_of(gap), ending)
        if answer == len(self._messages) - 1:
            # Some templates end every chat with the header of a next turn.
            question = _plain_message("user", self._chat.spare_mark, like=self._messages[0])
            continued = self._rest_of(self._chat.render([*self._messages, question]), gap)
            if continued is not None:
                length = _common_prefix_length(ending[:length], continued)
        return length, not ending[length:].strip()

    def _ending_with(self, answer: int) -> Rendering | None:
        return self._chat.render([*self._messages[:answer], without_results(self._messages[answer])])

    def _text_of(self, gap: int) -> str:
        return self._chat.text[self._bounds[gap] : self._bounds[gap + 1]]

    def _rest_of(self, other: Rendering | None, gap: int) -> str | None:
        """Another chat's text from where this gap begins. None if it lacks the mark before the gap."""
        if other is None:
            return None
        start = other.positions.get(self._marks[gap - 1].number) if gap else 0
        return None if start is None else other.text[start:]


def _plain_message(role: str, text: str, like: Message) -> Message:
    """A message that says only this text, with its content in the same form as another's."""
    has_parts = isinstance(like.get("content"), list)
    message = {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
    return message | {"name": like["name"]} if "name" in like else message


def _common_prefix_length(text: str, other: str) -> int:
    """The number of characters that two texts both start with, by binary search."""
    # The key is False up to the first character that differs, and True from there on.
    return bisect(range(len(text)), False, key=lambda last: not other.startswith(text[: last + 1]))
