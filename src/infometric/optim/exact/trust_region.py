"""The default trust region and the damping, and how they adapt from step to step.

Two limits keep a step safe. The *radius* sets its first length: how far the metric may predict that it moves
the outputs, such as logits. The *divergence bound* is then checked by running the model: how far its output
distribution has really moved.

The *damping* is added to the metric's diagonal before it is inverted, here as a multiple of its mean
eigenvalue. A step's *length* is a multiple of the direction that the solve gives (see update.py).
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gaussian, KnownStdGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical

MINIBATCH_RADIUS = 0.14

# The default bounds on the KL divergence per prediction, such as a token. Between classes, the divergence
# grows only in proportion to a change in the logits. For other distributions it grows as the change's square
# or exponential, so examples outside a minibatch can suffer far more than those inside it.
_CLASSIFICATION_BOUND = 0.25
_MINIBATCH_BOUND = 0.05
_FULL_BATCH_BOUND = 0.25

_MIN_DAMPING = 1e-12
_MAX_DAMPING = 1e4

# The field of `TrustRegion` that each key of a saved state holds.
_FIELD_OF_KEY = {"damping": "damping", "reach": "radius", "loss": "last_loss", "earned": "safe_divergence"}


@dataclass
class TrustRegion:
    """What the optimizer has learnt from its line searches so far. Steps without a closure change nothing.

    Attributes:
        damping: The relative damping; None before it first adapts.
        radius: The radius on a full batch.
        last_loss: The loss at the end of the last step; None before the first.
        safe_divergence: The divergence that the last step has shown to be safe on a full batch.
    """

    damping: float | None = None
    radius: float = 1.0
    last_loss: float | None = None
    safe_divergence: float = 0.0

    def is_full_batch(self, loss: float, rounding: float) -> bool:
        """Whether a closure seems to be the last step's function again, rather than a new minibatch's loss.

        It does if its ``loss`` is the one at which the last step ended, up to ``rounding``.
        """
        return self.last_loss is None or abs(loss - self.last_loss) <= rounding

    def divergence_bound(self, family: Family, is_full_batch: bool) -> float:
        """The default bound on the KL divergence. It rises only for a fit that starts far from its data."""
        if isinstance(family, Categorical | Bernoulli):
            return _CLASSIFICATION_BOUND
        if not is_full_batch:
            return _MINIBATCH_BOUND
        if isinstance(family, Gaussian | KnownStdGaussian) and self.last_loss is not None:
            # In least squares the divergence depends on the targets' units, and the line search already
            # sees all the harm that a step can do.
            return math.inf
        return max(_FULL_BATCH_BOUND, self.safe_divergence)

    def adapt_damping(self, damping: float, length: float, max_length: float) -> None:
        """Damp less after a step that went as far as the metric predicted, and more after a short one.

        Args:
            damping: The relative damping that the step used.
            length: The length that the line search chose. The metric predicts a best length of 1.
            max_length: The longest step that it was allowed.
        """
        fraction = length / min(1.0, max_length)
        if fraction >= 0.8:
            damping *= 0.1
        elif fraction >= 0.4:
            damping *= 0.5
        elif fraction < 0.2:
            damping *= 4
        self.damping = min(max(damping, _MIN_DAMPING), _MAX_DAMPING)

    def adapt_radius(self, length: float, trusted_length: float, divergence_ratio: float) -> None:
        """Widen the radius after a step that went at least 80% of the way to either limit.

        Args:
            length: The length of the step.
            trusted_length: The length at which it would have reached the radius.
            divergence_ratio: Its divergence over the bound, which grows as the square of the length.
        """
        if length >= 0.8 * trusted_length or divergence_ratio >= 0.8**2:
            self.radius *= 4

    def adapt_divergence_bound(self, divergence: float, decrease_ratio: float) -> None:
        """Let the next step cause this step's ``divergence``, or more if the loss is far from its minimum.

        ``decrease_ratio`` is the fall in the loss over what its slope predicted. From 0.9 up the loss was
        still nearly linear, so four times the length is allowed, which is 16 times the divergence.
        """
        self.safe_divergence = 16 * divergence if decrease_ratio >= 0.9 else divergence

    def state_dict(self) -> dict[str, Any]:
        """The fields, under the keys of a saved state."""
        return {key: getattr(self, field) for key, field in _FIELD_OF_KEY.items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `state_dict`. A key that an older state lacks gets its default."""
        return cls(**{_FIELD_OF_KEY[key]: value for key, value in state.items()})
