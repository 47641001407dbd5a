"""How far each estimator strays, in closed form."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from infometric.core.errors import DataError, check_choice, check_count
from infometric.core.numerics import to_float64
from infometric.engine.second_order.derivatives import SecondDerivatives, flat_gradient
from infometric.engine.second_order.units import UnitDiagonals
from infometric.estimators.base import Estimator, require_passes
from infometric.estimators.hessian import MAX_PASSES, label_passes
from infometric.estimators.probe import Exact, PassAssignment, Probe, assign_passes
from infometric.geometry.factors import ExplicitFactor
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.softmax import SoftmaxFactor
from infometric.model.outputs import Forward
from infometric.run.second_order import label_tables
from infometric.schedules.base import LiveStep
from infometric.theory.expansion import example_outputs, expand_example, parts_at, require_pairs
from infometric.theory.parts import Entrywise, Full, Pairing, Parts, weights_of
from infometric.theory.survey import Survey

Error = Literal["dataset", "population"]
_PAIRINGS: dict[str, Pairing | None] = {"diagonal": None, "dense": Entrywise(), "full": Full()}


def variance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    estimator: Estimator,
    *,
    structure: str = "diagonal",
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: Error = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Any:
    """The variance of each entry of what `fisher` would return, without sampling.

    These are Theorems 4 and 6 and equation A.11 of Soen and Sun, extended to data sets, to several
    positions and to `Probe`. For a diagonal, `Score` and `Probe` cost about as much as `Exact`.

    Args:
        model: As for `fisher`, like the other arguments that it has.
        data: The inputs. For one input, give a batch of one.
        family: What the output means.
        estimator: `Score`, `NegativeHessian`, `Mixed`, `Probe` or `Exact`.
        structure: ``"diagonal"`` or ``"dense"``.
        params: Names or glob patterns.
        forward: How to call the model.
        error: ``"dataset"`` holds the inputs fixed. ``"population"`` draws as many anew from the
            population that they came from, whose spread it estimates from them without bias.
        batch_size: How to split a whole tensor, mapping or Dataset.
        max_passes: Refuse a batch that needs more backward passes. None lifts the limit.
        progress: Whether to show a bar.

    Returns:
        In float64: a tensor per parameter for ``"diagonal"``, a ``(P, P)`` tensor for ``"dense"``.

    Example:
        >>> import torch, infometric as im
        >>> model, inputs = torch.nn.Linear(2, 1), torch.tensor([[1.0, 2.0]])
        >>> im.variance(model, inputs, "gaussian", im.Score(samples=4))["weight"]
        tensor([[0.5000, 8.0000]], dtype=torch.float64)
    """
    check_choice("structure", structure, ("diagonal", "dense"))
    survey = Survey(model, data, family, params, forward, batch_size, max_passes, progress)
    return _shaped(survey, _of_estimator(survey, estimator, structure, error).clamp_min_(0))


def covariance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    estimator: Estimator,
    *,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: Error = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Tensor:
    """The covariance of the entries ``ij`` and ``kl`` of a dense estimate, ``(P, P, P, P)``.

    The arguments are those of `variance`.
    """
    survey = Survey(model, data, family, params, forward, batch_size, max_passes, progress)
    return _of_estimator(survey, estimator, "full", error)


def cross_covariance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    samples: int = 1,
    structure: str = "diagonal",
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: Error = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Any:
    """The covariance of `Score` with `NegativeHessian` on the same ``samples`` labels (appendix F).

    The other arguments and the result are those of `variance`. ``structure="full"`` gives the covariance
    of the first's entry ``ij`` with the second's ``kl``, ``(P, P, P, P)``.
    """
    check_choice("structure", structure, _PAIRINGS)
    check_choice("error", error, ("dataset", "population"))
    check_count("samples", samples)
    survey = Survey(model, data, family, params, forward, batch_size, max_passes, progress)
    parts = _gather_labels(survey, structure, second=True)
    assert parts.cross is not None
    return _shaped(survey, _of_mean(survey, parts, parts.cross / samples, structure, error))


def optimal_alpha(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    structure: str = "diagonal",
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    per_entry: bool = False,
    clip: bool = True,
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Any:
    """The ``alpha`` at which `Mixed` has the least total variance.

        alpha = (V2 - X) / (V1 + V2 - 2 X)

    Here ``V1`` and ``V2`` are the variances of `Score` and `NegativeHessian`, and ``X`` their covariance.
    It is the same for a data set and its population and for any number of samples, and as no label is
    drawn, using it adds no bias. Where the two estimators coincide it is 1.

    The arguments are those of `variance`, and two more. ``per_entry`` gives each entry's own best, in the
    form that `variance` returns, in place of one float. ``clip=False`` lets it leave [0, 1].
    """
    check_choice("structure", structure, ("diagonal", "dense"))
    survey = Survey(model, data, family, params, forward, batch_size, max_passes, progress)
    alpha = _gather_labels(survey, structure, second=True).best_alpha(shared=not per_entry)
    alpha = alpha.clamp(0, 1) if clip else alpha
    return _shaped(survey, alpha) if per_entry else float(alpha)


def label_diagonal(step: LiveStep, limit: int | None, second: bool) -> tuple[Parts, SecondDerivatives | None]:
    """A batch's parts for the diagonal, in memory linear in the parameters and within ``limit`` passes.

    They are those of `Score`. With ``second``, those of `NegativeHessian` and the derivatives come too.
    """
    passes = label_passes(step)
    require_passes("The closed form", limit, passes)
    units, curvature = UnitDiagonals(step.evaluation), None
    if second:
        curvature = SecondDerivatives(units, step.positions.rows)
        passes *= 1 + curvature.passes
        require_passes("The variance of NegativeHessian", limit, passes, curvature.costs)
    return _totals(units, *label_tables(step, units, curvature)), curvature


def gather_probes(survey: Survey, structure: str, passes: int) -> Parts:
    """The parts of ``Probe(passes)``."""
    pairing = _pairing_for(survey, structure)
    if pairing is None:
        return survey.total(lambda step: [_probe_diagonal(step, passes)], second=False)
    return survey.total(lambda step: (_probe_at(step, e, passes, pairing) for e in _counted(step)), False)


def spread(parts: Parts, examples: int, pairing: Pairing) -> Tensor:
    """The variance that the mean Fisher of so many examples has from their being a sample."""
    return (parts.squares - pairing.pair(parts.fisher, parts.fisher) / examples) / (examples * (examples - 1))


def _gather_labels(survey: Survey, structure: str, second: bool) -> Parts:
    """The parts of the estimators that draw labels; of `Score` alone unless ``second``."""
    pairing = _pairing_for(survey, structure)
    if pairing is None:
        return survey.total(lambda step: [label_diagonal(step, survey.max_passes, second)[0]], second)

    def measure(step: LiveStep) -> Iterator[Parts]:
        passes = label_passes(step) * (1 + survey.engine.layout.size if second else 1)
        require_passes("The closed form", survey.max_passes, passes)
        return (parts_at(expand_example(step, e, second), pairing, second) for e in _counted(step))

    return survey.total(measure, second)


def _of_estimator(survey: Survey, estimator: Estimator, structure: str, error: Error) -> Tensor:
    check_choice("error", error, ("dataset", "population"))
    if isinstance(estimator, Probe | Exact):
        parts = gather_probes(survey, structure, getattr(estimator, "passes", sys.maxsize))
        return _of_mean(survey, parts, parts.first, structure, error)
    alpha, samples = weights_of(estimator)
    parts = _gather_labels(survey, structure, second=alpha != 1)
    return _of_mean(survey, parts, parts.mixed(alpha) / samples, structure, error)


def _of_mean(survey: Survey, parts: Parts, summed: Tensor, structure: str, error: Error) -> Tensor:
    """From the sum of the examples' variances to the variance of their mean."""
    if error == "dataset":
        return summed / survey.examples**2
    if survey.examples < 2:
        raise DataError('One example says nothing of a population.\nGive more, or use error="dataset".')
    # The spread of the exact matrices has no sampling noise in it, so the two add.
    return summed / survey.examples**2 + spread(parts, survey.examples, _PAIRINGS[structure] or Entrywise())


