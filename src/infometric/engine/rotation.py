"""Rotate per-example gradients into the eigenbasis of a block of a metric, for EKFAC and for inner products.

In a Kronecker block's basis an outer product is still one, so a linear map's two factors are rotated by
themselves where that is cheaper than rotating their product.

A half-precision model's factors are rotated on tensor cores. Rounding the eigenvectors for those would leak
the large eigenvalues into the small ones, and since every token meets the same error, that adds up over a
text. So the eigenvectors are split into a rounded part and the remainder, and both are multiplied.

In the shapes, K vectors are backpropagated for each of B examples. A map has G groups and T positions.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.layout import Layout
from infometric.core.memory import tile_size
from infometric.core.numerics import upcast
from infometric.core.precision import tensor_core_products
from infometric.engine.gradients import DenseGradient, Gradient, GradientSum, LinearGradient, RoutedGradient
from infometric.engine.linear_maps import flatten_to_rows, linear_for_shapes, linear_map_of, linear_slices
from infometric.engine.powers import view_key

# Tensor cores rotate factors this many times faster, at the least, than float32 rotates their product.
_TENSOR_CORE_GAIN = 4


class Eigenbasis(Protocol):
    """A block of a metric, over the parameters ``names``."""

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def eigenvalues(self) -> Tensor: ...

    @property
    def is_diagonal(self) -> bool: ...

    def rotate(self, rows: Tensor) -> Tensor: ...


class KroneckerEigenbasis(Eigenbasis, Protocol):
    """A block over a linear map's weight and any bias, which has a basis for each side of the map."""

    @property
    def transposed(self) -> bool: ...

    @property
    def shape(self) -> torch.Size: ...

    @property
    def bases(self) -> tuple[Tensor, Tensor]: ...


