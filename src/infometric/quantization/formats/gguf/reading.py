"""Read a GGUF model, and work out the exact size of a quantized copy."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import gguf
import numpy as np
from numpy.typing import NDArray

from infometric.core.files import FileError
from infometric.quantization.formats.gguf.ggml_types import NATIVE_TYPES, block_layout

MAGIC = b"GGUF"  # the first bytes of a file

_ALIGNMENT = 32  # bytes; the header and each tensor are padded to a multiple of this
_KEYS_ADDED_BY_QUANTIZER = ("general.file_type", "general.quantization_version")
_UINT32_ENTRY_BYTES = 16  # besides the key itself: its length (8), the value's type (4) and the value (4)


@dataclass(frozen=True)
class GGUFTensor:
    """A tensor in a GGUF file, viewed as a stack of matrices. Only stacked experts have more than one.

    Attributes:
        ggml_type: The format that it is stored in, such as ``"F16"``.
        shape: ``(matrices, rows, columns)``. A vector is a single row.
        data: Its bytes, ``(matrices, rows, bytes per row)``. They are memory-mapped, and so stay on the disk
            until they are indexed.
    """

    name: str
    ggml_type: str
    shape: tuple[int, int, int]
    data: NDArray[np.uint8]

    @classmethod
    def from_reader(cls, tensor: gguf.ReaderTensor) -> Self:
        # GGUF lists the innermost axis first, and leaves out outer axes of length 1.
        columns, rows, *outer_axes = [*map(int, tensor.shape), 1]
        matrices = math.prod(outer_axes)
        data = np.asarray(tensor.data).view(np.uint8).reshape(matrices, rows, -1)
        return cls(tensor.name, tensor.tensor_type.name, (matrices, rows, columns), data)

    @property
    def matrices(self) -> int:
        return self.shape[0]

    @property
    def rows(self) -> int:
        return self.shape[1]

    @property
    def columns(self) -> int:
        return self.shape[2]

    @property
    def is_native(self) -> bool:
        """Whether the tensor was released quantized. Rounding it again would only add to its error."""
        return self.ggml_type in NATIVE_TYPES

    def size_as(self, ggml_type: str) -> int:
        """The bytes that the tensor would take in a file, in some type."""
        block_weights, block_bytes = block_layout(ggml_type)
        return _aligned(math.prod(self.shape) // block_weights * block_bytes)

    def fits(self, ggml_type: str) -> bool:
        """Whether the tensor can have a type: a row must be a whole number of that type's blocks."""
        block_weights, _ = block_layout(ggml_type)
        return self.columns % block_weights == 0

    def gather_rows(self, indices: NDArray[np.intp]) -> NDArray[np.uint8]:
        """The bytes of some rows of each matrix. ``indices`` is ``(matrices, rows to take)``."""
        return self.data[np.arange(self.matrices)[:, None], indices]


@dataclass(frozen=True)
class GGUFModel:
    """The tensors of a GGUF model, which may be split over several files.

    Attributes:
        path: The file, or its first part.
        architecture: The name under which the metadata has the model's settings, such as ``"llama"``.
        tensors: By name, in the order of the model from the embedding to the head.
        header_size: The bytes before the first tensor in a copy that ``llama-quantize`` writes without an
            importance matrix.
        block_count: The number of transformer layers that the file declares for predicting the next token.
        multi_token_blocks: The number of further ones, which draft later tokens for speculative decoding.
        shared_kv_blocks: How many of the last layers use the keys and values of earlier ones.
    """

    path: Path
    architecture: str
    tensors: dict[str, GGUFTensor]
    header_size: int
    block_count: int
    multi_token_blocks: int
    shared_kv_blocks: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """Open a file, or all parts of a split model given the first."""
        try:
            readers = _open_parts(path)
            metadata = readers[0].fields
            architecture = metadata["general.architecture"].contents()
            all_blocks = metadata[f"{architecture}.block_count"].contents()
        except (ValueError, KeyError, IndexError) as error:
            raise FileError(f"{path} cannot be read: {error}.\nUpgrade the package gguf.") from error

        def count(key: str) -> int:
            field = metadata.get(f"{architecture}.{key}")
            return int(field.contents()) if field else 0

        entries = [entry for reader in readers for entry in reader.tensors]
        tensors = sorted(map(GGUFTensor.from_reader, entries), key=lambda tensor: _depth(tensor.name))
        return cls(
            path,
            architecture,
            tensors={tensor.name: tensor for tensor in tensors},
            header_size=_header_size(metadata, entries),
            block_count=all_blocks - count("nextn_predict_layers"),
            multi_token_blocks=count("nextn_predict_layers"),
            shared_kv_blocks=count("attention.shared_kv_layers"),
        )

    @property
    def multi_token_tensors(self) -> set[str]:
        """The names of the tensors in the multi-token blocks."""
        end = self.block_count + self.multi_token_blocks
        return {name for name in self.tensors if self.block_count <= _depth(name) < end}

    @property
    def unused_tensors(self) -> set[str]:
        """The names of the tensors that the next token does not depend on, and that transformers drops.

        They are the multi-token blocks, and the projections to keys and values in layers that share others'.
        """
        sharing = range(self.block_count - self.shared_kv_blocks, self.block_count)
        projections = {f"blk.{block}.attn_{role}.weight" for block in sharing for role in "kv"}
        return self.multi_token_tensors | (projections & self.tensors.keys())

    @property
    def weight_count(self) -> int:
        """The number of elements in all tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def file_size(self, types: Mapping[str, str]) -> int:
        """The bytes of a copy in which the tensors that ``types`` names have those types."""
        size = self.header_size
        for name, tensor in self.tensors.items():
            size += tensor.size_as(types.get(name, tensor.ggml_type))
        return size


def memory_map(path: Path, mode: Literal["r", "r+"] = "r") -> dict[str, GGUFTensor]:
    """The tensors of a single file. With ``"r+"``, changing their data changes the file."""
    return {entry.name: GGUFTensor.from_reader(entry) for entry in gguf.GGUFReader(path, mode).tensors}


def _open_parts(path: Path) -> list[gguf.GGUFReader]:
    """The parts of a split model are named like ``model-00001-of-00003.gguf``."""
    first = gguf.GGUFReader(path)
    count = first.fields["split.count"].contents() if "split.count" in first.fields else 1
    readers = [first]
    for number in range(2, count + 1):
        name = re.sub(r"\d{5}(?=-of-\d{5}\.gguf$)", f"{number:05}", path.name)
        readers.append(gguf.GGUFReader(path.with_name(name)))
    return readers


def _header_size(metadata: Mapping[str, gguf.ReaderField], tensors: list[gguf.ReaderTensor]) -> int:
    """The quantizer copies the metadata and the table of tensors, but joins a split model into one file."""
    fields = [field for key, field in metadata.items() if not key.startswith("split.")]
    fields += [tensor.field for tensor in tensors]
    size = len(MAGIC) + sum(array.nbytes for field in fields for array in field.parts)
    for key in _KEYS_ADDED_BY_QUANTIZER:
        if key not in metadata:
            size += len(key) + _UINT32_ENTRY_BYTES
    return _aligned(size)


def _depth(name: str) -> float:
    """A sort key for tensors: the embeddings, then the blocks by number, then the final norm and the head."""
    if match := re.match(r"blk\.(\d+)\.", name):
        return int(match[1])
    return math.inf if name.startswith("output") else -1


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
