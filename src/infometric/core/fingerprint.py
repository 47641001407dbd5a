"""A fingerprint of a model's weights: a few elements of each tensor, which are compared to within rounding.

A hash would differ for the same weights in another dtype, and would have to read all of them. A sample
survives a cast, and training changes nearly every element of each tensor that it touches.
"""

import math
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

#: Each tensor's `strided_sample`, as little-endian float32 in base64. Files store it.
Fingerprint = dict[str, str]

_SAMPLE_SIZE = 32
_STORED_DTYPE = "<f4"
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

_FLOAT16_UNDERFLOW = 2**-24  # the spacing of float16's subnormal numbers
_FLOAT32_ROUNDING = 2**-20  # relative to a tensor's scale, as when an adapter is folded in on another device


def fingerprint_of(tensors: Mapping[str, object]) -> Fingerprint:
    """The fingerprint of those tensors that hold plain floating-point values, unlike quantized ones."""
    plain = {
        name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor) and _is_plain(tensor)
    }
    return {name: b64encode(sample.tobytes()).decode() for name, sample in host_samples(plain).items()}


def differing_weights(first: Fingerprint, second: Fingerprint) -> list[str]:
    """The names that both fingerprints have, and whose values differ by more than rounding."""
    unequal = [name for name in first if name in second and first[name] != second[name]]
    return [name for name in unequal if not _agree(decode_sample(first[name]), decode_sample(second[name]))]


def common_fingerprint(fingerprints: Sequence[Fingerprint]) -> Fingerprint:
    """All the entries of some fingerprints, except those that they disagree on."""
    common: Fingerprint = {}
    disputed = set()
    for fingerprint in fingerprints:
        disputed.update(differing_weights(common, fingerprint))
        common = fingerprint | common
    return {name: sample for name, sample in common.items() if name not in disputed}


def decode_sample(text: str) -> Tensor:
    """The values of one entry of a fingerprint. Raises a `ValueError` if it is malformed."""
    return torch.tensor(np.frombuffer(b64decode(text, validate=True), _STORED_DTYPE), device="cpu")


def host_samples(tensors: Mapping[str, Tensor]) -> dict[str, NDArray[np.float32]]:
    """Each tensor's `strided_sample`, with one concatenation and one copy for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[tensor.device, tensor.dtype][name] = strided_sample(tensor)

    samples = {}
    for views in groups.values():
        packed = torch.cat(list(views.values())).cpu().float().numpy().astype(_STORED_DTYPE)
        start = 0
        for name, view in views.items():
            samples[name] = packed[start : start + view.numel()]
            start += view.numel()
    return samples


def strided_sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements in row-major order, up to the last. Of a contiguous tensor they are a view.

    A sample is its own sample. The spacing shares no factor with the size, or all might lie in one column.
    """
    size = tensor.numel()
    count = min(size, _SAMPLE_SIZE)
    spacing = max(size // _SAMPLE_SIZE, 1)
    while math.gcd(spacing, size) > 1:
        spacing -= 1

    start = max(size - 1 - (count - 1) * spacing, 0)
    if not tensor.is_contiguous():
        return tensor.detach().flatten()[start::spacing].clone()  # which frees the flat copy
    return tensor.detach().as_strided((count,), (spacing,), tensor.storage_offset() + start)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    return tensor.dtype in _DTYPES and not tensor.is_meta and tensor.numel() > 0


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two samples may be of the same weights, each rounded to some dtype."""
    if first.shape != second.shape:
        return False

    # The values tell their precision, and the dtype does not: half-precision weights are often cast up.
    for dtype in (torch.bfloat16, torch.float16):
        if any(sample.to(dtype).float().equal(sample) for sample in (first, second)):
            return torch.allclose(first, second, rtol=torch.finfo(dtype).eps, atol=_FLOAT16_UNDERFLOW)

    scale = float(first.nan_to_num(posinf=0, neginf=0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=_FLOAT32_ROUNDING * scale, equal_nan=True)
