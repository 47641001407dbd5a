"""Blocks that are Kronecker products, or are diagonal in the eigenbasis of one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.metric.blocks import Block, eigenbasis, kept


@dataclass(frozen=True, eq=False)
class LinearMapBlock(Block):
    """A block over a linear map's weight and, if there is a second name, its bias.

    A vector is read as G matrices ``(outputs, inputs)``, in which the bias is the last column.

    Attributes:
        transposed: Whether the weight has the inputs on its first axis.
        outputs: ``(G, outputs, outputs)``.
        inputs: ``(G, inputs, inputs)``.
    """

    transposed: bool
    outputs: Tensor
    inputs: Tensor

    def __post_init__(self) -> None:
        groups, outputs, inputs = self.shape
        if (self.outputs.shape, self.inputs.shape) != ((groups, outputs, outputs), (groups, inputs, inputs)):
            raise ValueError("a Kronecker factor is not a stack of square matrices")

    @property
    @abstractmethod
    def bases(self) -> tuple[Tensor, Tensor]:
        """The eigenvectors on the side of the outputs, and on that of the inputs, as columns."""

    @abstractmethod
    def partial_traces(self) -> tuple[Tensor, Tensor]:
        """The matrix traced over the inputs, and over the outputs: Kronecker factors, up to their scale."""

    @property
    def shape(self) -> torch.Size:
        """``(G, outputs, inputs)``."""
        return torch.Size([len(self.outputs), self.outputs.shape[-1], self.inputs.shape[-1]])

    @property
    def size(self) -> int:
        return self.shape.numel()

    def rotate(self, rows: Tensor) -> Tensor:
        left, right = self.bases
        return (left.mT @ self.fold(rows) @ right).flatten(1)

    def unrotate(self, rows: Tensor) -> Tensor:
        left, right = self.bases
        return self.unfold(left @ rows.reshape(len(rows), *self.shape) @ right.mT)

    def fold(self, rows: Tensor) -> Tensor:
        """Flat vectors as matrices ``(n, G, outputs, inputs)``."""
        (groups, outputs, inputs), biases = self.shape, len(self.names) - 1
        weight, bias = rows.split([self.size - biases * groups * outputs, biases * groups * outputs], 1)
        if self.transposed:
            weight = weight.reshape(len(rows), groups, inputs - biases, outputs).mT
        else:
            weight = weight.reshape(len(rows), groups, outputs, inputs - biases)
        return torch.cat([weight, bias.reshape(len(rows), groups, outputs, 1)], 3) if biases else weight

    def unfold(self, matrices: Tensor) -> Tensor:
        """The inverse of `fold`."""
        biases = len(self.names) - 1
        weight, bias = matrices.split([self.shape[2] - biases, biases], 3)
        flat = (weight.mT if self.transposed else weight).flatten(1)
        return torch.cat([flat, bias.flatten(1)], 1) if biases else flat


@dataclass(frozen=True, eq=False)
class KroneckerBlock(LinearMapBlock):
    """The product of two positive semidefinite factors (Martens and Grosse, 2015).

    Damping is added to the product itself, not split between the factors.
    """

    kind = "kronecker"
    linear_in = "outputs"

    @kept
    def eigenvalues(self) -> Tensor:
        (left, _), (right, _) = self._eigen
        return (left[:, :, None] * right[:, None]).flatten()

    @property
    def bases(self) -> tuple[Tensor, Tensor]:
        return self._eigen[0][1], self._eigen[1][1]

    def diagonal(self) -> Tensor:
        left, right = (factor.diagonal(dim1=1, dim2=2) for factor in (self.outputs, self.inputs))
        return self.unfold((left[:, :, None] * right[:, None])[None])[0]

    def partial_traces(self) -> tuple[Tensor, Tensor]:
        return self.outputs * _traces(self.inputs), self.inputs * _traces(self.outputs)

    def apply(self, rows: Tensor) -> Tensor:
        return self.unfold(self.outputs @ self.fold(rows) @ self.inputs)

    def converted(self, factor: float, layout: Layout) -> Self:
        block = super().converted(factor, layout)
        if "_eigen" in vars(self) and block.inputs is self.inputs:  # scaling keeps the eigenvectors
            (values, vectors), inputs = self._eigen
            vars(block)["_eigen"] = [(values * factor, vectors), inputs]
        return block

    @kept
    def _eigen(self) -> list[tuple[Tensor, Tensor]]:
        pairs = map(eigenbasis, (self.outputs, self.inputs))
        return [(values.clamp_min(0).to(self.inputs), vectors.to(self.inputs)) for values, vectors in pairs]


@dataclass(frozen=True, eq=False)
class CorrectedBlock(LinearMapBlock):
    """Free eigenvalues in a Kronecker eigenbasis (George et al., 2018).

    Here ``outputs`` and ``inputs`` hold the factors' eigenvectors, and ``values`` is
    ``(G, outputs, inputs)``.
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
        return self.unfold((self.outputs.square() @ self.values @ self.inputs.square().mT)[None])[0]

    def partial_traces(self) -> tuple[Tensor, Tensor]:
        left, right = self.outputs * self.values.sum(2)[:, None], self.inputs * self.values.sum(1)[:, None]
        return left @ self.outputs.mT, right @ self.inputs.mT


def like_sum(blocks: Sequence[LinearMapBlock], weights: Sequence[float]) -> KroneckerBlock:
    """The one Kronecker product that has the partial traces of a weighted sum of blocks."""
    outputs, inputs = torch.zeros_like(blocks[0].outputs), torch.zeros_like(blocks[0].inputs)
    for block, weight in zip(blocks, weights, strict=True):
        for total, part in zip((outputs, inputs), block.partial_traces(), strict=True):
            total.add_(part, alpha=weight)
    traces = _traces(inputs)
    return KroneckerBlock(
        blocks[0].names, blocks[0].transposed, outputs, inputs / traces.where(traces > 0, 1)
    )


def _traces(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
