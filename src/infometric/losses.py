"""Energy scores: the losses for which the energetic natural gradient is the Gauss-Newton method.

The energetic information is to these losses what the Fisher information is to the log loss: their
expected Hessian in the model's output, when the labels are drawn from the model.
"""

from infometric.geometry.energetic.losses import energy_score, gaussian_crps

__all__ = ["energy_score", "gaussian_crps"]
