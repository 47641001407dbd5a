"""Estimators that use second derivatives of the log-likelihood at labels drawn from the model.

With the residual ``delta = t(y) - E[t]``, the negative Hessian is ``F - delta . H``: the exact Fisher,
less the Hessians ``H`` of the natural parameter weighted by a vector of mean zero.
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
    Tally,
    require_passes,
)
from infometric.estimators.probe import PassAssignment, pieces_by_pass
from infometric.estimators.score import Score, record_draws
from infometric.geometry.families.lookup import as_exponential

MAX_PASSES = 10_000
GROUPS = 8  # draws are pooled before they are differentiated, into this many groups for the error bars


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

    @property
    def second_order(self) -> bool:
        return self.alpha != 1

    def directions(self, step: Step) -> Directions | SampledLabels:
        if not self.second_order:
            return Score(self.samples).directions(step)
        if not step.positions.counts.any():
            return Directions(0, iter(()))
        require = partial(require_passes, repr(self), self.max_passes)
        require(label_passes(step) if self.alpha else step.exact_passes)
        rows, scores, residuals = step.positions.rows, list[Tensor](), list[Tensor]()
        outputs = step.positions.at(rows)
        traces = step.family.trace(outputs)
        for number in range(self.samples):
            with as_global_rng(step.generator):
                labels = step.family.draw(outputs)
            record_draws(step.tally, drawn := step.family.score(outputs, labels), traces)
            if self.alpha:
                scores.append(step.positions.assemble([(rows, drawn)]))
            residual = (
                as_exponential(step.family).residual(outputs, labels).reshape(len(outputs), -1) / self.samples
            )
            if number < GROUPS:
                residuals.append(residual)
            else:
                residuals[number % GROUPS] += residual

        def columns() -> Iterator[Tensor]:
            everyone = PassAssignment(step.positions.counts > 0, step.exact_passes, 0)
            return map(step.positions.assemble, pieces_by_pass(step, everyone))

        return SampledLabels(float(self.alpha), self.samples, scores, residuals, columns, require)

    def assess(self, tally: Tally) -> Assessment:
        draws = Score(self.samples).assess(tally)
        if not self.second_order:
            return draws
        if draws.has_error or not tally["noisy diagonals"]:
            return Assessment()
        note = Phrase(
            "Too few of the drawn labels were informative to support error bars. Use more {samples}, or "
            "{variance} for the closed form."
        )
        return Assessment(has_error=False, notes=(note,), warn=True)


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


def label_passes(step: Step) -> int:
    """The backward passes that the moments of the labels take."""
    one = step.positions.at(next(step.positions.chunks())[:1])
    return int(step.positions.counts.max()) * as_exponential(step.family).cumulants(one).node_count
