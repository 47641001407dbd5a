"""The checkpoint file of one sweep, which is one pass over the data.

It holds the sums as safetensors, and a JSON record under the metadata key "checkpoint", with these keys:

- ``format``: 2. A file without this key has format 1.
- ``version``: The version of infometric that wrote it, for information.
- ``identity`` and ``settings``: What a resumed run must match: the run's `Identity`, and
  `Checkpoint.settings`.
- ``batches``, ``data`` and ``example values``: The fields of a `cursor.Progress`.
- ``sketches``: Up to two of `sketch.BatchSketch`.
- ``finished``: Whether the sums cover all the data.
- ``tally``, ``paths`` and ``notes``: From `SweepState.record`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from infometric import __version__
from infometric.core.tensor_files import open_tensors, write_tensors
from infometric.run.checkpoint.options import CheckpointError

FORMAT = 2

_KEYS_OF_FORMAT_1 = {"identity", "batches", "data", "finished", "tally", "paths", "notes"}
_REQUIRED_KEYS = {1: _KEYS_OF_FORMAT_1, 2: _KEYS_OF_FORMAT_1 | {"settings", "example values", "sketches"}}


def write_checkpoint(path: Path, record: Mapping[str, Any], sums: Mapping[str, Tensor]) -> None:
    """Replace the file atomically, or raise an OSError."""
    text = json.dumps({"format": FORMAT, "version": __version__, **record})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, sums, {"checkpoint": text})


def read_record(path: Path) -> dict[str, Any]:
    """The record of a file whose checksums hold, and whose format this release can read."""
    try:
        with open_tensors(path) as file:
            file.verify()
            record: dict[str, Any] = {"format": 1} | json.loads(file.metadata["checkpoint"])
        is_later = record["format"] > FORMAT
        if not is_later and not record.keys() >= _REQUIRED_KEYS[record["format"]]:
            raise ValueError("its record is incomplete")
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a checkpoint.\nDelete it to do that part again."
        ) from error

    if is_later:
        raise CheckpointError(f"{path} is from a later release.\nUpgrade infometric to resume from it.")
    return record
