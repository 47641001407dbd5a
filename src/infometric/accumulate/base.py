"""The seam between the loop and a structure."""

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

A = TypeVar("A", bound="Accumulator")


class Replay(Protocol):
    """Feeds the same data, with the same draws, to another accumulator, and returns that."""

    def __call__(self, accumulator: A) -> A: ...


class Accumulator(ABC):
    """Sums over batches. Its whole state between batches is `sums` and `weight`.

    Attributes:
        sums: Running sums by key. One whose key is ``KIND/NAME`` lives with the parameter ``NAME``.
        weight: The number of examples, less what has decayed.
        alike: Whether the random directions of one example are independent draws of the same thing.
    """

    #: Whose gradients must come in one term. The engine is free to hand over the others separately.
    grouping: ClassVar[Grouping] = "all"

    #: Whether it can hold an estimate from second derivatives.
    second_order: ClassVar[bool] = False

    #: Whether `conclude` cannot do without a replay.
    rereads: ClassVar[bool] = False

    #: Whether a loader must shuffle, and the estimator choose, in the same way in every sweep.
    repeatable: ClassVar[bool] = False

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        self.layout, self.error = layout, error
        self.sums: dict[str, RunningSum] = {}
        self.weight = 0.0
        self.iid_directions = False

    def open_batch(self, step: Step) -> None:  # noqa: B027
        """Look at a batch before its terms come."""

    @abstractmethod
    def update(self, term: GradientChunk) -> None:
        """Add a term of the current batch."""

    def finalize(self, provenance: Provenance) -> Metric:
        """The mean over the examples so far, if it is a matrix. The accumulator stays as it is."""
        raise NotImplementedError(f"The sums of {type(self).__name__} are not a matrix.")

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        """The result of a run, which may take more sweeps. One-shot data has no ``replay``."""
        return self.finalize(provenance)

    def sum(self, key: str, shape: Sequence[int] = (), dtype: torch.dtype | None = None) -> RunningSum:
        """One of `sums`, made if it is new."""
        if key not in self.sums:
            kind, device = self._place(key)
            self.sums[key] = kind(shape, dtype or self.layout.dtype, device)
        return self.sums[key]

    def givens(self) -> list[Tensor]:
        """What the sums are relative to, which must be the same wherever they are added up."""
        return []

    def close_batch(self, examples: int) -> None:
        """Mark the end of a batch."""
        self.weight += examples
        for running in self.sums.values():
            running.close_batch()

    def merge(self, other: Self) -> None:
        """Add what another accumulator has gathered from other examples. That one is used up."""
        self.weight += other.weight
        for key, running in other.sums.items():
            if self.sums.setdefault(key, running) is not running:
                self.sums[key].merge(running)

    def decay(self, factor: float) -> None:
        """Weigh all examples so far by ``factor``, for a running average without error bars."""
        self.weight *= factor
        for running in self.sums.values():
            running.decay(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """The state as plain tensors, which are not copies."""
        state = {"weight": torch.tensor(self.weight, dtype=torch.float64, device="cpu")}
        for key, running in self.sums.items():
            state |= {f"{key}/{part}": tensor for part, tensor in running.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the state by a copy of one from `state_dict`."""
        parts: dict[str, dict[str, str]] = defaultdict(dict)  # names alone: a file reads a tensor at a time
        for name in state:
            key, _, part = name.rpartition("/")
            parts[key][part] = name
        self.weight = float(state[parts.pop("")["weight"]])
        self.sums = {}
        for key, own in parts.items():
            kind, device = self._place(key)
            self.sums[key] = kind.from_state({part: state[name] for part, name in own.items()}, device)

    def _place(self, key: str) -> tuple[type[RunningSum], torch.device]:
        """The class and the device of a sum."""
        return RunningSum, self.layout.home(key.partition("/")[2])
