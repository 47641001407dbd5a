"""Step control with a closure: a line search, and the damping and trust region that learn from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_TRIALS = 20
_SUFFICIENT = 1e-4  # the share of the linear prediction that a step must gain (Armijo)
_CLOSE = 0.15  # a step this near to the fitted parabola's minimum is not refined
_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e4


def line_search(
    loss_at: Callable[[float], float], start: float, slope: float, limit: float, noise: float
) -> tuple[float, float]:
    """Look for the lowest loss along a direction, by fitting parabolas.

    Args:
        loss_at: The loss after a step of some length. It may be NaN or infinite.
        start: The loss before.
        slope: How fast it falls there.
        limit: The longest step allowed.
        noise: The change in the loss that rounding can hide.

    Returns:
        The length and its loss. The length is zero if no trial lowered the loss.
    """
    best, lowest, length = 0.0, start, min(1.0, limit)
    for _ in range(_TRIALS):
        loss, gain = loss_at(length), slope * length
        better = -math.inf < loss <= min(lowest, start - _SUFFICIENT * gain)
        if better:
            best, lowest = length, loss
        if gain <= noise or (best and not better):
            break
        bend = loss - start + gain if math.isfinite(loss) else math.inf
        ratio = min(gain / (2 * bend) if bend > 0 else math.inf, limit / length)
        if better and abs(ratio - 1) <= _CLOSE:
            break
        length *= min(max(ratio, 0.1), 4.0 if better else 0.5)
    return best, lowest


@dataclass
class Control:
    """What the steps so far have taught.

    Attributes:
        damping: The relative damping; None before the first step.
        reach: How far a step may move the outputs.
        loss: Where the last step ended; None before the first.
    """

    damping: float | None = None
    reach: float = 1.0
    loss: float | None = None

    def repeats(self, loss: float, noise: float) -> bool:
        """Whether the closure seems to be the last step's function again, rather than a new batch."""
        return self.loss is None or abs(loss - self.loss) <= noise

    def adapt_damping(self, damping: float, length: float, limit: float) -> None:
        """Damp less after a step that went as far as the metric foretold, and more after a short one."""
        share = length / min(1.0, limit)
        factor = 0.1 if share >= 0.8 else 0.5 if share >= 0.4 else 1 if share >= 0.2 else 4
        self.damping = min(max(damping * factor, _LEAST_DAMPING), _MOST_DAMPING)
