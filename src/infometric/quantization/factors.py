"""The two Kronecker factors of a weight's Fisher, as rounding needs them.

At each token, a linear map's weight has a gradient ``r c^T``, the product of a vector over its rows and one
over its columns. The factors are the sums over tokens of ``|c|^2 r r^T`` and ``|r|^2 c c^T``. They differ
from KFAC's by those weights, with which a token that no prediction depends on does not count, and with which
the several uses of a tied weight add up.

A few tokens would make up most of such a sum, and feedback would be fitted to them. So each term is divided
by the norm of its gradient, ``|r| |c|``. The damping is chosen against the undivided terms of other examples.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infometric.accumulate.base import Accumulator
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.grams import GramSum
from infometric.core.layout import Layout
from infometric.core.numerics import upcast
from infometric.core.precision import tensor_core_products
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine
from infometric.engine.gradients import (
    EmbeddingGradient,
    Gradient,
    GradientSum,
    LinearGradient,
    RoutedGradient,
)
from infometric.estimators.probe import Probe
from infometric.geometry.families.discrete import Categorical
from infometric.metric.margins import as_stack
from infometric.quantization.damping import choose_damping, damp_
from infometric.run.loop import Loop
from infometric.run.progress import progress_bar
from infometric.run.source import Source
from infometric.run.weights.on_demand import weights_on_demand
from infometric.schedules.base import FixedSchedule

#: The most memory that the factors take at once. It decides how often the data is read.
BUDGET = 4 * 2**30

_BYTES = 4  # of an entry
_WORKING_COPIES = 2  # that the decomposition of one matrix's factor makes
_SKETCH_SIZE = 64

_Side = tuple[str, int]  # a parameter's name, and 0 for its rows or 1 for its columns


@dataclass(frozen=True)
class Factors:
    """The damped factors of a stack of matrices. A side has none if its feedback is not worth having.

    Attributes:
        sides: Those over the rows and over the columns, each ``(matrices, n, n)``.
        cost: The KL of independent errors with this feedback over that without, on examples it has not seen.
    """

    sides: tuple[Tensor | None, Tensor | None] = (None, None)
    cost: float = 1.0


class Folds(NamedTuple):
    """The calibration batches, in two parts. The smaller chooses the damping, and then joins the larger."""

    training: Sequence[Any]
    validation: Sequence[Any]


class FactorPlan(NamedTuple):
    """Which sides of a parameter get a factor. ``axes`` has 0 for the rows, and 1 for the columns."""

    shape: tuple[int, int, int]
    axes: tuple[int, ...]

    @property
    def bytes(self) -> int:
        matrices, *sides = self.shape
        return sum(_BYTES * matrices * sides[axis] ** 2 for axis in self.axes)


def plan_factors(model: Any, names: Collection[str]) -> dict[str, FactorPlan]:
    """Give every side a factor, except a vocabulary and a side that would exceed the `BUDGET` by itself."""
    vocabulary_layers = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = [layer.weight for layer in vocabulary_layers if layer is not None]

    plans = {}
    for name in names:
        parameter = model.get_parameter(name)
        shape = as_stack(name, parameter.shape)
        sides = shape[1:]
        axes = [1] if any(parameter is table for table in tables) else sorted([0, 1], key=sides.__getitem__)
        axes = [axis for axis in axes if _WORKING_COPIES * _BYTES * sides[axis] ** 2 <= BUDGET]
        while FactorPlan(shape, tuple(axes)).bytes > BUDGET:
            axes.pop()
        plans[name] = FactorPlan(shape, tuple(axes))
    return plans


def compute_factors(
    model: nn.Module, folds: Folds, plans: Mapping[str, FactorPlan], seed: int, progress: bool | None
) -> dict[str, Factors]:
    """The factors of some parameters, from one probe of each example. Each is on its parameter's device.

    The probes depend on the seed alone, so a parameter's factors do not depend on which others come with it.
    """
    family = Categorical()
    total = len(folds.training) + 2 * len(folds.validation)
    with weights_on_demand(model), progress_bar(total, progress) as advance:
        engine = Engine(model, family, list(plans))
        grams = _GramAccumulator(engine.layout, plans)
        sketches = _SketchAccumulator(engine.layout, plans, seed)

        def accumulate(accumulator: Accumulator, batches: Sequence[Any], stream: int) -> None:
            loop = Loop(engine, Source(batches, True, len(batches), False), family, key=(seed, stream))
            loop.run(FixedSchedule(Probe(passes=1), accumulator), after=lambda batch: advance())

        # The streams are not that of the margins, which is 0.
        accumulate(grams, folds.training, stream=1)
        accumulate(sketches, folds.validation, stream=2)
        dampings = {}
        for side, sketch in sketches.sketches.items():
            if damping := choose_damping(grams.grams[side].total(), sketch):
                dampings[side] = damping
        grams.grams = {side: grams.grams[side] for side in dampings}
        accumulate(grams, folds.validation, stream=2)

    def pop(side: _Side) -> Tensor | None:
        return damp_(grams.grams.pop(side).total(), dampings[side].amount) if side in dampings else None

    factors = {}
    for name in plans:
        cost = math.prod(dampings[name, axis].cost for axis in (0, 1) if (name, axis) in dampings)
        factors[name] = Factors((pop((name, 0)), pop((name, 1))), cost)
    return factors


class _VectorAccumulator(Accumulator):
    """Turns gradients into the vectors whose outer products add up to the factors, for a subclass to sum."""

    grouping = "factors"

    def __init__(self, layout: Layout, plans: Mapping[str, FactorPlan]) -> None:
        super().__init__(layout)
        self._plans = plans

    @abstractmethod
    def wants(self, side: _Side) -> bool:
        """Whether there is a sum for a side of a parameter."""

    @abstractmethod
    def add(self, side: _Side, vectors: Tensor, first_matrix: int) -> None:
        """Add vectors ``(matrices, count, n)`` to a side's sum."""

    def update(self, chunk: GradientChunk) -> None:
        with tensor_core_products(True):  # the damping is far above their rounding
            for name, gradient in chunk.gradients.items():
                self._add(name, gradient)

    def _add(self, name: str, gradient: Gradient) -> None:
        matrices, rows, columns = shape = self._plans[name].shape
        if isinstance(gradient, GradientSum):
            for use in gradient.parts:
                self._add(name, use)
        elif isinstance(gradient, EmbeddingGradient) and (1, gradient.num_rows, gradient.alignment) == shape:
            self._add_vectors(name, 1, gradient.values.reshape(1, -1, columns))  # the rows' are one-hot
        elif isinstance(gradient, LinearGradient) and _shape_of(*gradient.factors) == shape:
            self._add_tokens(name, [side.movedim(2, 0).flatten(1, 3) for side in gradient.factors])
        elif isinstance(gradient, RoutedGradient) and gradient.matrices == matrices:
            for matrix, tokens in gradient.rows_by_matrix():
                sides = [gradient.grad_output[:, tokens], gradient.input[None, tokens]]
                self._add_tokens(name, sides[::-1] if gradient.transposed else sides, matrix)
        else:  # whole gradients are all there is: their columns are vectors over the rows, and conversely
            for whole in gradient.dense().reshape(-1, matrices, rows, columns):
                self._add_vectors(name, 0, whole.mT)
                self._add_vectors(name, 1, whole)

    def _add_tokens(self, name: str, sides: Sequence[Tensor], first_matrix: int = 0) -> None:
        """Add some tokens' gradients, given over the rows and the columns: ``(matrices, tokens, n)``."""
        for axis in (0, 1):
            if self.wants((name, axis)):
                norms = torch.linalg.vector_norm(upcast(sides[1 - axis]), dim=2, keepdim=True)
                self._add_vectors(name, axis, sides[axis] * norms, first_matrix)

    def _add_vectors(self, name: str, axis: int, vectors: Tensor, first_matrix: int = 0) -> None:
        if self.wants((name, axis)):
            self.add((name, axis), vectors.to(self.layout.sum_device(name), torch.float32), first_matrix)


