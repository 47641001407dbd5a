"""Distances between classes, each with its way to the energetic information of a softmax."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, float64_device, to_float64
from infometric.geometry.energetic.embedding import (
    DistanceError,
    as_matrix,
    as_real,
    euclidean_embedding,
    require_definite,
)
from infometric.geometry.energetic.points import Cloud, Points, PointsFactor, Simplex, Staircase
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.given import BatchFunction, BatchValue, name_of
from infometric.geometry.softmax import SoftmaxFactor, softmax_product

Array: TypeAlias = Tensor | np.ndarray[Any, Any] | Sequence[Any]


class Distance(ABC):
    """A distance between classes, which may depend on their distribution.

    Attributes:
        given: The function of the batch, if it depends on the example.
    """

    given: BatchValue | None = None

    @abstractmethod
    def matrix(self, probs: Tensor) -> Tensor:
        """The distances at probabilities ``(..., C)``, in float64 and broadcastable to ``(..., C, C)``."""

    @abstractmethod
    def factor(self, logits: Tensor) -> Factor:
        """A factor of the energetic information with respect to logits ``(N, C)``."""

    @abstractmethod
    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        """``-v^T D v`` for changes ``v`` of the probabilities ``(..., C)``, with ``D`` held fixed."""

    def between(self, before: Tensor, after: Tensor) -> Tensor:
        """The squared energy distance between logits ``(N, C)``, in float64."""
        probs = to_float64(before).softmax(-1)
        return self.energy(probs, to_float64(after).softmax(-1) - probs)

    @property
    def absolute(self) -> bool:
        """Whether it is ``|y - y'|`` between the outcomes themselves."""
        return False

    def rank(self, classes: int) -> int:
        """The number of columns in `factor`."""
        return classes - 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


DistanceLike: TypeAlias = Distance | Array | Callable[[Tensor], Any]


class Fixed(Distance):
    """A distance that does not depend on the distribution."""

    @abstractmethod
    def _points(self, classes: int) -> Points:
        """Points whose squared distances these are."""

    def factor(self, logits: Tensor) -> Factor:
        return PointsFactor(logits, self._points(logits.shape[-1]))

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        return 2 * self._points(change.shape[-1]).combine(change).square().sum(-1)

    def rank(self, classes: int) -> int:
        return self._points(classes).rank


class Ordinal(Fixed):
    """``|y_i - y_j|`` between classes that stand for numbers, such as ratings. A probe costs O(C).

    Args:
        values: The number of each class, in any order. By default 0, 1, 2 and so on. A function from a
            batch to ``(examples, C)``, or ``(examples, *positions, C)``, gives each its own distance.
    """

    def __init__(self, values: Array | BatchFunction | None = None) -> None:
        if callable(values):
            self.given, values = BatchValue("Ordinal's values", values), None
        self.values = None if values is None else to_float64(as_real(values, "values")).clone()
        if self.values is not None and self.values.ndim != 1:
            raise DistanceError(
                f"values has the shape {tuple(self.values.shape)}.\n"
                "Give one number per class, or use Euclidean(embedding) for a vector per class. For values "
                "that differ between examples, give a function of the batch."
            )

    @property
    def absolute(self) -> bool:
        return self.values is None and not self.given

    def matrix(self, probs: Tensor) -> Tensor:
        values = self._values(probs.shape[-1]).to(float64_device(probs.device))
        return (values[:, None] - values).abs()

    def _points(self, classes: int) -> Points:
        return Staircase(self._values(classes))

    def _values(self, classes: int) -> Tensor:
        _refuse_without_batch(self)
        if self.values is None:
            return torch.arange(classes, dtype=torch.float64, device="cpu")
        check_size(self, len(self.values), classes)
        return self.values

    def __repr__(self) -> str:
        return f"Ordinal({self.given or _describe(self.values)})"


class ZeroOne(Fixed):
    """1 between any two different classes. Its energy score is half the Brier score. A probe costs O(C)."""

    def matrix(self, probs: Tensor) -> Tensor:
        return 1 - torch.eye(probs.shape[-1], dtype=torch.float64, device=float64_device(probs.device))

    def _points(self, classes: int) -> Points:
        return Simplex(classes - 1)


class Matrix(Fixed):
    """Any distances, checked and embedded once. A bare matrix is turned into one of these at each use.

    Args:
        values: ``(C, C)``: symmetric, zero on the diagonal, and conditionally negative definite. A
            function from a batch to ``(examples, C, C)`` gives each example, or position, its own.
    """

    def __init__(self, values: Array | BatchFunction) -> None:
        if callable(values):
            self.given = BatchValue("Matrix's values", values)
            return
        self._cloud = Cloud(euclidean_embedding(values))
        self._values = to_float64(as_matrix(values)).clone()

    def matrix(self, probs: Tensor) -> Tensor:
        self._points(probs.shape[-1])  # which checks the size
        return self._values.to(float64_device(probs.device), copy=True)

    def _points(self, classes: int) -> Points:
        _refuse_without_batch(self)
        check_size(self, len(self._values), classes)
        return self._cloud

    def __repr__(self) -> str:
        return f"Matrix({self.given or _describe(self._values)})"


