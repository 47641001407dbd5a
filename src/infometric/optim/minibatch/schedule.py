"""How long the default steps are, and how strongly they are regularised, as training goes on.

The model holds nearly the average of its iterates, as in Defazio et al. (2024). That is the same as stepping
along a mixture of the newest direction and a long average of the earlier ones. So the schedule needs no end,
and there is no other set of weights to evaluate. The constants are empirical.

*Crowding* is the number of parameters for each example of the training set.
"""

import math

_WARMUP = 8  # steps
_PATIENCE = 200  # steps, after which they shorten as 1 / t
_LATE = 1500  # steps, after which they shorten only as 1 / sqrt(t)
_NEWEST_LENGTH = 4.5  # over lr times the reach
_AVERAGE_LENGTH = 2.3
_HORIZON = 5  # the long average spans about one in so many of the steps so far

# Stopping early regularises too. So each of these is a final size, and the epochs after which it has half.
_CLASS_PRIOR = (2.0, 30)
_OTHER_PRIOR = (3.0, 60)
_DECAY = (0.09, 8)
_FULL_DECAY = 1.34  # the crowding from which the decay is whole
_LEAST_DECAY = 1e-3  # a smaller one is not worth a pass over the parameters


def warmup(step: int) -> float:
    """The factor by which the first steps are shortened."""
    return min(1.0, step / _WARMUP)


def annealing(step: int) -> float:
    """The factor by which later steps are shortened."""
    age = min(step, math.sqrt(_LATE * step))
    return 1 / (1 + age / _PATIENCE)


def average_weight(step: int) -> float:
    """The weight of a step's direction in the long average."""
    return _HORIZON / (step + _HORIZON)


def lengths(step: int, momentum: float) -> tuple[float, float]:
    """The multiples of the newest direction and of the long average in a step, over ``lr``."""
    length = warmup(step) * annealing(step)
    return length * (1 - momentum) * _NEWEST_LENGTH, length * momentum * _AVERAGE_LENGTH


def prior_share(epochs: float, crowding: float, has_classes: bool) -> float:
    """The factor on the prior. A crowded regression needs it sooner, and a crowded classifier has a decay."""
    if has_classes:
        return _setting_in(epochs, *_CLASS_PRIOR) / (1 + crowding)
    return _setting_in(epochs * max(crowding, 1.0), *_OTHER_PRIOR)


def decay(epochs: float, crowding: float, positions: float) -> float:
    """A classifier's decay, over a step's length, if each example has so many ``positions``."""
    size = _setting_in(epochs, *_DECAY) * min((crowding / _FULL_DECAY) ** 2 / positions, 1.0)
    return size if size >= _LEAST_DECAY else 0.0


def _setting_in(epochs: float, final: float, half: float) -> float:
    return final * epochs / (epochs + half)
