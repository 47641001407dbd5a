"""Sums of metrics, and means of those from disjoint data."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric, aligned
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DenseBlock, DiagonalBlock
from infometric.metric.kronecker import LinearMapBlock, like_sum

_LINEAR = ("diagonal", "block", "dense")  # the structures that a sum stays in


def combine(infos: Iterable[Metric]) -> Metric:
    """Pool results from disjoint data into the mean over all their examples, error bars included.

    Give each part its own ``seed``. Parts with the same one share their draws, so their error bars
    are added as if they were perfectly correlated.

    Args:
        infos: Diagonal, block or dense metrics of one structure, model and family.

    Example:
        >>> import torch, infometric as im
        >>> model, data = torch.nn.Linear(1, 1), torch.tensor([[1.0], [1.0], [4.0]])
        >>> pooled = im.combine(im.fisher(model, part, "gaussian") for part in data.split(2))
        >>> pooled.diagonal()["weight"], pooled.examples
        (tensor([[6.]]), 3)
    """
    parts = as_metrics(infos)
    for fact in ("kind", "family", "scale"):
        if len(found := dict.fromkeys(getattr(part.provenance, fact) for part in parts)) > 1:
            raise ArgumentError(
                f"The metrics differ in their {fact} ({', '.join(map(str, found))}), so they are not parts "
                "of one mean.\nFor a weighted sum, write a * first + b * second."
            )
    examples = sum(part.examples for part in parts)
    weights = [part.examples / examples for part in parts]
    pooled = _weighted_sum(parts, weights)
    passes = sum(weight * part.provenance.passes for weight, part in zip(weights, parts, strict=True))
    provenance = replace(pooled.provenance, examples=examples, passes=passes, scale=parts[0].provenance.scale)
    stderr = None
    if provenance.error:
        sources = _sources(parts)
        stderr = _noise(parts, weights, sources)
        if provenance.error == "population":
            stderr = _with_spread(stderr, parts, pooled)
        if len(set(sources)) < len(sources):
            provenance = provenance.noting(
                "Some of the pooled parts share a seed, so their errors were added as if fully correlated. "
                "Give each part its own seed for tighter error bars."
            )
    return BlockDiagonal(pooled.structure, pooled.blocks, pooled.layout, provenance, stderr)


def add(first: Metric, second: Metric) -> Metric:
    """``first + second``. Their errors may be correlated, so the error bars add up."""
    parts = as_metrics([first, second])
    if "dense" in (first.structure, second.structure):
        parts = [_as_dense(part) for part in parts]
    summed = _weighted_sum(parts, [1, 1])
    stderr = _noise(parts, [1, 1], [0, 0]) if summed.provenance.error else None
    note = "This is a sum of metrics, each a mean over its own examples."
    provenance = summed.provenance if note in summed.notes else summed.provenance.noting(note)
    return BlockDiagonal(summed.structure, summed.blocks, summed.layout, provenance, stderr)


def as_metrics(infos: Iterable[Metric]) -> list[Metric]:
    """At least one metric, all over the same parameters, in the widest type and on the first's device."""
    parts = list(infos) if isinstance(infos, Iterable) else []
    if not parts:
        raise ArgumentError("There is no list of metrics.\nGive one with at least one result of im.fisher.")
    for number, part in enumerate(parts):
        aligned(parts[0], part, f"Metric {number}")
    dtype = torch.float64 if any(part.layout.dtype == torch.float64 for part in parts) else torch.float32
    return [part.to(parts[0].layout.device, dtype) for part in parts]


def _as_dense(metric: Metric) -> Metric:
    block = DenseBlock(tuple(metric.layout.shapes), metric.to_dense())
    return BlockDiagonal("dense", [block], metric.layout, metric.provenance, metric.stderr())


def _weighted_sum(parts: Sequence[Metric], weights: Sequence[float]) -> BlockDiagonal:
    structures = list(dict.fromkeys(part.structure for part in parts))
    if len(structures) > 1 or structures[0] not in _LINEAR:
        raise ArgumentError(
            f"A sum of {' and '.join(structures)} metrics has no structure to be stored in.\nUse "
            '"diagonal", "block" or "dense" for all of them, or compute one metric over all the data.'
        )
    return resembling_sum(parts, weights)


