"""How long the default steps are, and how fast the weights decay, as training goes on.

The model holds nearly the average of its iterates, as in Defazio et al. (2024). That is the same as stepping
along a mixture of the newest direction and a long average of the earlier ones. So the schedule needs no end,
and there is no other set of weights to evaluate. The constants are empirical.
"""

WARMUP = 20  # steps
_PATIENCE = 200  # steps, after which both parts of the mixture shrink
_NEWEST_LENGTH = 3.6  # over lr times the reach
_AVERAGE_LENGTH = 2.5
_HORIZON = 5  # the long average spans about one in so many of the steps so far

# The decay with one parameter for each example, and the largest. A classifier also overfits by growing sure
# of itself, while a regression may have no noise to overfit.
_CLASS_DECAYS = (0.05, 0.06)
_OTHER_DECAYS = (0.012, 0.012)
_HALF_EPOCHS = 8  # after so many passes over the data, the decay has half of its size


def warmup(step: int) -> float:
    """The factor by which the first steps are shortened."""
    return min(1.0, step / WARMUP)


def average_weight(step: int) -> float:
    """The weight of a step's direction in the long average."""
    return _HORIZON / (step + _HORIZON)


def lengths(step: int, momentum: float) -> tuple[float, float]:
    """The multiples of the newest direction and of the long average in a step, over ``lr``."""
    age = 1 + step / _PATIENCE
    newest = (1 - momentum) * _NEWEST_LENGTH / age
    average = momentum * _AVERAGE_LENGTH / age**0.75
    return warmup(step) * newest, warmup(step) * average


def default_decay(parameters: int, examples: float, positions: float, seen: int, has_classes: bool) -> float:
    """The decay towards the initial weights, which erases nothing that a pretrained model knows.

    A model overfits only on repeated examples, and the more so the larger it is.

    Args:
        parameters: The number of trained parameters.
        examples: The number of examples in the training set; infinite if none has come again.
        positions: The number of predictions in an example.
        seen: The number of examples in all steps so far.
        has_classes: Whether the model predicts classes.
    """
    epochs = seen / examples
    at_one, largest = _CLASS_DECAYS if has_classes else _OTHER_DECAYS
    decay = min(at_one * (parameters / examples) ** 2 / positions, largest)
    return decay * epochs / (epochs + _HALF_EPOCHS)
