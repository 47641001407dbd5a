"""Energy scores: the losses for which the energetic natural gradient is the Gauss-Newton method."""

from infometric.geometry.energetic.losses import energy_score, gaussian_crps

__all__ = ["energy_score", "gaussian_crps"]
