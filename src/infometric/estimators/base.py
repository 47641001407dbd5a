"""The interface of an estimator: it is given a batch's outputs, and returns the vectors to backpropagate.

A *direction* is a vector ``z`` in the space of one example's output. The engine turns it into the gradient
``g = J^T z``, and the estimate is the sum of ``g g^T`` over the directions. So each direction costs one
backward pass. An estimator never runs the model itself.

A batch's output has B examples of T *positions*: one for a classifier, and one for each token for a language
model. Each position has a matrix over its outputs, and a *factor* of that (see `geometry.factors`).
The *family* is the kind of distribution that the output describes, such as categorical for logits.
"""

from abc import ABC, abstractmethod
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
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Factor, Geometry
from infometric.geometry.families.base import Family
from infometric.model.runner import Output

#: See `Direction.noise`. A tensor has one value for each example.
NoiseFactor = float | Tensor


@dataclass(frozen=True)
class Direction:
    """One output-space vector for each example of a batch.

    Attributes:
        vector: ``(B, T, *event)``, where ``event`` is the shape of one position's output.
        noise: The factor that makes ``noise * g**4`` an estimate of the variance of ``g**2`` which is not
            too small on average. It is zero for an exact direction.
    """

    vector: Tensor
    noise: NoiseFactor = 0.0


@dataclass(frozen=True)
class Directions:
    """The directions of one batch.

    Attributes:
        count: How many there are.
        iterator: Yields them. Each is as large as the output, so it is made only when it is needed.
    """

    count: int
    iterator: Iterator[Direction]


@dataclass(frozen=True)
class SampledLabels:
    """Labels that were drawn on a batch, for an estimator that takes second derivatives at them.

    Attributes:
        alpha: The weight of the squared scores. The negative Hessian has the weight ``1 - alpha``.
        samples: The number of labels for each position.
        scores: Each draw's score in output space; empty if ``alpha`` is zero.
        residuals: The mean of ``t(y) - E[t]`` at the positions that count, as one summand for each group of
            draws. ``t`` is the sufficient statistic.
        exact_directions: Returns the output-space vectors that give the exact Fisher.
        require_passes: Raises an error if a number of passes exceeds the estimator's limit. It also takes
            each parameter's share of them, for the message.
    """

    alpha: float
    samples: int
    scores: list[Tensor]
    residuals: list[Tensor]
    exact_directions: Callable[[], Iterator[Tensor]]
    require_passes: Callable[[int, Mapping[str, int]], None]


@dataclass(frozen=True)
class Assessment:
    """An estimator's verdict on a finished run.

    Attributes:
        has_error: Whether the error bars can be trusted.
        notes: What a user of the result must know.
        warn: Whether to warn that error bars are missing, because the user expects them.
        converged: Whether the tolerance was reached; None for an estimator without one.
    """

    has_error: bool = True
    notes: tuple[str, ...] = ()
    warn: bool = False
    converged: bool | None = None


@dataclass
class Step:
    """One batch after its forward pass.

    Attributes:
        batch: The batch, as the data gave it.
        output: The model's output.
        parameters: The selected parameters, by name.
        family: The output distribution.
        geometry: Gives the output-space matrix. For the Fisher, it is the family itself.
        generator: The batch's own random stream.
        tally: The run's counts so far.
    """

    batch: Any
    output: Output
    parameters: Mapping[str, Tensor]
    family: Family
    geometry: Geometry
    generator: torch.Generator
    tally: Tally

    @property
    def examples(self) -> int:
        """The number of examples in the batch."""
        return len(self.output.values)

    @cached_property
    def positions(self) -> Positions:
        """The output positions that count."""
        return Positions(self.output, self.family)

    @cached_property
    def factors(self) -> Factors:
        """The factors of the output-space matrix at those positions."""
        return Factors(self.geometry, self.positions, self.generator, self.tally)

    def factor(self, rows: Tensor) -> Factor:
        """The factor at some rows of `positions`, without the positions' weights."""
        return self.factors.at(rows)

    @property
    def rank(self) -> int:
        """The rank of one position's matrix, which is the number of backward passes that make it exact."""
        return self.geometry.rank(self.output.values.shape[2:])

    @property
    def exact_passes(self) -> int:
        """The number of backward passes that make every example of the batch exact."""
        return int(self.positions.counts.max()) * self.rank


class Estimator(ABC):
    """A choice of output-space vectors, whose gradients estimate each example's information."""

    #: Whether it works from the factor of any `Geometry`. If not, it uses labels and gives only the Fisher.
    any_geometry: bool = False

    @property
    def second_order(self) -> bool:
        """Whether `directions` returns `SampledLabels`. The estimate may then be indefinite."""
        return False

    @abstractmethod
    def directions(self, step: Step) -> Directions | SampledLabels:
        """What to backpropagate on this batch."""

    def assess(self, tally: Tally) -> Assessment:
        """Judge a finished run from its counts."""
        return Assessment()


def require_passes(
    subject: str, limit: int | None, needed: int, costs: Mapping[str, int] | None = None
) -> None:
    """Raise `TooLargeError` if a batch needs more than ``limit`` backward passes.

    Args:
        subject: What needs them, as the subject of the message.
        limit: The most that are allowed; None allows any number.
        needed: How many the batch needs.
        costs: For second derivatives, the passes that each parameter takes.
    """
    if limit is None or needed <= limit:
        return

    if costs:
        costliest = max(costs, key=lambda name: costs[name])
        cause = f" (each diagonal of second derivatives takes {costs[costliest]:,} for {costliest} alone)"
        alternative = Phrase("Select fewer with {params}")
    else:
        cause = ""
        alternative = Phrase("Use {probe}, which takes 2 and reports its error")
    raise TooLargeError(
        f"{subject} needs {needed:,} backward passes per batch{cause}; the limit is {limit:,}.",
        remedy=Phrase("{alternative}, or lift the limit with {no_limit}.", alternative=alternative),
    )
