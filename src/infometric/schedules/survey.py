"""A look at every example: a probe that shows how much the example matters, and is thrown away."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.layout import Layout
from infometric.core.numerics import to_float64, upcast
from infometric.engine.backward import Grouping
from infometric.engine.norms import NormMeter, RankOne
from infometric.estimators.base import Direction, Directions
from infometric.estimators.probe import Probe
from infometric.schedules.base import LiveStep, Round, Task
from infometric.schedules.demand import Floats

_PROBES_THROUGH_ONE_UNIT = 4


def probes_for(layout: Layout) -> int:
    """How many probes a look needs to show an example's size.

    Behind a scalar, or a layer with one unit, all of an example's directions give parallel gradients. Their
    signs then cancel often enough for one probe to pass an outlier off as small.
    """
    shapes = layout.shapes.values()
    narrow = any(shape.numel() == 1 or (len(shape) == 2 and 1 in shape) for shape in shapes)
    return _PROBES_THROUGH_ONE_UNIT if narrow else 1


class Survey(Accumulator):
    """What a pool's probes show of the entries that ``sums`` keeps. Its `weight` counts them."""

    grouping: ClassVar[Grouping] = "parameter"

    def __init__(self, sums: MomentAccumulator, probes: int) -> None:
        super().__init__(layout := sums.layout)
        self._entries_of, self._probes = sums.entries_of, probes
        self._places = {name: place for place, name in enumerate(layout.shapes)}
        self._batches: list[Floats] = []
        self._squares, self._shares = _Outlines(), _Outlines()
        # Of the current batch: what each probe was divided by, and the fourth powers that are on a device.
        self._scales, self._weights = np.ones(0), torch.ones(0, device="cpu")
        self._pending: list[tuple[int, slice, int, Tensor]] = []

    def look(self, step: LiveStep) -> Iterator[Round]:
        """Probe a batch. The run counts nothing yet, as it would count it again after a checkpoint."""
        self._batches.append(np.zeros((step.examples, len(self._places))))
        counts = {key: step.tally[key] for key in ("examples", "positions", "passes")}
        for _ in range(self._probes if step.exact_passes else 0):
            probe = map(self._normalised, Probe(1).directions(step).each)
            yield Round(step, self, [Task(step, Directions(1, probe))])
        step.tally.update(counts)

    def update(self, term: GradientChunk) -> None:
        term = self._entries_of(term)
        gauge = NormMeter(self._weights[term.examples], term.absmax)
        for name, gradient in term.gradients.items():
            if term.absmax.bounds[name]:
                norms = gauge(gradient, self.layout.shapes[name].numel())
                self._pending.append((self._places[name], term.examples, norms.exponent, norms.fourths))
                unit = np.ldexp(self._scales.max(), norms.exponent)
                self._squares.add(name, norms.squares, unit**2 / self._probes)
                self._shares.add(name, norms.shares, 1)

    def close_batch(self, examples: int) -> None:
        if self._pending:
            found = (
                torch.cat([own.to(self.layout.device) for *_, own in self._pending]).cpu().double().numpy()
            )
            for place, rows, exponent, own in self._pending:
                units = np.ldexp(self._scales[rows], exponent)
                self._batches[-1][rows, place] += found[: len(own)] * units**4 / self._probes
                found = found[len(own) :]
        self._pending, self.weight = [], self.weight + examples

    def fourths(self) -> Floats:
        """The squared norm of each example's diagonal in each parameter, ``(B, P)``."""
        return np.concatenate(self._batches)

    def signals(self) -> Floats:
        """About the squared norm of the sum of those diagonals in each parameter."""
        norms = torch.zeros(len(self._places), dtype=torch.float64, device="cpu")
        for name, rows, columns in self._squares:
            norms[self._places[name]] += (rows.norm() * columns.norm()).cpu()
        # Noise adds to the norm, and an outline misses what an example has that is unlike the others.
        own = self.fourths().sum(0)
        signals: Floats = np.maximum(norms.numpy() ** 2 - own * 2 / 3, own / 3)
        return signals

    def spreads(self) -> Iterator[tuple[str, int, Tensor, Tensor]]:
        """Each parameter's name and place, with the shares of its rows and columns in an example's noise."""
        for name, rows, columns in self._shares:
            yield name, self._places[name], rows, columns / columns.sum().clamp_min(_TINY)

    def _normalised(self, direction: Direction) -> Direction:
        """Take each example's size out, or a confident one's fourth powers would underflow."""
        vector = direction.vector
        scales = vector.flatten(1).abs().amax(1).clamp_min(torch.finfo(vector.dtype).tiny)
        self._scales, self._weights = scales.cpu().double().numpy(), (upcast(scales) / scales.max()).square_()
        return replace(direction, vector=vector / scales.view(-1, *[1] * (vector.ndim - 1)))


_TINY = torch.finfo(torch.float64).tiny


class _Outlines:
    """Sums of outlines in float64. A parameter has several if its gradients change their form."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], RankOne] = {}

    def add(self, name: str, outline: RankOne, factor: float) -> None:
        rows, columns = outline
        if (total := self._sums.get(key := (name, len(columns)))) is None:
            self._sums[key] = RankOne(
                None if rows is None else to_float64(rows) * factor, to_float64(columns) * factor
            )
            return
        total.columns.add_(columns.to(total.columns.device), alpha=factor)
        if rows is not None and total.rows is not None:
            total.rows.add_(rows.to(total.rows.device), alpha=factor)

    def __iter__(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each parameter's name, the shares of its rows, and the sums of its columns."""
        for (name, _), (rows, columns) in self._sums.items():
            yield name, columns.new_ones(1) if rows is None else rows / rows.sum().clamp_min(_TINY), columns
