"""Work on each tensor with its Kronecker factors, of which only a group of layers' fit in memory at once."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, nn

from infometric.core.memory import return_freed_memory
from infometric.data.records import format_count
from infometric.quantization import factors
from infometric.quantization.factors import Factors, Folds, compute_factors, plan_factors
from infometric.quantization.resuming import SavedSteps
from infometric.run.progress import progress_bar

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Step:
    """The work on one tensor.

    Attributes:
        parameters: Those whose factors it needs.
        compute: Takes their factors by name, which it must not change, and the device that those are on. It
            gives the tensors to keep.
        identity: All that the result depends on besides the model and the data, for `SavedSteps`.
    """

    parameters: Sequence[str]
    compute: Callable[[Mapping[str, Factors], torch.device], Mapping[str, Tensor]]
    identity: object


class FactorSteps:
    """Runs steps in groups, with one pass over the data for each group's factors, and saves their results.

    The last group's factors are kept for the next call. So a small model's are computed only once.
    """

    def __init__(
        self, model: nn.Module, folds: Folds, saved: SavedSteps, seed: int, progress: bool | None
    ) -> None:
        self._model = model
        self._folds = folds
        self._saved = saved
        self._seed = seed
        self._progress = progress
        self._factors: dict[str, Factors] = {}

    def run(self, steps: Sequence[Step], doing: str) -> None:
        """Run the steps, given in the model's order, that have no saved result. ``doing`` is for the log."""
        pending = [step for step in steps if not self._saved.has(step.identity)]
        if len(pending) < len(steps):
            done = format_count(len(steps) - len(pending), "step")
            logger.info(f"{doing}: resuming after {done}, from {self._saved.folder}.")

        groups = self._groups(pending)
        start = time.monotonic()
        for number, group in enumerate(groups):
            logger.info(f"{doing}{_describe_group(number, len(groups), time.monotonic() - start)} ...")
            self._hold(_parameters_of(group))
            with progress_bar(len(group), self._progress, "steps") as advance:
                for step in group:
                    self._saved.save(step.identity, self._compute(step))
                    advance()

    def feedback_gains(
        self, tensors: Mapping[str, Sequence[str]], rounding: Mapping[str, Step] | None = None
    ) -> dict[str, float]:
        """For each tensor, given its parameters, the share of the KL that feedback will leave.

        If each tensor's ``rounding`` is known already, it is run too, with the same factors.
        """
        steps = {
            name: Step(parameters, _gain, ("gain", list(parameters))) for name, parameters in tensors.items()
        }
        if rounding is None:
            self.run(list(steps.values()), "Computing the Kronecker factors")
        else:
            both = [step for name in tensors for step in (steps[name], rounding[name])]
            self.run(both, "Rounding with error feedback")
        return {name: float(self.result(step)["gain"]) for name, step in steps.items()}

    def result(self, step: Step) -> dict[str, Tensor]:
        """What a step has computed, read from the disk."""
        return self._saved.load(step.identity)

    def free(self) -> None:
        """Drop the factors that are being kept."""
        self._factors = {}
        return_freed_memory()

    def _groups(self, steps: Sequence[Step]) -> list[list[Step]]:
        """The steps whose factors are at hand, and then runs of the others that fit the budget."""
        plans = plan_factors(self._model, _parameters_of(steps))
        at_hand = [step for step in steps if self._factors.keys() >= set(step.parameters)]

        groups: list[list[Step]] = [[]]
        for step in steps:
            if step not in at_hand:
                if sum(plans[name].bytes for name in _parameters_of([*groups[-1], step])) > factors.BUDGET:
                    groups.append([])
                groups[-1].append(step)
        return [group for group in (at_hand, *groups) if group]

    def _compute(self, step: Step) -> Mapping[str, Tensor]:
        needed = {name: self._factors[name] for name in step.parameters}
        devices = (side.device for pair in needed.values() for side in pair.sides if side is not None)
        return step.compute(needed, next(devices, torch.device("cpu")))

    def _hold(self, parameters: Sequence[str]) -> None:
        if not self._factors.keys() >= set(parameters):
            self.free()
            plans = plan_factors(self._model, parameters)
            self._factors = compute_factors(self._model, self._folds, plans, self._seed, self._progress)


def _gain(factors: Mapping[str, Factors], device: torch.device) -> dict[str, Tensor]:
    """The root of the factors' `Factors.cost`, which is a rule of thumb from measured models.

    The cost itself promises too much: plain rounding already fits each scale to the columns that matter most,
    and the weights of one tile do not make up for each other.
    """
    gain = statistics.fmean(math.sqrt(pair.cost) for pair in factors.values())
    return {"gain": torch.tensor(gain, device=device)}


def _parameters_of(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(name for step in steps for name in step.parameters))


def _describe_group(done: int, groups: int, seconds: float) -> str:
    if groups == 1:
        return ""
    description = f", group {done + 1} of {groups}"
    if done:
        description += f", about {timedelta(seconds=math.ceil(seconds / done * (groups - done)))} left"
    return description
