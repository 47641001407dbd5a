"""The records of Parquet and Arrow files, and of the folders that ``datasets`` and the Hub keep them in."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from infometric.core.extras import require
from infometric.data.records import broken, counted

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")

_ROWS = 64  # that become Python objects at once
_SPLIT = re.compile("train|valid|test")


class ArrowFiles:
    """Streams ``(row, object)`` from a file, or from a folder's shards with their rows counted through."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}
        self._files = self._shards(path) if path.is_dir() else [path]

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate((found for file in self._files for found in _objects(file)), 1)

    def _shards(self, folder: Path) -> list[Path]:
        if (index := folder / "dataset_dict.json").is_file():
            return self._shards(folder / self._choose(_listed(index, lambda own: own["splits"])))
        if (index := folder / "state.json").is_file():
            names = _listed(index, lambda own: [file["filename"] for file in own["_data_files"]])
            return [folder / name for name in names]
        splits: dict[str, list[Path]] = {}
        for file in shards_in(folder):
            splits.setdefault("".join(_SPLIT.findall(file.name)[-1:]), []).append(file)
        files = splits[self._choose(list(splits))] if splits else []
        self.remarks["files"] = f"They come from {counted(len(files), 'file')}."
        return files

    def _choose(self, splits: list[str]) -> str:
        if len(splits) == 1:
            return splits[0]
        if "train" not in splits:
            raise broken(self.path, None, f"it has the splits {splits}. Name the folder or file of one.")
        self.remarks["split"] = (
            f"Of its {len(splits)} splits, 'train' was read; name another's path for that."
        )
        return "train"


def shards_in(folder: Path) -> list[Path]:
    """The Parquet and Arrow files of a folder, or else of its ``data`` or ``train``, without cached steps."""
    for inner in ("", "data", "train"):
        files = (own for own in (folder / inner).glob("*") if own.suffix.lower() in ARROW_SUFFIXES)
        if shards := sorted(own for own in files if not own.name.startswith((".", "cache-"))):
            return shards
    return []


def _listed(index: Path, pick: Callable[[Any], list[Any]]) -> list[str]:
    """Names of files or folders beside an index."""
    try:
        return [Path(name).name for name in pick(json.loads(index.read_bytes()))]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise broken(index, None, "it is not as save_to_disk() writes it. Save the data again.") from error


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", "hf", f"Reading {path}")
    try:
        with arrow.OSFile(str(path)) as file:
            for batch in _batches(arrow, file):
                # Times are never text, and some have no Python type.
                kept = [n for n, own in enumerate(batch.schema) if not arrow.types.is_temporal(own.type)]
                for first in range(0, len(batch), _ROWS):
                    yield from batch.slice(first, _ROWS).select(kept).to_pylist()
    except (OSError, ValueError, arrow.ArrowException) as error:
        cause = " ".join(str(error).split())[:200]
        raise broken(path, None, f"cannot be read as Parquet or Arrow ({cause}). Copy it again.") from error


def _batches(arrow: Any, file: Any) -> Any:
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):
        parquet = require("pyarrow.parquet", "hf", "Reading Parquet")
        return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS)
    if start == b"ARROW1":
        whole = arrow.ipc.open_file(file)
        return map(whole.get_batch, range(whole.num_record_batches))
    return arrow.ipc.open_stream(file)
