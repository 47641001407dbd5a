"""One step's view of the parameters: where they start, their gradient, and the search along a direction."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.numerics import to_float64
from infometric.core.random import drawing_from, global_states
from infometric.engine.engine import Engine
from infometric.metric.solvers import require_finite

_TRIALS = 20
_SUFFICIENT = 1e-4  # the share of the linear prediction that a step must gain (Armijo)
_CLOSE = 0.15  # a step this near to the fitted parabola's minimum is not refined
_UNCHANGED = "The parameters were left as they were."


class End(NamedTuple):
    """Where a step ended: its length and the limit on that, its share of the bound, and any loss."""

    length: float
    limit: float
    share: float
    loss: float


class Move:
    """The start of a step. As in any torch optimizer, a parameter without a gradient stays where it is.

    Attributes:
        returned: What the closure returned there; None without one.
        loss: That as a number, with the weight decay's penalty.
        noise: The change in it that rounding can hide.
        gradient: The flat gradient, with the penalty's.
    """

    def __init__(self, engine: Engine, weight_decay: float, closure: Callable[[], Any] | None) -> None:
        self._layout, self._weight_decay, self._closure = engine.layout, weight_decay, closure
        self.returned, self.loss, self.noise = None, math.nan, 0.0
        if closure is not None:
            self._random = global_states(p.device for p in engine.parameters.values())
            with torch.enable_grad():
                self.returned = closure()
        self._parameters = {name: p for name, p in engine.parameters.items() if p.grad is not None}
        if not self._parameters:
            raise ArgumentError(
                "No parameter has a gradient.\nCall loss.backward() first, or in the closure."
            )
        parts = {name: self._gradient_of(parameter) for name, parameter in engine.parameters.items()}
        self.gradient = require_finite(self._layout.flatten(parts), "The gradient", _UNCHANGED)
        self._start = {name: p.clone() for name, p in self._parameters.items()}
        self._direction: dict[str, Tensor] = {}
        if closure is not None:
            self.loss = self._penalised(self.returned)
            if not math.isfinite(self.loss):
                raise NonFiniteError(f"The closure's loss is {self.loss}.\n{_UNCHANGED}")
            dtype = self.returned.dtype if isinstance(self.returned, Tensor) else self._layout.dtype
            self.noise = 4 * torch.finfo(dtype).eps * abs(self.loss)

    def aim(self, direction: Tensor) -> float:
        """Set the flat direction to subtract, and return how fast the loss falls along it."""
        self._direction = self._layout.unflatten(direction)
        if not math.isfinite(slope := float(self.gradient @ direction)):
            raise NonFiniteError(f"The step is NaN or infinite. {_UNCHANGED}\nUse more damping, or float64.")
        return slope

    def go(self, slope: float, limit: float, excess: Callable[[], float]) -> End:
        """Move by ``limit`` times the direction or, with a closure, to the lowest loss within that.

        The limit shrinks until ``excess``, a divergence over its bound, is at most 1. The length is zero if
        no trial would do. If one raises or is interrupted, the parameters go back to the start.
        """
        margin = 0.998
        try:
            for _ in range(_TRIALS):
                length, loss = self._line_search(slope, limit) if self._closure else (limit, math.nan)
                if not self._try(length):
                    raise NonFiniteError(
                        f"The step would overflow a parameter. {_UNCHANGED}\nUse a smaller lr."
                    )
                if (over := excess() if length else 0.0) <= 1:
                    return End(length, limit, over, loss)
                limit = length * max(margin / math.sqrt(over), 0.1)
                margin *= 0.9 if over < 100 else 1  # a divergence can be flatter than a parabola
        except BaseException:
            self._try(0.0)
            raise
        self._try(0.0)
        return End(0.0, limit, 0.0, self.loss)

    def _line_search(self, slope: float, limit: float) -> tuple[float, float]:
        """Fit parabolas to the ``slope`` at the start and a trial's loss, which may be NaN or infinite."""
        best, lowest, length = 0.0, self.loss, min(1.0, limit)
        for _ in range(_TRIALS):
            loss, gain = self._loss_at(length), slope * length
            better = -math.inf < loss <= min(lowest, self.loss - _SUFFICIENT * gain)
            if better:
                best, lowest = length, loss
            if gain <= self.noise or (best and not better):
                break
            bend = loss - self.loss + gain if math.isfinite(loss) else math.inf
            ratio = min(gain / (2 * bend) if bend > 0 else math.inf, limit / length)
            if better and abs(ratio - 1) <= _CLOSE:
                break
            length *= min(max(ratio, 0.1), 4.0 if better else 0.5)
        return best, lowest

    def _loss_at(self, length: float) -> float:
        """Move, and call the closure with the random draws of its first call, such as dropout's."""
        assert self._closure is not None
        if not self._try(length):
            return math.inf
        try:
            with drawing_from(self._random), torch.enable_grad():
                returned = self._closure()
        except ValueError:  # as torch.distributions raises outside its domain
            return math.inf
        return self._penalised(returned)

    def _try(self, length: float) -> bool:
        ends = [
            start.add(self._direction[name].to(start.device), alpha=-length).to(start.dtype)
            for name, start in self._start.items()
        ]
        if finite := all(end.sum().isfinite() or end.isfinite().all() for end in ends):
            for parameter, end in zip(self._parameters.values(), ends, strict=True):
                parameter.copy_(end)
            torch.clear_autocast_cache()  # or a closure under the caller's autocast sees the old weights
        return finite

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        if parameter.grad is None:
            return self._layout.cast(torch.zeros_like(parameter))
        gradient = self._layout.cast(parameter.grad.to_dense())
        if self._weight_decay:
            return gradient + self._weight_decay * self._layout.cast(parameter)
        return gradient

    def _penalised(self, returned: Any) -> float:
        if not isinstance(returned, float | int) and not (
            isinstance(returned, Tensor) and returned.numel() == 1
        ):
            raise ArgumentError(f"The closure returned {returned!r:.60}.\nReturn the mean loss, one number.")
        squares = (float(to_float64(p).square().sum()) for p in self._parameters.values())
        return float(returned) + (self._weight_decay / 2 * sum(squares) if self._weight_decay else 0)
