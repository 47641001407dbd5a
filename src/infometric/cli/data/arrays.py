"""A reader of NumPy files, whose first axis is the examples. Nothing is unpickled."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from infometric.cli.data.records import Kind, Record, broken
from infometric.core.errors import DataError
from infometric.core.memory import free_host_memory

MAX_BYTES = 2**28  # of one example

_LABEL_NAMES = ("labels", "label", "y", "targets", "target")
_BLOCK_BYTES = 2**24


class Arrays:
    """Rows of a .npy file, which is mapped, or of all arrays of a .npz file, which are held in memory.

    The labels are the array named ``label``, by default one named ``labels``, ``y`` or ``target``.
    """

    kind: Kind = "arrays"

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path, self._arrays = path, _load(path)
        self.remarks: dict[str, str] = {}
        self._step = max(1, _BLOCK_BYTES // sum(self._example_bytes(*item) for item in self._arrays.items()))
        self._count, *others = {len(array) for array in self._arrays.values()}
        if others:
            counts = ", ".join(f"{name} has {len(array):,}" for name, array in self._arrays.items())
            raise broken(path, None, f"the arrays need one row per example each, but {counts}.")
        self._label = self._find_label(list(self._arrays), label)

    def __iter__(self) -> Iterator[Record]:
        for first in range(0, self._count, self._step):
            block = {name: self._block(name, first) for name in self._arrays}
            for row, values in enumerate(zip(*block.values(), strict=True), start=first + 1):
                found = dict(zip(block, map(np.array, values), strict=True))
                for name, value in found.items():
                    if not np.isfinite(value).all():
                        raise broken(self.path, row, f"{name} holds NaN or infinity.")
                yield Record(row, label=found.pop(self._label) if self._label else None, value=found)

    def _block(self, name: str, first: int) -> NDArray[Any]:
        """A file is mapped anew for each block, because a map holds on to every page that it has read."""
        arrays = _load(self.path) if isinstance(self._arrays[name], np.memmap) else self._arrays
        return np.array(arrays[name][first : first + self._step], order="C")

    def _example_bytes(self, name: str, array: NDArray[Any]) -> int:
        if array.dtype.kind not in "biuf":
            cause = f"{name} has the type {array.dtype}, not real numbers."
            raise broken(self.path, None, f"{cause} Save one rectangular array of numbers, or texts as .txt.")
        shape, size = array.shape, math.prod(array.shape[1:]) * array.itemsize
        if not shape or not size:
            raise broken(self.path, None, f"{name} has the shape {shape}. It needs one row per example.")
        if size > MAX_BYTES:
            cause = f"an example of {name} has {size:,} bytes; the limit is {MAX_BYTES:,}."
            raise broken(self.path, 1, cause)
        return size

    def _find_label(self, names: list[str], label: str | None) -> str | None:
        if len(names) > 1 and "arr_0" in names:
            cause = "the arrays have no names to tell inputs from labels."
            raise broken(self.path, None, f"{cause} Save them as in np.savez(file, x=inputs, y=labels).")
        wanted = _LABEL_NAMES if label is None else (label.lower(),)
        found = [name for name in names if name.lower() in wanted and len(names) > 1]
        if label and not found:
            raise broken(self.path, None, f"there are no labels named {label!r} beside the inputs.")
        return next(iter(found), None)


def _load(path: Path) -> dict[str, NDArray[Any]]:
    arrays, name = {}, "it"
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"the array": loaded}
        with loaded:
            members = sorted(member for member in loaded.zip.namelist() if member.endswith(".npy"))
            if not members:
                raise broken(path, None, "this archive holds no NumPy arrays.")
            size = sum(loaded.zip.getinfo(member).file_size for member in members)
            if size > free_host_memory() / 2:
                cause = f"its arrays unpack to {size:,} bytes, which is more than half of the free memory."
                raise broken(path, None, f"{cause} Save fewer examples, or a .npy file, of any size.")
            for member in members:
                name = member.removesuffix(".npy")
                arrays[name] = np.asarray(loaded[member])
            return arrays
    except DataError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, TokenError, BadZipFile, zlib.error) as error:
        # NumPy's own words would call any foreign file a pickle, and suggest loading it.
        likely = f"{name} ends too early, is of another kind, or holds objects, not real numbers"
        cause = f"cannot be read as a NumPy file ({getattr(error, 'strerror', None) or likely})."
        raise broken(path, None, f"{cause} Copy it again, or save rectangular arrays of numbers.") from error
