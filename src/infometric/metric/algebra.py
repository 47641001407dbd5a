"""What a structure implements, with defaults that need only its diagonal and its products."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.metric.blocks import DenseBlock
from infometric.metric.solvers import ConjugateGradients, Solution, lanczos

_ROWS_AT_ONCE = 256
_SMALL = 40  # Lanczos iteration takes about this many products at the least


class Algebra(ABC):
    """The operations behind a `Metric`, on checked rows ``(n, P)`` in the layout's type and on its device."""

    layout: Layout

    @abstractmethod
    def diagonal(self) -> dict[str, Tensor]:
        """The diagonal, as a tensor of each parameter's shape."""

    def to_dense(self) -> Tensor:
        """The whole ``(P, P)`` matrix."""
        require_dense(self.layout, copies=2)
        matrix = torch.eye(self.layout.size, dtype=self.layout.dtype, device=self.layout.device)
        for rows in matrix.split(_ROWS_AT_ONCE):
            rows.copy_(self._apply(rows))
        return matrix

    @abstractmethod
    def _apply(self, rows: Tensor) -> Tensor:
        """The products with the matrix, differentiable in ``rows``."""

    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        """A direct solve returns ``Solution(value, 0, nan)``: its residual is measured on demand."""
        if solver.precondition is None:
            # A network's Fisher has a few large eigenvalues, and damping clusters the rest. The diagonal
            # itself spreads that cluster, which doubled the iterations on MLPs; its fourth root did not.
            scales = (self.layout.flatten(self.diagonal()).abs() + damping) ** 0.25
            scales = scales.where(scales > 0, 1)
            solver = replace(solver, precondition=lambda rows: rows / scales)
        return solver.solve(self._apply, rows, damping)

    def _logdet(self, damping: float) -> float:
        return float(self._whole().damped(damping).double().log().sum())

    def _eigh(self, k: int) -> tuple[Tensor, Tensor]:
        """Eigenvalues, and eigenvectors as rows."""
        if self.layout.size > max(_SMALL, 2 * k + 1):
            if scale := float(self.layout.flatten(self.diagonal()).abs().max()):
                with self._full_precision():
                    return lanczos(self._apply, self.layout, k, scale)
            rows = torch.eye(k, self.layout.size, dtype=self.layout.dtype, device=self.layout.device)
            return rows.new_zeros(k), rows
        whole = self._whole()
        values, order = whole.eigenvalues.topk(k)
        return values, whole.unrotate(unit_rows(order, self.layout))

    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor:
        whole = self._whole()
        return whole.unrotate(self._noise(n, generator) * whole.damped(damping).rsqrt())

    def _noise(self, n: int, generator: torch.Generator) -> Tensor:
        layout = self.layout
        return torch.randn(n, layout.size, generator=generator, dtype=layout.dtype, device=layout.device)

    def _full_precision(self) -> torch.autocast:
        """Switch off the caller's autocast, under which a penalty may well be taken."""
        return torch.autocast(self.layout.device.type, enabled=False)

    def _whole(self) -> DenseBlock:
        return DenseBlock(tuple(self.layout.shapes), self.to_dense())


def unit_rows(places: Tensor, layout: Layout) -> Tensor:
    """Rows of the identity matrix."""
    rows = torch.zeros(len(places), layout.size, dtype=layout.dtype, device=layout.device)
    return rows.scatter_(1, places[:, None], 1)


def require_dense(layout: Layout, copies: int = 1) -> None:
    """Refuse ``copies`` of a ``(P, P)`` matrix that would not fit."""
    smallest = min(layout.shapes, key=lambda name: layout.shapes[name].numel())
    require_memory(
        copies * layout.size**2 * layout.dtype.itemsize,
        layout.device,
        f"a dense matrix over {layout.size:,} parameters",
        f'Use structure="kfac" or "diagonal", or select fewer with params=["{smallest}"].',
    )
