"""The seam between the loop and a structure."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from infometric.core.errors import DataError
from infometric.core.layout import Layout
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Estimator, Squares, Step, Term
from infometric.metric.base import Metric


class Accumulator(ABC):
    """Sums over batches. Its whole state between batches is `sums` and `weight`.

    Attributes:
        layout: The parameters.
        error: What the error bars are to measure.
        sums: Running sums by name, each made when it is first needed.
        weight: The number of examples, less what has decayed.
    """

    #: The kinds of term that it can hold.
    accepts: tuple[type[Term], ...] = (Squares,)

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        self.layout, self.error = layout, error
        self.sums: dict[str, RunningSum] = {}
        self.weight = 0.0

    def evaluate(self, engine: Engine, batch: Any) -> Evaluation:
        """Run the model on a batch. A structure may have it carry more than the outputs."""
        return Evaluation(engine, batch)

    def terms(self, estimator: Estimator, step: Step) -> Iterator[Term]:
        """Open a batch, and give the terms to `update` with. A structure may look at the batch here."""
        return estimator.terms(step)

    @abstractmethod
    def update(self, term: Term) -> None:
        """Add a term of the current batch."""

    def finalize(self, provenance: Provenance) -> Metric:
        """The mean over the examples so far, if it is a matrix. The accumulator stays as it is."""
        raise NotImplementedError(f"The sums of {type(self).__name__} are not a matrix.")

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
        state = {"weight": torch.tensor(self.weight, dtype=torch.float64)}
        for key, running in self.sums.items():
            state |= {f"{key}/{part}": tensor for part, tensor in running.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the state by a copy of one from `state_dict`."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in state.items():
            key, _, part = name.rpartition("/")
            parts[key][part] = tensor
        self.weight = float(parts.pop("")["weight"])
        self.sums = {key: self._kind(key).from_state(own, self.layout.device) for key, own in parts.items()}

    def _kind(self, key: str) -> type[RunningSum]:
        """The class of the sum that has this name."""
        return RunningSum


class Sweeper(Protocol):
    """The loop, as a structure sees it."""

    @property
    def layout(self) -> Layout:
        """The parameters."""

    @property
    def error(self) -> ErrorMode:
        """What the error bars are to measure."""

    @property
    def estimator(self) -> Estimator:
        """What gives the terms."""

    @property
    def replayable(self) -> bool:
        """Whether the data can be read more than once."""

    def sweep(self, accumulator: Accumulator) -> Provenance:
        """Feed all the data to ``accumulator``."""

    def replay(self, accumulator: Accumulator) -> None:
        """Sweep again with the same draws, silently and without a checkpoint."""


def require_replay(run: Sweeper, structure: str, instead: str) -> None:
    """Refuse one-shot data before any of it is used up."""
    if not run.replayable:
        raise DataError(
            f'structure="{structure}" reads the data more than once, and an iterator or generator can be '
            f'read only once.\nGive a list or a DataLoader, or use structure="{instead}".'
        )


def sweep_again(run: Sweeper, accumulator: Accumulator, first: Provenance) -> None:
    """`Sweeper.replay`, refusing data that has changed its length since the ``first`` sweep."""
    run.replay(accumulator)
    if accumulator.weight != first.examples:
        raise DataError(
            f"The data had {first.examples:,} examples when it was first read, and now has "
            f"{accumulator.weight:,.0f}.\nGive data that stays the same, such as list(loader)."
        )
