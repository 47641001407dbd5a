"""What a sweep has gathered so far, in a form that can be stored or sent."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.engine.engine import Engine
from infometric.estimators.base import Tally
from infometric.schedules.pool import Pool

Snapshot = tuple[dict[str, Any], dict[str, Tensor]]  # values that JSON can hold, and tensors


@dataclass
class State:
    """All that carries over from one batch to the next.

    Attributes:
        accumulator: The sums.
        engine: The model, with the paths that its parameters have taken and its notes.
        tally: The counts.
        notes: Those of other ranks' engines, or from before a checkpoint.
        pool: The latest batches, if they are held back. They are in no sum yet, and in no snapshot.
    """

    accumulator: Accumulator
    engine: Engine
    tally: Tally = field(default_factory=lambda: defaultdict(float))
    notes: list[str] = field(default_factory=list)
    pool: Pool = field(init=False)

    def __post_init__(self) -> None:
        self.pool = Pool(self.engine)

    def snapshot(self) -> Snapshot:
        """The state as it is. Its tensors are not copies."""
        paths = {name: sorted(taken) for name, taken in self.engine.paths.items()}
        notes = sorted({*self.notes, *self.engine.notes})
        return {"tally": dict(self.tally), "paths": paths, "notes": notes}, self.accumulator.state_dict()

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
        self.notes += record["notes"]
        for key, count in record["tally"].items():
            self.tally[key] += count
        for name, taken in record["paths"].items():
            self.engine.paths[name].update(taken)
