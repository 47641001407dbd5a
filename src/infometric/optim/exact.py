"""Exact solves, in the space of the parameters or of the examples, whichever is smaller."""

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
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import Operator, require_finite

_REFINEMENTS = 3


class RowAccumulator(Accumulator):
    """Keeps the gradients themselves, of which there will be at most ``count``."""

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        require_memory(
            3 * count * layout.size * layout.dtype.itemsize,
            layout.device,
            f"an exact solve with {count:,} gradients of {layout.size:,} parameters",
            'Use structure="kfac", or observe fewer examples.',
        )
        self._rows = torch.empty(count, layout.size, dtype=layout.dtype, device=layout.device)
        self._filled = 0

    def update(self, term: GradientChunk) -> None:
        for rows in term.rows(self.layout):
            self._rows[self._filled : self._filled + len(rows)] = rows
            self._filled += len(rows)

    def finalize(self, provenance: Provenance) -> Metric:
        rows = self._rows[: self._filled] * self.weight**-0.5
        block = LowRankBlock(tuple(self.layout.shapes), rows, rows)
        require_finite(block.diagonal(), "The metric", "Rescale the inputs, or use float64.")
        return BlockDiagonal("sampled", [block], self.layout, provenance)


def invert_matrix(matrix: Tensor, damping: float) -> Operator:
    """``(matrix + damping Id)^-1``."""
    solve, _ = _cholesky(to_float64(matrix), damping)
    return lambda rows: solve(to_float64(rows)).to(rows)


def invert_rows(jacobian: Tensor, damping: float) -> Operator:
    """``(J^T J + damping Id)^-1``, through the smaller ``J J^T``.

    Woodbury's identity divides a difference, and its rounding, by the damping. So a gradient is first split
    into ``J^T a``, whose solution ``J^T (J J^T + damping Id)^-1 a`` subtracts nothing, and a small rest.
    """
    jacobian = to_float64(jacobian)
    solve, damping = _cholesky(jacobian @ jacobian.T, damping)

    def apply(rows: Tensor) -> Tensor:
        rest, spanned = to_float64(rows), jacobian.new_zeros(len(rows), len(jacobian))
        for _ in range(_REFINEMENTS):
            part = solve(rest @ jacobian.T)
            rest, spanned = rest - part @ jacobian, spanned + part
        return ((solve(spanned) - solve(rest @ jacobian.T) / damping) @ jacobian + rest / damping).to(rows)

    return apply


def _cholesky(matrix: Tensor, damping: float) -> tuple[Operator, float]:
    """A solver for rows, and its damping: more than was asked if rounding has left the matrix indefinite."""
    while True:
        damped = matrix.clone()
        damped.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
        damping *= 10
    return lambda rows: torch.cholesky_solve(rows.T, factor).T, damping