@dataclass
class Rotator:
    """Rotates the gradients of one chunk, block by block.

    Attributes:
        layout: The metric's parameters, dtype and device.
        tensor_cores: Whether to multiply on tensor cores.
        input_bases: Replaces the input bases of blocks, by the weight's name. If consecutive blocks have the
            same tensor here and read the same input, that is rotated once.
    """

    layout: Layout
    tensor_cores: bool = False
    input_bases: Mapping[str, Tensor] = field(default_factory=dict)
    _last_input: dict[Hashable, Tensor] = field(default_factory=dict, init=False)

    def rotate(self, gradients: Mapping[str, Gradient], block: Eigenbasis) -> Iterator[Gradient]:
        """The gradients' coordinates in a block's eigenbasis, for one range of examples after another.

        Those of the block's parameters that the batch did not use may be missing.
        """
        present = {name: gradients[name] for name in block.names if name in gradients}
        if not present:
            return
        if not (_is_kronecker(block) and self._can_rotate_factors(present, block)):
            yield from self._rotate_dense(present, block)
            return

        weight = present[block.names[0]]
        if isinstance(weight, RoutedGradient):
            yield self._rotate_routed(weight, block)
            return
        for _, linear in linear_slices(weight, examples=weight.tensors[0].shape[1]):
            yield self._rotate_linear(linear, block)

    def _can_rotate_factors(self, gradients: Mapping[str, Gradient], block: KroneckerEigenbasis) -> bool:
        """Whether rotating inputs and output gradients is valid, and cheaper than rotating their product.

        The sweep that made the block has verified that the bias belongs to the map.
        """
        if len(gradients) < len(block.names):
            return False
        weight = gradients[block.names[0]]
        if linear_map_of(weight, block.names) != (block.names, block.transposed, *block.shape):
            return False
        if isinstance(weight, RoutedGradient):
            return True

        sample = linear_for_shapes(weight)
        assert sample is not None
        positions = sample.grad_output.shape[3]
        _, outputs, inputs = block.shape
        return positions <= min(outputs, inputs) * (_TENSOR_CORE_GAIN if self.tensor_cores else 1)

    def _rotate_linear(self, weight: LinearGradient, block: KroneckerEigenbasis) -> LinearGradient:
        output_basis, input_basis = block.bases
        input_basis = self.input_bases.get(block.names[0], input_basis)
        key = (id(input_basis), view_key(weight.input))
        if key not in self._last_input:
            inputs = _with_bias_column(block, weight.input)
            self._last_input = {key: _rotate_factor(inputs, input_basis, self.tensor_cores)}

        grad_output = _rotate_factor(weight.grad_output, output_basis, self.tensor_cores)
        return LinearGradient(grad_output, self._last_input[key], transposed=False)

    def _rotate_routed(self, weight: RoutedGradient, block: KroneckerEigenbasis) -> RoutedGradient:
        output_basis, input_basis = block.bases
        inputs = _with_bias_column(block, weight.input)[None]
        return replace(
            weight,
            grad_output=_rotate_routed_factor(weight.grad_output, weight, output_basis, self.tensor_cores),
            input=_rotate_routed_factor(inputs, weight, input_basis, self.tensor_cores)[0],
            transposed=False,
            device_keys=weight.device_keys.to(output_basis.device),
        )

    def _rotate_dense(self, gradients: Mapping[str, Gradient], block: Eigenbasis) -> Iterator[DenseGradient]:
        """Materialise the gradients of the block's parameters side by side, and rotate those."""
        layout = self.layout.only(block.names)
        gradients = {name: _with_wide_factors(gradient) for name, gradient in gradients.items()}
        first = next(iter(gradients.values()))
        directions, examples = first.tensors[0].shape[:2]

        step = max(1, 4 * tile_size(layout.device) // (directions * layout.size + first.patch_size))
        for start in range(0, examples, step):
            selected = slice(start, min(start + step, examples))
            shape = (directions, selected.stop - start, layout.size)
            values = torch.zeros(shape, dtype=layout.dtype, device=layout.device)
            with tensor_core_products(self.tensor_cores):
                for name, gradient in gradients.items():
                    values[..., layout.spans[name]] = gradient.select(selected).dense()
            yield DenseGradient(block.rotate(values.flatten(0, 1)).reshape(shape))


def _is_kronecker(block: Eigenbasis) -> TypeGuard[KroneckerEigenbasis]:
    return hasattr(block, "bases")


def _with_bias_column(block: Eigenbasis, inputs: Tensor) -> Tensor:
    """A map's inputs, followed by a feature of ones if the block has a bias."""
    return pad(inputs, (0, 1), value=1) if len(block.names) > 1 else inputs


def _rotate_factor(factor: Tensor, basis: Tensor, tensor_cores: bool) -> Tensor:
    """The coordinates of a ``factor (K, B, G, T, n)`` along the columns of ``basis (G, n, n)``."""
    directions, examples, groups, positions, features = factor.shape
    rotated = _rotate_rows(flatten_to_rows(factor), basis, tensor_cores)
    return rotated.view(groups, directions, examples, positions, features).movedim(0, 2)


def _rotate_routed_factor(
    factor: Tensor, gradient: RoutedGradient, basis: Tensor, tensor_cores: bool
) -> Tensor:
    """The coordinates of a ``factor (K, N, n)`` of ``gradient``, each row's in its own expert's basis."""
    rotated = basis.new_zeros(factor.shape, dtype=_rotation_dtype(factor, basis, tensor_cores))
    for expert, rows in gradient.rows_by_matrix():
        flat = factor[:, rows].flatten(0, 1)[None]
        rotated[:, rows] = _rotate_rows(flat, basis[expert, None], tensor_cores).view_as(rotated[:, rows])
    return rotated


def _with_wide_factors(gradient: Gradient) -> Gradient:
    """The same gradients with upcast factors. A product that is yet to be rotated must not be rounded."""
    if isinstance(gradient, GradientSum):
        return GradientSum(tuple(map(_with_wide_factors, gradient.parts)))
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
