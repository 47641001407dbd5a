"""Exact damped solves, in the space of the parameters or of the examples, whichever is smaller.

The metric is ``J^T J``, where the N rows of ``J`` are the gradients of all examples' backward passes. With
fewer rows than the P parameters, it is cheaper to keep ``J`` and factorise ``J J^T``, which is ``(N, N)``.
"""

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.numerics import to_float64
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.checks import require_finite
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import Operator

_REFINEMENT_STEPS = 3  # how often `invert_low_rank` moves more of its remainder into J^T a


class RowAccumulator(Accumulator):
    """Keeps up to ``max_rows`` gradients as the rows of ``J``, instead of summing their outer products."""

    def __init__(self, layout: Layout, max_rows: int) -> None:
        super().__init__(layout)
        require_memory(
            3 * max_rows * layout.size * layout.dtype.itemsize,
            layout.device,
            f"an exact solve with {max_rows:,} gradients of {layout.size:,} parameters",
            'Use structure="kfac", or observe fewer examples.',
        )
        self._rows = torch.empty(max_rows, layout.size, dtype=layout.dtype, device=layout.device)
        self._filled = 0

    def update(self, chunk: GradientChunk) -> None:
        for rows in chunk.rows(self.layout):
            self._rows[self._filled : self._filled + len(rows)] = rows
            self._filled += len(rows)

    def finalize(self, provenance: Provenance) -> Metric:
        # Scaled so that J^T J is a mean over the examples.
        rows = self._rows[: self._filled] * self.example_count**-0.5
        block = LowRankBlock(tuple(self.layout.shapes), left=rows, right=rows)
        require_finite(block.diagonal(), "The metric", "Rescale the inputs, or use float64.")
        return BlockDiagonal("sampled", [block], self.layout, provenance)


def invert_dense(matrix: Tensor, damping: float) -> Operator:
    """Multiplication of rows by ``(matrix + damping Id)^-1``, computed in float64."""
    solve, _ = _damped_cholesky(to_float64(matrix), damping)
    return lambda rows: solve(to_float64(rows)).to(rows)


def invert_low_rank(jacobian: Tensor, damping: float) -> Operator:
    """Multiplication of rows by ``(J^T J + damping Id)^-1`` for a ``jacobian (N, P)``, computed in float64.

    With ``K = J J^T + damping Id``, Woodbury's identity solves for a gradient ``g`` as

        (g - J^T K^-1 J g) / damping,

    which divides a difference, and its rounding error, by the damping. So ``g`` is first split into ``J^T a``
    and a small remainder. The solution for ``J^T a`` is ``J^T K^-1 a``, which subtracts nothing, and only the
    remainder goes through Woodbury's identity.
    """
    jacobian = to_float64(jacobian)
    solve_kernel, damping = _damped_cholesky(jacobian @ jacobian.T, damping)

    def solve(rows: Tensor) -> Tensor:
        remainder = to_float64(rows)
        coefficients = jacobian.new_zeros(len(rows), len(jacobian))  # the a of the docstring
        for _ in range(_REFINEMENT_STEPS):
            increment = solve_kernel(remainder @ jacobian.T)
            remainder = remainder - increment @ jacobian
            coefficients = coefficients + increment

        row_weights = solve_kernel(coefficients) - solve_kernel(remainder @ jacobian.T) / damping
        return (row_weights @ jacobian + remainder / damping).to(rows)

    return solve


def _damped_cholesky(matrix: Tensor, damping: float) -> tuple[Operator, float]:
    """Multiplication of rows by ``(matrix + damping Id)^-1``, and the damping that it uses.

    If rounding has left the matrix indefinite, the damping is raised until the factorisation succeeds.
    """
    while True:
        damped = matrix.clone()
        damped.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
        damping *= 10

    def solve(rows: Tensor) -> Tensor:
        return torch.cholesky_solve(rows.T, factor).T

    return solve, damping
