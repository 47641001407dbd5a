"""Natural gradient descent, in the Fisher or the energetic metric.

`NaturalGradient` is a torch optimizer. `natural_direction` is its central solve alone, for a training loop of
your own.
"""

from infometric.optim.direction import natural_direction
from infometric.optim.optimizer import NaturalGradient

__all__ = ["NaturalGradient", "natural_direction"]
