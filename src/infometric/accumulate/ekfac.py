"""EKFAC: KFAC's eigenvectors, with the eigenvalues that suit them best (George et al., 2018).

Those are the mean squares of the per-example gradients in that basis, which take a second sweep.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.kfac import KfacAccumulator
from infometric.accumulate.linear_maps import layer_of, products, sample_of
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.memory import tile_size
from infometric.core.provenance import Provenance
from infometric.engine.gradients import DenseGradient, Gradient, LinearGradient, RoutedGradient
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.kronecker import CorrectedBlock, KroneckerBlock


class EkfacAccumulator(KfacAccumulator):
    """Accumulates the factors, and then has the data read again for the eigenvalues."""

    rereads = True

    def conclude(self, provenance: Provenance, replay: Replay | None) -> BlockDiagonal:
        assert replay is not None
        factored = super().conclude(provenance, replay)
        self.sums.clear()
        return replay(EigenvalueAccumulator(factored)).finalize(factored.provenance)


class EigenvalueAccumulator(MomentAccumulator):
    """Accumulates a diagonal in the eigenbasis of each Kronecker block of ``factored``."""

    grouping = "module"

    def __init__(self, factored: BlockDiagonal) -> None:
        self._factored = factored
        self._blocks = {b.names[0]: b for b in factored.blocks if isinstance(b, KroneckerBlock)}
        shapes = {name: block.shape for name, block in self._blocks.items()}
        super().__init__(replace(factored.layout, shapes=shapes), None)
        self._gathered: dict[str, Gradient] = {}
        self._form, self._size = (0, 0), 0  # their examples and directions, and how many numbers they take

    def update(self, term: GradientChunk) -> None:
        with torch.autocast(self.layout.device.type, enabled=False):
            for name, block in self._blocks.items():
                for examples, rotated, size in self._rotated(block, term):
                    form = examples.stop - examples.start, len(term.noise)
                    if form != self._form or name in self._gathered:
                        self._flush()
                    self._form, self._gathered[name] = form, rotated
                    self._size += size
                    if self._size >= 4 * tile_size(self.layout.device):
                        self._flush()

    def close_batch(self, examples: int) -> None:
        self._flush()
        super().close_batch(examples)

    def givens(self) -> list[Tensor]:
        return [basis for block in self._blocks.values() for basis in block.bases]

    def finalize(self, provenance: Provenance) -> BlockDiagonal:
        values = self.diagonal()
        blocks = [
            CorrectedBlock(block.names, block.transposed, *block.bases, values[block.names[0]])
            if isinstance(block, KroneckerBlock)
            else block
            for block in self._factored.blocks
        ]
        return BlockDiagonal("ekfac", blocks, self._factored.layout, provenance)

    def _rotated(self, block: KroneckerBlock, term: GradientChunk) -> Iterator[tuple[slice, Gradient, int]]:
        """Ranges of a term's examples, with their gradients in the block's basis, and how large those are."""
        if not term.gradients.keys() & block.names:
            return
        if not _stays_compact(block, term.gradients):
            yield from self._written_out(block, term)
        elif isinstance(weight := term.gradients[block.names[0]], RoutedGradient):
            rows = _rotated_rows(block, weight)
            yield slice(0, term.count), rows, rows.backward.numel() + rows.forward.numel()
        else:
            for span, product in products(weight, term.count):
                inputs = pad(product.forward, (0, len(block.names) - 1), value=1)
                backward, forward = (
                    torch.einsum("kbgti,gij->kbgtj", side.to(basis), basis)
                    for side, basis in zip((product.backward, inputs), block.bases, strict=True)
                )
                yield (
                    span,
                    LinearGradient(backward, forward, transposed=False),
                    backward.numel() + forward.numel(),
                )

    def _written_out(
        self, block: KroneckerBlock, term: GradientChunk
    ) -> Iterator[tuple[slice, Gradient, int]]:
        layout, count, directions = self._factored.layout.only(block.names), term.count, len(term.noise)
        step = max(1, 4 * tile_size(layout.device) // (directions * block.size))
        for start in range(0, count, step):
            span = slice(start, min(start + step, count))
            rows = block.outputs.new_zeros(directions, span.stop - start, block.size)
            for name in term.gradients.keys() & block.names:
                rows[..., layout.spans[name]] = term.gradients[name].select(span).dense()
            yield span, DenseGradient(block.rotate(rows.flatten(0, 1)).view(rows.shape)), rows.numel()

    def _flush(self) -> None:
        """Rotated gradients gather before they are added, since each addition waits for an accelerator."""
        (count, directions), gathered = self._form, self._gathered
        self._gathered, self._size = {}, 0
        if gathered:  # a sum of squares does not mind which examples they are of
            with torch.autocast(self.layout.device.type, enabled=False):
                super().update(GradientChunk(slice(0, count), count, True, gathered, (0.0,) * directions))


def _stays_compact(block: KroneckerBlock, gradients: Mapping[str, Gradient]) -> bool:
    """Whether rotating the two sides of the gradients is right, and cheaper than rotating their products.

    The first sweep has seen that the bias is one.
    """
    if not gradients.keys() >= set(block.names):
        return False
    weight = gradients[block.names[0]]
    if layer_of(weight, block.names) != (block.names, block.transposed, *block.shape):
        return False
    sample = sample_of(weight)
    return sample is None or sample.backward.shape[3] <= min(block.shape[1:])


def _rotated_rows(block: KroneckerBlock, weight: RoutedGradient) -> RoutedGradient:
    left, right = block.bases
    inputs = pad(weight.forward, (0, len(block.names) - 1), value=1)
    backward, forward = left.new_zeros(weight.backward.shape), right.new_zeros(inputs.shape)
    for matrix, rows in weight.spans():
        backward[:, rows] = weight.backward[:, rows].to(left) @ left[matrix]
        forward[rows] = inputs[rows].to(right) @ right[matrix]
    keys = weight.device_keys.to(left.device)
    return replace(weight, backward=backward, forward=forward, transposed=False, device_keys=keys)
