"""One linear map's Kronecker factors, and how far its weights may move in a step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from infometric.engine.linear_maps import LinearMap
from infometric.metric.kronecker import KroneckerBlock
from infometric.optim.minibatch.budget import Plan
from infometric.optim.minibatch.factors import new_factor
from infometric.optim.minibatch.heads import as_matrix
from infometric.optim.minibatch.sampling import Rows

_WEIGHT_REACH = 0.75  # times the size of a layer's weights, once they have grown
_MAX_WEIGHT_REACH = 2.0  # times the layer's first reach
_FLOOR = 1e-3  # under a coordinate's mean square, as a share of its layer's mean
_LEAST_FLOOR = 1e-30

_Rotation = Callable[[Tensor, Tensor], Tensor]


class Layer:
    """A linear map's factors, and its part of the flat buffers as matrices ``(outputs, inputs)``.

    Attributes:
        matrix: The gradient, and then the direction.
        units: The unit of each output, which multiplies its reach. It is 1 but for the last layers.
    """

    def __init__(self, linear: LinearMap, plan: Plan, buffers: Tensor) -> None:
        self.map = linear
        self.units = buffers.new_ones(linear.outputs)
        self._gain = buffers.new_ones(())
        matrices = buffers.view(len(buffers), linear.outputs, -1).unbind()
        self.matrix, self._scratch, self.squares, self.scales, self.floors, self.average = matrices
        self.outputs = new_factor(buffers, linear.outputs, plan.output_rank)
        self.inputs = new_factor(buffers, self.matrix.shape[1], plan.input_rank)
        self._transposes = self.matrix.T, self._scratch.T

    @property
    def gradient(self) -> Tensor:
        """The gradient, between its loading and `rotate`."""
        return self.matrix

    @property
    def input_values(self) -> Tensor:
        """The eigenvalues of the inputs' factor."""
        return self.inputs.values

    @property
    def trace(self) -> Tensor:
        """The trace of the layer's block of the metric."""
        return self.outputs.values.sum() * self.input_values.sum()

    def block(self) -> KroneckerBlock:
        """The layer's block of the metric."""
        factors = self.outputs.to_dense()[None], self._input_factor()[None]
        return KroneckerBlock(self.map.names, self.map.transposed, *factors)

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

    def make_up_for_small_inputs(self) -> None:
        """Reach as far as on standardised inputs. That is for a linear model, where no other layer can."""
        mean_square = self.input_values.sum() / self.map.inputs  # a bias counts as an input of 1
        self._gain.copy_(mean_square.rsqrt().clamp_min(1).nan_to_num(posinf=1))

    def reach(self, weight: Tensor) -> Tensor:
        """The reach of each output's coordinates: about the size of a weight, as it is first drawn."""
        least = max(self.map.outputs, self.map.inputs) ** -0.5
        units = self._gain * self.units
        size = (self._as_matrix(weight) / units[:, None]).square().mean().sqrt()
        return (_WEIGHT_REACH * size).clamp(least, _MAX_WEIGHT_REACH * least) * units

    def set_scales(self, reach: Tensor, typical: Tensor) -> None:
        """Give each coordinate its ``reach``, or less if that sways the outputs more than is ``typical``."""
        sways = (self.outputs.values.sqrt() * reach).outer(self.inputs.values.sqrt())
        self.scales.copy_(reach[:, None] / (1 + sways / typical))

    def add_prior(self, offset: Tensor, penalty: float) -> None:
        """Add the prior's gradient, for a weight that has this ``offset`` from the prior's centre."""
        self.matrix[:, : self.map.inputs - self.map.has_bias].add_(self._as_matrix(offset), alpha=penalty)

    def floor_under(self, gradient: Tensor) -> Tensor:
        """The `floor_under` each row, whose gradient is comparable with the others only in its own unit."""
        # Large units would overflow the squares. A power of two takes them down without rounding.
        units = self.units[:, None] / self.units.max().clamp_min(1).log2().floor().exp2()
        return (floor_under(gradient * units) / units.square()).clamp_min(_LEAST_FLOOR)

    def state_dict(self) -> dict[str, Any]:
        """A copy of what the flat buffers do not hold."""
        factors = self.outputs.state_dict(), self.inputs.state_dict()
        return {"factors": factors, "tensors": [tensor.clone() for tensor in self._lasting_tensors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for factor, saved in zip((self.outputs, self.inputs), state["factors"], strict=True):
            factor.load_state_dict(saved)
        for tensor, saved in zip(self._lasting_tensors, state["tensors"], strict=True):
            tensor.copy_(saved)

    @property
    def _lasting_tensors(self) -> list[Tensor]:
        return [self.units, self._gain]

    def _as_matrix(self, weight: Tensor) -> Tensor:
        """A tensor of the weight's shape as ``(outputs, inputs)``, with the buffers' dtype and device."""
        return as_matrix(weight, self.map).to(self.units)

    def _input_factor(self) -> Tensor:
        return self.inputs.to_dense()

    def _transform(self, columns: _Rotation, rows: _Rotation) -> None:
        """Apply one rotation to the matrix's columns and one to its rows, with at most one copy."""
        if columns(*self._transposes) is self._transposes[0]:
            result = rows(self.matrix, self._scratch)
        else:
            result = rows(self._scratch, self.matrix)
        if result is not self.matrix:
            self.matrix.copy_(result)


def floor_under(gradient: Tensor) -> Tensor:
    """The least mean square of a gradient's coordinates, so that rounding noise is not taken for one."""
    return gradient.square().mean() * _FLOOR + _LEAST_FLOOR
