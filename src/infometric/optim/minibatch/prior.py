"""The default regularisation, which begins once the examples come again.

A natural gradient fits noise as readily as signal, so each layer's weights get a Gaussian prior. Its
precision is the one with the most evidence (MacKay, 1992). For N examples and the metric's eigenvalues ``f``,

    precision = (the number of well-determined directions) / |weights|^2
    each direction counts as   f / (f + precision * noise / N)

The prior's gradient joins that of the loss, whose scale is read off the gradient's variance. A classifier
with more parameters than examples overfits by growing sure of itself, which the metric does not show. There
a decay takes the prior's place.

A new model is drawn towards zero, and one that has learnt anything towards the weights that it came with.
"""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infometric.core.compat import foreach_add_, foreach_lerp_
from infometric.core.transfer import to_host
from infometric.geometry.factors import Geometry
from infometric.geometry.families.base import Family
from infometric.optim.minibatch import schedule
from infometric.optim.minibatch.heads import has_classes, has_fixed_std
from infometric.optim.minibatch.layer import Layer
from infometric.optim.minibatch.new_weights import is_new
from infometric.optim.minibatch.sampling import Sample

_MAX_PULL = 0.1  # the prior's gradient, over that of the loss on one batch
_NOISE_SHARE = 0.2  # of the outputs' variation, where the family does not give the noise
_DEEP_FALL = 0.004  # a gradient's variance that falls below this share of its peak shows less noise than that
_ALIKE = 4.0  # the ratio of two rows' units up to which one prior serves both


class DataSizes(NamedTuple):
    """How much data there is.

    Attributes:
        examples: The number in the training set; infinite if none has come again.
        seen: The number in all steps so far.
        batch: The number in one step.
        positions: The number of predictions in an example.
    """

    examples: float
    seen: int
    batch: int
    positions: float


@dataclass
class _Estimates:
    """What the prior has worked out. The fields' names are keys of a saved state.

    Attributes:
        has_started: Whether its centres are chosen.
        variation: The divergence between the outputs of two examples.
        variance: That of an example's gradient, over the metric's trace.
        peak_variance: The largest so far.
        precisions: That of each layer's weight, by its name.
        penalties: The same in the loss's units: the factor by which the weight joins its gradient.
        decay: The decay of all matrices, over a step's length.
    """

    has_started: bool = False
    variation: float = 0.0
    variance: float = 0.0
    peak_variance: float = 0.0
    precisions: dict[str, float] = field(default_factory=dict)
    penalties: dict[str, float] = field(default_factory=dict)
    decay: float = 0.0


