"""A model to second order at one input: all that the theorems of Soen and Sun speak of."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import (
    ArgumentError,
    DataError,
    ShapeError,
    TooLargeError,
    check_count,
)
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.engine.second_order.derivatives import isolate, jacobian_rows
from infometric.engine.second_order.units import natural_parameters
from infometric.estimators.base import Estimator
from infometric.geometry.families.cumulants import Cumulants
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_exponential
from infometric.model.outputs import Forward
from infometric.schedules.base import LiveStep
from infometric.theory.parts import Entrywise, Full, Pairing, Parts, second_moment, weights_of
from infometric.theory.products import require_finite_derivatives, sketch
from infometric.theory.survey import Survey

_PROBES = 100
_FEWER = "Select fewer with params=[...]."


@dataclass(frozen=True, eq=False, repr=False)
class Expansion:
    """The natural parameter's derivatives at one input, in float64. Get one from `expand`.

    The input has T independent positions, each with a statistic of size C; there are P parameters.

    Attributes:
        family: The output distribution.
        output: The model's output, ``(T, *event)``.
        point: The parameters, ``(P,)``.
        jacobian: ``(T, C, P)``.
        hessian: ``(T, C, P, P)``, or None if it was not written out.
        sketch: In its place, estimates of the inner products of those T * C matrices, one for each probe.
    """

    family: ExponentialFamily
    output: Tensor
    point: Tensor
    jacobian: Tensor
    hessian: Tensor | None
    sketch: Tensor | None = None

    @cached_property
    def cumulants(self) -> Cumulants:
        """Those of the statistic at each position."""
        return self.family.cumulants(self.output)

    def fisher(self) -> Tensor:
        """The exact Fisher information, ``(P, P)``."""
        vectors, weights = self._rule
        return second_moment(weights[0].flatten(), (vectors @ self.jacobian).flatten(0, 1))

    def draw(self, samples: int, seed: int = 0) -> Tensor:
        """Labels from the model, ``(samples, T, ...)``."""
        check_count("samples", samples)
        check_count("seed", seed, least=0)
        with as_global_rng(keyed_generator(self.output.device, seed)):
            labels = self.family.draw(self._repeated(samples))
        return labels.view(samples, len(self.output), *labels.shape[1:])

    def residuals(self, labels: Tensor) -> Tensor:
        """``t(y) - E[t]``, ``(N, T, C)``, for labels ``(N, T, ...)``. A T of 1 may be left out."""
        labels, positions = torch.as_tensor(labels, device=self.output.device), len(self.output)
        listed = labels.shape[1:2] == (positions,)
        if not labels.ndim or not len(labels) or (positions > 1 and not listed):
            raise ShapeError(
                f"The labels have the shape {tuple(labels.shape)}.\nGive one row per draw, with a label for "
                f"each of the {positions} positions."
            )
        flat = labels.flatten(0, 1) if listed else labels
        return self.family.residual(self._repeated(len(labels)), flat).view(len(labels), positions, -1)

    def estimate(self, labels: Tensor, alpha: float) -> Tensor:
        """What ``Mixed(alpha)`` makes of some labels, ``(P, P)``: `Score` at 1, `NegativeHessian` at 0."""
        if not isinstance(alpha, Real) or not math.isfinite(alpha):
            raise ArgumentError(f"alpha must be a number, such as 1 for Score, not {alpha!r}.")
        residuals = self.residuals(labels).flatten(1)
        scores = residuals @ self.jacobian.flatten(0, 1)
        first = scores.T @ scores / len(scores)
        if alpha == 1:
            return first
        second = self.fisher() - torch.einsum("a,aij->ij", residuals.mean(0), hessians(self))
        return alpha * first + (1 - alpha) * second

    def variance(self, estimator: Estimator) -> Tensor:
        """The variance of each entry of an estimate, ``(P, P)`` (Theorems 4 and 6, and A.11)."""
        alpha, samples = weights_of(estimator)
        return (parts_at(self, Entrywise(), alpha != 1).mixed(alpha) / samples).clamp_min_(0)

    def covariance(self, estimator: Estimator) -> Tensor:
        """The covariance of every two entries of an estimate, ``(P, P, P, P)``."""
        alpha, samples = weights_of(estimator)
        return parts_at(self, Full(), alpha != 1).mixed(alpha) / samples

    def __repr__(self) -> str:
        positions, size, parameters = self.jacobian.shape
        return f"<Expansion: {positions:,} x {size:,} natural parameters, {parameters:,} parameters>"

    @cached_property
    def _rule(self) -> tuple[Tensor, Tensor]:
        """The nodes' vectors ``(T, K, C)``, and their three kinds of weight ``(3, T, K)``."""
        count, size = self.cumulants.node_count, self.cumulants.mean.numel()
        what = f"a table of the moments of {size:,} statistics"
        require_memory(16 * count * size, self.output.device, what, 'Use im.variance(structure="diagonal").')
        nodes = list(self.cumulants.nodes())
        weights = [torch.stack([node.second, node.third, node.fourth]) for node in nodes]
        return torch.stack([node.vector for node in nodes], 1), torch.stack(weights, -1)

    def _repeated(self, count: int) -> Tensor:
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

    ``example`` is a batch of one, such as ``inputs[:1]``. It takes a backward pass for each natural
    parameter, and P more for each with ``hessian``, which all that concerns `NegativeHessian` needs.
    Given ``probes``, the Hessian is only multiplied by so many random vectors, at two passes each for each
    natural parameter. That serves `bounds.hessian_covariance`, and is done with 100 of them if the Hessian
    does not fit in memory. The other arguments are those of `fisher`.

    Example:
        >>> import torch, infometric as im
        >>> at = im.expand(torch.nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), "gaussian")
        >>> at.fisher().item(), at.variance(im.Score(samples=2)).item()
        (9.0, 81.0)
    """
    check_count("seed", seed, least=0)
    if probes is not None:
        check_count("probes", probes, least=2)
    found: list[Expansion] = []

    def take(step: LiveStep) -> None:
        if step.examples != 1:
            raise DataError(
                f"An expansion is at one input, but the output has {step.examples} examples.\n"
                "Give a batch of one, such as inputs[:1]. For a data set, use im.variance."
            )
        if hessian and probes is None:
            with suppress(TooLargeError):
                found.append(expand_example(step, 0, second=True))
        if not found:
            at = expand_example(step, 0, second=False)
            found.append(_sketched(at, step, probes or _PROBES, seed) if hessian else at)

    Survey(model, [example], family, params, forward).visit(take, hessian)
    return found[0]


def example_outputs(step: LiveStep, example: int) -> Tensor:
    """The outputs ``(T, *event)`` of one example's positions that count, attached to a graph."""
    mask = step.positions.mask
    return isolate(step.evaluation, example, mask[example].nonzero()[:, 0] + example * mask.shape[1])


