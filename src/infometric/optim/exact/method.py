"""One step of the exact natural gradient, ``parameters -= length * (G + damping Id)^-1 gradient``.

A step reads the gradient (``update.py``), plans a measurement of the metric (``measurement.py``), makes it if
one is due and solves for the direction (``running_metric.py``), and then moves along that direction within a
trust region (``trust_region.py``).

A step is on a *full batch* if it has a closure whose loss is the same function as in the last step. It can
then be much bolder than on a minibatch, since the line search sees everything that the step changes.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.numerics import absmax
from infometric.engine.engine import Engine
from infometric.estimators.probe import Exact, Probe
from infometric.geometry.factors import Geometry
from infometric.geometry.families.base import Family
from infometric.metric.base import Metric
from infometric.optim.batches import Observations, ObservedBatches
from infometric.optim.exact.hyperparameters import Hyperparameters
from infometric.optim.exact.measurement import MeasurementPlan, minibatch_structure, plan_measurement
from infometric.optim.exact.running_metric import RunningMetric
from infometric.optim.exact.trust_region import MINIBATCH_RADIUS, TrustRegion
from infometric.optim.exact.update import ParameterUpdate
from infometric.optim.groups import Groups
from infometric.optim.replicas import Replicas

# If the key "chooses" of a saved state is false or missing, the optimizer that saved it used one structure
# for all steps. Unless the user gave that structure, it is dense for up to this many parameters, else K-FAC.
_MAX_DENSE_IN_FIXED_STATE = 1000


@dataclass(frozen=True)
class ExactArguments:
    """The optimizer's arguments that are neither in a parameter group nor in a saved state."""

    family: Family
    structure: str | None
    estimator: Exact | Probe | None
    reduction: str | None


