"""EKFAC: KFAC's eigenvectors, with corrected eigenvalues (George et al., 2018).

KFAC keeps one *block* of the Fisher for each linear map: the matrix over that map's weight and bias, as a
Kronecker product. A *sweep* is one reading of the whole data set.

The best eigenvalues for a basis are the mean squares of the per-example gradients in that basis. So a first
sweep over the data computes KFAC, and a second one rotates the gradients into its eigenbasis and sums their
squares.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.kfac import KfacAccumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.memory import tile_size
from infometric.core.precision import tensor_core_products
from infometric.core.provenance import Provenance
from infometric.engine.gradients import Gradient
from infometric.engine.linear_maps import is_half_precision
from infometric.engine.rotation import Rotator
from infometric.estimators.base import Step
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.kronecker import CorrectedBlock, KroneckerBlock


class EkfacAccumulator(KfacAccumulator):
    """The first sweep, which accumulates the Kronecker factors. `conclude` runs the second."""

    rereads = True

    def conclude(self, provenance: Provenance, replay: Replay | None) -> BlockDiagonal:
        assert replay is not None
        kfac = super().conclude(provenance, replay)
        self.sums.clear()
        return replay(EigenvalueAccumulator(kfac)).finalize(kfac.provenance)


class EigenvalueAccumulator(MomentAccumulator):
    """The second sweep, which accumulates a diagonal in the eigenbasis of each Kronecker block of ``kfac``.

    Every addition to the sums synchronises with the host, so rotated gradients are buffered, and several
    blocks' are added at once.
    """

    grouping = "factors"

    def __init__(self, kfac: BlockDiagonal) -> None:
        self._kfac = kfac
        self._blocks = {block.names[0]: block for block in kfac.blocks if isinstance(block, KroneckerBlock)}
        shapes = {name: block.shape for name, block in self._blocks.items()}
        super().__init__(replace(kfac.layout, shapes=shapes), error=None)

        self._tensor_cores = False
        self._input_bases = _shared_input_bases(self._blocks)

        self._buffer: dict[str, Gradient] = {}
        self._buffer_shape: tuple[int, ...] = ()  # (backward passes, examples) of all that is buffered
        self._buffer_elements = 0

    def open_batch(self, step: Step) -> None:
        self._output_dtype = step.output.values.dtype

    def update(self, chunk: GradientChunk) -> None:
        in_half_precision = is_half_precision(self._output_dtype, chunk.gradients.values())
        has_tensor_cores = self.layout.device.type == "cuda" and self.layout.dtype == torch.float32
        self._tensor_cores = in_half_precision and has_tensor_cores
        rotator = Rotator(self._kfac.layout, self._tensor_cores, self._input_bases)
        with torch.autocast(self.layout.device.type, enabled=False):
            for name, block in self._blocks.items():
                for rotated in rotator.rotate(chunk.gradients, block):
                    self._append(name, rotated)

    def close_batch(self, examples: int) -> None:
        self._flush()
        super().close_batch(examples)

    def fixed_tensors(self) -> list[Tensor]:
        return [basis for block in self._blocks.values() for basis in block.bases]

    def finalize(self, provenance: Provenance) -> BlockDiagonal:
        eigenvalues = self.diagonal()
        blocks = []
        for block in self._kfac.blocks:
            if isinstance(block, KroneckerBlock):
                block = CorrectedBlock(
                    block.names, block.transposed, *block.bases, eigenvalues[block.names[0]]
                )
            blocks.append(block)
        return BlockDiagonal("ekfac", blocks, self._kfac.layout, provenance)

    def _append(self, name: str, rotated: Gradient) -> None:
        shape = tuple(rotated.tensors[0].shape[:2])
        if shape != self._buffer_shape or name in self._buffer:
            self._flush()
        self._buffer[name] = rotated
        self._buffer_shape = shape
        self._buffer_elements += rotated.elements
        if self._buffer_elements >= 4 * tile_size(self.layout.device):
            self._flush()

    def _flush(self) -> None:
        """Add the buffer as one chunk. To a sum of squares it does not matter which examples those were."""
        if not self._buffer:
            return
        directions, examples = self._buffer_shape
        chunk = GradientChunk(
            examples=slice(0, examples),
            batch_size=examples,
            has_all_directions=True,
            gradients=self._buffer,
            noise=(0.0,) * directions,
        )
        with torch.autocast(self.layout.device.type, enabled=False), tensor_core_products(self._tensor_cores):
            super().update(chunk)
        self._buffer = {}
        self._buffer_elements = 0


def _shared_input_bases(blocks: Mapping[str, KroneckerBlock]) -> dict[str, Tensor]:
    """Each block's input basis. Neighbours that have read the same inputs get the same tensor."""
    bases = {}
    previous = None
    for name, block in blocks.items():
        _, vectors = block.bases
        if previous is None or not torch.equal(previous, vectors):
            previous = vectors
        bases[name] = previous
    return bases
