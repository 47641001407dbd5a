"""Safetensors files with checksums, written and read a tensor at a time.

The safetensors package's writer holds all tensors on the CPU at once, and its reader maps the file, which
then counts as the process's memory and must not change. So that package is used only to validate the header.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from infometric.core.files import FileError, PathLike, as_path, atomic_write

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES_BY_NAME = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_READ_SIZE = 2**22  # bytes

# The metadata key "checksum" covers the header and the metadata keys that "checked" lists. With two keys,
# damage to the name of one cannot disable the check. The key "crc32" covers the tensors' data.
_CHECKSUM_KEYS = {"checked", "checksum"}

_TensorEntries = Mapping[str, Mapping[str, Any]]  # each tensor's dtype, shape and byte offsets


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file atomically, with checksums of its data, its header and its metadata."""
    data_checksum = 0
    for key in sorted(tensors):
        data_checksum = zlib.crc32(bytes_of(tensors[key]), data_checksum)
    header = make_header(tensors)

    texts = {key: text.encode(errors="backslashreplace").decode() for key, text in metadata.items()}
    texts["checked"] = json.dumps(sorted(texts))
    texts["checksum"] = _header_checksum(texts, header)
    texts["crc32"] = str(data_checksum)

    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(encode_header(header, texts))
        for key in header:
            file.write(bytes_of(tensors[key]))


def make_header(tensors: Mapping[str, Tensor]) -> _TensorEntries:
    """Lay the tensors out end to end, with the widest dtypes first so that each tensor is aligned."""
    header = {}
    start = 0
    for key in sorted(tensors, key=lambda key: (-tensors[key].itemsize, key)):
        tensor = tensors[key]
        end = start + tensor.numel() * tensor.itemsize
        header[key] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    return header


def encode_header(header: _TensorEntries, metadata: Mapping[str, str]) -> bytes:
    """The start of a file, which the tensors' data follows."""
    encoded = json.dumps({"__metadata__": metadata, **header}, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)  # so that the data starts at a multiple of 8 bytes
    return len(encoded).to_bytes(8, "little") + encoded


class TensorFile(Mapping[str, Tensor]):
    """An open safetensors file. Each look-up reads a new tensor, on the CPU."""

    def __init__(self, file: BinaryIO) -> None:
        header_size = int.from_bytes(file.read(8), "little")
        self._file = file
        self._data_start = 8 + header_size
        self._header: dict[str, Any] = json.loads(file.read(header_size))
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}

    def __getitem__(self, key: str) -> Tensor:
        entry = self._header[key]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES_BY_NAME[entry["dtype"]], device="cpu")
        self._file.seek(self._data_start + entry["data_offsets"][0])
        if self._file.readinto(bytes_of(tensor)) < tensor.nbytes:  # type: ignore[attr-defined]
            raise OSError("it has shrunk")
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)

    def meta_tensors(self) -> dict[str, Tensor]:
        """Meta tensors with the shapes and dtypes of the file's tensors. No data is read."""
        return {
            key: torch.empty(entry["shape"], dtype=_DTYPES_BY_NAME[entry["dtype"]], device="meta")
            for key, entry in self._header.items()
            if entry["dtype"] in _DTYPES_BY_NAME
        }

    def verify(self) -> None:
        """Raise a ValueError or KeyError if a checksum does not match. Older files have fewer of them."""
        metadata = self.metadata
        if _CHECKSUM_KEYS & metadata.keys():
            if metadata["checksum"] != _header_checksum(metadata, self._header):
                raise ValueError("its metadata is not what was saved, as its key checksum shows")
            # "crc32" may be removed on purpose, but an unknown key is taken for a damaged spelling of it.
            if "crc32" not in metadata:
                known_keys = _CHECKSUM_KEYS | set(json.loads(metadata["checked"]))
                if metadata.keys() - known_keys:
                    raise KeyError("crc32")

        if "crc32" in metadata and metadata["crc32"] != self._data_checksum():
            raise ValueError("its numbers are not those that were saved, as its key crc32 shows")

    def _data_checksum(self) -> str:
        crc = 0
        for key in sorted(self._header):
            start, end = self._header[key]["data_offsets"]
            self._file.seek(self._data_start + start)
            for offset in range(start, end, _READ_SIZE):
                crc = zlib.crc32(self._file.read(min(_READ_SIZE, end - offset)), crc)
        return str(crc)


@contextmanager
def open_tensors(path: PathLike) -> Iterator[TensorFile]:
    """Open a safetensors file, or raise a `FileError`."""
    if not as_path(path).is_file():
        raise FileError(f"There is no file {path}.\nCheck the path.")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            with safe_open(as_path(path), "np"):  # which checks the header against the file's length
                opened = TensorFile(file)
        except (SafetensorError, ValueError) as error:
            raise FileError(
                f"{path} is truncated, or is not a safetensors file ({error}).\n"
                "Copy or compute it again. Pickles, such as those of torch.save, are never read."
            ) from error
        except OSError as error:
            raise FileError(f"{path} could not be read: {error}.\nCheck its permissions.") from error
        yield opened


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order. For a contiguous CPU tensor they are a view, and not a copy."""
    dense = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _header_checksum(metadata: Mapping[str, str], header: _TensorEntries) -> str:
    texts = [[key, metadata[key]] for key in json.loads(metadata["checked"])]
    shapes = [[key, header[key]["dtype"], header[key]["shape"]] for key in sorted(header)]
    return str(zlib.crc32(json.dumps([texts, shapes]).encode()))