class Euclidean(Fixed):
    """``|e_i - e_j|`` between the classes' vectors or, without any, ``|y - y'|`` between numeric outcomes.

    Like every distance it is summed over positions. For a Gaussian with several outputs that gives
    ``sum_t |y_t - y'_t|``, whose energy score is the sum of the outputs' CRPS.

    Args:
        embedding: A vector for each class, ``(C, k)``, or a function from a batch to
            ``(examples, C, k)``. Leave it out for a Gaussian, Poisson, Bernoulli or `Distribution`.
        joint: For a Gaussian or a `Distribution`, read the last axis of outcomes as one vector, and take
            the length of ``y - y'``. That matches the multivariate energy score.
    """

    def __init__(self, embedding: Array | BatchFunction | None = None, *, joint: bool = False) -> None:
        if joint and embedding is not None:
            raise DistanceError("joint=True is for a Gaussian's outcomes, not for classes.\nLeave it out.")
        self.joint = joint
        self.embedding: Tensor | None = None
        self._table: Matrix | None = None
        if callable(embedding):
            self.given = BatchValue("Euclidean's embedding", embedding)
        elif embedding is not None:
            self.embedding = to_float64(as_real(embedding, "embedding")).clone()
            if self.embedding.ndim not in (1, 2) or len(self.embedding) < 2:
                raise DistanceError(
                    f"embedding has the shape {tuple(self.embedding.shape)}.\nGive a row for each class."
                )
            rows = self.embedding.reshape(len(self.embedding), -1)
            require_tables(1, len(rows), rows.device)
            self._table = Matrix(between_rows(rows))

    @property
    def absolute(self) -> bool:
        return self.embedding is None and not self.given

    def matrix(self, probs: Tensor) -> Tensor:
        return self._between(probs.shape[-1]).matrix(probs)

    def _points(self, classes: int) -> Points:
        return self._between(classes)._points(classes)

    def _between(self, classes: int) -> Matrix:
        _refuse_without_batch(self)
        if self.embedding is None or self._table is None:
            raise DistanceError(
                "Euclidean() does not say where the classes lie.\nGive a vector for each with "
                "Euclidean(embedding), or use Ordinal() for ordered classes and ZeroOne() for unrelated ones."
            )
        check_size(self, len(self.embedding), classes)
        return self._table

    def __repr__(self) -> str:
        return f"Euclidean({'joint=True' if self.joint else self.given or _describe(self.embedding)})"


class FisherInducing(Distance):
    """``1 / (2 p_i) + 1 / (2 p_j)`` between different classes: its energetic information is the Fisher.

    That is Theorem 2 of Thomas et al., so the Fisher's own factor serves, and no probability is divided by.
    """

    def matrix(self, probs: Tensor) -> Tensor:
        halves = 0.5 / to_float64(probs.detach())
        return (halves[..., None] + halves[..., None, :]).diagonal_scatter(
            torch.zeros_like(halves), 0, -2, -1
        )

    def factor(self, logits: Tensor) -> Factor:
        return SoftmaxFactor(logits)

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        return (change.square() / probs.detach().where((probs > 0) | (change != 0), 1)).sum(-1)


class Varying(Distance):
    """A user's function from float64 probabilities ``(C,)`` to their distances ``(C, C)``."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self._function = function

    def matrix(self, probs: Tensor) -> Tensor:
        classes = probs.shape[-1]
        rows = to_float64(probs.detach()).clone().reshape(-1, classes)
        require_tables(len(rows), classes, probs.device)
        tables = [as_matrix(self._function(row)) for row in rows]
        for table in tables:
            check_size(self, len(table), classes)
        matrices = torch.stack(tables)
        require_definite(matrices)
        return cast_like(matrices, rows).reshape(*probs.shape, classes)

    def factor(self, logits: Tensor) -> Factor:
        probs = to_float64(logits).softmax(-1)
        half = softmax_product(probs[:, None], self.matrix(probs))
        whole = ExplicitFactor.of_matrices(-softmax_product(probs[:, None], half.mT), logits)
        return ExplicitFactor(whole.vectors[:-1])

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        return -(change[..., None, :] @ self.matrix(probs).to(change) @ change[..., None])[..., 0, 0]

    def __repr__(self) -> str:
        return name_of(self._function)


def as_distance(distance: DistanceLike) -> Distance:
    """The distance that an argument is or describes."""
    if isinstance(distance, Distance):
        return distance
    if distance is None or isinstance(distance, str | type):
        raise DistanceError(
            f"{distance!r} is not a distance.\nUse an object such as im.distances.Ordinal(), a C x C "
            "matrix, or a function from a distribution's probabilities to such a matrix."
        )
    return Varying(distance) if callable(distance) else Matrix(distance)


def between_rows(points: Tensor) -> Tensor:
    """The Euclidean distances ``(..., C, C)`` between points ``(..., C, k)``, to all their digits."""
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def _refuse_without_batch(distance: Distance) -> None:
    if distance.given:
        raise DistanceError(f"{distance!r} depends on the example.\nPass the batch too, as batch=batch.")


def check_size(distance: Distance, size: int, classes: int) -> None:
    """Refuse a distance between ``size`` outcomes, unless there are that many."""
    if size != classes:
        raise DistanceError(
            f"The distance {distance!r} is over {size:,} outcomes, but the output has {classes:,}.\n"
            "Give it an entry for each class; a Bernoulli output has 2."
        )


def require_tables(count: int, classes: int, device: torch.device) -> None:
    """Refuse more matrices of distances than can be factored."""
    require_memory(
        64 * count * classes**2,
        device,
        f"factoring {count:,} x {classes:,} x {classes:,} distances",
        "Use Ordinal() or ZeroOne(), which need no matrix, or smaller batches.",
    )


def _describe(values: Tensor | None) -> str:
    """A few numbers in full, and more by their shape and a digest, so that unlike ones read differently."""
    if values is None or values.numel() <= 10:
        return "" if values is None else str(values.tolist())
    digest = hashlib.blake2b(values.cpu().numpy().tobytes(), digest_size=4).hexdigest()
    return f"<{' x '.join(map(str, values.shape))}, {digest}>"