class ExactMethod:
    """Takes exact steps, and keeps what they have learnt: the metric, the damping and the trust region."""

    def __init__(
        self, engine: Engine, geometry: Geometry, arguments: ExactArguments, replicas: Replicas, seed: int
    ) -> None:
        structure = arguments.structure
        self._engine = engine
        self._arguments = arguments
        self._replicas = replicas
        self._chooses_structure = structure is None  # whether each step picks its own structure
        if structure is None:
            structure = minibatch_structure(engine.layout.size)
        self._running_metric = RunningMetric(engine, geometry, structure)
        self._history = _StepHistory(seed)
        self._trust_region = TrustRegion()

    @property
    def metric(self) -> Metric | None:
        """The metric that the last step used; None before the first step."""
        return self._running_metric.metric

    def check(self, groups: Groups) -> None:
        """Refuse a bad setting now, rather than at the first step."""
        self._hyperparameters(groups, self._running_metric.structure, has_closure=False)

    def step(self, groups: Groups, observations: Observations, closure: Callable[[], Any] | None) -> Any:
        """Take a step, with a line search if there is a closure. Returns the closure's first result."""
        has_closure = closure is not None
        current_structure = self._running_metric.structure

        update = ParameterUpdate(self._engine, groups, closure, self._replicas)
        is_full_batch = has_closure and self._trust_region.is_full_batch(update.loss, update.loss_rounding)

        batches = [batch for of_rank in self._replicas.gather(observations.batches) for batch in of_rank]
        observed = ObservedBatches(self._engine, batches)
        plan = plan_measurement(
            None if self._chooses_structure else current_structure,
            self._arguments.estimator,
            groups[0],
            observed,
            self._running_metric.geometry,
            is_full_batch,
        )
        hyperparameters = self._hyperparameters(groups, plan.structure, has_closure)
        if hyperparameters.max_length(is_full_batch) < math.inf:  # or else the line search finds the scale
            self._require_reduction(observed)
        self._measure_if_due(plan, hyperparameters, observed)

        # On separable data the loss falls for ever. Stop before the metric, which falls with it, underflows.
        smallest_gradient = math.sqrt(torch.finfo(self._engine.layout.dtype).tiny)
        if absmax(update.gradient) > smallest_gradient and hyperparameters.lr:
            self._move(update, hyperparameters, observed, is_full_batch)

        self._history.steps += 1
        return update.closure_result

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as tensors and plain values."""
        return {
            "for": self._compatibility_record(self._running_metric.structure),
            "chooses": self._chooses_structure,
            "curvature": self._running_metric.state_dict(),
            "history": asdict(self._history),
            "control": self._trust_region.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`, or refuse one that another optimizer saved."""
        structure = self._structure_to_load(saved)
        if saved.get("for") != self._compatibility_record(structure):
            raise ArgumentError(
                "The state is from another kind of optimizer, or one with another structure, family, "
                "distance or parameters.\nBuild this one with the model and arguments of the saved one."
            )

        self._running_metric.load_state_dict(saved["curvature"], structure)
        self._chooses_structure = saved.get("chooses", False) and self._arguments.structure is None
        # A run from before the reduction had to be named goes on as it began.
        self._history = _StepHistory(**{"reduction_is_settled": True} | saved["history"])
        self._trust_region = TrustRegion.from_state_dict(saved["control"])

    def _hyperparameters(self, groups: Groups, structure: str, has_closure: bool) -> Hyperparameters:
        return Hyperparameters.from_groups(groups, structure, self._engine.layout.size, has_closure)

    def _require_reduction(self, observed: ObservedBatches) -> None:
        """Refuse to go on if the step's length depends on a reduction that the user has not named."""
        if self._arguments.reduction is None and not self._history.reduction_is_settled:
            if observed.mean_positions > 1:
                raise ArgumentError(
                    f"An example has {observed.mean_positions:,.0f} positions, such as tokens or outputs, "
                    "and the length of an exact step depends on how the loss joins them.\n"
                    'Pass reduction="mean", as for PyTorch\'s losses by default, or reduction="sum".'
                )
            self._history.reduction_is_settled = True

    def _measure_if_due(
        self, plan: MeasurementPlan, hyperparameters: Hyperparameters, observed: ObservedBatches
    ) -> None:
        """Measure the metric, unless the last measurement has the planned structure and is recent enough."""
        running_metric = self._running_metric
        history = self._history

        age = history.steps - history.measured
        max_age = min(hyperparameters.refresh, 2 * history.measured)  # early on, the metric changes quickly
        is_usable = running_metric.metric is not None and running_metric.structure == plan.structure
        if is_usable and age < max_age:
            return

        decay = hyperparameters.averaging**age
        running_metric.measure(observed.batches, plan, decay, history.probe_seed)
        history.measured = history.steps

    def _move(
        self,
        update: ParameterUpdate,
        hyperparameters: Hyperparameters,
        observed: ObservedBatches,
        is_full_batch: bool,
    ) -> None:
        """Move the parameters. With a closure, also adapt the damping and the trust region to how it went."""
        trust_region = self._trust_region
        damping = self._damping(hyperparameters, update.has_closure, is_full_batch)
        # One minibatch's loss cannot show the harm that a bold step does to the others.
        radius = trust_region.radius if is_full_batch else MINIBATCH_RADIUS

        slope, trusted_length = self._set_direction(update, hyperparameters, observed, damping, radius)
        max_length = min(hyperparameters.max_length(is_full_batch), trusted_length)

        if hyperparameters.max_divergence is None:
            bound = trust_region.divergence_bound(self._arguments.family, is_full_batch)
            divergence_ratio = observed.divergence_ratio(self._engine.runner.family, bound, per_example=False)
        else:
            bound = hyperparameters.max_divergence
            divergence_ratio = observed.divergence_ratio(
                self._running_metric.geometry, bound, per_example=True
            )

        outcome = update.apply(slope, max_length, lambda: self._replicas.mean(divergence_ratio()))
        if not update.has_closure:
            return

        trust_region.last_loss = outcome.loss
        if slope * min(1.0, outcome.max_length) <= update.loss_rounding:
            return  # the line search saw only rounding

        region_adapts = is_full_batch and hyperparameters.max_divergence is None
        if not region_adapts:
            trust_region.adapt_damping(damping, outcome.length, outcome.max_length)
            return

        # A step that the default bound cut short is no reason to damp less, so compare with the first limit.
        trust_region.adapt_damping(damping, outcome.length, max_length)
        if outcome.length:
            trust_region.adapt_radius(outcome.length, trusted_length, outcome.divergence_ratio)
            if outcome.divergence_ratio:
                decrease_ratio = (update.loss - outcome.loss) / (slope * outcome.length)
                trust_region.adapt_divergence_bound(outcome.divergence_ratio * bound, decrease_ratio)

    def _damping(self, hyperparameters: Hyperparameters, has_closure: bool, is_full_batch: bool) -> float:
        """This step's relative damping. It adapts only with a closure, and has a floor on a minibatch."""
        if not has_closure:
            return hyperparameters.minibatch_damping
        adapted = self._trust_region.damping or hyperparameters.initial_damping
        if is_full_batch:
            return adapted
        return max(adapted, hyperparameters.minibatch_damping)

    def _set_direction(
        self,
        update: ParameterUpdate,
        hyperparameters: Hyperparameters,
        observed: ObservedBatches,
        damping: float,
        radius: float,
    ) -> tuple[float, float]:
        """Solve for the direction ``d``, and give it to the ``update``.

        Returns:
            The direction's slope, and the length at which the metric predicts that a step along it leaves
            the trust region.
        """
        running_metric = self._running_metric
        # The metric sums over each example's positions, so a loss that averages them is scaled to match.
        scale = observed.mean_positions if self._arguments.reduction == "mean" else 1.0

        def solve(gradient: Tensor) -> Tensor:
            return running_metric.solve(scale * gradient, damping, scale * hyperparameters.weight_decay)

        # Every rank has the same metric, but only up to rounding. So all follow the first.
        direction, output_trace = self._replicas.run_on_one(
            lambda: (update.direction_by(solve), running_metric.output_trace)
        )
        slope = update.set_direction(direction)

        # The largest v^T G v that a step v may have. To second order, the KL divergence is v^T G v / 2, and
        # the squared energy distance is v^T G v (Thomas et al., appendices A and B).
        if hyperparameters.max_divergence is None:
            max_squared_norm = radius * radius * output_trace
        elif running_metric.kind == "Fisher":
            max_squared_norm = 2 * hyperparameters.max_divergence
        else:
            max_squared_norm = hyperparameters.max_divergence

        squared_norm = scale * slope  # this is d^T (G + damping Id) d, which bounds d^T G d
        trusted_length = math.sqrt(max_squared_norm / squared_norm) if squared_norm > 0 else 0.0
        return slope, trusted_length

    def _structure_to_load(self, saved: dict[str, Any]) -> str:
        """The structure that the metric of a saved state must have, for this optimizer to load it."""
        if self._arguments.structure is not None:
            return self._arguments.structure
        if saved.get("chooses", False):
            structure: str = saved["for"]["structure"]
            return structure
        return "dense" if self._engine.layout.size <= _MAX_DENSE_IN_FIXED_STATE else "kfac"

    def _compatibility_record(self, structure: str) -> dict[str, Any]:
        """What a saved state and the optimizer that loads it must have in common."""
        shapes = {name: list(shape) for name, shape in self._engine.layout.shapes.items()}
        return {"structure": structure, "geometry": repr(self._running_metric.geometry), "shapes": shapes}


@dataclass
class _StepHistory:
    """The optimizer's counters. The fields' names are keys of a saved state.

    Attributes:
        seed: The user's seed.
        steps: The number of steps so far.
        measured: The step at which the metric was last measured.
        reduction_is_settled: Whether a loss without a named reduction may be taken for a sum.
    """

    seed: int
    steps: int = 0
    measured: int = 0
    reduction_is_settled: bool = False

    @property
    def probe_seed(self) -> int:
        """The seed of this step's probes, which differs for every user's seed and step."""
        return self.seed << 40 | self.steps
