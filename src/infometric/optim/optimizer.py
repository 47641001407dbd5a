"""`NaturalGradient`, a torch optimizer: its arguments, its parameter groups and its saved state.

It hands each step to one of two methods. ``minibatch/`` has the default for minibatches, and ``exact/`` has
the exact natural gradient.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from infometric.core.compat import NoticesGradScaler, hooked_on_demand
from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.engine.engine import Engine
from infometric.estimators.probe import Exact, Probe
from infometric.geometry.batch_values import BatchFunction
from infometric.geometry.energetic.distances import DistanceLike
from infometric.geometry.energetic.information import energetic_geometry
from infometric.geometry.families.lookup import FamilyLike, as_family
from infometric.metric.base import Metric
from infometric.model.eval_context import unwrap
from infometric.model.runner import Forward
from infometric.optim.batches import Observations
from infometric.optim.exact.method import ExactArguments, ExactMethod
from infometric.optim.groups import DEFAULT_LR, EXACT_SETTINGS, Params, as_groups, members_of
from infometric.optim.minibatch.method import MinibatchMethod
from infometric.optim.replicas import Replicas


class NaturalGradient(NoticesGradScaler, torch.optim.Optimizer):
    """Natural gradient descent, in the Fisher metric or in the energetic one of Thomas et al. (2016).

    The metric ``G`` measures a step by how much it changes the model's predictions, rather than its
    parameters. Use the optimizer like any of torch's, but call `observe` with the batch before each `step`.
    The loss should be a mean over the examples.

    By default, a step is made for minibatches. It divides the gradient by its own spread and by the metric's
    root in the metric's eigenbasis, and mixes in a long average of earlier steps.

    A step with a closure is *exact*, and so is any step once ``structure``, ``estimator``,
    ``relative_damping``, ``max_divergence``, ``averaging`` or ``refresh`` is given:

        parameters -= lr * (G + damping Id)^-1 gradient,      within a trust region

    With the Fisher that is the Gauss-Newton method for the log loss, and with a ``distance`` for an energy
    score, such as CRPS. A closure adds a line search and adapts the damping, which suits a full batch.

    Args:
        model: Any module whose examples do not interact in eval mode.
        family: The distribution that the model's output describes, as in `infometric.fisher`.
        distance: A distance between outcomes, as in `infometric.energetic`. None gives the Fisher.
        lr: By default 0.1. It scales the default step. For an exact step it is the greatest length, as a
            multiple of the direction; without it or a scheduler, a full batch's line search has no limit.
        weight_decay: Adds ``weight_decay / 2`` times the parameters' squared norm to the loss.
        decoupled_decay: The default step also shrinks each matrix by its length times this, as AdamW does.
            With None, a prior regularises the model instead, once examples come again.
        momentum: The share of the long average in the default step.
        line_search: If false, a closure is called once, and the step is that without a closure.
        structure: How exact steps represent the metric: ``"dense"``, ``"kfac"``, ``"implicit"`` or
            ``"diagonal"``. By default a full batch with a closure gets an exact solve if that is affordable,
            and every other step gets K-FAC unless the model is tiny.
        relative_damping: The damping of exact steps, as a multiple of the metric's mean eigenvalue. With a
            closure it adapts, starting from this value or from 1e-3. Without one, the default depends on the
            structure and on the model's size.
        max_divergence: The trust region of exact steps: the KL divergence, or the squared energy distance,
            that one may cause per example, as measured on the observed batches. By default the KL divergence
            per position (one prediction, such as a token) is bounded instead.
        reduction: Whether the loss takes the ``"sum"`` or the ``"mean"`` over each example's positions, such
            as tokens or pixels. Exact steps of a limited length need it, if there are several positions.
        averaging: The factor by which each exact step decays the metric's running average. By default 0.9,
            and 0 with a closure.
        refresh: The number of exact steps between two measurements of the metric. By default 10 for K-FAC
            without a closure, and otherwise 1.
        estimator: `Exact` or `Probe`, for exact steps. By default `Probe`, with 32 passes for a dense or
            implicit metric and otherwise one. The default structure is exact on a full batch.
        params: The parameters to train, as names, glob patterns or tensors; by default all that require a
            gradient. Or parameter groups as in torch, whose patterns match what earlier groups have left.
        forward: ``forward(model, batch)``, as in `infometric.fisher`.
        weights: A function from a batch to the weights that the loss gives its examples or positions.
        seed: The seed of the random vectors (probes) with which the metric is measured.
        group: The processes over which you average the gradients yourself. Those of a
            ``DistributedDataParallel`` are found without it.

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

    _last_method: ExactMethod | MinibatchMethod

    def __init__(
        self,
        model: nn.Module,
        family: FamilyLike,
        *,
        distance: DistanceLike | Mapping[Any, DistanceLike] | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        decoupled_decay: float | None = None,
        momentum: float = 0.9,
        line_search: bool = True,
        structure: str | None = None,
        relative_damping: float | None = None,
        max_divergence: float | None = None,
        reduction: str | None = None,
        averaging: float | None = None,
        refresh: int | None = None,
        estimator: Exact | Probe | None = None,
        params: Params | None = None,
        forward: Forward | None = None,
        weights: BatchFunction | None = None,
        seed: int = 0,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        family = as_family(family)
        check_choice("reduction", reduction, (None, "sum", "mean"))
        check_count("seed", seed, least=0)
        if not isinstance(estimator, Exact | Probe | None):
            raise ArgumentError(f"The optimizer cannot use {estimator!r}.\nUse im.Probe() or im.Exact().")

        self._model = unwrap(model)
        self._energetic = None if distance is None else energetic_geometry(family, distance)
        self._arguments = ExactArguments(family, structure, estimator, reduction)
        self._forward = forward
        self._weights = weights
        self._seed = int(seed)
        self._process_group = group
        self._line_search = line_search
        self._observations = Observations()

        defaults = {
            "lr": DEFAULT_LR if lr is None else lr,
            "default_lr": lr is None,
            "weight_decay": weight_decay,
            "decoupled_decay": decoupled_decay,
            "momentum": momentum,
            "relative_damping": relative_damping,
            "max_divergence": max_divergence,
            "averaging": averaging,
            "refresh": refresh,
        }
        super().__init__([dict(each) for each in as_groups(params)], defaults)
        if not self.state:
            raise ArgumentError("No parameter is selected: params is empty.\nName some, or leave it out.")

    @property
    def metric(self) -> Metric | None:
        """The last step's metric; None before the first, and while a regression finds its units."""
        return self._last_method.metric

    def observe(self, batch: Any) -> None:
        """Give a batch on which the next `step` measures the metric and checks how far it moves.

        If you accumulate the gradients of several batches, call it once for each. It may be called within a
        closure. A step without a new call uses the same batches again, at the current parameters.

        Args:
            batch: One batch, in any form that `infometric.fisher` reads. It is copied.
        """
        self._observations.add(batch)

    @hooked_on_demand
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
            ArgumentError: A regression's targets are in units that the default step cannot train on. The
                last layers get back the weights that they had before it searched for those.
        """
        try:
            with torch.no_grad():
                return self._step(closure)
        finally:
            self._observations.end_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as torch does but without its profiling, which a small network would feel."""
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def before_scaled_step(self) -> None:
        """Do what must be done even if ``GradScaler`` skips the step, such as closing its batches."""
        self._observations.are_closed = True
        with torch.no_grad():
            self._minibatch.before_scaled_step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters. The metric joins all groups, so it is then measured anew."""
        taken = self._names()
        members = members_of(self._model, param_group, taken)
        group = param_group | {"params": list(members.values()), "param_names": list(members)}
        if "lr" in param_group:
            group["default_lr"] = False
        self.param_groups.append(self.defaults | group)
        if names := taken + list(members):
            self._start(names)

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to resume exactly, except the observed batches.

        It holds only tensors and plain values, so ``torch.load(..., weights_only=True)`` can read it.
        """
        # torch.distributed.checkpoint wants an entry for every parameter, and fills in only the tensors that
        # a new optimizer already has. It stores a tuple whole, so one holds all that the steps have built.
        natural = self._exact.state_dict() | {"minibatch": self._minibatch.state_dict()}
        state_dict = super().state_dict()
        state: dict[int, Any] = {index: {"natural": ()} for index in state_dict["state"]}
        return state_dict | {"state": state | {0: {"natural": (natural,)}}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`.

        Raises:
            ArgumentError: The state is for another structure, family, distance or set of parameters.
        """
        natural = _natural_state(state_dict.get("state", {}))
        self._exact.load_state_dict(natural)
        self._minibatch.load_state_dict(natural.get("minibatch", {}))
        self._last_method = self._exact if self._minibatch.steps == 0 else self._minibatch

        # An older state lacks some settings. The names stay those of this optimizer's own model.
        names = [group["param_names"] for group in self.param_groups]
        super().load_state_dict(state_dict | {"state": {}})
        for group, own_names in zip(self.param_groups, names, strict=True):
            group.update(self.defaults | group | {"param_names": own_names})
        self._mark_state()

    def __getstate__(self) -> dict[str, Any]:
        # torch's optimizer pickles and copies only its own attributes.
        return super().__getstate__() | {name: getattr(self, name) for name in _ATTRIBUTES}

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if self._placement != self._current_placement():
            self._follow_model()

        observations = self._observations
        if closure is not None and self._line_search:
            self._last_method = self._exact
            return self._exact.step(self.param_groups, observations, observations.once(closure))

        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._asks_for_exact_steps():
            self._last_method = self._exact
            self._exact.step(self.param_groups, observations, closure=None)
        else:
            self._last_method = self._minibatch
            self._minibatch.step(self.param_groups, observations)
        return loss

    def _start(self, names: list[str]) -> None:
        """Set up both methods for the parameters with these names."""
        family = self._arguments.family
        geometry = self._energetic or family
        output_family = family if self._energetic is None else self._energetic.family
        engine = Engine(self._model, output_family, names, self._forward, weights=self._weights)
        replicas = Replicas(engine.parameters[names[0]], self._process_group)

        self._exact = ExactMethod(engine, geometry, self._arguments, replicas, self._seed)
        self._minibatch = MinibatchMethod(engine, geometry, replicas, self._seed)
        self._last_method = self._exact
        self._first_parameter = engine.parameters[names[0]]
        self._placement = self._current_placement()
        self._exact.check(self.param_groups)
        self._mark_state()

    def _current_placement(self) -> tuple[torch.device, torch.dtype]:
        return self._first_parameter.device, self._first_parameter.dtype

    def _follow_model(self) -> None:
        """Move the state to a model that has been moved or cast, as accelerate does after the constructor."""
        exact, minibatch = self._exact.state_dict(), self._minibatch.state_dict()
        self._start(self._names())
        self._exact.load_state_dict(exact)
        self._minibatch.load_state_dict(minibatch)

    def _names(self) -> list[str]:
        return [name for group in self.param_groups for name in group["param_names"]]

    def _mark_state(self) -> None:
        """Give each parameter an entry, or torch.distributed.checkpoint would take a step to make them."""
        for group in self.param_groups:
            self.state.update({parameter: {} for parameter in group["params"]})

    def _asks_for_exact_steps(self) -> bool:
        if self._arguments.structure is not None or self._arguments.estimator is not None:
            return True
        return any(group[name] is not None for group in self.param_groups for name in EXACT_SETTINGS)


_ATTRIBUTES = (
    "_model",
    "_energetic",
    "_arguments",
    "_forward",
    "_weights",
    "_seed",
    "_process_group",
    "_line_search",
    "_observations",
    "_exact",
    "_minibatch",
    "_last_method",
    "_first_parameter",
    "_placement",
)


def _natural_state(state: Mapping[Any, Any]) -> dict[str, Any]:
    """The methods' state within a saved ``"state"``; empty for that of another optimizer."""
    if "natural" in state:  # as earlier releases stored it
        return dict(state["natural"])
    held = [natural for entry in state.values() for natural in entry.get("natural", ())]
    return dict(held[0]) if held else {}
