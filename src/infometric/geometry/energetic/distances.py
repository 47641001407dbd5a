"""Distances between classes, each with its factor of the energetic information of a softmax.

For a matrix of distances ``D``, and the Fisher information ``I = diag(p) - p p^T``, the energetic information
with respect to the logits is ``-I D I``. It is positive semidefinite if ``D`` is conditionally negative
definite (Thomas et al., 2016, Theorem 1).

A *factor* is a list of vectors, its *columns*, whose outer products sum to that matrix, and a *probe* is a
sum of columns with random signs. ``C`` counts classes, and ``N`` *positions*, such as examples or tokens.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, float64_device, to_float64
from infometric.geometry.batch_values import BatchFunction, BatchValue, function_name
from infometric.geometry.energetic.embedding import (
    DistanceError,
    as_distance_matrix,
    as_real_tensor,
    euclidean_embedding,
    require_conditionally_negative_definite,
)
from infometric.geometry.energetic.points import (
    ClassPoints,
    ExplicitPoints,
    OrdinalPoints,
    PointsFactor,
    SimplexPoints,
)
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.softmax import SoftmaxFactor, softmax_product

ArrayLike: TypeAlias = Tensor | np.ndarray[Any, Any] | Sequence[Any]

_MAX_LISTED_VALUES = 10  # in a repr


class Distance(ABC):
    """A distance between C classes. It may depend on their probabilities, or on the example.

    Attributes:
        batch_value: The user's function of the batch, if the distance depends on the example.
    """

    batch_value: BatchValue | None = None

    @abstractmethod
    def matrix(self, probs: Tensor) -> Tensor:
        """The distances ``D`` at probabilities ``(..., C)``: float64, broadcastable to ``(..., C, C)``."""

    @abstractmethod
    def factor(self, logits: Tensor) -> Factor:
        """A factor of the energetic information with respect to logits ``(N, C)``."""

    @abstractmethod
    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        """The squared energy distance ``-v^T D v`` from ``probs`` to ``probs + change``, ``(...)``.

        Args:
            probs: ``(..., C)``. A distance that depends on them is evaluated here, and held fixed.
            change: ``v``, ``(..., C)``, which sums to zero over the classes.
        """

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The squared energy distance between logits ``(N, C)``, as float64 ``(N,)``."""
        probs = to_float64(before).softmax(-1)
        return self.energy(probs, to_float64(after).softmax(-1) - probs)

    @property
    def is_numeric(self) -> bool:
        """Whether the distance is ``|y - y'|`` between the outcomes themselves, and so needs no classes."""
        return False

    def rank(self, classes: int) -> int:
        """The number of columns in `factor`, for that many classes."""
        return classes - 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


DistanceLike: TypeAlias = Distance | ArrayLike | Callable[[Tensor], Any]


class EmbeddedDistance(Distance):
    """A distance that does not depend on the probabilities, and is computed from a point for each class."""

    @abstractmethod
    def points(self, classes: int) -> ClassPoints:
        """Points ``x`` with ``d(i, j) = |x_i - x_j|^2``, for that many classes."""

    def factor(self, logits: Tensor) -> Factor:
        return PointsFactor(logits, self.points(logits.shape[-1]))

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        return 2 * self.points(change.shape[-1]).rmatvec(change).square().sum(-1)

    def rank(self, classes: int) -> int:
        return self.points(classes).rank


class Ordinal(EmbeddedDistance):
    """The distance ``|y_i - y_j|`` between classes that represent numbers ``y``, such as ratings.

    Its energy score is the ranked probability score. No C x C matrix is built, and a probe costs O(C).

    Args:
        values: The number for each class, in any order. By default 0, 1, 2 and so on. For numbers that
            differ between examples, give a function from a batch to ``(examples, C)`` or
            ``(examples, *positions, C)``.

    Example:
        >>> Ordinal([1, 2, 5]).matrix(torch.ones(3) / 3).tolist()
        [[0.0, 1.0, 4.0], [1.0, 0.0, 3.0], [4.0, 3.0, 0.0]]
    """

    def __init__(self, values: ArrayLike | BatchFunction | None = None) -> None:
        self.values: Tensor | None = None
        if callable(values):
            self.batch_value = BatchValue("Ordinal's values", values)
        elif values is not None:
            self.values = to_float64(as_real_tensor(values, "values")).clone()
            if self.values.ndim != 1:
                raise DistanceError(
                    f"values has the shape {tuple(self.values.shape)}.\n"
                    "Give one number per class, or use Euclidean(embedding) for a vector per class. For "
                    "values that differ between examples, give a function of the batch."
                )

    @property
    def is_numeric(self) -> bool:
        return self.values is None and self.batch_value is None

    def matrix(self, probs: Tensor) -> Tensor:
        values = self._class_values(probs.shape[-1]).to(float64_device(probs.device))
        return (values[:, None] - values).abs()

    def points(self, classes: int) -> ClassPoints:
        return OrdinalPoints(self._class_values(classes))

    def _class_values(self, classes: int) -> Tensor:
        _require_no_batch_value(self)
        if self.values is None:
            return torch.arange(classes, dtype=torch.float64, device="cpu")
        check_class_count(self, len(self.values), classes)
        return self.values

    def __repr__(self) -> str:
        return f"Ordinal({self.batch_value or _summarise(self.values)})"


