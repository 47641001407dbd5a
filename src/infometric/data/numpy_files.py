"""Read the arrays of a .npy or .npz file a block of rows at a time.

``np.load`` would unpack each array of an archive whole, and that may not fit in memory.
"""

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
from infometric.data.records import data_error

MAX_ARRAYS = 100  # in one archive

# Arrays that must be unpacked whole may take this many bytes, or this many times the size of their archive.
_MAX_UNPACKED_BYTES = 2**27
_MAX_COMPRESSION_RATIO = 100


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, as its header describes it.

    Attributes:
        path: The .npy or .npz file.
        member: The array's file name inside a .npz archive, or None for a .npy file.
        offset: Where the values start, in bytes from the start of the .npy file or the member.
        shape: The array's shape, ``(rows, ...)``.
        fortran_order: Whether the values are stored column by column.
        dtype: The type of the values.
    """

    path: Path
    member: str | None
    offset: int
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def total_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self, rows_per_block: int) -> Iterator[NDArray[Any]]:
        """Yield the rows in C-contiguous blocks of ``(rows_per_block, ...)``. The last may be shorter."""
        starts = range(0, self.shape[0], rows_per_block)
        with _open_npy(self.path, self.member) as file:
            if not self.fortran_order:
                file.seek(self.offset)
                for start in starts:
                    row_count = min(rows_per_block, self.shape[0] - start)
                    values = np.frombuffer(file.read(row_count * self.row_bytes), self.dtype)
                    yield values.reshape(row_count, *self.shape[1:])
            elif self.member:
                # A row is spread over the whole member, which cannot be memory-mapped.
                array = npy.read_array(file)
                for start in starts:
                    yield np.array(array[start : start + rows_per_block], order="C")
            else:
                for start in starts:
                    # The file is mapped anew for each block, because a map keeps every page that it has read.
                    array = np.load(self.path, mmap_mode="r")
                    yield np.array(array[start : start + rows_per_block], order="C")


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """A file's arrays by name. Only their headers are read."""
    with _open_npy(path, member=None) as file:
        is_archive = file.read(2) == b"PK"  # how a ZIP file starts
        if not is_archive:
            return {"the array": _read_header(path, member=None, file_size=path.stat().st_size)}
        with ZipFile(file) as archive:
            members = {info.filename: info for info in archive.infolist() if info.filename.endswith(".npy")}

    if not 0 < len(members) <= MAX_ARRAYS:
        contents = f"{len(members):,} arrays; the limit is {MAX_ARRAYS}" if members else "no NumPy arrays"
        raise data_error(path, None, f"this archive holds {contents}. Save the examples as the rows of one.")
    if any(info.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for info in members.values()):
        raise data_error(path, None, "it was not packed by NumPy. Save it with np.savez_compressed.")

    arrays = {}
    for member in sorted(members):
        arrays[member.removesuffix(".npy")] = _read_header(path, member, members[member].file_size)
    _check_unpacked_size(path, list(arrays.values()))
    return arrays


def _check_unpacked_size(path: Path, arrays: list[StoredArray]) -> None:
    """Refuse an archive whose arrays in Fortran order, which must be unpacked whole, are too large."""
    unpacked_bytes = sum(array.total_bytes for array in arrays if array.fortran_order)
    allowed_bytes = max(_MAX_UNPACKED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    if unpacked_bytes > min(allowed_bytes, free_host_memory() / 2):
        message = (
            f"its arrays are in Fortran order, and would have to be unpacked whole, "
            f"to {unpacked_bytes:,} bytes. Save np.ascontiguousarray of them, or a .npy file."
        )
        raise data_error(path, None, message)


def _read_header(path: Path, member: str | None, file_size: int) -> StoredArray:
    """Describe the array of a .npy file or of an archive's member, which has ``file_size`` bytes unpacked."""
    with _open_npy(path, member) as file:
        if npy.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = npy.read_array_header_1_0(file)
        else:
            shape, fortran_order, dtype = npy.read_array_header_2_0(file)
        array = StoredArray(path, member, file.tell(), shape, fortran_order, dtype)

        has_negative_size = any(size < 0 for size in shape)
        is_truncated = array.offset + array.total_bytes > file_size
        if has_negative_size or is_truncated or dtype.hasobject:
            raise ValueError  # _open_npy words the message
        return array


@contextmanager
def _open_npy(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    """Open a file, or a member of an archive, and turn any failure to read it into a `DataError`."""
    try:
        if member is None:
            with path.open("rb") as file:
                yield file
        else:
            with ZipFile(path) as archive, archive.open(member) as member_file:
                yield member_file
    except DataError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, TokenError, BadZipFile, zlib.error) as error:
        name = member.removesuffix(".npy") if member else "it"
        likely_cause = f"{name} ends too early, is of another kind, or holds objects, not real numbers"
        cause = getattr(error, "strerror", None) or likely_cause
        remedy = "Copy it again, or save rectangular arrays of numbers."
        raise data_error(path, None, f"cannot be read as a NumPy file ({cause}). {remedy}") from error
