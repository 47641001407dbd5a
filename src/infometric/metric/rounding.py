"""Refuse the algebra of stored blocks where rounding has ruined it.

A Fisher matrix is usually singular. Rounding moves its zero eigenvalues by about ``eps`` times the largest,
and a solve divides by those plus the damping. With too little damping the result is noise, although its
residual is as small as ever.

A bound by the condition number would also refuse many right results, such as those of a matrix with exact
zeros or with parameters in very different units. So the error is estimated instead. The stored numbers and
the vector are rounded once more, at random, and a step of iterative refinement shows how far that moves the
solution.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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

_RESOLVED_ERROR = 0.05  # a `_spectrum_error` that shows that no damped eigenvalue is mostly noise
_SMALL_UNDERSTATEMENT = 1.1  # not worth the decomposition that `_spectrum_error` may need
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
    wide = to_float64(solution)
    round_again = _rounder(block, wide.device)
    squares = []
    for _ in range(_trials(block, rows.numel())):
        rounded = _replace_tensors(block, round_again)
        residual = round_again(rows) - rounded.apply(wide) - damping * wide
        correction = block.solve(cast_like(residual, rows), damping)
        squares.append(to_float64(correction).square().sum(1))
    return torch.stack(squares).mean(0).sqrt() * _understatement(block, damping)


def require_accurate(solution: Tensor, errors: Mapping[Block, Tensor], damping: float) -> None:
    """Raise a `SolveError` if the `solution_errors` of some blocks are too much for the whole solution."""
    if not errors or not solution.isfinite().all():  # for which the caller has an error of its own
        return
    table = torch.stack(list(errors.values())).nan_to_num(nan=torch.inf)
    if (table.norm(dim=0) > MAX_SOLUTION_ERROR * to_float64(solution.detach()).norm(dim=1)).any():
        raise _error(list(errors)[int(table.amax(1).argmax())], damping)


def require_resolved(block: Block, damping: float) -> None:
    """`require_accurate_spectrum` for one block by itself."""
    require_accurate_spectrum([block], damping)


def require_accurate_spectrum(blocks: Sequence[Block], damping: float) -> None:
    """Raise a `SolveError` if the root mean square of the damped eigenvalues' relative errors is too large.

    That is what a log-determinant and the distribution of a sample depend on.
    """
    errors = {
        block: _spectrum_error(block, damping) * _understatement(block, damping)
        for block in blocks
        if not is_ample(block, damping)
    }
    allowed = MAX_SOLUTION_ERROR * math.sqrt(sum(block.size for block in blocks))
    if not math.hypot(*errors.values()) <= allowed:
        raise _error(max(errors, key=errors.__getitem__), damping)


def _understatement(block: Block, damping: float) -> float:
    """How much too small an error may be, if it was divided by noise in place of the damping."""
    factor = 1 + _NOISE_EIGENVALUE * _trace_rounding(block) / damping if damping else math.inf
    if factor < _SMALL_UNDERSTATEMENT:
        return factor
    return 1.0 if _spectrum_error(block, damping) <= _RESOLVED_ERROR else factor


@torch.no_grad()
def _spectrum_error(block: Block, damping: float) -> float:
    """The Frobenius norm of ``A^-1/2 E A^-1/2``, for the damped matrix ``A`` and its rounding error ``E``.

    It is at least the relative error of any eigenvalue, and does not depend on the parameters' units.
    """
    if damping not in block.spectrum_errors:
        noise = block.diagonal().new_empty(_trials(block, block.size), block.size)
        draws = block.sample(noise.normal_(generator=keyed_generator(noise.device, 0)), damping)
        wide = to_float64(draws)

        round_again = _rounder(block, wide.device)
        products = torch.cat([_replace_tensors(block, round_again).apply(draw) for draw in wide.split(1)])
        changes = products - _replace_tensors(block, to_float64).apply(wide)
        squares = (changes * to_float64(block.solve(cast_like(changes, draws), damping))).sum(1)
        block.spectrum_errors[damping] = float(squares.mean().abs().sqrt())
    return block.spectrum_errors[damping]


def _rounder(block: Block, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that gives a tensor in float64, with new random errors as large as the block's own."""
    generator = keyed_generator(device, 1)
    epsilon = _ROUNDINGS * torch.finfo(block.computed_dtype).eps

    def round_again(tensor: Tensor) -> Tensor:
        tensor = to_float64(tensor)
        relative_errors = torch.empty_like(tensor).uniform_(-epsilon, epsilon, generator=generator)
        return relative_errors.mul_(tensor).add_(tensor)

    return round_again


def _replace_tensors(block: Block, function: Callable[[Tensor], Tensor]) -> Block:
    tensors = {name: function(tensor) for name, tensor in block.tensors.items()}
    return replace(block, **tensors)  # type: ignore[arg-type]


def _trials(block: Block, vector_elements: int) -> int:
    elements = vector_elements + sum(tensor.numel() for tensor in block.tensors.values())
    return max(1, min(_MAX_TRIALS, _TRIAL_ELEMENTS // elements))


def _trace_rounding(block: Block) -> float:
    return torch.finfo(block.computed_dtype).eps * block.absolute_trace


def _error(block: Block, damping: float) -> SolveError:
    subject = f"The metric's block of {abridge(block.names, most=2)}"
    enough = 1.1 * _AMPLE_DAMPING * _trace_rounding(block)
    return ruined_error(subject, damping, block.computed_dtype, enough)
