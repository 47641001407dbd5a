"""Distances between classes that depend on the example, such as those between a state's action values.

A position's *table* describes its distance: ``(1, C)`` values for `Ordinal`, and else ``(C, C)`` distances.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import pad

from infometric.core.errors import NonFiniteError
from infometric.core.numerics import to_float64, upcast
from infometric.geometry.energetic.base import Energetic
from infometric.geometry.energetic.distances import (
    Distance,
    Euclidean,
    Fixed,
    Ordinal,
    between_rows,
    check_size,
    require_tables,
)
from infometric.geometry.energetic.embedding import DistanceError, points_of, require_distances
from infometric.geometry.energetic.points import Cloud, Points, Staircase
from infometric.geometry.factors import Converted, Factor
from infometric.geometry.families.base import Family, read_arranged
from infometric.geometry.families.discrete import Categorical, two_classes
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.laws import CLASSES


@dataclass(frozen=True, repr=False)
class Labelled(Family):
    """A family over classes, read as ``(1 + rows, C)``: the logits, and below them any table."""

    classes: Family
    distance: Distance
    event_ndim = 2

    def parts(self, result: Any) -> Iterator[tuple[Family, Any]]:
        if not isinstance(self.classes, Distribution):
            yield self.classes, result

    @property
    def reads_batch(self) -> bool:
        return bool(self.distance.given)

    def read(self, result: Any, batch: Any) -> Tensor:
        if isinstance(self.classes, Distribution):
            logits = _logits_of(self.classes._of(result), self.distance)
        else:
            logits = upcast(read_arranged(self.classes, result, batch))
            logits = logits if self.classes.event_ndim else two_classes(logits)
        tables = [_tables(self.distance, batch, logits)] if self.distance.given else []
        return torch.cat([logits[..., None, :], *tables], -2)

    def check(self, output: Tensor) -> None:
        Categorical().check(output[:, 0])
        _check(self.distance, output[:, 1:])

    def rank(self, event: torch.Size) -> int:
        return event[1] - 1

    def factor(self, output: Tensor) -> Factor:
        return _above_tables(Categorical().factor(output[:, 0]), output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(before[:, 0], after[:, 0])

    def __repr__(self) -> str:
        return repr(self.classes)


class ByExample(Energetic):
    """The energetic information of a `Labelled` family."""

    def rank(self, event: torch.Size) -> int:
        return self.family.rank(event) if self.distance.given else self.distance.rank(event[1])

    def factor(self, output: Tensor) -> Factor:
        return _above_tables(self._at(output).factor(output[:, 0]), output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._at(before).between(before[:, 0], after[:, 0])

    def _at(self, output: Tensor) -> Distance:
        return _Tabled(output[:, 1:]) if self.distance.given else self.distance


def bind(distance: Distance, batch: Any, like: Tensor) -> Distance:
    """The distance at the positions of a batch, whose classes are on the last axis of ``like``."""
    if not distance.given or batch is None:
        return distance
    tables = _tables(distance, batch, like)
    _check(distance, tables.reshape(-1, *tables.shape[-2:]))
    return _Tabled(tables)


class _Tabled(Fixed):
    """The distances of particular positions."""

    def __init__(self, tables: Tensor) -> None:
        self._tables = tables

    def matrix(self, probs: Tensor) -> Tensor:
        tables = to_float64(self._tables)
        return (tables - tables.mT).abs() if tables.shape[-2] == 1 else tables

    def _points(self, classes: int) -> Points:
        tables = self._tables
        return Staircase(tables[..., 0, :]) if tables.shape[-2] == 1 else Cloud(points_of(tables))


def _logits_of(distribution: td.Distribution, distance: Distance) -> Tensor:
    if not isinstance(distribution, (*CLASSES, td.Bernoulli)):
        raise numbers_error(distance, f"a {type(distribution).__name__}")
    logits = upcast(distribution.logits)
    return two_classes(logits) if isinstance(distribution, td.Bernoulli) else logits


def numbers_error(distance: Distance, family: str) -> DistanceError:
    """The error for a distance between classes, where there are none."""
    return DistanceError(
        f"{distance!r} is a distance between classes, and {family} has numbers for outcomes.\n"
        "Use im.distances.Euclidean(), or im.from_scores for any other distance."
    )


def _tables(distance: Distance, batch: Any, like: Tensor) -> Tensor:
    assert distance.given
    places, classes, ordinal = like.shape[:-1], like.shape[-1], isinstance(distance, Ordinal)
    tables = distance.given(batch, places, like.device, 1 if ordinal else 2)
    check_size(distance, tables.shape[len(places)], classes)
    if ordinal:  # only the gaps matter, and a large offset would round them away
        tables = to_float64(tables)[..., None, :]
        return (tables - tables[..., :1]).to(like)
    require_tables(places.numel(), classes, like.device)
    tables = between_rows(to_float64(tables)) if isinstance(distance, Euclidean) else tables
    check_size(distance, tables.shape[-1], classes)
    return tables.to(like)


def _check(distance: Distance, tables: Tensor) -> None:
    if not tables.isfinite().all():
        raise NonFiniteError(
            f"{distance!r} gave NaN or infinite values.\nGive finite ones, even for a class that is masked."
        )
    if tables.shape[1] > 1:
        require_distances(tables)


def _above_tables(factor: Factor, output: Tensor) -> Factor:
    return Converted(factor, lambda vectors: pad(vectors[:, None], (0, 0, 0, output.shape[1] - 1)))
