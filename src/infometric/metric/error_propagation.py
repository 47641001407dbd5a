"""The standard errors of a weighted sum of metrics, and of a mean that is pooled from disjoint data.

The same formulas hold for each element and for each parameter's trace. So the traces are packed into one more
tensor beside the parameters' own, and `unpack_stderr` separates their errors again at the end.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from infometric.metric.base import Metric, measured_stderr, measured_values

#: A tensor for each parameter's name and, if the traces have standard errors, one with a value for each
#: parameter under the key `_TRACES`.
PackedTensors = dict[str | None, Tensor]

_TRACES = None  # a key that cannot be a parameter's name


def stderr_of_sum(
    metrics: Sequence[Metric], weights: Sequence[float], noise_sources: Sequence[int]
) -> PackedTensors:
    """The standard errors of a weighted sum of metrics.

    Args:
        metrics: The terms, which have error bars and cover the same parameters.
        weights: The factor on each term.
        noise_sources: A label for each term. Terms with the same label may be fully correlated, so their
            errors are added linearly. Different labels are independent, and are added in quadrature.
    """
    term_stderr = [_packed_stderr(metric) for metric in metrics]
    terms_by_source: dict[int, list[int]] = {}
    for term, source in enumerate(noise_sources):
        terms_by_source.setdefault(source, []).append(term)

    stderr: PackedTensors = {}
    for key in term_stderr[0]:
        if any(key not in errors for errors in term_stderr):
            continue
        stderr[key] = torch.zeros_like(term_stderr[0][key])
        for terms in terms_by_source.values():
            correlated = [weights[term] * term_stderr[term][key] for term in terms]
            stderr[key].hypot_(sum(correlated[1:], start=correlated[0]))
    return stderr


def pooled_population_stderr(shards: Sequence[Metric], noise_sources: Sequence[int]) -> PackedTensors:
    """The standard errors of the mean over some disjoint shards, as an estimate of their population's.

    The variance of that mean is ``S / (N (N - 1))``, where ``S`` is the sum of squared deviations of all N
    examples. As in an analysis of variance, ``S`` has a part within each shard and a part between them.

    That leaves out the covariance of shards that share random draws, which have the same label in
    ``noise_sources``. It is bounded by what `stderr_of_sum` gives them beyond a sum in quadrature, and that
    bound is added.
    """
    examples = sum(shard.examples for shard in shards)
    weights = [shard.examples / examples for shard in shards]
    shard_means = [_packed_values(shard) for shard in shards]
    shard_stderr = [_packed_stderr(shard) for shard in shards]

    correlated = stderr_of_sum(shards, weights, noise_sources)
    independent = stderr_of_sum(shards, weights, noise_sources=range(len(shards)))

    # Variances are added by `hypot`, and subtracted in factored form, so that no square is out of range.
    stderr: PackedTensors = {}
    for key, upper in correlated.items():
        lower = independent[key]
        # The bound on the covariance of shared draws: sqrt(upper^2 - lower^2).
        stderr[key] = (upper - lower).clamp_min(0).sqrt() * (upper + lower).sqrt()

        pooled_mean = sum(means[key] * weight for means, weight in zip(shard_means, weights, strict=True))
        for shard, means, errors in zip(shards, shard_means, shard_stderr, strict=True):
            coefficient = shard.examples / (examples * (examples - 1))
            stderr[key].hypot_(errors[key] * (coefficient * (shard.examples - 1)) ** 0.5)  # within the shard
            stderr[key].hypot_((means[key] - pooled_mean) * coefficient**0.5)  # between shards
    return stderr


def unpack_stderr(packed: PackedTensors) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The standard errors of each parameter's elements, and those of the traces (empty if unknown)."""
    stderr = {name: errors for name, errors in packed.items() if name is not _TRACES}
    if _TRACES not in packed:
        return stderr, {}
    return stderr, dict(zip(stderr, packed[_TRACES].tolist(), strict=True))


def _packed_values(metric: Metric) -> PackedTensors:
    return _pack(measured_values(metric), [trace for trace, _ in metric.traces().values()])


def _packed_stderr(metric: Metric) -> PackedTensors:
    return _pack(measured_stderr(metric) or {}, [error for _, error in metric.traces().values()])


def _pack(tensors: Mapping[str, Tensor], for_traces: Sequence[float | None]) -> PackedTensors:
    packed: PackedTensors = {}
    packed.update(tensors.items())
    if None not in for_traces:
        packed[_TRACES] = torch.tensor(for_traces, dtype=torch.float64, device="cpu")
    return packed
