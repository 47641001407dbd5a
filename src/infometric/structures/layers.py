"""Recognise linear maps and their biases in per-example gradients, and sum the products of their sides."""

import json
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import peak
from infometric.engine.gradients import Convolution, Gradient, Product, Sum, add_up

SAMPLE = slice(0, 2)  # the examples of a term by which its gradients are recognised

_PANEL = 192  # rows of a symmetric matrix to fill at once; the part below them is skipped


class Layer(NamedTuple):
    """A linear map in G groups, as one term shows it.

    Attributes:
        names: Its weight and, if that has one, its bias.
        transposed: Whether the weight has the inputs on its first axis.
        groups: G.
        outputs: The features that one group writes.
        inputs: Those that it reads, and one more for a bias.
    """

    names: tuple[str, ...]
    transposed: bool
    groups: int
    outputs: int
    inputs: int

    @property
    def key(self) -> str:
        """All of it as text, so that the keys of an accumulator's sums are its whole state."""
        return json.dumps(self)


@cache
def layer_from(key: str) -> Layer:
    """The inverse of `Layer.key`."""
    names, *rest = json.loads(key)
    return Layer(tuple(names), *rest)


def layer_of(product: Product, names: tuple[str, ...]) -> Layer:
    """The layer with these parameters, whose weight has the gradients ``product``."""
    groups, _, outputs = product.backward.shape[2:]
    return Layer(names, product.transposed, groups, outputs, product.forward.shape[4] + len(names) - 1)


def as_product(gradient: Gradient) -> Product | None:
    """The gradients as those of one linear map, if they are."""
    if isinstance(gradient, Convolution):
        return gradient.product()
    if isinstance(gradient, Sum):
        parts = [as_product(part) for part in gradient.parts]
        if not all(parts):
            return None
        gradient = add_up([part for part in parts if part])
    return gradient if isinstance(gradient, Product) else None


def is_bias(candidate: Gradient | None, sample: Product) -> bool:
    """Whether a parameter is added to a map's output, and used nowhere else. Its name would not tell."""
    if candidate is None:
        return False
    found, expected = candidate.select(SAMPLE).dense(), sample.backward.sum(3).flatten(2)
    if found.shape != expected.shape:
        return False
    return bool(
        peak(found.to(expected) - expected) <= 1e-5 * sample.backward.shape[3] * peak(sample.backward)
    )


def convolutions(gradient: Gradient) -> list[Convolution]:
    """The uses that are convolutions."""
    parts = gradient.parts if isinstance(gradient, Sum) else (gradient,)
    return [part for part in parts if isinstance(part, Convolution)]


def products(gradient: Gradient, examples: int) -> Iterator[tuple[slice, Product]]:
    """Ranges of examples with their gradients, so few that the patches of a convolution stay small."""
    step = examples
    if found := convolutions(gradient):
        step = max(1, 4 * tile_size(found[0].forward.device) // sum(part.patch_size for part in found))
    for start in range(0, examples, step):
        product = as_product(gradient.select(span := slice(start, min(start + step, examples))))
        assert product is not None
        yield span, product


def as_table(side: Tensor) -> Tensor:
    """``(K, B, G, T, features)`` as ``(G, rows, features)``, by a copy that keeps the order in memory."""
    if side.stride(4) == 1:
        return side.movedim(2, 0).flatten(1, 3)
    return side.movedim((2, 4), (0, 1)).flatten(2).mT


def add_gram(total: Tensor, table: Tensor) -> None:
    """Add ``table^T table`` to the upper part of ``total``. A larger one implies a column of ones."""
    table, width = table.to(total), table.shape[2]
    if total.shape[2] > width:
        total[:, :width, width] += table.sum(1)
        total[:, width, width] += table.shape[1]
    for start in range(0, width, _PANEL):
        stop = min(start + _PANEL, width)
        target, left, right = total[:, start:stop, start:width], table[..., start:stop].mT, table[..., start:]
        if len(total) == 1:  # the batched product would copy a target that is not contiguous
            target[0].addmm_(left[0], right[0])
        else:
            target.baddbmm_(left, right)


def mirrored_(total: Tensor) -> Tensor:
    """Complete, in place, the symmetric matrices that `add_gram` filled."""
    for start in range(0, total.shape[2], _PANEL):
        own, below = slice(start, start + _PANEL), slice(start + _PANEL, None)
        corner = total[:, own, own]
        corner.copy_(corner.triu() + corner.triu(1).mT)
        total[:, below, own] = total[:, own, below].mT
    return total
