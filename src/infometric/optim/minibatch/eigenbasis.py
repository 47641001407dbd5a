"""Turn a gradient into a direction, in the eigenbasis of the metric's Kronecker factors.

In that basis, with the eigenvalues ``f`` and the running root mean square ``rms`` of the gradient,

    direction = reach * gradient / (rms * (1 + sqrt(f / typical)))

The gradient's spread is about proportional to ``sqrt(f)``. So where the metric is large, that is the natural
gradient. Where it is small, or out of date, a coordinate moves by at most about its *reach*, which is about
the size of a weight. No factor on the loss or on the metric changes the direction.

One flat buffer holds first the gradient and then the direction. Layers and parameters are views of it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.engine.linear_maps import LinearMap
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.metric.kronecker import KroneckerBlock
from infometric.optim.minibatch.budget import Ranks
from infometric.optim.minibatch.factors import new_factor
from infometric.optim.minibatch.heads import as_matrix
from infometric.optim.minibatch.sampling import Rows

_VECTOR_REACH = 1 / 8  # of norms' gains, and other parameters whose size is about 1
_TABLE_REACH = 1.5  # a table's row has a gradient in few steps, and so takes longer ones
_TYPICAL = 30.0  # where the metric begins to limit a step, in its mean eigenvalue
_WEIGHT_REACH = 0.75  # times the size of a layer's weights, once they have grown
_MAX_WEIGHT_REACH = 2.0  # times the layer's first reach
_FLOOR = 1e-3  # under a coordinate's mean square, as a share of its layer's mean
_LEAST_FLOOR = 1e-30

_Rotation = Callable[[Tensor, Tensor], Tensor]


class Layer:
    """A linear map's factors, and its part of the flat buffers as matrices ``(outputs, inputs)``.

    Attributes:
        units: The unit of each output, which multiplies its reach. It is 1 but for the last layers.
    """

    def __init__(self, linear: LinearMap, ranks: tuple[int, int], buffers: Tensor) -> None:
        self.map = linear
        self.units = buffers.new_ones(linear.outputs)
        self.matrix, self._scratch, self.squares, self.scales = buffers.unflatten(
            1, (linear.outputs, linear.inputs)
        )
        self.outputs = new_factor(buffers, linear.outputs, ranks[0])
        self.inputs = new_factor(buffers, linear.inputs, ranks[1])
        self._transposes = self.matrix.T, self._scratch.T

    @property
    def trace(self) -> Tensor:
        """The trace of the layer's block of the metric."""
        return self.outputs.values.sum() * self.inputs.values.sum()

    def rotate(self) -> None:
        """Bring `matrix` into the eigenbasis."""
        self._transform(self.outputs.rotate, self.inputs.rotate)

    def unrotate(self) -> None:
        """The inverse of `rotate`."""
        self._transform(self.outputs.unrotate, self.inputs.unrotate)

    def update(self, rows: Rows, weight: float) -> None:
        """Move the factors towards those of some rows, by ``weight``."""
        self.outputs.update(rows.outputs, weight, self.squares.T)
        self.inputs.update(rows.inputs, weight, self.squares)

    def reach(self, weight: Tensor) -> Tensor:
        """The reach of each output's coordinates: about the size of a weight, as it is first drawn."""
        least = max(self.matrix.shape) ** -0.5
        size = (as_matrix(weight, self.map).to(self.units) / self.units[:, None]).square().mean().sqrt()
        return (_WEIGHT_REACH * size).clamp(least, _MAX_WEIGHT_REACH * least) * self.units

    def _transform(self, columns: _Rotation, rows: _Rotation) -> None:
        """Apply one rotation to the matrix's columns and one to its rows, with at most one copy."""
        if columns(*self._transposes) is self._transposes[0]:
            result = rows(self.matrix, self._scratch)
        else:
            result = rows(self._scratch, self.matrix)
        if result is not self.matrix:
            self.matrix.copy_(result)


