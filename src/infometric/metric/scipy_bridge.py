"""A matrix-free operator for SciPy, and its largest eigenvalues by SciPy's Lanczos iteration (ARPACK)."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from torch import Tensor

from infometric.core.layout import Layout
from infometric.metric.solvers import Operator, SolveError


def as_linear_operator(apply: Operator, layout: Layout) -> LinearOperator:
    """Wrap a symmetric matrix, whose products ``apply`` computes, for ``scipy.sparse.linalg``."""

    def multiply(columns: Any) -> Any:
        if np.iscomplexobj(columns):
            return multiply(columns.real) + 1j * multiply(columns.imag)
        columns = np.asarray(columns).reshape(layout.size, -1)
        rows = torch.tensor(columns.T.copy(), device="cpu")
        return apply(layout.cast(rows)).T.numpy(force=True)

    return LinearOperator(
        shape=(layout.size, layout.size),
        matvec=multiply,
        rmatvec=multiply,
        matmat=multiply,
        rmatmat=multiply,
        dtype=np.float64 if layout.dtype == torch.float64 else np.float32,
    )


def lanczos(apply: Operator, layout: Layout, k: int, scale: float) -> tuple[Tensor, Tensor]:
    """The ``k`` largest eigenvalues of a symmetric matrix, and their eigenvectors as rows ``(k, P)``.

    From one starting vector, Lanczos iteration finds a repeated eigenvalue only once, and a Fisher matrix has
    many of those. So it is restarted with the known eigenvectors projected out (deflation), until what
    remains has no larger eigenvalue.

    Args:
        apply: Multiplies rows by the matrix ``G``.
        layout: The size, dtype and device of a row.
        k: The number of eigenvalues.
        scale: Roughly the norm of ``G``. The iteration runs on ``G / scale + Id``, because ARPACK's tolerance
            is relative to each eigenvalue, and an eigenvalue of zero would never meet it.
    """
    rng = np.random.default_rng(0)
    epsilon = torch.finfo(layout.dtype).eps

    def largest_orthogonal_to(known: Tensor, count: int, tolerance: float = 0) -> tuple[Tensor, Tensor]:
        """The largest eigenpairs of the shifted matrix, among vectors orthogonal to the rows ``known``."""

        def deflate(rows: Tensor) -> Tensor:
            return rows - rows @ known.T @ known

        def apply_shifted(rows: Tensor) -> Tensor:
            return deflate(apply(deflate(rows)) / scale + rows)

        operator = as_linear_operator(apply_shifted, layout)
        start = rng.standard_normal(layout.size).astype(operator.dtype)
        try:
            values, columns = eigsh(operator, count, which="LA", v0=start, maxiter=300, tol=tolerance)
        except ArpackError as error:
            raise SolveError(
                f"Lanczos iteration failed ({error}).\nAsk for fewer, or use float64."
            ) from error
        return layout.cast(torch.from_numpy(values)), layout.cast(torch.from_numpy(columns)).T

    eigenvectors = torch.empty(0, layout.size, dtype=layout.dtype, device=layout.device)
    eigenvalues = eigenvectors.new_empty(0)
    for _ in range(k):  # each round settles at least one eigenvalue
        new_values, new_vectors = largest_orthogonal_to(eigenvectors, k)
        eigenvalues, order = torch.cat([eigenvalues, new_values]).topk(k)
        eigenvectors = torch.cat([eigenvectors, new_vectors])[order]
        if k == 1:
            break

        largest_remaining = largest_orthogonal_to(eigenvectors, count=1, tolerance=math.sqrt(epsilon))[0]
        if largest_remaining <= eigenvalues[-1] + 100 * epsilon * eigenvalues[0]:
            break
    return (eigenvalues - 1) * scale, eigenvectors  # undo the shift and the scaling
