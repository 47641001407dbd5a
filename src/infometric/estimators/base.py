"""What an estimator is given, and what it answers. It never runs the model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import TooLargeError
from infometric.core.wording import Phrase
from infometric.estimators.positions import Positions
from infometric.estimators.sampling import Factors
from infometric.geometry.factors import Factor, Geometry
from infometric.geometry.families.base import Family
from infometric.model.outputs import Output

Tally = defaultdict[str, float]  # counts over a run; those of two runs add up
NoiseFactor = float | Tensor


@dataclass(frozen=True)
class Direction:
    """An output-space vector per example, whose gradient ``g`` adds ``g g^T`` to the sum.

    Attributes:
        vector: ``(examples, positions, *event)``.
        noise: The factor, for all examples or for each, that makes ``noise * g**4`` an estimate of
            the variance of ``g**2`` that is not too small on average. Zero for an exact direction.
    """

    vector: Tensor
    noise: NoiseFactor = 0.0


@dataclass(frozen=True)
class Directions:
    """What to pull back on a batch: ``count`` directions, ``each`` made only when its turn comes."""

    count: int
    each: Iterator[Direction]


@dataclass(frozen=True)
class SampledLabels:
    """Labels drawn on a batch, at which to take second derivatives.

    Attributes:
        alpha: The weight of the squared scores, against that of the negative Hessian.
        samples: Labels per position.
        scores: Each draw's vector in output space, unless ``alpha`` is zero.
        residuals: The mean of ``t(y) - E[t]`` at the positions that count, as parts from groups of draws.
        columns: Gives the vectors of the exact Fisher.
        require: Refuses a number of passes that is beyond the estimator's limit, given each parameter's.
    """

    alpha: float
    samples: int
    scores: list[Tensor]
    residuals: list[Tensor]
    columns: Callable[[], Iterator[Tensor]]
    require: Callable[[int, Mapping[str, int]], None]


@dataclass(frozen=True)
class Assessment:
    """What an estimator has to say about a finished run.

    Attributes:
        has_error: Whether its error bars can be trusted.
        notes: What the reader must know.
        warn: Whether the lack of error bars comes as a surprise.
        converged: Whether a tolerance was reached, if there is one.
    """

    has_error: bool = True
    notes: tuple[str, ...] = ()
    warn: bool = False
    converged: bool | None = None


@dataclass
class Step:
    """One batch after its forward pass, with its own random stream and the run's counts so far."""

    batch: Any
    output: Output
    parameters: Mapping[str, Tensor]
    family: Family
    geometry: Geometry
    generator: torch.Generator
    tally: Tally

    @property
    def examples(self) -> int:
        """How many the batch has."""
        return len(self.output.values)

    @cached_property
    def positions(self) -> Positions:
        """The outputs that count."""
        return Positions(self.output, self.family)

    @cached_property
    def factors(self) -> Factors:
        """The geometry's factors at those outputs."""
        return Factors(self.geometry, self.positions, self.generator, self.tally)

    def factor(self, rows: Tensor) -> Factor:
        """The factor at some rows of `positions`, without their weights."""
        return self.factors.at(rows)

    @property
    def rank(self) -> int:
        """The backward passes that make one position exact."""
        return self.geometry.rank(self.output.values.shape[2:])

    @property
    def exact_passes(self) -> int:
        """Those that make every example exact."""
        return int(self.positions.counts.max()) * self.rank


class Estimator(ABC):
    """A choice of vectors in output space, whose gradients estimate the examples' information."""

    #: Whether it works from any `Geometry`, or from labels and hence for the Fisher alone.
    any_geometry: bool = False

    @property
    def second_order(self) -> bool:
        """Whether it answers with `SampledLabels`, so that its estimate may be indefinite."""
        return False

    @abstractmethod
    def directions(self, step: Step) -> Directions | SampledLabels:
        """What to pull back on this batch."""

    def assess(self, tally: Tally) -> Assessment:
        """Judge a finished run by its counts."""
        return Assessment()


def require_passes(what: str, limit: int | None, needed: int, costs: Mapping[str, int] | None = None) -> None:
    """Refuse a batch that needs more than ``limit`` backward passes. ``costs`` are of second derivatives."""
    if limit is None or needed <= limit:
        return
    cause, instead = "", Phrase("Use {probe}, which takes 2 and reports its error")
    if costs:
        name = max(costs, key=costs.__getitem__)
        cause = f" (each diagonal of second derivatives takes {costs[name]:,} for {name} alone)"
        instead = Phrase("Select fewer with {params}")
    raise TooLargeError(
        f"{what} needs {needed:,} backward passes per batch{cause}; the limit is {limit:,}.",
        remedy=Phrase("{instead}, or lift the limit with {no_limit}.", instead=instead),
    )