def resembling_sum(parts: Sequence[Metric], weights: Sequence[float]) -> BlockDiagonal:
    """A weighted sum where its structure can hold it, and otherwise a preconditioner for it."""
    structure, layout = parts[0].structure, parts[0].layout
    stored = [part.blocks if isinstance(part, BlockDiagonal) else () for part in parts]
    forms = {tuple((block.names, block.kind) for block in blocks) for blocks in stored}
    if len(forms) > 1 or structure not in (*_LINEAR, "kfac", "ekfac"):
        structure = "diagonal"
        stored = [tuple(DiagonalBlock((n,), d.abs()) for n, d in part.diagonal().items()) for part in parts]
    blocks = [_sum_of_blocks(alike, weights) for alike in zip(*stored, strict=True)]
    return BlockDiagonal(structure, blocks, layout, joint([part.provenance for part in parts]))


def _sum_of_blocks(blocks: Sequence[Block], weights: Sequence[float]) -> Block:
    if maps := [block for block in blocks if isinstance(block, LinearMapBlock)]:
        return like_sum(maps, weights)
    field = blocks[0].linear_in
    total = torch.zeros_like(blocks[0].tensors[field])
    for weight, block in zip(weights, blocks, strict=True):
        total.add_(block.tensors[field].view_as(total), alpha=weight)
    return replace(blocks[0], **{field: total})  # type: ignore[arg-type]


def joint(records: Sequence[Provenance]) -> Provenance:
    """The provenance of a sum."""

    def listed(values: Iterable[str]) -> str:
        return " and ".join(dict.fromkeys(values))

    notes = [note for record in records for note in record.notes]
    if mixed := len({record.error for record in records}) > 1:
        notes.append("The parts do not all have the same kind of error bars, so the result has none.")
    verdicts = [record.converged for record in records if record.converged is not None]
    paths: dict[str, set[str]] = defaultdict(set)
    for record in records:
        for name, path in record.paths.items():
            paths[name] |= set(path.split("+")) - {"unused"}
    return replace(
        records[0],
        kind=listed(record.kind for record in records),
        family=listed(record.family for record in records),
        estimator=listed(record.estimator for record in records),
        error=None if mixed else records[0].error,
        examples=max(record.examples for record in records),
        paths={name: "+".join(sorted(taken)) or "unused" for name, taken in paths.items()},
        notes=tuple(dict.fromkeys(notes)),
        converged=all(verdicts) if verdicts else None,
        scale=1.0,
        other_seeds=tuple(sorted(set().union(*map(_seeds, records)) - {records[0].seed})),
    )


def _seeds(record: Provenance) -> set[int]:
    return {record.seed, *record.other_seeds}


def _sources(parts: Sequence[Metric]) -> list[int]:
    """A number for each part, which is the same for those that may have draws in common."""
    sources, holders = list(range(len(parts))), dict[int, int]()
    for number, part in enumerate(parts):
        exact = all(name.startswith("Exact(") for name in part.provenance.estimator.split(" and "))
        for seed in () if exact or not part.relative_error else _seeds(part.provenance):
            if (earlier := sources[holders.setdefault(seed, number)]) != number:
                sources = [number if source == earlier else source for source in sources]
    return sources


def _noise(parts: Sequence[Metric], weights: Sequence[float], sources: Sequence[int]) -> dict[str, Tensor]:
    """Standard errors add up within one source of noise, and in quadrature between sources."""
    bars, result = [part.stderr() or {} for part in parts], {}
    for name in parts[0].layout.shapes:
        result[name] = torch.zeros_like(bars[0][name])
        for source in dict.fromkeys(sources):
            shared = [w * own[name] for w, own, s in zip(weights, bars, sources, strict=True) if s == source]
            result[name].hypot_(sum(shared[1:], shared[0]))
    return result


def _with_spread(noise: dict[str, Tensor], parts: Sequence[Metric], pooled: Metric) -> dict[str, Tensor]:
    """The standard error of a mean over all examples: their spread within the parts, and between them.

    That misses the covariance of parts that share draws, which is at most what `_noise` gave beyond a sum
    in quadrature.
    """
    examples, centre = sum(part.examples for part in parts), pooled.diagonal()
    apart = _noise(parts, [part.examples / examples for part in parts], range(len(parts)))
    result = {
        name: (bar - apart[name]).clamp_min(0).sqrt() * (bar + apart[name]).sqrt()
        for name, bar in noise.items()
    }
    for part in parts:
        share, means = part.examples / (examples * (examples - 1)), part.diagonal()
        for name, bar in (part.stderr() or {}).items():
            result[name].hypot_(bar * (share * (part.examples - 1)) ** 0.5)
            result[name].hypot_((means[name] - centre[name]) * share**0.5)
    return result
