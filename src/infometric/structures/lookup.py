"""Structures by name."""

from collections.abc import Callable

from infometric.structures import block, dense, diagonal, ekfac, implicit, kfac
from infometric.structures.accumulator import Sweeper
from infometric.structures.metric import Metric

STRUCTURES: dict[str, Callable[[Sweeper], Metric]] = {
    "diagonal": diagonal.build,
    "dense": dense.build,
    "block": block.build,
    "kfac": kfac.build,
    "ekfac": ekfac.build,
    "implicit": implicit.build,
}
