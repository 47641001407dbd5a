"""One step of the default on minibatches.

The gradient becomes a direction in the metric's eigenbasis (``eigenbasis.py``). The step mixes that with a
long average of the earlier directions (``schedule.py``). Now and then, as far as a budget allows
(``budget.py``), the metric is sampled (``sampling.py``) and the step's real KL divergence is checked
(``checks.py``). A regression first finds its targets' units (``units.py``), and repeated examples bring in a
prior (``prior.py``).
"""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.provenance import Provenance
from infometric.engine.engine import Engine
from infometric.geometry.factors import Geometry
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.model.batches import copy_to
from infometric.optim.batches import Observations, ObservedBatches
from infometric.optim.groups import DEFAULT_LR, NO_GRADIENT, UNCHANGED, Groups, GroupSettings
from infometric.optim.minibatch import schedule
from infometric.optim.minibatch.budget import Budget, choose_plans
from infometric.optim.minibatch.checks import Checks, Limit, move_within_target
from infometric.optim.minibatch.eigenbasis import Eigenbasis
from infometric.optim.minibatch.gradient_norms import GradientNorms
from infometric.optim.minibatch.prior import DataSizes, Prior, shrink
from infometric.optim.minibatch.repeats import Repeats, hash_examples, next_capture
from infometric.optim.minibatch.sampling import Sample, take_sample
from infometric.optim.minibatch.units import Units
from infometric.optim.replicas import Replicas

_FACTORS_WEIGHT = 0.5  # of one sample in the factors
_SPACING = 8  # after step t, the next sample is due in this many times sqrt(t) steps
_PRIOR_INTERVAL = 4  # steps; the prior's gradient is small, and not worth a pass in each
_BOLD_STEPS = 200  # up to which each step that moves the rest of a wide layer is checked
_GROWING = 1.2  # while a head's unit grows by this factor from sample to sample,
_GROWING_SPACING = 5  # they come every so many steps


@dataclass
class _History:
    """The method's counters. The fields' names are keys of a saved state.

    Attributes:
        seed: The user's seed.
        steps: The number of steps so far, without those that moved only the heads.
        samples: The number of samples of the metric.
        next_sample: The step from which the next one is due.
        batch_size: The number of examples in the last sample.
        positions: The mean number of positions in one of those.
        batches: The number of batches in that sample's step, as a mean over the ranks, which must agree.
        seen: About how many examples the steps have trained on.
        next_renewal: The step in which the prior is next renewed.
        unit: The largest unit of a regression's heads.
        is_growing: Whether that has just grown, so that the next sample cannot wait for the budget.
    """

    seed: int
    steps: int = 0
    samples: int = 0
    next_sample: int = 0
    batch_size: int = 0
    positions: float = 1.0
    batches: float = 1.0
    seen: int = 0
    next_renewal: int = 0
    unit: float = 1.0
    is_growing: bool = False


