"""EKFAC: KFAC's eigenvectors, with the eigenvalues that suit them best (George et al., 2018).

Those are the mean squares of the per-example gradients in that basis, which take a second sweep.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.accumulate.base import Replay
from infometric.accumulate.kfac import KfacAccumulator
from infometric.accumulate.linear_maps import is_bias, layer_of, products, sample_of
from infometric.accumulate.moments import Moments
from infometric.accumulate.terms import Squares
from infometric.core.memory import tile_size
from infometric.core.provenance import Provenance
from infometric.engine.gradients import Explicit, Gradient, Product
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.kronecker import CorrectedBlock, KroneckerBlock


class EkfacAccumulator(KfacAccumulator):
    """Accumulates the factors, and then has the data read again for the eigenvalues."""

    rereads = True
    saved_as = "KfacAccumulator"

    def conclude(self, provenance: Provenance, replay: Replay | None) -> BlockDiagonal:
        assert replay is not None
        factored = super().conclude(provenance, replay)
        self.sums.clear()
        return replay(EigenvalueAccumulator(factored)).finalize(factored.provenance)


class EigenvalueAccumulator(Moments):
    """Accumulates a diagonal in the eigenbasis of each Kronecker block of ``factored``."""

    together = "module"

    def __init__(self, factored: BlockDiagonal) -> None:
        self._factored = factored
        self._blocks = {b.names[0]: b for b in factored.blocks if isinstance(b, KroneckerBlock)}
        shapes = {name: block.shape for name, block in self._blocks.items()}
        super().__init__(replace(factored.layout, shapes=shapes), None)

    def update(self, term: Squares) -> None:
        with torch.autocast(self.layout.device.type, enabled=False):
            for block in self._blocks.values():
                if _stays_compact(block, term.gradients):
                    self._add_compact(block, term)
                elif term.gradients.keys() & block.names:
                    self._add_written_out(block, term)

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

    def _add_compact(self, block: KroneckerBlock, term: Squares) -> None:
        left, right = block.bases
        for span, product in products(term.gradients[block.names[0]], term.count):
            inputs = pad(product.forward, (0, len(block.names) - 1), value=1)
            sides = (product.backward, left), (inputs, right)
            backward, forward = (
                torch.einsum("kbgti,gij->kbgtj", side.to(basis), basis) for side, basis in sides
            )
            self._add(block, Product(backward, forward, transposed=False), span, term)

    def _add_written_out(self, block: KroneckerBlock, term: Squares) -> None:
        layout, count = self._factored.layout.only(block.names), term.count
        step = max(1, 4 * tile_size(layout.device) // (len(term.noise) * block.size))
        for start in range(0, count, step):
            span = slice(start, min(start + step, count))
            own = {name: term.gradients[name].select(span) for name in block.names if name in term.gradients}
            rows = torch.cat(list(replace(term, examples=span, gradients=own).rows(layout)))
            # A sum of squares does not mind which row is which direction and example.
            self._add(block, Explicit(block.rotate(rows).view(len(term.noise), -1, block.size)), span, term)

    def _add(self, block: KroneckerBlock, rotated: Gradient, span: slice, term: Squares) -> None:
        noise = (0.0,) * len(term.noise)
        super().update(replace(term, examples=span, gradients={block.names[0]: rotated}, noise=noise))


def _stays_compact(block: KroneckerBlock, gradients: Mapping[str, Gradient]) -> bool:
    """Whether rotating the two sides of the gradients is right, and cheaper than rotating their products."""
    weight, *biases = block.names
    if weight not in gradients or not (sample := sample_of(gradients[weight])):
        return False
    return (
        layer_of(sample, block.names)[1:] == (block.transposed, *block.shape)
        and sample.backward.shape[3] <= min(block.shape[1:])
        and all(is_bias(gradients.get(bias), gradients[weight]) for bias in biases)
    )
