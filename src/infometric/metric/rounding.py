"""Refuse the algebra of stored blocks where rounding has ruined it.

A Fisher matrix is usually singular. Rounding moves its zero eigenvalues by about ``eps`` times the largest,
and a solve divides by those plus the damping. With too little damping the result is noise, although its
residual is as small as ever.

A bound by the condition number would also refuse many right results, such as those of a matrix with exact
zeros or with parameters in very different units. So the error is estimated instead. The stored numbers and
the vector are rounded once more, at random, and a step of iterative refinement shows how far that moves the
solution.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.layout import abridge
from infometric.core.numerics import cast_like, to_float64
from infometric.core.random import keyed_generator
from infometric.metric.blocks import Block
from infometric.metric.solvers import MAX_SOLUTION_ERROR, SolveError, ruined_error

# In units of the rounding error of a block's trace:
_AMPLE_DAMPING = 200  # a damping that needs no check
_NOISE_EIGENVALUE = 0.05  # what rounding makes of a zero eigenvalue

_ROUNDINGS = 2  # a stored number is a sum, and has the error of more than one rounding

# One estimate can be small by chance if few eigenvalues are, so a small block gets several.
_MAX_TRIALS = 8
_TRIAL_ELEMENTS = 2**16


def is_ample(block: Block, damping: float) -> bool:
    """Whether the damping is so large that rounding cannot matter."""
    return block.is_diagonal or not block.size or damping > _AMPLE_DAMPING * _trace_rounding(block)


@torch.no_grad()
def solution_errors(block: Block, rows: Tensor, solution: Tensor, damping: float) -> Tensor:
    """The norm of the rounding error in each row of a block's ``solution``, ``(n,)``."""
    errors = _errors(block, rows, solution, damping, scales=1.0)
    if _is_resolved(block, damping):
        return errors
    # The error has been divided by eigenvalues that are noise, where the true divisor may be the damping.
    return errors * (damping + _NOISE_EIGENVALUE * _trace_rounding(block)) / damping


def require_accurate(solution: Tensor, errors: Mapping[Block, Tensor], damping: float) -> None:
    """Raise a `SolveError` if the `solution_errors` of some blocks are too much for the whole solution."""
    if not errors or not solution.isfinite().all():  # for which the caller has an error of its own
        return
    table = torch.stack(list(errors.values())).nan_to_num(nan=torch.inf)
    if (table.norm(dim=0) > MAX_SOLUTION_ERROR * to_float64(solution.detach()).norm(dim=1)).any():
        raise _error(list(errors)[int(table.amax(1).argmax())], damping)


def require_resolved(block: Block, damping: float) -> None:
    """Raise a `SolveError` unless the smallest damped eigenvalues are more than rounding error."""
    if not (is_ample(block, damping) or _is_resolved(block, damping)):
        raise _error(block, damping)


@torch.no_grad()
def _is_resolved(block: Block, damping: float) -> bool:
    """Whether solutions for random vectors, which the smallest eigenvalues dominate, are accurate.

    They are drawn and measured in units in which the diagonal is one, so that a parameter without
    information cannot hide the others.
    """
    if damping not in block.is_resolved:
        scales = (block.diagonal().abs() + damping).sqrt()
        noise = scales.new_empty(_trials(block.size), block.size)
        rows = noise.normal_(generator=keyed_generator(scales.device, 0)).mul_(scales)
        solution = block.solve(rows, damping)
        error = _errors(block, rows, solution, damping, scales).norm()
        size = to_float64(solution * scales).norm()
        block.is_resolved[damping] = bool(error <= MAX_SOLUTION_ERROR * size)
    return block.is_resolved[damping]


def _errors(block: Block, rows: Tensor, solution: Tensor, damping: float, scales: Tensor | float) -> Tensor:
    """The norms ``(n,)`` of the errors of a ``solution`` times ``scales``: a root mean square over trials."""
    wide = to_float64(solution)
    generator = keyed_generator(wide.device, 1)
    epsilon = _ROUNDINGS * torch.finfo(block.computed_dtype).eps

    def round_again(tensor: Tensor) -> Tensor:
        tensor = to_float64(tensor)
        relative_errors = torch.empty_like(tensor).uniform_(-epsilon, epsilon, generator=generator)
        return relative_errors.mul_(tensor).add_(tensor)

    squares = []
    for _ in range(_trials(rows.numel() + sum(tensor.numel() for tensor in block.tensors.values()))):
        tensors = {name: round_again(tensor) for name, tensor in block.tensors.items()}
        residual = round_again(rows) - replace(block, **tensors).apply(wide) - damping * wide  # type: ignore[arg-type]
        correction = block.solve(cast_like(residual, rows), damping)
        squares.append(to_float64(correction * scales).square().sum(1))
    return torch.stack(squares).mean(0).sqrt()


def _trials(elements: int) -> int:
    return max(1, min(_MAX_TRIALS, _TRIAL_ELEMENTS // elements))


def _trace_rounding(block: Block) -> float:
    return torch.finfo(block.computed_dtype).eps * block.absolute_trace


def _error(block: Block, damping: float) -> SolveError:
    subject = f"The metric's block of {abridge(block.names, most=2)}"
    enough = 1.1 * _AMPLE_DAMPING * _trace_rounding(block)
    return ruined_error(subject, damping, block.computed_dtype, enough)
