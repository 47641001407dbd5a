"""Natural gradient descent, in the Fisher or the energetic metric."""

from infometric.optim.direction import natural_direction
from infometric.optim.optimizer import NaturalGradient

__all__ = ["NaturalGradient", "natural_direction"]
