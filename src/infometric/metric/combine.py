"""`combine`: pool metrics that were computed on disjoint shards of a data set into their mean."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from infometric.core.errors import ArgumentError
from infometric.core.fingerprint import differing_weights
from infometric.core.layout import abridge
from infometric.metric.base import Metric, uncertainty_of
from infometric.metric.block_diagonal import BlockDiagonal, weighted_sum
from infometric.metric.error_propagation import pooled_population_stderr, stderr_of_sum, unpack_stderr
from infometric.metric.uncertainty import pool_replicates
from infometric.metric.weighted_sums import as_compatible_metrics

_SHARED_SEED_NOTE = (
    "Some of the pooled parts share a seed, so their errors were added as if fully correlated. "
    "Give each part its own seed for tighter error bars."
)


def combine(infos: Iterable[Metric]) -> Metric:
    """Pool results from disjoint shards of data into the mean over all their examples, with its error bars.

    Each shard is weighted by its number of examples. Compute each with its own ``seed``: shards with the same
    seed share their random draws, so their error bars are added as if they were perfectly correlated.

    Args:
        infos: Metrics of one model, family and structure, which must be ``"diagonal"``, ``"margins"``,
            ``"block"`` or ``"dense"``. Their replicates (see `Metric.resample`) are kept if all have the
            same number.

    Returns:
        A metric of that structure, on the device of the first and in the widest of their dtypes.

    Example:
        >>> import torch, infometric as im
        >>> model, data = torch.nn.Linear(1, 1), torch.tensor([[1.0], [1.0], [4.0]])
        >>> pooled = im.combine(im.fisher(model, shard, "gaussian") for shard in data.split(2))
        >>> pooled.diagonal()["weight"], pooled.examples
        (tensor([[6.]]), 3)
    """
    shards = as_compatible_metrics(infos)
    _require_same_quantity(shards)
    _require_same_weights(shards)

    examples = sum(shard.examples for shard in shards)
    weights = [shard.examples / examples for shard in shards]
    pooled = weighted_sum(shards, weights)
    passes = sum(weight * shard.provenance.passes for weight, shard in zip(weights, shards, strict=True))
    provenance = replace(
        pooled.provenance,
        examples=examples,
        positions=_total_positions(shards),
        passes=passes,
        scale=shards[0].provenance.scale,
    )

    stderr = None
    trace_stderr: dict[str, float] = {}
    if provenance.error:
        noise_sources = _noise_sources(shards)
        if provenance.error == "population":
            packed_stderr = pooled_population_stderr(shards, noise_sources)
        else:
            packed_stderr = stderr_of_sum(shards, weights, noise_sources)
        stderr, trace_stderr = unpack_stderr(packed_stderr)
        if len(set(noise_sources)) < len(shards):
            provenance = provenance.noting(_SHARED_SEED_NOTE)

    replicates = pool_replicates([uncertainty_of(shard) for shard in shards])
    uncertainty = replace(replicates, trace_stderr=trace_stderr)
    return BlockDiagonal(pooled.structure, pooled.blocks, pooled.layout, provenance, stderr, uncertainty)


def _require_same_quantity(shards: Sequence[Metric]) -> None:
    """Raise an error unless the shards estimate the same kind of information, at the same scale."""
    for field in ("kind", "family", "scale"):
        distinct = dict.fromkeys(getattr(shard.provenance, field) for shard in shards)
        if len(distinct) > 1:
            raise ArgumentError(
                f"The metrics differ in their {field} ({', '.join(map(str, distinct))}), so they are not "
                "parts of one mean.\nFor a weighted sum, write a * first + b * second."
            )


def _require_same_weights(shards: Sequence[Metric]) -> None:
    known: dict[str, str] = {}
    for index, shard in enumerate(shards):
        if differing := differing_weights(known, shard.provenance.fingerprint):
            raise ArgumentError(
                f"Metric {index} was computed for other weights than those before it: they differ in "
                f"{abridge(differing)}.\nCompute all parts on one model. For a weighted sum, write "
                "a * first + b * second."
            )
        known = shard.provenance.fingerprint | known


def _total_positions(shards: Sequence[Metric]) -> int | None:
    counts = [shard.provenance.positions for shard in shards if shard.provenance.positions]
    return sum(counts) if len(counts) == len(shards) else None


def _noise_sources(shards: Sequence[Metric]) -> list[int]:
    """A label for each shard, which is the same for shards that may have random draws in common.

    A shard that was itself pooled has several seeds. The labels are the connected components of the graph
    that links two shards if they share a seed.
    """
    labels = list(range(len(shards)))
    first_with_seed: dict[int, int] = {}
    for index, shard in enumerate(shards):
        if shard.provenance.exact or not shard.relative_error:
            continue  # it has no sampling noise to share
        for seed in shard.provenance.seeds:
            linked_label = labels[first_with_seed.setdefault(seed, index)]
            labels = [index if label == linked_label else label for label in labels]
    return labels
