"""Checks of numbers, tensors and memory that the algebra and its callers share."""

import math
from numbers import Real

from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.wording import Phrase


def as_nonnegative(name: str, value: object) -> float:
    """Check that an argument is a finite number and not negative. It may be a tensor with one element."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, (float, Real)) or not 0 <= float(number) < math.inf:
        raise ArgumentError(f"{name} must be a finite number that is not negative, not {value!r}.")
    return float(number)


def require_finite(tensor: Tensor, description: str, remedy: str) -> Tensor:
    """Return the tensor, or raise an error about ``description`` if it holds a NaN or an infinity."""
    # Testing the sum is quicker. The elements are tested only if that fails, since it may have overflowed.
    if not (tensor.detach().sum().isfinite() or tensor.isfinite().all()):
        raise NonFiniteError(f"{description} is NaN or infinite.", remedy=remedy)
    return tensor


def require_dense_fits(layout: Layout, copies: int = 1) -> None:
    """Raise an error unless ``copies`` of a ``(P, P)`` matrix fit in the memory of the layout's device."""
    smallest_parameter = min(layout.shapes, key=lambda name: layout.shapes[name].numel())
    require_memory(
        copies * layout.size**2 * layout.dtype.itemsize,
        layout.device,
        f"a dense matrix over {layout.size:,} parameters",
        Phrase(
            "Use {structure}, or select fewer with {params}.",
            structure=("kfac", "diagonal"),
            params=(smallest_parameter,),
        ),
    )
