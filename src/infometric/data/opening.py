"""Choose the reader for the user's data, and check the data by reading it through once.

This happens before any model is loaded, so that a faulty row cannot end a long run.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.core.wording import Option, Phrase
from infometric.data.arrays import ArrayReader, RunningIdsReader
from infometric.data.arrow_files import ARROW_SUFFIXES, ArrowFiles, find_shards
from infometric.data.columns import ReadOptions
from infometric.data.hub import HubRows, is_hub_name
from infometric.data.images import ImageFolderReader
from infometric.data.iterables import CachedIterator, IterableRows, RecordRows, StringRows
from infometric.data.json_files import JsonFile, starts_like_json
from infometric.data.lines import TextFile
from infometric.data.records import Reader, Record, data_error
from infometric.data.tables import CsvReader
from infometric.data.texts import LineReader, LineSource, RunningTextReader, StructuredReader

# A file with one of these suffixes is read as JSON if it starts like JSON, and otherwise as plain text.
_GENERIC_TEXT_SUFFIXES = (
    "",
    ".raw",
    ".text",
    ".utf8",
    ".md",
    ".rst",
    ".tex",
    ".tokens",
    ".train",
    ".valid",
    ".dev",
    ".test",
)
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ARRAY_SUFFIXES = (".npy", ".npz")
_TEXT_SUFFIXES = (".txt", *_GENERIC_TEXT_SUFFIXES, *_TABLE_SUFFIXES, *_JSON_SUFFIXES)

_SUPPORTED_FILES = (
    "Use .txt, .json, .jsonl, .csv, .tsv (each may be gzipped), .parquet, .arrow, .npy, .npz, "
    "a folder of images or from save_to_disk(), or the name of a data set on the Hub."
)


@dataclass(frozen=True)
class Data:
    """Records that have been checked, and can be streamed any number of times.

    Attributes:
        reader: The source of the records.
        count: The number of records that are used, from the reader's start.
        digest: A hash of those records' values, which is the same however the data was saved.
    """

    reader: Reader
    count: int
    digest: str

    def __iter__(self) -> Iterator[Record]:
        yielded = 0
        for record in islice(self.reader, self.count):
            yielded += 1
            yield record
        if yielded < self.count:
            raise data_error(self.reader.path, None, "it has changed since the run began. Start again.")


def open_data(
    data: str | os.PathLike[str] | Iterable[Any],
    options: ReadOptions | None = None,
    *,
    header: bool = True,
    encoding: str | None = None,
    limit: int | None = None,
    whole: bool = True,
) -> Data:
    """Open the user's data and check its records.

    Args:
        data: The path of a file or folder, the name of a data set on the Hub, or an iterable. Strings are
            read like the lines of a .txt file. Chats (lists of messages) and records (mappings) are read like
            the lines of a .jsonl file.
        options: Which columns to read, and whether to ``pack``: to read the data as one running text,
            which will be cut into windows of tokens.
        header: Whether a CSV or TSV file has a header.
        encoding: Python's name for the encoding of a text file that has no byte-order mark. None is UTF-8.
        limit: How many records to use, from the start. By default, all.
        whole: Whether the run will read all of the data. If not, a data set on the Hub is not downloaded.
    """
    options = options or ReadOptions()
    is_on_hub = names_hub_data(data)
    if isinstance(data, str) and not is_on_hub and not os.path.exists(data):
        raise data_error(data[:200], None, "there is no such file or folder. Put a single text in a list.")

    if isinstance(data, str | os.PathLike) and not is_on_hub:
        reader = _path_reader(Path(data), options, header, encoding)
    elif encoding or not header:
        # An Option is printed as the user would write it: as a keyword, or as the command's flag.
        option = Option("encoding") if encoding else Option("no_header")
        raise ArgumentError(
            Phrase("{option} is for files, and data is not a path.\nLeave it out.", option=option)
        )
    elif isinstance(data, str | os.PathLike):
        reader = StructuredReader(HubRows(os.fspath(data), whole), options)
    else:
        reader = _iterable_reader(data, options)
    return check_records(reader, limit)


def replayable(data: Any) -> Any:
    """Wrap a one-shot iterator so that it can be opened more than once. Other data is returned as it is."""
    # Not `iter(data) is data`, which misses an object that hands out the same iterator every time.
    if isinstance(data, Iterable) and iter(data) is iter(data):
        return CachedIterator(iter(data))
    return data


def check_records(reader: Reader, limit: int | None) -> Data:
    """Read the first ``limit`` records once, to check, count and hash them."""
    hasher = hashlib.sha256()
    count = 0
    for record_count, content in reader.check_and_serialize(limit):
        count += record_count
        hasher.update(content)

    if count == 0:
        raise data_error(reader.path, None, "there are no examples in it.")
    return Data(reader, count, hasher.hexdigest()[:16])


def _iterable_reader(data: Iterable[Any], options: ReadOptions) -> Reader:
    rows = IterableRows(replayable(data))
    if rows.holds_strings():
        return _plain_text_reader(StringRows(rows), options)
    if rows.holds_messages() and not options.text_columns:
        raise ArgumentError(
            "data is a list of messages, and not of chats.\n"
            'For one chat, pass [data]. To read each message as a plain text, pass text_column="content".'
        )
    return StructuredReader(RecordRows(rows), options)


def _path_reader(path: Path, options: ReadOptions, header: bool, encoding: str | None) -> Reader:
    if not path.exists():
        raise data_error(path, None, "there is no such file or folder.")
    if not header and _suffix(path) not in _TABLE_SUFFIXES:
        raise ArgumentError(
            Phrase(
                "{option} is for .csv and .tsv files, and {path} is neither.\nLeave it out.",
                option=Option("no_header"),
                path=path,
            )
        )
    if path.is_dir():
        return _folder_reader(path, options, encoding)
    if not path.is_file():
        raise data_error(path, None, "it is read more than once, so it cannot be a pipe. Save it to a file.")

    suffix = path.suffix.lower()
    if suffix in _ARRAY_SUFFIXES:
        _refuse_text_options(path, options, encoding)
        if options.pack:
            return RunningIdsReader(path, options.label_column)
        return ArrayReader(path, options.label_column)
    if suffix in ARROW_SUFFIXES:
        return StructuredReader(ArrowFiles(path), options)
    return _text_file_reader(TextFile(path, encoding), options, header)


def _folder_reader(folder: Path, options: ReadOptions, encoding: str | None) -> Reader:
    """A folder is read as images, unless it is a DatasetDict, or has Parquet or Arrow files and no image."""
    if not (folder / "dataset_dict.json").is_file():
        images = ImageFolderReader(folder)
        if next(iter(images), None) is not None:
            _refuse_text_options(folder, options, encoding)
            return images
        if not find_shards(folder) and not (folder / "state.json").is_file():
            cause = "this folder has no images, and no Parquet or Arrow files."
            remedy = "For text files, name one of them, or join them into one."
            raise data_error(folder, None, f"{cause} {remedy}")
    return StructuredReader(ArrowFiles(folder), options)


def _text_file_reader(file: TextFile, options: ReadOptions, header: bool) -> Reader:
    suffix = _suffix(file.path)
    if suffix in _TABLE_SUFFIXES:
        return CsvReader(file, options, header)
    if suffix in _JSON_SUFFIXES:
        return StructuredReader(JsonFile(file), options)
    if suffix in _GENERIC_TEXT_SUFFIXES and starts_like_json(file):
        return StructuredReader(JsonFile(file), options)
    if suffix == ".txt" or suffix in _GENERIC_TEXT_SUFFIXES:
        return _plain_text_reader(file, options)
    raise data_error(file.path, None, f"this kind of file cannot be read. {_SUPPORTED_FILES}")


def _suffix(path: Path) -> str:
    """A file's suffix in lower case, before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def names_hub_data(data: object) -> bool:
    """Whether data is a name on the Hub. A ``Path``, ``./a/b`` or a name with a file's suffix is local."""
    if not isinstance(data, str) or not is_hub_name(data):
        return False
    suffix = _suffix(Path(data))
    return not suffix or suffix not in (*_TEXT_SUFFIXES, *_ARRAY_SUFFIXES, *ARROW_SUFFIXES)


def _plain_text_reader(lines: LineSource, options: ReadOptions) -> Reader:
    if options.pack:
        return RunningTextReader(lines, options)
    return LineReader(lines, options)


def _refuse_text_options(path: Path, options: ReadOptions, encoding: str | None) -> None:
    if options.text_columns or options.answer_column or encoding:
        message = Phrase(
            "{path} holds no texts, so options on columns and {option} do not apply.",
            path=path,
            option=Option("encoding"),
        )
        raise ArgumentError(message)
