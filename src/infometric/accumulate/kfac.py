"""KFAC: a Kronecker product for each linear map (Martens and Grosse, 2015).

For a map with inputs ``a``, to which a bias appends a 1, and gradients ``g`` at its outputs, the block is

    (sum of g g^T over examples, directions and places) / examples  (x)  mean of a a^T over the places.

Tokens, pixels and repeated calls are all places: the "expand" convention of Eschenhagen et al. (2023).
An expert's places are the tokens that were routed to it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.grams import GramSum
from infometric.accumulate.linear_maps import (
    LinearMap,
    as_table,
    biases_among,
    convolutions,
    layer_from,
    layer_of,
    products,
)
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout, abridge
from infometric.core.memory import free_memory
from infometric.core.numerics import RESCALE
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.engine.gradients import Gradient, LinearGradient, RoutedGradient
from infometric.estimators.base import Step
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DiagonalBlock, workspace
from infometric.metric.kronecker import KroneckerBlock
from infometric.metric.solvers import require_finite
from infometric.model.outputs import Output

LARGEST_FACTOR = 2**14 + 1  # features and a bias; such a factor takes 1 GiB, and many minutes to decompose


class _Openings(NamedTuple):
    """Each text's first token, and the positions that are scored, both ``(B, T)``.

    Under causal attention, that token's query has a gradient of zero, which fused kernels turn into rounding
    noise. The kernel must not decide, so the token counts if it is scored or if the next one counts.
    """

    first: Tensor
    scored: Tensor

    @classmethod
    def of(cls, attended: object, output: Output) -> Self:
        """From a batch's attention mask, if it has one, and its output."""
        values, scored = output.values, output.mask
        if scored is None:
            scored = values.new_ones(values.shape[:2], dtype=torch.bool)
        tokens = attended.bool() if isinstance(attended, Tensor) and attended.ndim == 2 else scored
        if scored.shape != tokens.shape:
            scored = torch.zeros_like(tokens)
        return cls(tokens & (tokens.cumsum(1) == 1), scored)

    def added_to(self, reached: Tensor, examples: slice) -> Tensor:
        """The places of some examples that count, given those that a gradient ``reached``."""
        if self.first.shape[1] != reached.shape[1]:
            return reached
        first, scored = (mask[examples].to(reached.device) for mask in self)
        return reached | first & (scored | reached.roll(-1, 1))


