"""What a sweep has gathered so far, in a form that can be stored or sent."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from infometric.estimators.base import Tally
from infometric.structures.accumulator import Accumulator

Snapshot = tuple[dict[str, Any], dict[str, Tensor]]  # values that JSON can hold, and tensors


@dataclass
class State:
    """All that carries over from one batch to the next.

    Attributes:
        accumulator: The sums.
        paths: The paths that each parameter has taken.
        tally: The counts.
    """

    accumulator: Accumulator
    paths: dict[str, set[str]]
    tally: Tally = field(default_factory=lambda: defaultdict(float))

    def snapshot(self) -> Snapshot:
        """The state as it is. Its tensors are not copies."""
        paths = {name: sorted(taken) for name, taken in self.paths.items()}
        return {"tally": dict(self.tally), "paths": paths}, self.accumulator.state_dict()

    def restore(self, snapshot: Snapshot) -> None:
        """Replace the state by a snapshot."""
        self.accumulator.load_state_dict(snapshot[1])
        self.tally.clear()
        self._count(snapshot[0])

    def merge(self, snapshot: Snapshot) -> None:
        """Add a snapshot from other examples."""
        other = copy.copy(self.accumulator)
        other.load_state_dict(snapshot[1])
        self.accumulator.merge(other)
        self._count(snapshot[0])

    def _count(self, record: dict[str, Any]) -> None:
        for key, count in record["tally"].items():
            self.tally[key] += count
        for name, taken in record["paths"].items():
            self.paths[name].update(taken)
