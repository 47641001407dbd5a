"""KFAC: a Kronecker product for each linear map (Martens and Grosse, 2015).

For a map with inputs ``a``, to which a bias appends a 1, and gradients ``g`` at its outputs, the block is

    (sum of g g^T over examples, directions and positions) / examples  (x)  mean of a a^T over the positions.

A *direction* is an output-space vector that is backpropagated. A *position* is a place where the map is
applied: a token, a pixel or a repeated call, as in the "expand" convention of Eschenhagen et al. (2023).
In a mixture of experts, an expert's positions are the tokens that were routed to it.

Each map has the sums ``outputs/KEY`` and ``inputs/KEY``, and the number of positions in ``places/KEY``, or
in ``chosen/KEY`` for each of its experts. ``KEY`` is the `LinearMap.key`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.grams import GramSum
from infometric.accumulate.kfac_positions import CountedPositions
from infometric.accumulate.linear_maps import (
    LinearMap,
    find_biases,
    flatten_to_rows,
    linear_map_from_key,
    linear_map_of,
    linear_slices,
)
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout, abridge
from infometric.core.memory import free_memory
from infometric.core.numerics import RESCALE
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.engine.gradients import Gradient, RoutedGradient
from infometric.estimators.base import Step
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DiagonalBlock, decomposition_bytes
from infometric.metric.checks import require_finite
from infometric.metric.kronecker import KroneckerBlock

LARGEST_FACTOR = 2**14 + 1  # features and a bias; such a factor takes 1 GiB, and many minutes to decompose


class KfacAccumulator(MomentAccumulator):
    """Accumulates Kronecker factors, and a diagonal for the parameters that have none.

    Args:
        layout: The parameters.
        error: Ignored, since this structure has no error bars.
        unfactored: The names of parameters to keep diagonal, whatever their gradients look like.
    """

    grouping = "module"

    def __init__(self, layout: Layout, error: ErrorMode = None, unfactored: Collection[str] = ()) -> None:
        super().__init__(layout, error=None)
        self._unfactored = frozenset(unfactored)
        self._names_by_module = layout.by_module()

    def open_batch(self, step: Step) -> None:
        self._positions = CountedPositions(step)

    def update(self, chunk: GradientChunk) -> None:
        unfactored = dict(chunk.gradients)
        for layer in self._find_layers(chunk.gradients):
            weight = chunk.gradients[layer.names[0]]
            if isinstance(weight, RoutedGradient):
                self._add_routed(layer, weight, chunk)
            else:
                self._add_linear(layer, weight, chunk)
            for name in layer.names:
                del unfactored[name]
        if unfactored:
            super().update(chunk.only(unfactored))

    def conclude(self, provenance: Provenance, replay: Replay | None) -> BlockDiagonal:
        """The result. If a layer was not the same linear map in every batch, the data are read again."""
        inconsistent = self._inconsistent_parameters()
        if replay is None or not inconsistent:
            return self.finalize(provenance)
        self.sums.clear()
        return replay(KfacAccumulator(self.layout, unfactored=inconsistent)).finalize(provenance)

    def finalize(self, provenance: Provenance) -> BlockDiagonal:
        provenance = replace(provenance, error=None)
        inconsistent = self._inconsistent_parameters()
        kronecker_blocks = [self._block(layer) for layer in self._layers()]
        _require_finite_factors(kronecker_blocks)

        blocks: dict[str, Block] = {}  # by the name of the first parameter
        partial_blocks = []
        for block in kronecker_blocks:
            if block.names[0] in inconsistent:
                partial_blocks.append(block)
            else:
                blocks[block.names[0]] = block

        factored = {name for block in blocks.values() for name in block.names}
        unfactored = [name for name in self.layout.shapes if name not in factored]
        if unfactored:
            diagonal = self._diagonal_with(partial_blocks)
            for name in unfactored:
                blocks[name] = DiagonalBlock((name,), diagonal[name])
            provenance = provenance.noting(
                f"Diagonal blocks stand for {abridge(unfactored)}: each is not the weight or bias of one "
                "linear map, or its factor would be too large. info.unfactored lists them all."
            )
        if inconsistent:
            provenance = provenance.noting(
                f"The diagonal of {abridge(sorted(inconsistent))} is in part that of a Kronecker product, "
                "since only some batches could be factored. Data that can be read twice makes it exact."
            )

        ordered = [blocks[name] for name in self.layout.shapes if name in blocks]
        return BlockDiagonal("kfac", ordered, self.layout, provenance)

    def _layers(self) -> list[LinearMap]:
        """The linear maps that have sums."""
        keys = [key.removeprefix("places/") for key in self.sums if key.startswith("places/")]
        return [linear_map_from_key(key) for key in keys]

    def _is_diagonal(self, name: str) -> bool:
        return name in self._unfactored or f"squares/{name}" in self.sums

    def _inconsistent_parameters(self) -> set[str]:
        """The weights and biases of the layers that were not the same linear map in every batch."""
        layers = self._layers()
        maps_by_name = Counter(name for layer in layers for name in layer.names)
        inconsistent: set[str] = set()
        for layer in layers:
            if any(maps_by_name[name] > 1 or self._is_diagonal(name) for name in layer.names):
                inconsistent.update(layer.names)
        return inconsistent

    def _find_layers(self, gradients: Mapping[str, Gradient]) -> Iterator[LinearMap]:
        """The linear maps among a chunk's gradients that can be factored, each with its bias."""
        known = {layer.names[0]: layer for layer in self._layers()}
        layers = {}
        bias_candidates = {}
        for name in self.layout.shapes:
            if name not in gradients or self._is_diagonal(name):
                continue
            if layer := linear_map_of(gradients[name], (name,)):
                layers[name] = layer
                bias_candidates[name] = self._bias_candidates(layer, known.get(name), gradients)

        pairs = find_biases(bias_candidates, gradients)
        taken: set[str] = set()
        for name, layer in layers.items():
            biases = [bias for bias in bias_candidates[name] if (name, bias) in pairs and bias not in taken]
            if biases:
                layer = layer.with_bias(biases[0])
            if name not in taken and (layer == known.get(name) or self._fits_in_memory(layer)):
                taken.update(layer.names)
                yield layer

    def _bias_candidates(
        self, layer: LinearMap, earlier: LinearMap | None, gradients: Mapping[str, Gradient]
    ) -> list[str]:
        """The bias that a weight had in ``earlier`` batches, or else its module's parameters of that size."""
        weight = layer.names[0]
        if isinstance(gradients[weight], RoutedGradient) and layer.groups > 1:
            return []  # the biases of stacked experts are not factored
        if earlier is not None:
            return [name for name in earlier.names[1:] if name in gradients]

        module = weight.rpartition(".")[0]
        candidates = []
        for name in self._names_by_module[module]:
            has_bias_size = self.layout.shapes[name].numel() == layer.groups * layer.outputs
            if name != weight and has_bias_size and name in gradients and not self._is_diagonal(name):
                candidates.append(name)
        return candidates

    def _fits_in_memory(self, layer: LinearMap) -> bool:
        """Whether the larger of the map's factors can be stored and decomposed."""
        features = max(layer.outputs, layer.inputs)
        if features > LARGEST_FACTOR:
            return False
        return decomposition_bytes(layer.groups * features**2) <= free_memory(self.layout.device)

    def _add_linear(self, layer: LinearMap, gradient: Gradient, chunk: GradientChunk) -> None:
        """Add the gradients of a map that sees every position: a linear layer or a convolution."""
        outputs, inputs, positions = self._sums_of(layer)
        is_image = self._positions.is_image(gradient)
        for span, linear in linear_slices(gradient, chunk.count):
            outputs.add(flatten_to_rows(linear.grad_output))

            examples = slice(chunk.examples.start + span.start, chunk.examples.start + span.stop)
            mask = self._positions.mask(linear, examples, is_image)
            if not chunk.has_all_directions:
                mask = self._positions.not_yet_counted(layer, mask, examples, chunk.batch_size)
            _add_inputs(inputs, positions.buffer, flatten_to_rows(linear.input), mask.flatten())

    def _add_routed(self, layer: LinearMap, gradient: RoutedGradient, chunk: GradientChunk) -> None:
        """Add the gradients of experts, each of which has its own rows and so its own count of positions."""
        outputs, inputs, positions = self._sums_of(layer)
        if layer.groups > 1:
            counts = self.sum(f"chosen/{layer.key}", [layer.groups]).buffer
        else:
            counts = positions.buffer[None]

        for expert, rows in gradient.rows_by_matrix():
            grad_output = gradient.grad_output[:, rows]
            outputs.add(grad_output.flatten(0, 1)[None], expert)

            mask = grad_output.any(2).any(0)
            if not chunk.has_all_directions:
                mask = self._positions.not_yet_counted(layer, mask, rows, len(gradient.keys))
            _add_inputs(inputs, counts[expert], gradient.input[None, rows], mask, expert)

    def _sums_of(self, layer: LinearMap) -> tuple[GramSum, GramSum, RunningSum]:
        """A map's sums of ``g g^T`` and of ``a a^T``, and the number of positions in the latter."""
        key = layer.key
        positions = self.sum(f"places/{key}")
        outputs = self.sum(f"outputs/{key}", (layer.groups, layer.outputs, layer.outputs))
        inputs = self.sum(f"inputs/{key}", (layer.groups, layer.inputs, layer.inputs))
        return cast(GramSum, outputs), cast(GramSum, inputs), positions

    def _class_and_device_of(self, key: str) -> tuple[type[RunningSum], torch.device]:
        prefix, _, layer_key = key.partition("/")
        if prefix in ("outputs", "inputs"):
            weight = linear_map_from_key(layer_key).names[0]
            return GramSum, self.layout.sum_device(weight)
        return super()._class_and_device_of(key)

    def _block(self, layer: LinearMap) -> KroneckerBlock:
        """A map's two factors, from its sums."""
        outputs, inputs, positions = self._sums_of(layer)
        counts = positions.total()
        if expert_counts := self.sums.get(f"chosen/{layer.key}"):
            counts = counts + expert_counts.total()

        input_factor = inputs.total()
        counts = counts.to(input_factor).view(-1, 1, 1)
        input_factor /= counts.where(counts > 0, 1)
        if layer.has_bias:
            # The bias's own entry is the mean of 1 * 1. Its sum may be too large, as it also counts the rows
            # that `_add_inputs` set to zero.
            input_factor[:, -1:, -1:] = counts > 0

        output_factor = outputs.total(1 / self.example_count)
        return KroneckerBlock(
            layer.names, layer.transposed, self.layout.cast(output_factor), self.layout.cast(input_factor)
        )

    def _diagonal_with(self, blocks: list[KroneckerBlock]) -> dict[str, Tensor]:
        """The diagonal of what was not factored, plus that of ``blocks``, from the batches that were."""
        diagonal = self.diagonal()
        for block in blocks:
            block_diagonal = self.layout.only(block.names).unflatten(block.diagonal())
            for name, values in block_diagonal.items():
                diagonal[name] += values
        return diagonal


def _add_inputs(inputs: GramSum, count: Tensor, x: Tensor, mask: Tensor, first_group: int = 0) -> None:
    """Add the rows of ``x (G, N, features)`` that ``mask (N,)`` selects, and their number to ``count``."""
    if mask.is_cpu:
        selected = int(mask.sum())
        if selected:
            inputs.add(x if selected == len(mask) else x[:, mask], first_group)
            count += selected
    else:  # indexing by the mask would synchronise with the host, so the other rows are set to zero
        mask = mask.to(x.device)
        inputs.add(x.where(mask[:, None], 0), first_group)
        count += mask.sum().to(count.device)


def _require_finite_factors(blocks: list[KroneckerBlock]) -> None:
    """Refuse a factor that has overflowed. If none has, this takes one host synchronisation."""
    diagonals = {}
    for block in blocks:
        for side, factor in (("outputs", block.outputs), ("inputs", block.inputs)):
            subject = f"The factor over the {side} of {block.names[0]}"
            diagonals[subject] = factor.diagonal(dim1=1, dim2=2).flatten()

    if diagonals and not torch.cat(list(diagonals.values())).isfinite().all():
        for subject, diagonal in diagonals.items():
            require_finite(diagonal, subject, RESCALE)
