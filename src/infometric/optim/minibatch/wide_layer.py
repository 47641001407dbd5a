"""A layer that reads very many features of the data, and steps mainly in their leading directions.

Most directions of such data hold little but noise, which a normalised step would learn as fast as the signal.
So the layer is treated as a narrow one, which reads only the leading directions (``subspace.py``) and its
bias. The *rest* has a shorter reach, the less of the data's variance it holds.

The weight moves only now and then, along the sum of its gradients, which spares most passes over it. The
leading directions move after each *stride* of a few steps, and the rest after each *round* of four strides.
"""

import math
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.engine.linear_maps import LinearMap
from infometric.optim.minibatch import schedule
from infometric.optim.minibatch.budget import Plan
from infometric.optim.minibatch.heads import as_matrix, as_weight
from infometric.optim.minibatch.layer import Layer
from infometric.optim.minibatch.sampling import Rows
from infometric.optim.minibatch.subspace import Subspace

_LEADING_REACH = 0.13  # times the root of the number of inputs, and so about that of a narrow layer
_REST_REACH = 0.9  # of an input of the typical size, if the rest holds all the variance
_REST_LIMITS = (0.05, 1.35)
_DENSE_PRIOR = 3.0  # is added to the prior's factor for a feature that is always active, and so always noisy
_REST_WEIGHT = 0.3  # of one sum of gradients in the mean squares
_STALE = 0.02  # the least share of those that a new sum may have, lest an outlier stall the rest

_FOLLOWED_ROWS = 64  # of a stride's gradient
_DOUBLINGS = (32, 64, 384)  # the steps after which strides are twice as long; each ends a round of those
_STRIDES = 4  # in a round


