"""Turn a gradient into a direction, in the eigenbasis of the metric's Kronecker factors.

In that basis, with the eigenvalues ``f`` and the running root mean square ``rms`` of the gradient,

    direction = reach * gradient / (rms * (1 + sqrt(f / typical)))

The gradient's spread is about proportional to ``sqrt(f)``. So where the metric is large, that is the natural
gradient. Where it is small, or out of date, a coordinate moves by at most about its *reach*, which is about
the size of a weight. No factor on the loss or on the metric changes the direction.

One flat buffer holds first the gradient and then the direction. Layers (``layer.py``) and parameters are
views of it, but for the weights of wide layers (``wide_layer.py``).
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from infometric.core.compat import foreach_add_, foreach_copy_
from infometric.core.layout import Layout
from infometric.engine.linear_maps import LinearMap
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.optim.minibatch import schedule
from infometric.optim.minibatch.budget import Plan, Plans
from infometric.optim.minibatch.gradient_norms import Verdict
from infometric.optim.minibatch.layer import Layer, floor_under
from infometric.optim.minibatch.wide_layer import WideLayer

_VECTOR_REACH = 1 / 8  # of norms' gains, and other parameters whose size is about 1
_TABLE_REACH = 1.5  # a table's row has a gradient in few steps, and so takes longer ones
_TYPICAL = 30.0  # where the metric begins to limit a step, in its mean eigenvalue


class Eigenbasis:
    """The flat buffers, with the layers' factors. A parameter outside the layers keeps its own coordinates.

    Attributes:
        plans: How much of each linear map's metric is kept.
        layers: The linear maps.
    """

    def __init__(self, parameters: Mapping[str, Tensor], layout: Layout, plans: Plans) -> None:
        self.plans = plans
        self._parameters = parameters
        self._has_one_device = len(set(layout.sum_devices.values())) == 1
        factored = {name for linear in plans for name in linear.names}
        others = [name for name in parameters if name not in factored]
        sizes = [linear.outputs * plan.columns(linear) for linear, plan in plans.items()]
        sizes += [parameters[name].numel() for name in others]

        buffers = torch.zeros(6, sum(sizes), dtype=layout.dtype, device=layout.device)
        self._flat, self._scratch, self._squares, self._scales, self._floors, self._average = buffers
        parts = iter(buffers.split(sizes, 1))
        self.layers = [
            (WideLayer if plan.leading else Layer)(linear, plan, next(parts))
            for linear, plan in plans.items()
        ]
        self._wide = {layer.map.names[0]: layer for layer in self.layers if isinstance(layer, WideLayer)}

        views = {name: view for layer in self.layers for name, view in _views_of(layer).items()}
        self._other_floors = {}
        for name, part in zip(others, parts, strict=True):
            views[name], _, _, scales, self._other_floors[name], _ = part
            scales.copy_(_reach_of(parameters[name]))
        self._views = {
            name: views[name].view(layout.shapes[name]) for name in views if name not in self._wide
        }

    @property
    def moves_rest(self) -> bool:
        """Whether this step also moves the rest of a wide layer, which makes it longer than the others."""
        return any(layer.ends_round for layer in self._wide.values())

    @property
    def is_within_stride(self) -> bool:
        """Whether the wide layers put off this step's move, which makes it shorter than the others."""
        wide = self._wide.values()
        return any(layer.waits for layer in wide) and not any(layer.ends_stride for layer in wide)

    def load(self, gradients: Mapping[str, Tensor]) -> None:
        """Take a step's gradient, which is zero for the parameters that are not named."""
        if self._wide or len(gradients) < len(self._views):
            self._flat.zero_()
        views, sources = self._pair(gradients)
        foreach_copy_(views, [each.to_dense() if each.is_sparse else each for each in sources])
        for name, layer in self._wide.items():
            layer.load(gradients.get(name))

    def add_to_gradient(self, terms: Mapping[str, Tensor], factor: float) -> None:
        """Add a multiple of some tensors to the gradients of the parameters with their names."""
        views, sources = self._pair(terms)
        foreach_add_(views, self._beside(sources, views), factor)
        for name in self._wide.keys() & terms.keys():
            self._wide[name].add_to_gradient(terms[name], factor)

    def subtract_from(self, parameters: Mapping[str, Tensor], length: float) -> None:
        """Move some parameters along the direction."""
        views, targets = self._pair(parameters)
        foreach_add_(targets, self._beside(views, targets), -length)
        for name in self._wide.keys() & parameters.keys():
            self._wide[name].subtract_from(parameters[name], length)

    def set_scales(self) -> None:
        """Set each coordinate's limit from the eigenvalues and the reach."""
        if not self.layers:
            return
        reaches = {layer: layer.reach(self._parameters[layer.map.names[0]]) for layer in self.layers}
        traces = [
            layer.outputs.values.dot(reach.square()) * layer.input_values.sum()
            for layer, reach in reaches.items()
        ]
        mean = torch.stack(traces).sum() / sum(layer.gradient.numel() for layer in self.layers)
        typical = (_TYPICAL * mean).sqrt().clamp_min(torch.finfo(mean.dtype).tiny)
        for layer, reach in reaches.items():
            layer.set_scales(reach, typical)

    def set_floors(self) -> None:
        """Set the floors from the gradient."""
        for layer in self.layers:
            layer.floors.copy_(layer.floor_under(layer.gradient))
        for name, floors in self._other_floors.items():
            floors.copy_(floor_under(self._views[name]))

    def norm(self) -> float:
        """The gradient's norm. This waits for an accelerator."""
        square = self._flat.dot(self._flat)
        for layer in self._wide.values():
            square += layer.gradient.flatten().dot(layer.gradient.flatten())
        return math.sqrt(square.item())

    def precondition(self, step: int, verdict: Verdict, share: float, moving: Collection[str]) -> None:
        """Turn the gradient into the direction, mixed with a ``share`` of the long average.

        A wide weight that is not among the ``moving`` parameters sits the step out.
        """
        for name, wide in self._wide.items():
            if name not in moving:
                wide.load(None)
            wide.project(verdict.clipping)
        for layer in self.layers:
            layer.rotate()
        flat = self._flat
        self._squares.lerp_(self._floors, verdict.weight).addcmul_(flat, flat, value=verdict.weight)
        flat.mul_(torch.rsqrt(self._squares, out=self._scratch)).mul_(self._scales)
        for layer in self.layers:
            layer.unrotate()

        if verdict.is_surprising:
            flat.mul_(verdict.clipping)
        self._average.lerp_(flat, schedule.average_weight(step))
        flat.lerp_(self._average, share)
        for name, wide in self._wide.items():
            wide.finish(share, self._parameters[name])

    def blocks(self) -> list[Block]:
        """The metric's blocks. It is not measured for the parameters outside the layers, which get zeros."""
        zeros = [DiagonalBlock((name,), torch.zeros_like(self._views[name])) for name in self._other_floors]
        return [*(layer.block() for layer in self.layers), *zeros]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that lasts from one step to the next."""
        return {
            "plans": [(tuple(linear), tuple(plan)) for linear, plan in self.plans.items()],
            "buffers": [buffer.clone() for buffer in self._lasting_buffers],
            "layers": [layer.state_dict() for layer in self.layers],
        }

    @classmethod
    def from_state_dict(
        cls, parameters: Mapping[str, Tensor], layout: Layout, state: dict[str, Any]
    ) -> "Eigenbasis":
        """Restore the result of `state_dict`."""
        plans = {LinearMap(tuple(names), *shape): Plan(*plan) for (names, *shape), plan in state["plans"]}
        basis = cls(parameters, layout, plans)
        for buffer, saved in zip(basis._lasting_buffers, state["buffers"], strict=True):
            buffer.copy_(saved)
        for layer, saved in zip(basis.layers, state["layers"], strict=True):
            layer.load_state_dict(saved)
        return basis

    @property
    def _lasting_buffers(self) -> tuple[Tensor, ...]:
        return self._squares, self._scales, self._floors, self._average

    def _pair(self, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The views that some tensors are named for, and those tensors."""
        names = [name for name in tensors if name in self._views]
        return [self._views[name] for name in names], [tensors[name] for name in names]

    def _beside(self, tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
        """Each tensor on the device of its counterpart."""
        if self._has_one_device:
            return tensors
        return [tensor.to(other.device) for tensor, other in zip(tensors, others, strict=True)]


def _views_of(layer: Layer) -> dict[str, Tensor]:
    """The parts of a layer's matrix that are its weight and its bias."""
    weight, *bias = layer.matrix.split(layer.matrix.shape[1] - layer.map.has_bias, 1)
    return dict(zip(layer.map.names, [weight.T if layer.map.transposed else weight, *bias], strict=True))


def _reach_of(parameter: Tensor) -> Tensor:
    """The reach of a parameter outside the layers, such as an embedding or a norm's gain."""
    if parameter.ndim < 2 or not parameter.numel():
        return parameter.new_tensor(_VECTOR_REACH)
    least = min(_VECTOR_REACH, parameter.shape[-1] ** -0.5)
    size = parameter.detach().float().square().mean().sqrt()
    return _TABLE_REACH * (_VECTOR_REACH * size).clamp_min(least)
