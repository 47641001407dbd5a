"""Conjugate gradients, for a matrix that is known only through its products with vectors.

The matrix ``G`` is ``(P, P)``, and n vectors are held as the rows of a tensor ``(n, P)``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, InfometricError, check_count
from infometric.metric.checks import as_nonnegative

#: A linear map from rows ``(n, P)`` to rows ``(n, P)``.
Operator = Callable[[Tensor], Tensor]
Value = TypeVar("Value")

MAX_SOLUTION_ERROR = 0.02  # the estimated relative error beyond which a solution is refused

_MAX_REFINEMENTS = 3
_MAX_RESIDUAL_RATIO = 0.9  # of the residuals after and before a restart; beyond it, the solve has stalled


class SolveError(InfometricError, ArithmeticError):
    """A matrix is singular or has negative curvature, rounding has ruined a solve, or an iteration failed."""


def ruined_error(subject: str, damping: float, dtype: torch.dtype, enough: float = 0) -> SolveError:
    """The error for a matrix that is too near to singular. ``enough`` is a damping that will do, if known."""
    remedy = "Use more damping" + (f", such as {enough:.2g}." if enough else ".")
    if dtype != torch.float64:
        remedy += " Or compute the metric from a model in float64."
    return SolveError(
        f"{subject} is singular to within its rounding error, and a damping of {damping:.3g} does not make "
        "up for that: the result would be noise.",
        remedy=remedy,
    )


@dataclass(frozen=True)
class Solution(Generic[Value]):
    """The result of solving ``(G + damping Id) x = v``.

    Attributes:
        value: The solution ``x``, in the form of the right-hand side ``v``.
        iterations: The number of conjugate gradient steps; 0 for a direct solve.
        residual: The measured ``|(G + damping Id) x - v| / |v|``. For several vectors, the largest.
    """

    value: Value
    iterations: int
    residual: float


def default_rtol(dtype: torch.dtype) -> float:
    """A relative residual that a solve can reach with products in this dtype."""
    return 1e-10 if dtype == torch.float64 else 1e-4


@dataclass(frozen=True)
class ConjugateGradients:
    """Preconditioned conjugate gradients on several right-hand sides, which share each product.

    SciPy's solver would leave the device, take one right-hand side at a time, and miss negative curvature.

    Attributes:
        rtol: The relative residual to reach. By default 1e-10 in float64 and 1e-4 in float32.
        max_iterations: The number of steps after which to give up.
        precondition: Multiplies rows by an approximation of the damped matrix's inverse.
        check_error: Whether the solution itself must be accurate. With little damping, a small residual does
            not show that.
    """

    rtol: float | None = None
    max_iterations: int = 1000
    precondition: Operator | None = None
    check_error: bool = False

    def __post_init__(self) -> None:
        check_count("max_iterations", self.max_iterations)
        if self.rtol is not None and not 0 < as_nonnegative("rtol", self.rtol) < 1:
            raise ArgumentError(f"rtol must be between 0 and 1, not {self.rtol!r}.")

    def solve(self, apply: Operator, rows: Tensor, damping: float) -> Solution[Tensor]:
        """Solve ``(G + damping Id) x = row`` for each of ``rows (n, P)``.

        ``apply`` multiplies rows by ``G``. The solution is differentiable in ``rows``.
        """
        rtol = self.rtol or default_rtol(rows.dtype)
        norms = _row_norms(rows)
        unit_rows = rows.detach() / norms  # so that squares neither overflow nor underflow

        def apply_damped(vectors: Tensor) -> Tensor:
            return apply(vectors).add(vectors, alpha=damping)

        def apply_inverse(vectors: Tensor) -> Tensor:
            return self.solve(apply, vectors, damping).value

        solution = torch.zeros_like(unit_rows)
        residual = unit_rows
        residual_norm = float(residual.norm(dim=1).max())
        previous_norm = math.inf
        iterations = 0

        # The recurrence's residual drifts from the true one, so measure the true one, and restart from it.
        # The comparisons are negated so that a NaN counts as a failure.
        while not residual_norm <= rtol:
            has_progressed = residual_norm < _MAX_RESIDUAL_RATIO * previous_norm
            if iterations >= self.max_iterations or not has_progressed:
                outcome = "stalled at" if iterations < self.max_iterations else "only reached"
                raise SolveError(
                    f"Conjugate gradients {outcome} a relative residual of {residual_norm:.2g} after "
                    f"{iterations:,} iterations; rtol is {rtol:.2g}.\n"
                    "Use more damping, a larger rtol, more iterations or float64."
                )

            # Aim at half of rtol, which leaves the other half for the drift.
            remaining = self.max_iterations - iterations
            iterations += self.descend(apply_damped, solution, residual.clone(), rtol / 2, remaining)

            residual = unit_rows - apply_damped(solution)
            previous_norm = residual_norm
            residual_norm = float(residual.norm(dim=1).max())

        if self.check_error:
            residual, steps = self._refine(apply_damped, unit_rows, solution, residual, damping, rtol)
            iterations += steps
            residual_norm = float(residual.norm(dim=1).max())

        value = with_symmetric_backward(rows, solution * norms, apply_inverse)
        return Solution(value, iterations, residual_norm)

    def _refine(
        self,
        apply_damped: Operator,
        rows: Tensor,
        solution: Tensor,
        residual: Tensor,
        damping: float,
        rtol: float,
    ) -> tuple[Tensor, int]:
        """Correct a ``solution`` in place until it is known to be accurate, by iterative refinement.

        Its error is at most ``|residual| / damping``. Where that says too little, solving for the residual
        gives the error. If such corrections do not become small, they are rounding error.

        Returns:
            The new residual, and the number of steps taken.
        """
        steps = 0
        for _ in range(_MAX_REFINEMENTS):
            allowed = max(MAX_SOLUTION_ERROR, 10 * rtol) * solution.norm(dim=1)
            if (residual.norm(dim=1) <= damping * allowed).all():
                return residual, steps

            norms = _row_norms(residual)
            correction = torch.zeros_like(solution)
            steps += self.descend(apply_damped, correction, residual / norms, rtol, self.max_iterations)
            errors = correction.mul_(norms).norm(dim=1)
            if (errors <= allowed).all():
                return residual, steps
            if (errors > 2 * solution.norm(dim=1)).any():  # it would be decided by the last digits of rows
                break

            solution += correction
            residual = rows - apply_damped(solution)
        raise ruined_error("The metric", damping, rows.dtype)

    def descend(
        self, apply_damped: Operator, solution: Tensor, residual: Tensor, rtol: float, max_steps: int
    ) -> int:
        """Run the conjugate gradient recurrence in place, and return the number of steps taken.

        Args:
            apply_damped: Multiplies rows by ``G + damping Id``.
            solution: The approximate solutions ``(n, P)``, which are improved in place.
            residual: Their residuals ``(n, P)``, for right-hand sides of unit length; updated in place.
            rtol: A row takes no more steps once its residual's norm is at most this.
            max_steps: The largest number of steps. Reaching it is not an error.
        """
        directions = torch.zeros_like(solution)
        previous_rho = torch.ones_like(solution[:, :1])
        for step in range(max_steps):
            residual_norms = residual.norm(dim=1)
            if not residual_norms.max() < 1 / torch.finfo(residual_norms.dtype).eps:
                raise SolveError(
                    f"Conjugate gradients diverged at iteration {step}: the matrix is singular.\n"
                    "Use more damping."
                )
            active = (residual_norms > rtol).nonzero()[:, 0]  # the rows that have not converged
            if len(active) == 0:
                return step

            active_residual = residual[active]
            preconditioned = active_residual
            if self.precondition is not None:
                preconditioned = self.precondition(active_residual)
            rho = _row_dots(active_residual, preconditioned)
            direction = preconditioned + rho / previous_rho[active] * directions[active]

            product = apply_damped(direction)
            curvature = _row_dots(direction, product)
            if not (curvature > 0).all():
                sign = "negative" if (curvature < 0).any() else "no"
                raise SolveError(
                    f"Conjugate gradients met {sign} curvature at iteration {step + 1}: the matrix is not "
                    "positive definite.\nUse more damping."
                )

            step_size = rho / curvature
            solution.index_add_(0, active, step_size * direction)
            residual.index_add_(0, active, step_size * product, alpha=-1)
            directions[active] = direction
            previous_rho[active] = rho
        return max_steps


class _SymmetricBackward(torch.autograd.Function):
    """Passes on a result that is already computed. The backward of a symmetric operator is the operator."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, result: Tensor, operator: Operator) -> Tensor:
        ctx.operator = operator
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operator(gradient), None, None


def with_symmetric_backward(rows: Tensor, result: Tensor, operator: Operator) -> Tensor:
    """Make ``result``, which is a symmetric ``operator`` applied to ``rows``, differentiable in them."""
    if rows.requires_grad:
        result = _SymmetricBackward.apply(rows, result, operator)  # type: ignore[no-untyped-call]
    return result


def relative_residual(actual: Tensor, expected: Tensor) -> float:
    """The largest of ``|actual - expected| / |expected|`` over the rows of two tensors ``(n, P)``."""
    residual = (actual - expected).detach() / _row_norms(expected)
    return float(residual.norm(dim=1).max())


def _row_dots(first: Tensor, second: Tensor) -> Tensor:
    """The dot products ``(n, 1)`` of corresponding rows."""
    return (first * second).sum(1, keepdim=True)


def _row_norms(rows: Tensor) -> Tensor:
    """Each row's norm ``(n, 1)``, even where its square would be out of range; 1 for a row of zeros."""
    rows = rows.detach()
    largest = rows.abs().amax(1, keepdim=True)
    norms = largest * (rows / largest).norm(dim=1, keepdim=True)
    return torch.where(largest > 0, norms, 1)
