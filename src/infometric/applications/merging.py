"""Fisher-weighted averaging of models (Matena and Raffel, 2022)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout, abridge
from infometric.core.wording import Phrase
from infometric.metric.addition import as_metrics
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import resembling_sum
from infometric.metric.solvers import ConjugateGradients, as_amount, require_finite
from infometric.model.borrowing import unwrapped

State = Mapping[str, Any]


def merge(
    state_dicts: Iterable[State],
    infos: Iterable[Metric],
    *,
    weights: Sequence[float] | None = None,
    damping: float = 0.0,
    rtol: float | None = None,
) -> dict[str, Any]:
    """The parameters that are closest to all the models, each measured in its own metric.

        argmin over theta of  sum_i w_i (theta - theta_i)^T (G_i + damping Id) (theta - theta_i)

    With diagonal metrics that is the average weighted by ``w_i G_i``, entry by entry. Where all those
    weights vanish, and for buffers and parameters that the metrics do not cover, it is the plain average.
    What is not floating-point comes from the first model. Tied weights stay tied.

    Args:
        state_dicts: Each model's ``state_dict()``.
        infos: Each model's metric, in any structure.
        weights: The ``w_i``, which are scaled to sum to 1. Equal by default.
        damping: Pulls towards the plain average. Metrics that are not diagonal need some, and are merged
            by conjugate gradients.
        rtol: The relative residual at which those stop, as in `Metric.solve_with_report`.

    Returns:
        A new state dict, with the first one's names, types and devices.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> infos = [im.fisher(model, torch.tensor([[x, 0.0]]), "gaussian") for x in (1.0, 2.0)]
        >>> im.merge([{"weight": torch.zeros(1, 2)}, {"weight": torch.ones(1, 2)}], infos)
        {'weight': tensor([[0.8000, 0.5000]])}
    """
    metrics, damping = as_metrics(infos), as_amount("damping", damping)
    shares, layout = _shares(weights, len(metrics)), metrics[0].layout
    states, prefix = _check_states(state_dicts, len(metrics), layout)
    covered = [layout.pick(state, f"State dict {n}", others=True) for n, state in enumerate(states)]
    if all(metric.structure == "diagonal" for metric in metrics):
        merged = _entrywise(covered, metrics, shares, damping)
    else:
        merged = _jointly(covered, metrics, shares, damping, rtol)
    result = {}
    for name, value in states[0].items():
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            result[name] = value.clone() if isinstance(value, Tensor) else value
        elif source := name if name in merged else _tied_to(name, merged, states):
            found = require_finite(merged[source], f"The merged {name}", "Check the models' weights.")
            result[name] = found.to(value)
        else:
            result[name] = _average([state[name] for state in states], shares).to(value)
    return {prefix + name: value for name, value in result.items()}


def _entrywise(
    states: Sequence[State], metrics: Sequence[Metric], shares: Sequence[float], damping: float
) -> dict[str, Tensor]:
    diagonals, merged = [metric.diagonal() for metric in metrics], {}
    for name in metrics[0].layout.shapes:
        centre = _average([state[name] for state in states], shares)
        pull, total = torch.zeros_like(centre), torch.zeros_like(centre)
        for state, diagonal, share in zip(states, diagonals, shares, strict=True):
            if (diagonal[name] < 0).any():
                raise ArgumentError(
                    f"A metric has negative entries for {name}, which cannot serve as weights.",
                    remedy=Phrase("Use an estimator that is positive semidefinite, such as {probe}."),
                )
            weight = share * (diagonal[name].to(centre) + damping)
            pull.addcmul_(weight, state[name].detach().to(centre) - centre)
            total += weight
        merged[name] = (centre + pull / total.where(total > 0, 1)).to(states[0][name].dtype)
    return merged


def _jointly(
    states: Sequence[State],
    metrics: Sequence[Metric],
    shares: Sequence[float],
    damping: float,
    rtol: float | None,
) -> dict[str, Tensor]:
    layout, alike = metrics[0].layout, resembling_sum(metrics, shares)
    if not damping:
        raise ArgumentError(
            "Metrics that are not diagonal are singular as a rule, so merging needs damping.",
            remedy=Phrase(
                "Pass {damping}, for a start {mean}, the mean eigenvalue.",
                mean=f"{alike.trace() / layout.size:.1g}",
            ),
        )
    points = [layout.flatten({n: layout.cast(part.detach()) for n, part in s.items()}) for s in states]
    centre = layout.cast(_average(points, shares))
    pulls = [metric @ (point - centre) for metric, point in zip(metrics, points, strict=True)]
    pull = require_finite(layout.cast(_average(pulls, shares)), "A model's weight", "Check the models.")

    def apply(rows: Tensor) -> Tensor:
        return layout.cast(_average([metric @ rows.T for metric in metrics], shares)).T

    solver = ConjugateGradients(rtol, 10_000, lambda rows: alike.solve(rows.T, damping=damping).T)
    return layout.unflatten(centre + solver.solve(apply, pull[None], damping).value[0])


def _average(tensors: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """In float64, and exact where all agree. An attention mask may hold infinities."""
    origin = tensors[0].detach().double().nan_to_num(0, 0, 0)
    total = origin.clone()
    for tensor, share in zip(tensors, shares, strict=True):
        if share:
            total.add_(tensor.detach().to(origin) - origin, alpha=share)
    return total


def _tied_to(name: str, merged: Iterable[str], states: Sequence[State]) -> str | None:
    """The covered parameter that ``name`` is tied to.

    Copying a state dict may untie memory, so equal values count too, unless they are one constant in all
    the models: a fresh norm's weight and its running variance are both ones.
    """
    own = [state[name] for state in states]
    equal = [other for other in merged if all(_same(state[name], state[other]) for state in states)]
    shared = [other for other in equal if states[0][other].data_ptr() == own[0].data_ptr()]
    if shared or not equal or all((tensor == own[0].flatten()[:1].to(tensor)).all() for tensor in own):
        return next(iter(shared), None)
    return equal[0]


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.device == second.device and torch.equal(first, second)


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    given = [1.0] * count if weights is None else weights
    amounts = [as_amount("A weight", weight) for weight in given] if isinstance(given, Iterable) else []
    if len(amounts) != count or not sum(amounts):
        raise ArgumentError(f"weights is {weights!r}.\nGive {count} numbers that are not all zero.")
    return [amount / sum(amounts) for amount in amounts]


def _check_states(state_dicts: Iterable[State], count: int, layout: Layout) -> tuple[Sequence[State], str]:
    """The states under the metrics' names, and what the first has before those."""
    given = list(state_dicts) if isinstance(state_dicts, Iterable) else []
    if len(given) != count or not all(isinstance(state, Mapping) for state in given):
        raise ArgumentError(
            f"There are {count} metrics, but not as many state dicts.\n"
            "Give a list with one model.state_dict() for each metric."
        )
    states, prefixes = zip(*(unwrapped(state, layout) for state in given), strict=True)
    shapes = [{name: getattr(value, "shape", ()) for name, value in state.items()} for state in states]
    for number, own in enumerate(shapes):
        if unlike := [repr(name) for name in shapes[0] | own if shapes[0].get(name) != own.get(name)]:
            raise ShapeError(
                f"State dicts 0 and {number} differ in the presence or shape of {abridge(unlike)}.\n"
                "Merge models of one architecture, and leave out what they do not share, such as their heads."
            )
    return states, prefixes[0]
