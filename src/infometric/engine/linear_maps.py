"""Recognise linear maps and their biases from per-example gradients, for KFAC and EKFAC.

Module types and parameter names cannot tell: a weight may be tied, used through ``F.linear``, or paired with
a "bias" that is added somewhere else. The form of its gradients can: see `engine.gradients`.

In the shapes, K vectors are backpropagated for each of B examples. A map has G groups, and is applied at T
positions, such as tokens or pixels.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.memory import tile_size
from infometric.core.numerics import absmax, upcast
from infometric.core.transfer import to_host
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
    """A linear map that can be given Kronecker factors.

    Attributes:
        names: The name of its weight, and then that of its bias, if it has one.
        transposed: Whether the weight has the inputs on its first axis.
        groups: The number of separate matrices, such as a convolution's groups or a layer's experts.
        outputs: The number of features that one group writes.
        inputs: The number of features that one group reads, plus one for a bias.
    """

    names: tuple[str, ...]
    transposed: bool
    groups: int
    outputs: int
    inputs: int

    @property
    def key(self) -> str:
        """All fields as text. The keys of the map's running sums contain it, so checkpoints do too."""
        return joint_key((self,))

    @property
    def has_bias(self) -> bool:
        """Whether the last input feature is the constant one of a bias."""
        return len(self.names) > 1

    def with_bias(self, name: str) -> "LinearMap":
        """The same map, with a bias."""
        return LinearMap((*self.names, name), self.transposed, self.groups, self.outputs, self.inputs + 1)


@cache
def joint_key(layers: tuple[LinearMap, ...]) -> str:
    """The key of a sum that several maps share. For a single map, it is its `LinearMap.key`."""
    return ",".join(json.dumps(layer) for layer in layers)


@cache
def linear_maps_from_key(key: str) -> tuple[LinearMap, ...]:
    """The inverse of `joint_key`."""
    return tuple(LinearMap(tuple(names), *fields) for names, *fields in json.loads(f"[{key}]"))


def linear_map_of(gradient: Gradient, names: tuple[str, ...]) -> LinearMap | None:
    """The map with the weight and bias ``names``; None if the weight is not used as one linear map."""
    biases = len(names) - 1
    if isinstance(gradient, RoutedGradient):  # such as a layer of experts
        outputs = gradient.grad_output.shape[2]
        inputs = gradient.input.shape[1]
        return LinearMap(names, gradient.transposed, gradient.matrices, outputs, inputs + biases)

    sample = linear_for_shapes(gradient)
    if sample is None:
        return None
    _, _, groups, _, outputs = sample.grad_output.shape
    inputs = sample.input.shape[4]
    return LinearMap(names, sample.transposed, groups, outputs, inputs + biases)


def linear_for_shapes(gradient: Gradient) -> LinearGradient | None:
    """A `LinearGradient` to read the map's shapes from, without unfolding a whole batch of images."""
    if isinstance(gradient, LinearGradient):
        return gradient
    return _as_linear(gradient.select(slice(0, 1)))


