"""Natural gradient descent as a torch optimizer."""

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
from infometric.geometry.energetic.distances import DistanceLike
from infometric.geometry.energetic.information import energetic_geometry
from infometric.geometry.families.base import Family
from infometric.geometry.families.lookup import FamilyLike, as_family
from infometric.geometry.given import BatchFunction
from infometric.metric.base import Metric
from infometric.model.batches import copy_to
from infometric.model.outputs import Forward
from infometric.optim.average import RunningMetric
from infometric.optim.method import Method, cheap_structure, choose_method, released_structure
from infometric.optim.move import Move
from infometric.optim.observed import Observed
from infometric.optim.reduction import check_summed
from infometric.optim.settings import LR, Settings
from infometric.optim.trust import REACH, Control


class NaturalGradient(torch.optim.Optimizer):
    """Natural gradient descent: the Fisher's, or with a distance the energetic one (Thomas et al., 2016).

        parameters -= lr * (G + damping Id)^-1 gradient,      within a trust region

    The Fisher makes this the Gauss-Newton method for the log loss, and the energetic information for an
    energy score such as CRPS. The loss should be a mean over examples.

    Args:
        model: Any module whose examples do not interact in eval mode.
        family: What its output means, as in `infometric.fisher`.
        distance: A distance between outcomes, as in `infometric.energetic`. None gives the Fisher.
        structure: ``"dense"``, ``"kfac"``, ``"implicit"`` or ``"diagonal"``. By default a full batch with a
            closure gets an exact solve if that is affordable, and all else KFAC unless the model is tiny.
        lr: The longest step, as a multiple of the direction. By default 0.1; but while a closure returns
            the same function and there is no scheduler, the line search has no such limit.
        relative_damping: The damping over the metric's mean eigenvalue. With a closure it adapts, from
            this value or 1e-3. Without, the default depends on the structure and the model's size.
        max_divergence: The trust region: the KL divergence or squared energy distance that a step may
            cause per example, as measured on the observed batches. By default a KL divergence per position
            of 0.25 between classes, and otherwise 0.05; on a full batch 0.25, or more once the line
            search has shown that the fit is far off.
        reduction: Whether the loss has the ``"sum"`` or the ``"mean"`` of each example's positions, such as
            tokens or pixels. By default the sum, with a warning if the first gradient looks like a mean's.
        weight_decay: Adds ``weight_decay / 2`` times the squared parameters to the loss.
        averaging: What is left of the metric's running average after each step. By default 0.9, and 0
            with a closure.
        refresh: Steps between measurements of the metric. By default 10 for KFAC without a closure, else 1.
        estimator: `Exact` or `Probe`. By default 32 passes for dense and implicit, and otherwise one.
            The default structure is exact on a full batch.
        params: Names or glob patterns of the parameters to train. By default all that require a gradient.
        forward: ``forward(model, batch)``, as in `infometric.fisher`.
        weights: A function from a batch to the weights that the loss gives its examples or positions.
        seed: The seed of the probes.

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
        engine = Engine(model, energetic.family if energetic else family, params, forward, weights=weights)
        _check_trainable(model, engine)
        check_choice("reduction", reduction, (None, "sum", "mean"))
        check_count("seed", seed, least=0)
        if not isinstance(estimator, Exact | Probe | None):
            raise ArgumentError(f"The optimizer cannot use {estimator!r}.\nUse im.Probe() or im.Exact().")
        group = {
            "lr": LR if lr is None else lr,
            "default_lr": lr is None,
            "relative_damping": relative_damping,
            "max_divergence": max_divergence,
            "weight_decay": weight_decay,
            "averaging": averaging,
            "refresh": refresh,
        }
        first = cheap_structure(engine.layout.size) if structure is None else structure
        Settings.of(group, first, engine.layout.size, closure=False)
        self._average = RunningMetric(engine, energetic or family, first)
        self._given = _Given(family, structure, estimator, reduction)
        self._chooses = structure is None
        self._history = _History(int(seed))
        self._control = Control()
        self._batches: list[Any] = []
        self._stepped = False
        super().__init__(list(engine.parameters.items()), group)

    @property
    def metric(self) -> Metric | None:
        """The metric that the last step used; None before the first."""
        return self._average.metric

    def observe(self, batch: Any) -> None:
        """Give a batch for the next `step` to measure the metric on, in any form that `fisher` reads.

        Call it once for each batch whose gradient is accumulated. A step without a new call uses the
        same batches again, at the current parameters.
        """
        if self._stepped:
            self._batches, self._stepped = [], False
        self._batches.append(copy_to(batch, self._average.engine.layout.device))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss from before it.

        Args:
            closure: Clears the gradients, calls ``backward`` and returns the mean loss. It is called
                several times, with the same random state, and the step never raises its loss.

        Raises:
            NonFiniteError: The loss, the gradient or the step is not finite. The parameters are unchanged.
        """
        self._stepped = True
        average, group, searches = self._average, self.param_groups[0], closure is not None
        engine, size = average.engine, average.engine.layout.size
        move = Move(engine, Settings.of(group, average.structure, size, searches).weight_decay, closure)
        observed = Observed(engine, self._batches)
        full = searches and self._control.repeats(move.loss, move.noise)
        structure = None if self._chooses else average.structure
        method = choose_method(structure, self._given.estimator, group, observed, average.geometry, full)
        settings = Settings.of(group, method.structure, size, searches)
        self._refresh(method, settings)
        # On separable data the loss falls for ever. Stop before the metric, which falls with it, underflows.
        if absmax(move.gradient) > math.sqrt(torch.finfo(engine.layout.dtype).tiny):
            if self._given.reduction is None and not self._history.steps:
                check_summed(average, observed, move.gradient, settings.damping, settings.weight_decay)
            if settings.lr:
                self._move(move, settings, observed, full)
        self._history.steps += 1
        return move.returned

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ArgumentError(
                "The metric joins all parameters, so NaturalGradient has a single group.\n"
                "Choose them with params=[...], and give the others to a second optimizer."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on exactly, but for the observed batches."""
        own = {"for": self._identity(self._average.structure), "chooses": self._chooses}
        own |= {"curvature": self._average.state_dict()}
        own |= {"history": asdict(self._history), "control": asdict(self._control)}
        state = super().state_dict()
        return state | {"state": {"natural": own}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("state", {}).get("natural", {})
        chooses, structure = own.get("chooses", False), self._given.structure
        if structure is None:
            structure = (
                own["for"]["structure"] if chooses else released_structure(self._average.engine.layout.size)
            )
        if own.get("for") != self._identity(structure):
            raise ArgumentError(
                "The state is from another kind of optimizer, or one with another structure, family, "
                "distance or parameters.\nBuild this one with the model and arguments of the saved one."
            )
        self._average.load_state_dict(own["curvature"], structure)
        self._chooses = chooses and self._given.structure is None
        self._history, self._control = _History(**own["history"]), Control(**own["control"])
        super().load_state_dict(state_dict | {"state": {}})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_average", "_given", "_chooses", "_history", "_control", "_batches", "_stepped")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _refresh(self, method: Method, settings: Settings) -> None:
        """Measure the metric if that is due: sooner at first, while it changes quickly."""
        average, history = self._average, self._history
        age = history.steps - history.measured
        usable = average.metric is not None and average.structure == method.structure
        if usable and age < min(settings.refresh, 2 * history.measured):
            return
        if not self._batches:
            raise ArgumentError(
                "There is no batch to measure the metric on.\nCall observe(batch) before step()."
            )
        average.measure(self._batches, method, settings.averaging**age, history.key)
        history.measured = history.steps

    def _move(self, move: Move, settings: Settings, observed: Observed, full: bool) -> None:
        """Take the step, and learn from it if a closure shows how it went."""
        average, control, searches = self._average, self._control, move.returned is not None
        damping, reach, longest = control.damping or settings.first_damping, control.reach, settings.longest
        if not full:  # one batch's loss cannot show the harm that a bold step does to the others
            damping, reach, longest = max(damping * searches, settings.damping), REACH, settings.lr
        slope, trusted = self._aim(move, settings, observed, damping, reach)
        ceiling = control.ceiling(self._given.family, full)
        if (bound := settings.max_divergence) is None:
            excess = observed.excess(average.engine.runner.family, ceiling, per_example=False)
        else:
            excess = observed.excess(average.geometry, bound, per_example=True)
        end = move.go(slope, limit := min(longest, trusted), excess)
        if not searches:
            return
        control.loss = end.loss
        if slope * min(1.0, end.limit) > move.noise:
            # A full batch's step that the default ceiling cut short is no reason to damp less.
            control.adapt_damping(damping, end.length, limit if full and bound is None else end.limit)
            if full and end.length and bound is None:
                control.reach *= 4 if end.length >= 0.8 * trusted or end.share >= 0.8**2 else 1
                if end.share:
                    control.adapt_ceiling(end.share * ceiling, (move.loss - end.loss) / (slope * end.length))

    def _aim(
        self, move: Move, settings: Settings, observed: Observed, damping: float, reach: float
    ) -> tuple[float, float]:
        """Set the direction ``d``. Return its slope, and the longest step that looks safe in the metric."""
        average = self._average
        scale = observed.length if self._given.reduction == "mean" else 1.0
        slope = move.aim(average.solve(scale * move.gradient, damping, scale * settings.weight_decay))
        if settings.max_divergence is None:
            room = reach * reach * average.output_trace
        else:  # KL is v^T F v / 2, and the squared energy distance v^T E v
            room = settings.max_divergence * (2 if average.kind == "Fisher" else 1)
        size = scale * slope  # which bounds d^T G d, for the G that was solved with
        return slope, math.sqrt(room / size) if size > 0 else 0.0

    def _identity(self, structure: str) -> dict[str, Any]:
        average = self._average
        shapes = {name: list(shape) for name, shape in average.engine.layout.shapes.items()}
        return {"structure": structure, "geometry": repr(average.geometry), "shapes": shapes}


@dataclass(frozen=True)
class _Given:
    """The arguments that are neither in the parameter group nor in a saved state."""

    family: Family
    structure: str | None
    estimator: Exact | Probe | None
    reduction: str | None


@dataclass
class _History:
    """The seed, the steps taken, and the step at which the metric was last measured."""

    seed: int
    steps: int = 0
    measured: int = 0

    @property
    def key(self) -> int:
        """The seed of this step's probes."""
        return self.seed << 40 | self.steps


def _check_trainable(model: nn.Module, engine: Engine) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() > 1:
        raise ArgumentError(
            "Each rank would measure its own metric, and their weights would drift apart.\n"
            "Train with NaturalGradient in one process."
        )
    for name, parameter in engine.parameters.items():
        if not parameter.requires_grad:
            raise ArgumentError(f"{name} is frozen.\nLeave it out of params, or call requires_grad_() on it.")
