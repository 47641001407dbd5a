"""Fisher-weighted averaging of models (Matena and Raffel, 2022)."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infometric.applications.pairing import length_remarks, length_scales, require_own_weights
from infometric.applications.states import AlignedStateDicts, StateDict
from infometric.core.errors import ArgumentError
from infometric.core.numerics import cast_like, to_float64
from infometric.core.provenance import Provenance
from infometric.core.wording import Phrase, printable
from infometric.metric.base import Metric, require_same_parameters
from infometric.metric.block_diagonal import approximate_weighted_sum
from infometric.metric.checks import as_nonnegative, require_finite
from infometric.metric.solvers import ConjugateGradients
from infometric.metric.weighted_sums import as_compatible_metrics

ENTRYWISE = ("diagonal", "margins")  # the structures that are zero off the diagonal
_CHUNK_SIZE = 2**18  # elements to merge at once


def merge(
    state_dicts: Iterable[StateDict],
    infos: Iterable[Metric],
    *,
    weights: Sequence[float] | None = None,
    damping: float = 0.0,
    rtol: float | None = None,
    check_fingerprints: bool = True,
) -> dict[str, Any]:
    """The parameters that are closest to all the models, each measured in its own metric.

        argmin over theta of  sum_i w_i (theta - theta_i)^T (G_i + damping Id) (theta - theta_i)

    With diagonal metrics that is the average weighted by ``w_i G_i``, element by element. Where all those
    weights vanish, and for buffers and parameters that the metrics do not cover, it is the plain average.
    Tied weights stay tied.

    A metric sums over an example's positions, such as its tokens. So that longer examples give a model no
    more say, each ``G_i`` is first scaled to the mean number of positions per example over all the models.

    Entries that are not floating-point are taken from the first model. So are, with a warning, uncovered
    tensors that some model lacks or has in another shape, such as a task's head.

    Adapters such as LoRA must first be folded into the weights, since an average of factors can erase them.

    Args:
        state_dicts: Each model's ``state_dict()``.
        infos: Each model's metric, in any structure.
        weights: The ``w_i``, which are scaled to sum to 1. Equal by default.
        damping: Pulls towards the plain average. Metrics that are not diagonal need some, and are merged
            by conjugate gradients.
        rtol: The relative residual at which conjugate gradients stop, as in `Metric.solve_with_report`.
        check_fingerprints: Whether to refuse a metric that was computed for other weights than its state
            dict's. One metric that is given for all the models cannot favour any, and is not checked.

    Returns:
        A new state dict, with the first one's names, dtypes and devices.

    Example:
        >>> import torch, infometric as im
        >>> models = [torch.nn.Linear(2, 1, bias=False) for _ in range(2)]
        >>> _ = models[0].weight.data.fill_(0), models[1].weight.data.fill_(1)
        >>> inputs = torch.tensor([[1.0, 0.0]])
        >>> infos = [im.fisher(models[0], inputs, "gaussian"), im.fisher(models[1], 2 * inputs, "gaussian")]
        >>> im.merge([model.state_dict() for model in models], infos)
        {'weight': tensor([[0.8000, 0.5000]])}
    """
    metrics = list(infos) if isinstance(infos, Iterable) else []
    if not metrics:
        raise ArgumentError(
            "There is no list of metrics.\nGive one with a result of im.fisher for each model."
        )
    layouts = [  # comparing each with itself only checks that it is a Metric
        require_same_parameters(info, info, f"Metric {index}").layout for index, info in enumerate(metrics)
    ]
    states = AlignedStateDicts(state_dicts, layouts)
    records = [metric.provenance for metric in metrics]
    if check_fingerprints and any(metric is not metrics[0] for metric in metrics):
        for index, fingerprint in enumerate(states.fingerprints):
            require_own_weights(records[index], fingerprint, f"Metric {index}", f"state dict {index}")

    merged = dict(merged_entries(states, metrics, records, weights, damping, rtol))
    for remark in [*states.remarks(), *length_remarks(records)]:
        warnings.warn(printable(remark), stacklevel=2)
    return {states.prefix + name: merged[name] for name in states.state_dicts[0]}


def merged_entries(
    states: AlignedStateDicts,
    infos: Sequence[Metric | Mapping[str, Tensor]],
    records: Sequence[Provenance],
    weights: Sequence[float] | None,
    damping: float,
    rtol: float | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yield each name with its merged value. The models' tensors of that name are not read again afterwards.

    If all the metrics are diagonal, each may be given as a mapping from names to diagonals. Each of its
    tensors is read once, so it can be a file that loads them on demand. ``records`` has their provenance.
    """
    shares = _normalise_weights(weights, len(infos))
    damping = as_nonnegative("damping", damping)
    scales = length_scales(records, shares)

    metrics = [info for info in infos if isinstance(info, Metric)]
    solution = None
    diagonals: list[Mapping[str, Tensor]] = []
    if all(metric.structure in ENTRYWISE for metric in metrics):
        diagonals = [info.diagonal() if isinstance(info, Metric) else info for info in infos]
    else:
        solution = _merge_by_solving(states.state_dicts, metrics, scales, shares, damping, rtol)

    for name, aliases in states.tied_names().items():
        values: list[Any] = [state.get(name) for state in states.state_dicts]
        first = values[0]
        if not isinstance(first, Tensor):
            merged = first
        elif name in states.mismatched or not first.is_floating_point():
            merged = first.detach().clone()
        elif name in states.covered:
            if solution:
                merged = solution[name]
            else:
                merged = _merge_by_diagonals(name, values, diagonals, scales, shares, damping)
            merged = require_finite(merged, f"The merged {name}", "Check the models' weights.").to(first)
        else:
            merged = plain_average(values, shares)

        for alias in aliases:
            yield alias, merged


