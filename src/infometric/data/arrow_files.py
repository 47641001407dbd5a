"""Stream the records of Parquet and Arrow files, and of the folders that ``datasets`` and the Hub save."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from infometric.core.extras import require
from infometric.data.iterables import to_builtin
from infometric.data.records import data_error, format_count
from infometric.data.shards import check_complete

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")

_BATCH_ROWS = 64  # rows that are converted to Python objects at once
_SPLIT_NAME = re.compile("train|valid|test")


class ArrowFiles:
    """Streams ``(row, record)`` from one file, or from a folder's shards with rows counted across them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}
        self._files = self._files_of_split(path) if path.is_dir() else [path]
        if path.is_dir():
            check_complete(path, self._files)

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        records = chain.from_iterable(map(_read_records, self._files))
        return enumerate(records, start=1)

    def _files_of_split(self, folder: Path) -> list[Path]:
        """The shards of the one split that is read from a folder, in order."""
        # DatasetDict.save_to_disk() lists the splits, each of which has a folder.
        index = folder / "dataset_dict.json"
        if index.is_file():
            splits = _read_index(index, lambda contents: contents["splits"])
            return self._files_of_split(folder / self._choose_split(splits))

        # Dataset.save_to_disk() lists the shards.
        index = folder / "state.json"
        if index.is_file():
            names = _read_index(
                index, lambda contents: [file["filename"] for file in contents["_data_files"]]
            )
            return [folder / name for name in names]

        # On the Hub, a shard has its split in its name.
        files_by_split: dict[str, list[Path]] = {}
        for file in find_shards(folder):
            matches = _SPLIT_NAME.findall(file.name)
            split = matches[-1] if matches else ""
            files_by_split.setdefault(split, []).append(file)

        files = []
        if files_by_split:
            files = files_by_split[self._choose_split(list(files_by_split))]
        self.remarks["files"] = f"They come from {format_count(len(files), 'file')}."
        return files

    def _choose_split(self, splits: list[str]) -> str:
        if len(splits) == 1:
            return splits[0]
        if "train" not in splits:
            raise data_error(self.path, None, f"it has the splits {splits}. Name the folder or file of one.")

        remark = f"Of its {len(splits)} splits, 'train' was read; name another's path for that."
        self.remarks["split"] = remark
        return "train"


def find_shards(folder: Path) -> list[Path]:
    """The Parquet and Arrow files in a folder, or else in its subfolder ``data`` or ``train``."""
    for location in (folder, folder / "data", folder / "train"):
        if shards := sorted(filter(_is_shard, location.glob("*"))):
            return shards
    return []


def _is_shard(file: Path) -> bool:
    """Hidden files are no shards, and neither are the results that ``Dataset.map`` caches beside them."""
    return file.suffix.lower() in ARROW_SUFFIXES and not file.name.startswith((".", "cache-"))


def _read_index(index: Path, get_names: Callable[[Any], list[Any]]) -> list[str]:
    """The names of the files or folders that a JSON index lists. None can lead into another folder."""
    try:
        contents = json.loads(index.read_bytes())
        return [Path(name).name for name in get_names(contents)]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise data_error(
            index, None, "it is not as save_to_disk() writes it. Save the data again."
        ) from error


def _read_records(path: Path) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", "hf", f"Reading {path}")
    try:
        with arrow.OSFile(str(path)) as file:
            for batch in _record_batches(arrow, file):
                # Dates and times are dropped: they are never the text, and some have no Python type.
                types = batch.schema.types
                kept = [index for index, dtype in enumerate(types) if not arrow.types.is_temporal(dtype)]
                nested = [batch.schema.names[index] for index in kept if "struct<" in str(types[index])]
                for start in range(0, len(batch), _BATCH_ROWS):
                    for record in batch.slice(start, _BATCH_ROWS).select(kept).to_pylist():
                        # Arrow gives all the dicts of a column the same keys, with None for absent ones.
                        yield record | {name: to_builtin(record[name], drop_none=True) for name in nested}
    except (OSError, ValueError, arrow.ArrowException) as error:
        cause = " ".join(str(error).split())[:200]
        raise data_error(
            path, None, f"cannot be read as Parquet or Arrow ({cause}). Copy it again."
        ) from error


def _record_batches(arrow: Any, file: Any) -> Any:
    """Iterate over a file's batches. Its first bytes tell whether it is Parquet or either Arrow format."""
    signature = file.read(6)
    file.seek(0)

    if signature.startswith(b"PAR1"):
        parquet = require("pyarrow.parquet", "hf", "Reading Parquet")
        return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
    if signature == b"ARROW1":
        reader = arrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return arrow.ipc.open_stream(file)
