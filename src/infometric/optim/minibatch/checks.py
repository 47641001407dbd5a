"""Check the real KL divergence of some steps, and shorten the steps that follow to keep it near a target.

A check runs the model before and after the step, so most steps go without. They are safe because a step's
size changes slowly: the gradient is normalised, and an unusual one is clipped.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

_TOLERANCE = 2.0  # a checked step is shortened if it exceeds the target by more
_MAX_GROWTH = 1.5  # of the steps' length from one check to the next
_MAX_TRIALS = 20


@dataclass
class Checks:
    """What the checks have found.

    Attributes:
        scale: The factor on the steps' length, at most 1.
        checked_length: The length of the last checked step, before that factor.
        next_step: The step from which the next check is due.
    """

    scale: float = 1.0
    checked_length: float = 0.0
    next_step: int = 0

    def is_urgent(self, length: float) -> bool:
        """Whether the warm-up or a scheduler has made a step much longer than any that was just checked."""
        return length > _MAX_GROWTH * self.checked_length

    def record(self, step: int, length: float, ratio: float) -> None:
        """Adapt to a step whose divergence was ``ratio`` times its target."""
        change = max(ratio, _MAX_GROWTH**-2) ** -0.5  # the divergence grows as the square of the length
        self.scale = min(self.scale * max(change, 0.1), 1.0)
        self.checked_length = length
        is_calm = self.scale == 1 and ratio < 0.25
        self.next_step = step + math.ceil((4 if is_calm else 1) * math.sqrt(step))


def move_within_target(
    parameters: Collection[Tensor], move: Callable[[], None], ratio_of: Callable[[], float]
) -> tuple[float, int]:
    """Call ``move``, and take back as much of it as the target requires.

    Args:
        parameters: What ``move`` changes.
        move: Takes the step.
        ratio_of: Runs the model, and returns the step's divergence over the target.

    Returns:
        The ratio of the whole step, and how often the model was run.
    """
    starts = [parameter.clone() for parameter in parameters]
    try:
        move()
        first_ratio = ratio = ratio_of()
        for trial in range(1, _MAX_TRIALS + 1):
            if ratio <= _TOLERANCE:
                return first_ratio, trial
            for parameter, start in zip(parameters, starts, strict=True):
                parameter.lerp_(start, 1 - max(ratio**-0.5, 0.1))
            torch.clear_autocast_cache()
            ratio = ratio_of()
    except BaseException:
        _restore(parameters, starts)
        raise
    _restore(parameters, starts)
    return first_ratio, _MAX_TRIALS


def _restore(parameters: Collection[Tensor], starts: list[Tensor]) -> None:
    for parameter, start in zip(parameters, starts, strict=True):
        parameter.copy_(start)
