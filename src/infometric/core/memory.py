"""Memory budgets: how much is free, how much to work on at once, and an error for what cannot fit."""

import ctypes
import math
import platform
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from infometric.core.errors import TooLargeError

if TYPE_CHECKING:  # the command checks its data before it imports torch
    import torch

_ALWAYS_FITS = 64 * 2**20  # bytes; for so few, asking how many are free is not worth its time


def require_memory(size: float, device: "torch.device", what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless ``size`` bytes are free on ``device``.

    ``what`` is the message's subject, such as ``"a dense matrix over 10 parameters"``.
    """
    if size <= _ALWAYS_FITS:
        return

    free = free_memory(device)
    if size > free:
        raise TooLargeError(
            f"{what} needs {format_bytes(size)}; {format_bytes(free)} are free.", remedy=remedy
        )


def free_memory(device: "torch.device") -> float:
    """Bytes that can still be allocated on ``device``."""
    if device.type != "cuda":
        return free_host_memory()
    from torch import cuda

    unreserved, _ = cuda.mem_get_info(device)
    cached_by_torch = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return unreserved + cached_by_torch


def free_host_memory() -> int:
    """Bytes that can still be allocated on the CPU."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil does not see a container's limit, which may also be "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def return_freed_memory() -> None:
    """Have glibc return the free gaps in its heap to the operating system.

    Tensors are aligned, so a new one cannot reuse the gap that one of the same size left.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def format_bytes(size: float) -> str:
    """Format a number of bytes with a binary unit.

    >>> format_bytes(5.2 * 2**40)
    '5.2 TiB'
    """
    units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    power = min(int(math.log2(max(size, 1))) // 10, len(units) - 1)
    number = f"{size / 1024**power:,.1f}".removesuffix(".0")
    return f"{number} {units[power]}"


def tile_size(device: "torch.device") -> int:
    """How many elements to work on at once: what fits a CPU's cache, or what keeps an accelerator busy."""
    return 2**20 if device.type == "cpu" else 2**26
