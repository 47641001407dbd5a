"""One step of the default on minibatches.

The gradient becomes a direction in the metric's eigenbasis (``eigenbasis.py``). The step mixes that with a
long average of the earlier directions, which averages the iterates as in Defazio et al. (2024), and decays
the weights. Now and then, as far as a budget allows (``budget.py``), the metric is sampled (``sampling.py``)
and the step's real KL divergence is checked (``checks.py``).
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from infometric.core.compat import foreach_add_scaled_, foreach_copy_
from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.provenance import Provenance
from infometric.engine.engine import Engine
from infometric.geometry.factors import Geometry
from infometric.geometry.families.continuous import Gaussian, KnownStdGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.model.batches import copy_to
from infometric.optim.batches import ObservedBatches
from infometric.optim.groups import DEFAULT_LR, NO_GRADIENT, UNCHANGED, Groups, GroupSettings
from infometric.optim.minibatch.budget import Budget, choose_ranks
from infometric.optim.minibatch.checks import Checks, move_within_target
from infometric.optim.minibatch.eigenbasis import Eigenbasis
from infometric.optim.minibatch.repeats import Repeats
from infometric.optim.minibatch.sampling import Sample, take_sample
from infometric.optim.minibatch.units import Head, Unit
from infometric.optim.replicas import Replicas

_LENGTH = 4.0  # of a step, over lr times the reach
_AVERAGE_LENGTH = 0.7  # that of the long average, beside it
_WARMUP = 20  # steps
_PATIENCE = 300  # steps; later ones are shorter
_POWER = 0.0
_AGE_POWER = 0.5
_HORIZON = 3  # the long average spans about this share of the steps so far: one in so many

_SQUARES_WEIGHT = 0.01  # of one step in the gradient's mean squares
_FACTORS_WEIGHT = 0.15  # of one sample in the factors
_SPACING = 4  # after step t, the next sample is due in this many times sqrt(t) steps
_CLIP = 2.0  # the largest root mean square of a normalised gradient
_STALE_WEIGHT = 0.3
_STALE = 0.15  # below this one, the mean squares are out of date

_CLASS_TARGET = 0.1  # the KL divergence of a step, per position
_TARGET = 0.05
_MAX_OPENING = 30  # steps

_BASE_DECAY = 0.001
_REPEAT_DECAY = 0.012
_CLASS_DECAY = 2.5
_MAX_DECAY = 0.1


@dataclass
class _History:
    """The method's counters and running scalars. The fields' names are keys of a saved state.

    Attributes:
        seed: The user's seed.
        steps: The number of steps so far, after the opening.
        samples: The number of samples of the metric.
        next_sample: The step from which the next one is due.
        batch_size: The number of examples in the last sample.
        positions: The mean number of positions in one of them.
        seen: About how many examples the steps have trained on.
        size: The last normalised gradient's root mean square.
        target: The KL divergence per position that a step may cause.
    """

    seed: int
    steps: int = 0
    samples: int = 0
    next_sample: int = 0
    batch_size: int = 0
    positions: float = 1.0
    seen: int = 0
    size: float = 1.0
    target: float = _TARGET


@dataclass
class _Group:
    """A group's settings in one step, and its parameters that have a gradient."""

    settings: GroupSettings
    parameters: dict[str, Tensor] = field(default_factory=dict)


