"""Stream the numbered lines of a text file, which may be gzipped. Every text format is read through this."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from infometric.core.wording import Option, Phrase
from infometric.data.decoding import decode_file
from infometric.data.records import MAX_CHARACTERS, TOO_LONG, data_error

MAX_BLANK_LINES = 2**20  # one after another: as many as a spreadsheet has rows

# The first bytes of ZIP (.xlsx, .docx), OLE (.xls, .doc), PDF, Parquet and RTF files.
_DOCUMENT_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"PAR1", b"{\\rtf")
_BINARY_CHARACTER = re.compile("[\x00-\x06]")
_DOS_END_OF_FILE = "\x1a"

# UTF-16 and UTF-32 without a byte-order mark are often valid UTF-8, but are full of zero bytes.
_BINARY_DATA = Phrase(
    "it holds binary data, such as zero bytes. Save it as UTF-8 text, or name the encoding it was saved in, "
    "such as {option}.",
    option=Option("encoding", ("utf-16-le", "utf-16-be")),
)


class TextFile:
    """Streams ``(line number, line)``. Whatever line ending a line had becomes a line feed.

    Args:
        path: The file, which is decompressed if its name ends in .gz.
        encoding: The encoding of a file without a byte-order mark. None is UTF-8.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}  # see `records.Reader`
        self._encoding = encoding

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return self._read(allow_long_lines=False)

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Like iterating, but a line longer than `MAX_CHARACTERS` comes in pieces and is not refused."""
        return self._read(allow_long_lines=True)

    def _read(self, allow_long_lines: bool) -> Iterator[tuple[int, str]]:
        number = 1
        last_filled_number = 0
        blank_lines = 0
        for line in split_lines(self._decode()):
            if not line.isspace():
                blank_lines = 0
                last_filled_number = number
            else:
                blank_lines += 1
                if blank_lines > MAX_BLANK_LINES:
                    raise data_error(
                        self.path, last_filled_number + 1, f"over {MAX_BLANK_LINES:,} blank lines."
                    )

            line = line.removeprefix("\ufeff")  # concatenated files have a byte-order mark on later lines
            if not allow_long_lines and len(line.removesuffix("\n")) > MAX_CHARACTERS:
                raise data_error(self.path, number, f"{TOO_LONG} Split it.")
            if _BINARY_CHARACTER.search(line):
                raise data_error(self.path, number, _BINARY_DATA)

            yield number, line.removesuffix(_DOS_END_OF_FILE)
            if line.endswith("\n"):
                number += 1

    def _decode(self) -> Iterator[str]:
        try:
            with self._open() as file:
                if file.read(8).startswith(_DOCUMENT_SIGNATURES):
                    raise data_error(
                        self.path, None, "this is a document, not plain text. Export it as text."
                    )
                file.seek(0)
                yield from decode_file(file, self.path, self._encoding)
        except UnicodeError as error:  # such as "utf-16" for a file whose byte order no mark gives
            message = Phrase(
                "it cannot be decoded ({error}). Save it as UTF-8 text, or name its encoding with the option "
                "{option}.",
                error=error,
                option=Option("encoding"),
            )
            raise data_error(self.path, None, message) from error
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise data_error(self.path, None, f"cannot be read ({cause}).") from error

    def _open(self) -> io.BufferedIOBase:
        if self.path.suffix.lower() == ".gz":
            return gzip.open(self.path, "rb")
        return self.path.open("rb")


def split_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Cut a stream of text after each line feed. A line longer than `MAX_CHARACTERS` is cut into pieces."""
    max_length = MAX_CHARACTERS + 2  # room for a byte-order mark and a line feed
    line = ""
    for chunk in chunks:
        stream = io.StringIO(chunk)
        while text := stream.readline(max_length - len(line)):
            line += text
            if line.endswith("\n") or len(line) == max_length:
                yield line
                line = ""
    if line:
        yield line
