"""Accumulate a diagonal and its error bars."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator, Together
from infometric.accumulate.terms import Signed, Squares
from infometric.core.errors import NonFiniteError
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.numerics import RESCALE, peak, shift_, shifted
from infometric.core.provenance import ErrorMode
from infometric.core.sums import RunningSum
from infometric.engine.powers import Powers

# Gradients are scaled so that the largest is below 2**20. Then fourth powers can be summed 2**47 times
# without overflow in float32, and those of gradients 2**51 times smaller do not underflow.
_CEILING = 20
_SLACK = 4


class Moments(Accumulator):
    """The sums behind a diagonal and its standard errors; the base of every structure that has those.

    For ``error="dataset"`` the variance is the estimator's own, from fourth powers. For
    ``"population"`` it is the sample variance of each example's whole contribution, which already
    holds the estimator's noise.
    """

    together: ClassVar[Together] = "parameter"

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._partial: dict[str, Tensor] = {}

    def update(self, term: Squares) -> None:
        population, noisy = self.error == "population", self.error == "dataset" and term.noisy
        powers = Powers(None if population else term.noise, term.peaks)
        for name, bound in term.peaks.bounds.items():
            if not bound:
                continue
            exponent, gradient = self._make_room(name, bound), term.gradients[name]
            if population and not term.whole:
                partial = self._partial_for(name, term.batch_size)[term.examples]
                for rows, span, tile in gradient.shifted(-exponent).tiles(partial[0]):
                    partial[rows, span] += tile.square_().sum(0).to(partial)
            else:
                fourths = self._fourths_for(name) if noisy or population else None
                gradient.add_powers(powers, self.sums[f"squares/{name}"], fourths)

    def add_signed(self, term: Signed) -> None:
        """Add a batch's diagonals. The entries beside them go straight into `matrices`."""
        fourths = term.squares if self.error == "population" else term.variance
        for name, span in self.layout.spans.items():
            if bound := float(torch.maximum(peak(term.squares[span]), peak(fourths[span]))) ** 0.25:
                exponent, home = self._make_room(name, bound), self.layout.home(name)
                self.sums[f"squares/{name}"].head.add_(shifted(term.diagonal[span], -2 * exponent).to(home))
                if self.error and fourths[span].any():
                    self._fourths_for(name).head.add_(shifted(fourths[span], -4 * exponent).to(home))

    def matrices(self) -> list[tuple[Layout, Tensor]]:
        """The dense sums, if there are any, each with its parameters."""
        return []

    def close_batch(self, examples: int) -> None:
        while self._partial:
            name, contributions = self._partial.popitem()
            self.sums[f"squares/{name}"].head.add_(contributions.sum(0))
            self._fourths_for(name).head.add_(contributions.square_().sum(0))
        super().close_batch(examples)

    def diagonal(self) -> dict[str, Tensor]:
        """The mean diagonal of each parameter."""
        means = {}
        for name, shape in self.layout.shapes.items():
            squares = self.sums.get(f"squares/{name}")
            mean = self._zeros(name) if squares is None else squares.total(1 / self.weight)
            means[name] = self.layout.cast(mean).view(shape)
            if not means[name].sum().isfinite():
                raise NonFiniteError(
                    f"The information of {name} is beyond the range of {self.layout.dtype}.", remedy=RESCALE
                )
        return means

    def stderr(self) -> dict[str, Tensor]:
        """The standard error of each entry of `diagonal`."""
        return {
            name: self.layout.cast(self._stderr(name)).view(shape)
            for name, shape in self.layout.shapes.items()
        }

    def signal_and_variance(self) -> tuple[float, float]:
        """For the sum over examples: the true diagonal's squared norm, and the variance of all entries."""
        figures = torch.zeros(2, dtype=torch.float64, device=self.layout.device)
        for name in self.layout.shapes:
            if squares := self.sums.get(f"squares/{name}"):
                figures[0] += squares.power_sum(2).to(figures)
            if fourths := self.sums.get(f"fourths/{name}"):
                figures[1] += fourths.power_sum(1).to(figures)
        (size, variance), count = figures.tolist(), self.weight
        if self.error == "population":
            variance = max(variance - size / count, 0) * count / (count - 1) if count > 1 else math.inf
        return max(size - variance, 0), variance

    def _stderr(self, name: str) -> Tensor:
        fourths, count = self.sums.get(f"fourths/{name}"), self.weight
        if fourths is None:
            return self._zeros(name)
        squares = self.sums[f"squares/{name}"]
        fourths.rescale(2 * squares.exponent)
        variance, total = fourths.scaled_total(1), squares.scaled_total(1)
        if self.error == "population":
            variance.addcmul_(total, total, value=-1 / count).clamp_min_(0).mul_(count / (count - 1))
        # Where even the scaled fourth powers underflow, claim no digit rather than all of them.
        floor = total.clamp_max_(2**10 * math.sqrt(torch.finfo(total.dtype).tiny))
        return shift_(torch.maximum(variance.sqrt_(), floor, out=variance).div_(count), squares.exponent)

    def _make_room(self, name: str, bound: float) -> int:
        """The power of two that this parameter's gradients are measured in, raised if ``bound`` asks."""
        lowest = -900 if self.layout.dtype == torch.float64 else -90
        needed = max(math.frexp(bound)[1] - _CEILING, lowest)
        squares = self.sums.get(key := f"squares/{name}")
        if squares is None:
            squares = self.sum(key, [self.layout.shapes[name].numel()])
            squares.exponent = 2 * (needed + _SLACK)
        elif squares.exponent < 2 * needed:
            if name in self._partial:
                shift_(self._partial[name], squares.exponent - 2 * (needed + _SLACK))
            squares.rescale(2 * (needed + _SLACK))
        return squares.exponent // 2

    def _fourths_for(self, name: str) -> RunningSum:
        squares = self.sums[f"squares/{name}"]
        exponent = 2 * squares.exponent
        if (key := f"fourths/{name}") not in self.sums:
            self.sum(key, squares.head.shape).exponent = exponent
        self.sums[key].rescale(exponent)
        return self.sums[key]

    def _partial_for(self, name: str, examples: int) -> Tensor:
        """Each example's contribution so far, for when its directions come in several terms."""
        if name not in self._partial:
            size = self.layout.shapes[name].numel()
            require_memory(
                examples * size * self.layout.dtype.itemsize,
                self.layout.home(name),
                f"a population's error with this many passes over {examples} examples of {name}",
                "Use smaller batches, or fewer passes.",
            )
            self._partial[name] = self._zeros(name, examples)
        return self._partial[name]

    def _zeros(self, name: str, *leading: int) -> Tensor:
        layout = self.layout
        return torch.zeros(
            *leading, layout.shapes[name].numel(), dtype=layout.dtype, device=layout.home(name)
        )
