"""Find the units of a regression's targets, which the optimizer never sees.

To standardise the targets is to shift and scale the *heads*: the linear maps that give the model's outputs.
So the same is done here, from the heads' gradients. A head's gradient is ``c * residual (x) inputs``, where
``c`` depends on how the loss is written: 1 for a sum of half squares, and 2 / T for a mean of T squares.

Training opens with up to a few steps that move only the heads, and only if the targets are far from standard.
They remove a large offset, and shrink outputs that dwarf the targets. The size of what is left is the head's
*unit*. It multiplies the head's reach, and grows if the outputs come to spread further.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.optim.minibatch.eigenbasis import Layer
from infometric.optim.minibatch.sampling import Rows

_MAX_ROWS = 1024
_LARGE_OFFSET = 5.0  # over the residual's visible spread
_ALIGNED = 0.9  # the cosine between outputs and residuals at which the targets hardly show
_SHRINK = 0.25
_LARGEST_FACTOR = 2.0  # the c of PyTorch's squared error


class Head(NamedTuple):
    """A head on one batch. The matrices are ``(outputs, inputs)``, and leave out the bias.

    Attributes:
        weight: The weight.
        bias: The bias, if it has one.
        mean: The mean input; zero without a bias.
        inputs: The inputs less that mean, scaled so that their Gram matrix is their covariance.
    """

    weight: Tensor
    bias: Tensor | None
    mean: Tensor
    inputs: Tensor

    @classmethod
    def of(cls, layer: Layer, rows: Rows, parameters: Mapping[str, Tensor]) -> "Head":
        """The head of a layer, on the batch that gave these rows."""
        linear = layer.map
        weight = parameters[linear.names[0]]
        weight = (
            weight.reshape(-1, linear.outputs).T if linear.transposed else weight.reshape(linear.outputs, -1)
        )
        weight = weight.to(rows.inputs)
        if not linear.has_bias:
            return cls(weight, None, torch.zeros_like(rows.inputs[0]), rows.inputs)
        inputs, ones = rows.inputs[:, :-1], rows.inputs[:, -1]
        mean = ones @ inputs
        return cls(weight, parameters[linear.names[1]], mean, inputs - ones.outer(mean))

    @property
    def spread(self) -> float:
        """The standard deviation of its outputs."""
        return float((self.inputs @ self.weight.T).norm()) / len(self.weight) ** 0.5


@dataclass
class Unit:
    """What is known of one head's targets.

    Attributes:
        size: The unit.
        has_shrunk: Whether the head's outputs have been too large.
        factor: The estimate of ``c`` with which the offset is removed.
        last_offset: The gradient's estimate of the offset before the last shift, times ``c``.
    """

    size: float = 1.0
    has_shrunk: bool = False
    factor: float = _LARGEST_FACTOR
    last_offset: list[float] | None = None

    def adjust(self, layer: Layer, rows: Rows, parameters: Mapping[str, Tensor], positions: float) -> bool:
        """Shift or shrink a head if its gradient shows the need, and otherwise settle its unit.

        Args:
            layer: The head, with the gradient in its matrix.
            rows: Its rows on the gradient's batch.
            parameters: The model's parameters.
            positions: How many positions the loss may be a mean over.

        Returns:
            Whether the head was moved.
        """
        head = Head.of(layer, rows, parameters)
        information = rows.outputs.square().sum() / layer.map.outputs
        if not information or not head.inputs.any():
            return False

        # Times c, the residual's mean, and its covariance with the inputs.
        gradient = layer.matrix / information
        offset = gradient[:, -1] if head.bias is not None else torch.zeros_like(gradient[:, 0])
        covariance = gradient[:, : len(head.mean)] - offset.outer(head.mean)

        if head.bias is not None and offset.norm() > _LARGE_OFFSET * covariance.norm() / head.inputs.norm():
            head.bias.sub_(self._shift(offset).to(head.bias).view_as(head.bias))
            return True
        self.last_offset = None

        residual = _explained(covariance, head.inputs)
        spread = head.spread
        overlap = float((covariance * head.weight).sum()) / layer.map.outputs  # of outputs and residual
        if overlap > max(_ALIGNED * spread * residual, spread**2 / (2 * positions)):
            if head.bias is not None:  # keep the mean output
                head.bias.add_((head.weight @ head.mean).to(head.bias).view_as(head.bias), alpha=1 - _SHRINK)
            parameters[layer.map.names[0]].mul_(_SHRINK)
            self.has_shrunk = True
            return True

        least = max(residual / _LARGEST_FACTOR, spread)
        most = max(2 * residual * positions, spread)
        self.size = max(residual, spread) if self.has_shrunk else min(max(least, 1.0), most) or 1.0
        return False

    def _shift(self, offset: Tensor) -> Tensor:
        """Newton's step for the bias, with ``c`` measured by the secant of the last one."""
        if self.last_offset is not None:
            last = offset.new_tensor(self.last_offset)
            removed = float((last - offset) @ last / (last @ last))
            self.factor *= max(removed, 1 / 8)
        self.last_offset = offset.tolist()
        return offset / self.factor


def _explained(covariance: Tensor, inputs: Tensor) -> float:
    """The standard deviation of the part of the residual that the inputs could explain, times ``c``."""
    some = inputs[:_MAX_ROWS] * (len(inputs) / min(len(inputs), _MAX_ROWS)) ** 0.5
    _, roots, vectors = torch.linalg.svd(some, full_matrices=False)
    variances = roots.square()
    whitened = covariance @ vectors.T / (variances + 0.01 * variances.mean()).sqrt()
    return float(whitened.norm()) / len(covariance) ** 0.5
