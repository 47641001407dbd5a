"""The public names of ``infometric``, and nothing else."""

import infometric.distances as distances
import infometric.families as families
import infometric.losses as losses
from infometric.api import energetic, fisher
from infometric.core.errors import (
    ArgumentError,
    DataError,
    ErrorBarWarning,
    InfometricError,
    MixingError,
    ModelError,
    NonFiniteError,
    ShapeError,
    TooLargeError,
)
from infometric.estimators.adaptive import Adaptive
from infometric.estimators.factored import Exact, Probe
from infometric.estimators.labelled import Empirical, Score
from infometric.geometry.embedding import DistanceError
from infometric.structures.metric import Metric

__all__ = [  # noqa: RUF022
    # Compute
    "fisher",
    "Metric",
    "families",
    "energetic",
    # Estimators
    "Exact",
    "Probe",
    "Score",
    "Empirical",
    "Adaptive",
    # Outputs and distances
    "distances",
    "losses",
    # Errors
    "InfometricError",
    "ArgumentError",
    "DataError",
    "MixingError",
    "ModelError",
    "NonFiniteError",
    "ShapeError",
    "TooLargeError",
    "ErrorBarWarning",
    "DistanceError",
]
