"""Refuse the algebra of a stored block where rounding has ruined it.

A Fisher matrix is usually singular. Rounding moves its zero eigenvalues by about ``eps`` times the largest,
and a solve divides by those plus the damping. With too little damping the result is noise, although its
residual is as small as ever.

A bound by the condition number would also refuse many right results, such as those of a matrix with exact
zeros or with parameters in very different units. So the error is estimated instead, as iterative refinement
does. The residual ``v - (G + damping Id) x``, formed in the precision of the matrix, has the rounding errors
that the matrix and ``v`` have. Solving for it gives a vector of the size of the error in ``x``.
"""

from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.layout import abridge
from infometric.core.numerics import to_float64
from infometric.core.random import keyed_generator
from infometric.metric.blocks import Block
from infometric.metric.solvers import MAX_SOLUTION_ERROR, ruined_error

_AMPLE_EPSILONS = 200  # a damping of this many times the trace's rounding error needs no check
_MAX_EIGENVALUE_ERROR = 0.05  # relative, of the smallest damped eigenvalues

# One estimate can be small by chance if few eigenvalues are, so a small block gets several.
_MAX_TRIALS = 16
_TRIAL_ELEMENTS = 2**16


def checked_solve(block: Block, rows: Tensor, damping: float) -> Tensor:
    """`Block.solve`, which raises a `SolveError` in place of a solution that is mostly rounding error."""
    solution = block.solve(rows, damping)
    if not _is_ample(block, damping):
        require_resolved(block, damping)
        if solution.isfinite().all() and not _error_of(block, rows, solution, damping) <= MAX_SOLUTION_ERROR:
            raise _error(block, damping)
    return solution


@torch.no_grad()
def require_resolved(block: Block, damping: float) -> None:
    """Raise a `SolveError` unless the smallest eigenvalues of the damped block are more than rounding error.

    They dominate the solutions for random vectors. Those are drawn and measured in units in which the
    diagonal is one, so that a parameter without information cannot hide the others.
    """
    if _is_ample(block, damping) or damping in block.resolved_dampings:
        return

    scales = (block.diagonal().abs() + damping).sqrt()
    noise = scales.new_empty(_trials(block.size), block.size)
    rows = noise.normal_(generator=keyed_generator(scales.device, 0)).mul_(scales)
    solution = block.solve(rows, damping)
    errors = _correction(block, rows, solution, damping)
    if not to_float64(errors * scales).norm() <= _MAX_EIGENVALUE_ERROR * to_float64(solution * scales).norm():
        raise _error(block, damping)
    block.resolved_dampings.add(damping)


def _is_ample(block: Block, damping: float) -> bool:
    return block.is_diagonal or not block.size or damping > _ample_damping(block)


def _ample_damping(block: Block) -> float:
    return _AMPLE_EPSILONS * torch.finfo(block.computed_dtype).eps * block.absolute_trace


def _correction(block: Block, rows: Tensor, solution: Tensor, damping: float) -> Tensor:
    """The step of iterative refinement for each row."""
    dtype = block.computed_dtype
    as_computed = replace(block, **{name: tensor.to(dtype) for name, tensor in block.tensors.items()})  # type: ignore[arg-type]
    residual = rows - as_computed.apply(solution.to(dtype)) - damping * solution
    return block.solve(residual, damping)


@torch.no_grad()
def _error_of(block: Block, rows: Tensor, solution: Tensor, damping: float) -> float:
    """The largest relative error of the rows of a ``solution``. Each multiple of them rounds differently."""
    trials = _trials(rows.numel())
    factors = torch.arange(trials, dtype=rows.dtype, device=rows.device).mul_(-0.137 / trials).add_(1)
    rows, multiples = ((factors[:, None, None] * tensor).flatten(0, 1) for tensor in (rows, solution))

    squared_errors = to_float64(_correction(block, rows, multiples, damping)).square().sum(1)
    errors = squared_errors.view(trials, -1).mean(0).sqrt()
    return float((errors / to_float64(solution).norm(dim=1)).where(errors != 0, 0).max())


def _trials(elements: int) -> int:
    return max(1, min(_MAX_TRIALS, _TRIAL_ELEMENTS // elements))


def _error(block: Block, damping: float) -> Exception:
    subject = f"The metric's block of {abridge(block.names, most=2)}"
    return ruined_error(subject, damping, block.computed_dtype, enough=1.1 * _ample_damping(block))
