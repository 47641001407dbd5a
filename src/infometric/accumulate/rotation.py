"""Rotate the two factors of a linear map's gradients into an eigenbasis, for EKFAC.

A half-precision model's factors are rotated on tensor cores. Rounding the eigenvectors for those would leak
the large eigenvalues into the small ones, and since every token meets the same error, that adds up over a
text. So the eigenvectors are split into a rounded part and the remainder, and both are multiplied.

In the shapes, K vectors are backpropagated for each of B examples. A map has G groups and T positions.
"""

from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.linear_maps import flatten_to_rows
from infometric.core.numerics import upcast
from infometric.core.precision import tensor_core_products
from infometric.engine.gradients import Gradient, GradientSum, LinearGradient, RoutedGradient


def rotate_factor(factor: Tensor, basis: Tensor, tensor_cores: bool) -> Tensor:
    """The coordinates of a ``factor (K, B, G, T, n)`` along the columns of ``basis (G, n, n)``."""
    directions, examples, groups, positions, features = factor.shape
    rotated = _rotate_rows(flatten_to_rows(factor), basis, tensor_cores)
    return rotated.view(groups, directions, examples, positions, features).movedim(0, 2)


def rotate_routed_factor(
    factor: Tensor, gradient: RoutedGradient, basis: Tensor, tensor_cores: bool
) -> Tensor:
    """The coordinates of a ``factor (K, N, n)`` of ``gradient``, each row's in its own expert's basis."""
    rotated = basis.new_zeros(factor.shape, dtype=_rotation_dtype(factor, basis, tensor_cores))
    for expert, rows in gradient.rows_by_matrix():
        flat = factor[:, rows].flatten(0, 1)[None]
        rotated[:, rows] = _rotate_rows(flat, basis[expert, None], tensor_cores).view_as(rotated[:, rows])
    return rotated


def with_wide_factors(gradient: Gradient) -> Gradient:
    """The same gradients with upcast factors. A product that is yet to be rotated must not be rounded."""
    if isinstance(gradient, GradientSum):
        return GradientSum(tuple(map(with_wide_factors, gradient.parts)))
    if isinstance(gradient, LinearGradient):
        return LinearGradient(upcast(gradient.grad_output), upcast(gradient.input), gradient.transposed)
    if isinstance(gradient, RoutedGradient):
        return replace(gradient, grad_output=upcast(gradient.grad_output), input=upcast(gradient.input))
    return gradient


def _rotate_rows(rows: Tensor, basis: Tensor, tensor_cores: bool) -> Tensor:
    """``rows (G, N, n) @ basis (G, n, n)``, on the basis's device."""
    rows = rows.to(basis.device, _rotation_dtype(rows, basis, tensor_cores))
    if not tensor_cores:
        return torch.bmm(rows, basis)

    rounded = basis.bfloat16()  # which TF32 holds too
    remainder = torch.sub(basis, rounded, out=torch.empty_like(basis, dtype=rows.dtype))
    with tensor_core_products(True):
        # The large term comes last, so that it is rounded only after its terms have cancelled.
        return torch.bmm(rows, remainder).baddbmm_(rows, rounded.to(rows.dtype))


def _rotation_dtype(factor: Tensor, basis: Tensor, tensor_cores: bool) -> torch.dtype:
    return factor.dtype if tensor_cores and factor.dtype == torch.bfloat16 else basis.dtype
