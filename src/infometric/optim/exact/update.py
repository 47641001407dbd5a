"""One update of the parameters: read their gradient, then move them along a direction, with a line search.

A step of *length* ``t`` subtracts ``t`` times the direction from the parameters. The direction's *slope* is
its inner product with the gradient, so a short step lowers the loss by about ``slope * t``.

A step's *divergence* measures how far it moves the model's output distribution. The step is inside the *trust
region* if its divergence is within a bound.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.numerics import to_float64
from infometric.core.random import global_states, with_global_states
from infometric.engine.engine import Engine
from infometric.metric.checks import require_finite
from infometric.optim.groups import NO_GRADIENT, UNCHANGED, Groups, GroupSettings
from infometric.optim.replicas import Replicas

_MAX_TRIALS = 20  # for one line search, and also for shrinking a step into the trust region
_ARMIJO_FRACTION = 1e-4  # a step must lower the loss by this fraction of what its slope predicts
_LENGTH_TOLERANCE = 0.15  # the line search stops within this relative distance of its parabola's minimum


class StepOutcome(NamedTuple):
    """Where a step ended.

    Attributes:
        length: The length of the step; zero if no trial was acceptable.
        max_length: The limit on the length, after the trust region has shrunk it.
        divergence_ratio: The divergence that the step caused, over its bound.
        loss: The loss after the step; NaN without a closure.
    """

    length: float
    max_length: float
    divergence_ratio: float
    loss: float


class ParameterUpdate:
    """The parameters and their gradient at the start of a step, and the search from there.

    Building it calls the closure, if there is one. As in any torch optimizer, a parameter without a gradient
    stays where it is.

    Attributes:
        closure_result: What the closure returned at the start; None without a closure.
        loss: That result as a float, plus the penalty of weight decay; NaN without a closure.
        loss_rounding: The change in the loss that rounding can hide.
        gradient: The gradient of the loss and the penalty, as one flat vector over all parameters.
    """

    def __init__(
        self, engine: Engine, groups: Groups, closure: Callable[[], Any] | None, replicas: Replicas
    ) -> None:
        self._layout = engine.layout
        self._settings = {name: GroupSettings.of(group) for group in groups for name in group["param_names"]}
        self._replicas = replicas
        self._closure = closure

        self.closure_result: Any = None
        if closure is not None:
            self._rng_states = global_states(parameter.device for parameter in engine.parameters.values())
            with torch.enable_grad():
                self.closure_result = closure()

        self._parameters = {
            name: parameter for name, parameter in engine.parameters.items() if parameter.grad is not None
        }
        if not self._parameters:
            raise ArgumentError(NO_GRADIENT)
        gradients = {
            name: self._gradient_of(name, parameter) for name, parameter in engine.parameters.items()
        }
        self.gradient = require_finite(self._layout.flatten(gradients), "The gradient", UNCHANGED)
        self._start = {name: parameter.clone() for name, parameter in self._parameters.items()}
        self._direction: dict[str, Tensor] = {}

        self.loss = math.nan
        self.loss_rounding = 0.0
        if closure is not None:
            self.loss = self._penalised_loss(self.closure_result)
            if not math.isfinite(self.loss):
                raise NonFiniteError(f"The closure's loss is {self.loss}.\n{UNCHANGED}")
            is_tensor = isinstance(self.closure_result, Tensor)
            dtype = self.closure_result.dtype if is_tensor else self._layout.dtype
            self.loss_rounding = 4 * torch.finfo(dtype).eps * abs(self.loss)

    @property
    def has_closure(self) -> bool:
        """Whether the loss can be evaluated again, which a line search needs."""
        return self._closure is not None

    def direction_by(self, solve: Callable[[Tensor], Tensor]) -> Tensor:
        """The flat direction for the gradient, with each group's share scaled by its rate over the largest.

        Half of that scaling comes before the solve and half after, so that the direction still descends.
        """
        rates = {name: settings.lr for name, settings in self._settings.items()}
        largest = max(rates.values())
        if min(rates.values()) == largest:
            return solve(self.gradient)

        roots = torch.empty_like(self.gradient)
        for name, span in self._layout.spans.items():
            roots[span] = math.sqrt(rates[name] / largest)
        return roots * solve(roots * self.gradient)

    def set_direction(self, direction: Tensor) -> float:
        """Set the flat direction to subtract from the parameters, and return its slope."""
        direction = self._layout.cast(direction)
        self._direction = self._layout.unflatten(direction)
        slope = float(self.gradient @ direction)
        if not math.isfinite(slope):
            raise NonFiniteError(f"The step is NaN or infinite. {UNCHANGED}\nUse more damping, or float64.")
        return slope

    def apply(self, slope: float, max_length: float, divergence_ratio: Callable[[], float]) -> StepOutcome:
        """Step by ``max_length`` or, with a closure, to the lowest loss within that length.

        If the step leaves the trust region, it is tried again with a shorter limit. If no trial is
        acceptable, or one raises or is interrupted, the parameters go back to the start.

        Args:
            slope: The result of `set_direction`.
            max_length: The longest step to try.
            divergence_ratio: Returns the divergence at the current parameters over its bound, which is at
                most 1 inside the trust region.
        """
        safety_factor = 0.998  # the first retry aims just inside the bound
        try:
            for _ in range(_MAX_TRIALS):
                if self.has_closure:
                    length, loss = self._line_search(slope, max_length)
                else:
                    length = max_length
                    loss = math.nan
                if not self._move_to(length):
                    raise NonFiniteError(
                        f"The step would overflow a parameter. {UNCHANGED}\nUse a smaller lr."
                    )

                ratio = divergence_ratio() if length else 0.0
                if ratio <= 1:
                    return StepOutcome(length, max_length, ratio, loss)

                # A divergence grows about as the square of the length, so length / sqrt(ratio) should meet
                # the bound. It may fall more slowly than that, so each retry aims further inside the bound.
                max_length = length * max(safety_factor / math.sqrt(ratio), 0.1)
                if ratio < 100:  # otherwise the floor of 0.1 set the length, not the safety factor
                    safety_factor *= 0.9
        except BaseException:
            self._move_to(0.0)
            raise

        self._move_to(0.0)
        return StepOutcome(0.0, max_length, 0.0, self.loss)

    def _line_search(self, slope: float, max_length: float) -> tuple[float, float]:
        """The best length that is found up to ``max_length``, and its loss. Zero if no trial lowers the loss.

        Each trial goes to the minimum of a parabola fitted to three values: the loss at the start, the
        ``slope`` there, and the previous trial's loss. A trial's loss may be NaN or infinite.
        """
        best_length = 0.0
        best_loss = self.loss
        length = min(1.0, max_length)

        for _ in range(_MAX_TRIALS):
            loss = self._loss_at(length)
            predicted_decrease = slope * length
            armijo_loss = self.loss - _ARMIJO_FRACTION * predicted_decrease
            improved = -math.inf < loss <= min(best_loss, armijo_loss)
            if improved:
                best_length = length
                best_loss = loss

            if predicted_decrease <= self.loss_rounding:
                break  # the loss cannot show the effect of so short a step
            if best_length and not improved:
                break  # an earlier trial was better

            # In units of this trial's length, the parabola is loss(0) - predicted_decrease x + curvature x^2.
            curvature = loss - self.loss + predicted_decrease if math.isfinite(loss) else math.inf
            x_at_minimum = predicted_decrease / (2 * curvature) if curvature > 0 else math.inf
            factor = min(x_at_minimum, max_length / length)
            if improved and abs(factor - 1) <= _LENGTH_TOLERANCE:
                break

            max_factor = 4.0 if improved else 0.5  # after a failed trial, at least halve the length
            length *= min(max(factor, 0.1), max_factor)

        return best_length, best_loss

    def _loss_at(self, length: float) -> float:
        """The loss after a step. The closure reuses its first call's random draws, such as dropout masks."""
        assert self._closure is not None
        if not self._move_to(length):
            return math.inf
        try:
            with with_global_states(self._rng_states), torch.enable_grad():
                closure_result = self._closure()
        except ValueError:  # which torch.distributions raises for an argument outside its domain
            return math.inf
        return self._penalised_loss(closure_result)

    def _move_to(self, length: float) -> bool:
        """Move to ``start - length * direction``. If that would overflow, move nothing and return False."""
        new_values = []
        for name, start in self._start.items():
            direction = self._direction[name].to(start.device)
            new_values.append(start.add(direction, alpha=-length).to(start.dtype))

        # A finite sum shows quickly that all elements are finite, but the sum alone may overflow.
        if not all(values.sum().isfinite() or values.isfinite().all() for values in new_values):
            return False

        for parameter, values in zip(self._parameters.values(), new_values, strict=True):
            parameter.copy_(values)
        torch.clear_autocast_cache()  # or a closure under the caller's autocast would see the old weights
        return True

    def _gradient_of(self, name: str, parameter: Tensor) -> Tensor:
        """A parameter's dense gradient, with that of weight decay; zeros if it has no gradient."""
        if parameter.grad is None:
            return self._layout.cast(torch.zeros_like(parameter))
        gradient = self._layout.cast(parameter.grad.to_dense())
        if weight_decay := self._settings[name].weight_decay:
            return gradient + weight_decay * self._layout.cast(parameter)
        return gradient

    def _penalised_loss(self, closure_result: Any) -> float:
        """The closure's result as a float, plus ``weight_decay / 2`` times the parameters' squared norm."""
        is_number = isinstance(closure_result, float | int)
        is_scalar_tensor = isinstance(closure_result, Tensor) and closure_result.numel() == 1
        if not (is_number or is_scalar_tensor):
            raise ArgumentError(
                f"The closure returned {closure_result!r:.60}.\nReturn the mean loss, one number."
            )

        squared_norms: dict[float, float] = defaultdict(float)  # by weight decay
        for name, values in self._parameters.items():
            if weight_decay := self._settings[name].weight_decay:
                squared_norms[weight_decay] += float(to_float64(values).square().sum())
        penalty = sum(weight_decay / 2 * squared_norm for weight_decay, squared_norm in squared_norms.items())
        return self._replicas.mean(float(closure_result)) + penalty