def expand_example(step: LiveStep, example: int, second: bool) -> Expansion:
    """The expansion at one example of a batch."""
    parameters = list(step.parameters.values())
    return expand_outputs(as_exponential(step.family), example_outputs(step, example), parameters, second)


def expand_outputs(
    family: ExponentialFamily, outputs: Tensor, parameters: Sequence[Tensor], second: bool
) -> Expansion:
    """The expansion of outputs ``(T, *event)`` that are attached to ``parameters``."""
    natural, size = natural_parameters(family, outputs), sum(parameter.numel() for parameter in parameters)
    require_memory(
        16 * natural.numel() * size * (1 + second * size),
        natural.device,
        f"the {'Hessian' if second else 'Jacobian'} of {natural.numel():,} outputs in {size:,} parameters",
        _FEWER,
    )
    jacobian = natural.new_empty(natural.numel(), size)
    hessian = natural.new_empty(natural.numel(), size, size) if second else None
    for entry, slope in enumerate(jacobian_rows(natural, parameters, again=second)):
        jacobian[entry] = cast_like(slope.detach(), jacobian)
        if hessian is not None:
            hessian[entry] = cast_like(torch.stack(list(jacobian_rows(slope, parameters))), hessian)
    for part in (jacobian, *([] if hessian is None else [hessian])):
        require_finite_derivatives(part)
    return Expansion(
        family,
        to_float64(outputs.detach()),
        torch.cat([cast_like(parameter.detach(), jacobian).reshape(-1) for parameter in parameters]),
        jacobian.view(*natural.shape, size),
        None if hessian is None else hessian.view(*natural.shape, size, size),
    )


