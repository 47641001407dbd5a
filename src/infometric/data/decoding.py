"""Decode a file's bytes: by its byte-order mark, or else by the user's encoding, or else as UTF-8.

Nothing is guessed. Bytes that are not valid in that encoding are an error that names their row.
"""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from infometric.core.errors import ArgumentError
from infometric.core.wording import Option, Phrase
from infometric.data.records import data_error

_BLOCK_BYTES = 2**14

_UTF32_MARKS = {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"}
_ALL_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, *_UTF32_MARKS)


def decode_file(file: io.BufferedIOBase, path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text of a seekable file in chunks, with every kind of line ending turned into a line feed."""
    start = file.read(4)
    if start in _UTF32_MARKS:
        # webencodings knows no UTF-32, and would take the start of its mark for that of UTF-16.
        codec = lookup_encoding(_UTF32_MARKS[start])
    else:
        codec = lookup_encoding(encoding)
        file.seek(0)

    blocks = iter(partial(file.read1, _BLOCK_BYTES), b"")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    row = 1
    try:
        chunks, _ = webencodings.iter_decode(blocks, codec, errors="strict")
        for chunk in chunks:
            text = newlines.decode(chunk)
            row += text.count("\n")
            yield text
        yield newlines.decode("", final=True)
    except UnicodeDecodeError as error:
        # The error knows which UTF a mark chose, but calls every code page "charmap".
        name = error.encoding if error.encoding.startswith("utf-") else codec.name
        text_before = error.object[: error.start].decode(name, errors="ignore")
        row += newlines.decode(text_before, final=True).count("\n")

        cause = f"the byte {error.object[error.start]:#04x} is not valid in {name}."
        remedy = _remedy(start.startswith(_ALL_MARKS), encoding)
        raise data_error(path, row, Phrase("{cause} {remedy}", cause=cause, remedy=remedy)) from error


def lookup_encoding(name: str | None) -> webencodings.Encoding:
    """The encoding that Python means by a name, or UTF-8 for None.

    ``webencodings.lookup`` would follow the web's standard, in which latin-1 means cp1252.
    """
    try:
        # Unlike codecs.lookup, this knows "locale", and refuses codecs that give no text, such as "hex".
        name = io.TextIOWrapper(io.BytesIO(), name or "utf-8").encoding
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(f"{name!r} is not a text encoding.\nTry one such as cp1251.") from None
    return webencodings.Encoding(name, codecs.lookup(name))


def _remedy(has_mark: bool, encoding: str | None) -> str:
    """What to do about bytes that do not decode."""
    if has_mark:
        return "The file's byte-order mark names that encoding, so correct the row."
    if encoding:
        return Phrase(
            "Correct the row, or name another encoding with the option {option}.", option=Option("encoding")
        )
    return Phrase(
        "If the file is UTF-8, correct the row. If not, name the encoding it was saved in, such as {option}.",
        option=Option("encoding", "cp1252"),
    )
