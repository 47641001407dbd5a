"""Natural gradient descent as a torch optimizer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from infometric.core.errors import ArgumentError, check_count
from infometric.core.numerics import peak
from infometric.core.structures import STRUCTURES
from infometric.engine.engine import Engine
from infometric.estimators.probe import Exact, Probe
from infometric.geometry.energetic.distances import DistanceLike
from infometric.geometry.energetic.information import energetic_geometry
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.lookup import as_family
from infometric.metric.base import Metric
from infometric.model.batches import copy_to
from infometric.model.outputs import Forward
from infometric.optim.average import RunningMetric
from infometric.optim.move import Move
from infometric.optim.settings import LR, Settings, defaults_of

_DENSE_UP_TO = 1000  # parameters
_REACH = 0.14  # how far a step on a minibatch may move the outputs, such as logits
_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e4


class NaturalGradient(torch.optim.Optimizer):
    """Natural gradient descent: the Fisher's, or with a distance the energetic one (Thomas et al., 2016).

        parameters -= lr * (G + damping Id)^-1 gradient,      within a trust region

    The Fisher makes this the Gauss-Newton method for the log loss, and the energetic information for an
    energy score such as CRPS. The loss should be a mean over examples, with their positions summed.

    Args:
        model: Any module whose examples do not interact in eval mode.
        family: What its output means, as in `infometric.fisher`.
        distance: A distance between outcomes, as in `infometric.energetic`. None gives the Fisher.
        structure: ``"dense"`` (the default up to 1,000 parameters), ``"kfac"`` (the default above),
            ``"implicit"`` or ``"diagonal"``.
        lr: The longest step, as a multiple of the direction. By default 0.1; but while a closure returns
            the same function and there is no scheduler, the line search has no such limit.
        relative_damping: The damping over the metric's mean eigenvalue. With a closure it adapts, from
            this value or 1e-3. Without, the default depends on the structure and the model's size.
        max_divergence: The trust region: the KL divergence or squared energy distance that a step may
            cause per example, to second order. By default it follows the model's uncertainty.
        weight_decay: Adds ``weight_decay / 2`` times the squared parameters to the loss.
        averaging: What is left of the metric's running average after each step. By default 0.9, and 0
            with a closure.
        refresh: Steps between measurements of the metric. By default 10 for KFAC without a closure, else 1.
        estimator: `Exact` or `Probe`. By default 32 passes for dense and implicit, and otherwise one.
        params: Names or glob patterns of the parameters to train. By default all that require a gradient.
        forward: ``forward(model, batch)``, as in `infometric.fisher`.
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
        family: str | ExponentialFamily,
        *,
        distance: DistanceLike | None = None,
        structure: str | None = None,
        lr: float | None = None,
        relative_damping: float | None = None,
        max_divergence: float | None = None,
        weight_decay: float = 0.0,
        averaging: float | None = None,
        refresh: int | None = None,
        estimator: Exact | Probe | None = None,
        params: str | Sequence[str] | None = None,
        forward: Forward | None = None,
        seed: int = 0,
    ) -> None:
        family = as_family(family)
        energetic = None if distance is None else energetic_geometry(family, distance)
        engine = Engine(model, energetic.family if energetic else family, params, forward)
        _check_trainable(model, engine)
        if structure is None:
            structure = "dense" if engine.layout.size <= _DENSE_UP_TO else "kfac"
        usual = defaults_of(structure)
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
        Settings.of(group, structure, engine.layout.size, closure=False)
        self._average = RunningMetric(
            engine, energetic or family, structure, estimator or Probe(usual.passes)
        )
        self._history = _History(int(seed))
        self._control = _Control()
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
        structure, engine = self._average.structure, self._average.engine
        settings = Settings.of(self.param_groups[0], structure, engine.layout.size, closure is not None)
        move = Move(engine, settings.weight_decay, closure)
        self._refresh(settings)
        # On separable data the loss falls for ever. Stop before the metric, which falls with it, underflows.
        if settings.lr and peak(move.gradient) > math.sqrt(torch.finfo(engine.layout.dtype).tiny):
            (self._leap if closure is None else self._search)(move, settings)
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
        own = {"for": self._identity(), "curvature": self._average.state_dict()}
        own |= {"history": asdict(self._history), "control": asdict(self._control)}
        state = super().state_dict()
        return state | {"state": {"natural": own}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("state", {}).get("natural", {})
        if own.get("for") != self._identity():
            raise ArgumentError(
                "The state is from another kind of optimizer, or one with another structure, family, "
                "distance or parameters.\nBuild this one with the model and arguments of the saved one."
            )
        self._average.load_state_dict(own["curvature"])
        self._history, self._control = _History(**own["history"]), _Control(**own["control"])
        super().load_state_dict(state_dict | {"state": {}})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_average", "_history", "_control", "_batches", "_stepped")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _refresh(self, settings: Settings) -> None:
        """Measure the metric if that is due: sooner at first, while it changes quickly."""
        history = self._history
        age = history.steps - history.measured
        if self.metric is not None and age < min(settings.refresh, 2 * history.measured):
            return
        self._average.measure(self._observed(), settings.averaging**age, history.key)
        history.measured = history.steps

    def _leap(self, move: Move, settings: Settings) -> None:
        """A step of a length that is fixed beforehand."""
        _, trusted = self._aim(move, settings, settings.damping, _REACH)
        move.go(min(settings.lr, trusted))

    def _search(self, move: Move, settings: Settings) -> None:
        """A step whose length is found by trial."""
        control = self._control
        damping, reach, longest = control.damping or settings.first_damping, control.reach, settings.longest
        if not (repeats := control.repeats(move.loss, move.noise)):
            # One batch's loss cannot show the harm that a bold step does to the others.
            damping, reach, longest = max(damping, settings.damping), _REACH, settings.lr
        slope, trusted = self._aim(move, settings, damping, reach)
        limit = min(longest, trusted)
        length, control.loss = move.search(slope, limit)
        if slope * min(1.0, limit) > move.noise:
            control.adapt_damping(damping, length, limit)
            if repeats and length >= 0.8 * trusted and settings.max_divergence is None:
                control.reach *= 4

    def _aim(self, move: Move, settings: Settings, damping: float, reach: float) -> tuple[float, float]:
        """Set the direction ``d``. Return its slope, and the longest step within the trust region."""
        average = self._average
        direction = average.solve(move.gradient, damping, settings.weight_decay)
        size = slope = move.aim(direction)  # which bounds d^T G d, for the G that was solved with
        if settings.max_divergence is None:
            room = reach * reach * average.output_trace
        else:  # KL is v^T F v / 2, and the squared energy distance v^T E v
            room = settings.max_divergence * (2 if average.kind == "Fisher" else 1)
            if room < math.inf and not STRUCTURES[average.structure].whole:
                size = max(slope, average.quadratic(direction, self._observed(), self._history.key))
        return slope, math.sqrt(room / size) if slope > 0 else 0.0

    def _observed(self) -> list[Any]:
        if not self._batches:
            raise ArgumentError(
                "There is no batch to measure the metric on.\nCall observe(batch) before step()."
            )
        return self._batches

    def _identity(self) -> dict[str, Any]:
        average = self._average
        shapes = {name: list(shape) for name, shape in average.engine.layout.shapes.items()}
        return {"structure": average.structure, "geometry": repr(average.geometry), "shapes": shapes}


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


@dataclass
class _Control:
    """What the steps so far have taught.

    Attributes:
        damping: The relative damping; None before the first step.
        reach: How far a step may move the outputs.
        loss: Where the last step ended; None before the first.
    """

    damping: float | None = None
    reach: float = 1.0
    loss: float | None = None

    def repeats(self, loss: float, noise: float) -> bool:
        """Whether the closure seems to be the last step's function again, rather than a new batch."""
        return self.loss is None or abs(loss - self.loss) <= noise

    def adapt_damping(self, damping: float, length: float, limit: float) -> None:
        """Damp less after a step that went as far as the metric foretold, and more after a short one."""
        share = length / min(1.0, limit)
        factor = 0.1 if share >= 0.8 else 0.5 if share >= 0.4 else 1 if share >= 0.2 else 4
        self.damping = min(max(damping * factor, _LEAST_DAMPING), _MOST_DAMPING)


def _check_trainable(model: nn.Module, engine: Engine) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() > 1:
        raise ArgumentError(
            "Each rank would measure its own metric, and their weights would drift apart.\n"
            "Train with NaturalGradient in one process."
        )
    for name, parameter in engine.parameters.items():
        if not parameter.requires_grad:
            raise ArgumentError(f"{name} is frozen.\nLeave it out of params, or call requires_grad_() on it.")
