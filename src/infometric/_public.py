"""The public names of ``infometric``, and nothing else."""

import infometric.families as families
from infometric.api import fisher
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
from infometric.estimators.factored import Exact, Probe
from infometric.estimators.labelled import Empirical, Score
from infometric.structures.metric import Metric

__all__ = [  # noqa: RUF022
    # Compute
    "fisher",
    "Metric",
    "families",
    # Estimators
    "Exact",
    "Probe",
    "Score",
    "Empirical",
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
]