def _probe_diagonal(step: LiveStep, passes: int) -> Parts:
    """The parts of ``Probe(passes)``: ``Var (sum_k sign_k w_k)^2 = 4 sum_{k<l} w_k^2 w_l^2``."""
    units = UnitDiagonals(step.evaluation)
    fisher, variance = units.zeros(), units.zeros()
    for allotment in assign_passes(step, step.positions.counts > 0, passes - 1, 1):
        earlier = units.zeros()
        for rows, vectors, signed in _probe_vectors(step, allotment):
            squares = units.squares(step.positions.assemble([(rows, vectors)]))
            fisher += squares
            if signed:
                variance.addcmul_(earlier, squares, value=4 / allotment.probes)
                earlier += squares
    return _totals(units, fisher, variance)


def _probe_at(step: LiveStep, example: int, passes: int, pairing: Pairing) -> Parts:
    """For ``g = sum_k sign_k w_k``, ``Cov(g g^T)`` is a normal vector's less twice ``sum_k w_k^4``."""
    outputs, parameters = example_outputs(step, example), list(step.parameters.values())
    (allotment,) = assign_passes(step, torch.arange(step.examples, device="cpu") == example, passes - 1, 1)
    places = step.positions.mask[example].cumsum(0) - 1
    found, signs = [], []
    for rows, vectors, signed in _probe_vectors(step, allotment):
        found.append(to_float64(flat_gradient(outputs[places[rows % len(places)]], parameters, vectors)))
        signs.append(signed)
    columns = torch.stack(found)
    probed, fisher = columns[torch.tensor(signs, device=columns.device)], columns.T @ columns
    noise = pairing.crossed(probed.T @ probed) - 2 * pairing.fourth(probed.new_ones(len(probed)), probed)
    return Parts(fisher, pairing.pair(fisher, fisher), noise / max(1, allotment.probes))


def _probe_vectors(step: LiveStep, allotment: PassAssignment) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """A factor of the Fisher as `Probe` splits it: rows, a vector for each, and whether it gets a sign."""
    rank = step.family.rank(step.positions.event)
    for rows in step.positions.one_per_example(allotment.examples):
        factor = step.family.factor(step.positions.at(rows))
        assert isinstance(factor, ExplicitFactor | SoftmaxFactor)
        if allotment.columns:
            yield from ((rows, column, False) for column in factor.columns(min(allotment.columns, rank)))
        if allotment.probes:
            yield from ((rows, vector, True) for vector in factor.signed(allotment.columns))


def _totals(units: UnitDiagonals, fisher: Tensor, *variances: Tensor) -> Parts:
    return Parts(units.total(fisher), *(units.total(table, 2) for table in (fisher.square(), *variances)))


def _pairing_for(survey: Survey, structure: str) -> Pairing | None:
    if (pairing := _PAIRINGS[structure]) is not None:
        require_pairs(survey.engine.layout.size, pairing, survey.engine.layout.device)
    return pairing


def _counted(step: LiveStep) -> list[int]:
    return step.positions.counts.nonzero()[:, 0].tolist()


def _shaped(survey: Survey, values: Tensor) -> Tensor | dict[str, Tensor]:
    return survey.engine.layout.unflatten(values) if values.ndim == 1 else values
