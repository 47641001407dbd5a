"""Fisher-weighted averaging of models (Matena and Raffel, 2022)."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infometric.applications.states import State, States
from infometric.core.errors import ArgumentError
from infometric.core.numerics import cast_like, to_float64
from infometric.core.wording import Phrase, printable
from infometric.metric.addition import as_metrics
from infometric.metric.base import Metric, aligned
from infometric.metric.block_diagonal import resembling_sum
from infometric.metric.solvers import ConjugateGradients, as_amount, require_finite

ENTRYWISE = ("diagonal", "margins")  # the structures that are zero off the diagonal
_PIECE = 2**18  # numbers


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
    What is not floating-point comes from the first model. So does, with a warning, what the metrics do not
    cover and the models do not all have in one shape, such as a head. Tied weights stay tied.

    Adapters such as LoRA must first be folded into the weights, since an average of factors can erase them.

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
    metrics = list(infos) if isinstance(infos, Iterable) else []
    if not metrics:
        raise ArgumentError(
            "There is no list of metrics.\nGive one with a result of im.fisher for each model."
        )
    layouts = [aligned(info, info, f"Metric {number}").layout for number, info in enumerate(metrics)]
    states = States(state_dicts, layouts)
    for remark in states.remarks():
        warnings.warn(printable(remark), stacklevel=2)
    merged = dict(merged_entries(states, metrics, weights, damping, rtol))
    return {states.prefix + name: merged[name] for name in states.each[0]}


def merged_entries(
    states: States,
    infos: Sequence[Metric | Mapping[str, Tensor]],
    weights: Sequence[float] | None,
    damping: float,
    rtol: float | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each name with its merged value, after which the models' tensors of that name are not read again.

    If all the metrics are diagonal, mappings may stand for them. Each of their tensors is asked for once.
    """
    shares, damping = _shares(weights, len(infos)), as_amount("damping", damping)
    metrics = [info for info in infos if isinstance(info, Metric)]
    if all(metric.structure in ENTRYWISE for metric in metrics):
        solved, diagonals = {}, [info.diagonal() if isinstance(info, Metric) else info for info in infos]
    else:
        solved, diagonals = _jointly(states.each, metrics, shares, damping, rtol), []
    for name, aliases in states.groups().items():
        values: list[Any] = [state.get(name) for state in states.each]
        if name in states.unlike or not (isinstance(values[0], Tensor) and values[0].is_floating_point()):
            value = values[0].detach().clone() if isinstance(values[0], Tensor) else values[0]
        elif name in states.covered:
            found = solved[name] if solved else _entrywise(name, values, diagonals, shares, damping)
            value = require_finite(found, f"The merged {name}", "Check the models' weights.").to(values[0])
        else:
            value = _in_pieces(partial(_average, shares=shares), values)
        yield from ((alias, value) for alias in aliases)


def _entrywise(
    name: str,
    values: Sequence[Tensor],
    diagonals: Sequence[Mapping[str, Tensor]],
    shares: Sequence[float],
    damping: float,
) -> Tensor:
    def weighted(pieces: Sequence[Tensor]) -> Tensor:
        points, informations = pieces[: len(shares)], pieces[len(shares) :]
        centre = _average(points, shares)
        pull, total = torch.zeros_like(centre), torch.zeros_like(centre)
        for point, information, share in zip(points, informations, shares, strict=True):
            weight = share * (cast_like(information, centre) + damping)
            pull.addcmul_(weight, cast_like(point, centre) - centre)
            total += weight
        return centre + pull / total.where(total > 0, 1)

    own = [diagonal[name] for diagonal in diagonals]
    if any(part.numel() and part.min() < 0 for part in own):
        raise ArgumentError(
            f"A metric has negative entries for {name}, which cannot serve as weights.",
            remedy=Phrase("Use an estimator that is positive semidefinite, such as {probe}."),
        )
    return _in_pieces(weighted, [*values, *own])


def _in_pieces(function: Callable[[Sequence[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """An entrywise function, in the first tensor's type. Whole, its float64 steps would dwarf the result."""
    result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
    split = [tensor.detach().reshape(-1).split(_PIECE) for tensor in (result, *tensors)]
    for place, *pieces in zip(*split, strict=True):
        place.copy_(function(pieces).to(place.dtype))
    return result


def _jointly(
    states: Sequence[State],
    infos: Sequence[Metric],
    shares: Sequence[float],
    damping: float,
    rtol: float | None,
) -> dict[str, Tensor]:
    metrics = as_metrics(infos)
    layout, alike = metrics[0].layout, resembling_sum(metrics, shares)
    if not damping:
        raise ArgumentError(
            "Metrics that are not diagonal are singular as a rule, so merging needs damping.",
            remedy=Phrase(
                "Pass {damping}, for a start {mean}, the mean eigenvalue.",
                mean=f"{alike.trace() / layout.size:.1g}",
            ),
        )
    points = [layout.flatten({n: layout.cast(state[n].detach()) for n in layout.shapes}) for state in states]
    centre = layout.cast(_average(points, shares))
    pulls = [metric @ (point - centre) for metric, point in zip(metrics, points, strict=True)]
    pull = require_finite(layout.cast(_average(pulls, shares)), "A model's weight", "Check the models.")

    def apply(rows: Tensor) -> Tensor:
        return layout.cast(_average([metric @ rows.T for metric in metrics], shares)).T

    solver = ConjugateGradients(rtol, 10_000, lambda rows: alike.solve(rows.T, damping=damping).T)
    return layout.unflatten(centre + solver.solve(apply, pull[None], damping).value[0])


def _average(tensors: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """In float64, and exact where all agree. An attention mask may hold infinities."""
    origin = to_float64(tensors[0].detach()).nan_to_num(0, 0, 0)
    total = origin.clone()
    for tensor, share in zip(tensors, shares, strict=True):
        if share:
            total.add_(cast_like(tensor.detach(), origin) - origin, alpha=share)
    return total


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    given = [1.0] * count if weights is None else weights
    amounts = [as_amount("A weight", weight) for weight in given] if isinstance(given, Iterable) else []
    if len(amounts) != count or not sum(amounts):
        raise ArgumentError(f"weights is {weights!r}.\nGive {count} numbers that are not all zero.")
    return [amount / sum(amounts) for amount in amounts]
