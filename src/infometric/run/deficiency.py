"""Notice where a result is singular: a matrix of too few gradients, or a tensor without information."""

import math

from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.fingerprint import host_samples
from infometric.core.layout import abridge
from infometric.core.transfer import to_host
from infometric.core.wording import Phrase
from infometric.estimators.tally import Tally
from infometric.metric.base import Metric, uncertainty_of
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DiagonalBlock
from infometric.metric.margins import MarginsBlock


def rank_notes(accumulator: Accumulator, tally: Tally) -> list[str]:
    """A note if a dense matrix sums too few outer products to reach the rank that the exact one may have.

    Without it, a user could conclude that the model is not identifiable.
    """
    matrices = accumulator.matrices() if isinstance(accumulator, MomentAccumulator) else []
    size = max((layout.size for layout, _ in matrices), default=0)
    possible_rank = min(size, tally.exact_passes)
    if tally.passes >= possible_rank:
        return []

    note = Phrase(
        "This run summed {count} gradients, so its matrix over {size} parameters has at most that rank, "
        "where the exact one may have {possible}. It is singular even if the model is identifiable. For its "
        "inverse or its small eigenvalues, use {exact}.",
        count=f"{tally.passes:,}",
        size=f"{size:,}",
        possible=f"{possible_rank:,}",
    )
    return [note]


def zero_notes(metric: Metric) -> list[str]:
    """A note that names the parameters which the model uses, and whose information is zero throughout."""
    if not isinstance(metric, BlockDiagonal):
        return []
    paths = metric.provenance.paths
    names = [name for name in _zero_parameters(metric) if paths.get(name) != "unused"]
    if not names:
        return []
    return [
        f"A run found no information at all on {abridge(names)}: every gradient was zero, so it gives them "
        "no weight in a penalty or a merge. That happens behind a factor of zero, as to a fresh LoRA's "
        "lora_A. For an adapter, compute the Fisher of the base model."
    ]


def _zero_parameters(metric: BlockDiagonal) -> list[str]:
    # An error bar, or else a sample, clears nearly every tensor of a large result without reading it.
    cleared = {name for name, stderr in uncertainty_of(metric).trace_stderr.items() if 0 < stderr < math.inf}
    entrywise = [block for block in metric.blocks if isinstance(block, DiagonalBlock | MarginsBlock)]
    samples = host_samples(
        {block.names[0]: block.values for block in entrywise if block.names[0] not in cleared}
    )
    cleared.update(name for name, sample in samples.items() if sample.any())

    is_informative: dict[str, Tensor] = {}
    for block in metric.blocks:
        if not cleared.issuperset(block.names):
            diagonals = metric.layout.only(block.names).unflatten(block.diagonal())
            is_informative |= {name: values.any() for name, values in diagonals.items() if values.numel()}
    flags = to_host(list(is_informative.values()))
    return [name for name, flag in zip(is_informative, flags, strict=True) if not flag]
