"""From a gradient to a direction: accurately for those who ask, and quickly for the optimizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import overload

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.vectors import Vector, Vectors
from infometric.structures.blocks import Block, DenseBlock
from infometric.structures.kronecker import KroneckerBlock
from infometric.structures.metric import Metric
from infometric.structures.solvers import ConjugateGradients, Operator, as_amount, require_finite
from infometric.structures.stored import BlockDiagonal

_PRODUCTS = 50  # the most that a step spends on a matrix-free metric
_RESIDUAL = 1e-3  # where it stops sooner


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
        return metric.solve(gradient, damping=relative_damping * mean_eigenvalue(metric))
    vectors = Vectors(metric.layout, gradient)
    rows = require_finite(vectors.rows(), "The gradient", "Check the loss.")
    if isinstance(metric, BlockDiagonal):
        return vectors.restore(metric._blockwise(rows, _pseudo_solve))
    return vectors.restore(_pseudo_solve(DenseBlock(tuple(metric.layout.shapes), metric.to_dense()), rows))


def mean_eigenvalue(metric: Metric) -> float:
    """What damping is relative to."""
    return sum(float(part.sum()) for part in metric.diagonal().values()) / metric.layout.size


def preconditioner(metric: Metric, damping: float) -> Operator:
    """A positive definite stand-in for ``(G + damping Id)^-1`` that is cheap to apply again."""
    if not isinstance(metric, BlockDiagonal):
        return lambda rows: _truncated_solve(metric, rows, damping)
    inverses = {block: _invert(block, damping) for block in metric.blocks}
    return lambda rows: metric._blockwise(rows, lambda block, own: inverses[block](own))


def _pseudo_solve(block: Block, rows: Tensor) -> Tensor:
    values = block.eigenvalues
    noise = 0 if block.kind == "diagonal" else 8 * torch.finfo(values.dtype).eps * values.double().norm()
    return block.unrotate(block.rotate(rows) / values.where(values.abs() > noise, torch.inf))


def _invert(block: Block, damping: float) -> Operator:
    if isinstance(block, KroneckerBlock):
        # Sharing the damping between the factors (Martens and Grosse, 2015, section 6.3) needs no
        # eigenvectors, and halves the products of each step.
        left, right = (f.diagonal(dim1=1, dim2=2).double().mean(1) for f in (block.outputs, block.inputs))
        balance = torch.where(left * right > 0, left / right, 1).sqrt()
        outputs = _shifted_inverse(block.outputs, damping**0.5 * balance)
        return replace(
            block, outputs=outputs, inputs=_shifted_inverse(block.inputs, damping**0.5 / balance)
        ).apply
    return lambda rows: block.solve(rows, damping)


def _shifted_inverse(factors: Tensor, shifts: Tensor) -> Tensor:
    """``(factor + shift Id)^-1`` for each group, with no shift so small that rounding could undo it."""
    shifted = factors.clone()
    diagonal = shifted.diagonal(dim1=1, dim2=2)
    floor = 8 * torch.finfo(factors.dtype).eps * diagonal.sum(1)
    diagonal += shifts.to(floor).maximum(floor)[:, None]
    return torch.cholesky_inverse(torch.linalg.cholesky(shifted))


def _truncated_solve(metric: Metric, rows: Tensor, damping: float) -> Tensor:
    """Conjugate gradients from zero, whose every iterate is a direction of descent."""
    size, value = rows.double().norm().to(rows), torch.zeros_like(rows)
    scales = metric.layout.flatten(metric.diagonal()) + damping
    solver = ConjugateGradients(precondition=lambda rows: rows / scales)
    solver._descend(
        lambda rows: (metric @ rows.T).T + damping * rows, value, rows / size, _RESIDUAL, _PRODUCTS
    )
    return value * size
