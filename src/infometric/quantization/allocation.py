"""Choose the type of each tensor, for the least predicted KL within a size. This knows no file format.

A *type* is a way to store a tensor, such as Q4_K, and its *cost* is the KL that this rounding is predicted to
cause. The choice is a multiple-choice knapsack, which `infometric.allocate` solves. Each cost is also known
on bootstrap samples of the data. Those give the prediction its standard error, and show whether other data
would lead to other types.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from infometric.applications.allocation import allocate
from infometric.quantization.calibration import Calibration
from infometric.quantization.result import Prediction, QuantizationResult, Stability, TensorChoice

#: A type for each tensor, by name.
Assignment = dict[str, str]

#: A predicted KL per token. Element 0 is its value on the data, and any others are on bootstrap samples.
KLSamples = NDArray[np.float64]

_STABILITY_SAMPLES = 16  # bootstrap samples on which the choice is made again
_CURVE_POINTS = 24


@dataclass(frozen=True)
class Allocator:
    """The size and the cost of every candidate, from which to choose types and predict their KL.

    Attributes:
        sizes: ``sizes[tensor][type]`` in bytes, for each type that a tensor may take.
        costs: ``costs[tensor, type]`` is the KL that this rounding causes. A missing entry counts as zero.
        overhead: The bytes of the file outside these tensors.
        weight_count: The number of weights that the bits per weight are a mean over.
        calibration: The Fisher that the costs come from.
        parameters: For each tensor that has costs, the name of a PyTorch parameter that its values come from.
        groups: The tensors that must have the same type. By default each is chosen for by itself.
        bits_count_overhead: Whether the overhead counts towards the bits per weight.
    """

    sizes: Mapping[str, Mapping[str, int]]
    costs: Mapping[tuple[str, str], KLSamples]
    overhead: int
    weight_count: int
    calibration: Calibration
    parameters: Mapping[str, str]
    groups: Sequence[Sequence[str]] = ()
    bits_count_overhead: bool = True

    def with_feedback(self, gains: Mapping[str, float], types: Collection[str]) -> "Allocator":
        """The allocator if ``types`` get error feedback, which multiplies a tensor's costs by its gain."""
        costs = {
            (tensor, type_name): cost * gains[tensor] if type_name in types else cost
            for (tensor, type_name), cost in self.costs.items()
        }
        return replace(self, costs=costs)

    def choose(self, limit: float, sample: int = 0) -> Assignment:
        """The types of least KL for a file of at most ``limit`` bytes. ``sample`` indexes `KLSamples`."""
        groups = [tuple(group) for group in self.groups] or [(tensor,) for tensor in self.sizes]
        costs = {}
        sizes = {}
        for group in groups:
            types = self.sizes[group[0]]
            costs[group] = {name: sum(self.cost(tensor, name, sample) for tensor in group) for name in types}
            sizes[group] = {name: sum(self.sizes[tensor][name] for tensor in group) for name in types}
        chosen = allocate(costs, sizes, budget=limit - self.overhead)
        return {tensor: type_name for group, type_name in chosen.items() for tensor in group}

    def cost(self, tensor: str, type_name: str, sample: int = 0) -> float:
        """The KL per token that one tensor causes in one type."""
        samples = self.costs.get((tensor, type_name))
        return 0.0 if samples is None else float(samples[sample])

    def predict(self, types: Assignment) -> Prediction:
        """The size and the KL of the file with these types."""
        size = self.overhead
        costs = {}
        for tensor, type_name in types.items():
            size += self.sizes[tensor][type_name]
            if (tensor, type_name) in self.costs:
                costs[tensor] = self.costs[tensor, type_name]
        return self.predict_from_costs(costs, size)

    def predict_from_costs(self, costs: Mapping[str, KLSamples], size: int) -> Prediction:
        """The prediction for a file of ``size`` bytes, given the cost of each tensor that is rounded."""
        total = sum(costs.values(), np.zeros(1 + self.calibration.bootstrap_samples))
        if self.calibration.bootstrap_samples:
            # The bootstrap's variance of a mean over n groups of examples is too low by a factor (n - 1) / n.
            groups = self.calibration.groups
            stderr: float | None = float(total[1:].std(ddof=1)) * math.sqrt(groups / (groups - 1))
        else:
            stderr = self._stderr_from_traces(costs)
        counted = size if self.bits_count_overhead else size - self.overhead
        return Prediction(size, 8 * counted / self.weight_count, float(total[0]), stderr)

    def summarize(
        self, types: Assignment, limit: int, files: dict[str, Path], bits_of: Callable[[str], float]
    ) -> QuantizationResult:
        """The result for ``types``, the best choice for ``limit``, before it is written or measured."""
        tensors = {
            tensor: TensorChoice(
                type=type_name,
                bits=bits_of(type_name),
                size=self.sizes[tensor][type_name],
                predicted_kl=self.cost(tensor, type_name),
                preset_type=None,
            )
            for tensor, type_name in types.items()
        }
        return QuantizationResult(
            **asdict(self.predict(types)),
            limit=limit,
            preset=None,
            stability=self.stability(types, limit),
            examples=self.calibration.info.examples,
            tokens=self.calibration.tokens,
            notes=self.calibration.notes,
            files=files,
            command=None,
            tensors=tensors,
        )

    def tradeoff_curve(self, min_size: int, max_size: int) -> list[Prediction]:
        """The predictions for the best types at evenly spaced limits on the size."""
        return [self.predict(self.choose(limit)) for limit in np.linspace(min_size, max_size, _CURVE_POINTS)]

    def stability(self, types: Assignment, limit: int) -> Stability | None:
        """Estimate how much ``types``, the best choice for ``limit``, loses to one made with unlimited data.

        A bootstrap sample is to the data as the data is to all such text. So we choose again on bootstrap
        samples, and see how much worse those choices are on the data. Without such samples this returns None.
        """
        if not self.calibration.bootstrap_samples:
            return None
        alternatives = [self.choose(limit, sample) for sample in range(1, _STABILITY_SAMPLES + 1)]
        changed = statistics.fmean(_count_differences(types, alternative) for alternative in alternatives)

        best_kl = self.predict(types).predicted_kl
        mean_kl = statistics.fmean(self.predict(alternative).predicted_kl for alternative in alternatives)
        excess_kl = 0.0
        if best_kl:
            groups = self.calibration.groups
            excess_kl = max(0, mean_kl / best_kl - 1) * groups / (groups - 1)
        return Stability(round(changed), len(types), excess_kl)

    def _stderr_from_traces(self, costs: Mapping[str, KLSamples]) -> float | None:
        """A cautious standard error without the bootstrap, or None if the traces have none.

        Each tensor's cost is taken to have the same relative error as its parameter's trace (the sum of the
        Fisher's diagonal there), and the errors of all tensors to be perfectly correlated.
        """
        traces = self.calibration.info.traces()
        stderr = 0.0
        for tensor, samples in costs.items():
            trace, trace_stderr = traces[self.parameters[tensor]]
            if trace_stderr is None or not math.isfinite(trace_stderr):
                return None
            if trace:
                stderr += float(samples[0]) * trace_stderr / trace
        return stderr


def _count_differences(first: Assignment, second: Assignment) -> int:
    return sum(first[tensor] != second[tensor] for tensor in first)
