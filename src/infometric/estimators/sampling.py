"""The factors of a batch's output-space matrices, and the noise of those that are themselves sampled.

Each *position* (one prediction, such as a token's) has a matrix over its outputs. A *factor* writes that as a
sum of the outer products of ``rank`` *columns*, and a *probe* is a sum of columns with random signs (see
`geometry.factors`). Most distributions have a factor in closed form. For the others it is estimated from
drawn outcomes, and that adds noise to every backward pass, the "exact" ones included.
"""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from infometric.core.random import as_global_rng
from infometric.estimators.positions import Positions
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Factor, Geometry, noise_of


class AssignedPasses(Protocol):
    """What `Factors` reads of a `PassAssignment`, whose module imports this one."""

    @property
    def examples(self) -> Tensor: ...
    @property
    def columns(self) -> int: ...
    @property
    def probes(self) -> int: ...


class Factors:
    """The factors at a batch's positions. A sampled one is cached, so that its columns and probes agree."""

    def __init__(
        self, geometry: Geometry, positions: Positions, generator: torch.Generator, tally: Tally
    ) -> None:
        self._geometry = geometry
        self._positions = positions
        self._generator = generator
        self._tally = tally
        self._cache: dict[bytes, Factor] = {}
        self._column_noise: Tensor | None = None  # see `noise_of`; (examples, positions, rank)

    def at(self, rows: Tensor) -> Factor:
        """The factor at some rows of the positions."""
        if not self._geometry.is_sampled(self._positions.event):
            return self._geometry.factor(self._positions.at(rows))

        key = rows.numpy().tobytes()
        if key not in self._cache:
            self._cache[key] = self._sample(rows)
        return self._cache[key]

    def sampling_noise(self, assignments: Iterable[AssignedPasses], index: int) -> float | Tensor:
        """What sampled factors add to the `Direction.noise` of pass ``index``. Make its vector first."""
        column_noise = self._column_noise
        if column_noise is None:
            return 0.0

        examples, _, rank = column_noise.shape
        total = column_noise.new_zeros(examples)
        for assignment in assignments:
            if index < assignment.columns:
                ordinal, column = divmod(index, rank)  # exact passes take the positions one after another
                is_current = self._positions.mask.cumsum(1) == ordinal + 1
                noise = (column_noise[..., column] * is_current.to(column_noise)).amax(1)
            elif index < assignment.columns + assignment.probes:
                # All probes share the same draws, so their noise does not average out. The median column is
                # precise enough, since a probe's own noise is far larger. A column's noise has the factor
                # `rank` for the cross terms between columns, which a probe already contains.
                median = column_noise.where(column_noise > 0, torch.nan).flatten(1).nanmedian(1).values
                noise = assignment.probes * (median / rank).clamp_max(1)
            else:
                continue
            total += noise.nan_to_num(0) * assignment.examples.to(column_noise)
        return total

    def _sample(self, rows: Tensor) -> Factor:
        """Estimate the factor at some rows, and record its noise."""
        with as_global_rng(self._generator):
            factor = self._geometry.factor(self._positions.at(rows))

        noise = noise_of(factor)
        if noise is not None:
            self._tally.sampled_factors += 1
            if self._column_noise is None:
                self._column_noise = noise.new_zeros(*self._positions.mask.shape, noise.shape[1])
            self._column_noise.flatten(0, 1)[rows.to(noise.device)] = noise
        return factor


def sampling_notes(tally: Tally) -> tuple[str, ...]:
    """A note if any factor of a run was sampled, in which case even `Exact` is not exact."""
    if not tally.sampled_factors:
        return ()
    return (
        "The output distribution's information has no closed form, so it was estimated from drawn outcomes, "
        "whatever the estimator. Error bars count that noise; im.families.Distribution(draws=...) sets it.",
    )
