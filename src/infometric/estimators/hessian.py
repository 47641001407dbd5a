"""Estimators that use second derivatives of the log-likelihood, at labels drawn from the model.

With the sufficient statistic ``t`` and the residual ``delta = t(y) - E[t]``, the negative Hessian is
``F - delta . H``. That is the exact Fisher, less the Hessians ``H`` of the natural parameters weighted by a
vector of mean zero. This file draws the labels, for each *position* (one prediction, such as a token's);
``run/second_order.py`` takes the derivatives.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

from torch import Tensor

from infometric.core.errors import ArgumentError, check_count
from infometric.core.random import as_global_rng
from infometric.core.wording import Phrase
from infometric.estimators.base import (
    Assessment,
    Directions,
    Estimator,
    SampledLabels,
    Step,
    require_passes,
)
from infometric.estimators.probe import PassAssignment, vectors_by_pass
from infometric.estimators.score import Score, record_scores
from infometric.estimators.tally import Tally
from infometric.geometry.families.lookup import as_exponential

MAX_PASSES = 10_000
DRAW_GROUPS = 8  # the draws are summed into this many groups, and each group is differentiated once


@dataclass(frozen=True)
class Mixed(Estimator):
    """``alpha`` times `Score` plus ``1 - alpha`` times `NegativeHessian`, on the same labels.

    It is unbiased for every ``alpha`` (Soen and Sun, appendix F), and `optimal_alpha` finds the one of
    least variance. Unless ``alpha`` is 1 the result may be indefinite, and its notes say whether it is.

    Args:
        alpha: The weight of `Score`, from 0 to 1.
        samples: The number of labels to draw for each position.
        max_passes: Refuse a batch that needs more backward passes than this, besides those of `Score`.
            None lifts the limit.
    """

    alpha: float
    samples: int = 1
    max_passes: int | None = field(default=MAX_PASSES, repr=False)

    def __post_init__(self) -> None:
        is_number = isinstance(self.alpha, Real) and not isinstance(self.alpha, bool)
        if not (is_number and 0 <= float(self.alpha) <= 1):
            raise ArgumentError(f"alpha must be a number from 0 to 1, not {self.alpha!r}.")
        check_count("samples", self.samples)
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    @property
    def second_order(self) -> bool:
        return self.alpha != 1

    def directions(self, step: Step) -> Directions | SampledLabels:
        if not self.second_order:
            return Score(self.samples).directions(step)
        if not step.positions.counts.any():
            return Directions(0, iter(()))

        check_limit = partial(require_passes, repr(self), self.max_passes)
        check_limit(label_moment_passes(step) if self.alpha else step.exact_passes)
        scores, residuals = self._draw(step)
        exact_directions = partial(_exact_directions, step)
        return SampledLabels(
            float(self.alpha), self.samples, scores, residuals, exact_directions, check_limit
        )

    def assess(self, tally: Tally) -> Assessment:
        score_assessment = Score(self.samples).assess(tally)
        if not self.second_order:
            return score_assessment
        if score_assessment.has_error or not tally.noisy_diagonals:
            return Assessment()
        note = Phrase(
            "Too few of the drawn labels were informative to support error bars. Use more {samples}, or "
            "{variance} for the closed form."
        )
        return Assessment(has_error=False, notes=(note,), warn=True)

    def _draw(self, step: Step) -> tuple[list[Tensor], list[Tensor]]:
        """Draw the labels, and return the ``scores`` and ``residuals`` of `SampledLabels`."""
        family = as_exponential(step.family)
        rows = step.positions.rows
        outputs = step.positions.at(rows)
        traces = family.trace(outputs)

        scores = []
        residuals: list[Tensor] = []
        for index in range(self.samples):
            with as_global_rng(step.generator):
                labels = family.draw(outputs)

            score = family.score(outputs, labels)
            record_scores(step.tally, score, traces)
            if self.alpha:
                scores.append(step.positions.assemble([(rows, score)]))

            residual = family.residual(outputs, labels).reshape(len(outputs), -1) / self.samples
            if index < DRAW_GROUPS:
                residuals.append(residual)
            else:
                residuals[index % DRAW_GROUPS] += residual
        return scores, residuals


@dataclass(frozen=True)
class NegativeHessian(Mixed):
    """Soen and Sun's second estimator: the negative Hessian of the log-likelihood at drawn labels.

    It is unbiased for ReLU networks too, and on a plain one its diagonal is even exact. The result may be
    indefinite, and its notes say whether it is.

    It costs the backward passes of `Exact`, plus second derivatives. A linear layer that is used once, on
    one vector per example, takes one of those for each output. A shared weight, such as a convolution's,
    takes one for each element and example.

    Args:
        samples: The number of labels to draw for each position.
        max_passes: Refuse a batch that needs more backward passes than this. None lifts the limit.
    """

    alpha: float = field(default=0.0, init=False, repr=False)


def label_moment_passes(step: Step) -> int:
    """The backward passes that it takes to compute a batch's moments over all labels."""
    first_row = next(step.positions.chunks())[:1]
    cumulants = as_exponential(step.family).cumulants(step.positions.at(first_row))
    return int(step.positions.counts.max()) * cumulants.node_count


def _exact_directions(step: Step) -> Iterator[Tensor]:
    assignment = PassAssignment(step.positions.counts > 0, columns=step.exact_passes, probes=0)
    return map(step.positions.assemble, vectors_by_pass(step, assignment))
