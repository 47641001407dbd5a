"""A model's first and second derivatives at one input, and the estimators' variances that follow from them.

The docstring of `infometric.theory` has the notation, and the reference to Soen and Sun's paper.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, DataError, ShapeError, TooLargeError, check_count
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.engine.second_order.derivatives import isolated_outputs, jacobian_rows
from infometric.engine.second_order.units import natural_parameters
from infometric.estimators.base import Estimator
from infometric.geometry.families.cumulants import Cumulants
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_exponential
from infometric.model.runner import Forward
from infometric.schedules.base import StepWithGraph
from infometric.theory.components import VarianceComponents, alpha_and_samples
from infometric.theory.hessian_products import require_finite_derivatives, sketch_hessians
from infometric.theory.pairing import EntrywisePairing, FullPairing, Pairing, second_moment
from infometric.theory.sweep import ClosedFormSweep

_DEFAULT_PROBES = 100
_BYTES_PER_ELEMENT = 16  # for memory checks: a float64, and room for a copy
_SELECT_FEWER = "Select fewer with params=[...]."


class _QuadratureRule(NamedTuple):
    """K weighted vectors (*nodes*) at each position, which replace an expectation over labels by a sum.

    For ``m`` of 2, 3 or 4, the expected ``m``-fold outer product of the residual ``t(y) - E[t]`` is exactly
    the weighted sum of the vectors' ``m``-fold outer products.

    Attributes:
        vectors: The vectors of `Cumulants.nodes`, ``(T, K, C)``.
        weights: Their weights in the second, third and fourth moment, ``(3, T, K)``.
    """

    vectors: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Expansion:
    """A model's second-order Taylor expansion in its parameters, at one input. Get one from `expand`.

    What is expanded is the natural parameter of the output distribution, such as a classifier's logits. From
    it follow the exact Fisher, any estimate of it, the estimates' variances and the `bounds`, all in float64.

    In the shapes, the input has T independent positions, or predictions: one for a classifier, and one for
    each token of a language model. Each has an output of the shape ``event`` and a sufficient statistic of
    size C. There are P parameters.

    Attributes:
        family: The output distribution.
        output: The model's output, ``(T, *event)``.
        point: The flat parameters, ``(P,)``.
        jacobian: ``J``, the natural parameter's first derivatives, ``(T, C, P)``.
        hessian: ``H``, its second derivatives, ``(T, C, P, P)``; None if they were not materialised.
        sketch: If ``H`` was only multiplied by random vectors (*probes*), each probe's estimate of the inner
            products between the ``T * C`` matrices of ``H``, ``(probes, T * C, T * C)``.
    """

    family: ExponentialFamily
    output: Tensor
    point: Tensor
    jacobian: Tensor
    hessian: Tensor | None
    sketch: Tensor | None = None

    @cached_property
    def cumulants(self) -> Cumulants:
        """The cumulants of the sufficient statistic at each position."""
        return self.family.cumulants(self.output)

    def fisher(self) -> Tensor:
        """The exact Fisher ``J^T I J``, where ``I`` is the statistic's covariance, as ``(P, P)``."""
        vectors, (second_weights, _, _) = self._quadrature
        scores = (vectors @ self.jacobian).flatten(0, 1)
        return second_moment(second_weights.flatten(), scores)

    def draw(self, samples: int, seed: int = 0) -> Tensor:
        """Draw labels from the model's output distribution, as ``(samples, T, ...)``."""
        check_count("samples", samples)
        check_count("seed", seed, least=0)
        with as_global_rng(keyed_generator(self.output.device, seed)):
            labels = self.family.draw(self._repeated_output(samples))
        return labels.view(samples, len(self.output), *labels.shape[1:])

    def residuals(self, labels: Tensor) -> Tensor:
        """``delta = t(y) - E[t]``: each label's sufficient statistic minus its mean, as ``(N, T, C)``.

        Args:
            labels: N draws, ``(N, T, ...)``. If there is one position, its axis may be left out.
        """
        labels = torch.as_tensor(labels, device=self.output.device)
        positions = len(self.output)
        has_position_axis = labels.shape[1:2] == (positions,)
        if not labels.ndim or not len(labels) or (positions > 1 and not has_position_axis):
            raise ShapeError(
                f"The labels have the shape {tuple(labels.shape)}.\nGive one row per draw, with a label for "
                f"each of the {positions} positions."
            )

        draws = len(labels)
        flat_labels = labels.flatten(0, 1) if has_position_axis else labels
        return self.family.residual(self._repeated_output(draws), flat_labels).view(draws, positions, -1)

    def estimate(self, labels: Tensor, alpha: float) -> Tensor:
        """The estimate that ``Mixed(alpha)`` gives on some labels, as ``(P, P)``.

            alpha mean(s s^T) + (1 - alpha) (F - mean(delta) . H)

        Here ``delta`` is a label's residual, ``s = J^T delta`` is its score, and ``F`` is the exact Fisher.

        Args:
            labels: N draws, ``(N, T, ...)``, such as those of `draw`.
            alpha: 1 for `Score`, 0 for `NegativeHessian`, or any other weight.
        """
        if not isinstance(alpha, Real) or not math.isfinite(alpha):
            raise ArgumentError(f"alpha must be a number, such as 1 for Score, not {alpha!r}.")

        residuals = self.residuals(labels).flatten(1)
        scores = residuals @ self.jacobian.flatten(0, 1)
        score_estimate = scores.T @ scores / len(scores)
        if alpha == 1:
            return score_estimate

        fisher = self.fisher()
        hessian_estimate = fisher - torch.einsum("a,aij->ij", residuals.mean(0), stacked_hessians(self))
        return alpha * score_estimate + (1 - alpha) * hessian_estimate

    def variance(self, estimator: Estimator) -> Tensor:
        """The variance of each entry of an estimate, as ``(P, P)``.

        The ``estimator`` is `Score`, `NegativeHessian` or `Mixed`. The formulas are those of
        `infometric.variance` (Soen and Sun, Theorems 4 and 6, and equation A.11).
        """
        return self._covariance(estimator, EntrywisePairing()).clamp_min_(0)

    def covariance(self, estimator: Estimator) -> Tensor:
        """The covariance of every two entries of an estimate, as ``(P, P, P, P)``. See `variance`."""
        return self._covariance(estimator, FullPairing())

    def __repr__(self) -> str:
        positions, size, parameters = self.jacobian.shape
        return f"<Expansion: {positions:,} x {size:,} natural parameters, {parameters:,} parameters>"

    def _covariance(self, estimator: Estimator, pairing: Pairing) -> Tensor:
        alpha, samples = alpha_and_samples(estimator)
        return components_at(self, pairing, second_order=alpha != 1).mixed_variance(alpha) / samples

    @cached_property
    def _quadrature(self) -> _QuadratureRule:
        statistics = self.cumulants.mean.numel()
        require_memory(
            _BYTES_PER_ELEMENT * self.cumulants.node_count * statistics,
            self.output.device,
            f"a table of the moments of {statistics:,} statistics",
            'Use im.variance(structure="diagonal").',
        )
        nodes = list(self.cumulants.nodes())
        vectors = [node.vector for node in nodes]
        weights = [torch.stack([node.second, node.third, node.fourth]) for node in nodes]
        return _QuadratureRule(torch.stack(vectors, 1), torch.stack(weights, -1))

    def _repeated_output(self, count: int) -> Tensor:
        """The output, once for each of ``count`` draws, as ``(count * T, *event)``."""
        return self.output.expand(count, *self.output.shape).flatten(0, 1)


