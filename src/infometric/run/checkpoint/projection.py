"""Reduce a tensor of any size to a few numbers, which unlike a hash can be compared up to rounding."""

import math
from collections.abc import Iterable, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import upcast
from infometric.core.precision import full_float32
from infometric.core.random import keyed_generator


class Projection(TypedDict):
    """A random projection ``L^T X R`` of a matrix ``X``, as values that JSON can hold.

    The elements of ``L`` and ``R`` are independent with variance 1. So the root mean square of the
    difference of two projections estimates the Frobenius norm of the difference of their matrices.

    Attributes:
        shape: The shape of the tensor that ``X`` was made from.
        norm: The Frobenius norm of ``X``.
        values: The elements of the projection.
    """

    shape: list[int]
    norm: float
    values: list[float]


def project(tensor: Tensor, width: int, key: int = 0) -> Projection:
    """Project a tensor, as a matrix whose columns are its last axis, to ``width`` x ``width`` numbers."""
    if not tensor.numel():
        return project_blocks([], tensor.shape, width, key)
    matrix = torch.atleast_2d(tensor.detach()).flatten(0, -2)
    rows_per_block = max(1, tile_size(matrix.device) // matrix.shape[1])
    return project_blocks(matrix.split(rows_per_block), tensor.shape, width, key)


def project_blocks(blocks: Iterable[Tensor], shape: Sequence[int], width: int, key: int = 0) -> Projection:
    """Project a matrix that comes as blocks of rows. How it is split makes no difference.

    Elements that are not finite count as zero. ``key`` selects the random coefficients.
    """
    generator = keyed_generator(torch.device("cpu"), key)
    total = torch.zeros(width, width, dtype=torch.float64, device="cpu")
    squared_norm = 0.0
    right = None
    with full_float32(convolutions=False):
        for block in blocks:
            block = upcast(block) if block.is_floating_point() else block.float()
            block = block.nan_to_num(nan=0, posinf=0, neginf=0)
            if right is None:
                right = random_coefficients((block.shape[1], width), generator).to(block)
            left = random_coefficients((len(block), width), generator).to(block)
            total += (left.T @ (block @ right)).cpu()
            squared_norm += float(block.square_().sum())
    return Projection(shape=list(shape), norm=math.sqrt(squared_norm), values=total.flatten().tolist())


def distance(first: Projection, second: Projection) -> float:
    """An estimate of the norm of the difference of the two tensors; infinite if their shapes differ."""
    if first["shape"] != second["shape"]:
        return math.inf
    return math.dist(first["values"], second["values"]) / math.sqrt(len(first["values"]))


def random_coefficients(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform draws of mean 0 and variance 1. They are made on the CPU, as GPUs differ in their streams."""
    draws = torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
    return (draws - 0.5) * math.sqrt(12)
