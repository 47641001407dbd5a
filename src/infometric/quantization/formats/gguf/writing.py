"""Write the input files of ``llama-quantize``: importance matrices, lists of types, and samples of rows.

In shapes, a tensor is a stack of ``matrices``: one for each expert if it holds the experts of a mixture, and
otherwise just one.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.quantization.formats.gguf.reading import GGUFTensor

# The quantizer copies the data's name into the model's header. To stay within the size that the user asked
# for, `candidates` reserves a fixed number of bytes for such metadata, so the name's length is capped.
_MAX_DATASET_NAME_BYTES = 120


def write_imatrix(
    path: Path, importance: Mapping[str, Tensor], dataset: str = "none", examples: int = 1
) -> None:
    """Write an importance matrix, in the format of ``llama-imatrix``.

    Args:
        path: The file to write.
        importance: For each tensor, how much the squared rounding error in each column counts, as
            ``(matrices, columns)``. It may be empty.
        dataset: The name of the calibration data, for the metadata.
        examples: The number of its examples, for the metadata.
    """
    if not importance:  # the quantizer refuses a file without entries
        importance = {"none": torch.ones(1, 1, device="cpu")}
    dataset = dataset.encode(errors="replace")[:_MAX_DATASET_NAME_BYTES].decode(errors="ignore")

    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", examples)
    writer.add_uint32("imatrix.chunk_size", 1)

    # The format holds sums over tokens, which the quantizer divides by a count for each matrix. Our values
    # are to be used as they are, so the counts are ones.
    arrays = {}
    for name, columns in importance.items():
        arrays[f"{name}.in_sum2"] = columns.float().numpy()
        arrays[f"{name}.counts"] = np.ones((len(columns), 1), np.float32)
    for name, array in arrays.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    _write_and_close(writer, arrays.values())


def write_types(path: Path, types: Mapping[str, str]) -> None:
    """Write each tensor's type, for the quantizer's ``--tensor-type-file``.

    The quantizer reads the names as regular expressions to search for. They are anchored, or
    ``output.weight`` would also match every ``attn_output.weight``.
    """
    lines = [f"^{re.escape(name)}$={ggml_type.lower()}\n" for name, ggml_type in types.items()]
    path.write_text("".join(lines))


def write_row_samples(path: Path, samples: Mapping[str, tuple[GGUFTensor, NDArray[np.intp]]]) -> None:
    """Write some rows of several tensors as a dummy model that the quantizer accepts.

    ``samples`` maps each new tensor's name to the original tensor and the indices of the rows to copy from
    it, ``(matrices, sampled rows)``.
    """
    # The quantizer checks only that the architecture's settings are present.
    writer = gguf.GGUFWriter(path, "gpt2")
    for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
        writer.add_uint32(f"gpt2.{key}", 1)
    writer.add_layer_norm_eps(1.0)

    for name, (tensor, indices) in samples.items():
        byte_shape = (*indices.shape, tensor.data.shape[2])
        ggml_type = gguf.GGMLQuantizationType[tensor.ggml_type]
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), ggml_type)
    _write_and_close(writer, (tensor.gather_rows(indices) for tensor, indices in samples.values()))


def _write_and_close(writer: gguf.GGUFWriter, arrays: Iterable[NDArray[Any]]) -> None:
    """Write the header, and then the tensors one at a time, in the order in which they were declared."""
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for array in arrays:
            writer.write_tensor_data(array)
    finally:
        writer.close()
