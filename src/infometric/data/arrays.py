"""A reader of NumPy files, whose first axis is the examples. Nothing is unpickled."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infometric.data.numpy_files import Stored, stored_in
from infometric.data.records import Kind, Record, broken

MAX_BYTES = 2**28  # of one example
MAX_ROWS = 100_000_000  # unless the user names a number

_LABEL_NAMES = ("labels", "label", "y", "targets", "target")
_BLOCK_BYTES = 2**21

Block = dict[str, NDArray[Any]]


class Arrays:
    """Rows of a .npy file, or of all arrays of a .npz file.

    The labels are the array named ``label``, by default one named ``labels``, ``y`` or ``target``.
    """

    kind: Kind = "arrays"

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path, self._arrays = path, stored_in(path)
        self.remarks: dict[str, str] = {}
        self._step = max(1, _BLOCK_BYTES // sum(self._example_bytes(*item) for item in self._arrays.items()))
        self._count, *others = {array.shape[0] for array in self._arrays.values()}
        if others:
            counts = ", ".join(f"{name} has {array.shape[0]:,}" for name, array in self._arrays.items())
            raise broken(path, None, f"the arrays need one row per example each, but {counts}.")
        self._label = self._find_label(list(self._arrays), label)

    def __iter__(self) -> Iterator[Record]:
        for first, _, block in self._blocks(self._count):
            for row, values in enumerate(zip(*block.values(), strict=True), start=first):
                found = dict(zip(block, map(np.array, values), strict=True))
                yield Record(row, label=found.pop(self._label) if self._label else None, value=found)

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        if limit is None and self._count > MAX_ROWS:
            cause = f"it has {self._count:,} rows, and each would be an example; the limit is {MAX_ROWS:,}."
            raise broken(self.path, None, f"{cause} Use --max-examples, or --pack for a run of token ids.")
        for _, rows, block in self._blocks(min(self._count, limit or self._count)):
            yield rows, b""
            inputs = [array.reshape(rows, -1) for name, array in block.items() if name != self._label]
            for part in inputs if rows == 1 else [np.hstack(inputs)]:  # row by row, and never wide at once
                for first in range(0, part.size, _BLOCK_BYTES):
                    yield 0, part.ravel()[first : first + _BLOCK_BYTES].astype("<f8").tobytes()

    def _blocks(self, count: int) -> Iterator[tuple[int, int, Block]]:
        """The first ``count`` rows in checked blocks, each with its first row and its number of rows."""
        streams = [array.blocks(self._step) for array in self._arrays.values()]
        for first, *parts in zip(range(0, count, self._step), *streams, strict=False):
            rows = min(self._step, count - first)
            block = {name: part[:rows] for name, part in zip(self._arrays, parts, strict=True)}
            for name, part in block.items():
                if part.dtype.kind == "f" and not (finite := np.isfinite(part)).all():
                    row = first + int(finite.argmin()) // part[0].size + 1
                    raise broken(self.path, row, f"{name} holds NaN or infinity.")
            yield first + 1, rows, block

    def _example_bytes(self, name: str, array: Stored) -> int:
        if array.dtype.kind not in "biuf":
            cause = f"{name} has the type {array.dtype}, not real numbers."
            raise broken(self.path, None, f"{cause} Save one rectangular array of numbers, or texts as .txt.")
        if not array.shape or not array.row_bytes:
            cause = f"{name} has the shape {array.shape}. It needs one row per example."
            raise broken(self.path, None, cause)
        if array.row_bytes > MAX_BYTES:
            cause = f"an example of {name} has {array.row_bytes:,} bytes; the limit is {MAX_BYTES:,}."
            raise broken(self.path, 1, cause)
        return array.row_bytes

    def _find_label(self, names: list[str], label: str | None) -> str | None:
        if len(names) > 1 and "arr_0" in names:
            cause = "the arrays have no names to tell inputs from labels."
            raise broken(self.path, None, f"{cause} Save them as in np.savez(file, x=inputs, y=labels).")
        wanted = _LABEL_NAMES if label is None else (label.lower(),)
        found = [name for name in names if name.lower() in wanted and len(names) > 1]
        if label and not found:
            raise broken(self.path, None, f"there are no labels named {label!r} beside the inputs.")
        return next(iter(found), None)


class RunningIds(Arrays):
    """An array's whole numbers as one run of token ids, in pieces."""

    kind: Kind = "token ids"

    def __iter__(self) -> Iterator[Record]:
        name, *others = self._arrays
        if others or self._arrays[name].dtype.kind not in "iu":
            raise broken(self.path, None, "--pack takes one array of token ids, which are whole numbers.")
        for first, _, block in self._blocks(self._count):
            yield Record(first, {"input_ids": block[name].ravel().tolist()})

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        return ((1, repr(record.value).encode()) for record in islice(self, limit))
