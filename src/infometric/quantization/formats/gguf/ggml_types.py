"""The types that a GGUF tensor can have, such as ``F16`` or ``Q4_K``, by their upper-case names.

A quantized type stores each row in blocks, usually of 32 or 256 weights that share their scales.
"""

import re

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

#: The types of weights that are released quantized, as gpt-oss's experts are. The converter keeps them.
NATIVE_TYPES = ("MXFP4", "NVFP4")


def block_layout(ggml_type: str) -> tuple[int, int]:
    """The number of weights in one block of a type, and the number of bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]


def bits_per_weight(ggml_type: str) -> float:
    """The average size of a weight, with its share of the block's scales."""
    block_weights, block_bytes = block_layout(ggml_type)
    return 8 * block_bytes / block_weights


def is_quantized(ggml_type: str) -> bool:
    """Whether a type is neither a plain float nor a plain integer."""
    return not re.fullmatch(r"(BF|F|I)\d+", ggml_type)


def dequantize(data: NDArray[np.uint8], ggml_type: str) -> Tensor:
    """Decode rows of bytes, ``(..., bytes)``, to rows of float32, ``(..., columns)``."""
    if ggml_type in FLOAT_DTYPES:
        return torch.from_numpy(np.array(data)).view(FLOAT_DTYPES[ggml_type]).float()
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[ggml_type]))


def can_dequantize(ggml_type: str) -> bool:
    """Whether the installed ``gguf`` package knows a type of this name, and can decode it."""
    try:
        _, block_bytes = block_layout(ggml_type)
        dequantize(np.zeros((1, block_bytes), np.uint8), ggml_type)
    except (KeyError, NotImplementedError):
        return False
    return True
