"""Read examples from NumPy files, in which the first axis counts the examples. Nothing is unpickled."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infometric.core.wording import Option, Phrase
from infometric.data.numpy_files import StoredArray, list_arrays
from infometric.data.records import Record, RecordKind, data_error

MAX_BYTES = 2**28  # of one example
MAX_ROWS = 100_000_000  # unless the user sets a limit

_LABEL_NAMES = ("labels", "label", "y", "targets", "target")
_BLOCK_BYTES = 2**21  # rows are read in blocks of about this size


class _RowBlock(NamedTuple):
    """The same consecutive rows of each array of a file. The first row is counted from 1."""

    first_row: int
    row_count: int
    arrays: dict[str, NDArray[Any]]


class ArrayReader:
    """Reads each row of a .npy file, or of all arrays of a .npz file together, as an example.

    Args:
        path: The file.
        label: The name of the array of labels. By default it is one such as ``labels``, ``y`` or ``target``.
    """

    kind: RecordKind = "arrays"

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}
        self._arrays = list_arrays(path)
        for name, array in self._arrays.items():
            self._check_array(name, array)

        example_bytes = sum(array.row_bytes for array in self._arrays.values())
        self._rows_per_block = max(1, _BLOCK_BYTES // example_bytes)
        self._row_count = self._common_row_count()
        self._label_name = self._find_label_array(label)

    def __iter__(self) -> Iterator[Record]:
        for block in self._blocks(self._row_count):
            for index in range(block.row_count):
                # Each row is copied, so that a record does not keep its whole block alive.
                example = {name: np.array(rows[index]) for name, rows in block.arrays.items()}
                label = example.pop(self._label_name) if self._label_name else None
                yield Record(block.first_row + index, example, label)

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        """For each block of rows, yield their number with no bytes, and then their bytes with the count 0."""
        if limit is None and self._row_count > MAX_ROWS:
            message = Phrase(
                "it has {rows} rows, and each would be an example; the limit is {max_rows}. "
                "Use {max_examples}, or {pack} for a run of token ids.",
                rows=f"{self._row_count:,}",
                max_rows=f"{MAX_ROWS:,}",
                max_examples=Option("max_examples"),
                pack=Option("pack", True),
            )
            raise data_error(self.path, None, message)

        row_count = min(self._row_count, limit) if limit else self._row_count
        for block in self._blocks(row_count):
            yield block.row_count, b""
            for content in self._input_bytes(block):
                yield 0, content

    def _input_bytes(self, block: _RowBlock) -> Iterator[bytes]:
        """The inputs row by row as float64, so that the digest depends on neither dtype nor block size."""
        inputs = []
        for name, rows in block.arrays.items():
            if name != self._label_name:
                inputs.append(rows.reshape(block.row_count, -1))

        # A single row is in order already, and may be too large to copy.
        if block.row_count > 1:
            inputs = [np.hstack(inputs)]

        for array in inputs:
            values = array.ravel()
            for start in range(0, values.size, _BLOCK_BYTES):
                yield values[start : start + _BLOCK_BYTES].astype("<f8").tobytes()

    def _blocks(self, row_count: int) -> Iterator[_RowBlock]:
        """Yield the first ``row_count`` rows in blocks, checked to be finite."""
        streams = {name: array.blocks(self._rows_per_block) for name, array in self._arrays.items()}
        for start in range(0, row_count, self._rows_per_block):
            block_rows = min(self._rows_per_block, row_count - start)
            arrays = {name: next(stream)[:block_rows] for name, stream in streams.items()}
            block = _RowBlock(start + 1, block_rows, arrays)
            self._check_finite(block)
            yield block

    def _check_finite(self, block: _RowBlock) -> None:
        for name, rows in block.arrays.items():
            if rows.dtype.kind != "f":
                continue
            is_finite = np.isfinite(rows)
            if not is_finite.all():
                index = int(is_finite.argmin()) // rows[0].size
                raise data_error(self.path, block.first_row + index, f"{name} holds NaN or infinity.")

    def _check_array(self, name: str, array: StoredArray) -> None:
        if array.dtype.kind not in "biuf":  # boolean, signed, unsigned or floating point
            cause = f"{name} has the type {array.dtype}, not real numbers."
            raise data_error(
                self.path, None, f"{cause} Save one rectangular array of numbers, or texts as .txt."
            )
        if not array.shape or not array.row_bytes:
            cause = f"{name} has the shape {array.shape}. It needs one row per example."
            raise data_error(self.path, None, cause)
        if array.row_bytes > MAX_BYTES:
            cause = f"an example of {name} has {array.row_bytes:,} bytes; the limit is {MAX_BYTES:,}."
            raise data_error(self.path, 1, cause)

    def _common_row_count(self) -> int:
        row_counts = {array.shape[0] for array in self._arrays.values()}
        if len(row_counts) > 1:
            counts = ", ".join(f"{name} has {array.shape[0]:,}" for name, array in self._arrays.items())
            raise data_error(self.path, None, f"the arrays need one row per example each, but {counts}.")
        return row_counts.pop()

    def _find_label_array(self, label: str | None) -> str | None:
        """The name of the array of labels, if there is one. A file's only array is always the input."""
        names = list(self._arrays)
        if len(names) > 1:
            if "arr_0" in names:
                cause = "the arrays have no names to tell inputs from labels."
                raise data_error(
                    self.path, None, f"{cause} Save them as in np.savez(file, x=inputs, y=labels)."
                )

            label_names = _LABEL_NAMES if label is None else (label.lower(),)
            for name in names:
                if name.lower() in label_names:
                    return name

        if label:
            raise data_error(self.path, None, f"there are no labels named {label!r} beside the inputs.")
        return None


class RunningIdsReader(ArrayReader):
    """Reads an array of integers as one sequence of token ids, for ``pack``. Each record is a chunk of it."""

    kind: RecordKind = "token ids"

    def __iter__(self) -> Iterator[Record]:
        name, *other_names = self._arrays
        if other_names or self._arrays[name].dtype.kind not in "iu":
            message = Phrase(
                "{pack} takes one array of token ids, which are whole numbers.", pack=Option("pack", True)
            )
            raise data_error(self.path, None, message)

        for block in self._blocks(self._row_count):
            yield Record(block.first_row, {"input_ids": block.arrays[name].ravel().tolist()})

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        for record in islice(self, limit):
            yield 1, repr(record.value).encode()  # one more record, and its bytes to hash
