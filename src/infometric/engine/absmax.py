"""Find how large per-example gradients are, in one host synchronisation.

These sizes are needed on the host, to scale squares and fourth powers into float32's range (see `powers`).
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from infometric.core.compat import foreach_absmax
from infometric.core.errors import NonFiniteError
from infometric.core.transfer import to_host
from infometric.engine.gradients import Gradient
from infometric.engine.powers import memory_key

NON_FINITE_REMEDY = (
    "Look for a root, logarithm or division at zero, attention over nothing but padding, or float16 overflow."
)


class AbsMaxima:
    """The largest magnitude in each of the tensors that some gradients are made of. Call it with a tensor.

    Nothing is computed until the first question, so work that needs no scaling never waits for the host.
    """

    def __init__(self, gradients: Mapping[str, Gradient]) -> None:
        self._gradients = gradients

    def __call__(self, tensor: Tensor) -> float:
        """The largest magnitude in one of the tensors. For a slice of one, an upper bound on it."""
        maximum = self._maxima.get(memory_key(tensor))
        if maximum is not None:
            return maximum
        return self._maxima_by_storage[_storage_address(tensor)] if tensor.numel() else 0.0

    @cached_property
    def bounds(self) -> dict[str, float]:
        """For each parameter, an upper bound on the magnitude of its gradients' elements."""
        return {name: gradient.bound(self) for name, gradient in self._gradients.items()}

    def require_finite(self) -> None:
        """Raise `NonFiniteError` if a gradient holds NaN or infinity."""
        for name, bound in self.bounds.items():
            if not math.isfinite(bound):
                raise NonFiniteError(
                    f"The gradient of {name} is NaN or infinite, although the outputs are not.",
                    remedy=NON_FINITE_REMEDY,
                )

    @cached_property
    def _tensors(self) -> dict[Hashable, Tensor]:
        tensors = (tensor for gradient in self._gradients.values() for tensor in gradient.tensors)
        return {memory_key(tensor): tensor for tensor in tensors if tensor.numel()}

    @cached_property
    def _maxima(self) -> dict[Hashable, float]:
        groups = defaultdict(list)
        for key, tensor in self._tensors.items():
            groups[tensor.device, tensor.dtype].append(key)
        stacks = to_host([_absmax_of_each([self._tensors[key] for key in keys]) for keys in groups.values()])

        maxima: dict[Hashable, float] = {}
        for keys, stack in zip(groups.values(), stacks, strict=True):
            maxima.update(zip(keys, stack.tolist(), strict=True))
        return maxima

    @cached_property
    def _maxima_by_storage(self) -> dict[int, float]:
        maxima: dict[int, float] = defaultdict(float)
        for key, tensor in self._tensors.items():
            storage = _storage_address(tensor)
            maxima[storage] = max(maxima[storage], self._maxima[key])
        return dict(maxima)


def _absmax_of_each(tensors: list[Tensor]) -> Tensor:
    """The largest magnitude in each of some tensors of one device and dtype, ``(len(tensors),)``."""
    if tensors[0].is_cuda:
        return torch.stack(foreach_absmax(tensors))
    # The CPU's infinity norm is not vectorised.
    extremes = torch.stack([extreme for tensor in tensors for extreme in _in_memory_order(tensor).aminmax()])
    return extremes.view(-1, 2).abs().amax(1)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A view that is contiguous, if any is. ``aminmax`` copies a tensor that is not."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
