"""Stand-ins for a damped metric's inverse that are cheap enough for every step of an optimizer."""

import torch
from torch import Tensor

from infometric.core.random import keyed_generator
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block
from infometric.metric.kronecker import KroneckerBlock
from infometric.metric.solvers import ConjugateGradients, Operator

_PRODUCTS = 50  # the most that a step spends on a matrix-free metric
_RESIDUAL = 1e-3  # where it stops sooner
_SKETCHED_FROM = 256  # features; a smaller factor is inverted whole
_SKETCH = 8  # a sketch keeps one eigenvector in so many


def preconditioner(metric: Metric, damping: float) -> Operator:
    """A positive definite stand-in for ``(G + damping Id)^-1`` that is cheap to apply again."""
    if not isinstance(metric, BlockDiagonal):
        return lambda rows: _truncated_solve(metric, rows, damping)
    inverses = {block: _invert(block, damping) for block in metric.blocks}
    return lambda rows: metric.blockwise(rows, lambda block, own: inverses[block](own))


def _invert(block: Block, damping: float) -> Operator:
    if not isinstance(block, KroneckerBlock):
        return lambda rows: block.solve(rows, damping)
    # Sharing the damping between the factors (Martens and Grosse, 2015) lets each be inverted alone.
    left, right = (f.diagonal(dim1=1, dim2=2).double().mean(1) for f in (block.outputs, block.inputs))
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
    values, turn = torch.linalg.eigh(basis.mT @ factors @ basis / scales)
    level = (size - values.sum(1, keepdim=True)) / (size - rank)
    if not ((values[:, :1] <= 1.5 * level) & (level > 1e-3)).all():
        return None
    basis = basis @ turn
    back = (level / values - 1)[..., None] * basis.mT
    return lambda matrices: torch.baddbmm(matrices, matrices @ basis, back).div_(level[..., None] * scales)


def _truncated_solve(metric: Metric, rows: Tensor, damping: float) -> Tensor:
    """Conjugate gradients from zero, whose every iterate is a direction of descent."""
    size, value = rows.double().norm().to(rows), torch.zeros_like(rows)
    scales = metric.layout.flatten(metric.diagonal()) + damping
    solver = ConjugateGradients(precondition=lambda rows: rows / scales)
    solver.descend(
        lambda rows: (metric @ rows.T).T + damping * rows, value, rows / size, _RESIDUAL, _PRODUCTS
    )
    return value.mul_(size)
