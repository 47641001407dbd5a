"""Estimators that use second derivatives of the log-likelihood at labels drawn from the model.

With the residual ``delta = t(y) - E[t]``, the negative Hessian is ``F - delta . H``: the exact Fisher,
less the Hessians ``H`` of the natural parameter weighted by a vector of mean zero.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, TooLargeError, check_count
from infometric.core.layout import Layout
from infometric.core.random import as_global
from infometric.engine.engine import Evaluation
from infometric.engine.second_order.custom import check_custom_functions
from infometric.engine.second_order.derivatives import Curvature, twice_differentiable
from infometric.engine.second_order.units import Units
from infometric.estimators.allotments import Allotment, pieces_by_pass
from infometric.estimators.base import Assessment, Direction, Estimator, Squares, Step, Tally, Term
from infometric.estimators.label_moments import label_passes, label_tables
from infometric.estimators.score import Score, record_draws

MAY_BE_INDEFINITE = "An estimate from second derivatives may be indefinite."
MAX_PASSES = 10_000
GROUPS = 8  # draws are pooled before they are differentiated, into this many groups for the error bars


@dataclass(frozen=True)
class Signed(Term):
    """A whole batch's contribution, which need not be positive semidefinite. Its tensors are flat.

    Attributes:
        diagonal: The sum of the examples' diagonals.
        squares: The sum of their squares.
        variance: An estimate of the variance of `diagonal`.
        write: Does the work of `add_to`, which only some structures ask for.
    """

    diagonal: Tensor
    squares: Tensor
    variance: Tensor
    write: Callable[[Tensor, Layout], None]

    def add_to(self, matrix: Tensor, layout: Layout) -> None:
        self.write(matrix, layout)


@dataclass(frozen=True)
class Mixed(Estimator):
    """``alpha`` times `Score` plus ``1 - alpha`` times `NegativeHessian`, on the same labels.

    It is unbiased for every ``alpha`` (Soen and Sun, appendix F), and `optimal_alpha` finds the one of
    least variance. Unless ``alpha`` is 1 the result may be indefinite, and its notes say whether it is.

    Args:
        alpha: The weight of `Score`, from 0 to 1.
        samples: Labels per position.
        max_passes: Refuse a batch that needs more passes than this, besides those of `Score`. None lifts
            the limit.
    """

    alpha: float
    samples: int = 1
    max_passes: int | None = field(default=MAX_PASSES, repr=False)
    yields = (Squares, Signed)

    def __post_init__(self) -> None:
        if (
            isinstance(self.alpha, bool)
            or not isinstance(self.alpha, Real)
            or not 0 <= float(self.alpha) <= 1
        ):
            raise ArgumentError(f"alpha must be a number from 0 to 1, not {self.alpha!r}.")
        check_count("samples", self.samples)
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    def terms(self, step: Step) -> Iterator[Term]:
        if self.alpha == 1:
            return Score(self.samples).terms(step)
        if not step.positions.counts.any():
            return iter(())
        with twice_differentiable():
            return iter([_Batch(self, step).term()])

    def assess(self, tally: Tally) -> Assessment:
        draws = Score(self.samples).assess(tally)
        if self.alpha == 1:
            return draws
        if draws.has_error or not tally["noisy diagonals"]:
            return Assessment(notes=(MAY_BE_INDEFINITE,))
        note = (
            "Too few of the drawn labels were informative to support error bars. Use more samples, or "
            "im.variance() for the closed form."
        )
        return Assessment(has_error=False, notes=(note, MAY_BE_INDEFINITE), warn=True)


@dataclass(frozen=True)
class NegativeHessian(Mixed):
    """Soen and Sun's second estimator: the negative Hessian of the log-likelihood at drawn labels.

    It is unbiased for ReLU networks too; on a plain one its diagonal is even exact. The result may be
    indefinite, and its notes say whether it is. It costs the passes of `Exact`, and second derivatives:
    one per output for a linear layer that is used once on one vector per example, and one per entry and
    example for a shared weight such as a convolution's.

    Args:
        samples: Labels per position.
        max_passes: Refuse a batch that needs more passes than this. None lifts the limit.
    """

    alpha: float = field(default=0.0, init=False, repr=False)


def require_passes(what: str, needed: int, limit: int | None, curvature: Curvature | None = None) -> None:
    """Refuse a batch that needs more than ``limit`` backward passes."""
    if limit is None or needed <= limit:
        return
    cause, remedy = "", "Use im.Probe(), which takes 2 and reports its error"
    if curvature is not None and curvature.costs:
        name = max(curvature.costs, key=curvature.costs.__getitem__)
        cause = f" (each diagonal of second derivatives takes {curvature.costs[name]:,} for {name} alone)"
        remedy = "Select fewer with params=[...]"
    raise TooLargeError(
        f"{what} needs {needed:,} backward passes per batch{cause}; max_passes is {limit:,}.\n"
        f"{remedy}, or lift the limit with max_passes=None."
    )


class _Batch:
    """The work of `Mixed` on one batch."""

    def __init__(self, estimator: Mixed, step: Step) -> None:
        self._alpha, self._samples, self._step = float(estimator.alpha), estimator.samples, step
        self._rows = step.positions.mask.flatten().nonzero()[:, 0]
        self._groups = min(self._samples, GROUPS)
        self._exact = step.exact_passes
        passes = label_passes(step) if self._alpha else self._exact
        require_passes(repr(estimator), passes, estimator.max_passes)
        self._units = Units(Evaluation(step.evaluation.engine, step.evaluation.batch))
        check_custom_functions(self._units.evaluation, self._rows)
        self._curvature = Curvature(self._units, self._rows)
        passes += self._groups * self._curvature.passes
        require_passes(repr(estimator), passes, estimator.max_passes, self._curvature)
        self._scores: list[Tensor] = []
        self._residuals = self._draw()
        step.tally["passes"] += (passes + len(self._scores)) * step.evaluation.examples

    def term(self) -> Signed:
        units, examples = self._units, self._step.evaluation.examples
        fisher, unseen = self._closed_forms()
        estimate, variance = fisher.clone(), units.zeros()
        for group, residual in enumerate(self._residuals):
            # The exact diagonal is at hand, so each group's deviation from it is a sample of the error.
            deviation = units.zeros()
            for score in self._scores[group :: self._groups]:
                deviation.add_(units.squares(score).sub_(fisher), alpha=self._alpha / self._samples)
            unseen.addcmul_(deviation, deviation, value=-1)
            deviation.add_(self._curvature.diagonal(self._rows, residual), alpha=self._alpha - 1)
            estimate += deviation
            variance.addcmul_(deviation, deviation)
        self._step.tally["noisy diagonals"] += bool(self._alpha or self._curvature.costs)
        # The draws miss the variance that a rare label brings to `Score`. Its closed form makes that up.
        noise = units.total(variance, 2) + units.total(unseen, 2).clamp_min_(0)
        sums = units.total(estimate), units.total(estimate.square_(), 2), noise
        return Signed(slice(0, examples), examples, True, *sums, self._write)

    def _closed_forms(self) -> tuple[Tensor, Tensor]:
        """Tables of the exact diagonal, and of the variance of `Score`'s share of the estimate."""
        if self._alpha:
            fisher, variance = label_tables(self._step, self._units, None)
            return fisher, variance.mul_(self._alpha**2 / self._samples)
        fisher = self._units.zeros()
        for column in self._columns():
            fisher += self._units.squares(column)
        return fisher, self._units.zeros()

    def _draw(self) -> list[Tensor]:
        """Each group's part of the mean residual. The scores are kept if they are needed."""
        step, sums = self._step, list[Tensor]()
        outputs = step.positions.at(self._rows)
        traces = step.family.trace(outputs)
        for number in range(self._samples):
            with as_global(step.generator):
                labels = step.family.draw(outputs)
            scores = step.family.score(outputs, labels)
            record_draws(step.tally, scores, traces)
            if self._alpha:
                self._scores.append(step.positions.assemble([(self._rows, scores)]))
            residual = step.family.residual(outputs, labels).reshape(len(outputs), -1) / self._samples
            if number < self._groups:
                sums.append(residual)
            else:
                sums[number % self._groups] += residual
        return sums

    def _columns(self) -> Iterator[Tensor]:
        everyone = Allotment(self._step.positions.counts > 0, self._exact, 0)
        return map(self._step.positions.assemble, pieces_by_pass(self._step, everyone))

    def _write(self, matrix: Tensor, layout: Layout) -> None:
        parts = [
            (self._columns(), self._exact, 1 - self._alpha),
            (iter(self._scores), len(self._scores), self._alpha / self._samples),
        ]
        for vectors, count, weight in parts:
            for squares in self._step.squares((Direction(v * math.sqrt(weight)) for v in vectors), count):
                squares.add_to(matrix, layout)
        residual = torch.stack(self._residuals).sum(0) * (self._alpha - 1) / 2
        for index, row in enumerate(self._curvature.hessian(self._rows, residual, list(layout.shapes))):
            matrix[index] += row  # half by rows and half by columns, against rounding's asymmetry
            matrix[:, index] += row
        self._step.tally["passes"] += layout.size * self._step.evaluation.examples
