"""Small tools that keep results inside the range of their floating-point type."""

import math

import torch
from torch import Tensor

from infometric.core.wording import Phrase

RESCALE = Phrase("Rescale the inputs or the outputs, or use {float64}.")  # when a result is out of range


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: float32 or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider, without a copy where it already is."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work on ``device``'s tensors goes: there, or the CPU if it has none, as on MPS."""
    try:
        return device if device.type == "cpu" else torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on `float64_device`. `cast` is the way back."""
    return cast(tensor, float64_device(tensor.device), torch.float64)


def cast(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """``tensor.to(device, dtype)``, which converts on the side that has float64, and so does its gradient."""
    return tensor.to(device).to(dtype) if dtype == torch.float64 else tensor.to(dtype).to(device)


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    """`cast` to another tensor's device and type."""
    return cast(tensor, like.device, like.dtype)


def absmax(tensor: Tensor) -> Tensor:
    """The largest magnitude, NaN if there is one, without a temporary or a trip to the host."""
    if tensor.numel() == 0:
        return tensor.new_zeros(())
    return torch.maximum(tensor.amax(), -tensor.amin())


def ldexp_(tensor: Tensor, exponent: int) -> Tensor:
    """Multiply in place by ``2**exponent``, which is exact and may itself be beyond float32."""
    while exponent:
        step = max(-100, min(100, exponent))
        tensor.mul_(2.0**step)
        exponent -= step
    return tensor


def ldexp(tensor: Tensor, exponent: int) -> Tensor:
    """`ldexp_` into a new tensor."""
    step = max(-100, min(100, exponent))
    return ldexp_(tensor * 2.0**step, exponent - step)


def norm(tensor: Tensor) -> float:
    """The Euclidean norm of all entries, whose squares may be beyond the tensor's type."""
    if tensor.ndim > 1:  # row by row, as one long float32 sum would lose digits
        rough = float(torch.linalg.vector_norm(to_float64(torch.linalg.vector_norm(tensor, dim=-1))))
        if 1e-12 < rough < math.inf:
            return rough
    largest = float(absmax(tensor))
    if largest == 0:
        return 0.0
    return largest * math.sqrt((tensor / largest).square_().sum())