def _sketched(at: Expansion, step: LiveStep, probes: int, seed: int) -> Expansion:
    natural = natural_parameters(at.family, example_outputs(step, 0))
    count, fewer = natural.numel(), f"{_FEWER} If it is not needed, pass hessian=False."
    size = 16 * count * (probes * count + len(at.point))
    require_memory(size, natural.device, f"probing the Hessian of {count:,} outputs", fewer)
    return replace(at, sketch=sketch(natural, list(step.parameters.values()), probes, seed))


def check_kind(value: object, kind: type, source: str) -> None:
    """Refuse an argument that is not of the ``kind`` that the call ``source`` gives."""
    if not isinstance(value, kind):
        raise ArgumentError(f"This needs the result of {source}, not a {type(value).__name__}.")


def check_expansion(at: Expansion, samples: int = 1) -> None:
    """Refuse the arguments of a statement about one input, if they are of the wrong kind."""
    check_kind(at, Expansion, "im.expand(model, inputs[:1], family)")
    check_count("samples", samples)


def hessians(at: Expansion) -> Tensor:
    """The Hessian of each natural parameter of each position, ``(T * C, P, P)``."""
    if at.sketch is not None:
        raise TooLargeError(
            f"This needs the whole Hessian over {len(at.point):,} parameters, and the expansion has only its "
            f"products with {len(at.sketch):,} probes.\n{_FEWER} Leave out probes=... too."
        )
    if at.hessian is None:
        raise ArgumentError("This needs second derivatives.\nMake the expansion without hessian=False.")
    return at.hessian.flatten(0, 1)


def require_pairs(size: int, pairing: Pairing, device: torch.device) -> None:
    """Refuse the variances, or covariances, of a matrix over ``size`` parameters if they would not fit."""
    what = f"the {'variance' if pairing.order == 2 else 'covariance'} of a matrix over {size:,} parameters"
    require_memory(8 * 14 * size**pairing.order, device, what, f'{_FEWER} im.variance also has "diagonal".')


def parts_at(at: Expansion, pairing: Pairing, second: bool) -> Parts:
    """The parts of `Score` at one input, and if ``second`` those of `NegativeHessian` too."""
    size = len(at.point)
    require_pairs(size, pairing, at.point.device)
    vectors, weights = at._rule
    fisher, first = at.point.new_zeros(size, size), at.point.new_zeros([size] * pairing.order)
    others = [torch.zeros_like(first) for _ in range(2 * second)]
    for position, (w2, w3, w4) in enumerate(weights.unbind(1)):
        scores = vectors[position] @ at.jacobian[position]
        local = second_moment(w2, scores)
        # Fourth cumulants add over independent positions.
        first += pairing.fourth(w4, scores) - pairing.pair(local, local) - pairing.crossed(local)
        fisher += local
        for k, score in enumerate(scores if second else ()):
            own = hessians(at).view(len(vectors), -1, size, size)[position]
            bend = torch.einsum("a,aij->ij", vectors[position, k], own)
            others[0] += pairing.pair(w2[k] * bend, bend)
            others[1] -= pairing.pair(w3[k] * torch.outer(score, score), bend)
    return Parts(fisher, pairing.pair(fisher, fisher), first.add_(pairing.crossed(fisher)), *others)
