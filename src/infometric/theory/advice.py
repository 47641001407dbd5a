"""`advise`: predict each estimator's error and cost from its variance formula, and recommend the cheapest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rich.table import Column
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, TooLargeError
from infometric.core.numerics import norm
from infometric.core.wording import PYTHON, Phrase, Vocabulary, paragraph
from infometric.engine.second_order.derivatives import SecondDerivativeError
from infometric.estimators.base import Estimator
from infometric.estimators.hessian import DRAW_GROUPS, label_moment_passes
from infometric.estimators.probe import Exact, Probe
from infometric.estimators.score import Score
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.metric.summary import format_percent, plain_table
from infometric.model.runner import Forward
from infometric.schedules.base import StepWithGraph
from infometric.theory.closed_forms import diagonal_label_components, probe_components
from infometric.theory.components import VarianceComponents
from infometric.theory.pairing import EntrywisePairing
from infometric.theory.sweep import ClosedFormSweep

# What a forecast calls all parameters together. As a dictionary key they are None instead, since a parameter
# may have this name.
_TOTAL = "total"


@dataclass(frozen=True)
class EstimatorForecast:
    """The predicted error and cost of one estimator, for the diagonal of one parameter.

    Attributes:
        parameter: The parameter's name, or ``"total"`` for all parameters together.
        estimator: ``"Exact"``, ``"Probe"``, ``"Score"``, ``"NegativeHessian"`` or ``"Mixed"``.
        error: The root-mean-square relative error with one sample, or with one pass of `Probe`.
        samples: The ``samples``, or the ``passes`` of `Probe`, that bring the error down to ``rtol``.
        passes: The backward passes for each batch that this takes, second derivatives included.
        alpha: For `Mixed`, the weight of `Score` that gives the least variance.
    """

    parameter: str
    estimator: str
    error: float
    samples: int
    passes: int
    alpha: float | None = None


@dataclass(frozen=True)
class Advice:
    """The result of `advise`. ``print`` shows it as a table, and `estimator` is ready for `fisher`.

    Attributes:
        rtol: The relative error that was asked for.
        examples: The number of examples that the predictions are for.
        recommendation: As text, the estimator that brings the whole diagonal within ``rtol`` in the fewest
            backward passes.
        population_error: The relative error that even the exact diagonal of these examples has, as an
            estimate of their population's. None if there is only one example.
        notes: Caveats, such as why an estimator is left out.
        options: A forecast of each estimator for each parameter, and last for the total. Each has a
            ``parameter``, an ``estimator``, its relative ``error`` with one sample, the ``samples`` and
            backward ``passes`` that reach ``rtol``, and for `Mixed` the best ``alpha``.
    """

    rtol: float
    examples: int
    recommendation: str
    population_error: float | None
    notes: tuple[str, ...]
    options: tuple[EstimatorForecast, ...]

    @property
    def estimator(self) -> Estimator:
        """The recommended estimator, ready for `fisher`."""
        return _cheapest_estimator(self.options)

    def __str__(self) -> str:
        return format_advice(self, f"im.{self.recommendation}")


def format_advice(advice: Advice, recommended: str, words: Vocabulary = PYTHON) -> str:
    """The advice as a table, followed by the recommendation and the notes.

    Args:
        advice: The result of `advise`.
        recommended: What the reader types to get the recommended estimator, in Python or as flags.
        words: How the notes spell arguments: as Python or as flags.
    """
    title = f"For a diagonal within {format_percent(advice.rtol)}, over {advice.examples:,} examples:"

    columns = [Column("parameter"), Column("estimator")]
    columns += [Column(heading, justify="right") for heading in ("error at 1", "samples", "passes")]
    table = plain_table(columns, [_table_row(forecast) for forecast in advice.options])

    remarks = [f"Recommended: {recommended}"]
    if advice.population_error is not None:
        error = format_percent(advice.population_error)
        remarks.append(f"Even the exact diagonal of these examples is about {error} from the population's.")
    remarks += [f"Note: {words.spell(note)}" for note in advice.notes]
    return "\n".join([title, table, *map(paragraph, remarks)])


def _table_row(forecast: EstimatorForecast) -> tuple[str, str, str, str, str]:
    is_exact = forecast.estimator == "Exact"
    parameter = forecast.parameter if is_exact else ""  # named once, in the first of its rows
    estimator = forecast.estimator if forecast.alpha is None else f"Mixed({forecast.alpha:.2f})"
    samples = "-" if is_exact else f"{forecast.samples:,}"
    return parameter, estimator, format_percent(forecast.error), samples, f"{forecast.passes:,}"


def advise(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    rtol: float = 0.05,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    max_passes: int | None = 2048,
    progress: bool | None = None,
) -> Advice:
    """Predict each estimator's error on the diagonal, and what it costs to bring that down to ``rtol``.

    Nothing is sampled. An estimator's relative error follows from its `variance` and the exact diagonal:

        error = sqrt(sum of the entries' variances) / |diagonal|

    The data is read again for each number of passes of `Probe` that is tried (1 to 6, then a third more each
    time), and each reading costs about as much as `Exact`. Data that can be read only once is kept in memory.

    Args:
        model: The model, as for `fisher`.
        data: The inputs, in any form that `fisher` reads.
        family: The distribution that the model's output describes. It must be an exponential family.
        rtol: The relative error to reach, such as 0.05 for 5%.
        params: Names or glob patterns of the parameters to include.
        forward: ``forward(model, batch)``, for a model that needs a call of its own.
        batch_size: The size of the batches into which a tensor, mapping or Dataset is split.
        max_passes: Refuse a batch that needs more backward passes than this. None lifts the limit. If only
            `NegativeHessian` and `Mixed` exceed it, they are left out with a note, as they are for a model
            without second derivatives.
        progress: Whether to show a progress bar.

    Example:
        >>> import torch, infometric as im
        >>> im.advise(torch.nn.Linear(4, 2), torch.randn(20, 4), "categorical", rtol=0.01).recommendation
        'Exact(max_passes=1024)'
    """
    if not isinstance(rtol, Real) or not 1e-16 <= float(rtol) < math.inf:
        raise ArgumentError(f"rtol must be a number of at least 1e-16, such as 0.05 for 5%, not {rtol!r}.")
    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress)
    sweep.cache_data()

    forecaster = _Forecaster(sweep, float(rtol))
    forecasts = tuple(forecaster.forecasts())
    return Advice(
        rtol=float(rtol),
        examples=sweep.examples,
        recommendation=repr(_cheapest_estimator(forecasts)),
        population_error=forecaster.population_error(),
        notes=tuple(forecaster.notes),
        options=forecasts,
    )


class _Forecaster:
    """Computes every estimator's error and cost on one model and data set.

    A method's ``name`` is that of a parameter, or None for all parameters together. A *position* is
    one prediction of an example: a classifier has one, and a language model has one for each token.
    """

    def __init__(self, sweep: ClosedFormSweep, rtol: float) -> None:
        self.notes: list[str] = []
        self._sweep = sweep
        self._rtol = rtol
        self._spans = sweep.engine.layout.spans | {None: slice(None)}  # each name's slice of the diagonal
        self._probe_errors: dict[int, dict[str | None, float]] = {}  # by the number of passes, then by name

        # The most backward passes that any batch takes for the exact diagonal, for the expectations over
        # all possible labels that Mixed needs, and for one diagonal of second derivatives.
        self._exact_passes = 0
        self._moment_passes = 0
        self._hessian_passes = dict.fromkeys(self._spans, 0)
        self._any_single_position = False

        try:
            self._components = self._sum_label_components(second_order=True)
        except (TooLargeError, SecondDerivativeError) as error:
            self._components = self._sum_label_components(second_order=False)
            template = "NegativeHessian and Mixed are left out. {cause} {remedy}"
            self.notes.append(Phrase(template, cause=error.cause, remedy=error.remedy))

    def forecasts(self) -> Iterator[EstimatorForecast]:
        """Each estimator's forecast for each parameter, and last for the total."""
        for name in self._spans:
            yield from self._forecasts_for(name)

    def population_error(self) -> float | None:
        """The relative error of the examples' exact diagonal, as an estimate of their population's."""
        examples = self._sweep.examples
        if examples < 2:
            return None
        variance_of_mean = self._components.between_example_variance(examples, EntrywisePairing())
        variance_of_sum = variance_of_mean * examples**2
        return self._relative_error(variance_of_sum, name=None)

    def _sum_label_components(self, *, second_order: bool) -> VarianceComponents:
        """Sum the variance terms of the estimators that draw labels over the data, and record the costs."""

        def measure(step: StepWithGraph) -> Iterator[VarianceComponents]:
            self._exact_passes = max(self._exact_passes, step.exact_passes)
            self._moment_passes = max(self._moment_passes, label_moment_passes(step))
            if (step.positions.counts == 1).any():
                self._any_single_position = True

            components, derivatives = diagonal_label_components(
                step, self._sweep.max_passes, second_order=second_order
            )
            if derivatives is not None:
                passes_by_name = derivatives.costs | {None: derivatives.passes}
                for name, passes in passes_by_name.items():
                    self._hessian_passes[name] = max(self._hessian_passes[name], passes)
            yield components

        return self._sweep.sum_components(measure, second_order=second_order)

    def _forecasts_for(self, name: str | None) -> Iterator[EstimatorForecast]:
        parameter = _TOTAL if name is None else name
        yield EstimatorForecast(parameter, "Exact", error=0.0, samples=1, passes=self._exact_passes)

        passes = self._probe_passes_needed(name)
        yield EstimatorForecast(parameter, "Probe", self._probe_error(1, name), samples=passes, passes=passes)

        error = self._relative_error(self._components.first_order_variance, name)
        samples = self._samples_needed(error)
        yield EstimatorForecast(parameter, "Score", error, samples, passes=samples)

        if self._components.hessian_variance is None:
            return
        error, samples, passes = self._mixed_error_and_cost(0.0, name)
        yield EstimatorForecast(parameter, "NegativeHessian", error, samples, passes)

        components = self._components.select(self._spans[name])
        alpha = float(components.optimal_alpha(per_entry=False).clamp(0, 1))
        error, samples, passes = self._mixed_error_and_cost(alpha, name)
        yield EstimatorForecast(parameter, "Mixed", error, samples, passes, alpha)

    def _mixed_error_and_cost(self, alpha: float, name: str | None) -> tuple[float, int, int]:
        """The error of ``Mixed(alpha)`` with one sample, and the samples and passes that reach ``rtol``."""
        error = self._relative_error(self._components.mixed_variance(alpha), name)
        samples = self._samples_needed(error)

        passes = 0
        if alpha > 0:
            passes += samples  # for the scores
        if alpha < 1:
            passes += self._moment_passes if alpha > 0 else self._exact_passes
            # The samples are summed into at most GROUPS groups, and each takes its own second derivatives.
            passes += min(samples, DRAW_GROUPS) * self._hessian_passes[name]
        return error, samples, passes

    def _relative_error(self, variance_of_sum: Tensor, name: str | None) -> float:
        """The relative error of a parameter's diagonal, from each entry's variance, summed over examples."""
        span = self._spans[name]
        fisher_norm = norm(self._components.fisher[span])
        if not fisher_norm:
            return 0.0
        return math.sqrt(variance_of_sum[span].clamp_min(0).sum()) / fisher_norm

    def _samples_needed(self, error: float) -> int:
        """How many independent samples, each with this relative error, have a mean within ``rtol``."""
        return max(1, math.ceil((error / self._rtol) ** 2))

    def _probe_passes_needed(self, name: str | None) -> int:
        """The passes with which `Probe` is within ``rtol``."""
        if not self._any_single_position:
            # With several positions, every pass is an independent random estimate.
            return min(self._samples_needed(self._probe_error(1, name)), self._exact_passes)

        # With one position, each further pass instead computes one more of the terms that Exact sums. The
        # error then follows no simple law in the number of passes, so we search.
        passes = 1
        while passes < self._exact_passes and self._probe_error(passes, name) > self._rtol:
            passes += max(1, passes // 3)
        return min(passes, self._exact_passes)

    def _probe_error(self, passes: int, name: str | None) -> float:
        """The relative error of ``Probe(passes)``. Each new number of passes takes a sweep of the data."""
        if passes not in self._probe_errors:
            variance = probe_components(self._sweep, pairing=None, passes=passes).first_order_variance
            self._probe_errors[passes] = {key: self._relative_error(variance, key) for key in self._spans}
        return self._probe_errors[passes][name]


def _cheapest_estimator(forecasts: Sequence[EstimatorForecast]) -> Estimator:
    """The estimator that reaches ``rtol`` for the total in the fewest backward passes.

    Ties go to `Exact`, and then to `Probe`. Second derivatives come on top of the passes of `Exact`, so the
    estimators that use them never win.
    """
    # The total's forecasts come last, so they replace those of a parameter that is also called "total".
    totals = {forecast.estimator: forecast for forecast in forecasts if forecast.parameter == _TOTAL}
    best = min(totals["Exact"], totals["Probe"], totals["Score"], key=lambda forecast: forecast.passes)

    if best.estimator == "Probe":
        return Probe(best.samples)
    if best.estimator == "Score":
        return Score(best.samples)
    default = Exact()
    if default.max_passes is not None and best.passes > default.max_passes:
        return Exact(max_passes=None)
    return default
