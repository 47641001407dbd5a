"""Vectors as users give them, flat or by name, and as rows of a matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout
from infometric.core.numerics import accumulation_dtype, cast

Vector = Tensor | Mapping[str, Tensor]


@dataclass(frozen=True)
class Vectors:
    """A flat vector, columns ``(P, n)`` or a tensor for each parameter, with the way back to that form."""

    layout: Layout
    given: Vector

    def rows(self) -> Tensor:
        """The vectors as ``(n, P)``, in the layout's type and on its device."""
        layout, given = self.layout, self.given
        if isinstance(given, Mapping):
            parts = layout.pick(given, "The vector")
            return layout.flatten({name: self._real(part) for name, part in parts.items()})[None]
        if not isinstance(given, Tensor):
            raise ArgumentError(
                f"A vector is a flat tensor or a mapping from names to tensors, not a {type(given).__name__}."
                "\nUse torch.as_tensor(...), dict(model.named_parameters()), or info.to_scipy() for arrays."
            )
        if given.ndim not in (1, 2) or len(given) != layout.size or given.numel() == 0:
            raise ShapeError(
                f"The vector has the shape {tuple(given.shape)}, but the metric covers {layout.size:,} "
                f"entries.\nGive ({layout.size},), columns ({layout.size}, n), or a mapping from names to "
                "tensors; info.layout.shapes lists the metric's."
            )
        return self._real(given[None] if given.ndim == 1 else given.T)

    def restore(self, rows: Tensor) -> Tensor | dict[str, Tensor]:
        """Rows in the form and on the device of what was given, and in its type if that is wide enough."""
        if isinstance(self.given, Tensor):
            return _like(rows[0] if self.given.ndim == 1 else rows.T, self.given)
        parts = self.layout.unflatten(rows[0])
        return {name: _like(parts[name], like) for name, like in self.given.items()}

    def restore_numbers(self, numbers: Tensor) -> Tensor:
        """One number per row, as a scalar unless columns were given."""
        if isinstance(self.given, Tensor):
            return _like(numbers[0] if self.given.ndim == 1 else numbers, self.given)
        return _like(numbers[0], next(iter(self.given.values())))

    def _real(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            raise ArgumentError("The vector is complex.\nGive its real and imaginary parts separately.")
        return self.layout.cast(tensor if tensor.layout == torch.strided else tensor.to_dense())


def _like(tensor: Tensor, like: Tensor) -> Tensor:
    return cast(
        tensor, like.device, accumulation_dtype(like.dtype) if like.is_floating_point() else tensor.dtype
    )