class _GramAccumulator(_VectorAccumulator):
    """Sums the outer products, each divided by the norm of its vector."""

    def __init__(self, layout: Layout, plans: Mapping[str, FactorPlan]) -> None:
        super().__init__(layout, plans)
        self.grams = {
            side: GramSum((matrices, size, size), torch.float32, layout.sum_device(side[0]))
            for side, matrices, size in _sides_of(plans)
        }

    def wants(self, side: _Side) -> bool:
        return side in self.grams

    def add(self, side: _Side, vectors: Tensor, first_matrix: int) -> None:
        norms = torch.linalg.vector_norm(vectors, dim=2, keepdim=True)
        self.grams[side].add(vectors / norms.where(norms > 0, 1).sqrt_(), first_matrix)


class _SketchAccumulator(_VectorAccumulator):
    """Keeps a few random combinations of the vectors, whose outer products add up to about the same."""

    def __init__(self, layout: Layout, plans: Mapping[str, FactorPlan], seed: int) -> None:
        super().__init__(layout, plans)
        self.sketches = {}
        self._generators = {}
        for side, matrices, size in _sides_of(plans):
            device = layout.sum_device(side[0])
            self.sketches[side] = torch.zeros(
                matrices, _SKETCH_SIZE, size, dtype=torch.float32, device=device
            )
            self._generators[side] = keyed_generator(device, seed)

    def wants(self, side: _Side) -> bool:
        return side in self.sketches

    def add(self, side: _Side, vectors: Tensor, first_matrix: int) -> None:
        matrices, count, _ = vectors.shape
        mixing = vectors.new_empty(_SKETCH_SIZE, count).normal_(generator=self._generators[side])
        self.sketches[side][first_matrix : first_matrix + matrices] += mixing @ vectors


def _sides_of(plans: Mapping[str, FactorPlan]) -> Iterator[tuple[_Side, int, int]]:
    """Each side that gets a factor, with the number of its matrices and its size."""
    for name, plan in plans.items():
        for axis in plan.axes:
            yield (name, axis), plan.shape[0], plan.shape[1 + axis]


def _shape_of(over_rows: Tensor, over_columns: Tensor) -> tuple[int, int, int]:
    """The shape of the stack of matrices that a `LinearGradient` with these factors belongs to."""
    return over_rows.shape[2], over_rows.shape[4], over_columns.shape[4]
