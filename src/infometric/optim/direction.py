"""From a gradient to a direction: exactly, or by a stand-in that is cheap enough for every step."""

import math
from collections.abc import Mapping
from functools import partial
from typing import overload

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import norm, to_float64
from infometric.core.random import keyed_generator
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DenseBlock, eigenbasis
from infometric.metric.kronecker import KroneckerBlock
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import ConjugateGradients, Operator, SolveError, as_amount, require_finite
from infometric.metric.vectors import Vector, Vectors
from infometric.optim.exact import invert_matrix, invert_rows

_PRODUCTS = 50  # the most that a step spends on a matrix-free metric
_RESIDUAL = 1e-3  # where it stops sooner
_SKETCHED_FROM = 256  # features; a smaller factor is inverted whole
_SKETCH = 8  # a sketch keeps one eigenvector in so many


@overload
def natural_direction(metric: Metric, gradient: Tensor, *, relative_damping: float = ...) -> Tensor: ...
@overload
def natural_direction(
    metric: Metric, gradient: Mapping[str, Tensor], *, relative_damping: float = ...
) -> dict[str, Tensor]: ...
def natural_direction(metric: Metric, gradient: Vector, *, relative_damping: float = 1e-3) -> Vector:
    """The natural gradient ``(G + damping Id)^-1 gradient``. Subtract it to lower a loss.

    Args:
        metric: ``G``, from `fisher`, `energetic` or `from_scores`.
        gradient: A flat tensor, or a tensor for each name. The result has the same form.
        relative_damping: The damping over the mean eigenvalue of ``G``, so that the units of a distance
            do not matter. Zero gives the pseudo-inverse of Thomas et al., for which a matrix-free
            metric must fit in memory.

    Example:
        >>> import torch, infometric as im
        >>> info = im.from_scores(torch.tensor([[2.0, 0.0]]))
        >>> im.optim.natural_direction(info, torch.ones(2), relative_damping=0)
        tensor([0.2500, 0.0000])
    """
    if not isinstance(metric, Metric):
        raise ArgumentError(f"metric is a {type(metric).__name__}.\nGive a result of im.fisher or its like.")
    if as_amount("relative_damping", relative_damping):
        if (scale := mean_eigenvalue(metric)) <= 0:
            raise SolveError(
                f"The metric's mean eigenvalue is {scale:.3g}, so there is nothing for the damping to be "
                "relative to.\nUse outcomes that differ and leave out unbiased=True, or call "
                "metric.solve(gradient, damping=...)."
            )
        return metric.solve(gradient, damping=relative_damping * scale)
    vectors = Vectors(metric.layout, gradient)
    rows = require_finite(vectors.rows(), "The gradient", "Check the loss.")
    solve = partial(_pseudo_solve, examples=metric.examples)
    if isinstance(metric, BlockDiagonal):
        return vectors.restore(metric.blockwise(rows, solve))
    return vectors.restore(solve(DenseBlock(tuple(metric.layout.shapes), metric.to_dense()), rows))


def mean_eigenvalue(metric: Metric) -> float:
    """What damping is relative to."""
    return sum(float(part.sum()) for part in metric.diagonal().values()) / metric.layout.size


def _pseudo_solve(block: Block, rows: Tensor, examples: int) -> Tensor:
    values, noise = block.eigenvalues, 0 if block.kind == "diagonal" else _rounding(block, examples)
    return block.unrotate(block.rotate(rows) / values.where(values.abs() > noise, torch.inf))


def _rounding(block: Block, examples: int) -> float:
    """What may have become of an eigenvalue of zero. The error of a sum can grow with the root of its terms.

    Below float64 so much caution would cost real eigenvalues, so a negative one must show the need.
    """
    least = 8 * torch.finfo(block.eigenvalues.dtype).eps * norm(block.eigenvalues)
    most = least * math.sqrt(max(examples, 1))
    if block.eigenvalues.dtype == torch.float64:
        return most
    lowest = (
        float(torch.linalg.eigvalsh(to_float64(block.matrix))[0]) if isinstance(block, DenseBlock) else 0.0
    )
    return min(max(-16 * lowest, least), most)


def preconditioner(metric: Metric, damping: float) -> Operator:
    """A positive definite stand-in for ``(G + damping Id)^-1`` that is cheap to apply again."""
    if not isinstance(metric, BlockDiagonal):
        return lambda rows: _truncated_solve(metric, rows, damping)
    inverses = {block: _invert(block, damping) for block in metric.blocks}
    return lambda rows: metric.blockwise(rows, lambda block, own: inverses[block](own))


def _invert(block: Block, damping: float) -> Operator:
    if isinstance(block, DenseBlock):
        return invert_matrix(block.matrix, damping)
    if isinstance(block, LowRankBlock):
        return invert_rows(block.left, damping)
    if not isinstance(block, KroneckerBlock):
        return lambda rows: block.solve(rows, damping)
    # Sharing the damping between the factors (Martens and Grosse, 2015) lets each be inverted alone.
    left, right = (to_float64(f.diagonal(dim1=1, dim2=2)).mean(1) for f in (block.outputs, block.inputs))
    balance = torch.where(left * right > 0, left / right, 1).sqrt()
    outputs = _invert_factor(block.outputs, damping**0.5 * balance)
    inputs = _invert_factor(block.inputs, damping**0.5 / balance)
    return lambda rows: block.unfold(inputs(outputs(block.fold(rows)[0].mT).mT)[None])


def _invert_factor(factors: Tensor, shifts: Tensor) -> Operator:
    """Multiplication from the right by ``(factor + shift Id)^-1``, for factors ``(G, n, n)``."""
    shifted = factors.clone()
    diagonal = shifted.diagonal(dim1=1, dim2=2)
    rounding = 8 * torch.finfo(factors.dtype).eps * diagonal.sum(1)
    diagonal += shifts.to(rounding).maximum(rounding)[:, None]
    if shifted.shape[-1] >= _SKETCHED_FROM and (sketched := _sketch(shifted)):
        return sketched
    inverses = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
    return lambda matrices: matrices @ inverses


def _sketch(factors: Tensor) -> Operator | None:
    """Invert the leading eigenvalues alone, if damping has levelled the others; they then get their mean.

    That takes a quarter of the arithmetic of each step.
    """
    groups, size, _ = factors.shape
    rank, random = size // _SKETCH, keyed_generator(factors.device, 0)
    basis = torch.randn(groups, size, rank, generator=random, dtype=factors.dtype, device=factors.device)
    scales = factors.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    for _ in range(2):
        basis = torch.linalg.qr(factors @ basis / scales).Q
    values, turn = (part.to(basis) for part in eigenbasis(basis.mT @ factors @ basis / scales))
    level = (size - values.sum(1, keepdim=True)) / (size - rank)
    if not ((values[:, :1] <= 1.5 * level) & (level > 1e-3)).all():
        return None
    basis = basis @ turn
    back = (level / values - 1)[..., None] * basis.mT
    return lambda matrices: torch.baddbmm(matrices, matrices @ basis, back).div_(level[..., None] * scales)


def _truncated_solve(metric: Metric, rows: Tensor, damping: float) -> Tensor:
    """Conjugate gradients from zero, whose every iterate is a direction of descent."""
    size, value = to_float64(rows).norm().to(rows), torch.zeros_like(rows)
    scales = metric.layout.flatten(metric.diagonal()) + damping
    solver = ConjugateGradients(precondition=lambda rows: rows / scales)
    solver.descend(
        lambda rows: (metric @ rows.T).T + damping * rows, value, rows / size, _RESIDUAL, _PRODUCTS
    )
    return value.mul_(size)
