"""Casts, scalings and norms that neither overflow nor lose precision, on any device."""

import math

import torch
from torch import Tensor

from infometric.core.wording import Phrase

# The remedy for a result that is outside the range of its dtype.
RESCALE = Phrase("Rescale the inputs or the outputs, or use {float64}.")

_MAX_EXPONENT_STEP = 100  # so that 2**step is a normal float32
_MIN_UNSCALED_NORM = 1e-12  # a smaller norm is computed again from scaled values, in case squares underflowed


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to sum values of ``dtype``: float32 or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider, without a copy where it already is."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def float64_device(device: torch.device) -> torch.device:
    """The device for float64 work: ``device`` itself, or the CPU if it lacks float64, as MPS does."""
    if device.type == "cpu":
        return device
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on `float64_device`. Use `cast` to convert it back."""
    return cast(tensor, float64_device(tensor.device), torch.float64)


def cast(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Like ``tensor.to(device, dtype)``, but safe if one of the two devices lacks float64.

    The dtype is converted on the device that holds the float64 tensor, in the backward pass too.
    """
    if dtype == torch.float64:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    """`cast` to another tensor's device and dtype."""
    return cast(tensor, like.device, like.dtype)


def absmax(tensor: Tensor) -> Tensor:
    """The largest magnitude, or NaN if any element is. It needs no temporary and no host synchronisation."""
    if tensor.numel() == 0:
        return tensor.new_zeros(())
    return torch.maximum(tensor.amax(), -tensor.amin())


def sum_dim_0(tensor: Tensor) -> Tensor:
    """``tensor.sum(0)``, or a view if there is only one entry."""
    return tensor[0] if len(tensor) == 1 else tensor.sum(0)


def ldexp_(tensor: Tensor, exponent: int) -> Tensor:
    """Multiply in place by ``2**exponent``, exactly. That factor itself may be outside float32's range."""
    while exponent:
        step = max(-_MAX_EXPONENT_STEP, min(_MAX_EXPONENT_STEP, exponent))
        tensor.mul_(2.0**step)
        exponent -= step
    return tensor


def ldexp(tensor: Tensor, exponent: int) -> Tensor:
    """A new tensor: ``tensor * 2**exponent``, computed as by `ldexp_`."""
    step = max(-_MAX_EXPONENT_STEP, min(_MAX_EXPONENT_STEP, exponent))
    return ldexp_(tensor * 2.0**step, exponent - step)


def norm(tensor: Tensor) -> float:
    """The Euclidean norm of all elements, even if their squares overflow or underflow the dtype."""
    if tensor.ndim > 1:  # row by row, as one long float32 sum would lose digits
        row_norms = torch.linalg.vector_norm(tensor, dim=-1)
        unscaled = float(torch.linalg.vector_norm(to_float64(row_norms)))
        if _MIN_UNSCALED_NORM < unscaled < math.inf:
            return unscaled

    largest = float(absmax(tensor))
    if largest == 0:
        return 0.0
    return largest * math.sqrt((tensor / largest).square_().sum())