class ZeroOne(EmbeddedDistance):
    """The distance 1 between any two different classes, for classes that are unrelated.

    Its energy score is half the Brier score. No C x C matrix is built, and a probe costs O(C).
    """

    def matrix(self, probs: Tensor) -> Tensor:
        return 1 - torch.eye(probs.shape[-1], dtype=torch.float64, device=float64_device(probs.device))

    def points(self, classes: int) -> ClassPoints:
        return SimplexPoints(classes - 1)


class Matrix(EmbeddedDistance):
    """Any table of distances between classes. A probe costs O(C^2).

    A bare matrix is accepted wherever a distance is, but is then validated and decomposed at every use, in
    O(C^3). This class does that once.

    Args:
        values: The distances, ``(C, C)``: symmetric, zero on the diagonal, and conditionally negative
            definite (see `violating_vector`). For distances that differ between examples, give a function
            from a batch to ``(examples, C, C)`` or ``(examples, *positions, C, C)``.

    Raises:
        DistanceError: If the matrix is not of that kind.
    """

    def __init__(self, values: ArrayLike | BatchFunction) -> None:
        if callable(values):
            self.batch_value = BatchValue("Matrix's values", values)
            return
        self._points = ExplicitPoints(euclidean_embedding(values))
        self._values = to_float64(as_distance_matrix(values)).clone()

    def matrix(self, probs: Tensor) -> Tensor:
        self._check_usable(probs.shape[-1])
        return self._values.to(float64_device(probs.device), copy=True)

    def points(self, classes: int) -> ClassPoints:
        self._check_usable(classes)
        return self._points

    def _check_usable(self, classes: int) -> None:
        _require_no_batch_value(self)
        check_class_count(self, len(self._values), classes)

    def __repr__(self) -> str:
        return f"Matrix({self.batch_value or _summarise(self._values)})"


class Euclidean(EmbeddedDistance):
    """The Euclidean distance, between numeric outcomes or between the feature vectors of classes.

    ``Euclidean()`` is ``|y - y'|`` between the outcomes of a Gaussian, Poisson, Bernoulli or `Distribution`.
    Like every distance it is summed over positions. So for a Gaussian with several outputs it is
    ``sum_t |y_t - y'_t|``, whose energy score is the sum of the outputs' CRPS.

    ``Euclidean(embedding)`` is ``|e_i - e_j|`` between classes with the vectors ``e``.

    Args:
        embedding: A vector for each class, ``(C, k)``, or a function from a batch to ``(examples, C, k)``.
        joint: For a Gaussian or a `Distribution`, read the last axis of outcomes as one vector, and take
            the length of ``y - y'``. That matches the multivariate energy score.

    Example:
        >>> Euclidean([[0, 0], [3, 4]]).matrix(torch.ones(2) / 2).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
    """

    def __init__(self, embedding: ArrayLike | BatchFunction | None = None, *, joint: bool = False) -> None:
        if joint and embedding is not None:
            raise DistanceError("joint=True is for a Gaussian's outcomes, not for classes.\nLeave it out.")
        self.joint = joint
        self.embedding: Tensor | None = None
        self._pairwise: Matrix | None = None

        if callable(embedding):
            self.batch_value = BatchValue("Euclidean's embedding", embedding)
        elif embedding is not None:
            self.embedding = to_float64(as_real_tensor(embedding, "embedding")).clone()
            if self.embedding.ndim not in (1, 2) or len(self.embedding) < 2:
                raise DistanceError(
                    f"embedding has the shape {tuple(self.embedding.shape)}.\nGive a row for each class."
                )
            vectors = self.embedding.reshape(len(self.embedding), -1)
            require_memory_for_tables(count=1, classes=len(vectors), device=vectors.device)
            self._pairwise = Matrix(pairwise_distances(vectors))

    @property
    def is_numeric(self) -> bool:
        return self.embedding is None and self.batch_value is None

    def matrix(self, probs: Tensor) -> Tensor:
        return self._between_classes(probs.shape[-1]).matrix(probs)

    def points(self, classes: int) -> ClassPoints:
        # These points x are not the embedding e: they have |x_i - x_j|^2 = |e_i - e_j|.
        return self._between_classes(classes).points(classes)

    def _between_classes(self, classes: int) -> Matrix:
        _require_no_batch_value(self)
        if self.embedding is None or self._pairwise is None:
            raise DistanceError(
                "Euclidean() does not say where the classes lie.\nGive a vector for each with "
                "Euclidean(embedding), or use Ordinal() for ordered classes and ZeroOne() for unrelated ones."
            )
        check_class_count(self, len(self.embedding), classes)
        return self._pairwise

    def __repr__(self) -> str:
        if self.joint:
            return "Euclidean(joint=True)"
        return f"Euclidean({self.batch_value or _summarise(self.embedding)})"


