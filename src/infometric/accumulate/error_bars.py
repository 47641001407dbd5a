"""What the accumulators that sum squared gradients have in common: they can tell how noisy their sums are."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.totals import TotalErrors
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode
from infometric.engine.backward import Grouping


class ErrorBarAccumulator(Accumulator):
    """An accumulator with error bars for its elements and its traces. `Adaptive` steers by those."""

    grouping: ClassVar[Grouping] = "parameter"

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._trace_errors = TotalErrors(self, "traces", len(layout.shapes))
        self._indices = {name: index for index, name in enumerate(layout.shapes)}

    def reduce(self, chunk: GradientChunk) -> GradientChunk:
        """The gradients over `layout` whose squares are what this accumulator sums."""
        return chunk

    def close_batch(self, examples: int) -> None:
        if self.error:
            self._trace_errors.close_batch(examples)
        super().close_batch(examples)

    def trace_errors(self) -> dict[str, float]:
        """The standard error of each parameter's trace; empty if those are unknown."""
        errors = self._trace_errors.stderr() if self.error else None
        if errors is None:
            return {}
        return dict(zip(self.layout.shapes, errors.tolist(), strict=True))

    def signals_and_variances(self) -> Tensor:
        """Each parameter's signal and total variance, for the sum over examples: ``(2, parameters)``.

        The signal is an unbiased estimate of the squared norm of the true diagonal, so it can be negative.
        The result is on the CPU.
        """
        squared_norm, variance = self._squared_norms_and_fourths().cpu()
        count = self.example_count
        if self.error == "population" and count > 1:
            variance = (variance - squared_norm / count).clamp_min(0) * count / (count - 1)
        elif self.error == "population":
            variance = torch.full_like(squared_norm, math.inf)
        return torch.stack([squared_norm - variance, variance])

    @abstractmethod
    def _squared_norms_and_fourths(self) -> Tensor:
        """For each parameter, the squared norm of its summed squares, and the total of its fourth powers."""


def underflow_floor(values: Tensor) -> Tensor:
    """A floor for standard errors. A value whose square underflows gets an error of 100%, and not of zero."""
    return values.clamp_max(2**10 * math.sqrt(torch.finfo(values.dtype).tiny))