class Prior:
    """The prior of all layers, and the decay. ``state`` is the result of `state_dict`, or empty.

    Attributes:
        centres: What each parameter is drawn towards; empty for zero.
    """

    def __init__(
        self, family: Family, geometry: Geometry, parameters: Mapping[str, Tensor], state: Mapping[str, Any]
    ) -> None:
        self._family = family
        self._geometry = geometry
        self._parameters = parameters
        self._estimates = _Estimates(**copy.deepcopy(state.get("estimates", {})))
        self.centres = self._copies(state.get("centres", {}))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state."""
        return {"estimates": asdict(self._estimates), "centres": self._copies(self.centres)}

    def start(self) -> None:
        """On the first call, take the parameters for the centres, unless all matrices are random."""
        if not self._estimates.has_started and not is_new(self._parameters.values()):
            self.centres = self._copies(self._parameters)
        self._estimates.has_started = True

    def learn_from(self, sample: Sample) -> None:
        """Measure how much the outputs differ between examples, unless the family gives the noise."""
        positions = len(sample.outputs)
        if not self._has_known_noise and positions > 1:
            # A single example is compared with its own other half.
            others = sample.outputs.roll(max(positions // max(sample.examples, 2), 1), 0)
            self._estimates.variation = float(self._geometry.divergence(sample.outputs, others).mean())

    def update(self, layers: Sequence[Layer], data: DataSizes) -> None:
        """Take a step of MacKay's iteration, and set the decay. Each layer's matrix holds its gradient."""
        estimates = self._estimates
        norms = [float(norm) for norm in to_host([layer.gradient.norm() for layer in layers])]
        if trace := sum(map(float, to_host([layer.trace for layer in layers]))):
            variance = data.batch * sum(norm**2 for norm in norms) / trace
            estimates.variance = (variance + (estimates.variance or variance)) / 2
            estimates.peak_variance = max(estimates.peak_variance, estimates.variance)

        epochs = data.seen / data.examples
        crowding = sum(parameter.numel() for parameter in self._parameters.values()) / data.examples
        if has_classes(self._family):
            estimates.decay = schedule.decay(epochs, crowding, data.positions)
        share = schedule.prior_share(epochs, crowding, has_classes(self._family))

        estimates.penalties = {}
        if not share or not estimates.variance or not 0 < (noise := self._noise()) < math.inf:
            return
        # The root of the variance is that of the noise, times the loss's scale.
        scale = share * math.sqrt(estimates.variance * noise) / data.examples
        measured = to_host([self._measure(layer, noise / data.examples) for layer in layers])
        for layer, norm, numbers in zip(layers, norms, measured, strict=True):
            determined, length, range_of_units = numbers.tolist()
            if determined > 0 and length > 0 and range_of_units <= _ALIKE:
                name = layer.map.names[0]
                precision = estimates.precisions[name] = determined / length**2
                estimates.penalties[name] = min(scale * precision, _MAX_PULL * norm / length)

    def add_gradient(self, layers: Sequence[Layer], names: Collection[str], steps: int) -> None:
        """Add the prior's gradient for so many ``steps`` to the layers whose weights have these ``names``."""
        for layer in layers:
            name = layer.map.names[0]
            if name in names and (penalty := self._estimates.penalties.get(name)):
                weight = self._parameters[name]
                layer.add_prior(weight - self.centres[name] if self.centres else weight, steps * penalty)

    @property
    def decay(self) -> float:
        """The share by which the matrices shrink towards the `centres`, over a step's length."""
        return self._estimates.decay

    @property
    def _has_known_noise(self) -> bool:
        return self._geometry is self._family and has_classes(self._family)

    def _noise(self) -> float:
        """The variance of an example's score, over the metric. That is 1 if the model's own noise is right.

        A regression's noise cannot be told from a factor on its loss, so a typical share is assumed.
        """
        if self._has_known_noise:
            return 1.0
        estimates = self._estimates
        fall = estimates.variance / estimates.peak_variance
        noise = _NOISE_SHARE * estimates.variation * min(fall / _DEEP_FALL, 1.0)
        predicts_noise = self._geometry is self._family and not has_fixed_std(self._family)
        return min(noise, 1.0) if predicts_noise else noise

    def _measure(self, layer: Layer, noise_of_mean: float) -> Tensor:
        """A layer's number of well-determined directions, its weight's norm, and the range of its units."""
        name = layer.map.names[0]
        length = self._parameters[name].to(layer.matrix).norm()
        precision = self._estimates.precisions.get(name) or layer.gradient.numel() / length**2
        eigenvalues = layer.outputs.values.outer(layer.input_values)
        determined = eigenvalues.div_(eigenvalues + precision * noise_of_mean).sum()
        return torch.stack([determined, length, layer.units.max() / layer.units.min()])

    def _copies(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies, each with its parameter's device and dtype."""
        return {name: each.detach().to(self._parameters[name], copy=True) for name, each in tensors.items()}


def shrink(matrices: Mapping[str, Tensor], share: float, towards: Mapping[str, Tensor] | None = None) -> None:
    """Move some parameters a ``share`` of the way to their namesakes, or else to zero."""
    tensors = list(matrices.values())
    if towards:
        foreach_lerp_(tensors, [towards[name] for name in matrices], share)
    elif share:
        foreach_add_(tensors, tensors, -share)
