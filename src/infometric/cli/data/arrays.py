"""A reader of NumPy files, whose first axis is the examples. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from infometric.cli.data.records import Kind, Record, broken
from infometric.core.errors import DataError

MAX_BYTES = 2**28  # of one example

_LABEL_NAMES = ("labels", "label", "y", "targets", "target")
_BLOCK_BYTES = 2**26


class Arrays:
    """Rows of a .npy file, or of all arrays of a .npz file side by side.

    They are read in order, not mapped, so that memory does not grow with the file. The labels are the array
    named ``label``, by default one named ``labels``, ``y`` or ``target``.
    """

    kind: Kind = "arrays"

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path, self._label = path, label
        self.remarks: dict[str, str] = {}

    def __iter__(self) -> Iterator[Record]:
        row = 0
        try:
            with ExitStack() as stack:
                columns = {name: self._column(name, file) for name, file in self._open(stack).items()}
                if len({count for count, _ in columns.values()}) > 1:
                    counts = ", ".join(f"{name} has {count:,}" for name, (count, _) in columns.items())
                    raise broken(self.path, None, f"the arrays need one row per example each, but {counts}.")
                label = self._find_label(list(columns))
                for row, values in enumerate(
                    zip(*(rows for _, rows in columns.values()), strict=True), start=1
                ):
                    found = dict(zip(columns, values, strict=True))
                    for name, value in found.items():
                        if not np.isfinite(value).all():
                            raise broken(self.path, row, f"{name} holds NaN or infinity.")
                    yield Record(row, label=found.pop(label) if label else None, value=found)
        except DataError:
            raise
        except EOFError as error:
            raise broken(self.path, row + 1, "the file ends too early. Copy or save it again.") from error
        except (OSError, ValueError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise broken(self.path, None, f"cannot be read as a NumPy file ({error}).") from error

    def _find_label(self, names: list[str]) -> str | None:
        if len(names) > 1 and "arr_0" in names:
            cause = "the arrays have no names to tell inputs from labels."
            raise broken(self.path, None, f"{cause} Save them as in np.savez(file, x=inputs, y=labels).")
        wanted = _LABEL_NAMES if self._label is None else (self._label.lower(),)
        found = [name for name in names if name.lower() in wanted and len(names) > 1]
        if self._label and not found:
            raise broken(self.path, None, f"there are no labels named {self._label!r} beside the inputs.")
        return next(iter(found), None)

    def _open(self, stack: ExitStack) -> dict[str, IO[bytes]]:
        file = stack.enter_context(self.path.open("rb"))
        if file.peek(2)[:2] != b"PK":
            return {"the array": file}
        archive = stack.enter_context(zipfile.ZipFile(file))
        names = sorted(name for name in archive.namelist() if name.endswith(".npy"))
        if not names:
            raise broken(self.path, None, "this archive holds no NumPy arrays.")
        return {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in names}

    def _column(self, name: str, file: IO[bytes]) -> tuple[int, Iterator[NDArray[Any]]]:
        """An array's length, and its rows."""
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(file)
        if dtype.kind not in "biuf":
            cause = f"{name} has the type {dtype}, not real numbers."
            raise broken(self.path, None, f"{cause} Save one rectangular array of numbers, or texts as .txt.")
        size = math.prod(shape[1:]) * dtype.itemsize
        if not shape or not size:
            raise broken(self.path, None, f"{name} has the shape {shape}. It needs one row per example.")
        if size > MAX_BYTES:
            raise broken(
                self.path, 1, f"an example of {name} has {size:,} bytes; the limit is {MAX_BYTES:,}."
            )
        rows = _rows_by_columns if by_columns else _rows
        return shape[0], rows(file, shape, dtype)


def _rows(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    for _ in range(shape[0]):
        yield _read(file, math.prod(shape[1:]), dtype).reshape(shape[1:])


def _rows_by_columns(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """An array in Fortran order, as pandas gives, has a piece of each row in every part of the file."""
    start, width = file.tell(), math.prod(shape[1:])
    step = max(1, _BLOCK_BYTES // (width * dtype.itemsize))
    for first in range(0, shape[0], step):
        block = np.empty((width, min(step, shape[0] - first)), dtype)
        for column in range(width):
            file.seek(start + (column * shape[0] + first) * dtype.itemsize)
            block[column] = _read(file, block.shape[1], dtype)
        yield from (row.reshape(shape[1:], order="F").copy() for row in block.T)


def _read(file: IO[bytes], count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    data = file.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise EOFError
    return np.frombuffer(data, dtype)
