"""Recognise linear maps and their biases in per-example gradients."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import absmax, upcast
from infometric.engine.gradients import (
    ConvGradient,
    DenseGradient,
    FactoredGradient,
    Gradient,
    GradientSum,
    LinearGradient,
    RoutedGradient,
    sum_gradients,
)
from infometric.engine.powers import view_key


class LinearMap(NamedTuple):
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
def layer_from(key: str) -> LinearMap:
    """The inverse of `LinearMap.key`."""
    names, *rest = json.loads(key)
    return LinearMap(tuple(names), *rest)


def layer_of(gradient: Gradient, names: tuple[str, ...]) -> LinearMap | None:
    """The layer with these parameters, if its weight's ``gradient`` is that of one linear map."""
    if isinstance(gradient, RoutedGradient):
        sizes = gradient.matrices, gradient.backward.shape[2], gradient.forward.shape[1] + len(names) - 1
        return LinearMap(names, gradient.transposed, *sizes)
    if not (product := sample_of(gradient)):
        return None
    groups, _, outputs = product.backward.shape[2:]
    return LinearMap(names, product.transposed, groups, outputs, product.forward.shape[4] + len(names) - 1)


def as_product(gradient: Gradient) -> LinearGradient | None:
    """The gradients as those of one linear map, if they are."""
    if isinstance(gradient, ConvGradient):
        return gradient.product()
    if isinstance(gradient, GradientSum):
        parts = [as_product(part) for part in gradient.parts]
        if not all(parts):
            return None
        gradient = sum_gradients([part for part in parts if part])
    return gradient if isinstance(gradient, LinearGradient) else None


def sample_of(gradient: Gradient) -> LinearGradient | None:
    """`as_product` for the sake of its shapes, without cutting out the patches of a whole batch."""
    return gradient if isinstance(gradient, LinearGradient) else as_product(gradient.select(slice(0, 1)))


def biases_among(
    candidates: Mapping[str, list[str]], gradients: Mapping[str, Gradient]
) -> set[tuple[str, str]]:
    """The pairs of a weight and a candidate that is added to its map's output, and used nowhere else.

    Their names would not tell. All examples are compared, since a few may be masked, and then any parameter
    would pass. The host waits once for all the answers.
    """
    pairs, verdicts = set(), {}
    for weight, own in candidates.items():
        for name in own:
            if _is_sum_of_outputs(candidate := gradients[name], gradients[weight]):
                pairs.add((weight, name))
                continue
            expected, terms = _at_outputs(gradients[weight])
            found = candidate.values if isinstance(candidate, DenseGradient) else candidate.dense()
            if found.shape != expected.shape:
                continue
            if found.data_ptr() == expected.data_ptr() and found.is_contiguous() and expected.is_contiguous():
                pairs.add((weight, name))
                continue
            # Sums may cancel to rounding, as those of a key's bias do, so the scale is that of their terms.
            scale = sum(upcast(absmax(part)) * count for part, count in terms)
            verdicts[weight, name] = absmax(found.to(expected) - expected) <= 1e-5 * scale
    if verdicts:
        device = next(iter(verdicts.values())).device
        pairs.update(compress(verdicts, torch.stack([v.to(device) for v in verdicts.values()]).tolist()))
    return pairs


def _is_sum_of_outputs(candidate: Gradient, weight: Gradient) -> bool:
    """Whether it was made from the very gradient that the weight has at its outputs."""
    plain = isinstance(weight, LinearGradient) and weight.backward.shape[2] == 1
    return (
        plain
        and isinstance(candidate, DenseGradient)
        and candidate.sum_of == view_key(weight.tensors[0][:, :, 0])
    )


def _at_outputs(weight: Gradient) -> tuple[Tensor, list[tuple[Tensor, int]]]:
    """The gradients ``(K, B, outputs)`` that a bias of the map would have, and what they are sums of."""
    if isinstance(weight, RoutedGradient):
        return weight.at_outputs(), [(weight.backward, weight.depth)]
    sums, terms = [], []
    for use in _uses(weight):
        axes = [3] if isinstance(use, LinearGradient) else [2, *range(4, use.backward.ndim)]
        places, backward = [axis for axis in axes if use.backward.shape[axis] != 1], upcast(use.backward)
        sums.append((backward.sum(places) if places else backward).flatten(2))
        terms.append((use.backward, backward.numel() // sums[-1].numel()))
    return sum(sums[1:], sums[0]), terms


def _uses(gradient: Gradient) -> list[FactoredGradient]:
    parts = gradient.parts if isinstance(gradient, GradientSum) else (gradient,)
    return [part for part in parts if isinstance(part, FactoredGradient)]


def convolutions(gradient: Gradient) -> list[ConvGradient]:
    """The uses that are convolutions."""
    return [use for use in _uses(gradient) if isinstance(use, ConvGradient)]


def products(gradient: Gradient, examples: int) -> Iterator[tuple[slice, LinearGradient]]:
    """Ranges of examples with their gradients, so few that the patches of a convolution stay small."""
    if isinstance(gradient, LinearGradient):
        yield slice(0, examples), gradient
        return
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
