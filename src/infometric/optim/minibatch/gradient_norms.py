"""Judge a gradient by its norm, which is the one number that every step brings to the host."""

from dataclasses import dataclass
from typing import NamedTuple

_RECENT_WEIGHT = 0.1
_SQUARES_WEIGHT = 0.05
_SURPRISE = 1.4  # times the recent norm

# After an outlier, or a fast fall of the loss, old squares would stall the steps for long.
_STALE = 0.15  # the recent norm, over the root of the mean square
_STALE_WEIGHT = 0.3


class Verdict(NamedTuple):
    """What to do with one gradient.

    Attributes:
        weight: Its weight in the running mean squares.
        clipping: The factor on its direction, which is below 1 if it is surprisingly large.
    """

    weight: float
    clipping: float

    @property
    def is_surprising(self) -> bool:
        """Whether it is much larger than the recent ones, as from an outlier or a growing oscillation."""
        return self.clipping < 1


@dataclass
class GradientNorms:
    """Running averages of the gradient's norm. The fields' names are keys of a saved state.

    Attributes:
        recent: The mean norm of the last few steps.
        mean_square: The mean squared norm, with the weights of each coordinate's mean square.
    """

    recent: float = 0.0
    mean_square: float = 0.0

    def add(self, norm: float, step: int) -> Verdict:
        """Add the norm of a step, which counts from 1."""
        limit = _SURPRISE * self.recent
        clipping = limit / norm if 0 < limit < norm else 1.0
        self.recent += (norm - self.recent) * max(_RECENT_WEIGHT, 1 / step)

        is_stale = self.recent**2 < _STALE**2 * self.mean_square
        weight = max(_STALE_WEIGHT if is_stale else _SQUARES_WEIGHT, 1 / step)
        self.mean_square += (norm**2 - self.mean_square) * weight
        return Verdict(weight, clipping)
