"""Structures by name."""

from collections.abc import Callable

from infometric.structures import dense, diagonal
from infometric.structures.accumulator import Sweeper
from infometric.structures.metric import Metric

STRUCTURES: dict[str, Callable[[Sweeper], Metric]] = {"diagonal": diagonal.build, "dense": dense.build}
