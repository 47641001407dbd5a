"""How large per-example gradients are, found in one trip to the host."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.engine.gradients import Gradient
from infometric.engine.powers import identity


class AbsMaxima:
    """The largest magnitude in each tensor behind some gradients. NaN and infinity are refused.

    Attributes:
        bounds: An upper bound on each parameter's gradients.
    """

    def __init__(self, gradients: Mapping[str, Gradient]) -> None:
        tensors = {identity(t): t for gradient in gradients.values() for t in gradient.tensors if t.numel()}
        found = _to_host([end for tensor in tensors.values() for end in tensor.aminmax()])
        self._peaks = {key: max(-found[2 * i], found[2 * i + 1]) for i, key in enumerate(tensors)}
        self._tensors = tensors
        self.bounds = {name: gradient.bound(self) for name, gradient in gradients.items()}
        for name, bound in self.bounds.items():
            if not math.isfinite(bound):
                raise NonFiniteError(
                    f"The gradient of {name} is NaN or infinite, although the outputs are not.\nLook for a "
                    "root, logarithm or division at zero, attention over nothing but padding, or float16 "
                    "overflow."
                )

    def __call__(self, tensor: Tensor) -> float:
        """The peak of one of the tensors; for a part of some, a bound."""
        if (key := identity(tensor)) in self._peaks or not tensor.numel():
            return self._peaks.get(key, 0.0)
        return max(
            self._peaks[key] for key, whole in self._tensors.items() if _storage(whole) == _storage(tensor)
        )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _to_host(scalars: list[Tensor]) -> list[float]:
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    found: list[float] = torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
    return found
