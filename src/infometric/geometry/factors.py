"""Factors of an output-space matrix: vectors ``s_k`` with ``sum_k s_k s_k^T = M`` at each position."""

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
    """A factor of ``M`` at each of ``N`` positions. Its vectors are ``(N, *event)``, heaviest first."""

    def columns(self, count: int) -> Iterator[Tensor]:
        """The leading ``count`` vectors."""

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        """One random vector ``z`` with ``E[z z^T] = M`` less the leading ``skip`` columns' part.

        It must be linear in independent fair signs: the error bars rest on that.
        """


class Geometry(Protocol):
    """What the loop needs to know of a metric: the Fisher of a family, or an energetic one."""

    def rank(self, event: torch.Size) -> int:
        """The number of columns at a position whose output has the shape ``event``."""

    def factor(self, output: Tensor) -> Factor:
        """The factor at outputs ``(N, *event)``."""

    def sampled(self, event: torch.Size) -> bool:
        """Whether `factor` may draw outcomes, from torch's global random state."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The KL divergence or squared energy distance between outputs ``(N, *event)``, in float64."""


def noise_of(factor: Factor) -> Tensor | None:
    """For a factor that was estimated from drawn outcomes, its ``noise``, ``(N, rank)``.

    With ``g_k = v . column_k``, the variance of ``sum_k g_k^2`` is at most about ``sum_k noise_k g_k^4``.
    """
    return getattr(factor, "noise", None)


@dataclass(frozen=True)
class ExplicitFactor:
    """A factor that is small enough to write out, as ``vectors`` of shape ``(rank, N, *event)``."""

    vectors: Tensor
    noise: Tensor | None = None

    @classmethod
    def of_matrices(cls, matrices: Tensor, like: Tensor) -> Self:
        """Factor positive semidefinite ``(N, C, C)`` matrices into vectors of ``like``'s shape and type."""
        values, vectors = torch.linalg.eigh(to_float64(matrices))
        columns = (vectors * values.clamp_min(0).sqrt()[:, None]).permute(2, 0, 1).flip(0)
        return cls(columns.reshape(len(columns), *like.shape).to(like))

    def columns(self, count: int) -> Iterator[Tensor]:
        return iter(self.vectors[:count].unbind())

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        rest = self.vectors[skip:]
        signs = signs_like(rest.new_empty(rest.shape[:2] + (1,) * (rest.ndim - 2)), generator)
        return (signs * rest).sum(0)

    def signed(self, skip: int) -> Iterator[Tensor]:
        """The vectors to which `probe` gives a sign each."""
        return iter(self.vectors[skip:].unbind())


@dataclass(frozen=True)
class Converted:
    """A factor whose vectors all go through a linear map, as into other coordinates."""

    factor: Factor
    convert: Callable[[Tensor], Tensor]

    @property
    def noise(self) -> Tensor | None:
        return noise_of(self.factor)

    def columns(self, count: int) -> Iterator[Tensor]:
        return map(self.convert, self.factor.columns(count))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        return self.convert(self.factor.probe(skip, generator))


class MappedFactor(ABC):
    """A factor that is known by its products with directions ``(N, rank)``."""

    def __init__(self, output: Tensor, rank: int) -> None:
        self._zeros = partial(output.new_zeros, len(output), rank)

    def columns(self, count: int) -> Iterator[Tensor]:
        for k in range(count):
            axis = self._zeros()
            axis[:, k] = 1
            yield self._apply(axis)

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        signs = signs_like(self._zeros(), generator)
        signs[:, :skip] = 0
        return self._apply(signs)

    @abstractmethod
    def _apply(self, direction: Tensor) -> Tensor:
        """The sum of the columns with these weights."""
