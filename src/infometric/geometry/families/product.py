"""The geometry of independent distributions whose outputs are concatenated in one row.

Their joint information is block diagonal, and their divergences add up. This serves a model with several
heads, and ``torch.distributions.Independent``.

A `Geometry` gives that information as a `Factor`: vectors, the *columns*, whose outer products sum to it.
`infometric.geometry.factors` defines both, with their ``rank``, ``probe`` and ``noise``.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.geometry.factors import Factor, Geometry, noise_of

G_co = TypeVar("G_co", bound=Geometry, covariant=True)


@dataclass(frozen=True)
class Marginal(Generic[G_co]):
    """A stretch of the row that holds one or more independent distributions of the same family.

    Attributes:
        geometry: The geometry of one such distribution.
        event: The shape of one distribution's output.
        copies: The number of distributions. Each has its own parameters.
        shape: The axes along which a head's copies lay in the model's output.
    """

    geometry: G_co
    event: torch.Size
    copies: int = 1
    shape: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The number of elements that it takes up in the row."""
        return self.copies * self.event.numel()

    @property
    def rank_per_copy(self) -> int:
        return self.geometry.rank(self.event)


@dataclass(frozen=True)
class ProductGeometry(Generic[G_co]):
    """The geometry of rows ``(N, width)`` that hold the outputs of the ``marginals``, one after another.

    Any elements after those are constants.
    """

    marginals: Sequence[Marginal[G_co]]

    def split(self, rows: Tensor) -> Iterator[tuple[Marginal[G_co], Tensor]]:
        """Yield each marginal with its outputs, ``(N * copies, *event)``."""
        start = 0
        for marginal in self.marginals:
            end = start + marginal.width
            yield marginal, rows[:, start:end].reshape(len(rows) * marginal.copies, *marginal.event)
            start = end

    def rank(self, event: torch.Size) -> int:
        return sum(marginal.copies * marginal.rank_per_copy for marginal in self.marginals)

    def is_sampled(self, event: torch.Size) -> bool:
        return any(marginal.geometry.is_sampled(marginal.event) for marginal in self.marginals)

    def factor(self, output: Tensor) -> Factor:
        factors = []
        start = 0
        for marginal, marginal_output in self.split(output):
            if marginal.rank_per_copy:
                factor = marginal.geometry.factor(marginal_output)
                factors.append(_MarginalFactor(factor, marginal, start, output.shape))
            start += marginal.width
        return _ProductFactor(factors, output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        divergences = []
        for (marginal, old), (_, new) in zip(self.split(before), self.split(after), strict=True):
            divergences.append(marginal.geometry.divergence(old, new).view(len(before), -1))
        return torch.cat(divergences, 1).sum(1)


class _MarginalFactor:
    """One marginal's factor, with its columns padded by zeros to the width of the whole row.

    The copies' columns are interleaved, so that the largest come first: the first column of every copy,
    then the second of every copy, and so on.

    Args:
        factor: The factor at the marginal's outputs, ``(N * copies, *event)``.
        marginal: The marginal that it belongs to.
        start: The offset of those outputs in the row.
        shape: ``(N, width)`` of the whole rows.
    """

    def __init__(self, factor: Factor, marginal: Marginal[Geometry], start: int, shape: torch.Size) -> None:
        self._row_count, row_width = shape
        self._factor = factor
        self._copies = marginal.copies
        self._rank_per_copy = marginal.rank_per_copy
        self._padding = (start, row_width - start - marginal.width)
        self.rank = self._copies * self._rank_per_copy

    def columns(self, count: int) -> Iterator[Tensor]:
        """Yield the first ``count`` columns, rounded up to the same number for every copy."""
        count_per_copy = min(math.ceil(count / self._copies), self._rank_per_copy)
        for column in self._factor.columns(count_per_copy):
            all_copies = self._by_copy(column)
            for copy in range(self._copies):
                one_copy = torch.zeros_like(all_copies)
                one_copy[:, copy] = all_copies[:, copy]
                yield pad(one_copy.flatten(1), self._padding)

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        # Every copy skips `skip_per_copy` columns, and the first `copies_ahead` copies skip one more.
        skip_per_copy, copies_ahead = divmod(skip, self._copies)
        probes = self._by_copy(self._factor.probe(skip_per_copy, generator))
        if copies_ahead:
            if skip_per_copy + 1 < self._rank_per_copy:
                later_probes = self._by_copy(self._factor.probe(skip_per_copy + 1, generator))
                probes[:, :copies_ahead] = later_probes[:, :copies_ahead]
            else:
                probes[:, :copies_ahead] = 0
        return pad(probes.flatten(1), self._padding)

    @property
    def noise(self) -> Tensor | None:
        noise = noise_of(self._factor)
        if noise is None:
            return None
        return self._by_copy(noise).mT.flatten(1)  # interleaved like the columns

    def _by_copy(self, vectors: Tensor) -> Tensor:
        """Reshape ``(N * copies, ...)`` to ``(N, copies, elements)``."""
        return vectors.reshape(self._row_count, self._copies, -1)


@dataclass(frozen=True)
class _ProductFactor:
    """The factor of the whole rows ``output``: the columns of one marginal after those of another."""

    factors: list[_MarginalFactor]
    output: Tensor

    def columns(self, count: int) -> Iterator[Tensor]:
        for factor in self.factors:
            if count > 0:
                yield from islice(factor.columns(count), count)
            count -= factor.rank

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        total = torch.zeros_like(self.output)
        for factor in self.factors:
            if skip < factor.rank:
                total += factor.probe(max(skip, 0), generator)
            skip -= factor.rank
        return total

    @property
    def noise(self) -> Tensor | None:
        noises = [factor.noise for factor in self.factors]
        if all(noise is None for noise in noises):
            return None

        blocks = []
        for factor, noise in zip(self.factors, noises, strict=True):
            if noise is None:  # an exact marginal beside sampled ones
                noise = self.output.new_zeros(len(self.output), factor.rank)
            blocks.append(noise)
        return torch.cat(blocks, 1)
