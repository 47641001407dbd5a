"""What a sweep has gathered so far, in a form that can be stored or sent."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from infometric.accumulate.base import Accumulator
from infometric.engine.engine import Engine
from infometric.estimators.base import Tally


@dataclass
class State:
    """All that is known of the batches that are in the sums.

    The engine has their paths and its own notes. ``notes`` are from other ranks, or from before a checkpoint.
    """

    accumulator: Accumulator
    engine: Engine
    tally: Tally = field(default_factory=lambda: defaultdict(float))
    notes: list[str] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        """All but the sums, as values that JSON can hold."""
        paths = {name: sorted(taken) for name, taken in self.engine.paths.items()}
        return {"tally": dict(self.tally), "paths": paths, "notes": sorted({*self.notes, *self.engine.notes})}

    def restore(self, *records: dict[str, Any]) -> None:
        """Take up the records of disjoint examples, in place of the counts so far."""
        self.tally.clear()
        for record in records:
            self.notes += record["notes"]
            for key, count in record["tally"].items():
                self.tally[key] += count
            for name, taken in record["paths"].items():
                self.engine.paths[name].update(taken)
