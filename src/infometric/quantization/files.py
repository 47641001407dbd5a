"""The GGUF files that are read and written: the weights, samples of them, and the importance matrix."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.core.files import FileError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_ALIGNMENT = 32
_ADDED = ("general.file_type", "general.quantization_version")  # by the quantizer, as 32-bit numbers


def block_of(kind: str) -> tuple[int, int]:
    """How many weights a type rounds together, and the bytes that they take."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def bits_of(kind: str) -> float:
    """What a weight takes in a type."""
    weights, size = block_of(kind)
    return 8 * size / weights


def is_quantized(kind: str) -> bool:
    """Whether a type is neither a float nor an integer."""
    return not re.fullmatch(r"(BF|F|I)\d+", kind)


def decode(raw: NDArray[np.uint8], kind: str) -> Tensor:
    """Rows of bytes as rows of float32."""
    if kind in FLOATS:
        return torch.from_numpy(np.array(raw)).view(FLOATS[kind]).float()
    return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]))


def can_decode(kind: str) -> bool:
    """Whether the installed package knows a type of this name."""
    try:
        decode(np.zeros((1, block_of(kind)[1]), np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, as a stack of matrices. Its bytes stay on the disk until they are indexed."""

    name: str
    kind: str
    shape: tuple[int, int, int]
    raw: NDArray[np.uint8]

    def size(self, kind: str) -> int:
        """The bytes that it takes in a file, in some type."""
        weights, size = block_of(kind)
        return _padded(math.prod(self.shape) // weights * size)

    def fits(self, kind: str) -> bool:
        """Whether a row is a whole number of the type's blocks."""
        return self.shape[2] % block_of(kind)[0] == 0


@dataclass(frozen=True)
class Weights:
    """A GGUF model, which may be split over files.

    Attributes:
        tensors: In the order of the model, from the embedding to the head.
        header: The bytes before the tensors, in the quantizer's file if it has no importance matrix.
        blocks: How many layers it declares.
    """

    path: Path
    tensors: dict[str, Stored]
    header: int
    blocks: int

    @classmethod
    def read(cls, path: Path) -> "Weights":
        try:
            readers = [first := gguf.GGUFReader(path)]
            count = first.fields["split.count"].contents() if "split.count" in first.fields else 1
            for number in range(2, count + 1):
                name = re.sub(r"\d{5}(?=-of-\d{5}\.gguf$)", f"{number:05}", path.name)
                readers.append(gguf.GGUFReader(path.with_name(name)))
            blocks = first.fields[f"{first.fields['general.architecture'].contents()}.block_count"].contents()
        except (ValueError, KeyError, IndexError) as error:
            raise FileError(f"{path} cannot be read: {error}.\nUpgrade the package gguf.") from error
        found = [tensor for reader in readers for tensor in reader.tensors]
        fields = [field for name, field in first.fields.items() if not name.startswith("split.")]
        header = 4 + sum(part.nbytes for own in [*fields, *(t.field for t in found)] for part in own.parts)
        header += sum(len(key) + 16 for key in _ADDED if key not in first.fields)
        tensors = sorted(map(_stored, found), key=lambda tensor: _depth(tensor.name))
        return cls(path, {tensor.name: tensor for tensor in tensors}, _padded(header), blocks)

    @property
    def count(self) -> int:
        """How many weights there are."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def size(self, types: Mapping[str, str]) -> int:
        """The size of the file, with some tensors in other types."""
        return self.header + sum(own.size(types.get(name, own.kind)) for name, own in self.tensors.items())


def write_sample(path: Path, picks: Mapping[str, tuple[Stored, NDArray[np.intp]]]) -> None:
    """Some rows of each matrix, as a model of which the quantizer checks only that it has these settings."""
    writer = gguf.GGUFWriter(path, "gpt2")
    for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
        writer.add_uint32(f"gpt2.{key}", 1)
    writer.add_layer_norm_eps(1.0)
    for name, (tensor, rows) in picks.items():
        shape, kind = (*rows.shape, tensor.raw.shape[2]), gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    _finish(writer, (rows_of(tensor, rows) for tensor, rows in picks.values()))


def rows_of(tensor: Stored, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
    """The bytes of each matrix's own choice of rows."""
    return tensor.raw[np.arange(len(rows))[:, None], rows]


def write_imatrix(path: Path, columns: Mapping[str, Tensor], data: str = "none", examples: int = 1) -> None:
    """The weight of each column's error, ``(matrices, columns)`` for each tensor, as llama-imatrix would."""
    writer, arrays = gguf.GGUFWriter(path, "imatrix"), {}
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [data.encode(errors="replace")[:120].decode(errors="ignore")])
    writer.add_uint32("imatrix.chunk_count", examples)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, own in columns.items():
        arrays[f"{name}.in_sum2"] = own.float().numpy()
        arrays[f"{name}.counts"] = np.ones((len(own), 1), np.float32)
    for name, array in arrays.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    _finish(writer, arrays.values())


def write_types(path: Path, types: Mapping[str, str]) -> None:
    """The quantizer searches names for each pattern, so ``output.weight`` alone would find many."""
    path.write_text("".join(f"^{re.escape(name)}$={kind.lower()}\n" for name, kind in types.items()))


def _finish(writer: gguf.GGUFWriter, arrays: Iterable[NDArray[Any]]) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for array in arrays:
            writer.write_tensor_data(array)
    finally:
        writer.close()


def _stored(tensor: gguf.ReaderTensor) -> Stored:
    columns, rows, *others = [*map(int, tensor.shape), 1]
    raw = np.asarray(tensor.data).view(np.uint8).reshape(math.prod(others), rows, -1)
    return Stored(tensor.name, tensor.tensor_type.name, (len(raw), rows, columns), raw)


def _depth(name: str) -> float:
    if found := re.match(r"blk\.(\d+)\.", name):
        return int(found[1])
    return math.inf if name.startswith("output") else -1


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
