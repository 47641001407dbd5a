"""`natural_direction`: the natural gradient for a metric that has already been computed."""

import math
from collections.abc import Mapping
from functools import partial
from typing import overload

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import norm, to_float64
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DenseBlock
from infometric.metric.checks import as_nonnegative, require_finite
from infometric.metric.solvers import SolveError
from infometric.metric.vectors import Vector, Vectors


@overload
def natural_direction(metric: Metric, gradient: Tensor, *, relative_damping: float = ...) -> Tensor: ...
@overload
def natural_direction(
    metric: Metric, gradient: Mapping[str, Tensor], *, relative_damping: float = ...
) -> dict[str, Tensor]: ...
def natural_direction(metric: Metric, gradient: Vector, *, relative_damping: float = 1e-3) -> Vector:
    """The natural gradient: the direction that changes a loss fastest for a small change in the predictions.

        direction = (G + damping Id)^-1 gradient

    Subtract a multiple of it from the parameters to lower the loss. `NaturalGradient` does that for you, and
    also chooses the step's length.

    Args:
        metric: ``G``, from `fisher`, `energetic` or `from_scores`.
        gradient: The loss's gradient: a flat tensor, or a tensor for each parameter's name. The result has
            the same form.
        relative_damping: The damping as a multiple of the mean eigenvalue of ``G``, so that the units of a
            distance do not matter. Zero gives ``pinv(G) gradient``, as in Thomas et al. (2016); a matrix-free
            metric must then fit in memory as a dense matrix.

    Example:
        >>> import torch, infometric as im
        >>> info = im.from_scores(torch.tensor([[2.0, 0.0]]))
        >>> im.optim.natural_direction(info, torch.ones(2), relative_damping=0)
        tensor([0.2500, 0.0000])
    """
    if not isinstance(metric, Metric):
        raise ArgumentError(f"metric is a {type(metric).__name__}.\nGive a result of im.fisher or its like.")
    if as_nonnegative("relative_damping", relative_damping) == 0:
        return _pseudo_inverse_direction(metric, gradient)

    scale = mean_eigenvalue(metric)
    if scale <= 0:
        raise SolveError(
            f"The metric's mean eigenvalue is {scale:.3g}, so there is nothing for the damping to be "
            "relative to.\nUse outcomes that differ and leave out unbiased=True, or call "
            "metric.solve(gradient, damping=...)."
        )
    return metric.solve(gradient, damping=relative_damping * scale)


def mean_eigenvalue(metric: Metric) -> float:
    """The metric's trace over its size, which is the unit of a relative damping."""
    trace = sum(float(diagonal.sum()) for diagonal in metric.diagonal().values())
    return trace / metric.layout.size


def _pseudo_inverse_direction(metric: Metric, gradient: Vector) -> Vector:
    vectors = Vectors(metric.layout, gradient)
    rows = require_finite(vectors.rows(), "The gradient", "Check the loss.")
    solve = partial(_apply_pseudo_inverse, examples=metric.examples)
    if isinstance(metric, BlockDiagonal):
        return vectors.restore(metric.blockwise(rows, solve))

    dense = DenseBlock(tuple(metric.layout.shapes), metric.to_dense())
    return vectors.restore(solve(dense, rows))


def _apply_pseudo_inverse(block: Block, rows: Tensor, examples: int) -> Tensor:
    """Multiply each row by the pseudo-inverse of a block that is a mean over some ``examples``."""
    eigenvalues = block.eigenvalues
    threshold = 0 if block.kind == "diagonal" else _zero_threshold(block, examples)
    divisors = eigenvalues.where(eigenvalues.abs() > threshold, torch.inf)
    return block.unrotate(block.rotate(rows) / divisors)


def _zero_threshold(block: Block, examples: int) -> float:
    """The size up to which an eigenvalue may be a rounding error of zero.

    The rounding error of a sum can grow with the square root of the number of its terms. In float64 we allow
    for all of that. In a narrower dtype so much caution would discard real eigenvalues, so the threshold
    rises only as far as a negative eigenvalue shows the rounding to have gone.
    """
    dtype = block.eigenvalues.dtype
    one_term_error = 8 * torch.finfo(dtype).eps * norm(block.eigenvalues)
    worst_error = one_term_error * math.sqrt(max(examples, 1))
    if dtype == torch.float64:
        return worst_error

    lowest_eigenvalue = 0.0
    if isinstance(block, DenseBlock):
        lowest_eigenvalue = float(torch.linalg.eigvalsh(to_float64(block.matrix))[0])
    observed_error = max(-16 * lowest_eigenvalue, one_term_error)
    return min(observed_error, worst_error)