class WideLayer(Layer):
    """A layer whose `matrix` holds only the leading coordinates and the bias.

    Its weight has no place in the flat buffers. In a step, `load` takes the gradient, `project` fills the
    `matrix`, `finish` follows the normalisation of that, and `subtract_from` moves the weight.

    Strides count only the steps in which the weight has a gradient and a rate, as it cannot move otherwise.

    Attributes:
        waits: Whether the weight has a gradient in this step, but moves only in a later one.
        ends_stride: Whether this step ends a stride, and so moves the weight.
        ends_round: Whether it ends a round, and so moves the rest too.
    """

    def __init__(self, linear: LinearMap, plan: Plan, buffers: Tensor) -> None:
        super().__init__(linear, plan, buffers)
        features = linear.inputs - linear.has_bias
        self._subspace = Subspace(buffers, features, plan.leading)
        self._leading = self.matrix[:, : plan.leading]

        # For each feature: its mean square in the rest, its variance, its mean magnitude and its mean square.
        self._moments = buffers.new_zeros(4, features)
        self._input_reach = buffers.new_zeros(features)
        self._rest_prior, self._leading_prior = buffers.new_zeros(features), buffers.new_zeros(plan.leading)
        self._output_reach = buffers.new_zeros(linear.outputs, 1)
        self._prior_sum = torch.zeros_like(self._leading)  # the leading part of a stride's prior
        self._stride_sum, self._round_sum = buffers.new_zeros(2, linear.outputs, features)
        self._rest_squares, self._rest_average = buffers.new_zeros(2, linear.outputs, features)

        self._zeros = buffers.new_zeros(()).expand_as(self._round_sum)
        self._gradient = self._rest_direction = self._zeros
        self._steps = 0
        self.waits = self.ends_stride = self.ends_round = False

    @property
    def gradient(self) -> Tensor:
        """The weight's gradient. It may be the parameter's own ``grad``, and must not be changed."""
        return self._gradient

    @property
    def input_values(self) -> Tensor:
        return torch.cat([self.inputs.values, self._moments[0]])

    def update(self, rows: Rows, weight: float) -> None:
        inputs, ones = rows.inputs.tensor_split([len(self._input_reach)], 1)
        if not self._subspace.vectors.any():
            self._subspace.start(inputs)
        super().update(Rows(rows.outputs, torch.cat([inputs @ self._subspace.vectors, ones], 1)), weight)

        rest = self._subspace.remove_from(inputs.clone())
        centred = inputs - inputs.mean(0)
        terms = rest.square(), centred.square(), inputs.abs() / math.sqrt(len(inputs)), inputs.square()
        self._moments.lerp_(torch.stack([term.sum(0) for term in terms]), weight)

    def set_scales(self, reach: Tensor, typical: Tensor) -> None:
        super().set_scales(reach, typical)
        self.scales[:, : self._subspace.rank].mul_(_LEADING_REACH * math.sqrt(self.map.inputs))

        # A faint feature is mostly noise. Its size is that when it is active, which spares a rare word.
        rest, variances, magnitudes, squares = self._moments
        sizes = squares / magnitudes
        sizes = (sizes / _mean(sizes, weights=rest)).nan_to_num(1)
        share = _mean((rest / variances).clamp_max(1), weights=rest).nan_to_num(1)
        self._input_reach.copy_((_REST_REACH * share**2 * sizes).clamp(*_REST_LIMITS))
        self._output_reach.copy_(reach[:, None])

        # The prior spares a leading direction, as far as its variance stands out from that of the rest.
        densities = (magnitudes.square() / squares).nan_to_num(0)
        self._rest_prior.copy_(1 + _DENSE_PRIOR * densities)
        ratios = (rest.mean() / self.inputs.values[: self._subspace.rank]).clamp_max(1).nan_to_num(1)
        self._leading_prior.copy_(self._rest_prior.mean() * ratios.square())

    def load(self, gradient: Tensor | None) -> None:
        """Take the weight's gradient, if it has one."""
        self._gradient = self._zeros if gradient is None else self._as_matrix(gradient.to_dense())

    def add_to_gradient(self, term: Tensor, factor: float) -> None:
        """Add a multiple of a tensor with the weight's shape."""
        self._gradient = self._gradient.add(self._as_matrix(term), alpha=factor)

    def add_prior(self, offset: Tensor, penalty: float) -> None:
        matrix = self._as_matrix(offset)
        self._prior_sum.addcmul_(matrix @ self._subspace.vectors, self._leading_prior, value=penalty)
        self._round_sum.addcmul_(matrix, self._rest_prior, value=penalty)

    def project(self, clipping: float) -> None:
        """Add the gradient to the stride's sum. At its end, pass that on to `matrix` and to the rest."""
        gradient, self._gradient = self._gradient, self._zeros
        self.waits = self.ends_stride = self.ends_round = False
        if gradient is self._zeros:
            return
        self._steps += 1
        self._stride_sum.add_(gradient, alpha=clipping)
        strides, remainder = divmod(self._steps, _stride_length(self._steps))
        if remainder:
            self.waits = True
            return

        self.ends_stride, self.ends_round = True, strides % _STRIDES == 0
        leading = self._stride_sum @ self._subspace.vectors
        self._leading.add_(leading).add_(self._prior_sum)
        spacing = math.ceil(len(leading) / _FOLLOWED_ROWS)
        some = slice(strides % spacing, None, spacing)
        self._subspace.follow(self._stride_sum[some], leading[some])
        self._round_sum.add_(self._stride_sum)
        self._stride_sum.zero_()
        self._prior_sum.zero_()

    def finish(self, share: float, weight: Tensor) -> None:
        """Mix a stride's direction, which has a ``share`` of the long average. At a round's end, turn."""
        average = self.average[:, : self._subspace.rank]
        if self.ends_stride:
            # The newest part goes only as far as in one step, or the weight would jitter at the optimum.
            # The average makes up the stride's length.
            steps = _stride_length(self._steps)
            self._leading.sub_(average, alpha=share).div_(math.sqrt(steps))
            self._leading.add_(average, alpha=steps - (1 - share) * math.sqrt(steps))
        if self.ends_round:
            self._rest_direction = self._normalise_sum(share)
            carry = self._subspace.turn(self._as_matrix(weight))
            for leading in (self._leading, average):
                leading.copy_(leading @ carry)

    def subtract_from(self, weight: Tensor, length: float) -> None:
        """Move the weight along the direction, if a stride ends."""
        if not self.ends_stride:
            return
        directions = self._subspace.vectors.T
        if weight.is_contiguous() and (weight.dtype, weight.device) == (directions.dtype, directions.device):
            as_matrix(weight, self.map).addmm_(self._leading, directions, alpha=-length)
        else:
            weight.sub_(as_weight(self._leading @ directions, self.map, weight), alpha=length)
        if self.ends_round:
            weight.sub_(as_weight(self._rest_direction, self.map, weight), alpha=length)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._steps = state["steps"]

    def _normalise_sum(self, share: float) -> Tensor:
        """Turn the sum into a direction that is as long as if each step had moved the rest, and clear it."""
        length = _STRIDES * _stride_length(self._steps)
        floor = self.floor_under(self._round_sum)
        rest = self._subspace.remove_from(self._round_sum)
        weight = max(_REST_WEIGHT, length / self._steps)
        fall = rest.square().mean() / self._rest_squares.mean()
        self._rest_squares.mul_((fall / _STALE).clamp_max(1).nan_to_num(1))
        self._rest_squares.lerp_(floor, weight).addcmul_(rest, rest, value=weight)
        direction: Tensor = self._rest_squares.rsqrt().mul_(rest).mul_(self._input_reach)
        direction.mul_(self._output_reach * math.sqrt(length))
        self._round_sum.zero_()

        self._rest_average.lerp_(direction, schedule.average_weight(self._steps // length))
        # Normalising has brought the leading directions back in, where a long step would do most harm.
        return self._subspace.remove_from(direction.lerp_(self._rest_average, share))

    @property
    def _lasting_tensors(self) -> list[Tensor]:
        subspace = self._subspace.vectors, self._subspace.sketch
        sums = self._prior_sum, self._stride_sum, self._round_sum
        rest = self._rest_squares, self._rest_average
        factors = self._input_reach, self._output_reach, self._rest_prior, self._leading_prior
        return [*super()._lasting_tensors, self._moments, *subspace, *factors, *sums, *rest]

    def _input_factor(self) -> Tensor:
        biases = int(self.map.has_bias)
        basis: Tensor = torch.block_diag(self._subspace.vectors, self._round_sum.new_ones(biases, biases))
        return basis @ self.inputs.to_dense() @ basis.T + pad(self._moments[0], (0, biases)).diag()


def _stride_length(step: int) -> int:
    """The steps between two moves of the weight."""
    return 1 << bisect_left(_DOUBLINGS, step)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    """A weighted mean, to which a feature that is always zero adds nothing."""
    return weights.dot(values.nan_to_num(0)) / weights.sum()
