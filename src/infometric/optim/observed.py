"""The observed batches, and how far a step has moved the model's predictions on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from infometric.core.errors import NonFiniteError
from infometric.engine.engine import Engine
from infometric.estimators.positions import Positions
from infometric.geometry.factors import Geometry


@dataclass
class Observed:
    """One step's batches. Their outputs are those at the parameters of the first use."""

    engine: Engine
    batches: Sequence[Any]

    @cached_property
    def outputs(self) -> list[Positions]:
        """Those of each batch."""
        return self._run()

    @property
    def examples(self) -> int:
        """How many the batches have."""
        return sum(len(own.counts) for own in self.outputs)

    @property
    def length(self) -> float:
        """The positions that count in an average example."""
        positions = sum(int(own.counts.sum()) for own in self.outputs)
        return positions / self.examples if positions else 1.0

    @property
    def weight(self) -> float:
        """The sum of their weights over all examples."""
        ones = ((own, torch.ones(len(own.rows), device="cpu")) for own in self.outputs)
        return sum(float(own.apply_weights(own.rows, each, power=1).sum()) for own, each in ones)

    def passes(self, geometry: Geometry) -> int:
        """The backward passes that make every example exact."""
        needed = (int(own.counts.max()) * geometry.rank(own.event) for own in self.outputs if len(own.counts))
        return max([1, *needed])

    def excess(self, geometry: Geometry, bound: float, per_example: bool) -> Callable[[], float]:
        """A function that gives the divergence from `outputs` to those at that time, over ``bound``.

        It is a weighted mean over the positions, or ``per_example`` of their sums. An invalid output makes
        it infinite.
        """
        if bound == math.inf:
            return lambda: 0.0
        before, allowed = self.outputs, bound * (self.examples if per_example else self.weight)

        def measure() -> float:
            try:
                after = self._run()
            except (NonFiniteError, ValueError):  # the second is from the checks of torch.distributions
                return math.inf
            total = sum(
                float(old.apply_weights(rows, geometry.divergence(old.at(rows), new.at(rows)), power=1).sum())
                for old, new in zip(before, after, strict=True)
                for rows in old.chunks()
            )
            return math.inf if math.isnan(total) else total and total / allowed

        return measure

    def _run(self) -> list[Positions]:
        call = self.engine.runner
        with self.engine.eval_context():
            return [Positions(call(batch), call.family) for batch in self.batches]
