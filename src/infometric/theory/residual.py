"""The residual of Soen and Sun's appendix I, as a test of a family or of a model."""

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
from infometric.model.outputs import Forward
from infometric.schedules.base import LiveStep
from infometric.theory.expansion import Expansion, example_outputs, expand_outputs, parts_at
from infometric.theory.parts import Entrywise
from infometric.theory.products import products, require_finite_derivatives
from infometric.theory.survey import Survey

_LIMIT = 5.0  # standard errors
_WHOLE = 32  # parameters, up to which a model's residual is written out
_DIRECTIONS = 16  # in which a larger model's is taken


@dataclass(frozen=True, eq=False)
class Residual:
    """The result of `residual`.

    Attributes:
        value: The estimate of the residual at each of N positions with E outputs, ``(N, E, E)``. For a
            model, its mean over the examples along the K `directions`, ``(K, K)``.
        stderr: Its standard error if the family is right, in closed form.
        z: The largest ratio to its standard error, of an entry or of the statistic's mean.
        directions: For a model, orthonormal rows ``(K, P)``: the identity for up to 32 parameters, and
            otherwise 16 at random.
    """

    value: Tensor
    stderr: Tensor
    z: float
    directions: Tensor | None = None

    @property
    def ok(self) -> bool:
        """Whether everything is within five standard errors of zero."""
        return self.z <= _LIMIT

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
    """Test that a family's sampler, statistic and log-partition function agree.

    The two estimators have the same mean (Theorem 3) because ``E[Hess p / p]``, the mean of their
    difference, is zero. This estimates it from draws, with respect to the output and through the link.
    If it is zero here it is zero for every model, ReLU networks included. Given a ``model``, it is taken
    with respect to that one's parameters, as in the paper.

    Args:
        family: The family to test.
        output: A few outputs, laid out as a model's. Avoid those at which an outcome that matters is
            rarer than about ten in ``samples``. With a ``model``, its inputs, as for `fisher`.
        samples: Draws at each position.
        seed: Their seed.
        model: The model to take it through, of any size.
        params: Names or glob patterns of its parameters.
        forward: How to call it.
        batch_size: How to split its inputs.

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
        return _of_model(Survey(model, output, family, params, forward, batch_size), samples, seed)
    if (params, forward, batch_size) != (None, None, None):
        raise ArgumentError("params, forward and batch_size are about a model.\nPass model=... too.")
    return _of_family(as_exponential(family), output, samples, seed)


class _Draws(NamedTuple):
    """What some draws show. Independent ones add up, entry by entry."""

    residual: Tensor
    variance: Tensor
    fisher: Tensor
    score: Tensor

    @classmethod
    def of(cls, at: Expansion, labels: Tensor) -> Self:
        parts = parts_at(at, Entrywise(), second=True)
        assert parts.second is not None
        assert parts.cross is not None
        return cls(
            at.estimate(labels, alpha=1) - at.estimate(labels, alpha=0),
            (parts.first + parts.second - 2 * parts.cross).clamp_min(0) / len(labels),
            parts.fisher,
            at.residuals(labels).mean(0).flatten() @ at.jacobian.flatten(0, 1),
        )

    def ratios(self) -> Tensor:
        """Of each entry of the residual to its standard error."""
        return self.residual.abs() / (self.variance.sqrt() + 1e-9 * self.fisher.abs().max() + 1e-300)


def _of_family(family: ExponentialFamily, output: Any, samples: int, seed: int) -> Residual:
    output = torch.as_tensor(output, device=output.device if isinstance(output, Tensor) else "cpu")
    arranged = family.arrange(to_float64(output.detach()))
    table = arranged.reshape(-1, *arranged.shape[arranged.ndim - family.event_ndim :])
    family.cumulants(table)  # which checks the outputs
    found, ratios = [], []
    for number, row in enumerate(table.split(1)):
        with float64_variable(row) as point:
            at = expand_outputs(family, point, [point], second=True)
        found.append(_Draws.of(at, labels := _draw(at, samples, seed * len(table) + number)))
        spread = (at.cumulants.marginals()[0] / samples).sqrt()
        ratios += [found[-1].ratios(), at.residuals(labels).mean(0).abs() / (spread + 1e-300)]
    draws = _Draws(*map(torch.stack, zip(*found, strict=True)))
    return Residual(draws.residual, draws.variance.sqrt(), _largest(ratios))


def _of_model(survey: Survey, samples: int, seed: int) -> Residual:
    directions, found = _directions(survey.engine.layout, seed), list[_Draws]()

    def add(step: LiveStep) -> None:
        parameters = list(step.parameters.values())
        for example in step.positions.counts.nonzero()[:, 0].tolist():
            at = _along(directions, survey.family, example_outputs(step, example), parameters)
            found.append(_Draws.of(at, _draw(at, samples, (seed << 32) + len(found))))

    survey.visit(add, second=True)
    total = _Draws(*(torch.stack(parts).sum(0) for parts in zip(*found, strict=True)))
    spread = (total.fisher.diagonal().clamp_min(1e-18 * float(total.fisher.max())) / samples).sqrt()
    z = _largest([total.ratios(), total.score.abs() / (spread + 1e-300)])
    return Residual(total.residual / survey.examples, total.variance.sqrt() / survey.examples, z, directions)


def _directions(layout: Layout, seed: int) -> Tensor:
    device = float64_device(layout.device)
    if layout.size <= _WHOLE:
        return torch.eye(layout.size, dtype=torch.float64, device=device)
    what = f"{_DIRECTIONS} directions over {layout.size:,} parameters"
    require_memory(32 * _DIRECTIONS * layout.size, device, what, "Select fewer with params=[...].")
    columns = torch.empty(layout.size, _DIRECTIONS, dtype=torch.float64, device=device)
    directions: Tensor = torch.linalg.qr(columns.normal_(generator=keyed_generator(device, seed, 0))).Q.T
    return directions


def _along(
    directions: Tensor, family: ExponentialFamily, outputs: Tensor, parameters: Sequence[Tensor]
) -> Expansion:
    """The expansion in the distances that the parameters move along some directions."""
    natural, firsts, seconds = natural_parameters(family, outputs), [], []
    for slope in jacobian_rows(natural, parameters, again=True):
        firsts.append(directions @ cast_like(require_finite_derivatives(slope.detach()), directions))
        seconds.append(products(slope, parameters, directions) @ directions.T)
    jacobian, hessian = (
        torch.stack(parts).unflatten(0, natural.shape).to(natural) for parts in (firsts, seconds)
    )
    return Expansion(
        family, to_float64(outputs.detach()), natural.new_zeros(len(directions)), jacobian, hessian
    )


def _draw(at: Expansion, samples: int, seed: int) -> Tensor:
    size = 64 * samples * max(at.output.numel(), len(at.point))
    require_memory(size, at.output.device, f"{samples:,} draws", "Use fewer samples.")
    return at.draw(samples, seed)


def _largest(ratios: Sequence[Tensor]) -> float:
    return float(torch.stack([ratio.max() for ratio in ratios]).nan_to_num(torch.inf).max())
