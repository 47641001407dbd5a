"""Copy small tensors between the host and an accelerator as seldom as possible.

Each such copy is a host synchronisation: the CPU waits until the accelerator has finished its queued work.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_LIVE_UPLOADS: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to ``device``, unless an equal copy is still alive there. Do not write to the result."""
    key = (array.tobytes(), array.dtype, array.shape, device)
    tensor = _LIVE_UPLOADS.get(key)
    if tensor is None:
        tensor = torch.tensor(array, device=device)
        _LIVE_UPLOADS[key] = tensor
    return tensor


class UploadCache:
    """Keeps the results of `upload` alive, so that an array that is needed again is not copied again.

    Args:
        capacity: How many tensors to keep, dropping the oldest. None keeps all.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._tensors: dict[int, Tensor] = {}

    def upload(self, array: NDArray[Any], device: torch.device) -> Tensor:
        """Call `upload`, and keep the result."""
        tensor = upload(array, device)
        self._tensors[id(tensor)] = tensor
        if self._capacity is not None and len(self._tensors) > self._capacity:
            oldest = next(iter(self._tensors))
            del self._tensors[oldest]
        return tensor


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors to the CPU in a single copy. Those that are copied are promoted to a common dtype."""
    on_accelerator = [tensor for tensor in tensors if not tensor.is_cpu]
    if not on_accelerator:
        return list(tensors)

    device = on_accelerator[0].device
    packed = torch.cat([tensor.to(device).reshape(-1) for tensor in on_accelerator]).cpu()
    pieces = iter(packed.split([tensor.numel() for tensor in on_accelerator]))
    return [tensor if tensor.is_cpu else next(pieces).view(tensor.shape) for tensor in tensors]
