"""Structures by name."""

from collections.abc import Callable

from infometric.accumulate import block, dense, diagonal, ekfac, implicit, kfac
from infometric.accumulate.base import Sweeper
from infometric.metric.base import Metric

STRUCTURES: dict[str, Callable[[Sweeper], Metric]] = {
    "diagonal": diagonal.build,
    "dense": dense.build,
    "block": block.build,
    "kfac": kfac.build,
    "ekfac": ekfac.build,
    "implicit": implicit.build,
}
