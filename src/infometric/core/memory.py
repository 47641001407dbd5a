"""Refuse an allocation that cannot fit, before it is made."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from infometric.core.errors import TooLargeError

_ALWAYS_FITS = 64 * 2**20


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless ``size`` bytes are free on ``device``.

    Args:
        size: Bytes needed.
        device: Where they are needed.
        what: The subject of the message, such as ``"a dense matrix over 10 parameters"``.
        remedy: A whole sentence that says what to do instead.
    """
    if size > _ALWAYS_FITS and size > (free := free_memory(device)):
        raise TooLargeError(f"{what} needs {format_bytes(size)}; {format_bytes(free)} are free.\n{remedy}")


def free_memory(device: torch.device) -> float:
    """Bytes that can still be allocated on ``device``; infinite where the platform does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        found = re.findall(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [1024 * int(kibibytes) for kibibytes in found]
    with suppress(OSError, ValueError):  # a container's limit, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def format_bytes(size: float) -> str:
    """Write a size for people.

    >>> format_bytes(5.2 * 2**40)
    '5.2 TiB'
    """
    units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    power = min(int(math.log2(max(size, 1))) // 10, len(units) - 1)
    return f"{size / 1024**power:,.1f}".removesuffix(".0") + f" {units[power]}"


def tile_size(device: torch.device) -> int:
    """Numbers to work on at once: what stays in a CPU's cache, or what keeps an accelerator busy."""
    return 2**20 if device.type == "cpu" else 2**26
