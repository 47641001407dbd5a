"""The lines of a text file, in whichever encoding and with whichever line ends it was saved."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from unicodedata import combining, normalize

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from infometric.data.records import broken

MAX_CHARACTERS = 1_000_000  # of one record
MAX_BLANK_LINES = 2**20  # in a row: as many as a spreadsheet has
TOO_LONG = f"the record is longer than the limit of {MAX_CHARACTERS:,} characters."

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# The library's scores for noise. Its default of 0.2 refuses short Western texts, and UTF-8 with soft hyphens.
_NOISE, _UTF8_NOISE = 0.6, 3
_BLOCK, _SEARCHED = 2**14, 2**26  # bytes
_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"PAR1", b"{\\rtf")
_NOT_TEXT = re.compile("[\x00-\x06\udc80-\udcff]")  # binary data, and bytes that could not be decoded
_MID_CHARACTER = re.compile(rb"[\x80-\xbf]|(?s:.)?[\xdc-\xdf]")  # of UTF-8, or of UTF-16
_MANY_MARKS = re.compile(r"[^\w\x00-\x7f]{32,}")
_NAME_IT = "Save it as UTF-8 text, or name its encoding with --encoding."


@dataclass
class Lines:
    """Streams ``(number, line)``, each line with a line feed at its end if it had any line end.

    A line over the limit is refused, unless it may come ``in_pieces``.
    """

    path: Path
    encoding: str | None = None
    remarks: dict[str, str] = field(default_factory=dict)
    in_pieces: bool = False

    def __iter__(self) -> Iterator[tuple[int, str]]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        filled = 0
        try:
            with opener(self.path, "rb") as file:
                if file.peek(8).startswith(_DOCUMENTS):
                    raise broken(self.path, None, "this is a document, not plain text. Export it as text.")
                marked, _ = identify_sig_or_bom(file.peek(4))
                self.encoding = _spelled(marked) if marked else self.encoding or self._detect(_sample(file))
                file.seek(0)
                with io.TextIOWrapper(file, self.encoding, "surrogateescape") as text:
                    for number, line in enumerate(read_pieces(text), 1):
                        filled = filled if line.isspace() else number
                        if number - filled > MAX_BLANK_LINES:
                            raise broken(self.path, filled + 1, f"over {MAX_BLANK_LINES:,} blank lines.")
                        yield number, self._checked(number, line)
        except UnicodeError as error:
            raise broken(self.path, None, f"it is not valid in {self.encoding}. {_NAME_IT}") from error
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise broken(self.path, None, f"cannot be read ({cause}).") from error

    def pieces(self) -> Iterator[tuple[int, str]]:
        return iter(replace(self, in_pieces=True))

    def _detect(self, sample: bytes) -> str:
        found = from_bytes(sample, threshold=_UTF8_NOISE, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
        legible = (own for own in found if own.encoding == "utf_8" or own.chaos < _NOISE)
        match = min(legible, key=lambda m: (m.encoding != "utf_8", m.encoding != "cp1252"), default=None)
        if match is None:
            cause = "the encoding is neither Unicode nor Windows-1252, or this is not a text file."
            raise broken(self.path, None, f"{cause} {_NAME_IT}")
        if (name := _spelled(match.encoding)) != "utf-8":
            self.remarks["encoding"] = f"It is not UTF-8, and was read as {name}; --encoding names another."
        return name

    def _checked(self, number: int, line: str) -> str:
        line = line.removeprefix("\ufeff")  # on any line, as files get joined
        if not self.in_pieces and len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise broken(self.path, number, f"{TOO_LONG} Split it.")
        if found := _NOT_TEXT.search(line):
            invalid = f"the byte {ord(found[0]) - 0xDC00:#x} is not valid in {self.encoding}"
            cause = "it holds binary data, such as zero bytes" if found[0].isascii() else invalid
            raise broken(self.path, number, f"{cause}. {_NAME_IT}")
        return line.removesuffix("\x1a")  # the end-of-file mark of DOS


def read_pieces(text: TextIO) -> Iterator[str]:
    """The lines of a stream. A line over the limit on a record comes in several pieces."""
    return iter(partial(text.readline, MAX_CHARACTERS + 2), "")


def composed(text: str) -> str:
    """NFC in time n log n. Python sorts a run of accents by insertion, so long ones are sorted for it."""

    def in_order(run: re.Match[str]) -> str:
        apart = "".join(normalize("NFD", character) for character in run[0])
        groups = groupby(apart, lambda character: combining(character) > 0)
        return "".join("".join(sorted(group, key=combining)) for _, group in groups)

    return text if text.isascii() else normalize("NFC", _MANY_MARKS.sub(in_order, text))


def _spelled(encoding: str) -> str:
    return encoding.replace("_", "-").replace("cp", "Windows-")


def _sample(file: BinaryIO) -> bytes:
    """The first bytes that go beyond ASCII, which tells no encoding from another; else the file's start."""
    for block in islice(iter(partial(file.read, _BLOCK), b""), _SEARCHED // _BLOCK):
        if not block.isascii():
            block += file.read(_BLOCK + 4)
            places = (end for step in (-4, -1) for end in range(2 * _BLOCK, 0, step))
            ends = (end for end in places if not _MID_CHARACTER.match(block, end))
            return block[: next(ends, None)]
    file.seek(0)
    return file.read(_BLOCK)
