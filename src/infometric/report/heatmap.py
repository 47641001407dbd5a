"""The data of the report's heat map: the trace (sum of the diagonal) of each layer in repeated blocks.

The map has a column for each block (its *depth*) and a row for each *role*, which is a layer's name within
its block, such as ``mlp.fc``.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from infometric.core.depth import locate_parameters
from infometric.metric.base import Metric, summary_rows
from infometric.metric.summary import Row, by_layer, layer_of, sum_rows

_MAX_DECADES = 6  # that the colour scale spans

# The parameters in each cell of a grid, keyed by the layer's name pattern (``h.*.mlp.fc``) and its depth.
_Cells = dict[tuple[str, str], list[Row]]


@dataclass(frozen=True)
class BlockGrid:
    """The layers of one list of blocks, such as an encoder's, by role and depth.

    Attributes:
        name: The prefix that the name patterns of all its layers share, such as ``encoder.*``.
        depths: The numbers of its blocks, in the model's order.
        roles: ``roles[role][depth]`` is that layer's summary, if the block has such a layer. The experts
            of a block are summed.
    """

    name: str
    depths: list[str]
    roles: dict[str, dict[str, Row]]

    def traces(self) -> list[float]:
        """The trace in each cell."""
        return [layer.trace for layers in self.roles.values() for layer in layers.values()]


@dataclass(frozen=True)
class Heatmap:
    """A grid for each list of blocks in a model, on one colour scale from ``10**low`` to ``10**high``."""

    grids: list[BlockGrid]
    low: int
    high: int

    @classmethod
    def from_metric(cls, info: Metric) -> Self | None:
        """The heat map of a result, or None if no layer of a repeated block has a positive trace."""
        locations = locate_parameters(info.layout.shapes)
        # A stack is one list of blocks, such as an encoder's.
        cells_by_stack: dict[str, _Cells] = defaultdict(lambda: defaultdict(list))
        for row in summary_rows(info):
            location = locations[row.name]
            if location.depth:
                cell = layer_of(location.pattern), ".".join(location.depth)
                cells_by_stack[location.stack][cell].append(row)
        grids = [_build_grid(cells) for cells in cells_by_stack.values()]

        exponents = [math.log10(trace) for grid in grids for trace in grid.traces() if trace > 0]
        if not exponents:
            return None
        high = math.floor(max(exponents)) + 1
        low = max(math.floor(min(exponents)), high - _MAX_DECADES)
        return cls(grids, low, high)

    def shade(self, trace: float) -> float:
        """The position of a trace on the colour scale, from 0 to 1."""
        if trace > 0:
            return max(math.log10(trace) - self.low, 0) / (self.high - self.low)
        return 0


def _build_grid(cells: _Cells) -> BlockGrid:
    prefix = _common_prefix(pattern for pattern, _ in cells)
    depths = list(dict.fromkeys(depth for _, depth in cells))

    roles: dict[str, dict[str, Row]] = defaultdict(dict)
    for (pattern, depth), parameters in cells.items():
        role = ".".join(pattern.split(".")[len(prefix) :])
        layers = by_layer(parameters)
        if len(layers) == 1:
            roles[role][depth] = layers[0]
        else:  # the same layer in each of the block's experts
            roles[role][depth] = replace(sum_rows(parameters), name=f"{pattern} in block {depth}")
    return BlockGrid(".".join(prefix), depths, dict(roles))


def _common_prefix(patterns: Iterable[str]) -> list[str]:
    """The leading components that all dotted names share. A name's last component is never among them."""
    parents = [pattern.split(".")[:-1] for pattern in patterns]
    prefix = []
    for components in zip(*parents, strict=False):
        if len(set(components)) > 1:
            break
        prefix.append(components[0])
    return prefix
