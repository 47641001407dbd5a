"""Closed forms for a data set: `variance`, `covariance`, `cross_covariance` and `optimal_alpha`.

P is the number of parameters. A ``pairing`` says for which pairs of a matrix's entries the covariance is
computed (see pairing.py); None stands for the variance of the diagonal alone.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from infometric.core.errors import DataError, check_choice, check_count
from infometric.estimators.base import Estimator
from infometric.estimators.hessian import MAX_PASSES
from infometric.estimators.probe import Exact, Probe
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.model.runner import Forward
from infometric.theory.closed_forms import label_components, probe_components
from infometric.theory.components import VarianceComponents, alpha_and_samples
from infometric.theory.pairing import EntrywisePairing, FullPairing, Pairing
from infometric.theory.sweep import ClosedFormSweep

#: What an estimate's error is measured against: the Fisher of these inputs, or that of their population.
ErrorTarget = Literal["dataset", "population"]

_PAIRING_OF_STRUCTURE: dict[str, Pairing | None] = {
    "diagonal": None,
    "dense": EntrywisePairing(),
    "full": FullPairing(),
}


def variance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    estimator: Estimator,
    *,
    structure: str = "diagonal",
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: ErrorTarget = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Any:
    """The variance of each entry of what `fisher` would return, computed without sampling.

    Use it to compare estimators, or to choose a number of samples, before you run one. At one input, a single
    label gives the entry ``ij`` these variances (Soen and Sun, Theorems 4 and 6, and equation A.11):

        Score              V1 = Var((J_i . delta) (J_j . delta))
        NegativeHessian    V2 = Var(H_ij . delta)
        Mixed(alpha)       alpha^2 V1 + (1 - alpha)^2 V2 + 2 alpha (1 - alpha) X

    Here ``J_i`` and ``H_ij`` are the first and second derivatives of the output's natural parameter,
    ``delta`` is the label's sufficient statistic minus its mean, and ``X`` is the `cross_covariance`. With N
    samples on each of B inputs, the variance is the sum over the inputs, divided by ``B^2 N``.

    Examples with several positions (predictions, such as one for each token) are covered too, and so is
    `Probe`. For a diagonal, the variance of `Score` or `Probe` costs about as much as a run of `Exact`.

    Args:
        model: The model, as for `fisher`.
        data: The inputs, in any form that `fisher` reads. For one input, give a batch of one.
        family: The distribution that the model's output describes, such as ``"categorical"``. It must be an
            exponential family.
        estimator: `Score`, `NegativeHessian`, `Mixed`, `Probe` or `Exact`.
        structure: ``"diagonal"`` or ``"dense"``.
        params: Names or glob patterns of the parameters to include.
        forward: ``forward(model, batch)``, for a model that needs a call of its own.
        error: ``"dataset"`` holds the inputs fixed, so that only the estimator is random. ``"population"``
            adds the variance of drawing as many new inputs from the same population, which is estimated
            from these inputs without bias.
        batch_size: The size of the batches into which a tensor, mapping or Dataset is split.
        max_passes: Refuse a batch that needs more backward passes than this. None lifts the limit.
        progress: Whether to show a progress bar.

    Returns:
        For ``"diagonal"``, a tensor of each parameter's shape, by name. For ``"dense"``, a ``(P, P)`` tensor.
        Both are in float64.

    Example:
        >>> import torch, infometric as im
        >>> model, inputs = torch.nn.Linear(2, 1), torch.tensor([[1.0, 2.0]])
        >>> im.variance(model, inputs, "gaussian", im.Score(samples=4))["weight"]
        tensor([[0.5000, 8.0000]], dtype=torch.float64)
    """
    check_choice("structure", structure, ("diagonal", "dense"))
    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress)
    variances = _estimator_covariance(sweep, estimator, _PAIRING_OF_STRUCTURE[structure], error)
    return _unflatten_diagonal(sweep, variances.clamp_min_(0))


def covariance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    estimator: Estimator,
    *,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: ErrorTarget = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Tensor:
    """The covariance of every two entries of a dense estimate (Soen and Sun, Theorems 4 and 6).

    The arguments are those of `variance`. The result has ``P^4`` elements, so select few parameters.

    Returns:
        A ``(P, P, P, P)`` tensor in float64. At ``[i, j, k, l]`` it holds the covariance of the estimate's
        entries ``ij`` and ``kl``.

    Example:
        >>> import torch, infometric as im
        >>> model, inputs = torch.nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 2.0]])
        >>> round(im.covariance(model, inputs, "gaussian", im.Score())[0, 0, 1, 1].item(), 6)
        8.0
    """
    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress)
    return _estimator_covariance(sweep, estimator, FullPairing(), error)


def cross_covariance(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    samples: int = 1,
    structure: str = "diagonal",
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: ErrorTarget = "dataset",
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Any:
    """The covariance of `Score` with `NegativeHessian` when both use the same labels.

    At one input, with N ``samples`` (Soen and Sun, appendix F):

        Cov(Score_ij, NegativeHessian_kl) = -E[(J_i . delta) (J_j . delta) (H_kl . delta)] / N

    This third moment is zero if ``delta`` has a symmetric distribution, as it has for a Gaussian of known
    variance. The letters and the other arguments are those of `variance`.

    Returns:
        Each entry's covariance between the two estimators, in the form that `variance` returns. With
        ``structure="full"``, the covariance for all ``ij`` and ``kl``, as a ``(P, P, P, P)`` tensor.
    """
    check_choice("structure", structure, _PAIRING_OF_STRUCTURE)
    check_choice("error", error, ("dataset", "population"))
    check_count("samples", samples)
    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress)
    pairing = _PAIRING_OF_STRUCTURE[structure]

    components = label_components(sweep, pairing, second_order=True)
    assert components.cross_covariance is not None
    summed = components.cross_covariance / samples
    return _unflatten_diagonal(sweep, _covariance_of_mean(summed, components, sweep.examples, pairing, error))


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

    Here ``V1`` and ``V2`` are the variances of `Score` and `NegativeHessian`, and ``X`` is their covariance,
    each summed over the inputs and the entries. This minimises equation A.11 of Soen and Sun. Where the two
    estimators coincide, the result is 1.

    The best ``alpha`` is the same for a data set and its population, and for any number of samples. No label
    is drawn to find it, so using it adds no bias.

    The arguments are those of `variance`, and two more. ``per_entry=True`` finds the best ``alpha`` of each
    entry separately. ``clip=False`` allows values outside [0, 1], which `Mixed` does not accept.

    Returns:
        A float; with ``per_entry``, tensors in the form that `variance` returns.

    Example:
        A linear model has no second derivatives, so `NegativeHessian` is exact for it:

        >>> import torch, infometric as im
        >>> im.optimal_alpha(torch.nn.Linear(4, 3), torch.randn(10, 4), "categorical")
        0.0
    """
    check_choice("structure", structure, ("diagonal", "dense"))
    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress)
    components = label_components(sweep, _PAIRING_OF_STRUCTURE[structure], second_order=True)

    alpha = components.optimal_alpha(per_entry=per_entry)
    if clip:
        alpha = alpha.clamp(0, 1)
    return _unflatten_diagonal(sweep, alpha) if per_entry else float(alpha)


