"""Add up the per-example gradients from several uses of one parameter."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from infometric.engine.gradients.base import DenseGradient, Gradient, Peak
from infometric.engine.gradients.lookups import EmbeddingGradient
from infometric.engine.gradients.products import LinearGradient


@dataclass(frozen=True)
class GradientSum(Gradient):
    """The gradients from several uses of one parameter, which add up before anything is squared."""

    parts: tuple[Gradient, ...]

    @property
    def alignment(self) -> int:
        return math.lcm(*(part.alignment for part in self.parts))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]

    def dense(self, span: slice = slice(None)) -> Tensor:
        first, *others = sorted(self.parts, key=lambda part: isinstance(part, EmbeddingGradient))
        tile = first.dense(span).contiguous()
        for part in others:
            tile = (
                part.add_to(tile, span)
                if isinstance(part, EmbeddingGradient)
                else tile.add_(part.dense(span))
            )
        return tile

    def select(self, examples: slice) -> Self:
        return replace(self, parts=tuple(part.select(examples) for part in self.parts))

    def bound(self, peak: Peak) -> float:
        return sum(part.bound(peak) for part in self.parts)

    def shifted(self, exponent: int) -> Self:
        return replace(self, parts=tuple(part.shifted(exponent) for part in self.parts))


def sum_gradients(uses: list[Gradient]) -> Gradient:
    """One parameter's gradients from those of its uses, in the most compact form that holds them."""
    if len(uses) == 1:
        return uses[0]
    for use in uses:
        if (joined := use.join(uses)) is not None:
            return joined
    products = [use for use in uses if isinstance(use, LinearGradient)]
    forms = {
        (p.transposed, p.in_float16, p.backward.dtype, p.backward.shape[2::2], p.forward.shape[2::2])
        for p in products
    }
    if len(products) == len(uses) and len(forms) == 1:  # a map applied again is one over more places
        backward, forward = [p.backward for p in products], [p.forward for p in products]
        return replace(products[0], backward=torch.cat(backward, 3), forward=torch.cat(forward, 3))
    if all(isinstance(use, DenseGradient) for use in uses):
        return DenseGradient(GradientSum(tuple(uses)).dense())
    return GradientSum(tuple(uses))
