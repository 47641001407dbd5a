"""Check the real KL divergence of some steps, and shorten the steps that follow to keep it near a target.

A check runs the model before and after the step, so most steps go without one. Checks thin out while they
find little, and come at once if the step has grown or the gradient is unusual.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from infometric.core.compat import foreach_copy_
from infometric.geometry.families.base import Family
from infometric.optim.minibatch import schedule
from infometric.optim.minibatch.budget import Account
from infometric.optim.minibatch.heads import has_classes, has_fixed_std

_LEAST_TARGET = 1e-4  # a smaller divergence may be mere rounding
_EARLY_STEPS = 40  # while the model's sensitivity grows fastest

_TOLERANCE = 2.0  # a checked step is shortened if it exceeds the target by more
_CALM = 0.5  # of the target
_TRUSTED = 5  # calm checks in a row, after which a surprise can wait for the budget
_IDLE = 0.2  # of the target
_LEAST_RATIO = 0.04
_MAX_GROWTH = 1.5  # of the steps' scheduled length from one check to the next
_SPACING = 8  # after step t, the next check is due within this many times sqrt(t) steps
_MAX_TRIALS = 20


class Limit(NamedTuple):
    """How far a step may move the predictions of one kind of model.

    Attributes:
        first: The KL divergence per position that the first step may cause.
        target: That which it rises to.
        ramp: The number of steps that the rise takes.
        can_leap: Whether the divergence grows exponentially with the outputs, as for a predicted rate or
            spread. It can then leap from one step to the next, so no check of a risky step is spared.
    """

    first: float
    target: float
    ramp: int
    can_leap: bool

    @classmethod
    def of(cls, family: Family, is_energetic: bool) -> "Limit":
        """The limit for a family, and for the loss that goes with its metric."""
        if has_classes(family):
            return cls(0.035, 0.17, ramp=56, can_leap=False)
        if has_fixed_std(family):  # as if the targets were standardised
            return cls(0.1, 0.1, ramp=1, can_leap=False)
        if is_energetic:  # an outlier sways the gradient of an energy score less than that of a log loss
            return cls(0.008, 0.08, ramp=250, can_leap=True)
        return cls(0.003, 0.03, ramp=250, can_leap=True)

    def at(self, step: int) -> float:
        """The limit of one step.

        It falls with the schedule, or the steps that it shortens would never anneal. Where the divergence can
        leap it does not: a predicted spread that narrows anneals them by itself.
        """
        risen = self.first + (self.target - self.first) * min(step / self.ramp, 1.0)
        return risen if self.can_leap else risen * schedule.annealing(step)


@dataclass
class Checks:
    """What the checks have found. The fields' names are keys of a saved state.

    Attributes:
        scale: The factor on the steps' length, at most 1.
        unit: The factor by which the targets' units scale the divergence.
        checked_length: The length of the last checked step, without the scale.
        calm: How many checks in a row have been well within the target.
        next_step: The step from which the next check is due.
        is_held_back: Whether the scale has proved far too small, so that its recovery must not wait.
        has_surprise: Whether a surprising gradient has come since the last typical step.
    """

    scale: float = 1.0
    unit: float = 1.0
    checked_length: float = 0.0
    calm: int = 0
    next_step: int = 0
    is_held_back: bool = False
    has_surprise: bool = False

    def target(self, limit: Limit, step: int, rate: float) -> float:
        """The KL divergence per position that a step may cause, at ``rate`` times the default ``lr``."""
        # A falling rate must shorten the steps, and not just leave room for the scale to grow.
        return self.unit * max(limit.at(step) * min(rate, 1.0) ** 2, _LEAST_TARGET)

    def carry_surprise(self, is_surprising: bool, is_typical: bool) -> bool:
        """Whether a step counts as surprising. A typical one also answers for those since the last."""
        has_surprise = self.has_surprise or is_surprising
        self.has_surprise = has_surprise and not is_typical
        return has_surprise if is_typical else is_surprising

    def is_due(
        self,
        limit: Limit,
        step: int,
        length: float,
        is_surprising: bool,
        account: Account,
        is_typical: bool = True,
    ) -> bool:
        """Whether to check a step of this ``length``, which may come from a surprisingly large gradient.

        A check that can wait is kept for a step that ``is_typical``, as only that can set the `scale`.
        """
        is_early = step <= _EARLY_STEPS
        has_grown = length > _MAX_GROWTH * self.checked_length
        is_risky = is_early or (is_surprising and self.calm < _TRUSTED)
        if has_grown or (limit.can_leap and is_risky):
            return True
        is_wanted = is_surprising or step >= self.next_step
        is_affordable = account.allows(is_urgent=is_surprising or is_early)
        return is_typical and (self.is_held_back or (is_wanted and is_affordable))

    def record(self, step: int, length: float, ratio: float) -> None:
        """Adapt to a step whose divergence was ``ratio`` times its target."""
        # The divergence grows as the square of the length. One calm batch earns only part of that.
        change = ratio**-0.5 if ratio > 1 else max(ratio, _LEAST_RATIO) ** (-1 / 3)
        self.scale = min(self.scale * max(change, 0.1), 1.0)
        self.is_held_back = ratio < _IDLE and self.scale < 1
        self.checked_length = length
        self.calm = self.calm + 1 if ratio < _CALM else 0
        self.next_step = step + 1 + min(self.calm**2 // 3, int(_SPACING * math.sqrt(step)))


def move_within_target(
    parameters: list[Tensor], move: Callable[[], None], ratio_of: Callable[[], float]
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
    ratios = []
    try:
        move()
        for _ in range(_MAX_TRIALS):
            ratios.append(ratio_of())
            if ratios[-1] <= _TOLERANCE:
                return ratios[0], len(ratios)
            for parameter, start in zip(parameters, starts, strict=True):
                parameter.lerp_(start, 1 - max(ratios[-1] ** -0.5, 0.1))
    except BaseException:
        foreach_copy_(parameters, starts)
        raise
    foreach_copy_(parameters, starts)
    return ratios[0], len(ratios)
