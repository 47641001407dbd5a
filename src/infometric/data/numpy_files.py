"""The arrays of a .npy or .npz file, some rows at a time. ``np.load`` would unpack an archive's whole."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from infometric.core.errors import DataError
from infometric.core.memory import free_host_memory
from infometric.data.records import broken

MAX_ARRAYS = 100  # of one archive

_SMALL, _PACKING = 2**27, 100  # more bytes than this are not held for a file that many times smaller


@dataclass(frozen=True)
class Stored:
    """An array that starts at ``offset`` in a file, or in that ``member`` of an archive."""

    path: Path
    member: str | None
    offset: int
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def blocks(self, step: int) -> Iterator[NDArray[Any]]:
        """Its rows, ``step`` at a time."""
        starts = range(0, self.shape[0], step)
        with _opened(self.path, self.member) as file:
            file.seek(self.offset)
            if not self.by_columns:
                for first in starts:
                    rows = min(step, self.shape[0] - first)
                    yield np.frombuffer(file.read(rows * self.row_bytes), self.dtype).reshape(
                        rows, *self.shape[1:]
                    )
                return
            file.seek(0)
            held = npy.read_array(file) if self.member else None
            for (
                first
            ) in starts:  # a file is mapped anew, because a map holds on to every page that it has read
                whole = np.load(self.path, mmap_mode="r") if held is None else held
                yield np.array(whole[first : first + step], order="C")


def stored_in(path: Path) -> dict[str, Stored]:
    """A file's arrays by name, known from their headers alone."""
    with _opened(path, None) as file:
        if file.read(2) != b"PK":
            return {"the array": _describe(path, None, path.stat().st_size)}
        with ZipFile(file) as archive:
            members = {own.filename: own for own in archive.infolist() if own.filename.endswith(".npy")}
    if not 0 < len(members) <= MAX_ARRAYS:
        cause = f"{len(members):,} arrays; the limit is {MAX_ARRAYS}" if members else "no NumPy arrays"
        raise broken(path, None, f"this archive holds {cause}. Save the examples as the rows of one.")
    if any(own.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for own in members.values()):
        raise broken(path, None, "it was not packed by NumPy. Save it with np.savez_compressed.")
    arrays = {name[:-4]: _describe(path, name, members[name].file_size) for name in sorted(members)}
    held = sum(math.prod(own.shape) * own.dtype.itemsize for own in arrays.values() if own.by_columns)
    if held > min(free_host_memory() / 2, max(_SMALL, _PACKING * path.stat().st_size)):
        cause = f"its arrays are in Fortran order, and would have to be unpacked whole, to {held:,} bytes."
        raise broken(path, None, f"{cause} Save np.ascontiguousarray of them, or a .npy file.")
    return arrays


def _describe(path: Path, member: str | None, size: int) -> Stored:
    with _opened(path, member) as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(file)
        if (
            min(shape, default=0) < 0
            or dtype.hasobject
            or file.tell() + math.prod(shape) * dtype.itemsize > size
        ):
            raise ValueError
        return Stored(path, member, file.tell(), shape, by_columns, dtype)


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        if member is None:
            with path.open("rb") as plain:
                yield plain
        else:
            with ZipFile(path) as archive, archive.open(member) as packed:
                yield packed
    except DataError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, TokenError, BadZipFile, zlib.error) as error:
        name = (member or "it").removesuffix(".npy")
        likely = f"{name} ends too early, is of another kind, or holds objects, not real numbers"
        cause = f"cannot be read as a NumPy file ({getattr(error, 'strerror', None) or likely})."
        raise broken(path, None, f"{cause} Copy it again, or save rectangular arrays of numbers.") from error