def plain_average(tensors: Sequence[Tensor], weights: Sequence[float] | None) -> Tensor:
    """The mean of one tensor of each model, by the models' weights, in the dtype of the first."""
    return _map_in_chunks(partial(_average, shares=_normalise_weights(weights, len(tensors))), tensors)


def _merge_by_diagonals(
    name: str,
    values: Sequence[Tensor],
    diagonals: Sequence[Mapping[str, Tensor]],
    scales: Sequence[float],
    shares: Sequence[float],
    damping: float,
) -> Tensor:
    """One parameter's ``values`` in the models, averaged element by element with the Fisher as weights."""
    fishers = [diagonal[name] for diagonal in diagonals]
    if any(fisher.numel() and fisher.min() < 0 for fisher in fishers):
        raise ArgumentError(
            f"A metric has negative entries for {name}, which cannot serve as weights.",
            remedy=Phrase("Use an estimator that is positive semidefinite, such as {probe}."),
        )

    def merge_chunk(chunks: Sequence[Tensor]) -> Tensor:
        value_chunks = chunks[: len(values)]
        fisher_chunks = chunks[len(values) :]

        # As an offset from the plain average, which is what remains where all weights are zero.
        mean = _average(value_chunks, shares)
        offset = torch.zeros_like(mean)
        total_weight = torch.zeros_like(mean)
        for value, fisher, scale, share in zip(value_chunks, fisher_chunks, scales, shares, strict=True):
            weight = share * (scale * cast_like(fisher, mean) + damping)
            offset.addcmul_(weight, cast_like(value, mean) - mean)
            total_weight += weight
        return mean + offset / total_weight.where(total_weight > 0, 1)

    return _map_in_chunks(merge_chunk, [*values, *fishers])


def _map_in_chunks(function: Callable[[Sequence[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """Apply an elementwise function in chunks, which keeps its float64 temporaries small.

    The result has the shape and dtype of the first tensor.
    """
    result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
    chunked = [tensor.detach().reshape(-1).split(_CHUNK_SIZE) for tensor in (result, *tensors)]
    for target, *chunks in zip(*chunked, strict=True):
        target.copy_(function(chunks).to(target.dtype))
    return result


def _merge_by_solving(
    states: Sequence[StateDict],
    infos: Sequence[Metric],
    scales: Sequence[float],
    shares: Sequence[float],
    damping: float,
    rtol: float | None,
) -> dict[str, Tensor]:
    """All covered parameters at once, for metrics that are not diagonal.

    With ``m`` the plain average, the offset ``x`` from it solves
    ``(sum_i w_i G_i + damping Id) x = sum_i w_i G_i (theta_i - m)``.
    """
    metrics = as_compatible_metrics(infos)
    layout = metrics[0].layout
    factors = [scale * share for scale, share in zip(scales, shares, strict=True)]
    approximate_sum = approximate_weighted_sum(metrics, factors)
    if not damping:
        raise ArgumentError(
            "Metrics that are not diagonal are singular as a rule, so merging needs damping.",
            remedy=Phrase(
                "Pass {damping}, for a start {mean}, the mean eigenvalue.",
                mean=f"{approximate_sum.trace() / layout.size:.1g}",
            ),
        )

    def flatten(state: StateDict) -> Tensor:
        return layout.flatten({name: layout.cast(state[name].detach()) for name in layout.shapes})

    def mean_product(vectors: Sequence[Tensor]) -> Tensor:
        products = [scale * (metric @ v) for scale, metric, v in zip(scales, metrics, vectors, strict=True)]
        return layout.cast(_average(products, shares))

    def multiply(rows: Tensor) -> Tensor:
        return mean_product([rows.T] * len(metrics)).T

    def precondition(rows: Tensor) -> Tensor:
        return approximate_sum.solve(rows.T, damping=damping).T

    points = [flatten(state) for state in states]
    mean = layout.cast(_average(points, shares))
    right_side = mean_product([point - mean for point in points])
    require_finite(right_side, "A model's weight", "Check the models.")

    solver = ConjugateGradients(rtol, max_iterations=10_000, precondition=precondition)
    offset = solver.solve(multiply, right_side[None], damping).value[0]
    return layout.unflatten(mean + offset)


def _average(tensors: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """The weighted mean in float64, summed as offsets from the first so as to be exact where all agree."""
    # An attention mask may hold infinities.
    origin = to_float64(tensors[0].detach()).nan_to_num(nan=0, posinf=0, neginf=0)
    total = origin.clone()
    for tensor, share in zip(tensors, shares, strict=True):
        if share:
            total.add_(cast_like(tensor.detach(), origin) - origin, alpha=share)
    return total


def _normalise_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    """The models' weights, validated and scaled to sum to one."""
    if weights is None:
        return [1 / count] * count
    amounts = (
        [as_nonnegative("A weight", weight) for weight in weights] if isinstance(weights, Iterable) else []
    )
    if len(amounts) != count or not sum(amounts):
        raise ArgumentError(f"weights is {weights!r}.\nGive {count} numbers that are not all zero.")
    return [amount / sum(amounts) for amount in amounts]
