"""The records of a JSON file: one on each line, the items of an array, or one after another."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from infometric.data.lines import MAX_CHARACTERS, TOO_LONG, Lines
from infometric.data.records import broken

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,]*")
_START = re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:')
_WORD = 16  # characters, more than an escape or a literal has
_ONE_EACH = "Put one object on each line, or all in one array."


class JsonFile:
    """Streams ``(row, object)``. The row is a line, or where records span lines, a place among them."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self.path, self.remarks = lines, lines.path, lines.remarks

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for row, found in self._each_line() if self._has_lines() else self._each_value():
            record = as_record(found)
            if record is None:
                raise broken(self.path, row, f"not a JSON object. {_ONE_EACH}")
            yield row, record

    def has_objects(self) -> bool:
        """Whether a file of no telling name starts as JSON records do."""
        return bool(_START.match(_take(iter(self._pieces()), 100)[0]))

    def _has_lines(self) -> bool:
        """Whether the first line is a whole record, and not an array that is the whole file."""
        first = list(islice(filter(None, (piece.strip() for _, piece in self._pieces())), 2))
        try:
            return not isinstance(_DECODER.decode(first[0]), list) or len(first) > 1
        except (IndexError, ValueError, RecursionError):
            return False

    def _pieces(self) -> Lines:
        return replace(self._lines, in_pieces=True)

    def _each_line(self) -> Iterator[tuple[int, Any]]:
        for number, line in self._lines:
            if not line.strip():
                continue
            try:
                yield number, _DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                where = f", at character {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                cause = f"not valid JSON ({getattr(error, 'msg', error)}{where})."
                raise broken(self.path, number, f"{cause} {_ONE_EACH}") from error

    def _each_value(self) -> Iterator[tuple[int, Any]]:
        """The text in hand always reaches further than a record may, so each is parsed once."""
        pieces, text, place, lines_before = iter(self._pieces()), "", 0, 0
        row, inside, ended = 1, False, False
        while True:
            if not ended and len(text) - place <= MAX_CHARACTERS:
                lines_before += text.count("\n", 0, place)
                more, ended = _take(pieces, MAX_CHARACTERS + 1)
                text, place = text[place:] + more, 0
            if (gap := _BETWEEN.match(text, place)) and gap[0]:
                place = gap.end()
            elif place == len(text):
                break
            elif text[place] == "[]"[inside]:
                place, inside = place + 1, not inside
            else:
                try:
                    found, end = _DECODER.raw_decode(text, place)
                except (ValueError, RecursionError) as error:
                    at, cause = getattr(error, "pos", place), str(getattr(error, "msg", error))
                    cut_off = at > len(text) - _WORD or cause.startswith("Unterminated")
                    if ended or not cut_off:
                        line = lines_before + text.count("\n", 0, at) + 1
                        cause = f"not valid JSON ({cause.removesuffix(' at')}, on line {line})."
                        raise broken(self.path, row, f"{cause} {_ONE_EACH}") from error
                    end = len(text)
                if end - place > MAX_CHARACTERS:
                    raise broken(self.path, row, f"{TOO_LONG} {_ONE_EACH}")
                yield row, found
                row, place = row + 1, end
        if inside:
            raise broken(
                self.path, None, "its array is never closed, so the file is cut short. Copy it again."
            )


def as_record(value: Any) -> dict[str, Any] | None:
    """A JSON value as a record. A bare text, chat or list of token ids gets its usual key."""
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


def _take(pieces: Iterator[tuple[int, str]], size: int) -> tuple[str, bool]:
    """At least ``size`` characters, or all that are left; and whether it is the latter."""
    taken = []
    for _, piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) <= 0:
            break
    return "".join(taken), size > 0
