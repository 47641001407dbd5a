"""Open DATA, and read it once through before any model is loaded."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from infometric.core.errors import ArgumentError
from infometric.data.arrays import Arrays, RunningIds
from infometric.data.arrow_files import ARROW_SUFFIXES, ArrowFiles, shards_in
from infometric.data.columns import Wanted
from infometric.data.images import Images
from infometric.data.iterables import CachedIterator, Items, RecordItems, StringItems
from infometric.data.json_files import JsonFile
from infometric.data.lines import Lines
from infometric.data.records import Reader, Record, broken
from infometric.data.tables import Table
from infometric.data.texts import Objects, PlainText, RunningText

_OTHER_TEXT = (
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
_FORMS = (
    "Use .txt, .json, .jsonl, .csv, .tsv (each may be gzipped), .parquet, .arrow, .npy, .npz, "
    "or a folder of images or from save_to_disk()."
)


@dataclass(frozen=True)
class Data:
    """Records that have been checked, and can be streamed any number of times.

    The ``digest`` of their contents is the same however the file was saved.
    """

    reader: Reader
    count: int
    digest: str

    def __iter__(self) -> Iterator[Record]:
        seen = 0
        for record in islice(self.reader, self.count):
            seen += 1
            yield record
        if seen < self.count:
            raise broken(self.reader.path, None, "it has changed since the run began. Start again.")


def open_data(
    data: str | os.PathLike[str] | Iterable[Any],
    wanted: Wanted | None = None,
    *,
    header: bool = True,
    encoding: str | None = None,
    limit: int | None = None,
) -> Data:
    """Check the first ``limit`` records of a file or folder, so that a fault ends no long run."""
    wanted = wanted or Wanted()
    if isinstance(data, str) and not os.path.exists(data):
        raise broken(
            data[:200], None, "there is no such file or folder. Put a single text in a list."
        )
    if isinstance(data, str | os.PathLike):
        return checked(_reader(Path(data), wanted, header, encoding), limit)
    if encoding or not header:
        raise ArgumentError("encoding and no_header are for files, and data is no path.\nLeave them out.")

    items = Items(replayable(data))
    if items.holds_strings():
        return checked((RunningText if wanted.running else PlainText)(StringItems(items), wanted), limit)
    return checked(Objects(RecordItems(items), wanted), limit)


def replayable(data: Any) -> Any:
    """The data in a form that can be opened more than once. Only a one-shot iterator needs wrapping."""
    if isinstance(data, Iterable) and iter(data) is iter(data):
        return CachedIterator(iter(data))
    return data


def checked(reader: Reader, limit: int | None) -> Data:
    """The first ``limit`` records, read once."""
    hasher, count = hashlib.sha256(), 0
    for records, content in reader.contents(limit):
        count += records
        hasher.update(content)
    if not count:
        raise broken(
            reader.path, None, f"there are no {'images' if reader.kind == 'images' else 'examples'} in it."
        )
    return Data(reader, count, hasher.hexdigest()[:16])


def _reader(path: Path, wanted: Wanted, header: bool, encoding: str | None) -> Reader:
    if not path.exists():
        raise broken(path, None, "there is no such file or folder.")
    if not (path.is_dir() or path.is_file()):
        raise broken(path, None, "DATA is read more than once, so it cannot be a pipe. Save it to a file.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    arrays = path.is_file() and path.suffix.lower() in (".npy", ".npz")
    images = Images(path) if path.is_dir() and not (path / "dataset_dict.json").is_file() else None
    if arrays or (images and (any(images) or not shards_in(path))):
        if wanted.texts or wanted.answer or encoding:
            raise ArgumentError(f"{path} holds no texts, so options on columns and --encoding do not apply.")
        return images or (RunningIds if wanted.running else Arrays)(path, wanted.label)
    if path.is_dir() or path.suffix.lower() in ARROW_SUFFIXES:
        return Objects(ArrowFiles(path), wanted)
    lines = Lines(path, encoding)
    if suffix in (".csv", ".tsv"):
        return Table(lines, wanted, header)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix in _OTHER_TEXT and JsonFile(lines).has_objects()):
        return Objects(JsonFile(lines), wanted)
    if suffix in (".txt", *_OTHER_TEXT):
        return (RunningText if wanted.running else PlainText)(lines, wanted)
    raise broken(path, None, f"this kind of file cannot be read. {_FORMS}")
