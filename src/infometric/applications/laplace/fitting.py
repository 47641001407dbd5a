"""`laplace`: compute the Fisher and the evidence, and choose the prior."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from infometric.api import fisher
from infometric.applications.inverse import paired, selected_part, stored
from infometric.applications.laplace.linearised import LinearisedModel
from infometric.applications.laplace.posterior import Posterior
from infometric.core.errors import ArgumentError, DataError, ShapeError, check_count
from infometric.core.numerics import norm, upcast
from infometric.engine.engine import Engine
from infometric.estimators.empirical import Labels, labelled_rows
from infometric.geometry.families.lookup import FamilyLike, as_family
from infometric.geometry.predictive import log_likelihood, predictive
from infometric.metric.base import Metric
from infometric.metric.solvers import SolveError
from infometric.run.loop import Loop
from infometric.run.numbering import split_if_whole
from infometric.run.ranks import Ranks
from infometric.run.source import Source, as_source
from infometric.schedules.base import Schedule, StepWithGraph

_OPTIONS_BESIDE_METRIC = {"params", "forward", "weights", "batch_size", "progress", "group"}


def laplace(
    model: nn.Module,
    data: Any,
    family: FamilyLike,
    *,
    validation: Any = None,
    prior: float | Literal["evidence"] | None = None,
    metric: Metric | None = None,
    max_classes: int = 100,
    labels: Labels | None = None,
    check_fingerprints: bool = True,
    **options: Any,
) -> Posterior:
    """The Laplace approximation of a trained model's posterior, to predict with the linearised model.

    Give either ``validation`` or ``prior``. The model is not copied, and must keep its weights.

    Args:
        model: The trained model.
        data: Its training data, in any form that `fisher` takes. Only the evidence needs their labels.
        family: What the model's output means, as for `fisher`.
        validation: Labelled data that the model was not trained on. The prior is the one under which the
            predictions have the lowest loss on them.
        prior: The prior's precision, or ``"evidence"`` for the one with the highest marginal likelihood.
            For a network, that often predicts worse than no posterior at all.
        metric: The Fisher on ``data``, if it has been computed already.
        max_classes: With more classes than this, cover only each position's likeliest.
        labels: A function from a batch to its labels, as for `Empirical`.
        check_fingerprints: Whether to refuse a metric, or later a model, with other weights.
        **options: The keywords of `fisher`. Select the last layer or an adapter with ``params``. The
            ``structure`` is ``"ekfac"`` by default, and cannot be ``"implicit"``.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> posterior = im.laplace(model, torch.ones(3, 1), "gaussian", prior=1.0)
        >>> variance = posterior.predict(torch.tensor([[2.0]])).variance  # 2 * 2 / (3 + 1), and noise of 1
        >>> round(variance.item(), 3)
        2.0
    """
    _check_prior(prior, validation)
    check_count("max_classes", max_classes, least=2)
    params, forward, batch_size = (options.get(name) for name in ("params", "forward", "batch_size"))
    if metric is not None:
        if unused := options.keys() - _OPTIONS_BESIDE_METRIC:
            raise ArgumentError(f"metric is given, so {min(unused)} has no effect.\nLeave it out.")
        metric = selected_part(metric, model, params)
        params = list(metric.layout.shapes)

    source = as_source(data, batch_size, has_forward=forward is not None)
    held_out = None if validation is None else split_if_whole(validation, batch_size, forward is not None)
    engine = Engine(model, as_family(family), params, forward, source.batch_first, options.get("weights"))
    summing = _Summing(options.get("progress"), options.get("group"))
    fit = math.nan
    if source.replayable:
        fit, examples = summing(engine, source, partial(_fit_and_count, labels)).expand(2).tolist()
        if metric is not None and examples != metric.examples:
            raise ArgumentError(
                f"metric is of {metric.examples:,} examples and data has {examples:,.0f}, so the posterior "
                "would have the wrong width.\nPass the Fisher on data, or leave metric out."
            )

    if metric is None:
        defaults: dict[str, Any] = {"structure": "ekfac", "error": None}
        metric = fisher(model, data, family, **defaults | options)
    metric = paired(metric, engine, check_fingerprints)
    predictor = Engine(model, as_family(family), params, forward)  # whose batches have no weights
    priors = _priors_to_try(metric) if prior is None or prior == "evidence" else [float(prior)]
    linearised = LinearisedModel(predictor, stored(metric, priors[0] / metric.examples), max_classes)

    occam_factor = _occam_factor(metric, engine.parameters)
    if held_out is not None:
        totals = summing(
            predictor, held_out, partial(_predictive_log_likelihoods, linearised, labels, priors)
        )
        prior = _best_prior(priors, totals)
    elif prior == "evidence":
        bounds = (math.log(priors[0]), math.log(priors[-1]))
        best = minimize_scalar(lambda log: -occam_factor(math.exp(log)), bounds=bounds, method="bounded")
        prior = math.exp(best.x)

    assert prior is not None
    log_evidence = None if math.isnan(fit) else fit + occam_factor(float(prior))
    return Posterior(linearised, float(prior), log_evidence, check_fingerprints)


def _check_prior(prior: object, validation: object) -> None:
    if (validation is None) == (prior is None):
        raise ArgumentError(
            "Exactly one of validation and prior is needed.\nPass held-out batches with labels as "
            'validation=..., or a precision as prior=..., or prior="evidence".'
        )
    is_precision = isinstance(prior, Real) and not isinstance(prior, bool) and 0 < float(prior) < math.inf
    if not (is_precision or prior is None or (isinstance(prior, str) and prior == "evidence")):
        raise ArgumentError(f'prior must be a positive number or "evidence", not {prior!r}.')


@dataclass(frozen=True)
class _Summing:
    """Sums a function of each batch over some data, and over the ranks of a ``group``."""

    progress: bool | None
    group: "dist.ProcessGroup | None"

    def __call__(self, engine: Engine, source: Source, function: Callable[[StepWithGraph], Tensor]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device="cpu")

        def add(step: StepWithGraph) -> None:
            nonlocal total
            total = total + function(step)

        ranks = None if self.group is None else Ranks(self.group, engine.layout.device)
        progress = False if ranks and ranks.rank else self.progress
        with ranks.working() if ranks else nullcontext(lambda: None) as heartbeat:
            loop = Loop(engine, source, engine.runner.family, progress, watch=add)
            loop.run(Schedule(), after=lambda _: heartbeat())
        return sum(ranks.gather(total), torch.zeros_like(total)) if ranks else total


def _fit_and_count(labels: Labels | None, step: StepWithGraph) -> Tensor:
    """A batch's log-likelihood under the model itself (NaN without labels that fit), and its size."""
    fit = 0.0
    positions = step.positions
    try:
        for rows, outcomes in labelled_rows(step, labels, positions.chunks()):
            fit += _log_likelihoods(step, rows, outcomes, [None]).item()
    except (DataError, ShapeError):
        fit = math.nan
    return torch.tensor([fit, step.examples], dtype=torch.float64, device="cpu")


