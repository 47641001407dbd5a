"""What an estimator is given, and what it yields."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.memory import tile_size
from infometric.engine.engine import Evaluation
from infometric.engine.gradients import Gradient
from infometric.engine.peaks import Peaks
from infometric.estimators.positions import Positions
from infometric.geometry.factors import Geometry
from infometric.geometry.families.exponential import ExponentialFamily

Tally = defaultdict[str, float]  # counts over a run; those of two runs add up
Noise = float | Tensor

_ROWS_AT_ONCE = 1024
_KEPT_WHOLE = 2**27  # numbers


@dataclass(frozen=True)
class Direction:
    """An output-space vector per example, whose gradient ``g`` adds ``g g^T`` to the sum.

    Attributes:
        vector: ``(examples, positions, *event)``.
        noise: The factor, for all examples or for each, that makes ``noise * g**4`` an estimate of
            the variance of ``g**2`` that is not too small on average. Zero for an exact direction.
    """

    vector: Tensor
    noise: Noise = 0.0


@dataclass(frozen=True)
class Term(ABC):
    """A part of one batch's contribution.

    Attributes:
        examples: The examples that it is about.
        batch_size: How many the batch has.
        whole: Whether it is all that these examples contribute.
    """

    examples: slice
    batch_size: int
    whole: bool

    @abstractmethod
    def add_to(self, matrix: Tensor, layout: Layout) -> None:
        """Add the term to a dense matrix over the parameters of ``layout``."""


@dataclass(frozen=True)
class Squares(Term):
    """The outer products of the gradients of K directions.

    Attributes:
        gradients: Those of each parameter in use.
        noise: That of each `Direction`, for these examples.
        peaks: How large the gradients are.
    """

    gradients: dict[str, Gradient]
    noise: tuple[Noise, ...]
    peaks: Peaks = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "peaks", Peaks(self.gradients))

    def add_to(self, matrix: Tensor, layout: Layout) -> None:
        for rows in self.rows(layout):
            matrix.addmm_(rows.T, rows)

    def rows(self, layout: Layout) -> Iterator[Tensor]:
        """The gradients written out over ``layout``, one row per direction and example, some at a time."""
        directions, count = len(self.noise), self.examples.stop - self.examples.start
        step = max(1, _ROWS_AT_ONCE // directions)
        for start in range(0, count, step):
            shape = (directions, min(step, count - start), layout.size)
            rows = torch.zeros(shape, dtype=layout.dtype, device=layout.device)
            for name in self.gradients.keys() & layout.spans.keys():
                rows[..., layout.spans[name]] = (
                    self.gradients[name].select(slice(start, start + step)).dense()
                )
            yield rows.flatten(0, 1)


@dataclass(frozen=True)
class Assessment:
    """What an estimator has to say about a finished run.

    Attributes:
        has_error: Whether its error bars can be trusted.
        notes: What the reader must know.
        warn: Whether the lack of error bars comes as a surprise.
    """

    has_error: bool = True
    notes: tuple[str, ...] = ()
    warn: bool = False


@dataclass
class Step:
    """One batch, as an estimator sees it.

    Attributes:
        evaluation: The batch, run through the model.
        family: The output distribution.
        geometry: The matrix in output space.
        generator: The batch's own random stream.
        tally: Counts over the run so far.
        keep_whole: Whether to spend memory on keeping an example's directions in one term.
        positions: The outputs that count.
    """

    evaluation: Evaluation
    family: ExponentialFamily
    geometry: Geometry
    generator: torch.Generator
    tally: Tally
    keep_whole: bool = False
    positions: Positions = field(init=False)

    def __post_init__(self) -> None:
        self.positions = Positions(self.evaluation.output, self.family)

    @property
    def exact_passes(self) -> int:
        """The backward passes that make every example exact."""
        return int(self.positions.counts.max()) * self.geometry.rank(self.positions.event)

    def squares(self, directions: Iterator[Direction], count: int) -> Iterator[Squares]:
        """Pull ``count`` directions back through the model, as many at once as is worthwhile."""
        evaluation = self.evaluation
        room = max(8 * tile_size(self.generator.device), _KEPT_WHOLE * self.keep_whole)
        size = max(1, room // evaluation.footprint)
        self.tally["passes"] += count * evaluation.examples
        for _ in range(0, count, size):
            yield from self._pull(list(islice(directions, size)), whole=count <= size)

    def _pull(self, group: list[Direction], whole: bool) -> Iterator[Squares]:
        for examples, gradients in self.evaluation.gradients([direction.vector for direction in group]):
            noise = tuple(d.noise[examples] if isinstance(d.noise, Tensor) else d.noise for d in group)
            yield Squares(examples, self.evaluation.examples, whole, gradients, noise)


class Estimator(ABC):
    """A way to turn each batch into terms whose sum estimates its examples' information."""

    #: The kinds of term that it yields. A structure refuses those that it cannot hold.
    yields: tuple[type[Term], ...] = (Squares,)

    #: Whether it works from any `Geometry`, or from labels and hence for the Fisher alone.
    any_geometry: bool = False

    @abstractmethod
    def terms(self, step: Step) -> Iterator[Term]:
        """The batch's contribution, summed over its examples."""

    def assess(self, tally: Tally) -> Assessment:
        """Judge a finished run by its counts."""
        return Assessment()
