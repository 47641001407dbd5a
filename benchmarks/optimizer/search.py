"""A search for an optimizer's best setting, one coordinate at a time."""

from typing import NamedTuple

# The share of the rate to use, by the share of the run that has passed.
SCHEDULES = {
    "constant": lambda passed: 1.0,
    "falling": lambda passed: 1 - passed,
    "peaked": lambda passed: min(passed / 0.1, (1 - passed) / 0.9),
}
GRIDS = {
    "lr": [0.001 * 2**power for power in range(-5, 11)],
    "weight_decay": [0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0],
}


class Setting(NamedTuple):
    lr: float
    weight_decay: float
    schedule: str

    def __str__(self):
        return f"{self.lr:g}, {self.weight_decay:g}, {self.schedule}"

    def neighbours(self, axis, stride):
        if axis == "schedule":
            return [self._replace(schedule=name) for name in SCHEDULES]
        grid = GRIDS[axis]
        place = grid.index(getattr(self, axis))
        places = max(place - stride, 0), min(place + stride, len(grid) - 1)
        return [self._replace(**{axis: grid[place]}) for place in places]


USUAL = Setting(0.008, 0.1, "peaked")
UNDECAYED = [Setting(0.008, 0.0, "falling"), Setting(0.008, 0.0, "constant")]


def search(loss, best, axes):
    """A setting that no neighbour along ``axes`` beats, by long strides and then by short ones."""
    for stride in (2, 1):
        start = None
        while best != start:
            start = best
            for axis in axes:
                while (better := min([best, *best.neighbours(axis, stride)], key=loss)) != best:
                    best = better
    if best.lr in (GRIDS["lr"][0], GRIDS["lr"][-1]) or best.weight_decay == GRIDS["weight_decay"][-1]:
        raise RuntimeError(f"The search ended on the edge of its grid, at {best}. Widen the grid.")
    return best