class Eigenbasis:
    """The flat buffers, with the layers' factors. A parameter outside the layers keeps its own coordinates.

    Attributes:
        layers: The linear maps, which come first in the buffers.
        flat: The gradient, and then the direction.
        average: The long average of the directions.
        views: Each parameter's part of `flat`, in its own shape.
    """

    def __init__(self, parameters: Mapping[str, Tensor], layout: Layout, ranks: Ranks) -> None:
        self.ranks = ranks
        self._parameters = parameters
        self._layout = layout
        factored = {name for linear in ranks for name in linear.names}
        self._others = [name for name in parameters if name not in factored]
        self._sizes = [linear.outputs * linear.inputs for linear in ranks]
        self._sizes += [parameters[name].numel() for name in self._others]

        buffers = torch.zeros(6, layout.size, dtype=layout.dtype, device=layout.device)
        self.flat, self._scratch, self._squares, self._scales, self._floors, self.average = buffers
        parts = buffers[:4].split(self._sizes, 1)
        self.layers = [Layer(*entry, part) for entry, part in zip(ranks.items(), parts, strict=False)]
        self.views = self._views_of(self.flat)

        scales = self._views_of(self._scales)
        for name in self._others:
            scales[name].copy_(_reach_of(parameters[name]))

    def set_scales(self) -> None:
        """Set each coordinate's limit from the eigenvalues and the reach."""
        if not self.layers:
            return
        reaches = [layer.reach(self._parameters[layer.map.names[0]]) for layer in self.layers]
        for layer, reach in zip(self.layers, reaches, strict=True):
            torch.outer(layer.outputs.values.sqrt() * reach, layer.inputs.values.sqrt(), out=layer.scales)

        scales = self._scales[: sum(self._sizes[: len(self.layers)])]
        typical = scales.norm() * math.sqrt(_TYPICAL / len(scales))
        scales.div_(typical.clamp_min(torch.finfo(scales.dtype).tiny)).add_(1).reciprocal_()
        for layer, reach in zip(self.layers, reaches, strict=True):
            layer.scales.mul_(reach[:, None]).mul_(layer.inputs.relative_reach())

    def set_floors(self) -> None:
        """Set the floors from the gradient in `flat`, so that rounding noise is not taken for a gradient."""
        for floors, gradient in zip(
            self._floors.split(self._sizes), self.flat.split(self._sizes), strict=True
        ):
            floors.copy_(gradient.square().mean() * _FLOOR + _LEAST_FLOOR)
        for layer, floors in zip(self.layers, self._floors.split(self._sizes), strict=False):
            units = layer.units[:, None]  # a row's gradient is comparable only in its own unit
            floor = (layer.matrix * units).square().mean() * _FLOOR
            floors.view_as(layer.matrix).copy_(floor / units.square() + _LEAST_FLOOR)

    def norm(self) -> float:
        """The norm of `flat`. This waits for an accelerator."""
        return math.sqrt(self.flat.dot(self.flat).item())

    def precondition(self, weight: float) -> None:
        """Turn the gradient in `flat` into the direction. It has this ``weight`` in the mean squares."""
        for layer in self.layers:
            layer.rotate()
        self._squares.lerp_(self._floors, weight).addcmul_(self.flat, self.flat, value=weight)
        self.flat.mul_(torch.rsqrt(self._squares, out=self._scratch)).mul_(self._scales)
        for layer in self.layers:
            layer.unrotate()

    def blocks(self) -> list[Block]:
        """The metric's blocks. It is not measured for the parameters outside the layers, which get zeros."""
        blocks: list[Block] = []
        for layer in self.layers:
            factors = layer.outputs.to_dense()[None], layer.inputs.to_dense()[None]
            blocks.append(KroneckerBlock(layer.map.names, layer.map.transposed, *factors))
        return blocks + [DiagonalBlock((name,), torch.zeros_like(self.views[name])) for name in self._others]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that lasts from one step to the next."""
        return {
            "layers": [(*linear, *ranks) for linear, ranks in self.ranks.items()],
            "buffers": [buffer.clone() for buffer in self._lasting_buffers],
            "factors": [(layer.outputs.state_dict(), layer.inputs.state_dict()) for layer in self.layers],
        }

    @classmethod
    def from_state_dict(
        cls, parameters: Mapping[str, Tensor], layout: Layout, state: dict[str, Any]
    ) -> "Eigenbasis":
        """Restore the result of `state_dict`."""
        ranks = {
            LinearMap(tuple(names), *shape): (output_rank, input_rank)
            for names, *shape, output_rank, input_rank in state["layers"]
        }
        basis = cls(parameters, layout, ranks)
        for buffer, saved in zip(basis._lasting_buffers, state["buffers"], strict=True):
            buffer.copy_(saved)
        for layer, (outputs, inputs) in zip(basis.layers, state["factors"], strict=True):
            layer.outputs.load_state_dict(outputs)
            layer.inputs.load_state_dict(inputs)
        return basis

    @property
    def _lasting_buffers(self) -> tuple[Tensor, ...]:
        return self._squares, self._scales, self._floors, self.average, *(each.units for each in self.layers)

    def _views_of(self, buffer: Tensor) -> dict[str, Tensor]:
        shapes = self._layout.shapes
        parts = iter(buffer.split(self._sizes))
        views = {}
        for linear in self.ranks:
            weight = next(parts).view(linear.outputs, linear.inputs)
            if linear.has_bias:
                views[linear.names[1]] = weight[:, -1]
                weight = weight[:, :-1]
            views[linear.names[0]] = weight.T if linear.transposed else weight
        views.update(zip(self._others, parts, strict=True))
        return {name: view.view(shapes[name]) for name, view in views.items()}


def _reach_of(parameter: Tensor) -> Tensor:
    """The reach of a parameter outside the layers, such as an embedding or a norm's gain."""
    if parameter.ndim < 2 or not parameter.numel():
        return parameter.new_tensor(_VECTOR_REACH)
    least = min(_VECTOR_REACH, parameter.shape[-1] ** -0.5)
    size = parameter.detach().float().square().mean().sqrt()
    return _TABLE_REACH * (_VECTOR_REACH * size).clamp_min(least)
