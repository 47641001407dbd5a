"""`Adaptive`'s pilot pass: a probe of every example that shows how much the example matters.

A *probe* is one backward pass of a random vector (see `estimators.probe`). Its gradient ``g`` gives the
example's diagonal ``g**2``, whose norm is the example's *size*. The passes that follow are chosen from these
gradients, so keeping them in the result would bias it. They are discarded.

The passes are chosen for one *pool*, a few consecutive batches, at a time.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
from infometric.core.numerics import to_float64, upcast
from infometric.core.transfer import to_host
from infometric.engine.backward import Grouping
from infometric.engine.norms import NormMeter, RankOne
from infometric.estimators.base import Direction, Directions
from infometric.estimators.probe import Probe
from infometric.schedules.allocation import FloatArray
from infometric.schedules.base import Round, StepWithGraph, Task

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
    """Collects the norms of the pilot gradients of one `Pool` of batches, without forming a diagonal.

    Args:
        accumulator: The run's own accumulator. The norms are those of what it sums, such as a weight's
            row and column sums.
        probes: The number of probes for each example.

    Attributes:
        passes: The backward passes so far, summed over the examples.
    """

    grouping: ClassVar[Grouping] = "parameter"

    def __init__(self, accumulator: MomentAccumulator, probes: int) -> None:
        super().__init__(accumulator.layout)
        self.passes = 0
        self._reduce = accumulator.reduce
        self._probes = probes
        self._indices = {name: index for index, name in enumerate(self.layout.shapes)}

        self._fourths_by_batch: list[FloatArray] = []
        self._diagonal = _RankOneSums()
        self._variance_shares = _RankOneSums()

        # For the current probe: what each example's vector was divided by, and (scale / largest scale)**2.
        self._scales = np.ones(0)
        self._weights = torch.ones(0, device="cpu")
        self._pending: list[_PendingFourths] = []

    def rounds(self, step: StepWithGraph) -> Iterator[Round]:
        """The rounds that probe a batch."""
        self._fourths_by_batch.append(np.zeros((step.examples, len(self._indices))))
        if not step.exact_passes:
            return

        tally_before = copy(step.tally)
        for _ in range(self._probes):
            probe = map(self._normalise, Probe(passes=1).directions(step).iterator)
            yield Round(step, self, [Task(step, Directions(count=1, iterator=probe))])

        # A run that resumes from a checkpoint repeats the held batches, so these must not be counted yet.
        step.tally.examples = tally_before.examples
        step.tally.positions = tally_before.positions
        step.tally.passes = tally_before.passes

    def update(self, chunk: GradientChunk) -> None:
        chunk = self._reduce(chunk)
        meter = NormMeter(self._weights[chunk.examples], chunk.absmax)
        for name, gradient in chunk.gradients.items():
            if not chunk.absmax.bounds[name]:
                continue
            norms = meter(gradient, self.layout.shapes[name].numel())
            self._pending.append(
                _PendingFourths(self._indices[name], chunk.examples, norms.exponent, norms.fourths)
            )
            scale = np.ldexp(self._scales.max(), norms.exponent)
            self._diagonal.add(name, norms.squares, scale**2 / self._probes)
            self._variance_shares.add(name, norms.shares, factor=1)

    def close_batch(self, examples: int) -> None:
        on_host = to_host([pending.values for pending in self._pending])
        for pending, values in zip(self._pending, on_host, strict=True):
            scales = np.ldexp(self._scales[pending.examples], pending.exponent)
            fourths = values.double().numpy() * scales**4 / self._probes
            self._fourths_by_batch[-1][pending.examples, pending.parameter_index] += fourths
        self._pending = []
        self.passes += examples

    def fourths(self) -> FloatArray:
        """Each example's squared size, which is its sum of ``g**4``: ``(examples, parameters)``."""
        return np.concatenate(self._fourths_by_batch)

    def signals(self) -> FloatArray:
        """An estimate of the squared norm of the pool's summed diagonal, ``(parameters,)``."""
        norms = torch.zeros(len(self._indices), dtype=torch.float64, device="cpu")
        for name, row_shares, column_sums in self._diagonal:
            norms[self._indices[name]] += (row_shares.norm() * column_sums.norm()).cpu()

        # The probes' variance, 2/3 of the fourth powers, inflates the norm. On the other hand a rank-one
        # approximation misses what sets an example apart, so the examples' own signals are a lower bound.
        fourths = self.fourths().sum(0)
        signals: FloatArray = np.maximum(norms.numpy() ** 2 - fourths * 2 / 3, fourths / 3)
        return signals

    def variance_shares(self) -> Iterator[tuple[str, int, Tensor, Tensor]]:
        """Each parameter's name and index, and the shares of its rows and columns in a probe's variance."""
        for name, row_shares, column_sums in self._variance_shares:
            column_shares = column_sums / column_sums.sum().clamp_min(_TINY)
            yield name, self._indices[name], row_shares, column_shares

    def _normalise(self, direction: Direction) -> Direction:
        """Scale each example's vector to a maximum of one, or a confident one's powers would underflow."""
        vector = direction.vector
        scales = vector.flatten(1).abs().amax(1).clamp_min(torch.finfo(vector.dtype).tiny)
        self._scales = scales.cpu().double().numpy()
        self._weights = (upcast(scales) / scales.max()).square_()
        return replace(direction, vector=vector / scales.view(-1, *[1] * (vector.ndim - 1)))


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

    def __iter__(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each sum's parameter name, the shares of its rows, and the sums of its columns."""
        for (name, _), (rows, columns) in self._sums.items():
            row_shares = columns.new_ones(1) if rows is None else rows / rows.sum().clamp_min(_TINY)
            yield name, row_shares, columns