class MinibatchMethod:
    """Takes the default steps, and keeps what they have learnt."""

    def __init__(
        self, engine: Engine, geometry: Geometry, reduction: str | None, replicas: Replicas, seed: int
    ) -> None:
        self._engine = engine
        self._geometry = geometry
        self._reduction = reduction
        self._replicas = replicas
        self._has_one_device = len(set(engine.layout.sum_devices.values())) == 1
        self._history = _History(seed)
        self.load_state_dict({})

    @property
    def steps(self) -> int:
        """The number of steps so far."""
        return self._history.steps

    @property
    def metric(self) -> Metric | None:
        """The running average of the Kronecker factors; None before the first step."""
        if self._basis is None:
            return None
        history = self._history
        provenance = Provenance(
            kind="Fisher" if self._geometry is self._engine.runner.family else "energetic",
            family=repr(self._geometry),
            estimator="Probe(passes=1)",
            seed=history.seed,
            error=None,
            examples=history.batch_size,
            passes=1.0,
            notes=("Only linear maps are measured, and a wide side keeps only its leading eigenvectors.",),
        )
        return BlockDiagonal("kfac", self._basis.blocks(), self._engine.layout, provenance)

    def step(self, param_groups: Groups, batches: Sequence[Any]) -> None:
        """Take a step. Only the last of the observed ``batches`` is run."""
        history = self._history
        groups = self._read_groups(param_groups)
        observed = ObservedBatches(self._engine, batches[-1:])
        is_due = history.steps >= history.next_sample and self._budget.balance >= 0
        sample = self._take_sample(observed) if is_due else None

        basis = self._basis
        if basis is None:
            if sample is None:
                return  # no position has counted yet
            basis = Eigenbasis(
                self._engine.parameters, self._engine.layout, choose_ranks(sample, self._engine.layout.size)
            )
        self._load_gradient(basis, groups)
        self._basis = basis

        with self._engine.runner.autocast_only_in_forward():
            if sample is not None:
                history.samples += 1
                if history.steps == 0 and self._open(basis, sample, groups):
                    return
                self._learn_from(basis, sample)
            history.steps += 1
            history.seen += history.batch_size * len(batches) * self._replicas.size
            self._budget.earn(len(batches))
            self._find_direction(basis)
        self._move(basis, groups, observed)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as tensors and plain values; empty before the first step."""
        if self._basis is None:
            return {"history": asdict(self._history)}
        return {
            "history": asdict(self._history),
            "budget": asdict(self._budget),
            "checks": asdict(self._checks),
            "repeats": self._repeats.state_dict(),
            "units": {name: asdict(unit) for name, unit in self._units.items()},
            "basis": self._basis.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`. What it lacks starts anew."""
        self._history = _History(**state.get("history", {"seed": self._history.seed}))
        self._budget = Budget(**state.get("budget", {}))
        self._checks = Checks(**state.get("checks", {}))
        self._repeats = Repeats.from_state_dict(state["repeats"]) if "repeats" in state else Repeats()
        self._units = {name: Unit(**unit) for name, unit in state.get("units", {}).items()}
        self._basis: Eigenbasis | None = None
        if "basis" in state:
            self._basis = Eigenbasis.from_state_dict(
                self._engine.parameters, self._engine.layout, state["basis"]
            )

    def _read_groups(self, param_groups: Groups) -> list[_Group]:
        groups = []
        for group in param_groups:
            named = zip(group["param_names"], group["params"], strict=True)
            with_gradient = {name: parameter for name, parameter in named if parameter.grad is not None}
            groups.append(_Group(GroupSettings.of(group), with_gradient))
        if not any(group.parameters for group in groups):
            raise ArgumentError(NO_GRADIENT)
        return groups

    def _take_sample(self, observed: ObservedBatches) -> Sample | None:
        """Sample the metric, on each rank in turn. Returns None if no position of the batch counts."""
        history = self._history
        known = None if self._basis is None else self._basis.ranks

        def first_that_counts() -> Sample | None:
            key = (history.seed, history.samples)
            samples = (
                take_sample(self._engine, self._geometry, part, key, known) for part in observed.batches
            )
            return next((sample for sample in samples if sample.examples), None)

        sample = self._replicas.run_on_one(first_that_counts, turn=history.samples)
        return sample if self._replicas.size == 1 else copy_to(sample, self._engine.layout.device)

    def _load_gradient(self, basis: Eigenbasis, groups: list[_Group]) -> None:
        """Copy the gradient, with that of weight decay, to the flat buffer."""
        if sum(len(group.parameters) for group in groups) < len(basis.views):
            basis.flat.zero_()
        for group in groups:
            if not group.parameters:
                continue
            views = [basis.views[name] for name in group.parameters]
            parameters = list(group.parameters.values())
            gradients: list[Any] = [parameter.grad for parameter in parameters]
            foreach_copy_(views, [each.to_dense() if each.is_sparse else each for each in gradients])
            if group.settings.weight_decay:
                foreach_add_scaled_(views, self._beside(parameters, views), group.settings.weight_decay)

        if not math.isfinite(basis.size()):
            raise NonFiniteError("The gradient or its square is NaN or infinite.", remedy=UNCHANGED)

    def _open(self, basis: Eigenbasis, sample: Sample, groups: list[_Group]) -> bool:
        """Find the units of a regression's targets. Returns whether that has taken this step."""
        if not isinstance(self._engine.runner.family, Gaussian | KnownStdGaussian):
            return False
        positions = 1.0 if self._reduction == "sum" else len(sample.outputs) / sample.examples
        frozen = {name for group in groups if not group.settings.lr for name in group.parameters}
        if len(frozen) == sum(len(group.parameters) for group in groups):
            return True  # a warm-up from zero

        has_moved = False
        for layer in basis.layers:
            names = layer.map.names
            if (
                names[0] in sample.heads
                and frozen.isdisjoint(names)
                and self._history.samples <= _MAX_OPENING
            ):
                unit = self._units.setdefault(names[0], Unit())
                has_moved |= unit.adjust(layer, sample.rows[layer.map], self._engine.parameters, positions)
        return has_moved

    def _learn_from(self, basis: Eigenbasis, sample: Sample) -> None:
        """Add a sample to the factors, and renew all that follows from them."""
        history = self._history
        weight = 1.0 if history.steps == 0 else max(_FACTORS_WEIGHT, 2 / (history.samples + 1))
        units = {name: unit.size for name, unit in self._units.items()}
        for layer in basis.layers:
            if (rows := sample.rows.get(layer.map)) is not None:
                layer.update(rows, weight)
                if (name := layer.map.names[0]) in units:
                    units[name] = max(units[name], Head.of(layer, rows, self._engine.parameters).spread)
        basis.set_scales(units)
        basis.set_floors()

        self._repeats.add(sample.hashes)
        history.batch_size = sample.examples
        history.positions = len(sample.outputs) / sample.examples
        history.target = self._target(sample, max(units.values(), default=1.0))
        history.next_sample = history.steps + max(1, int(_SPACING * math.sqrt(history.steps)))

        self._budget.set_prices(sample, basis.ranks, len(basis.flat))
        if history.steps == 0:
            self._budget.balance = self._budget.savings
        self._budget.balance -= self._budget.sample

    def _target(self, sample: Sample, unit: float) -> float:
        """The KL divergence per position that a step may cause, in the targets' units if they have any."""
        family = self._engine.runner.family
        if isinstance(family, Categorical | Bernoulli):
            return _CLASS_TARGET
        if not isinstance(family, Gaussian | KnownStdGaussian):
            return _TARGET
        means = sample.outputs[:, 0] if isinstance(family, KnownStdGaussian) else sample.outputs
        variance = max(unit**2, float(means.var(correction=0)))
        return _TARGET * variance * float(family.trace(sample.outputs).mean())

    def _find_direction(self, basis: Eigenbasis) -> None:
        """Turn the gradient in the flat buffer into the direction, and add that to the long average."""
        history = self._history
        # After an outlier, or a fast fall of the loss, old squares would stall the steps for long.
        weight = max(_STALE_WEIGHT if history.size < _STALE else _SQUARES_WEIGHT, 1 / history.steps)
        history.size = basis.normalise(weight)
        if history.size > _CLIP:
            basis.flat.mul_(_CLIP / history.size)
        basis.finish_direction()
        basis.average.lerp_(basis.flat, _HORIZON / (history.steps + _HORIZON))

    def _move(self, basis: Eigenbasis, groups: list[_Group], observed: ObservedBatches) -> None:
        """Move the parameters, with a check if one is due."""
        history, checks = self._history, self._checks
        move = partial(self._apply, basis, groups)
        rate = max(group.settings.lr for group in groups) / DEFAULT_LR
        length = rate * min(1.0, history.steps / _WARMUP)
        is_due = history.steps >= checks.next_step and self._budget.balance >= 0
        if not length:
            return
        if not (is_due or checks.is_urgent(length)):
            move()
            return

        # A falling rate must shorten the steps, and not just leave room for the scale to grow.
        target = history.target * min(rate, 1.0) ** 2
        ratio_of = observed.divergence_ratio(self._engine.runner.family, target, per_example=False)
        parameters = [parameter for group in groups for parameter in group.parameters.values()]
        ratio, runs = move_within_target(parameters, move, lambda: self._replicas.mean(ratio_of()))
        checks.record(history.steps, length, ratio)
        self._budget.balance -= self._budget.check * (1 + runs) / 2

    def _apply(self, basis: Eigenbasis, groups: list[_Group]) -> None:
        """Subtract the direction and the long average from the parameters, and decay them."""
        steps = self._history.steps
        age = 1 + steps / _PATIENCE
        length = _LENGTH * self._checks.scale * min(1.0, steps / _WARMUP) / age**_AGE_POWER
        momentum = groups[0].settings.momentum
        new = length * (1 - momentum) / age**_POWER
        old = length * momentum * _AVERAGE_LENGTH
        basis.flat.lerp_(basis.average, old / (new + old))

        for group in groups:
            lr, _, _, decay = group.settings
            factor = -lr * (new + old)
            parameters = list(group.parameters.values())
            matrices = [parameter for parameter in parameters if parameter.ndim > 1]
            foreach_add_scaled_(matrices, matrices, factor * (self._decay() if decay is None else decay))
            directions = [basis.views[name] for name in group.parameters]
            foreach_add_scaled_(parameters, self._beside(directions, parameters), factor)

    def _decay(self) -> float:
        """The default decay, which grows with the share of repeated examples and with the model's size."""
        population = self._repeats.population
        epochs = self._history.seen / population
        if not epochs:
            return _BASE_DECAY
        repeated = 1 + math.expm1(-epochs) / epochs
        decay = _REPEAT_DECAY * len(self._basis.flat) / (population * math.sqrt(self._history.positions))
        if isinstance(self._engine.runner.family, Categorical | Bernoulli):
            decay *= _CLASS_DECAY
        return _BASE_DECAY + repeated * min(decay, _MAX_DECAY)

    def _beside(self, tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
        """Each tensor on the device of its counterpart."""
        if self._has_one_device:
            return tensors
        return [tensor.to(other.device) for tensor, other in zip(tensors, others, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would cut the views off from their buffers.
        return vars(self) | {"_basis": None if self._basis is None else self._basis.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_basis"] is not None:
            self._basis = Eigenbasis.from_state_dict(
                self._engine.parameters, self._engine.layout, state["_basis"]
            )
