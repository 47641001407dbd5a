"""Sweep over data whose examples each get an answer of their own, and so need an index.

An example's index is its place in the user's data. Ranks take the batches in turn, and how many examples a
batch has is known only once it has been run. So during a sweep an example has a *key*, made of its batch's
number and its place in that batch, which a `Numbering` turns into its index afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from infometric.core.errors import ArgumentError, DataError, check_count
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.tally import Tally
from infometric.model.eval_context import preserve_random_states
from infometric.run.identity import digest
from infometric.run.progress import progress_bar
from infometric.run.ranks import RankError, Ranks
from infometric.run.source import Source, as_source
from infometric.schedules.base import StepWithGraph

_KEYS_PER_BATCH = 2**32
_COMPARED_BATCHES = 4


class Numbering:
    """The indices of the examples, from how many each batch has.

    Attributes:
        count: The number of all examples.
    """

    def __init__(self, sizes: list[int]) -> None:
        self._starts = torch.tensor([0, *sizes], device="cpu").cumsum(0)
        self.count = sum(sizes)

    def __call__(self, keys: Tensor) -> Tensor:
        return self._starts[keys // _KEYS_PER_BATCH] + keys % _KEYS_PER_BATCH


class OrderedData:
    """This rank's share of some batches, which come in the same order at every reading.

    Args:
        name: What messages call the data.
        data: As for `infometric.fisher`. A ``DataLoader`` that shuffles is read in its data set's order.
        batch_size: How to split a whole tensor, mapping or Dataset.
        has_forward: Whether the user's ``forward`` calls the model.
        ranks: The processes that take the batches in turn. All must have the same data.

    Attributes:
        replayable: Whether the batches can be read more than once.
        batch_first: Whether their examples are known to be on axis 0.
    """

    def __init__(
        self, name: str, data: Any, batch_size: int | None, has_forward: bool, ranks: Ranks | None = None
    ) -> None:
        source = split_if_whole(_unshuffled(data), batch_size, has_forward)
        self.replayable = source.replayable
        self.batch_first = source.batch_first
        self._name = name
        self._batches = source.batches
        self._length = source.length
        self._ranks = ranks
        self._rank, self._size = (ranks.rank, ranks.size) if ranks else (0, 1)

        with preserve_random_states([]):
            start = self._digest_of_start()
        if ranks and len(set(ranks.gather(start))) > 1:
            raise RankError(
                f"The ranks differ in their {name}.\n"
                "Give each all of it. They split it themselves, so that the indices name its examples."
            )

    def __iter__(self) -> Iterator[Any]:
        return islice(self._batches, self._rank, None, self._size)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the number of batches is unknown")
        return len(range(self._rank, self._length, self._size))

    def sweep(
        self, engine: Engine, visit: Callable[[Tensor, StepWithGraph], None], progress: bool | None = False
    ) -> Numbering:
        """Run each batch through the model, and ``visit`` its keys ``(B,)`` and its step.

        Call this within the engine's ``eval_context``. An example without any input is only counted.
        """
        sizes = []
        length = None if self._length is None else len(self)
        with (
            self._ranks.working() if self._ranks else nullcontext(lambda: None) as heartbeat,
            progress_bar(length, progress if self._rank == 0 else False) as advance,
        ):
            for turn, batch in enumerate(self):
                first_key = (self._rank + turn * self._size) * _KEYS_PER_BATCH
                sizes.append(_run_batch(engine, batch, first_key, visit))
                advance()
                heartbeat()

        if self._ranks:
            sizes = list(chain(*zip_longest(*self._ranks.gather(sizes), fillvalue=0)))
        if not sum(sizes):
            raise DataError(f"There are no examples in {self._name}.\nA generator may have been used up.")
        return Numbering(sizes)

    def _digest_of_start(self) -> str:
        """A digest of the first batches. They are read twice if they can be, and must not differ."""
        if not self.replayable:
            rest = iter(self._batches)
            first = list(islice(rest, 1))
            self._batches = chain(first, rest)
            return digest(first)

        once, again = (list(map(digest, islice(self._batches, _COMPARED_BATCHES))) for _ in range(2))
        if once != again:
            raise DataError(
                f"Two readings of {self._name} differ, so an index would name no example.\n"
                "Switch off its shuffling and augmentation, or keep one reading with list(...)."
            )
        return digest(once)


def split_if_whole(data: Any, batch_size: int | None, has_forward: bool) -> Source:
    """`as_source` for one of several arguments, of which some may be batches already and others not."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
    with suppress(ArgumentError):
        return as_source(data, batch_size, has_forward)
    return as_source(data, None, has_forward)


def step_of(engine: Engine, batch: Any) -> StepWithGraph:
    """Run a prepared batch through the model, for backward passes that draw nothing."""
    evaluation = Evaluation(engine, batch)
    generator = keyed_generator(evaluation.output.values.device, 0)
    return StepWithGraph.of(evaluation, engine.runner.family, generator, Tally())


def _run_batch(
    engine: Engine, batch: Any, first_key: int, visit: Callable[[Tensor, StepWithGraph], None]
) -> int:
    """Visit the parts of one of the user's batches, and return how many of the data's examples it spans."""
    # `infometric.text_batches` leaves out empty texts. They keep their indices.
    skipped = torch.tensor(getattr(batch, "skipped", ()), dtype=torch.long, device="cpu")
    count = 0
    for part in engine.runner.prepare(batch, in_order=True):
        if part is None:
            count += 1
        elif not engine.runner.is_empty(part):
            step = step_of(engine, part)
            places = torch.arange(count, count + step.examples, device="cpu")
            count += step.examples
            visit(first_key + places + (skipped.cumsum(0)[places] if len(skipped) else 0), step)
            del step  # or its graph would stay alive while the next is made
    return count + int(skipped.sum())


def _unshuffled(data: Any) -> Any:
    """In place of a ``DataLoader`` that shuffles, one that reads all of its data set in order."""
    if not isinstance(data, DataLoader) or not isinstance(data.sampler, RandomSampler | DistributedSampler):
        return data
    return DataLoader(
        data.dataset,
        data.batch_size,
        num_workers=data.num_workers,
        collate_fn=data.collate_fn,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
    )
