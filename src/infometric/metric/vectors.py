"""Convert vectors between the forms that users give and the rows ``(n, P)`` that the algebra works on.

Those are n vectors, each flat over all P elements of the parameters.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout
from infometric.core.numerics import accumulation_dtype, cast

#: A flat tensor ``(P,)``, columns ``(P, n)``, or a mapping from the parameters' names to tensors.
Vector = Tensor | Mapping[str, Tensor]


@dataclass(frozen=True)
class Vectors:
    """A user's vector argument, which can be converted to rows, and results back to its form.

    Attributes:
        layout: The metric's parameters, dtype and device.
        original: The argument as the user gave it.
    """

    layout: Layout
    original: Vector

    def rows(self) -> Tensor:
        """Check the argument, and return it as rows ``(n, P)`` in the layout's dtype and on its device."""
        layout = self.layout
        vector = self.original
        if isinstance(vector, Mapping):
            tensors = layout.pick(vector, "The vector")
            flat = layout.flatten({name: self._cast(tensor) for name, tensor in tensors.items()})
            return flat[None]

        if not isinstance(vector, Tensor):
            raise ArgumentError(
                "A vector is a flat tensor or a mapping from names to tensors, "
                f"not a {type(vector).__name__}.\n"
                "Use torch.as_tensor(...), dict(model.named_parameters()), or info.to_scipy() for arrays."
            )
        if vector.ndim not in (1, 2) or len(vector) != layout.size or vector.numel() == 0:
            raise ShapeError(
                f"The vector has the shape {tuple(vector.shape)}, but the metric covers {layout.size:,} "
                f"entries.\nGive ({layout.size},), columns ({layout.size}, n), or a mapping from names to "
                "tensors; info.layout.shapes lists the metric's."
            )
        return self._cast(vector[None] if vector.ndim == 1 else vector.T)

    def restore(self, rows: Tensor) -> Tensor | dict[str, Tensor]:
        """Convert rows ``(n, P)`` to the argument's form, device and dtype, but to float32 at least."""
        if isinstance(self.original, Tensor):
            result = rows[0] if self.original.ndim == 1 else rows.T
            return _cast_result(result, self.original)

        results = self.layout.unflatten(rows[0])
        return {name: _cast_result(results[name], tensor) for name, tensor in self.original.items()}

    def restore_scalars(self, scalars: Tensor) -> Tensor:
        """Convert one number per row, ``(n,)``, as `restore` does. A single vector gets a scalar."""
        if isinstance(self.original, Tensor):
            result = scalars[0] if self.original.ndim == 1 else scalars
            return _cast_result(result, self.original)

        first_tensor = next(iter(self.original.values()))
        return _cast_result(scalars[0], first_tensor)

    def _cast(self, tensor: Tensor) -> Tensor:
        """A real tensor, dense or sparse, as a dense one in the layout's dtype and on its device."""
        if tensor.is_complex():
            raise ArgumentError("The vector is complex.\nGive its real and imaginary parts separately.")
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        return self.layout.cast(tensor)


def _cast_result(result: Tensor, argument: Tensor) -> Tensor:
    """Cast a result to the argument's device and, if that is floating-point, to its accumulation dtype."""
    dtype = accumulation_dtype(argument.dtype) if argument.is_floating_point() else result.dtype
    return cast(result, argument.device, dtype)
