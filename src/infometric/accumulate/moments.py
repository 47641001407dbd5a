"""Accumulate a diagonal and its error bars."""

import math
from functools import lru_cache
from typing import ClassVar, cast

import torch
from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk, SignedDiagonals
from infometric.accumulate.totals import Totals
from infometric.core.errors import NonFiniteError
from infometric.core.layout import Layout
from infometric.core.memory import require_memory, tile_size
from infometric.core.numerics import RESCALE, absmax, float64_device, ldexp, ldexp_, to_float64
from infometric.core.provenance import ErrorMode
from infometric.core.sums import FlatSum, RunningSum
from infometric.engine.backward import Grouping
from infometric.engine.powers import PowerSums
from infometric.estimators.base import NoiseFactor

# Gradients are scaled so that the largest is below 2**20. Then fourth powers can be summed 2**47 times
# without overflow in float32, and those of gradients 2**51 times smaller do not underflow.
_CEILING = 20
_SLACK = 4


class MomentAccumulator(Accumulator):
    """The sums behind a diagonal and its standard errors; the base of every structure that has those.

    For ``error="dataset"`` the variance is the estimator's own, from fourth powers. For
    ``"population"`` it is the sample variance of each example's whole contribution, which already
    holds the estimator's noise.
    """

    grouping: ClassVar[Grouping] = "parameter"

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        self._partial: dict[str, Tensor] = {}
        self._traces = Totals(self, "traces", len(layout.shapes))
        self._columns = {name: column for column, name in enumerate(layout.shapes)}

    def entries_of(self, term: GradientChunk) -> GradientChunk:
        """The term whose squares, over `layout`, are what is summed. For a diagonal, it is the same."""
        return term

    def update(self, term: GradientChunk) -> None:
        population, noisy = self.error == "population", self.error == "dataset" and term.noisy
        powers = PowerSums(None if population else term.noise, term.absmax)
        traces = {}
        for name, bound in term.absmax.bounds.items():
            if not bound:
                continue
            exponent, gradient = self._make_room(name, bound), term.gradients[name]
            if population and not term.whole:
                partial = self._partial_for(name, term.batch_size)[term.examples]
                for rows, span, tile in gradient.shifted(-exponent).tiles(partial[0]):
                    partial[rows, span] += tile.square_().sum(0).to(partial)
            else:
                squares, fourths = self._flat(f"squares/{name}"), None
                if noisy or population:
                    (fourths := self._fourths_for(name)).open_term()
                squares.open_term()
                if (totals := gradient.add_powers(powers, squares, fourths)) is not None:
                    traces[name] = totals
        self._add_traces(traces, list(powers.noisy.values()), term.examples, term.batch_size)

    def add_signed(self, term: SignedDiagonals) -> None:
        """Add a batch's diagonals. The entries beside them go straight into `matrices`."""
        fourths = term.squares if self.error == "population" else term.variance
        for name, span in self.layout.spans.items():
            if bound := float(torch.maximum(absmax(term.squares[span]), absmax(fourths[span]))) ** 0.25:
                exponent = self._make_room(name, bound)
                self._flat(f"squares/{name}").add(ldexp(term.diagonal[span], -2 * exponent))
                if self.error and fourths[span].any():
                    self._fourths_for(name).add(ldexp(fourths[span], -4 * exponent))
        self._traces.miss_batch()

    def add_variance(self, name: str, variance: float, rows: Tensor, columns: Tensor) -> None:
        """Add noise that no term shows, spread over a parameter's flat entries as ``outer(rows, columns)``.

        Each of the two sums to one.
        """
        exponent = self._make_room(name, variance**0.25)
        fourths = self._fourths_for(name).head.view(len(rows), -1)
        fourths.addr_(ldexp(rows * variance, -4 * exponent).to(fourths), columns.to(fourths))

    def matrices(self) -> list[tuple[Layout, Tensor]]:
        """The dense sums, if there are any, each with its parameters."""
        return []

    def close_batch(self, examples: int) -> None:
        while self._partial:
            name, contributions = self._partial.popitem()
            self._add_traces({name: contributions.sum(1)[None]}, [1.0], slice(None), len(contributions))
            self._flat(f"squares/{name}").add(contributions.sum(0))
            self._fourths_for(name).add(contributions.square_().sum(0))
        if self.error:
            self._traces.close_batch(examples)
        super().close_batch(examples)

    def diagonal(self, *, spend: bool = False) -> dict[str, Tensor]:
        """The mean diagonal of each parameter. To ``spend`` the sums is to make it in their memory."""
        means = {}
        for name, shape in self.layout.shapes.items():
            if (squares := (self.sums.pop if spend else self.sums.get)(f"squares/{name}", None)) is None:
                mean = self._zeros(name)
            else:
                mean = torch.mul(squares.head, 1 / self.weight, out=squares.head if spend else None)
                ldexp_(mean, squares.exponent)
            means[name] = self.layout.cast(mean).view(shape)
            if not means[name].sum().isfinite():
                raise NonFiniteError(
                    f"The information of {name} is beyond the range of {self.layout.dtype}.", remedy=RESCALE
                )
        return means

    def stderr(self, *, spend: bool = False) -> dict[str, Tensor]:
        """The standard error of each entry of `diagonal`. Spend the sums on this before that."""
        return {
            name: self.layout.cast(self._stderr(name, spend)).view(shape)
            for name, shape in self.layout.shapes.items()
        }

    def trace_errors(self) -> dict[str, float]:
        """The standard error of each parameter's trace; empty where that is unknown."""
        errors = self._traces.stderr() if self.error else None
        return {} if errors is None else dict(zip(self.layout.shapes, errors.tolist(), strict=True))

    def signals_and_variances(self) -> Tensor:
        """For the sum over examples, each parameter's squared norm and variance: ``(2, P)``, on the CPU.

        The norm is that of the true diagonal, estimated without bias, so its square may be negative.
        """
        device = float64_device(self.layout.device)
        figures = torch.zeros(2, len(self.layout.shapes), dtype=torch.float64, device=device)
        for index, name in enumerate(self.layout.shapes):
            if squares := self.sums.get(f"squares/{name}"):
                figures[0, index] = squares.power_sum(2)
            if fourths := self.sums.get(f"fourths/{name}"):
                figures[1, index] = fourths.power_sum(1)
        (size, variance), count = figures.cpu(), self.weight
        if self.error == "population" and count > 1:
            variance = (variance - size / count).clamp_min(0) * count / (count - 1)
        elif self.error == "population":
            variance = torch.full_like(size, math.inf)
        return torch.stack([size - variance, variance])

    def _stderr(self, name: str, spend: bool) -> Tensor:
        fourths, count = (self.sums.pop if spend else self.sums.get)(f"fourths/{name}", None), self.weight
        if fourths is None:
            return self._zeros(name)
        squares = self.sums[f"squares/{name}"]
        fourths.rescale(2 * squares.exponent)
        bars, size = fourths.head if spend else fourths.head.clone(), tile_size(fourths.head.device)
        for variance, total in zip(bars.split(size), squares.head.split(size), strict=True):
            if self.error == "population":
                variance.addcmul_(total, total, value=-1 / count).clamp_min_(0).mul_(count / (count - 1))
            # Where even the scaled fourth powers underflow, claim no digit rather than all of them.
            floor = total.clamp_max(2**10 * math.sqrt(torch.finfo(total.dtype).tiny))
            ldexp_(torch.maximum(variance.sqrt_(), floor, out=variance).div_(count), squares.exponent)
        return bars

    def _add_traces(
        self, traces: dict[str, Tensor], noise: list[NoiseFactor], examples: slice, size: int
    ) -> None:
        """Take in some parameters' totals ``(directions, examples)``, each in the units of its sum."""
        if traces:
            values = to_float64(torch.stack([own.to(self.layout.device) for own in traces.values()], 2))
            facts = tuple((self._columns[name], self.sums[f"squares/{name}"].exponent) for name in traces)
            columns, exponents = _uploaded(facts, values.device).T
            self._traces.add((values * exponents.to(values).exp2()).unbind(), noise, examples, size, columns)

    def _place(self, key: str) -> tuple[type[RunningSum], torch.device]:
        kind, home = super()._place(key)
        return FlatSum if key.startswith(("squares/", "fourths/", "group ")) else kind, home

    def _flat(self, key: str) -> FlatSum:
        return cast(FlatSum, self.sums[key])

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
                ldexp_(self._partial[name], squares.exponent - 2 * (needed + _SLACK))
            squares.rescale(2 * (needed + _SLACK))
        return squares.exponent // 2

    def _fourths_for(self, name: str) -> FlatSum:
        squares = self.sums[f"squares/{name}"]
        exponent = 2 * squares.exponent
        if (key := f"fourths/{name}") not in self.sums:
            self.sum(key, squares.head.shape).exponent = exponent
        self.sums[key].rescale(exponent)
        return self._flat(key)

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


@lru_cache(64)
def _uploaded(table: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Most batches have the tables of the one before, and need not wait for an accelerator to get them."""
    return torch.tensor(table, device=device)
