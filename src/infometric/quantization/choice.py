"""Choose the types, and say how far the data decides them."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

import infometric as im
from infometric.quantization.calibration import Calibration
from infometric.quantization.menu import Menu, Types
from infometric.quantization.trials import RESAMPLES, Costs, Trial, in_preset
from infometric.report.quantization import Point, Stability

_FEWEST = 8  # groups of examples, for their spread to mean something
_CHOICES = 16  # that are made anew on resampled data
_STEPS = 24  # of the curve


def groups_of(info: im.Metric) -> int:
    """How many groups of examples there are to resample; none if they are too few."""
    groups = sum(count > 0 for count in info._spread.counts)
    return groups if groups >= _FEWEST else 0


@dataclass(frozen=True)
class Chooser:
    """The menu with its prices."""

    menu: Menu
    calibration: Calibration
    costs: Mapping[Trial, Costs]

    def choose(self, limit: float, draw: int = 0) -> Types:
        """The types of least KL for a file's size: on the data, or on a resampling of it."""
        sizes = self.menu.sizes
        costs = {name: {kind: self.cost(Trial(name, kind), draw) for kind in sizes[name]} for name in sizes}
        return im.allocate(costs, sizes, self.menu.room(limit))

    def decide(self) -> tuple["Chooser", Types]:
        """The best choice. Q8_0 needs no importance matrix, so it can do without the bytes that name one."""
        types, plain = self.choose(self.menu.limit), dict.fromkeys(self.menu.sizes, "Q8_0")
        other = replace(self, menu=replace(self.menu, weighted=False))
        offered = all("Q8_0" in own for own in self.menu.sizes.values())
        if (
            offered
            and other.menu.size(plain) <= self.menu.limit
            and self.predict(plain).kl < self.predict(types).kl
        ):
            return other, plain
        return self, types

    def cost(self, trial: Trial, draw: int = 0) -> float:
        """The KL per token that one tensor causes."""
        return float(self.costs[trial][draw]) if trial in self.costs else 0.0

    def predict(self, types: Types) -> Point:
        """The size and KL of a choice."""
        return self._point("", self.menu.size(types), map(Trial, types, types.values()))

    def preset(self, name: str) -> Point:
        """The size and KL of a preset."""
        size = self.menu.weights.size(self.menu.presets[name] | self.menu.others)
        return self._point(name, size, in_preset(self.menu, name))

    def curve(self) -> list[Point]:
        """The best choices, from the smallest to that of the largest preset's size."""
        least = self.menu.size(self.menu.smallest)
        most = max(self.menu.limit, *map(self.menu.size, self.menu.presets.values()))
        return [self.predict(self.choose(limit)) for limit in np.linspace(least, most, _STEPS)]

    def stability(self, types: Types) -> Stability | None:
        """A resampling is to the data as the data is to all such text.

        So what its choice loses on the data estimates what this choice loses to one made with unlimited data.
        """
        if not (groups := groups_of(self.calibration.info)):
            return None
        others = [self.choose(self.menu.limit, draw) for draw in range(1, _CHOICES + 1)]
        changed = [sum(other[name] != kind for name, kind in types.items()) for other in others]
        least, usual = self.predict(types).kl, statistics.fmean(self.predict(own).kl for own in others)
        excess = max(0, usual / least - 1) * groups / (groups - 1) if least else 0.0
        return Stability(round(statistics.fmean(changed)), len(types), excess)

    def _point(self, label: str, size: int, trials: Iterable[Trial]) -> Point:
        parts = {trial.name: self.costs[trial] for trial in trials if trial in self.costs}
        total = sum(parts.values(), np.zeros(1 + RESAMPLES))
        if groups := groups_of(self.calibration.info):
            return Point(
                label, size, total[0], float(total[1:].std(ddof=1)) * math.sqrt(groups / (groups - 1))
            )
        return Point(label, size, total[0], self._bound(parts))

    def _bound(self, parts: Mapping[str, Costs]) -> float | None:
        """Without replicates: each tensor's cost is as uncertain as its trace, and they all err together."""
        traces, bound = self.calibration.info.traces(), 0.0
        for name, costs in parts.items():
            for value, error in (traces[own] for own in self.calibration.matches[name].parameters[:1]):
                if error is None or not math.isfinite(error):
                    return None
                bound += costs[0] * error / value if value else 0
        return bound
