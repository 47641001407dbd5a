"""The margins structure: each weight's Fisher diagonal, summed along its rows and along its columns.

The diagonal has a number for each element of a weight, so it can be laid out in the weight's shape. Its
*margins* are the row sums and column sums in that shape. An ``m x n`` weight then needs ``m + n`` sums
instead of ``m * n``, which is what lets a large model fit.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.totals import TotalErrors
from infometric.core.layout import Layout
from infometric.core.numerics import ldexp_, to_float64
from infometric.core.provenance import ErrorMode, Provenance
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.margins import MarginsBlock, as_stack
from infometric.metric.uncertainty import Uncertainty

_MAX_EXPONENT = 20  # gradients are scaled to below 2**20, so that sums of their squares do not overflow
_RANK_ONE_NOTE = (
    "Only each weight's row and column sums were measured, and the errors are theirs. diagonal() is the "
    "matrix of rank one with those sums, and a single entry can be far from the true one."
)


class MarginsAccumulator(DiagonalAccumulator):
    """Accumulates the row and column sums of the squared gradients.

    It treats the square roots of each example's row and column sums as a short gradient, and leaves the rest
    to `DiagonalAccumulator`. The estimator's variance bound for one element holds for such a sum too, but
    is far too loose. So where an example's random directions (the vectors that are backpropagated) are
    i.i.d., the bars of ``error="dataset"`` come from the sample variance between them, by `TotalErrors`.
    """

    second_order = False

    def __init__(self, layout: Layout, error: ErrorMode = None, replicates: int = 0) -> None:
        self._parameter_layout = layout
        self._stack_shapes = {name: as_stack(name, shape) for name, shape in layout.shapes.items()}

        margin_shapes = {}
        for name, (matrices, rows, columns) in self._stack_shapes.items():
            margin_shapes[name] = torch.Size([matrices * (rows + columns)])
        super().__init__(replace(layout, shapes=margin_shapes), error, replicates)

        self._margin_errors = {
            name: TotalErrors(self, f"margins/{name}", size) for name, (size,) in margin_shapes.items()
        }

    def reduce(self, chunk: GradientChunk) -> GradientChunk:
        roots: dict[str, Gradient] = {}
        for name, bound in chunk.absmax.bounds.items():
            if not bound:
                continue
            exponent = _MAX_EXPONENT - math.frexp(bound)[1]
            rows, columns = chunk.gradients[name].margins(self._stack_shapes[name], exponent, chunk.absmax)
            margins = torch.cat([rows.flatten(2), columns.flatten(2)], 2)
            roots[name] = DenseGradient(ldexp_(margins.sqrt_(), -exponent))
        return replace(chunk, gradients=roots)

    def close_batch(self, examples: int) -> None:
        if self._has_sample_errors:
            for errors in self._margin_errors.values():
                errors.close_batch(examples)
        super().close_batch(examples)

    def trace_errors(self) -> dict[str, float]:
        # The row sums and the column sums each add up to the trace, so together they count it twice.
        return {name: error / 2 for name, error in super().trace_errors().items()}

    def _add_reduced(self, chunk: GradientChunk) -> None:
        super()._add_reduced(chunk)
        random_directions = chunk.random_directions
        if not (self._has_sample_errors and random_directions):
            return

        noise = [chunk.noise[k] for k in random_directions]
        for name, roots in chunk.gradients.items():
            margins = to_float64(roots.tensors[0].to(self.layout.sum_device(name))).square()
            random_margins = [margins[k] for k in random_directions]
            self._margin_errors[name].add(random_margins, noise, chunk.examples, chunk.batch_size)

    def _to_metric(
        self,
        diagonal: dict[str, Tensor],
        stderr: dict[str, Tensor] | None,
        spread: Uncertainty,
        provenance: Provenance,
    ) -> BlockDiagonal:
        if stderr is not None and self._has_sample_errors:
            for name, errors in self._margin_errors.items():
                sample_stderr = errors.stderr()
                if sample_stderr is not None:
                    stderr[name] = self.layout.cast(sample_stderr)

        blocks = [
            MarginsBlock((name,), margins, self._stack_shapes[name]) for name, margins in diagonal.items()
        ]
        layout = replace(self._parameter_layout, device=self.layout.device)
        return BlockDiagonal("margins", blocks, layout, provenance.noting(_RANK_ONE_NOTE), stderr, spread)

    @property
    def _has_sample_errors(self) -> bool:
        """Whether `TotalErrors` replaces the estimator's bound."""
        return self.iid_directions and self.error == "dataset"
