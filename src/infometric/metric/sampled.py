"""The sampled structure: a metric from the scores of n outcomes, which has a rank of at most n."""

from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.combine import as_metrics, joint
from infometric.metric.lowrank import LowRankBlock


class Sampled(BlockDiagonal):
    """A metric that is stored as n rows of each of two factors."""

    def __init__(
        self, block: LowRankBlock, layout: Layout, provenance: Provenance, stderr: dict[str, Tensor] | None
    ):
        super().__init__("sampled", [block], layout, provenance, stderr)

    def __add__(self, other: Metric) -> Metric:
        if not isinstance(other, Sampled):
            return super().__add__(other)
        parts = as_metrics([self, other])
        sides = [part.blocks[0].tensors for part in parts if isinstance(part, Sampled)]
        left, right = (torch.cat([side[name] for side in sides]) for name in ("left", "right"))
        provenance = replace(joint([part.provenance for part in parts]), error=None)
        return Sampled(LowRankBlock(self.blocks[0].names, left, right), parts[0].layout, provenance, None)
