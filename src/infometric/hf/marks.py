"""Find where each message's words are in the text that a chat template writes.

Every string of the chat gets a *mark* before it and one after it, and the chat is rendered again. Nothing
else changes, so the template takes the same branches. That is checked: without its marks, the text must be
the chat's own. A mark that the template does react to, as with ``content.startswith(...)``, is left out.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, NamedTuple

from infometric.core.errors import DataError
from infometric.data.messages import Message

#: Applies the template, or raises `DataError`.
Render = Callable[[list[Message]], str]

# A mark is made of digits, which no escaping or change of case alters: a prefix, and its own number.
_FIRST_PREFIX = 98071634525

#: The number of a mark that is of no message.
SPARE_NUMBER = 0

# Templates look these up or compare them, and do not just print them.
_IDENTIFIER = re.compile(r"role|type|id|.*_(id|type)")
# The key, or the type of a part, under which some formats put tools' results into the assistant's message.
_RESULT = re.compile(r"(tool|function)_(response|result|output)s?")


class Mark(NamedTuple):
    """One end of a string.

    Attributes:
        message: The index of the string's message.
        string: The string's number in the chat, from 1.
        closes: Whether the mark is after the string, and not before it.
        by_assistant: Whether the assistant wrote the string. A tool's result is never the assistant's.
    """

    message: int
    string: int
    closes: bool
    by_assistant: bool

    @property
    def number(self) -> int:
        return 2 * self.string + self.closes


class Rendering(NamedTuple):
    """A text without its marks, and the position at which each mark first stood, by the mark's number."""

    text: str
    positions: dict[int, int]


class MarkedChat:
    """A chat's text, and where its strings are in that.

    Attributes:
        text: What the template writes for the chat.
        messages: The messages, with the marks that leave the text as it is.
        marks: Those of the marks that the template prints, each with its position, in the text's order.
        left_out: The indices of the messages that have strings, none of which the template prints.
        spare_mark: The digits of the mark with `SPARE_NUMBER`.

    Raises:
        DataError: The template refuses the chat.
    """

    def __init__(self, messages: list[Message], render: Render) -> None:
        self._unmarked = messages
        self._render = render
        self.text = render(messages)

        taken = self.text + repr(messages)
        self._prefix = next(prefix for prefix in map(str, count(_FIRST_PREFIX)) if prefix not in taken)
        self.spare_mark = f"{self._prefix}{SPARE_NUMBER:08}"

        self.messages, every_mark = _insert_marks(messages, self._prefix, kept=None)
        kept = every_mark
        rendering = self.render(self.messages)
        if rendering is None or rendering.text != self.text:
            kept = self._harmless([], every_mark)
            self.messages, _ = _insert_marks(messages, self._prefix, set(kept))
            rendering = self.render(self.messages)

        positions = rendering.positions if rendering else {}
        by_number = {mark.number: mark for mark in kept}
        self.marks = [(by_number[number], at) for number, at in positions.items() if number in by_number]

        # A template that reacts to a mark has read its string.
        read = {mark for mark, _ in self.marks} | set(every_mark).difference(kept)
        self.left_out = {mark.message for mark in every_mark} - {mark.message for mark in read}

    def render(self, messages: list[Message]) -> Rendering | None:
        """Render messages that have marks. None if the template refuses them."""
        try:
            first, *rest = re.split(rf"{self._prefix}(\d{{8}})", self._render(messages))
        except DataError:
            return None

        positions: dict[int, int] = {}
        length = len(first)
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            positions.setdefault(int(number), length)
            length += len(piece)
        return Rendering(first + "".join(rest[1::2]), positions)

    def _harmless(self, kept: list[Mark], candidates: Sequence[Mark]) -> list[Mark]:
        """Add to ``kept`` those candidates that do not change the text, found by bisection."""
        together = [*kept, *candidates]
        messages, _ = _insert_marks(self._unmarked, self._prefix, set(together))
        rendering = self.render(messages)
        if rendering is not None and rendering.text == self.text:
            return together
        if len(candidates) <= 1:
            return kept
        middle = len(candidates) // 2
        return self._harmless(self._harmless(kept, candidates[:middle]), candidates[middle:])


def without_results(value: Any) -> Any:
    """A copy of a message without the results of tools that it holds."""
    if isinstance(value, list):
        return [without_results(entry) for entry in value if not _is_result_part(entry)]
    if isinstance(value, dict):
        return {
            key: entry if key == "arguments" else without_results(entry)
            for key, entry in value.items()
            if not _RESULT.fullmatch(key)
        }
    return value


def _is_result_part(value: Any) -> bool:
    return isinstance(value, dict) and _RESULT.fullmatch(str(value.get("type"))) is not None


def _insert_marks(
    messages: list[Message], prefix: str, kept: Collection[Mark] | None
) -> tuple[list[Message], list[Mark]]:
    """A copy of the messages with the marks in ``kept``, or with all. Also all the marks that there are."""
    marks: list[Mark] = []

    def digits(mark: Mark) -> str:
        return f"{prefix}{mark.number:08}" if kept is None or mark in kept else ""

    def insert(value: Any, index: int, by_assistant: bool, is_argument: bool = False) -> Any:
        if isinstance(value, list):
            return [insert(entry, index, by_assistant, is_argument) for entry in value]
        if isinstance(value, dict):
            marked = dict(value)
            earlier = len(marks)
            for key, entry in value.items():
                is_result = not is_argument and bool(_RESULT.fullmatch(key) or _is_result_part(value))
                if not _IDENTIFIER.fullmatch(key):
                    is_own = by_assistant and not is_result
                    marked[key] = insert(entry, index, is_own, is_argument or key == "arguments")
            if (
                by_assistant
                or len(marks) > earlier
                or any(isinstance(entry, str) for entry in value.values())
            ):
                return marked
            # A result such as {"temperature": 21.5} has no strings but its keys.
            return {insert(key, index, by_assistant): entry for key, entry in marked.items()}
        if not isinstance(value, str) or not value.strip():
            return value

        string = len(marks) // 2 + 1
        opening, closing = Mark(index, string, False, by_assistant), Mark(index, string, True, by_assistant)
        marks.extend([opening, closing])
        # The marks go inside the white space, which templates often strip.
        start, end = len(value) - len(value.lstrip()), len(value.rstrip())
        return value[:start] + digits(opening) + value[start:end] + digits(closing) + value[end:]

    marked_messages = []
    for index, message in enumerate(messages):
        words = {key: value for key, value in message.items() if key != "name"}  # the speaker's
        marked_messages.append(message | insert(words, index, message["role"] == "assistant"))
    return marked_messages, marks
