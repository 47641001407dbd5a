"""A batch's factors, and the noise of those that rest on drawn outcomes."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Protocol

import torch
from torch import Tensor

from infometric.core.random import as_global_rng
from infometric.estimators.positions import Positions
from infometric.geometry.factors import Factor, Geometry, noise_of

_SAMPLED = "sampled factors"


class Passes(Protocol):
    """The passes for exact ``columns``, position by position, and for ``probes`` that some examples get."""

    @property
    def examples(self) -> Tensor: ...

    @property
    def columns(self) -> int: ...

    @property
    def probes(self) -> int: ...


class Factors:
    """The factors at a batch's positions. A sampled one is kept, so that its columns and probes agree."""

    def __init__(
        self,
        geometry: Geometry,
        positions: Positions,
        generator: torch.Generator,
        tally: MutableMapping[str, float],
    ) -> None:
        self._geometry, self._positions, self._generator, self._tally = geometry, positions, generator, tally
        self._kept: dict[bytes, Factor] = {}
        self._noise: Tensor | None = None  # of each column, (examples, positions, rank)

    def at(self, rows: Tensor) -> Factor:
        """The factor at some rows."""
        positions = self._positions
        if not self._geometry.sampled(positions.event):
            return self._geometry.factor(positions.at(rows))
        if (key := rows.numpy().tobytes()) not in self._kept:
            with as_global_rng(self._generator):
                self._kept[key] = self._geometry.factor(positions.at(rows))
            if (noise := noise_of(self._kept[key])) is not None:
                self._tally[_SAMPLED] = 1
                if self._noise is None:
                    self._noise = noise.new_zeros(*positions.mask.shape, noise.shape[1])
                self._noise.flatten(0, 1)[rows.to(noise.device)] = noise
        return self._kept[key]

    def noise(self, groups: Iterable[Passes], number: int) -> float | Tensor:
        """What the drawn outcomes add to the noise of pass ``number``, once its vector has been made."""
        if (table := self._noise) is None:
            return 0.0
        total, mask = table.new_zeros(len(table)), self._positions.mask
        for group in groups:
            if number < group.columns:
                layer, column = divmod(number, table.shape[2])
                own = (table[..., column] * (mask.cumsum(1) == layer + 1).to(table)).amax(1)
            elif number < group.columns + group.probes:
                # All probes share the draws. A typical column will do, as a probe's own noise is far larger.
                # A probe has the columns' cross terms too, for which a column's noise has the factor `rank`.
                typical = table.where(table > 0, torch.nan).flatten(1).nanmedian(1).values
                own = group.probes * (typical / table.shape[2]).clamp_max(1)
            else:
                continue
            total += own.nan_to_num(0) * group.examples.to(table)
        return total


def sampling_notes(tally: Mapping[str, float]) -> tuple[str, ...]:
    """A note if any of a run's factors was sampled, in which case even `Exact` is not."""
    note = (
        "The output distribution's information has no closed form, so it was estimated from drawn outcomes, "
        "whatever the estimator. Error bars count that noise; im.families.Distribution(draws=...) sets it."
    )
    return (note,) if tally.get(_SAMPLED) else ()
