"""The public names of ``infometric``. The package imports this module when one of them is first used."""

import infometric.bounds as bounds
import infometric.distances as distances
import infometric.families as families
import infometric.losses as losses
import infometric.optim as optim
import infometric.plot as plot
from infometric.api import energetic, fisher
from infometric.applications.allocation import allocate
from infometric.applications.comparison import approximation_error
from infometric.applications.ewc import ewc_penalty
from infometric.applications.influence import Influence, influence, self_influence
from infometric.applications.laplace.fitting import laplace
from infometric.applications.laplace.posterior import Posterior
from infometric.applications.merging import merge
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
from infometric.core.extras import MissingExtraError
from infometric.core.files import FileError
from infometric.estimators.empirical import Empirical
from infometric.estimators.hessian import Mixed, NegativeHessian
from infometric.estimators.probe import Exact, Probe
from infometric.estimators.score import Score
from infometric.geometry.energetic.embedding import DistanceError
from infometric.hf.text_batches import text_batches
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import load
from infometric.metric.combine import combine
from infometric.metric.solvers import SolveError
from infometric.model.validation import InputWarning
from infometric.quantization.api import quantize
from infometric.quantization.result import QuantizationResult
from infometric.run.checkpoint.options import Checkpoint, CheckpointError
from infometric.run.ranks import RankError
from infometric.schedules.adaptive import Adaptive
from infometric.scores import from_scores, per_sample_scores
from infometric.theory.advice import Advice, advise
from infometric.theory.coordinates import ChangeOfCoordinates
from infometric.theory.expansion import Expansion, expand
from infometric.theory.residual import residual
from infometric.theory.variance import covariance, cross_covariance, optimal_alpha, variance

__all__ = [  # noqa: RUF022
    # Compute
    "fisher",
    "Metric",
    "families",
    "energetic",
    "from_scores",
    "per_sample_scores",
    "Checkpoint",
    "text_batches",
    # Estimators
    "Exact",
    "Probe",
    "Score",
    "Empirical",
    "Adaptive",
    "NegativeHessian",
    "Mixed",
    # Outputs and distances
    "distances",
    "losses",
    # Use a result
    "load",
    "combine",
    "approximation_error",
    "allocate",
    "ewc_penalty",
    "merge",
    "plot",
    # Single examples
    "laplace",
    "Posterior",
    "influence",
    "self_influence",
    "Influence",
    # Quantize
    "quantize",
    "QuantizationResult",
    # Train
    "optim",
    # Variance theory
    "variance",
    "covariance",
    "cross_covariance",
    "optimal_alpha",
    "advise",
    "Advice",
    "bounds",
    "ChangeOfCoordinates",
    "expand",
    "Expansion",
    "residual",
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
    "InputWarning",
    "DistanceError",
    "SolveError",
    "FileError",
    "CheckpointError",
    "RankError",
    "MissingExtraError",
]
