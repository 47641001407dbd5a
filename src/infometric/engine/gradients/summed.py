"""Add up the per-example gradients from several uses of one parameter, such as a tied embedding and head.

The uses must be added before anything is squared, or the cross terms would be lost.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from infometric.engine.gradients.base import DenseGradient, Gradient
from infometric.engine.gradients.lookups import EmbeddingGradient
from infometric.engine.gradients.products import LinearGradient
from infometric.engine.powers import AbsMaxOf


@dataclass(frozen=True)
class GradientSum(Gradient):
    """The sum of gradients of different forms, which is computed only when `dense` is called."""

    parts: tuple[Gradient, ...]

    @property
    def alignment(self) -> int:
        return math.lcm(*(part.alignment for part in self.parts))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    def dense(self, span: slice = slice(None)) -> Tensor:
        # Embeddings come last, because they can add their few rows to a tile without making one.
        first, *others = sorted(self.parts, key=lambda part: isinstance(part, EmbeddingGradient))
        tile = first.dense(span).contiguous()
        for part in others:
            if isinstance(part, EmbeddingGradient):
                part.add_to(tile, span)
            else:
                tile.add_(part.dense(span))
        return tile

    def select(self, examples: slice) -> Self:
        return replace(self, parts=tuple(part.select(examples) for part in self.parts))

    def trimmed(self) -> Self:
        return replace(self, parts=tuple(part.trimmed() for part in self.parts))

    def bound(self, absmax: AbsMaxOf) -> float:
        return sum(part.bound(absmax) for part in self.parts)

    def times_power_of_two(self, exponent: int) -> Self:
        return replace(self, parts=tuple(part.times_power_of_two(exponent) for part in self.parts))


def sum_gradients(uses: list[Gradient]) -> Gradient:
    """The sum of the gradients from one parameter's uses, in the most compact form that represents it."""
    if len(uses) == 1:
        return uses[0]

    for use in uses:
        merged = use.merge(uses)
        if merged is not None:
            return merged

    linear = [use for use in uses if isinstance(use, LinearGradient)]
    if len(linear) == len(uses) and len(set(map(_concatenation_key, linear))) == 1:
        # A linear map that is applied several times is one map applied to all those inputs. Dimension 3 has
        # the positions: the vectors that the map is applied to in one example.
        grad_output = torch.cat([use.grad_output for use in linear], dim=3)
        input = torch.cat([use.input for use in linear], dim=3)
        return replace(linear[0], grad_output=grad_output, input=input)

    if all(isinstance(use, DenseGradient) for use in uses):
        return DenseGradient(GradientSum(tuple(uses)).dense())
    return GradientSum(tuple(uses))


def _concatenation_key(gradient: LinearGradient) -> Hashable:
    """What must be equal in linear gradients for their positions to be concatenated."""
    _, _, groups, _, out_features = gradient.grad_output.shape
    _, _, input_groups, _, in_features = gradient.input.shape
    sizes = (groups, out_features, input_groups, in_features)
    return gradient.transposed, gradient.in_float16, gradient.grad_output.dtype, sizes
