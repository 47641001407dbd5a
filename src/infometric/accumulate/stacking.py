"""Add the powers of many parameters' gradients to their sums, with the small ones stacked.

Most of a model's parameters are biases and scales, whose gradients are so short that a launch costs more than
its arithmetic. Those of equal size are stacked, and then take as many launches as one of them would.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.compat import foreach_mul
from infometric.core.memory import tile_size
from infometric.core.sums import FlatSum
from infometric.engine import kernels
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.engine.powers import PowerSums

_MIN_PER_STACK = 32  # a gradient is small if this many fit in one tile


class PowerTerm(NamedTuple):
    """One parameter's gradients, and the arguments of `Gradient.add_powers` that they are added to."""

    gradient: Gradient
    squares: FlatSum
    fourths: FlatSum | None


def add_powers(powers: PowerSums, terms: Mapping[str, PowerTerm]) -> dict[str, Tensor]:
    """Do what `Gradient.add_powers` does for each term, and return the traces of those that have any."""
    traces: dict[str, Tensor] = {}
    for names in _stacks(terms):
        if len(names) > 1:
            stack_traces = _add_stack(powers, [terms[name] for name in names])
            if stack_traces is not None:
                traces.update(zip(names, stack_traces.unbind(2), strict=True))
            continue

        gradient, squares, fourths = terms[names[0]]
        squares.open_term()
        if fourths is not None:
            fourths.open_term()
        single_traces = kernels.add_powers(gradient.trimmed(), powers, squares, fourths)
        if single_traces is not None:
            traces[names[0]] = single_traces
    return traces


def _stacks(terms: Mapping[str, PowerTerm]) -> Iterator[list[str]]:
    """Divide the parameters into lists that can be stacked, and that each fit in a tile."""
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name, (gradient, squares, _) in terms.items():
        if not isinstance(gradient, DenseGradient):
            yield [name]
            continue

        values = gradient.values
        per_tile = tile_size(values.device) // values.numel()
        if per_tile < _MIN_PER_STACK:
            yield [name]
            continue

        key = (values.shape, values.dtype, values.device, squares.buffer.device)
        alike[key].append(name)
        if len(alike[key]) == per_tile:
            yield alike.pop(key)
    yield from alike.values()


def _add_stack(powers: PowerSums, terms: list[PowerTerm]) -> Tensor | None:
    """Add dense gradients of one shape. With fourth powers, return their traces ``(noisy, B, terms)``."""
    squares = [term.squares for term in terms]
    fourths = [term.fourths for term in terms if term.fourths is not None]

    values = [term.gradient.tensors[0].to(term.squares.buffer.dtype) for term in terms]
    scales = [2.0 ** (-total.exponent // 2) for total in squares]
    tile = torch.cat(foreach_mul(values, scales), 2)

    new_squares, new_fourths = tile.new_zeros(2, tile.shape[2])
    traces = powers.add_tile(tile, slice(None), new_squares, new_fourths if fourths else None, len(terms))
    FlatSum.add_each(squares, new_squares.view(len(terms), -1))
    if fourths:
        FlatSum.add_each(fourths, new_fourths.view(len(terms), -1))
    return traces