def _predictive_log_likelihoods(
    model: LinearisedModel, labels: Labels | None, priors: Sequence[float], step: StepWithGraph
) -> Tensor:
    """The log-likelihood of a batch's labels under the predictive of each prior, ``(D,)``."""
    totals = torch.zeros(len(priors), dtype=torch.float64, device="cpu")
    positions = step.positions
    for rows, outcomes in labelled_rows(step, labels, positions.one_per_example(positions.counts > 0)):
        totals += _log_likelihoods(step, rows, outcomes, list(model.covariances_at(step, rows, priors)))
    return totals


def _log_likelihoods(
    step: StepWithGraph, rows: Tensor, outcomes: Any, covariances: Sequence[Tensor | None]
) -> Tensor:
    """The log-likelihood of the ``outcomes`` at some rows, for each covariance of the outputs there."""
    mean = step.positions.at(rows)
    step.family.score(mean, outcomes)  # which refuses what is no outcome of the family
    sums = []
    for covariance in covariances:
        log_probs = log_likelihood(predictive(step.family, mean, covariance), outcomes, mean)
        sums.append(step.positions.apply_weights(rows, log_probs, power=1).sum())
    return torch.stack(sums).cpu()


def _priors_to_try(metric: Metric) -> list[float]:
    """Two in each decade, from the flattest prior that rounding allows to one that changes no prediction."""
    highest = math.ceil(math.log10(max(1e8, 1e3 * metric.trace())))
    priors = [10 ** (step / 2) for step in range(2 * highest, -9, -1)]
    for count, prior in enumerate(priors):
        try:
            stored(metric, prior / metric.examples)
        except SolveError:
            if count < 2:
                raise
            return priors[:count][::-1]
    return priors[::-1]


def _best_prior(priors: Sequence[float], log_likelihoods: Tensor) -> float:
    """The peak of the parabola through the best prior and its neighbours, on a logarithmic scale."""
    if not log_likelihoods.any():
        raise DataError("There is no label in validation.\nIf it is a generator, it may have been used up.")
    values = log_likelihoods.nan_to_num(nan=-math.inf, neginf=-math.inf).numpy()
    best = int(values.argmax())
    if not np.isfinite(values[best]):
        raise DataError("A label in validation has the probability zero under every prior.\nCorrect it.")
    if best in (0, len(priors) - 1) or not np.isfinite(values[best - 1 : best + 2]).all():
        return priors[best]

    below, peak, above = values[best - 1 : best + 2]
    steps = (above - below) / (2 * (2 * peak - below - above))
    return float(priors[best] * (priors[1] / priors[0]) ** steps)


def _occam_factor(metric: Metric, parameters: Mapping[str, Tensor]) -> Callable[[float], float]:
    """The log evidence less the log-likelihood, as a function of the prior."""
    squared_norm = math.fsum(norm(upcast(parameter.detach())) ** 2 for parameter in parameters.values())

    def log_factor(prior: float) -> float:
        damping = prior / metric.examples
        log_volume_ratio = metric.layout.size * math.log(damping) - metric.logdet(damping=damping)
        return (log_volume_ratio - prior * squared_norm) / 2

    return log_factor
