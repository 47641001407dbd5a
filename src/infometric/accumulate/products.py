"""One sweep's worth of ``sum of c J^T z`` over the estimator's vectors ``z``, for coefficients ``c``.

With ``c = z . J v`` that is the product ``G v``; with normal ``c`` it is a draw whose covariance is ``G``.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from infometric.accumulate.witness import Witness
from infometric.core.layout import Layout
from infometric.core.numerics import peak, widen
from infometric.core.random import keyed_generator
from infometric.core.sums import RunningSum
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.powers import tiles
from infometric.estimators.base import Direction, Estimator, Squares, Step, Term


class Combinations(Witness):
    """Accumulates ``count`` combinations of the per-example gradients, as the sum ``"rows"``."""

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        self.sums["rows"] = RunningSum([count, layout.size], layout.dtype, layout.device)

    @abstractmethod
    def coefficients(self, term: Squares, blank: Tensor) -> Tensor:
        """Fill ``blank``, which is ``(count, directions, examples)``."""

    def update(self, term: Term) -> None:
        assert isinstance(term, Squares)
        rows = self.sums["rows"].head
        blank = rows.new_zeros(len(rows), len(term.noise), term.examples.stop - term.examples.start)
        coefficients = self.coefficients(term, blank)
        for examples, own, tile in self._tiles(term, rows):
            own.addmm_(coefficients[..., examples].flatten(1), tile)

    def _tiles(self, term: Squares, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Ranges of examples, some columns of ``rows``, and the gradients there as ``(K * B, columns)``."""
        count = term.examples.stop - term.examples.start
        for name, gradient in term.gradients.items():
            own = rows[:, self.layout.spans[name]]
            for examples, span, tile in tiles(gradient, len(term.noise), count, own[0]):
                yield examples, own[:, span], tile.flatten(0, 1).to(own)


class RandomCombinations(Combinations):
    """Independent normal coefficients."""

    def __init__(self, layout: Layout, count: int, seed: int) -> None:
        super().__init__(layout, count)
        self._seed = seed

    def terms(self, estimator: Estimator, step: Step) -> Iterator[Term]:
        self._generator = keyed_generator(self.layout.device, self._seed, step.generator.initial_seed())
        return super().terms(estimator, step)

    def coefficients(self, term: Squares, blank: Tensor) -> Tensor:
        return blank.normal_(generator=self._generator)


class GradientProducts(Combinations):
    """Products with ``rows`` by way of per-example gradients: slow, but open to every model."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, len(rows))
        self._rows = rows

    def givens(self) -> list[Tensor]:
        return [self._rows]

    def coefficients(self, term: Squares, blank: Tensor) -> Tensor:
        for examples, own, tile in self._tiles(term, self._rows):
            blank[..., examples] += (own @ tile.T).view(*blank.shape[:2], -1)
        return blank


class TangentProducts(GradientProducts):
    """The same with ``J v`` from forward mode, at one backward pass however many vectors ``z`` there are.

    The sum ``"energies"`` holds the squares of the coefficients.
    """

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout, rows)
        self.sums["energies"] = RunningSum([len(rows)], torch.float64, layout.device)

    def evaluate(self, engine: Engine, batch: Any) -> Evaluation:
        evaluation, first = _along(self._rows[0], engine, batch)
        with torch.no_grad():
            others = [_along(row, engine, batch)[1] for row in self._rows[1:]]
        self._tangents = torch.stack([first, *others])
        return evaluation

    def terms(self, estimator: Estimator, step: Step) -> Iterator[Term]:
        tangents, mixtures = self._tangents.flatten(2), torch.zeros_like(self._tangents)

        def take(vector: Tensor) -> None:
            flat = vector.flatten(1)
            mixtures.flatten(2).addcmul_((tangents * flat).sum(2, keepdim=True), flat)

        arguments = {item.name: getattr(step, item.name) for item in fields(step) if item.init}
        yield from super().terms(estimator, _Diverted(**arguments, take=take))
        energies = (self._tangents * mixtures).flatten(1).sum(1, dtype=torch.float64)
        self.sums["energies"].head.add_(energies.to(self.layout.device))
        if step.evaluation.output.values.requires_grad:
            for mixture, total in zip(mixtures, self.sums["rows"].head, strict=True):
                self._pull(step.evaluation, mixture, total)

    def _pull(self, evaluation: Evaluation, mixture: Tensor, total: Tensor) -> None:
        output, parameters = evaluation.output.values, list(evaluation.engine.parameters.values())
        size = float(peak(mixture)) or 1.0  # taken out first, for float16's narrow range
        seed = (mixture / size).to(output.dtype)
        found = torch.autograd.grad(output, parameters, seed, retain_graph=True, allow_unused=True)
        for part, gradient in zip(self.layout.unflatten(total).values(), found, strict=True):
            if gradient is not None:
                part.add_(self.layout.cast(gradient), alpha=size)


@dataclass
class _Diverted(Step):
    """A step that hands the estimator's directions over, instead of pulling each back."""

    take: Callable[[Tensor], None] = field(kw_only=True)

    def squares(self, directions: Iterator[Direction], count: int) -> Iterator[Squares]:
        for direction in islice(directions, count):
            self.take(direction.vector)
        return iter(())


class _Holder(nn.Module):
    """Lets ``functional_call`` swap the model's parameters, however the engine calls it."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.model, self._engine = engine.call.model, engine

    def forward(self, batch: Any) -> Evaluation:
        return Evaluation(self._engine, batch)


def _along(row: Tensor, engine: Engine, batch: Any) -> tuple[Evaluation, Tensor]:
    """The batch's evaluation, and the derivative of its outputs along ``row``."""
    parts = engine.layout.unflatten(row)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no tangents
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # torch's, about itself
            duals = {
                f"model.{name}": forward_ad.make_dual(parameter, parts[name].to(parameter))
                for name, parameter in engine.parameters.items()
            }
        evaluation = torch.func.functional_call(_Holder(engine), duals, (batch,))
        output, tangent = forward_ad.unpack_dual(evaluation.output.values)
        return evaluation, widen(
            torch.zeros_like(output) if tangent is None else tangent
        ).detach().contiguous()
