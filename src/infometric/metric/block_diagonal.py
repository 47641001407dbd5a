"""Metrics that are stored as blocks along the diagonal: all structures but the matrix-free ones."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from infometric.core.files import PathLike
from infometric.core.layout import Layout
from infometric.core.provenance import Provenance
from infometric.metric.algebra import require_dense, unit_rows
from infometric.metric.base import Metric
from infometric.metric.blocks import Block
from infometric.metric.file_format import Contents
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import ConjugateGradients, Solution


class BlockDiagonal(Metric):
    """A metric in which each parameter belongs to one block, and blocks do not interact.

    Attributes:
        blocks: The blocks. Their eigenbases are computed on first use, and kept.
    """

    def __init__(
        self,
        structure: str,
        blocks: Sequence[Block],
        layout: Layout,
        provenance: Provenance,
        stderr: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__(layout, provenance, stderr)
        self.structure, self.blocks = structure, tuple(blocks)

    @property
    def unfactored(self) -> tuple[str, ...]:
        if self.structure not in ("kfac", "ekfac"):
            return ()
        return tuple(block.names[0] for block in self.blocks if block.kind == "diagonal")

    def diagonal(self) -> dict[str, Tensor]:
        parts: dict[str, Tensor] = {}
        with self._full_precision():
            for block in self.blocks:
                parts |= self.layout.only(block.names).unflatten(block.diagonal())
        return {name: parts[name] for name in self.layout.shapes}

    def to_dense(self) -> Tensor:
        if self.structure == "dense":
            return self.blocks[0].to_dense()
        require_dense(self.layout, copies=3)
        places = torch.arange(self.layout.size, device=self.layout.device)
        matrix = torch.zeros(len(places), len(places), dtype=self.layout.dtype, device=places.device)
        with self._full_precision():
            for block in self.blocks:
                own = torch.cat([places[self.layout.spans[name]] for name in block.names])
                matrix[own[:, None], own] = block.to_dense()
        return matrix

    def save(self, path: PathLike) -> None:
        Contents(self.structure, self.blocks, self.layout, self.provenance, self._stderr).write(path)

    def _apply(self, rows: Tensor) -> Tensor:
        return self.blockwise(rows, lambda block, own: block.apply(own))

    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        return Solution(self.blockwise(rows, lambda block, own: block.solve(own, damping)), 0, math.nan)

    def _logdet(self, damping: float) -> float:
        return math.fsum(float(block.damped(damping).double().log().sum()) for block in self.blocks)

    def _eigh(self, k: int) -> tuple[Tensor, Tensor]:
        blank = torch.empty(1, self.layout.size, device="meta")
        values, order = self.blockwise(blank, lambda block, _: block.eigenvalues[None])[0].topk(k)
        return values, self.blockwise(unit_rows(order, self.layout), lambda block, own: block.unrotate(own))

    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor:
        noise = self._noise(n, generator)
        return self.blockwise(noise, lambda block, own: block.unrotate(own * block.damped(damping).rsqrt()))

    def _convert(self, factor: float) -> None:
        self.blocks = tuple(block.converted(factor, self.layout) for block in self.blocks)

    def blockwise(self, rows: Tensor, function: Callable[[Block, Tensor], Tensor]) -> Tensor:
        """Give each block its entries of ``rows``, and put the results in their places."""
        with self._full_precision():
            return self._by_block(rows, function)

    def _by_block(self, rows: Tensor, function: Callable[[Block, Tensor], Tensor]) -> Tensor:
        shapes = self.layout.shapes
        if [name for block in self.blocks for name in block.names] == list(shapes):  # the usual case
            pairs = zip(self.blocks, rows.split([block.size for block in self.blocks], 1), strict=True)
            return torch.cat([function(block, own) for block, own in pairs], 1)
        parts = dict(zip(shapes, rows.split([shape.numel() for shape in shapes.values()], 1), strict=True))
        for block in self.blocks:
            result = function(block, torch.cat([parts[name] for name in block.names], 1))
            pieces = result.split([shapes[name].numel() for name in block.names], 1)
            parts.update(zip(block.names, pieces, strict=True))
        return torch.cat(list(parts.values()), 1)


@torch.inference_mode(False)
def load(path: PathLike, device: torch.device | str = "cpu") -> Metric:
    """Read a file that `Metric.save` wrote. It holds tensors and JSON alone: nothing in it is run.

    Raises:
        FileError: The file is missing, truncated, foreign, or of a newer format.
    """
    from infometric.metric.sampled import Sampled  # a subclass of this module's

    found = Contents.read(path)
    if isinstance(block := found.blocks[0], LowRankBlock):
        return Sampled(block, found.layout, found.provenance, found.stderr).to(device)
    metric = BlockDiagonal(found.structure, found.blocks, found.layout, found.provenance, found.stderr)
    return metric.to(device)
