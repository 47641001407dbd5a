"""The margins structure: each weight's diagonal, summed along its rows and along its columns."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.totals import Totals
from infometric.core.layout import Layout
from infometric.core.numerics import ldexp_, to_float64
from infometric.core.provenance import ErrorMode, Provenance
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.margins import MarginsBlock, as_stack
from infometric.metric.spread import Spread

_CEILING = 20  # gradients are scaled to stay below this power of two, so that sums of their squares fit
_RANK_ONE = (
    "Only each weight's row and column sums were measured, and the errors are theirs. diagonal() is the "
    "matrix of rank one with those sums, and a single entry can be far from the true one."
)


class MarginsAccumulator(DiagonalAccumulator):
    """Accumulates the margins as a diagonal, whose gradients are the roots of each example's margins.

    The estimator's bound for one entry holds for such a sum too, but is far too wide for it. So where the
    draws allow, a dataset's error bars come from `Totals`.
    """

    second_order = False

    def __init__(self, layout: Layout, error: ErrorMode = None, replicates: int = 0) -> None:
        self._whole = layout
        self._stacks = {name: as_stack(name, shape) for name, shape in layout.shapes.items()}
        sizes = {name: n * (rows + columns) for name, (n, rows, columns) in self._stacks.items()}
        shapes = {name: torch.Size([size]) for name, size in sizes.items()}
        super().__init__(replace(layout, shapes=shapes), error, replicates)
        self._totals = {name: Totals(self, f"margins/{name}", size) for name, size in sizes.items()}

    def entries_of(self, term: GradientChunk) -> GradientChunk:
        roots: dict[str, Gradient] = {}
        for name, bound in term.absmax.bounds.items():
            if bound:
                exponent = _CEILING - math.frexp(bound)[1]
                sides = term.gradients[name].margins(self._stacks[name], exponent, term.absmax)
                roots[name] = DenseGradient(
                    ldexp_(torch.cat([side.flatten(2) for side in sides], 2).sqrt_(), -exponent)
                )
        return replace(term, gradients=roots)

    def add_entries(self, term: GradientChunk) -> None:
        super().add_entries(term)
        noisy = [k for k, noise in enumerate(term.noise) if isinstance(noise, Tensor) or noise]
        for name, roots in term.gradients.items() if self._refined and noisy else ():
            values = to_float64(roots.tensors[0].to(self.layout.home(name))).square()
            self._totals[name].add(
                [values[k] for k in noisy], [term.noise[k] for k in noisy], term.examples, term.batch_size
            )

    def close_batch(self, examples: int) -> None:
        for totals in self._totals.values() if self._refined else ():
            totals.close_batch(examples)
        super().close_batch(examples)

    def trace_errors(self) -> dict[str, float]:
        return {name: error / 2 for name, error in super().trace_errors().items()}  # of rows and columns

    def result(
        self,
        values: dict[str, Tensor],
        stderr: dict[str, Tensor] | None,
        spread: Spread,
        provenance: Provenance,
    ) -> BlockDiagonal:
        if stderr is not None and self._refined:
            for name, totals in self._totals.items():
                if (errors := totals.stderr()) is not None:
                    stderr[name] = self.layout.cast(errors)
        blocks = [MarginsBlock((name,), own, self._stacks[name]) for name, own in values.items()]
        layout = replace(self._whole, device=self.layout.device)
        return BlockDiagonal("margins", blocks, layout, provenance.noting(_RANK_ONE), stderr, spread)

    @property
    def _refined(self) -> bool:
        return self.iid_directions and self.error == "dataset"
