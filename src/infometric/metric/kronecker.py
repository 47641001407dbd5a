"""The blocks of KFAC and EKFAC: a Kronecker product, and a matrix that is diagonal in the eigenbasis of one.

Both act on a layer's weight as a matrix, from the left and from the right. ``G`` counts the groups of a
convolution or the experts of a stack, each with factors of its own, and is 1 for a plain linear layer.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.metric.blocks import Block, cached_for_autograd, eigh_float64


@dataclass(frozen=True, eq=False)
class LinearMapBlock(Block):
    """A block over a linear map's weight and, if there is a second name, its bias.

    A vector is read as G matrices ``(outputs, inputs)``. The bias is their last column, and counts as one of
    the inputs.

    Attributes:
        transposed: Whether the weight has the inputs on its first axis.
        outputs: The factor on the side of the outputs, ``(G, outputs, outputs)``.
        inputs: The factor on the side of the inputs, ``(G, inputs, inputs)``.
    """

    transposed: bool
    outputs: Tensor
    inputs: Tensor

    def __post_init__(self) -> None:
        groups, outputs, inputs = self.shape
        if self.outputs.shape != (groups, outputs, outputs) or self.inputs.shape != (groups, inputs, inputs):
            raise ValueError("a Kronecker factor is not a stack of square matrices")

    @property
    @abstractmethod
    def bases(self) -> tuple[Tensor, Tensor]:
        """The eigenvectors of the output factor and of the input factor, as columns."""

    @abstractmethod
    def partial_traces(self) -> tuple[Tensor, Tensor]:
        """The matrix traced over the inputs, and over the outputs, in the shapes of the two factors.

        Those of a Kronecker product are its factors, up to their scale.
        """

    @property
    def shape(self) -> torch.Size:
        """The shape of a vector as matrices: ``(G, outputs, inputs)``."""
        return torch.Size([len(self.outputs), self.outputs.shape[-1], self.inputs.shape[-1]])

    @property
    def size(self) -> int:
        return self.shape.numel()

    def rotate(self, rows: Tensor) -> Tensor:
        output_basis, input_basis = self.bases
        return (output_basis.mT @ self.fold(rows) @ input_basis).flatten(1)

    def unrotate(self, rows: Tensor) -> Tensor:
        output_basis, input_basis = self.bases
        coordinates = rows.reshape(len(rows), *self.shape)
        return self.unfold(output_basis @ coordinates @ input_basis.mT)

    def fold(self, rows: Tensor) -> Tensor:
        """Reshape vectors ``(n, size)``, each a weight and then a bias, to ``(n, G, outputs, inputs)``."""
        groups, outputs, inputs = self.shape
        bias_size = self._bias_columns * groups * outputs
        weight, bias = torch.split(rows, [self.size - bias_size, bias_size], 1)

        weight_columns = inputs - self._bias_columns
        if self.transposed:
            matrices = weight.reshape(len(rows), groups, weight_columns, outputs).mT
        else:
            matrices = weight.reshape(len(rows), groups, outputs, weight_columns)

        if not self._bias_columns:
            return matrices
        return torch.cat([matrices, bias.reshape(len(rows), groups, outputs, 1)], 3)

    def unfold(self, matrices: Tensor) -> Tensor:
        """The inverse of `fold`: flat vectors ``(n, size)`` from matrices ``(n, G, outputs, inputs)``."""
        weight_columns = self.shape[2] - self._bias_columns
        weight, bias = torch.split(matrices, [weight_columns, self._bias_columns], 3)
        if self.transposed:
            weight = weight.mT

        if not self._bias_columns:
            return weight.flatten(1)
        return torch.cat([weight.flatten(1), bias.flatten(1)], 1)

    @property
    def _bias_columns(self) -> int:
        """1 if the block has a bias, and otherwise 0."""
        return len(self.names) - 1


class _FactorEigen(NamedTuple):
    """The eigenvalues ``(G, n)`` of a Kronecker factor, and its eigenvectors as columns ``(G, n, n)``."""

    eigenvalues: Tensor
    eigenvectors: Tensor


@dataclass(frozen=True, eq=False)
class KroneckerBlock(LinearMapBlock):
    """A KFAC block: the Kronecker product of two positive semidefinite factors (Martens and Grosse, 2015).

    It maps a matrix ``V`` to ``outputs @ V @ inputs``. Damping is added to the product itself, not split
    between the factors.
    """

    kind = "kronecker"
    linear_in = "outputs"

    @cached_for_autograd
    def eigenvalues(self) -> Tensor:
        outputs, inputs = self._eigendecompositions
        return _outer(outputs.eigenvalues, inputs.eigenvalues).flatten()

    @property
    def bases(self) -> tuple[Tensor, Tensor]:
        outputs, inputs = self._eigendecompositions
        return outputs.eigenvectors, inputs.eigenvectors

    def diagonal(self) -> Tensor:
        diagonal = _outer(_diagonals(self.outputs), _diagonals(self.inputs))
        return self.unfold(diagonal[None])[0]

    def partial_traces(self) -> tuple[Tensor, Tensor]:
        return self.outputs * _traces(self.inputs), self.inputs * _traces(self.outputs)

    def apply(self, rows: Tensor) -> Tensor:
        return self.unfold(self.outputs @ self.fold(rows) @ self.inputs)

    def converted(self, factor: float, layout: Layout) -> Self:
        block = super().converted(factor, layout)

        # Scaling leaves the eigenvectors as they are, so fill the new block's cache from this one's.
        is_decomposed = "_eigendecompositions" in vars(self)
        is_only_scaled = block.inputs is self.inputs
        if is_decomposed and is_only_scaled:
            outputs, inputs = self._eigendecompositions
            scaled_outputs = _FactorEigen(outputs.eigenvalues * factor, outputs.eigenvectors)
            vars(block)["_eigendecompositions"] = (scaled_outputs, inputs)
        return block

    @cached_for_autograd
    def _eigendecompositions(self) -> tuple[_FactorEigen, _FactorEigen]:
        return self._decompose(self.outputs), self._decompose(self.inputs)

    def _decompose(self, factor: Tensor) -> _FactorEigen:
        eigenvalues, eigenvectors = eigh_float64(factor)
        eigenvalues = eigenvalues.clamp_min(0)  # a negative one can only be rounding error
        return _FactorEigen(eigenvalues.to(self.inputs), eigenvectors.to(self.inputs))


@dataclass(frozen=True, eq=False)
class CorrectedBlock(LinearMapBlock):
    """An EKFAC block: separately estimated eigenvalues in a Kronecker eigenbasis (George et al., 2018).

    Attributes:
        outputs: The eigenvectors of KFAC's output factor, as columns.
        inputs: The eigenvectors of KFAC's input factor, as columns.
        values: The eigenvalues, ``(G, outputs, inputs)``.
    """

    values: Tensor
    kind = "corrected"
    linear_in = "values"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.values.shape != self.shape:
            raise ValueError("the eigenvalues do not fit the eigenvectors")

    @property
    def eigenvalues(self) -> Tensor:
        return self.values.flatten()

    @property
    def bases(self) -> tuple[Tensor, Tensor]:
        return self.outputs, self.inputs

    def diagonal(self) -> Tensor:
        diagonal = self.outputs.square() @ self.values @ self.inputs.square().mT
        return self.unfold(diagonal[None])[0]

    def partial_traces(self) -> tuple[Tensor, Tensor]:
        # Each is Q diag(sums) Q^T, with the eigenvalues summed over the other side.
        scaled_outputs = self.outputs * self.values.sum(2)[:, None]
        scaled_inputs = self.inputs * self.values.sum(1)[:, None]
        return scaled_outputs @ self.outputs.mT, scaled_inputs @ self.inputs.mT


def approximate_kronecker_sum(blocks: Sequence[LinearMapBlock], weights: Sequence[float]) -> KroneckerBlock:
    """Approximate a weighted sum of blocks by the one Kronecker product that has the same partial traces."""
    outputs = torch.zeros_like(blocks[0].outputs)
    inputs = torch.zeros_like(blocks[0].inputs)
    for block, weight in zip(blocks, weights, strict=True):
        block_outputs, block_inputs = block.partial_traces()
        outputs.add_(block_outputs, alpha=weight)
        inputs.add_(block_inputs, alpha=weight)

    # Each partial trace carries the trace of the whole matrix, which the product must have only once.
    traces = _traces(inputs)
    inputs = inputs / traces.where(traces > 0, 1)
    return KroneckerBlock(blocks[0].names, blocks[0].transposed, outputs, inputs)


def _outer(first: Tensor, second: Tensor) -> Tensor:
    """The outer products ``(G, m, n)`` of vectors ``(G, m)`` and ``(G, n)``."""
    return first[:, :, None] * second[:, None]


def _diagonals(matrices: Tensor) -> Tensor:
    """The diagonals ``(G, n)`` of matrices ``(G, n, n)``."""
    return matrices.diagonal(dim1=1, dim2=2)


def _traces(matrices: Tensor) -> Tensor:
    """The traces ``(G, 1, 1)`` of matrices ``(G, n, n)``."""
    return _diagonals(matrices).sum(1)[:, None, None]
