"""`residual`: test a family, or a model with it, by the identity of Soen and Sun's appendix I.

That residual is the estimate of `Score` minus that of `NegativeHessian`. It is not a label's residual
``t(y) - E[t]``, which `Expansion.residuals` gives. The docstring of `infometric.theory` has the notation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, check_count
from infometric.core.graph import float64_variable
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, float64_device, to_float64
from infometric.core.random import keyed_generator
from infometric.engine.second_order.derivatives import jacobian_rows
from infometric.engine.second_order.units import natural_parameters
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_exponential
from infometric.model.runner import Forward
from infometric.schedules.base import StepWithGraph
from infometric.theory.expansion import Expansion, components_at, expand_outputs, unmasked_outputs
from infometric.theory.hessian_products import hessian_vector_products, require_finite_derivatives
from infometric.theory.pairing import EntrywisePairing
from infometric.theory.sweep import ClosedFormSweep, unmasked_examples

_MAX_Z_SCORE = 5.0
_MAX_PARAMETERS_IN_FULL = 32  # the residual of a larger model is projected on random directions
_RANDOM_DIRECTIONS = 16
_TINY = 1e-300  # keeps a z-score of 0 / 0 at zero


@dataclass(frozen=True, eq=False)
class Residual:
    """The result of `residual`. ``print`` says whether the test passed.

    Attributes:
        value: The estimated residual for each of N predictions of E outputs, ``(N, E, E)``. For a model, its
            mean over the examples along the K ``directions``, ``(K, K)``.
        stderr: The standard error of each entry of ``value`` if the family is right, in closed form.
        z: The largest absolute z-score, among the entries of ``value`` and of the drawn statistics' mean.
        directions: For a model with P parameters, orthonormal rows ``(K, P)``: the identity if P is at most
            32, and otherwise 16 random directions.
    """

    value: Tensor
    stderr: Tensor
    z: float
    directions: Tensor | None = None

    @property
    def ok(self) -> bool:
        """Whether every entry is within five standard errors of zero."""
        return self.z <= _MAX_Z_SCORE

    def __str__(self) -> str:
        if self.ok:
            return f"The residual is zero within its noise (at most {self.z:.1f} standard errors)."
        return (
            f"The residual is {self.z:.1f} standard errors from zero: sample(), statistic() and "
            "log_partition() do not describe one distribution, unless an outcome is too rare for this many "
            "samples."
        )


def residual(
    family: str | ExponentialFamily,
    output: Any,
    *,
    samples: int = 100_000,
    seed: int = 0,
    model: nn.Module | None = None,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
) -> Residual:
    """Test that a family's sampler, sufficient statistic and log-partition function agree.

    Use it on a family that you have written. `Score` and `NegativeHessian` have the same mean (Soen and Sun,
    Theorem 3) because the mean of their difference, the residual of appendix I, is zero:

        E[Hessian(p(y)) / p(y)] = 0

    Here ``p(y)`` is the likelihood of a label that is drawn from ``p`` itself. This function estimates the
    residual from draws, and compares it with its standard error.

    By default the Hessian is with respect to the output, through the family's link function. If the residual
    is zero there, it is zero for every model, ReLU networks included. Given a ``model``, the Hessian is with
    respect to its parameters, as in the paper.

    Args:
        family: The family to test.
        output: A few outputs, laid out as a model's. Avoid outputs at which an outcome that matters would be
            drawn fewer than about ten times. With a ``model``, give its inputs instead, as for `fisher`.
        samples: The number of draws for each prediction, such as each row of logits.
        seed: The seed of the draws.
        model: A model of any size, in whose parameters to take the Hessian.
        params: Names or glob patterns of the model's parameters to include.
        forward: ``forward(model, batch)``, for a model that needs a call of its own.
        batch_size: The size of the batches into which the model's inputs are split.

    Example:
        >>> import torch, infometric as im
        >>> im.residual(im.families.Gamma(), torch.tensor([[0.5, -1.0]])).ok
        True
        >>> im.residual("poisson", torch.ones(2, 3), model=torch.nn.Linear(3, 1)).value.shape
        torch.Size([4, 4])
    """
    if isinstance(family, nn.Module):
        raise ArgumentError(
            "The family comes first.\nFor a model, call im.residual(family, inputs, model=model)."
        )
    check_count("samples", samples)
    check_count("seed", seed, least=0)

    if model is not None:
        sweep = ClosedFormSweep(model, output, family, params, forward, batch_size)
        return _model_residual(sweep, samples, seed)
    if (params, forward, batch_size) != (None, None, None):
        raise ArgumentError("params, forward and batch_size are about a model.\nPass model=... too.")
    return _family_residual(as_exponential(family), output, samples, seed)


class _ResidualEstimate(NamedTuple):
    """The residual on the labels drawn at one input. Every field can be summed over independent inputs.

    Attributes:
        value: The estimate of `Score` minus that of `NegativeHessian`, ``(P, P)``.
        variance: The variance of each entry of ``value``.
        fisher: The exact Fisher, ``(P, P)``.
        mean_score: The mean gradient of the log-likelihood, ``(P,)``, which should be near zero too.
    """

    value: Tensor
    variance: Tensor
    fisher: Tensor
    mean_score: Tensor

    @classmethod
    def from_labels(cls, at: Expansion, labels: Tensor) -> Self:
        components = components_at(at, EntrywisePairing(), second_order=True)
        return cls(
            value=at.estimate(labels, alpha=1) - at.estimate(labels, alpha=0),
            variance=components.difference_variance().clamp_min(0) / len(labels),
            fisher=components.fisher,
            mean_score=at.residuals(labels).mean(0).flatten() @ at.jacobian.flatten(0, 1),
        )

    def z_scores(self) -> Tensor:
        """Each entry's absolute value over its standard error."""
        rounding = 1e-9 * self.fisher.abs().max()  # even an entry without variance has rounding error
        return self.value.abs() / (self.variance.sqrt() + rounding + _TINY)