def expand(
    model: nn.Module,
    example: Any,
    family: str | ExponentialFamily,
    *,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    hessian: bool = True,
    probes: int | None = None,
    seed: int = 0,
) -> Expansion:
    """Differentiate a model twice at one input, for `bounds` and `ChangeOfCoordinates`.

    The Jacobian takes one backward pass for each natural parameter, such as each logit. With P parameters,
    the Hessian takes P more for each.

    Args:
        model: The model, as for `fisher`.
        example: A batch of one example, such as ``inputs[:1]``.
        family: The distribution that the model's output describes. It must be an exponential family.
        params: Names or glob patterns of the parameters to include.
        forward: ``forward(model, batch)``, for a model that needs a call of its own.
        hessian: Whether to take second derivatives. Everything about `NegativeHessian` needs them.
        probes: Multiply the Hessian by this many random vectors instead of materialising it, at two backward
            passes for each vector and natural parameter. That is enough for `bounds.hessian_covariance`. By
            default 100 probes are used if the Hessian does not fit in memory.
        seed: The seed of the probes.

    Example:
        >>> import torch, infometric as im
        >>> at = im.expand(torch.nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), "gaussian")
        >>> at.fisher().item(), at.variance(im.Score(samples=2)).item()
        (9.0, 81.0)
    """
    check_count("seed", seed, least=0)
    if probes is not None:
        check_count("probes", probes, least=2)

    def expand_batch(step: StepWithGraph) -> Expansion:
        if step.examples != 1:
            raise DataError(
                f"An expansion is at one input, but the output has {step.examples} examples.\n"
                "Give a batch of one, such as inputs[:1]. For a data set, use im.variance."
            )
        if not hessian:
            return expand_example(step, 0, second_order=False)
        if probes is None:
            with suppress(TooLargeError):
                return expand_example(step, 0, second_order=True)
        return _expand_with_sketch(step, probes or _DEFAULT_PROBES, seed)

    expansions: list[Expansion] = []
    sweep = ClosedFormSweep(model, [example], family, params, forward)
    sweep.for_each_batch(lambda step: expansions.append(expand_batch(step)), second_order=hessian)
    return expansions[0]


