"""The steps that all weighted sums of metrics share: check the terms, add blocks, and merge provenance.

``first + second``, `combine` and model merging are built from them. error_propagation.py has the error bars.

A *block* is the part of a stored matrix over some of the parameters, and *provenance* is the record of the
run that computed it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from infometric.core.errors import ArgumentError
from infometric.core.fingerprint import common_fingerprint
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric, require_same_parameters
from infometric.metric.blocks import Block
from infometric.metric.kronecker import LinearMapBlock, approximate_kronecker_sum


def as_compatible_metrics(infos: Iterable[Metric]) -> list[Metric]:
    """Check that a user gave one or more metrics over the same parameters, and apply `to_common_dtype`."""
    metrics = list(infos) if isinstance(infos, Iterable) else []
    if not metrics:
        raise ArgumentError("There is no list of metrics.\nGive one with at least one result of im.fisher.")
    for number, metric in enumerate(metrics):
        require_same_parameters(metrics[0], metric, f"Metric {number}")
    return to_common_dtype(metrics)


def to_common_dtype(metrics: Sequence[Metric]) -> list[Metric]:
    """The metrics in the widest of their dtypes, and on the device of the first."""
    dtypes = {metric.layout.dtype for metric in metrics}
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return [metric.to(metrics[0].layout.device, dtype) for metric in metrics]


def sum_of_blocks(blocks: Sequence[Block], weights: Sequence[float]) -> Block:
    """The weighted sum of blocks of one kind and shape. For Kronecker blocks it is an approximation."""
    kronecker_blocks = [block for block in blocks if isinstance(block, LinearMapBlock)]
    if kronecker_blocks:
        return approximate_kronecker_sum(kronecker_blocks, weights)

    field = blocks[0].linear_in  # the name of the tensor that the matrix is linear in
    summed = torch.zeros_like(blocks[0].tensors[field])
    for weight, block in zip(weights, blocks, strict=True):
        summed.add_(block.tensors[field].view_as(summed), alpha=weight)
    return replace(blocks[0], **{field: summed})  # type: ignore[arg-type]


def merge_provenance(records: Sequence[Provenance]) -> Provenance:
    """The provenance of a sum, from that of each term. The seed, passes and settings are the first term's."""
    first = records[0]

    notes = [note for record in records for note in record.notes]
    error = first.error
    if any(record.error != error for record in records):
        error = None
        notes.append("The parts do not all have the same kind of error bars, so the result has none.")

    converged = [record.converged for record in records if record.converged is not None]
    seeds = {seed for record in records for seed in record.seeds}
    return replace(
        first,
        kind=_join_distinct(record.kind for record in records),
        family=_join_distinct(record.family for record in records),
        estimator=_join_distinct(record.estimator for record in records),
        error=error,
        examples=max(record.examples for record in records),
        paths=_merge_methods(record.paths for record in records),
        notes=tuple(dict.fromkeys(notes)),
        converged=all(converged) if converged else None,
        scale=1.0,
        exact=all(record.exact for record in records),
        other_seeds=tuple(sorted(seeds - {first.seed})),
        positions=None,
        fingerprint=common_fingerprint([record.fingerprint for record in records]),
        kernels=_merge_methods(record.kernels for record in records),
    )


def _join_distinct(descriptions: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(descriptions))


def _merge_methods(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each parameter's paths, or each kernel's versions, joined by ``+``; ``unused`` if no term used it."""
    methods: dict[str, set[str]] = defaultdict(set)
    for table in tables:
        for name, method in table.items():
            methods[name] |= set(method.split("+")) - {"unused"}
    return {name: "+".join(sorted(used)) or "unused" for name, used in methods.items()}
