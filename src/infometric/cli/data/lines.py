"""The lines of a text file, in whichever encoding and with whichever line ends it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from infometric.cli.data.records import broken

MAX_CHARACTERS = 1_000_000  # of one record
TOO_LONG = f"the record is longer than the limit of {MAX_CHARACTERS:,} characters."

_MARKS = {  # UTF-32's begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc00-\udcff]")
# In Windows-1252, É or ß before punctuation, and é before a spaced », happen to be valid UTF-8.
_DECODED = re.compile("[^\x00-\x7f\udc00-\udcff\u0240-\u027f\u07c0-\u07ff\u983b]")
_BINARY = re.compile("[\x00-\x06]")
# Western words have few accents in a row, and these symbols do not stand before letters. In other
# code pages (Cyrillic, Greek, Mac Roman, the East Asian ones) the same bytes are the letters themselves.
_NOT_WESTERN = re.compile("[À-ÿ]{4}|[a-z][ŽŠŒŸƒˆ‰†‡§¤¦¨¯¸]|[‚„ƒˆ‰†‡¤¦¨¯¸][^\x00-\x7f]{2}")  # noqa: RUF001
_NAME_IT = "Save the file as UTF-8, or name its encoding with --encoding."


def _escape(error: UnicodeError) -> tuple[str, int]:
    """Like surrogateescape, but for any byte, so that a fault is met on its own line."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("infometric-escape", _escape)


@dataclass
class Lines:
    """Streams ``(number, line)``, each line with a line feed at its end if it had any line end.

    Without a byte-order mark or a named encoding, a file is UTF-16 if it has the zero bytes of that, and
    otherwise UTF-8 or Windows-1252 by its first line beyond ASCII. A file that mixes the two is refused.
    """

    path: Path
    encoding: str | None = None
    remarks: dict[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, "rb") as file:
                yield from self._decode(file)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise broken(self.path, None, f"cannot be read ({cause}).") from error

    def _decode(self, file: BinaryIO) -> Iterator[tuple[int, str]]:
        known, guess = self._declared(file.read(4096)), None
        file.seek(0)
        with io.TextIOWrapper(file, known or "utf-8", "infometric-escape") as text:
            for number, raw in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 2), ""), start=1):
                line = raw.removeprefix("\ufeff")  # on any line, as files get joined
                if len(line.removesuffix("\n")) > MAX_CHARACTERS:
                    raise broken(self.path, number, f"{TOO_LONG} Split it.")
                if not (known or line.isascii()):
                    guess = guess or ("cp1252" if _UNDECODED.search(line) else "utf-8")
                    line = self._as_western(number, line) if guess == "cp1252" else line
                self._check(number, line, known or "utf-8")
                yield number, line.removesuffix("\x1a")  # the end-of-file mark of DOS

    def _declared(self, start: bytes) -> str | None:
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"PAR1", b"{\\rtf")):
            raise broken(
                self.path, None, "this is a document or an archive, not plain text. Export it as text."
            )
        even, odd = start[::2].count(0), start[1::2].count(0)
        if self.encoding or max(even, odd) <= max(len(start) / 16, 4 * min(even, odd)):
            return self.encoding
        return "utf-16-le" if odd > even else "utf-16-be"

    def _as_western(self, number: int, line: str) -> str:
        if len(_DECODED.findall(line)) > len(_UNDECODED.findall(line)):
            raise broken(self.path, number, f"the file mixes UTF-8 with another encoding. {_NAME_IT}")
        line = line.encode(errors="surrogateescape").decode("cp1252", "infometric-escape")
        if _UNDECODED.search(line) or _NOT_WESTERN.search(line):
            raise broken(self.path, number, f"the encoding is neither UTF-8 nor Windows-1252. {_NAME_IT}")
        self.remarks["encoding"] = "It is not UTF-8, and was read as Windows-1252; --encoding names another."
        return line

    def _check(self, number: int, line: str, encoding: str) -> None:
        if _BINARY.search(line):
            raise broken(self.path, number, "it holds binary data, such as zero bytes. Is this a text file?")
        if found := _UNDECODED.search(line):
            byte = ord(found[0]) - 0xDC00
            raise broken(self.path, number, f"the byte 0x{byte:02x} is not valid in {encoding}. {_NAME_IT}")
