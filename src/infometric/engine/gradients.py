"""Per-example gradients of one parameter, in the compact forms that they arise in.

Each form stands for a tensor ``(K, B, size)``: K directions, B examples, and the parameter flat.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.memory import tile_size
from infometric.core.numerics import shifted
from infometric.core.sums import RunningSum
from infometric.engine.powers import Powers, Squared


class Gradient(ABC):
    """Per-example gradients of one parameter."""

    @property
    @abstractmethod
    def grain(self) -> int:
        """What the ends of a span given to `dense` must be multiples of."""

    @property
    def patch_size(self) -> int:
        """About how many numbers `dense` needs on the way, for each example."""
        return 0

    @property
    def tensors(self) -> list[Tensor]:
        """The floating-point tensors that it is made of, one of shape ``(K, B, ...)`` first."""
        return [part for part in vars(self).values() if isinstance(part, Tensor) and part.is_floating_point()]

    @abstractmethod
    def dense(self, span: slice = slice(None)) -> Tensor:
        """A span of the flat gradients as a new tensor, ``(K, B, length)``."""

    @abstractmethod
    def select(self, examples: slice) -> Self:
        """Some of the examples."""

    @abstractmethod
    def bound(self, peak: Callable[[Tensor], float]) -> float:
        """An upper bound on every entry's magnitude, given the largest magnitude in each of `tensors`."""

    @abstractmethod
    def shifted(self, exponent: int) -> Self:
        """The gradients times ``2**exponent``."""

    def add_powers(self, powers: Powers, squares: RunningSum, fourths: RunningSum | None) -> None:
        """Add their powers to flat sums, in units that they fit. A form with a cheaper way overrides this."""
        for examples, span, tile in self.shifted(-squares.exponent // 2).tiles(squares.head):
            own = None if fourths is None else fourths.head[span]
            powers.add_tile(tile.to(squares.head), examples, squares.head[span], own)

    def tiles(self, like: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Write them out in tiles that fit the cache: ranges of examples and of entries, and their values.

        ``like`` is a flat tensor of the parameter's size, on the device of the work.
        """
        (directions, examples), room, size = self.tensors[0].shape[:2], tile_size(like.device), len(like)
        spans = math.ceil(size * directions / room)
        width = math.ceil(size / spans / self.grain) * self.grain
        height = max(1, room // (directions * width + self.patch_size // 4))
        parts = [
            (rows := slice(first, first + height), self.select(rows)) for first in range(0, examples, height)
        ]
        for start in range(0, size, width):
            span = slice(start, start + width)
            for rows, part in parts:
                yield rows, span, part.dense(span)


@dataclass(frozen=True)
class Explicit(Gradient):
    """Gradients written out as ``values`` of shape ``(K, B, size)``."""

    values: Tensor
    grain = 1

    def dense(self, span: slice = slice(None)) -> Tensor:
        return self.values[..., span].clone(memory_format=torch.contiguous_format)

    def select(self, examples: slice) -> Self:
        return replace(self, values=self.values[:, examples])

    def bound(self, peak: Callable[[Tensor], float]) -> float:
        return peak(self.values)

    def shifted(self, exponent: int) -> Self:
        return replace(self, values=shifted(self.values, exponent))

    def add_powers(self, powers: Powers, squares: RunningSum, fourths: RunningSum | None) -> None:
        for total, rows, factor in powers.of(self.values).parts(squares, fourths):
            total.add_(rows.sum(0).to(total), alpha=factor)


@dataclass(frozen=True)
class Bilinear(Gradient):
    """The gradients of a linear map's weight.

    Attributes:
        backward: The gradient at the map's output, ``(K, B, ...)``.
        forward: The map's input, ``(1, B, ...)``.
        transposed: Whether the weight has the inputs on its first axis.
    """

    backward: Tensor
    forward: Tensor
    transposed: bool

    def select(self, examples: slice) -> Self:
        return replace(self, backward=self.backward[:, examples], forward=self.forward[:, examples])

    def bound(self, peak: Callable[[Tensor], float]) -> float:
        terms = self.backward.shape[2:].numel() // self.outputs
        return peak(self.backward) * peak(self.forward) * terms

    def shifted(self, exponent: int) -> Self:
        if self.backward.numel() < self.forward.numel():
            return replace(self, backward=shifted(self.backward, exponent))
        return replace(self, forward=shifted(self.forward, exponent))

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of the map's output features."""


@dataclass(frozen=True)
class Product(Bilinear):
    """A sum of outer products over T places, in G separate groups.

    ``backward`` is ``(K, B, G, T, outputs)`` and ``forward`` is ``(1, B, G, T, inputs)``.
    """

    @property
    def outputs(self) -> int:
        return self.backward.shape[2] * self.backward.shape[4]

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The factors behind the weight's rows, and behind its columns."""
        return (self.forward, self.backward) if self.transposed else (self.backward, self.forward)

    @property
    def grain(self) -> int:
        rows, columns = self.sides
        return columns.shape[4] * (1 if rows.shape[2] == 1 else rows.shape[2] * rows.shape[4])

    def dense(self, span: slice = slice(None)) -> Tensor:
        rows, columns = self.sides
        if rows.shape[2] == 1:
            start, stop, _ = span.indices(rows.shape[4] * self.grain)
            rows = rows[..., start // self.grain : stop // self.grain]
        if len(columns) == 1 < len(rows):  # one tall product: broadcasting would copy the columns K times
            tall = rows.permute(1, 2, 0, 4, 3).flatten(2, 3) @ columns[0]
            return torch.unflatten(tall, 2, (len(rows), -1)).movedim(2, 0).flatten(2)
        return (rows.mT @ columns).flatten(2)

    def add_powers(self, powers: Powers, squares: RunningSum, fourths: RunningSum | None) -> None:
        """With one vector per example, the powers of an outer product are outer products of powers."""
        if self.backward.shape[2:4] != (1, 1):
            super().add_powers(powers, squares, fourths)
            return
        inputs, exponent = powers.of_inputs(self.forward)
        inputs, parts = inputs.to(squares.head), powers.of(self.backward).parts(squares, fourths, exponent)
        for order, (total, outputs, factor) in enumerate(parts):
            inputs, outputs = inputs.square_() if order else inputs, outputs.to(total)
            rows, columns = (inputs, outputs) if self.transposed else (outputs, inputs)
            total.view(rows.shape[1], -1).addmm_(rows.T, columns, alpha=factor)


@dataclass(frozen=True)
class Convolution(Bilinear):
    """A `Product` with patches of an image, which are cut out only when they are needed.

    ``backward`` is ``(K, B, N, outputs, *space)`` and ``forward`` is ``(1, B, N, inputs, *space)``,
    for N images per example.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def outputs(self) -> int:
        return self.backward.shape[3]

    @property
    def grain(self) -> int:
        return self.outputs * self.forward.shape[3] // self.groups * math.prod(self.kernel)

    @property
    def patch_size(self) -> int:
        images = self.backward if self.transposed else self.forward
        return images[:, 0].numel() * math.prod(self.kernel) // math.prod(self.stride)

    def dense(self, span: slice = slice(None)) -> Tensor:
        return self.product().dense()

    def product(self) -> Product:
        """The same gradients, with the patches written out."""
        if self.transposed:
            patches = self._patches(self.backward, self.forward.shape[4:])
            return Product(patches, self._grouped(self.forward), transposed=True)
        patches = self._patches(self.forward, self.backward.shape[4:])
        return Product(self._grouped(self.backward), patches, transposed=False)

    def _patches(self, images: Tensor, places: torch.Size) -> Tensor:
        if any(self.padding):
            images = pad(images, [side for width in reversed(self.padding) for side in (width, width)])
        steps = images.stride()[4:]
        taps = tuple(step * gap for step, gap in zip(steps, self.dilation, strict=True))
        hops = tuple(step * hop for step, hop in zip(steps, self.stride, strict=True))
        size, stride = images.shape[:4] + self.kernel + places, images.stride()[:4] + taps + hops
        return self._grouped(images.as_strided(size, stride).flatten(3, 3 + len(self.kernel)))

    def _grouped(self, images: Tensor) -> Tensor:
        """``(K, B, N, channels, *space)`` as ``(K, B, G, T, channels / G)``."""
        return torch.unflatten(images.movedim(2, 3).flatten(3), 2, (self.groups, -1)).mT


@dataclass(frozen=True)
class Lookup(Gradient):
    """An embedding's gradients: ``values (K, B, T, width)`` added to rows ``index (B, T)`` of a table."""

    values: Tensor
    index: Tensor
    rows: int

    @property
    def grain(self) -> int:
        return self.values.shape[-1]

    def dense(self, span: slice = slice(None)) -> Tensor:
        start, stop, _ = span.indices(self.rows * self.grain)
        return self.add_to(self.values.new_zeros(*self.values.shape[:2], stop - start), span)

    def add_to(self, tile: Tensor, span: slice) -> Tensor:
        """Add a span of the gradients to a contiguous ``tile`` of the others'."""
        height = tile.shape[-1] // self.grain
        rows = self.index - (span.start or 0) // self.grain
        inside = (rows >= 0) & (rows < height)
        # Rows outside the span add zeros to one inside: dropping them would wait for the device.
        rows = rows * inside + height * torch.arange(len(rows), device=rows.device)[:, None]
        values = (self.values * inside[..., None]).flatten(1, 2)
        tile.view(len(tile), -1, self.grain).index_add_(1, rows.flatten(), values)
        return tile

    def add_powers(self, powers: Powers, squares: RunningSum, fourths: RunningSum | None) -> None:
        """Touch only the rows that occur."""
        lookup = self._coalesced()
        squared = Squared(lookup.values.flatten(2), self.bound(powers.peak), powers.noise)
        for total, rows, factor in squared.parts(squares, fourths):
            index, rows = lookup.index.flatten().to(total.device), rows.view(-1, self.grain).to(total)
            total.view(self.rows, -1).index_add_(0, index, rows, alpha=factor)

    def _coalesced(self) -> Self:
        """The same gradients, in which a row's later occurrences within an example are zero."""
        index, order = self.index.contiguous().sort(-1)
        first = torch.empty_like(order).scatter_(-1, order, torch.searchsorted(index, index))
        first += index.shape[1] * torch.arange(len(index), device=index.device)[:, None]
        values = self.values.flatten(1, 2)
        summed = torch.zeros_like(values).index_add_(1, first.flatten(), values)
        return replace(self, values=summed.view(self.values.shape), index=index)

    def select(self, examples: slice) -> Self:
        return replace(self, values=self.values[:, examples], index=self.index[examples])

    def bound(self, peak: Callable[[Tensor], float]) -> float:
        return peak(self.values) * self.index.shape[1]

    def shifted(self, exponent: int) -> Self:
        return replace(self, values=shifted(self.values, exponent))


@dataclass(frozen=True)
class Sum(Gradient):
    """The gradients from several uses of one parameter, which add up before anything is squared."""

    parts: tuple[Gradient, ...]

    @property
    def grain(self) -> int:
        return math.lcm(*(part.grain for part in self.parts))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]

    def dense(self, span: slice = slice(None)) -> Tensor:
        first, *others = sorted(self.parts, key=lambda part: isinstance(part, Lookup))
        tile = first.dense(span).contiguous()
        for part in others:
            tile = part.add_to(tile, span) if isinstance(part, Lookup) else tile.add_(part.dense(span))
        return tile

    def select(self, examples: slice) -> Self:
        return replace(self, parts=tuple(part.select(examples) for part in self.parts))

    def bound(self, peak: Callable[[Tensor], float]) -> float:
        return sum(part.bound(peak) for part in self.parts)

    def shifted(self, exponent: int) -> Self:
        return replace(self, parts=tuple(part.shifted(exponent) for part in self.parts))


def add_up(uses: list[Gradient]) -> Gradient:
    """One parameter's gradients from those of its uses, in the most compact form that holds them."""
    if len(uses) == 1:
        return uses[0]
    products = [use for use in uses if isinstance(use, Product)]
    forms = {(p.transposed, p.backward.shape[2::2], p.forward.shape[2::2]) for p in products}
    if len(products) == len(uses) and len(forms) == 1:  # a map applied again is one over more places
        backward, forward = [p.backward for p in products], [p.forward for p in products]
        return Product(torch.cat(backward, 3), torch.cat(forward, 3), products[0].transposed)
    if all(isinstance(use, Explicit) for use in uses):
        return Explicit(Sum(tuple(uses)).dense())
    return Sum(tuple(uses))
