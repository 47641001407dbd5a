"""From a gradient to a direction, for those who write their own loop."""

from collections.abc import Mapping
from typing import overload

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DenseBlock
from infometric.metric.solvers import SolveError, as_amount, require_finite
from infometric.metric.vectors import Vector, Vectors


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
    if isinstance(metric, BlockDiagonal):
        return vectors.restore(metric.blockwise(rows, _pseudo_solve))
    return vectors.restore(_pseudo_solve(DenseBlock(tuple(metric.layout.shapes), metric.to_dense()), rows))


def mean_eigenvalue(metric: Metric) -> float:
    """What damping is relative to."""
    return sum(float(part.sum()) for part in metric.diagonal().values()) / metric.layout.size


def _pseudo_solve(block: Block, rows: Tensor) -> Tensor:
    values = block.eigenvalues
    noise = 0 if block.kind == "diagonal" else 8 * torch.finfo(values.dtype).eps * values.double().norm()
    return block.unrotate(block.rotate(rows) / values.where(values.abs() > noise, torch.inf))