class FisherInducing(Distance):
    """The distance under which the energetic information is the Fisher (Thomas et al., 2016, Theorem 2).

    Between different classes with the probabilities ``p_i`` and ``p_j``, it is ``1 / (2 p_i) + 1 / (2 p_j)``.
    The information is computed as the Fisher, so tiny probabilities do no harm, and a probe costs O(C).
    """

    def matrix(self, probs: Tensor) -> Tensor:
        half_inverses = 0.5 / to_float64(probs.detach())
        sums = half_inverses[..., None] + half_inverses[..., None, :]
        return sums.diagonal_scatter(torch.zeros_like(half_inverses), offset=0, dim1=-2, dim2=-1)

    def factor(self, logits: Tensor) -> Factor:
        return SoftmaxFactor(logits)

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        """The chi-squared divergence ``sum_c change_c^2 / probs_c``, in which 0 / 0 counts as 0."""
        divisors = probs.detach().where((probs > 0) | (change != 0), 1)
        return (change.square() / divisors).sum(-1)


class CallableDistance(Distance):
    """A user's function from one position's float64 probabilities ``(C,)`` to its distances ``(C, C)``."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self._function = function

    def matrix(self, probs: Tensor) -> Tensor:
        classes = probs.shape[-1]
        rows = to_float64(probs.detach()).clone().reshape(-1, classes)
        require_memory_for_tables(len(rows), classes, probs.device)

        tables = [as_distance_matrix(self._function(row)) for row in rows]
        for table in tables:
            check_class_count(self, len(table), classes)
        matrices = torch.stack(tables)
        require_conditionally_negative_definite(matrices)
        return cast_like(matrices, rows).reshape(*probs.shape, classes)

    def factor(self, logits: Tensor) -> Factor:
        probs = to_float64(logits).softmax(-1)
        one_sided = softmax_product(probs[:, None], self.matrix(probs))  # D I
        information = -softmax_product(probs[:, None], one_sided.mT)  # -I D I
        columns = ExplicitFactor.of_matrices(information, logits).vectors
        return ExplicitFactor(columns[:-1])  # the last is zero, as I has the rank C - 1

    def energy(self, probs: Tensor, change: Tensor) -> Tensor:
        quadratic_form = change[..., None, :] @ self.matrix(probs).to(change) @ change[..., None]
        return -quadratic_form[..., 0, 0]

    def __repr__(self) -> str:
        return function_name(self._function)


def as_distance(distance: DistanceLike) -> Distance:
    """The `Distance` that a user's argument describes: an object, a matrix or a function."""
    if isinstance(distance, Distance):
        return distance
    if distance is None or isinstance(distance, str | type):
        raise DistanceError(
            f"{distance!r} is not a distance.\nUse an object such as im.distances.Ordinal(), a C x C "
            "matrix, or a function from a distribution's probabilities to such a matrix."
        )
    return CallableDistance(distance) if callable(distance) else Matrix(distance)


def pairwise_distances(points: Tensor) -> Tensor:
    """The Euclidean distances ``(..., C, C)`` between points ``(..., C, k)``, to full precision."""
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def check_class_count(distance: Distance, size: int, classes: int) -> None:
    """Raise unless a distance that is defined over ``size`` outcomes fits an output with ``classes``."""
    if size != classes:
        raise DistanceError(
            f"The distance {distance!r} is over {size:,} outcomes, but the output has {classes:,}.\n"
            "Give it an entry for each class; a Bernoulli output has 2."
        )


def require_memory_for_tables(count: int, classes: int, device: torch.device) -> None:
    """Raise `TooLargeError` unless ``count`` matrices of distances can be decomposed on ``device``."""
    require_memory(
        64 * count * classes**2,  # bytes for eight float64 copies of each matrix
        device,
        f"factoring {count:,} x {classes:,} x {classes:,} distances",
        "Use Ordinal() or ZeroOne(), which need no matrix, or smaller batches.",
    )


def _require_no_batch_value(distance: Distance) -> None:
    """Raise for a distance that depends on the example, which must be bound to a batch before it is used."""
    if distance.batch_value is not None:
        raise DistanceError(f"{distance!r} depends on the example.\nPass the batch too, as batch=batch.")


def _summarise(values: Tensor | None) -> str:
    """Values for a ``repr``. A large tensor is shown by its shape and a hash, to tell it from others."""
    if values is None:
        return ""
    if values.numel() <= _MAX_LISTED_VALUES:
        return str(values.tolist())
    digest = hashlib.blake2b(values.cpu().numpy().tobytes(), digest_size=4).hexdigest()
    return f"<{' x '.join(map(str, values.shape))}, {digest}>"
