"""Stream the records of a JSON file: one on each line, the items of an array, or values one after another.

The file is never loaded whole, so an array of any size can be read.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from infometric.data.lines import TextFile
from infometric.data.records import MAX_CHARACTERS, TOO_LONG, data_error

_DECODER = json.JSONDecoder(strict=False)  # allows tabs and line breaks inside strings
_SEPARATORS = re.compile(r"[\s,]+")
_START_OF_RECORDS = re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:')
_MAX_TOKEN_LENGTH = 16  # more characters than any escape sequence or literal has
_LAYOUT_REMEDY = "Put one object on each line, or all in one array."


class JsonFile:
    """Streams ``(row, record)``. The row is the line in JSON Lines, and otherwise the record's position."""

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self.remarks = file.remarks
        self._file = file

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        values = self._parse_lines() if self._is_json_lines() else self._parse_stream()
        for row, value in values:
            record = as_record(value)
            if record is None:
                raise data_error(self.path, row, f"not a JSON object. {_LAYOUT_REMEDY}")
            yield row, record

    def _is_json_lines(self) -> bool:
        """Whether the first line is a complete value, other than an array that is the whole file."""
        stripped_lines = (line.strip() for _, line in self._file.pieces())
        first_lines = list(islice(filter(None, stripped_lines), 2))
        if not first_lines:
            return False

        try:
            first_value = _DECODER.decode(first_lines[0])
        except (ValueError, RecursionError):
            return False
        return len(first_lines) > 1 or not isinstance(first_value, list)

    def _parse_lines(self) -> Iterator[tuple[int, Any]]:
        for number, line in self._file:
            text = line.strip()
            if not text:
                continue

            try:
                value = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                cause = str(error)
                if isinstance(error, json.JSONDecodeError):
                    cause = f"{error.msg}, at character {error.colno}"
                raise data_error(self.path, number, f"not valid JSON ({cause}). {_LAYOUT_REMEDY}") from error
            yield number, value

    def _parse_stream(self) -> Iterator[tuple[int, Any]]:
        """Yield the items of top-level arrays, and the values outside any array."""
        buffer = _TextBuffer(self._file)
        row = 1
        in_array = False
        while buffer.skip_separators():
            expected_bracket = "]" if in_array else "["
            if buffer.text[buffer.position] == expected_bracket:
                buffer.position += 1
                in_array = not in_array
            else:
                yield row, self._parse_value(buffer, row)
                row += 1

        if in_array:
            message = "its array is never closed, so the file is cut short. Copy it again."
            raise data_error(self.path, None, message)

    def _parse_value(self, buffer: "_TextBuffer", row: int) -> Any:
        """Parse the value at the buffer's position, and move past it."""
        try:
            value, end = _DECODER.raw_decode(buffer.text, buffer.position)
        except (ValueError, RecursionError) as error:
            error_position = getattr(error, "pos", buffer.position)
            cause = str(getattr(error, "msg", error))

            # For a string that is not closed, json reports where it starts and not where the text ran out.
            is_near_end = error_position > len(buffer.text) - _MAX_TOKEN_LENGTH
            overruns_buffer = is_near_end or cause.startswith("Unterminated")
            if overruns_buffer and not buffer.at_end_of_file:
                raise data_error(self.path, row, f"{TOO_LONG} {_LAYOUT_REMEDY}") from error

            cause = f"{cause.removesuffix(' at')}, on line {buffer.line_number(error_position)}"
            raise data_error(self.path, row, f"not valid JSON ({cause}). {_LAYOUT_REMEDY}") from error

        if end - buffer.position > MAX_CHARACTERS:
            raise data_error(self.path, row, f"{TOO_LONG} {_LAYOUT_REMEDY}")
        buffer.position = end
        return value


class _TextBuffer:
    """A sliding window on a file's text, with the ``position`` up to which it has been parsed.

    The window reaches further beyond the position than a record may be long, so no value is parsed twice.
    """

    def __init__(self, file: TextFile) -> None:
        self.text = ""
        self.position = 0
        self.at_end_of_file = False
        self._pieces = file.pieces()
        self._lines_dropped = 0

    def skip_separators(self) -> bool:
        """Move past white space and commas. Returns whether any text is left."""
        self._refill()
        while separators := _SEPARATORS.match(self.text, self.position):
            self.position = separators.end()
            self._refill()
        return self.position < len(self.text)

    def line_number(self, position: int) -> int:
        """The line of the file that a position in the window is on."""
        return self._lines_dropped + self.text.count("\n", 0, position) + 1

    def _refill(self) -> None:
        if self.at_end_of_file or len(self.text) - self.position > MAX_CHARACTERS:
            return
        more_text = _read_at_least(self._pieces, MAX_CHARACTERS + 1)
        self.at_end_of_file = len(more_text) <= MAX_CHARACTERS

        self._lines_dropped += self.text.count("\n", 0, self.position)
        self.text = self.text[self.position :] + more_text
        self.position = 0


def starts_like_json(file: TextFile) -> bool:
    """Whether a file begins with a JSON object or an array of them. For files whose name does not tell."""
    return bool(_START_OF_RECORDS.match(_read_at_least(file.pieces(), length=100)))


def as_record(value: Any) -> dict[str, Any] | None:
    """A JSON value as a record, or None if it cannot be one. A bare text, chat or list of ids gets a key."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value:
        if isinstance(value[0], dict):
            return {"messages": value}
        if isinstance(value[0], int):
            return {"input_ids": value}
    return None


def _read_at_least(pieces: Iterator[tuple[int, str]], length: int) -> str:
    """Join the next pieces until they have ``length`` characters, or there are no more."""
    taken = []
    for _, piece in pieces:
        taken.append(piece)
        length -= len(piece)
        if length <= 0:
            break
    return "".join(taken)
