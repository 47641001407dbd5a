"""`Adaptive`'s pilot pass: a probe of every example that shows how much the example matters.

A *probe* is one backward pass of a random vector (see `estimators.probe`). Its gradient ``g`` gives the
example's diagonal ``g**2``, whose norm is the example's *size*. The passes that follow are chosen from these
gradients, so keeping them in the result would bias it. They are discarded, except for a share of each that
was fixed beforehand (see `keeping`).

The passes are chosen for one *pool*, a few consecutive batches, at a time.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.error_bars import ErrorBarAccumulator
from infometric.core.layout import Layout
from infometric.core.numerics import to_float64
from infometric.core.transfer import to_host
from infometric.engine.norms import NormMeter, RankOne
from infometric.estimators.probe import Probe
from infometric.schedules.allocation import FloatArray
from infometric.schedules.base import ExampleCounts, Round, StepWithGraph, Task, weighted

_PROBES_FOR_NARROW_MODELS = 4
_TINY = torch.finfo(torch.float64).tiny


def pilot_probes(layout: Layout) -> int:
    """How many probes the pilot pass needs to show an example's size.

    Behind a scalar, or a layer with one unit, all the terms of a probe give parallel gradients. Their random
    signs then cancel often enough that a single probe would make an outlier look small.
    """
    for shape in layout.shapes.values():
        if shape.numel() == 1 or (len(shape) == 2 and 1 in shape):
            return _PROBES_FOR_NARROW_MODELS
    return 1


class _PendingFourths(NamedTuple):
    """Some ``examples``' sums of ``(g / 2**exponent)**4`` for one parameter, still on the device."""

    parameter_index: int
    examples: slice
    exponent: int
    values: Tensor


class PilotPass(Accumulator):
    """Collects the norms of the pilot gradients of one `Pool` of batches, and sums those that are kept.

    Args:
        accumulator: The run's own accumulator. The norms are those of what it sums, such as a weight's
            row and column sums.
        probes: The number of probes for each example.

    Attributes:
        passes: The backward passes so far, summed over the examples.
        kept: The sums of the probes that are kept, which count no examples; None if there are none. They are
            apart from the run's, since a checkpoint's sums must not include a batch that is held.
    """

    def __init__(self, accumulator: ErrorBarAccumulator, probes: int) -> None:
        super().__init__(accumulator.layout)
        self.passes = 0
        self.kept: ErrorBarAccumulator | None = None
        self.grouping = accumulator.grouping  # type: ignore[misc]
        self._accumulator = accumulator
        self._probes = probes
        self._indices = {name: index for index, name in enumerate(self.layout.shapes)}

        self._fourths_by_batch: list[FloatArray] = []
        self._weights_by_batch: list[FloatArray] = []
        self._diagonal = _RankOneSums()

        # For the current batch: where its probes are kept, and what their squares have been divided by.
        self._keeping: ErrorBarAccumulator | None = None
        self._scales = np.ones(0)
        self._pending: list[_PendingFourths] = []

    def rounds(self, step: StepWithGraph, weights: FloatArray | None) -> Iterator[Round]:
        """The rounds that probe a batch. Its examples are kept with positive ``weights``, or not at all."""
        self._fourths_by_batch.append(np.zeros((step.examples, len(self._indices))))
        self._weights_by_batch.append(np.zeros(step.examples) if weights is None else weights)
        if not step.exact_passes:
            return

        self._keeping = None
        self._scales = np.ones(step.examples)
        if weights is not None:
            layout = replace(self.layout, shapes=step.evaluation.engine.layout.shapes)
            self.kept = self._keeping = self.kept or type(self._accumulator)(layout, self._accumulator.error)
            self._scales = self._probes / weights

        # A run that resumes from a checkpoint repeats the held batches, so these must not be counted yet.
        passes_before = step.tally.passes
        counts = ExampleCounts.of(step.tally)
        for _ in range(self._probes):
            probe = weighted(Probe(passes=1).directions(step), 1 / self._scales)
            yield Round(step, self, [Task(step, probe)])
        counts.restore(step.tally)
        step.tally.passes = passes_before

    def update(self, chunk: GradientChunk) -> None:
        reduced = self._accumulator.reduce(chunk)
        largest_scale = self._scales.max()
        relative_scales = torch.from_numpy((self._scales[chunk.examples] / largest_scale).astype(np.float32))
        meter = NormMeter(relative_scales, reduced.absmax)
        for name, gradient in reduced.gradients.items():
            if not reduced.absmax.bounds[name]:
                continue
            norms = meter(gradient, self.layout.shapes[name].numel())
            self._pending.append(
                _PendingFourths(self._indices[name], chunk.examples, norms.exponent, norms.fourths)
            )
            factor = np.ldexp(largest_scale, 2 * norms.exponent) / self._probes
            self._diagonal.add(name, norms.squares, factor)

        if self._keeping:
            self._keeping.update(chunk)

    def close_batch(self, examples: int) -> None:
        on_host = to_host([pending.values for pending in self._pending])
        for pending, values in zip(self._pending, on_host, strict=True):
            scales = np.ldexp(self._scales[pending.examples], 2 * pending.exponent)
            fourths = values.double().numpy() * scales**2 / self._probes
            self._fourths_by_batch[-1][pending.examples, pending.parameter_index] += fourths
        self._pending = []
        self.passes += examples
        if self._keeping:
            self._keeping.close_batch(examples=0)

    def fourths(self) -> FloatArray:
        """Each example's squared size, which is its sum of ``g**4``: ``(examples, parameters)``."""
        return np.concatenate(self._fourths_by_batch)

    def weights(self) -> FloatArray:
        """Each example's weight in `kept`, ``(examples,)``."""
        return np.concatenate(self._weights_by_batch)

    def kept_fourths(self) -> FloatArray:
        """The sum of the fourth powers of the gradients in `kept`, ``(parameters,)``."""
        return self.weights() ** 2 @ self.fourths() / self._probes

    def signals(self) -> FloatArray:
        """An estimate of the squared norm of the pool's summed diagonal, ``(parameters,)``."""
        norms = np.zeros(len(self._indices))
        for name, norm in self._diagonal.norms():
            norms[self._indices[name]] += norm

        # The probes' variance, 2/3 of the fourth powers, inflates the norm. On the other hand a rank-one
        # approximation misses what sets an example apart, so the examples' own signals are a lower bound.
        fourths = self.fourths().sum(0)
        signals: FloatArray = np.maximum(norms**2 - fourths * 2 / 3, fourths / 3)
        return signals


class _RankOneSums:
    """Sums of `RankOne` approximations in float64, by parameter.

    A parameter whose gradients change their form has one sum for each number of columns.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], RankOne] = {}

    def add(self, name: str, term: RankOne, factor: float) -> None:
        """Add ``factor`` times an approximation."""
        rows, columns = term
        key = (name, len(columns))
        total = self._sums.get(key)
        if total is None:
            scaled_rows = None if rows is None else to_float64(rows) * factor
            self._sums[key] = RankOne(scaled_rows, to_float64(columns) * factor)
            return

        total.columns.add_(columns.to(total.columns.device), alpha=factor)
        if rows is not None and total.rows is not None:
            total.rows.add_(rows.to(total.rows.device), alpha=factor)

    def norms(self) -> Iterator[tuple[str, float]]:
        """Each sum's parameter name and Frobenius norm."""
        norms = [
            columns.norm() if rows is None else columns.norm() * rows.norm() / rows.sum().clamp_min(_TINY)
            for rows, columns in self._sums.values()
        ]
        for (name, _), norm in zip(self._sums, to_host(norms), strict=True):
            yield name, float(norm)