class _Group(NamedTuple):
    """A group's settings in one step, and those of its parameters that have a gradient."""

    settings: GroupSettings
    parameters: dict[str, Tensor]

    @property
    def matrices(self) -> dict[str, Tensor]:
        """The parameters that decay: not biases or gains."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.ndim > 1}


class MinibatchMethod:
    """Takes the default steps, and keeps what they have learnt."""

    def __init__(self, engine: Engine, geometry: Geometry, replicas: Replicas, seed: int) -> None:
        self._engine = engine
        self._family = engine.runner.family
        self._geometry = geometry
        self._limit = Limit.of(self._family, is_energetic=geometry is not self._family)
        self._replicas = replicas
        self._history = _History(seed)
        self._basis: Eigenbasis | None = None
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
            kind="Fisher" if self._geometry is self._family else "energetic",
            family=repr(self._geometry),
            estimator="Probe(passes=1)",
            seed=history.seed,
            error=None,
            examples=history.batch_size,
            passes=1.0,
            notes=("Only linear maps are measured, and a wide side keeps only its leading eigenvectors.",),
        )
        return BlockDiagonal("kfac", self._basis.blocks(), self._engine.layout, provenance)

    def step(self, param_groups: Groups, observations: Observations) -> None:
        """Take a step. Only the last of the observed batches is run."""
        groups = self._read_groups(param_groups)
        if any(group.settings.lr for group in groups):
            with self._engine.runner.autocast_only_in_forward():
                self._step(groups, observations)

    def before_scaled_step(self) -> None:
        """See a gradient whose step ``GradScaler`` may skip."""
        self._units.before_scaled_step()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as tensors and plain values."""
        if self._basis is None:
            return {"history": asdict(self._history), "units": self._units.state_dict()}
        return {
            "history": asdict(self._history),
            "budget": asdict(self._budget),
            "norms": asdict(self._norms),
            "checks": asdict(self._checks),
            "repeats": self._repeats.state_dict(),
            "units": self._units.state_dict(),
            "prior": self._prior.state_dict(),
            "basis": self._basis.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`. What it lacks starts anew."""
        self._history = _History(**state.get("history", {"seed": self._history.seed}))
        self._budget = Budget.from_state_dict(state["budget"]) if "budget" in state else Budget()
        self._norms = GradientNorms(**state.get("norms", {}))
        self._checks = Checks(**state.get("checks", {}))
        self._repeats = Repeats.from_state_dict(state["repeats"]) if "repeats" in state else Repeats()
        self._units = Units(self._engine, self._replicas, state.get("units", {}))
        self._prior = Prior(self._family, self._geometry, self._engine.parameters, state.get("prior", {}))
        self._basis = None
        if "basis" in state:
            self._basis = Eigenbasis.from_state_dict(
                self._engine.parameters, self._engine.layout, state["basis"]
            )

    def _step(self, groups: list[_Group], observations: Observations) -> None:
        batches = observations.batches
        history = self._history
        moving = [name for group in groups if group.settings.lr for name in group.parameters]
        if self._units.open(moving, batches):
            if history.steps:  # what the steps have learnt is in the wrong units
                self.load_state_dict({"units": self._units.state_dict()})
            return

        observed = ObservedBatches(self._engine, batches[-1:], tracks_parameters=False)
        is_due = history.steps >= history.next_sample and (
            history.is_growing or self._budget.samples.allows()
        )
        sample = self._take_sample(observed) if is_due else None

        basis = self._basis
        if basis is None:
            if sample is None:
                return  # no position has counted yet
            plans = choose_plans(sample, self._engine.layout.size, self._units.heads)
            basis = Eigenbasis(self._engine.parameters, self._engine.layout, plans)
        norm = self._load_gradient(basis, groups)
        self._basis = basis

        if sample is not None:
            history.samples += 1
            history.batches = self._replicas.mean(len(batches))
            self._learn_from(basis, sample)
        history.steps += 1
        history.seen += self._examples_per_step
        self._budget.earn(history.batches)

        if regularised := [group for group in groups if group.settings.decoupled_decay is None]:
            self._regularise(basis, regularised, observations, sample)
        verdict = self._norms.add(norm, history.steps)
        newest, average = schedule.lengths(history.steps, groups[0].settings.momentum)
        basis.precondition(history.steps, verdict, share=average / (newest + average), moving=moving)
        self._move(basis, groups, newest + average, observed, verdict.is_surprising)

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
        known = None if self._basis is None else self._basis.plans

        def first_that_counts() -> Sample | None:
            key = (history.seed, history.samples)
            for part in observed.batches:
                sample = take_sample(self._engine, self._geometry, part, key, known)
                if sample.examples:
                    return sample
            return None

        sample = self._replicas.run_on_one(first_that_counts, turn=history.samples)
        return sample if self._replicas.size == 1 else copy_to(sample, self._engine.layout.device)

    def _load_gradient(self, basis: Eigenbasis, groups: list[_Group]) -> float:
        """Give the basis the gradient, with that of weight decay. Returns its norm."""
        gradients: dict[str, Any] = {
            name: parameter.grad for group in groups for name, parameter in group.parameters.items()
        }
        basis.load(gradients)
        for group in groups:
            if group.settings.weight_decay:
                basis.add_to_gradient(group.parameters, group.settings.weight_decay)

        norm = basis.norm()
        if not math.isfinite(norm):
            raise NonFiniteError("The gradient or its square is NaN or infinite.", remedy=UNCHANGED)
        return norm

    def _learn_from(self, basis: Eigenbasis, sample: Sample) -> None:
        """Add a sample to the factors, and renew all that follows from them."""
        history = self._history
        weight = 1.0 if history.steps == 0 else max(_FACTORS_WEIGHT, 2 / (history.samples + 1))
        for layer in basis.layers:
            if (rows := sample.rows.get(layer.map)) is not None:
                layer.update(rows, weight)
            if layer.map in sample.first_maps and layer.map in sample.last_maps:  # only in the first sample
                layer.make_up_for_small_inputs()

        unit, self._checks.unit = self._units.follow(basis.layers, sample, history.steps)
        basis.set_scales()
        basis.set_floors()

        history.is_growing = history.steps > 0 and unit > _GROWING * history.unit
        history.unit = unit
        history.batch_size = sample.examples
        history.positions = len(sample.outputs) / sample.examples
        spacing = _GROWING_SPACING if history.is_growing else _SPACING * math.sqrt(history.steps + 1)
        history.next_sample = history.steps + int(spacing)

        self._budget.set_prices(sample, basis.plans, self._engine.layout.size)
        self._budget.samples.spend()

    @property
    def _examples_per_step(self) -> int:
        return round(self._history.batch_size * self._history.batches * self._replicas.size)

    def _regularise(
        self, basis: Eigenbasis, groups: list[_Group], observations: Observations, sample: Sample | None
    ) -> None:
        """Add the prior's gradient to that of some groups. Ever more rarely, renew the prior first."""
        history = self._history
        self._prior.start()
        if sample is not None:
            self._prior.learn_from(sample)
        if history.steps >= history.next_renewal:
            # A batch that is not observed anew may stand in for ever new data.
            hashes = set() if observations.are_used else hash_examples(observations.batches[-1:])
            self._repeats.add(set().union(*self._replicas.gather(hashes)))
            population = self._repeats.population
            sizes = DataSizes(population, history.seen, self._examples_per_step, history.positions)
            self._prior.update(basis.layers, sizes)
            history.next_renewal = next_capture(history.steps)

        if history.steps % _PRIOR_INTERVAL == 0:
            moving = {name for group in groups if group.settings.lr for name in group.parameters}
            self._prior.add_gradient(basis.layers, moving, _PRIOR_INTERVAL)

    def _move(
        self,
        basis: Eigenbasis,
        groups: list[_Group],
        scheduled: float,
        observed: ObservedBatches,
        is_surprising: bool,
    ) -> None:
        """Move the parameters, with a check if one is due."""
        step = self._history.steps
        checks = self._checks
        move = partial(self._apply, basis, groups, scheduled)
        rate = max(group.settings.lr for group in groups) / DEFAULT_LR
        length = rate * schedule.warmup(step)
        is_bold = step <= _BOLD_STEPS and basis.moves_rest
        is_typical = not (basis.moves_rest or basis.is_within_stride)
        is_surprising = checks.carry_surprise(is_surprising, is_typical)
        is_due = checks.is_due(self._limit, step, length, is_surprising, self._budget.checks, is_typical)
        if not (is_bold or is_due):
            move()
            return

        target = checks.target(self._limit, step, rate)
        ratio_of = observed.divergence_ratio(self._family, target, per_example=False)
        parameters = [parameter for group in groups for parameter in group.parameters.values()]
        ratio, runs = move_within_target(parameters, move, lambda: self._replicas.mean(ratio_of()))
        self._budget.checks.spend((1 + runs) / 2)
        if is_typical or (basis.is_within_stride and ratio > 1):  # a short step can show only an excess
            checks.record(step, length, ratio)

    def _apply(self, basis: Eigenbasis, groups: list[_Group], scheduled: float) -> None:
        """Decay the parameters, and subtract the direction. Its length is ``scheduled`` times the rate."""
        for group in groups:
            length = group.settings.lr * self._checks.scale * scheduled
            if (decay := group.settings.decoupled_decay) is not None:
                shrink(group.matrices, length * decay)
            elif self._prior.decay:
                shrink(group.matrices, length * self._prior.decay, towards=self._prior.centres)
            basis.subtract_from(group.parameters, length)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would cut the views off from their buffers.
        return vars(self) | {"_basis": None if self._basis is None else self._basis.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_basis"] is not None:
            self._basis = Eigenbasis.from_state_dict(
                self._engine.parameters, self._engine.layout, state["_basis"]
            )
