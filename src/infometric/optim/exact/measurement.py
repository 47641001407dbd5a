"""Choose how a step measures the metric: exactly on a full batch, and cheaply on minibatches.

The *structure* is the form in which the metric is stored, such as ``"dense"`` or ``"kfac"``. The *estimator*
sets the backward passes, each of which gives one gradient for every example.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from infometric.estimators.probe import Exact, Probe
from infometric.geometry.factors import Geometry
from infometric.optim.batches import ObservedBatches
from infometric.optim.exact.hyperparameters import structure_defaults

# The most parameters for which the default structure is dense. At the minibatch limit the dense matrix costs
# about as little as K-FAC. At the full-batch limit it costs a few hundred gradients, for any batch size.
_MAX_DENSE_ON_MINIBATCH = 100
_MAX_DENSE_ON_FULL_BATCH = 1000

# What an exact step may cost by default: some seconds on one core, and a largest matrix of this size.
_MAX_EXACT_MULTIPLICATIONS = 1e11
_MAX_EXACT_ELEMENTS = 1e8


class MeasurementPlan(NamedTuple):
    """How to measure the metric.

    Attributes:
        structure: The structure of the metric.
        estimator: The estimator of the metric.
        kept_gradients: If nonzero, a dense metric is kept as up to this many gradients, and the matrix is
            never formed.
    """

    structure: str
    estimator: Exact | Probe
    kept_gradients: int = 0


def minibatch_structure(parameters: int) -> str:
    """The default structure on minibatches, for a model with this many parameters."""
    return "dense" if parameters <= _MAX_DENSE_ON_MINIBATCH else "kfac"


def plan_measurement(
    structure: str | None,
    estimator: Exact | Probe | None,
    group: Mapping[str, Any],
    observed: ObservedBatches,
    geometry: Geometry,
    is_full_batch: bool,
) -> MeasurementPlan:
    """Choose the structure and the estimator, where the user has left them as None.

    Args:
        structure: The user's structure.
        estimator: The user's estimator.
        group: The optimizer's parameter group.
        observed: The batches to measure on.
        geometry: Gives the metric's matrix in output space.
        is_full_batch: Whether the step does a line search on the same loss as the last step did.
    """
    parameters = observed.engine.layout.size
    if is_full_batch and structure in (None, "dense"):
        if structure == "dense" and estimator is None:
            estimator = _default_estimator("dense")
        plan, is_affordable = _plan_exact_solve(estimator, group, observed, geometry)
        if structure == "dense" or is_affordable:
            return plan
        structure = "dense" if parameters <= _MAX_DENSE_ON_FULL_BATCH else "kfac"

    if structure is None:
        structure = minibatch_structure(parameters)
    return MeasurementPlan(structure, estimator or _default_estimator(structure))


def _plan_exact_solve(
    estimator: Exact | Probe | None, group: Mapping[str, Any], observed: ObservedBatches, geometry: Geometry
) -> tuple[MeasurementPlan, bool]:
    """The plan for an exact solve with a dense metric, and whether it is cheap enough to be the default."""
    parameters = observed.engine.layout.size
    passes = observed.exact_passes(geometry)
    if estimator is None:
        estimator = Probe(passes)
    elif isinstance(estimator, Probe):
        passes = min(passes, estimator.passes)
    rows = observed.examples * passes  # one gradient for each example and pass

    # Averaging the metric, or using it for several steps, needs the matrix itself, and not just the rows.
    needs_matrix = group["averaging"] or (group["refresh"] or 1) > 1
    keeps_rows = rows < parameters and not needs_matrix
    system_size = rows if keeps_rows else parameters

    # Forming the system and the backward passes, and then the Cholesky factorisation.
    multiplications = rows * parameters * (system_size + 2 * observed.mean_positions) + system_size**3 / 3
    elements = system_size * parameters
    is_affordable = multiplications <= _MAX_EXACT_MULTIPLICATIONS and elements <= _MAX_EXACT_ELEMENTS
    return MeasurementPlan("dense", estimator, rows if keeps_rows else 0), is_affordable


def _default_estimator(structure: str) -> Probe:
    return Probe(structure_defaults(structure).passes)