class KfacAccumulator(MomentAccumulator):
    """Accumulates Kronecker factors, and a diagonal for the parameters that have none. It has no error bars.

    Those named ``unfactored`` stay diagonal, whatever their gradients look like.
    """

    grouping = "module"

    def __init__(self, layout: Layout, error: ErrorMode = None, unfactored: Collection[str] = ()) -> None:
        super().__init__(layout, None)
        self._unfactored, self._modules = frozenset(unfactored), layout.by_module()

    def open_batch(self, step: Step) -> None:
        attended = step.batch.get("attention_mask") if isinstance(step.batch, Mapping) else None
        scored = step.output.mask
        self._masked = attended is not None or (scored is not None and scored.shape[1] > 1)
        self._openings = _Openings.of(attended, step.output)
        present = (step.positions.counts > 0)[:, None].cpu()
        self._present = present if present.all() else present.to(step.output.values.device)
        self._counted: dict[LinearMap, Tensor] = {}

    def update(self, term: GradientChunk) -> None:
        rest = dict(term.gradients)
        for layer in self._recognise(term.gradients):
            weight, *_ = (rest.pop(name) for name in layer.names)
            if isinstance(weight, RoutedGradient):
                self._add_rows(layer, weight, term)
            else:
                self._add(layer, weight, term)
        if rest:
            super().update(term.only(rest))

    def unsettled(self) -> set[str]:
        """The parameters of layers that were not the same linear map in every batch."""
        layers = self._layers()
        forms = Counter(name for layer in layers for name in layer.names)
        changed = {name for name, count in forms.items() if count > 1 or self._is_diagonal(name)}
        return {name for layer in layers if changed & set(layer.names) for name in layer.names}

    def conclude(self, provenance: Provenance, replay: Replay | None) -> BlockDiagonal:
        """Sweep again, should a layer have turned out not to be one linear map throughout."""
        if replay is None or not (unsettled := self.unsettled()):
            return self.finalize(provenance)
        self.sums.clear()
        return replay(KfacAccumulator(self.layout, unfactored=unsettled)).finalize(provenance)

    def finalize(self, provenance: Provenance) -> BlockDiagonal:
        unsettled, factored = self.unsettled(), [self._block(layer) for layer in self._layers()]
        _require_finite(factored)
        blocks: dict[str, Block] = {b.names[0]: b for b in factored if b.names[0] not in unsettled}
        covered = {name for block in blocks.values() for name in block.names}
        provenance = replace(provenance, error=None)
        if rest := [name for name in self.layout.shapes if name not in covered]:
            diagonal = self.diagonal()
            for block in (block for block in factored if block.names[0] in unsettled):
                for name, part in self.layout.only(block.names).unflatten(block.diagonal()).items():
                    diagonal[name] += part
            blocks |= {name: DiagonalBlock((name,), diagonal[name]) for name in rest}
            provenance = provenance.noting(
                f"Diagonal blocks stand for {abridge(rest)}: each is not the weight or bias of one linear "
                "map, or its factor would be too large. info.unfactored lists them all."
            )
        if unsettled:
            provenance = provenance.noting(
                f"The diagonal of {abridge(sorted(unsettled))} is in part that of a Kronecker product, since "
                "only some batches could be factored. Data that can be read twice makes it exact."
            )
        ordered = [blocks[name] for name in self.layout.shapes if name in blocks]
        return BlockDiagonal("kfac", ordered, self.layout, provenance)

    def _layers(self) -> list[LinearMap]:
        return [layer_from(key.removeprefix("places/")) for key in self.sums if key.startswith("places/")]

    def _is_diagonal(self, name: str) -> bool:
        return name in self._unfactored or f"squares/{name}" in self.sums

    def _recognise(self, gradients: Mapping[str, Gradient]) -> Iterator[LinearMap]:
        """The layers of a term that can be factored."""
        known = {layer.names[0]: layer for layer in self._layers()}
        names = [name for name in self.layout.shapes if name in gradients and not self._is_diagonal(name)]
        weights = {name: layer for name in names if (layer := layer_of(gradients[name], (name,)))}
        candidates = {}
        for name, layer in weights.items():
            if name in known:
                own = list(known[name].names[1:])
            else:
                siblings = [other for other in self._modules[name.rpartition(".")[0]] if other != name]
                sized = [o for o in siblings if self.layout.shapes[o].numel() == layer.groups * layer.outputs]
                own = [other for other in sized if not self._is_diagonal(other)]
            stacked = isinstance(gradients[name], RoutedGradient) and layer.groups > 1
            candidates[name] = [other for other in own if other in gradients and not stacked]
        biases, taken = biases_among(candidates, gradients), set[str]()
        for name, layer in weights.items():
            bias = [other for other in candidates[name] if (name, other) in biases and other not in taken][:1]
            layer = layer._replace(names=(name, *bias), inputs=layer.inputs + len(bias))
            if name not in taken and (layer == known.get(name) or self._fits(layer)):
                taken.update(layer.names)
                yield layer

    def _fits(self, layer: LinearMap) -> bool:
        side = max(layer.outputs, layer.inputs)
        return side <= LARGEST_FACTOR and workspace(layer.groups * side**2) <= free_memory(self.layout.device)

    def _add(self, layer: LinearMap, gradient: Gradient, term: GradientChunk) -> None:
        outputs, inputs, places = self._sums_of(layer)
        # In an image, pooling leaves many pixels without a gradient, and by convention they count.
        image = not self._masked and any(len(part.kernel) > 1 for part in convolutions(gradient))
        for span, product in products(gradient, term.count):
            outputs.add(as_table(product.backward))
            examples = slice(term.examples.start + span.start, term.examples.start + span.stop)
            fresh = self._counting(product, examples, image)
            if not term.whole:
                fresh = self._not_yet_counted(layer, fresh, examples, (len(self._present), fresh.shape[1]))
            _add_inputs(inputs, places.head, as_table(product.forward), fresh.flatten())

    def _add_rows(self, layer: LinearMap, gradient: RoutedGradient, term: GradientChunk) -> None:
        """Each matrix of a stack has its own rows, and so its own number of places."""
        outputs, inputs, places = self._sums_of(layer)
        counts = (
            self.sum(f"chosen/{layer.key}", [layer.groups]).head if layer.groups > 1 else places.head[None]
        )
        for matrix, rows in gradient.spans():
            backward = gradient.backward[:, rows]
            outputs.add(backward.flatten(0, 1)[None], matrix)
            fresh = backward.any(2).any(0)
            if not term.whole:
                fresh = self._not_yet_counted(layer, fresh, rows, gradient.keys.shape)
            _add_inputs(inputs, counts[matrix], gradient.forward[None, rows], fresh, matrix)

    def _counting(self, product: LinearGradient, examples: slice, image: bool) -> Tensor:
        """The places ``(B, T)`` whose inputs count.

        Padding is known by no gradient reaching it, which holds however the model masks it.
        """
        places = product.backward.shape[3]
        if image or places == 1:
            return self._present[examples].expand(-1, places)
        return self._openings.added_to(product.backward.any(4).any(2).any(0), examples)

    def _not_yet_counted(
        self, layer: LinearMap, counts: Tensor, part: slice, shape: tuple[int, ...]
    ) -> Tensor:
        """Those of the places, a ``part`` of the batch's ``shape``, that no earlier term has added."""
        if layer not in self._counted:
            self._counted[layer] = counts.new_zeros(shape)
        fresh = counts & ~self._counted[layer][part]
        self._counted[layer][part] |= counts
        return fresh

    def _place(self, key: str) -> tuple[type[RunningSum], torch.device]:
        kind, _, layer = key.partition("/")
        if kind in ("outputs", "inputs"):
            return GramSum, self.layout.home(layer_from(layer).names[0])
        return super()._place(key)

    def _sums_of(self, layer: LinearMap) -> tuple[GramSum, GramSum, RunningSum]:
        """Those over its outputs and its inputs, and the number of places in the latter."""
        key, sides = layer.key, {"outputs": layer.outputs, "inputs": layer.inputs}
        places = self.sum(f"places/{key}")
        outputs, inputs = (
            cast(GramSum, self.sum(f"{side}/{key}", (layer.groups, n, n))) for side, n in sides.items()
        )
        return outputs, inputs, places

    def _block(self, layer: LinearMap) -> KroneckerBlock:
        outputs, inputs, places = self._sums_of(layer)
        means, counts = inputs.total(), places.total()
        if chosen := self.sums.get(f"chosen/{layer.key}"):
            counts = counts + chosen.total()
        counts = counts.to(means).view(-1, 1, 1)
        means /= counts.where(counts > 0, 1)
        if layer.names[1:]:  # the 1 of a bias, to which rows that were set to zero have added too
            means[:, -1:, -1:] = counts > 0
        factors = outputs.total(1 / self.weight), means
        return KroneckerBlock(layer.names, layer.transposed, *map(self.layout.cast, factors))


def _add_inputs(inputs: GramSum, count: Tensor, table: Tensor, fresh: Tensor, first: int = 0) -> None:
    """Add the ``fresh`` rows. To leave out the others would make the host wait for an accelerator."""
    if not fresh.is_cpu:
        fresh = fresh.to(table.device)
        inputs.add(table.where(fresh[:, None], 0), first)
        count += fresh.sum().to(count.device)
    elif rows := int(fresh.sum()):
        inputs.add(table if rows == len(fresh) else table[:, fresh], first)
        count += rows


def _require_finite(blocks: list[KroneckerBlock]) -> None:
    diagonals = {
        f"The factor over the {side} of {block.names[0]}": factor.diagonal(dim1=1, dim2=2).flatten()
        for block in blocks
        for side, factor in (("outputs", block.outputs), ("inputs", block.inputs))
    }
    if diagonals and not torch.cat(list(diagonals.values())).isfinite().all():  # one wait for all
        for what, diagonal in diagonals.items():
            require_finite(diagonal, what, RESCALE)
