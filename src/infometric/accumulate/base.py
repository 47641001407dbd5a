"""The interface between the loop over the data and a *structure*: the diagonal, KFAC, and so on.

For each batch the loop calls `Accumulator.open_batch`, then `Accumulator.update` with each chunk of
per-example gradients, then `Accumulator.close_batch`. A *sweep* is one such pass over the whole data set.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.engine.backward import Grouping
from infometric.estimators.base import Step
from infometric.metric.base import Metric

AccumulatorT = TypeVar("AccumulatorT", bound="Accumulator")


class Replay(Protocol):
    """A function that sweeps the same data, with the same random draws, into another accumulator."""

    def __call__(self, accumulator: AccumulatorT) -> AccumulatorT: ...


class Accumulator(ABC):
    """Running sums over batches.

    All state that lasts from one batch to the next is in `sums` and `example_count`. That is what lets
    checkpoints, ranks and the optimizer's running average work for every structure.

    Attributes:
        layout: The parameters' names and shapes, and the dtype and devices of their sums.
        error: Which error bars to compute, if any.
        sums: The running sums, by key. A key ``KIND/NAME`` puts the sum on the device of parameter ``NAME``.
        example_count: The number of examples so far, reduced by any `decay`.
        iid_directions: Whether the random vectors that are backpropagated for an example are independent and
            identically distributed, so that their sample variance estimates the noise.
    """

    #: Which parameters' gradients must arrive in the same chunk. The engine may deliver the others apart.
    grouping: ClassVar[Grouping] = "all"

    #: Whether the structure can hold an estimate from second derivatives.
    second_order: ClassVar[bool] = False

    #: Whether `conclude` has to read the data again.
    rereads: ClassVar[bool] = False

    #: Whether every sweep must see the same order of batches and the same random draws.
    repeatable: ClassVar[bool] = False

    #: Whether it refuses NaN and infinite gradients itself, so that no chunk need be checked on the host.
    checks_finite: ClassVar[bool] = False

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        self.layout = layout
        self.error = error
        self.sums: dict[str, RunningSum] = {}
        self.example_count = 0.0
        self.iid_directions = False

    def open_batch(self, step: Step) -> None:  # noqa: B027
        """Inspect a batch and its output, before its gradients arrive."""

    @abstractmethod
    def update(self, chunk: GradientChunk) -> None:
        """Add a chunk of the current batch's gradients to the sums."""

    def close_batch(self, examples: int) -> None:
        """End the current batch, and count its examples."""
        self.example_count += examples
        for running_sum in self.sums.values():
            running_sum.close_batch()

    def finalize(self, provenance: Provenance) -> Metric:
        """The mean over the examples so far, as a metric. The accumulator can be updated further."""
        raise NotImplementedError(f"The sums of {type(self).__name__} are not a matrix.")

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        """The result of a finished run, which may take further sweeps and may use the sums up.

        ``replay`` is None for data that can be read only once.
        """
        return self.finalize(provenance)

    def sum(self, key: str, shape: Sequence[int] = (), dtype: torch.dtype | None = None) -> RunningSum:
        """The running sum under ``key``, which starts at zero if it does not exist yet."""
        if key not in self.sums:
            sum_class, device = self._class_and_device_of(key)
            self.sums[key] = sum_class(shape, dtype or self.layout.dtype, device)
        return self.sums[key]

    def fixed_tensors(self) -> list[Tensor]:
        """The fixed tensors that the sums depend on, such as eigenbases.

        Sums from two ranks, or from before and after a checkpoint, can be added only if these are equal.
        """
        return []

    def merge(self, other: Self) -> None:
        """Add the sums of an accumulator over other examples, which must not be used afterwards."""
        self.example_count += other.example_count
        for key, running_sum in other.sums.items():
            if key in self.sums:
                self.sums[key].merge(running_sum)
            else:
                self.sums[key] = running_sum

    def decay(self, factor: float) -> None:
        """Multiply the weight of all examples so far by ``factor``, for an average without error bars."""
        self.example_count *= factor
        for running_sum in self.sums.values():
            running_sum.decay(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """The whole state as tensors, which share memory with the sums."""
        state = {"weight": torch.tensor(self.example_count, dtype=torch.float64, device="cpu")}
        for key, running_sum in self.sums.items():
            for field, tensor in running_sum.state_dict().items():
                state[f"{key}/{field}"] = tensor
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the state by a copy of one that `state_dict` returned."""
        # Group the names before any tensor is read, so that a file is loaded one sum at a time.
        fields_by_key = defaultdict(list)
        for name in state:
            if name != "weight":
                key, _, field = name.rpartition("/")
                fields_by_key[key].append(field)

        self.example_count = float(state["weight"])
        self.sums = {}
        for key, fields in fields_by_key.items():
            sum_class, device = self._class_and_device_of(key)
            self.sums[key] = sum_class.from_state(
                {field: state[f"{key}/{field}"] for field in fields}, device
            )

    def _class_and_device_of(self, key: str) -> tuple[type[RunningSum], torch.device]:
        """The class and the device of the sum under ``key``."""
        _, _, parameter_name = key.partition("/")
        return RunningSum, self.layout.sum_device(parameter_name)
