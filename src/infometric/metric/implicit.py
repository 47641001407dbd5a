"""The matrix-free metric: it stores only its diagonal, and does its algebra with matrix-vector products."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, Self

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.numerics import RESCALE
from infometric.metric.base import Metric, uncertainty_of
from infometric.metric.block_diagonal import BlockDiagonal, add
from infometric.metric.blocks import DiagonalBlock
from infometric.metric.checks import require_dense_fits, require_finite
from infometric.metric.resizing import flat_indices
from infometric.metric.scipy_bridge import lanczos
from infometric.metric.solvers import (
    ConjugateGradients,
    Solution,
    SolveError,
    default_rtol,
    with_symmetric_backward,
)

# How many vectors are multiplied in one pass over the data. Each keeps two copies of a batch's outputs.
_ROWS_PER_SWEEP = 32
_MIN_LANCZOS_PRODUCTS = 40  # Lanczos iteration takes about this many products at the least


class Products(Protocol):
    """The operations on a ``(P, P)`` matrix ``G`` that is not stored. Each one reads the data set again.

    Attributes:
        rtol: The relative residual that a solve can reach, given the rounding error of the products.
        notes: What a user should know about how the products were computed. A call may add to them.
    """

    rtol: float
    notes: tuple[str, ...]

    def __call__(self, rows: Tensor) -> Tensor:
        """The product of ``G`` with each of ``rows (n, P)``, whose elements are at most 1 in magnitude."""

    def draws(self, count: int, seed: int, scale: float) -> Tensor:
        """Normal draws ``(count, P)`` whose covariance is ``scale * G``."""

    def matrix(self, scale: float) -> Tensor:
        """``scale * G`` as a dense tensor ``(P, P)``."""


class _SubmatrixProducts:
    """The `Products` of a submatrix: vectors are padded with zeros, and the results are cut down again."""

    def __init__(self, full_products: Products, full_layout: Layout, layout: Layout) -> None:
        self._full_products = full_products
        self._full_size = full_layout.size
        self._layout = layout
        self._index = flat_indices(full_layout, layout)
        self.rtol = full_products.rtol
        self.notes = full_products.notes

    def __call__(self, rows: Tensor) -> Tensor:
        index = self._index.to(rows.device)
        products = self._full_products(rows.new_zeros(len(rows), self._full_size).index_copy_(1, index, rows))
        self.rtol = self._full_products.rtol
        self.notes = self._full_products.notes
        return products[:, index.to(products.device)]

    def draws(self, count: int, seed: int, scale: float) -> Tensor:
        draws = self._full_products.draws(count, seed, scale)
        return draws[:, self._index.to(draws.device)]

    def matrix(self, scale: float) -> Tensor:
        # The full matrix may not fit in memory, so multiply by the unit vectors instead of cutting it down.
        require_dense_fits(self._layout, copies=3)
        identity = torch.eye(self._layout.size, dtype=self._layout.dtype, device=self._layout.device)
        return torch.cat([self(rows) for rows in identity.split(_ROWS_PER_SWEEP)]).mul_(scale)


class Implicit(Metric):
    """A metric that computes each product from the model and the data.

    It solves by conjugate gradients, and finds eigenvalues by Lanczos iteration.

    Args:
        diagonal: A diagonal metric, which gives this one its diagonal, error bars, layout and provenance.
        products: Computes products with the matrix, before scaling.
        scale: The factor to multiply those products by. ``diagonal`` includes it already.
    """

    structure = "implicit"

    def __init__(self, diagonal: Metric, products: Products, scale: float = 1.0) -> None:
        super().__init__(diagonal.layout, diagonal.provenance, diagonal.stderr(), uncertainty_of(diagonal))
        self._diagonal = diagonal.diagonal()
        self._products = products
        self._scale = scale

    def diagonal(self) -> dict[str, Tensor]:
        return dict(self._diagonal)

    def to_dense(self) -> Tensor:
        return self.layout.cast(self._products.matrix(self._scale))

    def _apply(self, rows: Tensor) -> Tensor:
        detached = require_finite(rows.detach(), "The vector", "Check where it comes from.")

        # Scale each row to a largest element of 1, which is in range whatever the model's dtype.
        magnitudes = detached.abs().amax(1, keepdim=True).clamp_min(torch.finfo(detached.dtype).tiny)
        normalised = detached / magnitudes
        products = torch.cat([self._products(chunk) for chunk in normalised.split(_ROWS_PER_SWEEP)])
        self.provenance = self.provenance.noting(*self._products.notes)
        require_finite(products, "The product", RESCALE)

        products = self.layout.cast(products).mul_(magnitudes * self._scale)
        return with_symmetric_backward(rows, products, self._apply)

    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        if solver.rtol is None:
            rtol = max(self._products.rtol, default_rtol(self.layout.dtype))
            solver = replace(solver, rtol=rtol, check_error=True)

        if solver.precondition is None:
            # A network's Fisher has a few large eigenvalues, and damping clusters the rest. Preconditioning
            # by the diagonal itself breaks up that cluster, which doubled the iterations on MLPs; its fourth
            # root did not.
            scales = (self.layout.flatten(self.diagonal()).abs() + damping) ** 0.25
            scales = scales.where(scales > 0, 1)
            solver = replace(solver, precondition=lambda residuals: residuals / scales)
        return solver.solve(self._apply, rows, damping)

    def _logdet(self, damping: float) -> float:
        return BlockDiagonal.dense_from(self).logdet(damping=damping)

    def _eigh(self, k: int) -> tuple[Tensor, Tensor]:
        if self.layout.size <= max(_MIN_LANCZOS_PRODUCTS, 2 * k + 1):  # the dense matrix costs no more
            eigenvalues, columns = BlockDiagonal.dense_from(self).eigh(k)
            return eigenvalues, columns.T

        scale = float(self.layout.flatten(self.diagonal()).abs().max())
        if scale == 0:  # the matrix is zero, and any orthonormal vectors will do
            rows = torch.eye(k, self.layout.size, dtype=self.layout.dtype, device=self.layout.device)
            return rows.new_zeros(k), rows

        with self._full_precision():
            return lanczos(self._apply, self.layout, k, scale)

    @torch.inference_mode(False)
    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor:
        """Sample with one solve (Papandreou and Yuille, 2010).

        If ``b`` has the covariance ``A = G + damping Id``, then ``A^-1 b`` has the covariance ``A^-1``.
        """
        if not damping:
            raise SolveError("An implicit metric may be singular.\nPass a positive damping=... to sample.")

        draws = self._standard_normal(n, generator).mul_(math.sqrt(damping))
        for number, chunk in enumerate(draws.split(_ROWS_PER_SWEEP)):
            seed = generator.initial_seed() + number
            chunk.add_(self.layout.cast(self._products.draws(len(chunk), seed, self._scale)))
        return self._solve(draws, damping, ConjugateGradients()).value

    def _add(self, other: Metric) -> Metric:
        return add(self, other)

    def _converted(self, factor: float, layout: Layout) -> Self:
        values = {name: layout.cast(tensor) * factor for name, tensor in self._diagonal.items()}
        diagonal = self._diagonal_metric(values, factor, layout)
        return type(self)(diagonal, self._products, self._scale * factor)

    def _restricted(self, layout: Layout) -> Self:
        diagonal = self._diagonal_metric(self._diagonal, factor=1, layout=layout)
        products = _SubmatrixProducts(self._products, self.layout, layout)
        return type(self)(diagonal, products, self._scale)

    def _diagonal_metric(self, values: Mapping[str, Tensor], factor: float, layout: Layout) -> Metric:
        """The diagonal metric of ``values`` over ``layout``, with this one's errors times ``factor``."""
        blocks = [DiagonalBlock((name,), values[name]) for name in layout.shapes]
        stderr, uncertainty = self._converted_errors(factor, layout)
        return BlockDiagonal("diagonal", blocks, layout, self.provenance, stderr, uncertainty)