def unmasked_outputs(step: StepWithGraph, example: int) -> Tensor:
    """The outputs ``(T, *event)`` at one example's unmasked positions, attached to the autograd graph."""
    mask = step.positions.mask
    rows = mask[example].nonzero()[:, 0] + example * mask.shape[1]
    return isolated_outputs(step.evaluation, example, rows)


def expand_example(step: StepWithGraph, example: int, *, second_order: bool) -> Expansion:
    """The expansion at one example of a batch. It has a Hessian only with ``second_order``."""
    parameters = list(step.parameters.values())
    family = as_exponential(step.family)
    return expand_outputs(family, unmasked_outputs(step, example), parameters, second_order=second_order)


def expand_outputs(
    family: ExponentialFamily, outputs: Tensor, parameters: Sequence[Tensor], *, second_order: bool
) -> Expansion:
    """The expansion of ``outputs (T, *event)``, which autograd can differentiate in the ``parameters``."""
    natural = natural_parameters(family, outputs)
    count = natural.numel()  # T * C
    size = sum(parameter.numel() for parameter in parameters)  # P

    elements = count * size
    if second_order:
        elements *= 1 + size
    derivative = "Hessian" if second_order else "Jacobian"
    description = f"the {derivative} of {count:,} outputs in {size:,} parameters"
    require_memory(_BYTES_PER_ELEMENT * elements, natural.device, description, _SELECT_FEWER)

    jacobian = natural.new_empty(count, size)
    hessian = natural.new_empty(count, size, size) if second_order else None
    for index, gradient in enumerate(jacobian_rows(natural, parameters, create_graph=second_order)):
        jacobian[index] = cast_like(gradient.detach(), jacobian)
        if hessian is not None:
            hessian[index] = cast_like(torch.stack(list(jacobian_rows(gradient, parameters))), hessian)

    jacobian = require_finite_derivatives(jacobian).view(*natural.shape, size)
    if hessian is not None:
        hessian = require_finite_derivatives(hessian).view(*natural.shape, size, size)
    point = torch.cat([cast_like(parameter.detach(), jacobian).reshape(-1) for parameter in parameters])
    return Expansion(family, to_float64(outputs.detach()), point, jacobian, hessian)