def _estimator_covariance(
    sweep: ClosedFormSweep, estimator: Estimator, pairing: Pairing | None, error: ErrorTarget
) -> Tensor:
    """An estimate's covariance, in the shape of the ``pairing``, or ``(P,)`` for the diagonal."""
    check_choice("error", error, ("dataset", "population"))
    if isinstance(estimator, Probe | Exact):
        passes = estimator.passes if isinstance(estimator, Probe) else sys.maxsize  # enough to be exact
        components = probe_components(sweep, pairing, passes)
        summed = components.first_order_variance
    else:
        alpha, samples = alpha_and_samples(estimator)
        components = label_components(sweep, pairing, second_order=alpha != 1)
        summed = components.mixed_variance(alpha) / samples
    return _covariance_of_mean(summed, components, sweep.examples, pairing, error)


def _covariance_of_mean(
    summed: Tensor, components: VarianceComponents, examples: int, pairing: Pairing | None, error: ErrorTarget
) -> Tensor:
    """The covariance of the mean over the examples, from the sum of their separate covariances."""
    within_examples = summed / examples**2
    if error == "dataset":
        return within_examples

    if examples < 2:
        raise DataError('One example says nothing of a population.\nGive more, or use error="dataset".')
    # The law of total variance. The second term is from the exact Fishers, so it counts no label noise again.
    return within_examples + components.between_example_variance(examples, pairing or EntrywisePairing())


def _unflatten_diagonal(sweep: ClosedFormSweep, values: Tensor) -> Tensor | dict[str, Tensor]:
    """Split a diagonal's flat values into a tensor for each parameter. A dense result stays as it is."""
    if values.ndim == 1:
        return sweep.engine.layout.unflatten(values)
    return values
