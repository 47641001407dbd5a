"""`NaturalGradient`, a torch optimizer.

A step reads the gradient (``update.py``), plans a measurement of the metric (``measurement.py``), makes it if
one is due and solves for the direction (``running_metric.py``), and then moves along that direction within a
trust region (``trust_region.py``).

A step is on a *full batch* if it has a closure whose loss is the same function as in the last step. It can
then be much bolder than on a minibatch, since the line search sees everything that the step changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.numerics import absmax
from infometric.engine.engine import Engine
from infometric.estimators.probe import Exact, Probe
from infometric.geometry.batch_values import BatchFunction
from infometric.geometry.energetic.distances import DistanceLike
from infometric.geometry.energetic.information import energetic_geometry
from infometric.geometry.families.base import Family
from infometric.geometry.families.lookup import FamilyLike, as_family
from infometric.metric.base import Metric
from infometric.model.batches import copy_to
from infometric.model.runner import Forward
from infometric.optim.batches import ObservedBatches
from infometric.optim.hyperparameters import DEFAULT_LR, Hyperparameters
from infometric.optim.measurement import MeasurementPlan, minibatch_structure, plan_measurement
from infometric.optim.reduction import warn_if_mean_reduction
from infometric.optim.running_metric import RunningMetric
from infometric.optim.trust_region import MINIBATCH_RADIUS, TrustRegion
from infometric.optim.update import ParameterUpdate

# If the key "chooses" of a saved state is false or missing, the optimizer that saved it used one structure
# for all steps. Unless the user gave that structure, it is dense for up to this many parameters, else K-FAC.
_MAX_DENSE_IN_FIXED_STATE = 1000


class NaturalGradient(torch.optim.Optimizer):
    """Natural gradient descent, in the Fisher metric or in the energetic one of Thomas et al. (2016).

        parameters -= lr * (G + damping Id)^-1 gradient,      within a trust region

    The metric ``G`` measures a step by how much it changes the model's predictions, rather than its
    parameters. With the Fisher this is the Gauss-Newton method for the log loss. With a ``distance`` it is
    the Gauss-Newton method for an energy score, such as CRPS.

    Use it like any torch optimizer, but call `observe` with the batch before each `step`. The loss should be
    a mean over the examples. Given a closure, `step` also does a line search and adapts the damping, which
    suits a fit on a full batch.

    Args:
        model: Any module whose examples do not interact in eval mode.
        family: The distribution that the model's output describes, as in `infometric.fisher`.
        distance: A distance between outcomes, as in `infometric.energetic`. None gives the Fisher.
        structure: How to represent the metric: ``"dense"``, ``"kfac"``, ``"implicit"`` or ``"diagonal"``. By
            default a full batch with a closure gets an exact solve if that is affordable, and every other
            step gets K-FAC unless the model is tiny.
        lr: The longest step, as a multiple of the direction. By default 0.1; but while a closure computes
            the same function and there is no scheduler, the line search has no such limit.
        relative_damping: The damping, as a multiple of the metric's mean eigenvalue. With a closure it
            adapts, starting from this value or from 1e-3. Without one, the default depends on the structure
            and on the model's size.
        max_divergence: The trust region: the KL divergence, or the squared energy distance, that a step may
            cause per example, as measured on the observed batches. By default the KL divergence per position
            (one prediction, such as a token) is bounded instead: by 0.25 for classes, and otherwise by 0.05.
            On a full batch the latter is 0.25, or more once the line search has shown that the fit is far
            off.
        reduction: Whether the loss takes the ``"sum"`` or the ``"mean"`` over each example's positions, such
            as tokens or pixels. By default the sum, with a warning if the first gradient looks like a mean's.
        weight_decay: Adds ``weight_decay / 2`` times the parameters' squared norm to the loss.
        averaging: The factor by which each step decays the metric's running average. By default 0.9, and 0
            with a closure.
        refresh: The number of steps between two measurements of the metric. By default 10 for K-FAC without
            a closure, and otherwise 1.
        estimator: `Exact` or `Probe`. By default `Probe`, with 32 passes for a dense or implicit metric and
            otherwise one. The default structure is exact on a full batch.
        params: Names or glob patterns of the parameters to train. By default all that require a gradient.
        forward: ``forward(model, batch)``, as in `infometric.fisher`.
        weights: A function from a batch to the weights that the loss gives its examples or positions.
        seed: The seed of the random vectors (probes) with which the metric is measured.

    Example:
        >>> import torch, infometric as im
        >>> model, x = torch.nn.Linear(1, 1), torch.tensor([[0.0], [1.0], [2.0]])
        >>> optimizer = im.optim.NaturalGradient(model, "gaussian")
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (model(x) - (3 * x + 1)).square().mean() / 2
        ...     loss.backward()
        ...     return loss
        >>> for _ in range(5):
        ...     optimizer.observe(x)
        ...     loss = optimizer.step(closure)
        >>> round(model.weight.item(), 3), round(model.bias.item(), 3)
        (3.0, 1.0)
    """

    def __init__(
        self,
        model: nn.Module,
        family: FamilyLike,
        *,
        distance: DistanceLike | Mapping[Any, DistanceLike] | None = None,
        structure: str | None = None,
        lr: float | None = None,
        relative_damping: float | None = None,
        max_divergence: float | None = None,
        reduction: str | None = None,
        weight_decay: float = 0.0,
        averaging: float | None = None,
        refresh: int | None = None,
        estimator: Exact | Probe | None = None,
        params: str | Sequence[str] | None = None,
        forward: Forward | None = None,
        weights: BatchFunction | None = None,
        seed: int = 0,
    ) -> None:
        family = as_family(family)
        energetic = None if distance is None else energetic_geometry(family, distance)
        output_family = family if energetic is None else energetic.family
        engine = Engine(model, output_family, params, forward, weights=weights)

        _check_trainable(model, engine)
        check_choice("reduction", reduction, (None, "sum", "mean"))
        check_count("seed", seed, least=0)
        if not isinstance(estimator, Exact | Probe | None):
            raise ArgumentError(f"The optimizer cannot use {estimator!r}.\nUse im.Probe() or im.Exact().")

        group = {
            "lr": DEFAULT_LR if lr is None else lr,
            "default_lr": lr is None,
            "relative_damping": relative_damping,
            "max_divergence": max_divergence,
            "weight_decay": weight_decay,
            "averaging": averaging,
            "refresh": refresh,
        }
        initial_structure = minibatch_structure(engine.layout.size) if structure is None else structure
        # Refuse a bad value here, rather than at the first step.
        Hyperparameters.from_group(group, initial_structure, engine.layout.size, has_closure=False)

        self._engine = engine
        self._arguments = _FixedArguments(family, structure, estimator, reduction)
        self._running_metric = RunningMetric(engine, energetic or family, initial_structure)
        self._chooses_structure = structure is None  # whether each step picks its own structure
        self._history = _StepHistory(int(seed))
        self._trust_region = TrustRegion()
        self._batches: list[Any] = []
        self._batches_were_used = False
        super().__init__(list(engine.parameters.items()), group)

    @property
    def metric(self) -> Metric | None:
        """The metric that the last step used; None before the first step."""
        return self._running_metric.metric

    def observe(self, batch: Any) -> None:
        """Give a batch on which the next `step` measures the metric and checks its trust region.

        If you accumulate the gradients of several batches, call it once for each. A step without a new call
        uses the same batches again, at the current parameters.

        Args:
            batch: One batch, in any form that `infometric.fisher` reads. It is copied.
        """
        if self._batches_were_used:
            self._batches = []
            self._batches_were_used = False
        self._batches += [
            copy_to(part, self._engine.layout.device) for part in self._engine.runner.prepare(batch)
        ]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, along the natural gradient of the parameters' ``grad``.

        Args:
            closure: A function that clears the gradients, calls ``backward`` and returns the mean loss. The
                line search calls it several times, with the same random state, and the step never increases
                its loss.

        Returns:
            The closure's loss from before the step; None without a closure.

        Raises:
            NonFiniteError: The loss, the gradient or the step is not finite. The parameters are unchanged.
        """
        self._batches_were_used = True
        has_closure = closure is not None
        current_structure = self._running_metric.structure

        weight_decay = self._hyperparameters(current_structure, has_closure).weight_decay
        update = ParameterUpdate(self._engine, weight_decay, closure)
        is_full_batch = has_closure and self._trust_region.is_full_batch(update.loss, update.loss_rounding)

        observed = ObservedBatches(self._engine, self._batches)
        plan = plan_measurement(
            None if self._chooses_structure else current_structure,
            self._arguments.estimator,
            self.param_groups[0],
            observed,
            self._running_metric.geometry,
            is_full_batch,
        )
        hyperparameters = self._hyperparameters(plan.structure, has_closure)
        self._measure_if_due(plan, hyperparameters)

        # On separable data the loss falls for ever. Stop before the metric, which falls with it, underflows.
        smallest_gradient = math.sqrt(torch.finfo(self._engine.layout.dtype).tiny)
        if absmax(update.gradient) > smallest_gradient:
            if self._arguments.reduction is None and self._history.steps == 0:
                warn_if_mean_reduction(
                    self._running_metric,
                    observed,
                    update.gradient,
                    relative_damping=hyperparameters.minibatch_damping,
                    absolute_damping=hyperparameters.weight_decay,
                )
            if hyperparameters.lr:
                self._move(update, hyperparameters, observed, is_full_batch)

        self._history.steps += 1
        return update.closure_result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a second parameter group, since the metric couples all parameters."""
        if self.param_groups:
            raise ArgumentError(
                "The metric joins all parameters, so NaturalGradient has a single group.\n"
                "Choose them with params=[...], and give the others to a second optimizer."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to resume exactly, except the observed batches.

        It holds only tensors and plain values, so ``torch.load(..., weights_only=True)`` can read it.
        """
        natural_state = {
            "for": self._compatibility_record(self._running_metric.structure),
            "chooses": self._chooses_structure,
            "curvature": self._running_metric.state_dict(),
            "history": asdict(self._history),
            "control": self._trust_region.state_dict(),
        }
        return super().state_dict() | {"state": {"natural": natural_state}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`.

        Raises:
            ArgumentError: The state is for another structure, family, distance or set of parameters.
        """
        saved = state_dict.get("state", {}).get("natural", {})
        structure = self._structure_to_load(saved)
        if saved.get("for") != self._compatibility_record(structure):
            raise ArgumentError(
                "The state is from another kind of optimizer, or one with another structure, family, "
                "distance or parameters.\nBuild this one with the model and arguments of the saved one."
            )

        self._running_metric.load_state_dict(saved["curvature"], structure)
        self._chooses_structure = saved.get("chooses", False) and self._arguments.structure is None
        self._history = _StepHistory(**saved["history"])
        self._trust_region = TrustRegion.from_state_dict(saved["control"])
        super().load_state_dict(state_dict | {"state": {}})

    def __getstate__(self) -> dict[str, Any]:
        # torch's optimizer pickles and copies only its own attributes.
        names = (
            "_engine",
            "_arguments",
            "_running_metric",
            "_chooses_structure",
            "_history",
            "_trust_region",
            "_batches",
            "_batches_were_used",
        )
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def _hyperparameters(self, structure: str, has_closure: bool) -> Hyperparameters:
        return Hyperparameters.from_group(
            self.param_groups[0], structure, self._engine.layout.size, has_closure
        )

    def _measure_if_due(self, plan: MeasurementPlan, hyperparameters: Hyperparameters) -> None:
        """Measure the metric, unless the last measurement has the planned structure and is recent enough."""
        running_metric = self._running_metric
        history = self._history

        age = history.steps - history.measured
        max_age = min(hyperparameters.refresh, 2 * history.measured)  # early on, the metric changes quickly
        is_usable = running_metric.metric is not None and running_metric.structure == plan.structure
        if is_usable and age < max_age:
            return

        if not self._batches:
            raise ArgumentError(
                "There is no batch to measure the metric on.\nCall observe(batch) before step()."
            )
        decay = hyperparameters.averaging**age
        running_metric.measure(self._batches, plan, decay, history.probe_seed)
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
        if is_full_batch:
            radius = trust_region.radius
            lr = hyperparameters.full_batch_lr
        else:  # one minibatch's loss cannot show the harm that a bold step does to the others
            radius = MINIBATCH_RADIUS
            lr = hyperparameters.lr

        slope, trusted_length = self._set_direction(update, hyperparameters, observed, damping, radius)
        max_length = min(lr, trusted_length)

        if hyperparameters.max_divergence is None:
            bound = trust_region.divergence_bound(self._arguments.family, is_full_batch)
            divergence_ratio = observed.divergence_ratio(self._engine.runner.family, bound, per_example=False)
        else:
            bound = hyperparameters.max_divergence
            divergence_ratio = observed.divergence_ratio(
                self._running_metric.geometry, bound, per_example=True
            )

        outcome = update.apply(slope, max_length, divergence_ratio)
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
        direction = running_metric.solve(
            scale * update.gradient, damping, scale * hyperparameters.weight_decay
        )
        slope = update.set_direction(direction)

        # The largest v^T G v that a step v may have. To second order, the KL divergence is v^T G v / 2, and
        # the squared energy distance is v^T G v (Thomas et al., appendices A and B).
        if hyperparameters.max_divergence is None:
            max_squared_norm = radius * radius * running_metric.output_trace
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


@dataclass(frozen=True)
class _FixedArguments:
    """The constructor's arguments that are neither in the parameter group nor in a saved state."""

    family: Family
    structure: str | None
    estimator: Exact | Probe | None
    reduction: str | None


@dataclass
class _StepHistory:
    """The optimizer's counters. The fields' names are keys of a saved state.

    Attributes:
        seed: The user's seed.
        steps: The number of steps so far.
        measured: The step at which the metric was last measured.
    """

    seed: int
    steps: int = 0
    measured: int = 0

    @property
    def probe_seed(self) -> int:
        """The seed of this step's probes, which differs for every user's seed and step."""
        return self.seed << 40 | self.steps


def _check_trainable(model: nn.Module, engine: Engine) -> None:
    """Refuse a model that is replicated over several processes, or a selected parameter that is frozen."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() > 1:
        raise ArgumentError(
            "Each rank would measure its own metric, and their weights would drift apart.\n"
            "Train with NaturalGradient in one process."
        )
    for name, parameter in engine.parameters.items():
        if not parameter.requires_grad:
            raise ArgumentError(f"{name} is frozen.\nLeave it out of params, or call requires_grad_() on it.")