def _family_residual(family: ExponentialFamily, output: Any, samples: int, seed: int) -> Residual:
    """The residual at each position of some outputs, with those outputs as the parameters."""
    if not isinstance(output, Tensor):
        output = torch.as_tensor(output, device="cpu")
    arranged = family.arrange(to_float64(output.detach()))
    event_shape = arranged.shape[arranged.ndim - family.event_ndim :]  # that of one position's output
    outputs = arranged.reshape(-1, *event_shape)
    family.cumulants(outputs)  # raises if an output is invalid

    estimates = []
    z_scores = []
    for position, position_output in enumerate(outputs.split(1)):
        with float64_variable(position_output) as point:
            at = expand_outputs(family, point, [point], second_order=True)
        labels = _draw_labels(at, samples, seed * len(outputs) + position)
        estimate = _ResidualEstimate.from_labels(at, labels)
        estimates.append(estimate)
        z_scores.append(estimate.z_scores())

        statistic_variances, _ = at.cumulants.marginals()
        statistic_stderr = (statistic_variances / samples).sqrt()
        z_scores.append(at.residuals(labels).mean(0).abs() / (statistic_stderr + _TINY))

    values = torch.stack([estimate.value for estimate in estimates])
    variances = torch.stack([estimate.variance for estimate in estimates])
    return Residual(values, variances.sqrt(), _largest(z_scores))


def _model_residual(sweep: ClosedFormSweep, samples: int, seed: int) -> Residual:
    """The mean residual over a model's examples, along a few directions in parameter space."""
    directions = _choose_directions(sweep.engine.layout, seed)
    estimates: list[_ResidualEstimate] = []

    def add_batch(step: StepWithGraph) -> None:
        parameters = list(step.parameters.values())
        for example in unmasked_examples(step):
            at = _expand_along(directions, sweep.family, unmasked_outputs(step, example), parameters)
            example_seed = (seed << 32) + len(estimates)
            estimates.append(_ResidualEstimate.from_labels(at, _draw_labels(at, samples, example_seed)))

    sweep.for_each_batch(add_batch, second_order=True)
    fields = zip(*estimates, strict=True)
    total = _ResidualEstimate(*(torch.stack(field).sum(0) for field in fields))

    # A score's variance is the Fisher's diagonal. The floor allows for rounding error where that is zero.
    score_variance = total.fisher.diagonal().clamp_min(1e-18 * float(total.fisher.max()))
    score_stderr = (score_variance / samples).sqrt()
    z = _largest([total.z_scores(), total.mean_score.abs() / (score_stderr + _TINY)])
    return Residual(total.value / sweep.examples, total.variance.sqrt() / sweep.examples, z, directions)


def _choose_directions(layout: Layout, seed: int) -> Tensor:
    """Orthonormal directions ``(K, P)``: every axis of a small model, and otherwise a few at random."""
    device = float64_device(layout.device)
    if layout.size <= _MAX_PARAMETERS_IN_FULL:
        return torch.eye(layout.size, dtype=torch.float64, device=device)

    require_memory(
        32 * _RANDOM_DIRECTIONS * layout.size,
        device,
        f"{_RANDOM_DIRECTIONS} directions over {layout.size:,} parameters",
        "Select fewer with params=[...].",
    )
    columns = torch.empty(layout.size, _RANDOM_DIRECTIONS, dtype=torch.float64, device=device)
    columns.normal_(generator=keyed_generator(device, seed, 0))
    directions: Tensor = torch.linalg.qr(columns).Q.T
    return directions


def _expand_along(
    directions: Tensor, family: ExponentialFamily, outputs: Tensor, parameters: Sequence[Tensor]
) -> Expansion:
    """The expansion of ``outputs`` in K coordinates: how far the parameters move along each direction."""
    natural = natural_parameters(family, outputs)
    projected_gradients = []
    projected_hessians = []
    for gradient in jacobian_rows(natural, parameters, create_graph=True):
        require_finite_derivatives(gradient)
        projected_gradients.append(directions @ cast_like(gradient.detach(), directions))
        projected_hessians.append(hessian_vector_products(gradient, parameters, directions) @ directions.T)

    return Expansion(
        family,
        output=to_float64(outputs.detach()),
        point=natural.new_zeros(len(directions)),
        jacobian=torch.stack(projected_gradients).unflatten(0, natural.shape).to(natural),
        hessian=torch.stack(projected_hessians).unflatten(0, natural.shape).to(natural),
    )


def _draw_labels(at: Expansion, samples: int, seed: int) -> Tensor:
    """Draw labels, after checking that they and their scores fit in memory."""
    bytes_needed = 64 * samples * max(at.output.numel(), len(at.point))
    require_memory(bytes_needed, at.output.device, f"{samples:,} draws", "Use fewer samples.")
    return at.draw(samples, seed)


def _largest(z_scores: Sequence[Tensor]) -> float:
    """The largest of all z-scores. A NaN counts as infinite, so that it fails the test."""
    maxima = torch.stack([scores.max() for scores in z_scores])
    return float(maxima.nan_to_num(torch.inf).max())
