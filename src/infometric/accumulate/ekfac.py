"""EKFAC: KFAC's eigenvectors, with corrected eigenvalues (George et al., 2018).

KFAC keeps one *block* of the Fisher for each linear map: the matrix over that map's weight and bias, as a
Kronecker product. A *sweep* is one reading of the whole data set.

The best eigenvalues for a basis are the mean squares of the per-example gradients in that basis. So a first
sweep over the data computes KFAC, and a second one rotates the gradients into its eigenbasis and sums their
squares.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.kfac import KfacAccumulator
from infometric.accumulate.linear_maps import (
    is_half_precision,
    linear_for_shapes,
    linear_map_of,
    linear_slices,
)
from infometric.accumulate.moments import MomentAccumulator
from infometric.accumulate.rotation import rotate_factor, rotate_routed_factor, with_wide_factors
from infometric.core.memory import tile_size
from infometric.core.precision import tensor_core_products
from infometric.core.provenance import Provenance
from infometric.engine.gradients import DenseGradient, Gradient, LinearGradient, RoutedGradient
from infometric.engine.powers import view_key
from infometric.estimators.base import Step
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.kronecker import CorrectedBlock, KroneckerBlock

# Tensor cores rotate factors this many times faster, at the least, than float32 rotates their product.
_TENSOR_CORE_GAIN = 4


class _RotatedGradient(NamedTuple):
    """A block's gradients in its eigenbasis, for some ``examples``, and the ``elements`` that they occupy."""

    gradient: Gradient
    examples: int
    elements: int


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
        self._rotated_input: dict[Hashable, Tensor] = {}  # the last one, which the next block may read too

        self._buffer: dict[str, Gradient] = {}
        self._buffer_shape = (0, 0)  # (backward passes, examples), the same for all buffered gradients
        self._buffer_elements = 0

    def open_batch(self, step: Step) -> None:
        self._output_dtype = step.output.values.dtype

    def update(self, chunk: GradientChunk) -> None:
        in_half_precision = is_half_precision(self._output_dtype, chunk.gradients.values())
        has_tensor_cores = self.layout.device.type == "cuda" and self.layout.dtype == torch.float32
        self._tensor_cores = in_half_precision and has_tensor_cores
        with torch.autocast(self.layout.device.type, enabled=False):
            for name, block in self._blocks.items():
                for rotated in self._rotate(block, chunk):
                    self._append(name, rotated, chunk.directions)
        self._rotated_input = {}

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

    def _rotate(self, block: KroneckerBlock, chunk: GradientChunk) -> Iterator[_RotatedGradient]:
        """A chunk's gradients in the block's eigenbasis, some examples at a time."""
        if not chunk.gradients.keys() & block.names:
            return
        if not _can_rotate_factors(block, chunk.gradients, self._tensor_cores):
            yield from self._rotate_dense(block, chunk)
            return

        weight = chunk.gradients[block.names[0]]
        if isinstance(weight, RoutedGradient):
            routed = self._rotate_routed(block, weight)
            yield _RotatedGradient(routed, chunk.count, routed.grad_output.numel() + routed.input.numel())
            return

        for span, linear in linear_slices(weight, chunk.count):
            rotated = self._rotate_linear(block, linear)
            elements = rotated.grad_output.numel() + rotated.input.numel()
            yield _RotatedGradient(rotated, span.stop - span.start, elements)

    def _rotate_linear(self, block: KroneckerBlock, weight: LinearGradient) -> LinearGradient:
        input_basis = self._input_bases[block.names[0]]
        key = (id(input_basis), view_key(weight.input))
        if key not in self._rotated_input:
            inputs = _with_bias_column(block, weight.input)
            self._rotated_input = {key: rotate_factor(inputs, input_basis, self._tensor_cores)}

        output_basis, _ = block.bases
        grad_output = rotate_factor(weight.grad_output, output_basis, self._tensor_cores)
        return LinearGradient(grad_output, self._rotated_input[key], transposed=False)

    def _rotate_routed(self, block: KroneckerBlock, weight: RoutedGradient) -> RoutedGradient:
        output_basis, input_basis = block.bases
        inputs = _with_bias_column(block, weight.input)[None]
        return replace(
            weight,
            grad_output=rotate_routed_factor(weight.grad_output, weight, output_basis, self._tensor_cores),
            input=rotate_routed_factor(inputs, weight, input_basis, self._tensor_cores)[0],
            transposed=False,
            device_keys=weight.device_keys.to(output_basis.device),
        )

    def _rotate_dense(self, block: KroneckerBlock, chunk: GradientChunk) -> Iterator[_RotatedGradient]:
        """Materialise the gradients of the weight and the bias, and rotate those."""
        layout = self._kfac.layout.only(block.names)
        names = chunk.gradients.keys() & block.names
        gradients = {name: with_wide_factors(chunk.gradients[name]) for name in names}
        step = max(1, 4 * tile_size(layout.device) // (chunk.directions * block.size))
        for start in range(0, chunk.count, step):
            span = slice(start, min(start + step, chunk.count))
            examples = span.stop - start
            values = block.outputs.new_zeros(chunk.directions, examples, block.size)
            with tensor_core_products(self._tensor_cores):
                for name, gradient in gradients.items():
                    values[..., layout.spans[name]] = gradient.select(span).dense()
            values = block.rotate(values.flatten(0, 1)).view(values.shape)
            yield _RotatedGradient(DenseGradient(values), examples, values.numel())

    def _append(self, name: str, rotated: _RotatedGradient, directions: int) -> None:
        shape = (directions, rotated.examples)
        if shape != self._buffer_shape or name in self._buffer:
            self._flush()
        self._buffer[name] = rotated.gradient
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


def _can_rotate_factors(block: KroneckerBlock, gradients: Mapping[str, Gradient], tensor_cores: bool) -> bool:
    """Whether rotating inputs and output gradients is valid, and cheaper than rotating their product.

    The first sweep has already verified that the bias belongs to the map.
    """
    if not gradients.keys() >= set(block.names):
        return False
    weight = gradients[block.names[0]]
    if linear_map_of(weight, block.names) != (block.names, block.transposed, *block.shape):
        return False
    if isinstance(weight, RoutedGradient):
        return True

    sample = linear_for_shapes(weight)
    assert sample is not None
    positions = sample.grad_output.shape[3]
    _, outputs, inputs = block.shape
    return positions <= min(outputs, inputs) * (_TENSOR_CORE_GAIN if tensor_cores else 1)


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


def _with_bias_column(block: KroneckerBlock, inputs: Tensor) -> Tensor:
    """A map's inputs, followed by a feature of ones if the block has a bias."""
    return pad(inputs, (0, 1), value=1) if len(block.names) > 1 else inputs