def _expand_with_sketch(step: StepWithGraph, probes: int, seed: int) -> Expansion:
    """The expansion at a batch of one example, with a sketch in place of the Hessian."""
    expansion = expand_example(step, 0, second_order=False)
    natural = natural_parameters(expansion.family, unmasked_outputs(step, 0))
    count = natural.numel()
    require_memory(
        _BYTES_PER_ELEMENT * count * (probes * count + len(expansion.point)),
        natural.device,
        f"probing the Hessian of {count:,} outputs",
        f"{_SELECT_FEWER} If it is not needed, pass hessian=False.",
    )
    return replace(expansion, sketch=sketch_hessians(natural, list(step.parameters.values()), probes, seed))


def check_expansion(at: Expansion) -> None:
    """Raise `ArgumentError` unless ``at`` is an `Expansion`."""
    if not isinstance(at, Expansion):
        raise ArgumentError(
            f"This needs the result of im.expand(model, inputs[:1], family), not a {type(at).__name__}."
        )


def stacked_hessians(at: Expansion) -> Tensor:
    """The Hessian of every natural parameter, ``(T * C, P, P)``. Raises if the expansion lacks them."""
    if at.sketch is not None:
        raise TooLargeError(
            f"This needs the whole Hessian over {len(at.point):,} parameters, and the expansion has only its "
            f"products with {len(at.sketch):,} probes.\n{_SELECT_FEWER} Leave out probes=... too."
        )
    if at.hessian is None:
        raise ArgumentError("This needs second derivatives.\nMake the expansion without hessian=False.")
    return at.hessian.flatten(0, 1)


def components_at(at: Expansion, pairing: Pairing, *, second_order: bool) -> VarianceComponents:
    """The terms of the estimators' variances at one input, for the entries ``ij, kl`` of the ``pairing``.

    ``V1`` is the variance of `Score`, ``V2`` that of `NegativeHessian`, and ``X`` their covariance. The last
    two need ``second_order``. For the score ``s = J^T delta`` (Soen and Sun, Theorem 4 with Lemma 5,
    Theorem 6, and appendix F):

        V1 = k4(s_i, s_j, s_k, s_l) + F_ik F_jl + F_il F_jk
        V2 = E[(H_ij . delta) (H_kl . delta)]
        X = -E[s_i s_j (H_kl . delta)]

    The fourth cumulant ``k4`` is a sum over the independent positions, as ``F``, ``V2`` and ``X`` are.
    """
    size = len(at.point)
    pairing.check_memory(size, at.point.device)
    vectors, weights = at._quadrature

    fisher = at.point.new_zeros(size, size)
    fourth_cumulant = at.point.new_zeros([size] * pairing.ndim)
    for position, (second_weights, _, fourth_weights) in enumerate(weights.unbind(1)):
        scores = vectors[position] @ at.jacobian[position]
        position_fisher = second_moment(second_weights, scores)
        # k4 = E[s_i s_j s_k s_l] - F_ij F_kl - (F_ik F_jl + F_il F_jk)
        fourth_cumulant += (
            pairing.fourth_moment(fourth_weights, scores)
            - pairing.product(position_fisher, position_fisher)
            - pairing.normal_covariance(position_fisher)
        )
        fisher += position_fisher

    score_variance = fourth_cumulant.add_(pairing.normal_covariance(fisher))
    if not second_order:
        return VarianceComponents(fisher, pairing.product(fisher, fisher), score_variance)

    hessians = stacked_hessians(at).view(len(vectors), -1, size, size)
    hessian_variance = torch.zeros_like(score_variance)
    cross_covariance = torch.zeros_like(score_variance)
    for position, (second_weights, third_weights, _) in enumerate(weights.unbind(1)):
        scores = vectors[position] @ at.jacobian[position]
        for node, score in enumerate(scores):
            curvature = torch.einsum("a,aij->ij", vectors[position, node], hessians[position])
            hessian_variance += pairing.product(second_weights[node] * curvature, curvature)
            cross_covariance -= pairing.product(third_weights[node] * torch.outer(score, score), curvature)

    return VarianceComponents(
        fisher, pairing.product(fisher, fisher), score_variance, hessian_variance, cross_covariance
    )