def linear_slices(gradient: Gradient, examples: int) -> Iterator[tuple[slice, LinearGradient]]:
    """Ranges of examples with their gradients, short enough that a convolution's patches stay small."""
    if isinstance(gradient, LinearGradient):
        yield slice(0, examples), gradient
        return

    step = examples
    if convolutions := convolution_uses(gradient):
        patch_size = sum(use.patch_size for use in convolutions)
        step = max(1, 4 * tile_size(convolutions[0].input.device) // patch_size)
    for start in range(0, examples, step):
        span = slice(start, min(start + step, examples))
        linear = _as_linear(gradient.select(span))
        assert linear is not None
        yield span, linear


def convolution_uses(gradient: Gradient) -> list[ConvGradient]:
    """The gradients from those uses of a weight that are convolutions."""
    return [use for use in _factored_uses(gradient) if isinstance(use, ConvGradient)]


def flatten_to_rows(factor: Tensor) -> Tensor:
    """Reshape ``(K, B, G, T, features)`` to ``(G, K * B * T, features)``."""
    # The branches give the same values. If flatten has to copy, each avoids a transposition in memory.
    if factor.stride(4) == 1:
        return factor.movedim(2, 0).flatten(1, 3)
    return factor.movedim((2, 4), (0, 1)).flatten(2).mT


def is_half_precision(output_dtype: torch.dtype, gradients: Iterable[Gradient]) -> bool:
    """Whether a model computes in half precision, judging by its output and by its linear maps' gradients.

    Some of such a model's factors arrive in float32: a convolution's, and any that were scaled out of
    float16's range. They have no more digits than TF32, and so can be multiplied in that.
    """
    linear = (gradient for gradient in gradients if isinstance(gradient, LinearGradient))
    return output_dtype.itemsize == 2 or any(use.in_float16 or use.input.itemsize == 2 for use in linear)


def find_biases(
    candidates: Mapping[str, list[str]], gradients: Mapping[str, Gradient]
) -> set[tuple[str, str]]:
    """The pairs of a weight and a candidate that is added to that map's output, and used nowhere else.

    The gradient of such a bias is the map's output gradient, summed over the positions. All examples are
    compared, since a masked one has only zero gradients, which always match. The comparisons share one host
    synchronisation.

    Args:
        candidates: For each weight's name, the names of the parameters that could be its bias.
        gradients: The gradients of all these parameters.
    """
    pairs = set()
    matches = {}
    for weight, biases in candidates.items():
        for bias in biases:
            gradient = gradients[bias]
            if _is_summed_from(gradient, gradients[weight]):
                pairs.add((weight, bias))
                continue

            expected, summands = _bias_gradient(gradients[weight])
            actual = gradient.values if isinstance(gradient, DenseGradient) else gradient.dense()
            if actual.shape != expected.shape:
                continue
            same_start = actual.data_ptr() == expected.data_ptr()
            if same_start and actual.is_contiguous() and expected.is_contiguous():  # the very same memory
                pairs.add((weight, bias))
                continue

            # A sum may cancel down to rounding, as that of attention's key bias does. So the tolerance is
            # relative to the summands.
            scale = sum(upcast(absmax(values)) * count for values, count in summands)
            matches[weight, bias] = absmax(actual.to(expected) - expected) <= 1e-5 * scale

    is_match = to_host(list(matches.values()))
    pairs.update(compress(matches.keys(), is_match))
    return pairs


def _as_linear(gradient: Gradient) -> LinearGradient | None:
    """A weight's gradients as those of a single linear map, if all its uses amount to one."""
    if isinstance(gradient, ConvGradient):
        return gradient.to_linear()
    if isinstance(gradient, GradientSum):
        uses: list[Gradient] = []
        for part in gradient.parts:
            linear = _as_linear(part)
            if linear is None:
                return None
            uses.append(linear)
        gradient = sum_gradients(uses)
    return gradient if isinstance(gradient, LinearGradient) else None


def _is_summed_from(bias: Gradient, weight: Gradient) -> bool:
    """Whether ``bias`` is on record as the sum of the weight's ``grad_output``, and needs no comparing."""
    if not (isinstance(weight, LinearGradient) and isinstance(bias, DenseGradient)):
        return False
    groups = weight.grad_output.shape[2]
    return groups == 1 and bias.sum_of == view_key(weight.grad_output[:, :, 0])


def _bias_gradient(weight: Gradient) -> tuple[Tensor, list[tuple[Tensor, int]]]:
    """The gradients ``(K, B, outputs)`` that a bias of the weight's map would have.

    Also returns the tensors that they are summed from, each with the number of summands per element.
    """
    if isinstance(weight, RoutedGradient):
        return weight.bias_gradients(), [(weight.grad_output, weight.max_rows)]

    sums = []
    summands = []
    for use in _factored_uses(weight):
        grad_output = upcast(use.grad_output)
        # Its shape is (K, B, G, T, outputs), or for a convolution (K, B, images, channels, *spatial).
        position_axes = [3] if isinstance(use, LinearGradient) else [2, *range(4, grad_output.ndim)]
        axes_to_sum = [axis for axis in position_axes if grad_output.shape[axis] != 1]
        summed = grad_output.sum(axes_to_sum) if axes_to_sum else grad_output
        sums.append(summed.flatten(2))
        summands.append((use.grad_output, grad_output.numel() // summed.numel()))
    return sum(sums[1:], sums[0]), summands


def _factored_uses(gradient: Gradient) -> list[FactoredGradient]:
    """The gradients from those uses of a weight that are linear maps or convolutions."""
    uses = gradient.parts if isinstance(gradient, GradientSum) else (gradient,)
    return [use for use in uses if isinstance(use, FactoredGradient)]
