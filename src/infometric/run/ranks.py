"""Share a sweep among the processes of a ``torch.distributed`` group.

Shards may differ in length by hours, and a collective times out after minutes. So ranks keep one tiny
all-reduce in flight, a roll call, which tells a rank that has finished that the others are still at work,
and tells all of them within a few batches when one has failed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import IntEnum
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from infometric.core.errors import ArgumentError, DataError, InfometricError
from infometric.core.provenance import ErrorMode
from infometric.run.identity import Identity, differences
from infometric.run.state import SweepState

T = TypeVar("T")


class RankError(InfometricError):
    """Another rank has failed or died, or the ranks do not run the same job."""


class Status(IntEnum):
    """A roll call gives the highest of any rank."""

    DONE = 0
    WORKING = 1
    FAILED = 2


class Ranks:
    """This process among the others of its group."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise ArgumentError(
                f"group must be a process group that this process is in, not {group!r}.\n"
                "Call torch.distributed.init_process_group(), and pass torch.distributed.group.WORLD."
            )
        self._group = group
        self._device = torch.device("cpu") if "gloo" in dist.get_backend(group) else device
        self.rank, self.size = group.rank(), group.size()
        self._call: tuple[Any, Tensor] | None = None
        self._bad_news: RankError | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``."""
        values = [value] * self.size
        with self._in_contact():
            dist.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """Give a function to call now and then. On leaving, wait until all are done or one has failed."""
        try:
            yield self._answer
        except RankError:
            raise
        except Exception as error:
            with suppress(RankError):
                self._finish(Status.FAILED, f"{type(error).__name__}: {error}")
            raise
        self._finish(Status.DONE)

    def reduce(self, state: SweepState) -> None:
        """Give every rank the sum of all their states. A rank may lack a sum, or keep it in other units."""
        accumulator = state.accumulator
        own = {
            key: (part.exponent, part.head.shape, part.head.dtype) for key, part in accumulator.sums.items()
        }
        records, weights, forms = zip(*self.gather((state.record(), accumulator.weight, own)), strict=True)
        state.restore(*records)
        totals = {}
        for key in dict.fromkeys(chain(*forms)):  # in the same order on every rank
            exponent, shape, dtype = max((form[key] for form in forms if key in form), key=itemgetter(0))
            totals[key] = accumulator.sum(key, shape, dtype)
            totals[key].rescale(exponent)
            total = totals[key].collapse().to(self._device)
            with self._in_contact():
                dist.all_reduce(total, group=self._group)
            totals[key].head.copy_(total)
        accumulator.sums, accumulator.weight = totals, sum(weights)

    def _answer(self) -> None:
        """Take part in the roll call, without waiting for anyone.

        Bad news is kept until the next call, so that a rank that got the same signal as one that is gone
        can first save its checkpoint.
        """
        if self._bad_news:
            raise self._bad_news
        if self._call is None or self._call[0].is_completed():
            try:
                self._hear()
                self._say(Status.WORKING)
            except RankError as error:
                self._bad_news = error

    def _finish(self, status: Status, failure: str | None = None) -> None:
        if self._bad_news:
            raise self._bad_news
        while self._hear(failure) != Status.DONE:
            self._say(status)

    def _say(self, status: Status) -> None:
        flag = torch.tensor([int(status)], device=self._device)
        with self._in_contact():
            self._call = dist.all_reduce(flag, dist.ReduceOp.MAX, self._group, async_op=True), flag

    def _hear(self, failure: str | None = None) -> Status:
        if self._call is None:
            return Status.WORKING
        (work, flag), self._call = self._call, None
        with self._in_contact():
            work.wait()
        if (status := Status(int(flag))) == Status.FAILED:
            raise self._failure(failure)
        return status

    def _failure(self, own: str | None) -> RankError:
        """Once all have heard that a rank has failed, find out why."""
        rank, cause = next((rank, cause) for rank, cause in enumerate(self.gather(own)) if cause)
        return RankError(f"Rank {rank} failed with {cause}")

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RankError(
                f"Rank {self.rank} lost contact with another rank, which has probably died "
                f"({cause}).\nLook at that rank's output; with a checkpoint, resume."
            ) from error


def check_same_job(identities: list[Identity]) -> tuple[str, ...]:
    """Refuse ranks whose sums would not belong together, and return notes for the result."""
    changed = {name for identity in identities for name in differences(identities[0], identity)}
    if serious := changed - {"model buffers"}:  # DistributedDataParallel leaves those a step apart
        raise RankError(
            f"The ranks do not run the same job. What differs: {'; '.join(sorted(serious))}.\n"
            "Give every rank the same weights and arguments, and only its data of its own."
        )
    return ("The ranks' models differ in their buffers, and each used its own.",) * bool(changed)


def check_shards(first_batches: list[list[str]], error: ErrorMode) -> tuple[str, ...]:
    """Notice, by the digest of each rank's first batch if it has one, data that was not sharded."""
    digests = [digest for found in first_batches for digest in found]
    if len(set(digests)) == len(digests):
        return ()
    cause = "Several ranks began with the same batch, so examples seem to be counted more than once"
    if error == "population":
        raise DataError(
            f"{cause}, which would make the error bars too small.\n"
            "Give each rank its own shard, as in batches[rank::size]."
        )
    return (f"{cause}. Give each rank its own shard.",)
