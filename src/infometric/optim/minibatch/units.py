"""Find the units of a regression's targets, which the optimizer never sees.

To standardise the targets is to shift and scale the *heads*: the linear maps that give the model's outputs.
So the same is done here, from the heads' gradients. For a predicted mean, that gradient is about
``c * residual (x) inputs`` times the metric. ``c`` depends on how the loss is written: it is 1 for a sum of
half squares, and 2 / T for a mean of T squares.

If the targets are far from standard, training opens with a few steps that move only the heads. They remove a
large offset, shrink outputs that dwarf the targets, and bring a predicted spread near the residuals'. The
size of what is left is a head's *unit*. It multiplies the head's reach, and grows with the outputs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import HeteroscedasticGaussian
from infometric.optim.minibatch.eigenbasis import Layer
from infometric.optim.minibatch.heads import HeadRows, as_matrix, has_fixed_std, means_of
from infometric.optim.minibatch.sampling import Sample

_MAX_ROWS = 1024
_LARGE_OFFSET = 1.0  # over the residual's visible spread
_ALIGNED = 0.8  # the cosine between outputs and residuals at which the targets hardly show
_SHRINK = 0.25
_LARGEST_FACTOR = 2.0  # the c of PyTorch's squared error
_HEAD_REACH = 0.6  # a regression's head does better with shorter steps than other layers
_WRONG_STD = 3.0  # a predicted standard deviation is reset if it is off by more than this factor


@dataclass
class _Unit:
    """What is known of the targets of one head. The fields' names are keys of a saved state.

    Attributes:
        means: The head's rows that predict means.
        size: The unit, as the opening found it.
        residual: A lower bound on the residuals' spread at that time.
        has_shrunk: Whether the head's outputs have been too large.
        factor: The estimate of ``c`` with which an offset is removed.
        last_offset: The offset times ``c``, if the last step has shifted the head.
        has_overshot: Whether a shift has gone far past the offset.
    """

    means: list[int]
    size: float = 1.0
    residual: float = 0.0
    has_shrunk: bool = False
    factor: float = _LARGEST_FACTOR
    last_offset: list[float] | None = None
    has_overshot: bool = False


class _Head:
    """The rows of a head that predict means, on one batch.

    Attributes:
        weight: A copy of those rows of the weight, ``(rows, inputs)``.
        mean: The mean input; zero without a bias.
        inputs: The inputs less that mean, scaled so that their Gram matrix is their covariance.
        spread: The standard deviation of the rows' outputs.
    """

    def __init__(
        self, layer: Layer, sample: Sample, parameters: Mapping[str, Tensor], rows: list[int]
    ) -> None:
        self._map = layer.map
        self._parameters = [parameters[name] for name in layer.map.names]
        self._rows = rows

        self.inputs = sample.rows[layer.map].inputs
        self.mean = torch.zeros_like(self.inputs[0])
        if layer.map.has_bias:
            ones = self.inputs[:, -1]
            self.mean = ones @ self.inputs[:, :-1]
            self.inputs = self.inputs[:, :-1] - ones.outer(self.mean)
        self.weight = as_matrix(self._parameters[0], layer.map).to(self.inputs)[rows]
        self.spread = float((self.inputs @ self.weight.T).norm()) / math.sqrt(len(rows))

    def shift(self, change: Tensor) -> None:
        """Add to the bias."""
        bias = self._parameters[1]
        bias.view(-1)[self._rows] += change.to(bias)

    def shrink(self) -> None:
        """Shrink the outputs towards their mean."""
        weight = self._parameters[0]
        matrix = as_matrix(weight, self._map).clone()
        matrix[self._rows] *= _SHRINK
        weight.copy_((matrix.T if self._map.transposed else matrix).reshape_as(weight))
        if self._map.has_bias:
            self.shift((1 - _SHRINK) * self.weight @ self.mean)


class Units:
    """The units of all heads. Without heads, as for a family that is not Gaussian, it does nothing."""

    def __init__(self, family: Family, parameters: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self._family = family
        self._parameters = parameters
        self._units = {name: _Unit(**fields) for name, fields in state.items()}

    def state_dict(self) -> dict[str, Any]:
        """What the constructor takes as ``state``."""
        return {name: asdict(unit) for name, unit in self._units.items()}

    def open(self, layers: Iterable[Layer], sample: Sample, positions: float) -> bool:
        """Move the heads if their gradients show the need, and otherwise settle their units.

        Args:
            layers: The layers that may move, each with its gradient in its matrix.
            sample: A sample on the gradient's batch.
            positions: How many positions the loss may be a mean over.

        Returns:
            Whether a head has moved.
        """
        heads = {layer: rows for layer in layers if (rows := sample.heads.get(layer.map.names[0]))}
        means = {layer: rows.means for layer, rows in heads.items() if rows.means}
        moved = [self._adjust(layer, sample, rows, positions) for layer, rows in means.items()]
        return any(moved) or self._reset_std(heads, sample)

    def follow(self, layers: Iterable[Layer], sample: Sample, is_warm: bool) -> float:
        """Give the heads among some layers their units of today, and return the largest."""
        sizes = []
        for layer in layers:
            if unit := self._units.get(layer.map.names[0]):
                if is_warm and unit.size > 1:  # an outlier in the first batch may have set it
                    unit.size = max(unit.size / 4, 1.0)
                size = max(unit.size, self._predicted_std(sample) / _WRONG_STD)
                if layer.map in sample.rows:
                    size = max(size, _Head(layer, sample, self._parameters, unit.means).spread)
                layer.units[unit.means] = _HEAD_REACH * size
                sizes.append(size)
        return max(sizes, default=1.0)

    def divergence_unit(self, sample: Sample, unit: float) -> float:
        """The factor by which the targets' units and a fixed standard deviation scale the KL divergence."""
        variance = max(unit**2, float(means_of(sample.outputs, self._family).var(correction=0)))
        return variance * float(self._family.trace(sample.outputs).mean())

    def _adjust(self, layer: Layer, sample: Sample, rows: list[int], positions: float) -> bool:
        """`open` for the rows of one head that predict means."""
        unit = self._units.setdefault(layer.map.names[0], _Unit(rows))
        head = _Head(layer, sample, self._parameters, rows)
        information = sample.rows[layer.map].outputs[:, rows].square().sum(0).mean()
        if not information or not head.inputs.any():
            return False

        # Times c, the residual's mean and its covariance with the inputs.
        gradient = layer.matrix[rows] / information
        offset = gradient[:, -1] * layer.map.has_bias
        covariance = gradient[:, : len(head.mean)] - offset.outer(head.mean)

        if offset.norm() > _LARGE_OFFSET * covariance.norm() / head.inputs.norm():
            head.shift(-_newton_step(unit, offset))
            return True
        unit.last_offset = None

        residual = _explained(covariance, head.inputs)
        overlap = float((covariance * head.weight).sum()) / len(rows)  # of the outputs and the residual
        if overlap > max(_ALIGNED * head.spread * residual, head.spread**2 / (2 * positions)):
            head.shrink()
            unit.has_shrunk = True
            return True

        # Keep a unit of 1 if any c allows it. Otherwise take the middle between a sum's and a mean's.
        unit.residual = residual / _LARGEST_FACTOR
        least = max(unit.residual, head.spread)
        most = max(2 * residual * positions, head.spread)
        is_standard = (least <= 1 <= most and not unit.has_shrunk) or not least
        unit.size = 1.0 if is_standard else max(unit.residual * math.sqrt(positions), head.spread)
        return False

    def _reset_std(self, heads: Mapping[Layer, HeadRows], sample: Sample) -> bool:
        """Shift the predicted log standard deviations, if they are far from the residuals'."""
        std = self._predicted_std(sample)
        units = self._units.values()
        if not std or not units:
            return False

        wanted = max(unit.residual for unit in units)
        if wanted < _WRONG_STD * std:
            wanted = max(unit.size if unit.has_shrunk else std for unit in units)
            if wanted > std / _WRONG_STD:
                return False

        shifted = [(layer.map, rows.log_stds) for layer, rows in heads.items() if layer.map.has_bias]
        for linear, rows in shifted:
            self._parameters[linear.names[1]].view(-1)[rows] += math.log(wanted / std)
        return any(rows for _, rows in shifted)

    def _predicted_std(self, sample: Sample) -> float:
        """The typical standard deviation that the model predicts; zero if it predicts none."""
        if isinstance(self._family, HeteroscedasticGaussian) and not has_fixed_std(self._family):
            return float(sample.outputs[:, 1].mean().exp())
        return 0.0


def _newton_step(unit: _Unit, offset: Tensor) -> Tensor:
    """The true offset, with ``c`` measured by how much of it the last shift removed."""
    if unit.last_offset is not None:
        last = offset.new_tensor(unit.last_offset)
        removed = float((last - offset) @ last / (last @ last))
        # The gradient of an absolute error, or of CRPS, shows only the side. Then this is a bisection.
        unit.factor *= max(removed, 1 if unit.has_overshot else 1 / 8)
        unit.has_overshot |= removed > 1.5
    unit.last_offset = offset.tolist()
    return offset / unit.factor


def _explained(covariance: Tensor, inputs: Tensor) -> float:
    """The standard deviation of the part of the residual that the inputs could explain, times ``c``."""
    some = inputs[:_MAX_ROWS] * (len(inputs) / min(len(inputs), _MAX_ROWS)) ** 0.5
    _, roots, vectors = torch.linalg.svd(some, full_matrices=False)
    variances = roots.square()
    whitened = covariance @ vectors.T / (variances + 0.01 * variances.mean() + 1e-30).sqrt()
    return float(whitened.norm()) / math.sqrt(len(covariance))
