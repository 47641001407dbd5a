"""Distances between classes that depend on the example, such as the gaps between a state's action values.

Such a distance has to stay with its example wherever a batch is masked, split or joined. So it is stored in
the output tensor, as extra rows below the C logits of each *position* (an example, or one of its tokens).
Those rows are the position's *table*: ``(1, C)`` class values for `Ordinal`, and ``(C, C)`` distances for the
others. `Family` documents the methods, whose ``event`` is here ``(1 + table rows, C)``.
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
from infometric.geometry.batch_values import BatchValue
from infometric.geometry.energetic.base import EnergeticGeometry
from infometric.geometry.energetic.distances import (
    Distance,
    EmbeddedDistance,
    Euclidean,
    Ordinal,
    check_class_count,
    pairwise_distances,
    require_memory_for_tables,
)
from infometric.geometry.energetic.embedding import DistanceError, check_distance_matrices, embed
from infometric.geometry.energetic.points import ClassPoints, ExplicitPoints, OrdinalPoints
from infometric.geometry.factors import Factor, TransformedFactor
from infometric.geometry.families.base import Family, read_arranged
from infometric.geometry.families.discrete import Categorical, two_class_logits
from infometric.geometry.families.distributions.family import Distribution
from infometric.geometry.families.distributions.flat_families import CATEGORICAL_CLASSES


@dataclass(frozen=True, repr=False)
class LogitsWithTable(Family):
    """A family over classes whose output at a position is ``(1 + table rows, C)``: logits, then the table.

    Attributes:
        base: The user's family: `Categorical`, `Bernoulli`, or a `Distribution` that builds one of those.
        distance: Gives the tables. If it does not depend on the example, they have no rows, and this class
            only extracts a `Distribution`'s logits.
    """

    base: Family
    distance: Distance
    event_ndim = 2

    def subfamilies(self, result: Any) -> Iterator[tuple[Family, Any]]:
        if not isinstance(self.base, Distribution):
            yield self.base, result

    @property
    def reads_batch(self) -> bool:
        return self.distance.batch_value is not None

    def read(self, result: Any, batch: Any) -> Tensor:
        logits = self._read_logits(result, batch)
        rows = [logits[..., None, :]]
        if self.distance.batch_value is not None:
            rows.append(_read_tables(self.distance, self.distance.batch_value, batch, logits))
        return torch.cat(rows, -2)

    def check(self, output: Tensor) -> None:
        Categorical().check(output[:, 0])
        _check_tables(self.distance, output[:, 1:])

    def rank(self, event: torch.Size) -> int:
        return event[1] - 1

    def factor(self, output: Tensor) -> Factor:
        return _pad_for_tables(Categorical().factor(output[:, 0]), output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(before[:, 0], after[:, 0])

    def __repr__(self) -> str:
        return repr(self.base)

    def _read_logits(self, result: Any, batch: Any) -> Tensor:
        """The logits ``(examples, *positions, C)``, in which a Bernoulli has two classes."""
        if not isinstance(self.base, Distribution):
            logits = upcast(read_arranged(self.base, result, batch))
            is_bernoulli = self.base.event_ndim == 0
            return two_class_logits(logits) if is_bernoulli else logits

        distribution = self.base.distribution_of(result)
        if isinstance(distribution, td.Bernoulli):
            return two_class_logits(upcast(distribution.logits))
        if isinstance(distribution, CATEGORICAL_CLASSES):
            return upcast(distribution.logits)
        raise no_classes_error(self.distance, f"a {type(distribution).__name__}")


class PerExampleEnergetic(EnergeticGeometry):
    """The energetic information of a `LogitsWithTable` family."""

    def rank(self, event: torch.Size) -> int:
        if self.distance.batch_value is None:
            return self.distance.rank(event[1])
        return self.family.rank(event)

    def factor(self, output: Tensor) -> Factor:
        return _pad_for_tables(self._distance_at(output).factor(output[:, 0]), output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._distance_at(before).divergence(before[:, 0], after[:, 0])

    def _distance_at(self, output: Tensor) -> Distance:
        if self.distance.batch_value is None:
            return self.distance
        return _BoundDistance(output[:, 1:])


class _BoundDistance(EmbeddedDistance):
    """A distance for particular positions, from their validated tables ``(..., 1, C)`` or ``(..., C, C)``."""

    def __init__(self, tables: Tensor) -> None:
        self._tables = tables
        self._is_ordinal = tables.shape[-2] == 1

    def matrix(self, probs: Tensor) -> Tensor:
        tables = to_float64(self._tables)
        return (tables - tables.mT).abs() if self._is_ordinal else tables

    def points(self, classes: int) -> ClassPoints:
        if self._is_ordinal:
            return OrdinalPoints(self._tables[..., 0, :])
        return ExplicitPoints(embed(self._tables))


def bind_to_batch(distance: Distance, batch: Any, probs: Tensor) -> Distance:
    """Evaluate a distance that depends on the example, for the positions of ``probs`` ``(..., C)``.

    Any other distance is returned as it is. If ``batch`` is None nothing is evaluated, and a distance that
    needs the batch raises when it is used.
    """
    if distance.batch_value is None or batch is None:
        return distance
    tables = _read_tables(distance, distance.batch_value, batch, probs)
    _check_tables(distance, tables.reshape(-1, *tables.shape[-2:]))
    return _BoundDistance(tables)


def no_classes_error(distance: Distance, family_name: str) -> DistanceError:
    """The error for a distance between classes, given with a family whose outcomes are numbers."""
    return DistanceError(
        f"{distance!r} is a distance between classes, and {family_name} has numbers for outcomes.\n"
        "Use im.distances.Euclidean(), or im.from_scores for any other distance."
    )


def _read_tables(distance: Distance, source: BatchValue, batch: Any, like: Tensor) -> Tensor:
    """Call a distance's function of the batch, for a table at each position of ``like`` ``(..., C)``."""
    batch_shape = like.shape[:-1]
    classes = like.shape[-1]

    if isinstance(distance, Ordinal):
        values = source(batch, batch_shape, like.device, item_ndim=1)
        check_class_count(distance, values.shape[-1], classes)
        values = to_float64(values)[..., None, :]
        # Only the gaps matter, and in the output's dtype a large offset would round them away.
        return (values - values[..., :1]).to(like)

    tables = source(batch, batch_shape, like.device, item_ndim=2)
    check_class_count(distance, tables.shape[-2], classes)
    require_memory_for_tables(batch_shape.numel(), classes, like.device)
    if isinstance(distance, Euclidean):  # its function gives embeddings, and not yet distances
        tables = pairwise_distances(to_float64(tables))
    check_class_count(distance, tables.shape[-1], classes)
    return tables.to(like)


def _check_tables(distance: Distance, tables: Tensor) -> None:
    """Raise unless the tables ``(N, rows, C)`` are finite, and any that are matrices are valid distances."""
    if not tables.isfinite().all():
        raise NonFiniteError(
            f"{distance!r} gave NaN or infinite values.\nGive finite ones, even for a class that is masked."
        )
    if tables.shape[1] > 1:
        check_distance_matrices(tables)


def _pad_for_tables(factor: Factor, output: Tensor) -> Factor:
    """Extend a factor over the logits with zeros for the table's rows, which are constants."""
    return TransformedFactor(factor, lambda column: pad(column[:, None], (0, 0, 0, output.shape[1] - 1)))
