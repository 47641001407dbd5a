"""Factors of an output-space matrix, which are what a geometry gives to an estimator.

A *position*, such as an example or a token, has one distribution, and an output of the shape ``event``. Each
has a positive semidefinite matrix ``M`` over that output, such as the Fisher information of a softmax. A
*factor* of ``M`` is a list of vectors ``s_k``, its *columns*, with

    sum_k s_k s_k^T = M.

With ``J`` the model's Jacobian, ``J^T M J`` is then the sum of the outer products of the ``J^T s_k``, at one
backward pass for each column. A *probe* is a sum of columns with random signs. It covers all of them in
one backward pass, at the price of noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.core.random import signs_like


class Factor(Protocol):
    """A factor of ``M`` at each of ``N`` positions. Columns are ``(N, *event)``, ideally largest first."""

    def columns(self, count: int) -> Iterator[Tensor]:
        """Yield the first ``count`` columns."""

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        """Draw a vector ``z`` with ``E[z z^T] = sum_k s_k s_k^T`` over all but the first ``skip`` columns.

        ``z`` must be linear in independent Rademacher signs, because the error bars assume that.
        """


class Geometry(Protocol):
    """What an estimator needs from a metric on output space: the Fisher or the energetic information."""

    def rank(self, event: torch.Size) -> int:
        """The number of columns at a position whose output has the shape ``event``."""

    def factor(self, output: Tensor) -> Factor:
        """The factor at outputs ``(N, *event)``."""

    def is_sampled(self, event: torch.Size) -> bool:
        """Whether `factor` may be a Monte Carlo estimate, which draws from torch's global random state."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The KL divergence or squared energy distance between outputs ``(N, *event)``: float64 ``(N,)``."""


def noise_of(factor: Factor) -> Tensor | None:
    """The noise coefficients ``(N, rank)`` of a Monte Carlo factor, or None for an exact one.

    For any vector ``v``, let ``g_k = v . s_k``. Over the sampled outcomes, the variance of
    ``v^T M v = sum_k g_k^2`` is at most about ``sum_k noise_k g_k^4``.
    """
    return getattr(factor, "noise", None)


@dataclass(frozen=True)
class ExplicitFactor:
    """A factor that is small enough to materialise.

    Attributes:
        vectors: The columns, ``(rank, N, *event)``.
        noise: See `noise_of`.
    """

    vectors: Tensor
    noise: Tensor | None = None

    @classmethod
    def of_matrices(cls, matrices: Tensor, like: Tensor) -> Self:
        """Factor positive semidefinite ``(N, C, C)`` matrices into columns of ``like``'s shape and dtype."""
        eigenvalues, eigenvectors = torch.linalg.eigh(to_float64(matrices))
        scaled = eigenvectors * eigenvalues.clamp_min(0).sqrt()[:, None]
        columns = scaled.permute(2, 0, 1).flip(0)  # eigh puts the largest last
        return cls(columns.reshape(len(columns), *like.shape).to(like))

    def columns(self, count: int) -> Iterator[Tensor]:
        return iter(self.vectors[:count].unbind())

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        remaining = self.vectors[skip:]
        # One sign for each column and position, broadcast over the event.
        sign_shape = remaining.shape[:2] + (1,) * (remaining.ndim - 2)
        signs = signs_like(remaining.new_empty(sign_shape), generator)
        return (signs * remaining).sum(0)

    def probe_terms(self, skip: int) -> Iterator[Tensor]:
        """Yield the vectors that `probe` sums, each with an independent sign."""
        return iter(self.vectors[skip:].unbind())


@dataclass(frozen=True)
class TransformedFactor:
    """Another factor with a linear map applied to every column, such as a change of coordinates."""

    base: Factor
    transform: Callable[[Tensor], Tensor]

    @property
    def noise(self) -> Tensor | None:
        return noise_of(self.base)

    def columns(self, count: int) -> Iterator[Tensor]:
        return map(self.transform, self.base.columns(count))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        return self.transform(self.base.probe(skip, generator))


class MatrixFreeFactor(ABC):
    """A factor that is never materialised: a subclass computes linear combinations of its columns."""

    def __init__(self, output: Tensor, rank: int) -> None:
        self._zero_coefficients = partial(output.new_zeros, len(output), rank)

    def columns(self, count: int) -> Iterator[Tensor]:
        for column in range(count):
            one_hot = self._zero_coefficients()
            one_hot[:, column] = 1
            yield self._combine(one_hot)

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        signs = signs_like(self._zero_coefficients(), generator)
        signs[:, :skip] = 0
        return self._combine(signs)

    @abstractmethod
    def _combine(self, coefficients: Tensor) -> Tensor:
        """``sum_k coefficients_k s_k`` at each position, from ``(N, rank)`` to ``(N, *event)``."""
