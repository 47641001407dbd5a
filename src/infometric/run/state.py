"""What a sweep has accumulated so far, in a form that a checkpoint can store and ranks can exchange."""

from dataclasses import dataclass, field
from typing import Any

from infometric.accumulate.base import Accumulator
from infometric.engine.engine import Engine
from infometric.estimators.tally import Tally


@dataclass
class SweepState:
    """The sums of one pass over the data, and what is known about the batches that are in them.

    Attributes:
        accumulator: Holds the sums.
        engine: Holds this process's notes, and ``paths``: the methods that gave each parameter's gradients.
        tally: Counts of examples, backward passes and so on.
        notes: The remarks for the result's reader that come from other ranks, or from before a checkpoint.
    """

    accumulator: Accumulator
    engine: Engine
    tally: Tally = field(default_factory=Tally)
    notes: list[str] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        """Everything but the sums, as values that JSON can hold. Checkpoints store all of its keys."""
        return {
            "tally": self.tally.to_record(),
            "paths": {name: sorted(paths) for name, paths in self.engine.paths.items()},
            "notes": sorted({*self.notes, *self.engine.notes}),
        }

    def restore(self, *records: dict[str, Any]) -> None:
        """Set the tally to the total of ``records`` of disjoint examples, and add their paths and notes."""
        self.tally.load_records(*(record["tally"] for record in records))
        for record in records:
            self.notes += record["notes"]
            for name, paths in record["paths"].items():
                self.engine.paths[name].update(paths)
