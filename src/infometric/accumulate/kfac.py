"""KFAC: a Kronecker product for each linear map (Martens and Grosse, 2015).

For a map with inputs ``a``, to which a bias appends a 1, and gradients ``g`` at its outputs, the block is

    (sum of g g^T over examples, directions and positions) / examples  (x)  mean of a a^T over the positions.

A *direction* is an output-space vector that is backpropagated. A *position* is a place where the map is
applied: a token, a pixel or a repeated call, as in the "expand" convention of Eschenhagen et al. (2023).
In a mixture of experts, an expert's positions are the tokens that were routed to it.

Each map has the sums ``outputs/KEY`` and ``inputs/KEY``, and the number of positions in ``places/KEY``, or
in ``chosen/KEY`` for each of its experts. ``KEY`` is the `LinearMap.key`.

Maps that read the same positions of one tensor, as attention's queries, keys and values do, add them once, to
a sum ``inputs/KEY,KEY,...``. A map's input factor is the total of all the sums that name it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self, cast

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.grams import GramSum
from infometric.accumulate.kfac_positions import CountedPositions, counted_rows
from infometric.accumulate.moments import MomentAccumulator
from infometric.accumulate.shared_inputs import Readers, assign_sums, distinct_inputs
from infometric.core.layout import Layout, abridge
from infometric.core.memory import free_memory
from infometric.core.numerics import RESCALE
from infometric.core.precision import tensor_core_products
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.engine.gradients import Gradient, LinearGradient, RoutedGradient
from infometric.engine.linear_maps import (
    LinearMap,
    find_biases,
    flatten_to_rows,
    is_half_precision,
    joint_key,
    linear_map_of,
    linear_maps_from_key,
    linear_slices,
)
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

    grouping = "factors"

    def __init__(self, layout: Layout, error: ErrorMode = None, unfactored: Collection[str] = ()) -> None:
        super().__init__(layout, error=None)
        self._unfactored = frozenset(unfactored)
        self._names_by_module = layout.by_module()

    def open_batch(self, step: Step) -> None:
        self._positions = CountedPositions(step)
        self._output_dtype = step.output.values.dtype

    def update(self, chunk: GradientChunk) -> None:
        unfactored = dict(chunk.gradients)
        linear_layers = {}
        with tensor_core_products(is_half_precision(self._output_dtype, chunk.gradients.values())):
            for layer in self._find_layers(chunk.gradients):
                weight = chunk.gradients[layer.names[0]]
                if isinstance(weight, LinearGradient):
                    self._output_sum(layer).add(flatten_to_rows(weight.grad_output))
                    linear_layers[layer] = weight
                elif isinstance(weight, RoutedGradient):
                    self._add_routed(layer, weight, chunk)
                else:
                    self._add_convolution(layer, weight, chunk)
                for name in layer.names:
                    del unfactored[name]
            self._add_linear_inputs(linear_layers, chunk)
        if unfactored:
            super().update(chunk.only(unfactored))

    def merge(self, other: Self) -> None:
        """See `Accumulator.merge`. The two may have grouped the maps that share their inputs differently."""
        for readers in other._maps_of("inputs/"):
            if len(readers) > 1:
                inputs = other.sums.pop(f"inputs/{joint_key(readers)}")
                for total in self._input_sums(readers):
                    total.merge(inputs)
        super().merge(other)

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
        input_sums = defaultdict(list)
        for readers in self._maps_of("inputs/"):
            for layer in readers:
                input_sums[layer].append(self._input_sum(readers))
        kronecker_blocks = [self._block(layer, input_sums[layer]) for layer in self._layers()]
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
        return [layer for (layer,) in self._maps_of("places/")]

    def _maps_of(self, prefix: str) -> list[Readers]:
        """For each sum whose key starts with ``prefix``, the maps that it belongs to."""
        return [linear_maps_from_key(key.removeprefix(prefix)) for key in self.sums if key.startswith(prefix)]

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

    def _add_linear_inputs(self, gradients: Mapping[LinearMap, LinearGradient], chunk: GradientChunk) -> None:
        """Add the inputs of linear layers, which may share them."""
        counts = {layer: self._position_count(layer).buffer for layer in gradients}
        for shared in distinct_inputs(gradients, self._positions.masks(gradients, chunk.part)):
            for total in self._input_sums(shared.readers):
                total.add(shared.rows)
            for layer in shared.readers:
                counts[layer] += shared.counted

    def _add_convolution(self, layer: LinearMap, gradient: Gradient, chunk: GradientChunk) -> None:
        """Add the gradients of a map over patches, which are cut out for a few examples at a time."""
        count = self._position_count(layer).buffer
        is_image = self._positions.is_image(gradient)
        for span, linear in linear_slices(gradient, chunk.count):
            self._output_sum(layer).add(flatten_to_rows(linear.grad_output))

            examples = slice(chunk.examples.start + span.start, chunk.examples.start + span.stop)
            part = chunk.part._replace(examples=examples)
            mask = self._positions.masks({layer: linear}, part, is_image)[layer]
            self._input_sum((layer,)).add(counted_rows(flatten_to_rows(linear.input), mask))
            count += int(mask.sum()) if mask.is_cpu else mask.sum().to(count.device)

    def _add_routed(self, layer: LinearMap, gradient: RoutedGradient, chunk: GradientChunk) -> None:
        """Add the gradients of experts, each of which has its own rows and so its own count of positions."""
        mask = self._positions.routed_mask(layer, gradient, chunk.part)
        experts = gradient.device_keys // gradient.batch_size
        chosen = mask.new_zeros(layer.groups, dtype=torch.int32).index_add_(0, experts, mask.int())
        counts = self._position_count(layer).buffer[None]
        if layer.groups > 1:
            counts = self.sum(f"chosen/{layer.key}", [layer.groups]).buffer
        counts += chosen.to(counts.device)

        outputs = self._output_sum(layer)
        inputs = self._input_sum((layer,))
        for expert, rows in gradient.rows_by_matrix():
            outputs.add(gradient.grad_output[:, rows].flatten(0, 1)[None], expert)
            inputs.add(counted_rows(gradient.input[None, rows], mask[rows]), expert)

    def _output_sum(self, layer: LinearMap) -> GramSum:
        """A map's sum of ``g g^T``."""
        return cast(GramSum, self.sum(f"outputs/{layer.key}", (layer.groups, layer.outputs, layer.outputs)))

    def _input_sum(self, readers: Readers) -> GramSum:
        """The sum of ``a a^T`` that exactly these maps share."""
        shape = (readers[0].groups, readers[0].inputs, readers[0].inputs)
        return cast(GramSum, self.sum(f"inputs/{joint_key(readers)}", shape))

    def _input_sums(self, readers: Readers) -> list[GramSum]:
        """The sums that an input must be added to, so that each of its readers gets it once."""
        groups = assign_sums(readers, self._maps_of("inputs/")) if len(readers) > 1 else [readers]
        return [self._input_sum(group) for group in groups]

    def _position_count(self, layer: LinearMap) -> RunningSum:
        """The number of positions in a map's sums of ``a a^T``."""
        return self.sum(f"places/{layer.key}")

    def _class_and_device_of(self, key: str) -> tuple[type[RunningSum], torch.device]:
        prefix, _, layers_key = key.partition("/")
        if prefix in ("outputs", "inputs"):
            weight = linear_maps_from_key(layers_key)[0].names[0]
            return GramSum, self.layout.sum_device(weight)
        return super()._class_and_device_of(key)

    def _block(self, layer: LinearMap, input_sums: Sequence[GramSum]) -> KroneckerBlock:
        """A map's two factors, from its sums."""
        counts = self._position_count(layer).total()
        if expert_counts := self.sums.get(f"chosen/{layer.key}"):
            counts = counts + expert_counts.total()

        first, *others = input_sums or [self._input_sum((layer,))]  # none, if no position has counted
        input_factor = first.total()
        for inputs in others:
            input_factor += inputs.total().to(input_factor.device)
        counts = counts.to(input_factor).view(-1, 1, 1)
        input_factor /= counts.where(counts > 0, 1)
        if layer.has_bias:
            # The bias's own entry is the mean of 1 * 1. Its sum may be too large, as it also counts the rows
            # that `counted_rows` set to zero.
            input_factor[:, -1:, -1:] = counts > 0

        output_factor = self._output_sum(layer).total(1 / self.example_count)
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
