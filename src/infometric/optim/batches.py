"""The batches given to `NaturalGradient.observe`, and how far a step moves the predictions on them.

A *position* is one prediction of an example, such as a token. A *geometry* measures the divergence between
two outputs at a position: the KL divergence, or the squared energy distance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.engine.engine import Engine
from infometric.estimators.positions import Positions
from infometric.geometry.factors import Geometry
from infometric.model.batches import copy_to
from infometric.model.eval_context import without_graph


@dataclass
class Observations:
    """Copies of the batches that the next step will use.

    Attributes:
        batches: Those observed since the last step; if there are none, those of the last step.
        are_closed: Whether their step has come, if only to be skipped, so that the next batch replaces them.
        are_used: Whether an earlier step has had them.
        are_fixed: Whether a line search is under way, whose calls of the closure must not add to them.
    """

    batches: list[Any] = field(default_factory=list)
    are_closed: bool = False
    are_used: bool = False
    are_fixed: bool = False

    def add(self, batch: Any) -> None:
        """Keep a copy of a batch."""
        if self.are_fixed:
            return
        if self.are_closed:
            self.batches = []
            self.are_closed = False
            self.are_used = False
        is_plain = type(batch) is torch.Tensor and not batch.requires_grad  # the usual batch, in one call
        self.batches.append(batch.clone() if is_plain else copy_to(batch, device=None))

    def end_step(self) -> None:
        """Mark the batches as used, whether their step was taken or refused."""
        self.are_closed = True
        self.are_used = True
        self.are_fixed = False

    def once(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A step's closure, of which only the first call may observe batches."""

        def call() -> Any:
            loss = closure()
            self.are_fixed = True
            return loss

        return call


@dataclass
class ObservedBatches:
    """One step's batches, as the user gave them, with the model's outputs on them before the step.

    With ``tracks_parameters`` false, the model runs without a graph of its parameters. That is faster, and
    may round differently from a training pass.
    """

    engine: Engine
    given: Sequence[Any]
    tracks_parameters: bool = True

    @cached_property
    def batches(self) -> list[Any]:
        """The batches in the form that the model runs on."""
        if not self.given:
            raise ArgumentError(
                "There is no batch to measure the metric on.\nCall observe(batch) before step()."
            )
        return [part for batch in self.given for part in self.engine.runner.prepare(batch)]

    @cached_property
    def outputs(self) -> list[Positions]:
        """The outputs of each batch. They are computed on first use, which must precede the update."""
        return self._forward()

    @property
    def examples(self) -> int:
        """The number of examples in all batches."""
        return sum(len(output.counts) for output in self.outputs)

    @property
    def mean_positions(self) -> float:
        """The mean number of unmasked positions in an example; 1 if there are none."""
        positions = sum(int(output.counts.sum()) for output in self.outputs)
        return positions / self.examples if positions else 1.0

    @property
    def total_weight(self) -> float:
        """The sum of the weights of all unmasked positions."""
        batch_weights = []
        for output in self.outputs:
            ones = torch.ones(len(output.rows), device="cpu")
            batch_weights.append(float(output.apply_weights(output.rows, ones, power=1).sum()))
        return sum(batch_weights)

    def exact_passes(self, geometry: Geometry) -> int:
        """The number of backward passes with which every example's metric is exact; at least 1."""
        passes = 1
        for output in self.outputs:
            if len(output.counts):
                passes = max(passes, int(output.counts.max()) * geometry.rank(output.event))
        return passes

    def divergence_ratio(self, geometry: Geometry, bound: float, *, per_example: bool) -> Callable[[], float]:
        """A function that runs the model, and returns its divergence from `outputs` divided by ``bound``.

        The divergence is a weighted mean over the positions. With ``per_example``, it is summed over each
        example's positions and averaged over the examples. An invalid output makes it infinite.
        """
        if bound == math.inf:
            return lambda: 0.0
        old_outputs = self.outputs
        total_bound = bound * (self.examples if per_example else self.total_weight)

        def measure() -> float:
            try:
                new_outputs = self._forward()
            except (NonFiniteError, ValueError):  # the second is from the checks of torch.distributions
                return math.inf

            total = _total_divergence(geometry, old_outputs, new_outputs)
            if math.isnan(total):
                return math.inf
            if total == 0:  # in which case the total weight may be zero too
                return 0.0
            return total / total_bound

        return measure

    def _forward(self) -> list[Positions]:
        if self.tracks_parameters:
            with self.engine.eval_context():
                return self._run()
        with self.engine.runner.eval_context({}):
            return without_graph(self._run)

    def _run(self) -> list[Positions]:
        runner = self.engine.runner
        return [Positions(runner(batch), runner.family) for batch in self.batches]


def _total_divergence(
    geometry: Geometry, old_outputs: list[Positions], new_outputs: list[Positions]
) -> float:
    """The weighted sum, over all unmasked positions, of the divergence from the old to the new output."""
    chunk_sums = []
    for old, new in zip(old_outputs, new_outputs, strict=True):
        for rows in old.chunks():
            divergences = geometry.divergence(old.at(rows), new.at(rows))
            chunk_sums.append(float(old.apply_weights(rows, divergences, power=1).sum()))
    return sum(chunk_sums)
