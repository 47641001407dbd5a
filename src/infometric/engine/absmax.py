"""Find how large per-example gradients are, in one host synchronisation.

These sizes are needed on the host, to scale squares and fourth powers into float32's range (see `powers`).
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.core.transfer import to_host
from infometric.engine.gradients import Gradient
from infometric.engine.powers import memory_key


class AbsMaxima:
    """The largest magnitude in each of the tensors that some gradients are made of. Call it with a tensor.

    Attributes:
        bounds: For each parameter, an upper bound on the magnitude of its gradients' elements.

    Raises:
        NonFiniteError: If a gradient holds NaN or infinity.
    """

    def __init__(self, gradients: Mapping[str, Gradient]) -> None:
        self._tensors = {}
        for gradient in gradients.values():
            for tensor in gradient.tensors:
                if tensor.numel():
                    self._tensors[memory_key(tensor)] = tensor
        self._maxima = _fetch_maxima(self._tensors)

        self.bounds = {name: gradient.bound(self) for name, gradient in gradients.items()}
        for name, bound in self.bounds.items():
            if not math.isfinite(bound):
                raise NonFiniteError(
                    f"The gradient of {name} is NaN or infinite, although the outputs are not.\nLook for a "
                    "root, logarithm or division at zero, attention over nothing but padding, or float16 "
                    "overflow."
                )

    def __call__(self, tensor: Tensor) -> float:
        """The largest magnitude in one of the tensors. For a slice of one, an upper bound on it."""
        maximum = self._maxima.get(memory_key(tensor))
        if maximum is not None:
            return maximum
        if not tensor.numel():
            return 0.0

        storage = _storage_address(tensor)
        return max(
            self._maxima[key] for key, base in self._tensors.items() if _storage_address(base) == storage
        )


def _fetch_maxima(tensors: Mapping[Hashable, Tensor]) -> dict[Hashable, float]:
    """Each tensor's largest magnitude. Stacking first saves `to_host` its work for each scalar."""
    keys_by_device = defaultdict(list)
    extremes_by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for key, tensor in tensors.items():
        device = tensor.device
        keys_by_device[device].append(key)
        extremes_by_device[device].extend(tensor.aminmax())
    stacks = to_host([torch.stack(extremes) for extremes in extremes_by_device.values()])

    maxima = {}
    for keys, stack in zip(keys_by_device.values(), stacks, strict=True):
        for key, (lowest, highest) in zip(keys, stack.view(-1, 2).tolist(), strict=True):
            maxima[key] = max(-lowest, highest)
    return maxima


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
